"""What happens when an optimized module is called: in a new scope, in the one that is active, or as stock."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.autograd import is_in_backward
from .._compat.compiler import before_compiling
from .._compat.dispatcher import is_intercepted
from .._compat.modules import has_forward_hooks, has_other_hooks, is_compiled, members_of
from .._compat.subclasses import (
    has_function_modes,
    is_innermost,
    is_of_checkpoint,
    is_of_second_run,
    saving_hook,
    without_dispatch_modes,
    without_innermost_mode,
)
from .._core.backend import uses_kernels
from .._core.gate import PLAIN_TYPES
from . import sizes
from .context import Context
from .cuts.schedule import Cuts, Schedule
from .deferred import Deferred, twin_of
from .effects import tensors_in
from .payoff import Sizes, Trial
from .scope import Exactness, Scope

_STOCK = object()
"""In place of a scope: a module has decided that all of this call stays stock."""


class _Thread(threading.local):
    scope: Any = None
    reason: str | None = None
    """Why it stays stock."""
    hook: object = None
    """The hook for saved tensors, as of a checkpoint, under which that was decided."""
    observer: Any = None
    """That of ``explain``."""


thread = _Thread()


class Choices(NamedTuple):
    """The arguments of ``optimize``."""

    exact: Exactness
    always: bool = False
    cuts: Cuts | None = None


@dataclass(slots=True)
class Settings:
    """What an optimized module holds. All after its choices is learnt from its calls, by the name of the method."""

    choices: Choices
    modules: int = 0
    known: dict[tuple[str, bool], Sizes] = field(default_factory=dict)
    """Also by grad mode."""
    idle_up_to: dict[tuple[str, int], int] = field(default_factory=dict)
    """Also by the bytes for which a caller's scope waits: the largest input from which it made no such tensor."""
    disturbed: set[str] = field(default_factory=set)
    """The methods that have met a compiler or a second stream. Their blocks open scopes of their own instead."""
    fused_in_checkpoint: bool = False
    """Whether its last large call in a checkpoint was fused."""
    lends_in_checkpoint: bool = False
    """Whether any call there had a consumer that takes a tensor's history. If none had, a second run needs none."""
    idle_in_checkpoint: dict[int, bool] = field(default_factory=dict)
    """Whether its first call of each size there made no tensor large enough. That stands, so both runs agree."""


class Call(NamedTuple):
    """``method(*args, **kwargs)``, where the first argument is the module."""

    settings: Settings
    name: str
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def plainly(self) -> Any:
        return self.method(*self.args, **self.kwargs)

    def described(self) -> str:
        found = (f"{tuple(each.shape)} {each.dtype} on {each.device.type}" for each in tensors_in(self[3:]))
        return f"{self.name.strip('_')}({', '.join(found)}){' with gradients' * torch.is_grad_enabled()}"

    def size(self) -> tuple[int, Tensor | None]:
        """The bytes of all tensors among the arguments, and the first that the kernels can read."""
        found = [each for each in tensors_in(self[3:]) if type(each) in PLAIN_TYPES and uses_kernels(each)]
        return sum(each.numel() * each.itemsize for each in found), found[0] if found else None


def run(
    settings: Settings, name: str, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    scope = thread.scope
    if torch.is_grad_enabled() and (hook := saving_hook()) is not None and hook is not thread.hook:
        return _in_checkpoint(Call(settings, name, method, args, kwargs), hook)
    if scope is None:
        return _outermost(Call(settings, name, method, args, kwargs))
    if scope is _STOCK or scope.was_disturbed:
        return method(*args, **kwargs)
    exact, _, cuts = settings.choices
    if exact is None:
        with _outside(scope):
            return _within(_STOCK, Call(settings, name, method, args, kwargs), "its module is not optimized")
    if (scope.schedule and scope.schedule.cuts) != cuts and thread.hook is None:
        with _outside(scope):
            return _within(None, Call(settings, name, method, args, kwargs))
    if scope.exact is not exact:
        with scope.switched(exact):
            return method(*args, **kwargs)
    if scope.is_waiting and thread.observer is thread.hook is None and is_innermost(scope):
        result = _while_waiting(scope, Call(settings, name, method, args, kwargs))
    else:
        result = method(*args, **kwargs)
    if scope.was_disturbed:
        settings.disturbed.add(name)
    return result


def _outermost(call: Call) -> Any:
    """Where the module opens no scope and does not decide for stock either, its blocks decide for themselves."""
    (settings, name, *_), (size, first) = call, call.size()
    exact, always, cuts = settings.choices
    if (schedule := cuts and Schedule(cuts)) and schedule.ranks:
        always = True  # Ranks with different cards would judge a trial differently.
        schedule.ranks.check_alike(call.described())
    if first is None or exact is None or name in settings.disturbed:
        return call.plainly()
    records = torch.is_grad_enabled()
    known = settings.known.get((name, records)) or settings.known.setdefault((name, records), Sizes())
    always = always or not sizes.LEAST_BYTES or torch.are_deterministic_algorithms_enabled()
    if size < known.loses_below and not always:
        if size >= known.is_long_from:
            return call.plainly()
        return _within(_STOCK, call, "at this size the host's time would outweigh the gain")
    if _is_watched():
        return _within(_STOCK, call, "a transform, a tracer or a mode is at work")
    # A hook may keep a tensor, to ask for its gradient later.
    if (records and has_forward_hooks(members_of(call.args[0]))) or _has_compiled_parts(call):
        return call.plainly()
    is_trial = size < known.gains_from and not always
    scope = _new_scope(Trial if is_trial else Scope, settings, first)
    if schedule:
        scope.follow(schedule)
    result = _within(scope, call)
    if scope.was_disturbed:
        settings.disturbed.add(name)
    elif is_trial and isinstance(scope, Trial):
        known.learn(size, scope.margin(settings.modules, records), scope.launches)
    return result


def _while_waiting(scope: Scope, call: Call) -> Any:
    """A block that has been seen to make no tensor large enough for the scope runs without it."""
    size, key, idle_up_to = call.size()[0], (call.name, scope.least_bytes), call.settings.idle_up_to
    if size <= idle_up_to.get(key, -1) and type(scope) is Scope:
        with without_innermost_mode():
            return _within(_STOCK, call)
    result = call.plainly()
    if scope.is_waiting:
        idle_up_to[key] = max(size, idle_up_to.get(key, 0))
    return result


def _in_checkpoint(call: Call, hook: object) -> Any:
    """A checkpoint runs the module again in the backward pass, where it must save the same tensors.

    So no chain crosses its boundary, no trial decides, and the second run does what the first did.
    """
    settings, module, outer_hook = call.settings, call.args[0], thread.hook
    with _outside(thread.scope), contextlib.ExitStack() as stack:
        stack.callback(setattr, thread, "hook", outer_hook)
        # The second run is given what the checkpoint saved, which may be what is left of a deferred tensor.
        call = call._replace(args=tuple(twin_of(arg) if type(arg) is Deferred else arg for arg in call.args))
        thread.hook, (size, first) = hook, call.size()
        is_small = size < sizes.LEAST_CHECKPOINTED_BYTES // 4 or settings.idle_in_checkpoint.get(size)
        if first is None or settings.choices.exact is None or is_small:
            return _within(_STOCK, call, "it is in a checkpoint, and too small to gain")
        if not is_in_backward():
            members = members_of(module)
            is_hooked = has_forward_hooks(members) or (thread.observer is None and has_other_hooks(members))
            settings.fused_in_checkpoint = not (is_hooked or _is_watched() or _has_compiled_parts(call))
        if not settings.fused_in_checkpoint:
            return _within(_STOCK, call, "it is in a checkpoint, and a hook or a mode is at work")
        stack.enter_context(without_dispatch_modes())  # Any that only the backward pass has.
        outer, least_bytes = thread.scope, sizes.LEAST_CHECKPOINTED_BYTES * (size < sizes.LEAST_CHECKPOINTED_BYTES)
        scope = _new_scope(Trial if isinstance(outer, Trial) else Scope, settings, first, least_bytes)
        scope.bridges = settings.lends_in_checkpoint or not is_of_second_run(hook)
        scope.on_lending = lambda: setattr(settings, "lends_in_checkpoint", True)
        result = _within(scope, call)
        if is_of_second_run(hook) or not is_of_checkpoint(hook):  # Under a hook, autograd reports no later write.
            scope.protect((call.args, call.kwargs, result))
        settings.idle_in_checkpoint.setdefault(size, scope.is_waiting)
        if isinstance(outer, Trial) and isinstance(scope, Trial):
            outer.add(scope)
        return result


@contextlib.contextmanager
def _outside(scope: Any) -> Iterator[None]:
    """Leave any scope for a while. Only plain tensors are then about."""
    if not isinstance(scope, Scope):
        yield
        return
    with scope.switched(None), without_innermost_mode() if is_innermost(scope) else contextlib.nullcontext():
        yield


def _is_watched() -> bool:
    return is_intercepted() or (thread.observer is None and has_function_modes())


def _has_compiled_parts(call: Call) -> bool:
    """It looks only until a first call has found none."""
    if not call.settings.modules:
        members = [*call.args[0].modules()]
        if any(map(is_compiled, members)):
            call.settings.disturbed.add(call.name)
            return True
        call.settings.modules = len(members)
    return False


def _new_scope(kind: type[Scope], settings: Settings, first: Tensor, least_bytes: int = 0) -> Scope:
    before_compiling(_abandon)
    least_bytes = max(least_bytes, sizes.LEAST_BYTES, sizes.BYTES_FOR_EACH_MODULE * settings.modules)
    build = thread.observer.scope if thread.observer else kind
    return build(Context(first.device, thread.hook), settings.choices.exact, least_bytes)


def _abandon(_: object) -> None:
    """The model is about to compile a function, which must be given plain tensors."""
    if isinstance(thread.scope, Scope):
        thread.scope.abandon()


def _within(scope: Any, call: Call, reason: str | None = None) -> Any:
    """With no scope, the module decides as if nothing had called it."""
    outer = thread.scope, thread.reason
    thread.scope, thread.reason = scope, reason
    try:
        return _outermost(call) if scope is None else call.plainly() if scope is _STOCK else scope.run(call.plainly)
    finally:
        thread.scope, thread.reason = outer

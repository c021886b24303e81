"""What happens when an optimized module is called: in a new scope, in the one that is active, or as stock."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.compiler import before_compiling
from .._compat.modules import has_forward_hooks, is_compiled
from .._compat.subclasses import has_function_modes, is_innermost, without_innermost_mode
from .._core.backend import uses_kernels
from .._core.gate import PLAIN_TYPES
from . import sizes
from .context import Context
from .effects import tensors_in
from .payoff import Sizes, Trial
from .scope import Exactness, Scope

STOCK = object()
"""In place of a scope: a module has decided that all of this call stays stock."""


class _Thread(threading.local):
    scope: Any = None
    observer: Any = None
    """That of ``explain``."""


thread = _Thread()


class Settings:
    """What an optimized module holds."""

    __slots__ = ("disturbed", "exact", "idle_up_to", "known", "modules")

    def __init__(self, exact: Exactness) -> None:
        self.exact, self.modules = exact, 0
        self.known: dict[tuple[str, bool], Sizes] = {}
        """By the name of the method and by grad mode."""
        self.idle_up_to: dict[tuple[str, int], int] = {}
        """By the name of the method and the bytes for which its caller waits, the largest input that gave too few."""
        self.disturbed: set[str] = set()
        """The methods that have met a compiler or a second stream. Their blocks open scopes of their own instead."""


def run(module: Any, settings: Settings, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """``method(module, *args, **kwargs)``."""
    scope, args = thread.scope, (module, *args)
    if scope is None:
        return _outermost(settings, name, method, args, kwargs)
    if scope is STOCK or scope.was_disturbed:
        return method(*args, **kwargs)
    if scope.exact is not settings.exact:
        with scope.switched(settings.exact):
            return method(*args, **kwargs)
    if scope.is_waiting and thread.observer is None and is_innermost(scope):
        result = _while_waiting(scope, settings, name, method, args, kwargs)
    else:
        result = method(*args, **kwargs)
    if scope.was_disturbed:
        settings.disturbed.add(name)
    return result


def _while_waiting(
    scope: Scope, settings: Settings, name: str, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """A block that has been seen to make no tensor large enough for the scope runs without it."""
    size, key = _size_of(args, kwargs)[0], (name, scope.least_bytes)
    if size <= settings.idle_up_to.get(key, 0) and type(scope) is Scope:
        with without_innermost_mode():
            return _in(STOCK, method, args, kwargs)
    result = method(*args, **kwargs)
    if scope.is_waiting:
        settings.idle_up_to[key] = max(size, settings.idle_up_to.get(key, 0))
    return result


def _outermost(settings: Settings, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Where this module opens no scope and does not decide for stock either, its blocks decide for themselves."""
    module, (size, first) = args[0], _size_of(args, kwargs)
    if first is None or settings.exact is None or name in settings.disturbed:
        return method(*args, **kwargs)
    records, observer = torch.is_grad_enabled(), thread.observer
    known = settings.known.get((name, records)) or settings.known.setdefault((name, records), Sizes())
    always = not sizes.LEAST_BYTES or torch.are_deterministic_algorithms_enabled()
    if size < known.loses_below and not always:
        return _in(STOCK, method, args, kwargs, "at this size the host's time would outweigh the gain")
    context = Context(first.device)
    if not context.allows_deferring or (observer is None and has_function_modes()):
        return _in(STOCK, method, args, kwargs, "a checkpoint, a transform or a mode is at work")
    if records and has_forward_hooks(module):  # A hook may keep a tensor, to ask for its gradient later.
        return method(*args, **kwargs)
    if not settings.modules:
        if any(map(is_compiled, members := [*module.modules()][1:])):
            settings.disturbed.add(name)
            return method(*args, **kwargs)
        settings.modules = 1 + len(members)
    before_compiling(_abandon)
    is_trial = size < known.gains_from and not always
    kind = observer.scope if observer else Trial if is_trial else Scope
    scope = kind(context, settings.exact, max(sizes.LEAST_BYTES, sizes.BYTES_FOR_EACH_MODULE * settings.modules))
    result = _in(scope, method, args, kwargs)
    if scope.was_disturbed:
        settings.disturbed.add(name)
    elif is_trial and isinstance(scope, Trial):
        known.learn(size, scope.margin(settings.modules, records))
    return result


def _abandon(_: object) -> None:
    """The model is about to compile a function, which must be given plain tensors."""
    if isinstance(thread.scope, Scope):
        thread.scope.abandon()


def _in(scope: Any, method: Callable[..., Any], args: Any, kwargs: Any, reason: str | None = None) -> Any:
    observer, outer, thread.scope = thread.observer, thread.scope, scope
    try:
        if observer:
            observer.stays_stock = reason
        return method(*args, **kwargs) if scope is STOCK else scope.run(method, args, kwargs)
    finally:
        thread.scope = outer
        if observer:
            observer.stays_stock = None


def _size_of(args: Any, kwargs: Any) -> tuple[int, Tensor | None]:
    """The bytes of all tensors among the arguments, and the first that the kernels can read."""
    size, first = 0, None
    for tensor in tensors_in((args, kwargs)):
        if type(tensor) in PLAIN_TYPES and uses_kernels(tensor):
            size, first = size + tensor.numel() * tensor.itemsize, tensor if first is None else first
    return size, first

"""The mode that is active while an optimized model runs. It applies the rules, and keeps their results valid."""

import contextlib
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._compat.autograd import tangents_are_on
from .._compat.compiler import hide_from_dynamo
from .._compat.subclasses import (
    ends_second_run,
    saving_hook,
    storage_id,
    without_function_protocol,
    without_saving_hook,
)
from .._core.cache import Table
from . import sizes
from .bridge import hand_over, origin_of
from .context import Context
from .deferred import Deferred, add_alias, deferred, fill, make_plain, overwrite, set_apart, with_aliases
from .effects import (
    Writes,
    is_patch,
    is_private_attribute,
    surely_written,
    tensors_in,
    trains,
    unpatched,
    writes_of,
    written_by,
)
from .replay import replayed
from .rules import RULES
from .rules.fills import assign
from .rules.table import Described, Rule, Work
from .saved import Saved
from .stock import Unsure
from .values.base import Value

Exactness = bool | None
"""The ``exact`` of ``optimize``, or None for a part of an optimized model that has been restored."""

_Handling = tuple[Rule | None, Writes, bool]
"""A function's rule, what it writes, and whether it is a user's patch."""

_HANDLINGS = {exact: Table[_Handling]() for exact in (False, True, None)}
_numbers = itertools.count()
_NOTHING, _ANY, _CONVOLUTION, _SET_ITEM = Writes.NOTHING, Writes.ANY, Work.CONVOLUTION, Tensor.__setitem__
_HOOK, _RETAIN = Tensor.register_hook, Tensor.retain_grad


def _nothing() -> None:
    """A weak reference to no tensor, or a callback that does nothing."""


def _with_origins(result: Any, arguments: Any) -> Any:
    if type(result) is Described:
        operands = (tensor.state.value for tensor in tensors_in(arguments) if type(tensor) is Deferred)
        return result._replace(origin=origin_of(result.value, operands))
    return [_with_origins(each, arguments) for each in result] if type(result) is list else result


class Scope(TorchFunctionMode):
    """One call of an optimized model, in one thread. When it ends, every deferred tensor has become a plain one."""

    replays = True

    def __init__(self, context: Context, exact: Exactness, least_bytes: int) -> None:
        super().__init__()
        self.context, self.exact, self._handlings = context, exact, _HANDLINGS[exact]
        self.number = next(_numbers)
        self.was_disturbed = False
        """Whether the model used a second stream or a compiler, either of which makes deferring slow."""
        self.bridges = True
        self.on_lending: Callable[[], None] = _nothing
        """Called when a tensor is computed and stays deferred, so that a consumer may have taken its history."""
        self.least_bytes = least_bytes
        """The size at which a rule takes plain tensors. It falls once the scope has begun to defer."""
        self.is_waiting = least_bytes > sizes.LEAST_BYTES
        self._tensors: list[weakref.ref[Deferred]] = []
        self._compacts: list[weakref.ref[Value]] = []
        self._saved: Saved | None = None
        """None until a rule is applied while gradients are recorded."""
        self._has_convolved = self._has_lent = False
        self._unread: Callable[[], Tensor | None] = _nothing
        """The tensor that a loop is filling by index, until there is a new value that could read it."""
        self._had_tangents = tangents_are_on()
        """The ``forward`` of an ``autograd.Function`` turns them off."""
        self._lock = threading.RLock()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        rule, writes, is_patched = self._handlings.get(func) or self._classify(func)
        has_deferred = Deferred in types
        if self._has_lent and has_deferred and rule is not None:
            has_deferred = self._take_back([*tensors_in((args, kwargs))])
        if rule is not None and (has_deferred or (rule.starts and args and rule.starts(args) >= self.least_bytes)):
            if writes is _ANY and trains(args, kwargs):
                self._before_write((args[1:], kwargs))
            result = self.apply(rule, func, args, kwargs)
            if result is not NotImplemented:
                return result
        if has_deferred and not is_private_attribute(func):
            if func is _SET_ITEM and type(args[0]) is Deferred and (state := args[0].state).owner is self:  # noqa: SIM102
                if assign(state, *args[1:]):
                    return None
            if func is _HOOK or func is _RETAIN:
                set_apart(args[0])
            for tensor in tensors_in((args, kwargs)):
                self.release(tensor)
        may_write = writes is not _NOTHING or (kwargs and (kwargs.get("out") is not None or kwargs.get("inplace")))
        if may_write and (self._tensors or self._saved) and (func is not _SET_ITEM or args[0] is not self._unread()):
            self._before_write(None if writes is Writes.EVERYTHING else written_by(writes, args, kwargs))
            if self._saved:
                self.protect(surely_written(func, args, kwargs))
            self._unread = weakref.ref(args[0]) if func is _SET_ITEM else _nothing
        result = (unpatched(sys._getframe()) if is_patched else func)(*args, **kwargs)
        if self._saved:
            self._saved.add(result)
        return result

    def _classify(self, func: Callable[..., Any]) -> _Handling:
        rule = RULES.get(func) if self.exact is not None else None
        handling = rule if rule and (rule.is_exact or not self.exact) else None, writes_of(func), is_patch(func)
        self._handlings.add(func, handling)
        return handling

    def apply(self, rule: Rule, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of a call by its rule, or ``NotImplemented``."""
        context = self.context
        if not context.is_current():
            self.settle_all()
            self.context = Context(context.device, context.own_hook)
            if rule.starts is None or not args or rule.starts(args) < self.least_bytes:
                return self.decline("grad mode, autocast, the stream or a mode had just changed")
            return self.apply(rule, func, args, kwargs)
        if not context.allows_deferring:
            return self.decline("a checkpoint, a transform or a mode is at work")
        if self.is_waiting:
            self.is_waiting, self.least_bytes = False, sizes.LEAST_BYTES
        if context.records and not self._saved:
            self._saved = Saved()
        if self._has_convolved and self._compacts:
            self._compact()
        if self.replays:
            result = replayed(self, context.name, func, args, kwargs, self._by_rule)
        else:
            result = self._by_rule(func, args, kwargs)
        self._has_convolved = rule.work is _CONVOLUTION
        if type(result) is Described:
            return self._defer(result)
        if self._saved:
            self._saved.add(result)
        return tuple(map(self._defer, result)) if type(result) is list else result

    def _by_rule(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            result = RULES[func].apply(self, func, *args, **kwargs)
        except Unsure as reason:
            return self.decline(reason.args[0])
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            return self.decline("no rule takes these arguments")
        return _with_origins(result, (args, kwargs)) if self.context.records else result

    def decline(self, reason: str) -> Any:
        return NotImplemented

    @property
    def device(self) -> torch.device:
        return self.context.device

    def _defer(self, described: Described) -> Tensor:
        value, form, base, target, origin = described
        self._unread = _nothing
        if value.holds_more:
            self._compacts.append(weakref.ref(value))
        if target is not None and not self.context.records:
            target.state.value = value
            return target
        tensor = deferred(value, form, self, origin)
        if target is not None:
            overwrite(target, tensor)
            return target
        if base is not None:
            add_alias(tensor, base)
        self._tensors.append(weakref.ref(tensor))
        return tensor

    def _compact(self) -> None:
        """A convolution has computed what these copies read, which would otherwise stay in memory for them.

        They wait for the call after it, by when the model has dropped any cache that they replace.
        """
        while self._compacts:
            if (value := self._compacts.pop()()) is not None:
                value.read()

    def _alive(self) -> list[Deferred]:
        alive = [tensor for reference in self._tensors if type(tensor := reference()) is Deferred]
        self._tensors = list(map(weakref.ref, alive))
        return alive

    def _before_write(self, written: Any) -> None:
        """Compute all that would read these tensors. None stands for all tensors."""
        with without_function_protocol():
            storages = None if written is None else set(map(storage_id, tensors_in(written)))
            if storages and self._saved:
                storages = self._saved.with_moved(storages)

            def is_written(tensor: Any) -> bool:
                return storages is None or storage_id(tensor) in storages

            def reads(value: Value) -> bool:
                return any(is_written(leaf.tensor) for leaf in value.leaves() if leaf.memory.is_shown)

            for tensor in self._alive():
                if type(tensor) is not Deferred or (state := tensor.state).owner is None:  # As an alias of another.
                    continue
                if state.origin and any(map(is_written, state.origin[1:])):  # Its node would read the new elements.
                    self.release(tensor)
                    continue
                if reads(state.value) and state.aliases is None and self.context.is_current():
                    state.value.read()
                if reads(state.value) or (state.aliases and reads(state.aliases.value)):
                    self.fill(tensor)

    def protect(self, written: Any) -> None:
        """Let no node of this scope keep the memory of these tensors."""
        if self._saved and (tensors := [*tensors_in(written)]):
            with without_function_protocol():
                values = (tensor.state.value for tensor in self._alive() if tensor.state.owner)
                self._saved.protect(tensors, [leaf.tensor for value in values for leaf in value.leaves()])  # type: ignore[misc]

    def fill(self, tensor: Deferred, stays: bool = True) -> None:
        """Compute a tensor, from any thread and in any context. Unless it ``stays`` deferred, it is then made plain."""
        with self._lock:
            if tensor.state.owner is None:
                return
            if stays:
                self._lend(tensor)
            self.was_disturbed |= self.context.has_moved
            # C++ may call from below autograd, and TorchScript does not let the end of a checkpoint's run through.
            is_direct = self.context.is_current() and not (stays and self.context.records)
            with without_function_protocol() if is_direct else self.context.restored():
                fill(tensor, self._saved)

    def _lend(self, tensor: Deferred) -> None:
        """A consumer may have taken its node. Only an ``autograd.Function`` saves that through our own checkpoint."""
        self._has_lent = True
        self.on_lending()
        if self._saved:
            is_seen = tangents_are_on() is not self._had_tangents and saving_hook() is self.context.own_hook
            with contextlib.nullcontext() if is_seen else without_saving_hook():
                self._saved.add(tuple(hand_over(alias.state.history) for alias in with_aliases(tensor)))

    def _take_back(self, operands: list[Tensor]) -> bool:
        """Whether any is deferred, once those that were lent are plain. A checkpoint's second run makes them so."""
        for tensor in operands:
            if type(tensor) is Deferred and tensor.state.owner is None:
                self.release(tensor)
        return Deferred in map(type, operands)

    def release(self, tensor: Tensor) -> None:
        """Make a tensor and its aliases plain. Inside an ``autograd.Function`` they must stay as they came."""
        if type(tensor) is not Deferred:
            return
        state = tensor.state
        is_own = state.owner is self or any(tensor is own() for own in self._tensors)
        aliases, stays = with_aliases(tensor), not is_own or tangents_are_on() is not self._had_tangents
        if state.owner is not None:
            state.owner.fill(tensor, stays)
        if not stays:
            for alias in aliases:
                make_plain(alias)

    def settle_all(self) -> None:
        for tensor in self._alive():
            self.release(tensor)

    @contextlib.contextmanager
    def switched(self, exact: Exactness) -> Iterator[None]:
        """For a part of the model that has another setting than the whole."""
        outer = self.exact
        self.settle_all()
        self.exact, self._handlings = exact, _HANDLINGS[exact]
        try:
            yield
            self.settle_all()
        finally:
            self.exact, self._handlings = outer, _HANDLINGS[None if self.was_disturbed else outer]

    def abandon(self) -> None:
        """Leave the rest of the call to torch."""
        self.was_disturbed, self._handlings = True, _HANDLINGS[None]
        self.settle_all()

    def run(self, call: Callable[[], Any]) -> Any:
        try:
            with self:
                result = call()
        except BaseException as error:
            if ends_second_run(error):  # Nobody will read the tensors that only its frames hold.
                traceback.clear_frames(error.__traceback__)
            # What cannot be computed now will be when it is used.
            with contextlib.suppress(Exception), without_saving_hook():
                self.settle_all()
            raise
        self.settle_all()
        return result


hide_from_dynamo(Scope.__torch_function__)

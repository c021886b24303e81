"""The mode that is active while an optimized model runs. It applies the rules, and looks out for writes."""

import contextlib
import gc
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._compat.compiler import hide_from_dynamo
from .._compat.subclasses import ends_second_run, without_saving_hook
from .._core.cache import Table
from . import sizes
from .bridge import origin_of
from .context import Context
from .cuts.schedule import Schedule
from .deferred import Deferred, add_alias, deferred, overwrite, set_apart
from .effects import (
    Writes,
    is_counter,
    is_patch,
    is_private_attribute,
    running_of,
    surely_written,
    tensors_in,
    trains,
    unpatched,
    writes_of,
    written_by,
)
from .keeper import Keeper
from .replay import replayed
from .rules import RULES
from .rules.fills import assign
from .rules.table import Described, Rule, Work, applied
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
_FIRST, _HOOK, _RETAIN = Writes.FIRST, Tensor.register_hook, Tensor.retain_grad


def _nothing() -> None:
    """A weak reference to no tensor."""


def _with_origins(result: Any, arguments: Any) -> Any:
    if type(result) is Described:
        operands = (tensor.state.value for tensor in tensors_in(arguments) if type(tensor) is Deferred)
        return result._replace(origin=origin_of(result.value, operands))
    return [_with_origins(each, arguments) for each in result] if type(result) is list else result


class Scope(Keeper, TorchFunctionMode):
    """One call of an optimized model, in one thread. When it ends, every deferred tensor has become a plain one."""

    replays = True

    def __init__(self, context: Context, exact: Exactness, least_bytes: int) -> None:
        super().__init__(context)
        self.exact, self._handlings = exact, _HANDLINGS[exact]
        self.number = next(_numbers)
        self.least_bytes = least_bytes
        """The size at which a rule takes plain tensors. It falls once the scope has begun to defer."""
        self.is_waiting = least_bytes > sizes.LEAST_BYTES
        self._compacts: list[weakref.ref[Value]] = []
        self._has_convolved = False
        self._unread: Callable[[], Tensor | None] = _nothing
        """The tensor that a loop is filling by index, until there is a new value that could read it."""

    def follow(self, schedule: Schedule) -> None:
        """Leave large steps to a schedule. A model begins to fuse no later than that takes a step."""
        self.schedule, schedule.number = schedule, self.number
        self.least_bytes = min(self.least_bytes, schedule.least_bytes)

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
                self._before_write(running_of(args, kwargs))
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
        if writes is _FIRST and args and is_counter(args[0]):
            may_write = False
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
        name = context.name
        if schedule := self.schedule:
            name, schedule.context = name + schedule.name, name if self.replays else None
            schedule.catch_up()
        if self.replays:
            result = replayed(self, name, func, args, kwargs, self._by_rule)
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
            result = applied(self, func, args, kwargs)
        except Unsure as reason:
            return self.decline(reason.args[0])
        return _with_origins(result, (args, kwargs)) if self.context.records else result

    def decline(self, reason: str) -> Any:
        return NotImplemented

    @property
    def device(self) -> torch.device:
        return self.context.device

    def _defer(self, described: Described) -> Tensor:
        value, form, base, target, origin = described
        self._unread = _nothing
        if self.schedule and base is None:
            value = self.schedule.adopted(value)
        if value.holds_more:
            self._compacts.append(weakref.ref(value))
        if target is not None:
            overwrite(target, value, origin, self)
            return target
        tensor = deferred(value, form, self, origin)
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
        if self.schedule and self.schedule.ranks:
            return self._run_on_ranks(call)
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

    def _run_on_ranks(self, call: Callable[[], Any]) -> Any:
        """Ranks must agree on which tensors are alive, so no garbage is collected meanwhile.

        After an error nothing is computed, since the other ranks may have had none.
        """
        with contextlib.ExitStack() as stack:
            if gc.isenabled():
                stack.callback(gc.enable)
            gc.disable()
            with self:
                result = call()
            self.settle_all()
        return result


hide_from_dynamo(Scope.__torch_function__)

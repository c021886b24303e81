"""Whether a call gains from fusing. It does only if the device, and not the host, limits the stock model.

The first call of each size is a trial, which estimates both times from the operators that it sees. No clock is read,
so every run of a program decides alike.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._compat.subclasses import is_view, without_function_protocol
from .context import Context
from .deferred import Deferred
from .device import FLOPS_PER_BYTE, bytes_per_second
from .rules import RULES
from .rules.table import Work
from .scope import Exactness, Scope

# The times of the host are those of a slow one, so that a call which is on the edge stays stock.
_CALL_S, _MODULE_S = 4e-6, 12e-6
"""For any call of torch's that the scope sees, and for each module."""
_LAUNCH_S, _RULE_S, _CONVOLUTION_S = 22e-6, 24e-6, 90e-6
"""What a launch, a rule and a convolution add to a call."""
_RECORDED_RULE_S, _RECORDED_CONVOLUTION_S = 60e-6, 310e-6
"""In place of a rule's time where gradients are recorded. They include the backward pass."""
_WITH_BACKWARD = 3.2
"""How many times as long the stock model then keeps the device busy. Six kinds of model took 3.1 to 5.8."""
_IN_FORWARD = 0.65
"""The part of the host's time that then goes to the forward pass."""
_STOCK_PASSES = 4
"""Reading a tensor, writing another, and doing so at half the speed of memory."""
_SLOWER = {"group_norm": 3, "instance_norm": 3, "interpolate": 3, "pad": 2}
"""How many times longer than that torch takes for these."""
_BYTES_FOR_EACH_TAP = 2
"""What torch's depthwise kernel for contiguous tensors takes for each product."""
_LEAST_SAVED = 0.25
"""The part of the host's time for which a device may wait, since models begin with small tensors."""
_QUEUED_LAUNCHES = 2048
"""Twice as many as the host can be ahead of the device. In a longer call, a part may gain where the whole does not."""
_PRODUCTS = {"linear", "matmul", "__matmul__", "bmm", "baddbmm", "scaled_dot_product_attention"}


class Trial(Scope):
    """A scope that keeps accounts."""

    def __init__(self, context: Context, exact: Exactness, least_bytes: int) -> None:
        super().__init__(context, exact, least_bytes)
        self.host_s = self.saved_bytes = self.other_bytes = 0.0
        """The bytes that stock moves in passes that we fuse, and its other work in units of a byte's time."""
        self.launches = self.largest = 0
        self._applied = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        self._applied, self.host_s = False, self.host_s + _CALL_S
        result = super().__torch_function__(func, types, args, kwargs)
        if type(result) in (Tensor, Deferred):
            with without_function_protocol():
                self._count(func, args, result)
        return result

    def apply(self, rule: Any, func: Any, args: Any, kwargs: Any) -> Any:
        result = super().apply(rule, func, args, kwargs)
        self._applied = result is not NotImplemented
        recorded = _RECORDED_CONVOLUTION_S if rule.work is Work.CONVOLUTION else _RECORDED_RULE_S
        self.host_s += self._applied * (recorded if self.context.records else _RULE_S)
        return result

    def _count(self, func: Any, args: Any, result: Tensor) -> None:
        work, name = rule.work if (rule := RULES.get(func)) else Work.KEPT, getattr(func, "__name__", "")
        is_idle_cast = name == "to" and result is args[0]
        is_other_view = work is Work.KEPT and type(result) is Tensor and is_view(result) and name not in _PRODUCTS
        if work is Work.NONE or is_idle_cast or is_other_view or result.is_nested:
            return
        nbytes = result.numel() * result.dtype.itemsize
        self.launches, self.largest = self.launches + 1, max(self.largest, nbytes)
        self.host_s += _CONVOLUTION_S if work is Work.CONVOLUTION else _LAUNCH_S
        if self._applied and work is not Work.KEPT:
            self.saved_bytes += _STOCK_PASSES * _SLOWER.get(name, 1) * nbytes
        else:
            self.other_bytes += 2 * nbytes
        if self._applied and work is Work.CONVOLUTION and _is_slow_depthwise(*args[:2]):
            self.saved_bytes += _BYTES_FOR_EACH_TAP * result.numel() * math.prod(args[1].shape[2:])
        if len(args) > 1 and isinstance(args[1], Tensor) and (work is Work.CONVOLUTION or name in _PRODUCTS):
            self.other_bytes += result.dtype.itemsize * result.numel() * _terms(func, args) / FLOPS_PER_BYTE

    def add(self, part: "Trial") -> None:
        """Count what a block did in a scope of its own."""
        for name in ("host_s", "saved_bytes", "other_bytes", "launches"):
            setattr(self, name, getattr(self, name) + getattr(part, name))

    def margin(self, modules: int, records: bool) -> float:
        """The factor by which the tensors could shrink before the call would gain nothing."""
        saved, other = self.saved_bytes, self.other_bytes
        nbytes = min(saved + other, saved / _LEAST_SAVED)
        if records:  # The device waits for the host in the forward pass, and then has all of our backward pass to do.
            backward = (_WITH_BACKWARD - 1) * (other + saved / _STOCK_PASSES)
            nbytes = min(nbytes * _WITH_BACKWARD, ((saved + other) * _WITH_BACKWARD - backward) / _IN_FORWARD)
            nbytes /= 2 if self.exact else 1  # Most operators then keep their nodes, whose time is not counted.
        of_strips = self.largest / max(self.schedule.least_bytes, 1) if self.schedule else 0  # They gain memory.
        return max(nbytes / bytes_per_second(self.device) / (self.host_s + modules * _MODULE_S), of_strips)


def is_arithmetic(func: Any) -> bool:
    """Whether it is a convolution, a matrix product or attention."""
    return (name := getattr(func, "__name__", "")) in _PRODUCTS or name.startswith("conv")


def _is_slow_depthwise(input: Tensor | None = None, weight: Tensor | None = None) -> bool:
    return input is not None and weight is not None and weight.shape[1] == 1 < input.shape[1] and input.stride(-1) == 1


def _terms(func: Any, args: Any) -> int:
    """The products that add up to one element of the result."""
    if func.__name__ == "scaled_dot_product_attention":
        return 2 * args[1].shape[-2]
    if func.__name__ in _PRODUCTS:
        return args[func.__name__ == "baddbmm"].shape[-1]
    return args[1].shape[0] if "transpose" in func.__name__ else math.prod(args[1].shape[1:])


class Sizes:
    """The sizes of input at which a module is known to gain, and not to."""

    __slots__ = ("gains_from", "is_long_from", "loses_below")

    def __init__(self) -> None:
        self.loses_below, self.gains_from = 0.0, math.inf
        self.is_long_from = math.inf
        """A call of this size that does not gain, such as a loop over tiles, lets its blocks decide for themselves."""

    def learn(self, size: int, margin: float, launches: int) -> None:
        if margin >= 1:
            self.gains_from = size
            return
        # The device's time grows with the size, and the host's does not.
        self.loses_below = min(size * min(1 / max(margin, 1e-9), 8) + 1, self.gains_from)
        if launches > _QUEUED_LAUNCHES:
            self.is_long_from = min(size, self.is_long_from)

"""A chain: the fused steps of one call of a norm or of ``epilogue``, and how each operator extends them.

Each function here returns a new value. Where the chain has no place left for a step, it starts another.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.cache import cached
from ..._norms.call import Norm, Running
from ...geometry.index_maps import IndexMap
from ...geometry.integers import dense_strides, suggested_order
from ...geometry.norm import NO_NORM
from .. import sizes
from ..symbolic import identical
from ..traced import Traced
from ..views import same_layout
from .base import (
    Computed,
    Shape,
    Strides,
    Value,
    arranged,
    as_wished,
    channels_last_strides,
    count_pass,
    empty,
    pending,
    read_optional,
    wish_for,
)
from .gathers import (
    Gather,
    gathered,
    moved,
    narrowed,
    permutation_in,
    permuted,
    repeated,
    repeats_of,
    reshaped,
    unrepeated,
)
from .passes import fused_pass, measuring_pass


class Inputs(NamedTuple):
    """The operands, in the order in which they are applied."""

    source: Value
    input_bias: Value | None = None
    mean: Value | None = None
    var: Value | None = None
    """A batch norm's running statistics. A norm that has been measured has only a ``mean``, which is its table."""
    weight: Value | None = None
    bias: Value | None = None
    scale: Value | None = None
    shift: Value | None = None
    residual: Value | None = None
    act_arg: Value | None = None


class Options(NamedTuple):
    norm: str | None = None
    """``"group"``, ``"frame"``, ``"instance"``, ``"batch"``, ``"rms"`` or ``"layer"``."""
    groups: int | None = None
    eps: float | None = None
    factor: float = 1.0
    """A number that multiplies the norm's weight."""
    act: str | None = None
    act_number: float | None = None


_NO_OPTIONS = Options()
_KINDS = {"rms": "channel_rms", "layer": "channel_layer"}
_ALONE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "leaky_relu", "elu", "silu", "gelu", "hardswish", "mish")},
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}


class Chain(Value):
    __slots__ = ("options",)
    inputs: Inputs

    def __init__(self, inputs: Inputs, options: Options, dtype: torch.dtype) -> None:
        super().__init__(inputs.source.shape, dtype, inputs)
        self.options = options

    @property
    def only_adds_a_bias(self) -> bool:
        """Or it does nothing but cast."""
        return self.options is _NO_OPTIONS and not any(self.inputs[2:])

    @property
    def is_linear(self) -> bool:
        return not (self.options.norm or self.options.act or self.inputs.scale)

    @property
    def has_only_vectors(self) -> bool:
        """Whether each operand but the source is ``[C]``, so that the steps suit any part of the source's batch."""
        return all(len(value.shape) == 1 for value in self.inputs[1:] if value)

    @property
    def is_unmeasured(self) -> bool:
        """Whether it has a norm that needs statistics of whole planes, and has not been given them."""
        return self.options.norm in ("group", "frame", "instance") and not self.inputs.mean

    def cast(self, dtype: torch.dtype) -> Value | None:
        if self.only_adds_a_bias and not self.inputs.input_bias and self.inputs.source.dtype == dtype:
            return self.inputs.source if self.dtype.itemsize > dtype.itemsize else None
        return Chain(self.inputs, self.options, dtype) if dtype.itemsize < self.dtype.itemsize else None

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        source, (act, number) = self.inputs.source, self.options[-2:]
        if out is None and not (self.options.norm or any(self.inputs[1:])) and (not act or source.dtype == self.dtype):
            x = source.read(strides)  # For one step alone, torch's kernel is as fast, and needs no compiling.
            return _ALONE[act](x, *[number] * (number is not None)) if act else x.to(self.dtype)
        return self.run(self.shape, strides, out)

    def run(
        self,
        shape: Shape,
        strides: Strides | None,
        out: Tensor | None,
        pad: Shape = (),
        pad_mode: str = "constant",
        prefix: Tensor | None = None,
    ) -> Tensor:
        """One pass, with any pad, whose result has this ``shape``."""
        x, added, mean, var, weight, bias, scale, shift, residual, arg = map(read_optional, self.inputs)
        assert x is not None
        (name, groups, eps, factor, act, number), table = self.options, None
        strides = strides or (wish_for(x, shape) if out is None else None)
        if type(x) is Traced:
            x = as_wished(x, strides) if name else x
        elif not torch.is_grad_enabled():
            wish = out.stride() if out is not None else strides or x.stride()
            if name:
                x = _like_the_others(self.inputs.source, x, wish)
            if self.inputs.residual and residual is not None:
                residual = _like_the_others(self.inputs.residual, residual, wish)
            if strides and not _gives(x.shape, x.stride(), shape, strides):
                out = empty(x, shape, strides, self.dtype)
            if added is None and name in ("rms", "layer"):
                added = _zeros(x)  # It costs nothing, and the norms with and without a bias then share their kernel.
        if factor != 1:
            weight = _vector(x, factor) if weight is None else _precise(weight) * factor
        if var is None:
            table, mean = mean, None
        count_pass(f"{name}_norm" if name else "epilogue")
        norm = Norm(
            _KINDS.get(name, name) if name else NO_NORM, groups, False, eps, act, pad, pad_mode, self.dtype, number
        )
        operands = x, weight, bias, added, scale, shift, arg, residual, prefix, mean, var, None
        return fused_pass(norm, table, out, *operands)


@cached()
def _gives(input_shape: Shape, input_strides: Strides, shape: Shape, strides: Strides) -> bool:
    """Whether a new result for such an input has this layout anyway."""
    return same_layout(shape, dense_strides(shape, suggested_order(input_shape, input_strides)), strides)


def _like_the_others(value: Value, tensor: Tensor, wish: Strides) -> Tensor:
    """Fusing begins at a contiguous tensor of the model's. One more pass of it saves compiling up to three kernels."""
    is_first = value.memory.is_shown and wish[1] == 1 < tensor.stride(1) and tensor.nbytes < 4 * sizes.LEAST_COPY_BYTES
    return arranged(tensor, channels_last_strides(tensor.shape)) if is_first else tensor


def _precise(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape[1])


def _vector(like: Tensor, number: float) -> Tensor:
    return like.new_full(like.shape[1:2], number, dtype=torch.float64 if like.itemsize == 8 else torch.float32)


def converted(value: Value, dtype: torch.dtype) -> Value:
    """A wider dtype starts a chain of its own, so that its source is still stored in the narrower one."""
    if value.dtype == dtype:
        return value
    return (value.tensor is None and value.cast(dtype)) or Chain(Inputs(value), _NO_OPTIONS, dtype)


def unwidened(value: Value) -> Value:
    """The value before a cast that changed none of its elements."""
    chain = pending(value, Chain)
    if chain and chain.only_adds_a_bias and not chain.inputs.input_bias:
        return chain.inputs.source if chain.inputs.source.dtype.itemsize < chain.dtype.itemsize else value
    return value


def without_bias(value: Value) -> tuple[Value, Value | None]:
    """The value as a sum of another and a bias that has not been added yet."""
    value = unwidened(value)
    if (chain := pending(value, Chain)) and chain.only_adds_a_bias and chain.inputs.input_bias:
        return chain.inputs.source, chain.inputs.input_bias
    if (gather := pending(value, Gather)) and (chain := pending(gather.inputs[0], Chain)):
        (source, bias), first = without_bias(chain), _first_channel(gather.map, chain.shape)
        if bias and len(bias.shape) == 1 and first is not None:
            return gathered(source, gather.map), narrowed(bias, 0, first, value.shape[1])
    return value, None


@cached()
def _first_channel(index_map: IndexMap, shape: Shape) -> int | None:
    """Where a gather's dim 1 begins, if that is a range of its source's channels and no other dim moves among them."""
    plane, sample, dims = math.prod(shape[2:]), math.prod(shape[1:]), index_map.dims
    if len(dims) < 2 or len(dims[1]) != 1 or dims[1][0][1] != plane:
        return None
    first, start = divmod(index_map.offset % sample, plane)
    others = [factor for dim, factors in enumerate(dims) if dim != 1 for factor in factors]
    stays = start + sum((size - 1) * (stride % sample) for size, stride in others) < plane
    return first if stays and first + dims[1][0][0] <= shape[1] else None


def _started(value: Value) -> tuple[Inputs, Options]:
    return Inputs(*without_bias(value)), _NO_OPTIONS


def _opened(value: Value, *free: str) -> tuple[Inputs, Options]:
    """The value's own steps if they have no activation and lack these operands, or else the start of a new chain."""
    chain = pending(value, Chain)
    if chain and not (chain.only_adds_a_bias or chain.options.act or any(getattr(chain.inputs, n) for n in free)):
        return chain.inputs, chain.options
    return _started(value)


def with_bias(value: Value, bias: Value | None) -> Value:
    return value if bias is None else Chain(Inputs(value, bias), _NO_OPTIONS, value.dtype)


def normed(value: Value, options: Options, dtype: torch.dtype, **vectors: Any) -> Value:
    return Chain(Inputs(*without_bias(value), **vectors), options, dtype)


def measured(value: Value, eps: float, running: Running | None, dtype: torch.dtype, **vectors: Any) -> Value:
    """A batch norm in training. Its statistics are taken now, so ``running`` is updated once whatever follows."""
    source, bias = without_bias(value)
    norm = Norm("batch", None, False, eps, None, (), "constant", dtype)
    *updated, momentum = running or (None, None, 0.0)
    table = Computed(measuring_pass(norm, momentum, source.read(), read_optional(bias), *updated))
    return Chain(Inputs(source, bias, table, **vectors), Options("batch", eps=eps), dtype)


def activated(value: Value, act: str, arg: Value | float | None, dtype: torch.dtype) -> Value:
    gather = pending(value, Gather)
    if gather and not isinstance(arg, Value) and pending(gather.inputs[0], Chain) and gather.covers_source:
        return gathered(activated(gather.inputs[0], act, arg, dtype), gather.map)
    inputs, options = _opened(value)
    if isinstance(arg, Value):
        return Chain(inputs._replace(act_arg=arg), options._replace(act=act), dtype)
    return Chain(inputs, options._replace(act=act, act_number=arg), dtype)


def as_line(operand: Value, shape: Sequence[int]) -> Value | None:
    """An operand of the same rank as ``[C]`` or ``[B, C]``, if it is constant along all other dims."""
    if math.prod(operand.shape[2:]) > 1 or (operand.shape == shape and len(shape) > 2):
        return None
    if operand.shape[1] != shape[1]:
        operand = repeated(operand, (1, shape[1], *operand.shape[2:]))
    return reshaped(operand, operand.shape[1:2] if operand.shape[0] == 1 else operand.shape[:2])


def _smallest(operand: Value) -> Value:
    """A scale or a shift before its upsampling, which the kernels do as they read it."""
    return unrepeated(operand, repeats_of(operand))


def _combined(combine: Callable[[Tensor, Tensor], Tensor], first: Value | None, second: Value) -> Value:
    """Two lines as one."""
    return second if first is None else Computed(combine(first.read(), second.read()))


def added(value: Value, operand: Value, dtype: torch.dtype) -> Value:
    """``operand`` has the rank of ``value``, and broadcasts to its shape."""
    if line := as_line(operand, value.shape):
        return _with_line(*_opened(value), line, value, dtype)
    if (field := _smallest(operand)).shape != value.shape:
        inputs, options = _opened(value, "shift")
        return Chain(inputs._replace(shift=field), options, dtype)
    (inputs, options), (residual, bias) = _opened(value, "residual"), without_bias(operand)
    if bias and inputs.shift and len(inputs.shift.shape) > 2:
        residual, bias = operand, None
    inputs = inputs._replace(residual=residual)
    return _with_line(inputs, options, bias, value, dtype) if bias else Chain(inputs, options, dtype)


def _with_line(inputs: Inputs, options: Options, line: Value, value: Value, dtype: torch.dtype) -> Value:
    if inputs.shift and len(inputs.shift.shape) > 2:
        inputs, options = _started(value)
    if not (options.norm or inputs.scale):
        return Chain(inputs._replace(input_bias=_combined(torch.add, inputs.input_bias, line)), options, dtype)
    if not (inputs.scale or inputs.bias) and len(line.shape) == 1:
        return Chain(inputs._replace(bias=line), options, dtype)
    return Chain(inputs._replace(shift=_combined(torch.add, inputs.shift, line)), options, dtype)


def multiplied(value: Value, operand: Value, dtype: torch.dtype) -> Value:
    """``operand`` is as for ``added``."""
    line = as_line(operand, value.shape)
    inputs, options = _opened(value, "scale", "shift", "residual")
    if line and len(line.shape) == 1 and options.norm and not (inputs.weight or inputs.bias):
        return Chain(inputs._replace(weight=line), options, dtype)
    return Chain(inputs._replace(scale=line or _smallest(operand)), options, dtype)


def scaled_norm(value: Value, number: float, dtype: torch.dtype) -> Value | None:
    """A pending norm times a number, if that can go into its weight."""
    chain = pending(value, Chain)
    if not chain or not chain.options.norm or chain.options.act or any(chain.inputs[Inputs._fields.index("bias") :]):
        return None
    factor = chain.options.factor * number
    return Chain(chain.inputs, chain.options._replace(factor=1.0 if abs(factor - 1) < 1e-15 else factor), dtype)


def behind_permutation(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """The pending chain of which a value is a permutation, and the order of that."""
    if (gather := pending(value, Gather)) and (chain := pending(gather.inputs[0], Chain)):
        order = permutation_in(gather.map, chain.shape)
        return (chain, order) if order else None
    return None


def through_permutation(
    extend: Callable[[Value, Value, torch.dtype], Value], value: Value, operand: Value, dtype: torch.dtype
) -> Value:
    """Apply ``added`` or ``multiplied`` in the order of dims that the value's own chain has."""
    if (found := behind_permutation(value)) is None:
        return extend(value, operand, dtype)
    chain, order = found
    back = [order.index(dim) for dim in range(len(order))]
    return permuted(extend(chain, permuted(operand, back), dtype), order)


def by_frames(value: Value) -> Value:
    """A group norm of a video whose frames were made a batch and then put back, as one norm of each frame."""
    chain = (gather := pending(value, Gather)) and pending(gather.inputs[0], Chain)
    if not (gather and chain and chain.options.norm == "group" and chain.has_only_vectors and len(value.shape) == 5):
        return value
    batch, channels, frames, *plane = value.shape
    if not identical(chain.shape, (batch * frames, channels, *plane)):
        return value
    expected = moved(reshaped(chain, (batch, frames, channels, *plane)), 1, 2)
    if not isinstance(expected, Gather) or not identical(expected.map, gather.map):
        return value
    inputs = chain.inputs._replace(source=gathered(chain.inputs.source, gather.map))
    return Chain(inputs, chain.options._replace(norm="frame"), chain.dtype)

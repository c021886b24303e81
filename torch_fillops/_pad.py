"""``pad``, ``pad_dims`` and ``pad_dim``."""

import functools
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._arguments import NUMBER_TYPES, Number, Value, as_int, as_ints, as_value, check_tensor, dim_from_front
from ._backend import CACHE_SIZE, is_ordinary
from ._gather import gather, gather_ordinary
from ._gradients import ValueGradient
from ._library import define
from ._pad_backward import filled_parts, pad_backward
from ._values import check_value
from .errors import ArgumentError
from .geometry.dims import Mapping
from .geometry.integers import dense_strides, suggested_order, surely
from .geometry.pad import pad_mapping, padded_shape, parse_borders, parse_modes, unpadded_shape
from .kernels.internals import thread_is_plain


def pad(
    input: Tensor, pad: Sequence[SupportsIndex], mode: str | Sequence[str] = "constant", value: Value | None = None
) -> Tensor:
    """Pad ``input`` by ``pad = (lower, upper, ...)``, last dim first, as ``torch.nn.functional.pad`` does.

    ``mode`` is ``"constant"``, ``"reflect"``, ``"replicate"`` (or ``"edge"``), ``"circular"`` (or ``"wrap"``) or
    ``"symmetric"``, or one name for each pair of widths. Negative widths crop, and widths beyond the input repeat the
    pattern. Cells outside the input along a constant dim are ``value``: a number, or a tensor of one element, which
    gets a gradient. The result is a new tensor, channels-last if ``input`` is.

    >>> pad(torch.tensor([[1, 2, 3]]), (2, 0, 0, 1), ("reflect", "constant"), 9)
    tensor([[3, 2, 1, 2, 3],
            [9, 9, 9, 9, 9]])
    """
    widths, modes = as_ints(pad, "pad"), mode if type(mode) is str else ",".join(_as_names(mode))
    usual_value = value is None or (modes == "constant" and type(value) in NUMBER_TYPES)
    if thread_is_plain() and usual_value and is_ordinary(input):
        return gather_ordinary(input, _mapping(input.shape, input.stride(), widths, modes), value)
    check_tensor(input)
    filler = None if value is None else as_value(value)
    return (_PAD_TENSOR if isinstance(filler, Tensor) else _PAD)(input, widths, modes, filler)


def pad_dims(
    input: Tensor,
    lower: Sequence[SupportsIndex],
    upper: Sequence[SupportsIndex],
    mode: str | Sequence[str] = "constant",
    value: Value | None = None,
) -> Tensor:
    """``pad`` with one ``lower`` and one ``upper`` width for every dim, dim 0 first. So is a list of modes.

    >>> pad_dims(torch.tensor([[1, 2]]), (1, 0), (0, 1))
    tensor([[0, 0, 0],
            [1, 2, 0]])
    """
    check_tensor(input)
    lows, highs = as_ints(lower, "lower"), as_ints(upper, "upper")
    if len(lows) != input.dim() or len(highs) != input.dim():
        raise ValueError(
            f"lower and upper must each have a width for all {input.dim()} dims, got {len(lows)} and {len(highs)}"
        )
    widths = [width for dim in reversed(range(input.dim())) for width in (lows[dim], highs[dim])]
    return pad(input, widths, _as_names(mode)[::-1], value)


def pad_dim(
    input: Tensor,
    lower: SupportsIndex,
    upper: SupportsIndex,
    dim: SupportsIndex,
    mode: str | Sequence[str] = "constant",
    value: Value | None = None,
) -> Tensor:
    """``pad`` along ``dim`` alone, by ``lower`` cells before and ``upper`` after.

    >>> pad_dim(torch.tensor([[1, 2], [3, 4]]), 1, 0, dim=0, mode="replicate")
    tensor([[1, 2],
            [1, 2],
            [3, 4]])
    """
    check_tensor(input)
    later, names = input.dim() - 1 - dim_from_front(dim, input.dim()), _as_names(mode)
    if len(names) != 1:
        raise ValueError(f"mode must be one name, got {len(names)}")
    return pad(input, [0, 0] * later + [as_int(lower, "lower"), as_int(upper, "upper")], names, value)


def _as_names(mode: str | Sequence[str]) -> list[str]:
    if isinstance(mode, str):
        return mode.split(",")
    if not isinstance(mode, Sequence) or not all(isinstance(name, str) for name in mode):
        raise TypeError(f"mode must be a name or a sequence of names, got {mode!r}")
    return list(mode)


@functools.lru_cache(CACHE_SIZE)
def _mapping(shape: tuple[int, ...], strides: tuple[int, ...], pad: tuple[int, ...], mode: str) -> Mapping:
    return pad_mapping(shape, strides, parse_borders(len(shape), pad, mode))


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | Tensor | None = None) -> Tensor:
    mapping = _mapping(input.shape, input.stride(), tuple(pad), mode)
    if value is None:
        return gather(input, mapping)
    if mode != "constant":
        _check_value(input, mode, value, readable=True)
    return gather(input, mapping, value)


def _check_value(input: Tensor, mode: str, value: Any, *, readable: bool) -> None:
    check_value(value, input)
    if value is None or "constant" in parse_modes(mode):
        return
    if isinstance(value, Tensor):  # Reading one on a GPU would stall the stream.
        unused = not value.is_cpu or (readable and bool(value != 0))
    else:
        unused = surely(value != 0)
    if unused:
        raise ArgumentError(f"value must be None or 0 when no dim is constant, got another value in mode {mode!r}")


def _pad_fake(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    _check_value(input, mode, value, readable=False)
    return _empty_in_layout_of(input, padded_shape(input.shape, parse_borders(input.dim(), pad, mode)))


def _pad_backward_fake(grad: Tensor, pad: Sequence[int], mode: str) -> Tensor:
    return _empty_in_layout_of(grad, unpadded_shape(grad.shape, parse_borders(grad.dim(), pad, mode)))


def _empty_in_layout_of(input: Tensor, shape: Sequence[int]) -> Tensor:
    return input.new_empty_strided(shape, dense_strides(shape, suggested_order(input.shape, input.stride())))


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, widths: Sequence[int], mode: str, value: Number | Tensor | None) -> Tensor:
        ctx.widths, ctx.mode = widths, mode
        ctx.value_gradient = ValueGradient(value) if isinstance(value, Tensor) else None
        return pad(input, widths, mode, value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, Tensor | None]:
        for_input = for_value = None
        if ctx.needs_input_grad[0]:
            for_input = _PAD_BACKWARD(grad, ctx.widths, ctx.mode)
        if ctx.needs_input_grad[3]:
            for_value = ctx.value_gradient(*filled_parts(grad, parse_borders(grad.dim(), ctx.widths, ctx.mode)))
        return for_input, None, None, for_value


def _differentiate_pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    return _Pad.apply(input, pad, mode, value)


class _PadBackward(torch.autograd.Function):
    """Both directions are linear, so each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, widths: Sequence[int], mode: str) -> Tensor:
        ctx.widths, ctx.mode = widths, mode
        return _PAD_BACKWARD(grad, widths, mode)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return pad(grad, ctx.widths, ctx.mode), None, None


_PAD, _PAD_TENSOR = (
    define(schema, _pad, _pad_fake, _differentiate_pad)
    for schema in (
        'pad(Tensor input, SymInt[] pad, str mode="constant", Scalar? value=None) -> Tensor',
        'pad.Tensor(Tensor input, SymInt[] pad, str mode="constant", Tensor? value=None) -> Tensor',
    )
)
_PAD_BACKWARD = define(
    "_pad_backward(Tensor grad, SymInt[] pad, str mode) -> Tensor", pad_backward, _pad_backward_fake, _PadBackward.apply
)

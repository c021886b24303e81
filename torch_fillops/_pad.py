"""``pad``."""

import functools
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._arguments import NUMBER_TYPES, Number, Value, as_int, as_ints, as_value, check_tensor, dim_from_front
from ._backend import CACHE_SIZE, is_ordinary
from ._batching import Batching
from ._gather import gather, gather_ordinary
from ._gradients import Like, value_gradient
from ._library import define
from ._pad_backward import filled_parts, pad_backward
from ._storage import stored_alike
from ._values import check_value
from .errors import ArgumentError
from .geometry.dims import Mapping
from .geometry.integers import dense_strides, memory_order, surely
from .geometry.pad import (
    Prefix,
    cropped_shape,
    joined_shape,
    pad_mapping,
    padded_shape,
    parse_borders,
    parse_modes,
    part_borders,
    result_order,
    unpadded_shape,
)
from .kernels.internals import has_plain_keys, thread_is_plain

Format = torch.memory_format | None


def pad(
    input: Tensor,
    pad: Sequence[SupportsIndex],
    mode: str | Sequence[str] = "constant",
    value: Value | None = None,
    *,
    prefix: Tensor | None = None,
    prefix_dim: SupportsIndex = 2,
    memory_format: Format = None,
) -> Tensor:
    """Pad ``input`` by ``pad = (lower, upper, ...)``, last dim first, as ``torch.nn.functional.pad`` does.

    ``mode`` is ``"constant"``, ``"reflect"``, ``"replicate"`` (or ``"edge"``), ``"circular"`` (or ``"wrap"``) or
    ``"symmetric"``, or one name for each pair of widths. Negative widths crop, and widths beyond the input repeat the
    pattern. Cells outside the input along a constant dim are ``value``: a number, or a tensor of one element, which
    gets a gradient. The result is a new tensor in ``memory_format``, by default channels-last if ``input`` is.

    With a ``prefix``, what is padded is ``torch.cat([prefix, input], prefix_dim)``, which is never built.

    >>> pad(torch.tensor([[1, 2, 3]]), (2, 0, 0, 1), ("reflect", "constant"), 9)
    tensor([[3, 2, 1, 2, 3],
            [9, 9, 9, 9, 9]])
    """
    widths, modes = as_ints(pad, "pad"), mode if type(mode) is str else ",".join(mode_names(mode))
    if memory_format is not None and not isinstance(memory_format, torch.memory_format):
        raise TypeError(f"memory_format must be a torch.memory_format or None, got {memory_format!r}")
    joint = 2
    if prefix is not None:
        check_tensor(input)
        check_tensor(prefix, "prefix")
        joint = as_int(prefix_dim, "prefix_dim")
        if prefix.dtype != input.dtype:
            dtype = torch.promote_types(prefix.dtype, input.dtype)
            prefix, input = prefix.to(dtype), input.to(dtype)
    usual_value = value is None or (modes == "constant" and type(value) in NUMBER_TYPES)
    if thread_is_plain() and usual_value and is_ordinary(input):
        if prefix is None:
            return gather_ordinary(input, _mapping(input.shape, input.stride(), widths, modes, memory_format), value)
        if is_ordinary(prefix):
            mapping = _mapping(
                input.shape, input.stride(), widths, modes, memory_format, _as_prefix(prefix, joint, input)
            )
            return gather_ordinary(input, mapping, value, prefix)
    check_tensor(input)
    filler = None if value is None else as_value(value)
    return (_PAD_TENSOR if isinstance(filler, Tensor) else _PAD)(
        input, widths, modes, filler, prefix, joint, memory_format
    )


def mode_names(mode: str | Sequence[str]) -> list[str]:
    if isinstance(mode, str):
        return mode.split(",")
    if not isinstance(mode, Sequence) or not all(isinstance(name, str) for name in mode):
        raise TypeError(f"mode must be a name or a sequence of names, got {mode!r}")
    return list(mode)


@functools.lru_cache(CACHE_SIZE)
def _mapping(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    pad: tuple[int, ...],
    mode: str,
    memory_format: Format = None,
    prefix: Prefix | None = None,
) -> Mapping:
    return pad_mapping(shape, strides, parse_borders(len(shape), pad, mode), memory_format, prefix)


def _as_prefix(prefix: Tensor | None, dim: int, input: Tensor) -> Prefix | None:
    if prefix is None:
        return None
    if prefix.dtype != input.dtype:
        raise TypeError(f"prefix must have the dtype of input, {input.dtype}, got {prefix.dtype}")
    if prefix.device != input.device:
        raise ArgumentError(f"prefix must be on the device of input, {input.device}, got {prefix.device}")
    return Prefix(dim_from_front(dim, input.dim(), "prefix_dim"), prefix.shape, prefix.stride())


def _pad(
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: Number | Tensor | None = None,
    prefix: Tensor | None = None,
    prefix_dim: int = 2,
    memory_format: Format = None,
) -> Tensor:
    if prefix is not None and prefix.dtype == input.dtype:
        input, prefix = stored_alike([input, prefix])
    mapping = _mapping(
        input.shape, input.stride(), tuple(pad), mode, memory_format, _as_prefix(prefix, prefix_dim, input)
    )
    if value is not None and mode != "constant":
        _check_value(input, mode, value, readable=True)
    return gather(input, mapping, 0 if value is None else value, prefix)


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


def _pad_fake(input: Tensor, *args: Any) -> Tensor:
    shape, order = checked_result(input, *args)
    return input.new_empty_strided(shape, dense_strides(shape, order))


def checked_result(
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: Any = None,
    prefix: Tensor | None = None,
    prefix_dim: int = 2,
    memory_format: Format = None,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Its shape and the order of its dims, after the checks that need no data."""
    _check_value(input, mode, value, readable=False)
    extents = joined_shape(input.shape, _as_prefix(prefix, prefix_dim, input))
    shape = padded_shape(extents, parse_borders(input.dim(), pad, mode))
    return shape, result_order(input.shape, input.stride(), memory_format)


def _pad_backward_fake(
    grad: Tensor, pad: Sequence[int], mode: str, prefix_dim: int = 0, prefix_size: int = 0, for_prefix: bool = False
) -> Tensor:
    borders = parse_borders(grad.dim(), pad, mode)
    borders = part_borders(unpadded_shape(grad.shape, borders), borders, (prefix_dim, prefix_size, for_prefix))
    shape = cropped_shape(grad.shape, borders)
    return grad.new_empty_strided(shape, dense_strides(shape, memory_order(grad.shape, grad.stride())))


def source_gradient(grad: Tensor, pad: Sequence[int], mode: str, *part: Any) -> Tensor:
    """``pad_backward``, through its operator unless nothing needs to see the call."""
    is_direct = thread_is_plain() and is_ordinary(grad) and has_plain_keys(grad)
    return (pad_backward if is_direct else _PAD_BACKWARD)(grad, pad, mode, *part)


def _pad_gradients(
    grad: Tensor,
    input: Like,
    pad: Sequence[int],
    mode: str,
    value: Any,
    prefix: Like | None,
    prefix_dim: int,
    _: Format,
) -> list[Tensor | None]:
    joint = (0, 0) if prefix is None else (prefix_dim % grad.dim(), prefix.shape[prefix_dim])
    gradients = [source_gradient(grad, pad, mode, *joint) if input.requires_grad else None]
    gradients += value_gradient(value, lambda: filled_parts(grad, parse_borders(grad.dim(), pad, mode)))
    if prefix is not None:
        gradients.append(source_gradient(grad, pad, mode, *joint, True) if prefix.requires_grad else None)
    return gradients


def _pad_backward_gradients(
    grad: Tensor, padded: Like, pad: Sequence[int], mode: str, prefix_dim: int, prefix_size: int, for_prefix: bool
) -> list[Tensor]:
    """The pad itself, with zeros for the other source."""
    if not for_prefix and surely(prefix_size == 0):
        return [_PAD(grad, pad, mode)]
    shape = list(cropped_shape(padded.shape, parse_borders(grad.dim(), pad, mode)))
    shape[prefix_dim] -= grad.shape[prefix_dim]
    zeros = padded._replace(shape=torch.Size(shape)).zeros()
    prefix, input = (grad, zeros) if for_prefix else (zeros, grad)
    return [_PAD(input, pad, mode, None, prefix, prefix_dim)]


def _pad_samples(
    input: Tensor,
    pad: Sequence[int],
    mode: str,
    value: Any,
    prefix: Tensor | None,
    prefix_dim: int,
    memory_format: Format,
) -> tuple[Any, ...]:
    """The samples of a ``vmap`` are dim 0. Each result is contiguous, since no format is channels-last for all."""
    parse_borders(input.dim() - 1, pad, mode)
    result_order(input.shape[1:], input.stride()[1:], memory_format)
    joint = 2 if prefix is None else 1 + dim_from_front(prefix_dim, input.dim() - 1, "prefix_dim")
    return input, pad, mode, value, prefix, joint, torch.contiguous_format


def _pad_backward_samples(grad: Tensor, pad: Sequence[int], mode: str, prefix_dim: int, *part: Any) -> tuple[Any, ...]:
    return grad, pad, mode, prefix_dim + 1, *part


_JOINED = "Tensor? prefix=None, int prefix_dim=2, MemoryFormat? memory_format=None"
_PAD, _PAD_TENSOR = (
    define(schema, _pad, _pad_fake, _pad_gradients, Batching(0, _pad_samples))
    for schema in (
        f'pad(Tensor input, SymInt[] pad, str mode="constant", Scalar? value=None, {_JOINED}) -> Tensor',
        f'pad.Tensor(Tensor input, SymInt[] pad, str mode="constant", Tensor? value=None, {_JOINED}) -> Tensor',
    )
)
_PAD_BACKWARD = define(
    "_pad_backward(Tensor grad, SymInt[] pad, str mode, int prefix_dim=0, SymInt prefix_size=0, bool for_prefix=False)"
    " -> Tensor",
    pad_backward,
    _pad_backward_fake,
    _pad_backward_gradients,
    Batching(0, _pad_backward_samples),
)

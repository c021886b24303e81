"""Views of plain tensors, in the forms that cost the backward pass least. That of ``as_strided`` fills and copies."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._compat.subclasses import reshape_alias
from .._core.cache import cached
from ..geometry.integers import contiguous_strides, dense_strides
from .traced import Traced

Shape = tuple[int, ...]
Strides = tuple[int, ...]
_Order = tuple[int, ...] | None
"""Dims, outermost first. None stands for their own order."""


def same_layout(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return all(a == b for size, a, b in zip(shape, first, second, strict=True) if size > 1)


def view_of(tensor: Tensor, shape: Shape, strides: Strides, offset: int) -> Tensor:
    """``as_strided`` from the tensor's own first element. A mode sees no absolute offset."""
    if not offset:
        records = torch.is_grad_enabled() and tensor.requires_grad
        orders = records and _as_reshape(tensor.shape, tensor.stride(), tuple(shape), strides)
        return _reshaped(tensor, shape, strides, *orders) if orders else tensor.as_strided(shape, strides)
    if has_torch_function_unary(tensor):
        return handle_torch_function(view_of, (tensor,), tensor, shape, strides, offset)
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def with_gradient_in_its_layout(weight: Tensor) -> Tensor:
    """A view whose backward pass puts a gradient of any layout in that of ``weight``, if this is dense."""
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return weight
    if type(weight) is Traced:
        return handle_torch_function(with_gradient_in_its_layout, (weight,), weight)
    if weight.is_contiguous():
        return weight.view(-1).view(weight.shape)
    own, flat = (weight.shape, weight.stride()), ((weight.numel(),), (1,))
    return view_of(view_of(weight, *flat, 0), *own, 0) if _as_reshape(*own, *flat) else weight


@cached()
def _as_reshape(own_shape: Shape, own_strides: Strides, shape: Shape, strides: Strides) -> tuple[_Order, _Order] | None:
    """The orders in which one layout is a reshape of the other, if both are dense and have the same elements."""
    if own_shape == shape and same_layout(shape, own_strides, strides):
        return None, None
    if math.prod(own_shape) != math.prod(shape):
        return None
    orders: list[_Order] = []
    for extents, steps in ((own_shape, own_strides), (shape, strides)):
        order = tuple(sorted(range(len(steps)), key=steps.__getitem__, reverse=True))
        if not same_layout(extents, steps, dense_strides(extents, order[::-1])):
            return None
        orders.append(None if same_layout(extents, steps, contiguous_strides(extents)) else order)
    return orders[0], orders[1]


def _reshaped(tensor: Tensor, shape: Shape, strides: Strides, before: _Order, after: _Order) -> Tensor:
    tensor = tensor.permute(before) if before else tensor
    if after:
        shape, strides = (tuple(numbers[dim] for dim in after) for numbers in (shape, strides))
    if (tensor.shape, tensor.stride()) != (shape, strides) or not (before or after):
        is_plain = 1 not in shape and tensor.is_contiguous()  # `view` is quicker, but picks the strides of unit dims.
        tensor = tensor.view(shape) if is_plain else reshape_alias(tensor, shape, strides)
    return tensor.permute([after.index(dim) for dim in range(len(after))]) if after else tensor

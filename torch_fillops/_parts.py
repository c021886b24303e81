"""What the fills of regions, tails and blocks share: the fill of one tensor, its gradient, and its traced form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import Number, dim_from_front
from ._backend import HAS_TRITON, uses_kernels
from ._fill import cells_for_copies
from ._gradients import Like
from ._indices import Checked, as_dim, check_index_tensor
from ._parts_with_torch import fill_part_with_torch, host_copy
from ._values import check_value, stored_cell, value_pattern
from .geometry.entries import indexed_dims
from .kernels.records import Select

if HAS_TRITON:
    from ._entries import fill_entries

PartFill = Callable[[Tensor, Tensor, Any, Any], object]
"""An operator, as ``(input, indices, value, dim)``."""


def fill_part(select: Select, input: Tensor, indices: Checked, value: Number | Tensor, dim: int | None) -> None:
    """The fill itself, below autograd, with ``dim`` counted from the front."""
    if uses_kernels(input):
        pattern, _keep_alive = value_pattern(value, input)
        fill_entries(select, input, indices, pattern, dim)
    else:
        fill_part_with_torch(select, input, host_copy(indices), stored_cell(value, input), dim)


def check_part(select: Select, input: Tensor, indices: Tensor, value: Number | Tensor, dim: int | None) -> None:
    """The checks that need no data."""
    as_dim(select, input, dim)
    check_index_tensor(select, indices, input)
    check_value(value, input)


def fill_parts_by_copies(
    select: Select, fill: PartFill, tensors: Sequence[Tensor], indices: Tensor, value: Number | Tensor, dim: int | None
) -> None:
    """For the views and dtypes that the compiler cannot hand to our operators: fill a mask, and rewrite it all."""
    masks = []
    for tensor in tensors:
        check_part(select, tensor, indices, value, dim)
        indexed = indexed_dims(select, tensor.dim(), as_dim(select, tensor, dim))
        shape = [size if d in indexed else 1 for d, size in enumerate(tensor.shape)]
        masks.append(torch.zeros(shape, dtype=torch.bool, device=tensor.device))
        fill(masks[-1], indices, True, dim)
    for tensor, mask, cell in zip(tensors, masks, cells_for_copies(tensors, [value] * len(tensors)), strict=True):
        tensor.copy_(torch.where(mask, cell, tensor))


def part_gradients(fill: PartFill, grad: Tensor, indices: Tensor, value: Any, dim: int | None) -> list[Tensor | None]:
    kept = grad.clone()
    fill(kept, indices, 0, dim)
    return [kept, None] if isinstance(value, Like) else [kept]


def dim_before_samples(tensor: Tensor, dim: int) -> int:
    """The ``dim`` of a sample, checked, in a tensor whose last dim holds the samples of a ``vmap``."""
    dim_from_front(dim, tensor.dim() - 1)
    return dim - 1 if dim < 0 else dim

"""What the fills of regions, tails and blocks share: the fill of one tensor, its gradient, and its traced form."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core.arguments import Scalar, dim_from_front
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.indices import Checked, as_dim, as_part
from .._core.values import check_value, stored_element, value_pattern
from .._library.gradients import TensorMeta
from ..kernels.common.records import Select
from .fallback import fill_part_fallback, host_copy
from .fill import elements_for_copies
from .masks import mask_of

if HAS_TRITON:
    from .entries import fill_entries

PartFill = Callable[..., object]
"""An operator, called as ``fill(input, indices, value, dim)``."""


def fill_part(select: Select, input: Tensor, indices: Checked, value: Scalar, dim: int | None) -> None:
    """Fill the part of one view that ``as_part`` has checked, below autograd."""
    if uses_kernels(input):
        pattern, _keep_alive = value_pattern(value, input)
        fill_entries(select, input, indices, pattern, dim)
    else:
        fill_part_fallback(select, input, host_copy(indices), stored_element(value, input), dim)


def check_part(select: Select, input: Tensor, indices: Tensor, value: Scalar, dim: int | None) -> None:
    """The fake of these operators."""
    as_part(select, input, indices, dim)
    check_value(value, input)


def fill_parts_by_copies(
    select: Select, tensors: Sequence[Tensor], indices: Tensor, value: Scalar, dim: int | None
) -> None:
    """Rewrite each whole tensor through a mask, where a compiler or an exporter cannot call our operator."""
    masks = []
    for tensor in tensors:
        check_part(select, tensor, indices, value, dim)
        masks.append(mask_of(select, tensor.shape, indices.to(tensor.device), as_dim(select, tensor, dim)))
    for tensor, mask, element in zip(tensors, masks, elements_for_copies(tensors, [value] * len(tensors)), strict=True):
        tensor.copy_(torch.where(mask, element, tensor))


def part_gradients(
    fill: PartFill, grad: Tensor, indices: Tensor, value: object, dim: int | None
) -> list[Tensor | None]:
    """Filled elements get no gradient, and neither does a tensor value."""
    kept = grad.clone()
    fill(kept, indices, 0, dim)
    return [kept, None] if isinstance(value, TensorMeta) else [kept]


def dim_before_samples(tensor: Tensor, dim: int) -> int:
    """The ``dim`` of a sample, checked, in a tensor whose last dim holds the samples of a ``vmap``."""
    dim_from_front(dim, tensor.dim() - 1)
    return dim - 1 if dim < 0 else dim

"""The regions, tails or blocks of a tensor as a mask, from torch's own operators. Sizes may be symbolic."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..geometry.entries import indexed_dims
from ..kernels.common.records import Select


def mask_of(select: Select, shape: Sequence[int], indices: Tensor, dim: int | None) -> Tensor:
    """It broadcasts to ``shape``. The indices are clipped as the kernels clip them."""
    count, indices = math.prod(shape) if dim is None else shape[dim], indices.long()
    if select == Select.TAILS:
        lengths = indices[:, None]
        mask = (torch.arange(count, device=indices.device) >= lengths) & (lengths >= 0)
    else:
        begins, ends = indices.unbind(1) if select == Select.REGIONS else (indices, indices.clamp(-1, count) + 1)
        begins, ends = (each.clamp(0, count) for each in (begins, ends))
        opens = (begins < ends).to(torch.int32)
        changes = opens.new_zeros(count + 1).scatter_add(0, torch.cat([begins, ends]), torch.cat([opens, -opens]))
        mask = changes.cumsum(0, dtype=torch.int32)[:-1] > 0
    indexed = indexed_dims(select, len(shape), dim)
    return mask.reshape([size if at in indexed else 1 for at, size in enumerate(shape)])

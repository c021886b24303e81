"""Ids, regions and offsets as the kernels read them from memory, in int32 or int64."""

import triton
import triton.language as tl

from .records import Indices
from .words import pointer


@triton.jit
def read_index(indices: Indices, item: tl.tensor, skip: tl.tensor) -> tl.tensor:
    """The index that lies ``skip`` bytes into each item, or -1 past the last item."""
    at = item * indices.step + indices.address + skip
    narrow = tl.load(pointer(at, 4), (item < indices.items) & (indices.width == 4), -1)
    wide = tl.load(pointer(at, 8), (item < indices.items) & (indices.width == 8), -1)
    return tl.where(indices.width == 4, narrow.to(tl.int64), wide)


@triton.jit
def read_regions(indices: Indices, item: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Begins and ends with ``0 <= begin <= end <= limit``."""
    begin = tl.minimum(tl.maximum(read_index(indices, item, 0), 0), limit)
    return begin, tl.minimum(tl.maximum(read_index(indices, item, indices.gap), begin), limit)

"""Indices as the kernels read them: clipped, so that no index can reach outside its tensor."""

import triton
import triton.language as tl

from .launch import Launch
from .records import GROUP_RANGES, LINE_BYTES, Indices
from .words import pointer

_GROUP, _LINE = tl.constexpr(GROUP_RANGES), tl.constexpr(LINE_BYTES)
_GROUPS_WEIGHED = 8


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


@triton.jit
def read_tails(indices: Indices, item: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each tail as a region of all the rows, laid end to end. A negative length has an empty tail."""
    length = read_index(indices, item, 0)
    return item * limit + tl.where(length < 0, limit, tl.minimum(length, limit)), (item + 1) * limit


@triton.jit
def weigh_kernel(
    address: tl.tensor,
    items: tl.tensor,
    step: tl.tensor,
    gap: tl.tensor,
    width: tl.tensor,
    work: tl.tensor,
    limit: tl.tensor,
    unit: tl.tensor,
    layout: "tuple[()]",
    GROUPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Write 0, and then the work of each group of regions: their bytes, and a line for each that is not empty."""
    first = tl.program_id(0).to(INDEX) * GROUPS - 1
    item = first * _GROUP + tl.arange(0, GROUPS * _GROUP)
    begin, end = read_regions(Indices(address, items, step, gap, width, work), tl.where(item < 0, items, item), limit)
    weights = tl.sum(tl.where(end > begin, (end - begin) * unit + _LINE, 0).reshape(GROUPS, _GROUP), 1)
    group = first + tl.arange(0, GROUPS)
    tl.store(pointer(work, 8) + (group + 1), weights, group * _GROUP < items)


WEIGH = Launch(weigh_kernel, None, (), 64, GROUPS=_GROUPS_WEIGHED)


def weigh(device: int, indices: Indices, limit: int, unit: int) -> None:
    """Fill ``indices.work`` with the numbers whose running sums it must hold."""
    places = -(-indices.items // GROUP_RANGES) + 1
    WEIGH[device](-(-places // _GROUPS_WEIGHED), *indices, limit, unit)

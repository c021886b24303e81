"""Indices as the kernels read them: clipped, so that no index can reach outside its tensor."""

import triton
import triton.language as tl

from ..common.indices import read_index, read_regions
from ..common.launch import Launch
from ..common.records import LINE_BYTES, Indices, Select, ceil_div
from ..common.words import pointer
from .records import GROUP_RANGES, Cut, Positions

WHOLE, BLOCKS, REGIONS, TAILS, _ = (tl.constexpr(int(select)) for select in Select)
_HEAD, _TAIL = tl.constexpr(int(Cut.HEAD)), tl.constexpr(int(Cut.TAIL))
_GROUP, _LINE = tl.constexpr(GROUP_RANGES), tl.constexpr(LINE_BYTES)
_GROUPS_WEIGHED = 8


@triton.jit
def listed_ids(ids: Indices, group: tl.tensor) -> tl.tensor:
    """How many ids a group has before the negative ones at its end, with which a CUDA graph's fixed list is padded."""
    place = tl.arange(0, _GROUP)
    return tl.max(tl.where(read_index(ids, group * _GROUP + place, 0) >= 0, place + 1, 0)).to(tl.int64)


@triton.jit
def _cut(begin: tl.tensor, end: tl.tensor, positions: Positions) -> tuple[tl.tensor, tl.tensor]:
    """One ``Cut`` of each region."""
    first = (begin + positions.grain - 1) // positions.grain
    beyond = tl.maximum(end // positions.grain, first)
    is_head, is_tail = positions.cut == _HEAD, positions.cut == _TAIL
    return (
        tl.where(is_head, begin, tl.where(is_tail, beyond * positions.grain, first)),
        tl.where(is_head, tl.minimum(first * positions.grain, end), tl.where(is_tail, end, beyond)),
    )


@triton.jit
def read_ranges(
    indices: Indices, item: tl.tensor, positions: Positions, SELECT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The positions that each item stands for. A range lies within the entry, unless it is empty: ``begin >= end``."""
    limit = positions.limit
    if SELECT == TAILS:  # The rows lie end to end.
        length = read_index(indices, item, 0)
        begin, end = item * limit + tl.where(length < 0, limit, tl.minimum(length, limit)), (item + 1) * limit
    else:
        begin, end = read_regions(indices, item, limit)
        if positions.cut != 0:
            begin, end = _cut(begin, end, positions)
    return begin, end


@triton.jit
def fill_weigh_regions_kernel(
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


WEIGH = Launch.of(fill_weigh_regions_kernel, None, (), 64, GROUPS=_GROUPS_WEIGHED)


def weigh(device: int, indices: Indices, limit: int, unit: int) -> None:
    """Fill ``indices.work`` with the numbers whose running sums it must hold."""
    places = ceil_div(indices.items, GROUP_RANGES) + 1
    WEIGH[device](ceil_div(places, _GROUPS_WEIGHED), *indices, limit, unit)

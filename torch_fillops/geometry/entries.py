"""The entries of the table-driven fill: a view as cache lines, and how many programs its part takes."""

import math
from collections.abc import Iterable, Sequence

from ..kernels.records import GROUP_RANGES, LINE_BYTES, TILE_LINES, Entry, Lines, Positions, Select, Step
from .fill import Footprint, footprint, row_alignment
from .integers import divisor

_RANGE_PROGRAMS = 4096
"""Ranges of unknown size get this many programs at most, beyond one for each group. The idle ones cost time too."""
_GROUP_PROGRAMS = 256
"""So many programs come near to the speed of memory, should one group hold all the work."""
_UNWEIGHED_GROUPS = 32


def indexed_dims(select: Select, rank: int, dim: int | None) -> tuple[int, ...]:
    """The dims whose positions the ranges count, in row-major order."""
    if dim is None:
        return tuple(range(rank))
    return (0, dim) if select == Select.TAILS else (dim,)


def whole_entry(view: Footprint, start: int) -> Entry:
    """For a view that begins ``start`` bytes into a cache line."""
    return Entry(_lines(view, *row_alignment(view, start)))


def part_entry(
    select: Select, shape: Sequence[int], strides: Sequence[int], itemsize: int, start: int, dim: int | None
) -> Entry:
    """For blocks, regions or tails of a view that is not empty."""
    if select == Select.BLOCKS:
        assert dim is not None
        block = footprint((*shape[:dim], *shape[dim + 1 :]), (*strides[:dim], *strides[dim + 1 :]), itemsize)
        stride = strides[dim] * itemsize
        starts = row_alignment(Footprint(block.run, (*block.dims, (shape[dim], stride))), start)
        return Entry(_lines(block, *starts), Positions(shape[dim], stride))

    indexed = indexed_dims(select, len(shape), dim)
    dims = [(size, stride * itemsize) for size, stride in zip(shape, strides, strict=True)]
    others = sorted((dims[d] for d in range(len(dims)) if d not in indexed and strides[d]), key=lambda d: d[1])
    # Dims that lie inside a position in memory belong to it, and the rest repeat the ranges.
    inside = others if dim is None or shape[dim] == 1 else [d for d in others if d[1] < dims[dim][1]]
    outside = merged(others[len(inside) :])
    (run, _), *row_dims = merged([(itemsize, 1), *inside, *(dims[d] for d in reversed(indexed))], keep_first=True)
    view = Footprint(run, (*row_dims, *outside))
    align, slack = row_alignment(view, start)
    limit = math.prod(shape) if dim is None else shape[dim]
    positions = Positions(limit, itemsize * _count(inside), divisor(run, 64), slack, _count(row_dims), _count(outside))
    return Entry(_lines(view, align, slack), positions)


def needs_weights(select: Select, items: int) -> bool:
    """Whether ranges on the device are too many to give each group programs for the worst case."""
    return select == Select.REGIONS and groups(items) > _UNWEIGHED_GROUPS


def groups(items: int) -> int:
    return -(-items // GROUP_RANGES)


def programs_for(select: Select, entry: Entry, items: int) -> int:
    """The programs for indices that the host does not read."""
    if select == Select.BLOCKS:
        return -(-entry.lines.total * items // TILE_LINES)
    count, tiles = groups(items), -(-entry.lines.total // TILE_LINES)
    if select == Select.TAILS:  # A group reaches its own rows only.
        return count * -(-min(tiles, _RANGE_PROGRAMS) // count)
    if needs_weights(select, items):
        return count + min(tiles, _RANGE_PROGRAMS)
    return count * min(tiles, max(_RANGE_PROGRAMS // count, _GROUP_PROGRAMS))


def programs_for_work(entry: Entry, items: int, work: int) -> int:
    """The programs for regions whose work the host has summed."""
    tiles = work * entry.positions.copies * entry.lines.per_row.value // (entry.lines.run * TILE_LINES)
    return groups(items) + min(tiles, _RANGE_PROGRAMS)


def merged(dims: Sequence[tuple[int, int]], *, keep_first: bool = False) -> list[tuple[int, int]]:
    """Join each ``(size, stride)`` to the one before it where that keeps the order of the cells."""
    joined = list(dims[:keep_first])
    for size, stride in dims[keep_first:]:
        if size > 1 and joined and stride == joined[-1][0] * joined[-1][1]:
            joined[-1] = (joined[-1][0] * size, joined[-1][1])
        elif size > 1:
            joined.append((size, stride))
    return joined


def _lines(view: Footprint, align: int, slack: int) -> Lines:
    per_row = -(-(slack + view.run) // LINE_BYTES)
    steps = tuple(Step(divisor(size, 64), stride) for size, stride in view.dims)
    return Lines(view.run, align, divisor(per_row, 64), per_row * _count(view.dims), steps)


def _count(dims: Iterable[tuple[int, int]]) -> int:
    return math.prod(size for size, _ in dims)

"""The entries of the table-driven fill: a view as cache lines, and how many programs its part takes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..kernels.common.records import LINE_BYTES, Select, Step
from ..kernels.fill.records import GROUP_RANGES, TILE_LINES, Cut, Entry, Lines, Positions
from .fill import Footprint, footprint, row_alignment
from .integers import fast_divmod, merged


class Budget(NamedTuple):
    """The most programs for indices that the host has not read. One that finds nothing to do still costs time."""

    blind: int
    """For regions and tails whose work nothing has summed, unless they have more groups."""
    group: int
    """The least that each group gets. So many nearly reach the speed of memory, should one group hold all the work."""
    blocks: int
    weighed: int


GPU_BUDGET = Budget(blind=4096, group=768, blocks=8192, weighed=16384)
"""From an H200, where an idle program costs 1 to 2 ns. Under the interpreter it costs milliseconds."""
INTERPRETER_BUDGET = Budget(blind=32, group=16, blocks=32, weighed=64)

_UNWEIGHED_GROUPS = 16
_TILES_EACH = 3
"""For regions of known size. Several tiles share the cost of reading and summing a group."""
_LEAST_CUT = 2**18
"""A smaller view is not worth two more launches."""


def indexed_dims(select: Select, rank: int, dim: int | None) -> tuple[int, ...]:
    """The dims whose positions the ranges count, in row-major order."""
    if dim is None:
        return tuple(range(rank))
    return (0, dim) if select == Select.TAILS else (dim,)


def whole_entry(view: Footprint, start: int) -> Entry:
    """The entry for all of a view that begins ``start`` bytes into a cache line."""
    return Entry(_lines(view, *row_alignment(view, start)))


def part_entries(
    select: Select, shape: Sequence[int], strides: Sequence[int], itemsize: int, start: int, dim: int | None
) -> tuple[Entry, ...]:
    """The entries for blocks, regions or tails of a view that is not empty. There is one, but for this case.

    Where a view is permuted, elements in row-major order lie far apart. So regions are cut at whole indices of the dim
    that is innermost in memory. Their bodies are then filled in the order of memory, and only their ends by element.
    """
    dims = [(size, stride * itemsize) for size, stride in zip(shape, strides, strict=True)]
    if select == Select.BLOCKS and dim is not None:
        block = footprint((*shape[:dim], *shape[dim + 1 :]), (*strides[:dim], *strides[dim + 1 :]), itemsize)
        every_block = Footprint(block.run, (*block.dims, dims[dim]))
        return (Entry(_lines(block, *row_alignment(every_block, start)), Positions(*dims[dim])),)
    elements = math.prod(shape)
    lines, positions = _ranged(dims, indexed_dims(select, len(shape), dim), itemsize, start)
    positions = positions._replace(limit=elements if dim is None else shape[dim])
    moving = [d for d, (size, stride) in enumerate(dims) if size > 1 and stride]
    innermost = min(moving, key=lambda d: strides[d], default=len(shape))
    grain = math.prod(shape[innermost + 1 :])
    if dim is not None or grain == 1 or elements < _LEAST_CUT:
        return (Entry(lines, positions),)
    body = _ranged(dims, range(innermost + 1), itemsize, start)
    return (
        *(Entry(lines, positions._replace(cut=int(cut), grain=grain)) for cut in (Cut.HEAD, Cut.TAIL)),
        Entry(body.lines, body.positions._replace(limit=elements, cut=int(Cut.BODY), grain=grain)),
    )


def needs_weights(select: Select, items: int) -> bool:
    """Whether ranges on the device are too many to give each group programs for the worst case."""
    return items > _UNWEIGHED_GROUPS * GROUP_RANGES and select == Select.REGIONS


def groups(items: int) -> int:
    return -(-items // GROUP_RANGES)


def block_programs(entries: int, lines: int, items: int, budget: Budget) -> int:
    """The programs for entries whose blocks have ``lines`` in all. Each group of ids gets as many."""
    count = groups(items)
    jobs = entries + lines * min(items, GROUP_RANGES) // TILE_LINES
    return count * min(jobs, max(budget.blocks // count, budget.group))


def programs_for(select: Select, entry: Entry, items: int, work: int | None, budget: Budget) -> int:
    """The programs for an entry. ``work`` is that of regions which the host has summed."""
    count, (lines, positions) = groups(items), entry
    if select == Select.BLOCKS:
        return block_programs(1, lines.total, items, budget)
    most = lines.total if positions.cut in (Cut.NONE, Cut.BODY) else min(lines.total, items * positions.grain)
    if work is not None and positions.cut == Cut.NONE:
        touched = work * positions.copies * lines.per_row.value // lines.run
        return count + min(most, touched) // (TILE_LINES * _TILES_EACH)
    tiles = -(-most // TILE_LINES)
    if select == Select.TAILS:  # A group reaches its own rows only.
        return count * -(-min(tiles, budget.blind) // count)
    if work is not None or needs_weights(select, items):
        return count + min(tiles, budget.weighed)
    return count * min(tiles, max(budget.blind // count, budget.group))


def _ranged(dims: Sequence[tuple[int, int]], indexed: Sequence[int], itemsize: int, start: int) -> Entry:
    """Dims that lie inside a position in memory belong to it, and the rest repeat the ranges."""
    others = sorted((dim for d, dim in enumerate(dims) if d not in indexed and dim[1]), key=lambda dim: dim[1])
    size, stride = dims[indexed[-1]] if indexed else (1, 0)
    inside = [dim for dim in others if dim[1] < stride or size == 1]
    outside = merged(others[len(inside) :])
    (run, _), *row_dims = merged([(itemsize, 1), *inside, *(dims[d] for d in reversed(indexed))], keep_first=True)
    view = Footprint(run, (*row_dims, *outside))
    align, slack = row_alignment(view, start)
    positions = Positions(0, itemsize * _count(inside), fast_divmod(run, 64), slack, _count(row_dims), _count(outside))
    return Entry(_lines(view, align, slack), positions)


def _lines(view: Footprint, align: int, slack: int) -> Lines:
    per_row = -(-(slack + view.run) // LINE_BYTES)
    steps = tuple(Step(fast_divmod(size, 64), stride) for size, stride in view.dims)
    return Lines(view.run, align, fast_divmod(per_row, 64), per_row * _count(view.dims), steps)


def _count(dims: Iterable[tuple[int, int]]) -> int:
    return math.prod(size for size, _ in dims)

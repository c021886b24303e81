"""Fill many entries in one launch, from a table on the device.

The table is int64. It starts with the running sums of the entries' work, in lines, and goes on with a row for each:
its address, its ``Pattern`` and its ``Lines``, with as many steps as the deepest entry has. Unless all the entries are
whole views, ``Positions`` follow, and for regions ``Indices``.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from .fill_entry import fill_group, fill_whole, find_group
from .launch import Launch
from .ranges import BLOCKS, REGIONS, WHOLE
from .records import TILE_LINES, Divisor, Entry, Indices, Lines, Pattern, Positions, Select, Step
from .shares import find_share
from .words import pointer, read_pattern

_TILE = tl.constexpr(TILE_LINES)
_UNIT_STEP = (1, 1, 0, 0)
_HEAD, _STEP, _POSITIONS, _INDICES = (tl.constexpr(words) for words in (11, 4, 10, 6))


class Row(NamedTuple):
    address: int
    pattern: Pattern
    entry: Entry
    work: int
    """In lines. For blocks, that of a full group of ids."""
    indices: Indices = Indices()


@triton.jit
def _read_divisor(fields: tl.tensor) -> Divisor:
    return Divisor(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2))


@triton.jit
def _read_lines(row: tl.tensor, RANK: tl.constexpr) -> Lines:
    steps = ()  # type: tuple
    for d in tl.static_range(RANK):
        fields = row + (_HEAD + _STEP * d)
        steps = steps + (Step(_read_divisor(fields), tl.load(fields + 3)),)
    return Lines(tl.load(row + 5), tl.load(row + 6), _read_divisor(row + 7), tl.load(row + 10), steps)


@triton.jit
def _read_positions(at: tl.tensor) -> Positions:
    limit, unit, run = tl.load(at), tl.load(at + 1), _read_divisor(at + 2)
    return Positions(
        limit, unit, run, tl.load(at + 5), tl.load(at + 6), tl.load(at + 7), tl.load(at + 8), tl.load(at + 9)
    )


@triton.jit
def _read_indices(at: tl.tensor) -> Indices:
    return Indices(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5))


@triton.jit
def fill_table_kernel(
    table: tl.tensor,
    entries: tl.tensor,
    address: tl.tensor,
    items: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    programs: tl.tensor,
    quota: tl.tensor,
    layout: "tuple[()]",
    RANK: tl.constexpr,
    SELECT: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each entry gets programs in proportion to its work. Blocks share one list of ids."""
    AFTER_LINES: tl.constexpr = _HEAD + _STEP * RANK
    ROW: tl.constexpr = AFTER_LINES + _POSITIONS * (SELECT != WHOLE) + _INDICES * (SELECT == REGIONS)
    program = tl.program_id(0).to(INDEX)
    if SELECT == BLOCKS:
        group = program // programs
        number, share, shares = find_share(table, entries, program - group * programs, quota)
    else:
        number, share, shares = find_share(table, entries, program, _TILE)
    row = pointer(table, 8) + (number * ROW + entries + 1)
    base, lines = tl.load(row), _read_lines(row, RANK)
    low, high = read_pattern(tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4))
    if SELECT == WHOLE:
        fill_whole(base, lines, share, low, high)
    elif SELECT == BLOCKS:
        entry, ids = Entry(lines, _read_positions(row + AFTER_LINES)), Indices(address, items, step, 0, width, 0)
        fill_group(base, entry, ids, (group, share, shares), low, high, BLOCKS)
    else:
        entry, regions = Entry(lines, _read_positions(row + AFTER_LINES)), _read_indices(row + (ROW - _INDICES))
        if regions.width == 0:
            fill_whole(base, lines, share, low, high)
        else:
            fill_group(
                base, entry, regions, find_group(regions, entry.positions.copies, share, shares), low, high, REGIONS
            )


@functools.cache
def fill_table_launch(rank: int, select: Select) -> Launch:
    """The leading arguments are ``(grid, table, entries, address, items, step, width, programs, quota)``.

    The last six are for blocks alone: the ids, the programs for each group of them, and the work that earns an entry
    a further program. For other entries that is a tile.
    """
    return Launch(fill_table_kernel, None, (), 64, RANK=rank, SELECT=int(select))


def pack(rows: Sequence[Row], rank: int, select: Select) -> list[int]:
    """The words of a table."""
    words = [0, *itertools.accumulate(row.work for row in rows)]
    for address, pattern, (lines, positions), _, indices in rows:
        words += (address, *pattern, lines.run, lines.align, *lines.per_row, lines.total)
        for step in lines.steps:
            words += (*step.size, step.stride)
        words += _UNIT_STEP * (rank - len(lines.steps))
        if select != Select.WHOLE:
            words += (*positions[:2], *positions.run, *positions[3:])
        if select == Select.REGIONS:
            words += indices
    return words

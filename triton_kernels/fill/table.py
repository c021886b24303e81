"""Fill many entries in one launch, from a table on the device.

The table is int64. It starts with the running sums of the entries' work, in lines, and goes on with a row for each:
its address, its ``Pattern`` and its ``Lines``, with as many steps as the deepest entry has. Unless all the entries are
whole views, ``Positions`` follow, and for regions ``Indices``.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ..common.launch import Launch
from ..common.records import FastDivmod, Indices, Pattern, Select, Step
from ..common.words import pointer, read_pattern
from .entry import fill_blocks, fill_group, fill_whole
from .ranges import BLOCKS, REGIONS, WHOLE
from .records import TILE_LINES, Entry, Lines, Positions
from .shares import find_group, find_ids, find_share

_TILE = tl.constexpr(TILE_LINES)
_UNIT_STEP = (1, 1, 0, 0)
_HEAD, _STEP, _POSITIONS, _INDICES = (tl.constexpr(words) for words in (11, 4, 10, 6))


class Row(NamedTuple):
    address: int
    pattern: Pattern
    entry: Entry
    work: int
    """In lines. For blocks, that of one id."""
    indices: Indices = Indices()


@triton.jit
def _read_divmod(fields: tl.tensor) -> FastDivmod:
    return FastDivmod(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2))


@triton.jit
def _read_lines(row: tl.tensor, RANK: tl.constexpr) -> Lines:
    steps = ()  # type: tuple
    for d in tl.static_range(RANK):
        fields = row + (_HEAD + _STEP * d)
        steps = steps + (Step(_read_divmod(fields), tl.load(fields + 3)),)
    return Lines(tl.load(row + 5), tl.load(row + 6), _read_divmod(row + 7), tl.load(row + 10), steps)


@triton.jit
def _read_entry(row: tl.tensor, RANK: tl.constexpr) -> Entry:
    at = row + (_HEAD + _STEP * RANK)
    limit, unit, run, slack = tl.load(at), tl.load(at + 1), _read_divmod(at + 2), tl.load(at + 5)
    rows, copies, cut, grain = tl.load(at + 6), tl.load(at + 7), tl.load(at + 8), tl.load(at + 9)
    return Entry(_read_lines(row, RANK), Positions(limit, unit, run, slack, rows, copies, cut, grain))


@triton.jit
def _read_value(row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return read_pattern(tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4))


@triton.jit
def _read_indices(at: tl.tensor) -> Indices:
    return Indices(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5))


@triton.jit
def _find_row(
    table: tl.tensor, entries: tl.tensor, job: tl.tensor, scale: tl.tensor, RANK: tl.constexpr, SELECT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The row that a job belongs to, which of that row's jobs it is, and how many those are."""
    WORDS: tl.constexpr = _HEAD + _STEP * RANK + _POSITIONS * (SELECT != WHOLE) + _INDICES * (SELECT == REGIONS)
    number, share, shares = find_share(table, entries, job, scale, _TILE)
    return pointer(table, 8) + (number * WORDS + entries + 1), share, shares


@triton.jit
def fill_table_kernel(
    table: tl.tensor,
    entries: tl.tensor,
    work: tl.tensor,
    address: tl.tensor,
    items: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    layout: "tuple[()]",
    RANK: tl.constexpr,
    SELECT: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """An entry gets a job, and another for each tile of its work. A program does one job, or several for blocks."""
    if SELECT == BLOCKS:
        ids = Indices(address, items, step, 0, width, 0)
        group, job, programs, listed = find_ids(ids)
        while (listed > 0) & (job < listed * work // _TILE + entries):
            row, tile, _ = _find_row(table, entries, job, listed, RANK, SELECT)
            low, high = _read_value(row)
            fill_blocks(tl.load(row), _read_entry(row, RANK), ids, group, tile, low, high)
            job += programs
    else:
        row, share, shares = _find_row(table, entries, tl.program_id(0).to(INDEX), 1, RANK, SELECT)
        low, high = _read_value(row)
        if SELECT == WHOLE:
            fill_whole(tl.load(row), _read_lines(row, RANK), share, low, high)
        else:
            entry, regions = _read_entry(row, RANK), _read_indices(row + (_HEAD + _STEP * RANK + _POSITIONS))
            if regions.width == 0:
                fill_whole(tl.load(row), entry.lines, share, low, high)
            else:
                place = find_group(regions, entry.positions.copies, share, shares)
                fill_group(tl.load(row), entry, regions, place, low, high, REGIONS)


def fill_table_launch(rank: int, select: Select) -> Launch:
    """The leading arguments are ``(programs, table, entries, work, address, items, step, width)``.

    The last five are for blocks alone: the sum of the entries' work, and the ids.
    """
    return Launch.of(fill_table_kernel, None, (), 64, RANK=rank, SELECT=int(select))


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

"""The table-driven fill of one entry: a whole view, blocks of it, regions or tails.

Work is counted in cache lines. A thread finds the bytes of one line that are to be filled, and the program then
writes its tile of lines with whole vectors. So a tile costs the same, whether it lies in one region or in a hundred.
"""

import triton
import triton.language as tl

from ..common.indexing import divide, offset_of
from ..common.indices import read_index
from ..common.launch import Launch
from ..common.records import LINE_BYTES, Indices, Select
from ..common.words import read_pattern
from .lines import fill_lines
from .ranges import BLOCKS, read_ranges
from .records import GROUP_RANGES, TILE_LINES, Entry, Lines, Positions
from .shares import find_group, find_ids

_TILE, _GROUP = tl.constexpr(TILE_LINES), tl.constexpr(GROUP_RANGES)
_LINE_BITS, _GROUP_BITS = tl.constexpr(LINE_BYTES.bit_length() - 1), tl.constexpr(GROUP_RANGES.bit_length() - 1)


@triton.jit
def _fill_views(
    base: tl.tensor,
    lines: Lines,
    line: tl.tensor,
    wanted: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    CACHE: tl.constexpr,
) -> None:
    """Fill line number ``line`` of the view at each ``base``."""
    if len(lines.steps) > 0:
        row, line = divide(line, lines.per_row)
        base += offset_of(row, lines.steps)
    fill_lines(base, line, 0, tl.where(wanted, lines.run, 0), lines.align, low, high, CACHE)


@triton.jit
def fill_whole(base: tl.tensor, lines: Lines, tile: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    """Fill one tile of a view, if it has that many."""
    line = tile * _TILE + tl.arange(0, _TILE)
    _fill_views(base, lines, line, line < lines.total, low, high, "")


@triton.jit
def fill_blocks(
    base: tl.tensor, entry: Entry, ids: Indices, group: tl.tensor, tile: tl.tensor, low: tl.tensor, high: tl.tensor
) -> None:
    """Fill one tile of the blocks of a group of ids. Blocks are all of a size, so they need no search."""
    lines, positions = entry
    line = tile * _TILE + tl.arange(0, _TILE)
    item = line // lines.total
    block = read_index(ids, group * _GROUP + item, 0)
    exists = (item < _GROUP) & (block >= 0) & (block < positions.limit)
    starts = base + tl.where(exists, block, 0) * positions.unit
    # Freed blocks are not read soon, so they stream past the cache.
    _fill_views(starts, lines, line - item * lines.total, exists, low, high, ".cs")


@triton.jit
def _line_of(byte: tl.tensor, slack: tl.tensor, lines: Lines, positions: Positions) -> tl.tensor:
    """The line of a byte of the string of rows, if its row starts ``slack`` bytes into a line."""
    line = tl.full(byte.shape, 0, byte.dtype)
    if positions.rows > 1:
        row, byte = divide(byte, positions.run)
        line = row * lines.per_row.value
    return line + ((byte + slack) >> _LINE_BITS)


@triton.jit
def _count_up_to(rising: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """How many of a group's ``rising`` numbers are at most each of ``numbers``, which are below the last."""
    found = tl.full(numbers.shape, 0, tl.int32)
    for bit in tl.static_range(_GROUP_BITS):
        ahead = found + (_GROUP >> (bit + 1))
        found = tl.where(tl.gather(rising, ahead - 1, 0) <= numbers, ahead, found)
    return found


@triton.jit
def fill_group(
    base: tl.tensor,
    entry: Entry,
    indices: Indices,
    place: "tuple[tl.tensor, ...]",
    low: tl.tensor,
    high: tl.tensor,
    SELECT: tl.constexpr,
) -> None:
    """Number the lines of the group of ranges at a ``place`` from ``find_group``, and fill its share of them."""
    lines, positions = entry
    group, share, shares = place
    if share < shares:
        begins, ends = read_ranges(indices, group * _GROUP + tl.arange(0, _GROUP), positions, SELECT)
        begins, ends = begins * positions.unit, ends * positions.unit
        beyond = _line_of(tl.maximum(ends - 1, 0), positions.slack, lines, positions) + 1
        counts = tl.where(ends > begins, beyond - _line_of(begins, 0, lines, positions), 0)
        first, total = share * _TILE, tl.sum(counts)
        if first < total * positions.copies:
            stops = tl.cumsum(counts)
            while first < total * positions.copies:
                number = first + tl.arange(0, _TILE)
                copy = number // total
                number -= copy * total
                found = _count_up_to(stops, number)
                row, line = divide(number + tl.gather(beyond - stops, found, 0), lines.per_row)
                begin = tl.maximum(tl.gather(begins, found, 0) - row * lines.run, 0)
                end = tl.minimum(tl.gather(ends, found, 0) - row * lines.run, lines.run)
                start = base + offset_of(copy * positions.rows + row, lines.steps)
                fill_lines(start, line, begin, tl.where(copy < positions.copies, end, 0), lines.align, low, high)
                first += shares * _TILE


@triton.jit
def fill_entry_kernel(
    base: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    value_width: tl.tensor,
    address: tl.tensor,
    items: tl.tensor,
    step: tl.tensor,
    gap: tl.tensor,
    width: tl.tensor,
    work: tl.tensor,
    entry: Entry,
    SELECT: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A table of one entry, passed as arguments. It needs no upload, and serves a view wherever it lies."""
    low, high = read_pattern(low, high, value, value_width)
    base, indices = tl.cast(base, tl.int64), Indices(address, items, step, gap, width, work)
    if SELECT == BLOCKS:
        group, tile, shares, listed = find_ids(indices)
        while tile * _TILE < listed * entry.lines.total:
            fill_blocks(base, entry, indices, group, tile, low, high)
            tile += shares
    else:
        place = find_group(indices, entry.positions.copies, tl.program_id(0).to(INDEX), tl.num_programs(0).to(INDEX))
        fill_group(base, entry, indices, place, low, high, SELECT)


def fill_entry_launch(entry: Entry, select: Select) -> Launch:
    """The leading arguments are ``(programs, address, *pattern, *indices)``."""
    return Launch.of(fill_entry_kernel, None, entry, 64, SELECT=int(select))

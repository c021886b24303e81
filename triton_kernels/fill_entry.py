"""The table-driven fill of one entry: a whole view, blocks of it, regions or tails.

Work is counted in cache lines. A thread finds the bytes of one line that are to be filled, and the program then
writes its tile of lines with whole vectors. So a tile costs the same, whether it lies in one region or in a hundred.
"""

import triton
import triton.language as tl

from .indexing import as_unsigned, divide, offset_of
from .launch import Launch
from .ranges import read_index, read_regions, read_tails
from .records import GROUP_RANGES, LINE_BYTES, TILE_LINES, VECTOR_BYTES, Entry, Indices, Lines, Positions, Select
from .shares import find_share
from .words import pointer, read_pattern, store_ends, store_word

WHOLE, BLOCKS, REGIONS, TAILS = (tl.constexpr(int(select)) for select in Select)
_LINE, _TILE, _GROUP = tl.constexpr(LINE_BYTES), tl.constexpr(TILE_LINES), tl.constexpr(GROUP_RANGES)
_VECTORS = tl.constexpr(LINE_BYTES // VECTOR_BYTES)
_GROUP_BITS = tl.constexpr(GROUP_RANGES.bit_length() - 1)


@triton.jit
def _fill_lines(
    row: tl.tensor, line: tl.tensor, begin: tl.tensor, end: tl.tensor, align: tl.tensor, low: tl.tensor, high: tl.tensor
) -> None:
    """Of the row at each address ``row``, fill the bytes ``[begin, end)`` that lie in line number ``line``."""
    base = (row & -align) + line * _LINE
    at = tl.minimum(tl.maximum(row + begin - base, 0), _LINE).to(tl.int32)
    stop = tl.minimum(tl.maximum(row + end - base, 0), _LINE).to(tl.int32)
    store_ends(base, at, stop, low)
    # Each line goes to a thread for each vector, as the address of its first whole vector with their count in the low
    # bits. A broadcast would do, but the compiler would then repeat all the work before it in each of those threads.
    at = (at + 15) & -16
    slot = tl.arange(0, _TILE * _VECTORS)
    handed = tl.gather(base + (at + (tl.maximum(stop - at, 0) >> 4)), slot // _VECTORS, 0)
    vector = slot % _VECTORS
    store_word((handed & -16) + vector * 16, low, high, vector < (handed.to(tl.int32) & 15), 16)


@triton.jit
def _fill_slices(
    base: tl.tensor, line: tl.tensor, wanted: tl.tensor, lines: Lines, low: tl.tensor, high: tl.tensor
) -> None:
    """Fill whole lines of views that start at ``base``."""
    if len(lines.steps) > 0:
        row, line = divide(line, lines.per_row)
        base += offset_of(row, lines.steps)
    _fill_lines(base, line, 0, tl.where(wanted, lines.run, 0), lines.align, low, high)


@triton.jit
def _line_of(byte: tl.tensor, slack: tl.tensor, lines: Lines, positions: Positions) -> tl.tensor:
    """The line of a byte of the string of rows, if its row starts ``slack`` bytes into a line."""
    row, column = divide(byte, positions.run)
    return row * lines.per_row.value + (column + slack) // _LINE


@triton.jit
def _find_group(indices: Indices, copies: tl.tensor, share: tl.tensor, shares: tl.tensor) -> tuple[tl.tensor, ...]:
    """Divide an entry's programs among its groups of ranges: by their work where that is known, or else evenly."""
    work = indices.work
    groups = (tl.cast(indices.items, tl.int64) + _GROUP - 1) // _GROUP
    if work != 0:
        spare = tl.maximum(shares - groups, 1)
        one_tile = tl.cast(_TILE * _LINE, tl.int64) // copies
        quota = tl.maximum(tl.load(pointer(work, 8) + groups) // spare, one_tile) + 1
        group, share, shares = find_share(work, groups, share, 1, quota)
    else:
        shares //= groups
        group = share // shares
        share -= group * shares
    return group, share, shares


@triton.jit
def _fill_ranges(
    base: tl.tensor,
    lines: Lines,
    positions: Positions,
    indices: Indices,
    share: tl.tensor,
    shares: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SELECT: tl.constexpr,
) -> None:
    """Number the lines of one group of ranges, and fill every ``shares``-th tile of them."""
    run, align, per_row, _, steps = lines
    limit, unit, _, slack, rows, copies = positions
    group, share, shares = _find_group(indices, copies, share, shares)
    if share < shares:
        item = group * _GROUP + tl.arange(0, _GROUP)
        if SELECT == TAILS:
            begins, ends = read_tails(indices, item, limit)
        else:
            begins, ends = read_regions(indices, item, limit)
        begins, ends = begins * unit, ends * unit
        beyond = _line_of(tl.maximum(ends - 1, 0), slack, lines, positions) + 1
        counts = tl.where(ends > begins, beyond - _line_of(begins, 0, lines, positions), 0)
        stops, total = tl.cumsum(counts), tl.sum(counts)
        first = share * _TILE
        while first < total * copies:
            number = first + tl.arange(0, _TILE)
            copy = number // total
            number -= copy * total
            found = tl.full([_TILE], 0, tl.int32)
            for bit in tl.static_range(_GROUP_BITS):
                ahead = found + (_GROUP >> (bit + 1))
                found = tl.where(tl.gather(stops, ahead - 1, 0) <= number, ahead, found)
            row, line = divide(number + tl.gather(beyond - stops, found, 0), per_row)
            begin = tl.maximum(tl.gather(begins, found, 0) - row * run, 0)
            end = tl.where(copy < copies, tl.minimum(tl.gather(ends, found, 0) - row * run, run), 0)
            _fill_lines(base + offset_of(copy * rows + row, steps), line, begin, end, align, low, high)
            first += shares * _TILE


@triton.jit
def fill_entry(
    base: tl.tensor,
    lines: Lines,
    positions: Positions,
    indices: Indices,
    share: tl.tensor,
    shares: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SELECT: tl.constexpr,
) -> None:
    """Do part ``share`` of ``shares``. Whole views and blocks need a share for each tile, ranges one for each group."""
    line = share * _TILE + tl.arange(0, _TILE)
    if SELECT == WHOLE:
        _fill_slices(base, line, line < lines.total, lines, low, high)
    elif SELECT == BLOCKS:
        item = line // lines.total
        block = read_index(indices, item, 0)
        exists = as_unsigned(block) < as_unsigned(tl.cast(positions.limit, tl.int64))
        starts = base + tl.where(exists, block, 0) * positions.unit
        _fill_slices(starts, line - item * lines.total, exists, lines, low, high)
    else:
        _fill_ranges(base, lines, positions, indices, share, shares, low, high, SELECT)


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
    indices = Indices(address, items, step, gap, width, work)
    share, shares = tl.program_id(0).to(INDEX), tl.num_programs(0).to(INDEX)
    fill_entry(tl.cast(base, tl.int64), entry.lines, entry.positions, indices, share, shares, low, high, SELECT)


def fill_entry_launch(entry: Entry, select: Select) -> Launch:
    """The leading arguments are ``(programs, address, *pattern, *indices)``."""
    return Launch(fill_entry_kernel, None, entry, 64, SELECT=int(select))

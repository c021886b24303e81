"""The table-driven fill of one entry: a whole view, blocks of it, regions or tails.

Work is counted in cache lines. A thread finds the bytes of one line that are to be filled, and the program then
writes its tile of lines with whole vectors. So a tile costs the same, whether it lies in one region or in a hundred.
"""

import triton
import triton.language as tl

from .indexing import divide, offset_of
from .launch import Launch
from .ranges import BLOCKS, listed_ids, read_index, read_ranges
from .records import (
    GROUP_RANGES,
    LINE_BYTES,
    SECTOR_BYTES,
    TILE_LINES,
    VECTOR_BYTES,
    Entry,
    Indices,
    Lines,
    Positions,
    Select,
)
from .shares import find_share
from .words import pointer, read_pattern, store_ends, store_word

_LINE, _TILE, _GROUP = tl.constexpr(LINE_BYTES), tl.constexpr(TILE_LINES), tl.constexpr(GROUP_RANGES)
_SECTOR, _VECTORS = tl.constexpr(SECTOR_BYTES), tl.constexpr(LINE_BYTES // VECTOR_BYTES)
_LINE_BITS, _GROUP_BITS = tl.constexpr(LINE_BYTES.bit_length() - 1), tl.constexpr(GROUP_RANGES.bit_length() - 1)


@triton.jit
def _load_if_split(edge: tl.tensor, byte: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(pointer(byte, 1), wanted & (edge & (_SECTOR - 1) != 0), 0, cache_modifier=".cg")


@triton.jit
def _fill_lines(
    row: tl.tensor,
    line: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    align: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    CACHE: tl.constexpr = tl.constexpr(""),
) -> None:
    """Of the row at each address ``row``, fill the bytes ``[begin, end)`` that lie in line number ``line``."""
    base = (row & -align) + line * _LINE
    at = tl.minimum(tl.maximum(row + begin - base, 0), _LINE).to(tl.int32)
    stop = tl.minimum(tl.maximum(row + end - base, 0), _LINE).to(tl.int32)
    # A store to part of an absent sector holds up the cache while it fetches the rest. Loads overlap instead, so they
    # go first: the stores wait for a zero that the compiler cannot foresee.
    seen = _load_if_split(base + at, base + at, at < stop) | _load_if_split(base + stop, base + stop - 1, at < stop)
    base += seen & tl.cast(align >> 30, tl.int8)
    store_ends(base, at, stop, low)
    # Each line goes to a thread for each vector, as the address of its first whole vector with their count in the low
    # bits. A broadcast would do, but the compiler would then repeat all the work before it in each of those threads.
    at = (at + 15) & -16
    slot = tl.arange(0, _TILE * _VECTORS)
    handed = tl.gather(base + (at + (tl.maximum(stop - at, 0) >> 4)), slot // _VECTORS, 0)
    vector = slot % _VECTORS
    store_word((handed & -16) + vector * 16, low, high, vector < (handed.to(tl.int32) & 15), 16, CACHE)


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
    _fill_lines(base, line, 0, tl.where(wanted, lines.run, 0), lines.align, low, high, CACHE)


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
def find_ids(ids: Indices) -> tuple[tl.tensor, ...]:
    """Deal the programs out to the groups of ids in turn, so that they all work on one tensor at a time.

    Returns what ``find_group`` does, and the group's ``listed_ids``.
    """
    groups = ((tl.cast(ids.items, tl.int64) + _GROUP - 1) >> _GROUP_BITS).to(tl.int32)
    group, share = (tl.program_id(0) % groups).to(tl.int64), (tl.program_id(0) // groups).to(tl.int64)
    return group, share, tl.num_programs(0) // groups, listed_ids(ids, group)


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
def find_group(indices: Indices, copies: tl.tensor, share: tl.tensor, shares: tl.tensor) -> tuple[tl.tensor, ...]:
    """Divide an entry's programs among its groups of ranges: by their work where that is known, or else evenly.

    Returns this program's group, which of that group's programs it is, and how many those are.
    """
    groups = (tl.cast(indices.items, tl.int64) + _GROUP - 1) >> _GROUP_BITS
    group = tl.cast(0, tl.int64)
    if groups > 1:
        if indices.work != 0:
            total = tl.load(pointer(indices.work, 8) + groups)
            two_tiles = tl.cast(2 * _TILE * _LINE, tl.int64) // copies
            quota = tl.maximum(total // tl.maximum(shares - groups, 1), two_tiles) + 1
            if (share - groups) * quota < total:
                group, share, shares = find_share(indices.work, groups, share, 1, quota)
            else:
                share = shares  # There is too little work for so many programs.
        else:
            shares //= groups
            group = share // shares
            share -= group * shares
    return group, share, shares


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
                _fill_lines(start, line, begin, tl.where(copy < positions.copies, end, 0), lines.align, low, high)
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
    return Launch(fill_entry_kernel, None, entry, 64, SELECT=int(select))

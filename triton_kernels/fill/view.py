"""Fill one view."""

import triton
import triton.language as tl

from ..common.indexing import divide, offset_of, step_back
from ..common.launch import Launch
from ..common.records import SECTOR_BYTES, ceil_div
from ..common.words import pointer, read_pattern, store_ends, store_word
from .records import FillLayout, Rows

_SECTOR = tl.constexpr(SECTOR_BYTES)


@triton.jit
def _fill_row_ends(base: tl.tensor, rows: Rows, block: tl.tensor, low: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Fill what whole vectors leave at both ends of the rows that begin in this block, a row to a thread."""
    first, _ = divide(block * BLOCK + rows.slots.value - 1, rows.slots)
    stop, _ = divide(tl.minimum(block * BLOCK + BLOCK, rows.total) + rows.slots.value - 1, rows.slots)
    while first < stop:
        row = first + tl.arange(0, 128)
        at = offset_of(tl.minimum(row, stop - 1), rows.steps) + rows.start
        store_ends(base, at, tl.where(row < stop, at + rows.run, at), low)
        first += 128


@triton.jit
def _fill_block(
    base: tl.tensor,
    rows: Rows,
    block: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    WORD: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill ``BLOCK`` consecutive slots of a view, whichever rows they fall in."""
    slot = step_back(block, rows.total, BLOCK)
    begin = tl.full([BLOCK], 0, slot.dtype) + rows.start
    if len(rows.steps) > 0:
        row, slot = divide(slot, rows.slots)
        begin += offset_of(row, rows.steps)
    if RAGGED:
        # A slot that would cross either end of its row steps inside, onto the nearest whole vector.
        first = (begin + 15) & -16
        last = ((begin + rows.run) & -16) - 16
        at = tl.minimum(tl.maximum((begin & -rows.line) + slot * 16, first), last)
        store_word(base + at, low, high, first <= last, 16)
        _fill_row_ends(base, rows, block, low, BLOCK)
    else:
        store_word(base + (begin + slot * WORD), low, high, tl.full([BLOCK], 1, tl.int1), WORD)


@triton.jit
def _load_split_sectors(base: tl.tensor, rows: Rows, block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Bring the sectors that this block will write in part into the cache. Returns 0, once they are there.

    A store to part of an absent sector holds up the cache while it fetches the rest; loads overlap instead.
    """
    begin, end = block * BLOCK, tl.minimum(block * BLOCK + BLOCK, rows.total)
    first, _ = divide(begin, rows.slots)
    last, _ = divide(end - 1, rows.slots)
    is_tail = tl.arange(0, 128) & 1
    seen = tl.full([128], 0, tl.int32)
    while first <= last:
        row = first + (tl.arange(0, 128) >> 1)
        edge = offset_of(row, rows.steps) + rows.start + is_tail * rows.run
        slot = row * rows.slots.value + is_tail * (rows.slots.value - 1)
        split = (row <= last) & (slot >= begin) & (slot < end) & (edge & (_SECTOR - 1) != 0)
        seen |= tl.load(pointer(base + (edge - is_tail), 1), split, 0, cache_modifier=".cg")
        first += 64
    return tl.max(seen) & tl.cast(rows.line >> 30, tl.int32)  # A zero that the compiler cannot foresee.


@triton.jit
def fill_kernel(
    base: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    rows: Rows,
    WORD: tl.constexpr,
    RAGGED: tl.constexpr,
    PRELOAD: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program fills one block of slots."""
    low, high = read_pattern(low, high, value, width)
    base, block = tl.cast(base, tl.int64), tl.program_id(0).to(INDEX)
    if PRELOAD:
        base += _load_split_sectors(base, rows, block, BLOCK)
    _fill_block(base, rows, block, low, high, WORD, RAGGED, BLOCK)


def fill_launch(layout: FillLayout) -> Launch:
    """The leading arguments are ``(base, *pattern)``."""
    rows, word, ragged, (slots, warps, preload), index_bits = layout
    programs = ceil_div(rows.total, slots)
    return Launch.of(
        fill_kernel, programs, rows, index_bits, warps=warps, WORD=word, RAGGED=ragged, PRELOAD=preload, BLOCK=slots
    )

"""Fill one view."""

import triton
import triton.language as tl

from .indexing import divide, offset_of, step_back
from .launch import Launch
from .records import FillLayout, Rows
from .words import pointer, read_pattern

SLOTS = 512
WARPS = 4


@triton.jit
def _store(address: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, WORD: tl.constexpr) -> None:
    """Store one aligned word of the pattern at each address."""
    words = pointer(address, WORD, WORD)
    if WORD == 16:
        half = tl.arange(0, 2)[None, :]
        tl.store(words[:, None] + half, tl.where(half == 0, low, high), mask[:, None])
    else:
        tl.store(words, low.to(words.dtype.element_ty), mask)


@triton.jit
def _fill_row_ends(base: tl.tensor, rows: Rows, block: tl.tensor, low: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Fill what whole vectors leave at both ends of the rows that begin in this block, a row to a thread.

    Up to 15 bytes at each end take one aligned store of 1, 2, 4 and 8 bytes at most. None splits an element.
    """
    first, _ = divide(block * BLOCK + rows.slots.value - 1, rows.slots)
    stop, _ = divide(tl.minimum(block * BLOCK + BLOCK, rows.total) + rows.slots.value - 1, rows.slots)
    while first < stop:
        row = first + tl.arange(0, 128)
        at = offset_of(row, rows.steps) + rows.start
        end = tl.where(row < stop, at + rows.run, at)
        for bit in tl.static_range(4):
            fits = (at & (1 << bit) != 0) & (at + (1 << bit) <= end)
            _store(base + at, low, low, fits, 1 << bit)
            at = tl.where(fits, at + (1 << bit), at)
        at = tl.maximum(at, end & -16)
        for bit in tl.static_range(4):
            fits = at + (8 >> bit) <= end
            _store(base + at, low, low, fits, 8 >> bit)
            at = tl.where(fits, at + (8 >> bit), at)
        first += 128


@triton.jit
def fill_block(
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
        _store(base + at, low, high, first <= last, 16)
        _fill_row_ends(base, rows, block, low, BLOCK)
    else:
        _store(base + (begin + slot * WORD), low, high, tl.full([BLOCK], 1, tl.int1), WORD)


@triton.jit
def fill_kernel(
    base: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    width: tl.tensor,
    rows: Rows,
    WORD: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program fills one block of slots."""
    low, high = read_pattern(low, high, width)
    fill_block(tl.cast(base, tl.int64), rows, tl.program_id(0).to(INDEX), low, high, WORD, RAGGED, BLOCK)


def fill_launch(layout: FillLayout) -> Launch:
    """Call the result with ``(device, base, *pattern)``."""
    rows, word, ragged, index_bits = layout
    programs = triton.cdiv(rows.total, SLOTS)
    return Launch(fill_kernel, programs, rows, index_bits, warps=WARPS, WORD=word, RAGGED=ragged, BLOCK=SLOTS)

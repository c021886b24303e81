"""Write a dense result in its own order, reading each word from wherever its axes point: pads and reshapes."""

import triton
import triton.language as tl

from .indexing import CONSTANT, divide, locate, step_back
from .launch import Launch
from .records import Cells, GatherLayout
from .words import pointer, read_pattern

_VECTORS = 256


@triton.jit
def locate_vectors(first: tl.tensor, cells: Cells, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """``locate`` for ``LANES`` consecutive words from each index of the column ``first``.

    They lie in two rows at most, so the outer axes are decoded twice for a vector, not once for each word.
    """
    if len(cells.outer) == 0:
        return locate(first + tl.arange(0, LANES)[None, :], cells.inner)
    else:
        row, column = divide(first, cells.width)
        offset, inside = locate(row, cells.outer)
        if LANES > 1:
            next_offset, next_inside = locate(tl.minimum(row + 1, cells.last_row), cells.outer)
            # A thread has few predicate registers, so a row that is all border is marked by a negative offset.
            offset, next_offset = tl.where(inside, offset, -1), tl.where(next_inside, next_offset, -1)
            lane = tl.arange(0, LANES)[None, :]
            wrapped = lane >= cells.width.value - column
            column = tl.where(wrapped, column - cells.width.value, column) + lane
            offset = tl.where(wrapped, next_offset, offset)
            for d in tl.static_range(len(cells.outer)):
                if cells.outer[d].rule == CONSTANT:
                    inside = offset >= 0
        inner_offset, inner_inside = locate(column, cells.inner)
        return offset + inner_offset, inside & inner_inside


@triton.jit
def move(
    result: tl.tensor,
    source: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    first: tl.tensor,
    cells: Cells,
    WORD: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Gather ``LANES`` words from each index in ``first``, and store them as one vector."""
    first = first[:, None]
    offset, inside = locate_vectors(first, cells, LANES)
    if WORD == 16:
        half = tl.arange(0, 2)[None, :]
        words = tl.load(source + (offset * 2 + half), inside, tl.where(half == 0, low, high))
        tl.store(result + (first * 2 + half), words)
    else:
        words = tl.load(source + offset, inside, low.to(source.dtype.element_ty))
        tl.store(result + (first + tl.arange(0, LANES)[None, :]), words)


@triton.jit
def gather_kernel(
    result: tl.tensor,
    source: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    cells: Cells,
    WORD: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes ``BLOCK`` aligned vectors of the result. The first also writes any words left over."""
    low, high = read_pattern(low, high, value, width)
    result = pointer(result, WORD, 16)
    source = pointer(source, WORD, WORD)
    block = tl.program_id(0).to(INDEX)
    move(result, source, low, high, step_back(block, cells.total // LANES, BLOCK) * LANES, cells, WORD, LANES)
    if LANES > 1:
        if block == 0:
            move(result, source, low, high, cells.total - 1 - tl.arange(0, LANES).to(INDEX), cells, WORD, 1)


def gather_launch(layout: GatherLayout) -> Launch:
    """The leading arguments are ``(result address, source address, *pattern)``."""
    cells, word, lanes, index_bits = layout
    programs = triton.cdiv(cells.total // lanes, _VECTORS)
    return Launch(gather_kernel, programs, cells, index_bits, WORD=word, LANES=lanes, BLOCK=_VECTORS)

"""Write a dense result in its own order, reading each word from wherever its axes point: pads and reshapes."""

import triton
import triton.language as tl

from .indexing import divide, locate, step_back
from .launch import Launch
from .records import Cells, GatherLayout
from .words import pointer, read_pattern

VECTORS = 256
WARPS = 4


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
            column += tl.arange(0, LANES)[None, :]
            wrapped = column >= cells.width.value
            column = tl.where(wrapped, column - cells.width.value, column)
            offset = tl.where(wrapped, next_offset, offset)
            inside = tl.where(wrapped, next_inside, inside)
        inner_offset, inner_inside = locate(column, cells.inner)
        return offset + inner_offset, inside & inner_inside


@triton.jit
def _move(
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
    width: tl.tensor,
    cells: Cells,
    WORD: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes ``BLOCK`` aligned vectors of the result. The first also writes the words after the last."""
    low, high = read_pattern(low, high, width)
    result = pointer(result, WORD, 16)
    source = pointer(source, WORD, WORD)
    block = tl.program_id(0).to(INDEX)
    _move(result, source, low, high, step_back(block, cells.total // LANES, BLOCK) * LANES, cells, WORD, LANES)
    if LANES > 1:
        if block == 0:
            _move(result, source, low, high, cells.total - 1 - tl.arange(0, LANES).to(INDEX), cells, WORD, 1)


def gather_launch(layout: GatherLayout) -> Launch:
    """Call the result with ``(device, result address, source address, *pattern)``."""
    cells, word, lanes, index_bits = layout
    programs = triton.cdiv(cells.total // lanes, VECTORS)
    return Launch(gather_kernel, programs, cells, index_bits, warps=WARPS, WORD=word, LANES=lanes, BLOCK=VECTORS)

"""The gather for long rows of 8- and 16-bit words, which one load for each word cannot move at full speed.

Most vectors of such a result are a straight copy from an address that is not aligned. They are read as aligned 64-bit
words and shifted into place. The seams between rows, borders included, go word by word through the general gather.
"""

import triton
import triton.language as tl

from .gather import move, source_pointers
from .indexing import divide, locate, step_back
from .launch import Launch
from .records import SeamLayout, Seams
from .words import pointer, read_pattern

_VECTORS = 256


@triton.jit
def _load_unaligned(address: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """The 16 bytes at each address, as two int64. It reads up to 7 bytes beyond either end."""
    words = pointer(address & -8, 8, 8)
    shift = ((address & 7) * 8).to(tl.uint64)
    a = tl.load(words, mask, other).to(tl.uint64)
    b = tl.load(words + 1, mask, other).to(tl.uint64)
    c = tl.load(words + 2, mask & (shift != 0), other).to(tl.uint64)
    # Two shifts, since one by 64 bits is undefined.
    return tl.join((a >> shift) | (b << 1 << (63 - shift)), (b >> shift) | (c << 1 << (63 - shift))).to(tl.int64)


@triton.jit
def _move_seams(
    result: tl.tensor,
    sources: "tuple[tl.tensor, ...]",
    low: tl.tensor,
    seams: Seams,
    block: tl.tensor,
    WORD: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write the seams of the rows that begin in this block, word by word. The last block ends the last row."""
    width, span = seams.cells.width.value, seams.span.value
    first, _ = divide(block * (BLOCK * LANES) + width - 1, seams.cells.width)
    stop, _ = divide((block + 1) * (BLOCK * LANES) + width - 1, seams.cells.width)
    stop = tl.where(block == tl.num_programs(0) - 1, seams.cells.last_row + 2, stop)
    done = first * span
    while done < stop * span:
        row, word = divide(tl.minimum(done + tl.arange(0, STEP), stop * span - 1), seams.span)
        index = ((row * width - seams.after) & -LANES) + word
        last = tl.minimum((row * width + seams.before + LANES - 1) & -LANES, seams.cells.total) - 1
        index = tl.maximum(tl.minimum(index, last), 0)[:, None]
        move(result, sources, low.to(result.dtype.element_ty), index, seams.cells, WORD, 1)
        done += STEP


@triton.jit
def gather_rows_kernel(
    result: tl.tensor,
    source: tl.tensor,
    prefix: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    seams: Seams,
    WORD: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    JOINED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes the straight ones of ``BLOCK`` vectors of the result, then the seams among them."""
    low, high = read_pattern(low, high, value, width)
    block = tl.program_id(0).to(INDEX)
    vector = step_back(block, seams.cells.total // LANES, BLOCK)
    row, column = divide(vector * LANES, seams.cells.width)
    offset, inside = locate(row, seams.cells.outer)
    straight = (column >= seams.before) & (column + LANES + seams.after <= seams.cells.width.value)
    address = source + (offset + column + seams.skip).to(tl.int64) * WORD
    if JOINED:
        # A prefix that is joined along the rows lies in the seams. There the input comes first in this choice.
        offset, in_prefix = locate(row, seams.cells.outer, True)
        address = tl.where(inside, address, prefix + (offset + column + seams.skip).to(tl.int64) * WORD)
        inside |= in_prefix
    halves = _load_unaligned(address, inside & straight, low)
    tl.store(pointer(result, 8, 16) + (vector[:, None] * 2 + tl.arange(0, 2)[None, :]), halves, straight[:, None])
    _move_seams(
        pointer(result, WORD),
        source_pointers(source, prefix, WORD, JOINED),
        low,
        seams,
        block,
        WORD,
        LANES,
        BLOCK,
        STEP,
    )


def gather_rows_launch(layout: SeamLayout) -> Launch:
    """The leading arguments are ``(result address, input address, prefix address, *pattern)``."""
    seams, word, lanes, joined, index_bits = layout
    programs = triton.cdiv(seams.cells.total // lanes, _VECTORS)
    step = 128 if seams.span.value <= 512 else 1024
    return Launch(
        gather_rows_kernel,
        programs,
        seams,
        index_bits,
        WORD=word,
        LANES=lanes,
        BLOCK=_VECTORS,
        STEP=step,
        JOINED=joined,
    )

"""The gather for long rows of 8- and 16-bit words, which one load for each word cannot move at full speed.

Most vectors of such a result are a straight copy from an address that is not aligned. They are read as aligned 64-bit
words and shifted into place. The seams between rows, borders included, go word by word through the general gather.
"""

import triton
import triton.language as tl

from ..common.indexing import divide, locate, step_back
from ..common.launch import Launch
from ..common.records import ceil_div
from ..common.words import pointer, read_pattern
from .gather import move, source_pointers
from .records import SeamLayout, Seams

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
    VECTOR_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write the seams of the rows that begin in this block, word by word. The last block ends the last row."""
    width, span = seams.elements.width.value, seams.span.value
    first, _ = divide(block * (BLOCK * VECTOR_SIZE) + width - 1, seams.elements.width)
    stop, _ = divide((block + 1) * (BLOCK * VECTOR_SIZE) + width - 1, seams.elements.width)
    stop = tl.where(block == tl.num_programs(0) - 1, seams.elements.last_row + 2, stop)
    done = first * span
    while done < stop * span:
        row, word = divide(tl.minimum(done + tl.arange(0, STEP), stop * span - 1), seams.span)
        index = ((row * width - seams.after) & -VECTOR_SIZE) + word
        last = tl.minimum((row * width + seams.before + VECTOR_SIZE - 1) & -VECTOR_SIZE, seams.elements.total) - 1
        index = tl.maximum(tl.minimum(index, last), 0)[:, None]
        move(result, sources, low.to(result.dtype.element_ty), index, seams.elements, WORD, 1)
        done += STEP


@triton.jit
def pad_gather_rows_kernel(
    result: tl.tensor,
    source: tl.tensor,
    prefix: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    seams: Seams,
    WORD: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    JOINED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes the straight ones of ``BLOCK`` vectors of the result, then the seams among them."""
    low, high = read_pattern(low, high, value, width)
    block = tl.program_id(0).to(INDEX)
    vector = step_back(block, seams.elements.total // VECTOR_SIZE, BLOCK)
    row, column = divide(vector * VECTOR_SIZE, seams.elements.width)
    offset, inside = locate(row, seams.elements.outer)
    straight = (column >= seams.before) & (column + VECTOR_SIZE + seams.after <= seams.elements.width.value)
    address = source + (offset + column + seams.skip).to(tl.int64) * WORD
    if JOINED:
        # A prefix that is joined along the rows lies in the seams. There the input comes first in this choice.
        offset, in_prefix = locate(row, seams.elements.outer, True)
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
        VECTOR_SIZE,
        BLOCK,
        STEP,
    )


def gather_rows_launch(layout: SeamLayout) -> Launch:
    """The leading arguments are ``(result address, input address, prefix address, *pattern)``."""
    seams, word, vector_size, joined, index_bits = layout
    programs = ceil_div(seams.elements.total // vector_size, _VECTORS)
    step = 128 if seams.span.value <= 512 else 1024
    return Launch.of(
        pad_gather_rows_kernel,
        programs,
        seams,
        index_bits,
        WORD=word,
        VECTOR_SIZE=vector_size,
        BLOCK=_VECTORS,
        STEP=step,
        JOINED=joined,
    )

"""The gather into a view that has gaps or is not aligned, such as a slice of a larger buffer."""

import triton
import triton.language as tl

from ..common.indexing import locate, offset_of, step_back
from ..common.launch import Launch
from ..common.records import ceil_div
from ..common.words import pattern_words, pointer, read_pattern, spread
from .gather import source_pointers
from .records import Strided, StridedLayout


@triton.jit
def pad_gather_strided_kernel(
    result: tl.tensor,
    source: tl.tensor,
    prefix: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    layout: Strided,
    WORD: tl.constexpr,
    BLOCK: tl.constexpr,
    JOINED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes ``BLOCK`` words, in the order of the result's memory."""
    low, high = read_pattern(low, high, value, width)
    result, sources = pointer(result, WORD, WORD), source_pointers(source, prefix, WORD, JOINED)
    index = step_back(tl.program_id(0).to(INDEX), layout.total, BLOCK)[:, None]
    words = pattern_words(low, high, result, WORD)
    for s in tl.static_range(len(sources)):
        offset, inside = locate(index, layout.axes, s == 1)
        words = tl.load(sources[s] + spread(offset, WORD), inside, words)
    tl.store(result + spread(offset_of(index, layout.targets), WORD), words)


def gather_strided_launch(layout: StridedLayout) -> Launch:
    """The leading arguments are ``(result address, input address, prefix address, *pattern)``."""
    words, word, joined, index_bits = layout
    block = min(4096 // word, 2048)
    programs = ceil_div(words.total, block)
    return Launch.of(pad_gather_strided_kernel, programs, words, index_bits, WORD=word, BLOCK=block, JOINED=joined)

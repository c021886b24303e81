"""Write a dense result in its own order, reading each word from wherever its axes point: pads and reshapes."""

import triton
import triton.language as tl

from ..common.indexing import CONSTANT, divide, locate, step_back
from ..common.launch import Launch
from ..common.records import ceil_div
from ..common.words import pattern_words, pointer, read_pattern, spread
from .records import Elements, Gather, GatherLayout

_VECTORS = 256
_REPEATED_VECTORS = 128


@triton.jit
def locate_vectors(
    first: tl.tensor, elements: Elements, VECTOR_SIZE: tl.constexpr, PREFIX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """``locate`` for ``VECTOR_SIZE`` consecutive words from each index of the column ``first``.

    They lie in two rows at most, so the outer axes are decoded twice for a vector, not once for each word.
    """
    if len(elements.outer) == 0:
        return locate(first + tl.arange(0, VECTOR_SIZE)[None, :], elements.inner, PREFIX)
    else:
        row, column = divide(first, elements.width)
        offset, inside = locate(row, elements.outer, PREFIX)
        if VECTOR_SIZE > 1:
            next_offset, next_inside = locate(tl.minimum(row + 1, elements.last_row), elements.outer, PREFIX)
            # A thread has few predicate registers, so a row that reads nothing is marked by a negative offset.
            offset, next_offset = tl.where(inside, offset, -1), tl.where(next_inside, next_offset, -1)
            in_vector = tl.arange(0, VECTOR_SIZE)[None, :]
            wrapped = in_vector >= elements.width.value - column
            column = tl.where(wrapped, column - elements.width.value, column) + in_vector
            offset = tl.where(wrapped, next_offset, offset)
            for d in tl.static_range(len(elements.outer)):
                if elements.outer[d].rule == CONSTANT or isinstance(elements.outer[d].split, tl.tensor):
                    inside = offset >= 0
        inner_offset, inner_inside = locate(column, elements.inner, PREFIX)
        return offset + inner_offset, inside & inner_inside


@triton.jit
def move(
    result: tl.tensor,
    sources: "tuple[tl.tensor, ...]",
    value: tl.tensor,
    first: tl.tensor,
    elements: Elements,
    WORD: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
) -> None:
    """Gather ``VECTOR_SIZE`` words from each index in the column ``first``, and store them as one vector.

    ``sources`` are pointers to the input and to any prefix.
    """
    words = value
    for s in tl.static_range(len(sources)):
        offset, inside = locate_vectors(first, elements, VECTOR_SIZE, s == 1)
        words = tl.load(sources[s] + spread(offset, WORD), inside, words)
    tl.store(result + spread(first + tl.arange(0, VECTOR_SIZE)[None, :], WORD), words)


@triton.jit
def _move_parts(
    result: tl.tensor,
    sources: "tuple[tl.tensor, ...]",
    value: tl.tensor,
    first: tl.tensor,
    gather: Gather,
    VECTOR_SIZE: tl.constexpr,
    REPEATS: tl.constexpr,
) -> None:
    """``move`` in each part. The parts share their offsets, which cost more than the loads where words are narrow."""
    found = ()  # type: tuple
    for s in tl.static_range(len(sources)):
        found = found + (locate_vectors(first, gather.elements, VECTOR_SIZE, s == 1),)
    loaded = ()  # type: tuple
    for r in tl.static_range(REPEATS):
        # Past the end of the last part, a thread repeats its work in the first.
        part = tl.where(first + r * gather.repeat.result <= gather.elements.total - VECTOR_SIZE, r, 0)
        words = value
        for s in tl.static_range(len(sources)):
            words = tl.load((sources[s] + part * gather.repeat[1 + s]) + found[s][0], found[s][1], words)
        loaded = loaded + ((first + part * (gather.repeat.result // VECTOR_SIZE) * VECTOR_SIZE, words),)
    for r in tl.static_range(REPEATS):
        tl.store(result + (loaded[r][0] + tl.arange(0, VECTOR_SIZE)[None, :]), loaded[r][1])


@triton.jit
def source_pointers(
    source: tl.tensor, prefix: tl.tensor, WORD: tl.constexpr, JOINED: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    if JOINED:
        return pointer(source, WORD, WORD), pointer(prefix, WORD, WORD)
    else:
        return (pointer(source, WORD, WORD),)


@triton.jit
def pad_gather_kernel(
    result: tl.tensor,
    source: tl.tensor,
    prefix: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    gather: Gather,
    WORD: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    REPEATS: tl.constexpr,
    JOINED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes ``BLOCK`` aligned vectors in each part of the result. The first adds what is left over."""
    block = tl.program_id(0).to(INDEX)
    low, high = read_pattern(low, high, value, width)
    result, sources = pointer(result, WORD, 16), source_pointers(source, prefix, WORD, JOINED)
    other = pattern_words(low, high, result, WORD)
    if REPEATS == 1:
        first = step_back(block, gather.elements.total // VECTOR_SIZE, BLOCK)[:, None] * VECTOR_SIZE
        move(result, sources, other, first, gather.elements, WORD, VECTOR_SIZE)
    else:
        first = step_back(block, gather.repeat.result // VECTOR_SIZE, BLOCK)[:, None] * VECTOR_SIZE
        _move_parts(result, sources, other, first, gather, VECTOR_SIZE, REPEATS)
    if VECTOR_SIZE > 1:
        if block == 0:
            last = gather.elements.total - 1 - tl.arange(0, VECTOR_SIZE).to(INDEX)[:, None]
            move(result, sources, other, last, gather.elements, WORD, 1)


def gather_launch(layout: GatherLayout) -> Launch:
    """The leading arguments are ``(result address, input address, prefix address, *pattern)``."""
    gather, word, vector_size, repeats, joined, index_bits = layout
    words, block = (gather.elements.total, _VECTORS) if repeats == 1 else (gather.repeat.result, _REPEATED_VECTORS)
    return Launch.of(
        pad_gather_kernel,
        ceil_div(words // vector_size, block),
        gather,
        index_bits,
        WORD=word,
        VECTOR_SIZE=vector_size,
        BLOCK=block,
        REPEATS=repeats,
        JOINED=joined,
    )

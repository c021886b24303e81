"""Ragged batches: sequences that are packed, padded or listed, written in the order of the result."""

import triton
import triton.language as tl

from ..common.indexing import as_unsigned, divide, offset_of
from ..common.indices import read_index, read_regions
from ..common.launch import Launch
from ..common.records import VECTOR_BYTES, Indices, ceil_div
from ..common.words import pattern_words, pointer, read_pattern, spread
from .records import Ragged, Regroup

PAD, UNPAD, STACK, INTERLEAVE = (tl.constexpr(int(kind)) for kind in Regroup)

_FEW_SEQUENCES = 1024
_BLOCK_VECTORS = 256
_MIXED_WORDS = tl.constexpr(256)
_PROBES = tl.constexpr(32)


@triton.jit
def _find_sequences(first: tl.tensor, last: tl.tensor, offsets: Indices) -> tuple[tl.tensor, tl.tensor]:
    """For two packed items, the last sequence that begins by each. A warp probes many offsets in a step."""
    probe = tl.arange(0, _PROBES).to(tl.int64)
    low, high, count = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(offsets.items, tl.int64)
    while count > 1:
        count = (count + _PROBES - 1) // _PROBES
        low += count * _last_by(first, low + probe * count, offsets)
        high += count * _last_by(last, high + probe * count, offsets)
    return low.to(first.dtype), high.to(first.dtype)


@triton.jit
def _last_by(item: tl.tensor, numbers: tl.tensor, offsets: Indices) -> tl.tensor:
    begun = (numbers < offsets.items) & (read_index(offsets, numbers, 0) <= item)
    return tl.max(tl.where(begun, tl.arange(0, _PROBES), 0))


@triton.jit
def _find_slot(
    index: tl.tensor, first: tl.tensor, count: tl.tensor, offsets: Indices, ragged: Ragged, KIND: tl.constexpr
) -> tl.tensor:
    """The slot of a word of the result. In a packed one, that is the last of ``count`` sequences to begin by then."""
    if KIND == UNPAD:
        item, _ = divide(index, ragged.item)
        slot = tl.full(index.shape, 0, index.dtype) + first
        while count > 1:
            half = count >> 1
            slot = tl.where(read_index(offsets, (slot + half).to(tl.int64), 0) <= item, slot + half, slot)
            count -= half
        return slot
    else:
        return divide(index, ragged.slot)[0]


@triton.jit
def _sequence(
    source: tl.tensor, number: tl.tensor, offsets: Indices, ragged: Ragged, KIND: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tuple]":
    """A sequence's address, its place among packed items, how many items it keeps, and its steps."""
    if KIND <= UNPAD:
        begin, end = read_regions(offsets, number.to(tl.int64), ragged.packed)
        return source, begin.to(number.dtype), tl.minimum(end - begin, ragged.max_len).to(number.dtype), ragged.steps
    else:
        row = pointer(source, 8) + number.to(tl.int64) * (2 + len(ragged.steps))
        steps = ()  # type: tuple
        for d in tl.static_range(len(ragged.steps)):
            steps = steps + ((ragged.steps[d].size, tl.load(row + 2 + d).to(number.dtype)),)
        return tl.load(row), number * 0, tl.load(row + 1).to(number.dtype), steps


@triton.jit
def _move(
    result: tl.tensor,
    source: tl.tensor,
    other: tl.tensor,
    index: tl.tensor,
    slot: tl.tensor,
    offsets: Indices,
    ragged: Ragged,
    KIND: tl.constexpr,
    WORD: tl.constexpr,
) -> None:
    """Write the words of a matrix that has one ``slot``, or of a vector that has one for each."""
    number, start = slot, slot * ragged.slot.value
    if KIND == INTERLEAVE:
        time, number = divide(slot, ragged.batch)
        start -= time * ragged.item.value
    address, begin, length, steps = _sequence(source, number, offsets, ragged, KIND)
    padding = ragged.left * (ragged.max_len - length)
    if KIND == UNPAD:
        start, skip = begin * ragged.item.value, number * ragged.batch_stride + padding * ragged.item_stride
    else:
        start, skip = start + padding * ragged.item.value, begin * ragged.item_stride
    words, count = pointer(address + skip.to(tl.int64) * WORD, WORD, WORD), length * ragged.item.value
    word = index - start
    offset, inside = offset_of(word, steps), as_unsigned(word) < as_unsigned(count)
    if len(slot.shape) == 1:
        words, offset, inside, index = words[:, None], offset[:, None], inside[:, None], index[:, None]
    tl.store(result + spread(index, WORD), tl.load(words + spread(offset, WORD), inside, other))


@triton.jit
def pad_ragged_kernel(
    result: tl.tensor,
    source: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    offsets_at: tl.tensor,
    offsets_step: tl.tensor,
    offsets_width: tl.tensor,
    ragged: Ragged,
    KIND: tl.constexpr,
    WORD: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes ``BLOCK`` vectors of the result. Unless they share a slot, each word looks for its own."""
    low, high = read_pattern(low, high, value, width)
    result = pointer(result, WORD, 16)
    other = pattern_words(low, high, result, WORD)
    batch = tl.cast(ragged.batch.value, INDEX)
    offsets = Indices(offsets_at, batch, offsets_step, offsets_step, offsets_width, 0)
    first = tl.program_id(0).to(INDEX) * (BLOCK * VECTOR_SIZE)
    last = tl.minimum(first + BLOCK * VECTOR_SIZE, ragged.total) - 1
    if KIND == UNPAD:
        first_slot, last_slot = _find_sequences(divide(first, ragged.item)[0], divide(last, ragged.item)[0], offsets)
    else:
        first_slot, last_slot = divide(first, ragged.slot)[0], divide(last, ragged.slot)[0]
    if (first_slot == last_slot) & (last - first == BLOCK * VECTOR_SIZE - 1):
        index = first + (tl.arange(0, BLOCK)[:, None] * VECTOR_SIZE + tl.arange(0, VECTOR_SIZE)[None, :])
        _move(result, source, other, index, first_slot, offsets, ragged, KIND, WORD)
    else:
        while first <= last:
            words = tl.minimum(first + tl.arange(0, _MIXED_WORDS), last)
            slots = _find_slot(words, first_slot, last_slot - first_slot + 1, offsets, ragged, KIND)
            _move(result, source, other, words, slots, offsets, ragged, KIND, WORD)
            first += _MIXED_WORDS


def ragged_launch(kind: Regroup, layout: Ragged, word: int, index_bits: int) -> Launch:
    """The leading arguments are ``(result address, source address, *pattern, *offsets)``.

    The offsets are their address, the bytes from one to the next, and the bytes in one.
    """
    long_search = kind == Regroup.UNPAD and layout.batch.value > _FEW_SEQUENCES  # Each warp makes the search.
    return Launch.of(
        pad_ragged_kernel,
        ceil_div(layout.total * word, _BLOCK_VECTORS * VECTOR_BYTES),
        layout,
        index_bits,
        warps=1 if long_search else 4,
        KIND=int(kind),
        WORD=word,
        VECTOR_SIZE=VECTOR_BYTES // word,
        BLOCK=_BLOCK_VECTORS,
    )

"""The layout of a ragged batch: sequences of items, each item a tensor of the same shape."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.common.records import Step
from ..kernels.pad.records import Padding, Ragged, Regroup
from .integers import check_count, check_int64, fast_divmod, guard_or_false, index_bits, merged, reach, word_size
from .pad import is_left
from .symbols import gcd, largest


class Batch(NamedTuple):
    """The sizes of a ragged batch, in items."""

    sequences: int
    max_len: int
    packed: int
    left: bool


class Items(NamedTuple):
    """How the words of a sequence lie in each of some sources, with dims merged where all of them allow."""

    word: int
    words: int
    """In one item."""
    sizes: tuple[int, ...]
    """Innermost first, but for the outermost dim, which runs along the sequence and has no fixed size."""
    strides: tuple[tuple[int, ...], ...]
    """For each source, in words."""


def parse_sizes(kind: Regroup, shape: Sequence[int], size: int) -> tuple[int, int]:
    """``max_len`` and the packed items, from a source's shape and the other of the two. Sizes may be symbolic."""
    packs = kind == Regroup.UNPAD
    if len(shape) <= packs:
        needed = "input must have a shape [B, L, ...]" if packs else "values must have a shape [total, ...]"
        raise ValueError(f"{needed}, got {tuple(shape)}")
    if guard_or_false(size < 0):
        raise ValueError(f"{'total' if packs else 'max_len'} must not be negative, got {size}")
    check_int64((size,), "total" if packs else "max_len")
    return (shape[1], size) if packs else (size, shape[0])


def parse_batch(
    kind: Regroup, shape: Sequence[int], offsets: int, size: int, side: str
) -> tuple[Batch, tuple[int, ...]]:
    """The batch for so many ``offsets``, and the shape of the result."""
    batch = Batch(offsets - 1, *parse_sizes(kind, shape, size), is_left(side))
    if kind != Regroup.UNPAD:
        check_count(result := (batch.sequences, batch.max_len, *shape[1:]), "max_len")
        return batch, result
    if guard_or_false(batch.sequences != shape[0]):
        raise ValueError(f"offsets must have {shape[0] + 1} entries for {shape[0]} sequences, got {offsets}")
    check_count(result := (batch.packed, *shape[2:]), "total")
    return batch, result


def item_layout(shape: Sequence[int], strides: Sequence[Sequence[int]], itemsize: int, alignment: int) -> Items:
    """``shape`` is that of an item, and not empty. ``strides`` are each source's, that between items first.

    ``alignment`` divides the address of every sequence.
    """
    sizes: list[int] = []
    columns: list[tuple[int, ...]] = []
    for d in reversed(range(len(shape) + 1)):
        size, column = shape[d - 1] if d else 0, tuple(source[d] for source in strides)
        if size == 1:
            continue
        if sizes and column == tuple(stride * sizes[-1] for stride in columns[-1]):
            sizes[-1] *= size
        else:
            sizes.append(size)
            columns.append(column)

    elements, word = math.prod(shape), itemsize
    if all(stride == 1 for stride in columns[0]):
        run = gcd(elements, sizes[0], *(stride for column in columns[1:] for stride in column))
        word = word_size(itemsize, run * itemsize, alignment)
    n = word // itemsize
    sizes[0] //= n
    columns[1:] = [tuple(stride // n for stride in column) for column in columns[1:]]
    return Items(word, elements // n, tuple(sizes[:-1]), tuple(zip(*columns, strict=True)))


def ragged_layout(kind: Regroup, items: Items, sizes: Batch, strides: tuple[int, int]) -> tuple[Ragged, int]:
    """The layout, and its index width. ``strides`` are the source's between items and between sequences, in words."""
    batch, max_len, packed, left = sizes
    total = (packed if kind == Regroup.UNPAD else batch * max_len) * items.words
    longest = largest(max_len, packed)
    shape = (*items.sizes, longest * items.words // math.prod(items.sizes))
    source = max(reach(shape, steps) + largest(0, *steps) for steps in items.strides) + batch * strides[1]
    # A word that the kernel addresses as a pair doubles its index.
    bits = index_bits(2 * largest(total, longest * items.words, source), batch, *strides)
    item = fast_divmod(items.words, bits)
    slot = fast_divmod(max_len * items.words, bits) if kind in (Regroup.PAD, Regroup.STACK) else item
    steps = tuple(
        Step(fast_divmod(size, bits), stride) for size, stride in zip((*items.sizes, 1), items.strides[0], strict=True)
    )
    return Ragged(total, item, slot, fast_divmod(batch, bits), max_len, packed, int(left), *strides, steps), bits


def padding_layout(shape: Sequence[int], strides: Sequence[int], batch: Batch) -> tuple[Padding, int]:
    """The layout of the sum over the padding of a batch that is not empty, and its index width."""
    total, item = math.prod(shape), math.prod(shape[2:])
    bits = index_bits(2 * total, reach(shape, strides), batch.packed, *strides)
    dims = merged(list(zip(shape[:0:-1], strides[:0:-1], strict=True)))
    layout = Padding(
        total=total,
        item=item,
        sequence=fast_divmod(batch.max_len * item, bits),
        batch=batch.sequences,
        max_len=batch.max_len,
        packed=batch.packed,
        left=int(batch.left),
        batch_stride=strides[0],
        steps=tuple(Step(fast_divmod(size, bits), stride) for size, stride in dims),
    )
    return layout, bits

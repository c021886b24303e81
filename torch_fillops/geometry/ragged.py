"""The layout of a ragged batch: sequences of items, each item a tensor of the same shape."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.records import Ragged, Regroup, Step
from .integers import divisor, index_bits, reach, word_size


class Items(NamedTuple):
    """How the words of a sequence lie in each of some sources, with dims merged where all of them allow."""

    word: int
    words: int
    """In one item."""
    sizes: tuple[int, ...]
    """Innermost first, but for the outermost dim, which runs along the sequence and has no fixed size."""
    strides: tuple[tuple[int, ...], ...]
    """For each source, in words."""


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

    cells, word = math.prod(shape), itemsize
    if set(columns[0]) == {1}:
        run = math.gcd(cells, sizes[0], *(stride for column in columns[1:] for stride in column))
        word = word_size(itemsize, run * itemsize, alignment)
    n = word // itemsize
    sizes[0] //= n
    columns[1:] = [tuple(stride // n for stride in column) for column in columns[1:]]
    return Items(word, cells // n, tuple(sizes[:-1]), tuple(zip(*columns, strict=True)))


def ragged_layout(
    kind: Regroup, items: Items, batch: int, max_len: int, packed: int, left: bool, strides: tuple[int, int]
) -> tuple[Ragged, int]:
    """The layout, and its index width. ``strides`` are the source's between items and between sequences, in words."""
    total = (packed if kind == Regroup.UNPAD else batch * max_len) * items.words
    longest = max(max_len, packed)
    sizes = (*items.sizes, longest * items.words // math.prod(items.sizes))
    source = max(reach(sizes, source) + max(source) for source in items.strides) + batch * strides[1]
    # A word that the kernel addresses as a pair doubles its index.
    bits = index_bits(2 * max(total, longest * items.words, source), batch, *strides)
    item = divisor(items.words, bits)
    slot = divisor(max_len * items.words, bits) if kind in (Regroup.PAD, Regroup.STACK) else item
    steps = tuple(
        Step(divisor(size, bits), stride) for size, stride in zip((*items.sizes, 1), items.strides[0], strict=True)
    )
    return Ragged(total, item, slot, divisor(batch, bits), max_len, packed, int(left), *strides, steps), bits

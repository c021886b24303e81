"""Divisors, index widths and strides."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.records import VECTOR_BYTES, Divisor

# Room for a block past the last index, and for the sum of two indices.
_NARROW_LIMIT = 2**31 - 2**16


def index_bits(*largest: int) -> int:
    """The width of a kernel's indices, from the largest offsets and counts that it computes."""
    return 32 if max(largest) < _NARROW_LIMIT else 64


def divisor(value: int, bits: int) -> Divisor:
    """The multiply-and-shift form of division by ``value``, exact for all indices below ``2**(bits - 1)``.

    With ``m = 2**bits + magic``, ``m * value`` exceeds ``2**(bits + shift)`` by ``value <= 2**shift`` at most. So
    ``n * m / 2**(bits + shift)`` exceeds ``n / value`` by less than ``1 / value``, and has the same floor. The spare
    top bit of ``n`` keeps ``umulhi(n, magic) + n`` from overflowing.
    """
    shift = (value - 1).bit_length()
    magic = ((2**shift - value) << bits) // value + 1
    return Divisor(value, magic - 2**bits if magic >> (bits - 1) else magic, shift)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(n: int) -> int:
    """The least power of two that is ``n`` or more."""
    return 1 << (n - 1).bit_length()


def alignment(limit: int, *numbers: int) -> int:
    """The largest power of two, up to the power of two ``limit``, that divides all the numbers."""
    return math.gcd(limit, *numbers)


def word_size(itemsize: int, *lengths: int) -> int:
    """The widest word that a copy moves, if it must divide these numbers of bytes."""
    widest = alignment(VECTOR_BYTES, *lengths)
    # Each width is a kernel to compile, and words of 2 or 8 bytes gain little over those of half the size.
    return max(itemsize, widest if widest == VECTOR_BYTES else 4 if widest >= 4 else 1)


def dot(cell: Sequence[int], strides: Sequence[int]) -> int:
    """The offset of a cell."""
    return sum(map(operator.mul, cell, strides))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The cells from the first of a view to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def cells_are_distinct(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each dim steps past all the cells of those inside it, so that no two cells share memory."""
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < covered:
            return False
        covered += (size - 1) * stride
    return True


def surely(condition: Any) -> bool:
    """A condition on sizes that may be symbolic. It is false where it depends on data, and so cannot be known yet."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():  # To Dynamo, all are bools.
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import; loaded by any tracer.

    return guard_or_false(condition)


def row_major(rank: int) -> tuple[int, ...]:
    """The dims of a contiguous tensor, innermost first."""
    return tuple(reversed(range(rank)))


def channels_last(rank: int) -> tuple[int, ...]:
    return (1, *range(rank - 1, 1, -1), 0)


def suggested_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dims, innermost first, of the layout that torch's ``suggest_memory_format`` picks."""
    rank = len(shape)
    if rank not in (4, 5) or surely(strides[1] == 0):
        return row_major(rank)
    covered = 0
    for dim in channels_last(rank):
        ambiguous = dim == 0 and surely(covered == strides[1])
        if ambiguous or surely(shape[dim] == 0) or not surely(strides[dim] >= covered):
            return row_major(rank)
        covered = strides[dim] * shape[dim]
    return channels_last(rank)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dims by rising stride. Those of one cell or no stride stay where ``suggested_order`` has them."""
    order = list(suggested_order(shape, strides))
    places = [place for place, dim in enumerate(order) if surely(shape[dim] > 1) and surely(strides[dim] > 0)]

    def compare(a: int, b: int) -> int:
        return -1 if surely(strides[a] < strides[b]) else 0

    dims = sorted((order[place] for place in places), key=functools.cmp_to_key(compare))
    for place, dim in zip(places, dims, strict=True):
        order[place] = dim
    return tuple(order)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense tensor whose dims lie in ``order``, innermost first. Real and fake results share it."""
    strides, stride = [0] * len(shape), 1
    for dim in order:
        strides[dim] = stride
        stride = stride * (shape[dim] or 1 if type(shape[dim]) is int else torch.sym_max(shape[dim], 1))
    return tuple(strides)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, row_major(len(shape)))

"""Fast division, index widths and strides, and tests of integers that may be symbolic."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import torch

from ..errors import ArgumentError
from ..kernels.common.records import VECTOR_BYTES, FastDivmod
from .symbols import KNOWN_INTEGERS, gcd, largest

# Room for a block past the last index, and for the sum of two indices.
_NARROW_LIMIT = 2**31 - 2**16
_MOST_ELEMENTS = 2**59  # Those of the widest dtype then take 2^63 bytes.


def index_bits(*bounds: int) -> int:
    """The width of a kernel's indices, from the largest offsets and counts that it computes."""
    return 32 if largest(0, *bounds) < _NARROW_LIMIT else 64


def fast_divmod(value: int, bits: int) -> FastDivmod:
    """The multiply-and-shift form of division by ``value``, exact for all indices below ``2**(bits - 1)``.

    With ``m = 2**bits + magic``, ``m * value`` exceeds ``2**(bits + shift)`` by ``value <= 2**shift`` at most. So
    ``n * m / 2**(bits + shift)`` exceeds ``n / value`` by less than ``1 / value``, and has the same floor. The spare
    top bit of ``n`` keeps ``umulhi(n, magic) + n`` from overflowing.
    """
    shift = (value - 1).bit_length()
    magic, half = (((1 << shift) - value) << bits) // value + 1, 1 << (bits - 1)
    return FastDivmod(value, (magic + half) % (2 * half) - half, shift)  # The kernels take it as a signed integer.


def power_above(n: int) -> int:
    """The least power of two that is ``n`` or more."""
    return 1 << operator.index((n - 1).bit_length())


def alignment(limit: int, *numbers: int) -> int:
    """The largest power of two, up to the power of two ``limit``, that divides all the numbers."""
    return operator.index(gcd(limit, *numbers))


def word_size(itemsize: int, *lengths: int) -> int:
    """The widest word that a copy moves, if it must divide these numbers of bytes."""
    widest = alignment(VECTOR_BYTES, *lengths)
    # Each width is a kernel to compile, and words of 2 or 8 bytes gain little over those of half the size.
    return max(itemsize, widest if widest == VECTOR_BYTES else 4 if widest >= 4 else 1)


def dot(element: Sequence[int], strides: Sequence[int]) -> int:
    """The offset of an element."""
    return sum(map(operator.mul, element, strides))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first of a view to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def elements_are_distinct(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each dim steps past all the elements of those inside it, so that no two elements share memory."""
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < covered:
            return False
        covered += (size - 1) * stride
    return True


def guard_or_false(condition: bool) -> bool:
    """torch's function of this name, without its slow import: false where a condition on sizes depends on data."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():  # To Dynamo, all are bools.
        return condition
    if isinstance(condition, torch.Tensor):  # The sizes of `torch.jit.trace`.
        return False
    from torch.fx.experimental import symbolic_shapes  # Any tracer has loaded it.

    return symbolic_shapes.guard_or_false(condition)


def row_major(rank: int) -> tuple[int, ...]:
    """The dims of a contiguous tensor, innermost first."""
    return tuple(reversed(range(rank)))


def channels_last(rank: int) -> tuple[int, ...]:
    return (1, *range(rank - 1, 1, -1), 0)


def suggested_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dims, innermost first, of the layout that torch's ``suggest_memory_format`` picks."""
    rank = len(shape)
    if rank not in (4, 5) or guard_or_false(strides[1] == 0):
        return row_major(rank)
    covered = 0
    for dim in channels_last(rank):
        ambiguous = dim == 0 and guard_or_false(covered == strides[1])
        if ambiguous or guard_or_false(shape[dim] == 0) or not guard_or_false(strides[dim] >= covered):
            return row_major(rank)
        covered = strides[dim] * shape[dim]
    return channels_last(rank)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dims by rising stride. Those of one element or no stride stay where ``suggested_order`` has them."""
    order = list(suggested_order(shape, strides))
    places = [
        place for place, dim in enumerate(order) if guard_or_false(shape[dim] > 1) and guard_or_false(strides[dim] > 0)
    ]

    def compare(a: int, b: int) -> int:
        return -1 if guard_or_false(strides[a] < strides[b]) else 0

    dims = sorted((order[place] for place in places), key=functools.cmp_to_key(compare))
    for place, dim in zip(places, dims, strict=True):
        order[place] = dim
    return tuple(order)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense tensor whose dims lie in ``order``, innermost first. Real and fake results share it."""
    strides, stride = [0] * len(shape), 1
    for dim in order:
        strides[dim] = stride
        stride = stride * (_at_least_one(shape[dim]) if type(shape[dim]) is torch.SymInt else shape[dim] or 1)
    return tuple(strides)


def _at_least_one(size: int) -> int:
    """Inductor cannot join dims whose strides hold a maximum, and then divides for each element. So it gets a guard."""
    return size if not torch.compiler.is_exporting() and guard_or_false(size >= 1) else torch.sym_max(size, 1)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, row_major(len(shape)))


def check_int64(numbers: Iterable[int | None], name: str) -> None:
    """Refuse integers that neither a kernel nor the dispatcher could take. Symbolic ones are left unguarded."""
    if not torch.compiler.is_dynamo_compiling():
        for number in numbers:
            if number is not None and type(number) in KNOWN_INTEGERS and not -(2**63) <= number < 2**63:
                raise ArgumentError(f"{name} must fit in 64 bits, got {number}")


def check_count(shape: Sequence[int], name: str) -> None:
    """Refuse a result that no storage could hold, and blame the argument ``name``."""
    is_known = all(type(size) in KNOWN_INTEGERS for size in shape)
    if is_known and math.prod(size or 1 for size in shape) >= _MOST_ELEMENTS:
        raise ArgumentError(f"{name} asks for a result of shape {tuple(shape)}, whose size overflows")


def merged(dims: Sequence[tuple[int, int]], *, keep_first: bool = False) -> list[tuple[int, int]]:
    """Join each ``(size, stride)`` to the one before it where that keeps the order of the elements."""
    joined = list(dims[:keep_first])
    for size, stride in dims[keep_first:]:
        if size > 1 and joined and stride == joined[-1][0] * joined[-1][1]:
            joined[-1] = (joined[-1][0] * size, joined[-1][1])
        elif size > 1:
            joined.append((size, stride))
    return joined

"""Views, repeats and shuffles of a tensor as one map, from each element of the result to one of the source.

The source's elements are numbered in row-major order, whatever its layout. So a map says nothing of memory until it is
``composed`` with real strides. A function returns None where its result is no such map.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .integers import contiguous_strides, merged

Factors = tuple[tuple[int, int], ...]
"""The digits of one dim's index, innermost first, each as ``(size, stride)``. A stride of 0 repeats."""


class IndexMap(NamedTuple):
    dims: tuple[Factors, ...]
    offset: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(_size, self.dims))

    @property
    def distinct(self) -> int:
        """The number of elements that it reads, without their repeats."""
        return math.prod(size for factors in self.dims for size, stride in factors if stride)


def strided(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> IndexMap:
    return IndexMap(tuple(_joined([dim]) for dim in zip(shape, strides, strict=True)), offset)


def of_factors(dims: Iterable[Sequence[tuple[int, int]]]) -> IndexMap:
    return IndexMap(tuple(map(_joined, dims)))


def identity(shape: Sequence[int]) -> IndexMap:
    return strided(shape, contiguous_strides(shape))


def composed(outer: IndexMap, inner: IndexMap) -> IndexMap | None:
    """The map that reads through ``outer`` the result of ``inner``.

    Each factor is split where it crosses from one digit of ``inner`` to the next. No sum of indices may carry.
    """
    digits = merged([factor for factors in reversed(inner.dims) for factor in factors])
    units = list(itertools.accumulate((size for size, _ in digits), operator.mul, initial=1))
    highest = [outer.offset // unit % size for unit, (size, _) in zip(units, digits, strict=False)]
    offset = inner.offset + sum(start * stride for start, (_, stride) in zip(highest, digits, strict=True))
    dims = []
    for factors in outer.dims:
        pieces = []
        for count, stride in factors:
            if not stride:
                pieces.append((count, 0))
            while stride and count > 1:
                at = next(at for at, unit in enumerate(units[1:]) if stride < unit)
                (size, actual), (step, rest) = digits[at], divmod(stride, units[at])
                taken = count if (count - 1) * step < size else size // step
                if rest or (taken < count and (size % step or count % taken)):
                    return None
                pieces.append((taken, step * actual))
                highest[at] += (taken - 1) * step
                count, stride = count // taken, stride * taken
        dims.append(_joined(pieces))
    if any(last >= size for last, (size, _) in zip(highest, digits, strict=True)):
        return None
    return IndexMap(tuple(dims), offset)


def repeated(shape: Sequence[int], each: Sequence[int], whole: Sequence[int]) -> IndexMap:
    """Along each dim, every element comes ``each`` times in a row, and then all of them come ``whole`` times."""
    dims = zip(identity(shape).dims, each, whole, strict=True)
    return of_factors([(inner, 0), *factors, (outer, 0)] for factors, inner, outer in dims)


def repeats_of(source: IndexMap) -> tuple[int, ...]:
    """How often every element comes in a row, along each dim."""
    return tuple(factors[0][0] if factors and not factors[0][1] else 1 for factors in source.dims)


def unrepeated(source: IndexMap, each: Sequence[int]) -> IndexMap:
    """The map with ``each`` times fewer repeats in a row. Those counts divide the ones of ``repeats_of``."""
    dims = zip(source.dims, each, strict=True)
    return source._replace(dims=tuple(f if n == 1 else _joined([(f[0][0] // n, 0), *f[1:]]) for f, n in dims))


def concatenated(parts: Sequence[IndexMap], dim: int) -> IndexMap | None:
    """Maps of one source, joined along ``dim``. They must be equally far apart, or follow one another."""
    first, offsets = parts[0], [part.offset for part in parts]
    if any(part.dims[:dim] + part.dims[dim + 1 :] != first.dims[:dim] + first.dims[dim + 1 :] for part in parts):
        return None
    gaps, own = [b - a for a, b in itertools.pairwise(offsets)], [part.dims[dim] for part in parts]
    strides = {stride for factors in own for _, stride in factors}
    if len(set(own)) == len(set(gaps)) == 1 and gaps[0] >= 0:
        joined = _joined([*own[0], (len(parts), gaps[0])])
    elif len(strides) == 1 and max(map(len, own)) == 1 and gaps == [_size(f) * min(strides) for f in own[:-1]]:
        joined = ((sum(map(_size, own)), min(strides)),)
    else:
        return None
    return first._replace(dims=(*first.dims[:dim], joined, *first.dims[dim + 1 :]))


def _joined(factors: Sequence[tuple[int, int]]) -> Factors:
    return tuple(merged(factors))


def _size(factors: Factors) -> int:
    return math.prod(size for size, _ in factors)

"""Ranges of positions along one dim, called rows: how a tensor is divided into them, and which rows a step reads."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..kernels.common.records import ceil_div
from . import index_maps
from .index_maps import IndexMap
from .integers import contiguous_strides


def bands_of(size: int, count: int) -> list[range]:
    """So many ranges, whose lengths differ by one at most."""
    return [range(size * at // count, size * (at + 1) // count) for at in range(count)]


def strips_of(rows: range, count: int) -> list[range]:
    """At most so many ranges. All but the last have one length, which is even so that it suits upsampled rows."""
    length = 2 * ceil_div(len(rows), 2 * count)
    return [rows[first : first + length] for first in range(0, len(rows), length)]


def overlap(first: range, second: range) -> range:
    return range(start := max(first.start, second.start), max(start, min(first.stop, second.stop)))


def widened(rows: range, border: int, size: int) -> range:
    return overlap(range(rows.start - border, rows.stop + border), range(size))


def union(ranges: Iterable[range]) -> list[range]:
    """The same rows as sorted ranges that do not touch."""
    found: list[range] = []
    for rows in sorted(ranges, key=lambda rows: rows.start):
        if found and rows.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, rows.stop))
        else:
            found.append(rows)
    return found


class Window(NamedTuple):
    """A convolution along one dim."""

    size: int
    """That of its input."""
    reach: int
    """The distance from its first tap to its last."""
    stride: int
    padding: int


class Reading(NamedTuple):
    """The same convolution of these rows alone, with this padding, gives the wanted rows after so many others."""

    rows: range
    padding: int
    skipped: int


def convolution_reads(window: Window, rows: range) -> Reading:
    size, reach, stride, padding = window
    first, end = rows.start * stride - padding, rows[-1] * stride - padding + reach + 1
    if first >= 0 and end <= size:
        return Reading(range(first, end), 0, 0)
    first = min(max(first, 0), size - 1) // stride * stride
    return Reading(range(first, min(max(end, first + 1), size)), padding, rows.start - first // stride)


def transposed_reads(window: Window, extra: int, rows: range) -> Reading:
    """``extra`` is the convolution's ``output_padding``."""
    size, reach, stride, padding = window
    first = min(max(ceil_div(rows.start + padding - reach, stride), 0), rows.start // stride, size - 1)
    last = max((rows[-1] + padding) // stride, ceil_div(rows[-1] + 2 * padding - reach - extra, stride), first)
    return Reading(range(first, min(last + 1, size)), padding, rows.start - first * stride)


class Picked(NamedTuple):
    """The ``map`` of a ``box`` of the source, with a range for each dim, gives some rows after so many others."""

    box: tuple[range, ...]
    map: IndexMap
    skipped: int


class Placed(NamedTuple):
    """An index map whose every factor is a ``(size, dim, step)`` along one dim of the source."""

    dims: tuple[tuple[tuple[int, int, int], ...], ...]
    starts: tuple[int, ...]

    @staticmethod
    def of(index_map: IndexMap, shape: Sequence[int]) -> "Placed | None":
        units = contiguous_strides([2 * size for size in shape])  # With these gaps, no factor spans two dims.
        if (spaced := index_maps.composed(index_map, index_maps.strided(shape, units))) is None:
            return None

        def placed(size: int, stride: int) -> tuple[int, int, int]:
            dim = next((dim for dim, unit in enumerate(units) if stride >= unit), 0)
            return size, dim, stride // units[dim]

        starts = tuple(spaced.offset // unit % (2 * size) for unit, size in zip(units, shape, strict=True))
        return Placed(tuple(tuple(placed(*factor) for factor in factors) for factors in spaced.dims), starts)

    def source_dim(self, dim: int) -> int | None:
        """The dim of the source whose rows follow those of ``dim`` in order, if there is one."""
        if not self.dims[dim]:
            return None
        size, along, step = self.dims[dim][-1]
        return along if self._extent(along) <= size * step else None

    def picked(self, dim: int, rows: range) -> Picked:
        """For a dim that has a ``source_dim``."""
        *inner, (_, along, step) = self.dims[dim]
        group = math.prod(size for size, _, _ in inner)
        first, end = rows.start // group, ceil_div(rows.stop, group)
        part = self._replace(dims=(*self.dims[:dim], (*inner, (end - first, along, step)), *self.dims[dim + 1 :]))
        starts = [start + first * step * (at == along) for at, start in enumerate(self.starts)]
        box = tuple(range(start, start + part._extent(at)) for at, start in enumerate(starts))
        units = contiguous_strides([*map(len, box)])
        dims = ([(size, step * units[at]) for size, at, step in factors] for factors in part.dims)
        return Picked(box, index_maps.of_factors(dims), rows.start - first * group)

    def _extent(self, along: int) -> int:
        """The rows of that dim of the source from the first that is read to the last."""
        return 1 + sum((size - 1) * step for factors in self.dims for size, dim, step in factors if dim == along)

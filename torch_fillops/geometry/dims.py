"""A pad or a reshape as a list of dims, each mapping positions of the result to cells of the input."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..kernels.records import Axis, Rule
from .integers import divisor

SCALABLE_MODES = (None, "constant", "circular")
"""Modes that keep the order of cells, so that a run of cells can count as one, or one as a run."""


class Dim(NamedTuple):
    size: int
    """The size of the result."""
    target: int
    """The stride of the result."""
    extent: int
    """The size of the input."""
    stride: int
    """The stride of the input."""
    lower: int = 0
    mode: str | None = None
    """None where the result is the input."""
    prefix_stride: int | None = None
    split: int | None = None
    """Along the dim that joins a prefix to the input, the cells that the prefix has. ``extent`` counts both."""

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the input, and of any prefix."""
        return (self.stride,) if self.prefix_stride is None else (self.stride, self.prefix_stride)

    @property
    def upper(self) -> int:
        return self.size - self.extent - self.lower

    @property
    def period(self) -> int:
        """After how many positions a circular, reflected or symmetric dim repeats."""
        if self.mode == "circular":
            return self.extent
        return 2 * self.extent if self.mode == "symmetric" else max(2 * self.extent - 2, 1)

    @property
    def mirror(self) -> int:
        """A phase ``r`` reads cell ``min(r, mirror - r)``."""
        return 2 * self.extent - (1 if self.mode == "symmetric" else 2)

    @property
    def largest_index(self) -> int:
        """A bound on the integers that mapping this dim takes."""
        return self.size + abs(self.lower) + (0 if self.mode in (None, "constant", "replicate") else 2 * self.extent)

    def axis(self, bits: int) -> Axis:
        """This dim as the kernels take it. Each mode's mapping is defined here, and nowhere else."""
        prefix_stride = None if self.prefix_stride == self.stride else self.prefix_stride
        rule: tuple[Any, ...] = ()
        if self.mode in ("constant", "replicate"):
            rule = Rule.CONSTANT if self.mode == "constant" else Rule.CLAMP, -self.lower, self.extent - 1
        elif self.mode is not None:
            rule = Rule.PERIODIC, -self.lower % self.period, self.mirror, divisor(self.period, bits)
        return Axis(divisor(self.size, bits), self.stride, *rule)._replace(
            prefix_stride=prefix_stride, split=self.split
        )


@dataclass(frozen=True, eq=False)
class Mapping:
    """A whole result. It hashes by identity, which makes it a quick cache key."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """The cells of the input before the first that ``dims`` describe."""
    dims: tuple[Dim, ...]
    """Innermost first. There is at least one."""
    reach: int
    """The cells of storage that the input spans."""
    prefix_offset: int = 0
    """As ``offset``. With a prefix that one may be negative, since the dims count cells from the prefix's first."""
    prefix_reach: int = 0

    @functools.cached_property
    def reads_nothing(self) -> bool:
        """Whether the result is empty, or all border."""
        return any(dim.size == 0 or dim.extent == 0 for dim in self.dims)


def merge(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    """Drop unit dims, and fold each unpadded dim into the next where both tensors allow. Innermost first."""
    merged: list[Dim] = []
    for dim in dims:
        if dim.mode is None and dim.size == 1 and dim.split is None:
            continue
        if merged and _continues(merged[-1], dim):
            inner, n = merged[-1], merged[-1].size
            split = dim.split and dim.split * n
            merged[-1] = inner._replace(
                size=dim.size * n, extent=dim.extent * n, lower=dim.lower * n, mode=dim.mode, split=split
            )
        else:
            merged.append(dim)
    return tuple(merged) or (Dim(1, 1, 1, 1),)


def grain(dims: Sequence[Dim]) -> int:
    """The most adjacent cells that can count as one, without splitting or reordering anything."""
    inner, *outer = dims
    if set(inner.strides) != {1} or inner.target != 1 or inner.mode not in SCALABLE_MODES:
        return 1
    strides = (stride for dim in outer if dim.extent > 1 for stride in dim.strides)
    targets = (dim.target for dim in outer if dim.size > 1)
    return math.gcd(inner.size, inner.extent, inner.lower, inner.split or 0, *strides, *targets)


def coarsen(dims: Sequence[Dim], n: int) -> tuple[Dim, ...]:
    """Count ``n`` adjacent cells as one. It must divide the ``grain``."""
    inner, *outer = dims
    split = inner.split and inner.split // n
    inner = inner._replace(size=inner.size // n, extent=inner.extent // n, lower=inner.lower // n, split=split)
    outer = [
        dim._replace(
            stride=dim.stride // n, target=dim.target // n, prefix_stride=dim.prefix_stride and dim.prefix_stride // n
        )
        for dim in outer
    ]
    return merge([inner, *outer])


def follows(inner: Dim, outer: Dim) -> bool:
    """Whether ``inner`` is read as it is, and ``outer`` steps from its end in every tensor."""
    return (
        inner.mode is None
        and inner.split is None
        and (outer.extent == 1 or outer.strides == tuple(stride * inner.size for stride in inner.strides))
        and (outer.size == 1 or outer.target == inner.target * inner.size)
    )


def _continues(inner: Dim, outer: Dim) -> bool:
    return outer.mode in SCALABLE_MODES and follows(inner, outer)

"""A pad or a reshape as a list of dims, each mapping positions of the result to cells of the input."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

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
        size = divisor(self.size, bits)
        if self.mode is None:
            return Axis(size, self.stride)
        if self.mode in ("constant", "replicate"):
            rule = Rule.CONSTANT if self.mode == "constant" else Rule.CLAMP
            return Axis(size, self.stride, rule, -self.lower, self.extent - 1)
        period = divisor(self.period, bits)
        return Axis(size, self.stride, Rule.PERIODIC, -self.lower % self.period, self.mirror, period)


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

    @functools.cached_property
    def reads_nothing(self) -> bool:
        """Whether the result is empty, or all border."""
        return any(dim.size == 0 or dim.extent == 0 for dim in self.dims)


def merge(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    """Drop unit dims, and fold each unpadded dim into the next where both tensors allow. Innermost first."""
    merged: list[Dim] = []
    for dim in dims:
        if dim.mode is None and dim.size == 1:
            continue
        if merged and _continues(merged[-1], dim):
            n = merged[-1].size
            merged[-1] = merged[-1]._replace(
                size=dim.size * n, extent=dim.extent * n, lower=dim.lower * n, mode=dim.mode
            )
        else:
            merged.append(dim)
    return tuple(merged) or (Dim(1, 1, 1, 1),)


def _continues(inner: Dim, outer: Dim) -> bool:
    return (
        inner.mode is None
        and outer.mode in SCALABLE_MODES
        and (outer.extent == 1 or outer.stride == inner.stride * inner.size)
        and (outer.size == 1 or outer.target == inner.target * inner.size)
    )

"""A pad or a reshape as a list of dims, each mapping positions of the result to elements of the input."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..kernels.common.records import Axis, Rule, Upsampling
from .integers import fast_divmod
from .modes import UNPADDED, PadMode
from .symbols import gcd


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
    mode: PadMode = UNPADDED
    prefix_stride: int | None = None
    split: int | None = None
    """Along the dim that joins a prefix to the input, the elements that the prefix has. ``extent`` counts both."""
    upsampling: tuple[int, int] | None = None
    """Where the input is enlarged to ``extent``: how often each element comes, and how many of those are skipped."""

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of the input, and that of any prefix."""
        return (self.stride,) if self.prefix_stride is None else (self.stride, self.prefix_stride)

    @property
    def upper(self) -> int:
        return self.size - self.extent - self.lower

    @property
    def period(self) -> int:
        """After how many positions a circular, reflected or symmetric dim repeats."""
        return max(2 * (self.extent - 1 + self.mode.repeats_edge), 1) if self.mode.mirrors else self.extent

    @property
    def mirror(self) -> int:
        """A phase ``r`` reads element ``min(r, mirror - r)``."""
        return 2 * self.extent - 2 + self.mode.repeats_edge

    @property
    def largest_index(self) -> int:
        """A bound on the integers that mapping this dim takes."""
        return self.size + abs(self.lower) + (2 * self.extent if self.mode.rule is Rule.PERIODIC else 0)

    def axis(self, bits: int) -> Axis:
        """This dim as the kernels take it."""
        rule, shift, limit, period = self.mode.rule, None, None, None
        if rule is Rule.PERIODIC:
            shift, limit, period = -self.lower % self.period, self.mirror, fast_divmod(self.period, bits)
        elif rule is not Rule.KEEP:
            shift, limit = -self.lower, self.extent - 1
        prefix_stride = None if self.prefix_stride == self.stride else self.prefix_stride
        size = fast_divmod(self.size, bits)
        repeat = Upsampling(fast_divmod(self.upsampling[0], bits), self.upsampling[1]) if self.upsampling else ()
        return Axis(size, self.stride, rule, shift, limit, period, prefix_stride, self.split, repeat)


class Mapping(NamedTuple):
    """A whole result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """The elements of the input before the first that ``dims`` describe."""
    dims: tuple[Dim, ...]
    """Innermost first. There is at least one."""
    reach: int
    """The elements of storage that the input spans."""
    prefix_offset: int = 0
    """The same for the prefix. The dims count elements from the prefix's first, so ``offset`` may be negative."""
    prefix_reach: int = 0

    @property
    def reads_nothing(self) -> bool:
        """Whether the result is empty, or all border."""
        return any(dim.size == 0 or dim.extent == 0 for dim in self.dims)


def merge(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    """Drop unit dims, and join each unpadded dim to the next where both tensors allow. Innermost first."""
    merged: list[Dim] = []
    for dim in dims:
        if dim.mode is UNPADDED and dim.size == 1 and dim.split is None:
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
    """The most adjacent elements that can count as one, without splitting or reordering anything."""
    inner, *outer = dims
    if (
        any(stride != 1 for stride in inner.strides)
        or inner.target != 1
        or not inner.mode.keeps_order
        or inner.upsampling
    ):
        return 1
    strides = (stride for dim in outer if dim.extent > 1 for stride in dim.strides)
    targets = (dim.target for dim in outer if dim.size > 1)
    return gcd(inner.size, inner.extent, inner.lower, inner.split or 0, *strides, *targets)


def coarsen(dims: Sequence[Dim], n: int) -> tuple[Dim, ...]:
    """Count ``n`` adjacent elements as one. It must divide the ``grain``."""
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
        inner.mode is UNPADDED
        and inner.split is None
        and not (inner.upsampling or outer.upsampling)
        and (outer.extent == 1 or outer.strides == tuple(stride * inner.size for stride in inner.strides))
        and (outer.size == 1 or outer.target == inner.target * inner.size)
    )


def _continues(inner: Dim, outer: Dim) -> bool:
    return outer.mode.keeps_order and follows(inner, outer)

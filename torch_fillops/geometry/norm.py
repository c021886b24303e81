"""Which elements share a statistic: ``[B, C, *F]`` as ``[N1, C1, *F]``, with one for each index of dim 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import ArgumentError
from .dims import Dim, Mapping, merge
from .integers import contiguous_strides, guard_or_false, reach

KINDS = ("batch", "group", "layer", "instance")
CHANNEL_KINDS = ("channel_rms", "channel_layer")
"""Only the private operators take these two kinds, the next, and ``"frame"``, which is a group norm of each frame."""
NO_NORM = "none"
"""The kind of ``epilogue``. Its elements are arranged as those of a batch norm."""


class Grouping(NamedTuple):
    """Activations of ``shape``, with their channels in ``groups`` groups, or None for batch norm."""

    shape: tuple[int, ...]
    groups: int | None
    members: int
    """Channels in a group."""
    strided: bool

    @property
    def reshaped(self) -> tuple[int, ...]:
        if self.groups is None:
            return self.shape
        return (self.members, self.shape[0] * self.groups, *self.shape[2:])


class Matrices(NamedTuple):
    """Activations as samples of rows and columns. A statistic is the rows of a group of columns, in one sample.

    The columns are dim 1, and any ``planes``. Those, ``samples`` and ``rows`` list the other dims, innermost first.
    """

    shape: tuple[int, ...]
    samples: tuple[int, ...]
    rows: tuple[int, ...]
    groups: int
    members: int
    strided: bool
    shared: bool = False
    """Whether each statistic covers all the samples."""
    planes: tuple[int, ...] = ()
    """Dims that count as columns inside each channel. Each channel is then a group of its own."""

    def size(self, dims: Sequence[int]) -> int:
        return math.prod(self.shape[dim] for dim in dims)

    @property
    def columns(self) -> tuple[int, ...]:
        return (*self.planes, 1)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """How many samples, rows and columns there are."""
        return self.size(self.samples), self.size(self.rows), self.size(self.columns)

    @property
    def width(self) -> int:
        """The columns of a group."""
        return self.members * self.size(self.planes)

    @property
    def total(self) -> int:
        """How many statistics there are."""
        return self.groups if self.shared else self.size(self.samples) * self.groups

    @property
    def elements(self) -> int:
        """The elements in each."""
        return self.size((*self.rows, *self.samples) if self.shared else self.rows) * self.width

    @property
    def steps(self) -> tuple[int, int]:
        """The columns from one group to the next, and from one member to the next."""
        return (1, self.groups) if self.strided else (self.width, 1)


def parse_matrices(shape: Sequence[int], kind: str, num_groups: int | None, strided: bool) -> Matrices:
    """Check a norm's arguments. Sizes may be symbolic."""
    reshaped_as = {"frame": "group", NO_NORM: "batch", **dict.fromkeys(CHANNEL_KINDS, "layer")}.get(kind, kind)
    shape, groups, members, _ = parse_grouping(shape, reshaped_as, num_groups, strided)
    field = tuple(range(len(shape) - 1, 1, -1))
    if groups is None:
        return Matrices(shape, (), (*field, 0), shape[1], 1, False)
    if kind == "frame" and not field:
        raise ArgumentError(f"per_frame needs an input with frames along dim 2, got the shape {shape}")
    apart = len(field) if kind in CHANNEL_KINDS else 1 if kind == "frame" else 0
    samples, rows = (*field[len(field) - apart :], 0), field[: len(field) - apart]
    # One group is the same either way. As a strided one, the masked groups after it would break a tile's hints.
    strided = strided and reshaped_as == "group" and not guard_or_false(groups == 1)
    return Matrices(shape, samples, rows, groups, members, strided)


def parse_grouping(shape: Sequence[int], kind: str, num_groups: int | None, strided: bool) -> Grouping:
    """Check a norm's arguments. Sizes may be symbolic."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}")
    if len(shape) < 2 or any(guard_or_false(size < 0) for size in shape):
        raise ArgumentError(f"activations must have a shape [B, C, *F] of rank 2 or more, got {tuple(shape)}")
    channels = shape[1]
    if kind == "group":
        if num_groups is None or guard_or_false(num_groups < 1):
            raise ArgumentError(f"num_groups must be a positive integer for kind 'group', got {num_groups}")
        if guard_or_false(channels % num_groups != 0):
            raise ArgumentError(f"num_groups must divide the {channels} channels, got {num_groups}")
        return Grouping(tuple(shape), num_groups, channels // num_groups, strided)
    groups = {"batch": None, "layer": 1, "instance": channels}[kind]
    if num_groups is not None and (groups is None or guard_or_false(num_groups != groups)):
        allowed = "None" if groups is None else f"None or {groups}"
        raise ValueError(f"num_groups must be {allowed} for kind {kind!r}, got {num_groups}")
    return Grouping(tuple(shape), groups, 1 if kind == "instance" else channels, strided)


def norm_mapping(grouping: Grouping, strides: Sequence[int], *, inverse: bool) -> Mapping:
    """The reshape of an input with these strides, or its inverse. The result is contiguous."""
    source, shape = (grouping.reshaped, grouping.shape) if inverse else (grouping.shape, grouping.reshaped)
    targets = contiguous_strides(shape)
    sizes, from_strides, to_strides = grouping.shape, strides, targets
    if grouping.groups is not None:
        # Both sides as [B, groups, members, *F].
        groups, members = grouping.groups, grouping.members
        (batch, channel, *field), (member, statistic, *rest) = (targets, strides) if inverse else (strides, targets)
        split = (channel, channel * groups) if grouping.strided else (channel * members, channel)
        natural, reshaped = (batch, *split, *field), (statistic * groups, statistic, member, *rest)
        sizes = (sizes[0], groups, members, *sizes[2:])
        from_strides, to_strides = (reshaped, natural) if inverse else (natural, reshaped)
    dims = (Dim(size, to, size, stride) for size, to, stride in zip(sizes, to_strides, from_strides, strict=True))
    return Mapping(shape, targets, 0, merge(sorted(dims, key=lambda dim: dim.target)), reach(source, strides))

"""What a pad means: the borders that its arguments state, the shape of its result, and its dims."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..errors import ArgumentError
from .dims import Dim, Mapping, merge
from .integers import (
    channels_last,
    check_count,
    check_int64,
    dense_strides,
    dot,
    guard_or_false,
    memory_order,
    reach,
    row_major,
    suggested_order,
)
from .modes import CONSTANT, UNPADDED, PadMode, parse_modes
from .symbols import KNOWN_INTEGERS


class Border(NamedTuple):
    """The widths and mode of one dim."""

    lower: int
    upper: int
    mode: PadMode


class Prefix(NamedTuple):
    """What comes before the input along ``dim``."""

    dim: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Source(NamedTuple):
    """One of the two tensors that a pad reads: its input, or its prefix."""

    dim: int
    """The dim that joins them."""
    prefix_size: int
    is_prefix: bool


class PadResult(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """Its dims, innermost first."""


def is_left(side: str, name: str = "side") -> bool:
    if side not in ("left", "right"):
        raise ValueError(f"{name} must be 'left' or 'right', got {side!r}")
    return side == "left"


def parse_borders(rank: int, pad: Sequence[int], mode: str) -> list[Border]:
    """A border for every dim, dim 0 first, from ``F.pad``'s form."""
    padded, odd = divmod(len(pad), 2)
    if odd or padded > rank:
        raise ArgumentError(f"pad must hold two widths for each of at most {rank} dims, got {len(pad)} widths")
    check_int64(pad, "pad")
    modes = parse_modes(mode)
    if len(modes) not in (1, padded):
        raise ArgumentError(f"mode must be one name, or one for each of the {padded} padded dims, got {len(modes)}")
    borders = [Border(pad[2 * i], pad[2 * i + 1], modes[i % len(modes)]) for i in range(padded)]
    return [Border(0, 0, UNPADDED)] * (rank - padded) + borders[::-1]


def result_order(
    shape: Sequence[int], strides: Sequence[int], memory_format: torch.memory_format | None
) -> tuple[int, ...]:
    """The dims of the result, innermost first."""
    if memory_format in (None, torch.preserve_format):
        return suggested_order(shape, strides)
    if memory_format == torch.contiguous_format:
        return row_major(len(shape))
    rank = 4 if memory_format == torch.channels_last else 5
    if len(shape) != rank:
        raise ArgumentError(f"memory_format {memory_format} needs an input of {rank} dims, got {len(shape)}")
    return channels_last(rank)


def joined_shape(shape: Sequence[int], prefix: Prefix | None) -> tuple[int, ...]:
    """The shape of the prefix and the input together, checked."""
    if prefix is None:
        return tuple(shape)
    if len(prefix.shape) != len(shape) or any(
        d != prefix.dim and guard_or_false(size != shape[d]) for d, size in enumerate(prefix.shape)
    ):
        raise ArgumentError(
            f"prefix must have the shape of input, {tuple(shape)}, in all but dim {prefix.dim}, "
            f"got {tuple(prefix.shape)}"
        )
    return tuple(size + prefix.shape[d] if d == prefix.dim else size for d, size in enumerate(shape))


def padded_shape(shape: Sequence[int], borders: Sequence[Border]) -> tuple[int, ...]:
    """The shape of the result, checked. Sizes may be symbolic."""
    sizes = []
    for dim, (extent, (lower, upper, mode)) in enumerate(zip(shape, borders, strict=True)):
        size = extent + lower + upper
        kept = extent + _crop(lower) + _crop(upper) if mode.keeps_order else extent
        if guard_or_false(size < 0) or guard_or_false(kept < 0):
            raise ArgumentError(f"pad ({lower}, {upper}) crops more than the {extent} elements of dim {dim}")
        if mode.rereads and guard_or_false(kept == 0) and guard_or_false(size > 0):
            raise ArgumentError(
                f"pad ({lower}, {upper}) in {mode.name} mode has no element of dim {dim} to read: "
                "only constant mode can grow an empty dim"
            )
        sizes.append(size)
    check_count(sizes, "pad")
    return tuple(sizes)


def _crop(width: int) -> int:
    return min(width, 0) if type(width) in KNOWN_INTEGERS else torch.sym_min(width, 0)


def check_pad(
    shape: Sequence[int],
    strides: Sequence[int],
    borders: Sequence[Border],
    memory_format: torch.memory_format | None,
    prefix: Prefix | None,
) -> PadResult:
    """The one check of a pad's geometry, for kernels, fakes and shards alike. Sizes may be symbolic."""
    return PadResult(padded_shape(joined_shape(shape, prefix), borders), result_order(shape, strides, memory_format))


def unpadded_shape(shape: Sequence[int], borders: Sequence[Border]) -> tuple[int, ...]:
    """The shape of the input that gives a result of ``shape``, checked."""
    extents = cropped_shape(shape, borders)
    if any(guard_or_false(extent < 0) for extent in extents):
        raise ArgumentError(f"the widths in pad exceed a result of shape {tuple(shape)}")
    padded_shape(extents, borders)
    return extents


def source_borders(extents: Sequence[int], borders: Sequence[Border], source: Source) -> list[Border]:
    """The widths around one source, which count the other. ``extents`` are those of both together."""
    dim, size, is_prefix = source
    wider = list(borders)
    if is_prefix or not guard_or_false(size == 0):
        if not 0 <= dim < len(extents) or guard_or_false(size < 0) or guard_or_false(size > extents[dim]):
            raise ArgumentError(f"a prefix of {size} elements along dim {dim} does not fit the shape {tuple(extents)}")
        lower, upper, mode = borders[dim]
        wider[dim] = (
            Border(lower, upper + extents[dim] - size, mode) if is_prefix else Border(lower + size, upper, mode)
        )
    return wider


def cropped_shape(shape: Sequence[int], borders: Sequence[Border]) -> tuple[int, ...]:
    return tuple(size - lower - upper for size, (lower, upper, _) in zip(shape, borders, strict=True))


def padded_dims(
    shape: Sequence[int], strides: Sequence[int], targets: Sequence[int], borders: Sequence[Border]
) -> tuple[list[int], list[Dim]]:
    """For each dim, dim 0 first: the first element that crops leave, and a ``Dim`` that counts from there."""
    firsts, dims = [], []
    for extent, stride, target, (lower, upper, mode) in zip(shape, strides, targets, borders, strict=True):
        size, first = extent + lower + upper, 0
        grows = lower > 0 or upper > 0
        if mode.keeps_order or not grows:
            first = max(-lower, 0)
            extent += min(lower, 0) + min(upper, 0)
            lower = max(lower, 0)
        firsts.append(first)
        dims.append(Dim(size, target, extent, stride, lower, mode if grows else UNPADDED))
    return firsts, dims


def split_at(dim: Dim, element: int) -> Dim:
    """The dim that joins a prefix to the input, which begins at ``element``. A crop may have left only one of them."""
    return dim._replace(split=min(max(element, 0), dim.extent))


def pad_mapping(
    shape: Sequence[int],
    strides: Sequence[int],
    borders: Sequence[Border],
    memory_format: torch.memory_format | None = None,
    prefix: Prefix | None = None,
    targets: tuple[int, ...] | None = None,
) -> Mapping:
    """``targets`` are the strides of the result, where the caller has one."""
    sizes, order = check_pad(shape, strides, borders, memory_format, prefix)
    if targets is None:
        targets = dense_strides(sizes, order)
    else:
        order = memory_order(sizes, targets)
    firsts, dims = padded_dims(joined_shape(shape, prefix), strides, targets, borders)
    offset, of_prefix = dot(firsts, strides), (0, 0)
    if prefix is not None:
        d, elements = prefix.dim, prefix.shape[prefix.dim]
        dims = [dim._replace(prefix_stride=stride) for dim, stride in zip(dims, prefix.strides, strict=True)]
        dims[d] = split_at(dims[d], elements - firsts[d])
        offset -= elements * strides[d]
        of_prefix = dot(firsts, prefix.strides), reach(prefix.shape, prefix.strides)
    return Mapping(sizes, targets, offset, merge(dims[dim] for dim in order), reach(shape, strides), *of_prefix)


def unpad_mapping(shape: Sequence[int], strides: Sequence[int], borders: Sequence[Border]) -> Mapping:
    """The shifted copy from a pad's result back to its input's shape. Elements that the result lacks get the value."""
    extents, order = cropped_shape(shape, borders), memory_order(shape, strides)
    targets = dense_strides(extents, order)
    offset, dims = 0, []
    for size, stride, extent, target, (lower, upper, _) in zip(shape, strides, extents, targets, borders, strict=True):
        # A crop can go past the whole input, which leaves nothing in common.
        shared = max(size - max(lower, 0) - max(upper, 0), 0)
        offset += max(lower, 0) * stride
        dims.append(Dim(extent, target, shared, stride, max(-lower, 0), UNPADDED if shared == extent else CONSTANT))
    return Mapping(extents, targets, offset, merge(dims[dim] for dim in order), reach(shape, strides))

"""What a pad means: its modes, its result's shape, and its dims."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..errors import ArgumentError
from .dims import SCALABLE_MODES, Dim, Mapping, merge
from .integers import channels_last, dense_strides, dot, memory_order, reach, row_major, suggested_order, surely

MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "replicate",
    "edge": "replicate",
    "circular": "circular",
    "wrap": "circular",
    "symmetric": "symmetric",
}


class Border(NamedTuple):
    """The widths and mode of one dim."""

    lower: int
    upper: int
    mode: str | None


class Prefix(NamedTuple):
    """What comes before the input along ``dim``."""

    dim: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


Part = tuple[int, int, bool]
"""One of a pad's two sources: the dim that joins them, the prefix's size along it, and whether it is the prefix."""


def parse_modes(mode: str) -> list[str]:
    """The names in a comma-separated ``mode``, without aliases."""
    names = [name.strip() for name in mode.split(",")] if mode else []
    for name in names:
        if name not in MODES:
            raise ArgumentError(f"mode must be one of {', '.join(MODES)}, got {name!r}")
    return [MODES[name] for name in names]


def is_left(side: str, name: str = "side") -> bool:
    if side not in ("left", "right"):
        raise ValueError(f"{name} must be 'left' or 'right', got {side!r}")
    return side == "left"


def parse_borders(rank: int, pad: Sequence[int], mode: str) -> list[Border]:
    """A border for every dim, dim 0 first, from ``F.pad``'s form."""
    padded, odd = divmod(len(pad), 2)
    if odd or padded > rank:
        raise ArgumentError(f"pad must hold two widths for each of at most {rank} dims, got {len(pad)} widths")
    modes = parse_modes(mode)
    if len(modes) not in (1, padded):
        raise ArgumentError(f"mode must be one name, or one for each of the {padded} padded dims, got {len(modes)}")
    borders = [Border(pad[2 * i], pad[2 * i + 1], modes[i % len(modes)]) for i in range(padded)]
    return [Border(0, 0, None)] * (rank - padded) + borders[::-1]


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
        d != prefix.dim and surely(size != shape[d]) for d, size in enumerate(prefix.shape)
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
        kept = extent + torch.sym_min(lower, 0) + torch.sym_min(upper, 0) if mode in SCALABLE_MODES else extent
        if surely(size < 0) or surely(kept < 0):
            raise ArgumentError(f"pad ({lower}, {upper}) crops more than the {extent} cells of dim {dim}")
        if mode not in (None, "constant") and surely(kept == 0) and surely(size > 0):
            raise ArgumentError(
                f"pad ({lower}, {upper}) in {mode} mode has no cell of dim {dim} to read: "
                "only constant mode can grow an empty dim"
            )
        sizes.append(size)
    return tuple(sizes)


def unpadded_shape(shape: Sequence[int], borders: Sequence[Border]) -> tuple[int, ...]:
    """The shape of the input that gives a result of ``shape``, checked."""
    extents = cropped_shape(shape, borders)
    if any(surely(extent < 0) for extent in extents):
        raise ArgumentError(f"the widths in pad exceed a result of shape {tuple(shape)}")
    padded_shape(extents, borders)
    return extents


def part_borders(extents: Sequence[int], borders: Sequence[Border], part: Part) -> list[Border]:
    """The widths around one source, which count the other. ``extents`` are those of both together."""
    dim, size, is_prefix = part
    wider = list(borders)
    if is_prefix or not surely(size == 0):
        if not 0 <= dim < len(extents) or surely(size < 0) or surely(size > extents[dim]):
            raise ArgumentError(f"a prefix of {size} cells along dim {dim} does not fit the shape {tuple(extents)}")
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
    """For each dim, dim 0 first: the first cell that crops leave, and a ``Dim`` that counts from there."""
    firsts, dims = [], []
    for extent, stride, target, (lower, upper, mode) in zip(shape, strides, targets, borders, strict=True):
        size, first = extent + lower + upper, 0
        grows = lower > 0 or upper > 0
        if mode in SCALABLE_MODES or not grows:
            first = max(-lower, 0)
            extent += min(lower, 0) + min(upper, 0)
            lower = max(lower, 0)
        firsts.append(first)
        dims.append(Dim(size, target, extent, stride, lower, mode if grows else None))
    return firsts, dims


def split_at(dim: Dim, cell: int) -> Dim:
    """The dim that joins a prefix to the input, which begins at ``cell``. A crop may have left only one of them."""
    return dim._replace(split=min(max(cell, 0), dim.extent))


def pad_mapping(
    shape: Sequence[int],
    strides: Sequence[int],
    borders: Sequence[Border],
    memory_format: torch.memory_format | None = None,
    prefix: Prefix | None = None,
) -> Mapping:
    extents = joined_shape(shape, prefix)
    sizes, order = padded_shape(extents, borders), result_order(shape, strides, memory_format)
    targets = dense_strides(sizes, order)
    firsts, dims = padded_dims(extents, strides, targets, borders)
    offset, of_prefix = dot(firsts, strides), (0, 0)
    if prefix is not None:
        d, cells = prefix.dim, prefix.shape[prefix.dim]
        dims = [dim._replace(prefix_stride=stride) for dim, stride in zip(dims, prefix.strides, strict=True)]
        dims[d] = split_at(dims[d], cells - firsts[d])
        offset -= cells * strides[d]
        of_prefix = dot(firsts, prefix.strides), reach(prefix.shape, prefix.strides)
    return Mapping(sizes, targets, offset, merge(dims[dim] for dim in order), reach(shape, strides), *of_prefix)


def unpad_mapping(shape: Sequence[int], strides: Sequence[int], borders: Sequence[Border]) -> Mapping:
    """The shifted copy from a pad's result back to its input's shape. Cells that the result lacks get the value."""
    extents, order = cropped_shape(shape, borders), memory_order(shape, strides)
    targets = dense_strides(extents, order)
    offset, dims = 0, []
    for size, stride, extent, target, (lower, upper, _) in zip(shape, strides, extents, targets, borders, strict=True):
        # A crop can go past the whole input, which leaves nothing in common.
        shared = max(size - max(lower, 0) - max(upper, 0), 0)
        offset += max(lower, 0) * stride
        dims.append(Dim(extent, target, shared, stride, max(-lower, 0), None if shared == extent else "constant"))
    return Mapping(extents, targets, offset, merge(dims[dim] for dim in order), reach(shape, strides))

"""What a pad means: its modes, its result's shape, and its dims."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..errors import ArgumentError
from .dims import SCALABLE_MODES, Dim, Mapping, merge
from .integers import dense_strides, reach, suggested_order, surely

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


def parse_modes(mode: str) -> list[str]:
    """The names in a comma-separated ``mode``, without aliases."""
    names = [name.strip() for name in mode.split(",")] if mode else []
    for name in names:
        if name not in MODES:
            raise ArgumentError(f"mode must be one of {', '.join(MODES)}, got {name!r}")
    return [MODES[name] for name in names]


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
    extents = tuple(size - lower - upper for size, (lower, upper, _) in zip(shape, borders, strict=True))
    if any(surely(extent < 0) for extent in extents):
        raise ArgumentError(f"the widths in pad exceed a result of shape {tuple(shape)}")
    padded_shape(extents, borders)
    return extents


def padded_dims(
    shape: Sequence[int], strides: Sequence[int], targets: Sequence[int], borders: Sequence[Border]
) -> tuple[int, list[Dim]]:
    """The offset of the first cell that crops leave, and a ``Dim`` for each dim, dim 0 first."""
    offset, dims = 0, []
    for extent, stride, target, (lower, upper, mode) in zip(shape, strides, targets, borders, strict=True):
        size = extent + lower + upper
        grows = lower > 0 or upper > 0
        if mode in SCALABLE_MODES or not grows:
            offset += max(-lower, 0) * stride
            extent += min(lower, 0) + min(upper, 0)
            lower = max(lower, 0)
        dims.append(Dim(size, target, extent, stride, lower, mode if grows else None))
    return offset, dims


def pad_mapping(shape: Sequence[int], strides: Sequence[int], borders: Sequence[Border]) -> Mapping:
    sizes, order = padded_shape(shape, borders), suggested_order(shape, strides)
    targets = dense_strides(sizes, order)
    offset, dims = padded_dims(shape, strides, targets, borders)
    return Mapping(sizes, targets, offset, merge(dims[dim] for dim in order), reach(shape, strides))


def unpad_mapping(shape: Sequence[int], strides: Sequence[int], borders: Sequence[Border]) -> Mapping:
    """The shifted copy from a pad's result back to its input's shape. Cells that the result lacks get the value."""
    extents, order = unpadded_shape(shape, borders), suggested_order(shape, strides)
    targets = dense_strides(extents, order)
    offset, dims = 0, []
    for size, stride, extent, target, (lower, upper, _) in zip(shape, strides, extents, targets, borders, strict=True):
        # A reflected or replicated crop can go past the whole input, which leaves nothing in common.
        shared = max(size - max(lower, 0) - max(upper, 0), 0)
        offset += max(lower, 0) * stride
        dims.append(Dim(extent, target, shared, stride, max(-lower, 0), None if shared == extent else "constant"))
    return Mapping(extents, targets, offset, merge(dims[dim] for dim in order), reach(shape, strides))

"""The layout of a pad's gradient.

One slab can hold all the input's cells. But where few of them are read more than once, or some thousands of times, a
shifted copy comes first. Slabs then redo the cells near the ends of each padded dim.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..kernels.records import SECTOR_BYTES, VECTOR_BYTES, BorderAxis, FoldLayout, FoldTile, Slab
from .dims import Dim, coarsen, grain
from .integers import divisor, index_bits, reach

_FEW_TERMS = 8
_FEW_PROGRAMS = 512
_SMALL_CELLS = 2**21
"""Up to here, further launches cost more than they can save."""


class _Side(NamedTuple):
    """The cells that a slab takes along a dim, in two runs."""

    dim: Dim
    low: range
    high: range = range(0)

    @property
    def cells(self) -> int:
        return len(self.low) + len(self.high)


def read_once(dim: Dim) -> range:
    """The cells that no border reads."""
    lower, upper = max(dim.lower, 0), max(dim.upper, 0)
    if dim.mode == "circular":
        before, after = upper, lower
    elif dim.mode == "replicate":
        before, after = min(lower, 1), min(upper, 1)
    elif dim.mode == "reflect":
        before, after = lower and lower + 1, upper and upper + 1
    elif dim.mode == "symmetric":
        before, after = lower, upper
    else:
        before, after = 0, 0
    return range(before, dim.extent - after) if before + after < dim.extent else range(0)


def fan_in(dim: Dim) -> int:
    """A bound on the positions that read one cell."""
    if dim.mode in (None, "constant"):
        return 1
    if dim.mode == "replicate":
        return dim.size if dim.extent == 1 else 1 + max(dim.lower, dim.upper)
    return -(-dim.size // dim.period) * (1 if dim.mode == "circular" else 2)


def wanted_cells(dim: Dim, for_prefix: bool) -> range:
    """The cells whose gradient is asked for."""
    if dim.split is None:
        return range(dim.extent)
    return range(dim.split) if for_prefix else range(dim.split, dim.extent)


def fold_layouts(
    dims: Sequence[Dim], itemsize: int, *, aligned: bool, cropped: bool, for_prefix: bool
) -> tuple[bool, list[FoldLayout]]:
    """Whether the copy is needed, and the slabs. ``dims`` are innermost first, and none is empty or constant.

    ``aligned`` says that both gradients begin on a vector, and ``cropped`` that a width is negative.
    """
    lanes = VECTOR_BYTES // itemsize
    lanes = lanes if aligned and grain(dims) % lanes == 0 else 1
    dims = coarsen(dims, lanes)
    bits = index_bits(
        lanes * math.prod(max(dim.size, dim.extent) for dim in dims),
        lanes * reach([dim.size for dim in dims], [dim.target for dim in dims]),
        lanes * reach([dim.extent for dim in dims], [dim.stride for dim in dims]),
        *(max(dim.largest_index, lanes * dim.stride, lanes * dim.target) for dim in dims),
    )
    copies = cropped or _copy_pays(dims, itemsize, lanes)
    sides = [_Side(dim, wanted_cells(dim, for_prefix)) for dim in dims]
    return copies, [_layout(slab, lanes, bits) for slab in _slabs(sides, summed=not copies)]


def _is_uneven(dim: Dim) -> bool:
    """Whether its end cells have so many terms that their neighbours should not wait for them."""
    return dim.mode == "replicate" and fan_in(dim) > _FEW_TERMS


def _copy_pays(dims: Sequence[Dim], itemsize: int, lanes: int) -> bool:
    if not all(map(read_once, dims)):
        return False
    if any(map(_is_uneven, dims)):
        return True
    if math.prod(dim.extent for dim in dims) * lanes <= _SMALL_CELLS:
        return False
    # Redoing the end of a row takes a few sectors, however few its cells.
    least = 4 * SECTOR_BYTES / (itemsize * lanes)
    redone = sum(max(dim.extent - len(read_once(dim)), least / dim.stride) / dim.extent for dim in dims if dim.mode)
    shares_work = lanes > 1 or any(dim.mode is None and dim.size >= 8 for dim in dims[1:])
    return redone < (1 / 32 if shares_work else 1 / 4)


def _slabs(sides: Sequence[_Side], *, summed: bool) -> Iterator[list[_Side]]:
    """Disjoint boxes of the cells that need a sum, which all do if ``summed``.

    Outer dims are cut first, so that most such cells lie in whole rows.
    """
    if not sides:
        yield from [[]] * summed
        return
    *inner, side = sides
    dim, cells, _ = side
    parts = [(side, summed)]
    if dim.mode is not None and (not summed or _is_uneven(dim)):
        once = read_once(dim)
        ends = _Side(dim, _common(cells, 0, once.start), _common(cells, once.stop, dim.extent))
        middle = _common(_common(cells, once.start, once.stop), -dim.lower, dim.size - dim.lower)
        parts = [(ends, True), (_Side(dim._replace(mode=None), middle), summed)]
    for part, part_summed in parts:
        if part.cells:
            yield from ([*slab, part] for slab in _slabs(inner, summed=part_summed))


def _common(cells: range, start: int, stop: int) -> range:
    return range(max(cells.start, start), min(cells.stop, stop))


def _layout(sides: Sequence[_Side], lanes: int, bits: int) -> FoldLayout:
    plain = [side for side in sides if side.dim.mode is None]
    result_offset = sum(side.low.start * side.dim.stride for side in plain)
    grad_offset = sum((side.low.start + side.dim.lower) * side.dim.target for side in plain)

    # The innermost dim stays with the threads, which coalesces their loads.
    batch = max((side for side in sides[1:] if side.dim.mode is None), key=lambda side: side.cells, default=None)
    sides = [side for side in sides if side is not batch]
    cells = math.prod(side.cells for side in sides)
    copies, stride, target = (1, 0, 0) if batch is None else (batch.cells, batch.dim.stride, batch.dim.target)
    tile = _tile([side.dim for side in sides], cells, copies, lanes)
    axes = tuple(_border_axis(side, bits) for side in sides)
    slab = Slab(cells * -(-copies // tile.copies), axes, copies, stride, target)
    return FoldLayout(slab, result_offset * lanes, grad_offset * lanes, lanes, tile, bits)


def _border_axis(side: _Side, bits: int) -> BorderAxis:
    dim, low, high = side
    cells, padded = divisor(side.cells, bits), dim._replace(stride=dim.target, split=None).axis(bits)
    if dim.mode is None:
        return BorderAxis(cells, dim.stride, padded)
    return BorderAxis(cells, dim.stride, padded, low.start, len(low), high.start - low.start - len(low), dim.extent)


def _tile(dims: Sequence[Dim], cells: int, copies: int, lanes: int) -> FoldTile:
    """A thread keeps 16 elements or 2 vectors in flight: terms of one cell if it has many, and else its copies."""
    loads, warps = (16, 4) if lanes == 1 else (2, 2)
    threads, fans, terms, depth = 32 * warps, [fan_in(dim) for dim in dims], 1, 1
    # Only a replicated cell, or one of a short period, has terms that lie near each other.
    if lanes == 1 and fans[0] > _FEW_TERMS and (dims[0].mode == "replicate" or dims[0].extent < 32):
        terms = 8 if fans[0] <= 48 else 32 if fans[0] <= 256 else 256 if fans[0] < 2048 else 1024
        fans[0] = 1
    deep = fans.index(max(fans))
    if fans[deep] > _FEW_TERMS and (terms > 1 or copies < loads or cells * copies < _FEW_PROGRAMS * threads * loads):
        depth, terms = max(loads, 8), min(terms, 256)
    width = max(threads // terms, 1)

    if cells * copies < _FEW_PROGRAMS * width:  # A few cells may have most of the work, so programs grow.
        if depth > 1 and math.prod(map(fan_in, dims)) >= 512:
            return FoldTile(1, 4 * depth * max(width // 8, 1), min(width, 8), terms, deep, 16)
        if terms == 1024:
            return FoldTile(1, 1, 1, 8 * terms, -1, 16)
    room = loads * threads // (width * terms * depth)
    choices = [n for n in (16, 8, 2) if n <= min(room, copies)]
    taken = min([*choices, 1], key=lambda n: -(-copies // n) * (2 * n + loads))
    width *= 2 if taken * terms * depth == 1 else 1
    return FoldTile(taken, depth, width, terms, deep if depth > 1 else -1, warps)

"""The layout of a pad's gradient, as slabs: boxes of input elements that one launch each computes.

One slab can hold all of the input. But where few elements are read more than once, or some are read thousands of times,
a shifted copy of the gradient comes first. Slabs then redo only the elements near the ends of each padded dim. Where
the rows have wide replicated borders, one kernel makes the copy and sums those.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..kernels.common.records import SECTOR_BYTES, VECTOR_BYTES, Rule, Step, ceil_div
from ..kernels.pad.records import BorderAxis, PadBackwardLayout, PadBackwardTile, Rows, RowsLayout, Slab
from .dims import Dim, coarsen, grain
from .integers import alignment, fast_divmod, index_bits, power_above, reach
from .modes import UNPADDED

_FEW_TERMS = 8
_FEW_PROGRAMS = 512
_WIDEST_ROW_BORDER = 64
_LEAST_ROW = 16
_ROWS_TILE = 2048
_SMALL_ELEMENTS = 2**21
"""Up to here, further launches cost more than they can save."""


class Run(NamedTuple):
    """Adjacent elements. A ``range`` would fix both ends in a traced plan."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return max(self.stop - self.start, 0)


_NO_ELEMENTS = Run(0, 0)


class _Side(NamedTuple):
    """The elements that a slab takes along a dim, in two runs."""

    dim: Dim
    low: Run
    high: Run = _NO_ELEMENTS

    @property
    def elements(self) -> int:
        return self.low.length + self.high.length


def read_once(dim: Dim) -> Run:
    """The elements that no border reads."""
    mode, lower, upper = dim.mode, max(dim.lower, 0), max(dim.upper, 0)
    if not mode.rereads:
        before, after = 0, 0
    elif mode.rule is Rule.CLAMP:
        before, after = min(lower, 1), min(upper, 1)
    elif mode.mirrors:
        before, after = (width and width + (not mode.repeats_edge) for width in (lower, upper))
    else:
        before, after = upper, lower
    return Run(before, dim.extent - after) if before + after < dim.extent else _NO_ELEMENTS


def fan_in(dim: Dim) -> int:
    """A bound on the positions that read one element."""
    if not dim.mode.rereads:
        return 1
    if dim.mode.rule is Rule.CLAMP:
        return dim.size if dim.extent == 1 else 1 + max(dim.lower, dim.upper)
    return -(-dim.size // dim.period) * (2 if dim.mode.mirrors else 1)


def wanted_elements(dim: Dim, for_prefix: bool) -> Run:
    """The elements whose gradient is asked for."""
    if dim.split is None:
        return Run(0, dim.extent)
    return Run(0, dim.split) if for_prefix else Run(dim.split, dim.extent)


def pad_backward_layouts(
    dims: Sequence[Dim], itemsize: int, *, aligned: bool, cropped: bool, for_prefix: bool
) -> tuple[bool, list[PadBackwardLayout | RowsLayout]]:
    """Whether the copy is needed, and the slabs. ``dims`` are innermost first, and none is empty or constant.

    ``aligned`` says that both gradients begin on a vector, and ``cropped`` that a width is negative.
    """
    vector_size = VECTOR_BYTES // itemsize
    vector_size = vector_size if aligned and grain(dims) % vector_size == 0 else 1
    dims = coarsen(dims, vector_size)
    bits = index_bits(
        vector_size * math.prod(max(dim.size, dim.extent) for dim in dims),
        vector_size * reach([dim.size for dim in dims], [dim.target for dim in dims]),
        vector_size * reach([dim.extent for dim in dims], [dim.stride for dim in dims]),
        *(n for dim in dims for n in (dim.largest_index, vector_size * dim.stride, vector_size * dim.target)),
    )
    copies = cropped or _copy_pays(dims, itemsize, vector_size)
    sides = [_Side(dim, wanted_elements(dim, for_prefix)) for dim in dims]
    if copies and not cropped and _has_wide_rows(dims):
        slabs = (slab for slab in _slabs(sides, summed=False) if any(side.dim.mode.rereads for side in slab[1:]))
        return False, [_rows_layout(dims, itemsize, aligned, bits), *(_layout(slab, 1, bits) for slab in slabs)]
    return copies, [_layout(slab, vector_size, bits) for slab in _slabs(sides, summed=not copies)]


def _is_uneven(dim: Dim) -> bool:
    """Whether its end elements have so many terms that their neighbours should not wait for them."""
    return dim.mode.rule is Rule.CLAMP and fan_in(dim) > _FEW_TERMS


def _has_wide_rows(dims: Sequence[Dim]) -> bool:
    row = dims[0]
    is_plain = row.stride == 1 and row.target == 1 and all(dim.split is None for dim in dims)
    return is_plain and _is_uneven(row) and fan_in(row) <= _WIDEST_ROW_BORDER + 1 and row.extent >= _LEAST_ROW


def _rows_layout(dims: Sequence[Dim], itemsize: int, aligned: bool, bits: int) -> RowsLayout:
    """For the rows that no other dim's border reads. Slabs take the rest."""
    row, *outer = dims
    runs = [read_once(dim) for dim in outer]
    result_offset = sum(run.start * dim.stride for run, dim in zip(runs, outer, strict=True))
    grad_offset = row.lower + sum((run.start + dim.lower) * dim.target for run, dim in zip(runs, outer, strict=True))
    strides = (stride for dim in outer for stride in (dim.stride, dim.target))
    vector_size = alignment(VECTOR_BYTES // itemsize, row.extent, row.lower, *strides) if aligned else 1
    columns, border = min(power_above(row.extent), 256), power_above(fan_in(row) - 1)
    while columns > 32 and -row.extent % columns > row.extent // 4:
        columns //= 2
    sizes = [fast_divmod(run.length, bits) for run in runs]
    rows = Rows(
        total=math.prod(run.length for run in runs),
        width=row.extent,
        lower=row.lower,
        upper=row.upper,
        blocks=fast_divmod(ceil_div(row.extent, columns), bits),
        sources=tuple(Step(size, dim.target) for size, dim in zip(sizes, outer, strict=True)),
        targets=tuple(Step(size, dim.stride) for size, dim in zip(sizes, outer, strict=True)),
    )
    tile = (_ROWS_TILE // max(columns, border), columns)
    return RowsLayout(rows, result_offset, grad_offset, tile, border, vector_size, bits)


def _copy_pays(dims: Sequence[Dim], itemsize: int, vector_size: int) -> bool:
    if not all(read_once(dim).length for dim in dims):
        return False
    if any(map(_is_uneven, dims)):
        return True
    if math.prod(dim.extent for dim in dims) * vector_size <= _SMALL_ELEMENTS:
        return False
    # Redoing the end of a row takes a few sectors, however few its elements.
    least = 4 * SECTOR_BYTES / (itemsize * vector_size)
    redone = sum(
        max(dim.extent - read_once(dim).length, least / dim.stride) / dim.extent
        for dim in dims
        if dim.mode is not UNPADDED
    )
    shares_work = vector_size > 1 or any(dim.mode is UNPADDED and dim.size >= 8 for dim in dims[1:])
    return redone < (1 / 32 if shares_work else 1 / 4)


def _slabs(sides: Sequence[_Side], *, summed: bool) -> Iterator[list[_Side]]:
    """Disjoint boxes of the elements that need a sum, which all do if ``summed``.

    Outer dims are cut first, so that most such elements lie in whole rows.
    """
    if not sides:
        yield from [[]] * summed
        return
    *inner, side = sides
    dim, elements, _ = side
    parts = [(side, summed)]
    if dim.mode is not UNPADDED and (not summed or _is_uneven(dim)):
        once = read_once(dim)
        ends = _Side(dim, _common(elements, 0, once.start), _common(elements, once.stop, dim.extent))
        middle = _common(_common(elements, once.start, once.stop), -dim.lower, dim.size - dim.lower)
        parts = [(ends, True), (_Side(dim._replace(mode=UNPADDED), middle), summed)]
    for part, part_summed in parts:
        if part.elements:
            yield from ([*slab, part] for slab in _slabs(inner, summed=part_summed))


def _common(elements: Run, start: int, stop: int) -> Run:
    return Run(max(elements.start, start), min(elements.stop, stop))


def _layout(sides: Sequence[_Side], vector_size: int, bits: int) -> PadBackwardLayout:
    plain = [side for side in sides if side.dim.mode is UNPADDED]
    result_offset = sum(side.low.start * side.dim.stride for side in plain)
    grad_offset = sum((side.low.start + side.dim.lower) * side.dim.target for side in plain)

    # The innermost dim stays with the threads, which coalesces their loads.
    batch = max((side for side in sides[1:] if side.dim.mode is UNPADDED), key=lambda side: side.elements, default=None)
    sides = [side for side in sides if side is not batch]
    elements = math.prod(side.elements for side in sides)
    copies, stride, target = (1, 0, 0) if batch is None else (batch.elements, batch.dim.stride, batch.dim.target)
    tile = _tile([side.dim for side in sides], elements, copies, vector_size)
    axes = tuple(_border_axis(side, bits) for side in sides)
    slab = Slab(elements * -(-copies // tile.copies), axes, copies, stride, target)
    return PadBackwardLayout(slab, result_offset * vector_size, grad_offset * vector_size, vector_size, tile, bits)


def _border_axis(side: _Side, bits: int) -> BorderAxis:
    dim, low, high = side
    elements, padded = fast_divmod(side.elements, bits), dim._replace(stride=dim.target, split=None).axis(bits)
    if dim.mode is UNPADDED:
        return BorderAxis(elements, dim.stride, padded)
    return BorderAxis(
        elements, dim.stride, padded, low.start, low.length, high.start - low.start - low.length, dim.extent
    )


def _tile(dims: Sequence[Dim], elements: int, copies: int, vector_size: int) -> PadBackwardTile:
    """A thread keeps 16 elements or 2 vectors in flight: terms of one element if it has many, and else its copies."""
    loads, warps = (16, 4) if vector_size == 1 else (2, 2)
    threads, fans, terms, depth = 32 * warps, [fan_in(dim) for dim in dims], 1, 1
    # Only a replicated element, or one of a short period, has terms that lie near each other.
    if vector_size == 1 and fans[0] > _FEW_TERMS and (dims[0].mode.rule is Rule.CLAMP or dims[0].extent < 32):
        terms = 8 if fans[0] <= 48 else 32 if fans[0] <= 256 else 256 if fans[0] < 2048 else 1024
        fans[0] = 1
    deep = fans.index(max(fans))
    if fans[deep] > _FEW_TERMS and (terms > 1 or copies < loads or elements * copies < _FEW_PROGRAMS * threads * loads):
        depth, terms = max(loads, 8), min(terms, 256)
    width = max(threads // terms, 1)

    if elements * copies < _FEW_PROGRAMS * width:  # A few elements may have most of the work, so programs grow.
        if depth > 1 and math.prod(map(fan_in, dims)) >= 512:
            return PadBackwardTile(1, 4 * depth * max(width // 8, 1), min(width, 8), terms, deep, 16)
        if terms == 1024:
            return PadBackwardTile(1, 1, 1, 8 * terms, -1, 16)
    room = loads * threads // (width * terms * depth)
    choices = [n for n in (16, 8, 2) if n <= min(room, copies)]
    taken = min([*choices, 1], key=lambda n: -(-copies // n) * (2 * n + loads))
    width *= 2 if taken * terms * depth == 1 else 1
    return PadBackwardTile(taken, depth, width, terms, deep if depth > 1 else -1, warps)

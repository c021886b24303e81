"""The layout of a fill. Order does not matter to a fill, so any view becomes rows in the order of memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.common.records import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, Step
from ..kernels.fill.records import FillLayout, Pace, Rows
from .integers import alignment, fast_divmod, index_bits

_LONG_ROW_BYTES = 2048
_NARROW_ROW_BYTES = 256
"""Shorter rows that are not aligned to vectors take the widest word that they are aligned to."""
_BLOCK_BYTES = 4096


class Footprint(NamedTuple):
    """The bytes of a view that is not empty."""

    run: int
    """Adjacent bytes in a row."""
    dims: tuple[tuple[int, int], ...]
    """The ``(size, stride)`` of each dim over the rows, by rising stride."""

    @property
    def reach(self) -> int:
        return self.run + sum((size - 1) * stride for size, stride in self.dims)


def footprint(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Footprint:
    """Sort the dims, drop those that repeat elements, and merge those that touch or overlap."""
    dims = [(itemsize, 1)]
    for stride, size in sorted((stride * itemsize, size) for size, stride in zip(shape, strides, strict=True)):
        if size == 1 or stride == 0:
            continue
        inner_size, inner_stride = dims[-1]
        steps, rest = divmod(stride, inner_stride)
        if rest == 0 and steps <= inner_size:
            dims[-1] = (inner_size + (size - 1) * steps, inner_stride)
        else:
            dims.append((size, stride))
    return Footprint(dims[0][0], tuple(dims[1:]))


def row_alignment(view: Footprint, start: int) -> tuple[int, int]:
    """The boundary that rows are cut from, and the furthest past it that one starts.

    Long rows are cut from a cache line, so that a warp writes whole lines.
    """
    line = LINE_BYTES if view.run >= _LONG_ROW_BYTES else VECTOR_BYTES
    step = alignment(line, *(stride for _, stride in view.dims))
    return line, start % step + line - step


def _ragged_rows(view: Footprint, start: int, bits: int) -> Rows:
    """Cut rows of any alignment into vectors."""
    line, latest_start = row_alignment(view, start)
    slots = max((latest_start + view.run) // VECTOR_BYTES, 1)
    slots += -slots % (line // VECTOR_BYTES)
    return _rows(view, start, line, slots, bits)


def fill_layout(view: Footprint, start: int) -> FillLayout:
    """The layout for a view that begins ``start`` bytes into a cache line."""
    aligned_to = alignment(SECTOR_BYTES, start, view.run, *(stride for _, stride in view.dims))
    word = min(aligned_to, VECTOR_BYTES)
    ragged = not view.dims or view.run >= (_LONG_ROW_BYTES if word == VECTOR_BYTES else _NARROW_ROW_BYTES)
    word = VECTOR_BYTES if ragged else word
    most_slots = (view.run + 2 * LINE_BYTES * ragged) // word
    bits = index_bits(start + view.reach, most_slots * (math.prod(size for size, _ in view.dims) + 1))
    rows = _ragged_rows(view, start, bits) if ragged else _rows(view, start, word, most_slots, bits)
    return FillLayout(rows, word, ragged, _pace(view, word, splits_sectors=aligned_to < SECTOR_BYTES), bits)


def _pace(view: Footprint, word: int, *, splits_sectors: bool) -> Pace:
    """How to run a fill. The thresholds are from an H200.

    A store to part of a sector makes memory fetch the rest. Loading such sectors first cuts that cost, unless a
    row has little else to write. Then the fewer stores are under way the better, so programs get more warps, which
    leaves room for fewer programs.
    """
    slots = min(_BLOCK_BYTES // word, 2048)
    if not view.dims or not splits_sectors:
        return Pace(slots, warps=4, preload=False)
    run, spacing = view.run, view.dims[0][1] / view.run
    if run == word or (run <= SECTOR_BYTES and spacing >= 2):
        return Pace(512, warps=16, preload=False) if word <= 2 else Pace(slots, warps=32, preload=False)
    if run <= LINE_BYTES and spacing >= 16 and word < VECTOR_BYTES:
        return Pace(512, warps=8 if run <= LINE_BYTES // 2 else 4, preload=False)
    return Pace(slots, warps=8 if run <= LINE_BYTES and spacing >= 2 else 4, preload=True)


def _rows(view: Footprint, start: int, line: int, slots: int, bits: int) -> Rows:
    steps = tuple(Step(fast_divmod(size, bits), stride) for size, stride in view.dims)
    count = slots * math.prod(size for size, _ in view.dims)
    return Rows(start, view.run, line, fast_divmod(slots, bits), count, steps)

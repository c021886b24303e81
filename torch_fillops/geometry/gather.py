"""The layout of a gather: which kernel moves a mapping, and in how wide words."""

import math
from collections.abc import Sequence

from ..kernels.records import VECTOR_BYTES, Cells, GatherLayout, Matrix, SeamLayout, Seams, Step, TransposeLayout
from .dims import SCALABLE_MODES, Dim, merge
from .integers import alignment, divisor, index_bits, reach

Layout = GatherLayout | SeamLayout | TransposeLayout

_MIN_TILED_COLUMNS = 8
_TILE_WORDS = {1: 8192, 2: 8192, 4: 4096, 8: 2048}


def gather_layout(dims: Sequence[Dim], itemsize: int, start: int) -> Layout:
    """The layout for a result that is not empty, from a source that begins ``start`` bytes into a vector."""
    dims, word = _widen(dims, itemsize, start)
    count = math.prod(dim.size for dim in dims)
    source = reach([dim.extent for dim in dims], [dim.stride for dim in dims])
    halves = 2 if word == VECTOR_BYTES else 1
    # Finding the seams of a block rounds an index up to a whole row.
    bits = index_bits(
        count * halves + dims[0].size, source * halves, *(max(dim.largest_index, dim.stride) for dim in dims)
    )
    column, *rows = dims
    transposed = any(row.extent > 1 and 0 < row.stride < column.stride for row in rows)
    if transposed and word < VECTOR_BYTES and min(column.size, column.extent) >= _MIN_TILED_COLUMNS:
        return _in_tiles(column, rows, word, start, bits)
    return _in_order(dims, word, bits)


def _widen(dims: Sequence[Dim], itemsize: int, start: int) -> tuple[Sequence[Dim], int]:
    """Count in wider words, where they neither split nor reorder anything."""
    inner, *outer = dims
    if inner.stride != 1 or inner.mode not in SCALABLE_MODES:
        return dims, itemsize
    lengths = (inner.size, inner.extent, inner.lower, *(dim.stride for dim in outer if dim.extent > 1))
    widest = alignment(VECTOR_BYTES, start, *(length * itemsize for length in lengths))
    # Each width is a kernel to compile, and words of 2 or 8 bytes gain little over those of half the size.
    word = max(itemsize, widest if widest == VECTOR_BYTES else 4 if widest >= 4 else 1)
    n = word // itemsize
    inner = inner._replace(size=inner.size // n, extent=inner.extent // n, lower=inner.lower // n)
    return merge([inner, *(dim._replace(stride=dim.stride // n, target=dim.target // n) for dim in outer)]), word


def _in_order(dims: Sequence[Dim], word: int, bits: int) -> GatherLayout | SeamLayout:
    count = math.prod(dim.size for dim in dims)
    lanes = VECTOR_BYTES // word if count * word >= VECTOR_BYTES else 1
    width, inner = dims[0].size, 1
    while width < lanes:
        width, inner = width * dims[inner].size, inner + 1
    axes = tuple(dim.axis(bits) for dim in dims)
    cells = Cells(count, divisor(width, bits), count // width - 1, axes[:inner], axes[inner:])

    row = dims[0]
    if word <= 2 and lanes > 1 and row.stride == 1:
        # A straight vector is read as aligned 64-bit words. The margin keeps those inside the row.
        margin = 8 // word - 1
        before, after = max(row.lower, 0) + margin, max(row.upper, 0) + margin
        span = (before + after + 2 * lanes - 2) // lanes * lanes
        # Seams cost more for each word than the general gather, so they may take a quarter of a row, or an eighth.
        if span * 4 * word <= row.size:
            return SeamLayout(Seams(cells, before, after, -row.lower, divisor(span, bits)), word, lanes, bits)
    return GatherLayout(cells, word, lanes, bits)


def _in_tiles(column: Dim, rows: Sequence[Dim], word: int, start: int, bits: int) -> TransposeLayout:
    rows = sorted(rows, key=lambda dim: dim.stride if dim.stride and dim.extent > 1 else math.inf)
    count = math.prod(dim.size for dim in rows)
    words = _TILE_WORDS[word]
    tile_rows = words // 16 if column.size <= 16 else words // 64 if column.size <= 64 else 64
    while tile_rows > 4 and count <= tile_rows // 4:
        tile_rows //= 4
    lanes = VECTOR_BYTES // word

    # The leading rows that are one unpadded run in the source load as vectors, if every run is aligned.
    run, adjacent = 1, 0
    for dim in rows:
        if dim.mode is not None or dim.stride != run:
            break
        run, adjacent = run * dim.size, adjacent + 1
    strides = (dim.stride for dim in (column, *rows[adjacent:]))
    load_lanes = lanes if alignment(lanes, run, start // word, *strides) == lanes <= tile_rows else 1
    store_lanes = lanes if column.size % lanes == 0 else 1

    matrix = Matrix(
        row_vectors=count // load_lanes,
        column_vectors=column.size // store_lanes,
        column_tiles=divisor(-(-column.size // (words // tile_rows)), bits),
        column=column.axis(bits),
        rows=tuple(dim.axis(bits) for dim in rows),
        targets=tuple(Step(divisor(dim.size, bits), dim.target) for dim in rows),
    )
    return TransposeLayout(matrix, word, (tile_rows, words // tile_rows), load_lanes, store_lanes, bits)

"""The layout of a gather: which kernel moves a mapping, and in how wide words."""

import math
from collections.abc import Sequence

from ..kernels.common.records import SECTOR_BYTES, VECTOR_BYTES, Step
from ..kernels.pad.records import (
    Elements,
    Gather,
    GatherLayout,
    Matrix,
    Repeat,
    SeamLayout,
    Seams,
    Strided,
    StridedLayout,
    TransposeLayout,
)
from .dims import Dim, coarsen, follows, grain
from .integers import alignment, fast_divmod, index_bits, reach, word_size
from .modes import UNPADDED

Layout = GatherLayout | SeamLayout | TransposeLayout

_MIN_TILED_COLUMNS = 8
_MIN_TILED_STRIDE = 8
_TILE_WORDS = {1: 8192, 2: 8192, 4: 4096, 8: 2048}
_LONGEST_SEAM = 2**15
"""One program writes a seam, and the rest of the GPU may have to wait for it."""
_REPEATED_VECTOR_SIZE = 8
_MIN_REPEATED_BYTES = 2**22


def gather_layout(dims: Sequence[Dim], itemsize: int, *starts: int) -> Layout:
    """The layout for a result that is not empty. The input and any prefix begin ``starts`` bytes into a vector."""
    word = word_size(itemsize, grain(dims) * itemsize, *starts)
    dims = coarsen(dims, word // itemsize)
    count, extents = math.prod(dim.size for dim in dims), [dim.extent for dim in dims]
    source = reach(extents, [max(dim.strides) for dim in dims])
    halves = 2 if word == VECTOR_BYTES else 1
    # Finding the seams of a block rounds an index up to a whole row, and parts round up the result.
    bits = index_bits(count * 2, source * halves, *(n for dim in dims for n in (dim.largest_index, *dim.strides)))
    turned = [
        stride >= _MIN_TILED_STRIDE and any(_distance(dim, source) < stride for dim in dims)
        for source, stride in enumerate(dims[0].strides)
    ]
    if any(turned) and word < VECTOR_BYTES:
        leader = turned.index(True)
        inner = next(d for d, dim in enumerate(dims) if _distance(dim, leader) < dims[0].strides[leader])
        if math.prod(min(dim.size, dim.extent) for dim in dims[:inner]) >= _MIN_TILED_COLUMNS:
            return _in_tiles(dims[:inner], dims[inner:], word, starts, turned, bits)
    return _in_long_rows(dims, word, bits) or _in_order(dims, word, bits)


def is_dense(dims: Sequence[Dim]) -> bool:
    """Whether the result has no gaps, as every gather but the strided one needs."""
    return all(dim.size == 1 or dim.target == math.prod(inner.size for inner in dims[:d]) for d, dim in enumerate(dims))


def strided_layout(dims: Sequence[Dim], itemsize: int, *starts: int) -> StridedLayout:
    """The layout for a result that is any view. It, the input and any prefix begin ``starts`` bytes into a vector."""
    word = word_size(itemsize, grain(dims) * itemsize, *starts)
    dims = coarsen(dims, word // itemsize)
    count = math.prod(dim.size for dim in dims)
    source = reach([dim.extent for dim in dims], [max(dim.strides) for dim in dims])
    result = reach([dim.size for dim in dims], [dim.target for dim in dims])
    others = (n for dim in dims for n in (dim.largest_index, dim.target, *dim.strides))
    bits = index_bits(2 * source, 2 * result, *others)
    targets = tuple(Step(fast_divmod(dim.size, bits), dim.target) for dim in dims)
    words = Strided(count, tuple(dim.axis(bits) for dim in dims), targets)
    return StridedLayout(words, word, dims[0].prefix_stride is not None, bits)


def _distance(dim: Dim, source: int) -> float:
    """Between neighbours along the dim, if they are different elements."""
    return dim.strides[source] if dim.strides[source] and dim.extent > 1 else math.inf


def _elements(dims: Sequence[Dim], inner: int, bits: int) -> Elements:
    count, width = (math.prod(dim.size for dim in some) for some in (dims, dims[:inner]))
    axes = tuple(dim.axis(bits) for dim in dims)
    return Elements(count, fast_divmod(width, bits), count // width - 1, axes[:inner], axes[inner:])


def _in_order(dims: Sequence[Dim], word: int, bits: int) -> GatherLayout:
    count, batch = math.prod(dim.size for dim in dims), dims[-1]
    vector_size = VECTOR_BYTES // word if count * word >= VECTOR_BYTES else 1
    repeats, repeat = 1, None
    if word <= 2 and batch.mode is UNPADDED and batch.split is None and count * word >= _MIN_REPEATED_BYTES:
        parts = 4 // word
        unit = _REPEATED_VECTOR_SIZE // alignment(
            _REPEATED_VECTOR_SIZE, batch.target
        )  # So many entries are whole vectors.
        entries = -(-batch.size // (parts * unit)) * unit
        if entries * parts * 8 <= batch.size * 9:
            vector_size, repeats = _REPEATED_VECTOR_SIZE, parts
            repeat = Repeat(entries * batch.target, entries * batch.stride, entries * batch.strides[-1])
    width, inner = dims[0].size, 1
    while width < vector_size:
        width, inner = width * dims[inner].size, inner + 1
    joined = batch.prefix_stride is not None
    return GatherLayout(Gather(_elements(dims, inner, bits), repeat), word, vector_size, repeats, joined, bits)


def _in_long_rows(dims: Sequence[Dim], word: int, bits: int) -> SeamLayout | None:
    vector_size, joined = VECTOR_BYTES // word, dims[0].prefix_stride is not None
    if word > 2 or dims[0].stride != 1 or (joined and dims[0].split is None and dims[0].prefix_stride != 1):
        return None
    # A row may be of pixels, whose few channels are adjacent words too.
    inner = 2 if len(dims) > 1 and follows(dims[0], dims[1]) else 1
    row, pixel = dims[inner - 1], dims[0].size if inner == 2 else 1
    # A straight vector is read as aligned 64-bit words. The margin keeps those inside the row.
    margin = 8 // word - 1
    before, after = max(row.lower + (row.split or 0), 0) * pixel + margin, max(row.upper, 0) * pixel + margin
    span = (before + after + 2 * vector_size - 2) // vector_size * vector_size
    # Seams cost more for each word than the general gather, so they may take a quarter of a row, or an eighth.
    if span * 4 * word > row.size * pixel or span > _LONGEST_SEAM:
        return None
    seams = Seams(_elements(dims, inner, bits), before, after, -row.lower * pixel, fast_divmod(span, bits))
    return SeamLayout(seams, word, vector_size, joined, bits)


def _in_tiles(
    columns: Sequence[Dim], rows: Sequence[Dim], word: int, starts: Sequence[int], turned: Sequence[bool], bits: int
) -> TransposeLayout:
    rows = sorted(rows, key=lambda dim: _distance(dim, turned.index(True)))
    count, width = (math.prod(dim.size for dim in dims) for dims in (rows, columns))
    words = _TILE_WORDS[word] // len(starts)
    store_vector_size = alignment(VECTOR_BYTES // word, width)
    if width <= 64:
        tile_rows = words // (16 if width <= 16 else 64)
    elif width * word % SECTOR_BYTES == 0:
        tile_rows = 64
    else:  # Rows that end inside a sector are best stored in long runs, unless those leave most of a tile empty.
        tile_rows = 32
        while words > 32 * 128 and -width % (words // 32) > width // 4:
            words //= 2
    while tile_rows > 4 and count <= tile_rows // 4:
        tile_rows //= 4
    vector_size = VECTOR_BYTES // word

    def vector_size_of(source: int, along: Sequence[Dim], across: Sequence[Dim]) -> int:
        """The leading dims that are one unpadded run in the source load as vectors, if every run is aligned."""
        run, adjacent = 1, 0
        for dim in along:
            if dim.mode is not UNPADDED or dim.split is not None or dim.strides[source] != run:
                break
            run, adjacent = run * dim.size, adjacent + 1
        strides = (dim.strides[source] for dim in (*across, *along[adjacent:]))
        return (
            vector_size
            if alignment(vector_size, run, starts[source] // word, *strides) == vector_size <= tile_rows
            else 1
        )

    load_vector_sizes = tuple(
        vector_size_of(source, rows, columns) if is_turned else -vector_size_of(source, columns, rows)
        for source, is_turned in enumerate(turned)
    )
    matrix = Matrix(
        row_vectors=count // max(load_vector_sizes),
        column_vectors=width // store_vector_size,
        column_tiles=fast_divmod(-(-width // (words // tile_rows)), bits),
        columns=tuple(dim.axis(bits) for dim in columns),
        rows=tuple(dim.axis(bits) for dim in rows),
        targets=tuple(Step(fast_divmod(dim.size, bits), dim.target) for dim in rows),
    )
    return TransposeLayout(matrix, word, (tile_rows, words // tile_rows), load_vector_sizes, store_vector_size, bits)

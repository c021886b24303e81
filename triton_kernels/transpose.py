"""The gather for a source whose adjacent cells lie far apart in the result. Tiles keep both sides coalesced."""

import triton
import triton.language as tl

from .indexing import divide, locate, offset_of
from .launch import Launch
from .records import Matrix, TransposeLayout
from .words import pointer, read_pattern


@triton.jit
def transpose_kernel(
    result: tl.tensor,
    source: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    matrix: Matrix,
    WORD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOAD_LANES: tl.constexpr,
    STORE_LANES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program loads a tile along its rows and stores it along its columns."""
    low, high = read_pattern(low, high, value, width)
    result = pointer(result, WORD, 16)
    source = pointer(source, WORD, WORD * LOAD_LANES)
    row_tile, column_tile = divide(tl.program_id(0).to(INDEX), matrix.column_tiles)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    has_row = row < tl.cast(matrix.row_vectors, INDEX) * LOAD_LANES
    has_column = column < tl.cast(matrix.column_vectors, INDEX) * STORE_LANES

    row_offset, row_inside = locate(row, matrix.rows)
    column_offset, column_inside = locate(column, (matrix.column,))
    target = offset_of(row, matrix.targets)
    # The host has proved what these hints state. They hold only on the operation that makes a value.
    reads = tl.multiple_of(column_offset[:, None] + row_offset[None, :], [1, LOAD_LANES])
    reads = tl.max_contiguous(reads, [1, LOAD_LANES])
    inside = (has_column & column_inside)[:, None] & (has_row & row_inside)[None, :]
    tile = tl.load(source + reads, tl.max_constancy(inside, [1, LOAD_LANES]), low.to(source.dtype.element_ty))
    writes = tl.multiple_of(target[:, None] + column[None, :], [1, STORE_LANES])
    tl.store(result + writes, tl.trans(tile), has_row[:, None] & has_column[None, :])


def transpose_launch(layout: TransposeLayout) -> Launch:
    """The leading arguments are ``(result address, source address, *pattern)``."""
    matrix, (rows, columns) = layout.matrix, layout.tile
    return Launch(
        transpose_kernel,
        triton.cdiv(matrix.row_vectors * layout.load_lanes, rows) * matrix.column_tiles.value,
        matrix,
        layout.index_bits,
        warps=4 if layout.word <= 2 else 8,
        WORD=layout.word,
        ROWS=rows,
        COLUMNS=columns,
        LOAD_LANES=layout.load_lanes,
        STORE_LANES=layout.store_lanes,
    )

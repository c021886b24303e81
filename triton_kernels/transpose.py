"""The gather for a source whose adjacent cells lie far apart in the result. Tiles keep both sides coalesced."""

import triton
import triton.language as tl

from .indexing import divide, locate, offset_of
from .launch import Launch
from .records import Matrix, TransposeLayout
from .words import pointer, read_pattern


@triton.jit
def _load_matrix(
    source: tl.tensor,
    other: tl.tensor,
    outer: "tuple[tl.tensor, tl.tensor]",
    inner: "tuple[tl.tensor, tl.tensor]",
    WORD: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Load with adjacent threads along the last dim. ``outer`` and ``inner`` are the offsets and masks of the dims."""
    if LANES == 1:  # Given a matrix with no adjacent words, Triton 3.6 would put the threads along the first.
        words = pointer(source, WORD) + (outer[0][:, None] + inner[0][None, :])
        inside = outer[1][:, None] & inner[1][None, :]
        return tl.load(tl.ravel(words), tl.ravel(inside), tl.ravel(other)).reshape(words.shape)
    else:
        # The host has proved what these hints state. They hold only on the operation that makes a value.
        reads = tl.multiple_of(tl.max_contiguous(outer[0][:, None] + inner[0][None, :], [1, LANES]), [1, LANES])
        inside = tl.max_constancy(outer[1][:, None] & inner[1][None, :], [1, LANES])
        return tl.load(pointer(source, WORD, WORD * LANES) + reads, inside, other)


@triton.jit
def _load_tile(
    source: tl.tensor,
    other: tl.tensor,
    rows: "tuple[tl.tensor, tl.tensor]",
    columns: "tuple[tl.tensor, tl.tensor]",
    matrix: Matrix,
    WORD: tl.constexpr,
    LANES: tl.constexpr,
    PREFIX: tl.constexpr,
) -> tl.tensor:
    """One source's cells of a tile, and ``other`` in the rest: as ``[columns, rows]``, unless ``LANES`` is negative.

    ``rows`` and ``columns`` are indices, with the mask of those that exist.
    """
    row_offset, row_inside = locate(rows[0], matrix.rows, PREFIX)
    column_offset, column_inside = locate(columns[0], matrix.columns, PREFIX)
    rows, columns = (row_offset, row_inside & rows[1]), (column_offset, column_inside & columns[1])
    if LANES < 0:
        return _load_matrix(source, other, rows, columns, WORD, -LANES)
    else:
        return _load_matrix(source, other, columns, rows, WORD, LANES)


@triton.jit
def transpose_kernel(
    result: tl.tensor,
    source: tl.tensor,
    prefix: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    matrix: Matrix,
    WORD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    PREFIX_LANES: tl.constexpr,
    STORE_LANES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program loads a tile along its rows and stores it along its columns. Without a prefix, its lanes are 0."""
    low, high = read_pattern(low, high, value, width)
    result = pointer(result, WORD, 16)
    row_tile, column_tile = divide(tl.program_id(0).to(INDEX), matrix.column_tiles)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    rows = row, row < tl.cast(matrix.row_vectors, INDEX) * max(INPUT_LANES, PREFIX_LANES)
    columns = column, column < tl.cast(matrix.column_vectors, INDEX) * STORE_LANES

    tile = tl.broadcast_to(low.to(result.dtype.element_ty), COLUMNS, ROWS)
    if INPUT_LANES > 0:
        tile = _load_tile(source, tile, rows, columns, matrix, WORD, INPUT_LANES, False)
    if PREFIX_LANES > 0:
        tile = _load_tile(prefix, tile, rows, columns, matrix, WORD, PREFIX_LANES, True)
    tile = tl.trans(tile)
    if INPUT_LANES < 0:
        tile = _load_tile(source, tile, rows, columns, matrix, WORD, INPUT_LANES, False)
    if PREFIX_LANES < 0:
        tile = _load_tile(prefix, tile, rows, columns, matrix, WORD, PREFIX_LANES, True)
    writes = tl.max_contiguous(offset_of(row, matrix.targets)[:, None] + column[None, :], [1, COLUMNS])
    writes = tl.multiple_of(writes, [1, STORE_LANES])
    tl.store(result + writes, tile, rows[1][:, None] & columns[1][None, :])


def transpose_launch(layout: TransposeLayout) -> Launch:
    """The leading arguments are ``(result address, input address, prefix address, *pattern)``."""
    matrix, (rows, columns) = layout.matrix, layout.tile
    input_lanes, prefix_lanes, *_ = *layout.load_lanes, 0
    return Launch(
        transpose_kernel,
        triton.cdiv(matrix.row_vectors * max(layout.load_lanes), rows) * matrix.column_tiles.value,
        matrix,
        layout.index_bits,
        warps=4 if layout.word <= 2 and rows * columns <= 4096 * layout.store_lanes else 8,
        registers=64 if layout.store_lanes == 1 < min(layout.load_lanes) and layout.word == 2 else None,
        WORD=layout.word,
        ROWS=rows,
        COLUMNS=columns,
        INPUT_LANES=input_lanes,
        PREFIX_LANES=prefix_lanes,
        STORE_LANES=layout.store_lanes,
    )

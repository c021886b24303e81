"""The gather for a source whose adjacent elements lie far apart in the result. Tiles keep both sides coalesced."""

import triton
import triton.language as tl

from ..common.indexing import divide, locate, offset_of
from ..common.launch import Launch
from ..common.records import ceil_div
from ..common.words import pointer, read_pattern
from .records import Matrix, TransposeLayout


@triton.jit
def _load_matrix(
    source: tl.tensor,
    other: tl.tensor,
    outer: "tuple[tl.tensor, tl.tensor]",
    inner: "tuple[tl.tensor, tl.tensor]",
    WORD: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
) -> tl.tensor:
    """Load with adjacent threads along the last dim. ``outer`` and ``inner`` are the offsets and masks of the dims."""
    if VECTOR_SIZE == 1:  # Given a matrix with no adjacent words, Triton 3.6 would put the threads along the first.
        words = pointer(source, WORD) + (outer[0][:, None] + inner[0][None, :])
        inside = outer[1][:, None] & inner[1][None, :]
        return tl.load(tl.ravel(words), tl.ravel(inside), tl.ravel(other)).reshape(words.shape)
    else:
        # The host has proved what these hints state. They hold only on the operation that makes a value.
        reads = tl.multiple_of(
            tl.max_contiguous(outer[0][:, None] + inner[0][None, :], [1, VECTOR_SIZE]), [1, VECTOR_SIZE]
        )
        inside = tl.max_constancy(outer[1][:, None] & inner[1][None, :], [1, VECTOR_SIZE])
        return tl.load(pointer(source, WORD, WORD * VECTOR_SIZE) + reads, inside, other)


@triton.jit
def _load_tile(
    source: tl.tensor,
    other: tl.tensor,
    rows: "tuple[tl.tensor, tl.tensor]",
    columns: "tuple[tl.tensor, tl.tensor]",
    matrix: Matrix,
    WORD: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    PREFIX: tl.constexpr,
) -> tl.tensor:
    """One source's elements of a tile, and ``other`` in the rest.

    The tile is ``[columns, rows]``, unless ``VECTOR_SIZE`` is negative. ``rows`` and ``columns`` are indices, with the
    mask of those that exist.
    """
    row_offset, row_inside = locate(rows[0], matrix.rows, PREFIX)
    column_offset, column_inside = locate(columns[0], matrix.columns, PREFIX)
    rows, columns = (row_offset, row_inside & rows[1]), (column_offset, column_inside & columns[1])
    if VECTOR_SIZE < 0:
        return _load_matrix(source, other, rows, columns, WORD, -VECTOR_SIZE)
    else:
        return _load_matrix(source, other, columns, rows, WORD, VECTOR_SIZE)


@triton.jit
def pad_transpose_kernel(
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
    INPUT_VECTOR_SIZE: tl.constexpr,
    PREFIX_VECTOR_SIZE: tl.constexpr,
    STORE_VECTOR_SIZE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program loads a tile along its rows and stores it along its columns.

    ``PREFIX_VECTOR_SIZE`` is 0 where there is no prefix.
    """
    low, high = read_pattern(low, high, value, width)
    result = pointer(result, WORD, 16)
    row_tile, column_tile = divide(tl.program_id(0).to(INDEX), matrix.column_tiles)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    rows = row, row < tl.cast(matrix.row_vectors, INDEX) * max(INPUT_VECTOR_SIZE, PREFIX_VECTOR_SIZE)
    columns = column, column < tl.cast(matrix.column_vectors, INDEX) * STORE_VECTOR_SIZE

    tile = tl.broadcast_to(low.to(result.dtype.element_ty), COLUMNS, ROWS)
    if INPUT_VECTOR_SIZE > 0:
        tile = _load_tile(source, tile, rows, columns, matrix, WORD, INPUT_VECTOR_SIZE, False)
    if PREFIX_VECTOR_SIZE > 0:
        tile = _load_tile(prefix, tile, rows, columns, matrix, WORD, PREFIX_VECTOR_SIZE, True)
    tile = tl.trans(tile)
    if INPUT_VECTOR_SIZE < 0:
        tile = _load_tile(source, tile, rows, columns, matrix, WORD, INPUT_VECTOR_SIZE, False)
    if PREFIX_VECTOR_SIZE < 0:
        tile = _load_tile(prefix, tile, rows, columns, matrix, WORD, PREFIX_VECTOR_SIZE, True)
    writes = tl.max_contiguous(offset_of(row, matrix.targets)[:, None] + column[None, :], [1, COLUMNS])
    writes = tl.multiple_of(writes, [1, STORE_VECTOR_SIZE])
    tl.store(result + writes, tile, rows[1][:, None] & columns[1][None, :])


def transpose_launch(layout: TransposeLayout) -> Launch:
    """The leading arguments are ``(result address, input address, prefix address, *pattern)``."""
    matrix, (rows, columns) = layout.matrix, layout.tile
    input_vector_size, prefix_vector_size, *_ = *layout.load_vector_sizes, 0
    return Launch.of(
        pad_transpose_kernel,
        ceil_div(matrix.row_vectors * max(layout.load_vector_sizes), rows) * matrix.column_tiles.value,
        matrix,
        layout.index_bits,
        warps=4 if layout.word <= 2 and rows * columns <= 4096 * layout.store_vector_size else 8,
        registers=64 if layout.store_vector_size == 1 < min(layout.load_vector_sizes) and layout.word == 2 else None,
        WORD=layout.word,
        ROWS=rows,
        COLUMNS=columns,
        INPUT_VECTOR_SIZE=input_vector_size,
        PREFIX_VECTOR_SIZE=prefix_vector_size,
        STORE_VECTOR_SIZE=layout.store_vector_size,
    )

"""A convolution's bias and a residual connection, in one pass."""

import triton
import triton.language as tl

from .records import Addition
from .tiles import load_tile, load_vector, rows_from, share_of, store_tile


@triton.jit
def bias_residual_add_kernel(
    result: tl.tensor,
    input: tl.tensor,
    other: tl.tensor,
    bias: tl.tensor,
    layout: Addition,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes a block of columns in a chunk of rows. They run from the end, which is still in the cache."""
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    sample, first, end, columns, _ = share_of(program, layout.grid, COLUMNS)
    for p in tl.static_range(PIECES):
        rows = rows_from(first + p * ROWS, end, ROWS)
        total = load_tile(input, layout.input, sample, rows, columns)[0].to(DTYPE)
        if layout.other.dtype_code != 0:
            total += load_tile(other, layout.other, sample, rows, columns)[0]
        total += load_vector(bias, layout.bias, columns, 0, DTYPE)
        store_tile(result, layout.result, sample, rows, columns, total)

"""The gradient under a replicate pad that is wide along the rows: their copy and the sums at their ends, in one pass.

Summing the ends in a launch of its own would read most of each row again, and write single elements of cold sectors.
"""

import torch
import triton
import triton.language as tl

from ..common.floats import STORED_AS, narrow, widen
from ..common.indexing import divide, offset_of, step_back
from ..common.launch import Launch
from ..common.records import ceil_div
from .records import Rows, RowsLayout


@triton.jit
def _border_sums(first: tl.tensor, count: tl.tensor, BORDER: tl.constexpr) -> tl.tensor:
    place = tl.arange(0, BORDER)[None, :]
    return tl.sum(widen(tl.load(first + place, place < count, 0)), 1, keep_dims=True)


@triton.jit
def pad_backward_rows_kernel(
    result: tl.tensor,
    grad: tl.tensor,
    layout: Rows,
    STORED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BORDER: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes a block of columns in ``ROWS`` rows. It writes whole sums, so its rows may step back."""
    ITEM: tl.constexpr = STORED.primitive_bitwidth // 8
    group, block = divide(tl.program_id(0).to(INDEX), layout.blocks)
    rows, columns = step_back(group, layout.total, ROWS)[:, None], block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    firsts = tl.cast(grad, tl.int64).to(tl.pointer_type(STORED)) + offset_of(rows, layout.sources)
    targets = tl.cast(result, tl.int64).to(tl.pointer_type(STORED)) + offset_of(rows, layout.targets)
    if VECTOR_SIZE > 1:
        targets = tl.multiple_of(tl.max_contiguous(targets + columns, (1, VECTOR_SIZE)), (ITEM, VECTOR_SIZE * ITEM))
        sources = tl.multiple_of(tl.max_contiguous(firsts + columns, (1, VECTOR_SIZE)), (ITEM, VECTOR_SIZE * ITEM))
        live = tl.max_constancy(columns < layout.width, (1, VECTOR_SIZE))
    else:  # A run of 1 would hide from the compiler along which dim the threads should lie.
        targets, sources, live = targets + columns, firsts + columns, columns < layout.width
    own = widen(tl.load(sources, live, 0))
    low = _border_sums(firsts - layout.lower, tl.where(block == 0, layout.lower, 0), BORDER)
    high = _border_sums(firsts + layout.width, tl.where(block == layout.blocks.value - 1, layout.upper, 0), BORDER)
    total = tl.where(columns == 0, own + low, tl.where(columns == layout.width - 1, own + high, own))
    tl.store(targets, narrow(total, STORED), live)


def pad_backward_rows_launch(layout: RowsLayout, dtype: torch.dtype) -> Launch:
    """The leading arguments are ``(result address, gradient address)``, each with the layout's offset added."""
    return Launch.of(
        pad_backward_rows_kernel,
        ceil_div(layout.rows.total, layout.tile[0]) * layout.rows.blocks.value,
        layout.rows,
        layout.index_bits,
        STORED=STORED_AS[dtype],
        ROWS=layout.tile[0],
        COLUMNS=layout.tile[1],
        BORDER=layout.border,
        VECTOR_SIZE=layout.vector_size,
    )

"""The gradient of a ragged pad's value: the sum over the padding, with no mask in memory and in a fixed order."""

import torch
import triton
import triton.language as tl

from ..common.floats import STORED_AS, numbers_at, scratch, widen
from ..common.indexing import divide, offset_of
from ..common.indices import read_regions
from ..common.launch import Launch
from ..common.records import DTYPE_CODES, Indices, ceil_div
from .records import Padding

_BLOCK = 1024
_MOST_PROGRAMS = 2048


@triton.jit
def _padding_of(sequence: tl.tensor, offsets: Indices, layout: Padding) -> tuple[tl.tensor, tl.tensor]:
    """The first element of a sequence's padding, and the end of it."""
    begin, end = read_regions(offsets, sequence.to(tl.int64), layout.packed)
    size = (layout.max_len - tl.minimum(end - begin, layout.max_len)).to(sequence.dtype) * layout.item
    first = tl.where(layout.left != 0, 0, layout.sequence.value - size)
    return first, first + size


@triton.jit
def pad_ragged_value_backward_kernel(
    partials: tl.tensor,
    grad: tl.tensor,
    offsets_at: tl.tensor,
    offsets_step: tl.tensor,
    offsets_width: tl.tensor,
    layout: Padding,
    BLOCK: tl.constexpr,
    DTYPE_CODE: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Programs take blocks of the batch in turn, and each writes one partial sum. A block of data alone is skipped."""
    grad, offsets = (
        numbers_at(grad, DTYPE_CODE),
        Indices(offsets_at, layout.batch, offsets_step, offsets_step, offsets_width, 0),
    )
    total, first = tl.full([BLOCK], 0, DTYPE), tl.program_id(0).to(INDEX) * BLOCK
    while first < layout.total:
        index = first + tl.arange(0, BLOCK)
        sequence, start = divide(first, layout.sequence)
        if start + BLOCK <= layout.sequence.value:  # The whole block lies in one sequence.
            begin, end = _padding_of(sequence, offsets, layout)
            if (start < end) & (start + BLOCK > begin):
                element = start + tl.arange(0, BLOCK)
                offset = sequence * layout.batch_stride + offset_of(element, layout.steps)
                total += widen(tl.load(grad + offset, (element >= begin) & (element < end), 0))
        else:
            sequences, elements = divide(index, layout.sequence)
            begins, ends = _padding_of(sequences, offsets, layout)
            is_padding = (index < layout.total) & (elements >= begins) & (elements < ends)
            total += widen(
                tl.load(grad + (sequences * layout.batch_stride + offset_of(elements, layout.steps)), is_padding, 0)
            )
        first += tl.num_programs(0) * BLOCK
    tl.store(scratch(partials, DTYPE) + tl.program_id(0), tl.sum(total))


def padding_sum_launch(layout: Padding, index_bits: int, dtype: torch.dtype) -> Launch:
    """The leading arguments are the addresses of the partial sums and the gradient, and then the offsets.

    Those are their address, the bytes from one to the next, and the bytes in one.
    """
    return Launch.of(
        pad_ragged_value_backward_kernel,
        min(ceil_div(layout.total, _BLOCK), _MOST_PROGRAMS),
        layout,
        index_bits,
        BLOCK=_BLOCK,
        DTYPE_CODE=DTYPE_CODES[dtype],
        DTYPE=STORED_AS[torch.promote_types(dtype, torch.float32)],
    )

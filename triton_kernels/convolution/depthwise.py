"""A depthwise convolution with channels last.

A thread sums a run of results for a few channels, so that it loads each element of an input row once for the
whole run. A program's runs lie below one another, and find the rows that they share in the cache.
"""

import torch
import triton
import triton.language as tl

from ..common.floats import STORED_AS, multiply_add, narrow, widen
from ..common.indexing import as_unsigned, divide
from ..common.launch import Launch
from ..common.records import VECTOR_BYTES, ceil_div
from .records import COLUMN_BYTES, RUN, Depthwise

_ROWS = 16
"""A thread then loads 8 bytes at a time. With 16, its sums take so many registers that it is a tenth slower."""
_VECTOR_BYTES = tl.constexpr(VECTOR_BYTES)


@triton.jit
def _aligned(address: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.cast(address, tl.int64).to(tl.pointer_type(STORED)), _VECTOR_BYTES)


@triton.jit
def _is_below(index: tl.tensor, end: tl.tensor) -> tl.tensor:
    return as_unsigned(index) < as_unsigned(tl.cast(end, index.dtype))


@triton.jit
def convolve_depthwise_kernel(
    result: tl.tensor,
    input: tl.tensor,
    filters: tl.tensor,
    layout: Depthwise,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    STORED: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A tile has ``ROWS`` runs and ``COLUMNS`` channels. ``TAPS`` and ``STRIDE`` are those across the image.

    The filters have channels last too.
    """
    result, input, filters = _aligned(result, STORED), _aligned(input, STORED), _aligned(filters, STORED)
    block, column_block = divide(tl.program_id(0).to(INDEX), layout.column_blocks)
    channels = tl.cast(layout.vectors, INDEX) * (_VECTOR_BYTES * 8 // STORED.primitive_bitwidth)
    runs = block * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (runs < layout.runs) & (columns < channels)
    strip, y = divide(runs, layout.result_height)
    image, x = divide(strip, layout.runs_across)
    x *= RUN
    top, left = y * layout.stride_down - layout.zeros_above, x * STRIDE - layout.zeros_left

    sums = ()  # type: tuple
    for _ in tl.static_range(RUN):
        sums = sums + (tl.full((ROWS, COLUMNS), 0, DTYPE),)
    tap_down = block * 0
    while tap_down < layout.taps_down:
        is_inside = live & _is_below(top + tap_down, layout.height)
        sources = input + (((image * layout.height + top + tap_down) * layout.width + left) * channels + columns)
        taps = tl.broadcast_to(filters + (tap_down * TAPS * channels + columns), (ROWS, COLUMNS))
        elements = ()  # type: tuple
        for at in tl.static_range((RUN - 1) * STRIDE + TAPS):
            elements = elements + (tl.load(sources + at * channels, is_inside & _is_below(left + at, layout.width), 0),)
        for tap in tl.static_range(TAPS):
            weight, before, sums = widen(tl.load(taps + tap * channels, live, 0)), sums, ()
            for at in tl.static_range(RUN):
                sums = sums + (multiply_add(widen(elements[at * STRIDE + tap]), weight, before[at]),)
        tap_down += 1

    targets = result + (((image * layout.result_height.value + y) * layout.result_width + x) * channels + columns)
    for at in tl.static_range(RUN):
        tl.store(targets + at * channels, narrow(sums[at], STORED), live & (x + at < layout.result_width))


def depthwise_launch(layout: Depthwise, index_bits: int, taps: int, stride: int, dtype: torch.dtype) -> Launch:
    """The leading arguments are the addresses of the result, the input and the filters, each a multiple of 16."""
    return Launch.of(
        convolve_depthwise_kernel,
        ceil_div(layout.runs, _ROWS) * layout.column_blocks.value,
        layout,
        index_bits,
        ROWS=_ROWS,
        COLUMNS=COLUMN_BYTES // dtype.itemsize,
        RUN=RUN,
        TAPS=taps,
        STRIDE=stride,
        STORED=STORED_AS[dtype],
        DTYPE=STORED_AS[torch.promote_types(dtype, torch.float32)],
    )

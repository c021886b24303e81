"""A convolution with 2^31 elements or more, for which cuDNN lacks its fast kernels. It runs in parts."""

import math
from collections.abc import Callable

import torch

from ...geometry.rows import bands_of
from ...kernels.common.records import ceil_div
from ..traced import TRACER
from ..values.base import Computed, Value, channels_last_strides, copy_into, count_pass, empty
from .record import Convolution

TOO_MANY_ELEMENTS = 2**31
_PARTS_OF_THAT = 8
"""A part is held beside the whole result, so it is well under the limit."""
_LEAST_ROWS = 4
"""With fewer, the borders of the parts would add much arithmetic."""


def by_parts(conv: Convolution, launch: Callable[[Convolution, None], Value]) -> Value | None:
    """Their dim is the outermost that is long enough. Mostly, each then reads a dense part of the input."""
    if TRACER.get() or torch.is_grad_enabled():
        return None
    if (elements := max(math.prod(conv.input.shape), math.prod(shape := conv.shape))) < TOO_MANY_ELEMENTS:
        return None
    count = ceil_div(elements * _PARTS_OF_THAT, TOO_MANY_ELEMENTS)
    long = (dim for dim in range(2, len(shape)) if shape[dim] >= count * _LEAST_ROWS)
    if (dim := 0 if shape[0] >= count else next(long, None)) is None:
        return None
    count_pass("convolution in parts")
    x = conv.input.read(channels_last_strides(conv.input.shape))
    result = empty(x, shape, channels_last_strides(shape), x.dtype)
    for rows in bands_of(shape[dim], count):
        read, padding, skipped = conv.reading(dim, rows) if dim else (rows, 0, 0)
        input = Computed(x.narrow(dim, read.start, len(read)))
        part = conv.of_rows(input, dim, padding) if dim else conv._replace(input=input)
        copy_into(result.narrow(dim, rows.start, len(rows)), launch(part, None).read().narrow(dim, skipped, len(rows)))
    return Computed(result)

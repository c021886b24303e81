"""A depthwise convolution in a kernel of our own. With channels last, cuDNN would compile one for each new shape."""

import math

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..._compat.tensors import empty_on
from ..._core.backend import HAS_TRITON
from ..._core.cache import cached
from ..._core.storage import check_storage
from ...geometry.integers import dense_strides, fast_divmod, index_bits
from ...kernels.common.records import VECTOR_BYTES, ceil_div
from ...kernels.convolution.records import COLUMN_BYTES, RUN, Depthwise
from ..values.base import Shape, channels_last_strides, count_pass, empty

if HAS_TRITON:
    from ...kernels.common.launch import Launch
    from ...kernels.convolution.depthwise import depthwise_launch


def depthwise(x: Tensor, weight: Tensor, shape: Shape, stride: Shape, padding: Shape) -> Tensor:
    """The result of this ``shape``. ``x`` has 3 or 4 dims, and is dense with channels last, in whole vectors."""
    count_pass("depthwise convolution")
    filters = empty(weight, weight.shape, filter_strides(weight.shape), x.dtype).copy_(weight)
    return convolve_depthwise(x, filters, shape, stride, padding)


@cached()
def filter_strides(shape: Shape) -> Shape:
    """The filters' channels are in dim 0."""
    return dense_strides(shape, (0, *range(len(shape) - 1, 0, -1)))


def convolve_depthwise(x: Tensor, filters: Tensor, shape: Shape, stride: Shape, padding: Shape) -> Tensor:
    """A mode sees this call whole."""
    if has_torch_function_unary(x):
        return handle_torch_function(convolve_depthwise, (x,), x, filters, shape, stride, padding)
    check_storage(x, x.numel())
    x, device = x.clone() if x.data_ptr() % VECTOR_BYTES else x, x.get_device()
    result = empty_on(device, shape, channels_last_strides(shape), x.dtype)
    launch = launch_for(x.shape, filters.shape, shape, stride, padding, x.dtype)
    launch[device](result.data_ptr(), x.data_ptr(), filters.data_ptr())
    return result


@cached()
def launch_for(
    input: Shape, filters: Shape, result: Shape, stride: Shape, padding: Shape, dtype: torch.dtype
) -> "Launch":
    """A signal is an image of one row."""
    (height, width), taps, (result_height, result_width), stride = (
        (1, *sizes)[-2:] for sizes in (input[2:], filters[2:], result[2:], stride)
    )
    position_bytes, across = input[1] * dtype.itemsize, ceil_div(result_width, RUN)
    bits = index_bits(*map(math.prod, (input, filters, result)))
    layout = Depthwise(
        runs=input[0] * across * result_height,
        column_blocks=fast_divmod(ceil_div(position_bytes, COLUMN_BYTES), bits),
        result_height=fast_divmod(result_height, bits),
        runs_across=fast_divmod(across, bits),
        result_width=result_width,
        height=height,
        width=width,
        vectors=position_bytes // VECTOR_BYTES,
        taps_down=taps[0],
        stride_down=stride[0],
        zeros_above=(0, *padding)[-2],
        zeros_left=padding[-1],
    )
    return depthwise_launch(layout, bits, taps[1], stride[1], dtype)

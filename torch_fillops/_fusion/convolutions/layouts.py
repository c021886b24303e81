"""A convolution in the layout, and by the operator, that is fastest for its kind."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..._compat.subclasses import convolves_in_tf32
from ..._core.storage import channels_last_format
from ..._pad.pad import pad
from ...geometry.integers import contiguous_strides
from .. import sizes
from ..symbolic import expected, expected_count
from ..traced import Traced, zeros_like_expected
from ..values.base import Computed, Shape, Value, arranged, channels_last_strides, copy_into, count_pass
from ..values.chains import with_bias, without_bias
from ..values.recipes import saving_less
from ..views import same_layout
from .cliffs import is_cliff
from .depthwise import depthwise
from .filters import are_shared, derivation
from .huge import TOO_MANY_ELEMENTS
from .record import Convolution


def run(conv: Convolution, bias: Value | None) -> Value:
    value = conv.input
    if not _likes_channels_last(conv):
        return with_bias(Computed(_contiguous(value.read(contiguous_strides(value.shape)), conv)), bias)
    if _is_product(conv, bias):
        return _product(conv, bias)
    x = value.read_as(channels_last_strides(value.shape))
    if conv.groups == value.shape[1] == conv.shape[1] > 1 and not torch.is_grad_enabled():
        return with_bias(Computed(depthwise(x, conv.weight, conv.shape, conv.stride, conv.padding)), bias)
    return with_bias(Computed((_contiguous if _is_slow(x, conv) else _with_channels_last)(x, conv)), bias)


def _is_slow(x: Tensor, conv: Convolution) -> bool:
    """With channels last. While a graph is compiled, it is timed on zeros of the sizes that are expected."""
    if type(x) is Traced:
        if not x.is_cuda:
            return False
        x, weight = (zeros_like_expected(each) for each in (x, conv.weight))
        conv = Convolution(
            Computed(x), weight, *(tuple(map(expected, each)) if type(each) is tuple else each for each in conv[2:])
        )
    return is_cliff(conv, functools.partial(_with_channels_last, x, conv), functools.partial(_contiguous, x, conv))


def can_run_into(conv: Convolution) -> bool:
    """Whether ``run_into`` could write any frames of its result."""
    if torch.is_grad_enabled() or conv.transposed or conv.input.shape[0] > 1 or not _likes_channels_last(conv):
        return False
    is_small = max(map(expected_count, (conv.input.shape, conv.shape))) < TOO_MANY_ELEMENTS
    return is_small and not (conv.weight.is_cuda and torch.version.hip)


def run_into(out: Tensor, conv: Convolution) -> None:
    """The input and ``out`` are dense, with channels last."""
    x = conv.input.read()
    tensors: tuple[Tensor, ...]
    steps: tuple[Shape, ...]
    tensors, steps = (x, _channels_last(conv.weight, x.dtype), out), (conv.stride, conv.padding, conv.dilation)
    if x.shape[2] == 1:  # In 3-d, cuDNN may take a kernel that is four times slower.
        tensors, steps = tuple(map(_only_frame, tensors)), tuple(each[1:] for each in steps)
    preferred = functools.partial(convolve_into, *tensors, *steps, conv.groups)
    other = functools.partial(_contiguous, x, conv)
    if max(x.numel(), out.numel()) >= TOO_MANY_ELEMENTS or is_cliff(conv, preferred, other):
        copy_into(out, other())
    else:
        preferred()


def _only_frame(video: Tensor) -> Tensor:
    """torch judges a layout by the strides of unit dims too."""
    image = video.squeeze(2)
    strides = channels_last_strides(image.shape)
    return arranged(image, strides) if same_layout(image.shape, image.stride(), strides) else image


def convolve_into(x: Tensor, weight: Tensor, out: Tensor, *options: Any) -> Tensor:
    """Only cuDNN's own operator has an ``out``. A mode sees this call whole, so a replay reads the flags anew."""
    if has_torch_function_unary(x):
        return handle_torch_function(convolve_into, (x,), x, weight, out, *options)
    (stride, padding, dilation, groups), cudnn = options, torch.backends.cudnn
    if not (x.is_cuda and cudnn.enabled):
        return out.copy_((F.conv2d if x.dim() == 4 else F.conv3d)(x, weight, None, *options))
    flags = cudnn.benchmark, cudnn.deterministic or torch.are_deterministic_algorithms_enabled(), convolves_in_tf32()
    return torch.cudnn_convolution(x, weight, padding, stride, dilation, groups, *flags, out=out)


def _convolve(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    result = torch.convolution(x, weight, None, *options)
    return saving_less(result, x, weight.requires_grad) if result.requires_grad else result


def _contiguous(x: Tensor, conv: Convolution) -> Tensor:
    return _convolve(arranged(x, contiguous_strides(x.shape)), conv.weight.to(x.dtype).contiguous(), *conv[2:])


def _with_channels_last(x: Tensor, conv: Convolution) -> Tensor:
    if len(conv.kernel) == 1:  # torch's 1-d convolution makes its input contiguous.
        return _in_2d(x.unsqueeze(2), conv.weight.unsqueeze(2), conv).squeeze(2)
    if len(conv.kernel) == 3 and conv.kernel[0] == 1 and not conv.padding[0] and x.shape[2] == 1:
        return _in_2d(x.squeeze(2), conv.weight.squeeze(2), conv).unsqueeze(2)
    return _convolve(x, _channels_last(conv.weight, x.dtype), *conv[2:])


def _likes_channels_last(conv: Convolution) -> bool:
    """cuDNN's tensor-core kernels are for that layout. Where none fits, it can be ten times slower than the other."""
    dtype, kernel, groups, stride = conv.input.dtype, conv.kernel, conv.groups, max(conv.stride)
    if conv.weight.is_cuda and (dtype == torch.float64 or (dtype == torch.float32 and not convolves_in_tf32())):
        return False
    if len(kernel) == 1 and torch.is_grad_enabled():  # The steps between such convolutions are then contiguous.
        return False
    channels, filters, vector = conv.input.shape[1] // groups, conv.shape[1] // groups, 16 // dtype.itemsize
    is_plain = max(conv.dilation) == 1 and not conv.transposed
    if channels % vector == filters % vector == 0:
        return True
    if groups == 1 and channels % vector == 0:
        return is_plain and stride == 1
    if groups == 1:  # The first layer, on a picture.
        return is_plain and channels <= 4 and filters % vector == 0 and len(kernel) > 1 and max(kernel) > 2
    if not is_plain or channels != filters or groups % vector or len(kernel) > 2 or not set(kernel) <= {1, 3, 5, 7}:
        return False
    return channels in (1, 4) and (stride == 1 or (stride == 2 == len(kernel) and max(kernel) < 7))


def _is_product(conv: Convolution, bias: Value | None) -> bool:
    """A pointwise convolution as a matrix product adds its bias for nothing. In fp32 it would not use TF32."""
    if (
        math.prod(conv.kernel + conv.stride) > 1
        or any(conv.padding)
        or conv.transposed
        or conv.input.dtype.itemsize > 2
    ):
        return False
    is_aligned = not (conv.weight.shape[0] % (8 * conv.groups) or conv.weight.shape[1] % 8)
    if torch.is_grad_enabled():  # A product takes six more nodes, which only a bias or a slow kernel is worth.
        return conv.groups == 1 and (bias is not None or not is_aligned)
    return conv.groups == 1 or is_aligned  # cuDNN launches each group by itself.


def _product(conv: Convolution, bias: Value | None) -> Value:
    value, groups, rank = conv.input, conv.groups, len(conv.input.shape)
    weight, added = conv.weight.flatten(1).to(value.dtype), None if bias is None else bias.read().to(value.dtype)
    source, before = without_bias(value)
    if groups == 1 and before and len(before.shape) == 1 and source.dtype == value.dtype:  # It then takes no pass.
        value, added = source, F.linear(before.read().to(value.dtype), weight, added)
    x = value.read_as(channels_last_strides(value.shape)).permute(0, *range(2, rank), 1)
    back = 0, -1, *range(1, rank - 1)
    if groups == 1:
        return Computed(linear(x, weight, added).permute(back))
    return with_bias(Computed(grouped_product(x, weight.unflatten(0, (groups, -1))).permute(back)), bias)


def grouped_product(x: Tensor, weight: Tensor) -> Tensor:
    """For a contiguous ``x``, and a weight of ``[groups, filters, channels]``. A mode sees this call whole."""
    if has_torch_function_unary(x):
        return handle_torch_function(grouped_product, (x,), x, weight)
    groups, filters, _ = weight.shape
    result = x.new_empty((*x.shape[:-1], groups * filters))
    rows, out = (each.view(-1, groups, each.shape[-1] // groups).transpose(0, 1) for each in (x, result))
    torch.bmm(rows, weight.transpose(1, 2), out=out)
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear``. Tensor cores need rows of 8 results, so fewer are computed as 8, and the result is then a slice."""
    if (count := weight.shape[0]) >= 8 or x.itemsize > 2:
        result = F.linear(x, weight, bias)
        return saving_less(result, x) if result.requires_grad else result
    bias = None if bias is None else F.pad(bias, (0, 8 - count))
    return linear(x, F.pad(weight, (0, 0, 0, 8 - count)), bias)[..., :count]


def _in_2d(x: Tensor, weight: Tensor, conv: Convolution) -> Tensor:
    stride, dilation = ((1, *numbers)[-2:] for numbers in (conv.stride, conv.dilation))
    padding, extra = ((0, *numbers)[-2:] for numbers in (conv.padding, conv.output_padding))
    x, weight = arranged(x, channels_last_strides(x.shape)), _channels_last(weight, x.dtype)
    return _convolve(x, weight, stride, padding, dilation, conv.transposed, extra, conv.groups)


@derivation
def _channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """torch makes this copy itself, at a third of our speed. That matters for the largest filters, and in strips."""
    layout = channels_last_format(weight.dim())
    if weight.dtype != dtype:
        return weight.to(dtype, memory_format=layout)
    if same_layout(weight.shape, weight.stride(), channels_last_strides(weight.shape)):
        return weight
    if weight.nbytes >= sizes.LEAST_FILTER_BYTES > 0 and type(weight) is not Traced:  # Inductor's copy is as fast.
        count_pass("copy")
        return pad(weight, (), memory_format=layout)
    return weight if weight.is_contiguous() and not are_shared() else weight.contiguous(memory_format=layout)

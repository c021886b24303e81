"""How a convolution runs: the rewrites that shrink it, and the layout that is fastest for its kind.

Filters that are derived from the model's are derived at every call, since a write through ``.data`` leaves no trace.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.subclasses import convolves_in_tf32
from .._core.cache import cached
from ..geometry.integers import contiguous_strides
from . import sizes
from .values.base import Computed, Shape, Value, arranged, channels_last_strides, count_pass, pending, same_layout
from .values.chains import with_bias, without_bias
from .values.gathers import narrowed, repeated, repeats_of, unrepeated, unshuffled
from .values.joins import Edge, Padded, padded


class Convolution(NamedTuple):
    """The arguments of ``torch.convolution``, without the bias."""

    input: Value
    weight: Tensor
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    @property
    def kernel(self) -> Shape:
        return self.weight.shape[2:]

    @property
    def shape(self) -> Shape:
        """That of its result."""
        return self.checked_shape(self.input.shape, self.weight.shape, *self[2:])

    @staticmethod
    @cached()
    def checked_shape(
        input: Shape,
        weight: Shape,
        stride: Shape,
        padding: Shape,
        dilation: Shape,
        transposed: bool,
        extra: Shape,
        groups: int,
    ) -> Shape | None:
        """The shape of the result, or None if torch would raise."""
        if min(groups, *stride, *dilation) < 1 or min(padding + extra) < 0 or weight[0] % groups:
            return None
        channels, filters = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
        extents = [
            (size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1
            if transposed
            else (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
            for size, taps, step, pad, gap, more in zip(
                input[2:], weight[2:], stride, padding, dilation, extra, strict=True
            )
        ]
        return (input[0], filters, *extents) if channels == input[1] and min(extents) > 0 else None


def convolved(conv: Convolution, bias: Value | None) -> Value:
    if conv.transposed:
        return _run(conv, bias)
    conv = _with_own_padding(_of_one_frame(conv))
    if math.prod(conv.kernel + conv.stride) == 1 and not any(conv.padding) and max(each := repeats_of(conv.input)) > 1:
        count_pass("convolution before upsampling")
        return repeated(_run(conv._replace(input=unrepeated(conv.input, each)), bias), each)
    return _run(_of_upsampled(conv) or _of_few_channels(conv) or conv, bias)


def _with_edges(pad: Padded, edges: list[Edge]) -> Value:
    source, prefix = pad.inputs
    return padded(source, tuple(edges), pad.fill, prefix)


def _of_one_frame(conv: Convolution) -> Convolution:
    """Only one tap along time meets a lone frame between zeros. If the frame is repeated, all do, and they add up."""
    pad = pending(conv.input, Padded)
    if not (pad and len(pad.shape) == 5 and pad.fills_zeros and pad.inputs[0].shape[2] == 1 and not pad.inputs[1]):
        return conv
    edge, taps = pad.edges[2], conv.kernel[0]
    if not edge or pad.shape[2] != taps or conv.padding[0] or conv.dilation[0] > 1:
        return conv
    count_pass("convolution of one frame")
    weight = conv.weight.narrow(2, edge.lower, 1) if edge.mode == "constant" else conv.weight.sum(2, keepdim=True)
    return conv._replace(input=_with_edges(pad, [*pad.edges[:2], Edge(), *pad.edges[3:]]), weight=weight)


def _with_own_padding(conv: Convolution) -> Convolution:
    """A convolution adds zeros at no cost, but only as many on one side of a dim as on the other."""
    pad = pending(conv.input, Padded)
    if not (pad and pad.fills_zeros):
        return conv
    widths = [min(edge[:2]) if edge.mode == "constant" else 0 for edge in pad.edges[2:]]
    if not any(widths):
        return conv
    edges = [
        Edge(lower - n, upper - n, mode) for (lower, upper, mode), n in zip(pad.edges, (0, 0, *widths), strict=True)
    ]
    return conv._replace(input=_with_edges(pad, edges), padding=tuple(map(int.__add__, conv.padding, widths)))


def _of_upsampled(conv: Convolution) -> Convolution | None:
    """A 3x3 convolution of an image that was doubled is a transposed 4x4 one, with 4/9 of the arithmetic."""
    pad = pending(conv.input, Padded)
    source, rank = pad.inputs[0] if pad else conv.input, len(conv.kernel)
    if conv.kernel[-2:] != (3, 3) or math.prod(conv.stride + conv.dilation) * conv.groups > 1:
        return None
    if any(count % 2 for count in repeats_of(source)[-2:]) or (pad and (pad.inputs[1] or not pad.fills_zeros)):
        return None
    # Only one element of border may be added, which is the same before and after the doubling.
    edges = pad.edges if pad else (Edge(),) * (rank + 2)
    for edge, zeros in zip(edges[-2:], conv.padding[-2:], strict=True):
        if (edge or zeros != 1) and (zeros or edge[:2] != (1, 1) or edge.mode == "reflect"):
            return None
    others = [taps - 1 - zeros for taps, zeros in zip(conv.kernel[:-2], conv.padding, strict=False)]
    if min(others, default=0) < 0 or math.prod(conv.shape) < sizes.LEAST_POSITIONS * conv.shape[1]:
        return None
    count_pass("convolution of upsampled")
    sums = F.avg_pool2d(conv.weight.flatten(1, -3), 2, 1, 1, divisor_override=1)
    weight = sums.unflatten(1, conv.weight.shape[1:-2]).flip(list(range(2, rank + 2))).transpose(0, 1)
    small = padded(unrepeated(source, (1,) * rank + (2, 2)), edges)
    padding = (*others, *(3 if edge else 1 for edge in edges[-2:]))
    return conv._replace(input=small, weight=weight, stride=(*conv.stride[:-2], 2, 2), padding=padding, transposed=True)


def _of_few_channels(conv: Convolution) -> Convolution | None:
    """Tensor cores need more channels than an image has. With a stride of 2, each 2x2 block can be one position."""
    (_, channels, *extents), kernel = conv.input.shape, conv.kernel
    if channels > 4 or conv.stride != (2, 2) or max(conv.dilation) * conv.groups > 1 or min(kernel) < 5:
        return None
    if conv.input.dtype.itemsize > 2 or math.prod(conv.shape) < 16 * sizes.LEAST_POSITIONS * conv.shape[1]:
        return None
    needed = [2 * (size - 1) + taps + taps % 2 for size, taps in zip(conv.shape[2:], kernel, strict=True)]
    edges = [Edge(zeros, n - zeros - size) for n, zeros, size in zip(needed, conv.padding, extents, strict=True)]
    if min(edge.upper for edge in edges) < 0:
        return None
    count_pass("convolution of 2x2 blocks")
    blocks = unshuffled(padded(conv.input, (Edge(), Edge(0, 4 - channels), *edges)), 2)
    weight = F.pixel_unshuffle(F.pad(conv.weight, (0, kernel[1] % 2, 0, kernel[0] % 2, 0, 4 - channels)), 2)
    return conv._replace(input=blocks, weight=weight, stride=(1, 1), padding=(0, 0))


def _likes_channels_last(conv: Convolution) -> bool:
    """cuDNN's tensor-core kernels are for that layout. It has no good depthwise ones for video or for large kernels."""
    dtype, weight = conv.input.dtype, conv.weight
    if weight.is_cuda and (dtype == torch.float64 or (dtype == torch.float32 and not convolves_in_tf32())):
        return False
    if len(conv.kernel) == 1 and torch.is_grad_enabled():  # The steps between such convolutions are then contiguous.
        return False
    is_depthwise = conv.groups > 1 and conv.groups == conv.input.shape[1]
    return not is_depthwise or (len(conv.kernel) < 3 and max(conv.kernel) <= 7 and not conv.transposed)


def _wants_128_filters(conv: Convolution) -> bool:
    """On Hopper, cuDNN takes an older kernel for 96 filters of 16 bits in 3-d, which is slower than its one for 128."""
    weight = conv.weight
    if weight.shape[0] != 96 or len(conv.kernel) < 3 or conv.kernel[0] == 1 or conv.transposed or conv.groups > 1:
        return False
    if not weight.is_cuda or torch.version.hip or conv.input.dtype.itemsize != 2 or torch.is_grad_enabled():
        return False
    return torch.cuda.get_device_properties(weight.device).major == 9


def _run(conv: Convolution, bias: Value | None) -> Value:
    value, weight, *options = conv
    if not _likes_channels_last(conv):
        x, weight = value.read_as(contiguous_strides(value.shape)), weight.to(value.dtype).contiguous()
        return with_bias(Computed(torch.convolution(x, weight, None, *options)), bias)
    if _is_product(conv):
        return _product(conv, bias)
    x, filters = value.read_as(channels_last_strides(value.shape)), weight.shape[0]
    if is_widened := _wants_128_filters(conv):
        weight = F.pad(weight, (0,) * 9 + (32,))
    if len(conv.kernel) == 1:  # torch's 1-d convolution makes its input contiguous.
        result = _in_2d(x.unsqueeze(2), weight.unsqueeze(2), conv).squeeze(2)
    elif len(conv.kernel) == 3 and x.shape[2] == conv.kernel[0] == conv.shape[2] == 1 and not conv.padding[0]:
        result = _in_2d(x.squeeze(2), weight.squeeze(2), conv).unsqueeze(2)
    else:
        result = torch.convolution(x, _channels_last(weight, x.dtype), None, *options)
    return with_bias(narrowed(Computed(result), 1, 0, filters) if is_widened else Computed(result), bias)


def _is_product(conv: Convolution) -> bool:
    """A pointwise convolution as a matrix product adds its bias for nothing. In fp32 it would not use TF32."""
    if (
        math.prod(conv.kernel + conv.stride) > 1
        or any(conv.padding)
        or conv.transposed
        or conv.input.dtype.itemsize > 2
    ):
        return False
    is_aligned = not (conv.weight.shape[0] % (8 * conv.groups) or conv.weight.shape[1] % 8)
    return conv.groups == 1 or (is_aligned and not torch.is_grad_enabled())  # cuDNN launches each group by itself.


def _product(conv: Convolution, bias: Value | None) -> Value:
    value, groups, rank = conv.input, conv.groups, len(conv.input.shape)
    weight, added = conv.weight.flatten(1).to(value.dtype), bias and bias.read().to(value.dtype)
    source, before = without_bias(value)
    if groups == 1 and before and len(before.shape) == 1 and source.dtype == value.dtype:  # It then takes no pass.
        value, added = source, F.linear(before.read().to(value.dtype), weight, added)
    x, back = (
        value.read_as(channels_last_strides(value.shape)).permute(0, *range(2, rank), 1),
        (0, -1, *range(1, rank - 1)),
    )
    if groups == 1:
        return Computed(linear(x, weight, added).permute(back))
    result = x.new_empty((*x.shape[:-1], len(weight)))
    rows, out = (each.view(-1, groups, each.shape[-1] // groups).transpose(0, 1) for each in (x, result))
    torch.bmm(rows, weight.unflatten(0, (groups, -1)).transpose(1, 2), out=out)
    return with_bias(Computed(result.permute(back)), bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear``. Tensor cores need rows of 8 results, so fewer are computed as 8, and the result is then a slice."""
    if (count := weight.shape[0]) >= 8 or x.itemsize > 2:
        return F.linear(x, weight, bias)
    bias = None if bias is None else F.pad(bias, (0, 8 - count))
    return F.linear(x, F.pad(weight, (0, 0, 0, 8 - count)), bias)[..., :count]


def _in_2d(x: Tensor, weight: Tensor, conv: Convolution) -> Tensor:
    stride, dilation = ((1, *numbers)[-2:] for numbers in (conv.stride, conv.dilation))
    padding, extra = ((0, *numbers)[-2:] for numbers in (conv.padding, conv.output_padding))
    x, weight = arranged(x, channels_last_strides(x.shape)), _channels_last(weight, x.dtype)
    return torch.convolution(x, weight, None, stride, padding, dilation, conv.transposed, extra, conv.groups)


def _channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """torch makes this copy itself, at a third of our speed. That matters only for the largest filters."""
    strides = channels_last_strides(weight.shape)
    if weight.dtype == dtype and weight.nbytes >= sizes.LEAST_COPY_BYTES > 0:
        return arranged(weight, strides)
    if weight.dtype == dtype and (weight.is_contiguous() or same_layout(weight.shape, weight.stride(), strides)):
        return weight
    return weight.to(dtype, memory_format=torch.channels_last if weight.dim() == 4 else torch.channels_last_3d)

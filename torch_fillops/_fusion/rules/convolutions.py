"""Convolutions. They run at once unless a schedule takes them, and leave their bias to the chain that follows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.gate import PLAIN_TYPES
from .. import sizes
from ..convolutions.frames import of_one_frame
from ..convolutions.record import Convolution
from ..convolutions.shrink import convolved
from ..deferred import Deferred
from ..stock import Form, Unsure, convolution_form
from ..traced import TRACER
from ..values.base import Value
from ..values.chains import converted
from ..views import with_gradient_in_its_layout
from .table import NEVER, Arguments, Described, Site, Work, as_ints, image, postponing, rule, vector

_RANKS = {F.conv1d: 3, F.conv2d: 4, F.conv3d: 5, F.conv_transpose1d: 3, F.conv_transpose2d: 4, F.conv_transpose3d: 5}


def _larger_bytes(args: Arguments) -> float:
    """Its input, or an output of the same positions."""
    if len(args) < 2 or type(input := args[0]) not in PLAIN_TYPES or type(args[1]) not in PLAIN_TYPES:
        return NEVER
    if len(shape := input.shape) < 3 or args[1].dim() < 3:
        return NEVER
    nbytes = input.numel() * input.itemsize * max(1, args[1].shape[0] / (shape[1] or 1))
    # With channels last, cuDNN launches each group of a pointwise convolution by itself.
    is_by_groups = len(args) == 7 and type(args[6]) is int and args[6] > 1 and args[1].shape[2:].numel() == 1
    return nbytes * args[6] if is_by_groups and input.stride(1) == 1 else nbytes


@rule([F.conv1d, F.conv2d, F.conv3d], Work.CONVOLUTION, _larger_bytes)
def _convolution(
    site: Site,
    func: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Described | Tensor:
    if isinstance(padding, str):
        reaches = [
            step * (size - 1) for step, size in zip(as_ints(dilation, _RANKS[func] - 2), weight.shape[2:], strict=False)
        ]
        is_even = (
            padding == "same" and set(as_ints(stride, _RANKS[func] - 2)) == {1} and not any(n % 2 for n in reaches)
        )
        if not (is_even or padding == "valid"):
            raise Unsure("its padding is not the same on both sides")
        padding = [reach // 2 for reach in reaches] if is_even else 0
    return _applied(site, func, input, weight, bias, (stride, padding, dilation, 0), False, groups)


@rule([F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], Work.CONVOLUTION, _larger_bytes)
def _transposed(
    site: Site,
    func: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Described | Tensor:
    return _applied(site, func, input, weight, bias, (stride, padding, dilation, output_padding), True, groups)


def _applied(
    site: Site, func: Any, input: Any, weight: Any, bias: Any, steps: Arguments, transposed: bool, groups: Any
) -> Described | Tensor:
    (value, form), (filters, of_filters), rank = image(site, input), image(site, weight), _RANKS[func]
    stride, padding, dilation, extra = (as_ints(numbers, rank - 2) for numbers in steps)
    if not len(form.shape) == len(of_filters.shape) == rank or type(groups) is not int:
        raise Unsure("its input is no batch")
    options = stride, padding, dilation, transposed, extra, groups
    if (shape := Convolution.checked_shape(form.shape, of_filters.shape, *options)) is None:
        raise Unsure("torch refuses these arguments")
    biases, _ = vector(site, bias, shape[1])
    dtype = _dtype(site, value, filters, biases)
    form = convolution_form(form._replace(dtype=dtype, offset=0), of_filters, shape, options)
    conv = Convolution(converted(value, dtype), with_gradient_in_its_layout(filters.read()), *options)
    if TRACER.get():  # No host waits for it.
        return Described(convolved(conv, biases), form)
    if site.schedule and (schedule := postponing(site, (conv := of_one_frame(conv)).input, form)):
        if type(weight) is Deferred:  # A job could write over its tensor, which no value would hold for this one.
            conv = conv._replace(weight=conv.weight.clone())
        return Described(convolved(conv, biases, schedule.convolution), form)
    is_small = form.shape.numel() * dtype.itemsize < sizes.LEAST_BYTES
    if is_small and type(input) is not Deferred:
        raise Unsure("its result is small")
    if is_small or shape[1] < sizes.LEAST_CHANNELS:
        return _finished(convolved(conv, None).read(), biases, form)
    return Described(convolved(conv, biases), form)


def _finished(result: Tensor, bias: Value | None, form: Form) -> Tensor:
    """A plain tensor, by torch's operators."""
    out = result.new_empty_strided(form.shape, form.strides)
    if bias is None:
        return out.copy_(result)
    line = bias.read().to(result.dtype).view(-1, *[1] * (result.dim() - 2))
    return out.copy_(result + line) if torch.is_grad_enabled() else torch.add(result, line, out=out)


def _dtype(site: Site, *operands: Value | None) -> torch.dtype:
    """That of the arithmetic. Autocast leaves fp64 alone."""
    dtypes = {operand.dtype for operand in operands if operand}
    if torch.is_autocast_enabled(site.device.type) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(site.device.type)
    if len(dtypes) > 1:
        raise Unsure("its operands differ in dtype")
    return dtypes.pop()

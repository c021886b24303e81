"""What stands in a graph for each call that the rules make below the dispatcher, and which of them Inductor gets.

Inductor writes pointwise steps and constant pads as fast as we do, and fuses them with their neighbours. Statistics,
the other pads, and some steps of dynamic sizes stay ours.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.graphs import call_as_in_eager
from ..._core.storage import channels_last_format
from ..._norms.call import Norm, Operands, Running, check_call
from ..._norms.fallback import before_pad, update_running
from ..._norms.operators import normalize
from ..._pad.operators import PAD
from ..._pad.pad import pad
from ...geometry.integers import row_major, suggested_order
from ...geometry.norm import NO_NORM
from .. import sizes
from ..convolutions.depthwise import convolve_depthwise
from ..convolutions.frames import in_parts
from ..convolutions.layouts import grouped_product
from ..convolutions.shrink import convolve_pairs
from ..rules.table import as_ints
from ..symbolic import Size, expected, expected_count, expected_layout
from ..traced import laid_out, outermost_first
from ..values.base import channels_last_strides
from ..values.passes import fused_pass, measuring_pass
from ..values.recipes import saving_less
from ..views import with_gradient_in_its_layout
from ..wide_attention import attend
from . import operators
from .tracer import GraphTracer, Lowering

LOWERINGS: dict[Any, Lowering] = {}


def _lowers(func: Any) -> Callable[[Lowering], Lowering]:
    return lambda lowering: LOWERINGS.setdefault(func, lowering)


class Update(NamedTuple):
    """The running statistics of a batch norm in training. The pass that writes its result measures them too."""

    running: Running
    operands: Operands[Tensor]
    norm: Norm

    def apply(self, tracer: GraphTracer, table: Tensor | None = None) -> None:
        if table is None:
            _, table = normalize(self.operands, self.norm, keep=True)
        update_running(self.running, table, self.operands.input, tracer.late.add)


@_lowers(measuring_pass)
def _measure(tracer: GraphTracer, norm: Norm, momentum: float, x: Any, added: Any, mean: Any, var: Any) -> Tensor:
    table = x.new_empty(0)
    if mean is not None:
        tracer.updates[table.node] = Update(Running(mean, var, momentum), Operands(x, input_bias=added), norm)
    return table


@_lowers(fused_pass)
def _pass(tracer: GraphTracer, norm: Norm, table: Any, out: None, *tensors: Any) -> Tensor:
    operands: Operands[Tensor] = Operands._make(tensors)
    if _suits_inductor(operands, norm):
        return _pointwise(operands, norm)
    update = None if table is None else tracer.updates.pop(table.node, None)
    result, table = _in_its_layout(operands, norm, keep=update is not None)
    if update:
        update.apply(tracer, table)
    return _with_gradient_alike(tracer, result)


def _suits_inductor(operands: Operands[Tensor], norm: Norm) -> bool:
    if not ((norm.kind == NO_NORM or operands.mean is not None) and _is_constant(norm.pad_mode)):
        return False
    has_sum = any(each is not None and each.dim() < 3 and _is_recorded(each) for each in operands)
    return not (_is_dynamic(operands.input) and (norm.pad or has_sum))


def _is_dynamic(tensor: Tensor) -> bool:
    """Inductor's pads, joins and sums then make several divisions of 64 bits for each element. Ours make none."""
    return Size in map(type, tensor.shape[2:])


def _is_recorded(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _pointwise(operands: Operands[Tensor], norm: Norm) -> Tensor:
    """A ReLU comes after the rounding, so that its backward pass needs only what the next step saves anyway."""
    is_relu = norm.act == "relu"
    checked = check_call(operands, operands.input.stride(), norm)
    result, _ = before_pad(operands, norm._replace(act=None) if is_relu else norm, checked)
    return _joined_and_padded(F.relu(result) if is_relu else result, operands.prefix, norm.pad, None)


def _in_its_layout(operands: Operands[Tensor], norm: Norm, keep: bool) -> tuple[Tensor, Tensor]:
    """Our operator keeps channels last only in 4 and 5 dims, and judges that by the strides of unit dims too."""
    x, residual = operands.input, operands.residual
    if expected(x.stride(1)) != 1 or expected(x.shape[1]) == 1:
        return normalize(operands, norm, keep)
    if x.dim() == 3:
        images = Operands._make(each if each is None or each.dim() < 3 else each.unsqueeze(3) for each in operands)
        modes = f"constant,{norm.pad_mode}" if "," in norm.pad_mode else norm.pad_mode
        result, table = _in_its_layout(images, norm._replace(pad=norm.pad and (0, 0, *norm.pad), pad_mode=modes), keep)
        return result.squeeze(3), table
    strides = channels_last_strides(x.shape)
    x = laid_out(x, strides) if suggested_order(*expected_layout(x)) == row_major(x.dim()) else x
    if residual is not None and expected(residual.stride(1)) != 1:
        residual = laid_out(residual, strides)
    return normalize(operands._replace(input=x, residual=residual), norm, keep)


def _with_gradient_alike(tracer: GraphTracer, tensor: Tensor) -> Tensor:
    """One gradient in another layout would slow down each step before it. Inductor mostly rearranges it for nothing."""
    order = outermost_first(tensor.shape, tensor.stride())
    return tracer.add(operators.GRADIENT_IN_ORDER, tensor, order) if tensor.requires_grad else tensor


@_lowers(with_gradient_in_its_layout)
def _filters(tracer: GraphTracer, weight: Tensor) -> Tensor:
    """Autograd rearranges a small gradient in no time. Inductor would compile a kernel for each shape."""
    return _with_gradient_alike(tracer, weight) if weight.nbytes >= sizes.LEAST_FILTER_BYTES else weight


@_lowers(torch.convolution)
def _convolution(tracer: GraphTracer, x: Tensor, weight: Any, *options: Any) -> Tensor:
    """Our copy of filters is one kernel for all shapes. It takes the host longer, which a long convolution hides."""
    products = expected_count((x.shape[0], *x.shape[2:], *weight.shape))
    is_copied = x.dim() > 3 and expected(x.stride(1)) == 1 < min(expected(weight.stride(1)), expected(weight.shape[1]))
    if is_copied and weight.node.op == "placeholder" and products >= sizes.LEAST_SAVED_PRODUCTS:
        weight = pad(weight, (), memory_format=channels_last_format(x.dim()))
    result = tracer.add(torch.convolution, x, weight, *options)
    if result.requires_grad and _is_dynamic(x):  # Inductor's backward pass would fix the sizes, in torch 2.13 to 2.16.
        call_as_in_eager(result.node)
    return result


@_lowers(convolve_pairs)
def _pairs(tracer: GraphTracer, *args: Any) -> Tensor:
    return _with_gradient_alike(tracer, tracer.add(operators.PAIRS, *args))


@_lowers(F.max_pool2d)
@_lowers(torch.max_pool2d)
def _max_pool(
    tracer: GraphTracer,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """With dynamic sizes, Inductor's backward pass of windows that overlap takes three times as long as torch's."""
    steps = kernel_size, stride or kernel_size, padding, dilation
    window, stride, *others = (as_ints(each, 2) for each in steps)
    overlaps = any(expected(taps) > expected(step) for taps, step in zip(window, stride, strict=True))
    if overlaps and x.dim() == 4 and expected(x.stride(1)) == 1 and _is_dynamic(x) and _is_recorded(x):
        return tracer.add(operators.MAX_POOL, x, window, stride, *others, ceil_mode)[0]
    return tracer.add(torch.max_pool2d, x, window, stride, *others, ceil_mode)


@_lowers(saving_less)
def _saving(tracer: GraphTracer, result: Tensor, input: Tensor, needs_elements: bool) -> Tensor:
    """The compiler decides what is saved."""
    return _with_gradient_alike(tracer, result)


@_lowers(PAD)
def _pad(
    tracer: GraphTracer, x: Tensor, widths: Any, modes: str, value: Any, prefix: Any, dim: int, layout: Any
) -> Tensor:
    if _is_constant(modes) and layout is None:
        return _joined_and_padded(x, prefix, widths, value)
    return tracer.add(PAD, x, widths, modes, value, prefix, dim, layout)


@_lowers(torch.cat)
def _cat(tracer: GraphTracer, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(parts) == 2 and parts[0].dim() > 3 and _is_dynamic(parts[1]) and any(map(_is_recorded, parts)):
        return tracer.add(PAD, parts[1], (), "constant", None, parts[0], dim)
    return tracer.add(torch.cat, parts, dim)


def _is_constant(modes: str) -> bool:
    return set(modes.split(",")) == {"constant"}


def _joined_and_padded(x: Tensor, prefix: Tensor | None, widths: Sequence[int], value: float | None) -> Tensor:
    x = x if prefix is None else torch.cat([prefix, x], 2)
    return torch.constant_pad_nd(x, widths, 0.0 if value is None else value) if widths else x


@_lowers(grouped_product)
def _grouped_product(tracer: GraphTracer, x: Tensor, weight: Tensor) -> Tensor:
    groups, filters, channels = weight.shape
    products = torch.bmm(x.reshape(math.prod(x.shape[:-1]), groups, channels).transpose(0, 1), weight.transpose(1, 2))
    return products.transpose(0, 1).reshape(*x.shape[:-1], groups * filters)


def _as(target: Any) -> Lowering:
    return lambda tracer, *args: tracer.add(target, *args)


LOWERINGS |= {
    Tensor.view: _as(Tensor.reshape),
    attend: _as(operators.ATTEND),
    convolve_depthwise: _as(operators.DEPTHWISE),
    in_parts: _as(operators.IN_PARTS),
}

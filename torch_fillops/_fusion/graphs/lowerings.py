"""What stands in a graph for each call that the rules make below the dispatcher, and which of them Inductor gets.

Inductor writes pointwise steps and constant pads as fast as we do, and fuses them with their neighbours. Statistics and
the other pads stay ours.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._norms.call import Norm, Operands, Running, check_call
from ..._norms.fallback import before_pad, update_running
from ..._norms.operators import normalize
from ..._pad.operators import PAD
from ...geometry.integers import row_major, suggested_order
from ...geometry.norm import NO_NORM
from ..convolutions.depthwise import convolve_depthwise
from ..convolutions.frames import in_parts
from ..convolutions.layouts import grouped_product
from ..symbolic import expected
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

    def apply(self, table: Tensor | None = None) -> None:
        if table is None:
            _, table = normalize(self.operands, self.norm, keep=True)
        update_running(self.running, table, self.operands.input)


@_lowers(measuring_pass)
def _measure(tracer: GraphTracer, norm: Norm, momentum: float, x: Any, added: Any, mean: Any, var: Any) -> Tensor:
    table = x.new_empty(0)
    if mean is not None:
        tracer.updates[table.node] = Update(Running(mean, var, momentum), Operands(x, input_bias=added), norm)
    return table


@_lowers(fused_pass)
def _pass(tracer: GraphTracer, norm: Norm, table: Any, out: None, *tensors: Any) -> Tensor:
    operands: Operands[Tensor] = Operands._make(tensors)
    if (norm.kind == NO_NORM or operands.mean is not None) and _is_constant(norm.pad_mode):
        return _pointwise(operands, norm)
    update = None if table is None else tracer.updates.pop(table.node, None)
    result, table = _in_its_layout(operands, norm, keep=update is not None)
    if update:
        update.apply(table)
    return _with_gradient_alike(tracer, result)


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
    strides, layout = channels_last_strides(x.shape), ([*map(expected, each)] for each in (x.shape, x.stride()))
    x = laid_out(x, strides) if suggested_order(*layout) == row_major(x.dim()) else x
    if residual is not None and expected(residual.stride(1)) != 1:
        residual = laid_out(residual, strides)
    return normalize(operands._replace(input=x, residual=residual), norm, keep)


@_lowers(with_gradient_in_its_layout)
def _with_gradient_alike(tracer: GraphTracer, tensor: Tensor) -> Tensor:
    """One gradient in another layout would slow down each step before it. Inductor mostly rearranges it for nothing."""
    order = outermost_first(tensor.shape, tensor.stride())
    return tracer.add(operators.GRADIENT_IN_ORDER, tensor, order) if tensor.requires_grad else tensor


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

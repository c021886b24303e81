"""The calls of the rules that no operator of torch's can stand for. Only the backend's own graphs name these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ...geometry.integers import channels_last, dense_strides
from ..convolutions.depthwise import convolve_depthwise, filter_strides
from ..convolutions.frames import in_parts
from ..values.base import arranged, channels_last_strides
from ..wide_attention import attend, gradients_of_attention

_EXACT = (torch.Tag.needs_exact_strides,)


def _dense(x: Tensor) -> Tensor:
    """It has this layout already, unless the fake of some operator was wrong."""
    return arranged(x, channels_last_strides(x.shape))


def _with_channels_last(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, channels_last(len(shape))))


@custom_op("fillops_backend::depthwise", mutates_args=(), tags=_EXACT)
def _depthwise(x: Tensor, filters: Tensor, shape: list[int], stride: list[int], padding: list[int]) -> Tensor:
    x, filters = _dense(x), arranged(filters, filter_strides(filters.shape))
    return convolve_depthwise(x, filters, tuple(shape), tuple(stride), tuple(padding))


_depthwise.register_fake(lambda x, filters, shape, *_: _with_channels_last(x, shape))


@custom_op("fillops_backend::in_parts", mutates_args=(), tags=_EXACT)
def _in_parts(
    x: Tensor,
    weights: list[Tensor],
    starts: list[int],
    firsts: list[int],
    shape: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    steps = tuple(stride), tuple(padding), tuple(dilation)
    return in_parts(_dense(x), weights, starts, firsts, tuple(shape), *steps, groups)


_in_parts.register_fake(lambda x, weights, starts, firsts, shape, *_: _with_channels_last(x, shape))


@custom_op("fillops_backend::attend", mutates_args=(), tags=_EXACT)
def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    with torch.no_grad():
        return attend(queries, keys, values)


@custom_op("fillops_backend::attend_backward", mutates_args=(), tags=_EXACT)
def _attend_backward(grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return gradients_of_attention(grad, queries, keys, values)


def _save_inputs(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_attend.register_fake(lambda queries, *_: queries.new_empty(queries.shape))
_attend_backward.register_fake(lambda grad, *inputs: tuple(each.new_empty(each.shape) for each in inputs))
_attend.register_autograd(lambda ctx, grad: _attend_backward(grad, *ctx.saved_tensors), setup_context=_save_inputs)


class _GradientInOrder(torch.autograd.Function):
    """It changes nothing, but makes the gradient dense with these dims outermost first."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, order: list[int]) -> Tensor:
        ctx.order = order
        return torch.ops.aten.alias(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        dense = grad.permute(ctx.order).contiguous()
        return dense.permute([ctx.order.index(dim) for dim in range(grad.dim())]), None


# The compiler sees through it. As an operator, and not a function of ours, it leaves the graph fit for the caches.
torch.library.define("fillops_backend::gradient_in_order", "(Tensor(a) tensor, int[] order) -> Tensor(a)")
torch.library.impl("fillops_backend::gradient_in_order", "CompositeImplicitAutograd", _GradientInOrder.apply)

_OPERATORS = torch.ops.fillops_backend
GRADIENT_IN_ORDER = _OPERATORS.gradient_in_order.default
DEPTHWISE, IN_PARTS, ATTEND = _OPERATORS.depthwise.default, _OPERATORS.in_parts.default, _OPERATORS.attend.default

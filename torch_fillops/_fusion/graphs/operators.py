"""The calls of the rules that no operator of torch's can stand for. Only the backend's own graphs name these."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ...geometry.integers import channels_last, dense_strides
from ..convolutions.depthwise import convolve_depthwise, filter_strides
from ..convolutions.frames import in_parts
from ..convolutions.shrink import convolve_pairs, paired, unpaired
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


@custom_op("fillops_backend::pairs", mutates_args=(), tags=_EXACT)
def _pairs(x: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    """torch cannot simplify the symbolic sizes of these views, which would slow down all that follows them."""
    with torch.no_grad():
        return _dense(convolve_pairs(_dense(x), weight, tuple(padding)))


@_pairs.register_fake
def _(x: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    sizes = zip((*x.shape[2:-1], x.shape[-1] // 2), weight.shape[2:], padding, strict=True)
    *outer, pairs = (size + 2 * zeros - taps + 1 for size, taps, zeros in sizes)
    return _with_channels_last(x, (x.shape[0], weight.shape[0] // 2, *outer, 2 * pairs))


@custom_op("fillops_backend::pairs_backward", mutates_args=(), tags=_EXACT)
def _pairs_backward(grad: Tensor, x: Tensor, weight: Tensor, padding: list[int], wanted: list[bool]) -> list[Tensor]:
    """The gradients that are ``wanted``, of ``x`` and of the filters."""
    ones, tensors = [1] * len(padding), (paired(_dense(grad)), paired(_dense(x)), weight.to(x.dtype))
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        *tensors, None, ones, padding, ones, False, [0] * len(padding), 1, [*wanted, False]
    )
    found = [unpaired(of_x)] if wanted[0] else []
    return [*map(_dense, [*found, of_weight.to(weight.dtype)] if wanted[1] else found)]


@_pairs_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, padding: list[int], wanted: list[bool]) -> list[Tensor]:
    return [_with_channels_last(each, each.shape) for each in itertools.compress((x, weight), wanted)]


def _gradients_of_pairs(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    found = iter(_pairs_backward(grad, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[:2]))
    return tuple(next(found) if is_wanted else None for is_wanted in ctx.needs_input_grad)


@custom_op("fillops_backend::max_pool", mutates_args=(), tags=_EXACT)
def _max_pool(
    x: Tensor, window: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    """torch's kernels, for images with channels last. It also gives the indices."""
    result, indices = torch.ops.aten.max_pool2d_with_indices(_dense(x), window, stride, padding, dilation, ceil_mode)
    return _dense(result), _dense(indices)


@_max_pool.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    return tuple(_with_channels_last(each, each.shape) for each in torch.ops.aten.max_pool2d_with_indices(*args))


@custom_op("fillops_backend::max_pool_backward", mutates_args=(), tags=_EXACT)
def _max_pool_backward(
    grad: Tensor,
    indices: Tensor,
    shape: list[int],
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    unread, options = _with_channels_last(grad, shape), (window, stride, padding, dilation, ceil_mode)
    return _dense(torch.ops.aten.max_pool2d_with_indices_backward(_dense(grad), unread, *options, _dense(indices)))


def _save_indices(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.options = inputs[0].shape, *inputs[1:]


_max_pool_backward.register_fake(lambda grad, indices, shape, *_: _with_channels_last(grad, shape))
_max_pool.register_autograd(
    lambda ctx, grad, _: (_max_pool_backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * 5),
    setup_context=_save_indices,
)


@custom_op("fillops_backend::attend", mutates_args=(), tags=_EXACT)
def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    with torch.no_grad():
        return attend(queries, keys, values)


@custom_op("fillops_backend::attend_backward", mutates_args=(), tags=_EXACT)
def _attend_backward(grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return gradients_of_attention(grad, queries, keys, values)


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)))
    ctx.options = [each for each in inputs if not isinstance(each, Tensor)]


_pairs.register_autograd(_gradients_of_pairs, setup_context=_save_inputs)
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
GRADIENT_IN_ORDER, PAIRS = _OPERATORS.gradient_in_order.default, _OPERATORS.pairs.default
MAX_POOL = _OPERATORS.max_pool.default
DEPTHWISE, IN_PARTS, ATTEND = _OPERATORS.depthwise.default, _OPERATORS.in_parts.default, _OPERATORS.attend.default

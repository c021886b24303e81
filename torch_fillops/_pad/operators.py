"""The operators of ``pad`` and of its gradient. ``gather.py`` writes the result, and ``backward.py`` the gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import (
    Number,
    Scalar,
    dim_from_front,
)
from .._core.routes import Route
from .._core.storage import stored_alike
from .._core.values import check_value
from .._library.declaration import Batching, Declaration, Linear, Role
from .._library.declare import declare
from .._library.dispatch import caller
from .._library.gradients import TensorMeta, value_gradient
from ..errors import ArgumentError
from ..geometry.dims import Mapping
from ..geometry.integers import dense_strides, guard_or_false, memory_order
from ..geometry.modes import CONSTANT, parse_modes
from ..geometry.pad import (
    PadResult,
    Prefix,
    Source,
    check_pad,
    cropped_shape,
    pad_mapping,
    parse_borders,
    result_order,
    source_borders,
    unpadded_shape,
)
from . import decompositions
from .backward import filled_parts, pad_backward, pad_backward_plan, pad_backward_route
from .gather import GatherPlan, Recipe, gather, gather_route, plan_for

Format = torch.memory_format | None

VALUE_AT, PREFIX_AT = 3, 4  # Among the arguments of the operator.


def mapping_of(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    pad: tuple[int, ...],
    mode: str,
    memory_format: Format,
    prefix: Prefix | None,
    targets: tuple[int, ...] | None = None,
) -> Mapping:
    return pad_mapping(shape, strides, parse_borders(len(shape), pad, mode), memory_format, prefix, targets)


def as_prefix(prefix: Tensor | None, dim: int, input: Tensor) -> Prefix | None:
    if prefix is None:
        return None
    if prefix.dtype != input.dtype:
        raise TypeError(f"prefix must have the dtype of input, {input.dtype}, got {prefix.dtype}")
    if prefix.device != input.device:
        raise ArgumentError(f"prefix must be on the device of input, {input.device}, got {prefix.device}")
    return Prefix(dim_from_front(dim, input.dim(), "prefix_dim"), prefix.shape, prefix.stride())


def _recipe(input: Tensor, pad: Sequence[int], mode: str, prefix: Tensor | None, dim: int, layout: Format) -> Recipe:
    return mapping_of, (input.shape, input.stride(), tuple(pad), mode, layout, as_prefix(prefix, dim, input))


def _pad(
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: Scalar | None = None,
    prefix: Tensor | None = None,
    prefix_dim: int = 2,
    memory_format: Format = None,
) -> Tensor:
    if prefix is not None and prefix.dtype == input.dtype:
        input, prefix = stored_alike([input, prefix])
    recipe = _recipe(input, pad, mode, prefix, prefix_dim, memory_format)
    if value is not None and mode != "constant":
        check_pad_value(input, mode, value, readable=True)
    return gather(input, recipe, 0 if value is None else value, prefix)


def _pad_route(
    input: Tensor,
    pad: Sequence[int],
    mode: str,
    value: Number | None,
    prefix: Tensor | None,
    prefix_dim: int,
    memory_format: Format,
) -> Route | None:
    if value is not None and CONSTANT not in parse_modes(mode):  # Each call must check that its value is 0.
        return None
    recipe = _recipe(input, pad, mode, prefix, prefix_dim, memory_format)
    return gather_route(input, recipe, None if value is None else VALUE_AT, prefix, PREFIX_AT)


def _pad_plan(input: Tensor, pad: Sequence[int], mode: str, _: object, prefix: Tensor | None, *rest: Any) -> GatherPlan:
    return plan_for(input, _recipe(input, pad, mode, prefix, *rest), prefix)


def check_pad_value(input: Tensor, mode: str, value: Scalar | None, *, readable: bool) -> None:
    check_value(value, input)
    if value is None or CONSTANT in parse_modes(mode):
        return
    if isinstance(value, Tensor):  # Reading one on a GPU would stall the stream.
        unused = not value.is_cpu or (readable and bool(value != 0))
    else:
        unused = guard_or_false(value != 0)
    if unused:
        raise ArgumentError(f"value must be None or 0 when no dim is constant, got another value in mode {mode!r}")


def checked_result(
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: Scalar | None = None,
    prefix: Tensor | None = None,
    prefix_dim: int = 2,
    memory_format: Format = None,
) -> PadResult:
    """The checks of ``_pad`` that need no data."""
    check_pad_value(input, mode, value, readable=False)
    joined, borders = as_prefix(prefix, prefix_dim, input), parse_borders(input.dim(), pad, mode)
    return check_pad(input.shape, input.stride(), borders, memory_format, joined)


def _pad_fake(input: Tensor, *args: Any) -> Tensor:
    shape, order = checked_result(input, *args)
    return input.new_empty_strided(shape, dense_strides(shape, order))


def _pad_backward_fake(
    grad: Tensor, pad: Sequence[int], mode: str, prefix_dim: int = 0, prefix_size: int = 0, for_prefix: bool = False
) -> Tensor:
    borders = parse_borders(grad.dim(), pad, mode)
    borders = source_borders(unpadded_shape(grad.shape, borders), borders, Source(prefix_dim, prefix_size, for_prefix))
    shape = cropped_shape(grad.shape, borders)
    return grad.new_empty_strided(shape, dense_strides(shape, memory_order(grad.shape, grad.stride())))


def _pad_gradients(
    grad: Tensor,
    input: TensorMeta,
    pad: Sequence[int],
    mode: str,
    value: object,
    prefix: TensorMeta | None,
    prefix_dim: int,
    _: Format,
) -> list[Tensor | None]:
    if prefix is None and not isinstance(value, TensorMeta):  # The usual call, in fewer steps.
        return [source_gradient(grad, pad, mode, 0, 0)]
    joint = (0, 0) if prefix is None else (prefix_dim % grad.dim(), prefix.shape[prefix_dim])
    gradients = [source_gradient(grad, pad, mode, *joint) if input.requires_grad else None]
    gradients += value_gradient(value, lambda: filled_parts(grad, parse_borders(grad.dim(), pad, mode)))
    if prefix is not None:
        gradients.append(source_gradient(grad, pad, mode, *joint, True) if prefix.requires_grad else None)
    return gradients


def _pad_backward_gradients(
    grad: Tensor, padded: TensorMeta, pad: Sequence[int], mode: str, prefix_dim: int, prefix_size: int, for_prefix: bool
) -> list[Tensor]:
    """The pad itself, with zeros for the other source."""
    if not for_prefix and guard_or_false(prefix_size == 0):
        return [PAD(grad, pad, mode)]
    shape = list(cropped_shape(padded.shape, parse_borders(grad.dim(), pad, mode)))
    shape[prefix_dim] -= grad.shape[prefix_dim]
    zeros = padded._replace(shape=torch.Size(shape)).zeros()
    prefix, input = (grad, zeros) if for_prefix else (zeros, grad)
    return [PAD(input, pad, mode, None, prefix, prefix_dim)]


def _pad_samples(
    input: Tensor,
    pad: Sequence[int],
    mode: str,
    value: Scalar | None,
    prefix: Tensor | None,
    prefix_dim: int,
    memory_format: Format,
) -> tuple[object, ...]:
    """The samples of a ``vmap`` are dim 0. Each result is contiguous, since no format is channels-last for all."""
    parse_borders(input.dim() - 1, pad, mode)
    result_order(input.shape[1:], input.stride()[1:], memory_format)
    joint = 2 if prefix is None else 1 + dim_from_front(prefix_dim, input.dim() - 1, "prefix_dim")
    return input, pad, mode, value, prefix, joint, torch.contiguous_format


def _pad_backward_samples(
    grad: Tensor, pad: Sequence[int], mode: str, prefix_dim: int, *source: object
) -> tuple[object, ...]:
    return grad, pad, mode, prefix_dim + 1, *source


_PADS = Declaration(
    roles={"input": Role.DATA, "value": Role.VALUE, "prefix": Role.DATA},
    kernel=_pad,
    route=_pad_route,
    plan=_pad_plan,
    fake=_pad_fake,
    decomposition=decompositions.pad,
    derivative=Linear(_pad_gradients, Batching(0, _pad_samples)),
)
BORDERS = 'Tensor input, SymInt[] pad, str mode="constant"'
JOINED = "Tensor? prefix=None, int prefix_dim=2, MemoryFormat? memory_format=None"
PAD = declare(f"pad({BORDERS}, Scalar? value=None, {JOINED}) -> Tensor", _PADS)
PAD_TENSOR = declare(f"pad.Tensor({BORDERS}, Tensor? value=None, {JOINED}) -> Tensor", _PADS)
_PAD_BACKWARD = declare(
    "_pad_backward(Tensor grad, SymInt[] pad, str mode, int prefix_dim=0, SymInt prefix_size=0, bool for_prefix=False)"
    " -> Tensor",
    Declaration(
        roles={"grad": Role.DATA},
        kernel=pad_backward,
        route=pad_backward_route,
        plan=lambda grad, *args: pad_backward_plan(grad, *args) if grad.itemsize > 1 else None,
        fake=_pad_backward_fake,
        decomposition=decompositions.pad_backward,
        derivative=Linear(_pad_backward_gradients, Batching(0, _pad_backward_samples)),
    ),
)
source_gradient = caller(_PAD_BACKWARD)
"""``pad_backward``, through its operator unless nothing needs to see the call."""

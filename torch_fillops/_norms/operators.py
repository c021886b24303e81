"""``_norm`` and ``_norm_backward``: the two private operators that every norm comes down to, and their autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.autograd import advance_versions, any_requires_grad, apply_at_this_level, plain_apply
from .._compat.tensors import allocator
from .._core.routes import Arguments, Route, picker
from .._core.storage import check_writable
from .._library.declaration import Declaration, Kernel, Nonlinear, Role
from .._library.declare import declare
from .._library.dispatch import caller
from .._pad.pad import source_gradient
from ..geometry.norm import CHANNEL_KINDS
from .backward import gradients, gradients_route
from .call import TABLE_ROWS, BackwardCall, Norm, NormCall, Operands, check_call, check_updatable
from .fallback import gradients_fallback, norm_fallback, update_running
from .forward import forward, momentum_bits, prepare, tensors_of

Forward = Callable[[bool], tuple[Tensor, Tensor | None]]
"""It runs a forward pass, and returns the result and, if given True, the table of statistics."""


def norm_route(call: NormCall, args: Arguments) -> Route | None:
    """The route of a public norm. The kernel that finishes a batch norm's statistics updates the running ones."""
    operands, norm, running = call
    tensors = tensors_of(operands, running)
    pick = None if running and norm.kind != "batch" else picker(args, tensors)
    if pick is None or not (plan := prepare(tensors, norm)[0]):
        return None
    run, device, momentum = plan.run, operands.input.get_device(), momentum_bits(running)
    apply, pick_operands = plain_apply(_Normalize), picker(args, operands)
    assert pick_operands is not None

    def forward_only(addresses: Sequence[int], args: Arguments) -> Tensor:
        return run(device, pick(addresses), momentum, False)[0]

    def recorded(addresses: Sequence[int], args: Arguments) -> Tensor:
        launch = functools.partial(run, device, pick(addresses), momentum)
        return apply(*pick_operands((*args, None)), (norm, launch, []))

    route = recorded if torch.is_grad_enabled() and any_requires_grad(*operands) else forward_only
    return _updating(route, picker(args, running[:2])) if running else route


def _updating(route: Route, pick_running: Any) -> Route:
    """The route, and what the dispatcher does for the running statistics that it writes."""

    def update(addresses: Sequence[int], args: Arguments) -> Tensor:
        mean, var = updated = pick_running(args)
        if mean.is_inference() or var.is_inference():
            check_writable(mean)
            check_writable(var)
        result = route(addresses, args)
        advance_versions(updated)
        return result

    return update


def through_operator(call: NormCall) -> Tensor:
    """A norm as a graph sees it: one pure operator, and torch's own for any running statistics."""
    operands, norm, running = call
    if running:
        check_updatable(running, operands.input)
    result, table = _NORM(*operands, *norm, running is not None)
    if running:
        with torch.no_grad():
            update_running(running, table, operands.input)
    return result


class _Normalize(torch.autograd.Function):
    """It takes the operands, and then the options, a ``Forward`` and a list, in which it hands back the table.

    It saves that table, and the operands but for the prefix.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        input, weight, bias, prefix, mean, spread, shift, (norm, run, tables) = inputs
        keep = mean is None and norm.kind not in CHANNEL_KINDS
        result, table = run(keep)
        tables.append(table)
        ctx.norm, ctx.prefix_size = norm, 0 if prefix is None else prefix.shape[2]
        ctx.save_for_backward(input, weight, bias, None, mean, spread, shift, table if keep else None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *operands, table = ctx.saved_tensors
        for_input, for_weight, for_bias, for_prefix, for_mean, for_spread, for_shift, _ = ctx.needs_input_grad
        norm, for_given = ctx.norm, for_mean or for_spread or for_shift
        for_others, result, scale, offset = for_weight or for_bias or for_given, None, None, None
        if for_input or for_others:
            args = grad, table, *operands, *norm, ctx.prefix_size, for_input, for_others
            result, scale, offset = _call_backward(*args)
        result = result if for_input else None
        prefix = (
            source_gradient(grad, norm.pad, norm.pad_mode, 2, ctx.prefix_size, for_prefix=True) if for_prefix else None
        )
        if for_given and offset is not None and (spread := Operands._make(operands).spread) is not None:
            return result, None, None, prefix, -offset * spread, scale, offset if for_shift else None, None
        return result, scale if for_weight else None, offset if for_bias else None, prefix, None, None, None, None


class _ForwardCall(NamedTuple):
    operands: Operands[Tensor]
    norm: Norm
    keep: bool
    """Whether to return the table of statistics. Otherwise the second result is empty."""


def _parse_norm(*args: Any) -> _ForwardCall:
    *tensors, kind, num_groups, strided, eps, act, pad, pad_mode, dtype, keep = args
    return _ForwardCall(
        Operands._make(tensors), Norm(kind, num_groups, strided, eps, act, tuple(pad), pad_mode, dtype), keep
    )


def _parse_backward(grad: Tensor, table: Tensor | None, *args: Any) -> BackwardCall:
    *of_forward, prefix_size, for_input, for_others = args
    operands, norm, _ = _parse_norm(*of_forward, False)
    return BackwardCall(grad, table, operands, norm, prefix_size, for_input, for_others)


def _norm(call: _ForwardCall) -> tuple[Tensor, Tensor]:
    result, table = forward(*call)
    return result, _no_table(call.operands.input) if table is None else table


def _norm_route(*args: Any) -> Route | None:
    operands, norm, keep = _parse_norm(*args)
    plan, pick = prepare(tensors := tensors_of(operands, None), norm)[0], picker(args, tensors)
    if plan is None or pick is None:
        return None
    run, device = plan.run, operands.input.get_device()
    no_table = allocator(device, (0,), (1,), operands.input.dtype)

    def route(addresses: Sequence[int], args: Arguments) -> tuple[Tensor, Tensor]:
        result, table = run(device, pick(addresses), 0, keep)
        return result, no_table() if table is None else table

    return route


def _no_table(input: Tensor) -> Tensor:
    return input.new_empty(0)


def _norm_fake(call: _ForwardCall) -> tuple[Tensor, Tensor]:
    input = call.operands.input
    checked = check_call(call.operands, input.stride(), call.norm)
    table = input.new_empty((TABLE_ROWS, checked.matrices.total), dtype=checked.sums) if call.keep else _no_table(input)
    return input.new_empty_strided(checked.shape, checked.strides, dtype=call.norm.dtype), table


def _norm_recorded(below: Kernel, call: _ForwardCall) -> tuple[Tensor, Tensor]:
    operands, norm, keep = call
    tables: list[Tensor] = []
    run: Forward = lambda needed: below(*operands, *norm, keep or needed)  # noqa: E731
    result = apply_at_this_level(_Normalize, *operands, (norm, run, tables))
    return result, tables[0] if keep else _no_table(operands.input)


def _as_results(call: BackwardCall, found: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator cannot return None, so a gradient that was not asked for is empty."""
    return tuple(call.grad.new_empty(0) if tensor is None else tensor for tensor in found)


def _norm_backward_fake(call: BackwardCall) -> tuple[Tensor, ...]:
    input, weight, bias, *_ = call.operands
    checked = check_call(call.operands, input.stride(), call.norm.unpadded())
    others = [
        vector.new_empty(vector.shape) if call.for_others and vector is not None else None for vector in (weight, bias)
    ]
    if call.for_others and call.norm.eps is None:
        others = [input.new_empty(checked.matrices.total, dtype=checked.sums) for _ in range(2)]
    return _as_results(
        call, (input.new_empty_strided(input.shape, checked.strides) if call.for_input else None, *others)
    )


_CALL = (
    "Tensor input, Tensor? weight, Tensor? bias, Tensor? prefix, Tensor? mean, Tensor? spread, Tensor? shift, "
    "str kind, SymInt? num_groups, bool strided, float? eps, str? act, SymInt[] pad, str pad_mode, ScalarType dtype"
)
_ROLES = dict.fromkeys(Operands._fields, Role.DATA)
_NORM = declare(
    f"_norm({_CALL}, bool keep) -> (Tensor, Tensor)",
    Declaration(
        roles=_ROLES,
        parse=_parse_norm,
        kernel=_norm,
        route=_norm_route,
        fake=_norm_fake,
        derivative=Nonlinear(composed=lambda call: norm_fallback(*call), recorded=_norm_recorded),
    ),
)
_NORM_BACKWARD = declare(
    f"_norm_backward(Tensor grad, Tensor? table, {_CALL}, SymInt prefix_size, bool for_input, bool for_others)"
    " -> (Tensor, Tensor, Tensor)",
    Declaration(
        roles={"grad": Role.DATA, "table": Role.STATE, **_ROLES},
        parse=_parse_backward,
        kernel=lambda call: _as_results(call, gradients(call)),
        route=lambda *args: gradients_route(_parse_backward(*args), args),
        fake=_norm_backward_fake,
        derivative=Nonlinear(composed=lambda call: _as_results(call, gradients_fallback(call))),
    ),
)
_call_backward = caller(_NORM_BACKWARD)

"""The private operators that every norm comes down to: ``_norm``, and ``_norm_into`` for a call with ``out``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.autograd import apply_at_this_level
from .._compat.dispatcher import below_in_place
from .._compat.tensors import allocator
from .._core.backend import uses_kernels
from .._core.out import check_apart, check_out, check_unrecorded, overlapping
from .._core.routes import Arguments, Route, picker
from .._core.storage import check_writable
from .._library.autograd import refuse_tangents_of_out
from .._library.declaration import Declaration, Kernel, Linear, Nonlinear, Role
from .._library.declare import declare
from .autograd import Forward, Normalize
from .call import TABLE_ROWS, Norm, NormCall, Operands, check_call, check_updatable
from .fallback import norm_decomposed, norm_fallback, update_running
from .forward import forward, prepare, tensors_of
from .schemas import CALL, FIRST_CALL, FIRST_ROLES, ROLES, first_call, parse_call


def through_operator(call: NormCall) -> Tensor:
    """A norm as a graph sees it: one operator, and torch's own for any running statistics."""
    operands, norm, running, out = call
    if running:
        check_updatable(running, operands.input)
    if out is not None:
        check_call_with_out(call)
        check_apart(out, call.named_tensors(), call.may_be_out())
        if not running:
            _NORM_INTO(out, *operands, *norm)
            return out
    result, table = normalize(operands, norm, keep=running is not None)
    if running:
        with torch.no_grad():
            update_running(running, table, operands.input)
    return result if out is None else out.copy_(result)


def normalize(operands: Operands[Tensor], norm: Norm, keep: bool) -> tuple[Tensor, Tensor]:
    """``_norm``: the result, and the table of statistics if it is asked to ``keep`` that."""
    return _NORM(*_norm_arguments(operands, norm, keep))


def check_call_with_out(call: NormCall) -> None:
    """Every check of such a call but those of its running statistics and of overlaps."""
    operands, norm, _, out = call
    assert out is not None
    _check_into(_IntoCall(out, operands, norm))
    check_unrecorded(out, *operands)
    refuse_tangents_of_out([out, *operands])
    check_writable(out)


class _ForwardCall(NamedTuple):
    operands: Operands[Tensor]
    norm: Norm
    keep: bool
    """Whether to return the table of statistics. Otherwise the second result is empty."""


def _parse_norm(*args: Any) -> _ForwardCall:
    operands, norm, (keep, *later) = first_call(args)
    input_bias, scale, shift, act_arg, residual, act_number = [*later, *[None] * 6][:6]
    operands = operands._replace(input_bias=input_bias, scale=scale, shift=shift, act_arg=act_arg, residual=residual)
    return _ForwardCall(operands, norm._replace(act_number=act_number), keep)


def _norm(call: _ForwardCall) -> tuple[Tensor, Tensor]:
    result, table = forward(*call)
    return result, _no_table(call.operands.input) if table is None else table


def _norm_route(*args: Any) -> Route | None:
    operands, norm, keep = _parse_norm(*args)
    plan, pick = prepare(tensors := tensors_of(operands), norm)[0], picker(args, tensors)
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
    run: Forward = lambda needed: below(*_norm_arguments(operands, norm, keep or needed))  # noqa: E731
    result = apply_at_this_level(Normalize, *operands, (norm, run, tables))
    return result, tables[0] if keep else _no_table(operands.input)


def _norm_arguments(operands: Operands[Tensor], norm: Norm, keep: bool) -> tuple[object, ...]:
    input, weight, bias, *steps, prefix, mean, spread, offset = operands
    return input, weight, bias, prefix, mean, spread, offset, *norm[:-1], keep, *steps, norm.act_number


class _IntoCall(NamedTuple):
    out: Tensor
    operands: Operands[Tensor]
    norm: Norm


def _check_into(call: _IntoCall) -> None:
    out, operands, norm = call
    shape = check_call(operands, operands.input.stride(), norm).shape
    check_out(out, out.stride(), shape, norm.dtype, operands.input.device)


def _norm_into(call: _IntoCall) -> None:
    """It takes any overlap, since a compiler may have made one by removing a copy."""
    out, operands, norm = call
    tensors, public = tensors_of(operands, out=out), NormCall(operands, norm)
    is_plain = uses_kernels(out) and not any(tensor is not None and tensor.is_neg() for tensor in tensors)
    if is_plain and not overlapping(out, public.named_tensors(), public.may_be_out()):
        plan, addresses = prepare(tensors, norm)
        if plan:
            plan.run_into(out.data_ptr(), out.get_device(), addresses, momentum=0, keep=False)
            return
    with below_in_place():  # The caller advances the version.
        _into_by_copies(call)


def _into_by_copies(call: _IntoCall) -> None:
    _check_into(call)
    call.out.copy_(normalize(call.operands, call.norm, keep=False)[0])


# In this schema `shift` already names the offset, so the scale and the shift of the steps take longer names.
_NORM = declare(
    f"_norm({FIRST_CALL}, bool keep, Tensor? input_bias=None, Tensor? step_scale=None, Tensor? step_shift=None, "
    "Tensor? act_arg=None, Tensor? residual=None, float? act_number=None) -> (Tensor, Tensor)",
    Declaration(
        roles=FIRST_ROLES | dict.fromkeys(("input_bias", "step_scale", "step_shift", "act_arg", "residual"), Role.DATA),
        parse=_parse_norm,
        kernel=_norm,
        route=_norm_route,
        plan=lambda call: prepare(tensors_of(call.operands), call.norm)[0],
        fake=_norm_fake,
        decomposition=lambda call: norm_decomposed(*call),
        derivative=Nonlinear(composed=lambda call: norm_fallback(*call), recorded=_norm_recorded),
    ),
)
_NORM_INTO = declare(
    f"_norm_into(Tensor(a!) out, {CALL}) -> ()",
    Declaration(
        roles={"out": Role.WRITTEN, **ROLES},
        parse=lambda out, *args: _IntoCall(out, *parse_call(args)[:2]),
        kernel=_norm_into,
        fake=_check_into,
        by_copies=_into_by_copies,
        derivative=Linear(gradients=None, batching=None),
    ),
)

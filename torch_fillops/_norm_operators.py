"""The two private operators that every norm comes down to, and their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._backend import is_ordinary
from ._library import check_writable, define_nonlinear
from ._norm_backward import gradients
from ._norm_call import TABLE_ROWS, Norm, Operands, Running, check_call, check_running
from ._norm_forward import forward
from ._norm_with_torch import check_storages, gradients_with_torch, norm_with_torch, update_running
from ._pad import source_gradient
from ._roles import has_dtensor
from .geometry.norm import CHANNEL_KINDS
from .kernels import internals

Normalize = Callable[[Operands, Norm, Running | None], Tensor]
_OPERANDS, _OPTIONS = len(Operands._fields), len(Norm._fields)


def can_run_directly(*tensors: Any) -> bool:
    """Whether a call with these tensors or Nones needs nothing from the dispatcher."""
    if not internals.thread_is_plain():
        return False
    for tensor in tensors:  # noqa: SIM110 (A generator takes longer.)
        if tensor is not None and not is_ordinary(tensor, True):
            return False
    return True


def directly(operands: Operands, norm: Norm, running: Running | None = None) -> Tensor:
    """A norm without the dispatcher. The kernel that finishes a batch norm's statistics updates the running ones."""
    if running and norm.kind != "batch":
        return through_operator(operands, norm, running)
    return run_recorded(operands, norm, running, lambda keep: forward(operands, norm, keep, running))


def run_recorded(
    operands: Sequence[Any], norm: Norm, running: Sequence[Any] | None, run: Callable[[bool], tuple[Tensor, Any]]
) -> Tensor:
    """``run(keep)`` the forward pass, and do what the dispatcher would around it."""
    if running:
        check_writable(running[0])
        check_writable(running[1])
    if torch.is_grad_enabled() and internals.any_requires_grad(*operands):
        result = internals.apply_at_this_level(_Normalize, *operands, (norm, run, []))
    else:
        result = run(False)[0]
    if running:
        internals.advance_versions(running[:2])
    return result


def through_operator(operands: Operands, norm: Norm, running: Running | None = None) -> Tensor:
    """A norm as a graph sees it: one pure operator, and torch's own for any running statistics."""
    if running:
        check_running(running[:2], [vector.stride() for vector in running[:2]], operands.input)
        check_writable(running.mean)
        check_writable(running.var)
        check_storages(*(t for t in running[:2] if type(t) is Tensor and not internals.is_transformed(t)))
    if has_dtensor([*operands, *(running or ())]):
        from ._dtensor.norms import normalize

        return normalize(operands, norm, running)
    result, table = _NORM(*operands, *norm, running is not None)
    if running and operands.input.numel():
        with torch.no_grad():
            update_running(running, table, operands.input.numel() // table.shape[1])
    return result


class _Normalize(torch.autograd.Function):
    """It saves the operands but the prefix, and the table, which it also hands back in a list."""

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
        part = (ctx.prefix_size, for_input, for_weight or for_bias or for_given)
        if not (for_input or part[2]):
            result, scale, offset = None, None, None
        elif not torch.is_grad_enabled() and can_run_directly(grad, *operands) and internals.has_plain_keys(grad):
            result, scale, offset = gradients(grad, Operands(*operands), table, norm, *part)
        else:
            result, scale, offset = _NORM_BACKWARD(grad, table, *operands, *norm, *part)
        result = result if for_input else None
        prefix = source_gradient(grad, norm.pad, norm.pad_mode, 2, ctx.prefix_size, True) if for_prefix else None
        if for_given and offset is not None:
            return result, None, None, prefix, -offset * operands[5], scale, offset if for_shift else None, None
        return result, scale if for_weight else None, offset if for_bias else None, prefix, None, None, None, None


def _unpack(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Operands, options and the remaining arguments."""
    norm = Norm(*args[_OPERANDS : _OPERANDS + _OPTIONS])
    return Operands(*args[:_OPERANDS]), norm._replace(pad=tuple(norm.pad)), *args[_OPERANDS + _OPTIONS :]


def _norm(*args: Any) -> tuple[Tensor, Tensor]:
    operands, norm, keep = _unpack(args)
    result, table = forward(operands, norm, keep)
    return result, _no_table(operands.input) if table is None else table


def _no_table(input: Tensor) -> Tensor:
    return input.new_empty(0)


def _norm_fake(*args: Any) -> tuple[Tensor, Tensor]:
    operands, norm, keep = _unpack(args)
    input = operands.input
    checked = check_call(operands, input.stride(), norm)
    table = input.new_empty((TABLE_ROWS, checked.matrices.total), dtype=checked.sums) if keep else _no_table(input)
    return input.new_empty_strided(checked.shape, checked.strides, dtype=norm.dtype), table


def _norm_recorded(below: Callable[..., Any], *args: Any) -> tuple[Tensor, Tensor]:
    operands, norm, keep = _unpack(args)
    tables: list[Tensor] = []
    call = (norm, lambda needed: below(*args[:-1], keep or needed), tables)
    result = internals.apply_at_this_level(_Normalize, *operands, call)
    return result, tables[0] if keep else _no_table(operands.input)


def _as_results(grad: Tensor, found: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    return tuple(grad.new_empty(0) if tensor is None else tensor for tensor in found)


def _norm_backward(grad: Tensor, table: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    operands, *others = _unpack(args)
    return _as_results(grad, gradients(grad, operands, table, *others))


def _norm_backward_composed(grad: Tensor, table: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    return _as_results(grad, gradients_with_torch(grad, *_unpack(args)))


def _norm_backward_fake(grad: Tensor, table: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    operands, norm, _, for_input, for_others = _unpack(args)
    input, weight, bias, *_ = operands
    checked = check_call(operands, input.stride(), norm._replace(pad=(), pad_mode="constant"))
    others = [
        vector.new_empty(vector.shape) if for_others and vector is not None else None for vector in (weight, bias)
    ]
    if for_others and norm.eps is None:
        others = [input.new_empty(checked.matrices.total, dtype=checked.sums) for _ in range(2)]
    return _as_results(grad, (input.new_empty_strided(input.shape, checked.strides) if for_input else None, *others))


_CALL = (
    "Tensor input, Tensor? weight, Tensor? bias, Tensor? prefix, Tensor? mean, Tensor? spread, Tensor? shift, "
    "str kind, SymInt? num_groups, bool strided, float? eps, str? act, SymInt[] pad, str pad_mode, ScalarType dtype"
)
_NORM = define_nonlinear(
    f"_norm({_CALL}, bool keep) -> (Tensor, Tensor)",
    _norm,
    _norm_fake,
    lambda *args: norm_with_torch(*_unpack(args)),
    _norm_recorded,
)
_NORM_BACKWARD = define_nonlinear(
    f"_norm_backward(Tensor grad, Tensor? table, {_CALL}, SymInt prefix_size, bool for_input, bool for_others)"
    " -> (Tensor, Tensor, Tensor)",
    _norm_backward,
    _norm_backward_fake,
    _norm_backward_composed,
    None,
)

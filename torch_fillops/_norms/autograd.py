"""The autograd of the norms, and the private operators of their backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.subclasses import is_of_checkpoint, saving_hook
from .._core.cache import cached
from .._library.declaration import Composite, Declaration, Nonlinear, Role
from .._library.declare import declare
from .._library.dispatch import caller
from .._pad.operators import source_gradient
from ..geometry.integers import dense_strides
from ..geometry.norm import CHANNEL_KINDS, NO_NORM
from ..kernels.norm.backward_records import Slot
from .backward import gradients, gradients_plans, gradients_route
from .call import BackwardCall, Norm, Operands, check_call, gradient_order, operand_in, slots_in
from .fallback import gradients_fallback
from .schemas import CALL, FIRST_CALL, FIRST_ROLES, ROLES, first_call, parse_call

Forward = Callable[[bool], tuple[Tensor, Tensor | None]]
"""It runs a forward pass, and returns the result and, if given True, the table of statistics."""

_WITHOUT_TABLE = (*CHANNEL_KINDS, NO_NORM)
_PREFIX = int(Slot.PREFIX)


class Normalize(torch.autograd.Function):
    """It takes the operands, and then the options, a ``Forward`` and a list, in which it hands back the table.

    It saves that table and the operands. It leaves out the prefix, and any term of a plain sum, whose gradient is the
    result's. In a checkpoint it holds the vectors itself, since the hooks take as long for each as a launch does.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, added, scale, shift, arg, residual, prefix, mean, spread, offset, (norm, run, tables) = inputs
        keep = mean is None and norm.kind not in _WITHOUT_TABLE
        result, table = run(keep)
        tables.append(table)
        ctx.norm, ctx.prefix_size, ctx.terms = norm, 0 if prefix is None else prefix.shape[2], ()
        if norm.act is None and not norm.pad and prefix is None:
            residual, ctx.terms = None, _RESIDUAL_ALONE
            if scale is None and norm.kind == NO_NORM:
                x, ctx.terms = None, _BOTH_TERMS
        ctx.vectors = None
        if is_of_checkpoint(saving_hook()):
            ctx.vectors, weight, bias, added = (weight, bias, added), None, None, None
        saved = (x, weight, bias, added, scale, shift, arg, residual, None, mean, spread, offset)
        ctx.save_for_backward(*saved, table if keep else None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, *operands, table), needs, norm = ctx.saved_tensors, ctx.needs_input_grad, ctx.norm
        if ctx.vectors:
            operands[:3] = ctx.vectors
        found: list[Tensor | None] = [None] * len(needs)
        wanted, slots, passed = _wanted(needs, ctx.terms)
        if wanted:
            args = grad, table, grad if input is None else input, *operands, *norm, ctx.prefix_size, wanted
            for slot, gradient in zip(slots, _call_backward(*args), strict=True):
                found[slot] = gradient
        for slot in passed:
            found[slot] = grad
        if needs[_PREFIX]:
            found[_PREFIX] = source_gradient(grad, norm.pad, norm.pad_mode, 2, ctx.prefix_size, for_prefix=True)
        return tuple(found)


class Rectify(torch.autograd.Function):
    """``relu(input + input_bias + residual)``. Like torch's ReLU, it saves only its result, which shows the gate.

    It takes those three, the options and a ``Forward``.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, added: Tensor | None, residual: Tensor | None, norm: Norm, run: Forward
    ) -> Tensor:
        ctx.norm, ctx.bias = norm, None if added is None else (added.shape, added.dtype)
        ctx.save_for_backward(result := run(False)[0])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (result,), (for_input, for_bias, for_residual, *_) = ctx.saved_tensors, ctx.needs_input_grad
        operands = Operands(result, input_bias=result.new_zeros(ctx.bias[0], dtype=ctx.bias[1]) if for_bias else None)
        wanted = (for_input or for_residual) << Slot.INPUT | for_bias << Slot.INPUT_BIAS
        found = _call_backward(grad, None, *operands, *ctx.norm, 0, wanted)
        return (
            found[0] if for_input else None,
            found[-1] if for_bias else None,
            found[0] if for_residual else None,
            None,
            None,
        )


_RESIDUAL_ALONE, _BOTH_TERMS = (Slot.RESIDUAL,), (Slot.INPUT, Slot.RESIDUAL)


@cached()
def _wanted(needs: tuple[bool, ...], terms: tuple[Slot, ...]) -> tuple[int, tuple[Slot, ...], tuple[Slot, ...]]:
    """The gradients that take a kernel, as a set and as slots. Then those that are the result's."""
    wanted = sum(1 << slot for slot, is_needed in enumerate(needs) if is_needed and slot not in (_PREFIX, *terms))
    return wanted, slots_in(wanted), tuple(slot for slot in terms if needs[slot])


def _parse_backward(grad: Tensor, table: Tensor | None, *args: Any) -> BackwardCall:
    operands, norm, (prefix_size, wanted) = parse_call(args)
    return BackwardCall(grad, table, operands, norm, prefix_size, wanted)


def _backward_fake(call: BackwardCall) -> list[Tensor]:
    input = call.operands.input
    check_call(call.operands, input.stride(), call.norm.unpadded())
    operands = (operand_in(call.operands, slot) for slot in slots_in(call.wanted))
    return [
        t.new_empty_strided(t.shape, dense_strides(t.shape, gradient_order(t, input.shape, input.stride())))
        for t in operands
    ]


def _norm_backward(grad: Tensor, table: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    """The gradients of the input, the weight and the bias, for programs that were stored with this operator.

    Where ``inv_std`` is given, it and the offset take the last two places. One that is not asked for is empty.
    """
    operands, norm, (prefix_size, for_input, for_others) = first_call(args)
    others = (Slot.WEIGHT, Slot.BIAS)
    if norm.eps is None and operands.spread is not None:
        others, dtype = (Slot.SPREAD, Slot.OFFSET), check_call(operands, operands.input.stride(), norm.unpadded()).sums
        spread = operands.spread.to(dtype)
        offset = torch.zeros_like(spread) if operands.offset is None else operands.offset.to(dtype)
        operands = operands._replace(spread=spread, offset=offset)
    slots = [Slot.INPUT] * for_input + [slot for slot in others if for_others and operands[slot] is not None]
    found = _STEPS_BACKWARD(grad, table, *operands, *norm, prefix_size, sum(1 << slot for slot in slots))
    return tuple(found[slots.index(slot)] if slot in slots else grad.new_empty(0) for slot in (Slot.INPUT, *others))


_OF_BACKWARD = {"grad": Role.DATA, "table": Role.STATE}
_STEPS_BACKWARD = declare(
    f"_steps_backward(Tensor grad, Tensor? table, {CALL}, SymInt prefix_size, int wanted) -> Tensor[]",
    Declaration(
        roles=_OF_BACKWARD | ROLES,
        parse=_parse_backward,
        kernel=gradients,
        route=lambda *args: gradients_route(_parse_backward(*args), args),
        plan=gradients_plans,
        fake=_backward_fake,
        derivative=Nonlinear(composed=gradients_fallback),
    ),
)
_call_backward = caller(_STEPS_BACKWARD)
declare(
    f"_norm_backward(Tensor grad, Tensor? table, {FIRST_CALL}, SymInt prefix_size, bool for_input, bool for_others)"
    " -> (Tensor, Tensor, Tensor)",
    Declaration(roles=_OF_BACKWARD | FIRST_ROLES, kernel=_norm_backward, derivative=Composite()),
)

"""Derivatives in both modes, at each level of ``torch.func`` too.

Every operator here is linear in its data and its value. So its tangent is the operator itself, run on the tangents,
and each has only to say what its gradients are.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._gradients import Like
from ._roles import Role, Signature, tensors_in
from .kernels import internals

Gradients = Callable[..., Sequence[Tensor | None]]
"""From the result's gradient and the operator's arguments to a gradient for each data tensor and tensor value.

Those arguments come as a ``Like``. Index tensors come as they are.
"""


class Call(NamedTuple):
    """What an operator's derivatives need to know of it."""

    op: Any
    signature: Signature
    gradients: Gradients | None
    """None where autograd does not follow the operator."""


def has_tangent(args: Sequence[Any]) -> bool:
    if not internals.may_be_in_forward_mode():
        return False
    found: list[bool] = []
    internals.apply_at_this_level(_TangentProbe, found, *tensors_in(args))
    if found and internals.called_by_inductor():
        raise NotImplementedError(
            "forward-mode differentiation cannot pass a dual tensor into a compiled function: use torch.func.jvp"
        )
    return bool(found)


class _TangentProbe(torch.autograd.Function):
    """``unpack_dual`` needs to know the level, and leaves a view in any graph that is being traced."""

    @staticmethod
    def forward(ctx: Any, found: list[bool], *tensors: Tensor) -> None:
        ctx.found = found
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        ctx.found.append(True)


def differentiate(call: Call, run: Callable[[], Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    """``run`` the operator below autograd, and record its derivatives. Refusals come before any write."""
    signature, described = call.signature, call.signature.complete(args)
    linear: list[Tensor] = []
    for at in signature.linear_at:
        described[at] = _describe(described[at], linear)
    indices = None
    if signature.indices_at is not None:  # Only saved tensors are checked for changes, and freed after their use.
        indices, described[signature.indices_at] = described[signature.indices_at], None
        # Autograd cannot save an inference tensor, and would say so only after a write.
        indices = indices.clone() if indices.is_inference() else indices
    if signature.in_place:
        _check_write(call, args[0], linear)
    if internals.under_torch_func():
        run = _in_present_modes(run)
    result = internals.apply_at_this_level(_Linear, *linear, (call, run, described, options, indices))
    return None if signature.in_place else result


def refuse_gradients() -> None:
    raise RuntimeError(
        "tensors and values in a list or plan must not require grad in grad mode: use torch.no_grad(), or fill_"
    )


def refuse_tangents() -> None:
    raise NotImplementedError("lists and plans do not support forward-mode differentiation: use fill_")


def _check_write(call: Call, written: Tensor | list[Tensor], linear: list[Tensor]) -> None:
    """Refuse a write that autograd cannot record. It would do so itself, but only after the write."""
    records = torch.is_grad_enabled() and internals.any_requires_grad(linear)
    if call.gradients is None or (isinstance(written, list) and len(written) != 1):
        refuse_gradients() if records else refuse_tangents()
    if not records:
        return
    input, *values = linear
    if call.signature.indices_at is not None and internals.any_requires_grad(values):
        raise RuntimeError("value must not require grad in a fill of regions, tails or blocks: detach it")
    base = internals.view_base(input)
    if input.requires_grad and (input if base is None else base).is_leaf:
        raise RuntimeError("input is a leaf that requires grad, or a view of one: fill it under torch.no_grad()")
    if base is not None and internals.autograd_forbids_write(input):
        raise RuntimeError(
            "input is a view that autograd cannot change in place (one of several outputs, or made under no_grad): "
            "take it again by indexing, or clone it"
        )


def _in_present_modes(run: Callable[[], Any]) -> Callable[[], Any]:
    """A ``Function`` turns both modes off, which would hide the call from the outer levels of ``torch.func``."""
    gradients, tangents = torch.is_grad_enabled(), internals.tangents_are_on()

    def run_in_modes() -> Any:
        with torch.set_grad_enabled(gradients), internals.set_tangents(tangents):
            return run()

    return run_in_modes


def _describe(arg: Any, tensors: list[Tensor]) -> Any:
    """The argument with a ``Like`` for each tensor, which goes to ``tensors``."""
    if type(arg) is list:
        return [_describe(item, tensors) for item in arg]
    if arg is None or not isinstance(arg, Tensor):
        return arg
    tensors.append(arg)
    return Like(arg.shape, arg.dtype, arg.device, arg.requires_grad)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.call, run, ctx.args, ctx.options, indices = inputs[-1]
        result = run()
        if indices is not None:
            ctx.save_for_backward(indices)
            ctx.save_for_forward(indices)
        ctx.set_materialize_grads(False)
        if ctx.call.signature.in_place:
            result = inputs[0]
            ctx.mark_dirty(result)
        ctx.is_inexact = result.is_floating_point() or result.is_complex()
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        return *ctx.call.gradients(grad, *_arguments(ctx), **ctx.options), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        if not ctx.is_inexact:
            return None
        remaining, in_place = iter(tangents), ctx.call.signature.in_place
        known = next(tangent for tangent in tangents if tangent is not None)

        def tangent_of(arg: Any, role: Role) -> Any:
            if role not in (Role.DATA, Role.VALUE) or arg is None:
                return arg
            if isinstance(arg, list):
                return [tangent_of(item, role) for item in arg]
            if not isinstance(arg, Like):
                return 0
            if (tangent := next(remaining)) is not None:
                return tangent
            if in_place and role == Role.DATA:  # Made from a tangent, so that it is batched as that one is.
                return known.new_zeros(arg.shape, dtype=arg.dtype, device=arg.device)
            return arg.zeros()

        args = list(map(tangent_of, _arguments(ctx), ctx.call.signature.roles))
        with internals.set_tangents(True):  # For the outer levels of `torch.func`.
            result = ctx.call.op(*args, **ctx.options)
        return next(tensors_in(args)) if in_place else result


def _arguments(ctx: Any) -> list[Any]:
    at = ctx.call.signature.indices_at
    return ctx.args if at is None else [*ctx.args[:at], *ctx.saved_tensors, *ctx.args[at + 1 :]]

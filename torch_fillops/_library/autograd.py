"""The derivatives of ``Linear`` operators, in both modes and at each level of ``torch.func``.

One ``autograd.Function`` serves them all. The tangent is the operator itself, run on the tangents, and the gradients
are those of its declaration.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.autograd import (
    any_requires_grad,
    apply_at_this_level,
    autograd_forbids_write,
    may_be_in_forward_mode,
    plain_apply,
    set_tangents,
    tangents_are_on,
    under_torch_func,
    view_base,
)
from .._compat.compiler import called_by_inductor
from .._core.arguments import tensors_in
from .._core.routes import Arguments, Route
from .declaration import Linear, Operator, Role
from .gradients import TensorMeta

_record = tuple.__new__  # A named tuple's own constructor is a Python function, and takes twice as long.


class _Call(NamedTuple):
    """One call of an operator, as ``_Linear`` takes it after the tensors that get gradients."""

    operator: Operator
    run: Callable[[], object]
    described: list[object]
    """The arguments, with a ``TensorMeta`` for each of those tensors, and None for the indices."""
    options: dict[str, object]
    indices: Tensor | None


def has_tangent(args: Sequence[object]) -> bool:
    if not may_be_in_forward_mode():
        return False
    found: list[bool] = []
    apply_at_this_level(_TangentProbe, found, *tensors_in(args))
    if found and called_by_inductor():
        raise NotImplementedError(
            "forward-mode differentiation cannot pass a dual tensor into a compiled function: use torch.func.jvp"
        )
    return bool(found)


class _TangentProbe(torch.autograd.Function):
    """A probe for tangents. ``unpack_dual`` would need to know the level, and would leave a view in a traced graph."""

    @staticmethod
    def forward(ctx: Any, found: list[bool], *tensors: Tensor) -> None:
        ctx.found = found
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        ctx.found.append(True)


def differentiate(
    operator: Operator, run: Callable[[], object], args: Sequence[object], options: dict[str, object]
) -> object:
    """``run`` the operator below autograd, and record its derivatives. Refusals come before any write."""
    described = operator.complete(args)
    linear: list[Tensor] = []
    for at in operator.linear_at:
        if described[at] is not None:
            described[at] = _describe(described[at], linear)
    indices = None
    if operator.indices_at is not None:  # Only saved tensors are checked for changes, and freed after their use.
        indices, described[operator.indices_at] = described[operator.indices_at], None
        # Autograd cannot save an inference tensor, and would say so only after a write.
        indices = indices.clone() if indices.is_inference() else indices
    if operator.in_place:
        _check_write(operator, described[0], linear)
    if under_torch_func():
        run = _in_present_modes(run)
    result = apply_at_this_level(_Linear, *linear, _record(_Call, (operator, run, described, options, indices)))
    return None if operator.in_place else result


def recorded_route(operator: Operator, args: Arguments, route: Route) -> Route:
    """``differentiate`` for the route of a pure operator without indices. It describes the arguments only once."""
    count, apply, derivative = len(operator.roles), plain_apply(_Routed), operator.declaration.derivative
    assert isinstance(derivative, Linear)
    assert derivative.gradients is not None
    described = [_describe(arg, []) for arg in args[:count]]
    options = {parameter.name: arg for parameter, arg in zip(operator.parameters[count:], args[count:], strict=True)}
    gradients, linear_at = derivative.gradients, [at for at in operator.linear_at if isinstance(args[at], Tensor)]

    def backward(grad: Tensor) -> Sequence[Tensor | None]:
        return gradients(grad, *described, **options)

    if linear_at == [0]:
        return lambda addresses, args: apply((route, addresses, args, backward), args[0])
    return lambda addresses, args: apply((route, addresses, args, backward), *[args[at] for at in linear_at])


class _Routed(torch.autograd.Function):
    """``_Linear`` without forward mode, which takes no route. Each Python step shows in the time of a small call."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        route, addresses, args, ctx.gradients = call
        ctx.set_materialize_grads(False)
        return route(addresses, args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * len(ctx.needs_input_grad) if grad is None else (None, *ctx.gradients(grad))


def refuse_gradients() -> None:
    raise RuntimeError(
        "tensors and values in a list or plan must not require grad in grad mode: use torch.no_grad(), or fill_"
    )


def refuse_tangents() -> None:
    raise NotImplementedError("lists and plans do not support forward-mode differentiation: use fill_")


def refuse_tangents_of_out(args: Sequence[object]) -> None:
    if has_tangent(args):
        raise NotImplementedError("out does not support forward-mode differentiation: leave it out")


def _check_write(operator: Operator, written: TensorMeta | list[TensorMeta], linear: list[Tensor]) -> None:
    """Refuse a write that autograd cannot record. It would do so itself, but only after the write."""
    records = torch.is_grad_enabled() and any_requires_grad(linear)
    derivative = operator.declaration.derivative
    assert isinstance(derivative, Linear)
    if derivative.gradients is None or (isinstance(written, list) and len(written) != 1):
        refuse_gradients() if records else refuse_tangents()
    if not records:
        return
    input, *values = linear
    if operator.indices_at is not None and any_requires_grad(values):
        raise RuntimeError("value must not require grad in a fill of regions, tails or blocks: detach it")
    base = view_base(input)
    if input.requires_grad and (input if base is None else base).is_leaf:
        raise RuntimeError("input is a leaf that requires grad, or a view of one: fill it under torch.no_grad()")
    if base is not None and autograd_forbids_write(input):
        raise RuntimeError(
            "input is a view that autograd cannot change in place (one of several outputs, or made under no_grad): "
            "take it again by indexing, or clone it"
        )


def _in_present_modes(run: Callable[[], object]) -> Callable[[], object]:
    """A ``Function`` turns both modes off, which would hide the call from the outer levels of ``torch.func``."""
    gradients, tangents = torch.is_grad_enabled(), tangents_are_on()

    def run_in_modes() -> object:
        with torch.set_grad_enabled(gradients), set_tangents(tangents):
            return run()

    return run_in_modes


def _describe(arg: object, tensors: list[Tensor]) -> object:
    """The argument with a ``TensorMeta`` for each tensor, which goes to ``tensors``."""
    if type(arg) is list:
        return [_describe(item, tensors) for item in arg]
    if not isinstance(arg, Tensor):
        return arg
    tensors.append(arg)
    return _record(TensorMeta, (arg.shape, arg.dtype, arg.device, arg.requires_grad))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.operator, run, ctx.args, ctx.options, indices = inputs[-1]
        result = run()
        if indices is not None:
            ctx.save_for_backward(indices)
            ctx.save_for_forward(indices)
        ctx.set_materialize_grads(False)
        if ctx.operator.in_place:
            result = inputs[0]
            ctx.mark_dirty(result)
        ctx.is_inexact = result.is_floating_point() or result.is_complex()
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        return *ctx.operator.declaration.derivative.gradients(grad, *_arguments(ctx), **ctx.options), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        if not ctx.is_inexact:
            return None
        remaining, in_place = iter(tangents), ctx.operator.in_place
        known = next(tangent for tangent in tangents if tangent is not None)

        def tangent_of(arg: object, role: Role | None) -> object:
            if role not in (Role.DATA, Role.WRITTEN, Role.VALUE) or arg is None:
                return arg
            if isinstance(arg, list):
                return [tangent_of(item, role) for item in arg]
            if not isinstance(arg, TensorMeta):
                return 0
            if (tangent := next(remaining)) is not None:
                return tangent
            if role is Role.WRITTEN:  # Made from a tangent, so that it is batched as that one is.
                return known.new_zeros(arg.shape, dtype=arg.dtype, device=arg.device)
            return arg.zeros()

        args = list(map(tangent_of, _arguments(ctx), ctx.operator.roles))
        with set_tangents(True):  # For the outer levels of `torch.func`.
            result = ctx.operator.op(*args, **ctx.options)
        return next(tensors_in(args)) if in_place else result


def _arguments(ctx: Any) -> list[object]:
    at = ctx.operator.indices_at
    return ctx.args if at is None else [*ctx.args[:at], *ctx.saved_tensors, *ctx.args[at + 1 :]]

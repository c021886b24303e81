"""A norm's backward pass below autograd. ``backward_planner.py`` chooses its launches."""

from collections.abc import Sequence

from torch import Tensor

from .._core.backend import uses_kernels
from .._core.routes import Arguments, Route, picker
from .._core.storage import check_storages
from .._pad.backward import pad_backward, pad_backward_plan
from ..kernels.norm.backward_records import Slot
from .backward_plan import BackwardPlan
from .backward_planner import plan_backward
from .call import BackwardCall, slots_in
from .fallback import gradients_fallback
from .layouts import check_reaches, describe


def gradients(call: BackwardCall) -> list[Tensor]:
    grad, _, operands, norm, prefix_size, _ = call
    input = operands.input
    if not (uses_kernels(input) and input.numel() and grad.numel()):
        check_storages(grad, *operands)
        return gradients_fallback(call)
    plan, addresses = _prepare(call)
    if plan is not None:
        return plan.run(input.get_device(), addresses)
    summed = pad_backward(grad, norm.pad, norm.pad_mode, 2, prefix_size)
    plan, addresses = _prepare_unpadded(call, summed)
    assert plan is not None
    is_alike = plan.gradients[:1] == ((Slot.INPUT, tuple(summed.shape), summed.stride(), summed.dtype),)
    return plan.run(input.get_device(), addresses, summed if is_alike else None)


def gradients_plans(call: BackwardCall) -> object:
    """Those that ``gradients`` runs."""
    grad, _, operands, norm, prefix_size, _ = call
    if not (operands.input.numel() and grad.numel()):
        return None
    if plan := _prepare(call)[0]:
        return plan
    of_pad = pad_backward_plan(grad, norm.pad, norm.pad_mode, 2, prefix_size)
    return of_pad, _prepare_unpadded(call, grad.new_empty_strided(of_pad.copy.shape, of_pad.copy.strides))[0]


def gradients_route(call: BackwardCall, args: Arguments) -> Route | None:
    """The route of ``_steps_backward``. ``call`` is what ``args`` ask for."""
    grad, table, operands, *_ = call
    if not (operands.input.numel() and grad.numel()):
        return None
    (plan, _), device, pick = _prepare(call), grad.get_device(), picker(args, (*operands, grad, table))
    if plan is None or pick is None:
        return None
    return lambda addresses, args: plan.run(device, pick(addresses))


def _prepare(call: BackwardCall) -> tuple[BackwardPlan | None, Sequence[int]]:
    addresses, key = describe(tensors := (*call.operands, call.grad, call.table))
    if plan := plan_backward(key, call.norm, call.prefix_size, slots_in(call.wanted)):
        check_reaches(tensors, plan.reaches)
    return plan, addresses


def _prepare_unpadded(call: BackwardCall, summed: Tensor) -> tuple[BackwardPlan | None, Sequence[int]]:
    return _prepare(call._replace(grad=summed, norm=call.norm.unpadded(), prefix_size=0))

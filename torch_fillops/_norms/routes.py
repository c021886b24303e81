"""The route of a public norm, which goes straight to its plan, and records its own backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import advance_versions, any_requires_grad, plain_apply
from .._core.out import check_unrecorded, out_route
from .._core.routes import Arguments, Route, picker
from .._core.storage import check_writable
from .autograd import Normalize
from .call import NormCall
from .forward import momentum_bits, prepare, tensors_of


def norm_route(call: NormCall, args: Arguments) -> Route | None:
    """The kernel that finishes a batch norm's statistics updates the running ones. No other kind has such a route."""
    operands, norm, running, out = call
    tensors = tensors_of(operands, running, out)
    pick = None if running and norm.kind != "batch" else picker(args, tensors)
    if pick is None or not (plan := prepare(tensors, norm)[0]):
        return None
    run, device, momentum = plan.run, operands.input.get_device(), momentum_bits(running)
    apply, pick_operands = plain_apply(Normalize), picker(args, operands)
    assert pick_operands is not None

    def forward_only(addresses: Sequence[int], args: Arguments) -> Tensor:
        return run(device, pick(addresses), momentum, False)[0]

    def recorded(addresses: Sequence[int], args: Arguments) -> Tensor:
        launch = functools.partial(run, device, pick(addresses), momentum)
        return apply(*pick_operands((*args, None)), (norm, launch, []))

    def write(addresses: Sequence[int], args: Arguments) -> None:
        picked = pick(addresses)
        plan.run_into(picked[-1], device, picked, momentum, False)

    route: Route = recorded if torch.is_grad_enabled() and any_requires_grad(*operands) else forward_only
    if out is not None:
        check_unrecorded(out, *operands)
        route = out_route(write, args, out, call.named_tensors(), call.may_be_out())
    pick_running = running and picker(args, running[:2])
    return _updating(route, pick_running) if pick_running else route


def _updating(route: Route, pick_running: Callable[[Arguments], Any]) -> Route:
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

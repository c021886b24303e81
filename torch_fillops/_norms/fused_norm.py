"""``_fused_norm``, the private operator between two convolutions of a rewritten model.

It is ``pad(act(norm(input + added) * scales + shifts))``, after any prefix. ``modulation`` holds the scales and then
the shifts along dim 1, at a resolution that divides the input's beyond dim 2. Where a gradient is recorded, or the
kernels have no such form, it is composed from the ordinary norm.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.backend import uses_kernels
from .._core.routes import Arguments, Route, picker
from .._core.storage import in_order
from .._library.declaration import Declaration, Nonlinear, Role
from .._library.declare import declare
from .._pad.pad import pad
from ..errors import ArgumentError
from ..geometry.integers import guard_or_false, suggested_order
from ..geometry.norm import CHANNEL_KINDS
from ..geometry.norm_tiles import MOST_CHANNELS
from .activations import ACTIVATIONS
from .call import Fused, Norm, NormCall, Operands, check_call, check_input, check_vector
from .fallback import along_channels
from .forward import Plan, prepare, tensors_of
from .operators import through_operator


class _Call(NamedTuple):
    operands: Operands[Tensor]
    norm: Norm
    added: Tensor | None
    modulation: Tensor | None


def _parse(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    prefix: Tensor | None,
    added: Tensor | None,
    modulation: Tensor | None,
    kind: str,
    num_groups: int | None,
    eps: float,
    act: str | None,
    widths: Sequence[int],
    pad_mode: str,
    dtype: torch.dtype,
) -> _Call:
    """It also checks the two tensors that other norms lack."""
    if input.dim() < 3 or len(widths) > 2 * (input.dim() - 2):
        raise ArgumentError(f"input must be [B, C, *F] with a pad of F alone, got {tuple(input.shape)} and {widths}")
    if added is not None:
        check_vector(added, "added", input.shape[1], "channel", input)
    if modulation is not None:
        _check_modulation(modulation, input)
    norm = Norm(kind, num_groups, strided=False, eps=eps, act=act, pad=tuple(widths), pad_mode=pad_mode, dtype=dtype)
    return _Call(Operands(input, weight, bias, prefix), norm, added, modulation)


def _check_modulation(modulation: Tensor, input: Tensor) -> None:
    check_input(modulation)
    shape, leading = modulation.shape, (input.shape[0], 2 * input.shape[1], input.shape[2])
    if (
        len(shape) != input.dim()
        or modulation.device != input.device
        or any(guard_or_false(size != wanted) for size, wanted in zip(shape[:3], leading, strict=True))
        or any(
            guard_or_false(few == 0) or guard_or_false(many % few != 0)
            for few, many in zip(shape[3:], input.shape[3:], strict=True)
        )
    ):
        raise ArgumentError(
            f"modulation must be on {input.device}, with a shape that begins {leading} and then divides "
            f"{tuple(input.shape[3:])}, got {tuple(shape)} on {modulation.device}"
        )


def _halves(modulation: Tensor, input: Tensor) -> tuple[Tensor, ...]:
    """The scales and the shifts, as views in which each dim beyond 2 is followed by its repeats."""
    for dim in range(input.dim() - 1, 2, -1):
        shape = list(modulation.shape)
        shape.insert(dim + 1, input.shape[dim] // shape[dim])
        modulation = modulation.unsqueeze(dim + 1).expand(shape)
    return modulation.chunk(2, 1)


def _prepare(call: _Call) -> tuple[Plan | None, list[int]]:
    """There is no plan where the kernels have no such form."""
    operands, norm, added, modulation = call
    input = operands.input
    if modulation is None:
        has_kernel = norm.kind not in CHANNEL_KINDS or input.shape[1] <= MOST_CHANNELS
    else:
        has_kernel = norm.kind == "group" and not any(norm.pad[: 2 * (input.dim() - 3)])
    if not (has_kernel and uses_kernels(input) and input.numel()):
        return None, []
    halves = (None, None) if modulation is None else _halves(modulation, input)
    return prepare(tensors_of(operands, None, Fused(added, *halves)), norm, fused=True)


def _route(*args: Any) -> Route | None:
    operands, _, added, modulation = call = _parse(*args)
    plan, first = _prepare(call)
    pick = picker(args, tensors_of(operands, None, Fused(added, scales=modulation)))
    if plan is None or pick is None:
        return None
    run, device, to_shifts = plan.run, operands.input.get_device(), first[-1] - first[-2]

    def route(addresses: Sequence[int], args: Arguments) -> Tensor:
        *others, scales, _ = pick(addresses)
        return run(device, (*others, scales, scales + to_shifts), 0, False)[0]

    return route


def _fused_norm(call: _Call) -> Tensor:
    operands, (plan, addresses) = call.operands, _prepare(call)
    input = operands.input
    if plan:
        return plan.run(input.get_device(), addresses, momentum=0, keep=False)[0]
    wide = input.to(torch.promote_types(input.dtype, torch.float32))  # As the kernels add the bias.
    return in_order(
        _composed(call._replace(operands=operands._replace(input=wide))), suggested_order(input.shape, input.stride())
    )


def _composed(call: _Call) -> Tensor:
    operands, norm, added, modulation = call
    input, order = operands.input, suggested_order(operands.input.shape, operands.input.stride())
    if added is not None:
        operands = operands._replace(input=input + along_channels(added, input))
    if modulation is None:
        return in_order(through_operator(NormCall(operands, norm)), order)
    check_call(operands, input.stride(), norm)
    z = through_operator(NormCall(operands._replace(prefix=None), norm.unpadded()._replace(act=None)))
    scales, shifts = _halves(modulation, input)
    z = (z.view(scales.shape) * scales).add_(shifts).reshape(input.shape)
    z = ACTIVATIONS[norm.act].forward(z).to(norm.dtype)
    return in_order(pad(z, norm.pad, norm.pad_mode, prefix=operands.prefix), order)


def _fake(call: _Call) -> Tensor:
    operands, norm, *_ = call
    checked = check_call(operands, operands.input.stride(), norm)
    return operands.input.new_empty_strided(checked.shape, checked.strides, dtype=norm.dtype)


fused_norm = declare(
    "_fused_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? prefix, Tensor? added, Tensor? modulation, "
    "str kind, SymInt? num_groups, float eps, str? act, SymInt[] pad, str pad_mode, ScalarType dtype) -> Tensor",
    Declaration(
        roles=dict.fromkeys(("input", "weight", "bias", "prefix", "added", "modulation"), Role.DATA),
        parse=_parse,
        kernel=_fused_norm,
        route=_route,
        fake=_fake,
        derivative=Nonlinear(_composed),
    ),
)

"""``_fused_norm``, the private operator between two convolutions of a rewritten model.

It is ``pad(act(norm(input + added) * scales + shifts))``, after any prefix. ``modulation`` holds the scales and then
the shifts along dim 1, at a resolution that divides the input's beyond dim 2. Where a gradient is recorded, or the
kernels have no such form, it is composed from the ordinary norm.
"""

from typing import Any

import torch
from torch import Tensor

from ._backend import uses_kernels
from ._library import define_nonlinear
from ._norm_call import Norm, Operands, check_call, check_input, check_vector
from ._norm_forward import Fused, prepare
from ._norm_operators import through_operator
from ._norm_with_torch import ACTIVATIONS, along_channels, in_order
from ._pad import pad
from .errors import ArgumentError
from .geometry.integers import suggested_order, surely
from .geometry.norm import CHANNEL_KINDS
from .geometry.norm_tiles import MOST_CHANNELS


def _unpack(
    input: Tensor, weight: Any, bias: Any, prefix: Any, added: Any, modulation: Any, kind: str, groups: Any, *rest: Any
) -> tuple[Operands, Norm, Tensor | None, Tensor | None]:
    """It also checks the two tensors that other norms lack."""
    eps, act, widths, mode, dtype = rest
    if input.dim() < 3 or len(widths) > 2 * (input.dim() - 2):
        raise ArgumentError(f"input must be [B, C, *F] with a pad of F alone, got {tuple(input.shape)} and {widths}")
    if added is not None:
        check_vector(added, "added", input.shape[1], "channel", input)
    if modulation is not None:
        _check_modulation(modulation, input)
    norm = Norm(kind, groups, False, eps, act, tuple(widths), mode, dtype)
    return Operands(input, weight, bias, prefix), norm, added, modulation


def _check_modulation(modulation: Tensor, input: Tensor) -> None:
    check_input(modulation)
    shape, leading = modulation.shape, (input.shape[0], 2 * input.shape[1], input.shape[2])
    if (
        len(shape) != input.dim()
        or modulation.device != input.device
        or any(surely(size != wanted) for size, wanted in zip(shape[:3], leading, strict=True))
        or any(
            surely(few == 0) or surely(many % few != 0) for few, many in zip(shape[3:], input.shape[3:], strict=True)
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


def _fused_norm(*args: Any) -> Tensor:
    operands, norm, added, modulation = _unpack(*args)
    input = operands.input
    if modulation is None:
        has_kernel = norm.kind not in CHANNEL_KINDS or input.shape[1] <= MOST_CHANNELS
    else:
        has_kernel = norm.kind == "group" and not any(norm.pad[: 2 * (input.dim() - 3)])
    if has_kernel and uses_kernels(input) and input.numel():
        if added is None:  # So both norms of a block share their compiled kernels.
            added = (input if operands.bias is None else operands.bias).new_zeros(input.shape[1])
        halves = (None, None) if modulation is None else _halves(modulation, input)
        plan, addresses = prepare(operands, norm, None, (added, *halves))
        if plan:
            return plan.run(input.get_device(), addresses[:-3], 0, False, Fused(*addresses[-3:]))[0]
    wide = input.to(torch.promote_types(input.dtype, torch.float32))  # As the kernels add the bias.
    return in_order(_composed(wide, *args[1:]), suggested_order(input.shape, input.stride()))


def _composed(*args: Any) -> Tensor:
    operands, norm, added, modulation = _unpack(*args)
    input, order = operands.input, suggested_order(operands.input.shape, operands.input.stride())
    if added is not None:
        operands = operands._replace(input=input + along_channels(added, input))
    if modulation is None:
        return in_order(through_operator(operands, norm), order)
    check_call(operands, input.stride(), norm)
    z = through_operator(operands._replace(prefix=None), norm._replace(act=None, pad=(), pad_mode="constant"))
    scales, shifts = _halves(modulation, input)
    z = (z.view(scales.shape) * scales).add_(shifts).reshape(input.shape)
    z = ACTIVATIONS[norm.act](z).to(norm.dtype)
    return in_order(pad(z, norm.pad, norm.pad_mode, prefix=operands.prefix), order)


def _fake(*args: Any) -> Tensor:
    operands, norm, *_ = _unpack(*args)
    checked = check_call(operands, operands.input.stride(), norm)
    return operands.input.new_empty_strided(checked.shape, checked.strides, dtype=norm.dtype)


fused_norm = define_nonlinear(
    "_fused_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? prefix, Tensor? added, Tensor? modulation, "
    "str kind, SymInt? num_groups, float eps, str? act, SymInt[] pad, str pad_mode, ScalarType dtype) -> Tensor",
    _fused_norm,
    _fake,
    _composed,
    None,
)

"""The table of the activations that the fused steps can hold. ``kernels/norm/activations.py`` has their device code."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ArgumentError

Arg = Tensor | float
Formula = Callable[[Tensor, Arg], Tensor]
"""A differentiable function of the activation's input ``z`` and of its ``act_arg``."""

_SNAKE_EPS = 1e-9
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


class Activation(NamedTuple):
    forward: Formula
    slope: Formula
    """The derivative by ``z``."""
    default: float | None = None
    """The ``act_arg`` of a call that gives none. It is None for an activation that takes none."""
    by_arg: Formula | None = None
    """The derivative by ``act_arg``."""
    is_gate: bool = False
    """Whether its slope is 0 or 1, so that a gradient passes it without rounding."""


def _of_z(function: Callable[[Tensor], Tensor]) -> Formula:
    return lambda z, _: function(z)


def _silu_slope(z: Tensor, _: Arg) -> Tensor:
    return z.sigmoid() * (1 + z * (-z).sigmoid())


def _gelu_slope(z: Tensor, _: Arg) -> Tensor:
    return 0.5 + 0.5 * (z * math.sqrt(0.5)).erf() + z * (-0.5 * z * z).exp() / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(z: Tensor, _: Arg) -> Tensor:
    inner = z * (_GELU_LINEAR + _GELU_CUBIC * z * z)
    return inner.sigmoid() * (1 + z * (-inner).sigmoid() * (_GELU_LINEAR + 3 * _GELU_CUBIC * z * z))


def _mish_slope(z: Tensor, _: Arg) -> Tensor:
    gate = F.softplus(z, threshold=40).tanh()
    return gate + z * z.sigmoid() * (1 - gate * gate)


def _negative_part(z: Tensor) -> Tensor:
    return torch.where(z > 0, 0, z)


def _snake_by_alpha(z: Tensor, alpha: Arg) -> Tensor:
    ratio = (alpha * z).sin() / (alpha + _SNAKE_EPS)
    return ratio * (2 * z * (alpha * z).cos() - ratio)


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda z, _: z, _of_z(torch.ones_like), is_gate=True),
    "relu": Activation(_of_z(F.relu), lambda z, _: ~(z <= 0), is_gate=True),
    "relu6": Activation(_of_z(F.relu6), lambda z, _: ~((z <= 0) | (z >= 6)), is_gate=True),
    "leaky_relu": Activation(
        forward=lambda z, slope: torch.where(z > 0, z, z * slope),
        slope=lambda z, slope: torch.where(z > 0, 1, torch.ones_like(z) * slope),
        default=0.01,
        by_arg=_of_z(_negative_part),
    ),
    "elu": Activation(
        forward=lambda z, alpha: torch.where(z > 0, z, _negative_part(z).expm1() * alpha),
        slope=lambda z, alpha: torch.where(z > 0, 1, _negative_part(z).exp() * alpha),
        default=1.0,
        by_arg=lambda z, _: _negative_part(z).expm1(),
    ),
    "silu": Activation(_of_z(F.silu), _silu_slope),
    "gelu": Activation(_of_z(F.gelu), _gelu_slope),
    "gelu_tanh": Activation(lambda z, _: F.gelu(z, approximate="tanh"), _gelu_tanh_slope),
    "hardswish": Activation(
        _of_z(F.hardswish), lambda z, _: torch.where(z <= -3, 0, torch.where(z >= 3, 1, z / 3 + 0.5))
    ),
    "mish": Activation(_of_z(F.mish), _mish_slope),
    "tanh": Activation(_of_z(torch.tanh), lambda z, _: 4 * (2 * z).sigmoid() * (-2 * z).sigmoid()),
    "snake": Activation(
        forward=lambda z, alpha: z + (alpha * z).sin().square() / (alpha + _SNAKE_EPS),
        slope=lambda z, alpha: 1 + (2 * alpha * z).sin() * alpha / (alpha + _SNAKE_EPS),
        default=1.0,
        by_arg=_snake_by_alpha,
    ),
}


def check_activation(act: object, has_arg: bool = False) -> None:
    if not (act is None or (isinstance(act, str) and act in ACTIVATIONS)):
        *others, last = map(repr, ACTIVATIONS)
        error = ValueError if isinstance(act, str) else TypeError
        raise error(f"act must be {', '.join(others)} or {last}, got {act!r}")
    if has_arg and ACTIVATIONS[act].default is None:
        takers = ", ".join(repr(name) for name, activation in ACTIVATIONS.items() if activation.default is not None)
        raise ArgumentError(f"act_arg is only for {takers}, got one with act={act!r}")

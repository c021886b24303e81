"""The table of the activations that an epilogue can hold. ``kernels/norm/activations.py`` has their device code."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """From the gradient of the result, and the input ``z``, to the gradient of ``z``. It is differentiable."""


def _silu_backward(grad: Tensor, z: Tensor) -> Tensor:
    return grad * z.sigmoid() * (1 + z * (-z).sigmoid())


def _gelu_backward(grad: Tensor, z: Tensor) -> Tensor:
    return grad * (0.5 + 0.5 * (z * math.sqrt(0.5)).erf() + z * (-0.5 * z * z).exp() / math.sqrt(2 * math.pi))


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda z: z, lambda grad, z: grad),
    "relu": Activation(F.relu, lambda grad, z: torch.where(z <= 0, 0, grad)),
    "silu": Activation(F.silu, _silu_backward),
    "gelu": Activation(F.gelu, _gelu_backward),
}


def check_activation(act: object) -> None:
    if not (act is None or (isinstance(act, str) and act in ACTIVATIONS)):
        *others, last = map(repr, ACTIVATIONS)
        error = ValueError if isinstance(act, str) else TypeError
        raise error(f"act must be {', '.join(others)} or {last}, got {act!r}")

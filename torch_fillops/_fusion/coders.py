"""The encoder and the decoder of a VAE, where its activations become channels-last and contiguous again."""

from typing import Any

from torch import Tensor

from . import steps
from .rules import rule

AUTOENCODERS = "diffusers.models.autoencoders"


def run_channels_last(*classes: str) -> None:
    """It calls their own ``forward``, whose first argument and first result are the activations."""
    rule(*classes, does="runs its convolutions channels-last, as tensor cores take them")(_forward)


def _forward(coder: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].dim() > 3:
        args = (steps.channels_last(args[0]), *args[1:])
    result = type(coder)._fillops.stock.forward(coder, *args, **kwargs)
    return (result[0].contiguous(), *result[1:]) if isinstance(result, tuple) else result.contiguous()

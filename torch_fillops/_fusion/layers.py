"""torch's own pads, padded convolutions and norms, and the chains of them in a ``Sequential``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import nn
from .._compat.modules import CONVOLUTION_METHODS, INSTANCE_NORM_METHODS, has_own_convolution, is_observed
from . import steps
from .rules import is_kind, rule

_RANKS = (1, 2, 3)
_NO_EPILOGUE = {"act": None, "act_arg": None, "pad": None, "pad_mode": "constant"}
_PAD_MODES = {"Constant": "constant", "Reflection": "reflect", "Replication": "replicate", "Circular": "circular"}


def _pad(module: Any, input: Tensor, *, exact: bool) -> Tensor:
    return steps.pad_as_torch(input, module.padding, module._fillops_mode, getattr(module, "value", None), exact)


PADS = [
    rule(
        *(f"torch.nn.modules.padding.{name}Pad{rank}d" for rank in _RANKS),
        does="pads in one pass",
        keeps_bits=True,
        attributes={"_fillops_mode": mode},
    )(_pad)
    for name, mode in _PAD_MODES.items()
]


@rule(
    *(f"torch.nn.modules.conv.Conv{rank}d" for rank in _RANKS),
    does="pads its input in one pass",
    methods=CONVOLUTION_METHODS,
    keeps_bits=True,
    concerns=lambda conv: conv.padding_mode != "zeros",
    refuses=lambda conv: "its convolution has been replaced" if has_own_convolution(conv) else None,
)
def convolution(conv: Any, input: Tensor, *, exact: bool) -> Tensor:
    return steps.convolve(input, conv, bias=conv.bias, exact=exact)


CONV2D, CONV3D = (torch.nn.Conv2d, convolution), (torch.nn.Conv3d, convolution)

group_norm = rule(
    "torch.nn.modules.normalization.GroupNorm",
    does="normalises any layout in place",
    concerns=lambda norm: not isinstance(norm, nn.GroupNorm),
    base=nn.GroupNorm,
    attributes={**_NO_EPILOGUE, "strided": False, "per_frame": False},
)(nn.GroupNorm.forward)

INSTANCE_NORMS = [
    rule(
        f"torch.nn.modules.instancenorm.InstanceNorm{rank}d",
        does="normalises any layout in place",
        methods=INSTANCE_NORM_METHODS,
        base=nn.InstanceNorm,
        attributes={**_NO_EPILOGUE, "spatial_dims": rank},
    )(nn.InstanceNorm.forward)
    for rank in _RANKS
]


def _can_fuse(module: Any, kinds: Sequence[Any]) -> bool:
    return any(is_kind(module, kind) for kind in kinds) and not is_observed(module)


def _chain(modules: Sequence[Any]) -> tuple[int, dict[str, Any]]:
    """How many of these modules make one norm and its epilogue, and that epilogue."""
    count, epilogue = 1, dict(_NO_EPILOGUE)
    if not _can_fuse(modules[0], [group_norm, *INSTANCE_NORMS]) or modules[0].act or modules[0].pad:
        return count, epilogue
    for module in modules[1:2]:
        if _can_fuse(module, steps.ACTIVATIONS) and (name := steps.activation_name(module)):
            count, epilogue["act"] = 2, name
    for module in modules[count : count + 1]:
        value = getattr(module, "value", 0)
        if _can_fuse(module, PADS) and isinstance(value, (int, float)) and value == 0:
            count, epilogue["pad"], epilogue["pad_mode"] = count + 1, module.padding, module._fillops_mode
    return count, epilogue


@rule(
    "torch.nn.modules.container.Sequential",
    does="fuses each norm with the activation and the pad that follow it",
    concerns=lambda modules: any(_chain(list(modules)[at : at + 3])[0] > 1 for at in range(len(modules))),
)
def sequential(container: Any, input: Any) -> Any:
    if not isinstance(input, Tensor):  # Such as a proxy of `torch.fx`.
        return NotImplemented
    modules, at = list(container), 0
    while at < len(modules):
        norm, (count, epilogue) = modules[at], _chain(modules[at : at + 3])
        if count > 1 and (isinstance(norm, nn.GroupNorm) or input.dim() == norm.spatial_dims + 2):
            input, at = norm._normalize(input, epilogue), at + count
        else:
            input, at = norm(input), at + 1
    return input

"""The private names of ``torch.nn``: base classes, hooks and the methods that compute a module's result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The bases of torch's 1d, 2d and 3d norms. They load older state dicts, and tools look for them with `isinstance`.
BatchNormBase = torch.nn.modules.batchnorm._BatchNorm

InstanceNormBase = torch.nn.modules.instancenorm._InstanceNorm

LazyModule = torch.nn.modules.lazy.LazyModuleMixin

# What a subclass or a patch may replace to change what these modules compute.
CONVOLUTION_METHODS = ("forward", "_conv_forward")

INSTANCE_NORM_METHODS = ("forward", "_apply_instance_norm")


def parameters_of(module: torch.nn.Module) -> list[Tensor | None]:
    """``module.parameters()`` in a fraction of the time, but unordered, with repeats, and None for an unset one."""
    kind, base = type(module), torch.nn.Module
    if kind.parameters is not base.parameters or kind.named_parameters is not base.named_parameters:
        return list(module.parameters())
    parameters: list[Tensor | None] = []
    modules: list[Any] = [module]
    parents = set()  # Modules may refer to each other in a ring.
    for member in modules:
        if member is not None:
            state = member.__dict__  # Each attribute of a module costs a search for `__getattr__`.
            if own := state["_parameters"]:
                parameters += own.values()
            if (children := state["_modules"]) and id(member) not in parents:
                parents.add(id(member))
                modules += children.values()
    return parameters


def is_observed(module: Any) -> bool:
    """Whether calling a module runs anything but the ``forward`` of its class."""
    shared = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
        or "forward" in module.__dict__
        or has_own_convolution(module)
    )


def has_own_convolution(module: Any) -> bool:
    """Recipes for seamless images set this method on each convolution."""
    return "_conv_forward" in module.__dict__


def computes_as(module: Any, kind: Any) -> bool:
    """Whether a module has the class of torch's ``kind``, or a subclass that leaves its work alone."""
    own = type(module)
    return own is kind or (
        isinstance(module, kind)
        and all(getattr(own, name, None) is getattr(kind, name, None) for name in CONVOLUTION_METHODS)
    )


def widths_of(conv: Any) -> Sequence[int]:
    """The padding of a convolution, as ``pad`` takes it."""
    return conv._reversed_padding_repeated_twice

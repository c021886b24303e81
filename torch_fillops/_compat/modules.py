"""The private names of ``torch.nn``: base classes, hooks and the methods that call and copy a module."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The bases of torch's 1d, 2d and 3d norms. They load older state dicts, and tools look for them with `isinstance`.
BatchNormBase = torch.nn.modules.batchnorm._BatchNorm

InstanceNormBase = torch.nn.modules.instancenorm._InstanceNorm

CALL = "_call_impl"
"""The method that ``Module.__call__`` looks up on the instance, and that runs the hooks and ``forward``."""

REPLICATE = "_replicate_for_data_parallel"
"""The method by which ``DataParallel`` makes a shallow copy."""


def parameters_of(module: torch.nn.Module) -> list[Tensor | None]:
    """``module.parameters()`` in a fraction of the time, but unordered, with repeats, and None for an unset one.

    It has a walk of its own, since a second pass over ``members_of`` would take almost half as long again.
    """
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


def members_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """``module.modules()`` in a fraction of the time, but unordered and with repeats."""
    members, parents = [module], set()  # Modules may refer to each other in a ring.
    for member in members:
        if (children := member.__dict__["_modules"]) and id(member) not in parents:
            parents.add(id(member))
            members += [child for child in children.values() if child is not None]
    return members


def is_compiled(module: torch.nn.Module) -> bool:
    """By ``Module.compile``, or by ``torch.compile`` of the module or of its ``forward``."""
    return module._compiled_call_impl is not None or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def has_forward_hooks(members: Iterable[torch.nn.Module]) -> bool:
    """Whether any has a hook that may keep a result. Those of FSDP keep none."""
    hooks = (hook for member in members for hook in member._forward_hooks.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("torch.distributed.") for hook in hooks)


def has_other_hooks(members: Iterable[torch.nn.Module]) -> bool:
    """Whether any has a hook that is shown its arguments, or any hook is there for all modules."""
    shared = torch.nn.modules.module
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        return True
    return any(member._forward_pre_hooks for member in members)

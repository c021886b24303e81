"""``optimize`` and ``restore``."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn import Module

from .._compat.modules import BatchNormBase, InstanceNormBase, is_compiled
from .._core.backend import uses_kernels
from ..errors import ArgumentError
from .calls import Choices
from .cuts.schedule import Cuts
from .entries import METHODS, PART, attach, detach

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SPATIAL = (nn.GroupNorm, BatchNormBase, InstanceNormBase, nn.Upsample)
_WITH_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_OF_TOKENS = (nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.RNNBase)


@dataclass(repr=False)
class Report:
    """What ``optimize`` did. Printing it gives a line for each class of module and outcome.

    It claims only what is known without a run. ``explain`` says what a call really fuses.

    >>> report = optimize(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()))
    >>> report.changed, report.left
    ({}, {'': 'it has no convolution, so there is nothing to gain'})
    """

    changed: dict[str, str] = field(default_factory=dict)
    """What each changed module does now, by its name in the model."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each module that cannot be changed, or that has nothing to gain, was left alone."""
    classes: dict[str, str] = field(default_factory=dict)
    """The name of the class of each of those modules."""
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = []
        for title, outcomes in (("Changed", self.changed), ("Left", self.left)):
            groups: dict[tuple[str, str], list[str]] = {}
            for name, text in outcomes.items():
                groups.setdefault((self.classes[name], text), []).append(name or "the model")
            lines.append(f"{title} {len(outcomes)} module{'s' * (len(outcomes) != 1)}{':' if outcomes else '.'}")
            for (kind, text), (first, *others) in groups.items():
                lines.append(f"  {kind} ({first}{f' and {len(others)} more' if others else ''}): {text}")
        return "\n".join([*lines, *self.notes])


def optimize(
    model: object,
    *,
    exact: bool = False,
    always: bool = False,
    low_memory: bool = False,
    mesh: "DeviceMesh | None" = None,
) -> Report:
    """Make ``model`` fuse the steps between its convolutions, in place. It may also hold modules, as a pipeline does.

    The model's own code still runs, and its parameters, state dict and hooks stay as they are. With ``exact``, every
    result keeps its bits. With ``always``, it also fuses where the host's time would outweigh the gain, which suits a
    CUDA graph, or training that is short of memory. A second call replaces what the first did.

    The other two are for inference. With ``low_memory``, large tensors are computed in strips. With a ``mesh`` of one
    dim, every rank passes the same input, computes a band of each large tensor, and gets the whole result.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.InstanceNorm2d(4), torch.nn.ReLU())
    >>> optimize(model).changed
    {'': 'fuses the steps between its convolutions, where a call gains from it'}
    """
    report, seen, roots = Report(), set[Module](), _modules_in(model)
    choices = Choices(bool(exact), bool(always), _cuts(bool(exact), bool(low_memory), mesh))
    for _, root in roots:
        _clear(root)
    for name, root in roots:
        _visit(root, name, choices, report, seen, is_root=True)
    firsts = (next(root.parameters(), None) for _, root in roots)
    devices = {first.device for first in firsts if first is not None and not uses_kernels(first)}
    if report.changed and devices:
        report.notes.append(
            f"The model is on {min(map(str, devices))}, where no kernel runs. Only a GPU makes it faster."
        )
    if report.changed:
        report.notes.append("torch_fillops.explain(model, *inputs) shows what one call fuses.")
    return report


def restore(model: object) -> None:
    """Undo ``optimize``, on a model or on a part of it.

    >>> model = torch.nn.GroupNorm(2, 4)
    >>> _ = optimize(model)
    >>> restore(model)
    >>> explain(model, torch.randn(1, 4, 3)).fused
    Counter()
    """
    for _, root in _modules_in(model):
        _clear(root)
        if PART in vars(root):  # Its parent would go on fusing its operators.
            attach(root, Choices(None))


def _cuts(exact: bool, low_memory: bool, mesh: "DeviceMesh | None") -> Cuts | None:
    if mesh is not None:
        from torch.distributed.device_mesh import DeviceMesh

        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
        if mesh.ndim != 1 or mesh.get_coordinate() is None:
            raise ArgumentError(f"mesh must have one dim and include this rank, got {mesh}")
    if exact and (low_memory or mesh is not None):
        raise ArgumentError("exact=True keeps every bit, which low_memory and mesh cannot: they change the rounding")
    mesh = mesh if mesh is not None and mesh.size() > 1 else None
    return Cuts(low_memory, mesh) if low_memory or mesh is not None else None


def _described(choices: Choices) -> str:
    (low_memory, mesh), always = choices.cuts or Cuts(), choices.always
    steps = "its pads and concatenations" if choices.exact else "the steps between its convolutions"
    where = "its tensors are large" if always or mesh is not None else "a call gains from it"
    cuts = ["strips"] * low_memory + ([] if mesh is None else [f"bands on {mesh.size()} ranks"])
    return f"fuses {steps}, where {where}" + f", and infers in {' of '.join(cuts)}" * bool(cuts)


def _modules_in(model: object) -> list[tuple[str, Module]]:
    if isinstance(model, Module):
        return [("", model)]
    if not (found := [*_held_by(model, "", depth=2)]):
        raise TypeError(f"model must be a torch.nn.Module, or hold one as a pipeline does, got {type(model).__name__}")
    return found


def _held_by(holder: object, prefix: str, depth: int) -> Iterator[tuple[str, Module]]:
    """The modules among the items or attributes of an object, and in the lists and dicts among those."""
    members = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    for name, member in enumerate(holder) if isinstance(holder, (list, tuple)) else members.items():
        if isinstance(member, Module):
            yield f"{prefix}{name}", member
        elif depth > 1 and isinstance(member, (list, tuple, dict)):
            yield from _held_by(member, f"{prefix}{name}.", depth - 1)


def _clear(root: Module) -> None:
    for module in root.modules():
        detach(module)
        if module is not root:
            vars(module).pop(PART, None)


def _visit(
    module: Module, name: str, choices: Choices, report: Report, seen: set[Module], is_root: bool = False
) -> None:
    """Any block may be called by itself, so each gets an entry. A layer gets one only if it is the whole model."""
    if module in seen:
        return
    seen.add(module)
    is_scripted, has_fast_path = isinstance(module, torch.jit.ScriptModule), isinstance(module, _WITH_FAST_PATH)
    if not (is_root or is_scripted):
        vars(module)[PART] = True
    if is_scripted:
        reason = "it is TorchScript"
    elif is_root and PART not in vars(module) and not _may_gain(module):
        reason = "it has no convolution, so there is nothing to gain"
    elif is_compiled(module) and not any(hasattr(module, method) for method in METHODS):
        reason = "it is compiled, and the compiler is given the stock operators"
    elif has_fast_path:
        attach(module, Choices(None))
        reason = "torch takes its fast path only while nothing watches its operators"
    else:
        reason = None
    if reason:
        report.left[name], report.classes[name] = reason, type(module).__name__
        return
    children = [*module.named_children()]
    if is_root or (children and type(module).forward is not Module.forward and _has_spatial_layers(module)):
        attach(module, choices)
        report.changed[name], report.classes[name] = _described(choices), type(module).__name__
    for own_name, child in children:
        _visit(child, f"{name}.{own_name}" if name else own_name, choices, report, seen)


def _has_spatial_layers(module: Module) -> bool:
    return any(
        isinstance(member, _SPATIAL)
        or hasattr(member, "padding")
        or any(
            tensor.dim() > 2
            for tensor in chain(member.parameters(False), member.buffers(False))
            if not nn.parameter.is_lazy(tensor)
        )
        for member in module.modules()
    )


def _may_gain(module: Module) -> bool:
    """A model of functions alone may do anything. One of linear layers alone is not convolutional."""
    return _has_spatial_layers(module) or not any(isinstance(member, _OF_TOKENS) for member in module.modules())

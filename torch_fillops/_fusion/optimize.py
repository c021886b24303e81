"""``optimize`` and ``restore``."""

from dataclasses import dataclass, field

from torch.nn import Module

from .._compat.modules import LazyModule
from .._core.backend import uses_kernels
from .classes import rewrite, unwrite
from .rules import Rule, applied_to, class_obstacle, find_rule, obstacle


@dataclass(repr=False)
class Report:
    """What ``optimize`` did. Printing it gives a line for each class of module and outcome.

    >>> report = optimize(torch.nn.Sequential(torch.nn.ReflectionPad1d(1), torch.nn.GroupNorm(1, 4)), exact=True)
    >>> report.changed, report.left
    ({'0': 'pads in one pass'}, {'1': 'exact=True, and its result would round differently'})
    """

    changed: dict[str, str] = field(default_factory=dict)
    """What each changed module does now, by its name in the model."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each module that ``optimize`` has a rule for was left alone."""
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


def optimize(model: Module, *, exact: bool = False) -> Report:
    """Make ``model`` use these operators, in place. Its parameters, state dict and hooks stay as they are.

    It covers torch's pad modules, convolutions with a ``padding_mode``, ``GroupNorm`` and ``InstanceNorm``, and the
    VAEs of diffusers: ``AutoencoderKL``, HunyuanVideo, CogVideoX, Mochi and Wan. With ``exact`` it makes only the
    changes that keep the bits and the layout of every result. A second call replaces what the first did.

    >>> model = torch.nn.Sequential(torch.nn.InstanceNorm2d(4), torch.nn.ReLU(), torch.nn.ReflectionPad2d(1))
    >>> optimize(model).changed[""]
    'fuses each norm with the activation and the pad that follow it'
    """
    restore(model)
    report = Report()
    _visit(model, "", exact, report, set())
    if report.changed and (first := next(model.parameters(), None)) is not None and not uses_kernels(first):
        report.notes.append(f"The model is on {first.device}, where no kernel runs. Only a GPU makes it faster.")
    return report


def restore(model: Module) -> None:
    """Undo ``optimize``, on a model or on a part of it.

    >>> model = torch.nn.GroupNorm(2, 4)
    >>> _ = optimize(model)
    >>> restore(model)
    >>> type(model) is torch.nn.GroupNorm
    True
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, such as the vae of a pipeline, got {type(model).__name__}")
    for module in model.modules():
        if applied_to(module) is not None:
            unwrite(module)


def _visit(module: Module, name: str, exact: bool, report: Report, seen: set[Module]) -> None:
    """Children come first, since a block can be fused only if its parts were recognised."""
    if module in seen:
        return
    seen.add(module)
    for own_name, child in module.named_children():
        _visit(child, f"{name}.{own_name}" if name else own_name, exact, report, seen)
    if (found := find_rule(type(module))) is None:
        return
    rule, origin = found
    reason = class_obstacle(type(module), rule, origin)
    try:
        if not rule.concerns(module):
            return
        reason = reason or _reason_to_leave(module, rule, exact)
    except AttributeError as error:
        reason = reason or f"it is not built as we expect: {error}"
    report.classes[name] = type(module).__name__
    if reason:
        report.left[name] = reason
    else:
        rewrite(module, rule, exact)
        report.changed[name] = rule.does


def _reason_to_leave(module: Module, rule: Rule, exact: bool) -> str | None:
    if exact and not rule.keeps_bits:
        return "exact=True, and its result would round differently"
    if "forward" in vars(module):
        return "a hook has replaced its forward: optimize before offloading"
    if isinstance(module, LazyModule):
        return "it is lazy: run the model once first"
    return obstacle(module, rule)

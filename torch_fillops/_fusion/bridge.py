"""The history of a deferred tensor, for a consumer that takes it before the tensor can be made plain.

An ``autograd.Function`` does so. For any other consumer this node is dropped, and never runs.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import any_requires_grad, plain_apply
from .._compat.subclasses import saving_hook, version_of, without_function_protocol
from .values.base import Computed, Value

_Outline = tuple[Value, type, list["_Outline"]] | int | None
"""A value as it is now, with the class and the outlines of its inputs. A leaf is its place among the leaves."""


def bridged(value: Value, make: Callable[[], Tensor]) -> tuple[Tensor, Any]:
    """The tensor that ``make`` gives, and its node, which is None if the value needs no gradient."""
    leaves: list[Tensor] = []
    outline = _outline(value, leaves)
    with without_function_protocol():
        if not any_requires_grad(*leaves):
            return make(), None
        return (tensor := _bridge((outline, make), *leaves)), tensor.grad_fn


def hand_over(node: Any) -> None:
    """A consumer has taken this node, which must then keep no more than it saves as torch's own nodes do."""
    if (outline := getattr(node, "outline", None)) is not None:
        node.outline = _bare(outline)
    if (held := getattr(node, "held", None)) is not None:
        with without_function_protocol(), torch.enable_grad():
            node.held, node.saver = None, _save(*_unchanged(held))  # On torch 2.11, its node dies with it.


def _outline(value: Value, leaves: list[Tensor]) -> _Outline:
    if value.tensor is None:
        return value, type(value.inputs), [part and _outline(part, leaves) for part in value.inputs]
    leaves.append(value.tensor)
    return len(leaves) - 1


def _bare(outline: _Outline) -> _Outline:
    """The same with copies of its values, which hold no tensor."""
    if not isinstance(outline, tuple):
        return outline
    twin = copy.copy(outline[0])
    twin.tensor, twin.inputs = None, ()
    return twin, outline[1], [*map(_bare, outline[2])]


def _rebuilt(outline: _Outline, leaves: list[Tensor]) -> Any:
    if not isinstance(outline, tuple):
        return None if outline is None else Computed(leaves[outline])
    value, kind, parts = outline
    twin = copy.copy(value)
    twin.tensor, twin.inputs = None, tuple.__new__(kind, [_rebuilt(part, leaves) for part in parts])
    return twin


def _unchanged(held: list[tuple[Tensor, int]]) -> list[Tensor]:
    if any(version_of(leaf) != version for leaf, version in held):
        raise RuntimeError("A tensor that an optimized model needs for a gradient has been written in place.")
    return [leaf for leaf, _ in held]


class _Bridge(torch.autograd.Function):
    """A hook for saved tensors takes longer than all the rest of a rule. So under one, it only holds its leaves."""

    @staticmethod
    def forward(ctx: Any, description: tuple[_Outline, Callable[[], Tensor]], *leaves: Tensor) -> Tensor:
        ctx.outline, make = description
        if isinstance(ctx.outline, tuple):
            if saving_hook() is None:
                ctx.save_for_backward(*leaves)
            else:
                ctx.held = [(leaf, version_of(leaf)) for leaf in leaves]
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not isinstance(ctx.outline, tuple):
            return None, grad
        is_double, needs, held = torch.is_grad_enabled(), ctx.needs_input_grad[1:], getattr(ctx, "held", None)
        saved = _unchanged(held) if held else (ctx.saver.grad_fn if hasattr(ctx, "saver") else ctx).saved_tensors
        with torch.enable_grad():
            leaves = [leaf.view_as(leaf) for leaf in saved]  # One leaf may be computed from another.
            result = _rebuilt(ctx.outline, leaves).read()
        wanted = [leaf for leaf, is_needed in zip(leaves, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=is_double, allow_unused=True))
        return None, *(next(found) if is_needed else None for is_needed in needs)


class _Saver(torch.autograd.Function):
    """Its node only saves tensors, and is in no graph."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> Tensor:
        ctx.save_for_backward(*leaves)
        return leaves[0].new_empty(0)


_bridge, _save = plain_apply(_Bridge), plain_apply(_Saver)

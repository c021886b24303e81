"""The tensor that the model's code holds while its elements are pending, and how it turns into a plain one."""

import copy
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._compat.autograd import any_requires_grad, plain_apply
from .._compat.subclasses import (
    DEVICE_QUERY,
    exchange,
    hollow,
    is_view,
    lend_storage,
    tree_map_only,
    without_function_protocol,
)
from .effects import tensors_in
from .stock import Form, is_dense
from .values.base import Computed, Memory, Value, arranged, copied, same_layout


class Owner(Protocol):
    """The scope that made a deferred tensor."""

    def release(self, tensor: "Deferred") -> None:
        """Make the tensor plain, from any thread and in any context."""


class Aliases:
    """A tensor that the stock model would have allocated, and the deferred tensors that are it or views of it."""

    __slots__ = ("__weakref__", "form", "members", "value")

    def __init__(self, value: Value, form: Form) -> None:
        self.value, self.form = value, form
        self.members: list[weakref.ref[Deferred]] = []

    def add(self, tensor: "Deferred") -> None:
        tensor.state.aliases = self
        self.members.append(weakref.ref(tensor, functools.partial(_leave, weakref.ref(self))))

    def alive(self) -> list["Deferred"]:
        return [tensor for member in self.members if type(tensor := member()) is Deferred and tensor.state]


def _leave(group: "weakref.ref[Aliases]", member: "weakref.ref[Deferred]") -> None:
    """The last alias stands alone if it is dense. What the whole tensor's value holds can then be freed."""
    if (aliases := group()) is not None:
        aliases.members = [other for other in aliases.members if other is not member]
        if len(alive := aliases.alive()) == 1 and is_dense(*(state := alive[0].state).form[:2]):
            state.aliases, state.form = None, state.form._replace(offset=0)


class State:
    __slots__ = ("aliases", "form", "owner", "requires_grad", "value")

    def __init__(self, value: Value, form: Form, owner: Owner) -> None:
        self.value, self.form, self.owner, self.requires_grad = value, form, owner, False
        self.aliases: Aliases | None = None
        """None while no other tensor shares its memory, and it has the layout of a new one."""


def _described(read: Callable[[Form], Any]) -> Any:
    """A property that is answered in Python, without a trip through any mode."""
    return property(lambda tensor: read(tensor.state.form))


class Deferred(Tensor):
    """It has the form that stock's result would have, and a value in place of memory."""

    state: State = None  # type: ignore[assignment]
    plain: Tensor
    """What takes the place of ``state`` in the hollow tensor that C++ may still hold, once that has been replaced."""

    shape = _described(lambda form: form.shape)
    dtype = _described(lambda form: form.dtype)
    device = _described(lambda form: form.device)
    ndim = _described(lambda form: len(form.shape))
    is_cuda = _described(lambda form: form.device.type == "cuda")
    is_cpu = _described(lambda form: form.device.type == "cpu")

    def size(self, dim: Any = None) -> Any:
        return self.state.form.shape if dim is None else self.state.form.shape[dim]

    def stride(self, dim: Any = None) -> Any:
        return self.state.form.strides if dim is None else self.state.form.strides[dim]

    def dim(self) -> int:
        return len(self.state.form.shape)

    def numel(self) -> int:
        return math.prod(self.state.form.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A call that no scope has seen, as from another thread."""
        args, kwargs = _released((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A call from C++: an ``autograd.Function``, TorchScript, DLPack or an extension."""
        if func is DEVICE_QUERY and not vars(args[0]):
            return _thread.device
        args, kwargs = _released((args, kwargs or {}))
        with without_function_protocol():
            return args[0].device if func is DEVICE_QUERY else func(*args, **kwargs)


class _Thread(threading.local):
    device: torch.device
    """That of the tensor that is being made."""
    replaced: list[Tensor] | None = None
    retired: list[Tensor] | None = None
    """The hollow tensors that a call from C++ is replacing, and those of the last such call, which may use them yet."""


_thread = _Thread()


def _released(nest: Any) -> Any:
    outer, _thread.replaced = _thread.replaced, []
    try:
        for tensor in tensors_in(nest):
            if type(tensor) is Deferred and tensor.state:
                tensor.state.owner.release(tensor)
    finally:
        _thread.retired, _thread.replaced = _thread.replaced, outer
    if any(type(tensor) is Deferred for tensor in tensors_in(nest)):
        return tree_map_only(Deferred, lambda tensor: tensor.plain, nest)
    return nest


def forget_retired() -> None:
    _thread.retired = None


def deferred(value: Value, form: Form, owner: Owner, records: bool) -> Deferred:
    state, leaves = State(value, form, owner), []  # type: State, list[Tensor]
    outline = _outline(value, leaves) if records else None
    if records and any_requires_grad(*leaves):
        _thread.device, state.requires_grad = form.device, True
        tensor = _bridge((outline, form), *leaves)
    else:
        tensor = hollow(Deferred, form.shape, form.strides, form.dtype, form.device)
    tensor.state = state
    return tensor


def add_alias(view: Deferred, base: Deferred) -> None:
    if (aliases := base.state.aliases) is None:
        aliases = Aliases(base.state.value, base.state.form)
        aliases.add(base)
    aliases.add(view)


def overwrite(target: Deferred, result: Deferred) -> None:
    """What an in-place operator does to a tensor that has no aliases."""
    exchange(target, result)
    target.state = result.state


def settle(tensor: Deferred) -> None:
    """Turn the tensor and its aliases into plain tensors, with stock's strides and with memory of their own."""
    state = tensor.state
    if state.aliases is None:
        value = state.value
        _become(tensor, plain := _shown(value, state.form))
        if value.tensor is plain:
            value.tensor = tensor
        return
    base = _shown(state.aliases.value, state.aliases.form)
    for alias in state.aliases.alive():
        shape, strides, _, _, offset = alias.state.form
        _become(alias, base.as_strided(shape, strides, offset))


def _shown(value: Value, form: Form) -> Tensor:
    """The value's elements in memory that no other tensor of the model has."""
    tensor = value.read(form.strides)
    if value.memory.is_shown:
        return copied(tensor, form.strides)
    fits = len(tensor.untyped_storage()) == value.nbytes and same_layout(form.shape, tensor.stride(), form.strides)
    if tensor.requires_grad and not is_view(tensor):  # It stays in the graph, on the way to what has read it already.
        tensor.data = (arranged if fits else copied)(tensor.detach(), form.strides)
        value.memory = value.memory if fits else Memory()
    elif fits:
        tensor = tensor.as_strided(form.shape, form.strides)
        tensor = tensor if tensor.requires_grad else tensor.detach()
    else:
        return copied(tensor, form.strides)
    value.memory.is_shown = True
    return tensor


def _become(tensor: Deferred, plain: Tensor) -> None:
    """Afterwards ``plain`` is the hollow tensor, which C++ may still hold. It gets the same memory."""
    del tensor.state
    exchange(tensor, plain)
    vars(plain)["plain"] = tensor
    lend_storage(plain, tensor)
    if _thread.replaced is not None:
        _thread.replaced.append(plain)


_Outline = tuple[Value, type, list["_Outline"]] | int | None
"""A value as it is now, with the class and the outlines of its inputs. A leaf is its place among the leaves."""


def _outline(value: Value | None, leaves: list[Tensor]) -> _Outline:
    if value is None or value.tensor is None:
        return value and (value, type(value.inputs), [part and _outline(part, leaves) for part in value.inputs])
    leaves.append(value.tensor)
    return len(leaves) - 1


def _rebuilt(outline: _Outline, leaves: list[Tensor]) -> Any:
    if not isinstance(outline, tuple):
        return None if outline is None else Computed(leaves[outline])
    value, kind, parts = outline
    twin = copy.copy(value)
    twin.tensor, twin.inputs = None, tuple.__new__(kind, [_rebuilt(part, leaves) for part in parts])
    return twin


class _Bridge(torch.autograd.Function):
    """The history of a deferred tensor, for a consumer that takes it before it can be made plain.

    An ``autograd.Function`` does so. For any other consumer this node is dropped, and never runs.
    """

    @staticmethod
    def forward(ctx: Any, description: tuple[_Outline, Form], *leaves: Tensor) -> Tensor:
        ctx.outline, form = description
        ctx.save_for_backward(*leaves)
        return hollow(Deferred, *form[:4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_double, needs = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad():
            leaves = [leaf.view_as(leaf) for leaf in ctx.saved_tensors]  # One leaf may be computed from another.
            result = _rebuilt(ctx.outline, leaves).read()
        wanted = [leaf for leaf, is_needed in zip(leaves, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=is_double, allow_unused=True))
        return None, *(next(found) if is_needed else None for is_needed in needs)


_bridge = plain_apply(_Bridge)

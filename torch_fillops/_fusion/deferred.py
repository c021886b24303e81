"""The tensor that the model's code holds while its elements are pending, and how it turns into a plain one."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._compat.autograd import plain_apply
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

    __slots__ = ("form", "members", "value")

    def __init__(self, first: "Deferred") -> None:
        self.value, self.form, self.members = first.state.value, first.state.form, [weakref.ref(first)]

    def alive(self) -> list["Deferred"]:
        return [tensor for member in self.members if type(tensor := member()) is Deferred]


class State:
    __slots__ = ("aliases", "form", "owner", "requires_grad", "value")

    def __init__(self, value: Value, form: Form, owner: Owner) -> None:
        self.value, self.form, self.owner, self.requires_grad = value, form, owner, False
        self.aliases: Aliases | None = None
        """None until a view is taken."""

    @property
    def is_alone(self) -> bool:
        """Whether no other tensor shares its memory, and it has the layout of a new one."""
        return self.aliases is None or (len(self.aliases.alive()) == 1 and is_dense(*self.form[:2]))


def _described(read: Callable[[Form], Any]) -> Any:
    """A property that is answered in Python, without a trip through any mode."""
    return property(lambda tensor: read(tensor.state.form))


class Deferred(Tensor):
    """It has the form that stock's result would have, and a value in place of memory."""

    state: State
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
    """The hollow tensors that a call from C++ is replacing, and those of the last such call, which may still use them."""


_thread = _Thread()


def _released(nest: Any) -> Any:
    outer, _thread.replaced = _thread.replaced, []
    try:
        for tensor in tensors_in(nest):
            if type(tensor) is Deferred and "state" in vars(tensor):
                tensor.state.owner.release(tensor)
    finally:
        _thread.retired, _thread.replaced = _thread.replaced, outer
    if any(type(tensor) is Deferred for tensor in tensors_in(nest)):
        return tree_map_only(Deferred, lambda tensor: tensor.plain, nest)
    return nest


def forget_retired() -> None:
    _thread.retired = None


def deferred(value: Value, form: Form, owner: Owner, records: bool) -> Deferred:
    state = State(value, form, owner)
    if records and any(leaf.tensor.requires_grad for leaf in value.leaves()):  # type: ignore[union-attr]
        tensors: list[Any] = []
        outline = value.rebuilt(lambda leaf: tensors.append(leaf.tensor) or _Slot(leaf, len(tensors) - 1))  # type: ignore[func-returns-value]
        _thread.device, state.requires_grad = form.device, True
        tensor = _bridge((outline, form), *tensors)
    else:
        tensor = hollow(Deferred, *form[:4])
    tensor.state = state
    return tensor


def add_alias(view: Deferred, base: Deferred) -> None:
    aliases = view.state.aliases = base.state.aliases = base.state.aliases or Aliases(base)
    aliases.members.append(weakref.ref(view))


def overwrite(target: Deferred, result: Deferred) -> None:
    """What an in-place operator does to a tensor that ``is_alone``."""
    exchange(target, result)
    target.state = result.state


def settle(tensor: Deferred) -> None:
    """Turn the tensor and its aliases into plain tensors, with stock's strides and with memory of their own."""
    state = tensor.state
    if state.is_alone:
        value = state.value
        _become(tensor, plain := _shown(value, state.form))
        if value.tensor is plain:
            value.tensor = tensor
        return
    assert state.aliases is not None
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


class _Slot(Value):
    """Where the outline of a value has its leaf number ``at``."""

    __slots__ = ("at",)

    def __init__(self, leaf: Value, at: int) -> None:
        super().__init__(leaf.shape, leaf.dtype, ())
        self.at = at


class _Bridge(torch.autograd.Function):
    """The history of a deferred tensor, for a consumer that takes it before it can be made plain.

    An ``autograd.Function`` does so. For any other consumer this node is dropped, and never runs.
    """

    @staticmethod
    def forward(ctx: Any, description: tuple[Value, Form], *leaves: Tensor) -> Tensor:
        ctx.outline, form = description
        ctx.save_for_backward(*leaves)
        return hollow(Deferred, *form[:4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_double, needs = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad():
            leaves = [leaf.view_as(leaf) for leaf in ctx.saved_tensors]  # One leaf may be computed from another.
            result = ctx.outline.rebuilt(lambda slot: Computed(leaves[slot.at])).read()
        wanted = [leaf for leaf, is_needed in zip(leaves, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=is_double, allow_unused=True))
        return None, *(next(found) if is_needed else None for is_needed in needs)


_bridge = plain_apply(_Bridge)

"""What every value can do, and the values that are computed from the start."""

import contextvars
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._compat.subclasses import version_of
from ..._core.cache import cached
from ..._pad.pad import pad
from ...geometry.integers import channels_last, contiguous_strides, dense_strides
from .. import sizes
from ..symbolic import expected, expected_count
from ..traced import Traced, laid_out
from ..views import Shape as Shape
from ..views import Strides as Strides
from ..views import same_layout, view_of

Kind = TypeVar("Kind", bound="Value")

PASSES = contextvars.ContextVar[Counter[str] | None]("passes", default=None)
"""Where ``explain`` counts the fused passes."""

KEPT = contextvars.ContextVar[Callable[["Value"], None] | None]("kept", default=None)
"""What is told of each value that has been computed, while a rule is recorded."""


class Memory:
    """The storage that some values share. Once it ``is_shown`` to the model's code, that may write to it."""

    __slots__ = ("__weakref__", "is_shown")

    def __init__(self, is_shown: bool = False) -> None:
        self.is_shown = is_shown


class Value:
    """The elements of a tensor, in no particular layout. They never change.

    A value is pending until it has a ``tensor``. It then forgets its ``inputs``, so that they can be freed.
    """

    __slots__ = ("__weakref__", "dtype", "inputs", "memory", "shape", "tag", "tensor")
    memory: Memory
    holds_more: Any = False
    """Whether it is a copy of a part of a larger value, which stays in memory for as long as this one is pending."""
    is_linear: Any = False
    """Whether its gradient does not depend on the elements of its inputs."""
    is_sealed = False
    """Whether the rules take it as it is, and never look at its inputs."""

    def __init__(self, shape: Shape, dtype: torch.dtype, inputs: Any) -> None:
        self.shape, self.dtype, self.inputs = shape, dtype, inputs
        self.tensor: Tensor | None = None
        self.tag: object = None
        """What ``replay.py`` knows it by, once that has asked."""

    @property
    def nbytes(self) -> int:
        return expected_count(self.shape) * self.dtype.itemsize

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        """Its elements, written to ``out`` if that is given. The reader would like these ``strides``."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Compute what it reads. A reader does so before it allocates, since that may free as much."""
        for value in filter(None, self.inputs):
            value.read()

    def cast(self, dtype: torch.dtype) -> "Value | None":
        """This pending value in another dtype, if that takes no pass of its own."""
        return None

    def read(self, wish: Strides | None = None) -> Tensor:
        """Its elements, which the caller must not change. They have the strides of ``wish`` where that is free."""
        if self.tensor is None:
            self.memory = Memory()
            self.keep(self.compute(wish), self.memory)
        return self.tensor  # type: ignore[return-value]

    def read_as(self, strides: Strides) -> Tensor:
        """Its elements with exactly these dense strides."""
        return arranged(self.read(strides), strides)

    def write(self, out: Tensor, memory: Memory) -> None:
        """Put its elements in a part of a new tensor, which will have this ``memory``."""
        if self.tensor is None:
            self.memory = memory
            self.keep(self.compute(None, out), memory)
        else:
            copy_into(out, self.read())

    def keep(self, tensor: Tensor, memory: Memory) -> "Value":
        self.tensor, self.memory, self.inputs, self.tag = tensor, memory, (), None
        if (kept := KEPT.get()) is not None:
            kept(self)
        return self

    def rebuilt(self: Kind, inputs: Iterable["Value | None"], shape: Shape) -> Kind:
        """A pending value that does the same to other inputs."""
        value, own = object.__new__(type(self)), self.inputs
        Value.__init__(value, shape, self.dtype, tuple.__new__(type(own), inputs))
        for name in type(self).__slots__:
            setattr(value, name, getattr(self, name))
        return value

    def requires_grad(self) -> bool:
        return any(leaf.tensor.requires_grad for leaf in self.leaves())  # type: ignore[union-attr]

    def parts(self) -> list["Value"]:
        """Itself, and all that it would compute or read."""
        parts, opened = [self], set()
        for part in parts:
            if part.is_sealed:  # Many paths may lead to it.
                if part in opened:
                    continue
                opened.add(part)
            parts += filter(None, part.inputs)
        return parts

    def leaves(self) -> list["Value"]:
        """The computed values that it would read."""
        return [value for value in self.parts() if value.tensor is not None]


class Computed(Value):
    """A tensor that only the engine can see."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype, ())
        self.tensor, self.memory = tensor, Memory()


SHOWN = Memory(is_shown=True)


class Given(Value):
    """A tensor of the model's own. The scope computes all that reads it before any write that it can see."""

    __slots__ = ("version",)
    tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype, ())
        self.tensor, self.memory = tensor, SHOWN
        self.version = version_of(tensor) if len(self.shape) > 1 else None
        """A vector is a parameter, which the model does not write."""

    def read(self, wish: Strides | None = None) -> Tensor:
        if self.version is not None and version_of(self.tensor) != self.version:
            raise RuntimeError(
                "A tensor was written by another thread, by TorchScript or by a C++ extension while an optimized "
                "model had yet to read it. Call torch_fillops.restore on the module that makes this write."
            )
        return self.tensor


def pending(value: Value | None, kind: type[Kind]) -> Kind | None:
    """The value, if it is of this kind and can still be extended."""
    return value if type(value) is kind and value.tensor is None else None


def read_optional(value: Value | None) -> Tensor | None:
    return None if value is None else value.read()


def same(first: Value | None, second: Value | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    return first.tensor is not None and first.tensor is second.tensor


def count_pass(name: str) -> None:
    if (counts := PASSES.get()) is not None:
        counts[name] += 1


@cached()
def channels_last_strides(shape: Shape) -> Strides:
    return dense_strides(shape, channels_last(len(shape))) if len(shape) > 2 else contiguous_strides(shape)


def wish_for(source: Tensor, shape: Shape) -> Strides | None:
    """Only in 4 and 5 dims do our functions keep channels last by themselves."""
    is_last = len(shape) == 3 and source.stride(1) == 1 and source.stride(2) > 1
    return channels_last_strides(shape) if is_last else None


def as_wished(source: Traced, wish: Strides | None) -> Tensor:
    """With channels last if its result should have them so. In a graph, the step before it mostly makes that copy."""
    is_wanted = wish is not None and expected(wish[1]) == 1 != expected(source.stride(1))
    return laid_out(source, channels_last_strides(source.shape)) if is_wanted else source


def empty(like: Tensor, shape: Shape, strides: Strides, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=dtype)


def copy_into(out: Tensor, tensor: Tensor) -> Tensor:
    if out.nbytes < sizes.LEAST_COPY_BYTES or out.dim() < 2:
        return out.copy_(tensor)
    count_pass("copy")
    return pad(tensor, (), out=out)


def copied(tensor: Tensor, strides: Strides) -> Tensor:
    """A new tensor with these dense strides."""
    if type(tensor) is Traced:
        return laid_out(tensor, strides)
    if not (torch.is_grad_enabled() and tensor.requires_grad) or tensor.nbytes < sizes.LEAST_COPY_BYTES:
        return copy_into(empty(tensor, tensor.shape, strides, tensor.dtype), tensor)
    count_pass("copy")
    order = sorted(range(tensor.dim()), key=lambda dim: (-strides[dim], tensor.shape[dim] == 1))
    dense = pad(tensor.permute(order), (), memory_format=torch.contiguous_format)
    return _restrided(dense.permute([order.index(dim) for dim in range(len(order))]), strides)


def arranged(tensor: Tensor, strides: Strides) -> Tensor:
    """The tensor with these dense strides. Those of its unit dims count too, since torch judges a layout by them."""
    if type(tensor) is Traced:
        return laid_out(tensor, strides)
    if (own := tensor.stride()) == strides:
        return tensor
    return _restrided(tensor, strides) if same_layout(tensor.shape, own, strides) else copied(tensor, strides)


def _restrided(tensor: Tensor, strides: Strides) -> Tensor:
    return tensor if tensor.stride() == strides else view_of(tensor, tensor.shape, strides, 0)

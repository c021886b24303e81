"""The tensor on which the rules run inside ``torch.compile``. Each operator on it adds a node to the graph.

A compiler chooses the layouts of its tensors anew. So nothing here views memory by its strides or writes to a part of
a tensor: strides decide the speed of such a graph, and never its result.
"""

import contextvars
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .._compat.subclasses import without_function_protocol
from ..geometry.index_maps import IndexMap
from ..geometry.integers import contiguous_strides, reach
from .symbolic import expected, expected_count, expected_layout, hashable, identical


class Tracer(Protocol):
    result: Any
    """The ``Form`` of stock's result, for the node that a rule has been given."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Add the nodes of a call."""

    def faking(self) -> Any:
        """A context in which new tensors may have symbolic sizes."""


TRACER = contextvars.ContextVar[Tracer | None]("tracer", default=None)


class Traced(Tensor):
    """A node, and the fake tensor that it gives. Its ``nbytes`` are those that are ``expected``."""

    node: torch.fx.Node
    fake: Tensor
    _strides: tuple[int, ...]
    # These hide the properties of `Tensor`, which no instance could set.
    shape: torch.Size = None  # type: ignore[assignment]
    dtype = device = is_cuda = itemsize = nbytes = requires_grad = None  # type: ignore[assignment]

    @classmethod
    def of(cls, node: torch.fx.Node, fake: Tensor) -> "Traced":
        with without_function_protocol():
            tensor = torch.empty(0, device="meta").as_subclass(cls)
        names = "dtype", "device", "is_cuda", "itemsize", "requires_grad"
        vars(tensor).update({name: getattr(fake, name) for name in names}, node=node, fake=fake)
        nbytes = expected_count(fake.shape) * fake.itemsize
        vars(tensor).update(shape=hashable(fake.shape), _strides=hashable(fake.stride()), nbytes=nbytes)
        return tensor

    def stride(self, dim: Any = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def dim(self) -> int:
        return len(self._strides)

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_inference(self) -> bool:
        """It has no version, since nothing writes to a tensor that a value reads."""
        return True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = TRACER.get()
        assert tracer is not None
        return tracer.call(func, args, kwargs or {})


def may_write_parts() -> bool:
    """Whether a result may be written through ``out``, which neither autograd nor a compiler can follow well."""
    return not torch.is_grad_enabled() and TRACER.get() is None


def zeros_like_expected(tensor: Tensor) -> Tensor:
    """A real tensor, as a traced one is expected to be."""
    shape, strides = expected_layout(tensor)
    return torch.zeros(reach(shape, strides), dtype=tensor.dtype, device=tensor.device).as_strided(shape, strides)


def outermost_first(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return sorted(range(len(shape)), key=lambda dim: (-expected(strides[dim]), expected(shape[dim]) == 1))


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if [*order] == sorted(order) else tensor.permute([*order])


def _restored(tensor: Tensor, order: list[int]) -> Tensor:
    return _permuted(tensor, [order.index(dim) for dim in range(len(order))])


def laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor, or a copy, that is dense in the order of these strides."""
    if identical(tensor.stride(), strides):
        return tensor
    dense = _permuted(tensor, order := outermost_first(tensor.shape, strides)).contiguous()
    if not identical(dense.stride(), contiguous_strides(dense.shape)):  # torch judges a layout by unit dims too.
        dense = _with_units_anew(dense, dense.shape)
    return _restored(dense, order)


def picked(source: Tensor, index_map: IndexMap, strides: Sequence[int]) -> Tensor:
    """The elements of a gather: a view if the source's layout allows that, and else a copy with these strides."""
    is_view = all(len(factors) < 2 for factors in index_map.dims)
    order = [*range(len(strides))] if is_view else outermost_first(index_map.shape, strides)
    factors = [factor for dim in order for factor in reversed(index_map.dims[dim])]
    moving = sorted(
        (at for at, (_, step) in enumerate(factors) if expected(step)), key=lambda at: -expected(factors[at][1])
    )
    digits = _digits(source, [factors[at] for at in moving], index_map.offset)
    digits = _permuted(digits, [moving.index(at) for at in sorted(moving)])
    tensor = _reshaped(digits, [size if at in moving else 1 for at, (size, _) in enumerate(factors)])
    if len(moving) < len(factors):
        tensor = tensor.expand([size for size, _ in factors])
    return _restored(_reshaped(tensor, [index_map.shape[dim] for dim in order]), order)


def _reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Inductor compares the sizes of a reshape that keeps the rank, and guards that they stay unequal."""
    if identical((*tensor.shape,), (*shape,)):
        return tensor
    old, new = (tuple(size for size in each if not identical(size, 1)) for each in (tensor.shape, shape))
    return _with_units_anew(tensor, shape) if identical(old, new) else tensor.reshape(shape)


def _with_units_anew(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """For a shape that differs in unit dims alone. They get the strides that a contiguous tensor would have."""
    if units := [dim for dim, size in enumerate(tensor.shape) if identical(size, 1)]:
        tensor = tensor.squeeze(units)
    index = tuple(None if identical(size, 1) else slice(None) for size in shape)
    return tensor[index] if None in index else tensor


def _digits(source: Tensor, factors: list[tuple[int, int]], offset: int) -> Tensor:
    """A dim for each ``(size, step)``, in the row-major numbering of the source. The steps fall."""
    counts = {expected(step): (size, step) for size, step in factors}
    spans = [(expected(step), expected(size) * expected(step)) for size, step in factors]
    for step in (*contiguous_strides(source.shape), 1):  # Joining dims that it need not would take a copy.
        if not any(first <= expected(step) < end for first, end in spans):
            counts[expected(step)] = 1, step
    digits = [counts[key] for key in sorted(counts, reverse=True)]
    outer, shape, index, rest = source.numel(), [], [], offset
    for size, step in digits:
        (extent, gap), (first, rest) = divmod(outer, step), divmod(rest, step)
        if gap or first + size > extent or len(counts.keys() & {first for first, _ in spans}) < len(factors):
            return _windows(source, factors, offset)
        shape.append(extent)
        index.append(slice(None) if identical(size, extent) else slice(first, first + size))
        outer = step
    tensor = _reshaped(source, shape)
    if any(part.stop is not None for part in index):
        tensor = tensor[tuple(index)]
    return _reshaped(tensor, [size for size, _ in factors])


def _windows(source: Tensor, factors: list[tuple[int, int]], offset: int) -> Tensor:
    """The same for any steps, such as every other element of an odd number."""
    spans = [1 + sum((size - 1) * step for size, step in factors[at:]) for at in range(len(factors) + 1)]
    tensor = source.reshape(-1).narrow(0, offset, spans[0])
    for (_, step), span in zip(factors, spans[1:], strict=True):
        tensor = tensor.unfold(-1, span, step)
    return tensor.squeeze(-1)

"""Values that only rearrange or repeat another's elements: views, upsampling, shuffles and copies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.cache import cached
from ...geometry import index_maps as maps
from ...geometry.index_maps import IndexMap
from ...geometry.integers import contiguous_strides
from ..symbolic import expected, expected_count, identical
from ..traced import Traced, picked
from ..views import view_of
from .base import Memory, Shape, Strides, Value, channels_last_strides, copied, copy_into, empty, pending, same

identity = cached()(maps.identity)
_composed = cached()(maps.composed)


class Gather(Value):
    """It is a view of its source if the source's layout allows that, and otherwise one copy."""

    __slots__ = ("map",)
    is_linear = True

    def __init__(self, source: Value, index_map: IndexMap) -> None:
        super().__init__(_shape_of(index_map), source.dtype, (source,))
        self.map = index_map

    @property
    def covers_source(self) -> bool:
        return expected(self.map.distinct) >= expected_count(self.inputs[0].shape)

    def cast(self, dtype: torch.dtype) -> Value | None:
        source = self.inputs[0]
        inner = source.cast(dtype) if source.tensor is None and self.covers_source else None
        return inner and gathered(inner, self.map)

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        source: Value = self.inputs[0]
        tensor, memory = source.read(), source.memory
        strides = out.stride() if out is not None else strides or channels_last_strides(self.shape)
        if type(tensor) is Traced:
            return picked(tensor, self.map, strides)
        if (route := _route(self.map, source.shape, tensor.stride(), strides)) is None:
            tensor, memory = copied(tensor, contiguous_strides(source.shape)), Memory()
            route = _route(self.map, source.shape, tensor.stride(), strides)
            assert route is not None
        view = view_of(tensor, route.sizes, route.source_strides, route.offset)
        if out is not None:
            copy_into(out.as_strided(route.sizes, route.result_strides), view)
            return out
        if route.is_view:
            self.memory = memory
            return view
        if torch.is_grad_enabled() and view.requires_grad:
            return view_of(copied(view, route.result_strides), self.shape, strides, 0)
        result = empty(view, self.shape, strides, self.dtype)
        copy_into(result.as_strided(route.sizes, route.result_strides), view)
        return result


class Compact(Value):
    """A copy of a part of a larger value, made so that the larger one can be freed."""

    __slots__ = ()
    holds_more = is_linear = True

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        tensor = self.inputs[0].read()
        return copied(tensor, strides or channels_last_strides(self.shape)) if out is None else copy_into(out, tensor)


class _Route(NamedTuple):
    """A gather as a copy between two views, which have a dim for each factor."""

    sizes: Shape
    source_strides: Strides
    result_strides: Strides
    offset: int
    is_view: bool


@cached()
def _route(index_map: IndexMap, shape: Shape, strides: Strides, result_strides: Strides) -> _Route | None:
    if (placed := maps.composed(index_map, maps.strided(shape, strides))) is None:
        return None
    dims = []
    for factors, step in zip(placed.dims, result_strides, strict=True):
        if not factors:  # torch judges a layout by a unit dim's stride too, so that must span the dims inside it.
            inside = (own for own, other in zip(placed.dims, result_strides, strict=True) if other < step)
            dims.append((1, max([step, *(size * stride for own in inside for size, stride in own)]), step))
        for at in reversed(range(len(factors))):
            dims.append((*factors[at], step * math.prod(size for size, _ in factors[:at])))
    sizes, source_strides, steps = zip(*dims, strict=True) if dims else ((), (), ())
    return _Route(sizes, source_strides, steps, placed.offset, is_view=len(dims) == len(placed.dims))


@cached()
def _shape_of(index_map: IndexMap) -> torch.Size:
    return torch.Size(index_map.shape)


def as_gather(value: Value) -> tuple[Value, IndexMap]:
    """What a value reads, and how. Any but a pending gather reads itself."""
    gather = pending(value, Gather)
    return (gather.inputs[0], gather.map) if gather else (value, identity(value.shape))


def same_elements(first: Value, second: Value) -> bool:
    (a, of_a), (b, of_b) = as_gather(first), as_gather(second)
    return same(a, b) and identical(of_a, of_b)


@cached()
def _is_shuffle(index_map: IndexMap) -> bool:
    """A finished pixel shuffle takes a copy. Its views share that, where each composed gather would make its own."""
    return len(index_map.dims) <= 5 and any(sum(stride > 0 for _, stride in dim) > 1 for dim in index_map.dims[2:])


def gathered(value: Value, index_map: IndexMap) -> Value:
    """A gather of a gather is one gather where their maps compose, and none where they cancel."""
    if (inner := pending(value, Gather)) and not _is_shuffle(inner.map) and (both := _composed(index_map, inner.map)):
        return gathered(inner.inputs[0], both)
    return value if identical(index_map, identity(value.shape)) else Gather(value, index_map)


def reshaped(value: Value, shape: Sequence[int]) -> Value:
    return gathered(value, identity(tuple(shape)))


def permuted(value: Value, order: Sequence[int]) -> Value:
    dims = identity(value.shape).dims
    return gathered(value, IndexMap(tuple([dims[dim] for dim in order])))


def moved(value: Value, start: int, end: int) -> Value:
    """``movedim``."""
    order = [dim for dim in range(len(value.shape)) if dim != start]
    order.insert(end, start)
    return value if start == end else permuted(value, order)


def unshuffled(value: Value, factor: int) -> Value:
    """``F.pixel_unshuffle`` of a batch of images."""
    batch, channels, height, width = value.shape
    parts = reshaped(value, (batch, channels, height // factor, factor, width // factor, factor))
    shape = batch, channels * factor**2, height // factor, width // factor
    return reshaped(permuted(parts, (0, 1, 3, 5, 2, 4)), shape)


def narrowed(value: Value, dim: int, start: int, size: int) -> Value:
    return gathered(value, _narrowing(value.shape, dim, start, size))


@cached()
def _narrowing(shape: Shape, dim: int, start: int, size: int) -> IndexMap:
    strides = contiguous_strides(shape)
    return maps.strided((*shape[:dim], size, *shape[dim + 1 :]), strides, start * strides[dim])


_repeating = cached()(maps.repeated)


def repeated(value: Value, each: Shape, whole: Shape | None = None) -> Value:
    """Nearest upsampling by ``each``, and then ``Tensor.repeat`` by ``whole``."""
    return gathered(value, _repeating(value.shape, each, whole or (1,) * len(each)))


def repeats_of(value: Value) -> Shape:
    """The factors by which a pending value upsamples its dims after the first two."""
    gather = pending(value, Gather)
    return (1, 1, *maps.repeats_of(gather.map)[2:]) if gather and len(value.shape) > 2 else (1,) * len(value.shape)


def unrepeated(value: Value, each: Shape) -> Value:
    """The value before it was upsampled by ``each``, which must divide its ``repeats_of``."""
    source, index_map = as_gather(value)
    return gathered(source, maps.unrepeated(index_map, each))


@cached()
def permutation_in(index_map: IndexMap, shape: Shape) -> tuple[int, ...] | None:
    """The order for which ``permuted`` gives this map of a source of this shape, if there is one."""
    left, order = dict(enumerate(maps.identity(shape).dims)), []
    for factors in index_map.dims:
        if (dim := next((dim for dim, own in left.items() if identical(own, factors)), None)) is None:
            return None
        order.append(dim)
        del left[dim]
    return tuple(order) if len(order) == len(shape) else None

"""The sizes of a graph with dynamic shapes, in a form that the rules can use as they do integers."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from .._compat.sizes import expected as expected
from .algebra import quotient, simplified


class Size(torch.SymInt):
    """A ``SymInt`` that can be a key of a cache. A comparison adds a guard, unless it holds for all sizes.

    Its hash is that of its ``key``, which stands for its expression. So no cache takes it for one that is equal now.
    """

    def __init__(self, node: Any, key: Hashable) -> None:
        super().__init__(node)
        self.key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return _divided(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return _divided(other, self)

    def __floordiv__(self, other: Any) -> Any:
        return _divided(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return _divided(other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return _divided(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return _divided(other, self)[1]


def _divided(first: Any, second: Any) -> tuple[Any, Any]:
    first, second = hashable((first, second))  # A guard may have fixed either since.
    if type(second) is not Size:
        dividend = torch.SymInt(first.node) if type(first) is Size else first
        return hashable((dividend // second, dividend % second))
    count = hashable(quotient(first, second))
    rest = first - count * second
    if more := expected(rest) // expected(second):
        count, rest = count + more, rest - more * second
    is_floor = 0 <= rest < second  # It is so now, and this guards it.
    assert is_floor
    return count, rest


def _arithmetic(name: str) -> Callable[..., Any]:
    method = getattr(torch.SymInt, name)
    return lambda *sizes: hashable(method(*sizes))


def _comparison(name: str) -> Callable[[Size, Any], Any]:
    method, of_equals = getattr(torch.SymInt, name), getattr(operator, name)(0, 0)

    def compare(size: Size, other: Any) -> Any:
        if type(other) is Size and other.key == size.key:
            return of_equals
        return bool(method(size, other)) if isinstance(other, (int, torch.SymInt)) else NotImplemented

    return compare


for _name in ("add", "sub", "mul"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Size, _method, _arithmetic(_method))
Size.__neg__ = _arithmetic("__neg__")  # type: ignore[method-assign]
for _name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Size, _name, _comparison(_name))

INTEGERS = frozenset({int, Size})


def hashable(sizes: Any) -> Any:
    """One size, or a tuple or a list of them, with a ``Size`` or an ``int`` in place of each ``SymInt``."""
    if isinstance(sizes, torch.SymInt):
        size, key = simplified(sizes)
        return size if key is None else Size(size.node, key)
    return type(sizes)([*map(hashable, sizes)]) if type(sizes) in (tuple, list, torch.Size) else sizes


def expected_count(shape: Iterable[int]) -> int:
    return math.prod(map(expected, shape))


def expected_layout(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Its shape and its strides."""
    return [*map(expected, tensor.shape)], [*map(expected, tensor.stride())]


def identical(first: object, second: object) -> bool:
    """Whether they are equal for all sizes, where a false answer only costs speed. It adds no guard."""
    return hash(first) == hash(second) and first == second

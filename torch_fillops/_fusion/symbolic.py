"""The sizes of a graph with dynamic shapes, in a form that the rules can use as they do integers."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch


class Size(torch.SymInt):
    """A ``SymInt`` that can be a key of a cache. A comparison adds a guard, unless it holds for all sizes.

    Two sizes have one hash only if they are the same expression, so no cache takes one for another that is equal now.
    """

    def __init__(self, node: Any) -> None:
        super().__init__(node)
        self._hash = hash((id(node.shape_env), node.expr))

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
    """A stride either divides an offset, or goes into it equally often for all sizes. torch sees only the first."""
    dividend, divisor = (torch.SymInt(each.node) if type(each) is Size else each for each in (first, second))
    if type(second) is not Size:
        return hashable((dividend // divisor, dividend % divisor))
    if not identical((count := hashable(dividend // divisor)) * second, first):
        guess = expected(first) // expected(second)
        count = guess if 0 <= first - guess * second < second else count
    return count, first - count * second


def _arithmetic(name: str) -> Callable[..., Any]:
    method = getattr(torch.SymInt, name)
    return lambda *sizes: hashable(method(*sizes))


def _comparison(name: str) -> Callable[[Size, Any], Any]:
    method, of_equals = getattr(torch.SymInt, name), getattr(operator, name)(0, 0)

    def compare(size: Size, other: Any) -> Any:
        if type(other) is Size and other._hash == size._hash:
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
        return Size(sizes.node) if sizes.node.expr.free_symbols else int(sizes.node.expr)
    return type(sizes)([*map(hashable, sizes)]) if type(sizes) in (tuple, list, torch.Size) else sizes


def expected(size: Any) -> Any:
    """Its value in the call that is being compiled. That adds no guard, so it may decide speed, but never a result."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def expected_count(shape: Iterable[int]) -> int:
    return math.prod(map(expected, shape))


def identical(first: object, second: object) -> bool:
    """Whether they are equal for all sizes, where a false answer only costs speed. It adds no guard."""
    return hash(first) == hash(second) and first == second

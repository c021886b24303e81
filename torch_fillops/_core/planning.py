"""Plans for shapes that have not been seen before, in a fraction of the planner's time.

A planner makes hundreds of small Python calls, and a ragged workload needs a new plan at every step. But shapes that
differ only in their sizes nearly always take the same path through it. So a path that has been taken a few times is
traced once, with ``geometry/symbols.py``, into a function of plain arithmetic whose guards say when it applies.
"""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, TypeVar

from ..geometry.symbols import NAMESPACE, Symbol, Trace
from .cache import cached

Plan = TypeVar("Plan")
Program = Callable[..., Any]
"""From the integers in a planner's arguments to its plan, or to the number of the guard that they fail."""

_PLANS_BEFORE_A_TRACE = 3
"""A trace costs as much as about five plans."""
_MOST_PROGRAMS = 64
_CACHED_FORMS = 128


@dataclasses.dataclass(slots=True)
class _Branch:
    """The calls that fail the same guards. They share a program, once there have been enough of them."""

    plans: int = 0
    program: Program | None = None
    exits: "defaultdict[int, _Branch]" = dataclasses.field(default_factory=lambda: defaultdict(_Branch))


@dataclasses.dataclass(slots=True)
class _Family:
    """The calls whose arguments differ only in their integers."""

    root: _Branch = dataclasses.field(default_factory=_Branch)
    programs: int = 0
    first: list[int] | None = None
    varying: frozenset[int] = frozenset()
    """The places of the integers that have not always been those of the first call."""


def planned(planner: Callable[..., Plan]) -> Callable[..., Plan]:
    """``cached``, for a pure function whose sizes seldom come twice.

    Its arguments may hold integers in tuples at any depth, and its plan in tuples and dataclasses.
    """
    families = cached(_CACHED_FORMS)(lambda form: _Family())

    @cached()
    def plan(*args: Hashable) -> Plan:
        numbers: list[int] = []
        family = families(_form(args, numbers))
        branch = family.root
        while branch.program is not None:
            if type(result := branch.program(*numbers)) is not int:
                return result
            branch = branch.exits[result]
        result = planner(*args)  # Before any trace, so that errors and Triton's constants never hold a symbol.
        family.first = family.first or numbers
        family.varying |= {place for place, number in enumerate(family.first) if number != numbers[place]}
        branch.plans += 1
        if branch.plans >= _PLANS_BEFORE_A_TRACE and family.programs < _MOST_PROGRAMS:
            family.programs += 1
            branch.program = trace(planner, args, family.varying)
        return result

    return plan


def trace(planner: Callable[..., Any], args: tuple[Any, ...], varying: Collection[int]) -> Program:
    """The planner's path for these arguments. Integers that are not at ``varying`` places must keep their values."""
    numbers: list[int] = []
    _form(args, numbers)
    traced, namespace = Trace(), {**NAMESPACE, "record": tuple.__new__}
    symbols = [Symbol(traced, f"n{place}", number) for place, number in enumerate(numbers)]
    given = (symbol if place in varying else operator.index(symbol) for place, symbol in enumerate(symbols))
    result = planner(*_with_numbers(args, given))
    lines = [*traced.lines, f"return {_source(result, namespace) or _constant(result, namespace)}"]
    exec("\n    ".join([f"def program({', '.join(map(repr, symbols))}):", *lines]), namespace)
    return namespace["program"]  # type: ignore[return-value]


def _form(args: tuple[Any, ...], numbers: list[int]) -> tuple[Any, ...]:
    """The arguments with the type ``int`` in place of each integer, which goes to ``numbers``."""
    form: list[Any] = []
    for arg in args:
        if type(arg) is int:
            numbers.append(arg)
            form.append(int)
        else:
            form.append(_form(arg, numbers) if isinstance(arg, tuple) else arg)
    return tuple(form)


def _with_numbers(arg: Any, numbers: Iterator[Any]) -> Any:
    if not isinstance(arg, tuple):
        return next(numbers) if type(arg) is int else arg
    fields = [_with_numbers(field, numbers) for field in arg]
    return arg._make(fields) if hasattr(arg, "_make") else tuple(fields)  # A `torch.Size` holds only integers.


def _source(value: Any, namespace: dict[str, Any]) -> str | None:
    """An expression that builds the value, or None if it holds no symbol."""
    if type(value) is Symbol:
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        items = _source(fields, namespace)
        return items and f"{_constant(type(value), namespace)}(*{items})"
    if not isinstance(value, tuple) or not any(sources := [_source(field, namespace) for field in value]):
        return None
    items = "".join(f"{source or _constant(field, namespace)}, " for source, field in zip(sources, value, strict=True))
    return f"({items})" if type(value) is tuple else f"record({_constant(type(value), namespace)}, ({items}))"


def _constant(value: Any, namespace: dict[str, Any]) -> str:
    if value is None or type(value) is int:
        return repr(value)
    namespace[name := f"c{len(namespace)}"] = value
    return name

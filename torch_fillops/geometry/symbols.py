"""Integers that write down what is done with them, so that a planner's work can be repeated as plain arithmetic.

A ``Symbol`` has a value, and behaves as that value does. Arithmetic on it adds a line to its ``Trace``. So does every
decision that depends on it: a comparison, or a use as an index or a key. That line is a guard, which leaves the traced
function if other numbers would decide differently. A symbol is no ``int``, so nothing can read its value unrecorded.
"""

import math
import operator
from collections.abc import Callable
from typing import Any


class Trace:
    """The body of a function. Each guard that fails returns a number of its own."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._symbols: dict[str, Symbol] = {}
        self._guarded: set[str] = set()

    def symbol(self, expression: str, value: Any) -> "Symbol":
        if (known := self._symbols.get(expression)) is None:
            known = self._symbols[expression] = Symbol(self, f"v{len(self.lines)}", value)
            self.lines.append(f"{known} = {expression}")
        return known

    def guard(self, condition: str, holds: bool) -> bool:
        if condition not in self._guarded:
            self._guarded.add(condition)
            self.lines.append(f"if {'not ' * holds}({condition}): return {len(self.lines)}")
        return holds


def _arithmetic(sign: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    """The method for an operator, and its reflection. An operand that is ``neutral`` on the right changes nothing."""

    def method(symbol: "Symbol", other: Any) -> Any:
        if type(other) is int and other == neutral:
            return symbol
        return _apply(symbol.trace.symbol, symbol, sign, function, other)

    def reflected(symbol: "Symbol", other: Any) -> Any:
        return _apply(symbol.trace.symbol, other, sign, function, symbol)

    return method, method if sign in ("+", "*") else reflected


def _comparison(sign: str, function: Callable[[Any, Any], bool]) -> Any:
    return lambda symbol, other: _apply(symbol.trace.guard, symbol, sign, function, other)


def _apply(record: Callable[[str, Any], Any], left: Any, sign: str, function: Callable[..., Any], right: Any) -> Any:
    if not (isinstance(left, _OPERANDS) and isinstance(right, _OPERANDS)):
        return NotImplemented
    return record(f"{_text(left)} {sign} {_text(right)}", function(_value(left), _value(right)))


class Symbol:
    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> "Symbol":
        return self.trace.symbol(f"-{self}", -self.value)

    def __abs__(self) -> "Symbol":
        return self.trace.symbol(f"abs({self})", abs(self.value))

    def bit_length(self) -> "Symbol":
        return self.trace.symbol(f"{self}.bit_length()", self.value.bit_length())

    def __bool__(self) -> bool:
        return self.trace.guard(self.name, bool(self.value))

    def __index__(self) -> int:
        """The value itself. The trace then holds only where the symbol has that value."""
        self.trace.guard(f"{self} == {self.value}", True)
        return self.value

    def __hash__(self) -> int:
        return hash(operator.index(self))

    def __repr__(self) -> str:
        return self.name


_OPERANDS = (Symbol, int, float)

KNOWN_INTEGERS = (int, Symbol)
"""The types of a size whose value the host has, which is not so for a ``torch.SymInt``."""

NAMESPACE = {"gcd": math.gcd, "inf": math.inf}
"""What the lines of a trace need besides Python's builtins."""


def _without_guards(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function`` as one line of a trace. On its own it would compare its arguments, or read their values."""

    def traced(*numbers: Any) -> Any:
        for number in numbers:
            if type(number) is Symbol:
                text = f"{function.__name__}({', '.join(map(_text, numbers))})"
                return number.trace.symbol(text, function(*map(_value, numbers)))
        return function(*numbers)

    return traced


gcd, largest = _without_guards(math.gcd), _without_guards(max)


def _text(number: Any) -> str:
    return number.name if type(number) is Symbol else f"({number + 0!r})"  # The sum makes a bool or an enum an int.


def _value(number: Any) -> Any:
    return number.value if type(number) is Symbol else number

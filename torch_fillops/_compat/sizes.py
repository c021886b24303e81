"""The private side of a ``torch.SymInt``: its expression, and its value in the call that is being compiled."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch


def expected(size: Any) -> Any:
    """Its value in the call that is being compiled. That adds no guard, so it may decide speed, but never a result."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
}


def computed(size: torch.SymInt, inputs: Mapping[Any, Any], call: Callable[..., Any]) -> Any:
    """What ``call(function, *operands)`` makes of the steps from the ``inputs`` to a size. Those are by their sizes."""
    known = {given.node.expr: operand for given, operand in inputs.items()}

    def of(part: Any) -> Any:
        if part in known:
            return known[part]
        if part.is_Integer or part.is_Float:
            return int(part) if part.is_Integer else float(part)
        function, (first, *others) = _OPERATIONS[type(part).__name__], map(of, part.args)
        return functools.reduce(functools.partial(call, function), others, first) if others else call(function, first)

    try:
        return of(size.node.expr)
    except KeyError:  # The graph then serves this size alone.
        return int(size)


def expression_of(size: Any) -> Any:
    """Its expression in sympy. An ``int`` is its own."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def graph_of(size: torch.SymInt) -> int:
    """The same for all sizes of one compilation."""
    return id(size.node.shape_env)


def size_like(other: torch.SymInt, expression: Any) -> Any:
    """The size of that compilation which has this expression."""
    environment = other.node.shape_env
    return environment.create_symintnode(expression, hint=int(expression.xreplace(environment.backed_var_to_val)))


def floor_division(dividend: Any, divisor: Any) -> Any:
    from torch.utils._sympy.functions import FloorDiv  # Slow to import; any symbolic size has loaded it.

    return FloorDiv(dividend, divisor)

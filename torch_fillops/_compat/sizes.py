"""The algebra behind a ``torch.SymInt``. torch leaves ``(n * n) // n`` as it is, so this divides polynomials itself."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping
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


def simplified(size: torch.SymInt) -> tuple[Any, Hashable]:
    """Its node in the simplest form, or an ``int``. Then a key that all equal polynomials of one graph share."""
    node, environment = size.node, size.node.shape_env
    expression = _without_exact_divisions(node.expr)
    for largest in _at_least_one(expression):  # Strides are so written in case a tensor is empty.
        if environment.evaluate_expr(largest.args[1] >= 1):
            expression = _without_exact_divisions(expression.xreplace({largest: largest.args[1]}))
    if not (expanded := _expanded(expression)).free_symbols:
        return int(expanded), 0
    if expression != node.expr:
        node = environment.create_symintnode(expression, hint=node.hint).node
    return node, (id(environment), expanded)


def quotient(dividend: Any, divisor: torch.SymInt) -> Any:
    """That of two polynomials, which leaves a remainder of any sign."""
    environment = divisor.node.shape_env
    found, _ = _divided(dividend.node.expr if isinstance(dividend, torch.SymInt) else dividend, divisor.node.expr)
    return environment.create_symintnode(found, hint=int(found.xreplace(environment.backed_var_to_val)))


@functools.lru_cache(4096)
def _divided(dividend: Any, divisor: Any) -> tuple[Any, bool]:
    """The quotient, and whether it is the floor for all sizes."""
    import sympy  # Slow to import; any symbolic size has loaded it.
    from torch.utils._sympy.functions import FloorDiv

    whole, rest = sympy.div(_expanded(sympy.sympify(dividend)), _expanded(divisor))
    top, bottom = sympy.factor(whole).as_numer_denom()
    return FloorDiv(top, bottom), rest == 0


@functools.lru_cache(4096)
def _without_exact_divisions(expression: Any) -> Any:
    def exactly(division: Any) -> Any:
        found, is_exact = _divided(*division.args)
        return found if is_exact else division

    return expression.replace(lambda part: _is_division(part) and bool(part.args[1].free_symbols), exactly)


def _is_division(part: Any) -> bool:
    return type(part).__name__ in ("FloorDiv", "CleanDiv")


@functools.lru_cache(4096)
def _at_least_one(expression: Any) -> list[Any]:
    calls = (part for part in expression.find(lambda part: type(part).__name__ == "Max"))
    return sorted(
        (call for call in calls if len(call.args) == 2 and call.args[0] == 1), key=lambda call: -len(str(call))
    )


@functools.lru_cache(4096)
def _expanded(expression: Any) -> Any:
    return expression.expand()

"""Exact division of symbolic sizes, as polynomials. torch leaves even ``(n * n) // n`` as it is."""

from collections.abc import Hashable
from typing import Any

import torch

from .._compat.sizes import expression_of, floor_division, graph_of, size_like
from .._core.cache import cached

_EXPRESSIONS = 4096


def simplified(size: torch.SymInt) -> tuple[Any, Hashable]:
    """The size in its simplest form, or an ``int``. Then a key that all equal polynomials of one graph share."""
    expression = _without_exact_divisions(expression_of(size))
    for largest in _at_least_one(expression):  # Strides are so written in case a tensor is empty.
        if size_like(size, largest.args[1]) >= 1:
            expression = _without_exact_divisions(expression.xreplace({largest: largest.args[1]}))
    if not (expanded := _expanded(expression)).free_symbols:
        return int(expanded), None
    return size if expression == expression_of(size) else size_like(size, expression), (graph_of(size), expanded)


def quotient(dividend: Any, divisor: torch.SymInt) -> Any:
    """That of two polynomials, which leaves a remainder of any sign."""
    return size_like(divisor, _divided(expression_of(dividend), expression_of(divisor))[0])


@cached(_EXPRESSIONS)
def _divided(dividend: Any, divisor: Any) -> tuple[Any, bool]:
    """The quotient, and whether it is the floor for all sizes."""
    import sympy  # Slow to import; any symbolic size has loaded it.

    whole, rest = sympy.div(_expanded(sympy.sympify(dividend)), _expanded(divisor))
    return floor_division(*sympy.factor(whole).as_numer_denom()), rest == 0


@cached(_EXPRESSIONS)
def _without_exact_divisions(expression: Any) -> Any:
    def is_by_a_size(part: Any) -> bool:
        return type(part).__name__ in ("FloorDiv", "CleanDiv") and bool(part.args[1].free_symbols)

    def exactly(division: Any) -> Any:
        found, is_exact = _divided(*division.args)
        return found if is_exact else division

    return expression.replace(is_by_a_size, exactly)


@cached(_EXPRESSIONS)
def _at_least_one(expression: Any) -> list[Any]:
    """Its parts of the form ``Max(1, n)``, each before those inside it."""
    parts = expression.find(lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1)
    return sorted(parts, key=lambda part: -len(str(part)))


@cached(_EXPRESSIONS)
def _expanded(expression: Any) -> Any:
    return expression.expand()

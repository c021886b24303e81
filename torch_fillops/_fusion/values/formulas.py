"""Operators that wait in case they are part of a norm or an activation that the model spells out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Shape, Strides, Value, copy_into, pending


class Term(NamedTuple):
    """What a formula is known to be, as a function of ``x``."""

    name: str
    x: Value
    dim: int = 0
    """The dim of a mean."""
    eps: float = 0.0
    alpha: Value | None = None
    bias: Value | None = None
    """These two are those of ``sin(alpha * (x + bias))``."""


class Formula(Value):
    """If nothing completes the pattern, ``function`` is torch's own operator, on the elements of the inputs."""

    __slots__ = ("function", "term")

    def __init__(
        self, shape: Shape, dtype: torch.dtype, function: Callable[..., Tensor], inputs: Sequence[Value], term: Term
    ) -> None:
        super().__init__(shape, dtype, tuple(inputs))
        self.function = function
        self.term: Term | None = term

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        result = self.function(*(value.read() for value in self.inputs)).to(self.dtype)
        self.term = None
        return result if out is None else copy_into(out, result)


def term_of(value: Value | None, *names: str) -> Term | None:
    """What a pending formula is, if that has one of these names."""
    formula = pending(value, Formula)
    return formula.term if formula and formula.term and formula.term.name in names else None

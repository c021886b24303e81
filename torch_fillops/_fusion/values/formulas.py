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
    """If nothing completes the pattern, it is torch's own ``function`` of the ``arguments``.

    Among those, ``Tensor`` stands for the next of the inputs. The last three inputs are the values of the term.
    """

    __slots__ = ("arguments", "function", "term")

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        function: Callable[..., Tensor],
        arguments: Sequence[object],
        term: Term,
    ) -> None:
        inputs = [argument for argument in arguments if isinstance(argument, Value)]
        super().__init__(shape, dtype, (*inputs, term.x, term.alpha, term.bias))
        self.arguments = tuple(Tensor if isinstance(argument, Value) else argument for argument in arguments)
        self.function, self.term = function, (term.name, term.dim, term.eps)

    @property
    def operands(self) -> Sequence[Value]:
        return self.inputs[: self.arguments.count(Tensor)]

    def prepare(self) -> None:
        """The values of its term may never be needed."""

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        inputs = iter(self.inputs)
        result = self.function(*[next(inputs).read() if each is Tensor else each for each in self.arguments])
        return result.to(self.dtype) if out is None else copy_into(out, result.to(self.dtype))


def term_of(value: Value | None, *names: str) -> Term | None:
    """What a pending formula is, if that has one of these names."""
    if (formula := pending(value, Formula)) is None or formula.term[0] not in names:
        return None
    (name, dim, eps), (x, alpha, bias) = formula.term, formula.inputs[-3:]
    return Term(name, x, dim, eps, alpha, bias)

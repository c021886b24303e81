"""Norms and activations that a model spells out in arithmetic.

Each operator that could be part of one gives a formula with a ``Term``, and the last one gives the chain.

| Spelling | Terms, in order |
| --- | --- |
| ``x * sigmoid(x)`` | sigmoid |
| ``x * rsqrt(mean(x ** 2) + eps)``, or over ``sqrt`` | square, mean square, root or inverse root |
| The same of ``x - mean(x)`` | mean, centred |
| ``x + (alpha + 1e-9).reciprocal() * sin(alpha * x) ** 2`` | guarded, inverse, sine, squared sine, wave |
"""

import torch

from ..values.base import Value, pending, same
from ..values.chains import Chain, Options, activated, as_line, normed, unwidened, without_bias
from ..values.formulas import Term, term_of
from ..values.gathers import moved, same_elements

SNAKE_EPS = 1e-9


def squared(value: Value) -> Term:
    return sine._replace(name="squared sine") if (sine := term_of(value, "sine")) else Term("square", unwidened(value))


def averaged(value: Value, dim: int) -> Term:
    square = term_of(value, "square")
    return square._replace(name="mean square", dim=dim) if square else Term("mean", unwidened(value), dim)


def rooted(value: Value, name: str) -> Term | None:
    """``name`` is ``"root"`` or ``"inverse root"``."""
    return (term := term_of(value, "mean square")) and term._replace(name=name)


def inverted(value: Value) -> Term | None:
    term = term_of(value, "root", "guarded")
    return term and term._replace(name="inverse root" if term.name == "root" else "inverse")


def sine_of(value: Value) -> Term | None:
    chain = pending(value, Chain)
    if chain and chain.options == Options() and chain.has_only_vectors and chain.inputs.scale:
        source, bias, *_, scale, shift, _, _ = chain.inputs
        return None if shift else Term("sine", source, alpha=scale, bias=bias)
    return None


def plus_number(value: Value, number: float) -> Term | None:
    if (term := term_of(value, "mean square")) and number >= 0:
        return term._replace(eps=term.eps + number)
    return Term("guarded", value) if number == SNAKE_EPS else None


def channel_normed(x: Value, dim: int, options: Options, dtype: torch.dtype, **vectors: Value | None) -> Value:
    """A norm over any one dim but the first."""
    return moved(normed(moved(x, dim, 1), options, dtype, **vectors), 1, dim)


def _is(first: Value, second: Value) -> bool:
    """A model may spell ``x - mean`` twice."""
    a, b = term_of(first, "centred"), term_of(second, "centred")
    return same(first, second) or bool(a and b and same(a.x, b.x) and a.dim == b.dim)


def _normed_by(x: Value, term: Term | None, dtype: torch.dtype) -> Value | None:
    if not (term and term.dim > 0 and _is(unwidened(x), term.x)):
        return None
    if (centred := term_of(term.x, "centred")) and centred.dim == term.dim:
        return channel_normed(centred.x, term.dim, Options("layer", eps=term.eps), dtype)
    return channel_normed(term.x, term.dim, Options("rms", eps=term.eps), dtype)


def product(a: Value, b: Value, dtype: torch.dtype) -> Value | Term | None:
    for x, other in ((a, b), (b, a)):
        if (gate := term_of(other, "sigmoid")) and same(x, gate.x):
            return activated(x, "silu", None, dtype)
        if found := _normed_by(x, term_of(other, "inverse root"), dtype):
            return found
        if (sine := term_of(x, "squared sine")) and (inverse := term_of(other, "inverse")) and sine.alpha:
            line = len(inverse.x.shape) == len(x.shape) and as_line(inverse.x, x.shape)
            if line and same_elements(line, sine.alpha):
                return sine._replace(name="wave")
    return squared(a) if same(a, b) else None


def quotient(a: Value, b: Value, dtype: torch.dtype) -> Value | Term | None:
    return _normed_by(a, term_of(b, "root"), dtype)


def total(a: Value, b: Value, dtype: torch.dtype) -> Value | Term | None:
    for x, other in ((a, b), (b, a)):
        if (wave := term_of(other, "wave")) and all(map(same, without_bias(x), (wave.x, wave.bias))):
            return activated(x, "snake", wave.alpha, dtype)
    return None


def difference(a: Value, b: Value, dtype: torch.dtype) -> Value | Term | None:
    mean = term_of(b, "mean")
    return mean._replace(name="centred") if mean and same(unwidened(a), mean.x) else None

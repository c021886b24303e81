"""Pointwise arithmetic and means. What extends no chain and is part of no pattern runs at once, in any layout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.cache import cached
from .. import sizes
from ..deferred import Deferred
from ..effects import names_a_write
from ..stock import Form, Unsure, result_form
from ..values.base import Computed, Value, pending
from ..values.chains import Chain, added, behind_permutation, multiplied, scaled_norm, through_permutation, without_bias
from ..values.formulas import Formula, Term
from ..values.gathers import permuted, reshaped
from . import patterns
from .table import (
    IMAGE_RANKS,
    NEVER,
    Arguments,
    Described,
    Site,
    Work,
    as_dim,
    computed,
    following,
    image_bytes,
    input_bytes,
    is_number,
    operand,
    postponing,
    rule,
    spellings,
    target_of,
    written,
)

Result = Described | Tensor


class _Call:
    """A pointwise call of tensors and numbers, by the pure form of its function."""

    def __init__(
        self, site: Site, function: Callable[..., Tensor], args: Sequence[Any], in_place: bool = False
    ) -> None:
        self.function, self.args, self.target = function, args, target_of(args[0]) if in_place else None
        self.site, self.values = site, list[Value]()
        shapes, probed = [], []
        for arg in args:
            if arg is None or is_number(arg):
                probed.append(arg and 1.0)
            else:
                value, form = operand(site, arg)
                self.values.append(value)
                shapes.append(form.shape)
                probed.append(form)
        if not shapes or (shape := _broadcast(tuple(shapes))) is None:
            raise Unsure("its shapes do not broadcast")
        self.form = result_form(function, shape, *probed)
        if self.target is not None:
            if self.target.state.form.shape != shape:
                raise Unsure("its result does not fit")
            self.form = self.target.state.form

    def described(self, value: Value) -> Described:
        return written(Described(value, self.form), self.target)

    def formula(self, term: Term | None) -> Result:
        """With no term, torch's operator runs now, unless a schedule takes it."""
        values = iter(self.values)
        arguments = [next(values) if isinstance(arg, Tensor) else arg for arg in self.args]
        if term is not None and self.target is None:
            return Described(Formula(self.form.shape, self.form.dtype, self.function, arguments, term), self.form)
        if schedule := postponing(self.site, self.form) or following(self.site, self.values):
            return self.described(schedule.formula("pointwise", self.form, self.function, arguments))
        result = self.function(*[each.read() if isinstance(each, Value) else each for each in arguments])
        return (
            computed(result, self.form) if self.target is None else self.described(Computed(result.to(self.form.dtype)))
        )

    def matched(self, match: Callable[[Value, Value, torch.dtype], Value | Term | None]) -> Result | None:
        found = match(*self.values, self.form.dtype) if len(self.form.shape) in IMAGE_RANKS else None  # type: ignore[call-arg, arg-type]
        return None if found is None else self.formula(found) if isinstance(found, Term) else self.described(found)

    def chained(self, extend: Callable[[Value, Value, torch.dtype], Value]) -> Result:
        """For an operator whose two tensors may change places. The one with the most steps to share takes the other."""
        shape = self.form.shape
        a, b = self.values

        def is_whole(value: Value) -> bool:
            return len(value.shape) == len(shape) and value.shape == shape

        main, other = (b, a) if not is_whole(a) or (is_whole(b) and _steps(b) > _steps(a)) else (a, b)
        # torch is as fast for one step alone. But a chain can write its strips straight into their place.
        is_alone = is_whole(other) and not _steps(main) and not (extend is added and postponing(self.site, self.form))
        if not is_whole(main) or len(shape) not in IMAGE_RANKS or is_alone:
            return self.formula(None)
        if len(other.shape) < len(shape):
            other = reshaped(other, (1,) * (len(shape) - len(other.shape)) + tuple(other.shape))
        return self.described(through_permutation(extend, main, other, self.form.dtype))


@cached()
def _broadcast(shapes: tuple[torch.Size, ...]) -> tuple[int, ...] | None:
    rank = max(map(len, shapes))
    dims = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    sizes = [[size for size in each if size != 1] or [1] for each in dims]
    return tuple(each[0] for each in sizes) if all(size == each[0] for each in sizes for size in each) else None


def _steps(value: Value) -> int:
    """How much is gained by extending this value's chain: 0 if it has none that is open."""
    chain = pending((behind_permutation(value) or (value,))[0], Chain)
    if chain is None:
        return int(without_bias(value)[1] is not None)
    if chain.options.act or chain.inputs.residual:
        return 0
    return 1 if chain.only_adds_a_bias else 2


def _named(*names: str) -> list[Any]:
    return spellings(*(form.format(name) for name in names for form in ("{}", "{}_", "__{}__", "__i{}__")))


def _guards_alpha(args: Arguments) -> float:
    is_guard = (
        len(args) == 2 and type(args[1]) is float and args[1] == patterns.SNAKE_EPS and input_bytes(args, (3,)) > 0
    )
    return sizes.LEAST_BYTES if is_guard else NEVER


@rule([*_named("add"), Tensor.__radd__], starts=_guards_alpha)
def _add(site: Site, func: Any, input: Any, other: Any) -> Result:
    call = _Call(site, torch.add, (input, other), names_a_write(func.__name__))
    if len(call.values) == 2:
        found = call.matched(patterns.total)
        return call.chained(added) if found is None else found
    value, number = call.values[0], other if is_number(other) else input
    return call.described(value) if number == 0 else call.formula(patterns.plus_number(value, number))


@rule(_named("sub", "subtract"))
def _sub(site: Site, func: Any, input: Any, other: Any) -> Result:
    call = _Call(site, torch.sub, (input, other), names_a_write(func.__name__))
    found = call.matched(patterns.difference) if len(call.values) == 2 else None
    return call.formula(None) if found is None else found


@rule([*_named("mul", "multiply"), Tensor.__rmul__])
def _mul(site: Site, func: Any, input: Any, other: Any) -> Result:
    call = _Call(site, torch.mul, (input, other), names_a_write(func.__name__))
    if len(call.values) == 2:
        found = call.matched(patterns.product)
        return call.chained(multiplied) if found is None else found
    return _scaled(call, other if is_number(other) else input)


@rule(_named("div", "divide", "true_divide", "truediv"))
def _div(site: Site, func: Any, input: Any, other: Any) -> Result:
    call = _Call(site, torch.div, (input, other), names_a_write(func.__name__))
    if is_number(other) and other:
        return _scaled(call, 1 / other)
    found = call.matched(patterns.quotient) if len(call.values) == 2 else None
    return call.formula(None) if found is None else found


def _scaled(call: _Call, number: float) -> Result:
    (value,) = call.values
    if number == 1:
        return call.described(value)
    chain, order = behind_permutation(value) or (value, range(len(value.shape)))
    scaled = scaled_norm(chain, number, call.form.dtype)
    return call.described(permuted(scaled, order)) if scaled else call.formula(None)


@rule([Tensor.__rtruediv__, Tensor.__rdiv__])
def _rdiv(site: Site, func: Any, input: Any, other: Any) -> Result:
    call = _Call(site, func, (input, other))
    return call.formula(patterns.inverted(call.values[0]) if is_number(other) and other == 1 else None)


def _squares(args: Arguments) -> float:
    return image_bytes(args) if len(args) == 1 or (is_number(args[1]) and args[1] == 2) else NEVER


@rule(spellings("pow", "__pow__", "square"), starts=_squares)
def _pow(site: Site, func: Any, input: Any, exponent: Any = 2) -> Result:
    call = _Call(site, torch.pow, (input, exponent))
    return call.formula(patterns.squared(call.values[0]) if is_number(exponent) and exponent == 2 else None)


def _unary(name: str, term: Callable[[Value], Term | None], starts: Any = None) -> None:
    function = getattr(torch, name)

    @rule(spellings(name, f"{name}_"), starts=starts)
    def apply(site: Site, func: Any, input: Any) -> Result:
        call = _Call(site, function, (input,), names_a_write(func.__name__))
        return call.formula(term(call.values[0]))


_unary("sigmoid", lambda value: Term("sigmoid", value), image_bytes)
_unary("sqrt", lambda value: patterns.rooted(value, "root"))
_unary("rsqrt", lambda value: patterns.rooted(value, "inverse root"))
_unary("reciprocal", patterns.inverted)
_unary("sin", patterns.sine_of)
for _name in ("abs", "cos", "erf", "exp", "neg"):
    _unary(_name, lambda value: None)


@rule(spellings("clamp", "clip"), Work.KEPT)
def _clamp(site: Site, func: Any, input: Any, min: Any = None, max: Any = None) -> Result:
    return _Call(site, torch.clamp, (input, min, max)).formula(None)


@rule(spellings("lerp", "addcmul", "maximum", "minimum", "__rsub__", "__neg__"), Work.KEPT)
def _pointwise(site: Site, func: Any, *args: Any) -> Result:
    return _Call(site, func, args).formula(None)


@rule(spellings("mean"), Work.KEPT)
def _mean(site: Site, func: Any, input: Any, dim: Any, keepdim: bool = False) -> Result:
    value, form = operand(site, input)
    rank = len(form.shape)
    dims = tuple(as_dim(each, rank) for each in (dim if isinstance(dim, (list, tuple)) else [dim]))
    if not dims or type(input) is not Deferred:
        raise Unsure("it reduces all dims")
    kept = [1 if at in dims else size for at, size in enumerate(form.shape) if keepdim or at not in dims]
    mean: Form = result_form(torch.mean, tuple(kept), form, dims, keepdim)
    if keepdim and len(dims) == 1:
        term = patterns.averaged(value, dims[0])
        return Described(Formula(mean.shape, mean.dtype, torch.mean, (value, dims, True), term), mean)
    result = value.read().mean(dims, keepdim)
    return result if result.stride() == mean.strides else result.new_empty_strided(*mean[:2]).copy_(result)

"""``pad`` with ``out``: its two public overloads, which check the call, and the private operator that writes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.dispatcher import below_in_place
from .._core.arguments import Scalar
from .._core.backend import uses_kernels
from .._core.out import check_apart, check_out, check_unrecorded, out_route, overlapping
from .._core.routes import Route
from .._core.storage import check_writable
from .._library.autograd import refuse_tangents_of_out
from .._library.declaration import Composite, Declaration, Linear, Role
from .._library.declare import declare
from ..errors import ArgumentError
from ..geometry.modes import CONSTANT, parse_modes
from .gather import Recipe, gather_into, gather_route
from .operators import (
    BORDERS,
    JOINED,
    PAD,
    PAD_TENSOR,
    PREFIX_AT,
    VALUE_AT,
    Format,
    as_prefix,
    check_pad_value,
    checked_result,
    mapping_of,
)


class PadInto(NamedTuple):
    """The arguments of ``_pad_into``."""

    out: Tensor
    input: Tensor
    pad: Sequence[int]
    mode: str = "constant"
    value: Scalar | None = None
    prefix: Tensor | None = None
    prefix_dim: int = 2

    def named_tensors(self) -> dict[str, Tensor | None]:
        value = self.value if isinstance(self.value, Tensor) else None
        return {"input": self.input, "prefix": self.prefix, "value": value}

    def may_be_out(self) -> tuple[str, ...]:
        return () if any(self.pad) or self.prefix is not None else ("input",)

    def recipe(self) -> Recipe:
        out, input, pad, mode, _, prefix, prefix_dim = self
        joined = as_prefix(prefix, prefix_dim, input)
        return mapping_of, (input.shape, input.stride(), tuple(pad), mode, None, joined, out.stride())

    def cast(self) -> "PadInto":
        """The call with its sources in the dtype of ``out``."""
        dtype = self.out.dtype
        if dtype == self.input.dtype:
            return self
        if not torch.can_cast(self.input.dtype, dtype):
            raise TypeError(f"out must have a dtype that {self.input.dtype} can be cast to, got {dtype}")
        return self._replace(input=self.input.to(dtype), prefix=None if self.prefix is None else self.prefix.to(dtype))

    def check(self) -> None:
        check_out(self.out, self.out.stride(), checked_result(*self[1:]).shape, self.input.dtype, self.input.device)

    def by_copies(self) -> None:
        self.check()
        self.out.copy_((PAD_TENSOR if isinstance(self.value, Tensor) else PAD)(*self[1:]))


def _parse(
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: Scalar | None = None,
    prefix: Tensor | None = None,
    prefix_dim: int = 2,
    memory_format: Format = None,
    out: Tensor | None = None,
) -> PadInto:
    if out is None:
        raise TypeError("this overload needs out, got None")
    if memory_format is not None:
        raise ArgumentError(f"out has a layout of its own, so memory_format must be None, got {memory_format}")
    check_unrecorded(out, input, value, prefix)
    return PadInto(out, input, pad, mode, value, prefix, prefix_dim)


def _pad_out(call: PadInto) -> Tensor:
    out, value = call.out, call.value
    refuse_tangents_of_out(call)
    check_writable(out)
    check_apart(out, call.named_tensors(), call.may_be_out())
    call = call.cast()
    call.check()
    (_PAD_INTO_TENSOR if isinstance(value, Tensor) else _PAD_INTO)(*call)
    return out


def _route(*args: Any) -> Route | None:
    out, input, _, mode, value, prefix, _ = call = _parse(*args)
    if out.dtype != input.dtype or (value is not None and CONSTANT not in parse_modes(mode)):
        return None
    call.check()
    write = gather_route(input, call.recipe(), None if value is None else VALUE_AT, prefix, PREFIX_AT, out)
    return write and out_route(write, args, out, call.named_tensors(), call.may_be_out())


def _pad_into(call: PadInto) -> None:
    """It takes any overlap, since a compiler may have made one by removing a copy."""
    out, input, _, mode, value, prefix, _ = call
    is_lazy = any(t is not None and (t.is_conj() or t.is_neg() or t.is_quantized) for t in (out, input, prefix))
    if is_lazy or not uses_kernels(out) or overlapping(out, call.named_tensors(), call.may_be_out()):
        with below_in_place():  # The caller advances the version.
            call.by_copies()
    else:
        call.check()
        check_pad_value(input, mode, value, readable=True)
        gather_into(out, input, call.recipe(), 0 if value is None else value, prefix)


_ROLES = {"input": Role.DATA, "value": Role.VALUE, "prefix": Role.DATA}
_OUT = Declaration(
    roles={**_ROLES, "out": Role.OUT}, parse=_parse, kernel=_pad_out, route=_route, derivative=Composite()
)
_INTO = Declaration(
    roles={"out": Role.WRITTEN, **_ROLES},
    parse=PadInto,
    kernel=_pad_into,
    fake=PadInto.check,
    by_copies=PadInto.by_copies,
    derivative=Linear(gradients=None, batching=None),
)
_LAST, _JOINED = "Tensor(a!)? out=None) -> Tensor(a!)", "Tensor? prefix=None, int prefix_dim=2"
# torch cannot functionalize an operator that writes and has an argument named `mode`.
_FIRST = 'Tensor(a!) out, Tensor input, SymInt[] pad, str pad_mode="constant"'
PAD_OUT = declare(f"pad.out({BORDERS}, Scalar? value=None, {JOINED}, {_LAST}", _OUT)
PAD_TENSOR_OUT = declare(f"pad.Tensor_out({BORDERS}, Tensor? value=None, {JOINED}, {_LAST}", _OUT)
_PAD_INTO = declare(f"_pad_into({_FIRST}, Scalar? value=None, {_JOINED}) -> ()", _INTO)
_PAD_INTO_TENSOR = declare(f"_pad_into.Tensor({_FIRST}, Tensor? value=None, {_JOINED}) -> ()", _INTO)

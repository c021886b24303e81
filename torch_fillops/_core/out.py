"""The rules of an ``out`` argument: what it must be, what it may overlap, and the route that writes it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._compat.autograd import advance_versions, any_requires_grad, is_transformed
from .._compat.compiler import share_storage
from ..errors import ArgumentError
from ..geometry.integers import elements_are_distinct, guard_or_false, reach
from ..geometry.overlap import views_overlap
from .cache import cached
from .gate import PLAIN_TYPES
from .routes import Arguments, Route
from .storage import check_writable

Operands = Mapping[str, Tensor | None]


class _Described(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...


class _Bytes(NamedTuple):
    """The bytes of a view."""

    dims: tuple[tuple[int, int], ...]
    """Sizes and strides. The first dim is that of one element, and no other has size 1."""
    span: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Bytes":
        size, dims = tensor.itemsize, zip(tensor.shape, tensor.stride(), strict=True)
        span = reach(tensor.shape, tensor.stride()) * size
        return cls(((size, 1), *((length, stride * size) for length, stride in dims if length != 1)), span)


def check_out(
    out: _Described, strides: Sequence[int], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """Check that ``out``, which has these strides, can hold a result. Sizes may be symbolic."""
    if len(out.shape) != len(shape) or any(guard_or_false(a != b) for a, b in zip(out.shape, shape, strict=True)):
        raise ArgumentError(f"out must have the shape of the result, {tuple(shape)}, got {tuple(out.shape)}")
    if out.dtype != dtype:
        raise TypeError(f"out must have the dtype of the result, {dtype}, got {out.dtype}")
    if out.device != device:
        raise ArgumentError(f"out must be on the device of input, {device}, got {out.device}")
    if _are_known(*out.shape, *strides) and 0 not in out.shape and not elements_are_distinct(out.shape, strides):
        raise ArgumentError(f"out must not overlap itself, got shape {tuple(out.shape)} and strides {tuple(strides)}")


def check_unrecorded(*tensors: object) -> None:
    if torch.is_grad_enabled() and any_requires_grad(*tensors):
        raise RuntimeError("a call with out has no gradient, so its tensors must not require grad: use torch.no_grad()")


def overlapping(out: Tensor, operands: Operands, may_be: Collection[str] = ()) -> str | None:
    """The name of an operand that shares memory with ``out``, unless ``out`` is that very view and ``may_be`` it.

    It finds none where a tracer has hidden the places of the two.
    """
    for name, tensor in operands.items():
        if tensor is None or (distance := _distance(out, tensor)) is None:
            continue
        if _collide(distance, _Bytes.of(out), _Bytes.of(tensor), name in may_be):
            return name
    return None


def check_apart(out: Tensor, operands: Operands, may_be: Collection[str] = ()) -> None:
    if name := overlapping(out, operands, may_be):
        advice = f"be {name} itself or share no memory with it" if name in may_be else f"share no memory with {name}"
        raise ArgumentError(f"out must {advice}")


def out_route(
    write: Callable[[Sequence[int], Arguments], object],
    args: Arguments,
    out: Tensor,
    operands: Operands,
    may_be: Collection[str] = (),
) -> Route:
    """``write``, with all that the dispatcher does for ``out``. That and the operands are among ``args``."""
    places = {id(arg): at for at, arg in enumerate(args)}
    present = {name: places[id(tensor)] for name, tensor in operands.items() if tensor is not None}
    out_at, own = places[id(out)], _Bytes.of(out)
    others = [(at, _Bytes.of(args[at]), name in may_be) for name, at in present.items()]

    def route(addresses: Sequence[int], args: Arguments) -> Any:
        out, address = args[out_at], addresses[out_at]
        for at, theirs, may_be_same in others:
            distance = addresses[at] - address
            if -theirs.span < distance < own.span and _collide(distance, own, theirs, may_be_same):
                check_apart(out, {name: args[at] for name, at in present.items()}, may_be)
        if out.is_inference():
            check_writable(out)
        write(addresses, args)
        advance_versions((out,))
        return out

    return route


def _are_known(*numbers: object) -> bool:
    return not any(isinstance(number, torch.SymInt) for number in numbers)


def _distance(a: Tensor, b: Tensor) -> int | None:
    """The bytes from the first element of one to that of the other, if that is known and they may overlap."""
    if is_transformed(a) or is_transformed(b) or a.device != b.device:
        return None
    if not all(_are_known(*tensor.shape, *tensor.stride(), tensor.storage_offset()) for tensor in (a, b)):
        return None
    if type(a) in PLAIN_TYPES and type(b) in PLAIN_TYPES and not a.is_meta:
        return b.data_ptr() - a.data_ptr()
    return int(b.storage_offset() * b.itemsize - a.storage_offset() * a.itemsize) if share_storage([a, b]) else None


def _collide(distance: int, out: _Bytes, other: _Bytes, may_be_same: bool) -> bool:
    if not (out.span and other.span and -other.span < distance < out.span):
        return False
    return not (may_be_same and distance == 0 and out == other) and _overlap(distance, out.dims, other.dims)


_overlap = cached()(views_overlap)

"""``fill_many_`` and ``clear_accumulators``."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._arguments import NUMBER_TYPES, Number, Value, as_value, check_tensor
from ._backend import HAS_TRITON, is_ordinary, uses_kernels
from ._fill import fill_by_copies, fill_with_torch, full
from ._in_place import define_in_place, refuse_gradients
from ._library import check_writable
from ._storage import check_storage
from ._values import check_value, number_pattern, stored_cell, value_dtype, value_pattern
from .geometry.integers import reach
from .kernels.internals import advance_versions, thread_is_plain

if HAS_TRITON:
    from ._table import fill_through_tables

REDUCTIONS = ("sum", "prod", "max", "min")


def fill_many_(tensors: Iterable[Tensor], values: Value | Sequence[Value] = 0) -> list[Tensor]:
    """Fill each of ``tensors`` with one value, or with its own, in one launch for each device. Returns the list.

    Dtypes, sizes and views may be mixed. Where tensors overlap, the later value wins. Tensor values are read before
    anything is written.

    >>> fill_many_([torch.ones(2), torch.ones(3, dtype=torch.int64)], [0.5, -1])
    [tensor([0.5000, 0.5000]), tensor([-1, -1, -1])]
    """
    tensors = _as_list(tensors)
    each: Any
    if isinstance(values, Sequence) or (isinstance(values, np.ndarray) and values.ndim > 0):
        each = [as_value(value, "values") for value in values]
        _check_count(tensors, each)
        op = _FILL_MANY_SCALARS
        has_tensor = any(type(value) not in NUMBER_TYPES and isinstance(value, Tensor) for value in each)
        # An exported program cannot be saved with a list of numbers of several types.
        if has_tensor or (torch.compiler.is_exporting() and len({type(value) for value in each}) > 1):
            op, each = _FILL_MANY_TENSORS, [_as_tensor(v, t) for v, t in zip(each, tensors, strict=True)]
    else:
        each = as_value(values, "values")
        op = _FILL_MANY_TENSOR if isinstance(each, Tensor) else _FILL_MANY
    if _all_ordinary(tensors) and op in (_FILL_MANY, _FILL_MANY_SCALARS):
        _fill_ordinary(tensors, _each_value(tensors, each))
    elif tensors:
        op(tensors, each)
    return tensors


def clear_accumulators(tensors: Iterable[Tensor], reduction: str = "sum") -> list[Tensor]:
    """Reset each of ``tensors`` to the identity of ``reduction`` in its dtype, in one launch. Returns the list.

    That is 0 for ``"sum"`` and 1 for ``"prod"``. For ``"max"`` it is -inf, or the lowest value of a dtype that has no
    infinity, and ``"min"`` mirrors it.

    >>> clear_accumulators([torch.ones(2), torch.ones(2, dtype=torch.int8)], "max")
    [tensor([-inf, -inf]), tensor([-128, -128], dtype=torch.int8)]
    """
    tensors = _as_list(tensors)
    _check_reduction(reduction)
    if _all_ordinary(tensors):
        _fill_ordinary(tensors, _identities(tensors, reduction))
    elif tensors:
        _CLEAR(tensors, reduction)
    return tensors


def _all_ordinary(tensors: list[Tensor]) -> bool:
    return thread_is_plain() and len(tensors) > 0 and all(map(is_ordinary, tensors))


def _fill_ordinary(tensors: list[Tensor], values: Sequence[Any]) -> None:
    for tensor in tensors:
        check_writable(tensor)
    fill_through_tables(tensors, [number_pattern(v, t.dtype) for t, v in zip(tensors, values, strict=True)])
    advance_versions(tensors)


def _as_list(tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError("tensors must be a list of tensors, got a tensor: put it in a list")
    listed = tensors if isinstance(tensors, list) else list(tensors)
    for tensor in listed:
        check_tensor(tensor, "each of tensors")
    return listed


def _as_tensor(value: Number | Tensor, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # On the CPU it costs no launch, but a compiled CUDA graph cannot hold a CPU tensor.
    device = like.device if torch.compiler.is_compiling() else "cpu"
    return full((), value, dtype=value_dtype(like), device=device)


def _check_count(tensors: Sequence[Tensor], values: Sequence[Any]) -> None:
    if len(values) != len(tensors):
        raise ValueError(f"values must be one value, or one for each of the {len(tensors)} tensors, got {len(values)}")


def _check_reduction(reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, got {reduction!r}")


def _each_value(tensors: Sequence[Tensor], values: Any) -> list[Number | Tensor]:
    if not isinstance(values, list):
        return [values] * len(tensors)
    _check_count(tensors, values)
    return values


def _identities(tensors: Sequence[Tensor], reduction: str) -> list[Number]:
    _check_reduction(reduction)
    if reduction in ("sum", "prod"):
        return [int(reduction == "prod")] * len(tensors)
    return [_extremes(value_dtype(t))[reduction == "min"] for t in tensors]


@functools.cache
def _extremes(dtype: torch.dtype) -> tuple[Number, Number]:
    if dtype.is_complex:
        raise TypeError(f"reduction 'max' or 'min' needs tensors whose values are ordered, got {dtype}")
    if dtype == torch.bool:
        return False, True
    if not dtype.is_floating_point:
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if dtype.itemsize > 1 or dtype == torch.float8_e5m2:
        return -math.inf, math.inf
    return torch.finfo(dtype).min, torch.finfo(dtype).max


def _fill_many(tensors: list[Tensor], values: Any = 0) -> None:
    """Convert and check everything first, so that a bad entry leaves all the tensors as they were."""
    values = _each_value(tensors, values)
    if any(isinstance(value, Tensor) for value in values):
        values = _snapshot(tensors, values)
    # A device takes one path for all its tensors, or the list would lose its order.
    plain_devices = {tensor.device for tensor in tensors if not uses_kernels(tensor)}
    plain, listed, patterns = [], [], []
    for tensor, value in zip(tensors, values, strict=True):
        if plain_devices and tensor.device in plain_devices:
            check_storage(tensor, reach(tensor.shape, tensor.stride()))
            plain.append((tensor, stored_cell(value, tensor)))
        else:
            listed.append(tensor)
            patterns.append(value_pattern(value, tensor))
    if listed:
        fill_through_tables(listed, [pattern for pattern, _keep_alive in patterns])
    for tensor, cell in plain:
        fill_with_torch(tensor, cell)


def _snapshot(tensors: Sequence[Tensor], values: Sequence[Number | Tensor]) -> list[Number | Tensor]:
    """Convert each distinct tensor value once for each dtype, and copy those that the fill could overwrite."""
    written = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    converted: dict[tuple[int, torch.dtype], Tensor] = {}

    def read(value: Tensor, like: Tensor) -> Tensor:
        check_value(value, like)
        dtype = value_dtype(like)
        if (id(value), dtype) not in converted:
            converted[id(value), dtype] = value.to(dtype, copy=value.untyped_storage().data_ptr() in written)
        return converted[id(value), dtype]

    return [read(v, t) if isinstance(v, Tensor) else v for t, v in zip(tensors, values, strict=True)]


def _fill_many_fake(tensors: list[Tensor], values: Any = 0) -> None:
    # One meta tensor sends the whole call here, which would leave the real ones unfilled.
    if len({tensor.is_meta for tensor in tensors}) > 1:
        raise ValueError("tensors must not mix meta tensors with real ones")
    for tensor, value in zip(tensors, _each_value(tensors, values), strict=True):
        check_value(value, tensor)


def _fill_many_by_copies(tensors: list[Tensor], values: Any = 0) -> None:
    _fill_many_fake(tensors, values)
    fill_by_copies(tensors, _each_value(tensors, values))


def _clear_by_copies(tensors: list[Tensor], reduction: str = "sum") -> None:
    _fill_many_by_copies(tensors, _identities(tensors, reduction))


def _clear(tensors: list[Tensor], reduction: str = "sum") -> None:
    _fill_many(tensors, _identities(tensors, reduction))


def _clear_fake(tensors: list[Tensor], reduction: str = "sum") -> None:
    _fill_many_fake(tensors, _identities(tensors, reduction))


_FILL_MANY, _FILL_MANY_SCALARS, _FILL_MANY_TENSOR, _FILL_MANY_TENSORS = (
    define_in_place(schema, _fill_many, _fill_many_fake, refuse_gradients, _fill_many_by_copies)
    for schema in (
        "fill_many_(Tensor(a!)[] tensors, Scalar values=0) -> ()",
        "fill_many_.ScalarList(Tensor(a!)[] tensors, Scalar[] values) -> ()",
        "fill_many_.Tensor(Tensor(a!)[] tensors, Tensor values) -> ()",
        "fill_many_.TensorList(Tensor(a!)[] tensors, Tensor[] values) -> ()",
    )
)
_CLEAR = define_in_place(
    'clear_accumulators(Tensor(a!)[] tensors, str reduction="sum") -> ()',
    _clear,
    _clear_fake,
    refuse_gradients,
    _clear_by_copies,
)

"""One call of a norm: its tensors, its options, and the checks that every path makes before any write."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._norm_reshape import NORM_DTYPES
from ._storage import check_aligned, check_storage
from .errors import ArgumentError
from .geometry.integers import dense_strides, suggested_order, surely
from .geometry.norm import Matrices, parse_matrices
from .geometry.norm_views import Stored
from .geometry.pad import Border, Prefix, joined_shape, padded_shape, parse_borders
from .kernels.records import VECTOR_BYTES

TABLE_ROWS = 4
"""Measured statistics are kept as a table: the mean, ``inv_std``, the shift of ``Operands``, and the variance."""


_as_bytes, _as_integer = struct.Struct("d").pack, struct.Struct("q").unpack


class Norm(NamedTuple):
    """The options, in the order of the private operators."""

    kind: str
    num_groups: int | None
    strided: bool
    eps: float | None
    """None where ``spread`` is given as ``inv_std``."""
    act: str | None
    pad: tuple[int, ...]
    pad_mode: str
    dtype: torch.dtype
    """Of the result."""


class Operands(NamedTuple):
    """The tensors, or descriptions of them. Any but the input may be None."""

    input: Any
    weight: Any = None
    bias: Any = None
    prefix: Any = None
    mean: Any = None
    """With it, the statistics are given, and the input becomes ``(input - mean) * inv_std + shift``."""
    spread: Any = None
    """The variance, or ``inv_std``."""
    shift: Any = None


class Running(NamedTuple):
    """The running statistics that a call updates."""

    mean: Tensor
    var: Tensor
    momentum: float


class Checked(NamedTuple):
    matrices: Matrices
    borders: list[Border]
    shape: tuple[int, ...]
    """Of the result, as are the strides."""
    strides: tuple[int, ...]
    sums: torch.dtype
    """The dtype of the arithmetic."""


def check_input(input: Any) -> None:
    if input.dtype not in NORM_DTYPES:
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, got {input.dtype}")


def check_activation(act: Any) -> None:
    if act not in (None, "relu", "silu", "gelu"):
        error = ValueError if isinstance(act, str) else TypeError
        raise error(f"act must be None, 'relu', 'silu' or 'gelu', got {act!r}")


def check_vector(vector: Any, name: str, size: int, each: str, input: Any) -> None:
    if len(vector.shape) != 1 or surely(vector.shape[0] != size):
        raise ArgumentError(f"{name} must have shape ({size},), one for each {each}, got {tuple(vector.shape)}")
    if vector.dtype not in NORM_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {vector.dtype}")
    _check_device(vector, name, input)


def check_running(vectors: Sequence[Any], strides: Sequence[Sequence[int]], input: Any) -> None:
    """The running mean and variance that a call updates, and their strides."""
    parse_matrices(input.shape, "batch", None, False)
    for name, vector, steps in zip(("running_mean", "running_var"), vectors, strides, strict=True):
        check_vector(vector, name, input.shape[1], "channel", input)
        if surely(steps[0] == 0) and surely(vector.shape[0] > 1):
            raise ArgumentError(f"{name} is updated in place, so it must not be expanded: clone it")


def check_call(operands: Operands, strides: Sequence[int], norm: Norm) -> Checked:
    """``strides`` are those of the input. Sizes may be symbolic."""
    input, weight, bias, prefix, *given = operands
    check_input(input)
    matrices = parse_matrices(input.shape, norm.kind, norm.num_groups, norm.strided)
    if norm.kind in ("batch", "instance") and given[0] is None and surely(matrices.cells == 1):
        raise ValueError(
            f"input must have more than 1 value for each statistic of {norm.kind} norm, got {matrices.shape}"
        )
    check_activation(norm.act)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_vector(vector, name, input.shape[1], "channel", input)
    names = ("mean", "inv_std", "shift") if norm.eps is None else ("running_mean", "running_var", "shift")
    for name, vector in zip(names, given, strict=True):
        if vector is not None:
            check_vector(vector, name, matrices.total, "statistic" if norm.eps is None else "channel", input)
    extents, borders = input.shape, parse_borders(len(input.shape), norm.pad, norm.pad_mode)
    if prefix is not None:
        if len(extents) < 3:
            raise ArgumentError(f"a prefix needs an input with a dim 2 to join along, got the shape {tuple(extents)}")
        if prefix.dtype != norm.dtype:
            raise TypeError(f"prefix must have the dtype of the result, {norm.dtype}, got {prefix.dtype}")
        _check_device(prefix, "prefix", input)
        extents = joined_shape(extents, Prefix(2, prefix.shape, ()))
    shape = padded_shape(extents, borders)
    wide = any(tensor is not None and tensor.dtype == torch.float64 for tensor in (input, *given))
    result_strides = dense_strides(shape, suggested_order(input.shape, strides))
    return Checked(matrices, borders, shape, result_strides, torch.float64 if wide else torch.float32)


def describe(tensors: Sequence[Tensor | None]) -> tuple[list[int], tuple[Any, ...]]:
    """The address of each tensor or 0, and a cache key that ``stored`` reads."""
    addresses, key = [], []  # type: list[int], list[Any]
    for tensor in tensors:
        if tensor is None:
            addresses.append(0)
            key.append(None)
        else:
            addresses.append(address := tensor.data_ptr())
            key.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % VECTOR_BYTES))
    return addresses, tuple(key)


def stored(key: Sequence[Any]) -> list[Any]:
    """A ``Stored`` or None for each tensor."""
    described = [fields and Stored(*fields) for fields in key]
    for tensor in filter(None, described):
        check_aligned(tensor.start, tensor.dtype.itemsize)
    return described


def reaches_of(described: Sequence[Stored | None]) -> tuple[tuple[int, int], ...]:
    return tuple((place, tensor.reach) for place, tensor in enumerate(described) if tensor)


def check_reaches(tensors: Sequence[Any], reaches: Sequence[tuple[int, int]]) -> None:
    for place, reach in reaches:
        check_storage(tensors[place], reach)


def float_bits(number: float | None) -> int:
    """A number as the kernels take it."""
    return _as_integer(_as_bytes(number or 0))[0]


def _check_device(tensor: Any, name: str, input: Any) -> None:
    if tensor.device != input.device:
        raise ArgumentError(f"{name} must be on the device of input, {input.device}, got {tensor.device}")

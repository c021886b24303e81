"""One call of a norm: its tensors, its options, and the checks that every path makes before any write."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
import typing_extensions
from torch import Tensor

from .._compat.autograd import is_transformed
from .._core.storage import check_storages, check_writable
from ..errors import ArgumentError
from ..geometry.integers import dense_strides, guard_or_false, suggested_order
from ..geometry.norm import Matrices, parse_matrices
from ..geometry.norm_views import TensorLayout
from ..geometry.pad import Border, Prefix, joined_shape, padded_shape, parse_borders
from .activations import check_activation
from .reshape import NORM_DTYPES

Operand = TypeVar("Operand", Tensor, TensorLayout)
Described = Tensor | TensorLayout
"""Checks read only the shape, dtype and device, so they take a tensor or its layout."""

TABLE_ROWS = 4
"""The forward pass saves its statistics as a table: the mean, ``inv_std``, the shift of ``Operands``, the variance."""


class Norm(NamedTuple):
    """The options of a norm, in the order of the private operators."""

    kind: str
    """Which elements share a statistic: see ``geometry/norm.py``."""
    num_groups: int | None
    strided: bool
    eps: float | None
    """None where ``spread`` is given as ``inv_std``."""
    act: str | None
    pad: tuple[int, ...]
    pad_mode: str
    dtype: torch.dtype
    """The dtype of the result."""

    def unpadded(self) -> "Norm":
        return self._replace(pad=(), pad_mode="constant")


class Operands(typing_extensions.NamedTuple, Generic[Operand]):
    """The tensors of a norm, or their layouts, in the order of the private operators."""

    input: Operand
    weight: Operand | None = None
    bias: Operand | None = None
    prefix: Operand | None = None
    mean: Operand | None = None
    """With it, the statistics are given, and the input becomes ``(input - mean) * inv_std + shift``."""
    spread: Operand | None = None
    """The variance, or ``inv_std``."""
    shift: Operand | None = None


class Running(NamedTuple):
    """The running statistics that a call updates."""

    mean: Tensor
    var: Tensor
    momentum: float


class Fused(NamedTuple):
    """The tensors that only ``_fused_norm`` adds to a norm."""

    added: Tensor | None = None
    """A number for each channel, which is added to the input first."""
    scales: Tensor | None = None
    """For a group norm whose pad is along dim 2 alone. It has the input's shape, but may split the dims after 2."""
    shifts: Tensor | None = None
    """With the layout of ``scales``."""


class NormCall(NamedTuple):
    """What the arguments of a public norm ask for."""

    operands: Operands[Tensor]
    norm: Norm
    running: Running | None = None


class BackwardCall(NamedTuple):
    """The arguments of a backward pass. Its ``operands`` have no prefix, whose gradient is that of a pad."""

    grad: Tensor
    table: Tensor | None
    operands: Operands[Tensor]
    norm: Norm
    prefix_size: int
    for_input: bool
    for_others: bool
    """Whether weight and bias need gradients. Where ``inv_std`` was given, it and the shift take their places."""


NormGradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""The gradients of the input, the weight and the bias, or None for those that were not asked for."""


class CheckedNorm(NamedTuple):
    matrices: Matrices
    borders: tuple[Border, ...]
    shape: tuple[int, ...]
    """The shape of the result, which also has these ``strides``."""
    strides: tuple[int, ...]
    sums: torch.dtype
    """The dtype of the arithmetic."""


def check_input(input: Described) -> None:
    if input.dtype not in NORM_DTYPES:
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, got {input.dtype}")


def check_vector(vector: Described, name: str, size: int, each: str, input: Described) -> None:
    if len(vector.shape) != 1 or guard_or_false(vector.shape[0] != size):
        raise ArgumentError(f"{name} must have shape ({size},), one for each {each}, got {tuple(vector.shape)}")
    if vector.dtype not in NORM_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {vector.dtype}")
    _check_device(vector, name, input)


def check_running(vectors: Sequence[Described], strides: Sequence[Sequence[int]], input: Described) -> None:
    """Check the running mean and variance that a call updates, given their strides."""
    parse_matrices(input.shape, "batch", None, False)
    for name, vector, steps in zip(("running_mean", "running_var"), vectors, strides, strict=True):
        check_vector(vector, name, input.shape[1], "channel", input)
        if guard_or_false(steps[0] == 0) and guard_or_false(vector.shape[0] > 1):
            raise ArgumentError(f"{name} is updated in place, so it must not be expanded: clone it")


def check_updatable(running: Running, input: Tensor) -> None:
    """Every check of running statistics, where torch's operators will update them."""
    vectors = running.mean, running.var
    check_running(vectors, [vector.stride() for vector in vectors], input)
    for vector in vectors:
        check_writable(vector)
    check_storages(*(vector for vector in vectors if type(vector) is Tensor and not is_transformed(vector)))


def check_call(operands: Operands[Tensor] | Operands[TensorLayout], strides: Sequence[int], norm: Norm) -> CheckedNorm:
    """The one check of a norm, for kernels, fallback, fakes and shards. ``strides`` are those of the input."""
    input, weight, bias, prefix, mean, spread, shift = operands
    given = mean, spread, shift
    check_input(input)
    matrices = parse_matrices(input.shape, norm.kind, norm.num_groups, norm.strided)
    if norm.kind in ("batch", "instance") and mean is None and guard_or_false(matrices.elements == 1):
        raise ValueError(
            f"input must have more than 1 value for each statistic of {norm.kind} norm, got {matrices.shape}"
        )
    check_activation(norm.act)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_vector(vector, name, input.shape[1], "channel", input)
    names = ("mean", "inv_std", "shift") if norm.eps is None else ("running_mean", "running_var", "shift")
    for name, statistic in zip(names, given, strict=True):
        if statistic is not None:
            check_vector(statistic, name, matrices.total, "statistic" if norm.eps is None else "channel", input)
    extents, borders = tuple(input.shape), parse_borders(len(input.shape), norm.pad, norm.pad_mode)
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
    return CheckedNorm(matrices, tuple(borders), shape, result_strides, torch.float64 if wide else torch.float32)


def _check_device(tensor: Described, name: str, input: Described) -> None:
    if tensor.device != input.device:
        raise ArgumentError(f"{name} must be on the device of input, {input.device}, got {tensor.device}")

"""One call of a norm: its tensors, its options, and the checks that every path makes before any write."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
import typing_extensions
from torch import Tensor

from .._compat.autograd import is_transformed
from .._core.cache import cached
from .._core.storage import check_storages, check_writable
from ..errors import ArgumentError
from ..geometry.integers import dense_strides, guard_or_false, row_major, suggested_order
from ..geometry.norm import Matrices, parse_matrices
from ..geometry.norm_views import TensorLayout
from ..geometry.pad import Border, Prefix, joined_shape, padded_shape, parse_borders
from ..kernels.norm.backward_records import Slot
from ..kernels.norm.records import Spread
from .activations import ACTIVATIONS, check_activation
from .reshape import NORM_DTYPES

Operand = TypeVar("Operand", Tensor, TensorLayout)
Described = Tensor | TensorLayout
"""Checks read only the shape, dtype and device, so they take a tensor or its layout."""

TABLE_ROWS = 4
"""The forward pass saves its statistics as a table: the mean, ``inv_std``, the offset of ``Operands``, the variance."""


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
    act_number: float | None = None
    """The ``act_arg``, where that is a number."""

    @property
    def number(self) -> float:
        """What the activation takes unless it is given a tensor."""
        return (ACTIVATIONS[self.act].default or 0.0) if self.act_number is None else self.act_number

    def unpadded(self) -> "Norm":
        return self._replace(pad=(), pad_mode="constant")


class Operands(typing_extensions.NamedTuple, Generic[Operand]):
    """The tensors of a norm, or their layouts, in the order of the kernels' ``Addresses`` and of ``Slot``."""

    input: Operand
    weight: Operand | None = None
    bias: Operand | None = None
    input_bias: Operand | None = None
    scale: Operand | None = None
    shift: Operand | None = None
    act_arg: Operand | None = None
    residual: Operand | None = None
    prefix: Operand | None = None
    mean: Operand | None = None
    """With it, the statistics are given, and the norm is ``(input - mean) * inv_std + offset``."""
    spread: Operand | None = None
    """The variance, or ``inv_std``."""
    offset: Operand | None = None


class Running(NamedTuple):
    """The running statistics that a call updates."""

    mean: Tensor
    var: Tensor
    momentum: float


class NormCall(NamedTuple):
    """What the arguments of a public norm ask for."""

    operands: Operands[Tensor]
    norm: Norm
    running: Running | None = None
    out: Tensor | None = None

    def named_tensors(self) -> dict[str, Tensor | None]:
        """All but ``out``, by the names that errors give them."""
        names = (*Operands._fields[:-2], "inv_std or running_var", "offset", "running_mean", "running_var")
        return dict(zip(names, (*self.operands, *(self.running or (None, None))[:2]), strict=True))

    def may_be_out(self) -> tuple[str, ...]:
        """The operands that ``out`` may be. The kernels read each of their elements before they write it."""
        return () if any(self.norm.pad) or self.operands.prefix is not None else ("input", "residual")


class BackwardCall(NamedTuple):
    """The arguments of a backward pass. Its ``operands`` have no prefix, whose gradient is that of a pad."""

    grad: Tensor
    table: Tensor | None
    operands: Operands[Tensor]
    norm: Norm
    prefix_size: int
    wanted: int
    """The set of slots whose gradients it returns, in their order."""


class CheckedNorm(NamedTuple):
    matrices: Matrices
    borders: tuple[Border, ...]
    shape: tuple[int, ...]
    """The shape of the result, which also has these ``strides``."""
    strides: tuple[int, ...]
    sums: torch.dtype
    """The dtype of the arithmetic."""


def spread_of(operands: Operands[Operand], norm: Norm) -> Spread:
    """A batch norm that was never trained has a variance of 1, and so scales by 0.999995.

    A sum of two 16-bit numbers is often a tie. That factor would break all ties in one direction, where separate
    operators round it away before the sum. So it is left out, if it is far below the result's rounding.
    """
    if operands.mean is None or norm.eps is None:
        return Spread.INV_STD
    has_sum = any(term is not None for term in (operands.input_bias, operands.shift, operands.residual))
    is_hidden = norm.dtype.itemsize == 2 and norm.eps <= torch.finfo(norm.dtype).eps / 32
    return Spread.VARIANCE_OR_ONE if has_sum and is_hidden else Spread.VARIANCE


def check_input(input: Described) -> None:
    if input.dtype not in NORM_DTYPES:
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, got {input.dtype}")


def check_vector(vector: Described, name: str, size: int, each: str, input: Described) -> None:
    if len(vector.shape) != 1 or guard_or_false(vector.shape[0] != size):
        raise ArgumentError(f"{name} must have shape ({size},), one for each {each}, got {tuple(vector.shape)}")
    _check_floats(vector, name, input)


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
    checked = check_piece(operands, strides, norm)
    if norm.kind in ("batch", "instance") and operands.mean is None and guard_or_false(checked.matrices.elements == 1):
        raise ValueError(
            f"input must have more than 1 value for each statistic of {norm.kind} norm, got {checked.matrices.shape}"
        )
    return checked


def check_piece(operands: Operands[Tensor] | Operands[TensorLayout], strides: Sequence[int], norm: Norm) -> CheckedNorm:
    """The same for an input that may be a strip or a shard, and so have only one element of a statistic."""
    input, weight, bias, *_, prefix, mean, spread, offset = operands
    given = mean, spread, offset
    check_input(input)
    if norm.dtype not in NORM_DTYPES:
        raise TypeError(f"the result must be float16, bfloat16, float32 or float64, got {norm.dtype}")
    matrices = parse_matrices(input.shape, norm.kind, norm.num_groups, norm.strided)
    check_activation(norm.act, operands.act_arg is not None or norm.act_number is not None)
    _check_steps(operands)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_vector(vector, name, input.shape[1], "channel", input)
    names = ("mean", "inv_std", "offset") if norm.eps is None else ("running_mean", "running_var", "offset")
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
    wide = torch.float64 in (norm.dtype, *(tensor.dtype for tensor in (input, *given) if tensor is not None))
    result_strides = dense_strides(shape, suggested_order(input.shape, strides))
    return CheckedNorm(matrices, tuple(borders), shape, result_strides, torch.float64 if wide else torch.float32)


@cached()
def slots_in(slots: int) -> tuple[Slot, ...]:
    return tuple(slot for slot in Slot if slots >> slot & 1)


def operand_in(operands: Operands[Operand], slot: Slot) -> Operand:
    """An operand whose gradient is asked for."""
    operand: Operand | None = operands[slot]
    if slot is Slot.PREFIX or operand is None:
        raise ArgumentError(f"this backward pass has no gradient for {Operands._fields[slot]}")
    return operand


def gradient_order(operand: Described, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dims of an operand's gradient, innermost first. At the input's rank, it has the layout of the result."""
    return suggested_order(shape, strides) if len(operand.shape) == len(shape) else row_major(len(operand.shape))


def _check_steps(operands: Operands[Tensor] | Operands[TensorLayout]) -> None:
    input = operands.input
    shape, batch, channels = tuple(input.shape), *input.shape[:2]
    lines = [(channels,), (batch, channels), (1, channels)]
    for name, tensor, allowed, may_divide in (
        ("input_bias", operands.input_bias, lines, False),
        ("scale", operands.scale, lines, True),
        ("shift", operands.shift, lines, True),
        ("act_arg", operands.act_arg, [(channels,), (1,), ()], False),
        ("residual", operands.residual, [shape], False),
    ):
        if tensor is None:
            continue
        if not (any(_fits(tensor.shape, other) for other in allowed) or (may_divide and _divides(tensor.shape, shape))):
            choices = " or ".join(map(str, allowed[:2])) + f", or sizes that divide {shape}" * may_divide
            raise ArgumentError(f"{name} must have shape {choices}, got {tuple(tensor.shape)}")
        _check_floats(tensor, name, input)


def _fits(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and not any(guard_or_false(a != b) for a, b in zip(shape, other, strict=True))


def _divides(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and not any(
        guard_or_false(many != 0) if guard_or_false(few == 0) else guard_or_false(many % few != 0)
        for few, many in zip(shape, other, strict=True)
    )


def _check_floats(tensor: Described, name: str, input: Described) -> None:
    if tensor.dtype not in NORM_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    _check_device(tensor, name, input)


def _check_device(tensor: Described, name: str, input: Described) -> None:
    if tensor.device != input.device:
        raise ArgumentError(f"{name} must be on the device of input, {input.device}, got {tensor.device}")

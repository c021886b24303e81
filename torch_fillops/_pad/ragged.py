"""``pad_packed``, ``unpad`` and ``pad_sequence``."""

import functools
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.arguments import Scalar, Value, as_int, as_value, check_tensor
from .._core.gate import skips_dispatcher
from .._core.indices import Checked, Numbers, as_argument, as_offsets
from .._core.values import check_value
from .._library.declaration import Batching, Declaration, Linear, Role
from .._library.declare import declare
from .._library.dispatch import shortcut
from .._library.gradients import TensorMeta, accumulation_dtype, value_gradient
from ..errors import ArgumentError
from ..geometry.integers import check_count, check_int64, guard_or_false
from ..geometry.pad import is_left
from ..geometry.ragged import parse_batch, parse_sizes
from ..kernels.pad.records import Regroup
from . import decompositions
from .ragged_backward import padding_sum
from .regroup import regroup, regroup_route, stack

_PADS, _PACKS = Regroup.PAD, Regroup.UNPAD


def pad_packed(
    values: Tensor, offsets: Numbers, max_len: SupportsIndex, *, side: str = "right", value: Value = 0
) -> Tensor:
    """Spread packed sequences, ``[total, ...]``, into a contiguous ``[B, max_len, ...]`` that is padded on ``side``.

    Sequence ``b`` is ``values[offsets[b] : offsets[b + 1]]``. A tensor of offsets on the device of ``values`` is read
    there and clipped, and a longer sequence keeps its first ``max_len`` items. Any other offsets are checked first.

    >>> pad_packed(torch.tensor([1, 2, 3]), [0, 1, 3], 3, side="left", value=-1)
    tensor([[-1, -1,  1],
            [-1,  2,  3]])
    """
    if (
        not is_dynamo_compiling()
        and (result := _pad_shortcut(values, offsets, max_len, side, value)) is not NotImplemented
    ):
        return result
    check_tensor(values, "values")
    max_len, value = as_int(max_len, "max_len"), as_value(value)
    checked = _checked_offsets(_PADS, values, offsets, max_len, side)
    op = _PAD_PACKED_TENSOR if isinstance(value, Tensor) else _PAD_PACKED
    return op(values, as_argument(checked), max_len, side, value)


def unpad(input: Tensor, offsets: Numbers, total: SupportsIndex, *, side: str = "right") -> Tensor:
    """The inverse of ``pad_packed``: pack ``[B, L, ...]``, padded on ``side``, into a contiguous ``[total, ...]``.

    Items that ``input`` has no source for are zero.

    >>> unpad(torch.tensor([[1, 9, 9], [2, 3, 9]]), [0, 1, 3], 4)
    tensor([1, 2, 3, 0])
    """
    if not is_dynamo_compiling() and (result := _unpad_shortcut(input, offsets, total, side)) is not NotImplemented:
        return result
    check_tensor(input)
    total = as_int(total, "total")
    checked = _checked_offsets(_PACKS, input, offsets, total, side)
    return _UNPAD(input, as_argument(checked), total, side)


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: Value = 0.0,
    padding_side: str = "right",
    *,
    multiple: SupportsIndex = 1,
) -> Tensor:
    """Stack ``B`` tensors ``[length, ...]`` as ``torch.nn.utils.rnn.pad_sequence`` does, in one launch.

    The result is ``[L, B, ...]``, or ``[B, L, ...]`` if ``batch_first``, in the dtype of the first. ``L`` is the
    greatest length, rounded up to a ``multiple``.

    >>> pad_sequence([torch.tensor([1]), torch.tensor([2, 3, 4])], batch_first=True, multiple=2)
    tensor([[1, 0, 0, 0],
            [2, 3, 4, 0]])
    """
    if not isinstance(sequences, Iterable):
        raise TypeError(f"sequences must be a list of tensors, got {type(sequences).__name__}")
    listed = list(sequences.unbind(0) if isinstance(sequences, Tensor) else sequences)
    for number, sequence in enumerate(listed):
        check_tensor(sequence, "each of sequences")
        if sequence.dtype != listed[0].dtype:
            listed[number] = sequence.to(listed[0].dtype)
    value, multiple = as_value(padding_value, "padding_value"), as_int(multiple, "multiple")
    is_left(padding_side, "padding_side")
    if not listed or skips_dispatcher(listed, value):
        return _pad_sequence(listed, bool(batch_first), value, padding_side, multiple)
    check_int64((multiple,), "multiple")
    op = _PAD_SEQUENCE_TENSOR if isinstance(value, Tensor) else _PAD_SEQUENCE
    return op(listed, bool(batch_first), value, padding_side, multiple)


def _checked_offsets(kind: Regroup, source: Tensor, offsets: Numbers, size: int, side: str) -> Checked:
    """The one check of a packed or padded source and its offsets."""
    is_left(side)
    max_len, total = parse_sizes(kind, source.shape, size)
    return as_offsets(offsets, source, total, max_len)


def _result_shape(kind: Regroup, source: Tensor, offsets: Tensor, size: int, side: str) -> tuple[int, ...]:
    """The shape that a fake returns, after the checks of the real operator."""
    _checked_offsets(kind, source, offsets, size, side)
    return parse_batch(kind, source.shape, offsets.shape[0], size, side)[1]


def _padded_length(sequences: Sequence[Tensor], multiple: int) -> int:
    """The ``L`` of a list, checked. Sizes may be symbolic."""
    if not sequences:
        raise ArgumentError("sequences must hold at least one tensor, got none")
    if guard_or_false(multiple < 1):
        raise ValueError(f"multiple must be at least 1, got {multiple}")
    item, dtype, device = sequences[0].shape[1:], sequences[0].dtype, sequences[0].device
    lengths: list[int] = []
    for sequence in sequences:
        shape = sequence.shape
        if not shape or shape[1:] != item:
            raise ArgumentError(
                "sequences must have at least one dim, and agree in all but the first, "
                f"got {tuple(sequences[0].shape)} for number 0 and {tuple(shape)} for number {len(lengths)}"
            )
        if sequence.dtype != dtype or sequence.device != device:
            raise ArgumentError(f"sequences must all be {dtype} on {device}, got {sequence.dtype} on {sequence.device}")
        lengths.append(shape[0])
    longest = max(lengths) if {*map(type, lengths)} == {int} else functools.reduce(torch.sym_max, lengths)
    length = (longest + multiple - 1) // multiple * multiple
    if type(multiple) is not int or multiple > 1:
        check_count((length, len(sequences), *item), "multiple")
    return length


def _pad_packed(values: Tensor, offsets: Tensor, max_len: int, side: str = "right", value: Scalar | None = 0) -> Tensor:
    checked = _checked_offsets(_PADS, values, offsets, max_len, side)
    return regroup(_PADS, values, checked, max_len, side, 0 if value is None else value)


def _unpad(input: Tensor, offsets: Tensor, total: int, side: str = "right") -> Tensor:
    return regroup(_PACKS, input, _checked_offsets(_PACKS, input, offsets, total, side), total, side, 0)


def _padding_sum(input: Tensor, offsets: Tensor, total: int, side: str) -> Tensor:
    return padding_sum(input, _checked_offsets(_PACKS, input, offsets, total, side), total, side)


def _pad_sequence(
    sequences: list[Tensor],
    batch_first: bool = False,
    value: Scalar | None = 0.0,
    side: str = "right",
    multiple: int = 1,
) -> Tensor:
    length, left = _padded_length(sequences, multiple), is_left(side, "padding_side")
    return stack(sequences, length, left, batch_first, 0 if value is None else value)


def _pad_packed_fake(
    values: Tensor, offsets: Tensor, max_len: int, side: str = "right", value: Scalar | None = 0
) -> Tensor:
    check_value(value, values)
    return values.new_empty(_result_shape(_PADS, values, offsets, max_len, side))


def _unpad_fake(input: Tensor, offsets: Tensor, total: int, side: str = "right") -> Tensor:
    return input.new_empty(_result_shape(_PACKS, input, offsets, total, side))


def _padding_sum_fake(input: Tensor, offsets: Tensor, total: int, side: str) -> Tensor:
    _result_shape(_PACKS, input, offsets, total, side)
    return input.new_empty((), dtype=accumulation_dtype(input))


def _pad_sequence_fake(
    sequences: list[Tensor],
    batch_first: bool = False,
    value: Scalar | None = 0.0,
    side: str = "right",
    multiple: int = 1,
) -> Tensor:
    is_left(side, "padding_side")
    sizes = (_padded_length(sequences, multiple), len(sequences))
    check_value(value, sequences[0])
    return sequences[0].new_empty((*(sizes[::-1] if batch_first else sizes), *sequences[0].shape[1:]))


def _pad_packed_gradients(
    grad: Tensor, values: TensorMeta, offsets: Tensor, max_len: int, side: str, value: object
) -> list[Tensor | None]:
    total = values.shape[0]
    of_value = value_gradient(value, lambda: [_PADDING_SUM(grad, offsets, total, side)])
    return [_UNPAD(grad, offsets, total, side) if values.requires_grad else None, *of_value]


def _padding_sum_gradients(grad: Tensor, input: TensorMeta, offsets: Tensor, total: int, side: str) -> list[Tensor]:
    zeros = input._replace(shape=torch.Size((total, *input.shape[2:]))).zeros()
    return [_PAD_PACKED_TENSOR(zeros, offsets, input.shape[1], side, grad)]


def _unpad_gradients(grad: Tensor, input: TensorMeta, offsets: Tensor, total: int, side: str) -> list[Tensor]:
    return [_PAD_PACKED(grad, offsets, input.shape[1], side)]


def _pad_sequence_gradients(
    grad: Tensor, sequences: list[TensorMeta], batch_first: bool, value: object, side: str, multiple: int
) -> list[Tensor | None]:
    """Views of ``grad``, so that nothing is moved."""
    kept: list[Tensor | None] = []
    filled = []
    for row, sequence in zip(grad.unbind(0 if batch_first else 1), sequences, strict=True):
        sizes, order = [sequence.shape[0], row.shape[0] - sequence.shape[0]], -1 if side == "left" else 1
        items, padding = row.split(sizes[::order])[::order]
        kept.append(items if sequence.requires_grad else None)
        filled.append(padding)
    return [*kept, *value_gradient(value, lambda: filled)]


_PACKED_PADS = Declaration(
    roles={"values": Role.DATA, "offsets": Role.INDICES, "value": Role.VALUE},
    kernel=_pad_packed,
    route=functools.partial(regroup_route, _PADS),
    fake=_pad_packed_fake,
    decomposition=decompositions.pad_packed,
    derivative=Linear(_pad_packed_gradients, Batching(1, result_dim=2)),
)
_PACKED = 'Tensor values, Tensor offsets, SymInt max_len, str side="right"'
_PAD_PACKED = declare(f"pad_packed({_PACKED}, Scalar value=0) -> Tensor", _PACKED_PADS)
_PAD_PACKED_TENSOR = declare(f"pad_packed.Tensor({_PACKED}, Tensor? value=None) -> Tensor", _PACKED_PADS)

_UNPAD = declare(
    'unpad(Tensor input, Tensor offsets, SymInt total, str side="right") -> Tensor',
    Declaration(
        roles={"input": Role.DATA, "offsets": Role.INDICES},
        kernel=_unpad,
        route=functools.partial(regroup_route, _PACKS),
        fake=_unpad_fake,
        decomposition=decompositions.unpad,
        derivative=Linear(_unpad_gradients, Batching(2, result_dim=1)),
    ),
)
_pad_shortcut, _unpad_shortcut = shortcut(_PAD_PACKED), shortcut(_UNPAD)
_PADDING_SUM = declare(
    "_padding_sum(Tensor input, Tensor offsets, SymInt total, str side) -> Tensor",
    Declaration(
        roles={"input": Role.DATA, "offsets": Role.INDICES},
        kernel=_padding_sum,
        fake=_padding_sum_fake,
        decomposition=decompositions.padding_sum,
        derivative=Linear(_padding_sum_gradients, batching=None),
    ),
)

_SEQUENCE_PADS = Declaration(
    roles={"sequences": Role.DATA, "padding_value": Role.VALUE},
    kernel=_pad_sequence,
    fake=_pad_sequence_fake,
    decomposition=decompositions.pad_sequence,
    derivative=Linear(_pad_sequence_gradients, Batching(1, result_dim=2)),
)
_LISTED, _LENGTH = "Tensor[] sequences, bool batch_first=False", 'str padding_side="right", SymInt multiple=1'
_PAD_SEQUENCE = declare(f"pad_sequence({_LISTED}, Scalar padding_value=0, {_LENGTH}) -> Tensor", _SEQUENCE_PADS)
_PAD_SEQUENCE_TENSOR = declare(
    f"pad_sequence.Tensor({_LISTED}, Tensor? padding_value=None, {_LENGTH}) -> Tensor", _SEQUENCE_PADS
)

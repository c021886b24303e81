"""``pad_packed``, ``unpad`` and ``pad_sequence``."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._arguments import NUMBER_TYPES, Value, as_int, as_value, check_tensor
from ._backend import is_ordinary
from ._batching import Batching
from ._gradients import Like, value_gradient, wide_sum
from ._indices import Checked, Numbers, as_argument, as_offsets, check_index_tensor
from ._library import define
from ._regroup import regroup, regroup_ordinary, stack
from ._values import check_value
from .errors import ArgumentError
from .geometry.integers import surely
from .geometry.pad import is_left
from .geometry.ragged import parse_batch, parse_sizes
from .kernels.internals import thread_is_plain
from .kernels.records import Regroup, Select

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
    if (result := _regroup_directly(_PADS, values, offsets, max_len, side, value)) is not None:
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
    if (result := _regroup_directly(_PACKS, input, offsets, total, side, 0)) is not None:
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
    if not listed or (thread_is_plain() and type(value) in NUMBER_TYPES and all(map(is_ordinary, listed))):
        return _pad_sequence(listed, bool(batch_first), value, padding_side, multiple)
    op = _PAD_SEQUENCE_TENSOR if isinstance(value, Tensor) else _PAD_SEQUENCE
    return op(listed, bool(batch_first), value, padding_side, multiple)


def _regroup_directly(kind: Regroup, source: Any, offsets: Any, size: Any, side: Any, value: Any) -> Tensor | None:
    """Launch without the dispatcher, if the call is a usual one with offsets on the device."""
    usual = thread_is_plain() and type(size) is int and type(side) is str and type(value) in NUMBER_TYPES
    if usual and is_ordinary(source) and is_ordinary(offsets):
        return regroup_ordinary(kind, source, offsets, size, side, value)
    return None


def _checked_offsets(kind: Regroup, source: Tensor, offsets: Any, size: int, side: str) -> Checked:
    is_left(side)
    max_len, total = parse_sizes(kind, source.shape, size)
    return as_offsets(offsets, source, total, max_len)


def _padded_length(sequences: Sequence[Tensor], multiple: int) -> int:
    """The ``L`` of a list, checked. Sizes may be symbolic."""
    if not sequences:
        raise ArgumentError("sequences must hold at least one tensor, got none")
    if surely(multiple < 1):
        raise ValueError(f"multiple must be at least 1, got {multiple}")
    item, dtype, device = sequences[0].shape[1:], sequences[0].dtype, sequences[0].device
    lengths = []
    for sequence in sequences:
        shape = sequence.shape
        if not shape or shape[1:] != item:
            raise ArgumentError(f"sequences must each be a length of items of shape {tuple(item)}, got {tuple(shape)}")
        if sequence.dtype != dtype or sequence.device != device:
            raise ArgumentError(f"sequences must all be {dtype} on {device}, got {sequence.dtype} on {sequence.device}")
        lengths.append(shape[0])
    longest = max(lengths) if {*map(type, lengths)} == {int} else functools.reduce(torch.sym_max, lengths)
    return (longest + multiple - 1) // multiple * multiple


def _pad_packed(values: Tensor, offsets: Tensor, max_len: int, side: str = "right", value: Any = 0) -> Tensor:
    checked = _checked_offsets(_PADS, values, offsets, max_len, side)
    return regroup(_PADS, values, checked, max_len, side, 0 if value is None else value)


def _unpad(input: Tensor, offsets: Tensor, total: int, side: str = "right") -> Tensor:
    return regroup(_PACKS, input, _checked_offsets(_PACKS, input, offsets, total, side), total, side, 0)


def _pad_sequence(
    sequences: list[Tensor], batch_first: bool = False, value: Any = 0.0, side: str = "right", multiple: int = 1
) -> Tensor:
    length, left = _padded_length(sequences, multiple), is_left(side, "padding_side")
    return stack(sequences, length, left, batch_first, 0 if value is None else value)


def _pad_packed_fake(values: Tensor, offsets: Tensor, max_len: int, side: str = "right", value: Any = 0) -> Tensor:
    check_index_tensor(Select.SEQUENCES, offsets, values)
    check_value(value, values)
    return values.new_empty(parse_batch(_PADS, values.shape, offsets.shape[0], max_len, side)[1])


def _unpad_fake(input: Tensor, offsets: Tensor, total: int, side: str = "right") -> Tensor:
    check_index_tensor(Select.SEQUENCES, offsets, input)
    return input.new_empty(parse_batch(_PACKS, input.shape, offsets.shape[0], total, side)[1])


def _pad_sequence_fake(
    sequences: list[Tensor], batch_first: bool = False, value: Any = 0.0, side: str = "right", multiple: int = 1
) -> Tensor:
    is_left(side, "padding_side")
    sizes = (_padded_length(sequences, multiple), len(sequences))
    check_value(value, sequences[0])
    return sequences[0].new_empty((*(sizes[::-1] if batch_first else sizes), *sequences[0].shape[1:]))


def _pad_packed_gradients(
    grad: Tensor, values: Like, offsets: Tensor, max_len: int, side: str, value: Any
) -> list[Tensor | None]:
    total = values.shape[0]

    def filled() -> list[Tensor]:
        """Summing each item first keeps the mask small. Multiplying by it would let a NaN in the data through."""
        items = Like(values.shape[:1], torch.bool, values.device, False).zeros()
        sums = wide_sum(grad.unsqueeze(-1), tuple(range(2, grad.dim() + 1)))
        return [torch.where(_PAD_PACKED(items, offsets, max_len, side, True), sums, 0)]

    return [_UNPAD(grad, offsets, total, side) if values.requires_grad else None, *value_gradient(value, filled)]


def _unpad_gradients(grad: Tensor, input: Like, offsets: Tensor, total: int, side: str) -> list[Tensor]:
    return [_PAD_PACKED(grad, offsets, input.shape[1], side)]


def _pad_sequence_gradients(
    grad: Tensor, sequences: list[Like], batch_first: bool, value: Any, side: str, multiple: int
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


_PAD_PACKED, _PAD_PACKED_TENSOR = (
    define(schema, _pad_packed, _pad_packed_fake, _pad_packed_gradients, Batching(1, result_dim=2))
    for schema in (
        'pad_packed(Tensor values, Tensor offsets, SymInt max_len, str side="right", Scalar value=0) -> Tensor',
        'pad_packed.Tensor(Tensor values, Tensor offsets, SymInt max_len, str side="right", Tensor? value=None) '
        "-> Tensor",
    )
)
_UNPAD = define(
    'unpad(Tensor input, Tensor offsets, SymInt total, str side="right") -> Tensor',
    _unpad,
    _unpad_fake,
    _unpad_gradients,
    Batching(2, result_dim=1),
)
_PAD_SEQUENCE, _PAD_SEQUENCE_TENSOR = (
    define(schema, _pad_sequence, _pad_sequence_fake, _pad_sequence_gradients, Batching(1, result_dim=2))
    for schema in (
        'pad_sequence(Tensor[] sequences, bool batch_first=False, Scalar padding_value=0, str padding_side="right", '
        "SymInt multiple=1) -> Tensor",
        "pad_sequence.Tensor(Tensor[] sequences, bool batch_first=False, Tensor? padding_value=None, "
        'str padding_side="right", SymInt multiple=1) -> Tensor',
    )
)

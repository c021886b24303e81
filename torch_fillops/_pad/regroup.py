"""Build a padded or packed batch, below autograd."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compat.tensors import allocator
from .._core.arguments import Number, Scalar
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import cached
from .._core.indices import Checked, in_memory
from .._core.planning import planned
from .._core.routes import Arguments, Route
from .._core.storage import check_aligned, check_storage, empty_like, resolve_like, stored_alike
from .._core.transfer import send
from .._core.values import number_pattern, stored_element, value_pattern
from .._fill.fill import fill_view
from ..geometry.integers import alignment, contiguous_strides, reach
from ..geometry.ragged import Batch, Items, item_layout, parse_batch, ragged_layout
from ..kernels.common.records import VECTOR_BYTES, Pattern
from ..kernels.pad.records import Regroup
from .fallback import regroup_fallback, stack_fallback

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.pad.ragged import ragged_launch

_OFFSET_WIDTHS = {torch.int32: 4, torch.int64: 8}

_item_layout = cached()(item_layout)


class _Plan(NamedTuple):
    batch: Batch
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    reach: int
    launch: "Launch | None"
    """None where the source or the result is empty, or the kernels do not run."""


def regroup(kind: Regroup, source: Tensor, offsets: Checked, size: int, side: str, value: Scalar) -> Tensor:
    """Pad packed sequences to ``size`` items each, or pack padded ones into ``size`` items."""
    address = source.data_ptr()
    start = address % VECTOR_BYTES if uses_kernels(source) else None
    plan = _plan(kind, source.shape, source.stride(), source.itemsize, start, len(offsets), size, side)
    result = empty_like(source, plan.shape, plan.strides)
    if not result.numel() or not source.numel():
        fill_view(result, value)
        return result
    check_storage(source, plan.reach)
    if plan.launch is not None:
        device = source.get_device()
        offsets = offsets.resolve_neg() if isinstance(offsets, Tensor) else send(offsets, device)
        found, (pattern, _keep_alive) = in_memory(offsets), value_pattern(value, source)
        plan.launch[device](result.data_ptr(), address, *pattern, found.address, found.step, found.width)
    else:
        element = stored_element(value, source)
        regroup_fallback(kind == Regroup.UNPAD, result, source, torch.as_tensor(offsets), plan.batch, element)
    return resolve_like(result, source)


def regroup_route(kind: Regroup, source: Tensor, offsets: Tensor, size: int, side: str, *value: Number) -> Route | None:
    """For offsets that are dense and on the device of the source. Only a pad has a value."""
    device, dtype, width = source.get_device(), source.dtype, _OFFSET_WIDTHS.get(offsets.dtype)
    if width is None or offsets.data_ptr() % width or offsets.stride() != (1,) or offsets.get_device() != device:
        return None
    start, count = source.data_ptr() % VECTOR_BYTES, offsets.numel()
    plan = count and _plan(kind, source.shape, source.stride(), source.itemsize, start, count, size, side)
    if not plan or plan.launch is None:
        return None
    run, allocate = plan.launch[device], allocator(device, plan.shape, plan.strides, dtype)
    zero = None if value else Pattern(0, 0)

    def route(addresses: Sequence[int], args: Arguments) -> Tensor:
        pattern, result = zero or number_pattern(args[-1], dtype), allocate()
        run(result.data_ptr(), addresses[0], *pattern, addresses[1], width, width)
        return result

    return route


def stack(sequences: Sequence[Tensor], max_len: int, left: bool, batch_first: bool, value: Scalar) -> Tensor:
    """Pad a list of sequences that agree in all but their lengths and strides."""
    first, item = sequences[0], sequences[0].shape[1:]
    shape = (len(sequences), max_len, *item) if batch_first else (max_len, len(sequences), *item)
    result = empty_like(first, shape, contiguous_strides(shape))
    if not result.numel():
        fill_view(result, value)
        return result
    sequences = stored_alike(sequences)
    first, strides = sequences[0], list(map(Tensor.stride, sequences))
    for sequence, steps in zip(sequences, strides, strict=True):
        check_storage(sequence, reach(sequence.shape, steps))
    if not uses_kernels(first):
        stack_fallback(result if batch_first else result.transpose(0, 1), sequences, left, stored_element(value, first))
        return resolve_like(result, first)

    addresses, distinct = list(map(Tensor.data_ptr, sequences)), tuple(dict.fromkeys(strides))
    aligned_to = alignment(VECTOR_BYTES, *addresses)
    check_aligned(aligned_to, first.itemsize)
    items = _item_layout(item, distinct, first.itemsize, aligned_to)
    in_words = dict(zip(distinct, items.strides, strict=True))
    rows = [(at, s.shape[0], *in_words[steps]) for at, s, steps in zip(addresses, sequences, strides, strict=True)]
    device, (pattern, _keep_alive) = first.get_device(), value_pattern(value, first)
    table = send(np.array(rows, np.int64).reshape(-1), device)
    kind = Regroup.STACK if batch_first else Regroup.INTERLEAVE
    launch = _stack_launch(kind, items, Batch(len(sequences), max_len, 0, left), (0, 0))
    launch[device](result.data_ptr(), table.data_ptr(), *pattern, 0, 0, 0)
    return resolve_like(result, first)


@planned
def _plan(
    kind: Regroup,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    start: int | None,
    offsets: int,
    size: int,
    side: str,
) -> _Plan:
    """``start`` is the source's place in a vector, or None for the fallback."""
    batch, result = parse_batch(kind, shape, offsets, size, side)
    launch = None
    if start is not None and 0 not in (*shape, *result):
        check_aligned(start, itemsize)
        along = int(kind == Regroup.UNPAD)
        step, between = strides[along] * itemsize, strides[0] * along * itemsize
        items = item_layout(shape[along + 1 :], (strides[along:],), itemsize, alignment(VECTOR_BYTES, start, between))
        launch = _launch(kind, items, batch, (step // items.word, between // items.word))
    return _Plan(batch, result, contiguous_strides(result), reach(shape, strides), launch)


def _launch(kind: Regroup, items: Items, batch: Batch, strides: tuple[int, int]) -> "Launch":
    layout, index_bits = ragged_layout(kind, items, batch, strides)
    return ragged_launch(kind, layout, items.word, index_bits)


_stack_launch = planned(_launch)

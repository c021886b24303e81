"""Build a padded or packed batch, below autograd."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compat.tensors import empty_on
from .._core.arguments import Number, Scalar
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import cached
from .._core.indices import Checked, in_memory
from .._core.storage import check_aligned, check_storage, empty_like, resolve_like, stored_alike
from .._core.transfer import send
from .._core.values import number_pattern, stored_element, value_pattern
from .._fill.fill import fill_view
from ..geometry.integers import alignment, contiguous_strides, reach
from ..geometry.ragged import Batch, Items, item_layout, parse_batch, ragged_layout
from ..kernels.common.records import VECTOR_BYTES
from ..kernels.pad.records import Ragged, Regroup
from .fallback import regroup_fallback, stack_fallback

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.pad.ragged import BLOCK_VECTORS, ragged_launch

_FEW_SEQUENCES = 1024
_OFFSET_WIDTHS = {torch.int32: 4, torch.int64: 8}

_item_layout = cached()(item_layout)


class _Run(NamedTuple):
    launch: "Launch"
    programs: int
    layout: Ragged


class _Plan(NamedTuple):
    batch: Batch
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    reach: int
    run: _Run | None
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
    if plan.run is not None:
        device, (launch, programs, layout) = source.get_device(), plan.run
        offsets = offsets.resolve_neg() if isinstance(offsets, Tensor) else send(offsets, device)
        found, (pattern, _keep_alive) = in_memory(offsets), value_pattern(value, source)
        launch[device](programs, result.data_ptr(), address, *pattern, found.address, found.step, found.width, layout)
    else:
        element = stored_element(value, source)
        regroup_fallback(kind == Regroup.UNPAD, result, source, torch.as_tensor(offsets), plan.batch, element)
    return resolve_like(result, source)


def regroup_ordinary(
    kind: Regroup, source: Tensor, offsets: Tensor, size: int, side: str, value: Number
) -> Tensor | None:
    """``regroup`` in less host time, for ordinary tensors. None if the call is unusual, which a wrong one is."""
    device, width, at = source.get_device(), _OFFSET_WIDTHS.get(offsets.dtype), offsets.data_ptr()
    if width is None or at % width or offsets.stride() != (1,) or offsets.get_device() != device or not at:
        return None
    address, count = source.data_ptr(), offsets.numel()
    plan = count and _plan(
        kind, source.shape, source.stride(), source.itemsize, address % VECTOR_BYTES, count, size, side
    )
    if not plan or plan.run is None:
        return None
    check_storage(source, plan.reach)
    check_storage(offsets, count)
    result, (launch, programs, layout) = empty_on(device, plan.shape, plan.strides, source.dtype), plan.run
    launch[device](programs, result.data_ptr(), address, *number_pattern(value, source.dtype), at, width, width, layout)
    return result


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
    launch, programs, layout = _run(kind, items, Batch(len(sequences), max_len, 0, left), (0, 0))
    launch[device](programs, result.data_ptr(), table.data_ptr(), *pattern, 0, 0, 0, layout)
    return resolve_like(result, first)


@cached()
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
    run = None
    if start is not None and 0 not in (*shape, *result):
        check_aligned(start, itemsize)
        along = int(kind == Regroup.UNPAD)
        step, between = strides[along] * itemsize, strides[0] * along * itemsize
        items = _item_layout(shape[along + 1 :], (strides[along:],), itemsize, alignment(VECTOR_BYTES, start, between))
        run = _run(kind, items, batch, (step // items.word, between // items.word))
    return _Plan(batch, result, contiguous_strides(result), reach(shape, strides), run)


def _run(kind: Regroup, items: Items, batch: Batch, strides: tuple[int, int]) -> _Run:
    layout, index_bits = ragged_layout(kind, items, batch, strides)
    long_search = kind == Regroup.UNPAD and batch.sequences > _FEW_SEQUENCES
    launch = _launch(kind, items.word, len(layout.steps), index_bits, long_search)
    return _Run(launch, -(-layout.total * items.word // (BLOCK_VECTORS * VECTOR_BYTES)), layout)


@cached()
def _launch(kind: Regroup, word: int, rank: int, index_bits: int, long_search: bool) -> "Launch":
    """It is kept by its variant alone, since the sizes of ragged batches seldom come twice."""
    return ragged_launch(kind, word, rank, index_bits, long_search)

"""Build a padded or packed batch, below autograd."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._arguments import Number
from ._backend import CACHE_SIZE, HAS_TRITON, uses_kernels
from ._fill import fill_view, fill_with_torch
from ._indices import Checked, in_memory
from ._storage import bits_view, check_aligned, check_storage, empty_like, resolve_like, stored_alike
from ._transfer import send
from ._values import stored_cell, value_pattern
from .geometry.integers import reach
from .geometry.ragged import Items, item_layout, ragged_layout
from .kernels.records import VECTOR_BYTES, Ragged, Regroup

if HAS_TRITON:
    from .kernels.launch import Launch
    from .kernels.ragged import BLOCK_VECTORS, ragged_launch

_FEW_SEQUENCES = 1024

_item_layout = functools.lru_cache(CACHE_SIZE)(item_layout)
_launches: dict[tuple[int, ...], "Launch"] = {}


class Batch(NamedTuple):
    """The sizes of a ragged batch, in items."""

    sequences: int
    max_len: int
    packed: int
    left: bool


def regroup(kind: Regroup, source: Tensor, offsets: Checked, batch: Batch, value: Number | Tensor) -> Tensor:
    """Pad packed sequences, or pack padded ones."""
    packs = kind == Regroup.UNPAD
    item = source.shape[1 + packs :]
    result = _new_result(source, (batch.packed, *item) if packs else (batch.sequences, batch.max_len, *item))
    if not result.numel() or not source.numel():
        fill_view(result, value)
        return result
    check_storage(source, reach(source.shape, source.stride()))
    if not uses_kernels(source):
        _regroup_with_torch(packs, result, source, torch.as_tensor(offsets), batch, stored_cell(value, source))
        return resolve_like(result, source)

    address, strides, itemsize = source.data_ptr(), source.stride(), source.itemsize
    check_aligned(address, itemsize)
    between = strides[0] * packs * itemsize
    items = _item_layout(item, (strides[packs:],), itemsize, math.gcd(VECTOR_BYTES, address, between))
    offsets = offsets.resolve_neg() if isinstance(offsets, Tensor) else send(offsets, source.get_device())
    found = in_memory(offsets)
    layout = ragged_layout(kind, items, *batch, (strides[packs] * itemsize // items.word, between // items.word))
    _launch(kind, result, source, address, value, (found.address, found.step, found.width), items, *layout)
    return resolve_like(result, source)


def stack(sequences: Sequence[Tensor], max_len: int, left: bool, batch_first: bool, value: Number | Tensor) -> Tensor:
    """Pad a list of sequences that agree in all but their lengths and strides."""
    first, item = sequences[0], sequences[0].shape[1:]
    result = _new_result(first, (len(sequences), max_len, *item) if batch_first else (max_len, len(sequences), *item))
    if not result.numel():
        fill_view(result, value)
        return result
    sequences = stored_alike(sequences)
    first, strides = sequences[0], list(map(Tensor.stride, sequences))
    for sequence, steps in zip(sequences, strides, strict=True):
        check_storage(sequence, reach(sequence.shape, steps))
    if not uses_kernels(first):
        _stack_with_torch(result if batch_first else result.transpose(0, 1), sequences, left, stored_cell(value, first))
        return resolve_like(result, first)

    addresses, distinct = list(map(Tensor.data_ptr, sequences)), tuple(dict.fromkeys(strides))
    alignment = math.gcd(VECTOR_BYTES, *addresses)
    check_aligned(alignment, first.itemsize)
    items = _item_layout(item, distinct, first.itemsize, alignment)
    in_words = dict(zip(distinct, items.strides, strict=True))
    rows = [(at, s.shape[0], *in_words[steps]) for at, s, steps in zip(addresses, sequences, strides, strict=True)]
    table = send(np.array(rows, np.int64).reshape(-1), first.get_device())
    kind = Regroup.STACK if batch_first else Regroup.INTERLEAVE
    layout = ragged_layout(kind, items, len(sequences), max_len, 0, left, (0, 0))
    _launch(kind, result, first, table.data_ptr(), value, (0, 0, 0), items, *layout)
    return resolve_like(result, first)


def _new_result(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * (size or 1))
    return empty_like(like, shape, tuple(strides[::-1]))


def _launch(
    kind: Regroup,
    result: Tensor,
    like: Tensor,
    address: int,
    value: Number | Tensor,
    offsets: tuple[int, int, int],
    items: Items,
    layout: Ragged,
    index_bits: int,
) -> None:
    """The sizes of ragged batches seldom come twice, so launches are kept by their variant alone."""
    long_search = kind == Regroup.UNPAD and layout.batch.value > _FEW_SEQUENCES
    variant = kind, items.word, index_bits, long_search, len(layout.steps)
    launch = _launches.get(variant)
    if launch is None:
        launch = _launches[variant] = ragged_launch(layout, kind, items.word, index_bits, long_search)
    pattern, _keep_alive = value_pattern(value, like)
    programs = -(-layout.total * items.word // (BLOCK_VECTORS * VECTOR_BYTES))
    launch[result.get_device()](programs, result.data_ptr(), address, *pattern, *offsets, layout)


def _bits(tensor: Tensor) -> Tensor:
    return bits_view(tensor, tensor.shape, tensor.stride())


def _regroup_with_torch(
    packs: bool, result: Tensor, source: Tensor, offsets: Tensor, batch: Batch, cell: Tensor
) -> None:
    bounds = offsets.to(source.device, torch.int64).clamp(0, batch.packed)
    lengths = bounds.diff().clamp(0, batch.max_len)[:, None]
    item = torch.arange(batch.max_len, device=source.device) - batch.left * (batch.max_len - lengths)
    kept = (item >= 0) & (item < lengths)
    packed = (bounds[:-1, None] + item)[kept]
    fill_with_torch(result, cell)
    if packs:
        _bits(result)[packed] = _bits(source)[kept]
    else:
        _bits(result)[kept] = _bits(source)[packed]


def _stack_with_torch(result: Tensor, sequences: Sequence[Tensor], left: bool, cell: Tensor) -> None:
    fill_with_torch(result, cell)
    for row, sequence in zip(_bits(result), sequences, strict=True):
        row.narrow(0, (len(row) - len(sequence)) * left, len(sequence)).copy_(_bits(sequence))

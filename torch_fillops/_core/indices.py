"""Ids, regions, lengths and offsets. The host checks those that it holds, and never reads those on the device."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from ..geometry.integers import reach
from ..kernels.common.records import Indices, Select
from .arguments import as_ints, dim_from_front
from .storage import check_aligned, check_storage, check_strided

Numbers = Iterable[SupportsIndex] | np.ndarray | Tensor
Regions = Iterable[Sequence[SupportsIndex]] | np.ndarray | Tensor
Given = Numbers | Regions
Checked = np.ndarray | Tensor
"""An int64 array whose numbers are in range, or a tensor on the device of what it indexes."""

_BLOCKS, _REGIONS, _TAILS = Select.BLOCKS, Select.REGIONS, Select.TAILS
_NAMES = {_BLOCKS: "ids", _REGIONS: "regions", _TAILS: "lengths", Select.SEQUENCES: "offsets"}
_DTYPES = (torch.int64, torch.int32)
_CHUNK = 2**16


def as_dim(select: Select, input: Tensor, dim: SupportsIndex | None) -> int | None:
    """``dim`` counted from the front. Only regions take None."""
    if dim is None and select == _REGIONS:
        return None
    number = dim_from_front(dim, input.dim())  # type: ignore[arg-type]
    if select == _TAILS and number == 0:
        raise ValueError(f"dim must not be dim 0, which has one length for each of its rows, got {dim}")
    return number


def extent(input: Tensor, dim: int | None) -> int:
    """How many positions the indices count."""
    return input.numel() if dim is None else input.shape[dim]


def as_indices(select: Select, indices: Given, input: Tensor, limit: int) -> Checked:
    """Check the indices for ``input``, which has ``limit`` positions. A traced call always gets a tensor."""
    if isinstance(indices, Tensor):
        _check_index_tensor(select, indices, input)
        if indices.is_cpu and not input.is_cpu and type(indices) is Tensor and not torch.compiler.is_compiling():
            return _checked_array(select, indices.resolve_neg().numpy(), input, limit)
        return indices
    if isinstance(indices, (str, bytes)) or not isinstance(indices, Iterable):
        raise TypeError(f"{_NAMES[select]} must be a sequence or a tensor, got {type(indices).__name__}")
    if torch.compiler.is_compiling():
        return _traced_tensor(select, indices, input, limit)
    listed = indices if isinstance(indices, (list, tuple, np.ndarray)) else _listed(select, indices, input, limit)
    return _checked_array(select, listed, input, limit)


def as_part(select: Select, input: Tensor, indices: Given, dim: SupportsIndex | None) -> tuple[Checked, int | None]:
    """The one check of regions, tails or blocks of a tensor. It gives the indices, and ``dim`` from the front."""
    number = as_dim(select, input, dim)
    return as_indices(select, indices, input, input.numel() if number is None else input.shape[number]), number


def as_ids(ids: Numbers, tensors: Sequence[Tensor], dim: int) -> Checked:
    """Check ``dim`` and the ids for every one of the tensors."""
    limits = [extent(tensor, as_dim(_BLOCKS, tensor, dim)) for tensor in tensors]
    if torch.compiler.is_compiling():  # The least of symbolic sizes would tie the graph to their order.
        ids = list(ids) if isinstance(ids, Iterator) else ids
        for tensor, limit in zip(tensors, limits, strict=True):
            checked = as_indices(_BLOCKS, ids, tensor, limit)
        return checked
    for tensor in {tensor.device: tensor for tensor in tensors}.values():
        ids = checked = as_indices(_BLOCKS, ids, tensor, min(limits))
    return checked


def as_offsets(offsets: Numbers, input: Tensor, total: int, max_len: int) -> Checked:
    """Check the bounds of sequences that have ``total`` items in all, and ``max_len`` at most in one."""
    if isinstance(offsets, Iterator) and torch.compiler.is_compiling():
        offsets = list(offsets)
    checked = as_indices(Select.SEQUENCES, offsets, input, total)
    if torch.compiler.is_compiling():
        is_listed = isinstance(offsets, (list, tuple, range))
        lengths = [b - a for a, b in itertools.pairwise(as_ints(offsets, "offsets") if is_listed else ())]
    else:
        lengths = [] if isinstance(checked, Tensor) else np.diff(checked).tolist()
    for number, length in enumerate(lengths):
        if length < 0:
            raise ValueError(f"offsets must not decrease, got a length of {length} for sequence {number}")
        if length > max_len:
            raise ValueError(
                f"offsets must give no sequence more than {max_len} items, got {length} for number {number}"
            )
    return checked


def _check_index_tensor(select: Select, indices: Tensor, input: Tensor) -> None:
    if indices.dtype not in _DTYPES:
        raise TypeError(f"{_NAMES[select]} must be int32 or int64, got {indices.dtype}")
    check_strided(indices)
    _check_shape(select, indices.shape, input)
    if indices.device != input.device and not indices.is_cpu:
        raise ValueError(f"{_NAMES[select]} must be on the CPU or on {input.device}, got {indices.device}")


def as_argument(indices: Checked) -> Tensor:
    """The indices as an operator takes them. Numbers in range mean the same whether it checks or clips them."""
    return indices if isinstance(indices, Tensor) else torch.tensor(indices, device="cpu")


def in_memory(indices: Tensor) -> Indices:
    """Where the kernels find the numbers of a tensor."""
    address, shape, strides, width = indices.data_ptr(), indices.shape, indices.stride(), indices.itemsize
    check_storage(indices, reach(shape, strides))
    check_aligned(address, width)
    if shape[0] and not address:
        raise TypeError(f"indices need a storage of their own, got a {type(indices).__name__} that has none")
    return Indices(address, shape[0], strides[0] * width, strides[-1] * width, width, 0)


def _check_pairs(shape: Sequence[int]) -> None:
    if len(shape) != 2 or shape[1] != 2:
        raise ValueError(f"regions must be (begin, end) pairs, of shape [R, 2], got shape {tuple(shape)}")


def _check_shape(select: Select, shape: Sequence[int], input: Tensor) -> None:
    if select == _REGIONS:
        _check_pairs(shape)
    elif len(shape) != 1:
        raise ValueError(f"{_NAMES[select]} must have one dim, got shape {tuple(shape)}")
    elif select == Select.SEQUENCES and shape[0] == 0:
        raise ValueError("offsets must have one entry more than there are sequences, got none")
    elif select == _TAILS and shape[0] != input.shape[0]:
        raise ValueError(f"lengths must have one entry for each of the {input.shape[0]} rows, got {shape[0]}")


def _checked_items(select: Select, indices: Iterable[Any], limit: int) -> Sequence[int | tuple[int, ...]]:
    """One number at a time: slow, but it can be traced, takes any integer, and names the first that is wrong."""
    if select != _REGIONS:
        numbers = as_ints(indices, _NAMES[select])
        for number in numbers:
            if select == _BLOCKS and not 0 <= number < limit:
                raise IndexError(f"ids must be at least 0 and below {limit}, got {number}")
            if not 0 <= number <= limit:
                raise IndexError(f"{_NAMES[select]} must lie between 0 and {limit}, got {number}")
        return numbers
    pairs = [as_ints(pair, "each of regions") for pair in indices]
    for pair in pairs:
        _check_pairs((len(pairs), len(pair)))
    for begin, end in pairs:
        if not (0 <= begin <= limit and 0 <= end <= limit):
            raise IndexError(f"regions must lie between 0 and {limit}, got ({begin}, {end})")
        if begin > end:
            raise ValueError(f"regions must not end before they begin, got ({begin}, {end})")
    return pairs


def _listed(select: Select, indices: Iterable[object], input: Tensor, limit: int) -> list[object]:
    """The items of a range or an iterator. It may be vast or endless, so a wrong item must end it early."""
    if isinstance(indices, range) and indices:
        _checked_items(select, [indices[0], indices[-1]], limit)
    listed, rest = [], iter(indices)  # type: list[object], Iterator[object]
    while True:
        listed += (chunk := list(itertools.islice(rest, _CHUNK)))
        if len(chunk) < _CHUNK:
            return listed
        _checked_items(select, [chunk[0], chunk[-1]], limit)
        if select == _TAILS and len(listed) > input.shape[0]:
            _check_shape(select, (len(listed),), input)


def _checked_array(select: Select, listed: Sequence[object] | np.ndarray, input: Tensor, limit: int) -> np.ndarray:
    try:
        array = np.asarray(listed)
    except ValueError:  # Items of several lengths.
        array = np.empty(0)
    if array.dtype.kind == "b":
        raise TypeError(f"{_NAMES[select]} takes integers, got bool")
    if array.dtype.kind in "iu" and array.size:
        _check_shape(select, array.shape, input)
        numbers = array.astype(np.int64, order="C")
        in_range = numbers.view(np.uint64).max() < limit + (select != _BLOCKS)
        if in_range and (select != _REGIONS or (numbers[:, 0] <= numbers[:, 1]).all()):
            return numbers
    numbers = np.array(_checked_items(select, listed, limit), np.int64).reshape((-1, 2) if select == _REGIONS else -1)
    _check_shape(select, numbers.shape, input)
    return numbers


def _traced_tensor(select: Select, indices: Iterable[object], input: Tensor, limit: int) -> Tensor:
    if isinstance(indices, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(indices)  # Dynamo does not know an array's numbers.
    if isinstance(indices, range) and len(indices) > _CHUNK:
        _checked_items(select, [indices[0], indices[-1]], limit)
    # On the input's device, since a compiled CUDA graph cannot hold a CPU tensor.
    numbers = torch.tensor(_checked_items(select, indices, limit), dtype=torch.int64, device=input.device)
    numbers = numbers.reshape(len(numbers), 2) if select == _REGIONS else numbers
    _check_shape(select, numbers.shape, input)
    return numbers

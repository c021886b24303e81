"""A norm's tensors as a cached plan sees them: layouts in the key, and addresses at each launch."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.storage import check_aligned, check_storage
from ..geometry.norm_views import TensorLayout
from ..kernels.common.records import VECTOR_BYTES
from .call import CheckedNorm

Key = tuple[tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int] | None, ...]
"""The fields of a ``TensorLayout`` for each tensor. Plain tuples are quicker to make."""

Reaches = tuple[tuple[int, int], ...]
"""The place of each tensor that is present, and the elements of storage that it spans."""

_as_bytes, _as_integer = struct.Struct("d").pack, struct.Struct("q").unpack


def describe(tensors: Sequence[Tensor | None]) -> tuple[list[int], Key]:
    """The address of each tensor or 0, and a cache key that ``layouts_in`` reads."""
    addresses, key = [], []  # type: list[int], list
    for tensor in tensors:
        if tensor is None:
            addresses.append(0)
            key.append(None)
        else:
            addresses.append(address := tensor.data_ptr())
            key.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % VECTOR_BYTES))
    return addresses, tuple(key)


def layouts_in(key: Key) -> list[TensorLayout | None]:
    layouts = [fields and TensorLayout(*fields) for fields in key]
    for layout in filter(None, layouts):
        check_aligned(layout.start, layout.dtype.itemsize)
    return layouts


def reaches_of(layouts: Sequence[TensorLayout | None]) -> Reaches:
    return tuple((place, layout.reach) for place, layout in enumerate(layouts) if layout)


def check_reaches(tensors: Sequence[Tensor | None], reaches: Reaches) -> None:
    for place, span in reaches:
        check_storage(tensors[place], span)  # type: ignore[arg-type]


def float_bits(number: float | None) -> int:
    """A number as the kernels take it."""
    return _as_integer(_as_bytes(number or 0))[0]


def table_addresses(address: int, total: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """The addresses of the mean, ``inv_std`` and the offset, in a table of ``total`` statistics."""
    row = total * dtype.itemsize
    return address, address + row, address + 2 * row


def table_rows(checked: CheckedNorm, input: TensorLayout) -> list[TensorLayout]:
    return [TensorLayout((checked.matrices.total,), (1,), checked.sums, input.device)] * 3

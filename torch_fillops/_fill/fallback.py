"""The fills from torch's own operators, for devices without kernels.

The host reads any indices, and clips them as the kernels do.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .._core.indices import Checked, extent
from .._core.storage import bits_view, check_storages
from ..geometry.entries import indexed_dims
from ..geometry.integers import merged, reach
from ..geometry.ranges import union
from ..kernels.common.records import Select

_LONG_RANGE = 256
_BATCH = 2**20


def fill_fallback(input: Tensor, element: Tensor) -> None:
    """Fill a whole view. ``element`` is what ``stored_element`` gives for the value."""
    if input.numel() and not input.is_meta:
        check_storages(input)
        shape = [size if stride else 1 for size, stride in zip(input.shape, input.stride(), strict=True)]
        bits_view(input, shape, input.stride()).fill_(bits_view(element, (), ()).clone())


def host_copy(indices: Checked) -> np.ndarray:
    if isinstance(indices, np.ndarray):
        return indices
    check_storages(indices)
    return indices.to("cpu", torch.int64, copy=True).numpy()


def fill_part_fallback(select: Select, input: Tensor, indices: np.ndarray, element: Tensor, dim: int | None) -> None:
    """Fill the blocks, regions or tails of a view. ``element`` is as in ``fill_fallback``."""
    if not input.numel() or input.is_meta:
        return
    check_storages(input)
    ranges = union(_as_ranges(select, indices, extent(input, dim)))
    element = bits_view(element, (), ()).to(input.device, copy=True)
    indexed = indexed_dims(select, input.dim(), dim)
    sizes, strides = _merged_dims([input.shape[d] for d in indexed], [input.stride(d) for d in indexed])
    others = [d for d in range(input.dim()) if d not in indexed and input.stride(d)]
    # Dim 0 is every offset at which a position could begin.
    elements = bits_view(
        input, [reach(sizes, strides), *(input.shape[d] for d in others)], [1, *(input.stride(d) for d in others)]
    )
    if len(sizes) == 1 and strides[0]:
        long = ranges[:, 1] - ranges[:, 0] >= _LONG_RANGE
        for begin, end in ranges[long].tolist():
            elements[:: strides[0]][begin:end].fill_(element)
        ranges = ranges[~long]
    for positions in _batches(ranges):
        offsets = sum(index * stride for index, stride in zip(np.unravel_index(positions, sizes), strides, strict=True))
        elements.index_put_((torch.as_tensor(offsets, device=input.device),), element)


def _as_ranges(select: Select, indices: np.ndarray, limit: int) -> np.ndarray:
    if select == Select.REGIONS:
        return indices.clip(0, limit)
    if select == Select.BLOCKS:
        ids = indices[(indices >= 0) & (indices < limit)]
        return np.stack([ids, ids + 1], axis=1)
    starts = np.arange(len(indices)) * limit
    return np.stack([starts + np.where(indices < 0, limit, indices.clip(max=limit)), starts + limit], axis=1)


def _merged_dims(sizes: list[int], strides: list[int]) -> tuple[list[int], list[int]]:
    dims = merged(list(zip(reversed(sizes), reversed(strides), strict=True)))[::-1] or [(1, 1)]
    return [size for size, _ in dims], [stride for _, stride in dims]


def _batches(ranges: np.ndarray) -> Iterator[np.ndarray]:
    """Every position of the ranges, in arrays of a bounded size."""
    stops = (ranges[:, 1] - ranges[:, 0]).cumsum()
    for first in range(0, stops[-1] if len(stops) else 0, _BATCH):
        numbers = np.arange(first, min(first + _BATCH, stops[-1]))
        yield numbers + (ranges[:, 1] - stops)[np.searchsorted(stops, numbers, side="right")]

"""Build the result of a ``Mapping``: the one pass behind pads and reshapes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ._arguments import Number
from ._backend import CACHE_SIZE, HAS_TRITON, uses_kernels
from ._fill import fill_view, fill_with_torch
from ._storage import bits_view, check_aligned, check_storage, empty_like, resolve_like
from ._values import number_pattern, stored_cell, value_pattern
from .geometry.dims import Dim, Mapping
from .geometry.gather import gather_layout
from .kernels.records import VECTOR_BYTES, GatherLayout, Pattern, SeamLayout

if HAS_TRITON:
    from .kernels.gather import gather_launch
    from .kernels.gather_rows import gather_rows_launch
    from .kernels.launch import Launch
    from .kernels.transpose import transpose_launch

_ZERO = Pattern(0, 0)


def gather(input: Tensor, mapping: Mapping, value: Number | Tensor = 0, prefix: Tensor | None = None) -> Tensor:
    """A new tensor with the cells of ``input`` where ``mapping`` points, and ``value`` where it points nowhere.

    A ``prefix`` must be ``stored_alike``.
    """
    result = empty_like(input, mapping.shape, mapping.strides)
    if mapping.reads_nothing:
        fill_view(result, value)
        return result
    if uses_kernels(input):
        pattern, _keep_alive = value_pattern(value, input)
        _launch(result, input, prefix, mapping, pattern)
    else:
        _gather_with_torch(result, input, prefix, mapping, stored_cell(value, input))
    return resolve_like(result, input)


def gather_ordinary(input: Tensor, mapping: Mapping, value: Any, prefix: Tensor | None = None) -> Tensor:
    """``gather`` in less host time, for tensors that are ordinary and a value that is a number or None."""
    if mapping.reads_nothing:
        return gather(input, mapping, 0 if value is None else value)
    result = empty_like(input, mapping.shape, mapping.strides)
    _launch(result, input, prefix, mapping, _ZERO if value is None else number_pattern(value, input.dtype))
    return result


def _launch(result: Tensor, input: Tensor, prefix: Tensor | None, mapping: Mapping, pattern: Pattern) -> None:
    check_storage(input, mapping.reach)
    itemsize = input.itemsize
    address = input.data_ptr() + mapping.offset * itemsize
    if prefix is None:
        launch, prefix_address = _plan(mapping, itemsize, address % VECTOR_BYTES), 0
    else:
        check_storage(prefix, mapping.prefix_reach)
        prefix_address = prefix.data_ptr() + mapping.prefix_offset * itemsize
        launch = _plan(mapping, itemsize, address % VECTOR_BYTES, prefix_address % VECTOR_BYTES)
    launch[input.get_device()](result.data_ptr(), address, prefix_address, *pattern)


@functools.lru_cache(CACHE_SIZE)
def _plan(mapping: Mapping, itemsize: int, *starts: int) -> "Launch":
    check_aligned(math.gcd(*starts), itemsize)
    layout = gather_layout(mapping.dims, itemsize, *starts)
    if isinstance(layout, SeamLayout):
        return gather_rows_launch(layout)
    return gather_launch(layout) if isinstance(layout, GatherLayout) else transpose_launch(layout)


def _gather_with_torch(result: Tensor, input: Tensor, prefix: Tensor | None, mapping: Mapping, cell: Tensor) -> None:
    check_storage(input, mapping.reach)
    dims = mapping.dims[::-1]
    if prefix is None:
        source = bits_view(input, [dim.extent for dim in dims], [dim.stride for dim in dims], mapping.offset)
    else:
        check_storage(prefix, mapping.prefix_reach)
        source = _join(input, prefix, mapping)
    target = bits_view(result, [dim.size for dim in dims], [dim.target for dim in dims])
    if any(dim.mode == "constant" for dim in dims):
        fill_with_torch(result, cell)
    for d, dim in enumerate(dims):
        if dim.mode == "constant":
            target = target.narrow(d, dim.lower, dim.extent)
        elif dim.mode is not None:
            source = source.index_select(d, _source_cells(dim, input.device))
    target.copy_(source)


def _join(input: Tensor, prefix: Tensor, mapping: Mapping) -> Tensor:
    dims = mapping.dims[::-1]
    ((d, split),) = ((d, dim.split) for d, dim in enumerate(dims) if dim.split is not None)
    parts = []
    for source, tensor, cells, skip in (
        (1, prefix, split, mapping.prefix_offset),
        (0, input, dims[d].extent - split, mapping.offset + split * dims[d].stride),
    ):
        if cells:
            shape = [cells if dim is dims[d] else dim.extent for dim in dims]
            parts.append(bits_view(tensor, shape, [dim.strides[source] for dim in dims], skip))
    return torch.cat(parts, d)


def _source_cells(dim: Dim, device: torch.device) -> Tensor:
    cells = torch.arange(-dim.lower, dim.size - dim.lower, device=device)
    if dim.mode == "replicate":
        return cells.clamp(0, dim.extent - 1)
    phase = cells % dim.period
    return torch.minimum(phase, dim.mirror - phase)

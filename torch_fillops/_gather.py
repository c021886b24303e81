"""Build the result of a ``Mapping``: the one pass behind pads and reshapes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ._arguments import Number
from ._backend import CACHE_SIZE, HAS_TRITON, uses_kernels
from ._fill import fill_view, fill_with_torch
from ._storage import bits_view, check_aligned, check_storage
from ._values import number_pattern, stored_cell, value_pattern
from .geometry.dims import Dim, Mapping
from .geometry.gather import gather_layout
from .kernels import internals
from .kernels.records import VECTOR_BYTES, GatherLayout, Pattern, SeamLayout

if HAS_TRITON:
    from .kernels.gather import gather_launch
    from .kernels.gather_rows import gather_rows_launch
    from .kernels.launch import Launch
    from .kernels.transpose import transpose_launch

_ZERO = Pattern(0, 0)


def gather(input: Tensor, mapping: Mapping, value: Number | Tensor = 0) -> Tensor:
    """A new tensor with the cells of ``input`` where ``mapping`` points, and ``value`` where it points nowhere."""
    if input.is_quantized:
        flat = internals.empty_quantized((math.prod(mapping.shape),), input)
        result = flat.as_strided(mapping.shape, mapping.strides)
    else:
        result = input.new_empty_strided(mapping.shape, mapping.strides)

    if mapping.reads_nothing:
        fill_view(result, value)
        return result
    if uses_kernels(input):
        pattern, _keep_alive = value_pattern(value, input)
        _launch(result, input, mapping, pattern)
    else:
        _gather_with_torch(result, input, mapping, stored_cell(value, input))

    # The stored bits were moved, so a lazy view is resolved here, in place.
    if input.is_conj():
        result.conj_physical_()
    return result.neg_() if input.is_neg() else result


def gather_ordinary(input: Tensor, mapping: Mapping, value: Any) -> Tensor:
    """``gather`` in less host time, for an input that ``is_ordinary`` and a value that is a number or None."""
    if mapping.reads_nothing:
        return gather(input, mapping, 0 if value is None else value)
    result = input.new_empty_strided(mapping.shape, mapping.strides)
    _launch(result, input, mapping, _ZERO if value is None else number_pattern(value, input.dtype))
    return result


def _launch(result: Tensor, input: Tensor, mapping: Mapping, pattern: Pattern) -> None:
    check_storage(input, mapping.reach)
    itemsize = input.itemsize
    address = input.data_ptr() + mapping.offset * itemsize
    _plan(mapping, itemsize, address % VECTOR_BYTES)[input.get_device()](result.data_ptr(), address, *pattern)


@functools.lru_cache(CACHE_SIZE)
def _plan(mapping: Mapping, itemsize: int, start: int) -> "Launch":
    check_aligned(start, itemsize)
    layout = gather_layout(mapping.dims, itemsize, start)
    if isinstance(layout, SeamLayout):
        return gather_rows_launch(layout)
    return gather_launch(layout) if isinstance(layout, GatherLayout) else transpose_launch(layout)


def _gather_with_torch(result: Tensor, input: Tensor, mapping: Mapping, cell: Tensor) -> None:
    check_storage(input, mapping.reach)
    dims = mapping.dims[::-1]
    source = bits_view(input, [dim.extent for dim in dims], [dim.stride for dim in dims], mapping.offset)
    target = bits_view(result, [dim.size for dim in dims], [dim.target for dim in dims])
    if any(dim.mode == "constant" for dim in dims):
        fill_with_torch(result, cell)
    for d, dim in enumerate(dims):
        if dim.mode == "constant":
            target = target.narrow(d, dim.lower, dim.extent)
        elif dim.mode is not None:
            source = source.index_select(d, _source_cells(dim, input.device))
    target.copy_(source)


def _source_cells(dim: Dim, device: torch.device) -> Tensor:
    cells = torch.arange(-dim.lower, dim.size - dim.lower, device=device)
    if dim.mode == "replicate":
        return cells.clamp(0, dim.extent - 1)
    phase = cells % dim.period
    return torch.minimum(phase, dim.mirror - phase)

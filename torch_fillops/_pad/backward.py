"""The gradient of a pad's input or prefix, below autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import empty_on
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import cached
from .._core.planning import planned
from .._core.routes import Route
from .._core.storage import check_aligned, check_storage, storage_view
from .._fill.fill import fill_view
from .._library.gradients import accumulation_dtype
from ..geometry.dims import Dim, Mapping, merge
from ..geometry.integers import dot, memory_order
from ..geometry.modes import CONSTANT
from ..geometry.pad import (
    Border,
    Source,
    padded_dims,
    parse_borders,
    source_borders,
    split_at,
    unpad_mapping,
    unpadded_shape,
)
from ..geometry.pad_backward import pad_backward_layouts, wanted_elements
from ..kernels.common.records import VECTOR_BYTES
from ..kernels.pad.records import RowsLayout
from .fallback import sum_last_dim
from .gather import GatherPlan, gather, plan_gather

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.pad.backward import pad_backward_launch
    from ..kernels.pad.backward_rows import pad_backward_rows_launch


class _Sums(NamedTuple):
    copy: Mapping
    """The shifted copy. It is all of the gradient if there are no ``dims``."""
    dims: tuple[Dim, ...] = ()
    """The forward pad in real numbers, without its constant borders, from the input's gradient to the result's."""
    result_offset: int = 0
    grad_offset: int = 0


class _Plan(NamedTuple):
    copy: GatherPlan
    copies: bool
    """Whether the copy must run first. Otherwise the slabs write all of the result."""
    slabs: tuple[tuple["Launch", int, int], ...]
    """The launch of each, with the bytes that it skips in the result and in ``grad``."""

    def run(self, device: int, address: int, dtype: torch.dtype) -> Tensor:
        copy, copies, slabs = self
        result = empty_on(device, copy.shape, copy.strides, dtype)
        into = result.data_ptr()
        if copies:
            if copy.launch is None:
                fill_view(result)
            else:
                copy.launch[device](into, address + copy.offset, 0, 0, 0, 0, 0)
        for launch, result_skip, grad_skip in slabs:
            launch[device](into + result_skip, address + grad_skip)
        return result


def pad_backward(
    grad: Tensor, pad: Sequence[int], mode: str, prefix_dim: int = 0, prefix_size: int = 0, for_prefix: bool = False
) -> Tensor:
    """The gradient of the input of a pad, or of its prefix, from that of the result."""
    key = grad.shape, grad.stride(), grad.dtype, tuple(pad), mode, Source(prefix_dim, prefix_size, for_prefix)
    is_plain = grad.itemsize > 1 and not (grad.is_conj() or grad.is_neg() or grad.is_quantized)
    if is_plain and uses_kernels(grad):
        plan = _plan(grad.data_ptr() % VECTOR_BYTES, *key)
        check_storage(grad, plan.copy.reach)
        return plan.run(grad.get_device(), grad.data_ptr(), grad.dtype)
    if not (sums := _cached_sums(*key)).dims:
        return gather(grad, (_copy, key))
    if is_plain:
        return _pad_backward_fallback(gather(grad, (_copy, key)), grad, sums, for_prefix)
    resolved = grad.float() if grad.itemsize == 1 else grad.resolve_conj().resolve_neg()  # Few GPUs convert float8.
    return pad_backward(resolved, pad, mode, prefix_dim, prefix_size, for_prefix).to(grad.dtype)


def pad_backward_plan(grad: Tensor, pad: Sequence[int], mode: str, *source: Any) -> _Plan:
    """For elements of more than one byte."""
    start = grad.data_ptr() % VECTOR_BYTES
    return _plan(start, grad.shape, grad.stride(), grad.dtype, tuple(pad), mode, Source(*source))


def pad_backward_route(grad: Tensor, pad: Sequence[int], mode: str, *source: Any) -> Route | None:
    if grad.itemsize == 1:
        return None
    device, dtype, plan = grad.get_device(), grad.dtype, pad_backward_plan(grad, pad, mode, *source)
    return lambda addresses, args: plan.run(device, addresses[0], dtype)


def filled_parts(grad: Tensor, borders: Sequence[Border]) -> list[Tensor]:
    """Disjoint views that cover the elements which a pad set to its value. There is at least one."""
    parts = [grad.new_zeros(())]
    for dim, (lower, upper, mode) in enumerate(borders):
        if mode is CONSTANT:
            before, after = torch.sym_max(lower, 0), torch.sym_max(upper, 0)
            low, grad, high = grad.split([before, grad.shape[dim] - before - after, after], dim)
            parts += [low, high]
    return parts[1:] or parts


def _sums(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    pad: tuple[int, ...],
    mode: str,
    source: Source,
) -> _Sums:
    borders, (joint, prefix_size, for_prefix) = parse_borders(len(shape), pad, mode), source
    extents = unpadded_shape(shape, borders)
    copy = unpad_mapping(shape, strides, source_borders(extents, borders, source))
    firsts, dims = padded_dims(extents, copy.strides, strides, borders)
    is_empty = 0 in copy.shape or any(0 in (dim.size, dim.extent) for dim in dims)
    if is_empty or all(not dim.mode.rereads for dim in dims):
        return _Sums(copy)
    result_offset, grad_offset = dot(firsts, copy.strides), 0
    for d, dim in enumerate(dims):
        if dim.mode is CONSTANT:
            grad_offset += dim.lower * dim.target
            dims[d] = Dim(dim.extent, dim.target, dim.extent, dim.stride)
    if prefix_size:
        dims[joint] = split_at(dims[joint], prefix_size - firsts[joint])
        result_offset -= 0 if for_prefix else prefix_size * dims[joint].stride
        if not wanted_elements(dims[joint], for_prefix).length:
            return _Sums(copy)
    dims = [dims[d] for d in memory_order(shape, strides)]
    if not dtype.is_complex:
        return _Sums(copy, merge(dims), result_offset, grad_offset)
    dims = [Dim(2, 1, 2, 1), *(dim._replace(stride=2 * dim.stride, target=2 * dim.target) for dim in dims)]
    return _Sums(copy, merge(dims), 2 * result_offset, 2 * grad_offset)


_cached_sums = cached()(_sums)


def _copy(*key: Any) -> Mapping:
    return _sums(*key).copy


@planned
def _plan(
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    pad: tuple[int, ...],
    mode: str,
    source: Source,
) -> _Plan:
    sums = _sums(shape, strides, dtype, pad, mode, source)
    if not sums.dims:
        return _Plan(plan_gather(sums.copy, dtype.itemsize, start), copies=True, slabs=())
    real = dtype.to_real()
    check_aligned(start, size := real.itemsize)
    result_skip, grad_skip = sums.result_offset * size, sums.grad_offset * size
    aligned = result_skip % VECTOR_BYTES == (start + grad_skip) % VECTOR_BYTES == 0
    copies, layouts = pad_backward_layouts(
        sums.dims, size, aligned=aligned, cropped=min(pad) < 0, for_prefix=source.is_prefix
    )
    slabs = tuple(
        (
            pad_backward_rows_launch(at, real) if isinstance(at, RowsLayout) else pad_backward_launch(at, real),
            result_skip + at.result_offset * size,
            grad_skip + at.grad_offset * size,
        )
        for at in layouts
    )
    copy = sums.copy
    unwritten = GatherPlan(copy.shape, copy.strides, 0, copy.reach, 0, 0, None)
    return _Plan(plan_gather(copy, dtype.itemsize, start) if copies else unwritten, copies, slabs)


def _pad_backward_fallback(result: Tensor, grad: Tensor, plan: _Sums, for_prefix: bool) -> Tensor:
    """``result`` holds the shifted copy."""
    real, dims = grad.dtype.to_real(), plan.dims[::-1]
    start = int(grad.storage_offset()) * (grad.itemsize // real.itemsize) + plan.grad_offset
    total = storage_view(grad, real, [dim.size for dim in dims], [dim.target for dim in dims], start)
    total, offset = total.to(accumulation_dtype(total)), plan.result_offset
    for d, dim in enumerate(dims):
        elements = wanted_elements(dim, for_prefix)
        total = sum_last_dim(total.movedim(d, -1), dim)[..., elements.start : elements.stop].movedim(-1, d)
        offset += elements.start * dim.stride
    storage_view(result, real, total.shape, [dim.stride for dim in dims], offset).copy_(total)
    return result

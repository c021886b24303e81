"""The gradient of a pad's input or prefix, below autograd."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import cached
from .._core.storage import check_aligned, check_storage, empty_like, storage_view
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
from .fallback import sum_last_dim
from .gather import gather, gather_ordinary

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.pad.backward import pad_backward_launch


class _Plan(NamedTuple):
    copy: Mapping
    """The shifted copy. It is all of the gradient if there are no ``dims``."""
    dims: tuple[Dim, ...] = ()
    """The forward pad in real numbers, without its constant borders, from the input's gradient to the result's."""
    result_offset: int = 0
    grad_offset: int = 0


def pad_backward(
    grad: Tensor, pad: Sequence[int], mode: str, prefix_dim: int = 0, prefix_size: int = 0, for_prefix: bool = False
) -> Tensor:
    """The gradient of the input of a pad, or of its prefix, from that of the result."""
    key = (grad.shape, grad.stride(), grad.dtype, tuple(pad), mode, prefix_dim, prefix_size, for_prefix)
    plan = _plan(*key)
    if not plan.dims:
        return gather(grad, plan.copy)
    if grad.itemsize == 1 or grad.is_conj() or grad.is_neg():  # Few GPUs convert float8.
        resolved = grad.float() if grad.itemsize == 1 else grad.resolve_conj().resolve_neg()
        return pad_backward(resolved, pad, mode, prefix_dim, prefix_size, for_prefix).to(grad.dtype)
    if not uses_kernels(grad):
        return _pad_backward_fallback(grad, plan, for_prefix)

    address, device = grad.data_ptr(), grad.get_device()
    copies, launches = _launches(address % VECTOR_BYTES, *key)
    check_storage(grad, plan.copy.reach)
    result = gather_ordinary(grad, plan.copy, None) if copies else empty_like(grad, plan.copy.shape, plan.copy.strides)
    for launch, result_skip, grad_skip in launches:
        launch[device](result.data_ptr() + result_skip, address + grad_skip)
    return result


def filled_parts(grad: Tensor, borders: Sequence[Border]) -> list[Tensor]:
    """Disjoint views that cover the elements which a pad set to its value. There is at least one."""
    parts = [grad.new_zeros(())]
    for dim, (lower, upper, mode) in enumerate(borders):
        if mode is CONSTANT:
            before, after = torch.sym_max(lower, 0), torch.sym_max(upper, 0)
            low, grad, high = grad.split([before, grad.shape[dim] - before - after, after], dim)
            parts += [low, high]
    return parts[1:] or parts


@cached()
def _plan(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    pad: tuple[int, ...],
    mode: str,
    joint: int,
    prefix_size: int,
    for_prefix: bool,
) -> _Plan:
    borders = parse_borders(len(shape), pad, mode)
    extents = unpadded_shape(shape, borders)
    copy = unpad_mapping(shape, strides, source_borders(extents, borders, Source(joint, prefix_size, for_prefix)))
    firsts, dims = padded_dims(extents, copy.strides, strides, borders)
    is_empty = 0 in copy.shape or any(0 in (dim.size, dim.extent) for dim in dims)
    if is_empty or all(not dim.mode.rereads for dim in dims):
        return _Plan(copy)
    result_offset, grad_offset = dot(firsts, copy.strides), 0
    for d, dim in enumerate(dims):
        if dim.mode is CONSTANT:
            grad_offset += dim.lower * dim.target
            dims[d] = Dim(dim.extent, dim.target, dim.extent, dim.stride)
    if prefix_size:
        dims[joint] = split_at(dims[joint], prefix_size - firsts[joint])
        result_offset -= 0 if for_prefix else prefix_size * dims[joint].stride
        if not wanted_elements(dims[joint], for_prefix):
            return _Plan(copy)
    dims = [dims[d] for d in memory_order(shape, strides)]
    if not dtype.is_complex:
        return _Plan(copy, merge(dims), result_offset, grad_offset)
    dims = [Dim(2, 1, 2, 1), *(dim._replace(stride=2 * dim.stride, target=2 * dim.target) for dim in dims)]
    return _Plan(copy, merge(dims), 2 * result_offset, 2 * grad_offset)


@cached()
def _launches(
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    pad: tuple[int, ...],
    mode: str,
    joint: int,
    prefix_size: int,
    for_prefix: bool,
) -> tuple[bool, list[tuple["Launch", int, int]]]:
    """Whether the copy comes first, and the launch of each slab, with the bytes that it skips in both gradients."""
    plan, real = _plan(shape, strides, dtype, pad, mode, joint, prefix_size, for_prefix), dtype.to_real()
    check_aligned(start, real.itemsize)
    result_skip, grad_skip = plan.result_offset * real.itemsize, plan.grad_offset * real.itemsize
    aligned = result_skip % VECTOR_BYTES == (start + grad_skip) % VECTOR_BYTES == 0
    copies, layouts = pad_backward_layouts(
        plan.dims, real.itemsize, aligned=aligned, cropped=min(pad) < 0, for_prefix=for_prefix
    )
    return copies, [
        (
            pad_backward_launch(at, real),
            result_skip + at.result_offset * real.itemsize,
            grad_skip + at.grad_offset * real.itemsize,
        )
        for at in layouts
    ]


def _pad_backward_fallback(grad: Tensor, plan: _Plan, for_prefix: bool) -> Tensor:
    result, real, dims = gather(grad, plan.copy), grad.dtype.to_real(), plan.dims[::-1]
    start = int(grad.storage_offset()) * (grad.itemsize // real.itemsize) + plan.grad_offset
    total = storage_view(grad, real, [dim.size for dim in dims], [dim.target for dim in dims], start)
    total, offset = total.to(accumulation_dtype(total)), plan.result_offset
    for d, dim in enumerate(dims):
        elements = wanted_elements(dim, for_prefix)
        total = sum_last_dim(total.movedim(d, -1), dim)[..., elements.start : elements.stop].movedim(-1, d)
        offset += elements.start * dim.stride
    storage_view(result, real, total.shape, [dim.stride for dim in dims], offset).copy_(total)
    return result

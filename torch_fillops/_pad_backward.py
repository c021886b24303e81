"""The gradient of a pad's input or prefix, below autograd."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._backend import CACHE_SIZE, HAS_TRITON, uses_kernels
from ._gather import gather, gather_ordinary
from ._gradients import accumulation_dtype
from ._storage import check_aligned, check_storage, empty_like, storage_view
from .geometry.dims import Dim, Mapping, merge
from .geometry.fold import fold_layouts, wanted_cells
from .geometry.integers import dot, memory_order
from .geometry.pad import (
    Border,
    Part,
    padded_dims,
    parse_borders,
    part_borders,
    split_at,
    unpad_mapping,
    unpadded_shape,
)
from .kernels.records import VECTOR_BYTES

if HAS_TRITON:
    from .kernels.fold import fold_launch
    from .kernels.launch import Launch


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
    key = (grad.shape, grad.stride(), grad.dtype, tuple(pad), mode, (prefix_dim, prefix_size, for_prefix))
    plan = _plan(*key)
    if not plan.dims:
        return gather(grad, plan.copy)
    if grad.itemsize == 1 or grad.is_conj() or grad.is_neg():  # Few GPUs convert float8.
        resolved = grad.float() if grad.itemsize == 1 else grad.resolve_conj().resolve_neg()
        return pad_backward(resolved, pad, mode, prefix_dim, prefix_size, for_prefix).to(grad.dtype)
    if not uses_kernels(grad):
        return _fold_with_torch(grad, plan, for_prefix)

    address, device = grad.data_ptr(), grad.get_device()
    copies, launches = _launches(address % VECTOR_BYTES, *key)
    check_storage(grad, plan.copy.reach)
    result = gather_ordinary(grad, plan.copy, None) if copies else empty_like(grad, plan.copy.shape, plan.copy.strides)
    for launch, result_skip, grad_skip in launches:
        launch[device](result.data_ptr() + result_skip, address + grad_skip)
    return result


def filled_parts(grad: Tensor, borders: Sequence[Border]) -> list[Tensor]:
    """Disjoint views that cover the cells which a pad set to its value. There is at least one."""
    parts = [grad.new_zeros(())]
    for dim, (lower, upper, mode) in enumerate(borders):
        if mode == "constant":
            before, after = torch.sym_max(lower, 0), torch.sym_max(upper, 0)
            low, grad, high = grad.split([before, grad.shape[dim] - before - after, after], dim)
            parts += [low, high]
    return parts[1:] or parts


@functools.lru_cache(CACHE_SIZE)
def _plan(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, pad: tuple[int, ...], mode: str, part: Part
) -> _Plan:
    borders = parse_borders(len(shape), pad, mode)
    extents = unpadded_shape(shape, borders)
    copy = unpad_mapping(shape, strides, part_borders(extents, borders, part))
    firsts, dims = padded_dims(extents, copy.strides, strides, borders)
    is_empty = 0 in copy.shape or any(0 in (dim.size, dim.extent) for dim in dims)
    if is_empty or all(dim.mode in (None, "constant") for dim in dims):
        return _Plan(copy)
    result_offset, grad_offset = dot(firsts, copy.strides), 0
    for d, dim in enumerate(dims):
        if dim.mode == "constant":
            grad_offset += dim.lower * dim.target
            dims[d] = Dim(dim.extent, dim.target, dim.extent, dim.stride)
    joint, prefix_size, for_prefix = part
    if prefix_size:
        dims[joint] = split_at(dims[joint], prefix_size - firsts[joint])
        result_offset -= 0 if for_prefix else prefix_size * dims[joint].stride
        if not wanted_cells(dims[joint], for_prefix):
            return _Plan(copy)
    dims = [dims[d] for d in memory_order(shape, strides)]
    if not dtype.is_complex:
        return _Plan(copy, merge(dims), result_offset, grad_offset)
    dims = [Dim(2, 1, 2, 1), *(dim._replace(stride=2 * dim.stride, target=2 * dim.target) for dim in dims)]
    return _Plan(copy, merge(dims), 2 * result_offset, 2 * grad_offset)


@functools.lru_cache(CACHE_SIZE)
def _launches(
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    pad: tuple[int, ...],
    mode: str,
    part: Part,
) -> tuple[bool, list[tuple["Launch", int, int]]]:
    """Whether the copy comes first, and each fold with the bytes that it skips in both gradients."""
    plan, real = _plan(shape, strides, dtype, pad, mode, part), dtype.to_real()
    check_aligned(start, real.itemsize)
    result_skip, grad_skip = plan.result_offset * real.itemsize, plan.grad_offset * real.itemsize
    aligned = result_skip % VECTOR_BYTES == (start + grad_skip) % VECTOR_BYTES == 0
    copies, layouts = fold_layouts(plan.dims, real.itemsize, aligned=aligned, cropped=min(pad) < 0, for_prefix=part[2])
    return copies, [
        (
            fold_launch(at, real),
            result_skip + at.result_offset * real.itemsize,
            grad_skip + at.grad_offset * real.itemsize,
        )
        for at in layouts
    ]


def _fold_with_torch(grad: Tensor, plan: _Plan, for_prefix: bool) -> Tensor:
    result, real, dims = gather(grad, plan.copy), grad.dtype.to_real(), plan.dims[::-1]
    start = int(grad.storage_offset()) * (grad.itemsize // real.itemsize) + plan.grad_offset
    total = storage_view(grad, real, [dim.size for dim in dims], [dim.target for dim in dims], start)
    total, offset = total.to(accumulation_dtype(total)), plan.result_offset
    for d, dim in enumerate(dims):
        cells = wanted_cells(dim, for_prefix)
        total = _fold_last_dim(total.movedim(d, -1), dim)[..., cells.start : cells.stop].movedim(-1, d)
        offset += cells.start * dim.stride
    storage_view(result, real, total.shape, [dim.stride for dim in dims], offset).copy_(total)
    return result


def _fold_last_dim(grad: Tensor, dim: Dim) -> Tensor:
    """Sum the last dim back to its extent. ``index_add`` would be shorter, but is not deterministic on a GPU."""
    zero_pad, extent = torch.nn.functional.pad, dim.extent
    if dim.mode is None:
        return grad
    if dim.mode == "replicate":
        grad = zero_pad(grad, (max(-dim.lower, 0), max(-dim.upper, 0)))
        before = max(dim.lower, 0)
        total = grad[..., before : before + extent].clone()
        total[..., 0] += grad[..., :before].sum(-1)
        total[..., -1] += grad[..., before + extent :].sum(-1)
        return total
    shift = -dim.lower % dim.period
    phases = zero_pad(grad, (shift, -(shift + dim.size) % dim.period)).unflatten(-1, (-1, dim.period)).sum(-2)
    total, echoes = phases[..., :extent], phases[..., extent:].flip(-1)
    if echoes.shape[-1]:
        total.narrow(-1, dim.mirror - dim.period + 1, echoes.shape[-1]).add_(echoes)
    return total

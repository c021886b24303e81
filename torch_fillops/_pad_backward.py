"""The gradient of a pad: a shifted copy, then the sums for the cells that the borders read."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._backend import CACHE_SIZE, HAS_TRITON, uses_kernels
from ._gather import gather
from ._gradients import accumulation_dtype
from ._storage import storage_view
from .geometry.dims import Dim, Mapping, merge
from .geometry.fold import fold_layouts
from .geometry.pad import Border, padded_dims, parse_borders, unpad_mapping

if HAS_TRITON:
    from .kernels.fold import fold_launch
    from .kernels.launch import Launch


class _Plan(NamedTuple):
    copy: Mapping
    offset: int
    dims: tuple[Dim, ...]
    """The forward pad in real numbers, from the input's gradient to the result's. Empty if the copy is all."""


def pad_backward(grad: Tensor, pad: Sequence[int], mode: str) -> Tensor:
    """The gradient of the input of ``pad(input, pad, mode)``, from that of the result."""
    if grad.itemsize == 1:  # Few GPUs convert float8, and it has too few bits to be worth a kernel.
        return pad_backward(grad.float(), pad, mode).to(grad.dtype)
    grad = grad.resolve_conj().resolve_neg()
    key = (grad.shape, grad.stride(), grad.is_complex(), tuple(pad), mode)
    plan = _plan(*key)
    result = gather(grad, plan.copy)
    if not plan.dims:
        return result
    real = grad.dtype.to_real()
    if uses_kernels(grad):
        for launch in _launches(plan.dims, real):
            launch[grad.get_device()](result.data_ptr() + plan.offset * grad.itemsize, grad.data_ptr())
    else:
        parts, dims = grad.itemsize // real.itemsize, plan.dims[::-1]
        start = int(grad.storage_offset()) * parts
        total = storage_view(grad, real, [dim.size for dim in dims], [dim.target for dim in dims], start)
        total = total.to(accumulation_dtype(total))
        for d, dim in enumerate(dims):
            total = _fold_with_torch(total.movedim(d, -1), dim).movedim(-1, d)
        storage_view(result, real, total.shape, [dim.stride for dim in dims], plan.offset * parts).copy_(total)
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
def _plan(shape: tuple[int, ...], strides: tuple[int, ...], is_complex: bool, pad: tuple[int, ...], mode: str) -> _Plan:
    borders = parse_borders(len(shape), pad, mode)
    copy = unpad_mapping(shape, strides, borders)
    offset, dims = padded_dims(copy.shape, copy.strides, strides, borders)
    if all(dim.mode in (None, "constant") for dim in dims) or any(0 in (dim.size, dim.extent) for dim in dims):
        return _Plan(copy, 0, ())
    dims.sort(key=lambda dim: dim.stride)
    if is_complex:
        dims = [Dim(2, 1, 2, 1), *(dim._replace(stride=2 * dim.stride, target=2 * dim.target) for dim in dims)]
    return _Plan(copy, offset, merge(dims))


@functools.lru_cache(CACHE_SIZE)
def _launches(dims: tuple[Dim, ...], dtype: torch.dtype) -> list["Launch"]:
    return [fold_launch(layout, dtype) for layout in fold_layouts(dims)]


def _fold_with_torch(grad: Tensor, dim: Dim) -> Tensor:
    """Sum the last dim back to its extent. ``index_add`` would be shorter, but is not deterministic on a GPU."""
    zero_pad, extent = torch.nn.functional.pad, dim.extent
    if dim.mode in (None, "constant"):
        return grad.narrow(-1, dim.lower, extent)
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

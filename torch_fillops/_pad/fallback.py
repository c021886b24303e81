"""Pads, their gradient and ragged batches from torch's own operators, for devices without kernels."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.storage import bits_view, check_storage
from .._fill.fallback import fill_fallback
from ..geometry.dims import Dim, Mapping
from ..geometry.modes import CONSTANT, UNPADDED
from ..geometry.ragged import Batch
from ..kernels.common.records import Rule

_SUMMED_ELEMENTS = 2**16


def gather_fallback(result: Tensor, input: Tensor, prefix: Tensor | None, mapping: Mapping, element: Tensor) -> None:
    check_storage(input, mapping.reach)
    dims = mapping.dims[::-1]
    if prefix is None:
        source = bits_view(input, [dim.extent for dim in dims], [dim.stride for dim in dims], mapping.offset)
    else:
        check_storage(prefix, mapping.prefix_reach)
        source = _join(input, prefix, mapping)
    target = bits_view(result, [dim.size for dim in dims], [dim.target for dim in dims])
    if any(dim.mode is CONSTANT for dim in dims):
        fill_fallback(result, element)
    for d, dim in enumerate(dims):
        if dim.mode is CONSTANT:
            target = target.narrow(d, dim.lower, dim.extent)
        elif dim.mode is not UNPADDED:
            source = source.index_select(d, _source_elements(dim, input.device))
    target.copy_(source)


def _join(input: Tensor, prefix: Tensor, mapping: Mapping) -> Tensor:
    dims = mapping.dims[::-1]
    ((d, split),) = ((d, dim.split) for d, dim in enumerate(dims) if dim.split is not None)
    parts = []
    for source, tensor, elements, skip in (
        (1, prefix, split, mapping.prefix_offset),
        (0, input, dims[d].extent - split, mapping.offset + split * dims[d].stride),
    ):
        if elements:
            shape = [elements if dim is dims[d] else dim.extent for dim in dims]
            parts.append(bits_view(tensor, shape, [dim.strides[source] for dim in dims], skip))
    return torch.cat(parts, d)


def _source_elements(dim: Dim, device: torch.device) -> Tensor:
    elements = torch.arange(-dim.lower, dim.size - dim.lower, device=device)
    if dim.mode.rule is Rule.CLAMP:
        return elements.clamp(0, dim.extent - 1)
    phase = elements % dim.period
    return torch.minimum(phase, dim.mirror - phase)


def sum_last_dim(grad: Tensor, dim: Dim) -> Tensor:
    """Sum the last dim back to its extent. ``index_add`` would be shorter, but is not deterministic on a GPU."""
    zero_pad, extent = torch.nn.functional.pad, dim.extent
    if dim.mode is UNPADDED:
        return grad
    if dim.mode.rule is Rule.CLAMP:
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


def _bits(tensor: Tensor) -> Tensor:
    return bits_view(tensor, tensor.shape, tensor.stride())


def regroup_fallback(
    packs: bool, result: Tensor, source: Tensor, offsets: Tensor, batch: Batch, element: Tensor
) -> None:
    items, kept = packed_items(offsets, torch.arange(batch.max_len, device=source.device), batch)
    packed = items[kept]
    fill_fallback(result, element)
    if packs:
        _bits(result)[packed] = _bits(source)[kept]
    else:
        _bits(result)[kept] = _bits(source)[packed]


def stack_fallback(result: Tensor, sequences: Sequence[Tensor], left: bool, element: Tensor) -> None:
    fill_fallback(result, element)
    for row, sequence in zip(_bits(result), sequences, strict=True):
        row.narrow(0, (len(row) - len(sequence)) * left, len(sequence)).copy_(_bits(sequence))


def padding_sum_fallback(input: Tensor, offsets: Tensor, batch: Batch, dtype: torch.dtype) -> Tensor:
    """It takes a block at a time, so that the mask and the copy in ``dtype`` stay small."""
    total, items = input.new_zeros((), dtype=dtype), max(_SUMMED_ELEMENTS // max(math.prod(input.shape[2:]), 1), 1)
    sequences = max(items // max(batch.max_len, 1), 1)
    for first, start in itertools.product(range(0, batch.sequences, sequences), range(0, batch.max_len, items)):
        block = input[first : first + sequences, start : start + items]
        positions = torch.arange(start, start + block.shape[1], device=input.device)
        _, kept = packed_items(offsets[first : first + sequences + 1], positions, batch)
        # Multiplying by the mask would let a NaN in the data through.
        total += torch.where(kept.view(*kept.shape, *[1] * (input.dim() - 2)), 0, block.to(dtype)).sum()
    return total


def packed_items(offsets: Tensor, positions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """For some positions of each padded sequence: the number of the packed item there, and whether there is one."""
    bounds = offsets.to(positions.device, torch.int64).clamp(0, batch.packed)
    lengths = (bounds[1:] - bounds[:-1]).clamp(0, batch.max_len)[:, None]
    item = positions + lengths - batch.max_len if batch.left else positions
    return bounds[:-1, None] + item, (item >= 0) & (item < lengths)

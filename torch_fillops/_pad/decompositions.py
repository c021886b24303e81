"""Pads and ragged batches from torch's own operators, for exported programs.

No branch here depends on a size, so one graph serves all sizes. A size may be symbolic, or a tensor of TorchScript's.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Scalar
from .._core.storage import in_format, in_order
from .._fill.fill import element_of
from .._library.gradients import accumulation_dtype
from ..geometry.integers import memory_order
from ..geometry.pad import Border, is_left, parse_borders, result_order
from ..geometry.ragged import Batch
from ..kernels.common.records import Rule
from .fallback import packed_items


def pad(
    input: Tensor,
    widths: Sequence[int],
    mode: str,
    value: Scalar | None,
    prefix: Tensor | None,
    prefix_dim: int,
    memory_format: torch.memory_format | None,
) -> Tensor:
    result = input if prefix is None else torch.cat([prefix, input], prefix_dim)
    borders = [(dim, border) for dim, border in enumerate(parse_borders(input.dim(), widths, mode)) if _pads(border)]
    for dim, border in borders:
        if border.mode.rereads:
            result = result.index_select(dim, _sources(result.shape[dim], border, input.device))
    if constant := [(dim, border) for dim, border in borders if not border.mode.rereads]:
        result = _with_constant(result, dict(constant), 0 if value is None else value)
    return in_format(result, result_order(input.shape, input.stride(), memory_format), copy=result is input)


def _pads(border: Border) -> bool:
    return any(type(width) is not int or width for width in border[:2])


def _with_constant(tensor: Tensor, borders: dict[int, Border], value: Scalar) -> Tensor:
    widths = [width for dim in range(tensor.dim() - 1, min(borders) - 1, -1) for width in borders.get(dim, (0, 0))[:2]]
    if not isinstance(value, Tensor):
        return torch.constant_pad_nd(tensor, widths, value)
    shape = [size if dim in borders else 1 for dim, size in enumerate(tensor.shape)]
    is_inside = torch.constant_pad_nd(tensor.new_ones(shape, dtype=torch.int32), widths) > 0
    return torch.where(is_inside, torch.constant_pad_nd(tensor, widths), element_of(value, tensor))


def _sources(extent: Any, border: Border, device: torch.device) -> Tensor:
    """For each position of a padded dim, the element that it shows."""
    lower, upper, mode = border
    zeros = torch.zeros(extent + lower + upper, dtype=torch.int64, device=device)
    # Inductor would make an `arange` a part of its addresses, and then fails to simplify them with dynamic shapes.
    positions = (zeros + 1).cumsum(0) - (lower + 1)
    if mode.rule is Rule.CLAMP:
        return positions.clamp(0, extent - 1)
    if not mode.mirrors:  # It wraps around what the crops leave.
        first = (zeros - lower).clamp(min=0)
        return first + (positions - first) % (extent - first + (zeros + upper).clamp(max=0)).clamp(min=1)
    again = int(mode.repeats_edge)  # A symbolic size would add a bool as a truth value.
    phase = positions % (zeros + 2 * (extent - 1 + again)).clamp(min=1)
    return torch.minimum(phase, (2 * extent - 2 + again) - phase)


def pad_backward(
    grad: Tensor, widths: Sequence[int], mode: str, prefix_dim: int, prefix_size: int, for_prefix: bool
) -> Tensor:
    total = grad.to(accumulation_dtype(grad))
    for dim, border in enumerate(parse_borders(grad.dim(), widths, mode)):
        extent = grad.shape[dim] - border.lower - border.upper
        if _pads(border) and border.mode.rereads:
            zeros = total.new_zeros((*total.shape[:dim], extent, *total.shape[dim + 1 :]))
            total = zeros.index_add(dim, _sources(extent, border, grad.device), total)
        elif _pads(border):
            total = _with_constant(total, {dim: Border(-border.lower, -border.upper, border.mode)}, 0)
    if for_prefix or type(prefix_size) is not int or prefix_size:
        total = total.split([prefix_size, total.shape[prefix_dim] - prefix_size], prefix_dim)[not for_prefix]
    return in_order(total.to(grad.dtype, copy=True), memory_order(grad.shape, grad.stride()))


def _items(source: Tensor, offsets: Tensor, max_len: int, total: int, side: str) -> tuple[Tensor, Tensor]:
    """For each position of the padded batch: its packed item, or ``total`` in the padding. Then whether it has one."""
    batch = Batch(offsets.shape[0] - 1, max_len, total, is_left(side))
    items, kept = packed_items(offsets, torch.arange(max_len, device=source.device), batch)
    return torch.where(kept, items, torch.zeros_like(items) + total), kept


def pad_packed(values: Tensor, offsets: Tensor, max_len: int, side: str, value: Scalar | None) -> Tensor:
    filler = element_of(0 if value is None else value, values).expand(1, *values.shape[1:])
    return torch.cat([values, filler])[_items(values, offsets, max_len, values.shape[0], side)[0]].contiguous()


def unpad(input: Tensor, offsets: Tensor, total: int, side: str) -> Tensor:
    items, _ = _items(input, offsets, input.shape[1], total, side)
    packed = input.new_zeros((total + 1, *input.shape[2:])).index_put((items.flatten(),), input.flatten(0, 1))
    return packed[:-1].clone(memory_format=torch.contiguous_format)


def padding_sum(input: Tensor, offsets: Tensor, total: int, side: str) -> Tensor:
    _, kept = _items(input, offsets, input.shape[1], total, side)
    return torch.where(kept[(..., *[None] * (input.dim() - 2))], 0, input.to(accumulation_dtype(input))).sum()


def pad_sequence(sequences: list[Tensor], batch_first: bool, value: Scalar | None, side: str, multiple: int) -> Tensor:
    lengths: list[Any] = [sequence.shape[0] for sequence in sequences]
    longest = functools.reduce(torch.maximum if isinstance(lengths[0], Tensor) else torch.sym_max, lengths)
    length, rows = (longest + multiple - 1) // multiple * multiple, []
    for sequence, own in zip(sequences, lengths, strict=True):
        (border,) = parse_borders(1, (length - own, 0) if is_left(side) else (0, length - own), "constant")
        rows.append(_with_constant(sequence, {0: border}, 0 if value is None else value))
    return torch.stack(rows, 0 if batch_first else 1).contiguous()

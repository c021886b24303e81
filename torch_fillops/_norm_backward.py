"""A norm's backward pass below autograd: which kernels run, and their launches."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backend import CACHE_SIZE, HAS_TRITON, uses_kernels
from ._norm_call import (
    TABLE_ROWS,
    Checked,
    Norm,
    Operands,
    check_call,
    check_reaches,
    describe,
    float_bits,
    reaches_of,
    stored,
)
from ._norm_forward import (
    Reduction,
    arithmetic,
    as_positions,
    in_groups,
    outputs_of,
    reduction_of,
    table_addresses,
    table_rows,
    tiled,
)
from ._norm_with_torch import check_storages, gradients_with_torch
from ._pad_backward import pad_backward
from ._storage import empty_on
from .errors import ArgumentError
from .geometry import norm_tiles as tiles
from .geometry import norm_views as views
from .geometry.integers import ceil_div, divisor
from .geometry.norm import CHANNEL_KINDS
from .geometry.norm_views import Stored
from .geometry.pad import Border, cropped_shape, parse_borders, parse_modes, part_borders
from .kernels import norm_records as records

if HAS_TRITON:
    from .kernels.channel_norm import channel_norm_backward_kernel
    from .kernels.floats import STORED_AS
    from .kernels.launch import Launch
    from .kernels.norm_backward import (
        gradient_sums_kernel,
        gradient_totals_kernel,
        input_gradient_kernel,
        whole_groups_backward_kernel,
    )


class _Plan(NamedTuple):
    checked: Checked
    reaches: tuple[tuple[int, int], ...]
    total: int
    eps: int
    reduction: Reduction | None = None
    """Where the forward pass kept no table."""
    channels: Any = None
    whole: Any = None
    """Either of these two stands for both ``sums`` and ``write``."""
    sums: Any = None
    totals: Any = None
    write: Any = None
    partials: int = 0
    pulls: int = 0


def gradients(
    grad: Tensor,
    operands: Operands,
    table: Tensor | None,
    norm: Norm,
    prefix_size: int,
    for_input: bool,
    for_others: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias, or None for those not asked for. ``operands`` has no prefix.

    Where ``inv_std`` was given, the last two are for each statistic: the gradients of ``inv_std`` and of the shift.
    """
    input, weight, bias, *_ = operands
    if not (uses_kernels(input) and input.numel() and grad.numel()):
        check_storages(grad, *operands)
        return gradients_with_torch(grad, operands, norm, prefix_size, for_input, for_others)
    result = None
    if norm.pad and _needs_sums(norm.pad, norm.pad_mode):
        result = grad = pad_backward(grad, norm.pad, norm.pad_mode, 2, prefix_size)
        norm, prefix_size = norm._replace(pad=(), pad_mode="constant"), 0
    tensors = (*operands, grad, table)
    (x, w, b, _, mean, spread, shift, g, _), key = describe(tensors)
    plan = _plan(key, norm, prefix_size, for_input, for_others)
    check_reaches(tensors, plan.reaches)
    device, total, (_, _, shape, strides, dtype) = input.get_device(), plan.total, plan.checked

    if not for_input:
        result = None
    elif result is None or result.stride() != strides or result.dtype != input.dtype:
        result = empty_on(device, shape, strides, input.dtype)
    if plan.reduction:
        table = empty_on(device, (TABLE_ROWS, total), (total, 1), dtype)
        plan.reduction.run_alone(device, x, *table_addresses(table.data_ptr(), total, dtype), 0, 0, plan.eps, 0)
    if table is not None:
        mean, spread, shift = table_addresses(table.data_ptr(), total, dtype)
    into = 0 if result is None else result.data_ptr()
    weight_grad = bias_grad = None
    sums = pulls = to_weight = to_bias = 0
    if plan.partials:  # The pulls come first.
        scratch = empty_on(device, (plan.pulls + plan.partials,), (1,), dtype)
        pulls = scratch.data_ptr()
        sums = pulls + plan.pulls * dtype.itemsize
    if for_others and weight is not None:
        weight_grad = empty_on(device, shape[1:2], (1,), weight.dtype)
        to_weight = weight_grad.data_ptr()
    if for_others and bias is not None:
        bias_grad = empty_on(device, shape[1:2], (1,), bias.dtype)
        to_bias = bias_grad.data_ptr()
    sources = (x, g, w, b, mean, spread, shift, plan.eps)
    if plan.channels is not None:
        plan.channels[device](into, sums, x, g, w, b, plan.eps)
    if plan.whole is not None:
        plan.whole[device](into, sums, *sources)
    if plan.sums is not None:
        plan.sums[device](sums, *sources)
    if plan.totals is not None:
        plan.totals[device](sums, w, pulls, to_weight, to_bias)
    if plan.write is not None:
        plan.write[device](into, pulls, *sources)
    if norm.eps is None and for_others:  # An operator's results must not share memory.
        return result, scratch[total : 2 * total].clone(), scratch[:total].clone()
    return result, weight_grad, bias_grad


@functools.lru_cache(CACHE_SIZE)
def _needs_sums(pad: tuple[int, ...], mode: str) -> bool:
    """Whether the gradient under the pad is more than a slice of the result's."""
    return min(pad) < 0 or (max(pad) > 0 and set(parse_modes(mode)) != {"constant"})


@functools.lru_cache(CACHE_SIZE)
def _plan(key: tuple[Any, ...], norm: Norm, prefix_size: int, for_input: bool, for_others: bool) -> _Plan:
    *described, grad, table = tensors = stored(key)
    input, weight, bias, _, *given = operands = Operands(*described)
    checked = check_call(operands, input.strides, norm._replace(pad=(), pad_mode="constant"))
    matrices, dtype, measured = checked.matrices, checked.sums, given[0] is None
    crop = _crop(grad, input, norm, prefix_size)
    if table and table[:4] != ((TABLE_ROWS, matrices.total), (matrices.total, 1), dtype, input.device):
        raise ArgumentError(f"table must be what the forward pass kept, got one of shape {tuple(table.shape)}")
    result = Stored(input.shape, checked.strides, input.dtype, input.device)
    bits = views.norm_index_bits([*tensors, result], matrices)
    plan = _Plan(checked, reaches_of(tensors), matrices.total, float_bits(norm.eps))
    constants, center = arithmetic(norm, checked), norm.kind != "channel_rms"

    in_channels = norm.kind in CHANNEL_KINDS and measured and input.shape[1] <= tiles.MOST_CHANNELS
    seen_as = as_positions(matrices) if in_channels else matrices
    view = views.view_of(input, seen_as, bits)
    run = input.shape[1] if in_channels else views.run_of(view, matrices)
    flow = records.Flow(
        view,
        views.view_of(grad, seen_as, bits, crop, lead=view.lead.value),
        views.view_of(result, seen_as, bits) if for_input else views.ABSENT,
        views.affine_of(weight, bias, run),
    )
    if in_channels:
        return _in_channels(plan, flow, for_others, center, bits, constants)
    if measured and table is None:
        plan = plan._replace(reduction=reduction_of(input, matrices, outputs_of(matrices, dtype), dtype, bits, center))
    vectors = table_rows(checked, input) if measured else given
    statistics = views.statistics_of(vectors, not measured and norm.eps is not None, matrices, bits, run)
    pulls = statistics.mean if measured else views.vector_of(None)
    if measured and center and (tile := tiles.whole_tile(flow[:2], matrices)):
        return _in_whole_groups(plan, flow, statistics, tile, for_others, bits, constants)

    sizes = samples, rows, columns = matrices.size(matrices.samples), matrices.size(matrices.rows), input.shape[1]
    if measured or for_others:
        tile = tiles.sum_tile(flow[:2], rows, columns)
        grid, programs = tiles.sum_grid(flow[:2], tile, *sizes, bits)
        terms = tiles.statistic_terms(matrices, grid.chunks, bits)
        layout = records.Backward(grid, flow, statistics, terms.plane, matrices.cells, matrices.total, pulls)
        sums = tiled(gradient_sums_kernel, programs, layout, bits, tile, SCALED=norm.eps is not None, **constants)
        summed = for_others and bool(weight or bias)
        totals = _totals_launch(terms, (samples, columns, grid.chunks), summed, dtype, flow.affine, center, bits)
        plan = plan._replace(sums=sums, totals=totals, partials=2 * terms.plane, pulls=2 * matrices.total)
    if not for_input:
        return plan
    tile = tiles.write_tile([flow.result, flow.input, flow.grad], rows, columns)
    grid, programs = tiles.write_grid(flow.result, tile, *sizes, bits)
    layout = records.Backward(grid, flow, statistics, 0, matrices.cells, matrices.total, pulls)
    return plan._replace(write=tiled(input_gradient_kernel, programs, layout, bits, tile, **constants))


def _crop(grad: Stored, input: Stored, norm: Norm, prefix_size: int) -> list[Border]:
    """The widths that cut the input's cells out of the result, checked."""
    borders = parse_borders(len(grad.shape), norm.pad, norm.pad_mode)
    borders = part_borders(cropped_shape(grad.shape, borders), borders, (2, prefix_size, False))
    if (cropped_shape(grad.shape, borders), grad.dtype, grad.device) != (input.shape, norm.dtype, input.device):
        raise ArgumentError(f"grad must be like the result, got {grad.dtype} {tuple(grad.shape)} on {grad.device}")
    return [Border(-lower, -upper, "constant") for lower, upper, _ in borders]


def _in_channels(
    plan: _Plan, flow: records.Flow, summed: bool, center: bool, bits: int, constants: dict[str, Any]
) -> _Plan:
    rows, columns = plan.total, plan.checked.shape[1]
    tile = tiles.channel_tile([flow.input, flow.grad], columns, True)
    span = tiles.channel_span(tile, rows, summed)
    programs = ceil_div(rows, span)
    layout = records.ChannelsBackward(rows, columns, span, programs * columns, flow)
    folded = 1 if flow.input.lead.value else min(flow.input.lanes.value, tile.lanes, tile.rows)
    options = {"SUMMED": summed, "FOLDED": folded, "CENTER": center, **constants}
    launch = tiled(channel_norm_backward_kernel, programs, layout, bits, tile, **options)
    return _with_totals(plan._replace(channels=launch), programs if summed else 0, flow.affine, bits)


def _in_whole_groups(
    plan: _Plan,
    flow: records.Flow,
    statistics: records.Statistics,
    tile: records.Tile,
    summed: bool,
    bits: int,
    constants: dict[str, Any],
) -> _Plan:
    matrices = plan.checked.matrices
    samples, rows, blocks = (
        matrices.size(matrices.samples),
        matrices.size(matrices.rows),
        tiles.group_blocks(matrices, tile),
    )
    span = tiles.sample_span(matrices, blocks) if summed else 1
    parts = ceil_div(samples, span)
    groups, plane = views.groups_of(matrices), parts * matrices.shape[1]
    layout = records.WholeBackward(divisor(blocks, bits), groups, rows, samples, span, plane, flow, statistics)
    launch = in_groups(whole_groups_backward_kernel, parts * blocks, layout, bits, tile, matrices, constants)
    return _with_totals(plan._replace(whole=launch), parts if summed else 0, flow.affine, bits)


def _with_totals(plan: _Plan, parts: int, affine: records.Affine, bits: int) -> _Plan:
    """With the launch that adds ``parts`` partial sums for each channel, if there are any."""
    if not parts:
        return plan
    totals = _totals_launch(None, (parts, plan.checked.shape[1], 1), True, plan.checked.sums, affine, True, bits)
    return plan._replace(totals=totals, partials=2 * parts * plan.checked.shape[1])


def _totals_launch(
    statistics: records.Terms | None,
    partials: tuple[int, int, int],
    summed: bool,
    dtype: torch.dtype,
    affine: records.Affine,
    center: bool,
    bits: int,
) -> "Launch":
    """For a plane of shape ``partials``: the totals of any ``statistics``, and if ``summed`` those of the channels."""
    channels, channel_of = tiles.channel_terms(*partials, bits)
    statistics = statistics or channels._replace(totals=0, length=0)
    (terms, totals), (channel_terms, at_once) = tiles.terms_tile(statistics), tiles.terms_tile(channels)
    programs = ceil_div(statistics.totals, totals)
    return Launch(
        gradient_totals_kernel,
        programs + (ceil_div(channels.totals, at_once) if summed else 0),
        records.Totals(statistics, programs, channels, channel_of, views.with_lanes(affine, 1, 1)),
        bits,
        warps=8,
        TERMS=terms,
        TOTALS=totals,
        CHANNEL_TERMS=channel_terms,
        CHANNELS=at_once,
        CENTER=center,
        DTYPE=STORED_AS[dtype],
    )

"""A norm's backward pass below autograd: which kernels run, and their launches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import allocator, empty_on
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import cached
from .._core.planning import planned
from .._core.routes import Arguments, Route, picker
from .._core.storage import check_storages
from .._pad.backward import pad_backward
from ..errors import ArgumentError
from ..geometry import norm_tiles as tiles
from ..geometry import norm_views as views
from ..geometry.integers import fast_divmod
from ..geometry.modes import CONSTANT, parse_modes
from ..geometry.norm import CHANNEL_KINDS
from ..geometry.norm_views import TensorLayout
from ..geometry.pad import Border, Source, cropped_shape, parse_borders, source_borders
from ..kernels.common.records import ceil_div
from ..kernels.norm import records
from .call import TABLE_ROWS, BackwardCall, CheckedNorm, Norm, NormGradients, Operands, check_call
from .fallback import gradients_fallback
from .launches import Arithmetic, arithmetic_of, as_positions, in_groups, tiled
from .layouts import (
    Key,
    Reaches,
    check_reaches,
    describe,
    float_bits,
    layouts_in,
    reaches_of,
    table_addresses,
    table_rows,
)
from .reduction import Reduction, outputs_of, reduction_of

if HAS_TRITON:
    from ..kernels.common.floats import STORED_AS
    from ..kernels.common.launch import Launch
    from ..kernels.norm.backward import (
        norm_backward_input_kernel,
        norm_backward_merge_kernel,
        norm_backward_one_pass_kernel,
        norm_backward_partial_kernel,
    )
    from ..kernels.norm.channel import channel_norm_backward_kernel


class _Plan(NamedTuple):
    checked: CheckedNorm
    reaches: Reaches
    total: int
    eps: int
    dtypes: tuple[torch.dtype | None, ...]
    """Those of the gradients of the input, the weight and the bias, or None for one that is not asked for."""
    of_statistics: bool
    """Whether the gradients of a given ``inv_std`` and shift take the places of the last two."""
    reduction: Reduction | None = None
    """It computes the statistics again, where the forward pass kept no table."""
    channels: "Launch | None" = None
    whole: "Launch | None" = None
    """Either of these two stands for both ``sums`` and ``write``."""
    sums: "Launch | None" = None
    totals: "Launch | None" = None
    write: "Launch | None" = None
    partials: int = 0
    stat_sums: int = 0
    """These two count numbers of workspace: the partial sums, and the two sums of each statistic."""

    def run(self, device: int, addresses: Sequence[int], result: Tensor | None = None) -> NormGradients:
        """``addresses`` are those of the operands, the gradient and the table. Any ``result`` is written over."""
        x, weight, bias, _, mean, spread, shift, grad, table = addresses
        checked, _, total, eps, dtypes, of_statistics, reduction, channels, whole, sums, totals, write = self[:-2]
        (_, _, shape, strides, dtype), (input_dtype, weight_dtype, bias_dtype) = checked, dtypes
        if input_dtype and result is None:
            result = empty_on(device, shape, strides, input_dtype)
        if reduction:
            computed = empty_on(device, (TABLE_ROWS, total), (total, 1), dtype)
            table = computed.data_ptr()
            reduction.run_alone(device, x, *table_addresses(table, total, dtype), eps)
        if table:
            mean, spread, shift = table_addresses(table, total, dtype)
        weight_grad = bias_grad = None
        to_partials = to_stat_sums = to_weight = to_bias = 0
        if self.partials:  # The sums of the statistics come first.
            to_stat_sums = (scratch := empty_on(device, (self.stat_sums + self.partials,), (1,), dtype)).data_ptr()
            to_partials = to_stat_sums + self.stat_sums * dtype.itemsize
        if weight_dtype:
            to_weight = (weight_grad := empty_on(device, shape[1:2], (1,), weight_dtype)).data_ptr()
        if bias_dtype:
            to_bias = (bias_grad := empty_on(device, shape[1:2], (1,), bias_dtype)).data_ptr()
        into, sources = 0 if result is None else result.data_ptr(), (x, grad, weight, bias, mean, spread, shift, eps)
        if channels is not None:
            channels[device](into, to_partials, x, grad, weight, bias, eps)
        if whole is not None:
            whole[device](into, to_partials, to_weight, to_bias, *sources)
        if sums is not None:
            sums[device](to_partials, *sources)
        if totals is not None:
            totals[device](to_partials, weight, to_stat_sums, to_weight, to_bias)
        if write is not None:
            write[device](into, to_stat_sums, *sources)
        if of_statistics:  # An operator's results must not share memory.
            return result, scratch[total : 2 * total].clone(), scratch[:total].clone()
        return result, weight_grad, bias_grad


def gradients(call: BackwardCall) -> NormGradients:
    grad, _, operands, norm, prefix_size, for_input, _ = call
    input, result = operands.input, None
    if not (uses_kernels(input) and input.numel() and grad.numel()):
        check_storages(grad, *operands)
        return gradients_fallback(call)
    if norm.pad and _needs_sums(norm.pad, norm.pad_mode):
        result = pad_backward(grad, norm.pad, norm.pad_mode, 2, prefix_size)
        call = call._replace(grad=result, norm=norm.unpadded(), prefix_size=0)
    plan, addresses = _prepare(call)
    if result is not None and not (
        for_input and result.stride() == plan.checked.strides and result.dtype == input.dtype
    ):
        result = None
    return plan.run(input.get_device(), addresses, result)


def gradients_route(call: BackwardCall, args: Arguments) -> Route | None:
    """The route of ``_norm_backward``. ``call`` is what ``args`` ask for."""
    grad, table, operands, norm, *_ = call
    if not (operands.input.numel() and grad.numel()) or (norm.pad and _needs_sums(norm.pad, norm.pad_mode)):
        return None
    (plan, _), device, pick = _prepare(call), grad.get_device(), picker(args, (*operands, grad, table))
    if pick is None:
        return None
    if all(plan.dtypes):
        return lambda addresses, args: plan.run(device, pick(addresses))
    nothing = allocator(device, (0,), (1,), grad.dtype)  # An operator cannot return None.
    return lambda addresses, args: tuple([nothing() if t is None else t for t in plan.run(device, pick(addresses))])


def _prepare(call: BackwardCall) -> tuple[_Plan, list[int]]:
    addresses, key = describe(tensors := (*call.operands, call.grad, call.table))
    plan = _plan(key, call.norm, call.prefix_size, call.for_input, call.for_others)
    check_reaches(tensors, plan.reaches)
    return plan, addresses


@cached()
def _needs_sums(pad: tuple[int, ...], mode: str) -> bool:
    """Whether the gradient under the pad is more than a slice of the result's."""
    return min(pad) < 0 or (max(pad) > 0 and set(parse_modes(mode)) != {CONSTANT})


@planned
def _plan(key: Key, norm: Norm, prefix_size: int, for_input: bool, for_others: bool) -> _Plan:
    input, weight, bias, _, *given, grad, table = tensors = layouts_in(key)
    assert input is not None
    assert grad is not None
    checked = check_call(Operands(input, weight, bias, None, *given), input.strides, norm.unpadded())
    matrices, dtype, has_own_stats = checked.matrices, checked.sums, given[0] is None
    crop = _crop(grad, input, norm, prefix_size)
    kept = TensorLayout((TABLE_ROWS, matrices.total), (matrices.total, 1), dtype, input.device)
    if table and table._replace(start=0) != kept:
        raise ArgumentError(f"table must be what the forward pass kept, got one of shape {tuple(table.shape)}")
    result = TensorLayout(input.shape, checked.strides, input.dtype, input.device)
    bits = views.norm_index_bits([*tensors, result], matrices)
    wanted = zip((input, weight, bias), (for_input, for_others, for_others), strict=True)
    dtypes = tuple(tensor.dtype if tensor and is_wanted else None for tensor, is_wanted in wanted)
    plan = _Plan(
        checked, reaches_of(tensors), matrices.total, float_bits(norm.eps), dtypes, norm.eps is None and for_others
    )
    arithmetic, center = arithmetic_of(norm, checked), norm.kind != "channel_rms"

    in_channels = norm.kind in CHANNEL_KINDS and has_own_stats and input.shape[1] <= tiles.MOST_CHANNELS
    seen_as = as_positions(matrices) if in_channels else matrices
    view = views.view_of(input, seen_as, bits)
    run = input.shape[1] if in_channels else views.run_of(view, matrices)
    flow = records.Flow(
        view,
        views.view_of(grad, seen_as, bits, crop, inner_dim=view.inner_dim.value),
        views.view_of(result, seen_as, bits) if for_input else views.ABSENT,
        views.affine_of(weight, bias, run),
    )
    if in_channels:
        return _in_channels(plan, flow, for_others, center, bits, arithmetic)
    if has_own_stats and table is None:
        plan = plan._replace(reduction=reduction_of(input, matrices, outputs_of(matrices, dtype), dtype, bits, center))
    vectors = table_rows(checked, input) if has_own_stats else given
    statistics = views.statistics_of(vectors, not has_own_stats and norm.eps is not None, matrices, bits, run)
    stat_sums = statistics.mean if has_own_stats else views.vector_of(None)
    # With running statistics, only the sums for weight and bias take a second pass, and only the host gains by one.
    saves_launches = statistics.is_variance.value and for_others and tiles.is_small(matrices)
    if center and (has_own_stats or saves_launches) and (tile := tiles.whole_tile([flow.input, flow.grad], matrices)):
        return _in_whole_groups(plan, flow, statistics, tile, for_others, bits, arithmetic)

    sizes = samples, rows, columns = matrices.size(matrices.samples), matrices.size(matrices.rows), input.shape[1]
    if has_own_stats or for_others:
        tile = tiles.sum_tile([flow.input, flow.grad], rows, columns)
        grid, programs = tiles.sum_grid([flow.input, flow.grad], tile, *sizes, bits)
        terms = tiles.statistic_terms(matrices, grid.chunks, bits)
        layout = records.Backward(grid, flow, statistics, terms.plane, matrices.elements, matrices.total, stat_sums)
        sums = tiled(
            norm_backward_partial_kernel,
            programs,
            layout,
            bits,
            tile,
            SCALED=norm.eps is not None,
            **arithmetic._asdict(),
        )
        summed = for_others and bool(weight or bias)
        totals = _totals_launch(terms, (samples, columns, grid.chunks), summed, dtype, flow.affine, center, bits)
        plan = plan._replace(sums=sums, totals=totals, partials=2 * terms.plane, stat_sums=2 * matrices.total)
    if not for_input:
        return plan
    tile = tiles.write_tile([flow.result, flow.input, flow.grad], rows, columns)
    grid, programs = tiles.write_grid(flow.result, tile, *sizes, bits)
    layout = records.Backward(grid, flow, statistics, 0, matrices.elements, matrices.total, stat_sums)
    return plan._replace(write=tiled(norm_backward_input_kernel, programs, layout, bits, tile, **arithmetic._asdict()))


def _crop(grad: TensorLayout, input: TensorLayout, norm: Norm, prefix_size: int) -> list[Border]:
    """The widths that cut the input's elements out of the result, checked."""
    borders = parse_borders(len(grad.shape), norm.pad, norm.pad_mode)
    borders = source_borders(cropped_shape(grad.shape, borders), borders, Source(2, prefix_size, is_prefix=False))
    if (cropped_shape(grad.shape, borders), grad.dtype, grad.device) != (input.shape, norm.dtype, input.device):
        raise ArgumentError(f"grad must be like the result, got {grad.dtype} {tuple(grad.shape)} on {grad.device}")
    return [Border(-lower, -upper, CONSTANT) for lower, upper, _ in borders]


def _in_channels(
    plan: _Plan, flow: records.Flow, summed: bool, center: bool, bits: int, arithmetic: Arithmetic
) -> _Plan:
    rows, columns = plan.total, plan.checked.shape[1]
    tile = tiles.channel_tile([flow.input, flow.grad], columns, True)
    span = tiles.channel_span(tile, rows, summed)
    programs = ceil_div(rows, span)
    layout = records.ChannelsBackward(rows, columns, span, programs * columns, flow)
    thread_rows = 1 if flow.input.inner_dim.value else min(flow.input.vector_size.value, tile.vector_size, tile.rows)
    constants = dict(SUMMED=summed, THREAD_ROWS=thread_rows, CENTER=center, **arithmetic._asdict())
    launch = tiled(channel_norm_backward_kernel, programs, layout, bits, tile, **constants)
    return _with_totals(plan._replace(channels=launch), programs if summed else 0, flow.affine, bits)


def _in_whole_groups(
    plan: _Plan,
    flow: records.Flow,
    statistics: records.Statistics,
    tile: records.Tile,
    summed: bool,
    bits: int,
    arithmetic: Arithmetic,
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
    layout = records.WholeBackward(fast_divmod(blocks, bits), groups, rows, samples, span, plane, flow, statistics)
    launch = in_groups(norm_backward_one_pass_kernel, parts * blocks, layout, bits, tile, matrices, arithmetic)
    return _with_totals(plan._replace(whole=launch), parts if summed and parts > 1 else 0, flow.affine, bits)


def _with_totals(plan: _Plan, parts: int, affine: records.Affine, bits: int) -> _Plan:
    """The plan with one more launch, which adds the ``parts`` partial sums of each channel, if there are any."""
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
    """The launch that merges partial sums of shape ``partials``: by ``statistics``, and if ``summed`` by channel."""
    channels, channel_of = tiles.channel_terms(*partials, bits)
    statistics = statistics or channels._replace(totals=0, length=0)
    (terms, totals), (channel_terms, at_once) = tiles.terms_tile(statistics), tiles.terms_tile(channels)
    programs = ceil_div(statistics.totals, totals)
    return Launch.of(
        norm_backward_merge_kernel,
        programs + (ceil_div(channels.totals, at_once) if summed else 0),
        records.Totals(statistics, programs, channels, channel_of, views.with_vector_size(affine, 1, 1)),
        bits,
        warps=8,
        TERMS=terms,
        TOTALS=totals,
        CHANNEL_TERMS=channel_terms,
        CHANNELS=at_once,
        CENTER=center,
        DTYPE=STORED_AS[dtype],
    )

"""Which kernels a norm's backward pass runs, and their launches."""

import math

from .._core.backend import HAS_TRITON
from .._core.planning import planned
from ..errors import ArgumentError
from ..geometry import norm_steps as steps
from ..geometry import norm_sums as sums
from ..geometry import norm_tiles as tiles
from ..geometry import norm_views as views
from ..geometry.integers import alignment, dense_strides, fast_divmod
from ..geometry.norm import CHANNEL_KINDS, NO_NORM
from ..geometry.norm_views import TensorLayout
from ..geometry.pad import cropped_shape, parse_borders
from ..kernels.common.records import ceil_div
from ..kernels.norm import backward_records as records
from ..kernels.norm.backward_records import Flow, Slot
from ..kernels.norm.records import Statistics, Tile
from .activations import ACTIVATIONS
from .backward_plan import BackwardPlan
from .call import TABLE_ROWS, Norm, Operands, check_call, gradient_order, operand_in, spread_of
from .flows import Pass, around_input, loaded_by, read_by, summing
from .launches import arithmetic_of, in_groups, tiled
from .layouts import Key, float_bits, layouts_in, reaches_of, table_rows
from .reduction import outputs_of, reduction_of
from .workspace import Sum, Workspace

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.norm.backward import (
        norm_backward_input_kernel,
        norm_backward_one_pass_kernel,
        norm_backward_partial_kernel,
    )
    from ..kernels.norm.channel import channel_norm_backward_kernel

_GIVEN = (Slot.MEAN, Slot.SPREAD, Slot.OFFSET)


@planned
def plan_backward(key: Key, norm: Norm, prefix_size: int, wanted: tuple[Slot, ...]) -> BackwardPlan | None:
    """There is none where the gradient under the pad has to be summed first, in a pass of its own."""
    *of_operands, grad, table = tensors = layouts_in(key)
    operands: Operands[TensorLayout] = Operands._make(of_operands)
    input, sources = operands.input, steps.StepLayouts.of(operands)
    assert grad is not None
    checked = check_call(operands._replace(prefix=None), input.strides, norm.unpadded())
    matrices, dtype, borders = checked.matrices, checked.sums, parse_borders(len(grad.shape), norm.pad, norm.pad_mode)
    shape = cropped_shape(grad.shape, around_input(grad, borders, prefix_size))
    if (shape, grad.dtype, grad.device) != (input.shape, norm.dtype, input.device):
        raise ArgumentError(f"grad must be like the result, got {grad.dtype} {tuple(grad.shape)} on {grad.device}")
    if table and table._replace(start=0) != ((TABLE_ROWS, matrices.total), (matrices.total, 1), dtype, input.device, 0):
        raise ArgumentError(f"table must be what the forward pass kept, got one of shape {tuple(table.shape)}")
    if not sums.reads_in_place(input.shape, borders, prefix_size):
        return None

    allocated = {slot: _gradient_of(operand_in(operands, slot), input) for slot in wanted}
    gradients = {slot: t if slot in _GIVEN else steps.at_rank(t, len(input.shape)) for slot, t in allocated.items()}
    described = tuple((slot, tuple(t.shape), t.strides, t.dtype) for slot, t in allocated.items())
    numbers = matrices.total, float_bits(norm.eps), float_bits(norm.number)
    plan = BackwardPlan(described, reaches_of(tensors), dtype, *numbers)
    own, center = operands.mean is None and norm.kind != NO_NORM, norm.kind != "channel_rms"
    if in_channels := norm.kind in CHANNEL_KINDS and own and input.shape[1] <= tiles.MOST_CHANNELS:
        matrices = steps.as_positions(matrices, sources)
    else:
        matrices = steps.arranged(matrices, sources, is_padded=grad.shape != input.shape)
    samples, rows, columns = matrices.sizes
    staged = 2 * math.prod(input.shape) if any(sources.modulation(matrices)) else 0
    # A channel norm's loop steps past its last row by up to as many again.
    bits = views.norm_index_bits(tensors, matrices, borders, others=staged + len(Slot) * samples * columns + 2 * rows)
    if own and table is None and not in_channels:
        outputs = outputs_of(matrices, dtype)
        plan = plan._replace(reduction=reduction_of(input, matrices, outputs, dtype, bits, center, sources.input_bias))
    how = norm.kind != NO_NORM and not in_channels, own, center, bits, arithmetic_of(norm, checked)
    call = Pass(plan, matrices, sources, gradients, grad, borders, prefix_size, *how)
    if in_channels:
        return _in_channels(call)
    flow, vectors = call.flow(), table_rows(checked, input) if own else of_operands[Slot.MEAN :]
    run = views.run_of(flow.steps.input, matrices)
    return _in_tiles(call, flow, views.statistics_of(vectors, spread_of(operands, norm), matrices, bits, run))


def _gradient_of(operand: TensorLayout, input: TensorLayout) -> TensorLayout:
    strides = dense_strides(operand.shape, gradient_order(operand, input.shape, input.strides))
    return operand._replace(strides=strides, start=0)


def _in_channels(call: Pass) -> BackwardPlan:
    (samples, rows, columns), workspace, lines = call.matrices.sizes, Workspace(call), call.lines
    flow = workspace.with_modulation(call.flow(run=columns), call.matrices.shape)
    x, tile = flow.steps.input, tiles.channel_backward_tile(read_by(flow), columns)
    chunks = ceil_div(rows, tiles.channel_span(tile, read_by(flow), samples * rows, bool(lines)))
    workspace.sum_lines(lines, plane := sums.column_plane(call.matrices, chunks, chunks_first=False))
    launch = tiled(
        channel_norm_backward_kernel,
        samples * chunks,
        records.ChannelsBackward(rows, columns, fast_divmod(chunks, call.bits), plane.size, summing(flow, lines)),
        call.bits,
        tile,
        FULL=columns % tile.columns == 0,
        STAGES=tiles.stages_of(tile, loaded_by(flow)),
        THREAD_ROWS=1 if x.inner_dim.value else min(x.vector_size.value, tile.vector_size, tile.rows),
        CENTER=call.center,
        **call.arithmetic._asdict(),
    )
    return workspace.plan(launch)


def _in_tiles(call: Pass, flow: Flow, statistics: Statistics) -> BackwardPlan:
    matrices, gradients, plan = call.matrices, call.gradients, call.plan
    # Without statistics of its own, only the sums of the lines take a second launch, and only the host gains by one.
    saves_launches = call.lines and tiles.is_small(matrices) and gradients.keys().isdisjoint(_GIVEN)
    is_simple = call.center and all(gradient.shape == matrices.shape for gradient in call.modulation.values())
    by_sample = call.sources.vary_along(matrices.samples)
    if is_simple and (call.own or saves_launches) and (tile := tiles.whole_tile(read_by(flow), matrices, by_sample)):
        return _in_whole_groups(call, flow, statistics, tile)
    if call.own or gradients.keys() != {Slot.INPUT}:
        plan = _with_first_pass(call, flow, statistics)
    if Slot.INPUT not in gradients or (plan.first is not None and not call.own):
        return plan
    is_exact = ACTIVATIONS[call.arithmetic.ACT or None].is_gate and not flow.rereads
    reads_residual = is_exact and Slot.RESIDUAL in gradients and gradients[Slot.RESIDUAL].dtype == call.grad.dtype
    return plan._replace(second=_second_pass(call, flow, statistics, reads_residual), reads_residual=reads_residual)


def _in_whole_groups(call: Pass, flow: Flow, statistics: Statistics, tile: Tile) -> BackwardPlan:
    matrices, workspace, lines, bits = call.matrices, Workspace(call), call.lines, call.bits
    (samples, rows, columns), blocks = matrices.sizes, tiles.group_blocks(matrices, tile)
    by_sample = any(steps.varies(call.gradients[slot], matrices.samples) for slot in lines)
    span = tiles.sample_span(matrices, blocks) if lines and not by_sample else 1
    parts, flow = ceil_div(samples, span), summing(workspace.with_modulation(flow, matrices.shape), lines)
    if by_sample:
        plane = sums.column_plane(matrices, 1)
    else:
        plane = sums.column_plane(matrices._replace(samples=()), parts, chunks_first=False)
    if parts > 1 or any(call.gradients[slot].shape[1] != columns for slot in lines):
        workspace.sum_lines(lines, plane)
    groups, programs = views.groups_of(matrices), parts * blocks
    layout = records.WholeBackward(fast_divmod(blocks, bits), groups, rows, samples, span, plane.size, flow, statistics)
    launch = in_groups(norm_backward_one_pass_kernel, programs, layout, bits, tile, matrices, call.arithmetic)
    return workspace.plan(launch)


def _with_first_pass(call: Pass, flow: Flow, statistics: Statistics) -> BackwardPlan:
    matrices, workspace, bits, input = call.matrices, Workspace(call), call.bits, call.sources.input
    (samples, rows, columns), windows, shape, down = matrices.sizes, sums.NO_WINDOWS, matrices.shape, 8
    if _corrects(call):
        workspace.keep(Slot.SPREAD, matrices.total)
        workspace.keep(Slot.OFFSET, matrices.total)
    has_edges, inner_dim = False, flow.steps.input.inner_dim.value
    if call.modulation:
        windows, shape = sums.windows_of([*filter(None, call.sources.modulation(matrices))], matrices, inner_dim, bits)
    elif flow.rereads and _only_sums(call):
        flow, rows = call.over_result(flow), matrices._replace(shape=call.grad.shape).sizes[1]
    elif has_edges := tiles.has_edges(read_by(flow), matrices, input.dtype.itemsize):
        flow = call.realigned(flow, input)
    flow = workspace.with_modulation(flow, shape)
    tile = tiles.sum_tile(read_by(flow), rows, columns, in_windows=bool(windows.firsts))
    if windows.firsts:
        rows, tile = rows // windows.length, tiles.for_windows(tile, windows)
        down = 1 if inner_dim else alignment(8, matrices.shape[matrices.rows[0]])
    elif has_edges:
        tile = tiles.with_edges(tile, rows)
    elif flow.rereads:
        tile = tiles.for_rereads(tile, read_by(flow), writes=False)
    grid, programs = tiles.sum_grid(
        read_by(flow), tile, samples, rows, columns, bits, window=windows.length or 0, is_uneven=bool(flow.rereads)
    )
    plane = sums.column_plane(matrices, grid.chunks)
    flow = summing(flow, _add_sums(call, workspace, plane, grid.chunks))
    layout = records.Partials(grid, flow, statistics, windows, plane.size, matrices.elements)
    constants = dict(
        STAGES=tiles.stages_of(tile, loaded_by(flow)), RELEASES=tiles.is_chained(matrices), **call.arithmetic._asdict()
    )
    return workspace.plan(tiled(norm_backward_partial_kernel, programs, layout, bits, tile, down, **constants))


def _corrects(call: Pass) -> bool:
    """Whether a gradient is wanted that loses something to the statistics."""
    return call.own and not call.gradients.keys().isdisjoint([Slot.INPUT, Slot.INPUT_BIAS])


def _bias_cancels(call: Pass) -> bool:
    """Whether the input's bias is the same throughout each statistic, so that its gradient is 0."""
    by_sample = call.matrices.shared and steps.varies(call.sources.input_bias, call.matrices.samples)
    return call.own and call.center and call.matrices.members == 1 and not by_sample


def _only_sums(call: Pass) -> bool:
    """Whether all that the first pass gives are sums that are linear in the gradient, under a pad of the rows alone."""
    writes = Slot.RESIDUAL in call.gradients or (Slot.INPUT in call.gradients and not call.own)
    sums_input = call.own and Slot.INPUT_BIAS in call.gradients and not _bias_cancels(call)
    keeps_columns = all(call.grad.shape[dim] == call.matrices.shape[dim] for dim in (1, *call.matrices.samples))
    return keeps_columns and not (writes or sums_input)


def _add_sums(call: Pass, workspace: Workspace, plane: sums.Plane, chunks: int) -> list[Slot]:
    """Add the sums of the statistics and of the lines to the workspace, and give the slots that need a plane."""
    lines, corrects = call.lines, _corrects(call)
    by_statistic = [Slot.SPREAD, Slot.OFFSET] if corrects else [slot for slot in _GIVEN if slot in call.gradients]
    if Slot.INPUT_BIAS in lines and _bias_cancels(call):
        lines.remove(Slot.INPUT_BIAS)
        workspace.sums.append(workspace.sum_of(Slot.INPUT_BIAS, plane, 0).as_zero())
    corrections = [Slot.PER_SPREAD, Slot.PER_OFFSET] * (call.own and Slot.INPUT_BIAS in lines)
    starts = workspace.planes([*lines, *by_statistic, *corrections], plane)
    terms = sums.statistic_terms(call.matrices, chunks, call.bits)
    for slot in by_statistic:
        total = Sum(slot, call.plan.dtype if corrects else call.gradients[slot].dtype, terms, starts[slot])
        takes_no_mean = corrects and not call.center
        workspace.sums.append(total.as_zero() if slot is Slot.OFFSET and takes_no_mean else total)
    for slot in lines:
        total = workspace.sum_of(slot, plane, starts[slot])
        if slot is Slot.INPUT_BIAS and corrections:
            statistic_of = sums.statistic_of_term(call.matrices, chunks, call.bits)
            total = total._replace(statistic_of=statistic_of, corrections=starts[Slot.PER_SPREAD])
        workspace.sums.append(total)
    return list(starts)


def _second_pass(call: Pass, flow: Flow, statistics: Statistics, reads_residual: bool) -> "Launch":
    matrices, bits, result, arithmetic = call.matrices, call.bits, call.gradients[Slot.INPUT], call.arithmetic
    if reads_residual:
        call, arithmetic = call._replace(grad=call.gradients[Slot.RESIDUAL]), arithmetic._replace(ACT="")
        flow = flow._replace(steps=flow.steps._replace(residual=views.ABSENT), grad=flow.residual)
    flow, (_, rows, columns) = flow._replace(residual=views.ABSENT), matrices.sizes
    has_edges = tiles.has_edges([flow.input, flow.grad, *steps.tile_views(flow.steps)], matrices, result.dtype.itemsize)
    flow = call.realigned(flow, result) if has_edges else flow
    tile = tiles.write_tile([flow.input, flow.grad, *steps.tile_views(flow.steps)], rows, columns, is_heavy=True)
    if has_edges:
        tile = tiles.with_edges(tile, rows)
    elif flow.rereads:
        tile = tiles.for_rereads(tile, read_by(flow), writes=True)
    grid, programs = tiles.write_grid(flow.input, tile, *matrices.sizes, bits)
    stat_sums = statistics.mean if call.own else views.vector_of(None)
    layout = records.InputGradient(grid, flow, statistics, matrices.elements, stat_sums)
    constants = dict(WAITS=call.own and tiles.is_chained(matrices), FRESH_GRAD=reads_residual, **arithmetic._asdict())
    return tiled(norm_backward_input_kernel, programs, layout, bits, tile, **constants)

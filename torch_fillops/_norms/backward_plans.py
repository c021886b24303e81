"""Which kernels a norm's backward pass runs, their launches, and their workspace.

The workspace holds the two sums of each statistic, then any gradients of the modulation that are still to be summed,
and then a plane of partial sums for each slot that is summed by column.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import empty_on
from .._core.backend import HAS_TRITON
from .._core.planning import planned
from ..errors import ArgumentError
from ..geometry import norm_steps as steps
from ..geometry import norm_sums as sums
from ..geometry import norm_tiles as tiles
from ..geometry import norm_views as views
from ..geometry.integers import alignment, dense_strides, fast_divmod, power_above, suggested_order
from ..geometry.modes import CONSTANT
from ..geometry.norm import CHANNEL_KINDS, NO_NORM, Matrices
from ..geometry.norm_views import TensorLayout
from ..geometry.pad import Border, Source, cropped_shape, parse_borders, source_borders
from ..kernels.common.records import Constant, ceil_div
from ..kernels.norm import backward_records as records
from ..kernels.norm.backward_records import Flow, Slot
from ..kernels.norm.records import Statistics, Tile, View
from .activations import ACTIVATIONS
from .call import TABLE_ROWS, Norm, Operands, check_call, gradient_order
from .launches import Arithmetic, arithmetic_of, in_groups, tiled
from .layouts import Key, Reaches, float_bits, layouts_in, reaches_of, table_addresses, table_rows
from .reduction import Reduction, outputs_of, reduction_of
from .totals import Sum, totals_launches

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.norm.backward import (
        norm_backward_input_kernel,
        norm_backward_one_pass_kernel,
        norm_backward_partial_kernel,
    )
    from ..kernels.norm.channel import channel_norm_backward_kernel

_ACT_ARG, _RESIDUAL, _MEAN = int(Slot.ACT_ARG), int(Slot.RESIDUAL), int(Slot.MEAN)  # An enum is slow to look up.
_GIVEN = (Slot.MEAN, Slot.SPREAD, Slot.OFFSET)


class BackwardPlan(NamedTuple):
    gradients: tuple[tuple[Slot, tuple[int, ...], tuple[int, ...], torch.dtype], ...]
    """The slot, shape, strides and dtype of each."""
    reaches: Reaches
    dtype: torch.dtype
    """That of the workspace."""
    total: int
    eps: int
    act_number: int
    reduction: Reduction | None = None
    """It computes the statistics again, where the forward pass kept no table."""
    first: "Launch | None" = None
    """The first pass, or both."""
    totals: "tuple[Launch, ...]" = ()
    second: "Launch | None" = None
    reads_residual: bool = False
    """Whether the second pass reads the residual's gradient, in place of the result's gradient and the residual."""
    workspace: int = 0
    planes: int = 0
    """The numbers in the workspace, and those before its planes."""
    kept: tuple[tuple[Slot, int], ...] = ()
    """The slots that are in the workspace for every launch, and where they begin."""
    staged: tuple[tuple[Slot, int], ...] = ()
    """Those that are there only for the first pass."""

    def run(self, device: int, addresses: Sequence[int], spare: Tensor | None = None) -> list[Tensor]:
        """``addresses`` are those of the operands, the gradient and the table. A ``spare`` takes the input's gradient."""
        gradients, _, dtype, total, eps, act_number, reduction, first, totals, second, reads_residual = self[:11]
        *at, grad, table = addresses
        at[_ACT_ARG] = at[_ACT_ARG] or act_number
        if reduction:
            table = (_computed := empty_on(device, (TABLE_ROWS, total), (total, 1), dtype)).data_ptr()
            reduction.run_alone(device, at[0], at[Slot.INPUT_BIAS], table_addresses(table, total, dtype), eps)
        if table:
            at[_MEAN:] = table_addresses(table, total, dtype)
        results, into, scratch = [], [0] * len(at), 0
        for slot, shape, strides, of_dtype in gradients:
            results.append(result := empty_on(device, shape, strides, of_dtype) if slot or spare is None else spare)
            into[slot] = result.data_ptr()
        written = into
        if self.workspace:
            scratch = (_workspace := empty_on(device, (self.workspace,), (1,), dtype)).data_ptr()
            for slot, start in self.kept:
                into[slot] = scratch + start * dtype.itemsize
            written = into.copy()
            for slot, start in self.staged:
                written[slot] = scratch + start * dtype.itemsize
        if first is not None:
            first[device](*written, *at, grad, eps, scratch + self.planes * dtype.itemsize)
        for launch in totals:
            launch[device](*into, scratch)
        if second is not None:
            second[device](*into, *at, into[_RESIDUAL] if reads_residual else grad, eps)
        return results


class _Pass(NamedTuple):
    """What the planner knows of a backward pass."""

    plan: BackwardPlan
    """Without launches."""
    matrices: Matrices
    sources: steps.StepLayouts
    gradients: dict[Slot, TensorLayout]
    """Those of the steps have the rank of the input."""
    grad: TensorLayout
    borders: Sequence[Border]
    prefix_size: int
    own: bool
    center: bool
    bits: int
    arithmetic: Arithmetic

    @property
    def order(self) -> tuple[int, ...]:
        return suggested_order(self.sources.input.shape, self.sources.input.strides)

    @property
    def modulation(self) -> dict[Slot, TensorLayout]:
        """The gradients that are wanted of a scale and a shift which are no lines."""
        pairs = zip((Slot.SCALE, Slot.SHIFT), self.sources.modulation(self.matrices), strict=True)
        return {slot: self.gradients[slot] for slot, tensor in pairs if tensor and slot in self.gradients}

    @property
    def lines(self) -> list[Slot]:
        """The slots of the lines whose gradients are wanted."""
        return [slot for slot in self.gradients if Slot.INPUT < slot < Slot.RESIDUAL and slot not in self.modulation]


@planned
def plan_backward(key: Key, norm: Norm, prefix_size: int, wanted: tuple[Slot, ...]) -> BackwardPlan | None:
    """There is none where the gradient under the pad has to be summed first, in a pass of its own."""
    *of_operands, grad, table = tensors = layouts_in(key)
    operands: Operands[TensorLayout] = Operands._make(of_operands)._replace(prefix=None)
    input, sources = operands.input, steps.StepLayouts.of(operands)
    assert grad is not None
    checked = check_call(operands, input.strides, norm.unpadded())
    matrices, dtype, own = checked.matrices, checked.sums, operands.mean is None and norm.kind != NO_NORM
    borders = _checked_borders(grad, input, norm, prefix_size)
    if table and table._replace(start=0) != ((TABLE_ROWS, matrices.total), (matrices.total, 1), dtype, input.device, 0):
        raise ArgumentError(f"table must be what the forward pass kept, got one of shape {tuple(table.shape)}")
    if not sums.reads_in_place(input.shape, borders, prefix_size):
        return None

    allocated = {slot: _gradient_of(operands.tensor(slot), input) for slot in wanted}
    gradients = {slot: t if slot in _GIVEN else steps.at_rank(t, len(input.shape)) for slot, t in allocated.items()}
    described = tuple((slot, tuple(t.shape), t.strides, t.dtype) for slot, t in allocated.items())
    plan = BackwardPlan(
        described, reaches_of(tensors), dtype, matrices.total, float_bits(norm.eps), float_bits(norm.number)
    )
    in_channels = norm.kind in CHANNEL_KINDS and own and input.shape[1] <= tiles.MOST_CHANNELS
    if in_channels:
        matrices = steps.as_positions(matrices, sources)
    else:
        matrices = steps.arranged(matrices, sources, is_padded=grad.shape != input.shape)
    staged = 2 * math.prod(input.shape) if any(sources.modulation(matrices)) else 0
    workspace = staged + 16 * matrices.size(matrices.samples + matrices.columns) + 2 * matrices.size(matrices.rows)
    bits = views.norm_index_bits(tensors, matrices, borders, workspace=workspace)
    center = norm.kind != "channel_rms"
    if own and table is None and not in_channels:
        outputs = outputs_of(matrices, dtype)
        plan = plan._replace(reduction=reduction_of(input, matrices, outputs, dtype, bits, center, sources.input_bias))
    call = _Pass(
        plan, matrices, sources, gradients, grad, borders, prefix_size, own, center, bits, arithmetic_of(norm, checked)
    )
    if in_channels:
        return _in_channels(call)

    run = views.run_of(views.view_of(input, matrices, bits), matrices)
    vectors = table_rows(checked, input) if own else of_operands[-3:]
    statistics = views.statistics_of(vectors, bool(operands.mean) and norm.eps is not None, matrices, bits, run)
    flow = _flow(call, run, has_statistics=norm.kind != NO_NORM)
    # Without statistics of its own, only the sums of the lines take a second launch, and only the host gains by one.
    saves_launches = call.lines and tiles.is_small(matrices) and not any(slot in gradients for slot in _GIVEN)
    is_simple = center and all(gradient.shape == input.shape for gradient in call.modulation.values())
    if is_simple and (own or saves_launches) and (tile := tiles.whole_tile(_read_by(flow), matrices)):
        return _in_whole_groups(call, flow, statistics, tile)
    if own or gradients.keys() != {Slot.INPUT}:
        plan = _with_first_pass(call, flow, statistics)
    if Slot.INPUT in gradients and (own or plan.first is None):
        is_exact = ACTIVATIONS[norm.act].is_gate and not flow.rereads
        reads_residual = is_exact and Slot.RESIDUAL in gradients and gradients[Slot.RESIDUAL].dtype == grad.dtype
        second = _second_pass(call, flow, statistics, reads_residual)
        plan = plan._replace(second=second, reads_residual=reads_residual)
    return plan


def _checked_borders(grad: TensorLayout, input: TensorLayout, norm: Norm, prefix_size: int) -> list[Border]:
    borders = parse_borders(len(grad.shape), norm.pad, norm.pad_mode)
    shape = cropped_shape(grad.shape, _around_input(grad, borders, prefix_size))
    if (shape, grad.dtype, grad.device) != (input.shape, norm.dtype, input.device):
        raise ArgumentError(f"grad must be like the result, got {grad.dtype} {tuple(grad.shape)} on {grad.device}")
    return borders


def _around_input(grad: TensorLayout, borders: Sequence[Border], prefix_size: int) -> list[Border]:
    return source_borders(cropped_shape(grad.shape, borders), borders, Source(2, prefix_size, is_prefix=False))


def _gradient_of(operand: TensorLayout, input: TensorLayout) -> TensorLayout:
    strides = dense_strides(operand.shape, gradient_order(operand, input.shape, input.strides))
    return operand._replace(strides=strides, start=0)


def _flow(call: _Pass, run: int, *, has_statistics: bool) -> Flow:
    """It has no gradients of the modulation yet, and no sums."""
    matrices, bits = call.matrices, call.bits
    inner_dim = views.view_of(call.sources.input, matrices, bits).inner_dim.value
    crop = [Border(-low, -high, CONSTANT) for low, high, _ in _around_input(call.grad, call.borders, call.prefix_size)]
    own = views.view_of(call.grad, matrices, bits, crop, inner_dim=inner_dim)
    grad, rereads = sums.rereads_of(call.grad, own, matrices, call.borders, call.prefix_size, bits)
    of_input, of_residual = (
        views.view_of(call.gradients[slot], matrices, bits, inner_dim=inner_dim)
        if slot in call.gradients
        else views.ABSENT
        for slot in (Slot.INPUT, Slot.RESIDUAL)
    )
    return Flow(
        steps=steps.steps_of(call.sources, matrices, bits, inner_dim=inner_dim, run=run, has_statistics=has_statistics),
        grad=grad,
        rereads=rereads,
        is_eager=Constant(int(sums.is_eager(rereads))),
        input=of_input,
        scale=views.ABSENT,
        shift=views.ABSENT,
        residual=of_residual,
        sums=Constant(0),
        own=Constant(int(call.own)),
    )


def _read_by(flow: Flow) -> list[View]:
    return [flow.steps.input, flow.grad, *[flow.steps.residual] * bool(flow.steps.residual.rows)]


def _realigned(call: _Pass, flow: Flow, leader: TensorLayout) -> Flow:
    """The flow for chunks that are cut at aligned addresses of ``leader``."""
    grad, gradient = call.grad, call.gradients.get
    tensors = dict(grad=grad, input=gradient(Slot.INPUT), residual=gradient(Slot.RESIDUAL))
    cut = {name: steps.realigned(getattr(flow, name), t, leader, call.matrices) for name, t in tensors.items()}
    return flow._replace(steps=steps.realigned_steps(flow.steps, call.sources, leader, call.matrices), **cut)


class _Workspace:
    """The workspace and the sums of a plan, while the planner adds to them."""

    def __init__(self, call: _Pass) -> None:
        self.call, self.size, self.sums, self.staged = call, 0, [], []  # type: _Pass, int, list[Sum], list[tuple[Slot, int]]

    def take(self, numbers: int) -> int:
        """Where so many numbers begin, aligned."""
        start, self.size = self.size, self.size + ceil_div(numbers, 4) * 4
        return start

    def with_modulation(self, flow: Flow, shape: tuple[int, ...]) -> Flow:
        """The flow with the modulation's gradients, summed to ``shape``. Any that is smaller still is staged."""
        call, written = self.call, {}
        for slot, gradient in call.modulation.items():
            if gradient.shape != shape:
                plane, start = sums.Plane(shape, dense_strides(shape, call.order)), self.take(math.prod(shape))
                self.add(slot, plane, start)
                self.staged.append((slot, start))
                gradient = gradient._replace(shape=shape, strides=plane.strides, dtype=call.plan.dtype)
            inner_dim = flow.steps.input.inner_dim.value
            written[slot.name.lower()] = views.view_of(gradient, call.matrices, call.bits, inner_dim=inner_dim)
        return flow._replace(**written)

    def add(self, slot: Slot, plane: sums.Plane, start: int) -> None:
        gradient = self.call.gradients[slot]
        order = sorted(self.call.order, key=lambda dim: gradient.strides[dim])
        self.sums.append(
            Sum(slot, gradient.dtype, sums.operand_terms(plane, gradient.shape, order, self.call.bits), start)
        )

    def planes(self, slots: Sequence[Slot], size: int) -> dict[Slot, int]:
        """Where the plane of each of these slots begins. Nothing may be taken after them."""
        self.first_plane = self.take(len(slots) * size)
        return {slot: self.first_plane + number * size for number, slot in enumerate(sorted(slots))}

    def plan(self, first: "Launch") -> BackwardPlan:
        totals = totals_launches(self.sums, self.call.plan.dtype, self.call.bits, tiles.is_chained(self.call.matrices))
        layout = dict(workspace=self.size, planes=self.first_plane, staged=tuple(self.staged))
        return self.call.plan._replace(first=first, totals=totals, **layout)  # type: ignore[arg-type]


def _summing(flow: Flow, slots: Sequence[Slot]) -> Flow:
    return flow._replace(sums=Constant(sum(1 << slot for slot in slots)))


def _in_channels(call: _Pass) -> BackwardPlan:
    (samples, rows, columns), workspace, lines = call.matrices.sizes, _Workspace(call), call.lines
    flow = workspace.with_modulation(_flow(call, columns, has_statistics=False), call.matrices.shape)
    tile = tiles.channel_tile(_read_by(flow), columns, True)
    chunks = ceil_div(rows, tiles.channel_span(tile, samples * rows, bool(lines)))
    plane = sums.column_plane(call.matrices, chunks, chunks_first=False)
    for slot, start in workspace.planes(lines, plane.size).items():
        workspace.add(slot, plane, start)
    layout = records.ChannelsBackward(rows, columns, fast_divmod(chunks, call.bits), plane.size, _summing(flow, lines))
    x = flow.steps.input
    thread_rows = 1 if x.inner_dim.value else min(x.vector_size.value, tile.vector_size, tile.rows)
    constants = dict(
        FULL=columns % tile.columns == 0,
        STAGES=tile.stages,
        THREAD_ROWS=thread_rows,
        CENTER=call.center,
        **call.arithmetic._asdict(),
    )
    return workspace.plan(tiled(channel_norm_backward_kernel, samples * chunks, layout, call.bits, tile, **constants))


def _in_whole_groups(call: _Pass, flow: Flow, statistics: Statistics, tile: Tile) -> BackwardPlan:
    matrices, workspace, lines = call.matrices, _Workspace(call), call.lines
    (samples, rows, columns), blocks = matrices.sizes, tiles.group_blocks(matrices, tile)
    by_sample = any(steps.varies(call.gradients[slot], matrices.samples) for slot in lines)
    span = tiles.sample_span(matrices, blocks) if lines and not by_sample else 1
    parts = ceil_div(samples, span)
    plane = sums.column_plane(
        matrices if by_sample else matrices._replace(samples=()), 1 if by_sample else parts, chunks_first=False
    )
    is_final = parts == 1 and all(call.gradients[slot].shape[1] == columns for slot in lines)
    for slot, start in workspace.planes([] if is_final else lines, plane.size).items():
        workspace.add(slot, plane, start)
    flow = _summing(workspace.with_modulation(flow, matrices.shape), lines)  # Nothing is staged.
    groups, bits = views.groups_of(matrices), call.bits
    layout = records.WholeBackward(fast_divmod(blocks, bits), groups, rows, samples, span, plane.size, flow, statistics)
    return workspace.plan(
        in_groups(norm_backward_one_pass_kernel, parts * blocks, layout, bits, tile, matrices, call.arithmetic)
    )


def _with_first_pass(call: _Pass, flow: Flow, statistics: Statistics) -> BackwardPlan:
    matrices, workspace, bits, input = call.matrices, _Workspace(call), call.bits, call.sources.input
    (samples, rows, columns), windows, shape, down = matrices.sizes, sums.NO_WINDOWS, matrices.shape, 8
    corrects = call.own and not call.gradients.keys().isdisjoint([Slot.INPUT, Slot.INPUT_BIAS])
    kept = tuple((slot, workspace.take(matrices.total)) for slot in (Slot.SPREAD, Slot.OFFSET) if corrects)
    if call.modulation:
        modulation = [tensor for tensor in call.sources.modulation(matrices) if tensor]
        windows, shape = sums.windows_of(modulation, matrices, flow.steps.input.inner_dim.value, bits)
    if has_edges := not call.modulation and tiles.has_edges(_read_by(flow), matrices, input.dtype.itemsize):
        flow = _realigned(call, flow, input)
    flow, tile = (
        workspace.with_modulation(flow, shape),
        tiles.sum_tile(_read_by(flow), rows, columns, in_windows=bool(windows.firsts)),
    )
    tile = tiles.with_edges(tile, rows) if has_edges else tile
    if windows.firsts:
        rows, pieces = rows // windows.length, min(tile.pieces, power_above(windows.length))
        tile = tile._replace(rows=max(tile.rows, windows.folded.value), pieces=pieces)
        down = 1 if flow.steps.input.inner_dim.value else alignment(8, matrices.shape[matrices.rows[0]])
    grid, programs = tiles.sum_grid(_read_by(flow), tile, samples, rows, columns, bits, windows.length or 0)

    plane, lines = sums.column_plane(matrices, grid.chunks), call.lines
    by_statistic = [slot for slot, _ in kept] or [slot for slot in _GIVEN if slot in call.gradients]
    has_bias = call.own and Slot.INPUT_BIAS in lines
    # A bias that is the same throughout each statistic cancels.
    by_sample = matrices.shared and steps.varies(call.sources.input_bias, matrices.samples)
    cancels = has_bias and call.center and matrices.members == 1 and not by_sample
    if cancels:
        lines.remove(Slot.INPUT_BIAS)
        workspace.add(Slot.INPUT_BIAS, plane._replace(others=()), 0)
        workspace.sums[-1] = workspace.sums[-1]._replace(terms=workspace.sums[-1].terms._replace(length=0))
    slots = [*lines, *by_statistic, *[Slot.PER_SPREAD, Slot.PER_OFFSET] * (has_bias and not cancels)]
    starts, terms = workspace.planes(slots, plane.size), sums.statistic_terms(matrices, grid.chunks, bits)
    for slot in by_statistic:
        dtype = call.plan.dtype if kept else call.gradients[slot].dtype
        loses_nothing = slot is Slot.OFFSET and kept and not call.center  # An RMS norm takes off no mean.
        workspace.sums.append(Sum(slot, dtype, terms._replace(length=0) if loses_nothing else terms, starts[slot]))
    for slot in lines:
        workspace.add(slot, plane, starts[slot])
        if slot is Slot.INPUT_BIAS and has_bias:
            statistic_of = sums.statistic_of_term(matrices, grid.chunks, bits)
            workspace.sums[-1] = workspace.sums[-1]._replace(
                statistic_of=statistic_of, corrections=starts[Slot.PER_SPREAD]
            )
    layout = records.Partials(grid, _summing(flow, slots), statistics, windows, plane.size, matrices.elements)
    constants = dict(STAGES=tile.stages, RELEASES=tiles.is_chained(matrices), **call.arithmetic._asdict())
    first = tiled(norm_backward_partial_kernel, programs, layout, bits, tile, down, **constants)
    return workspace.plan(first)._replace(kept=kept)


def _second_pass(call: _Pass, flow: Flow, statistics: Statistics, reads_residual: bool) -> "Launch":
    matrices, bits, result, arithmetic = call.matrices, call.bits, call.gradients[Slot.INPUT], call.arithmetic
    if reads_residual:
        call, arithmetic = call._replace(grad=call.gradients[Slot.RESIDUAL]), arithmetic._replace(ACT="")
        flow = flow._replace(steps=flow.steps._replace(residual=views.ABSENT), grad=flow.residual)
    flow, (_, rows, columns) = flow._replace(residual=views.ABSENT), matrices.sizes
    if has_edges := tiles.has_edges(
        [flow.input, flow.grad, *steps.tile_views(flow.steps)], matrices, result.dtype.itemsize
    ):
        flow = _realigned(call, flow, result)
    tile = tiles.write_tile([flow.input, flow.grad, *steps.tile_views(flow.steps)], rows, columns, is_heavy=True)
    tile = tiles.with_edges(tile, rows) if has_edges else tile
    grid, programs = tiles.write_grid(flow.input, tile, *matrices.sizes, bits)
    stat_sums = statistics.mean if call.own else views.vector_of(None)
    layout = records.InputGradient(grid, flow, statistics, matrices.elements, stat_sums)
    constants = dict(WAITS=call.own and tiles.is_chained(matrices), FRESH_GRAD=reads_residual, **arithmetic._asdict())
    return tiled(norm_backward_input_kernel, programs, layout, bits, tile, **constants)

"""A norm's forward pass below autograd: which kernels run, and their launches."""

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
    Running,
    check_call,
    check_reaches,
    describe,
    float_bits,
    reaches_of,
    stored,
)
from ._norm_with_torch import check_storages, norm_with_torch, update_running
from ._storage import empty_on
from .geometry import norm_tiles as tiles
from .geometry import norm_views as views
from .geometry.integers import divisor
from .geometry.norm import CHANNEL_KINDS, Matrices
from .geometry.norm_views import Stored
from .kernels import norm_records as records
from .kernels.records import Constant

if HAS_TRITON:
    from .kernels.channel_norm import channel_norm_kernel
    from .kernels.floats import STORED_AS
    from .kernels.launch import Launch
    from .kernels.moments import measure_kernel, merge_kernel
    from .kernels.norm import normalize_kernel, whole_groups_kernel

_NOT_RUNNING = (None, None)


class Reduction(NamedTuple):
    """The launches that measure statistics: one that takes them ``whole``, or else ``measure`` and ``merge``."""

    dtype: torch.dtype
    whole: Any = None
    measure: Any = None
    merge: Any = None
    partials: int = 0

    def run(self, device: int, input: int, *outputs: int) -> None:
        """``outputs`` are the addresses of mean, inv_std, shift and both running statistics, then eps and momentum."""
        if self.whole is not None:
            self.whole[device](0, input, 0, 0, 0, *outputs)
        else:
            partials = empty_on(device, (self.partials,), (1,), self.dtype)
            self.measure[device](address := partials.data_ptr(), input)
            self.merge[device](address, *outputs)


class _Plan(NamedTuple):
    checked: Checked
    reaches: tuple[tuple[int, int], ...]
    total: int
    eps: int
    channels: Any = None
    whole: Any = None
    """Either of these two launches does all the work."""
    write: Any = None
    reduction: Reduction | None = None


def forward(operands: Operands, norm: Norm, keep: bool, running: Running | None = None) -> tuple[Tensor, Tensor | None]:
    """The result, and the table of measured statistics if asked to ``keep`` it. A channel norm has none to keep."""
    input = operands.input
    if not uses_kernels(input):
        return _forward_with_torch(operands, norm, keep, running)
    tensors = (*operands, *(running[:2] if running else _NOT_RUNNING))
    (*sources, mean, spread, shift, running_mean, running_var), key = describe(tensors)
    if (plan := _plan(key, norm)) is None:
        return _forward_with_torch(operands, norm, keep, running)
    check_reaches(tensors, plan.reaches)
    device, table, dtype = input.get_device(), None, plan.checked.sums
    result = empty_on(device, plan.checked.shape, plan.checked.strides, norm.dtype)
    if plan.channels is not None:
        plan.channels[device](result.data_ptr(), *sources, plan.eps)
        return result, None
    if keep or plan.reduction:
        table = empty_on(device, (TABLE_ROWS, plan.total), (plan.total, 1), dtype)
        mean, spread, shift = table_addresses(table, plan.total)
    outputs = (mean, spread, shift, running_mean, running_var, plan.eps, float_bits(running.momentum) if running else 0)
    if plan.whole is not None:
        plan.whole[device](result.data_ptr(), *sources, *outputs)
    else:
        if plan.reduction:
            plan.reduction.run(device, sources[0], *outputs)
        plan.write[device](result.data_ptr(), *sources, mean, spread, shift, plan.eps)
    return result, table if keep else None


def table_addresses(table: Tensor, total: int) -> tuple[int, int, int]:
    address, row = table.data_ptr(), total * table.itemsize
    return address, address + row, address + 2 * row


def table_rows(checked: Checked, input: Stored) -> list[Stored]:
    return [Stored((checked.matrices.total,), (1,), checked.sums, input.device)] * 3


def as_positions(matrices: Matrices) -> Matrices:
    """A channel norm's own kernels take its samples as the rows of one matrix."""
    return matrices._replace(samples=(), rows=matrices.samples)


def arithmetic(norm: Norm, checked: Checked) -> dict[str, Any]:
    """The constants that end the parameters of every kernel with an activation."""
    quick = norm.dtype.itemsize == 2 and checked.sums == torch.float32
    return {"ACT": norm.act or "", "QUICK": quick, "DTYPE": STORED_AS[checked.sums]}


def outputs_of(matrices: Matrices, dtype: torch.dtype, correction: int = 0, *running: Stored | None) -> records.Outputs:
    running_mean, running_var = map(views.vector_of, running or _NOT_RUNNING)
    element = Constant(records.ELEMENTS[dtype])
    return records.Outputs(matrices.total, matrices.count, correction, running_mean, running_var, element)


def reduction_of(
    input: Stored, matrices: Matrices, outputs: records.Outputs, dtype: torch.dtype, bits: int, center: bool = True
) -> Reduction:
    """For an input that is not empty."""
    input, matrices = views.measured_as(input, matrices)
    view, arithmetic_dtype = views.view_of(input, matrices, bits), STORED_AS[dtype]
    if center and (tile := tiles.whole_tile([view], matrices)):
        constants = {"ACT": "", "QUICK": False, "DTYPE": arithmetic_dtype}
        rest = (outputs, views.NO_TAIL, views.affine_of(None, None))
        return Reduction(dtype, _whole_launch(view, matrices, tile, 0, *rest, bits, constants))
    sizes = samples, rows, columns = matrices.size(matrices.samples), matrices.size(matrices.rows), matrices.shape[1]
    tile = tiles.sum_tile([view], rows, columns)
    grid, programs = tiles.sum_grid(view, tile, *sizes, bits)
    plane, terms = samples * grid.chunks * columns, tiles.statistic_terms(matrices, grid.chunks, bits)
    measure = Launch(
        measure_kernel,
        programs,
        records.Measure(grid, view, plane),
        bits,
        warps=tile.warps,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        PIECES=tile.pieces,
        DTYPE=arithmetic_dtype,
    )
    at_once, totals = tiles.terms_tile(terms)
    merge = Launch(
        merge_kernel,
        tiles.ceil_div(terms.totals, totals),
        records.Merge(terms, rows, grid.span, outputs),
        bits,
        warps=8,
        TERMS=at_once,
        TOTALS=totals,
        CENTER=center,
        DTYPE=arithmetic_dtype,
    )
    return Reduction(dtype, None, measure, merge, 3 * plane)


def _forward_with_torch(
    operands: Operands, norm: Norm, keep: bool, running: Running | None
) -> tuple[Tensor, Tensor | None]:
    check_storages(*operands)
    result, table = norm_with_torch(operands, norm, keep or running is not None)
    if running and operands.input.numel():
        update_running(running, table, operands.input.numel() // table.shape[1])
    return result, table if keep else None


@functools.lru_cache(CACHE_SIZE)
def _plan(key: tuple[Any, ...], norm: Norm) -> _Plan | None:
    """None where the input or the result is empty."""
    *described, running_mean, running_var = tensors = stored(key)
    input, weight, bias, prefix, *given = operands = Operands(*described)
    matrices, borders, shape, strides, dtype = checked = check_call(operands, input.strides, norm)
    if 0 in input.shape or 0 in shape:
        return None
    result = Stored(shape, strides, norm.dtype, input.device)
    bits = views.norm_index_bits([*tensors, result], matrices, borders, prefix)
    plan = _Plan(checked, reaches_of(tensors), matrices.total, float_bits(norm.eps))
    written = matrices._replace(shape=shape)
    sizes = written.size(written.samples), written.size(written.rows), shape[1]
    moved = {dim for dim, border in enumerate(borders) if border[:2] != (0, 0)} | ({2} if prefix else set())

    if norm.kind in CHANNEL_KINDS and 1 not in moved and shape[1] <= tiles.MOST_CHANNELS and given[0] is None:
        tail = views.tail_of(result, input, prefix, as_positions(matrices), borders, bits)
        layout = records.Channels(sizes[0], shape[1], tail, views.affine_of(weight, bias, shape[1]))
        return plan._replace(channels=_channels_launch(layout, norm, checked, bits))

    tail = views.tail_of(result, input, prefix, matrices, borders, bits)
    is_variance = given[0] is not None and norm.eps is not None
    if given[0] is None:
        view, center = views.view_of(input, matrices, bits), norm.kind != "channel_rms"
        outputs = outputs_of(matrices, dtype, 0, running_mean, running_var)
        if center and moved.isdisjoint([1, *matrices.samples]) and (tile := tiles.whole_tile([view], matrices)):
            affine = views.affine_of(weight, bias, views.run_of(views.in_whole_groups(view, matrices), matrices))
            rest = (outputs, tail, affine, bits, arithmetic(norm, checked))
            return plan._replace(whole=_whole_launch(view, matrices, tile, sizes[1], *rest))
        plan = plan._replace(reduction=reduction_of(input, matrices, outputs, dtype, bits, center))
        given = table_rows(checked, input)
    tile = tiles.write_tile([tail.result, tail.source], *sizes[1:])
    grid, programs = tiles.write_grid(tail.result, tile, *sizes, bits)
    origins = views.origins_of(matrices, borders, prefix and prefix.shape[2], bits)
    run = 1 if 1 in moved else views.run_of(tail.result, matrices)
    write = Launch(
        normalize_kernel,
        programs,
        records.Apply(
            grid,
            tail,
            origins,
            views.statistics_of(given, is_variance, matrices, bits, run),
            views.affine_of(weight, bias, run),
        ),
        bits,
        warps=tile.warps,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        PIECES=tile.pieces,
        **arithmetic(norm, checked),
    )
    return plan._replace(write=write)


def _whole_launch(
    view: records.View,
    matrices: Matrices,
    tile: records.Tile,
    result_rows: int,
    outputs: records.Outputs,
    tail: records.Tail,
    affine: records.Affine,
    bits: int,
    constants: dict[str, Any],
) -> "Launch":
    members = tiles.power_above(matrices.members)
    blocks = tiles.ceil_div(matrices.groups * members, tile.columns)
    view, result, source, prefix = (views.in_whole_groups(some, matrices) for some in (view, *tail[:3]))
    tail, rows = records.Tail(result, source, prefix, tail.bordered), matrices.size(matrices.rows)
    return Launch(
        whole_groups_kernel,
        matrices.size(matrices.samples) * blocks,
        records.WholeGroups(
            divisor(blocks, bits), views.groups_of(matrices), rows, result_rows, view, outputs, tail, affine
        ),
        bits,
        warps=tile.warps,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        PIECES=tile.pieces,
        MEMBERS=members,
        RESULT_ROWS=tile.rows * tile.pieces,
        **constants,
    )


def _channels_launch(layout: records.Channels, norm: Norm, checked: Checked, bits: int) -> "Launch":
    tile = tiles.channel_tile(layout.tail.result, layout.columns)
    return Launch(
        channel_norm_kernel,
        tiles.ceil_div(layout.rows, tile.rows),
        layout,
        bits,
        warps=tile.warps,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        PIECES=tile.pieces,
        CENTER=norm.kind != "channel_rms",
        **arithmetic(norm, checked),
    )

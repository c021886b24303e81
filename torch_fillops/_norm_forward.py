"""A norm's forward pass below autograd: which kernels run, and their launches."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    check_running,
    describe,
    float_bits,
    reaches_of,
    stored,
)
from ._norm_with_torch import check_storages, norm_with_torch, update_running
from ._storage import empty_on
from .geometry import norm_tiles as tiles
from .geometry import norm_views as views
from .geometry.integers import ceil_div, divisor, power_above
from .geometry.norm import CHANNEL_KINDS, Matrices
from .geometry.norm_views import Stored
from .geometry.pad import Border
from .kernels import norm_records as records
from .kernels.records import Constant

if HAS_TRITON:
    from .kernels.channel_norm import channel_norm_kernel
    from .kernels.floats import STORED_AS
    from .kernels.launch import Launch
    from .kernels.moments import measure_kernel, merge_kernel
    from .kernels.norm import normalize_kernel, whole_groups_kernel

_NOT_RUNNING = (None, None)


class Fused(NamedTuple):
    """The addresses of what only the operator of rewritten models passes."""

    added: Any
    """A number for each channel, which is added to the input first."""
    scales: Any
    """For a group norm whose pad is along dim 2 alone. It has the input's shape, but may split the dims after 2."""
    shifts: Any
    """With the layout of ``scales``."""


_NOT_FUSED = Fused(0, 0, 0)


class Reduction(NamedTuple):
    """The launches that measure statistics: one that takes them ``whole``, or else ``measure`` and ``merge``."""

    dtype: torch.dtype
    whole: Any = None
    measure: Any = None
    merge: Any = None
    partials: int = 0

    def run(self, device: int, input: int, added: int, partials: int, *outputs: int) -> None:
        """``outputs`` are the addresses of mean, inv_std, shift and both running statistics, then eps and momentum."""
        if self.whole is not None:
            self.whole[device](0, input, 0, 0, 0, *outputs)
            return
        self.measure[device](partials, input, added)
        if self.merge is not None:
            self.merge[device](partials, *outputs)

    def run_alone(self, device: int, input: int, *outputs: int) -> None:
        """The same, with room of its own for the partial sums."""
        room = empty_on(device, (self.partials,), (1,), self.dtype) if self.partials else None
        self.run(device, input, 0, 0 if room is None else room.data_ptr(), *outputs)


@dataclass(frozen=True, slots=True)
class Plan:
    """The launches for one layout of the tensors. Either ``channels`` or ``whole`` does all the work, if present."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    """These three describe the result."""
    sums: torch.dtype
    reaches: tuple[tuple[int, int], ...]
    total: int
    eps: int
    channels: Any = None
    whole: Any = None
    write: Any = None
    reduction: Reduction | None = None

    def run(
        self, device: int, addresses: Sequence[int], momentum: float, keep: bool, fused: Fused = _NOT_FUSED
    ) -> tuple[Tensor, Tensor | None]:
        """``addresses`` are those of the operands and then of the running statistics."""
        x, weight, bias, prefix, mean, spread, shift, running_mean, running_var = addresses
        result, table = empty_on(device, self.shape, self.strides, self.dtype), None
        sources = (result.data_ptr(), x, weight, bias, prefix)
        if self.channels is not None:
            self.channels[device](*sources, self.eps, fused.added)
            return result, None
        total, partials, reduction = self.total, 0, self.reduction
        if keep:
            table = empty_on(device, (TABLE_ROWS, total), (total, 1), self.sums)
            mean, spread, shift = table_addresses(table.data_ptr(), total, self.sums)
        if reduction:
            rows = 0 if keep else TABLE_ROWS  # A table that nobody keeps shares the allocation.
            scratch = empty_on(device, (reduction.partials + rows * total,), (1,), self.sums)
            partials = scratch.data_ptr()
            if rows:
                mean, spread, shift = table_addresses(
                    partials + reduction.partials * self.sums.itemsize, total, self.sums
                )
        outputs = (mean, spread, shift, running_mean, running_var, self.eps, running_mean and float_bits(momentum))
        if self.whole is not None:
            self.whole[device](*sources, *outputs)
        else:
            if reduction:
                reduction.run(device, x, fused.added, partials, *outputs)
            self.write[device](*sources, *outputs, partials, *fused)
        return result, table


def prepare(
    operands: Operands, norm: Norm, running: Running | None, fused: Sequence[Tensor | None] = ()
) -> tuple[Plan | None, list[int]]:
    """Check a call on the kernels, and give its plan and addresses. There is no plan where there is nothing to do."""
    tensors = (*operands, *(running[:2] if running else _NOT_RUNNING), *fused)
    addresses, key = describe(tensors)
    if plan := _plan(key, norm):
        check_reaches(tensors, plan.reaches)
    return plan, addresses


def forward(operands: Operands, norm: Norm, keep: bool, running: Running | None = None) -> tuple[Tensor, Tensor | None]:
    """The result, and the table of measured statistics if asked to ``keep`` it. A channel norm has none to keep."""
    input = operands.input
    if uses_kernels(input):
        plan, addresses = prepare(operands, norm, running)
        if plan:
            return plan.run(input.get_device(), addresses, running.momentum if running else 0, keep)
    check_storages(*operands, *(running[:2] if running else ()))
    result, table = norm_with_torch(operands, norm, keep or running is not None)
    if running and input.numel():
        update_running(running, table, input.numel() // table.shape[1])
    return result, table if keep else None


def table_addresses(address: int, total: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """Of the mean, ``inv_std`` and the shift."""
    row = total * dtype.itemsize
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


def tiled(
    kernel: Any, programs: int, layout: Any, bits: int, tile: records.Tile, across: int = 8, **constants: Any
) -> "Launch":
    """The launch of a kernel whose constants begin with the shape of its tile."""
    layout = views.with_lanes(layout, tile.lanes, across)
    shape: dict[str, Any] = {"ROWS": tile.rows, "COLUMNS": tile.columns, "PIECES": tile.pieces}
    return Launch(kernel, programs, layout, bits, warps=tile.warps, **shape, **constants)


def in_groups(
    kernel: Any,
    programs: int,
    layout: Any,
    bits: int,
    tile: records.Tile,
    matrices: Matrices,
    constants: dict[str, Any],
) -> "Launch":
    """The same for a kernel that takes whole groups."""
    shape = {"MEMBERS": power_above(matrices.members), "RESULT_ROWS": tile.written}
    return tiled(kernel, programs, layout, bits, tile, tiles.groups_run(matrices), **shape, **constants)


def outputs_of(matrices: Matrices, dtype: torch.dtype, correction: int = 0, *running: Stored | None) -> records.Outputs:
    running_mean, running_var = map(views.vector_of, running or _NOT_RUNNING)
    element = Constant(records.ELEMENTS[dtype])
    return records.Outputs(matrices.total, matrices.cells, correction, running_mean, running_var, element)


def reduction_of(
    input: Stored,
    matrices: Matrices,
    outputs: records.Outputs,
    dtype: torch.dtype,
    bits: int,
    center: bool = True,
    added: Stored | None = None,
) -> Reduction:
    """For an input that is not empty."""
    input, matrices = views.measured_as(input, matrices, added is not None)
    view, arithmetic_dtype = views.view_of(input, matrices, bits), STORED_AS[dtype]
    if center and not added and (tile := tiles.whole_tile([view], matrices)):
        constants = {"ACT": "", "QUICK": False, "DTYPE": arithmetic_dtype}
        rest = (outputs, views.NO_TAIL, views.affine_of(None, None))
        return Reduction(dtype, _whole_launch(view, matrices, tile, 0, *rest, bits, constants))
    sizes = samples, rows, columns = matrices.size(matrices.samples), matrices.size(matrices.rows), matrices.shape[1]
    tile = tiles.sum_tile([view], rows, columns)
    grid, programs = tiles.sum_grid([view], tile, *sizes, bits)
    plane, terms = samples * grid.chunks * columns, tiles.statistic_terms(matrices, grid.chunks, bits)
    layout = records.Measure(grid, view, plane, views.vector_of(added))
    measure = tiled(measure_kernel, programs, layout, bits, tile, DTYPE=arithmetic_dtype)
    at_once, totals = tiles.terms_tile(terms)
    merge = Launch(
        merge_kernel,
        ceil_div(terms.totals, totals),
        records.Merge(terms, rows, grid.span, outputs),
        bits,
        warps=8,
        TERMS=at_once,
        TOTALS=totals,
        CENTER=center,
        DTYPE=arithmetic_dtype,
    )
    return Reduction(dtype, None, measure, merge, ceil_div(3 * plane, 4) * 4)  # What follows them is aligned.


@functools.lru_cache(CACHE_SIZE)
def _plan(key: tuple[Any, ...], norm: Norm) -> Plan | None:
    """None where the input or the result is empty."""
    tensors, count = stored(key), len(Operands._fields)
    described, (running_mean, running_var, *extras) = tensors[:count], tensors[count:]
    added, scales, _ = extras or (None, None, None)
    input, weight, bias, prefix, *given = operands = Operands(*described)
    matrices, borders, shape, strides, dtype = checked = check_call(operands, input.strides, norm)
    if running_mean:
        check_running([running_mean, running_var], [running_mean.strides, running_var.strides], input)
    if 0 in input.shape or 0 in shape:
        return None
    result = Stored(shape, strides, norm.dtype, input.device)
    bits = views.norm_index_bits([*tensors, result], matrices, borders, prefix)
    plan = Plan(shape, strides, norm.dtype, dtype, reaches_of(tensors), matrices.total, float_bits(norm.eps))
    constants, center = arithmetic(norm, checked), norm.kind != "channel_rms"
    written = matrices._replace(shape=shape)
    sizes = written.size(written.samples), written.size(written.rows), shape[1]
    moved = {dim for dim, border in enumerate(borders) if border[:2] != (0, 0)} | ({2} if prefix else set())

    if norm.kind in CHANNEL_KINDS and 1 not in moved and shape[1] <= tiles.MOST_CHANNELS and given[0] is None:
        tail = views.tail_of(result, input, prefix, as_positions(matrices), borders, bits)
        vectors = views.affine_of(weight, bias, shape[1]), views.vector_of(added, shape[1])
        channels = records.Channels(sizes[0], shape[1], tail, *vectors)
        tile = tiles.channel_tile([tail.result, tail.source], shape[1])
        launch = tiled(
            channel_norm_kernel, ceil_div(sizes[0], tile.rows), channels, bits, tile, CENTER=center, **constants
        )
        return replace(plan, channels=launch)

    tail = views.tail_of(result, input, prefix, matrices, borders, bits)
    is_variance, merge = given[0] is not None and norm.eps is not None, None
    if given[0] is None:
        view = views.view_of(input, matrices, bits)
        outputs = outputs_of(matrices, dtype, 0, running_mean, running_var)
        # Each statistic is written just once. A model does without these two forms, and so compiles fewer kernels.
        in_place = center and moved.isdisjoint([1, *matrices.samples]) and not extras
        if in_place and (whole := tiles.whole_tile([view], matrices)):
            affine = views.affine_of(weight, bias, views.run_of(view, matrices))
            rest = (outputs, tail, affine, bits, constants)
            return replace(plan, whole=_whole_launch(view, matrices, whole, sizes[1], *rest))
        reduction = reduction_of(input, matrices, outputs, dtype, bits, center, added)
        if in_place and reduction.merge is not None and tiles.merges_again(matrices, reduction.merge.layout.terms):
            merge, reduction = reduction.merge.layout, reduction._replace(merge=None)
        plan = replace(plan, reduction=reduction)
        given = table_rows(checked, input)
    tile = tiles.write_tile([tail.result, tail.source, tail.prefix][: 3 if prefix else 2], *sizes[1:])
    tile = tile._replace(pieces=4) if merge else tile
    grid, programs = tiles.write_grid(tail.result, tile, *sizes, bits)
    origins = views.origins_of(matrices, borders, prefix and prefix.shape[2], bits)
    run = 1 if 1 in moved else views.run_of(tail.result, matrices)
    statistics, affine = (
        views.statistics_of(given, is_variance, matrices, bits, run),
        views.affine_of(weight, bias, run),
    )
    modulation = views.ABSENT
    if scales:
        split = matrices._replace(shape=scales.shape, rows=tuple(range(len(scales.shape) - 1, 1, -1)))
        along = [*borders[:3], *[Border(0, 0, None)] * (len(scales.shape) - 3)]
        modulation = views.source_view(scales, prefix, split, along, bits, tail.result.lead.value)
    layout = records.Apply(grid, tail, origins, statistics, affine, merge, views.vector_of(added, run), modulation)
    return replace(
        plan, write=tiled(normalize_kernel, programs, layout, bits, tile, TERMS=16 if merge else 0, **constants)
    )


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
    blocks, rows = tiles.group_blocks(matrices, tile), matrices.size(matrices.rows)
    layout = records.WholeGroups(
        divisor(blocks, bits), views.groups_of(matrices), rows, result_rows, view, outputs, tail, affine
    )
    return in_groups(
        whole_groups_kernel, matrices.size(matrices.samples) * blocks, layout, bits, tile, matrices, constants
    )

"""A norm's forward pass below autograd: which kernels run, and their launches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import empty_on
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.planning import planned
from .._core.storage import check_storages
from ..geometry import norm_tiles as tiles
from ..geometry import norm_views as views
from ..geometry.modes import UNPADDED
from ..geometry.norm import CHANNEL_KINDS
from ..geometry.norm_views import TensorLayout
from ..geometry.pad import Border
from ..kernels.common.records import ceil_div
from ..kernels.norm import records
from .call import TABLE_ROWS, Fused, Norm, Operands, Running, check_call, check_running
from .fallback import norm_fallback, update_running
from .launches import arithmetic_of, as_positions, one_pass_launch, tiled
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
    from ..kernels.common.launch import Launch
    from ..kernels.norm.channel import channel_norm_kernel
    from ..kernels.norm.forward import norm_forward_kernel


_NOT_RUNNING, _NOT_FUSED = (None, None), Fused()


class Plan(NamedTuple):
    """The launches for one layout of the tensors. Either ``channels`` or ``whole`` does all the work, if present."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    """These three describe the result."""
    sums: torch.dtype
    reaches: Reaches
    total: int
    eps: int
    channels: "Launch | None" = None
    whole: "Launch | None" = None
    write: "Launch | None" = None
    reduction: Reduction | None = None

    def run(self, device: int, addresses: Sequence[int], momentum: int, keep: bool) -> tuple[Tensor, Tensor | None]:
        """The result, and the table if asked to ``keep`` it. ``addresses`` are those of the call's ``tensors_of``."""
        shape, strides, dtype, sums, _, total, eps, channels, whole, write, reduction = self
        x, weight, bias, prefix, mean, spread, shift, running_mean, running_var, added, scales, shifts = addresses
        result, table, partials = empty_on(device, shape, strides, dtype), None, 0
        if channels is not None:
            channels[device](result.data_ptr(), x, weight, bias, prefix, eps, added)
            return result, None
        if keep:
            table = empty_on(device, (TABLE_ROWS, total), (total, 1), sums)
            mean, spread, shift = table_addresses(table.data_ptr(), total, sums)
        if reduction:
            rows = 0 if keep else TABLE_ROWS  # A table that nobody keeps shares the allocation.
            scratch = empty_on(device, (reduction.partials + rows * total,), (1,), sums)
            partials = scratch.data_ptr()
            if rows:
                mean, spread, shift = table_addresses(partials + reduction.partials * sums.itemsize, total, sums)
        outputs = (mean, spread, shift, running_mean, running_var, eps, momentum)
        if whole is not None:
            whole[device](result.data_ptr(), x, weight, bias, prefix, *outputs, added)
        if reduction:
            reduction.run(device, x, added, partials, outputs)
        if write is not None:
            write[device](result.data_ptr(), x, weight, bias, prefix, *outputs, partials, added, scales, shifts)
        return result, table


def tensors_of(
    operands: Operands[Tensor], running: Running | None, fused: Fused = _NOT_FUSED
) -> tuple[Tensor | None, ...]:
    """All the tensors of a forward pass, in the order of a plan's key and of its addresses."""
    return *operands, *((running.mean, running.var) if running else _NOT_RUNNING), *fused


def prepare(tensors: Sequence[Tensor | None], norm: Norm, fused: bool = False) -> tuple[Plan | None, list[int]]:
    """Check a call on the kernels, and give its plan and addresses. There is no plan where there is nothing to do."""
    addresses, key = describe(tensors)
    if plan := _plan(key, norm, fused):
        check_reaches(tensors, plan.reaches)
    return plan, addresses


def forward(
    operands: Operands[Tensor], norm: Norm, keep: bool, running: Running | None = None
) -> tuple[Tensor, Tensor | None]:
    """The result, and the table of statistics if asked to ``keep`` it. A channel norm has none to keep."""
    input = operands.input
    if uses_kernels(input):
        plan, addresses = prepare(tensors_of(operands, running), norm)
        if plan:
            return plan.run(input.get_device(), addresses, momentum_bits(running), keep)
    check_storages(*tensors_of(operands, running))
    result, table = norm_fallback(operands, norm, keep or running is not None)
    if running:
        update_running(running, table, input)
    return result, table if keep else None


def momentum_bits(running: Running | None) -> int:
    return float_bits(running and running.momentum)


@planned
def _plan(key: Key, norm: Norm, fused: bool) -> Plan | None:
    """Check a call and choose its launches. There are none where the input or the result is empty."""
    input, weight, bias, prefix, *given, running_mean, running_var, added, scales, _ = tensors = layouts_in(key)
    assert input is not None
    operands = Operands(input, weight, bias, prefix, *given)
    matrices, borders, shape, strides, dtype = checked = check_call(operands, input.strides, norm)
    if running_mean and running_var:
        check_running([running_mean, running_var], [running_mean.strides, running_var.strides], input)
    if 0 in input.shape or 0 in shape:
        return None
    if fused and added is None:  # Its address is 0. So both norms of a block share their compiled kernels.
        added = TensorLayout(input.shape[1:2], (1,), (bias or input).dtype, input.device)
    result = TensorLayout(shape, strides, norm.dtype, input.device)
    bits = views.norm_index_bits([*tensors, result], matrices, borders, prefix)
    plan = Plan(shape, strides, norm.dtype, dtype, reaches_of(tensors), matrices.total, float_bits(norm.eps))
    arithmetic, center = arithmetic_of(norm, checked), norm.kind != "channel_rms"
    written = matrices._replace(shape=shape)
    sizes = written.size(written.samples), written.size(written.rows), shape[1]
    moved = {dim for dim, border in enumerate(borders) if border.lower or border.upper} | ({2} if prefix else set())

    if norm.kind in CHANNEL_KINDS and 1 not in moved and shape[1] <= tiles.MOST_CHANNELS and given[0] is None:
        epilogue = views.epilogue_of(result, input, prefix, as_positions(matrices), borders, bits)
        vectors = views.affine_of(weight, bias, shape[1]), views.vector_of(added, shape[1])
        channels = records.Channels(sizes[0], shape[1], epilogue, *vectors)
        tile = tiles.channel_tile([epilogue.result, epilogue.source], shape[1])
        launch = tiled(
            channel_norm_kernel,
            ceil_div(sizes[0], tile.rows),
            channels,
            bits,
            tile,
            CENTER=center,
            **arithmetic._asdict(),
        )
        return plan._replace(channels=launch)

    epilogue = views.epilogue_of(result, input, prefix, matrices, borders, bits)
    is_variance, merge = given[0] is not None and norm.eps is not None, None
    if given[0] is None:
        view = views.view_of(input, matrices, bits)
        outputs = outputs_of(matrices, dtype, running_mean=running_mean, running_var=running_var)
        # The next two forms need each statistic to appear once in the result. `_fused_norm` takes them only where they
        # save host time, so that a model compiles fewer kernels.
        is_once = center and moved.isdisjoint([1, *matrices.samples]) and (not fused or tiles.is_small(matrices))
        if is_once and not scales and (whole := tiles.whole_tile([view], matrices)):
            run = views.run_of(view, matrices)
            vectors = views.affine_of(weight, bias, run), views.vector_of(added, run)
            rest = (outputs, epilogue, *vectors, bits, arithmetic)
            return plan._replace(whole=one_pass_launch(view, matrices, whole, sizes[1], *rest))
        reduction = reduction_of(input, matrices, outputs, dtype, bits, center, added)
        if is_once and reduction.merge_layout and tiles.merges_again(matrices, reduction.merge_layout.terms):
            merge, reduction = reduction.merge_layout, reduction._replace(merge=None)
        plan = plan._replace(reduction=reduction)
        given = [*table_rows(checked, input)]
    tile = tiles.write_tile([epilogue.result, epilogue.source, epilogue.prefix][: 3 if prefix else 2], *sizes[1:])
    tile = tile._replace(pieces=4) if merge else tile
    grid, programs = tiles.write_grid(epilogue.result, tile, *sizes, bits)
    origins = views.origins_of(matrices, borders, prefix and prefix.shape[2], bits)
    run = 1 if 1 in moved else views.run_of(epilogue.result, matrices)
    statistics, affine = (
        views.statistics_of(given, is_variance, matrices, bits, run),
        views.affine_of(weight, bias, run),
    )
    modulation = views.ABSENT
    if scales:
        split = matrices._replace(shape=scales.shape, rows=tuple(range(len(scales.shape) - 1, 1, -1)))
        along = [*borders[:3], *[Border(0, 0, UNPADDED)] * (len(scales.shape) - 3)]
        modulation = views.source_view(scales, prefix, split, along, bits, epilogue.result.inner_dim.value)
    layout = records.Apply(grid, epilogue, origins, statistics, affine, merge, views.vector_of(added, run), modulation)
    return plan._replace(
        write=tiled(
            norm_forward_kernel, programs, layout, bits, tile, TERMS=16 if merge else 0, **arithmetic._asdict()
        ),
    )

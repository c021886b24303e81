"""The backward kernels of all but the channel norms. Of the forward pass they need only its operands and statistics.

A first pass makes the sums that ``gradients.py`` describes, and writes every gradient that needs none of them. Where
the statistics are the input's own, its gradient takes a second pass.
"""

import triton
import triton.language as tl

from ..common.chain import release_next, wait_for_previous
from ..common.floats import over
from ..common.indexing import divide, offset_of
from .backward_records import Flow, InputGradient, Partials, WholeBackward, Windows
from .gradients import (
    ACT_ARG,
    INPUT_BIAS,
    OFFSET,
    PER_OFFSET,
    PER_SPREAD,
    SPREAD,
    WEIGHT,
    by_column,
    column_gradient,
    correction,
    gradient_of_sum,
    load_flow,
    planes_before,
    store_modulation_gradients,
    store_partial,
)
from .records import Addresses, View
from .rereads import Place
from .stats import load_statistics, statistic_of
from .steps import Tiles, line_of, load_modulation, load_modulation_at, modulated
from .tiles import (
    Bounds,
    Span,
    add_edges,
    bounds_from,
    cut_edges,
    load_vector,
    rows_from,
    share_of,
    store_tile,
    store_vector,
    sum_members,
    whole_groups,
)

Loaded = tuple[Place, Bounds, Tiles, Tiles]
"""A tile's place, its bounds, what ``load_flow`` gives for it, and its modulation."""


@triton.jit
def _load_rows(
    at: Addresses,
    grad: tl.tensor,
    flow: Flow,
    place: "Place",
    bounds: "Bounds",
    DTYPE: tl.constexpr,
) -> "Loaded":
    loaded = load_flow(at, grad, flow, place, DTYPE)
    return place, bounds, loaded, load_modulation(at, flow.steps, place[0], bounds, place[1], place[2], DTYPE)


@triton.jit
def _add_tile(
    sums: "Tiles",
    into: Addresses,
    grad: tl.tensor,
    flow: Flow,
    tile: "Loaded",
    line: "Tiles",
    IN_WINDOW: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
) -> "Tiles":
    """Add a tile to the sums, and write its gradients. ``IN_WINDOW``, the modulation is left to the caller."""
    place, bounds, loaded, modulation = tile
    centred = loaded[0] - line[0]
    d, of_arg = gradient_of_sum(grad, flow, place, bounds, loaded, centred, line, modulation, ACT, QUICK)
    if flow.residual.dtype_code != 0:
        store_tile(into.residual, flow.residual, place[0], place[1], place[2], d)
    if flow.input.dtype_code != 0 and not flow.own:
        store_tile(into.input, flow.input, place[0], place[1], place[2], modulated(d, flow.steps, modulation) * line[1])
    if not IN_WINDOW:
        store_modulation_gradients(into, flow, place, d, d * centred, line, 1)
        d = modulated(d, flow.steps, modulation)
    distances = sums[2] + tl.where(loaded[1], centred, 0.0) if flow.own and flow.sums >> INPUT_BIAS & 1 else sums[2]
    return sums[0] + d, sums[1] + d * centred, distances, sums[3] + of_arg if flow.sums >> ACT_ARG & 1 else sums[3]


@triton.jit
def _sum_rows(
    into: Addresses,
    at: Addresses,
    grad: tl.tensor,
    flow: Flow,
    sample: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    columns: "Span",
    line: "Tiles",
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
) -> "Tiles":
    """The first pass over some rows. Each of the sums is a tile, whose rows are still to be added."""
    zeros = tl.full((ROWS, columns[0].shape[1]), 0, line[0].dtype)
    sums = (zeros, zeros, zeros, zeros)
    for step in tl.range(first, end, ROWS * PIECES, num_stages=STAGES):
        tiles = ()  # type: tuple
        for p in tl.static_range(PIECES):
            top = tl.cast(step, first.dtype) + p * ROWS
            place = (sample, rows_from(top, end, ROWS), columns)
            tiles = tiles + (_load_rows(at, grad, flow, place, bounds_from(top, end, ROWS), zeros.dtype),)
        for p in tl.static_range(PIECES):
            sums = _add_tile(sums, into, grad, flow, tiles[p], line, False, ACT, QUICK)
    return sums


@triton.jit
def _sum_windows(
    into: Addresses,
    at: Addresses,
    grad: tl.tensor,
    flow: Flow,
    windows: Windows,
    sample: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    columns: "Span",
    line: "Tiles",
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
) -> "Tiles":
    """The same, window by window. A thread sums its own windows, so the modulation's gradients need no workspace."""
    zeros = tl.full((ROWS, columns[0].shape[1]), 0, line[0].dtype)
    sums = (zeros, zeros, zeros, zeros)
    while first < end:
        rows, live = rows_from(first, end, ROWS)
        rows = offset_of(rows, windows.firsts)
        lowest, highest = offset_of(first, windows.firsts), offset_of(first + ROWS - 1, windows.firsts)
        modulation = load_modulation_at(at, flow.steps, sample, (rows, live), columns, zeros.dtype)
        inner = (zeros, zeros, sums[2], sums[3])
        for taken in tl.range(0, windows.length, PIECES, num_stages=STAGES):
            tiles, done = (), tl.cast(taken, first.dtype)  # type: tuple, tl.tensor
            for p in tl.static_range(PIECES):
                step = offset_of(done + p, windows.steps)
                place = (sample, (rows + step, live & (done + p < windows.length)), columns)
                loaded = load_flow(at, grad, flow, place, zeros.dtype)
                tiles = tiles + ((place, (lowest + step, highest + step), loaded, modulation),)
            for p in tl.static_range(PIECES):
                inner = _add_tile(inner, into, grad, flow, tiles[p], line, True, ACT, QUICK)
        whole = rows_from(first // windows.folded, end // windows.folded, ROWS // windows.folded)
        store_modulation_gradients(into, flow, (sample, whole, columns), inner[0], inner[1], line, windows.folded)
        of_d, of_products = modulated(inner[0], flow.steps, modulation), modulated(inner[1], flow.steps, modulation)
        sums = (sums[0] + of_d, sums[1] + of_products, inner[2], inner[3])
        first += ROWS
    return sums


@triton.jit
def _second_pass(
    into: Addresses,
    grad: tl.tensor,
    flow: Flow,
    tile: "Loaded",
    line: "Tiles",
    lost: "Tiles",
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
) -> None:
    """Write a tile of the input's gradient. ``lost`` is what ``correction`` gives."""
    place, bounds, loaded, modulation = tile
    centred = loaded[0] - line[0]
    d, _ = gradient_of_sum(grad, flow, place, bounds, loaded, centred, line, modulation, ACT, QUICK)
    e = modulated(d, flow.steps, modulation)
    gradient = e * line[1] - (centred * lost[0] + lost[1]) if flow.own else e * line[1]
    store_tile(into.input, flow.input, place[0], place[1], place[2], gradient)


@triton.jit
def _store_line(address: tl.tensor, operand: View, columns: "Span", gradient: tl.tensor) -> None:
    store_vector(address, operand.dtype_code, columns, gradient)


@triton.jit
def norm_backward_partial_kernel(
    into: Addresses,
    at: Addresses,
    grad: tl.tensor,
    eps: tl.tensor,
    partials: tl.tensor,
    layout: Partials,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    RELEASES: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program makes the first pass over a block of columns in a chunk of rows."""
    release_next(RELEASES)
    program = tl.program_id(0).to(INDEX)
    sample, chunk, stop, columns, slots = share_of(program, layout.grid, COLUMNS)
    first, end, edges = cut_edges(at.input, layout.flow.steps.input, program, layout.grid, chunk, stop)
    if layout.grid.edge != 0:
        at_edges = _load_rows(at, grad, layout.flow, (sample, edges, columns), (chunk, stop - 1), DTYPE)
    found = load_statistics(at, eps, layout.statistics, sample, columns, DTYPE)
    line = line_of(at, layout.flow.steps, found, sample, columns)
    if len(layout.windows.firsts) == 0:
        tiles = _sum_rows(
            into, at, grad, layout.flow, sample, first, end, columns, line, ROWS, PIECES, STAGES, ACT, QUICK
        )
    else:
        tiles = _sum_windows(
            into,
            at,
            grad,
            layout.flow,
            layout.windows,
            sample,
            first,
            end,
            columns,
            line,
            ROWS,
            PIECES,
            STAGES,
            ACT,
            QUICK,
        )
    if layout.grid.edge != 0:
        zeros = tl.full(edges[0].shape, 0, DTYPE)
        more = _add_tile((zeros, zeros, zeros, zeros), into, grad, layout.flow, at_edges, line, False, ACT, QUICK)
        joined = ()  # type: tuple
        for s in tl.static_range(len(tiles)):
            joined = joined + (add_edges(tiles[s], more[s]),)
        tiles = joined
    sums = by_column(tiles, layout.flow)
    for slot in tl.static_range(WEIGHT, PER_OFFSET + 1):
        if layout.flow.sums >> slot & 1:
            if slot == PER_SPREAD:
                rows = (stop - chunk) * (1 if len(layout.windows.firsts) == 0 else layout.windows.length)
                part = over(found[1] * (sums[2] * found[1] + rows * found[2]), layout.elements, False)
            elif slot == PER_OFFSET:
                part = over(found[1] * rows, layout.elements, False)
            else:
                part = column_gradient(sums, found, line, slot, layout.flow.own, layout.statistics.is_variance)
            store_partial(partials, layout.plane, planes_before(layout.flow.sums, slot), (slots, columns[1]), part)


@triton.jit
def norm_backward_input_kernel(
    into: Addresses,
    at: Addresses,
    grad: tl.tensor,
    eps: tl.tensor,
    layout: InputGradient,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    WAITS: tl.constexpr,
    FRESH_GRAD: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes a block of columns in a chunk of rows, last first. It may write over ``grad``.

    ``FRESH_GRAD`` says that the first pass has written ``grad``, so that no load may come before the wait.
    """
    wait_for_previous(WAITS and FRESH_GRAD)
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    sample, chunk, stop, columns, _ = share_of(program, layout.grid, COLUMNS)
    first, end, edges = cut_edges(into.input, layout.flow.input, program, layout.grid, chunk, stop)
    if layout.grid.edge != 0:
        at_edges = _load_rows(at, grad, layout.flow, (sample, edges, columns), (chunk, stop - 1), DTYPE)
    for p in tl.static_range(PIECES):
        top = first + p * ROWS
        tile = _load_rows(
            at, grad, layout.flow, (sample, rows_from(top, end, ROWS), columns), bounds_from(top, end, ROWS), DTYPE
        )
        if p == 0:
            wait_for_previous(WAITS and not FRESH_GRAD)
            found = load_statistics(at, eps, layout.statistics, sample, columns, DTYPE)
            line = line_of(at, layout.flow.steps, found, sample, columns)
            statistic = statistic_of(layout.statistics, sample, columns)
            of_spread = load_vector(into.spread, layout.stat_sums, statistic, 0, DTYPE)
            of_offset = load_vector(into.offset, layout.stat_sums, statistic, 0, DTYPE)
            lost = correction(found, of_spread, of_offset, layout.elements, QUICK) if layout.flow.own else found
        _second_pass(into, grad, layout.flow, tile, line, lost, ACT, QUICK)
    if layout.grid.edge != 0:
        _second_pass(into, grad, layout.flow, at_edges, line, lost, ACT, QUICK)


@triton.jit
def norm_backward_one_pass_kernel(
    into: Addresses,
    at: Addresses,
    grad: tl.tensor,
    eps: tl.tensor,
    partials: tl.tensor,
    layout: WholeBackward,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    MEMBERS: tl.constexpr,
    RESULT_ROWS: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program does both passes for a few groups, in one sample after another.

    Its sums go to ``partials``. If that is 0, it has all the samples, and they are the gradients themselves.
    """
    part, block = divide(tl.program_id(0).to(INDEX), layout.blocks)
    columns, _ = whole_groups(block, layout.groups, COLUMNS, MEMBERS)
    first, end, sample = tl.cast(0, INDEX), layout.rows, part * layout.span
    totals = ()  # type: tuple
    for _slot in tl.static_range(WEIGHT, ACT_ARG + 1):
        totals = totals + (tl.full((1, COLUMNS), 0, DTYPE),)
    while sample < tl.minimum((part + 1) * layout.span, layout.samples):
        found = load_statistics(at, eps, layout.statistics, sample, columns, DTYPE)
        line = line_of(at, layout.flow.steps, found, sample, columns)
        tiles = _sum_rows(into, at, grad, layout.flow, sample, first, end, columns, line, ROWS, PIECES, 1, ACT, QUICK)
        sums = by_column(tiles, layout.flow)
        if layout.flow.own:
            of_spread = sum_members(column_gradient(sums, found, line, SPREAD, True, False), MEMBERS)
            of_offset = sum_members(column_gradient(sums, found, line, OFFSET, True, False), MEMBERS)
            lost = correction(found, of_spread, of_offset, (first + end) * layout.groups.members, QUICK)
        if layout.flow.own and layout.flow.input.dtype_code != 0:
            tl.debug_barrier()  # It may write over `grad`, which other warps may still be summing.
            top = first
            while top < end:
                place = (sample, rows_from(top, end, RESULT_ROWS), columns)
                tile = _load_rows(at, grad, layout.flow, place, bounds_from(top, end, RESULT_ROWS), DTYPE)
                _second_pass(into, grad, layout.flow, tile, line, lost, ACT, QUICK)
                top += RESULT_ROWS
        added = ()  # type: tuple
        for slot in tl.static_range(WEIGHT, ACT_ARG + 1):
            total = totals[slot - WEIGHT]
            if layout.flow.sums >> slot & 1:
                total += column_gradient(sums, found, line, slot, layout.flow.own, False)
                if slot == INPUT_BIAS and layout.flow.own:
                    total -= sums[2] * lost[0] + end * lost[1]
            added = added + (total,)
        totals = added
        sample += 1
    for slot in tl.static_range(WEIGHT, ACT_ARG + 1):
        if layout.flow.sums >> slot & 1:
            if partials != 0:
                slots = (part * layout.groups.groups * layout.groups.members + columns[0], columns[1])
                store_partial(
                    partials, layout.plane, planes_before(layout.flow.sums, slot), slots, totals[slot - WEIGHT]
                )
            else:
                _store_line(into[slot], layout.flow.steps[slot], columns, totals[slot - WEIGHT])

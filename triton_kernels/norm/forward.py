"""The pass that writes a norm's result: a pad's gather with the fused steps in the middle."""

import triton
import triton.language as tl

from ..common.chain import wait_for_previous
from ..common.indexing import divide, locate
from .records import Addresses, Apply, Origins, WholeGroups
from .stats import centred_sums, conclude, load_statistics, merge, record, statistic_of
from .steps import line_of, load_sources, write_steps
from .tiles import Span, bounds_from, cut_edges, load_line, rows_from, share_of, whole_groups


@triton.jit
def _source_columns(origins: Origins, sample: tl.tensor, columns: "Span") -> "tuple[tl.tensor, Span]":
    """The sample and the columns of the input that those of the result show."""
    sample, has_sample = locate(sample, origins.samples)
    column, has_column = locate(columns[0], origins.columns)
    return sample + origins.first_sample, (column + origins.first_column, columns[1] & has_column & has_sample)


@triton.jit
def norm_forward_kernel(
    result: tl.tensor,
    at: Addresses,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    partials: tl.tensor,
    layout: Apply,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    TERMS: tl.constexpr,
    WAITS: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes a block of columns in a chunk of rows.

    Programs run from the end, where the pass before has left the input in the cache. With ``TERMS``, each merges the
    partial sums that it needs, which saves a small input a launch.
    """
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    sample, chunk, end, columns, _ = share_of(program, layout.grid, COLUMNS)
    first, end, edges = cut_edges(result, layout.epilogue.result, program, layout.grid, chunk, end)
    if layout.grid.edge != 0:
        at_edges = load_sources(at, layout.steps, layout.epilogue, sample, (chunk, end), edges, columns, DTYPE)
    for p in tl.static_range(PIECES):
        rows, bounds = rows_from(first + p * ROWS, end, ROWS), bounds_from(first + p * ROWS, end, ROWS)
        sources = load_sources(at, layout.steps, layout.epilogue, sample, bounds, rows, columns, DTYPE)
        if p == 0:  # These wait for the cache while the first tile is on its way from memory.
            wait_for_previous(WAITS)
            origin, channels = _source_columns(layout.origins, sample, columns)
            if TERMS == 0:
                found = load_statistics(at, eps, layout.statistics, origin, channels, DTYPE)
            else:
                statistic = statistic_of(layout.statistics, origin, channels)
                found = merge(partials, layout.merge, statistic, eps, TERMS, True, DTYPE)
                addresses = (at.mean, at.spread, at.offset, running_mean, running_var)
                record(addresses, momentum, layout.merge.outputs, (statistic[0], statistic[1] & (chunk == 0)), found)
            line = line_of(at, layout.steps, found, sample, columns)
        centred = sources[0][0] - line[0]
        write_steps(
            result, at, layout.steps, layout.epilogue, sample, rows, columns, centred, line, sources, ACT, QUICK
        )
    if layout.grid.edge != 0:
        centred = at_edges[0][0] - line[0]
        write_steps(
            result, at, layout.steps, layout.epilogue, sample, edges, columns, centred, line, at_edges, ACT, QUICK
        )


@triton.jit
def norm_one_pass_kernel(
    result: tl.tensor,
    at: Addresses,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    layout: WholeGroups,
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
    """One program computes a few statistics, then reads their elements again from the cache to write any result."""
    sample, block = divide(tl.program_id(0).to(INDEX), layout.blocks)
    columns, group = whole_groups(block, layout.groups, COLUMNS, MEMBERS)
    first, added = tl.cast(0, INDEX), load_line(at.input_bias, layout.steps.input_bias, sample, columns, 0, DTYPE)
    moments = centred_sums(
        at.input,
        layout.input,
        sample,
        first,
        layout.rows,
        columns,
        layout.groups.members,
        added if layout.steps.input_bias.dtype_code != 0 else None,
        None,
        ROWS,
        PIECES,
        1,
        MEMBERS,
        DTYPE,
    )
    found = conclude(moments, layout.outputs, eps, DTYPE, QUICK)
    statistic = (sample * layout.groups.groups + group[0], group[1])
    record((at.mean, at.spread, at.offset, running_mean, running_var), momentum, layout.outputs, statistic, found)
    if layout.epilogue.result.dtype_code != 0:
        line = line_of(at, layout.steps, found, sample, columns)
        tl.debug_barrier()  # The result may be the input, which other warps may still be summing.
        while first < layout.result_rows:
            rows = rows_from(first, layout.result_rows, RESULT_ROWS)
            bounds = bounds_from(first, layout.result_rows, RESULT_ROWS)
            sources = load_sources(at, layout.steps, layout.epilogue, sample, bounds, rows, columns, DTYPE)
            centred = sources[0][0] - line[0]
            write_steps(
                result, at, layout.steps, layout.epilogue, sample, rows, columns, centred, line, sources, ACT, QUICK
            )
            first += RESULT_ROWS

"""The pass that writes a norm's result: a pad's gather with arithmetic in the middle."""

import triton
import triton.language as tl

from ..common.floats import multiply_add
from ..common.indexing import divide, locate
from .activations import activate
from .records import Affine, Apply, Origins, WholeGroups
from .stats import centred_sums, conclude, load_statistics, merge, record, statistic_of
from .tiles import (
    Span,
    load_added,
    load_sources,
    load_tile,
    load_vector,
    rows_from,
    share_of,
    store_result,
    whole_groups,
)


@triton.jit
def coefficients(
    found: "tuple[tl.tensor, ...]", weight: tl.tensor, bias: tl.tensor, affine: Affine, channels: "Span"
) -> "tuple[tl.tensor, ...]":
    """``(mean, scale, offset)`` for ``(x - mean) * scale + offset``, and the weight. ``found`` are the statistics."""
    weight = load_vector(weight, affine.weight, channels, 1, found[0].dtype)
    bias = load_vector(bias, affine.bias, channels, 0, found[0].dtype)
    return found[0], found[1] * weight, found[2] * weight + bias, weight


@triton.jit
def _normalized(x: tl.tensor, line: "tuple[tl.tensor, ...]") -> tl.tensor:
    return multiply_add(x - line[0], line[1], line[2])


@triton.jit
def _source_channels(origins: Origins, sample: tl.tensor, columns: "Span") -> "tuple[tl.tensor, Span]":
    """The sample and the channels of the input that those of the result show."""
    sample, has_sample = locate(sample, origins.samples)
    channel, has_channel = locate(columns[0], origins.channels)
    return sample + origins.first_sample, (channel + origins.first_channel, columns[1] & has_channel & has_sample)


@triton.jit
def norm_forward_kernel(
    result: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    prefix: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    shift: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    partials: tl.tensor,
    added: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    layout: Apply,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    TERMS: tl.constexpr,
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
    sample, first, end, columns, _ = share_of(program, layout.grid, COLUMNS)
    for p in tl.static_range(PIECES):
        rows = rows_from(first + p * ROWS, end, ROWS)
        x, inside, border = load_sources(input, prefix, layout.epilogue, sample, first + p * ROWS, rows, columns)
        if p == 0:  # These wait for the cache while the first tile is on its way from memory.
            origin, channels = _source_channels(layout.origins, sample, columns)
            if TERMS == 0:
                found = load_statistics((mean, spread, shift), eps, layout.statistics, origin, channels, DTYPE)
            else:
                at = statistic_of(layout.statistics, origin, channels)
                found = merge(partials, layout.merge, at, eps, TERMS, True, DTYPE)
                addresses = (mean, spread, shift, running_mean, running_var)
                record(addresses, momentum, layout.merge.outputs, (at[0], at[1] & (first == 0)), found)
            line = coefficients(found, weight, bias, layout.affine, channels)
            if layout.added.dtype_code != 0:
                line = (line[0] - load_added(added, layout.added, channels, DTYPE), line[1], line[2])
        z = _normalized(x, line)
        if layout.modulation.dtype_code != 0:
            scale = load_tile(scales, layout.modulation, sample, rows, columns)[0]
            z = z * scale + load_tile(shifts, layout.modulation, sample, rows, columns)[0]
        store_result(result, layout.epilogue, sample, rows, columns, activate(z, ACT, QUICK), inside, border)


@triton.jit
def norm_one_pass_kernel(
    result: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    prefix: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    shift: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    added: tl.tensor,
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
    first, members = tl.cast(0, INDEX), layout.groups.members
    if layout.added.dtype_code != 0:
        offsets = load_added(added, layout.added, columns, DTYPE)
    else:
        offsets = None
    moments = centred_sums(
        input, layout.input, sample, first, layout.rows, columns, members, offsets, ROWS, PIECES, MEMBERS, DTYPE
    )
    found = conclude(moments, layout.outputs, eps, DTYPE, QUICK)
    at = (sample * layout.groups.groups + group[0], group[1])
    record((mean, inv_std, shift, running_mean, running_var), momentum, layout.outputs, at, found)
    if layout.epilogue.result.dtype_code != 0:
        line = coefficients(found, weight, bias, layout.affine, columns)
        if layout.added.dtype_code != 0:
            line = (line[0] - offsets, line[1], line[2])
        while first < layout.result_rows:
            rows = rows_from(first, layout.result_rows, RESULT_ROWS)
            x, inside, border = load_sources(input, prefix, layout.epilogue, sample, first, rows, columns)
            z = activate(_normalized(x, line), ACT, QUICK)
            store_result(result, layout.epilogue, sample, rows, columns, z, inside, border)
            first += RESULT_ROWS

"""The reduction behind every statistic: centred sums over chunks of rows, merged in a fixed order.

A program sums ``x - pivot`` and its square, where the pivot is the mean of the first elements that it reads. So a large
mean cancels nothing, and the loop takes three operations an element.
"""

import triton
import triton.language as tl

from ..common.chain import release_next, wait_for_previous
from ..common.floats import from_bits, inverse_root, over, scratch
from ..common.indexing import divide, offset_of
from .records import Addresses, Merge, Outputs, PartialStats, Statistics, Terms, Vector, View
from .tiles import (
    Span,
    add_edges,
    columns_from,
    cut_edges,
    load_line,
    load_tile,
    load_vector,
    rows_from,
    share_of,
    store_vector,
    sum_members,
    sum_rows,
)


@triton.jit
def _load_pieces(
    input: tl.tensor,
    view: View,
    sample: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    columns: "Span",
    TILE: tl.constexpr,
) -> "tuple[tuple[tl.tensor, tl.tensor], ...]":
    pieces = ()  # type: tuple
    for p in tl.static_range(TILE[1]):
        pieces = pieces + (load_tile(input, view, sample, rows_from(first + p * TILE[0], end, TILE[0]), columns),)
    return pieces


@triton.jit
def _accumulate(
    sums: tl.tensor, squares: tl.tensor, pieces: "tuple[tuple[tl.tensor, tl.tensor], ...]", pivot: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    for p in tl.static_range(len(pieces)):
        centred = tl.where(pieces[p][1], pieces[p][0].to(pivot.dtype) - pivot, 0.0)
        sums += centred
        squares += centred * centred
    return sums, squares


@triton.jit
def centred_sums(
    input: tl.tensor,
    view: View,
    sample: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    columns: "Span",
    members: tl.tensor,
    added: tl.tensor | None,
    edges: "Span | None",
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    MEMBERS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the group of each column: a pivot, and the sums of ``x - pivot`` and of its square over these rows.

    Any ``added`` is a number for each column, which counts as part of ``x``. Any ``edges`` are further rows.
    """
    TILE: tl.constexpr = (ROWS, PIECES)
    head = _load_pieces(input, view, sample, first, end, columns, TILE)
    zeros = tl.full(head[0][0].shape, 0, DTYPE)
    total = zeros
    for p in tl.static_range(PIECES):
        total += head[p][0].to(DTYPE)
    if edges is not None:
        edge = load_tile(input, view, sample, edges, columns)
    total, rows = tl.sum(total, 0, keep_dims=True), tl.minimum(end - first, ROWS * PIECES)
    if edges is not None:
        # Only scalars pass between the two tiles. Otherwise Triton may lay out the rows as it does the edges.
        total, rows = total + tl.sum(edge[0].to(DTYPE)), rows + tl.sum(edges[1].to(rows.dtype))
    if added is not None:
        total += rows * added
    pivot = over(sum_members(total, MEMBERS), rows * members, True)
    centre = pivot
    if added is not None:
        centre -= added
    sums, squares = _accumulate(zeros, zeros, head, centre)
    for top in tl.range(first + ROWS * PIECES, end, ROWS * PIECES, num_stages=STAGES):
        pieces = _load_pieces(input, view, sample, tl.cast(top, first.dtype), end, columns, TILE)
        sums, squares = _accumulate(sums, squares, pieces, centre)
    if edges is not None:
        centred = tl.where(edge[1], edge[0].to(DTYPE) - tl.sum(centre), 0.0)
        sums, squares = add_edges(sums, centred), add_edges(squares, centred * centred)
    sums, squares = sum_rows(sums, view), sum_rows(squares, view)
    return pivot.to(sums.dtype), sum_members(sums, MEMBERS), sum_members(squares, MEMBERS)


@triton.jit
def conclude(
    moments: "tuple[tl.tensor, ...]", outputs: Outputs, eps: tl.tensor, DTYPE: tl.constexpr, QUICK: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """``(mean, inv_std, offset, variance)`` in ``DTYPE``, from a pivot and the two sums around it."""
    pivot, sums, squares = moments
    distance = over(sums, outputs.elements, QUICK)
    squares -= sums * distance
    variance = over(tl.where(squares < 0, 0.0, squares), outputs.elements - outputs.correction, QUICK)
    inv_std = inverse_root(variance + from_bits(eps, variance.dtype), QUICK)
    mean = (pivot + distance).to(DTYPE)
    offset = (mean.to(pivot.dtype) - pivot - distance) * inv_std
    return mean, inv_std.to(DTYPE), offset.to(DTYPE), variance.to(DTYPE)


@triton.jit
def _blend(address: tl.tensor, running: Vector, at: "Span", new: tl.tensor, momentum: tl.tensor) -> None:
    old, momentum = load_vector(address, running, at, 0, new.dtype), from_bits(momentum, tl.float64)
    blend = (1 - momentum).to(new.dtype) * old + momentum.to(new.dtype) * new
    store_vector(address, running.dtype_code, (at[0] * running.stride, at[1]), blend)


@triton.jit
def record(
    addresses: "tuple[tl.tensor, ...]",
    momentum: tl.tensor,
    outputs: Outputs,
    at: "Span",
    found: "tuple[tl.tensor, ...]",
) -> None:
    """Write what ``conclude`` found to the addresses that are not 0. The variances follow the offsets."""
    mean, inv_std, offset, running_mean, running_var = addresses
    if mean != 0:
        store_vector(mean, outputs.dtype_code, at, found[0])
        store_vector(inv_std, outputs.dtype_code, at, found[1])
    if offset != 0:
        store_vector(offset, outputs.dtype_code, at, found[2])
        store_vector(offset, outputs.dtype_code, (at[0] + outputs.total, at[1]), found[3])
    if outputs.running_mean.dtype_code != 0:
        _blend(running_mean, outputs.running_mean, at, found[0], momentum)
        _blend(running_var, outputs.running_var, at, found[3] + over(found[3], outputs.elements - 1, True), momentum)


@triton.jit
def statistic_of(statistics: Statistics, sample: tl.tensor, columns: "Span") -> "Span":
    return sample * statistics.groups + offset_of(columns[0], statistics.group_of), columns[1]


@triton.jit
def load_statistics(
    at: Addresses, eps: tl.tensor, statistics: Statistics, sample: tl.tensor, columns: "Span", DTYPE: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """``(mean, inv_std, offset)`` for each column, without any offset that is absent. No norm gives 0 and 1."""
    statistic = statistic_of(statistics, sample, columns)
    mean = load_vector(at.mean, statistics.mean, statistic, 0, DTYPE)
    spread = load_vector(at.spread, statistics.spread, statistic, 1, DTYPE)
    if statistics.is_variance:
        takes_eps = columns[1] & (spread != 1) if statistics.spares_ones else columns[1]
        spread = inverse_root(tl.where(takes_eps, spread + from_bits(eps, DTYPE), 1.0), False)
    if statistics.offset.dtype_code == 0:
        return mean, spread
    else:
        return mean, spread, load_vector(at.offset, statistics.offset, statistic, 0, DTYPE)


@triton.jit
def terms_from(first: tl.tensor, terms: Terms, totals: "Span", TERMS: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """A tile with a column for each total: its terms, their offsets among the partials, and which exist."""
    term, live = rows_from(first, terms.length, TERMS)
    return term, offset_of(totals[0], terms.firsts) + offset_of(term, terms.steps), live & totals[1]


@triton.jit
def merge(
    partials: tl.tensor,
    layout: Merge,
    totals: "Span",
    eps: tl.tensor,
    TERMS: tl.constexpr,
    CENTER: tl.constexpr,
    DTYPE: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """``conclude`` for statistics that were summed in chunks. It moves their sums to one pivot, in fp64."""
    partials, terms = scratch(partials, DTYPE), layout.terms
    pivot = tl.load(partials + offset_of(totals[0], terms.firsts), totals[1] & CENTER, 0).to(tl.float64)
    sums, first = tl.full((TERMS, totals[0].shape[1]), 0, tl.float64), tl.cast(0, totals[0].dtype)
    squares = sums
    while first < terms.length:
        term, slots, live = terms_from(first, terms, totals, TERMS)
        _, chunk = divide(term, terms.steps[0].size)
        count = tl.where(live, tl.minimum(layout.rows - chunk * layout.span, layout.span), 0).to(tl.float64)
        distance = tl.load(partials + slots, live, 0).to(tl.float64) - pivot
        own = tl.load(partials + (slots + terms.plane), live, 0).to(tl.float64)
        squares += tl.load(partials + (slots + terms.plane + terms.plane), live, 0).to(tl.float64)
        squares += distance * (2 * own + count * distance)
        sums += (own + count * distance) * CENTER
        first += TERMS
    moments = (pivot, tl.sum(sums, 0, keep_dims=True), tl.sum(squares, 0, keep_dims=True))
    return conclude(moments, layout.outputs, eps, DTYPE, False)


@triton.jit
def norm_stats_partial_kernel(
    partials: tl.tensor,
    input: tl.tensor,
    input_bias: tl.tensor,
    layout: PartialStats,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    RELEASES: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program sums a block of columns in a chunk of rows."""
    release_next(RELEASES)
    program = tl.program_id(0).to(INDEX)
    sample, first, end, columns, slots = share_of(program, layout.grid, COLUMNS)
    first, end, edges = cut_edges(input, layout.input, program, layout.grid, first, end)
    added = load_line(input_bias, layout.input_bias, sample, columns, 0, DTYPE)
    moments = centred_sums(
        input,
        layout.input,
        sample,
        first,
        end,
        columns,
        1,
        added if layout.input_bias.dtype_code != 0 else None,
        edges if layout.grid.edge != 0 else None,
        ROWS,
        PIECES,
        STAGES,
        1,
        DTYPE,
    )
    for m in tl.static_range(3):
        tl.store(scratch(partials, DTYPE) + slots, moments[m].to(DTYPE), columns[1])
        slots += layout.plane


@triton.jit
def norm_stats_merge_kernel(
    partials: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    offset: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    layout: Merge,
    TERMS: tl.constexpr,
    TOTALS: tl.constexpr,
    CENTER: tl.constexpr,
    WAITS: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program finishes ``TOTALS`` statistics."""
    release_next(WAITS)
    wait_for_previous(WAITS)
    totals = columns_from(tl.program_id(0).to(INDEX) * TOTALS, layout.terms.totals, TOTALS)
    found = merge(partials, layout, totals, eps, TERMS, CENTER, DTYPE)
    record((mean, inv_std, offset, running_mean, running_var), momentum, layout.outputs, totals, found)

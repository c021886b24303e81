"""Norms over the channels of each position. A program holds whole rows in registers, so it reads them once.

A row lies in several pieces. Three of 64 columns hold 192 channels, where one tile would leave a quarter empty.
"""

import triton
import triton.language as tl

from ..common.floats import from_bits, inverse_root, over
from ..common.indexing import divide
from .backward_records import ChannelsBackward
from .gradients import (
    ACT_ARG,
    INPUT_BIAS,
    WEIGHT,
    by_column,
    column_gradient,
    gradient_of_sum,
    load_flow,
    planes_before,
    store_modulation_gradients,
    store_partial,
)
from .records import Addresses, Channels, Steps
from .steps import (
    Tiles,
    line_of,
    load_modulation,
    load_sources,
    modulated,
    no_statistics,
    prefix_in,
    write_steps,
)
from .tiles import (
    Span,
    bounds_from,
    columns_from,
    fold_rows,
    load_line,
    load_prefix,
    rows_from,
    store_tile,
    store_words,
)


@triton.jit
def _columns_of(
    count: tl.tensor, COLUMNS: tl.constexpr, PIECES: tl.constexpr, FULL: tl.constexpr, INDEX: tl.constexpr
) -> "tuple[Span, ...]":
    """Those of each piece. Only the last needs a mask, and not even that if the pieces are ``FULL``.

    The others get a comparison that always holds. Triton would fold a constant away, and the hints on it too.
    """
    columns = ()  # type: tuple
    for p in tl.static_range(PIECES):
        span = columns_from(tl.cast(p * COLUMNS, INDEX), count, COLUMNS)
        columns = columns + ((span[0], span[0] >= 0 if FULL or p < PIECES - 1 else span[1]),)
    return columns


@triton.jit
def _row_means(pieces: "Tiles", count: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    total = pieces[0]
    for p in tl.static_range(1, len(pieces)):
        total += pieces[p]
    return over(tl.sum(total, 1, keep_dims=True), count, QUICK)


@triton.jit
def _whiten(
    pieces: "Tiles", last: "Span", count: tl.tensor, eps: tl.tensor, CENTER: tl.constexpr, QUICK: tl.constexpr
) -> "tuple[Tiles, tl.tensor]":
    """The normalised pieces, with zeros beyond ``count`` columns, and ``inv_std``. ``last`` are the last's columns."""
    for _ in tl.static_range(CENTER * (1 if QUICK else 2)):  # A second round takes out the rounding of the mean.
        mean, centred = _row_means(pieces, count, QUICK), ()  # type: tl.tensor, tuple
        for p in tl.static_range(len(pieces) - 1):
            centred = centred + (pieces[p] - mean,)
        pieces = centred + (tl.where(last[1], pieces[len(pieces) - 1] - mean, 0.0),)
    squares = ()  # type: tuple
    for p in tl.static_range(len(pieces)):
        squares = squares + (pieces[p] * pieces[p],)
    inv_std = inverse_root(_row_means(squares, count, QUICK) + eps, QUICK)
    normalised = ()  # type: tuple
    for p in tl.static_range(len(pieces)):
        normalised = normalised + (pieces[p] * inv_std,)
    return normalised, inv_std


@triton.jit
def _biased(x: tl.tensor, at: Addresses, steps: Steps, sample: tl.tensor, columns: "Span") -> tl.tensor:
    if steps.input_bias.dtype_code != 0:
        x += load_line(at.input_bias, steps.input_bias, sample, columns, 0, x.dtype)
    return x


@triton.jit
def channel_norm_kernel(
    result: tl.tensor,
    at: Addresses,
    eps: tl.tensor,
    layout: Channels,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    FULL: tl.constexpr,
    CENTER: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes ``ROWS`` positions of the result."""
    sample, chunk = divide(tl.program_id(0).to(INDEX), layout.chunks)
    rows, bounds = rows_from(chunk * ROWS, layout.rows, ROWS), bounds_from(chunk * ROWS, layout.rows, ROWS)
    columns = _columns_of(layout.columns, COLUMNS, PIECES, FULL, INDEX)
    if prefix_in(layout.epilogue, bounds)[1] if isinstance(layout.epilogue.prefix_rows, tl.tensor) else False:
        borders = ()  # type: tuple
        for p in tl.static_range(PIECES):
            borders = borders + (load_prefix(at.prefix, layout.epilogue.prefix, sample, rows, columns[p]),)
        for p in tl.static_range(PIECES):
            store_words(result, layout.epilogue.result, sample, rows, columns[p], borders[p])
    else:
        pieces, sources = (), ()  # type: tuple, tuple
        for p in tl.static_range(PIECES):
            sources = sources + (
                load_sources(at, layout.steps, layout.epilogue, sample, bounds, rows, columns[p], DTYPE),
            )
            pieces = pieces + (_biased(sources[p][0][0], at, layout.steps, sample, columns[p]),)
        pieces, _ = _whiten(pieces, columns[PIECES - 1], layout.columns, from_bits(eps, DTYPE), CENTER, QUICK)
        for p in tl.static_range(PIECES):
            line = line_of(at, layout.steps, no_statistics(columns[p], DTYPE), sample, columns[p])
            write_steps(
                result,
                at,
                layout.steps,
                layout.epilogue,
                sample,
                rows,
                columns[p],
                pieces[p],
                line,
                sources[p],
                ACT,
                QUICK,
            )


@triton.jit
def channel_norm_backward_kernel(
    into: Addresses,
    at: Addresses,
    grad: tl.tensor,
    eps: tl.tensor,
    partials: tl.tensor,
    layout: ChannelsBackward,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    FULL: tl.constexpr,
    STAGES: tl.constexpr,
    THREAD_ROWS: tl.constexpr,
    CENTER: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program takes every so many tiles of positions, and recomputes their statistics.

    Programs that run together so read neighbouring tiles, which in a contiguous input share their cache lines.
    The third of its sums is that of the input's gradient, which is the gradient of the input's bias. A thread
    first adds the ``THREAD_ROWS`` rows that it holds, so that its running sums take fewer registers.
    """
    program = tl.program_id(0).to(INDEX)
    sample, chunk = divide(program, layout.chunks)
    end = layout.rows
    zeros = tl.full((ROWS // THREAD_ROWS, COLUMNS), 0, DTYPE)
    columns = _columns_of(layout.columns, COLUMNS, PIECES, FULL, INDEX)
    lines, sums = (), ()  # type: tuple, tuple
    for p in tl.static_range(PIECES):
        lines = lines + (line_of(at, layout.flow.steps, no_statistics(columns[p], DTYPE), sample, columns[p]),)
        sums = sums + ((zeros, zeros, zeros, zeros),)
    for top in tl.range(chunk * ROWS, end, tl.cast(layout.chunks.value, INDEX) * ROWS, num_stages=STAGES):
        rows, bounds = rows_from(tl.cast(top, INDEX), end, ROWS), bounds_from(tl.cast(top, INDEX), end, ROWS)
        pieces, loaded, modulations = (), (), ()  # type: tuple, tuple, tuple
        for p in tl.static_range(PIECES):
            loaded = loaded + (load_flow(at, grad, layout.flow, (sample, rows, columns[p]), DTYPE),)
            modulations = modulations + (
                load_modulation(at, layout.flow.steps, sample, bounds, rows, columns[p], DTYPE),
            )
            pieces = pieces + (_biased(loaded[p][0], at, layout.flow.steps, sample, columns[p]),)
        # With an eps of 0, rows that do not exist would add NaN to the sums.
        safe_eps = tl.where(rows[1], from_bits(eps, DTYPE), 1.0)
        pieces, inv_std = _whiten(pieces, columns[PIECES - 1], layout.columns, safe_eps, CENTER, QUICK)
        weighted, products, terms = (), (), ()  # type: tuple, tuple, tuple
        for p in tl.static_range(PIECES):
            place = (sample, rows, columns[p])
            d, of_arg = gradient_of_sum(
                grad, layout.flow, place, bounds, loaded[p], pieces[p], lines[p], modulations[p], ACT, QUICK
            )
            if layout.flow.residual.dtype_code != 0:
                store_tile(into.residual, layout.flow.residual, sample, rows, columns[p], d)
            store_modulation_gradients(into, layout.flow, place, d, d * pieces[p], lines[p], 1)
            e = modulated(d, layout.flow.steps, modulations[p])
            weighted, products = weighted + (e * lines[p][1],), products + (e * lines[p][1] * pieces[p],)
            terms = terms + ((fold_rows(e, THREAD_ROWS), fold_rows(e * pieces[p], THREAD_ROWS), of_arg),)
        if CENTER:  # One reduction across the threads serves both.
            both = ()  # type: tuple
            for p in tl.static_range(PIECES):
                both = both + (tl.join(weighted[p], products[p]),)
            level, slope = tl.split(_row_means(both, layout.columns, QUICK))
        else:
            level, slope = 0.0, _row_means(products, layout.columns, QUICK)
        added = ()  # type: tuple
        for p in tl.static_range(PIECES):
            gradient = (weighted[p] - level - pieces[p] * slope) * inv_std
            if layout.flow.input.dtype_code != 0:
                store_tile(into.input, layout.flow.input, sample, rows, columns[p], gradient)
            of_bias, of_arg = sums[p][2], sums[p][3]
            if layout.flow.sums >> INPUT_BIAS & 1:
                of_bias += fold_rows(gradient, THREAD_ROWS)
            if layout.flow.sums >> ACT_ARG & 1:
                of_arg += fold_rows(terms[p][2], THREAD_ROWS)
            added = added + ((sums[p][0] + terms[p][0], sums[p][1] + terms[p][1], of_bias, of_arg),)
        if layout.flow.sums != 0:
            sums = added
    for p in tl.static_range(PIECES if layout.flow.sums != 0 else 0):
        totals, found = by_column(sums[p], layout.flow), no_statistics(columns[p], DTYPE)
        slots = (program * layout.columns + columns[p][0], columns[p][1])
        for slot in tl.static_range(WEIGHT, ACT_ARG + 1):
            if layout.flow.sums >> slot & 1:
                part = totals[2] if slot == INPUT_BIAS else column_gradient(totals, found, lines[p], slot, True, False)
                store_partial(partials, layout.plane, planes_before(layout.flow.sums, slot), slots, part)

"""A channel norm in tiles too tall for the registers, for a result whose channels begin inside a sector.

Neighbouring programs each write part of the sector between them, which is slow, so they must meet seldom. A program
reads its rows twice, the second time from the cache.
"""

import triton
import triton.language as tl

from ..common.floats import from_bits, inverse_root, over
from ..common.indexing import divide
from .channel import biased
from .records import Addresses, Channels
from .steps import line_of, load_sources, no_statistics, prefix_in, write_steps
from .tiles import Span, bounds_from, columns_from, load_prefix, load_tile, rows_from, store_words


@triton.jit
def _columns_at(
    first: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr, PIECES: tl.constexpr, FULL: tl.constexpr
) -> "tuple[Span, ...]":
    columns = ()  # type: tuple
    for p in tl.static_range(PIECES):
        span = columns_from(first + p * COLUMNS, count, COLUMNS)
        columns = columns + ((span[0], tl.arange(0, COLUMNS)[None, :] >= 0 if FULL else span[1]),)
    return columns


@triton.jit
def channel_norm_tall_kernel(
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
    if prefix_in(layout.epilogue, bounds)[1] if isinstance(layout.epilogue.prefix_rows, tl.tensor) else False:
        for first in range(0, layout.columns, COLUMNS * PIECES):
            columns, borders = _columns_at(tl.cast(first, INDEX), layout.columns, COLUMNS, PIECES, FULL), ()  # type: tuple, tuple
            for p in tl.static_range(PIECES):
                borders = borders + (load_prefix(at.prefix, layout.epilogue.prefix, sample, rows, columns[p]),)
            for p in tl.static_range(PIECES):
                store_words(result, layout.epilogue.result, sample, rows, columns[p], borders[p])
    else:
        sums = tl.full((ROWS, COLUMNS), 0, DTYPE)
        squares, pivot = sums, tl.full((ROWS, COLUMNS), 0, DTYPE)
        if CENTER:
            zeroth = (tl.full((1, COLUMNS), 0, INDEX), tl.arange(0, COLUMNS)[None, :] >= 0)
            pivot = biased(
                load_tile(at.input, layout.steps.input, sample, rows, zeroth)[0].to(DTYPE),
                at,
                layout.steps,
                sample,
                zeroth,
            )
        for first in range(0, layout.columns, COLUMNS * PIECES):
            columns, pieces = _columns_at(tl.cast(first, INDEX), layout.columns, COLUMNS, PIECES, FULL), ()  # type: tuple, tuple
            for p in tl.static_range(PIECES):
                pieces = pieces + (load_tile(at.input, layout.steps.input, sample, rows, columns[p])[0].to(DTYPE),)
            for p in tl.static_range(PIECES):
                centred = tl.where(columns[p][1], biased(pieces[p], at, layout.steps, sample, columns[p]) - pivot, 0.0)
                sums, squares = sums + centred, squares + centred * centred
        mean = over(tl.sum(sums, 1, keep_dims=True), layout.columns, QUICK) if CENTER else 0.0
        variance = over(tl.sum(squares, 1, keep_dims=True), layout.columns, QUICK) - mean * mean
        inv_std, centre = (
            inverse_root(tl.where(variance < 0, 0.0, variance) + from_bits(eps, DTYPE), QUICK),
            pivot + mean,
        )
        last = (layout.columns - 1) // (COLUMNS * PIECES) * (COLUMNS * PIECES)
        for done in range(0, layout.columns, COLUMNS * PIECES):
            columns, sources = _columns_at(tl.cast(last - done, INDEX), layout.columns, COLUMNS, PIECES, FULL), ()  # type: tuple, tuple
            for p in tl.static_range(PIECES):
                sources = sources + (
                    load_sources(at, layout.steps, layout.epilogue, sample, bounds, rows, columns[p], DTYPE),
                )
            for p in tl.static_range(PIECES):
                line = line_of(at, layout.steps, no_statistics(columns[p], DTYPE), sample, columns[p])
                x = (biased(sources[p][0][0], at, layout.steps, sample, columns[p]) - centre) * inv_std
                write_steps(
                    result, at, layout.steps, layout.epilogue, sample, rows, columns[p], x, line, sources[p], ACT, QUICK
                )

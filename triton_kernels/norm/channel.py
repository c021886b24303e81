"""Norms over the channels of each position. A program holds whole rows in registers, so it reads them once.

A row lies in several pieces. Three of 64 columns hold 192 channels, where one tile would leave a quarter empty.
"""

import triton
import triton.language as tl

from ..common.floats import from_bits, inverse_root, over, scratch
from .activations import activate, before_activation
from .records import Channels, ChannelsBackward
from .tiles import (
    columns_from,
    load_added,
    load_sources,
    load_tile,
    load_vector,
    rows_from,
    store_result,
    store_tile,
    sum_rows,
)

Pieces = tuple[tl.tensor, ...]


@triton.jit
def _row_means(pieces: "Pieces", count: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    total = pieces[0]
    for p in tl.static_range(1, len(pieces)):
        total += pieces[p]
    return over(tl.sum(total, 1, keep_dims=True), count, QUICK)


@triton.jit
def _whiten(
    pieces: "Pieces", count: tl.tensor, eps: tl.tensor, CENTER: tl.constexpr, QUICK: tl.constexpr
) -> "tuple[Pieces, tl.tensor]":
    """The normalised pieces, with zeros beyond ``count`` columns, and ``inv_std``."""
    COLUMNS: tl.constexpr = pieces[0].shape[1]
    for _ in tl.static_range(CENTER * (1 if QUICK else 2)):  # A second round takes out the rounding of the mean.
        mean, centred = _row_means(pieces, count, QUICK), ()  # type: tl.tensor, tuple
        for p in tl.static_range(len(pieces) - 1):
            centred = centred + (pieces[p] - mean,)
        live = columns_from((len(pieces) - 1) * COLUMNS, count, COLUMNS)[1]
        pieces = centred + (tl.where(live, pieces[len(pieces) - 1] - mean, 0.0),)
    squares = ()  # type: tuple
    for p in tl.static_range(len(pieces)):
        squares = squares + (pieces[p] * pieces[p],)
    inv_std = inverse_root(_row_means(squares, count, QUICK) + eps, QUICK)
    normalised = ()  # type: tuple
    for p in tl.static_range(len(pieces)):
        normalised = normalised + (pieces[p] * inv_std,)
    return normalised, inv_std


@triton.jit
def _sum_own_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Add the ``ROWS`` neighbouring rows that a thread holds, so that its running sums take fewer registers."""
    return tile if ROWS == 1 else tl.sum(tile.reshape(tile.shape[0] // ROWS, ROWS, tile.shape[1]), 1)


@triton.jit
def channel_norm_kernel(
    result: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    prefix: tl.tensor,
    eps: tl.tensor,
    added: tl.tensor,
    layout: Channels,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    CENTER: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes ``ROWS`` positions of the result."""
    zero, first = tl.cast(0, INDEX), tl.program_id(0).to(INDEX) * ROWS
    rows = rows_from(first, layout.rows, ROWS)
    pieces, others = (), ()  # type: tuple, tuple
    for p in tl.static_range(PIECES):
        columns = columns_from(zero + p * COLUMNS, layout.columns, COLUMNS)
        x, inside, border = load_sources(input, prefix, layout.epilogue, zero, first, rows, columns)
        if layout.added.dtype_code != 0:
            x += load_added(added, layout.added, columns, DTYPE)
        pieces, others = pieces + (x,), others + ((columns, inside, border),)
    pieces, _ = _whiten(pieces, layout.columns, from_bits(eps, DTYPE), CENTER, QUICK)
    for p in tl.static_range(PIECES):
        columns, inside, border = others[p]
        z = pieces[p] * load_vector(weight, layout.affine.weight, columns, 1, DTYPE)
        z += load_vector(bias, layout.affine.bias, columns, 0, DTYPE)
        store_result(result, layout.epilogue, zero, rows, columns, activate(z, ACT, QUICK), inside, border)


@triton.jit
def channel_norm_backward_kernel(
    result: tl.tensor,
    partials: tl.tensor,
    input: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    layout: ChannelsBackward,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    SUMMED: tl.constexpr,
    THREAD_ROWS: tl.constexpr,
    CENTER: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program takes a span of positions, and recomputes their statistics.

    If ``SUMMED``, it also writes its partial sums for the gradients of weight and bias.
    """
    program, zero = tl.program_id(0).to(INDEX), tl.cast(0, INDEX)
    first = program * layout.span
    end = first + tl.minimum(layout.rows - first, layout.span)
    zeros = tl.full((ROWS // THREAD_ROWS, COLUMNS), 0, DTYPE)
    columns, affine, sums = (), (), ()  # type: tuple, tuple, tuple
    for p in tl.static_range(PIECES):
        columns = columns + (columns_from(zero + p * COLUMNS, layout.columns, COLUMNS),)
        scale = load_vector(weight, layout.flow.affine.weight, columns[p], 1, DTYPE)
        affine = affine + ((scale, load_vector(bias, layout.flow.affine.bias, columns[p], 0, DTYPE)),)
        sums = sums + ((zeros, zeros),)
    while first < end:
        rows = rows_from(first, end, ROWS)
        pieces, grads = (), ()  # type: tuple, tuple
        for p in tl.static_range(PIECES):
            pieces = pieces + (load_tile(input, layout.flow.input, zero, rows, columns[p])[0],)
            grads = grads + (load_tile(grad, layout.flow.grad, zero, rows, columns[p])[0],)
        # With an eps of 0, rows that do not exist would add NaN to the sums.
        pieces, inv_std = _whiten(pieces, layout.columns, tl.where(rows[1], from_bits(eps, DTYPE), 1.0), CENTER, QUICK)
        weighted, products, added = (), (), ()  # type: tuple, tuple, tuple
        for p in tl.static_range(PIECES):
            d = before_activation(grads[p], pieces[p] * affine[p][0] + affine[p][1], ACT, QUICK)
            weighted, products = weighted + (d * affine[p][0],), products + (d * affine[p][0] * pieces[p],)
            added = added + (
                (sums[p][0] + _sum_own_rows(d, THREAD_ROWS), sums[p][1] + _sum_own_rows(d * pieces[p], THREAD_ROWS)),
            )
        level = _row_means(weighted, layout.columns, QUICK) if CENTER else 0.0
        slope = _row_means(products, layout.columns, QUICK)
        for p in tl.static_range(PIECES if layout.flow.result.dtype_code != 0 else 0):
            store_tile(
                result, layout.flow.result, zero, rows, columns[p], (weighted[p] - level - pieces[p] * slope) * inv_std
            )
        if SUMMED:
            sums = added
        first += ROWS
    for p in tl.static_range(PIECES if SUMMED else 0):
        slots = scratch(partials, DTYPE) + (program * layout.columns + columns[p][0])
        tl.store(slots, sum_rows(sums[p][0], layout.flow.input).to(DTYPE), columns[p][1])
        tl.store(slots + layout.plane, sum_rows(sums[p][1], layout.flow.input).to(DTYPE), columns[p][1])

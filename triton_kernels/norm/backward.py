"""A norm's gradients. Nothing of the forward pass is kept but its input and statistics.

With ``n`` the normalised input and ``d`` the gradient before the activation, each column needs the sums of ``d`` and of
``d * n``. Summed over the samples, these are the gradients of bias and weight. Weighted and summed over a statistic,
they are its ``stat_sums``. With ``a`` and ``b`` the means that those give, the input's gradient is
``inv_std * (weight * d - a - n * b)``.
"""

import triton
import triton.language as tl

from ..common.floats import over, scratch
from ..common.indexing import divide, offset_of
from .activations import before_activation
from .forward import coefficients
from .records import Backward, Flow, Terms, Totals, WholeBackward
from .stats import load_statistics, terms_from
from .tiles import (
    Span,
    columns_from,
    load_tile,
    load_vector,
    rows_from,
    share_of,
    store_tile,
    store_vector,
    sum_members,
    sum_rows,
    whole_groups,
)


@triton.jit
def _load_both(
    addresses: "tuple[tl.tensor, ...]", flow: Flow, sample: tl.tensor, rows: "Span", columns: "Span"
) -> "tuple[tl.tensor, ...]":
    x, _ = load_tile(addresses[0], flow.input, sample, rows, columns)
    return x, load_tile(addresses[1], flow.grad, sample, rows, columns)[0]


@triton.jit
def _centre(
    loaded: "tuple[tl.tensor, ...]", line: "tuple[tl.tensor, ...]", ACT: tl.constexpr, QUICK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """``x - mean`` and ``d``."""
    centred = loaded[0] - line[0]
    return centred, before_activation(loaded[1], centred * line[1] + line[2], ACT, QUICK)


@triton.jit
def _sum_chunk(
    addresses: "tuple[tl.tensor, ...]",
    flow: Flow,
    sample: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    columns: "Span",
    line: "tuple[tl.tensor, ...]",
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each column, the sums of ``d`` and of ``d * (x - mean)``."""
    sums = tl.full((ROWS, columns[0].shape[1]), 0, line[0].dtype)
    products = sums
    while first < end:
        pieces = ()  # type: tuple
        for p in tl.static_range(PIECES):
            pieces = pieces + (_load_both(addresses, flow, sample, rows_from(first + p * ROWS, end, ROWS), columns),)
        for p in tl.static_range(PIECES):
            centred, d = _centre(pieces[p], line, ACT, QUICK)
            sums += d
            products += d * centred
        first += ROWS * PIECES
    return sum_rows(sums, flow.input).to(sums.dtype), sum_rows(products, flow.input).to(sums.dtype)


@triton.jit
def _correction(
    found: "tuple[tl.tensor, ...]", sums: tl.tensor, products: tl.tensor, count: tl.tensor, QUICK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From a statistic's weighted sums to what its elements lose: ``(x - mean) * slope + level``."""
    sums, products = over(sums, count, QUICK), over(products, count, QUICK)
    return found[1] * products * found[1], found[1] * (sums + found[2] * products)


@triton.jit
def norm_backward_partial_kernel(
    partials: tl.tensor,
    input: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
    layout: Backward,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    SCALED: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program sums a block of columns in a chunk of rows. Unless ``SCALED``, ``n`` is just ``x - mean``."""
    sample, first, end, columns, slots = share_of(tl.program_id(0).to(INDEX), layout.grid, COLUMNS)
    found = load_statistics((mean, spread, shift), eps, layout.statistics, sample, columns, DTYPE)
    line = coefficients(found, weight, bias, layout.flow.affine, columns)
    sums, products = _sum_chunk((input, grad), layout.flow, sample, first, end, columns, line, ROWS, PIECES, ACT, QUICK)
    if SCALED:
        products = products * found[1] + sums * found[2]
    tl.store(scratch(partials, DTYPE) + slots, sums, columns[1])
    tl.store(scratch(partials, DTYPE) + (slots + layout.plane), products, columns[1])


@triton.jit
def _add_terms(
    partials: tl.tensor,
    terms: Terms,
    totals: "Span",
    weight: tl.tensor,
    layout: Totals,
    TERMS: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    sums, first = tl.full((TERMS, totals[0].shape[1]), 0, tl.float64), tl.cast(0, totals[0].dtype)
    products = sums
    while first < terms.length:
        _, slots, live = terms_from(first, terms, totals, TERMS)
        factor = (
            load_vector(weight, layout.affine.weight, (offset_of(slots, layout.channel_of), live), 1, tl.float64)
            if WEIGHTED
            else 1
        )
        sums += tl.load(partials + slots, live, 0).to(tl.float64) * factor
        products += tl.load(partials + (slots + terms.plane), live, 0).to(tl.float64) * factor
        first += TERMS
    return tl.sum(sums, 0, keep_dims=True), tl.sum(products, 0, keep_dims=True)


@triton.jit
def norm_backward_merge_kernel(
    partials: tl.tensor,
    weight: tl.tensor,
    stat_sums: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    layout: Totals,
    TERMS: tl.constexpr,
    TOTALS: tl.constexpr,
    CHANNEL_TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CENTER: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program adds the partial sums of some statistics, or those of some channels, in fp64."""
    program, partials = tl.program_id(0).to(INDEX), scratch(partials, DTYPE)
    if program < layout.programs:
        at = columns_from(program * TOTALS, layout.statistics.totals, TOTALS)
        corrected = _add_terms(partials, layout.statistics, at, weight, layout, TERMS, True)
        tl.store(scratch(stat_sums, DTYPE) + at[0], (corrected[0] * CENTER).to(DTYPE), at[1])
        tl.store(scratch(stat_sums, DTYPE) + (at[0] + layout.statistics.totals), corrected[1].to(DTYPE), at[1])
    else:
        channels = columns_from((program - layout.programs) * CHANNELS, layout.channels.totals, CHANNELS)
        added = _add_terms(partials, layout.channels, channels, weight, layout, CHANNEL_TERMS, False)
        if layout.affine.bias.dtype_code != 0:
            store_vector(bias_grad, layout.affine.bias.dtype_code, channels, added[0])
        if layout.affine.weight.dtype_code != 0:
            store_vector(weight_grad, layout.affine.weight.dtype_code, channels, added[1])


@triton.jit
def norm_backward_input_kernel(
    result: tl.tensor,
    stat_sums: tl.tensor,
    input: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
    layout: Backward,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes a block of columns in a chunk of rows, last first. ``result`` may be ``grad`` itself."""
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    sample, first, end, columns, _ = share_of(program, layout.grid, COLUMNS)
    for p in tl.static_range(PIECES):
        rows = rows_from(first + p * ROWS, end, ROWS)
        loaded = _load_both((input, grad), layout.flow, sample, rows, columns)
        if p == 0:
            found = load_statistics((mean, spread, shift), eps, layout.statistics, sample, columns, DTYPE)
            line = coefficients(found, weight, bias, layout.flow.affine, columns)
            sums = load_vector(stat_sums, layout.stat_sums, (found[3], columns[1]), 0, DTYPE)
            products = load_vector(stat_sums, layout.stat_sums, (found[3] + layout.total, columns[1]), 0, DTYPE)
            slope, level = _correction(found, sums, products, layout.elements, QUICK)
        centred, d = _centre(loaded, line, ACT, QUICK)
        gradient = d * line[1] - (centred * slope + level) if layout.stat_sums.dtype_code != 0 else d * line[1]
        store_tile(result, layout.flow.result, sample, rows, columns, gradient)


@triton.jit
def norm_backward_one_pass_kernel(
    result: tl.tensor,
    partials: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    input: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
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

    Its sums for weight and bias go to ``partials``. If that is 0, it has all the samples, and they go to whichever of
    the two gradients has an address. A variance is a running one, which does not depend on the input.
    """
    part, block = divide(tl.program_id(0).to(INDEX), layout.blocks)
    columns, _ = whole_groups(block, layout.groups, COLUMNS, MEMBERS)
    addresses, first, end, sample = (input, grad), tl.cast(0, INDEX), layout.rows, part * layout.span
    count, bias_sums = (first + end) * layout.groups.members, tl.full((1, COLUMNS), 0, DTYPE)
    weight_sums = bias_sums
    while sample < tl.minimum((part + 1) * layout.span, layout.samples):
        found = load_statistics((mean, spread, shift), eps, layout.statistics, sample, columns, DTYPE)
        line = coefficients(found, weight, bias, layout.flow.affine, columns)
        sums, products = _sum_chunk(addresses, layout.flow, sample, first, end, columns, line, ROWS, PIECES, ACT, QUICK)
        products = products * found[1] + sums * found[2]
        if layout.flow.result.dtype_code != 0:
            stat_sums = (sum_members(sums * line[3], MEMBERS), sum_members(products * line[3], MEMBERS))
            slope, level = _correction(found, stat_sums[0], stat_sums[1], count, QUICK)
            row = first
            while row < end:
                rows = rows_from(row, end, RESULT_ROWS)
                centred, d = _centre(_load_both(addresses, layout.flow, sample, rows, columns), line, ACT, QUICK)
                gradient = d * line[1] if layout.statistics.is_variance else d * line[1] - (centred * slope + level)
                store_tile(result, layout.flow.result, sample, rows, columns, gradient)
                row += RESULT_ROWS
        bias_sums += sums
        weight_sums += products
        sample += 1
    if partials != 0:
        slots = part * layout.groups.groups * layout.groups.members + columns[0]
        tl.store(scratch(partials, DTYPE) + slots, bias_sums, columns[1])
        tl.store(scratch(partials, DTYPE) + (slots + layout.plane), weight_sums, columns[1])
    else:
        if layout.flow.affine.bias.dtype_code != 0:
            at = (columns[0], columns[1] & (bias_grad != 0))
            store_vector(bias_grad, layout.flow.affine.bias.dtype_code, at, bias_sums)
        if layout.flow.affine.weight.dtype_code != 0:
            at = (columns[0], columns[1] & (weight_grad != 0))
            store_vector(weight_grad, layout.flow.affine.weight.dtype_code, at, weight_sums)

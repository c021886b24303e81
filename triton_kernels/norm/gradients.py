"""The gradients of the fused steps, tile by tile and column by column, which every backward kernel shares.

Let ``d`` be the gradient before the activation, and ``e`` that times any scale that varies from row to row. The
residual's gradient is ``d``. Every gradient of a line follows from a column's *sums*, which are those of ``e``, of
``e * (x - centre)``, of ``x - centre`` and of the terms of ``act_arg``.

Where the statistics are the input's own, two weighted sums over each statistic say what its elements lose. They take
the slots of ``spread`` and ``offset``, whose gradients they would be for a normalised input.
"""

import triton
import triton.language as tl

from ..common.floats import over, scratch
from .backward_records import Flow, Slot
from .records import Addresses
from .rereads import Place, add_first_reread, add_rereads
from .steps import Tiles, load_inputs, undo_activation
from .tiles import Bounds, Span, fold_rows, load_tile, store_tile, sum_rows

WEIGHT, BIAS, INPUT_BIAS, SCALE, SHIFT, ACT_ARG = (tl.constexpr(slot) for slot in range(Slot.WEIGHT, Slot.RESIDUAL))
MEAN, SPREAD, OFFSET, PER_SPREAD, PER_OFFSET = (tl.constexpr(slot) for slot in range(Slot.MEAN, len(Slot)))


@triton.jit
def load_flow(at: Addresses, grad: tl.tensor, flow: Flow, place: "Place", DTYPE: tl.constexpr) -> "Tiles":
    """What ``load_inputs`` gives, and then the terms of the gradient that all tiles read."""
    x, inside, residual = load_inputs(at, flow.steps, place[0], place[1], place[2], DTYPE)
    own = load_tile(grad, flow.grad, place[0], place[1], place[2])[0].to(DTYPE)
    if flow.bordered:
        own = tl.where(inside, own, 0.0)
    return x, inside, residual, add_first_reread(own, grad, flow, place)


@triton.jit
def gradient_of_sum(
    grad: tl.tensor,
    flow: Flow,
    place: "Place",
    bounds: "Bounds",
    loaded: "Tiles",
    centred: tl.tensor,
    line: "Tiles",
    modulation: "Tiles",
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """``d``, and the terms of ``act_arg``."""
    total = add_rereads(loaded[3], grad, flow, place, bounds)
    return undo_activation(total, centred, flow.steps, line, modulation, loaded[2], ACT, QUICK)


@triton.jit
def store_modulation_gradients(
    into: Addresses, flow: Flow, place: "Place", d: tl.tensor, products: tl.tensor, line: "Tiles", FOLDED: tl.constexpr
) -> None:
    """From each window's sums of ``d`` and of ``d * (x - centre)``. ``FOLDED`` rows of those make one of ``place``."""
    if flow.scale.dtype_code != 0:
        of_scale = products * line[1] + d * line[2] if flow.steps.has_offset else products * line[1]
        store_tile(into.scale, flow.scale, place[0], place[1], place[2], fold_rows(of_scale, FOLDED))
    if flow.shift.dtype_code != 0:
        store_tile(into.shift, flow.shift, place[0], place[1], place[2], fold_rows(d, FOLDED))


@triton.jit
def by_column(sums: "Tiles", flow: Flow) -> "Tiles":
    totals = ()  # type: tuple
    for s in tl.static_range(len(sums)):
        totals = totals + (sum_rows(sums[s], flow.steps.input).to(sums[s].dtype),)
    return totals


@triton.jit
def correction(
    found: "Tiles", of_spread: tl.tensor, of_offset: tl.tensor, count: tl.tensor, QUICK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From a statistic's two sums to what its elements lose: ``(x - centre) * slope + level``."""
    of_spread, of_offset = over(of_spread, count, QUICK), over(of_offset, count, QUICK)
    return found[1] * of_spread * found[1], found[1] * (of_offset + found[2] * of_spread)


@triton.jit
def column_gradient(
    sums: "Tiles", found: "Tiles", line: "Tiles", SLOT: tl.constexpr, OWN: tl.constexpr, IS_VARIANCE: tl.constexpr
) -> tl.tensor:
    """A column's part of the gradient in a slot. That of the input's bias lacks what its statistic takes off."""
    weight, bias, scale = line[4], line[5], line[6]
    products = sums[1] * found[1]  # The sum of `e` times the normalised input.
    if len(found) > 2:
        products += sums[0] * found[2]
    if SLOT == WEIGHT:
        return products * scale
    elif SLOT == BIAS:
        return sums[0] * scale
    elif SLOT == INPUT_BIAS:
        return sums[0] * line[1]
    elif SLOT == SCALE:
        return products * weight + sums[0] * bias
    elif SLOT == SHIFT:
        return sums[0]
    elif SLOT == ACT_ARG:
        return sums[3]
    elif SLOT == MEAN:
        return -(sums[0] * line[1])
    elif SLOT == SPREAD and IS_VARIANCE:
        return sums[1] * line[1] * found[1] * found[1] * -0.5
    elif SLOT == SPREAD:
        return (products if OWN else sums[1]) * weight * scale
    else:
        tl.static_assert(SLOT == OFFSET, "no sum for this slot")
        return sums[0] * weight * scale


@triton.jit
def store_partial(partials: tl.tensor, plane: tl.tensor, NUMBER: tl.constexpr, at: "Span", sums: tl.tensor) -> None:
    """The planes of the workspace are those of the slots that are summed, in their order."""
    tl.store(scratch(partials, sums.dtype) + (at[0] + tl.cast(plane, at[0].dtype) * NUMBER), sums, at[1])


@triton.constexpr_function
def planes_before(slots: int, slot: int) -> int:
    return (slots % 2**slot).bit_count()

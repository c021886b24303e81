"""The gradient under a reflect, replicate or circular pad, read from the padded gradient itself.

Every element has one term where the pad has put it, which a cropped view reads. Only elements near a border have
further terms. A tile looks for those in a dim only if its range of rows reaches that dim's border.
"""

import triton
import triton.language as tl

from ..common.indexing import as_unsigned, divide
from .backward_records import Flow, Reread, Side
from .records import View
from .tiles import Bounds, Span, load_moved, runs_of

Place = tuple[tl.tensor, Span, Span]
"""A tile's sample, rows and columns."""


@triton.jit
def _steps_along(index: tl.tensor, reread: Reread) -> tl.tensor:
    return divide(index, reread.inner)[0] if len(reread.inner) > 0 else index


@triton.jit
def _most_terms(reread: Reread, sample: tl.tensor, bounds: "Bounds") -> tl.tensor:
    """A bound on the terms along this dim of any element of a tile."""
    lowest = _steps_along(sample if reread.of_samples else bounds[0], reread)
    highest = _steps_along(sample if reread.of_samples else bounds[1], reread)
    element = divide(lowest, reread.size)[1]
    return tl.where((element < reread.once_start) | (element + (highest - lowest) >= reread.once_stop), reread.most, 1)


@triton.jit
def _on_side(nth: tl.tensor, element: tl.tensor, side: Side) -> tuple[tl.tensor, tl.tensor]:
    count = tl.where((nth > side.skipped) & (nth <= side.skipped + side.terms), side.width, 0).to(element.dtype)
    return (nth - side.skipped) * side.distance, as_unsigned(element - side.first) < as_unsigned(count)


@triton.jit
def _further_term(nth: tl.tensor, reread: Reread, grad: View, place: "Place") -> tuple[tl.tensor, tl.tensor]:
    """How far each row's ``nth`` term along this dim lies from its own, which is term 0, and whether it has one."""
    leader, lane = runs_of(place[1][0], grad)
    element = divide(_steps_along(place[0] if reread.of_samples else leader, reread), reread.size)[1]
    if len(reread.inner) == 0 and not reread.of_samples:
        element += lane
    low, is_low = _on_side(nth, element, reread.low)
    high, is_high = _on_side(nth, element, reread.high)
    distance = tl.where(is_low, low, high)
    if reread.reach > 0 and grad.run > 1 and lane.shape[0] >= grad.run:
        # The compiler knows each lane, and drops the loads of the others.
        is_low, is_high = is_low & (lane < reread.reach), is_high & (lane >= grad.run - reread.reach)
    return (distance - 2 * element if reread.mirrors else distance) * reread.stride, is_low | is_high


@triton.jit
def _add_term(
    total: tl.tensor, grad: tl.tensor, flow: Flow, place: "Place", moved: tl.tensor, live: tl.tensor
) -> tl.tensor:
    rows = (place[1][0], place[1][1] & live)
    return total + load_moved(grad, flow.grad, place[0], rows, place[2], moved).to(total.dtype)


@triton.jit
def add_first_reread(total: tl.tensor, grad: tl.tensor, flow: Flow, place: "Place") -> tl.tensor:
    """Add term 1 along the first dim, if most tiles have one. It then arrives together with their own terms."""
    if flow.is_eager:
        distance, has_term = _further_term(tl.cast(1, place[1][0].dtype), flow.rereads[0], flow.grad, place)
        total = _add_term(total, grad, flow, place, distance, has_term)
    return total


@triton.jit
def add_rereads(total: tl.tensor, grad: tl.tensor, flow: Flow, place: "Place", bounds: "Bounds") -> tl.tensor:
    """Add all other further terms to a tile of the gradient, in a fixed order.

    One loop counts through their numbers along all the dims, the first dim fastest.
    """
    if len(flow.rereads) > 0:
        most, terms = (), 1  # type: tuple, tl.tensor
        for d in tl.static_range(len(flow.rereads)):
            bound = _most_terms(flow.rereads[d], place[0], bounds).to(tl.int32)
            most = most + (tl.maximum(bound, 2) if d == 0 and flow.is_eager else bound,)
            terms *= most[d]
        number = tl.cast(1 + flow.is_eager, tl.int32)
        while number < terms:
            moved, live, rest = tl.full(place[1][0].shape, 0, place[1][0].dtype), place[1][1], number
            for d in tl.static_range(len(flow.rereads)):
                nth, rest = (rest % most[d], rest // most[d]) if d < len(flow.rereads) - 1 else (rest, rest)
                distance, has_term = _further_term(nth.to(moved.dtype), flow.rereads[d], flow.grad, place)
                moved, live = moved + tl.where(nth == 0, 0, distance), live & (has_term | (nth == 0))
            total = _add_term(total, grad, flow, place, moved, live)
            number += 1
    return total

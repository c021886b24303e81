"""The gradient under a reflect, replicate or circular pad, read from the padded gradient itself.

Every element has one term where the pad has put it, which a cropped view reads. Only elements near a border have
further terms. A tile looks for those in a dim only if its range of rows reaches that dim's border.
"""

import triton
import triton.language as tl

from ..common.indexing import as_unsigned, divide
from .backward_records import Flow, Reread, Side
from .tiles import Bounds, Span, load_moved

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
    count = tl.where((nth > side.skipped) & (nth <= side.skipped + side.terms), side.count, 0).to(element.dtype)
    return (nth - side.skipped) * side.distance, as_unsigned(element - side.first) < as_unsigned(count)


@triton.jit
def _further_term(nth: tl.tensor, reread: Reread, place: "Place") -> tuple[tl.tensor, tl.tensor]:
    """How far each row's ``nth`` term along this dim lies from its own, which is term 0, and whether it has one."""
    element = divide(_steps_along(place[0] if reread.of_samples else place[1][0], reread), reread.size)[1]
    low, is_low = _on_side(nth, element, reread.low)
    high, is_high = _on_side(nth, element, reread.high)
    distance = tl.where(is_low, low, high)
    return (distance - 2 * element if reread.mirrors else distance) * reread.stride, is_low | is_high


@triton.jit
def _add_terms(
    total: tl.tensor,
    grad: tl.tensor,
    flow: Flow,
    place: "Place",
    most: "tuple[tl.tensor, ...]",
    moved: tl.tensor,
    live: tl.tensor,
    D: tl.constexpr,
    FIRST: tl.constexpr,
) -> tl.tensor:
    """Add the terms from number ``FIRST`` on along dim ``D``, with all their terms along the dims before it."""
    if D < 0:
        return total + load_moved(grad, flow.grad, place[0], (place[1][0], live), place[2], moved).to(total.dtype)
    else:
        nth = tl.cast(FIRST, moved.dtype)
        while nth < most[D]:
            distance, has_term = _further_term(nth, flow.rereads[D], place)
            distance, has_term = tl.where(nth == 0, 0, distance), has_term | (nth == 0)
            total = _add_terms(total, grad, flow, place, most, moved + distance, live & has_term, D - 1, 0)
            nth += 1
        return total


@triton.jit
def add_first_reread(total: tl.tensor, grad: tl.tensor, flow: Flow, place: "Place") -> tl.tensor:
    """Add term 1 along the first dim, if most tiles have one. It then arrives together with their own terms."""
    if flow.is_eager:
        distance, has_term = _further_term(tl.cast(1, place[1][0].dtype), flow.rereads[0], place)
        total = _add_terms(total, grad, flow, place, (), distance, place[1][1] & has_term, -1, 0)
    return total


@triton.jit
def add_rereads(total: tl.tensor, grad: tl.tensor, flow: Flow, place: "Place", bounds: "Bounds") -> tl.tensor:
    """Add all other further terms to a tile of the gradient, in a fixed order."""
    most = ()  # type: tuple
    for d in tl.static_range(len(flow.rereads)):
        most = most + (_most_terms(flow.rereads[d], place[0], bounds),)
        if most[d] > 1 + (flow.is_eager and d == 0):
            unmoved = tl.full(place[1][0].shape, 0, place[1][0].dtype)
            total = _add_terms(total, grad, flow, place, most, unmoved, place[1][1], d, 1 + (flow.is_eager and d == 0))
    return total

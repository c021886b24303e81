"""The gradient under a reflect, replicate or circular pad, read from the padded gradient itself.

Every element has one term where the pad has put it, which a cropped view reads. Only elements near a border have
further terms. A tile looks for those in a dim only if its range of rows reaches that dim's border.
"""

import triton
import triton.language as tl

from ..common.indexing import divide, nth_reader, readers
from .backward_records import Flow, Reread
from .tiles import Span, load_moved

Pair = tuple[tl.tensor, tl.tensor]
Place = tuple[tl.tensor, "Span", "Span"]
"""A tile's sample, rows and columns."""


@triton.jit
def _steps_along(index: tl.tensor, reread: Reread) -> tl.tensor:
    return divide(index, reread.inner)[0] if len(reread.inner) > 0 else index


@triton.jit
def _most_terms(reread: Reread, sample: tl.tensor, bounds: "Pair") -> tl.tensor:
    """A bound on the terms along this dim of any element of a tile, whose lowest and highest row are ``bounds``."""
    lowest = _steps_along(sample if reread.of_samples else bounds[0], reread)
    highest = _steps_along(sample if reread.of_samples else bounds[1], reread)
    element = divide(lowest, reread.size)[1] + reread.before
    return tl.where((element < reread.once_start) | (element + (highest - lowest) >= reread.once_stop), reread.most, 1)


@triton.jit
def _nth_term(nth: tl.tensor, reread: Reread, place: "Place") -> tuple[tl.tensor, tl.tensor]:
    """How far each row's ``nth`` term along this dim lies from its own, which is term 0, and whether it has one."""
    element = divide(_steps_along(place[0] if reread.of_samples else place[1][0], reread), reread.size)[1]
    element += reread.before
    found, own = readers(element, reread.extent, reread.padded), element + reread.lower
    position = nth_reader(nth, found, reread.padded)
    position = tl.where(nth == 0, own, tl.where(position == own, nth_reader(0, found, reread.padded), position))
    return (position - own) * reread.padded.stride, nth < found[0]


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
            distance, has_term = _nth_term(nth, flow.rereads[D], place)
            total = _add_terms(total, grad, flow, place, most, moved + distance, live & has_term, D - 1, 0)
            nth += 1
        return total


@triton.jit
def add_rereads(
    total: tl.tensor, grad: tl.tensor, flow: Flow, place: "Place", bounds: "Pair"
) -> tl.tensor:
    """Add the further terms to a tile of the gradient, in a fixed order. ``bounds`` hold all its rows, both included."""
    most = ()  # type: tuple
    for d in tl.static_range(len(flow.rereads)):
        most = most + (_most_terms(flow.rereads[d], place[0], bounds),)
        if most[d] > 1:
            unmoved = tl.full(place[1][0].shape, 0, place[1][0].dtype)
            total = _add_terms(total, grad, flow, place, most, unmoved, place[1][1], d, 1)
    return total

"""A pad's gradient: each input element sums its terms, the gradients of the positions that read it, in a fixed order.

A tile is ``[copies, depth, elements, terms]`` vectors. Finding an element's terms costs far more than adding them, so a
thread finds them once for all its copies. Under a wide border, threads share the terms of an element instead.

The tile is kept as one column. That fixes which thread has which vector, where Triton's releases would each choose
their own way, and the compiler still merges a thread's equal indices.
"""

import torch
import triton
import triton.language as tl

from ..common.floats import STORED_AS, narrow, widen
from ..common.indexing import KEEP, divide, nth_reader, readers, step_back_at
from ..common.language import accumulator
from ..common.launch import Launch
from ..common.records import Rule, ceil_div
from .records import BorderAxis, PadBackwardLayout, Slab


@triton.jit
def _load_term(grad: "tuple[tl.tensor, tl.tensor]", offset: tl.tensor, live: tl.tensor) -> tl.tensor:
    """``grad`` is a pointer, and how far each element of each copy lies from it. ``offset`` counts vectors."""
    return widen(tl.load((grad[0] + offset * grad[1].shape[1]) + grad[1], live, 0))


@triton.jit
def _first_terms(
    grad: "tuple[tl.tensor, tl.tensor]",
    offset: tl.tensor,
    found: "tuple[tuple[tl.tensor, ...], ...]",
    axes: "tuple[BorderAxis, ...]",
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of each element's first terms, and how many that is. In a loop, few of these loads would be in flight.

    Most programs hold the end of a row, so a padded innermost axis gives two.
    """
    live = tl.full(offset.shape, 1, tl.int1)
    for d in tl.static_range(len(axes) - 1, -1, -1):
        if axes[d].padded.rule != KEEP:
            live &= found[d][0] > 0
            row = offset
            offset += nth_reader(0, found[d], axes[d].padded) * axes[d].padded.stride
    total, taken = _load_term(grad, offset, live), 1
    if axes[0].padded.rule != KEEP:
        second = row + nth_reader(1, found[0], axes[0].padded) * axes[0].padded.stride
        total, taken = total + _load_term(grad, second, live & (found[0][0] > 1)), 2
    return total, taken


@triton.jit
def _add_terms(
    total: tl.tensor,
    grad: "tuple[tl.tensor, tl.tensor]",
    offset: tl.tensor,
    live: tl.tensor,
    taken: tl.tensor,
    found: "tuple[tuple[tl.tensor, ...], ...]",
    axes: "tuple[BorderAxis, ...]",
    D: tl.constexpr,
    INNER: tl.constexpr,
    DEEP: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Add the terms along axes ``D`` down to ``INNER``, in a loop for each that runs as long as any element needs.

    ``total`` has the first ``taken`` terms already.
    """
    if D < INNER:
        return total + _load_term(grad, offset, live)
    elif axes[D].padded.rule == KEEP:
        return _add_terms(total, grad, offset, live, taken, found, axes, D - 1, INNER, DEEP, TILE)
    else:
        STEP: tl.constexpr = TILE[1] if D == DEEP else TILE[3] if D == 0 else 1
        place = tl.arange(0, total.shape[0])[:, None] // (TILE[2] * TILE[3] if D == DEEP else 1) % STEP
        done, most = tl.cast(taken if D == INNER else 0, offset.dtype), tl.max(found[D][0])
        while done < most:
            term = offset + nth_reader(done + place, found[D], axes[D].padded) * axes[D].padded.stride
            has_term = live & (done + place < found[D][0])
            total = _add_terms(total, grad, term, has_term, taken, found, axes, D - 1, INNER, DEEP, TILE)
            done += STEP
            taken *= 0
        return total


@triton.jit
def _decode(
    item: tl.tensor, slab: Slab, COPIES: tl.constexpr, ELEMENTS: tl.constexpr, TERMS: tl.constexpr, INDEX: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tuple[tl.tensor, ...]]":
    """For each item of this program's tile: its thread's first copy, its own copy from there, and its element."""
    index = step_back_at(tl.program_id(0).to(INDEX), slab.total, item // TERMS % ELEMENTS, ELEMENTS)
    elements = ()  # type: tuple
    for d in tl.static_range(len(slab.axes)):
        index, element = divide(index, slab.axes[d].elements)
        if slab.axes[d].padded.rule != KEEP:
            element = tl.where(element < slab.axes[d].gap_at, element, element + slab.axes[d].gap) + slab.axes[d].start
        elements = elements + (element,)
    # What is left of the index numbers a group of copies. The last group steps back too.
    first = tl.minimum(index * COPIES, slab.copies - COPIES)
    # In 64 bits, each copy's address follows from the one before. In 32, each takes a register.
    return first, (item // (item.shape[0] // COPIES)).to(tl.int64), elements


@triton.jit
def pad_backward_kernel(
    result: tl.tensor,
    grad: tl.tensor,
    slab: Slab,
    STORED: tl.constexpr,
    COPIES: tl.constexpr,
    DEPTH: tl.constexpr,
    ELEMENTS: tl.constexpr,
    TERMS: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    INNER: tl.constexpr,
    DEEP: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program owns ``ELEMENTS`` vectors in each of ``COPIES`` boxes. It writes whole sums, so it may step back."""
    ALIGNMENT: tl.constexpr = 16 if VECTOR_SIZE > 1 else 1
    TILE: tl.constexpr = (COPIES, DEPTH, ELEMENTS, TERMS)
    result = tl.multiple_of(tl.cast(result, tl.int64).to(tl.pointer_type(STORED)), ALIGNMENT)
    grad = tl.multiple_of(tl.cast(grad, tl.int64).to(tl.pointer_type(STORED)), ALIGNMENT)
    item, in_vector = tl.arange(0, COPIES * DEPTH * ELEMENTS * TERMS)[:, None], tl.arange(0, VECTOR_SIZE)[None, :]
    first, copy, elements = _decode(item, slab, COPIES, ELEMENTS, TERMS, INDEX)
    grads, offset = (grad, copy * slab.copy_target * VECTOR_SIZE + in_vector), first * slab.copy_target
    found = ()  # type: tuple
    for d in tl.static_range(len(slab.axes)):
        if slab.axes[d].padded.rule == KEEP:
            offset += elements[d] * slab.axes[d].padded.stride
            found = found + ((elements[d],),)
        else:
            found = found + (readers(elements[d], slab.axes[d].extent, slab.axes[d].padded),)

    if DEPTH * TERMS == 1:
        total, taken = _first_terms(grads, offset, found, slab.axes)
    else:
        total, taken = accumulator((item.shape[0], VECTOR_SIZE), tl.float64 if tl.float64 == STORED else tl.float32), 0
    if INNER >= 0:
        total = _add_terms(total, grads, offset, item >= 0, taken, found, slab.axes, len(found) - 1, INNER, DEEP, TILE)
    if DEPTH * TERMS > 1:
        total = tl.sum(tl.sum(total.reshape(COPIES, DEPTH, ELEMENTS, TERMS, VECTOR_SIZE), 1), 2).reshape(
            COPIES * ELEMENTS, VECTOR_SIZE
        )
        first, copy, elements = _decode(tl.arange(0, COPIES * ELEMENTS)[:, None], slab, COPIES, ELEMENTS, 1, INDEX)
    # Programs that overlap may add different numbers of masked zeros. This gives a -0.0 or a NaN the same bits in all.
    total += 0.0
    target = first * slab.copy_stride
    for d in tl.static_range(len(slab.axes)):
        target += elements[d] * slab.axes[d].stride
    tl.store(result + (target * VECTOR_SIZE + in_vector) + copy * slab.copy_stride * VECTOR_SIZE, narrow(total, STORED))


def pad_backward_launch(layout: PadBackwardLayout, dtype: torch.dtype) -> Launch:
    """The leading arguments are ``(result address, gradient address)``, each with the layout's offset added."""
    slab, tile = layout.slab, layout.tile
    return Launch.of(
        pad_backward_kernel,
        ceil_div(slab.total, tile.elements),
        slab,
        layout.index_bits,
        warps=tile.warps,
        registers=64 if tile.warps <= 4 and dtype.itemsize <= 4 and layout.index_bits == 32 else None,
        STORED=STORED_AS[dtype],
        COPIES=tile.copies,
        DEPTH=tile.depth,
        ELEMENTS=tile.elements,
        TERMS=tile.terms,
        VECTOR_SIZE=layout.vector_size,
        INNER=next((d for d, axis in enumerate(slab.axes) if axis.padded.rule != Rule.KEEP), -1),
        DEEP=tile.deep,
    )

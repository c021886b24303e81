"""The borders of a pad's gradient: each cell that was read several times sums its terms, in a fixed order."""

import torch
import triton
import triton.language as tl

from .indexing import KEEP, divide, readers, step_back
from .language import accumulator
from .launch import Launch
from .records import FoldLayout, Slab
from .words import bfloat16_bits

# bfloat16 travels as int16 and is converted here, since the interpreter cannot compute with it.
_STORED_AS = {torch.float16: tl.float16, torch.bfloat16: tl.int16, torch.float32: tl.float32, torch.float64: tl.float64}


@triton.jit
def _widen(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        return (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.float16:
        return stored.to(tl.float32)
    else:
        return stored


@triton.jit
def _narrow(total: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    if tl.int16 == STORED:
        return bfloat16_bits(total)
    else:
        return total.to(STORED)


@triton.jit
def _term_offset(term: tl.tensor, slab: Slab, found: "tuple[tuple[tl.tensor, ...], ...]") -> tl.tensor:
    """Where term number ``term`` of each cell lies along the padded axes, given their ``readers``."""
    offset = tl.full(term.shape, 0, term.dtype)
    for d in tl.static_range(len(slab.axes)):
        if slab.axes[d].padded.rule != KEEP:
            first, direct, mirrored, count, step = found[d]
            rest = term // tl.maximum(count, 1)
            nth = term - rest * count
            term = rest
            position = tl.where(nth < direct, first + nth * step, mirrored + (nth - direct) * step)
            offset += position * slab.axes[d].padded.stride
    return offset


@triton.jit
def fold_kernel(
    result: tl.tensor,
    grad: tl.tensor,
    slab: Slab,
    STORED: tl.constexpr,
    CELLS: tl.constexpr,
    TERMS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program owns ``CELLS`` cells, and adds ``TERMS`` terms of each in a step.

    A cell is overwritten with its whole sum, so stepping back is sound.
    """
    result = tl.cast(result, tl.int64).to(tl.pointer_type(STORED))
    grad = tl.cast(grad, tl.int64).to(tl.pointer_type(STORED))
    index = step_back(tl.program_id(0).to(INDEX), slab.total, CELLS)[:, None]
    terms = tl.full([CELLS, 1], 1, INDEX)
    found = ()  # type: tuple
    for d in tl.static_range(len(slab.axes)):
        index, cell = divide(index, slab.axes[d].cells)
        cell = tl.where(cell < slab.axes[d].gap_at, cell, cell + slab.axes[d].gap)
        result += cell * slab.axes[d].stride
        if slab.axes[d].padded.rule == KEEP:
            grad += cell * slab.axes[d].padded.stride
            found = found + ((cell,),)
        else:
            found = found + (readers(cell, slab.axes[d].extent, slab.axes[d].padded),)
            terms *= found[d][3]

    total = accumulator((CELLS, TERMS), tl.float64 if tl.float64 == STORED else tl.float32)
    done, most = tl.cast(0, INDEX), tl.max(terms)
    while done < most:
        term = tl.broadcast_to(done + tl.arange(0, TERMS)[None, :], CELLS, TERMS)
        total += _widen(tl.load(grad + _term_offset(term, slab, found), term < terms, 0))
        done += TERMS
    tl.store(result, _narrow(tl.sum(total, 1, keep_dims=True), STORED))


def fold_launch(layout: FoldLayout, dtype: torch.dtype) -> Launch:
    """The leading arguments are ``(result address, gradient address)``."""
    slab, fan_in, index_bits = layout
    # A cell under a wide border has thousands of terms, so threads share its sum.
    cells, terms = (128, 1) if fan_in <= 64 else (16, 32) if fan_in <= 16384 else (1, 1024)
    programs = triton.cdiv(slab.total, cells)
    return Launch(fold_kernel, programs, slab, index_bits, STORED=_STORED_AS[dtype], CELLS=cells, TERMS=terms)

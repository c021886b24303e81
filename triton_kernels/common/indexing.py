"""From a flat index to memory: division, step-back, and the pad modes' mapping with its inverse."""

import triton
import triton.language as tl

from .records import Axis, FastDivmod, Rule, Step

KEEP, CONSTANT, CLAMP, PERIODIC = (tl.constexpr(rule.value) for rule in Rule)


@triton.jit
def as_unsigned(index: tl.tensor) -> tl.tensor:
    """Unsigned, a negative index is above every other, so one comparison tests both ends of a range."""
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32)


@triton.jit
def divide(index: tl.tensor, divisor: FastDivmod) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder of a non-negative index, in three instructions."""
    value, magic, shift = divisor
    unsigned = as_unsigned(index)
    high = tl.umulhi(unsigned, tl.cast(magic, index.dtype).to(unsigned.dtype))
    quotient = ((high + unsigned) >> tl.cast(shift, unsigned.dtype)).to(index.dtype)
    return quotient, index - quotient * value


@triton.jit
def step_back(block: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The indices of a block, all below ``count``, so that nothing needs a mask.

    The last block moves back to end at ``count``, and a lone short block repeats its last index. Some indices so come
    up twice, which is sound only where writing twice is harmless.
    """
    return step_back_at(block, count, tl.arange(0, BLOCK), BLOCK)


@triton.jit
def step_back_at(block: tl.tensor, count: tl.tensor, place: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The indices at some places in such a block."""
    count = tl.cast(count, block.dtype)
    first = tl.maximum(tl.minimum(block * BLOCK, count - BLOCK), 0)
    return tl.minimum(first + place, count - 1)


@triton.jit
def offset_of(index: tl.tensor, steps: "tuple[Step, ...]") -> tl.tensor:
    """The offset of a flat index into a view."""
    offset = tl.full(index.shape, 0, index.dtype)
    for d in tl.static_range(len(steps)):
        size, stride = steps[d]  # Triton 3.6 drops the field names of tuples that a kernel has joined.
        position = index
        if d < len(steps) - 1:
            index, position = divide(index, size)
        offset += position * stride
    return offset


@triton.jit
def locate(index: tl.tensor, axes: "tuple[Axis, ...]", PREFIX: tl.constexpr = False) -> tuple[tl.tensor, tl.tensor]:
    """The offset that a flat index over ``axes`` reads in the input or the prefix, and whether it reads at all."""
    offset = tl.full(index.shape, 0, index.dtype)
    inside = tl.full(index.shape, 1, tl.int1)
    for d in tl.static_range(len(axes)):
        position = index
        if d < len(axes) - 1:
            index, position = divide(index, axes[d].size)
        if axes[d].rule == CONSTANT:
            position += axes[d].shift
            inside &= as_unsigned(position) <= as_unsigned(tl.cast(axes[d].limit, index.dtype))
        elif axes[d].rule == CLAMP:
            position = tl.minimum(tl.maximum(position + axes[d].shift, 0), axes[d].limit)
        elif axes[d].rule == PERIODIC:
            _, phase = divide(position + axes[d].shift, axes[d].period)
            position = tl.minimum(phase, axes[d].limit - phase)
        else:
            tl.static_assert(axes[d].rule == KEEP, "unknown rule")
        if isinstance(axes[d].split, tl.tensor):
            inside &= (position < axes[d].split) if PREFIX else (position >= axes[d].split)
        if len(axes[d].repeat) > 0:
            position, _ = divide(tl.maximum(position + axes[d].repeat.skipped, 0), axes[d].repeat.times)
        if PREFIX and isinstance(axes[d].prefix_stride, tl.tensor):
            offset += position * axes[d].prefix_stride
        else:
            offset += position * axes[d].stride
    return offset, inside


@triton.jit
def _repeats(phase: tl.tensor, axis: Axis) -> tuple[tl.tensor, tl.tensor]:
    """The first position of a periodic axis that has this phase, and how many have it."""
    first = phase - axis.shift
    first = tl.where(first < 0, first + axis.period.value, first)
    count, _ = divide(axis.size.value - 1 - first + axis.period.value, axis.period)
    return first, count


@triton.jit
def readers(element: tl.tensor, extent: tl.tensor, axis: Axis) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The inverse of ``locate`` along a clamped or periodic axis: the positions that read ``element``.

    Returns ``(count, first, direct, mirrored)``: ``direct`` of them go up from ``first``, the rest from ``mirrored``.
    """
    if axis.rule == PERIODIC:
        first, direct = _repeats(element, axis)
        image = axis.limit - element
        has_image = (image >= extent) & (image < axis.period.value)
        mirrored, echoes = _repeats(tl.where(has_image, image, element), axis)
        return direct + tl.where(has_image, echoes, 0), first, direct, mirrored
    else:
        tl.static_assert(axis.rule == CLAMP, "only a clamped or periodic axis reads an element twice")
        first = tl.where(element == 0, 0, tl.maximum(element - axis.shift, 0))
        end = tl.where(element == axis.limit, axis.size.value, tl.minimum(element - axis.shift + 1, axis.size.value))
        return end - first, first, end - first, first


@triton.jit
def nth_reader(nth: tl.tensor, found: "tuple[tl.tensor, ...]", axis: Axis) -> tl.tensor:
    """One of the positions that ``readers`` found."""
    _, first, direct, mirrored = found
    if axis.rule == PERIODIC:
        return tl.where(nth < direct, first, mirrored - direct * axis.period.value) + nth * axis.period.value
    else:
        return first + nth

"""``triton.jit`` functions for other people's kernels, public as ``torch_fillops.language``.

Inductor copies the source of these functions into its own modules, so they name nothing but Triton and each other.
"""

import triton
import triton.language as tl

from .indexing import step_back
from .words import bfloat16_bits


@triton.constexpr_function
def _identity_bits(dtype: tl.dtype, reduction: str) -> int:
    """The identity as an unsigned integer. Made from bits, a tile is the same on a GPU and under the interpreter."""
    if reduction not in ("sum", "prod", "max", "min"):
        raise ValueError(f"reduction must be one of sum, prod, max, min, got {reduction!r}")
    sign = 1 << (dtype.primitive_bitwidth - 1)
    if dtype.is_int():
        one, lowest = 1, sign * dtype.is_int_signed()
        highest = (lowest - 1) % (2 * sign)
    else:
        one = dtype.exponent_bias << dtype.fp_mantissa_width
        if dtype.primitive_bitwidth > 8 or dtype.is_fp8e5():
            highest = sign - (1 << dtype.fp_mantissa_width)  # Infinity.
        else:
            highest = sign - (2 if dtype.is_fp8e4nv() or dtype.is_fp8e4b15() else 1)
        lowest = sign + highest
    return {"sum": 0, "prod": one, "max": lowest, "min": highest}[reduction]


@triton.constexpr_function
def _unsigned(dtype: tl.dtype) -> tl.dtype:
    return tl.uint8 if dtype.primitive_bitwidth == 1 else tl.dtype(f"uint{dtype.primitive_bitwidth}")


@triton.constexpr_function
def _is_negative_zero(value: float) -> bool:
    return repr(value) == "-0.0"


@triton.jit
def accumulator(shape: tl.constexpr, dtype: tl.constexpr, reduction: tl.constexpr = tl.constexpr("sum")) -> tl.tensor:
    """A tile in registers that holds the identity of ``reduction`` in ``dtype``.

    That is 0 for ``"sum"`` and 1 for ``"prod"``. For ``"max"`` it is -inf, or the lowest value of a dtype that has no
    infinity, and ``"min"`` mirrors it.
    """
    if reduction == "sum":
        return tl.full(shape, 0, dtype)  # As a plain zero, `tl.dot` can skip reading it.
    else:
        bits = tl.full(shape, _identity_bits(dtype, reduction), _unsigned(dtype))
        return bits.to(dtype, bitcast=dtype.primitive_bitwidth > 1)


@triton.jit
def clear(acc: tl.tensor, reduction: tl.constexpr = tl.constexpr("sum")) -> tl.tensor:
    """An ``accumulator`` shaped and typed like ``acc``. Unlike ``acc * 0`` it clears NaN and infinities too."""
    return accumulator(acc.shape, acc.dtype, reduction)


@triton.jit
def _as_element(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Triton alone would round a literal to fp32 and drop the sign of its zero."""
    if isinstance(value, tl.tensor):
        element = value
    elif dtype.is_int():
        element = tl.full([], value != 0 if dtype.is_bool() else int(value), dtype)
    elif _is_negative_zero(value):
        element = tl.full([], 1 << 31, tl.uint32).to(tl.float32, bitcast=True)
    else:
        element = tl.full([], value, tl.float64)
    if dtype.is_int() or dtype.is_fp64() or element.dtype == dtype:
        return element.to(dtype)
    elif dtype.is_bf16():
        return bfloat16_bits(element.to(tl.float32)).to(dtype, bitcast=True)
    else:
        return element.to(tl.float32).to(dtype)


@triton.jit
def fill_span(ptr: tl.tensor, n: tl.tensor, value: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program sets the ``n`` elements from ``ptr`` on to ``value``, ``BLOCK`` at a time, a power of two.

    Stores are 16 bytes wide wherever ``ptr`` lies and whatever ``n`` is: the last block steps back instead of taking a
    mask. Nothing outside the span is written. Call ``tl.debug_barrier()`` before the same program reads it.
    """
    SIZE: tl.constexpr = (ptr.dtype.element_ty.primitive_bitwidth + 7) // 8
    VECTOR_SIZE: tl.constexpr = 16 // SIZE
    VECTORS: tl.constexpr = (BLOCK + VECTOR_SIZE - 1) // VECTOR_SIZE
    element, count, address = (
        _as_element(value, ptr.dtype.element_ty),
        tl.maximum(tl.cast(n, tl.int64), 0),
        ptr.to(tl.int64),
    )
    head = tl.minimum((-address & 15) // SIZE, count)
    vectors = (count - head) // VECTOR_SIZE
    in_vector = tl.arange(0, VECTOR_SIZE)
    tl.store(ptr + in_vector, element, in_vector < head)
    body = tl.multiple_of(((address + 15) & -16).to(ptr.dtype), 16)
    block = tl.cast(0, tl.int64)
    while block * VECTORS < vectors:
        tl.store(body + (step_back(block, vectors, VECTORS)[:, None] * VECTOR_SIZE + in_vector[None, :]), element)
        block += 1
    tail = head + vectors * VECTOR_SIZE + in_vector
    tl.store(ptr + tail, element, tail < count)

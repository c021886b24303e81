"""Floating-point numbers as they are stored, and as sums need them."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from .launch import INTERPRETING
from .words import bfloat16_bits

_INTERPRETED = tl.constexpr(INTERPRETING)
BFLOAT16 = tl.constexpr(tl.int16 if INTERPRETING else tl.bfloat16)  # The interpreter cannot compute with it.
STORED_AS = {
    torch.float16: tl.float16,
    torch.bfloat16: BFLOAT16.value,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


@triton.jit
def numbers_at(address: tl.tensor, DTYPE_CODE: tl.constexpr) -> tl.tensor:
    """A pointer to the dtype that has this code in ``DTYPE_CODES``."""
    STORED: tl.constexpr = (
        tl.float16
        if DTYPE_CODE == 1
        else BFLOAT16
        if DTYPE_CODE == 2
        else tl.float32
        if DTYPE_CODE == 3
        else tl.float64
    )
    return tl.cast(address, tl.int64).to(tl.pointer_type(STORED))


@triton.jit
def from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """An argument that holds the bits of an fp64 number. One passed as a float would arrive as fp32."""
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(DTYPE)


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """At least fp32."""
    if stored.dtype == tl.int16:
        return (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.float64:
        return stored
    else:
        return stored.to(tl.float32)


@triton.jit
def narrow(number: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    if tl.float64 == STORED:
        return number.to(STORED)
    elif tl.int16 == STORED:
        return bfloat16_bits(number.to(tl.float32))
    else:
        return number.to(tl.float32).to(STORED)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """``a * b + c`` with one rounding. Every launch asks the compiler to fuse the two, but the interpreter does not.

    ``tl.fma`` gives the same instructions, but takes two more registers in the one-pass norm, which slows it by 4%.
    """
    if _INTERPRETED:
        return (a.to(tl.float64) * b + c).to(c.dtype)
    else:
        return a * b + c


@triton.jit
def over(dividend: tl.tensor, divisor: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    """A quotient. In fp32, ``/`` is off by up to 2 units in the last place, which only a 16-bit result hides."""
    divisor = tl.cast(divisor, dividend.dtype)
    if QUICK or dividend.dtype == tl.float64:
        return dividend / divisor
    else:
        return tl.div_rn(dividend, divisor)


@triton.jit
def inverse_root(number: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    if number.dtype == tl.float64:
        return 1 / tl.sqrt(number)
    elif QUICK:
        return tl.rsqrt(number)
    else:
        return tl.div_rn(tl.full(number.shape, 1, tl.float32), tl.sqrt_rn(number))


@triton.jit
def exp(number: tl.tensor) -> tl.tensor:
    """This and the next two are the device library's, as in torch. The interpreter lacks that, and takes fp64.

    The error of ``tl.exp`` in fp32 grows with its argument.
    """
    return tl.exp(number.to(tl.float64)).to(number.dtype) if _INTERPRETED else libdevice.exp(number)


@triton.jit
def expm1(number: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        wide = number.to(tl.float64)
        return tl.where(tl.abs(wide) < 1e-5, wide + wide * wide * (0.5 + wide / 6), tl.exp(wide) - 1).to(number.dtype)
    else:
        return libdevice.expm1(number)


@triton.jit
def tanh(number: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        below = expm1(-2 * tl.abs(number.to(tl.float64)))
        return (tl.where(number < 0, below, -below) / (below + 2)).to(number.dtype)
    else:
        return libdevice.tanh(number)


@triton.jit
def scratch(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A pointer to partial sums."""
    return tl.cast(address, tl.int64).to(tl.pointer_type(DTYPE))

"""The activations of a norm's epilogue, and their gradients. ``QUICK`` allows errors that a 16-bit result hides."""

import triton
import triton.language as tl

from ..common.floats import over

NONE, RELU, SILU, GELU = (tl.constexpr(name) for name in ("", "relu", "silu", "gelu"))


@triton.jit
def _quick_reciprocal(positive: tl.tensor) -> tl.tensor:
    """Two instructions on every GPU, where a division takes about eight."""
    root = tl.rsqrt(positive)
    return root * root


@triton.jit
def _times_sigmoid(factor: tl.tensor, z: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    if QUICK:
        return factor * _quick_reciprocal(1 + tl.exp2(z * -1.4426950408889634))
    else:
        return over(factor, 1 + tl.exp(-z), False)


@triton.jit
def _normal(z: tl.tensor, QUICK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The standard normal distribution function, and its density."""
    if QUICK:
        # Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8, in half the instructions of erf.
        density = tl.exp2(z * z * -0.7213475204444817 - 1.3257480647361595)
        t = _quick_reciprocal(1 + 0.2316419 * tl.abs(z))
        series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        tail = density * t * series
        return tl.where(z < 0, tail, 1 - tail), density
    else:
        return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476), tl.exp(-0.5 * z * z) * 0.3989422804014327


@triton.jit
def activate(z: tl.tensor, ACT: tl.constexpr, QUICK: tl.constexpr) -> tl.tensor:
    if ACT == RELU:
        return tl.where(z < 0, 0.0, z)  # It keeps NaN.
    elif ACT == SILU:
        return _times_sigmoid(z, z, QUICK)
    elif ACT == GELU:
        return z * _normal(z, QUICK)[0]
    else:
        tl.static_assert(ACT == NONE, "unknown activation")
        return z


@triton.jit
def before_activation(grad: tl.tensor, z: tl.tensor, ACT: tl.constexpr, QUICK: tl.constexpr) -> tl.tensor:
    """The gradient of ``z``, from that of ``activate(z)``."""
    if ACT == RELU:
        return tl.where(z <= 0, 0.0, grad)
    elif ACT == SILU:
        sigmoid = _times_sigmoid(tl.full(z.shape, 1, z.dtype), z, QUICK)
        return grad * sigmoid * (1 + z * (1 - sigmoid))
    elif ACT == GELU:
        below, density = _normal(z, QUICK)
        return grad * (below + z * density)
    else:
        tl.static_assert(ACT == NONE, "unknown activation")
        return grad

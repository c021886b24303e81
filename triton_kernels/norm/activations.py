"""The activations of the fused steps, and their gradients. ``QUICK`` allows errors that a 16-bit result hides.

``arg`` is the slope or the alpha of each column, for the activations that have one. Every activation keeps a NaN.
"""

import triton
import triton.language as tl

from ..common.floats import exp, expm1, over, tanh

_MISH_LIMIT = tl.constexpr(20.0)  # Beyond it, mish is the identity even in fp64.
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


@triton.jit
def _quotient(dividend: tl.tensor, positive: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    """A quick one takes three instructions on every GPU, where a division takes about eight."""
    if QUICK:
        root = tl.rsqrt(positive)
        return dividend * (root * root)
    else:
        return over(dividend, positive, False)


@triton.jit
def _divided(z: tl.tensor, BY: tl.constexpr, QUICK: tl.constexpr) -> tl.tensor:
    return z * (1 / BY) if QUICK else over(z, BY, False)


@triton.jit
def _exp(z: tl.tensor, SIGN: tl.constexpr, QUICK: tl.constexpr) -> tl.tensor:
    return tl.exp2(z * (SIGN * 1.4426950408889634)) if QUICK else exp(z * SIGN)


@triton.jit
def _expm1(z: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    """Only for ``z <= 0``."""
    return tl.where(z > -0.03125, z + z * z * (0.5 + z * (1 / 6)), _exp(z, 1, True) - 1) if QUICK else expm1(z)


@triton.jit
def _times_sigmoid(factor: tl.tensor, z: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    return _quotient(factor, 1 + _exp(z, -1, QUICK), QUICK)


@triton.jit
def _normal(z: tl.tensor, QUICK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The standard normal distribution function, and its density."""
    if QUICK:
        # Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8, in half the instructions of erf.
        density = tl.exp2(z * z * -0.7213475204444817 - 1.3257480647361595)
        t = _quotient(1.0, 1 + 0.2316419 * tl.abs(z), True)
        series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        tail = density * t * series
        return tl.where(z < 0, tail, 1 - tail), density
    else:
        return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476), exp(-0.5 * z * z) * 0.3989422804014327


@triton.jit
def _mish_parts(z: tl.tensor, QUICK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """``z`` up to the limit, its exponential, and the ``n`` for which ``tanh(softplus(z))`` is ``n / (n + 2)``."""
    z = tl.where(z > _MISH_LIMIT, _MISH_LIMIT, z)
    power = _exp(z, 1, QUICK)
    return z, power, power * (power + 2)


@triton.jit
def _sine_and_cosine(z: tl.tensor, alpha: tl.tensor, QUICK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Those of ``alpha * z``, or both negated. The quick ones are polynomials on half a turn, good to 1e-6."""
    if QUICK:
        turns = z * (alpha * 0.3183098861837907)
        r = turns - tl.floor(turns + 0.5)
        s = r * r
        sine = r * (3.14158968 + s * (-5.16736654 + s * (2.54359240 + s * -0.55836377)))
        return sine, 0.99999995 + s * (-4.93479282 + s * (4.05841123 + s * (-1.33187580 + s * 0.21968809)))
    else:
        return tl.sin(alpha * z), tl.cos(alpha * z)


@triton.jit
def _clamp(z: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    return tl.where(z < LOW, LOW, tl.where(z > HIGH, HIGH, z))


@triton.jit
def activate(z: tl.tensor, arg: tl.tensor, ACT: tl.constexpr, QUICK: tl.constexpr) -> tl.tensor:
    if ACT == "relu":
        return tl.where(z < 0, 0.0, z)
    elif ACT == "relu6":
        return _clamp(z, 0.0, 6.0)
    elif ACT == "leaky_relu":
        return tl.where(z > 0, z, z * arg)
    elif ACT == "elu":
        return tl.where(z > 0, z, _expm1(z, QUICK) * arg)
    elif ACT == "silu":
        return _times_sigmoid(z, z, QUICK)
    elif ACT == "gelu":
        return z * _normal(z, QUICK)[0]
    elif ACT == "gelu_tanh":
        return _times_sigmoid(z, z * (_GELU_LINEAR + _GELU_CUBIC * z * z), QUICK)
    elif ACT == "hardswish":
        return tl.where(z >= 3, z, _divided(z * _clamp(z + 3, 0.0, 6.0), 6, QUICK))
    elif ACT == "mish":
        n = _mish_parts(z, QUICK)[2]
        return z * _quotient(n, n + 2, QUICK)
    elif ACT == "tanh":
        return tanh(z)
    elif ACT == "snake":
        sine = _sine_and_cosine(z, arg, QUICK)[0]
        return z + (sine * sine * (1 / (arg + 1e-9)) if QUICK else over(sine * sine, arg + 1e-9, False))
    else:
        tl.static_assert(ACT == "", "unknown activation")
        return z


@triton.jit
def activation_gradients(
    grad: tl.tensor, z: tl.tensor, arg: tl.tensor, ACT: tl.constexpr, QUICK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From the gradient of ``activate(z, arg)`` to that of ``z``, and to each element's term of that of ``arg``."""
    of_arg = tl.full(grad.shape, 0, grad.dtype)
    if ACT == "relu":
        grad = tl.where(z <= 0, 0.0, grad)
    elif ACT == "relu6":
        grad = tl.where((z <= 0) | (z >= 6), 0.0, grad)
    elif ACT == "leaky_relu":
        grad, of_arg = tl.where(z > 0, grad, grad * arg), tl.where(z > 0, 0.0, grad * z)
    elif ACT == "elu":
        of_arg = tl.where(z > 0, 0.0, grad * _expm1(z, QUICK))
        grad = tl.where(z > 0, grad, grad * arg * _exp(z, 1, QUICK))
    elif ACT == "silu":
        sigmoid = _times_sigmoid(tl.full(z.shape, 1, z.dtype), z, QUICK)
        grad = grad * sigmoid * (1 + z * (1 - sigmoid))
    elif ACT == "gelu":
        below, density = _normal(z, QUICK)
        grad *= below + z * density
    elif ACT == "gelu_tanh":
        power = _exp(tl.abs(z) * (_GELU_LINEAR + _GELU_CUBIC * z * z), -1, QUICK)
        larger = _quotient(tl.full(z.shape, 1, z.dtype), 1 + power, QUICK)
        smaller = power * larger  # These are the sigmoid and its complement, which a subtraction would lose.
        grad *= tl.where(z < 0, smaller, larger) + smaller * larger * z * (_GELU_LINEAR + 3 * _GELU_CUBIC * z * z)
    elif ACT == "hardswish":
        grad = tl.where(z <= -3, 0.0, tl.where(z >= 3, grad, grad * (_divided(z, 3, QUICK) + 0.5)))
    elif ACT == "mish":
        limited, power, n = _mish_parts(z, QUICK)
        grad *= _quotient(n + _quotient(4 * limited * power * (power + 1), n + 2, QUICK), n + 2, QUICK)
    elif ACT == "tanh":
        power = _exp(2 * tl.abs(z), -1, QUICK)
        grad *= _quotient(4 * power, (1 + power) * (1 + power), QUICK)
    elif ACT == "snake":
        sine, cosine = _sine_and_cosine(z, arg, QUICK)
        inverse = over(tl.full(arg.shape, 1, arg.dtype), arg + 1e-9, QUICK)
        ratio = sine * inverse
        grad, of_arg = grad + grad * (2 * arg) * ratio * cosine, grad * ratio * (2 * z * cosine - ratio)
    else:
        tl.static_assert(ACT == "", "unknown activation")
    return grad, of_arg

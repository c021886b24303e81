"""Calls with any of the fused steps, and their check against float64."""

import math

import torch
from hypothesis import strategies as st

from ..helpers import any_view, channels_last, recorded_launches
from .reference import assert_near, exact, normal, with_gradients


def kernels_in(seen):
    return [variant.kernel.__name__.removesuffix("_kernel") for variant in seen]


def by_name(function, operands):
    """The function and the tensors that ``with_gradients`` takes. Numbers stay keywords."""
    names = [name for name, operand in operands.items() if torch.is_tensor(operand)]
    return (lambda *tensors: function(**operands | dict(zip(names, tensors, strict=True)))), [
        operands[n] for n in names
    ]


def result_shape(call, operands):
    function, tensors = by_name(call.torchs, operands)
    return tuple(function(*(tensor.double() for tensor in tensors)).shape)


def is_at_a_corner(call, operands):
    """Whether rounding decides the slope of the activation, as where a norm makes equal elements 0."""
    corners = {"relu": [0], "leaky_relu": [0], "elu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}.get(call.act, [])
    before = {name: operand for name, operand in operands.items() if name not in ("prefix", "act_arg")}
    function, tensors = by_name(call._replace(act=None, pad=None).torchs, before)
    z = function(*(tensor.double() for tensor in tensors))
    return any(((z - corner).abs() < 1e-5).any() for corner in corners)


def check(call, grad=None, roundings=1, **operands):
    """Compare the result and all gradients with float64, and give the kernels that ran."""
    (ours, tensors), (torchs, _) = by_name(call.ours, operands), by_name(call.torchs, operands)
    dtype = operands.get("out_dtype", operands["x"].dtype)
    grad = normal(result_shape(call, operands), dtype) if grad is None else grad
    with recorded_launches() as seen:
        actual = with_gradients(ours, tensors, grad)
    assert [t.dtype for t in actual] == [dtype, *(t.dtype for t in tensors)]
    names = ["result", *(name for name, operand in operands.items() if torch.is_tensor(operand))]
    for name, found, expected in zip(names, actual, exact(torchs, tensors, grad), strict=True):
        # Arithmetic is in fp32 unless the input or the result has 64 bits. A sum under a pad may be rounded on its way.
        coarsest = torch.float32 if torch.float64 not in (dtype, operands["x"].dtype) else found.dtype
        own = max(found.dtype, coarsest, key=lambda kind: torch.finfo(kind).eps)
        is_summed = roundings > 1 and name != "result"
        own = max(own, dtype, key=lambda kind: torch.finfo(kind).eps) if is_summed or name == "prefix" else own
        try:
            assert_near(found, expected, own, roundings if is_summed else 1)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
    return kernels_in(seen)


def in_any_layout(data, shape, dtype, elements=normal):
    layout = data.draw(st.sampled_from([torch.Tensor.contiguous, channels_last, None] if shape[1:] else [None]))
    return layout(elements(shape, dtype)) if layout else any_view(data, shape, dtype, elements)


def divisor_shapes(shape):
    """Those that a scale or a shift may have."""
    sizes = [st.sampled_from([size, size, 1, *(few for few in range(1, size) if size % few == 0)]) for size in shape]
    return (
        st.sampled_from([shape[1:2], shape[:2], shape])
        | st.tuples(*sizes)
        | st.tuples(*map(st.just, shape[:2]), *sizes[2:])
    )


def statistics(call, shape):
    """How many a group or an instance norm has."""
    groups = shape[1] if call.kind == "instance" else call.groups
    return groups * math.prod(shape[:1] + shape[2:3] * (call.kind == "frame"))

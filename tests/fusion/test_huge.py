"""Convolutions that run in parts, since they have 2^31 elements or more."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops._fusion.convolutions import huge

from ..helpers import DEVICE
from ..sources import patched
from .models import check, doubles, program

pytestmark = pytest.mark.kernels


@given(
    st.sampled_from([(9, 2, 5), (1, 2, 110), (2, 2, 110, 3), (1, 2, 2, 110), (1, 2, 110, 2, 2), (1, 2, 2, 110, 2)]),
    st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), st.integers(0, 3)),
    st.integers(1, 2),
    st.booleans(),
)
def test_any_convolution_in_parts_matches_stock(shape, steps, groups, transposed):
    """The numbers are for the longest dim."""
    (taps, stride, dilation, padding), extents = steps, shape[2:]
    reach = dilation * (taps - 1)
    assume(max(extents) + (-2 if transposed else 2) * padding > (-reach if transposed else reach))

    def along(number, others):
        return [number if size == max(extents) else others for size in extents]

    def function(x, weight, bias):
        convolve = getattr(F, f"conv{'_transpose' * transposed}{len(extents)}d")
        options = dict(stride=along(stride, 1), padding=along(padding, 0), dilation=along(dilation, 1), groups=groups)
        return F.silu(convolve(F.relu(x), weight, bias, **options))

    inputs = doubles(*shape), doubles(2, 2 // groups, *along(taps, 1)), doubles(2)
    elements = max(inputs[0].numel(), (expected := function(*inputs)).numel())
    with torch.no_grad(), patched(huge, TOO_MANY_ELEMENTS=elements):
        assert check(function, *inputs).fused["convolution in parts"] == (len(expected) > 8 or max(expected.shape) > 31)


def test_a_convolution_stays_whole_below_the_limit_and_with_gradients():
    def function(x, weight):
        return F.conv1d(F.relu(x), weight, padding=1)

    x, weight = doubles(1, 2, 40), doubles(2, 2, 3).requires_grad_()
    for limit, records, count in ((80, False, 1), (81, False, 0), (80, True, 0)):
        with torch.set_grad_enabled(records), patched(huge, TOO_MANY_ELEMENTS=limit):
            assert fo.explain(program(function), x, weight).fused["convolution in parts"] == count


@pytest.mark.huge
def test_a_tensor_past_2_to_the_31_elements():
    """Its input repeats every 64 rows, and so must the inner rows of its result."""
    tile = torch.randint(-1, 2, (1, 32, 64, 4096), device=DEVICE).half()
    weight = torch.randint(-1, 2, (32, 32, 3, 3), device=DEVICE).half()

    def function(x):
        return F.conv2d(F.relu(x), weight, padding=1)

    with torch.no_grad():
        report = fo.explain(program(function), tile.repeat(1, 1, 258, 1))
        first, inner, last = function(tile.repeat(1, 1, 3, 1)).split(64, 2)
    assert report.result.numel() > 2**31
    assert report.fused["convolution in parts"] == 1
    for rows, expected in zip(report.result.split(64, 2), (first, *[inner] * 256, last), strict=True):
        assert torch.equal(rows, expected)

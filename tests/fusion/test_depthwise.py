"""Depthwise convolutions, which run in a kernel of our own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops._fusion.convolutions import depthwise as module
from torch_fillops._fusion.convolutions.depthwise import depthwise
from torch_fillops.errors import ArgumentError

from ..helpers import DEVICE, channels_last, randn, runs
from ..norms.reference import FLOATS
from ..sources import patched
from .models import check, doubles, program

pytestmark = pytest.mark.kernels


def integers(*shape, dtype=torch.float16):
    """Sums of up to 49 of their products are exact in any dtype."""
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype)


def between_nans(x, offset):
    """A dense copy with channels last, at this offset from an aligned address."""
    memory = x.new_full((x.numel() + 32,), torch.nan)
    return memory[16 + offset :][: x.numel()].view(x.movedim(1, -1).shape).movedim(-1, 1).copy_(x)


def in_float64(x, weight, stride, padding):
    return getattr(F, f"conv{x.dim() - 2}d")(x.double(), weight.double(), None, stride, padding, 1, x.shape[1])


@st.composite
def dims(draw):
    """The size, the taps, the stride and the padding along one dim."""
    taps, zeros = draw(st.sampled_from([1, 3, 5, 7])), draw(st.integers(0, 4))
    return draw(st.integers(max(taps - 2 * zeros, 1), 13)), taps, draw(st.integers(1, 2)), zeros


@given(
    st.lists(dims(), min_size=1, max_size=2),
    st.integers(1, 3),
    st.sampled_from([1, 2, 5, 9]),
    st.sampled_from(FLOATS),
    st.integers(0, 1),
)
def test_the_kernel_matches_float64(dims, batch, vectors, dtype, offset):
    (sizes, taps, stride, padding), channels = zip(*dims, strict=True), vectors * 16 // dtype.itemsize
    x = between_nans(integers(batch, channels, *sizes, dtype=dtype), offset)
    weight = integers(*taps[::-1], 2, channels).permute(*range(len(taps) + 2)[::-1])[:, :1]
    expected = in_float64(x, weight, stride, padding)
    with runs("convolve_depthwise_kernel"):
        result = depthwise(x, weight, expected.shape, stride, padding)
    assert result.dtype == dtype
    assert torch.equal(result.double(), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_sum_is_rounded_once(dtype):
    x, weight = channels_last(randn(2, 16, 9, 9).to(dtype)), randn(16, 1, 7, 7).to(dtype)
    result, summed = depthwise(x, weight, x.shape, (1, 1), (3, 3)), torch.promote_types(dtype, torch.float32)
    tolerances = dict(rtol=torch.finfo(dtype).eps / 2, atol=100 * torch.finfo(summed).eps)
    torch.testing.assert_close(result.double(), in_float64(x, weight, 1, 3), **tolerances)


def test_an_infinity_reaches_only_the_results_that_read_it():
    x, weight = channels_last(integers(2, 8, 6, 6)), integers(8, 1, 3, 3)
    x[0, 1, -1, -1] = x[1, 2, 0, 0] = x[1, 3, 2, -1] = torch.inf
    result = depthwise(x, weight, x.shape, (1, 1), (1, 1))
    assert torch.equal(result.isfinite(), F.max_pool2d(x.isinf().float(), 3, 1, 1) == 0)


def block(x, weight, bias):
    return F.silu(F.conv2d(F.pad(x.relu(), (1, 2, 1, 2)), weight, bias, 2, groups=x.shape[1]))


def test_a_model_takes_it_only_without_gradients():
    inputs = doubles(2, 8, 7, 8).half(), doubles(8, 1, 5, 5).half(), doubles(8).half()
    with torch.no_grad():
        assert check(block, *inputs, tolerance=0.02).fused["depthwise convolution"] == 1
    report = fo.explain(program(block), *(tensor.requires_grad_() for tensor in inputs))
    assert report.result.requires_grad
    assert report.fused
    assert not report.fused["depthwise convolution"]


def test_autocast_rounds_the_filters_and_a_replay_reads_them_anew():
    def function(x, weight):
        return F.conv1d(x, weight, padding=1, groups=8)

    x, weight, model = integers(2, 8, 9).float(), integers(8, 1, 3).float(), program(function)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        for _ in range(4):
            weight.data.copy_(integers(8, 1, 3) * (1 + 2**-10))
            torch.testing.assert_close(model(x, weight), function(x, weight), rtol=0, atol=0)
        assert fo.explain(model, x, weight).fused["depthwise convolution"] == 1


def test_a_new_size_needs_no_new_kernel():
    sizes = [(1, 8, 1, 1), (3, 72, 17, 5), (256, 1152, 7, 7), (1, 32, 1024, 1333)]
    launches = [module.launch_for(size, (size[1], 1, 3, 3), size, (1, 1), (1, 1), torch.float16) for size in sizes]
    assert len({launch.variant for launch in launches}) == 1


def test_freed_memory_is_not_read():
    x = channels_last(integers(1, 8, 3, 3))
    x.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="bytes of storage"):
        depthwise(x, integers(8, 1, 3, 3), x.shape, (1, 1), (1, 1))


def test_wide_indices_give_the_same_result():
    x, weight = channels_last(integers(2, 40, 5, 9)), integers(40, 1, 3, 3)
    with patched(module, index_bits=lambda *bounds: 64):
        result = depthwise(x, weight, x.shape, (1, 1), (1, 1))
    assert torch.equal(result.double(), in_float64(x, weight, 1, 1))


@pytest.mark.huge
@pytest.mark.parametrize("batch", [127, 129])
def test_either_side_of_two_to_the_31_elements(batch):
    image, weight = channels_last(integers(3, 64, 511, 513)), integers(64, 1, 3, 3)
    x = image.movedim(1, -1)[torch.arange(batch, device=DEVICE) % 3].movedim(-1, 1)
    result, expected = depthwise(x, weight, x.shape, (1, 1), (1, 1)), in_float64(image, weight, 1, 1).half()
    assert all(torch.equal(result[at], expected[at % 3]) for at in range(batch))

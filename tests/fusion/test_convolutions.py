"""The convolutions that shrink, and the layout in which each kind runs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fillops as fo
from torch_fillops._fusion.convolutions import depthwise, layouts

from ..helpers import BACKEND, DEVICE
from .models import assert_as_stock, check, doubles, program

pytestmark = pytest.mark.kernels

IS_HOPPER = BACKEND != "triton" or torch.cuda.get_device_capability()[0] == 9


def small_integers(*shape):
    """Their sums are exact in 16 bits, in any order."""
    return torch.randint(-1, 2, shape, device=DEVICE).half()


def convolutions_of(function, *inputs):
    """The input and the filters of each convolution or product that reaches torch."""
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.convolution, F.linear, torch.bmm, layouts.convolve_into, depthwise.convolve_depthwise):
                seen.append(args[:2])
            return func(*args, **(kwargs or {}))

    with Spy(), torch.no_grad():
        fo.explain(program(function), *inputs)
    return seen


def check_with_gradients(function, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (program(function), function))
    )
    with torch.no_grad():
        return check(function, *inputs).fused


@pytest.mark.parametrize("mode", ["constant", "replicate"])
@pytest.mark.parametrize("widths", [(2, 0), (1, 1)])
def test_a_causal_convolution_of_one_frame_is_a_2d_one(mode, widths):
    def function(x, weight, bias):
        return F.conv3d(F.pad(x, (1, 1, 1, 1, *widths), mode), weight, bias)

    inputs = doubles(2, 4, 1, 3, 4), doubles(2, 4, 3, 3, 3), doubles(2)
    assert check_with_gradients(function, *inputs)["convolution of one frame"] == 1
    assert convolutions_of(function, *inputs)[0][1].numel() == 2 * 4 * 3 * 3


@given(
    st.sampled_from(["constant", "replicate", "reflect"]),
    st.tuples(st.integers(0, 3), st.integers(0, 3)),
    st.tuples(*[st.integers(1, most) for most in (2, 5, 4, 2)]),
    st.booleans(),
)
def test_frames_that_meet_a_pad_in_time_match_stock(mode, widths, sizes, has_cache):
    batch, frames, taps, stride = sizes
    assume(frames + sum(widths) >= taps and (mode != "reflect" or max(widths) < frames))

    def function(x, cache, weight, bias):
        h = F.pad(torch.cat([cache, x], 2) if has_cache else x, (1, 1, 1, 1, *widths), mode)
        return F.conv3d(h, weight, bias, (stride, 1, stride))

    shapes = (batch, 8, frames, 3, 3), (batch, 8, 1, 3, 3), (56, 8, taps, 3, 3), (56,)
    with torch.no_grad():
        check(function, *(small_integers(*shape) for shape in shapes), tolerance=0)


@pytest.mark.parametrize("has_cudnn", [True, False])
@pytest.mark.parametrize(("widths", "taps"), [((2, 0), [1, 2, 3]), ((1, 1), [2, 3, 2])])
def test_frames_at_the_ends_of_a_video_take_fewer_taps(widths, taps, has_cudnn):
    def function(x, weight):
        h = F.pad(x, (0, 0)).relu()
        h = torch.cat([h[:, :, :1]] * widths[0] + [h] + [h[:, :, -1:]] * widths[1], 2)
        return h[:, :, -2:].clone(), F.conv3d(h, weight, padding=(0, 1, 1))

    inputs = small_integers(1, 8, 4, 3, 3), small_integers(56, 8, 3, 3, 3)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=has_cudnn):
        assert check(function, *inputs, tolerance=0).fused["convolution with its ends apart"] == 1
    assert [weight[0, 0].numel() // 9 for _, weight in convolutions_of(function, *inputs)] == taps


@pytest.mark.parametrize("first", range(5))
def test_frames_that_are_cut_from_a_pad_do_not_need_it_written(first):
    def function(x):
        return F.pad(x, (0, 0, 0, 0, 2, 1), "replicate")[:, :, first : first + 2].clone()

    with torch.no_grad():
        assert check(function, doubles(2, 2, 3, 2, 2)).fused["pad"] == (first not in (2, 3))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("mode", ["zeros", "constant", "replicate", "circular", "reflect"])
@pytest.mark.parametrize("factor", [2, 4, 3])
def test_a_convolution_of_a_doubled_image_is_a_transposed_one(rank, mode, factor):
    def function(x, weight, bias):
        h = F.interpolate(x, scale_factor=(1, factor, factor)[-rank:])
        h = h if mode == "zeros" else F.pad(h, (1, 1, 1, 1, 2, 0)[: 2 * rank], mode)
        return getattr(F, f"conv{rank}d")(h, weight, bias, padding=int(mode == "zeros"))

    fused = check_with_gradients(function, doubles(1, 2, *(3, 2, 3)[-rank:]), doubles(4, 2, *[3] * rank), doubles(4))
    assert fused["convolution of upsampled"] == (mode != "reflect" and factor != 3)


def test_a_pointwise_convolution_comes_before_its_upsampling():
    def function(x, latent, weight, bias):
        first, rest = F.interpolate(latent[:, :, :1], (1, 4, 4)), F.interpolate(latent[:, :, 1:], (2, 4, 4))
        scale = F.conv3d(torch.cat([first, rest], 2), weight, bias)
        return F.group_norm(x, 2) * scale + scale

    inputs = doubles(1, 4, 3, 4, 4), doubles(1, 2, 2, 2, 2), doubles(4, 2, 1, 1, 1), doubles(4)
    assert check_with_gradients(function, *inputs)["convolution before upsampling"] == 1
    assert convolutions_of(function, *inputs)[0][0].shape == (1, 2, 3, 2, 2)


@pytest.mark.parametrize("strides", [(4, 1, 1), (4, 4, 1), (8, 1, 2)])
@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
def test_a_1d_convolution_of_one_channel_has_stocks_layout(convolve, strides):
    x, weight = doubles(16).as_strided((2, 1, 4), strides), doubles(4, 1, 2)
    check(convolve, x, weight if convolve is F.conv1d else weight.view(1, 4, 2), doubles(4))


def test_zeros_go_into_the_convolutions_own_padding():
    def function(x, weight):
        return F.conv2d(F.pad(x, (2, 2, 1, 2)), weight, padding=(0, 1), stride=2)

    inputs = doubles(1, 2, 3, 4), doubles(2, 2, 3, 3)
    check_with_gradients(function, *inputs)
    assert convolutions_of(function, *inputs)[0][0].shape == (1, 2, 4, 4)


@given(st.integers(1, 4), st.sampled_from([5, 6, 7]), st.integers(0, 3), st.integers(7, 10), st.integers(7, 10))
def test_a_strided_convolution_of_a_picture_takes_2x2_blocks(channels, taps, zeros, height, width):
    inputs = small_integers(2, channels, height, width), small_integers(8, channels, taps, taps), small_integers(8)
    with torch.no_grad():
        fused = check(lambda *inputs: F.conv2d(*inputs, 2, zeros), *inputs, tolerance=0).fused
    assert fused["convolution of 2x2 blocks"] == 1 or taps == 6 or zeros == 0


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper gains")
@pytest.mark.parametrize(("channels", "filters", "rank"), [(96, 96, 3), (8, 3, 3), (16, 8, 3)])
@pytest.mark.parametrize("zeros", [0, 1])
@pytest.mark.parametrize("width", [4, 5])
def test_few_filters_run_on_pairs_of_positions(channels, filters, rank, zeros, width):
    def function(*inputs):
        return getattr(F, f"conv{rank}d")(*inputs, padding=zeros).relu()

    inputs = small_integers(2, channels, *(3, 3, width)[-rank:]), small_integers(filters, channels, *[3] * rank)
    with torch.no_grad():
        fused = check(function, *inputs, small_integers(filters), tolerance=0).fused
    assert fused["convolution of pairs"] == (width == 4)


@pytest.mark.parametrize(("filters", "groups"), [(8, 1), (3, 1), (16, 2)])
def test_a_pointwise_convolution_of_16_bits_is_a_product(filters, groups):
    def function(x, line, weight, bias):
        return F.conv2d(F.pad(x, (0, 0)) + line, weight, bias, groups=groups)

    inputs = [
        small_integers(*shape) for shape in ((2, 16, 3, 3), (16, 1, 1), (filters, 16 // groups, 1, 1), (filters,))
    ]
    with torch.no_grad():
        assert check(function, *inputs, tolerance=0).fused["epilogue"] == 2 * (groups > 1)
    assert all(weight.dim() < 4 for _, weight in convolutions_of(function, *inputs))


@pytest.mark.parametrize(
    ("shape", "filters", "options", "is_last"),
    [
        ((2, 8, 6), (8, 8, 3), {}, True),
        ((2, 8, 6, 6), (8, 8, 3, 3), dict(dilation=2), True),
        ((2, 8, 3, 3, 3), (8, 8, 3, 3, 3), {}, True),
        ((2, 3, 6, 6), (8, 3, 3, 3), {}, True),
        ((2, 12, 6, 6), (8, 12, 3, 3), {}, False),
        ((2, 8, 7, 7), (8, 1, 7, 7), dict(groups=8), True),
        ((2, 8, 9, 9), (8, 1, 9, 9), dict(groups=8), False),
        ((2, 8, 6, 6), (8, 1, 3, 3), dict(groups=8, dilation=2), False),
        ((2, 8, 6, 6), (16, 1, 3, 3), dict(groups=8), False),
        ((2, 8, 3, 3, 3), (8, 1, 3, 3, 3), dict(groups=8), False),
    ],
)
def test_each_kind_of_convolution_has_its_layout(shape, filters, options, is_last):
    def function(x, weight):
        return getattr(F, f"conv{x.dim() - 2}d")(x, weight, **options)

    inputs = small_integers(*shape), small_integers(*filters)
    with torch.no_grad():
        check(function, *inputs, tolerance=0)
    assert (convolutions_of(function, *inputs)[0][0].stride(1) == 1) == is_last


@pytest.mark.parametrize("rank", [2, 3])
def test_a_replay_is_right_after_torch_has_changed_its_backend(rank):
    def function(x, weight):
        return getattr(F, f"conv{rank}d")(x, weight).transpose(1, 2).mean((2, 3))

    inputs = small_integers(2, 8, *[5] * rank).float(), small_integers(56, 8, *[3] * rank).float()
    model, expected = program(function), function(*inputs)
    for is_enabled in (True, True, True, False, True):
        with (
            torch.no_grad(),
            torch.backends.cudnn.flags(is_enabled),
            torch.backends.mkldnn.flags(is_enabled, allow_tf32=None),
        ):
            assert_as_stock(model(*inputs), expected, 1e-4)


@pytest.mark.huge
def test_a_chain_past_two_to_the_31_elements():
    def function(x, weight, bias):
        return F.pad(F.group_norm(F.conv2d(x, weight, bias), 4).relu(), (1, 1, 1, 1), "replicate")[..., -3:, :].clone()

    inputs = small_integers(1, 8, 4100, 4100), small_integers(128, 8, 1, 1), small_integers(128)
    with torch.no_grad():
        result, h = program(function)(*inputs), F.conv2d(inputs[0][..., :1000, :], *inputs[1:]).float()
        groups, last = h.view(1, 4, -1), F.conv2d(inputs[0][..., -2:, :], *inputs[1:]).float().view(1, 4, -1)
    normed = (last - groups.mean(2, True)) / groups.std(2, keepdim=True)
    expected = F.pad(normed.view(1, 128, 2, -1).relu(), (1, 1, 0, 1), "replicate")
    torch.testing.assert_close(result.float(), expected, rtol=0.02, atol=0.02)


def check_exact_gradients(function, *inputs):
    """For ``small_integers``. It gives what was fused."""
    inputs, ours = [tensor.requires_grad_() for tensor in inputs], program(function)
    exact = [tensor.double() for tensor in inputs]
    grad = small_integers(*(expected := function(*exact)).shape)
    for _ in range(3):
        result = ours(*inputs)
        torch.testing.assert_close(
            [result, *torch.autograd.grad(result, inputs, grad)],
            [expected, *torch.autograd.grad(expected, exact, grad.double(), retain_graph=True)],
            rtol=0,
            atol=0,
            check_dtype=False,
        )
    return fo.explain(ours, *inputs).fused


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("filters", [3, 8])
def test_pairs_have_gradients(filters, padding):
    def function(x, weight, bias):
        return F.conv3d(x.relu(), weight, bias, padding=padding)

    fused = check_exact_gradients(
        function, *(small_integers(*s) for s in ((2, 8, 3, 3, 6), (filters, 8, 2, 2, 3), [filters]))
    )
    assert fused["convolution of pairs"] == IS_HOPPER


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper gains")
def test_the_gradient_of_pairs_keeps_its_channels_last():
    """That of the slice which drops their border is contiguous, so its last dim must be the channels."""

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.slice_backward.default:
                seen.append(args[0].shape)
            return func(*args, **(kwargs or {}))

    x, weight, seen = small_integers(2, 8, 3, 3, 6).requires_grad_(), small_integers(8, 8, 2, 2, 3), []
    report = fo.explain(program(lambda x: F.conv3d(x.relu(), weight, padding=1).relu()), x)
    with Spy():
        report.result.backward(torch.ones_like(report.result))
    assert report.fused["convolution of pairs"] == 1
    assert set(seen) == {(2, 4, 4, 6, 8)}


@pytest.mark.parametrize(("width", "is_rewritten"), [(16, True), (8, True), (12, False)])
@pytest.mark.parametrize(("kernel", "padding"), [((7, 7), 3), ((7, 8), 0), ((9, 7), 1)])
@pytest.mark.parametrize("filters", [1, 3])
def test_a_large_kernel_with_few_filters_gives_runs_of_results(filters, kernel, padding, width, is_rewritten):
    def function(x, weight, bias):
        return F.conv2d(x.relu(), weight, bias, padding=padding)

    shapes = (2, 32, 9, width + kernel[1] - 1 - 2 * padding), (filters, 32, *kernel), [filters]
    assert (
        check_exact_gradients(function, *(small_integers(*shape) for shape in shapes))["convolution of runs"]
        == is_rewritten
    )

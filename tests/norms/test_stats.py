"""``norm_stats`` and ``whiten``."""

import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from ..helpers import BACKEND, DEVICE, any_view, channels_last, randn, recorded_launches, runs, tensor
from .reference import FLOATS, activations, assert_near, exact, fewer_examples, in_chunks, normal, with_gradients

GROUPINGS = [("batch", False), ("group", False), ("group", True), ("layer", False), ("instance", False)]


def numbers(shape, kind, groups, strided):
    """The number of each element's statistic, from the contract's formulas."""
    sample, channel = torch.arange(shape[0], device=DEVICE)[:, None], torch.arange(shape[1], device=DEVICE)
    groups = {"layer": 1, "group": groups}.get(kind, shape[1])
    group = channel % groups if strided else channel // (shape[1] // groups)
    return (sample * groups * (kind != "batch") + group).reshape(*shape[:2], *[1] * (len(shape) - 2)).expand(shape)


def torch_stats(x, number, eps=1e-3, unbiased=False):
    elements = x.flatten()[number.flatten().argsort()].reshape(int(number.max()) + 1, -1)
    squares = (elements - elements.mean(1, keepdim=True)).square().sum(1)
    return torch.stack([elements.mean(1), (squares / (elements.shape[1] - unbiased) + eps).rsqrt()])


@pytest.mark.parametrize(("kind", "strided"), GROUPINGS)
@fewer_examples
@given(data=st.data())
def test_any_layout_and_dtype(kind, strided, data):
    shape, groups = data.draw(activations().filter(lambda drawn: math.prod(drawn[0]) < 3000))
    dtype, number = data.draw(st.sampled_from(FLOATS)), numbers(shape, kind, groups, strided)
    x = channels_last(normal(shape, dtype)) if data.draw(st.booleans()) else any_view(data, shape, dtype, normal)
    grouping, total = (kind, groups if kind == "group" else None), int(number.max()) + 1
    unbiased = x.numel() > total and data.draw(st.booleans())
    partials = torch.promote_types(dtype, torch.float32)
    given_stats = [any_view(data, (total,), partials, normal) for _ in range(2)]
    pairs = [
        (
            lambda x: torch.stack(fo.norm_stats(x, *grouping, eps=0.1, strided=strided, unbiased=unbiased)),
            lambda x: torch_stats(x, number, 0.1, unbiased),
            [x],
            normal((2, total), partials),
        ),
        (
            lambda *tensors: fo.whiten(*tensors, *grouping, strided=strided),
            lambda x, mean, inv_std: (x - mean[number]) * inv_std[number],
            [x, *given_stats],
            normal(shape, dtype),
        ),
    ]
    ours, reference, tensors, grad = data.draw(st.sampled_from(pairs))
    with in_chunks() if data.draw(st.booleans()) else contextlib.nullcontext(), recorded_launches() as seen:
        actual = with_gradients(ours, tensors, grad)
    assert (actual[0].dtype, bool(seen)) == (grad.dtype, BACKEND != "torch")
    for found, expected in zip(actual, exact(reference, tensors, grad), strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_a_large_mean_costs_no_accuracy(layout):
    x = layout(torch.arange(10000.0, 10008, device=DEVICE).reshape(1, 2, 2, 2))
    with runs("norm_one_pass"):
        mean, inv_std = fo.norm_stats(x, "group", 1)
    assert (mean.item(), inv_std.item()) == (10003.5, pytest.approx(0.436435, abs=5e-7))


def test_elements_beyond_a_short_row_do_not_count():
    x = tensor([[[1.0, 2, 3]]])
    assert fo.norm_stats(x, "instance", eps=0)[1].item() ** -2 == pytest.approx(2 / 3)
    assert fo.norm_stats(x, "instance", eps=0, unbiased=True)[1].item() == pytest.approx(1)


@pytest.mark.parametrize("place", [0, 4097, -1])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_an_outlier_or_a_drift_costs_no_accuracy(place, layout):
    x = normal((1, 2, 140000), torch.float32, mean=100)
    x[0, 0, place] = 1e6
    x[0, 1] += torch.linspace(0, 1e4, 140000, device=DEVICE)
    with runs("norm_stats_partial", "norm_stats_merge"):
        actual = torch.stack(fo.norm_stats(layout(x), "instance"))
    expected = torch_stats(x.double(), numbers(x.shape, "instance", None, False), 1e-5)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=0)


def test_sums_of_16_bit_numbers_do_not_overflow():
    mean, inv_std = fo.norm_stats(tensor([[6e4, -6e4] * 40], torch.float16), "layer")
    assert (mean.item(), inv_std.item()) == (0, pytest.approx(1 / 6e4))


@pytest.mark.parametrize("split", [False, True])
def test_the_partials_dtype(split):
    x, number = normal((2, 4, 50), torch.float32, mean=1e4), numbers((2, 4, 50), "batch", None, False)
    with in_chunks() if split else contextlib.nullcontext():
        wide = fo.norm_stats(x, "batch", eps=1e-3, partials_dtype=torch.float64)
        narrow = fo.norm_stats((x - 1e4).half(), "batch", eps=1e-3, partials_dtype=torch.float16)
    expected = torch_stats(x.double(), number)
    torch.testing.assert_close(torch.stack(wide), expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(torch.stack(narrow), torch_stats((x - 1e4).half().double(), number).half())
    assert_near(fo.whiten(x, *wide, "batch"), (x - expected[0, number]) * expected[1, number])
    for _ in range(2):
        with pytest.warns(UserWarning, match="narrower"):
            assert fo.norm_stats(x, "batch", partials_dtype=torch.bfloat16)[0].dtype == torch.float32


@pytest.mark.parametrize(("kind", "strided"), GROUPINGS)
def test_gradcheck_through_both_halves(kind, strided):
    def normalise(x):
        grouping = (kind, 2 if kind == "group" else None)
        mean, inv_std = fo.norm_stats(x, *grouping, strided=strided, unbiased=strided)
        return fo.whiten(x, mean / 2, inv_std, *grouping, strided=strided)

    x = randn(2, 4, 3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(normalise, x, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(normalise, x, fast_mode=True)


def test_statistics_of_nothing():
    assert [t.shape for t in fo.norm_stats(randn(0, 4, 3), "group", 2)] == [(0,), (0,)]
    x = randn(0, 4, 3, requires_grad=True)
    mean, inv_std = fo.norm_stats(x, "batch")
    assert torch.stack([mean, inv_std]).isnan().tolist() == [[True] * 4] * 2
    assert torch.autograd.grad(fo.whiten(x, mean, inv_std, "batch").sum(), x)[0].shape == x.shape


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("rank 2 or more", lambda x: fo.norm_stats(x[0, 0], "batch")),
        ("divide the 6 channels", lambda x: fo.norm_stats(x, "group", 4)),
        ("kind must be one of", lambda x: fo.norm_stats(x, "frame", 2)),
        ("kind must be one of", lambda x: fo.whiten(x, randn(6), randn(6), "channel_rms")),
        ("input must be float16", lambda x: fo.norm_stats(x.int(), "layer")),
        ("partials_dtype must be", lambda x: fo.norm_stats(x, "layer", partials_dtype=torch.int32)),
        (r"inv_std must have shape \(4,\)", lambda x: fo.whiten(x, randn(4), randn(2), "group", 2)),
        ("mean must be a tensor", lambda x: fo.whiten(x, 0.0, randn(2), "layer")),
    ],
)
def test_bad_arguments(message, call):
    with runs(), pytest.raises((ValueError, TypeError), match=message):
        call(randn(2, 6, 3))

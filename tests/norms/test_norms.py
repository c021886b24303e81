"""The norms and their epilogues, forward and backward, against torch in float64."""

import contextlib
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops.geometry import norm_tiles

from ..helpers import BACKEND, DEVICE, any_view, assert_same_bits, channels_last, randn, recorded_launches, runs, tensor
from ..sources import patched
from .reference import (
    FLOATS,
    KINDS,
    MODES,
    Call,
    activations,
    assert_near,
    epilogues,
    exact,
    fewer_examples,
    in_chunks,
    normal,
    with_gradients,
)

both_layouts = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])


def check(call, tensors, grad=None, roundings=1):
    """A border's gradient is rounded once before the norm sees it, which ``roundings`` can allow for."""
    x = tensors[0]
    grad = (
        normal(call.torchs(*(t if t is None else t.double() for t in tensors)).shape, x.dtype) if grad is None else grad
    )
    with recorded_launches() as seen:
        actual = with_gradients(call.ours, tensors, grad)
    assert [t.dtype for t in actual] == [t.dtype for t in (x, *tensors) if t is not None]
    for number, (ours, expected) in enumerate(zip(actual, exact(call.torchs, tensors, grad), strict=True)):
        summed = number and roundings > 1
        assert_near(
            ours, expected, x.dtype if summed or ours.itemsize > x.itemsize > 2 else None, roundings if summed else 1
        )
    return actual, [launch.kernel.__name__.removesuffix("_kernel") for launch in seen]


def with_affine(x):
    return [x, normal(x.shape[1:2], x.dtype), normal(x.shape[1:2], x.dtype)]


@both_layouts
@pytest.mark.parametrize("kind", KINDS)
def test_small_statistics_take_one_kernel(kind, layout):
    x = layout(normal((2, 24, 3, 8), torch.float32))
    (y, gradient, *_), kernels = check(Call(kind, 3), with_affine(x))
    assert y.stride() == gradient.stride() == x.stride()
    two_passes = ["norm_backward_partial", "norm_backward_merge", "norm_backward_input"]
    if kind in ("rms", "layer"):
        expected = ["channel_norm", "channel_norm_backward", "norm_backward_merge"]
    elif kind == "eval":
        expected = ["norm_forward", "norm_backward_one_pass"]
    elif kind == "batch":
        expected = ["norm_one_pass", "norm_backward_one_pass"]
    elif kind == "strided" and layout is channels_last:
        expected = ["norm_one_pass", "norm_forward", *two_passes]
    else:
        expected = ["norm_one_pass", "norm_backward_one_pass", "norm_backward_merge"]
    assert kernels == ([] if BACKEND == "torch" else expected)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, pytest.param(channels_last, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["group", "frame", "instance", "batch"])
def test_large_statistics_are_split_and_merged(kind, layout):
    x = layout(normal((1, 2, 2 if kind == "frame" else 1, 260, 520), torch.bfloat16))
    _, kernels = check(Call(kind, act="silu"), with_affine(x))
    expected = [
        "norm_stats_partial",
        "norm_forward",
        "norm_backward_partial",
        "norm_backward_merge",
        "norm_backward_input",
    ]
    assert kernels == ([] if BACKEND == "torch" else expected)


@pytest.mark.parametrize("kind", KINDS)
@fewer_examples
@given(data=st.data())
def test_any_layout_dtype_and_epilogue(kind, data):
    (shape, groups), dtype = data.draw(activations(3 if kind == "frame" else 2)), data.draw(st.sampled_from(FLOATS))
    field = math.prod(shape[2:])
    assume(field * shape[0] <= 48 and {"instance": field, "batch": field * shape[0]}.get(kind, 2) > 1)
    widths, modes, frames = data.draw(epilogues(shape))
    call = Call(kind, groups, data.draw(st.sampled_from([None, "silu", "gelu"])), widths, modes)

    def drawn(shape, dtype):
        layout = data.draw(st.sampled_from([torch.Tensor.contiguous, channels_last, None] if shape[1:] else [None]))
        return layout(normal(shape, dtype)) if layout else any_view(data, shape, dtype, normal)

    vector = st.sampled_from([None, dtype, torch.promote_types(dtype, torch.float32)])
    tensors = [
        drawn(shape, dtype),
        *(kind and drawn(shape[1:2], kind) for kind in (data.draw(vector), data.draw(vector))),
    ]
    tensors.append(None if frames is None else drawn((*shape[:2], frames, *shape[3:]), dtype))
    padded = call.torchs(*(t if t is None else t.double() for t in tensors)).shape
    # Split, or with padded channels, a channel norm has a program for each position: slow under the interpreter.
    is_long = kind in ("rms", "layer") and math.prod(padded) > 8 * padded[1]
    assume(not (is_long and any(widths[2 * len(shape) - 4 :][:2])) and math.prod(padded) < 20000)
    with in_chunks(data.draw(st.booleans())) if not is_long and data.draw(st.booleans()) else contextlib.nullcontext():
        _, kernels = check(call, tensors, drawn(tuple(padded), dtype), 1 if modes == "constant" else 16)
    assert bool(kernels) == (BACKEND != "torch")


@both_layouts
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["group", "frame", "rms"])
def test_the_epilogue_is_a_pad_of_the_norm_in_the_same_pass(kind, mode, layout):
    x, prefix = (layout(normal((1, 8, frames, 4, 6), torch.bfloat16)) for frames in (2, 1))
    prefix[0, 0, 0, 0, :2] = tensor([-0.0, math.nan])
    widths = (1, 1, 2, -1, 4, 1)
    expected = fo.pad(Call(kind, act="relu").ours(x), widths, mode, prefix=prefix)
    with runs(*{"group": ["norm_one_pass"], "frame": ["norm_one_pass", "norm_forward"], "rms": ["channel_norm"]}[kind]):
        actual = Call(kind, 2, "relu", widths, mode).ours(x, prefix=prefix)
    assert actual.stride() == expected.stride()
    torch.testing.assert_close(actual, expected, equal_nan=True)
    if mode == "constant":
        assert_same_bits(actual[:, :, 4], expected[:, :, 4])


def test_a_prefix_is_cast_to_the_result_and_gets_a_gradient_of_its_own_dtype():
    x, prefix = normal((1, 2, 3), torch.float16), tensor([[[0.1], [1e9]]], torch.float64, requires_grad=True)
    y = fo.group_norm(x, 1, prefix=prefix, pad=(2, 0), pad_mode="replicate")
    assert_same_bits(y[..., :3], prefix.half().expand(1, 2, 3))
    assert_same_bits(torch.autograd.grad(y.sum(), prefix)[0], torch.full_like(prefix, 3))


@pytest.mark.parametrize("center", [False, True])
@both_layouts
@pytest.mark.parametrize("channels", [1, 5, 96, 200, 320, 4100])
def test_channel_norms_of_any_width(channels, layout, center):
    check(
        Call("layer" if center else "rms", act="silu"), with_affine(layout(normal((2, channels, 2, 4), torch.float32)))
    )


@pytest.mark.parametrize("kind", ["rms", "layer", "group"])
def test_more_channels_than_a_program_holds(kind):
    _, kernels = check(Call(kind, 1), with_affine(normal((2, 2**14 + 8), torch.float32))[:1])
    assert ("norm_backward_input" in kernels) == (BACKEND != "torch")


@both_layouts
@pytest.mark.parametrize("kind", ["group", "frame", "batch", "layer"])
def test_an_epilogue_may_pad_and_crop_channels_and_samples(kind, layout):
    call = Call(kind, 2, "relu", (0, 0, -1, 2, 1, -1), ("constant", "reflect", "constant"))
    check(call, [*with_affine(layout(normal((3, 4, 2), torch.float64))), normal((3, 4, 1), torch.float64)])


@pytest.mark.parametrize("kind", ["group", "eval", "layer"])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(kind, wanted, split):
    tensors, call = (
        [*with_affine(normal((1, 4, 3), torch.float64)), normal((1, 4, 1), torch.float64)],
        Call(kind, act="silu"),
    )
    grad = normal((1, 4, 4), torch.float64)
    expected = exact(call.torchs, tensors, grad)[1 + wanted]
    tensors[wanted].requires_grad_()
    with in_chunks() if split else contextlib.nullcontext():
        assert_near(torch.autograd.grad(call.ours(*tensors), tensors[wanted], grad)[0], expected)


@patched(norm_tiles, _FULL_GPU=2)
def test_programs_that_sum_the_parameters_of_several_samples():
    check(Call("group"), with_affine(normal((7, 6, 11), torch.float32)))


@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck_and_double_backward(kind):
    call = Call(kind, 2, "gelu" if kind in KINDS[::2] else "silu", (1, 2, 1, 0), ("reflect", "constant"))
    batch, frames = (2, 3) if kind == "group" else (1, 1 + (kind == "frame"))
    tensors = [*with_affine(normal((batch, 4, frames, 5), torch.float64)), normal((batch, 4, 1, 5), torch.float64)]
    tensors = [t.requires_grad_() for t in tensors]
    assert torch.autograd.gradcheck(call.ours, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call.ours, tensors, fast_mode=True, check_fwd_over_rev=True)
    grad = torch.randn_like(call.ours(*tensors))
    with_graph = torch.autograd.grad(call.ours(*tensors), tensors, grad, create_graph=True)
    for actual, expected in zip(with_graph, exact(call.torchs, tensors, grad)[1:], strict=True):
        assert_near(actual.detach(), expected)


@pytest.mark.parametrize("kind", ["group", "batch", "rms"])
def test_backward_saves_no_activation_but_the_input(kind):
    x, prefix, saved = randn(2, 4, 5, 6, requires_grad=True), randn(2, 4, 3, 6, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = Call(kind, 2, "silu", (1, 1), "reflect").ours(x, prefix=prefix)
    assert [t.data_ptr() for t in saved if t.numel() > 16] == [x.data_ptr()]
    y.sum().backward()


def test_backward_leaves_the_gradient_alone_and_notices_a_changed_input():
    x, grad = randn(2, 4, 5, requires_grad=True), randn(2, 4, 7)
    hidden, before = x * 1, grad.clone()
    y = fo.group_norm(hidden, 2, pad=(1, 1), pad_mode="reflect").relu_()
    torch.autograd.grad(y, x, grad, retain_graph=True)
    assert_same_bits(grad, before)
    hidden.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y, x, grad)


@both_layouts
@pytest.mark.parametrize("kind", ["group", "batch", "layer"])
def test_every_run_gives_the_same_bits(kind, layout):
    shape = (4, 64, 96, 96) if DEVICE == "cuda" else (2, 8, 4, 4)
    tensors, grad = with_affine(layout(normal(shape, torch.float32))), normal(shape, torch.float32)
    first, second = (with_gradients(Call(kind, act="silu").ours, tensors, grad) for _ in range(2))
    for a, b in zip(first, second, strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("split", [False, True])
def test_a_value_that_is_not_finite_spoils_only_its_statistic(bad, split):
    x = randn(2, 6, 5)
    x[1, 4, 2] = bad
    with in_chunks() if split else contextlib.nullcontext():
        y = fo.group_norm(x, 2, act="relu", pad=(0, 1))
    spoiled = torch.zeros_like(y, dtype=torch.bool)
    spoiled[1, 3:, :5] = True
    assert torch.equal(y.isnan(), spoiled)


@pytest.mark.parametrize("kind", ["group", "instance", "layer"])
def test_a_constant_input_gives_the_bias(kind):
    x, bias = torch.full((2, 6, 7), 1234.567, device=DEVICE), randn(6)
    torch.testing.assert_close(Call(kind).ours(x, randn(6), bias), bias[:, None].expand_as(x), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(0, 4, 3, 2), (2, 4, 0, 2), (2, 0, 3, 2)])
def test_empty_inputs(kind, shape):
    tensors = [*with_affine(randn(shape)), randn(*shape[:2], 1, 2)]
    expected = F.pad(torch.cat([tensors[3], tensors[0]], 2), (1, 0))
    y, *gradients = with_gradients(Call(kind, pad=(1, 0)).ours, tensors, torch.ones_like(expected))
    assert_same_bits(y, expected)
    for actual, like, value in zip(gradients, tensors, (0, 0, 0, 1), strict=True):
        assert torch.equal(actual, torch.full_like(like, value))


def test_a_crop_may_leave_nothing():
    x, mean, var = randn(3, 2, 4, requires_grad=True), tensor([0.0, 0]), tensor([1.0, 1])
    y = fo.batch_norm(x, mean, var, training=True, momentum=1, pad=(-2, -2))
    assert y.shape == (3, 2, 0)
    torch.testing.assert_close(mean, x.detach().mean((0, 2)))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("how", ["function", "operator", "split", "merged once"])
@pytest.mark.parametrize("dtypes", [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2])
def test_running_statistics_follow_torch(name, how, dtypes):
    ours = getattr(torch.ops.fillops if how == "operator" else fo, name)
    storage = normal((2, 13), dtypes[1]).abs()
    expected, before = storage.double(), storage._version
    for step, measures in enumerate((True, True, False)):
        x = channels_last(normal((3, 6, 4, 2), dtypes[0], mean=step)).requires_grad_(step == 1)
        with in_chunks(how == "merged once") if how in ("split", "merged once") else contextlib.nullcontext():
            y = ours(x, *storage[:, 1::2], None, None, measures, 0.25)
        running = [row.contiguous() for row in expected[:, 1::2]]
        assert_near(y.detach(), getattr(F, name)(x.detach().double(), *running, None, None, measures, 0.25))
        expected[:, 1::2] = torch.stack(running)
        assert_near(storage, expected)
        expected.copy_(storage)
    assert storage._version > before
    assert not storage.requires_grad


def test_one_strided_group_is_an_ordinary_one():
    check(Call("strided", 1), with_affine(normal((1, 2), torch.float16)))


def test_training_takes_an_eps_of_zero():
    assert fo.batch_norm(tensor([[1.0], [5.0]]), None, None, training=True, eps=0).tolist() == [[-1], [1]]


def test_an_empty_batch_leaves_the_running_statistics():
    for function in (fo.batch_norm, fo.instance_norm):
        mean, var = tensor([1.0, 2]), tensor([3.0, 4])
        assert function(randn(0, 2, 3), mean, var, None, None, True).shape == (0, 2, 3)
        assert (mean.tolist(), var.tolist()) == ([1, 2], [3, 4])


def test_arguments_in_the_other_forms_that_torch_takes():
    x, weight = randn(3, 4, 5), randn(4, 1)
    actual = fo.batch_norm(x, None, None, weight, weight.t(), True, tensor(0.5), np.float32(0.5))
    torch.testing.assert_close(actual, F.batch_norm(x, None, None, weight[:, 0], weight[:, 0], True, eps=0.5))
    torch.testing.assert_close(fo.group_norm(x, np.int64(2), eps=1), F.group_norm(x, 2, eps=1))
    torch.testing.assert_close(fo.group_norm(torch._neg_view(x), 2), F.group_norm(-x, 2))
    assert fo.channel_norm(x.to("meta"), pad=[1, 1], pad_mode=["edge"]).shape == (3, 4, 7)


@pytest.mark.parametrize("kind", ["group", "instance", "batch", "layer"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_autocast_gives_the_dtype_that_torch_gives(kind, dtype):
    x, *affine = with_affine(normal((2, 4, 3, 2), dtype))
    tensors, call = [x, *(t.to(torch.promote_types(dtype, torch.float32)) for t in affine)], Call(kind, act="silu")
    grad = normal(x.shape, dtype)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual, expected_dtype = with_gradients(call.ours, tensors, grad), call.torchs(*tensors).dtype
    assert actual[0].dtype == expected_dtype
    for ours, expected in zip(actual, exact(call.torchs, tensors, grad), strict=True):
        assert_near(ours, expected)


def ones(*shape, **options):
    return torch.ones(shape, **{"device": DEVICE, **options})


BAD_CALLS = {
    "rank 2 or more": lambda x, m, v: fo.batch_norm(x[0, 0], m, v, training=True),
    "num_groups must divide the 6 channels, got 4": lambda x, m, v: fo.group_norm(x, 4),
    "num_groups must be a positive": lambda x, m, v: fo.group_norm(x, 0),
    "num_groups takes integers": lambda x, m, v: fo.group_norm(x, 2.0),
    "per_frame needs": lambda x, m, v: fo.group_norm(x[..., 0], 2, per_frame=True),
    r"weight must have shape \(6,\)": lambda x, m, v: fo.batch_norm(x, m, v, ones(5), training=True),
    r"bias must have shape \(6,\)": lambda x, m, v: fo.channel_norm(x, None, ones(6, 1)),
    "weight must be float16": lambda x, m, v: fo.instance_norm(x, m, v, ones(6).long()),
    "weight must be a tensor": lambda x, m, v: fo.group_norm(x, 2, [1] * 6),
    "bias must be on the device": lambda x, m, v: fo.group_norm(x, 2, None, ones(6, device="meta")),
    "input must be a tensor": lambda x, m, v: fo.channel_norm(None),
    "input must be float16": lambda x, m, v: fo.group_norm(x.long(), 2),
    "dense and strided": lambda x, m, v: fo.group_norm(x.to_sparse(), 2),
    r"running_var must have shape \(6,\)": lambda x, m, v: fo.batch_norm(x, m, v[:5], training=True),
    r"running_mean must have shape \(6,\)": lambda x, m, v: fo.instance_norm(x, m[:5], v, use_input_stats=False),
    "must not be expanded": lambda x, m, v: fo.batch_norm(x, m, v[:1].expand(6), training=True),
    "must not require one": lambda x, m, v: fo.batch_norm(x, m, ones(6, requires_grad=True), training=True),
    "both be None": lambda x, m, v: fo.batch_norm(x, m, None, training=True),
    "must be given unless": lambda x, m, v: fo.batch_norm(x, None, None),
    "more than 1 value for each statistic of batch": lambda x, m, v: fo.batch_norm(x[:1, :, 0], m, v, training=True),
    "more than 1 value for each statistic of instance": lambda x, m, v: fo.instance_norm(x[..., :1], m, v),
    "eps must be a number": lambda x, m, v: fo.group_norm(x, 2, eps=None),
    "eps must not be negative": lambda x, m, v: fo.batch_norm(x, m, v, training=True, eps=-1),
    "act must be None": lambda x, m, v: fo.batch_norm(x, m, v, training=True, act="swish"),
    "got <function relu": lambda x, m, v: fo.group_norm(x, 2, act=F.relu),
    "mode must be one of": lambda x, m, v: fo.batch_norm(x, m, v, training=True, pad=(1, 1), pad_mode="zeros"),
    "two widths": lambda x, m, v: fo.instance_norm(x, m, v, pad=(1,)),
    "pad must fit in 64 bits": lambda x, m, v: fo.batch_norm(x, m, v, training=True, pad=(2**63, 0)),
    "use pad_dims": lambda x, m, v: fo.group_norm(x, 2, pad=np.ones((1, 2), int)),
    "momentum must be a number": lambda x, m, v: fo.batch_norm(x, m, v, training=True, momentum=np.ones(2)),
    "crops more": lambda x, m, v: fo.batch_norm(x, m, v, training=True, pad=(-4, 0)),
    "prefix must have the shape": lambda x, m, v: fo.batch_norm(x, m, v, training=True, prefix=x[:1]),
    "a prefix needs": lambda x, m, v: fo.channel_norm(x[..., 0], prefix=x[..., 0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_raise_before_any_write(message):
    mean, var = ones(6), ones(6)
    with runs(), pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        BAD_CALLS[message](randn(2, 6, 3), mean, var)
    assert mean.tolist() == var.tolist() == [1] * 6


@pytest.mark.parametrize("freed", range(5))
def test_a_tensor_whose_storage_was_freed_is_refused(freed):
    tensors = [randn(2, 6, 3), ones(6), ones(6), ones(6), ones(6)]
    fo.batch_norm(*tensors, training=True)
    tensors[freed].untyped_storage().resize_(0)
    with runs(), pytest.raises(ValueError, match="bytes of storage"):
        fo.batch_norm(*tensors, training=True)


def test_running_statistics_from_inference_mode_are_not_changed_outside_it():
    with torch.inference_mode():
        var = ones(6)
    mean = ones(6)
    with pytest.raises(RuntimeError, match="inference tensor"):
        fo.batch_norm(randn(2, 6), mean, var, training=True)
    assert mean.tolist() == [1] * 6


def test_a_repeated_call_notices_whatever_has_changed():
    """Each call looks like the one before it, apart from one thing."""
    storage, weights, call = normal((49,), torch.float32), normal((12,), torch.float32), Call("group")
    x, weight = storage[:48].view(2, 4, 6), weights[:4]
    for tensors in [
        *[(x, weight, weight), (x, weight, weights[4:8]), (x, None, weight), (x, weight, None)],
        *[
            (x, weights[1:5], None),
            (x, weights[::3], None),
            (x, weight.half(), None),
            (x, torch._neg_view(weight), None),
        ],
        *[(x, weight, None), (storage[1:].view(x.shape), weight, None), (x, weight.clone().requires_grad_(), None)],
    ]:
        expected = call.torchs(*(t if t is None else t.double() for t in tensors))
        for _ in range(2):
            actual = call.ours(*tensors)
            assert actual.requires_grad == expected.requires_grad
            assert_near(actual.detach(), expected.detach())
    with pytest.raises(ValueError, match="weight must have shape"):
        call.ours(x, weights[:8])


def test_a_repeated_call_takes_each_momentum_and_follows_autocast():
    x, mean, var = tensor([[1.0], [3.0]]), tensor([0.0]), tensor([0.0])
    for momentum, expected in ((0.5, 1), (0.25, 1.25), (1, 2)):
        fo.batch_norm(x, mean, var, training=True, momentum=momentum)
        assert (mean.item(), var.item()) == (expected, expected)
    x = randn(2, 4).bfloat16()
    for enabled in (False, True, True, False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=enabled):
            assert fo.group_norm(x, 2).dtype == F.group_norm(x, 2).dtype

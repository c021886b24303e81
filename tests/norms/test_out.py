"""``out=`` on the norms and on ``epilogue``: any view, in place, and all that it refuses."""

import contextlib
import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import torch_fillops as fo

from ..helpers import (
    BACKEND,
    DEVICE,
    DISPATCHED,
    assert_same_bits,
    channels_last,
    python_calls,
    randn,
    recorded_launches,
    runs,
    tensor,
    views,
    watched,
)
from .reference import FLOATS, KINDS, Call, activations, assert_near, epilogues, fewer_examples, in_chunks, normal
from .steps import in_any_layout, result_shape

both_doors = pytest.mark.parametrize("door", [contextlib.nullcontext, watched], ids=["route", "dispatcher"])


@pytest.mark.parametrize("kind", [*KINDS, "none"])
@fewer_examples
@given(data=st.data())
def test_out_may_be_any_view_and_nothing_around_it_changes(kind, data):
    shape, groups = data.draw(activations(3 if kind == "frame" else 2))
    field = math.prod(shape[2:])
    assume(field * shape[0] <= 48 and {"instance": field, "batch": field * shape[0]}.get(kind, 2) > 1)
    (widths, modes, frames), (dtype, own) = (
        data.draw(epilogues(shape)),
        data.draw(st.tuples(*[st.sampled_from(FLOATS)] * 2)),
    )
    assume(len(widths) <= 2 * len(shape) - 4 or kind not in ("rms", "layer"))
    call, operands = Call(kind, groups, "silu", widths, modes), {"x": in_any_layout(data, shape, dtype)}
    operands |= {"residual": in_any_layout(data, shape, dtype)} if data.draw(st.booleans()) else {}
    operands |= {} if frames is None else {"prefix": normal((*shape[:2], frames, *shape[3:]), own)}
    view = data.draw(views(st.just(result_shape(call, operands)), expanded=False))
    storage = normal((view.storage_size,), own)
    before, out = storage.clone(), view.of(storage)
    with data.draw(st.sampled_from([contextlib.nullcontext, watched]))(), recorded_launches() as seen:
        assert call.ours(**operands, out=out) is out
    assert bool(seen) == (BACKEND != "torch")
    expected = call.torchs(**{name: operand.double() for name, operand in operands.items()})
    assert_near(out, expected, torch.float32 if own == torch.float64 and kind == "eval" else own)
    view.of(before).copy_(out)
    assert_same_bits(storage, before)


@both_doors
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])
@pytest.mark.parametrize("name", ["x", "residual"])
@pytest.mark.parametrize("kind", ["group", "split", "layer", "none"])
def test_out_may_be_the_input_or_the_residual(kind, name, layout, door):
    shape = (4, 64, 48, 48) if DEVICE == "cuda" else (2, 8, 3, 4)
    call = Call("group" if kind == "split" else kind, 2, "gelu")
    operands = {name: layout(normal(shape, torch.float32)) for name in ("x", "residual")}
    with in_chunks(merged_once=True) if kind == "split" else contextlib.nullcontext():
        expected, version = call.ours(**operands), operands[name]._version
        with door():
            call.ours(**operands, out=operands[name].view(shape))
    assert_same_bits(operands[name], expected)
    assert operands[name]._version > version


@both_doors
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])
def test_one_half_of_a_buffer_may_be_made_from_the_other(layout, door):
    buffer = layout(randn(2, 8, 3, 4))
    expected = torch.cat([torch.nn.functional.instance_norm(buffer[:, 4:]), buffer[:, 4:]], 1)
    with door(), runs("norm_one_pass"):
        fo.instance_norm(buffer[:, 4:], out=buffer[:, :4])
    torch.testing.assert_close(buffer, expected)


@both_doors
@pytest.mark.parametrize("function", [fo.batch_norm, fo.instance_norm])
def test_out_with_running_statistics(function, door):
    x, out, running = randn(3, 2, 5), randn(3, 2, 5), [[tensor([0.0, 0]), tensor([1.0, 1])] for _ in range(2)]
    with door():
        function(x, *running[0], None, None, True, out=out)
    torch.testing.assert_close(out, getattr(torch.nn.functional, function.__name__)(x, *running[1], None, None, True))
    torch.testing.assert_close(*running)


def test_a_lazily_negated_out_or_input():
    x, out = randn(2, 3), randn(2, 3)
    fo.epilogue(x, act="relu", out=torch._neg_view(out))
    assert torch.equal(out, -x.relu())
    assert torch.equal(fo.epilogue(torch._neg_view(x), act="relu", out=out), (-x).relu())


BAD_OUTS = {
    r"shape of the result, \(2, 4, 4\), got \(2, 4, 3\)": lambda x, b: dict(out=b[1, ..., :3]),
    "dtype of the result": lambda x, b: dict(out=b[1], out_dtype=torch.float16),
    "result must be float16": lambda x, b: dict(out=b[1].view(torch.int32)),
    "out must be on the device": lambda x, b: dict(out=b[1].to("meta")),
    "out must be a tensor": lambda x, b: dict(out=[]),
    "not overlap itself": lambda x, b: dict(out=b[1, :1].expand(2, 4, 4)),
    "be input itself or share no memory": lambda x, b: dict(out=x.mT),
    "input itself or share": lambda x, b: dict(out=b.flatten()[1:33].view(2, 4, 4)),
    "be residual itself": lambda x, b: dict(out=b[1], residual=b[1].mT),
    "share no memory with input": lambda x, b: dict(out=x, pad=(1, -1)),
    "share no memory with scale": lambda x, b: dict(out=b[1], scale=b[1]),
    "share no memory with weight": lambda x, b: dict(out=b[1], weight=b[1, 0, 0]),
    "share no memory with prefix": lambda x, b: dict(out=b[1], prefix=b[1, :, :, :1], pad=(0, -1)),
    "must not require grad": lambda x, b: dict(out=b[1], shift=randn(4, requires_grad=True)),
    "its tensors must not require": lambda x, b: dict(out=b[1].detach().requires_grad_()),
}


@both_doors
@pytest.mark.parametrize("message", BAD_OUTS)
def test_a_bad_out_raises_before_any_write(message, door):
    buffer, mean, var = randn(2, 2, 4, 4), tensor([0.0] * 4), tensor([1.0] * 4)
    before, options = buffer.clone(), BAD_OUTS[message](buffer[0], buffer)
    with door(), runs(), pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        fo.batch_norm(buffer[0], mean, var, training=True, **options)
    assert_same_bits(buffer, before)
    assert mean.tolist() == [0] * 4


def test_a_repeated_call_notices_a_new_overlap_and_an_inference_tensor():
    storage = randn(96)
    x, apart, overlapping = (storage[start : start + 32].view(2, 16) for start in (0, 64, 16))
    fo.epilogue(x, out=apart)
    with python_calls(*DISPATCHED) as dispatched:
        torch.ops.fillops.epilogue(x, out=apart)
        fo.epilogue(x, out=apart)
    assert BACKEND == "torch" or len(dispatched) <= 2
    with runs(), pytest.raises(ValueError, match="share no memory"):
        fo.epilogue(x, out=overlapping)
    with torch.inference_mode():
        frozen = fo.epilogue(x, out=torch.empty_like(x))
    with runs(), pytest.raises(RuntimeError, match="inference tensor"):
        fo.epilogue(x, out=frozen)


def test_out_takes_parameters_without_grad_mode_and_refuses_tangents():
    x, out, bias = randn(2, 3), randn(2, 3), torch.nn.Parameter(randn(3))
    with torch.no_grad():
        assert torch.equal(fo.epilogue(x, input_bias=bias, out=out), x + bias)
    with forward_ad.dual_level(), runs(), pytest.raises(NotImplementedError, match="out does not support forward"):
        fo.epilogue(forward_ad.make_dual(x, x), out=out)


def into_halves(norm, x, skip):
    buffer = x.new_zeros(x.shape[0], 2 * x.shape[1], x.shape[2] + 2)
    norm(x, buffer[:, x.shape[1] :], pad=(1, 1))
    norm(skip, skip)
    fo.pad(skip, (2, 0), "replicate", out=buffer[:, : x.shape[1]])
    copy = x.clone()
    return buffer, norm(x.flip(2), copy, residual=x), skip


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_out_in_a_compiled_graph(dynamic):
    def norm(x, out, **steps):
        return fo.group_norm(x, 2, act="leaky_relu", act_arg=0.25, out=out, **steps)

    compiled = torch.compile(into_halves, fullgraph=True, dynamic=dynamic)
    for shape in [(3, 4, 5), (5, 4, 7)][: 1 + dynamic]:
        x, skip = randn(shape), randn(shape)
        with recorded_launches() as seen:
            actual = compiled(norm, x, skip.clone())
        torch.testing.assert_close(actual, into_halves(norm, x, skip))
        assert len(seen) == 4 * (BACKEND != "torch")

"""A call that follows a route gives what the first call would have. ``test_operators.py`` repeats every operator."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fillops as fo

from ..helpers import DEVICE, DISPATCHED, any_view, assert_same_bits, python_calls, randn, recorded_launches, runs

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("front_doors")]
ops = torch.ops.fillops
both_doors = pytest.mark.parametrize("door", [fo, ops], ids=["function", "operator"])


def normal(shape, dtype):
    return randn(*shape).to(dtype)


@given(st.data(), st.sampled_from([fo, ops]))
def test_calls_of_one_shape_keep_their_strides_offsets_and_dtypes_apart(data, door):
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64]))
    x, prefix = any_view(data, (2, 4, 8), dtype, normal), any_view(data, (2, 4, 8), dtype, normal)
    prefix = data.draw(st.sampled_from([prefix, x, None]))
    joined = x if prefix is None else torch.cat([prefix, x], 2)
    assert_same_bits(door.pad(x, (4, 0), prefix=prefix), F.pad(joined, (4, 0)))
    value = data.draw(st.integers(0, 2))
    door.fill_(x, value)
    assert (x == value).all()


@both_doors
def test_a_norms_tensors_are_told_apart_by_place_and_by_alignment(door):
    x, (a, b) = randn(2, 8, 4).movedim(1, 2).contiguous().movedim(2, 1), randn(2, 8)
    odd = randn(9)[1:]
    for weight, bias in [(a, a), (a, b), (b, b), (None, b), (b, None), (a, odd), (odd, a), (a, b), (a, a)]:
        expected = F.group_norm(x, 2) * (1 if weight is None else weight[:, None]) + (
            0 if bias is None else bias[:, None]
        )
        torch.testing.assert_close(door.group_norm(x, 2, weight, bias), expected)


@both_doors
def test_each_call_has_its_own_value(door):
    x = randn(3)
    for value in (1, 1.0, 0.0, -0.0, True, math.nan, -0.0, 0, 2.5):
        door.fill_(x, value)
        for result in (
            x,
            door.full((3,), value, dtype=x.dtype, device=DEVICE),
            door.pad(x[:1], (0, 3), value=value)[1:],
        ):
            assert_same_bits(result, torch.full_like(x, value))
    before = x.clone()
    with pytest.raises(ValueError, match="must fit"):
        door.fill_(x, 1e300)
    assert_same_bits(x, before)


@both_doors
def test_full_follows_the_default_dtype(door):
    assert door.full((2,), 1.5, device=DEVICE).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_bits(door.full((2,), 1.5, device=DEVICE), torch.full((2,), 1.5, device=DEVICE))
    finally:
        torch.set_default_dtype(torch.float32)


@both_doors
@pytest.mark.parametrize("place", [0, 1])
def test_a_storage_that_has_shrunk_is_refused(door, place):
    tensors = [randn(2, 8, 4), randn(8)]
    calls = [lambda: door.group_norm(tensors[0], 2, tensors[1]), lambda: door.zero_(tensors[place])]
    for call in calls:
        call()
    tensors[place].untyped_storage().resize_(16)
    for call in calls:
        with pytest.raises(ValueError, match="bytes of storage"):
            call()


@both_doors
def test_inference_tensors_are_written_only_in_inference_mode(door):
    x, ordinary = randn(2, 3), [randn(3), randn(3)]
    with torch.inference_mode():
        frozen = [vector.clone() for vector in ordinary]
    for write in (lambda pair: door.zero_(pair[0]), lambda pair: door.batch_norm(x, *pair, training=True)):
        with torch.inference_mode():
            write(ordinary)
            write(frozen)
        write(ordinary)
        with pytest.raises(RuntimeError, match="inference tensor"):
            write(frozen)


@both_doors
def test_grad_mode_decides_at_each_call(door):
    x = randn(2, 4, 3, requires_grad=True)
    for enabled in (False, True, False, True):
        with torch.set_grad_enabled(enabled):
            assert door.pad(x, (1, 1)).requires_grad == door.group_norm(x, 2).requires_grad == enabled
    with torch.no_grad():
        door.zero_(x)
    with pytest.raises(RuntimeError, match="leaf"):
        door.zero_(x)


@pytest.mark.gpu
@both_doors
def test_autocast_decides_at_each_call(door):
    x = randn(2, 4, 3).half()
    for enabled in (False, True, False):
        with torch.autocast(DEVICE, enabled=enabled):
            assert door.group_norm(x, 2).dtype == F.group_norm(x, 2).dtype


@both_doors
@pytest.mark.filterwarnings("ignore:.*jit")
def test_all_that_watches_a_thread_sees_a_call_that_has_a_route(door):
    x, seen = randn(2, 3), []

    def call(x=x):
        return door.pad(x, (1, 1))

    def note(self, func, types, args=(), kwargs=None):
        seen.append(str(func))
        return func(*args, **kwargs or {})

    call()
    for base, name in ((TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")):
        with type("Noting", (base,), {name: note})():
            call()
        assert any("fillops.pad" in name for name in seen)
        seen.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    assert "fillops::pad" in {event.name for event in profile.events()}
    with torch.autograd.forward_ad.dual_level():
        dual = call(torch.autograd.forward_ad.make_dual(x, 2 * x))
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent, 2 * call())
    with python_calls(*DISPATCHED) as dispatched:
        torch.func.grad(lambda scale: (scale * call()).sum())(torch.ones((), device=DEVICE))
    assert dispatched
    if hasattr(torch.jit, "trace"):
        assert "fillops::pad" in str(torch.jit.trace(call, x).graph)


@both_doors
def test_a_backward_pass_takes_routes_too(door):
    for repeat in range(2):
        x, weight, bias = leaves = [randn(*shape, requires_grad=True) for shape in ((2, 4, 6), (4,), (4,))]
        with python_calls(*DISPATCHED, "check_call") as slow:
            y = door.pad(door.group_norm(x, 2, weight, bias), (2, 1), "reflect")
            actual = torch.autograd.grad(y, leaves, grad := torch.randn_like(y))
        expected = torch.autograd.grad(F.pad(F.group_norm(x, 2, weight, bias), (2, 1), "reflect"), leaves, grad)
        torch.testing.assert_close(actual, expected)
        assert set(slow) <= (set() if repeat else {"check_call"})


def test_a_route_keeps_no_tensor_and_no_list_of_the_caller():
    x, weight, widths = randn(2, 4, 7, requires_grad=True), randn(4), [1, 2]
    y = ops.pad(fo.group_norm(x, 2, weight), widths, "reflect")
    widths[:] = 2, 1
    expected = torch.autograd.grad(F.pad(F.group_norm(x, 2, weight), (1, 2), "reflect"), x, grad := torch.randn_like(y))
    torch.testing.assert_close(torch.autograd.grad(y, x, grad), expected)
    gone = [weakref.ref(tensor) for tensor in (x, weight, y, grad)]
    del x, weight, y, grad
    gc.collect()
    assert not any(reference() is not None for reference in gone)


def test_an_operator_takes_keywords_and_other_overloads_and_refuses_the_rest():
    x = randn(2, 3)
    with runs(*["pad_gather"] * 3):
        assert torch.equal(ops.pad(pad=[1, 0], input=x, value=2), F.pad(x, (1, 0), value=2))
        assert torch.equal(ops.pad(x, [1, 0], "constant", x[0, 0]), F.pad(x, (1, 0), value=x[0, 0].item()))
        assert torch.equal(ops.pad.default(x, torch.Size([1, 0])), F.pad(x, (1, 0)))
    for args in ([x], [x, 1.5], [x, [1.5, 0]], [x, [1, 0], 3], [x, [1, 0], "constant", "one"]):
        with pytest.raises(RuntimeError, match="fillops::pad"):
            ops.pad(*args)


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_torchscript_still_knows_the_operators():
    def padded(x):
        return torch.ops.fillops.pad(x, [1, 1])

    assert torch.equal(torch.jit.script(padded)(x := randn(3)), F.pad(x, (1, 1)))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_graph_takes_the_routes():
    def block(x, buffer, pad=fo.pad, norm=fo.group_norm, zero=fo.zero_):
        zero(buffer[1:])
        return pad(norm(x, 2), (1, 1), "reflect")

    compiled = torch.compile(block, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    x, buffer = randn(2, 4, 5), torch.ones(3, device=DEVICE)
    compiled(x, buffer.clone())
    with python_calls(*DISPATCHED) as dispatched, recorded_launches() as seen:
        result = compiled(x, buffer)
    assert (dispatched, len(seen), buffer.tolist()) == ([], 3, [1, 0, 0])
    torch.testing.assert_close(result, block(x, buffer, F.pad, F.group_norm, torch.zero_))

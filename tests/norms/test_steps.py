"""The fused steps in every combination, forward and backward, against torch's separate operators in float64."""

import contextlib
import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops.geometry import norm_tiles

from ..helpers import BACKEND, DEVICE, assert_same_bits, channels_last, randn, recorded_launches, runs, tensor
from ..sources import patched
from .reference import (
    ACTIVATIONS,
    FLOATS,
    KINDS,
    MODES,
    WITH_ARG,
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
from .steps import by_name, check, divisor_shapes, in_any_layout, is_at_a_corner, kernels_in, result_shape, statistics

both_layouts = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])
TWO_PASSES = ["norm_backward_partial", "norm_backward_merge", "norm_backward_input"]


def positive(shape, dtype):
    return normal(shape, dtype).abs() + 0.5


def as_large():
    return patched(norm_tiles, _SMALL_ELEMENTS=0, whole_tile=lambda *_: None)


def assert_kernels(kernels, expected):
    assert kernels == ([] if BACKEND == "torch" else expected)


def drawn_operands(data, call, shape, frames):
    dtype = data.draw(st.sampled_from(FLOATS))
    dtypes, line = st.sampled_from([dtype, dtype, torch.float32, torch.bfloat16]), shape[1:2]
    choices = {"input_bias": st.sampled_from([line, shape[:2]]), "residual": st.just(shape)}
    choices |= dict.fromkeys(("scale", "shift"), divisor_shapes(shape))
    choices |= dict.fromkeys(() if call.kind == "none" else ("weight", "bias"), st.just(line))
    operands = {"x": in_any_layout(data, shape, dtype)}
    for name, shapes in choices.items():
        if data.draw(st.booleans(), label=name):
            operands[name] = in_any_layout(data, data.draw(shapes), data.draw(dtypes))
    if call.act in WITH_ARG and (form := data.draw(st.sampled_from([line, line, (1,), 0.75, None]))):
        operands["act_arg"] = form if form == 0.75 else in_any_layout(data, form, data.draw(dtypes), positive)
    if call.kind in ("group", "strided", "frame", "instance") and data.draw(st.integers(0, 3), label="stats") == 3:
        total, sums = (statistics(call, shape),), torch.promote_types(dtype, torch.float32)
        operands |= {"mean": in_any_layout(data, total, sums), "inv_std": in_any_layout(data, total, sums, positive)}
    if data.draw(st.integers(0, 3), label="out_dtype") == 3:
        dtype = operands["out_dtype"] = data.draw(st.sampled_from(FLOATS))
    if frames is not None:
        operands["prefix"] = in_any_layout(data, (*shape[:2], frames, *shape[3:]), dtype)
    return operands, dtype


@pytest.mark.parametrize("kind", [*KINDS, "none"])
@fewer_examples
@given(data=st.data())
def test_any_combination_of_steps(kind, data):
    shape, groups = data.draw(activations(3 if kind == "frame" else 2))
    field = math.prod(shape[2:])
    assume(field * shape[0] <= 48 and {"instance": field, "batch": field * shape[0]}.get(kind, 2) > 1)
    widths, modes, frames = data.draw(epilogues(shape))
    call = Call(kind, groups, data.draw(st.sampled_from([*ACTIVATIONS, None, *WITH_ARG])), widths, modes)
    operands, dtype = drawn_operands(data, call, shape, frames)
    assume(not is_at_a_corner(call, operands))
    padded = result_shape(call, operands)
    # Split, or with padded channels, a channel norm has a program for each position: slow under the interpreter.
    is_long = kind in ("rms", "layer") and math.prod(padded) > 8 * padded[1]
    assume(not (is_long and any(widths[2 * len(shape) - 4 :][:2])) and math.prod(padded) < 20000)
    repeats = len(widths) > 2 * len(shape) - 4 or max(widths, default=0) >= min(shape[2:], default=1)
    is_summed_first = modes != "constant" and (repeats or min(widths) < 0)
    with in_chunks(data.draw(st.booleans())) if not is_long and data.draw(st.booleans()) else contextlib.nullcontext():
        kernels = check(call, in_any_layout(data, padded, dtype), 16 if is_summed_first else 1, **operands)
    assert bool(kernels) == (BACKEND != "torch")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("act", list(filter(None, ACTIVATIONS)))
def test_activations_over_their_whole_range(act, dtype):
    far = [-200, -90, 90, 200] + [-6e4, 6e4] * (act != "snake")  # Its phase there is beyond fp32.
    z = torch.cat([torch.linspace(-12, 12, 481) + 0.003, torch.tensor([-0.0, -1e-4, 1e-4, -0.03, -0.04, *far])])
    x, call = z.to(DEVICE, dtype)[None], Call("none", act=act)
    x = x[:, (x[0].abs() != 3) & (x[0] != 6)]  # Releases of torch differ in their slopes at these corners.
    operands = {"x": x, "act_arg": torch.full_like(x[0], 0.75)} if act in WITH_ARG else {"x": x}
    (ours, tensors), (torchs, _) = by_name(call.ours, operands), by_name(call.torchs, operands)
    rounding, grad = torch.finfo(dtype).eps, torch.ones_like(x)
    noise = min(64 * rounding, 2e-6) * (200 if act == "snake" else 1)
    for actual, expected in zip(with_gradients(ours, tensors, grad), exact(torchs, tensors, grad), strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=4 * rounding, atol=noise)
    assert fo.epilogue(tensor([[math.nan]], dtype), act=act).isnan().all()


def every_step(x, call, small=None):
    """Each operand that a call can have. ``small`` is the shape of its scale and shift."""
    line = x.shape[1:2]
    shapes = {"input_bias": x.shape[:2], "scale": small or line, "shift": small or x.shape[:2], "residual": x.shape}
    shapes |= dict.fromkeys(() if call.kind == "none" else ("weight", "bias"), line)
    layout = torch.Tensor.contiguous if x.is_contiguous() else channels_last
    operands = {name: normal(shape, x.dtype) for name, shape in shapes.items()}
    operands = {name: layout(operand) if operand.dim() > 2 else operand for name, operand in operands.items()}
    return {"x": x, **operands} | ({"act_arg": positive(line, x.dtype)} if call.act in WITH_ARG else {})


@both_layouts
@pytest.mark.parametrize("kind", ["group", "instance", "batch", "eval", "layer", "none"])
def test_all_steps_take_no_more_passes_than_the_norm_alone(kind, layout):
    call, x = Call(kind, 2, "snake", (1, 2, 2, 0), "reflect"), layout(normal((2, 8, 3, 8), torch.bfloat16))
    with as_large():
        kernels = check(call, **every_step(x, call))
    summed = ["norm_stats_partial", "norm_stats_merge", "norm_forward", *TWO_PASSES]
    expected = {
        "instance": summed,
        "layer": ["channel_norm", "channel_norm_backward", "norm_backward_merge"],
        **{kind: ["norm_forward", *TWO_PASSES[:2]] for kind in ("eval", "none")},
    }
    # The gradient of the input's bias needs the sums of the statistics first.
    assert_kernels(kernels, expected.get(kind, [*summed[:-1], "norm_backward_merge", summed[-1]]))


@both_layouts
@pytest.mark.parametrize("kind", ["group", "batch", "none"])
@pytest.mark.parametrize(
    "small", [(2, 8, 2, 3, 2), (2, 8, 1, 2, 4), (1, 4, 2, 1, 16), (2, 8, 2, 6, 16), (2, 1, 2, 6, 1)]
)
def test_a_smaller_modulation_is_upsampled(small, kind, layout):
    call, x = Call(kind, 2, "silu", (1, 0, 0, 0, 1, 0), "replicate"), layout(normal((2, 8, 2, 6, 16), torch.float32))
    kernels = check(call, **every_step(x, call, small), prefix=layout(normal((2, 8, 1, 6, 16), torch.float32)))
    assert kernels.count("pad_backward") + kernels.count("pad_gather") <= 1  # That of the prefix.


@both_layouts
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["group", "frame", "batch", "rms", "none"])
def test_the_backward_pass_reads_a_padded_gradient_in_place(kind, mode, layout):
    call, x = Call(kind, 2, "gelu", (2, 1, 1, 1, 2, 0), mode), layout(normal((2, 4, 3, 5, 6), torch.bfloat16))
    with in_chunks() if kind != "rms" else contextlib.nullcontext():
        kernels = check(call, layout(normal((2, 4, 5, 7, 9), torch.bfloat16)), x=x, residual=x.flip(0))
    assert not any(name.startswith("pad") for name in kernels)


@pytest.mark.parametrize("kind", ["frame", "batch", "layer", "none"])
@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize(
    ("widths", "frames"),
    [((0, 0), 2), ((-1, 2), None), ((4, -1), None), ((0, -1), 4), ((0, 0, -4, 2), None), ((0, 0, 0, 0, 1, -3), None)],
)
def test_a_prefix_or_a_crop_may_leave_little_or_nothing_of_the_input(widths, frames, length, kind):
    widths = tuple(width * length if width < 0 and at < 2 else width for at, width in enumerate(widths))
    call, x = Call(kind, 1, "snake", widths), normal((3, 4, length), torch.float32)
    prefix = {} if frames is None else {"prefix": normal((3, 4, frames), x.dtype)}
    check(call, **every_step(x, call, x.shape), **prefix)
    check(call, x=x, shift=normal((1, 4, 1), x.dtype), **prefix)


@pytest.mark.parametrize("widths", [(30, 0), (-1, 2)])
def test_a_wide_or_cropping_pad_is_summed_first(widths):
    kernels = check(Call("group", 2, "silu", widths, "replicate"), x=normal((1, 4, 6), torch.float64))
    assert any(name.startswith("pad") for name in kernels) == (BACKEND != "torch")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["group", "batch", "eval", "none"])
@pytest.mark.parametrize(("length", "offset", "pad"), [(643, 0, None), (2051, 3, None), (1024, 0, (3, 0))])
def test_long_planes_that_begin_anywhere_are_cut_at_aligned_addresses(length, offset, pad, kind, dtype):
    x = normal((2 * 2 * length + offset,), dtype)[offset:].view(2, 2, length)
    call = Call(kind, 1, "elu", pad, "reflect")
    with as_large(), recorded_launches() as seen:
        check(call, **every_step(x, call))
    edges = [variant.form.grid.edge.value for variant in seen if hasattr(variant.form, "grid")]
    assert any(edges) == (BACKEND != "torch")


@pytest.mark.parametrize("kind", ["batch", "eval", "none"])
def test_short_odd_planes_of_a_batch_are_read_as_columns(kind):
    call, x = Call(kind, act="relu"), normal((64, 8, 3, 3), torch.float16)
    operands = every_step(x, call) | {name: normal((8,), x.dtype) for name in ("input_bias", "shift")}
    with as_large(), recorded_launches() as seen:
        check(call, **operands)
    passes = [variant.form for variant in seen if hasattr(variant.form, "flow")]
    assert [form.flow.grad.vector_size.value > 1 for form in passes[:1]] == [True] * (BACKEND != "torch")


def test_running_statistics_count_the_bias_and_come_from_all_samples():
    for added in (randn(3), randn(4, 3)):
        x, running = randn(4, 3, 5), [[tensor([0.0] * 3), tensor([1.0] * 3)] for _ in range(2)]
        fo.batch_norm(x, *running[0], training=True, input_bias=added)
        torch.nn.functional.batch_norm(x + added[..., None], *running[1], training=True)
        torch.testing.assert_close(*running)


def test_given_statistics_of_frames_are_in_the_order_of_samples_frames_and_groups():
    def expected(x, mean, inv_std):
        mean, inv_std = (row.view(2, 3, 2).movedim(2, 1).repeat_interleave(2, 1)[..., None] for row in (mean, inv_std))
        return (x - mean) * inv_std

    inputs = [randn(*shape).double().requires_grad_() for shape in ((2, 4, 3, 5), (12,), (12,))]
    results = fo.group_norm(inputs[0], 2, per_frame=True, stats=inputs[1:]), expected(*inputs)
    torch.testing.assert_close(*results)
    for is_composed in (False, True):  # A second derivative takes the fallback's gradients on every backend.
        grads = (torch.autograd.grad(y.square().sum(), inputs, None, True, is_composed) for y in results)
        torch.testing.assert_close(*grads)


def test_given_statistics_leave_the_running_ones():
    x, mean, var = randn(2, 3, 5), tensor([0.0] * 3), tensor([1.0] * 3)
    with runs("norm_one_pass", "norm_forward"):
        y = fo.instance_norm(x, mean, var, stats=fo.norm_stats(x, "instance"))
    torch.testing.assert_close(y, torch.nn.functional.instance_norm(x))
    assert (mean.tolist(), var.tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("kind", ["group", "given", "layer", "none"])
def test_each_gradient_alone(kind, split):
    call, x = Call("group" if kind == "given" else kind, 2, "elu"), normal((2, 4, 4), torch.float64)
    operands = every_step(x, call, (2, 4, 2))
    operands |= {"mean": normal((4,), x.dtype), "inv_std": positive((4,), x.dtype)} if kind == "given" else {}
    (ours, tensors), (torchs, _) = by_name(call.ours, operands), by_name(call.torchs, operands)
    for wanted, expected in zip(tensors, exact(torchs, tensors, x)[1:], strict=True):
        with in_chunks() if split else contextlib.nullcontext():
            wanted.requires_grad_()
            assert_near(torch.autograd.grad(ours(*tensors), wanted, x.detach())[0], expected)
            wanted.requires_grad_(False)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_second_derivatives_and_tangents(act):
    call = Call("group" if act in WITH_ARG else "none", 2, act, (1, 0), "reflect")
    function, tensors = by_name(call.ours, every_step(normal((2, 2, 4), torch.float64), call, (1, 2, 2)))
    tensors = [t.requires_grad_() for t in tensors]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = function()
    return result, {t.data_ptr() for t in saved if t.numel() > 16}


def test_backward_saves_only_the_inputs_that_it_needs():
    x, skip, bias = (randn(*shape, requires_grad=True) for shape in ((2, 4, 30), (2, 4, 30), (4,)))
    assert saved_by(lambda: fo.group_norm(x, 2, residual=skip, act="relu"))[1] == {x.data_ptr(), skip.data_ptr()}
    assert saved_by(lambda: fo.group_norm(x, 2, residual=skip))[1] == {x.data_ptr()}
    y, saved = saved_by(lambda: fo.epilogue(x, input_bias=bias, residual=skip))
    grad = torch.randn_like(y)
    gradients = torch.autograd.grad(y, (x, skip, bias), grad)
    assert not saved
    torch.testing.assert_close(gradients, (grad, grad, grad.sum((0, 2))))


@both_layouts
@pytest.mark.parametrize("kind", ["group", "batch", "layer", "none"])
def test_every_run_gives_the_same_bits(kind, layout):
    shape, call = (4, 64, 96, 96) if DEVICE == "cuda" else (2, 4, 4, 4), Call(kind, 2, "snake", (1, 1), "reflect")
    function, tensors = by_name(call.ours, every_step(layout(normal(shape, torch.float32)), call, (1, shape[1], 2, 2)))
    grad = torch.randn_like(function(*tensors))
    for first, second in zip(*(with_gradients(function, tensors, grad) for _ in range(2)), strict=True):
        assert_same_bits(first, second)


def test_steps_that_are_absent_change_no_bits():
    x = tensor([[[-0.0, 0.0, -math.inf, 1e-40]]])
    with recorded_launches() as seen:
        assert_same_bits(fo.epilogue(x), x)
        assert_same_bits(fo.epilogue(x, scale=tensor([2.0]), out_dtype=torch.float64), x.double() * 2)
    assert_kernels(kernels_in(seen), ["norm_forward"] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_running_variance_of_one_breaks_no_tie(dtype, create_graph):
    x, residual = (randn(2, 8, 9, 9).to(dtype) for _ in range(2))
    residual[0] = -x[0]
    mean, var = x.new_zeros(8), x.new_ones(8)
    with runs("norm_forward"):
        result = fo.batch_norm(x.requires_grad_(), mean, var, residual=residual, act="relu")
    expected = (torch.nn.functional.batch_norm(x, mean, var) + residual).relu()
    assert torch.equal(result, expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0] for y in (result, expected)))


def test_the_result_is_rounded_once():
    x, bias = tensor([[256.0]], torch.bfloat16), tensor([1.0], torch.bfloat16)
    assert fo.epilogue(x, input_bias=bias, residual=-x).item() == 1
    assert fo.epilogue(x, input_bias=bias, out_dtype=torch.float32).item() == 257


@pytest.mark.parametrize("shape", [(0, 4, 2), (2, 4, 0), (2, 0, 2)])
@pytest.mark.parametrize("kind", ["group", "eval", "none"])
def test_empty_inputs(kind, shape):
    call = Call(kind, 2, "snake", (1, 0))
    function, tensors = by_name(call.ours, every_step(randn(shape), call, shape))
    y, *gradients = with_gradients(function, tensors, torch.ones(*shape[:2], shape[2] + 1, device=DEVICE))
    for actual, like in zip((y, *gradients), (y.new_empty(*shape[:2], shape[2] + 1), *tensors), strict=True):
        assert torch.equal(actual, torch.zeros_like(like))


def test_a_repeated_call_takes_each_act_arg():
    x = tensor([[-4.0]])
    for function in (fo.epilogue, torch.ops.fillops.epilogue):
        for slope in (0.5, 0.25, 0, 2, tensor([0.75]), tensor(1.5), 0.5):
            assert function(x, act="leaky_relu", act_arg=slope).item() == -4 * slope
        slope = tensor([0.5], requires_grad=True)
        assert torch.autograd.grad(function(x, act="leaky_relu", act_arg=slope), slope)[0].item() == -4


def ones(*shape, **options):
    return torch.ones(shape, **{"device": DEVICE, **options})


BAD_STEPS = {
    r"input_bias must have shape \(6,\) or \(2, 6\), got \(2, 6, 1\)": lambda: dict(input_bias=ones(2, 6, 1)),
    r"scale must have shape .* divide \(2, 6, 4\), got \(2, 6, 3\)": lambda: dict(scale=ones(2, 6, 3)),
    r"shift must have shape .* got \(3,\)": lambda: dict(shift=ones(3)),
    r"scale must have shape .* got \(2, 6, 0\)": lambda: dict(scale=ones(2, 6, 0)),
    r"residual must have shape \(2, 6, 4\)": lambda: dict(residual=ones(1, 6, 4)),
    "residual must be float16": lambda: dict(residual=ones(2, 6, 4).long()),
    "residual must be a tensor": lambda: dict(residual=1.0),
    "shift must be on the device": lambda: dict(shift=ones(6, device="meta")),
    "act_arg is only for .* act='relu'": lambda: dict(act="relu", act_arg=0.5),
    "act_arg is only for .* act=None": lambda: dict(act_arg=ones(6)),
    r"act_arg must have shape \(6,\)": lambda: dict(act="snake", act_arg=ones(1, 6, 1)),
    "act_arg must be a number": lambda: dict(act="elu", act_arg="1"),
    "result must be float16": lambda: dict(out_dtype=torch.int32),
    "out_dtype must be a torch.dtype": lambda: dict(out_dtype="float32"),
}


@pytest.mark.parametrize("message", BAD_STEPS)
def test_bad_steps_raise_before_any_write(message):
    mean, var = ones(6), ones(6)
    with runs(), pytest.raises((ValueError, TypeError), match=message):
        fo.batch_norm(randn(2, 6, 4), mean, var, training=True, **BAD_STEPS[message]())
    assert mean.tolist() == var.tolist() == [1] * 6


def test_bad_statistics_are_refused():
    x = randn(2, 6, 4)
    for call, message in [
        (lambda: fo.group_norm(x, 2, stats=(ones(4), ones(2))), r"inv_std must have shape \(4,\)"),
        (lambda: fo.group_norm(x, 2, stats=ones(2, 4)), "stats must be a pair"),
        (lambda: fo.group_norm(x, 2, stats=(ones(4), None)), "inv_std in stats must be a tensor"),
        (lambda: torch.ops.fillops.group_norm(x, 2, stats=[ones(4)]), "stats must be"),
        (lambda: fo.instance_norm(x, ones(6), ones(6), use_input_stats=False, stats=(ones(12),) * 2), "must be True"),
    ]:
        with runs(), pytest.raises((ValueError, TypeError), match=message):
            call()

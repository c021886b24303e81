"""What each spelling fuses into. Every case is also compared with stock."""

import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo
from torch_fillops._fusion.rules import RULES
from torch_fillops._fusion.scope import Scope

from ..helpers import DEVICE, channels_last, python_calls, randn
from .models import assert_as_stock, check, doubles, program

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def line(rank=2):
    return torch.linspace(0.5, 2, 4, device=DEVICE, dtype=torch.float64).view(4, *[1] * rank)


def between_convolutions(steps, rank=2):
    """The passes of ``steps(h, x)``, where ``h`` is a convolution of ``x`` that has not had its bias yet."""
    convolve = getattr(F, f"conv{rank}d")

    def function(x, weight, bias):
        h = steps(convolve(x, weight, bias, padding=1), x)
        return convolve(h, weight.repeat(1, h.shape[1] // 4, *[1] * rank), padding=1)

    x = channels_last(doubles(2, 4, *(3, 4, 4)[-rank:]))
    report = check(function, x, doubles(4, 4, *[3] * rank) / 4, doubles(4))
    del report.fused["copy"]
    return report


def snake(x, alpha):
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)


def spelled_layer_norm(x):
    mean = x.mean(1, keepdim=True)
    return line() * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)) + line()


def on_last(function):
    return lambda h, x: function(h.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).relu()


ACTIVATIONS = [
    *(getattr(F, name) for name in ("relu", "relu6", "leaky_relu", "elu", "silu", "gelu", "hardswish", "mish", "tanh")),
    *(torch.relu, torch.Tensor.relu_, torch.tanh_, F.leaky_relu_, F.elu_, torch.nn.ReLU6(), torch.nn.SiLU(True)),
    *(torch.nn.GELU("tanh"), torch.nn.LeakyReLU(0.2), torch.nn.ELU(0.5)),
    *(lambda x: F.prelu(x, line(0)), lambda x: x * x.sigmoid(), lambda x: torch.sigmoid(x) * x),
]
ONE_PASS = {
    **{f"activation {at}": ("epilogue", lambda h, x, act=act: act(h + x)) for at, act in enumerate(ACTIVATIONS)},
    "residual, in place": ("epilogue", lambda h, x: h.__iadd__(x).relu_()),
    "residual, over one": ("epilogue", lambda h, x: (x + h) / 1.0),
    "frozen batch norm": ("epilogue", lambda h, x: (h * line() + line()).relu()),
    "upsampled addend": ("epilogue", lambda h, x: h + F.interpolate(x[..., :2, :2], scale_factor=2)),
    "time embedding": ("group_norm", lambda h, x: F.silu(F.group_norm(h + x[:, :, :1, :1], 2, line(0), line(0)))),
    "modulation": ("group_norm", lambda h, x: F.silu(F.group_norm(h, 2) * x[:, :, :1, :1] + x[:, :, 1:2, :1])),
    "dropout at rest": ("group_norm", lambda h, x: F.dropout(F.group_norm(h, 2), 0.1, False).relu()),
    "reflected pad": ("instance_norm", lambda h, x: F.pad(F.instance_norm(h).relu(), (1, 1, 1, 1), "reflect")),
    "batch norm": ("batch_norm", lambda h, x: (F.batch_norm(h, line(0), line(0), line(0), line(0)) + x).relu()),
    "torch.batch_norm": (
        "batch_norm",
        lambda h, x: torch.batch_norm(h, None, None, line(0), line(0), False, 0.1, 1e-5, True),
    ),
    "normalize": ("rms_norm", lambda h, x: F.silu(F.normalize(h, dim=1) * 2.0 * line() + 0.0)),
    "rsqrt": ("rms_norm", on_last(lambda t: t * torch.rsqrt(t.pow(2).mean(-1, keepdim=True) + 1e-6) * line(0))),
    "sqrt": ("rms_norm", lambda h, x: h / torch.sqrt(torch.mean(h**2, dim=1, keepdim=True) + 1e-8)),
    "rms_norm": ("rms_norm", on_last(lambda t: F.rms_norm(t, (4,), line(0)))),
    "layer_norm": ("layer_norm", on_last(lambda t: F.layer_norm(t, (4,), line(0), line(0)))),
    "spelled layer norm": ("layer_norm", lambda h, x: spelled_layer_norm(h)),
}


@pytest.mark.parametrize("name", ONE_PASS)
def test_the_steps_between_two_convolutions_are_one_pass(name):
    kind, steps = ONE_PASS[name]
    report = between_convolutions(steps)
    assert report.fused == {kind: 1}
    assert {entry.operator for entry in report.unfused} <= {"repeat", "add", "mul", "to"}


def test_a_snake_and_a_pad_of_audio_are_one_pass():
    alpha = line(1)[None]
    report = between_convolutions(lambda h, x: F.pad(snake(h, alpha), (3, 3), "reflect"), rank=1)
    assert report.fused == {"epilogue": 1}
    assert "sin" not in {entry.operator for entry in report.unfused}


def test_a_snake_with_two_parameters_is_not_taken_for_ours():
    alpha, beta = line(1)[None], 2 * line(1)[None]
    report = between_convolutions(lambda h, x: h + (beta + 1e-9).reciprocal() * torch.sin(alpha * h).pow(2), rank=1)
    assert "sin" in {entry.operator for entry in report.unfused}


def by_frames(h, chunk):
    frames = h.transpose(1, 2).flatten(0, 1)
    normed = torch.cat([F.group_norm(part, 2) for part in frames.split(chunk)])
    return F.silu(normed.unflatten(0, (2, -1)).transpose(1, 2))


@pytest.mark.parametrize(
    ("steps", "passes"),
    [
        (lambda h, x: torch.cat([(h := h.relu())[:, :, :1]] * 2 + [h], 2), {"epilogue": 1}),
        (
            lambda h, x: torch.cat([(h := h.relu())[:, :, :1].repeat(1, 1, 2, 1, 1), h, h[:, :, -1:]], 2),
            {"epilogue": 1},
        ),
        (
            lambda h, x: F.pad(torch.cat([x[:, :, :1], F.group_norm(h, 2)], 2), (1, 1, 1, 1, 1, 0)),
            {"group_norm": 1, "cat": 1},
        ),
        (lambda h, x: torch.cat([F.instance_norm(h).relu(), x], 1), {"instance_norm": 1, "cat": 1}),
        (lambda h, x: by_frames(h, 8), {"frame_norm": 1}),
        (lambda h, x: by_frames(h, 3), {"frame_norm": 1}),
    ],
)
def test_frames_and_skips_are_written_in_place(steps, passes):
    assert between_convolutions(steps, rank=3).fused == passes


def test_a_repeat_and_a_pixel_shuffle_are_one_copy():
    def function(x):
        return F.pixel_shuffle(F.pad(x, (0, 0)).repeat_interleave(2, 1), 2)

    assert check(function, doubles(2, 4, 3, 3)).fused == {"copy": 1}


@pytest.mark.parametrize("autocast", [False, True])
def test_casts_take_no_pass(autocast):
    def function(x, weight):
        h = F.conv2d(x, weight, weight[0, :, 0, 0], padding=1)
        h = F.group_norm(h, 2) if autocast else F.group_norm(h.float(), 2).to(h.dtype)
        return F.conv2d(F.pad(F.silu(h), (1, 1, 1, 1), "reflect"), weight)

    inputs = [channels_last(randn(2, 8, 4, 4)), randn(8, 8, 3, 3) / 8]
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        report = check(function, *(each if autocast else each.bfloat16() for each in inputs), tolerance=0.05)
    assert (report.fused["group_norm"], report.fused["epilogue"], report.fused["pad"]) == (1, 0, 0)


def test_a_rounding_that_the_model_asks_for_is_made():
    x = randn(2, 4, 3, 3)
    result = program(lambda x: F.group_norm(x, 2).bfloat16().float() * line().float().round())(x)
    assert torch.equal(result, result.bfloat16().float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("term", ["residual", "shift", "bias"])
def test_an_untrained_batch_norm_breaks_no_tie_of_a_sum(dtype, term):
    def function(x, other):
        x = x + other if term == "bias" else x
        h = F.batch_norm(x, x.new_zeros(8), x.new_ones(8), x.new_ones(8), x.new_zeros(8))
        return h if term == "bias" else h + other

    x = channels_last(randn(2, 8, 9, 9).to(dtype))
    other = channels_last(randn(x.shape if term == "residual" else (2, 8, 1, 1)).to(dtype))
    assert check(function, x, other, tolerance=0).fused["batch_norm"] == 1


@pytest.mark.parametrize("eps", [1e-5, 1e-3, 0.5])
def test_a_batch_norm_before_a_sum_keeps_its_eps(eps):
    def function(x, var):
        return F.batch_norm(x, torch.zeros_like(var), var, eps=eps) + x

    x, var = randn(2, 4, 3, 3).half(), torch.tensor([0, 1e-5, 1, 100], device=DEVICE).half()
    report = fo.explain(program(function), x, var)
    torch.testing.assert_close(report.result, function(x.double(), var.double()).half())
    assert report.fused["batch_norm"] == 1


def test_a_batch_norm_in_training_keeps_channels_last_whatever_the_stride_of_a_single_sample():
    def function(x):
        h = F.relu(F.group_norm(x, 2))
        return F.batch_norm(torch.stack([h, h], 2), None, None, training=True)

    check(function, channels_last(doubles(1, 4, 4, 4)))


def test_a_bias_that_two_steps_read_is_never_added_by_itself():
    report = between_convolutions(lambda h, x: F.conv2d(F.group_norm(h, 2), x[:1, :, :1, :1].expand(4, -1, -1, -1)) + h)
    assert report.fused == {"group_norm": 1, "epilogue": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("plane", [(50, 32), (51, 31)])
def test_attention_with_one_wide_head(plane):
    def function(x):
        tokens = F.group_norm(x, 2).flatten(2).transpose(1, 2)[:, None].contiguous()
        return F.scaled_dot_product_attention(tokens, 0.2 * tokens, tokens.flip(2), dropout_p=0.0, is_causal=False)

    x = randn(2, 264, *plane).bfloat16()
    report, expected = check(function, x, tolerance=0.05), function(x.double())
    assert report.fused["attention by products"] == 1
    assert (report.result - expected).norm() <= 1.5 * (function(x) - expected).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("positions", [1104, 1101])
@pytest.mark.parametrize("autocasts", [False, True])
def test_gradients_of_attention_with_one_wide_head(positions, autocasts):
    def gradients(function, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        with torch.enable_grad(), torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            return torch.stack(torch.autograd.grad(function(*leaves), leaves, grad.to(dtype)))

    *inputs, grad = randn(4, 2, 1, positions, 264).bfloat16()
    model, expected = program(F.scaled_dot_product_attention), gradients(F.scaled_dot_product_attention, torch.float64)
    limit = 1.5 * (gradients(F.scaled_dot_product_attention, torch.bfloat16) - expected).norm()
    for _ in range(3):
        with python_calls("_chunks") as calls:
            assert (gradients(model, torch.bfloat16) - expected).norm() <= limit
        assert calls


def test_a_later_call_runs_no_rule():
    model, x = program(lambda x, w: F.conv2d(F.silu(F.group_norm(F.conv2d(x, w), 2)), w) + 1), doubles(2, 4, 6, 6)
    counts = []
    for _ in range(3):
        with python_calls(Scope._by_rule.__name__) as calls:
            model(x, doubles(4, 4, 3, 3))
        counts.append(len(calls))
    assert counts[0] > 0 == counts[2]


@pytest.mark.parametrize(
    "variants",
    [
        [lambda h: h[1], lambda h: h[True], lambda h: h[:1], lambda h: h[[1]]],
        [lambda h, value=value: 1 / F.pad(h, (1, 0), value=value) for value in (0.0, -0.0, 1)],
        [
            lambda h: h * h,
            lambda h: h * h.clone(),
            lambda h: h * h.relu(),
            lambda h: h * h.sigmoid(),
            lambda h: h * h[:1],
        ],
        [lambda h: h.relu_(), lambda h: (h[0], h.relu_())],
    ],
)
def test_a_replay_serves_only_calls_of_its_kind(variants):
    x = doubles(2, 4, 3, 3)
    for variant in variants * 3:
        assert_as_stock(program(lambda x, then=variant: then(F.group_norm(x, 2)))(x), variant(F.group_norm(x, 2)))


def test_a_replay_follows_the_layout_and_the_offset_of_a_plain_tensor():
    model, storage = program(lambda x: F.pad(x, (0, 0))[:, 1:, 1:].relu()), doubles(3, 2, 4, 4, 4)
    for x in [*storage, *storage.transpose(2, 3), storage[0].float()] * 2:
        assert_as_stock(model(x), F.pad(x, (0, 0))[:, 1:, 1:].relu())


def test_exact_takes_only_rules_that_compute_nothing():
    exact = {getattr(function, "__name__", "") for function, rule in RULES.items() if rule.is_exact and rule.starts}
    assert exact == {"pad", "cat", "concat", "concatenate", "full", "ones", "zeros"}
    report = fo.explain(program(lambda x: F.pad(torch.cat([-x, x], 2), (1, 1)), exact=True), doubles(1, 2, 2, 3, 3))
    assert report.fused == {"pad": 1}


@pytest.mark.parametrize("act", [F.relu6, F.elu, F.silu])
@pytest.mark.parametrize("view", [lambda h: h[::2].permute(2, 0, 1, 3), lambda h: h[:1].transpose(0, 1)])
def test_an_activation_gives_a_dim_of_size_1_the_stride_that_torch_gives_it(view, act):
    check(lambda x, weight: act(view(F.conv2d(x, weight))), doubles(2, 3, 3, 5), doubles(4, 3, 1, 1))

"""When a call is left to torch, and what ``explain`` says of it."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_fillops as fo
from torch_fillops._fusion import payoff
from torch_fillops._fusion.context import Context
from torch_fillops._fusion.convolutions import cliffs, layouts

from ..helpers import BACKEND, DEVICE, assert_same_bits, deterministic, python_calls, randn, recorded_launches, runs
from .models import GPU_SIZES, assert_as_stock, doubles, optimized, program, with_sizes


def small_model():
    layers = nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3), nn.Softplus()
    return nn.Sequential(nn.Sequential(*layers), nn.Hardshrink()).to(DEVICE).double()


def is_fused(model, x):
    with recorded_launches() as launches, torch.no_grad():
        model(x)
    return bool(launches)


@pytest.mark.kernels
def test_small_tensors_stay_stock_and_later_calls_enter_no_mode():
    stock, x = small_model(), doubles(1, 4, 8, 8)
    with with_sizes(**GPU_SIZES), runs():
        assert_same_bits((ours := optimized(stock))(x), stock(x))
        with python_calls("__torch_function__") as calls:
            assert_same_bits(ours(x), stock(x))
            ours(x[..., :5])
        assert not calls
        ours = optimized(stock)
    with with_sizes(**GPU_SIZES | {"LEAST_BYTES": 1}):
        ours(x)
        assert {entry.reason for entry in fo.explain(ours, x).unfused} == {
            "at this size the host's time would outweigh the gain"
        }


@pytest.mark.kernels
def test_a_model_fuses_from_the_size_at_which_the_device_would_limit_it(monkeypatch):
    monkeypatch.setattr(payoff, "bytes_per_second", lambda device: 2e8)
    ours, small, large = optimized(small_model()), doubles(1, 4, 4, 4), doubles(4, 4, 16, 16)
    with with_sizes(**dict.fromkeys(GPU_SIZES, 0) | {"LEAST_BYTES": 1}):
        assert [is_fused(ours, x) for x in (small, small, large, large, small)] == [True, False, True, True, False]
        with deterministic():
            assert is_fused(ours, small)


@pytest.mark.kernels
@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_always_skips_the_trial_in_the_model_and_in_its_blocks(copied):
    stock, x = small_model(), doubles(1, 4, 4, 4)
    ours = copy.deepcopy(stock)
    assert set(fo.optimize(ours, always=True).changed.values()) == {
        "fuses the steps between its convolutions, where its tensors are large"
    }
    ours = copied(ours)
    with with_sizes(**dict.fromkeys(GPU_SIZES, 0) | {"LEAST_BYTES": 1}):
        assert all(is_fused(model, x) for model in (ours, ours[0]) * 2)
        for _ in range(2):
            with recorded_launches() as launches:
                gradients = [torch.autograd.grad(model(x).sum(), [*model.parameters()]) for model in (ours, stock)]
            assert launches
            torch.testing.assert_close(*gradients)
        with with_sizes(**GPU_SIZES):
            assert not is_fused(ours, x)
        fo.optimize(ours)
        assert [is_fused(ours, x) for _ in range(2)] == [True, False]


@pytest.mark.kernels
@pytest.mark.parametrize("is_long", [False, True])
def test_blocks_decide_for_themselves_in_a_long_call_that_does_not_gain(is_long, monkeypatch):
    class Tiles(nn.Sequential):
        def forward(self, x):
            total = (h := self[0](x)).flatten()[:1]
            for _ in range(1000):
                total = total * 0.5
            return h + total

    monkeypatch.setattr(payoff, "bytes_per_second", lambda device: 2e8)
    monkeypatch.setattr(payoff, "_QUEUED_LAUNCHES", 500 if is_long else 2000)
    stock, x = Tiles(small_model()), doubles(4, 4, 16, 16)
    with with_sizes(**dict.fromkeys(GPU_SIZES, 0) | {"LEAST_BYTES": 1}):
        ours = optimized(stock)
        assert [is_fused(ours, x) for _ in range(3)] == [True, is_long, is_long]
        assert_as_stock(ours(x), stock(x))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("saved", "other", "exact", "gains"),
    [(10, 2, False, True), (4, 1, False, False), (2.5, 7, False, False), (2.5, 20, False, True), (10, 2, True, False)],
)
def test_a_training_step_must_outweigh_the_hosts_forward_pass(saved, other, exact, gains, monkeypatch):
    monkeypatch.setattr(payoff, "bytes_per_second", lambda device: 1)
    trial = payoff.Trial(Context(torch.device("cpu"), None), exact, 0)
    trial.saved_bytes, trial.other_bytes, trial.host_s = saved, other, 25
    assert (trial.margin(0, records=True) >= 1) == gains


@pytest.mark.kernels
def test_a_trial_counts_the_work_in_its_checkpoints(monkeypatch):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[1](checkpoint(self[0], x, use_reentrant=False)[:1, :, :3, :3])

    monkeypatch.setattr(payoff, "bytes_per_second", lambda device: 2e8)
    ours = optimized(Checkpointed(small_model(), nn.InstanceNorm2d(8)))
    with with_sizes(**dict.fromkeys(GPU_SIZES, 0) | {"LEAST_BYTES": 1}):
        ours(x := doubles(4, 4, 16, 16))
        assert fo.explain(ours, x).fused["instance_norm"] == 1


@pytest.mark.kernels
@pytest.mark.parametrize(("least", "is_large"), [(4096, True), (8000, False), (10000, False)])
def test_a_block_in_a_checkpoint_fuses_from_its_first_large_tensor(least, is_large):
    stock, x = small_model(), doubles(1, 4, 8, 8, requires_grad=True)
    ours, expected = optimized(stock), torch.autograd.grad(stock(x).sum(), x)
    with with_sizes(LEAST_CHECKPOINTED_BYTES=least):
        for _ in range(2):
            with recorded_launches() as launches, python_calls("__torch_function__") as calls:
                torch.testing.assert_close(
                    torch.autograd.grad(checkpoint(ours, x, use_reentrant=False).sum(), x), expected
                )
    assert bool(launches) == bool(calls) == is_large


@pytest.mark.kernels
def test_a_model_of_many_modules_begins_to_fuse_at_a_larger_tensor():
    x = doubles(1, 4, 8, 8)
    with with_sizes(**dict.fromkeys(GPU_SIZES, 0) | {"BYTES_FOR_EACH_MODULE": 200}):
        assert is_fused(optimized(small_model()), x)
        assert not is_fused(optimized(nn.Sequential(small_model(), *(nn.Identity() for _ in range(50)))), x)


@pytest.mark.kernels
def test_a_block_before_the_first_large_tensor_runs_without_the_mode():
    stock, x = nn.Sequential(small_model(), nn.Upsample(scale_factor=4), nn.Conv2d(8, 8, 3)), doubles(1, 4, 8, 8)
    ours, seen = optimized(stock.to(DEVICE).double()), []
    ours[0][1].register_forward_hook(lambda *args: seen.append(torch.overrides.has_torch_function([x])))
    with with_sizes(**dict.fromkeys(GPU_SIZES, 0) | {"BYTES_FOR_EACH_MODULE": 500}), torch.no_grad():
        assert_same_bits(ours(x), ours(x))
        assert is_fused(ours, x)
        ours(doubles(1, 4, 32, 32))
    assert seen == [True, False, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("is_slow", [False, True])
def test_a_shape_that_is_far_slower_with_channels_last_runs_contiguous(is_slow, monkeypatch):
    def timings(run):
        assert min(original(run)) > 0
        return (0.2, 0.2) if is_slow and run.func is layouts._with_channels_last else (1e-5, 1e-5)

    original = cliffs._two_timings
    monkeypatch.setattr(cliffs, "_two_timings", timings)
    stock, x = nn.Conv2d(8, 8, 3).to(DEVICE).half(), randn(2, 8, 16, 16).half()
    with with_sizes(LEAST_BYTES=1), torch.no_grad(), python_calls("_contiguous") as calls:
        assert_as_stock(optimized(stock)(x), stock(x), 1e-2)
    assert len(calls) == 3 * is_slow


@pytest.mark.parametrize(
    ("preferred", "other", "is_slower"),
    [
        pytest.param([(30, 0.1)], [], False, id="a plan is built"),
        pytest.param([(30, 9), (4, 0.1)], [], False, id="another process runs"),
        pytest.param([(30, 500), (0.1, 0.1)], [], False, id="the host collects garbage"),
        pytest.param([(4, 4)] * 4, [(3, 3)] * 4, False, id="both are slow"),
        pytest.param([(9, 9)] * 4, [(30, 8), (1, 1)], True, id="the other one stalls"),
        pytest.param([(250, 240)], [(30, 1)], True, id="a long one is not repeated"),
    ],
)
def test_a_stall_does_not_choose_a_layout(preferred, other, is_slower, monkeypatch):
    monkeypatch.setattr(cliffs, "_two_timings", lambda run: [ms / 1e3 for ms in next(run)])
    preferred, other = iter(preferred), iter(other)
    assert cliffs._is_far_slower(preferred, other, 0.5e-3) == is_slower
    assert [*preferred, *other] == []


@pytest.mark.kernels
def test_the_first_contiguous_tensor_needs_no_kernels_of_its_own():
    def function(x, weight):
        h = F.conv2d(F.group_norm(x, 2), weight, weight[0, :, 0, 0].clone(), padding=1)
        return F.conv2d(h + x, weight)

    x, weight, variants = randn(2, 8, 8, 8).half(), randn(8, 8, 3, 3).half() / 8, []
    with with_sizes(LEAST_COPY_BYTES=2**20), torch.no_grad():
        for each in (x, x.contiguous(memory_format=torch.channels_last)):
            with recorded_launches() as launches:
                assert_as_stock(program(function)(each, weight), function(each, weight), 1e-2)
            variants.append(set(launches))
    assert variants[0] == variants[1] != set()


@pytest.mark.kernels
def test_a_picture_and_small_copies_are_left_to_torch():
    stock, x = nn.Sequential(nn.Conv2d(4, 3, 3), nn.Tanh()).to(DEVICE).double(), doubles(1, 4, 8, 8, requires_grad=True)
    with with_sizes(**GPU_SIZES | {"LEAST_BYTES": 0, "BYTES_FOR_EACH_MODULE": 0}):
        with runs(), torch.no_grad():
            assert_as_stock(optimized(stock)(x), stock(x))
        torch.testing.assert_close(*(torch.autograd.grad(model(x).sum(), x) for model in (optimized(stock), stock)))


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_trial_takes_odd_arguments_and_odd_functions(monkeypatch):
    def function(x, options):
        ragged = F.linear(torch.nested.nested_tensor([x[0, 0], x[0, 0, :1]]), x[0, 0])
        return F.dropout(F.group_norm(x, 2).softmax(1)), ragged.to_padded_tensor(0)

    monkeypatch.setattr(F, "dropout", functools.partial(F.dropout, training=False))
    x, options = doubles(1, 4, 3, 3), {}
    options["itself"] = options
    with with_sizes(LEAST_BYTES=1), recorded_launches() as launches:
        assert_as_stock(program(function)(x, options), function(x, options))
    assert launches


def test_without_kernels_torchs_own_operators_run():
    stock, x = small_model().to("meta"), torch.empty(1, 4, 8, 8, device="meta", dtype=torch.float64)
    with python_calls("__torch_function__") as calls:
        assert optimized(stock)(x).shape == (1, 8, 6, 6)
    assert not calls
    if BACKEND == "torch":
        assert_same_bits(optimized(stock := small_model())(x := doubles(1, 4, 8, 8)), stock(x))


@pytest.mark.kernels
def test_explain_counts_the_passes_and_lists_the_rest_by_bytes():
    stock, x = small_model(), doubles(1, 4, 8, 8)
    with torch.no_grad():
        report = fo.explain(optimized(stock), x)
        assert_as_stock(report.result, stock(x))
    assert (report.fused["group_norm"], report.fused["epilogue"]) == (1, 1)
    nbytes = 2 * 8 * 6 * 6 * 8
    assert report.unfused == [
        ("softplus", "0.4", "it has no fused form", nbytes, 1),
        ("hardshrink", "1", "it has no fused form", nbytes, 1),
    ]
    assert "1 x group_norm" in str(report)
    assert "1 x softplus in 0.4: it has no fused form" in str(report)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (lambda function: function, "it runs outside the optimized modules"),
        (lambda function: program(function, exact=True), "exact=True, and its result would round differently"),
        (program, "it updates running statistics"),
    ],
)
def test_explain_gives_the_reason(wrap, reason):
    mean, var = torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)
    report = fo.explain(wrap(lambda x: F.instance_norm(x, mean, var)), randn(2, 4, 5))
    assert [(entry.operator, entry.reason) for entry in report.unfused] == [("instance_norm", reason)]
    assert not report.fused


def test_explain_calls_once_passes_keywords_and_leaves_nothing_behind():
    calls = []
    assert fo.explain(lambda *args, **kwargs: calls.append((args, kwargs)) or 5, 1, function=2).result == 5
    assert calls == [((1,), {"function": 2})]
    with pytest.raises(ZeroDivisionError):
        fo.explain(lambda: 1 / 0)
    assert not torch.overrides.has_torch_function([torch.ones(1)])
    assert not nn.modules.module._global_forward_hooks

"""``optimize`` and ``restore`` on torch's own modules."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import torch_fillops as fo
from benchmarks.model_cases import generator

from ..helpers import ANY_GATHER, BACKEND, DEVICE, assert_same_bits, randn, recorded_launches, run_python, runs

PADS = [
    *(
        (getattr(nn, f"{name}Pad{rank}d"), (1,), rank)
        for name in ("Reflection", "Replication", "Circular", "Zero")
        for rank in (1, 2, 3)
    ),
    (nn.ConstantPad1d, ((2, -1), 1.5), 1),
    (nn.ConstantPad2d, ((0, 0, 0, 0), 1.5), 2),
    (nn.ConstantPad3d, (1, -0.0), 3),
]
CONVOLUTIONS = [
    (
        lambda rank=rank, mode=mode, padding=padding: getattr(nn, f"Conv{rank}d")(
            4, 6, 2, padding=padding, dilation=1, groups=2, padding_mode=mode
        ),
        (),
        rank,
    )
    for rank, mode, padding in [(1, "reflect", 2), (2, "circular", (1, 2)), (2, "reflect", "same"), (3, "replicate", 1)]
]
NORMS = [
    (nn.GroupNorm, (2, 4), 2),
    (nn.GroupNorm, (4, 4, 0.1, False), 3),
    (nn.InstanceNorm1d, (4,), 1),
    (nn.InstanceNorm2d, (4, 1e-5, 0.3, True, True), 2),
    (nn.InstanceNorm3d, (4,), 3),
]


def pair(model, **options):
    """The model as it is, and an optimized copy."""
    ours = copy.deepcopy(model := model.to(DEVICE))
    fo.optimize(ours, **options)
    return model, ours


def layouts(rank, dtype=torch.float32):
    x = randn(2, 4, *(5, 4, 6)[:rank]).to(dtype)
    return [x, x.movedim(1, -1).contiguous().movedim(-1, 1), x.transpose(0, 2).contiguous().transpose(0, 2)]


def small_generator():
    return generator(width=2, blocks=1).double()


def classes(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize(("build", "args", "rank"), [*PADS, *CONVOLUTIONS, *NORMS])
def test_each_layer_gives_what_it_gave(build, args, rank):
    stock, ours = pair(build(*args).double())
    assert isinstance(ours, type(stock))
    assert type(ours).__name__ == type(stock).__name__
    inputs = layouts(rank, torch.float64)
    for x in inputs if isinstance(stock, nn.GroupNorm) else [*inputs, inputs[0][0]]:
        with recorded_launches() as launches:
            result = ours(x)
        assert launches or BACKEND == "torch"
        torch.testing.assert_close(result, stock(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    torch.testing.assert_close(ours.eval()(x), stock.eval()(x))


@pytest.mark.parametrize(("build", "args", "rank"), [*PADS, *CONVOLUTIONS, *NORMS])
@pytest.mark.parametrize("autocast", [False, True])
def test_exact_keeps_bits_dtype_and_strides(build, args, rank, autocast):
    stock, ours = pair(build(*args).bfloat16(), exact=True)
    for x in layouts(rank, torch.bfloat16):
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            result, expected = ours(x), stock(x)
        assert_same_bits(result, expected)
        assert result.stride() == expected.stride()


def test_exact_still_runs_our_pad():
    _, ours = pair(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), exact=True)
    with runs(ANY_GATHER):
        ours(randn(1, 4, 5, 5))


def test_an_unbatched_input_is_recognised():
    stock, ours = pair(nn.Sequential(nn.InstanceNorm2d(4), nn.ReLU(), nn.ReflectionPad2d(1)))
    assert ours[0].spatial_dims == 2
    torch.testing.assert_close(ours(x := randn(4, 4, 5)), stock(x))


@pytest.mark.parametrize(
    ("layers", "kernels"),
    [
        (lambda: [nn.InstanceNorm2d(4), nn.ReLU(True), nn.ReflectionPad2d(1)], ["norm_one_pass"]),
        (lambda: [nn.GroupNorm(2, 4), nn.GELU(), nn.ZeroPad2d(1)], ["norm_one_pass"]),
        (lambda: [nn.GroupNorm(2, 4), nn.CircularPad2d(1), nn.SiLU()], ["norm_one_pass"]),
        (lambda: [nn.GroupNorm(2, 4), nn.GELU("tanh"), nn.ZeroPad2d(1)], ["norm_one_pass", ANY_GATHER]),
        (lambda: [nn.GroupNorm(2, 4), nn.SiLU(), nn.ConstantPad2d(1, 2.0)], ["norm_one_pass", ANY_GATHER]),
    ],
)
def test_a_sequential_fuses_what_an_epilogue_can_hold(layers, kernels):
    stock, ours = pair(nn.Sequential(*layers()))
    with runs(*kernels):
        result = ours(x := randn(2, 4, 5, 6))
    torch.testing.assert_close(result, stock(x))
    torch.testing.assert_close(ours[1:](x.clone()), stock[1:](x.clone()))


def test_a_generator_trains_as_before():
    found = []
    for model in pair(small_generator()):
        torch.manual_seed(1)
        model(randn(2, 3, 8, 8).double()).square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("at", range(3))
@pytest.mark.parametrize(
    "register", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]
)
@pytest.mark.parametrize("early", [False, True])
def test_hooks_run(at, register, early):
    model, calls = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.ReflectionPad1d(1)).to(DEVICE), []
    steps = [lambda: getattr(model[at], register)(lambda *args: calls.append(args[0])), lambda: fo.optimize(model)]
    for step in steps if early else steps[::-1]:
        step()
    model(randn(2, 4, 5, requires_grad=True)).sum().backward()
    assert calls == [model[at]]


def test_a_global_hook_sees_every_module():
    _, ours = pair(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()))
    calls = []
    with nn.modules.module.register_module_forward_hook(lambda module, *args: calls.append(module)):
        ours(randn(2, 4, 5))
    assert calls == [*ours, ours]


def test_a_wrapped_forward_survives_restore():
    stock, ours = pair(nn.GroupNorm(2, 4))
    inner = ours.forward
    ours.forward = lambda x: 2 * inner(x)
    fo.restore(ours)
    assert_same_bits(ours(x := randn(2, 4, 5)), 2 * stock(x))


class OwnForward(nn.GroupNorm):
    def forward(self, input):
        return -super().forward(input)


class OwnConvolution(nn.Conv1d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, -weight, bias)


class OwnStart(nn.GroupNorm):
    def __init__(self):
        super().__init__(2, 4)

    def reset_parameters(self):
        nn.init.constant_(self.weight, 3), nn.init.zeros_(self.bias)


def test_the_report_gives_each_reason():
    reflects = dict(padding=1, padding_mode="reflect")
    wrapped, seamless = nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 3, **reflects)
    wrapped.forward, seamless._conv_forward = torch.neg, lambda x, *parameters: x
    others = [OwnForward(2, 4), OwnConvolution(4, 4, 3, **reflects), wrapped, seamless, nn.LazyConv1d(4, 3, **reflects)]
    model = nn.Sequential(*others, OwnStart(), OwnStart(), nn.Conv1d(4, 4, 1), fo.nn.GroupNorm(2, 4))
    before, report = classes(others := nn.ModuleList(others)), fo.optimize(model)
    assert classes(others) == before
    assert str(report).splitlines()[:8] == [
        "Changed 2 modules:",
        "  OwnStart (5 and 1 more): normalises any layout in place",
        "Left 5 modules:",
        "  OwnForward (0): it is a subclass with its own forward",
        "  OwnConvolution (1): it is a subclass with its own _conv_forward",
        "  GroupNorm (2): a hook has replaced its forward: optimize before offloading",
        "  Conv1d (3): its convolution has been replaced",
        "  LazyConv1d (4): it is lazy: run the model once first",
    ]
    assert ("no kernel runs" in str(report)) == (BACKEND != "interpreter")
    model[5].reset_parameters()
    assert model[5].weight.tolist() == [3] * 4


def test_a_patched_class_is_left_alone(monkeypatch):
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda self, input: input)
    assert fo.optimize(nn.GroupNorm(2, 4)).left == {"": "GroupNorm has been patched"}


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("restores", [False, True])
def test_parametrizations(early, restores):
    stock = nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect").to(DEVICE)
    ours, x = copy.deepcopy(stock), randn(1, 4, 5)
    for step in (parametrizations.weight_norm, fo.optimize)[:: 1 if early else -1]:
        step(ours)
    if restores:
        fo.restore(ours)
    with runs(*[] if restores else [ANY_GATHER]):
        torch.testing.assert_close(copy.deepcopy(ours)(x), stock(x))
    parametrize.remove_parametrizations(ours, "weight")
    torch.testing.assert_close(ours(x), stock(x))
    assert (type(ours) is nn.Conv1d) == restores


def test_parameters_stay_and_a_second_call_replaces_the_first():
    model = small_generator()
    parameters, keys, before = list(model.parameters()), list(model.state_dict()), classes(model)
    first, after = fo.optimize(model), classes(model)
    assert fo.optimize(model) == first
    assert classes(model) == after != before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    fo.optimize(model, exact=True)
    assert type(model[2]) is nn.InstanceNorm2d
    fo.restore(model)
    assert classes(model) == before


def test_it_can_be_optimized_on_the_meta_device_and_moved():
    stock = small_generator().to(DEVICE)
    with torch.device("meta"):
        fo.optimize(ours := generator(width=2, blocks=1))
    ours.to_empty(device=DEVICE).to(torch.float64).load_state_dict(stock.state_dict())
    torch.testing.assert_close(ours(x := randn(1, 3, 8, 8).double()), stock(x))


def test_a_saved_model_opens_in_a_new_process(tmp_path):
    stock, ours = pair(nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU(), nn.ReflectionPad1d(1)))
    torch.save((ours.cpu(), x := torch.randn(2, 4, 5), stock.cpu()(x)), tmp_path / "model.pt")
    program = (
        "import sys, torch; model, x, expected = torch.load(sys.argv[1], weights_only=False); "
        "torch.testing.assert_close(model(x), expected); print(type(model[0]) is torch.nn.GroupNorm)"
    )
    assert run_python("-c", program, tmp_path / "model.pt").strip() == "False"


def test_the_name_in_released_pickles_stays():
    released = b"ctorch_fillops._models.classes\nnew_module\n(ctorch.nn.modules.padding\nReflectionPad1d\nI00\ntR."
    assert type(pickle.load(io.BytesIO(released))) is type(pair(nn.ReflectionPad1d(1))[1])


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles(exact, dynamic):
    layers = [
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular"),
        nn.InstanceNorm2d(4),
        nn.ReLU(),
        nn.ReflectionPad2d(1),
    ]
    stock, ours = pair(nn.Sequential(*layers).double(), exact=exact)
    compiled, x = (
        torch.compile(lambda x: ours(x), fullgraph=True, dynamic=dynamic, backend="aot_eager"),
        randn(2, 3, 5, 6).double(),
    )
    with recorded_launches() as launches:
        torch.testing.assert_close(compiled(x), stock(x))
    assert launches or BACKEND == "torch"
    fo.restore(ours)
    with runs():
        torch.testing.assert_close(compiled(x), stock(x))


def test_fx_still_takes_the_layers_as_leaves():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU(), nn.ReflectionPad1d(1))

        def forward(self, x):
            return self.layers(x)

    stock, ours = pair(Model())
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x := randn(2, 4, 5)), stock(x))


@pytest.mark.parametrize("function", [fo.optimize, fo.restore])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        function(object())

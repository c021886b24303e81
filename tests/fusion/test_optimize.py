"""``optimize`` and ``restore``: what they change in a model, and what they must leave to work."""

import copy
import functools
import gc
import inspect
import io
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import torch_fillops as fo
from benchmarks.model_cases import UNet3d, generator

from ..helpers import (
    ANY_GATHER,
    BACKEND,
    DEVICE,
    assert_same_bits,
    channels_last,
    randn,
    recorded_launches,
    run_python,
    runs,
    watched,
)
from .models import Program, assert_as_stock, doubles, optimized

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
    return model.to(DEVICE), optimized(model, **options)


def small_block():
    return nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 3, padding=1)
    ).double()


def assert_fuses_to(ours, x, expected):
    with recorded_launches() as launches:
        assert_as_stock(ours(x), expected)
    assert launches or BACKEND == "torch"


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
    assert type(ours) is type(stock)
    inputs = layouts(rank, torch.float64)
    with recorded_launches() as launches:
        for x in inputs if isinstance(stock, nn.GroupNorm) else [*inputs, inputs[0][0]]:
            assert_as_stock(ours(x), stock(x))
    is_torchs = getattr(stock, "track_running_stats", False) or getattr(stock, "padding", 0) == (2, -1)
    assert launches or is_torchs or BACKEND == "torch"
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
    torch.testing.assert_close(ours(x := randn(4, 4, 5)), stock(x))


@pytest.mark.parametrize(
    ("layers", "kernels"),
    [
        (lambda: [nn.InstanceNorm2d(4), nn.ReLU(True), nn.ReflectionPad2d(1)], ["norm_one_pass"]),
        (lambda: [nn.GroupNorm(2, 4), nn.GELU(), nn.ZeroPad2d(1)], ["norm_one_pass"]),
        (lambda: [nn.GroupNorm(2, 4), nn.CircularPad2d(1), nn.SiLU()], ["norm_one_pass"]),
        (lambda: [nn.GroupNorm(2, 4), nn.GELU("tanh"), nn.ZeroPad2d(1)], ["norm_one_pass"]),
        (lambda: [nn.GroupNorm(2, 4), nn.SiLU(), nn.ConstantPad2d(1, 2.0)], ["norm_one_pass", ANY_GATHER]),
    ],
)
def test_a_sequential_fuses_what_an_epilogue_can_hold(layers, kernels):
    stock, ours = pair(nn.Sequential(*layers()))
    with runs(*kernels):
        result = ours(x := randn(2, 4, 5, 6))
    torch.testing.assert_close(result, stock(x))
    torch.testing.assert_close(ours[1:](x.clone()), stock[1:](x.clone()))


@pytest.mark.parametrize(
    ("build", "shape"), [(small_generator, (2, 3, 8, 8)), (lambda: UNet3d((2, 4)).double(), (2, 1, 4, 4, 4))]
)
def test_a_model_trains_as_before(build, shape):
    found, x = [], doubles(*shape)
    for model in pair(build()):
        model(x).square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found, check_stride=True)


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


def test_a_hooked_result_has_its_gradient():
    found = []
    for model in pair(nn.Sequential(small_block(), small_block())):
        kept = []
        model[0][1].register_forward_hook(lambda module, args, result, kept=kept: kept.append(result))
        torch.manual_seed(1)
        found.append(torch.autograd.grad(model(doubles(2, 4, 3, 3)).sin().sum(), kept))
    torch.testing.assert_close(*found)


def seamless(self, input, weight, bias):
    return F.conv2d(F.pad(input, (1, 1, 1, 1), "circular"), weight, bias)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


class OwnCall(nn.GroupNorm):
    def __call__(self, input):
        return -super().__call__(input)


class WithOurNames(nn.GroupNorm):
    pad = "not ours"


def with_our_names(model, patch):
    model[1].__class__, model[1].act = WithOurNames, nn.Tanh()
    model[1].weight.data += 1


CHANGES = {
    "Conv2d._conv_forward": lambda model, patch: patch(nn.Conv2d, "_conv_forward", seamless),
    "Conv2d.forward": lambda model, patch: patch(nn.Conv2d, "forward", doubled(nn.Conv2d.forward)),
    "SiLU.forward": lambda model, patch: patch(nn.SiLU, "forward", lambda self, x: x.tanh()),
    "Sequential.forward": lambda model, patch: patch(nn.Sequential, "forward", doubled(nn.Sequential.forward)),
    "F.conv2d": lambda model, patch: patch(F, "conv2d", doubled(F.conv2d)),
    "F.silu": lambda model, patch: patch(F, "silu", doubled(F.silu)),
    "a layer's forward": lambda model, patch: patch(model[1], "forward", doubled(model[1].forward)),
    "the model's forward": lambda model, patch: patch(model, "forward", doubled(model.forward)),
    "a subclass with __call__": lambda model, patch: patch(model[1], "__class__", OwnCall),
    "a subclass with act and pad": with_our_names,
    "padding_mode": lambda model, _: [setattr(m, "padding_mode", "reflect") for m in model if type(m) is nn.Conv2d],
    "an adapter": lambda model, patch: model.__setitem__(0, nn.Sequential(model[0], nn.Tanh())),
    "a write through .data": lambda model, patch: model[3].weight.data.neg_(),
    "a parametrization": lambda model, patch: parametrize.register_parametrization(model[3], "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("early", [False, True])
def test_a_change_to_the_model_takes_effect_whenever_it_is_made(change, early, monkeypatch):
    model, x = small_block().to(DEVICE), doubles(2, 4, 4, 4)
    before = model(x)
    if not early:
        fo.optimize(model)
        model(x), model(x)
    CHANGES[change](model, functools.partial(monkeypatch.setattr, raising=False))
    if early:
        fo.optimize(model)
    with recorded_launches() as launches:
        result = model(x)
    fo.restore(model)
    assert_as_stock(result, model(x))
    assert not torch.allclose(result, before)
    assert launches or BACKEND == "torch"


def test_a_view_that_stock_allows_is_allowed():
    class Flat(nn.InstanceNorm2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    stock, ours = pair(Flat(4))
    assert_fuses_to(ours, x := channels_last(doubles(2, 4, 3, 3)), stock(x))


def test_float8_parameters_under_autocast():
    stock, ours = pair(small_block().float())
    for model in (stock, ours):
        model[0].to(torch.float8_e4m3fn), model[3].to(torch.float8_e4m3fn)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        assert_as_stock(ours(x := randn(2, 4, 4, 4)), stock(x), 0.05)


@pytest.mark.filterwarnings("ignore")
def test_eager_quantization():
    from torch.ao import quantization

    found, x = [], torch.randn(2, 4, 4, 4)
    stock = nn.Sequential(quantization.QuantStub(), *small_block().float()[:2], quantization.DeQuantStub()).eval()
    for model in (optimized(stock), stock):
        model.qconfig = quantization.default_qconfig
        (prepared := quantization.prepare(model))(x)
        found.append(quantization.convert(prepared)(x))
        assert "Quantized" in str(quantization.convert(prepared))
    torch.testing.assert_close(*found, rtol=0, atol=0.05)


def test_per_sample_gradients():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    found, x = [], doubles(2, 4, 4, 4)
    for model in pair(small_block()):
        call_for_per_sample_grads(model)(x).square().sum().backward()
        found.append([parameter.grad_sample for parameter in model.parameters()])
    torch.testing.assert_close(*found)


def test_a_tensor_subclass_runs_in_torch():
    class Tagged(torch.Tensor):
        pass

    (stock, ours), x = pair(small_block()), doubles(2, 4, 4, 4)
    with runs(), torch.no_grad():
        assert_as_stock(ours(x.as_subclass(Tagged)), stock(x.as_subclass(Tagged)), 0)
        assert_same_bits(ours(TwoTensor(x, -x)).b, stock(-x))


def test_modes_and_transforms_see_the_stock_model():
    (stock, ours), x, flops = pair(small_block()), doubles(2, 4, 4, 4), []
    with runs():
        for model in (ours, stock):
            with FlopCounterMode(display=False) as counter:
                model(x)
            flops.append(counter.get_total_flops())
        with watched():
            assert_same_bits(ours(x), stock(x))
        torch.testing.assert_close(*(torch.vmap(model)(x[:, None]) for model in (ours, stock)))
        torch.testing.assert_close(*(torch.func.jvp(model, (x,), (x,)) for model in (ours, stock)))
    assert flops[0] == flops[1] > 0


def test_a_default_device_and_a_profiler_do_not_stop_fusing():
    (stock, ours), x = pair(small_block()), doubles(2, 4, 4, 4)
    for context in (torch.device(DEVICE), torch.profiler.profile()):
        with context:
            for _ in range(3):
                assert_fuses_to(ours, x, stock(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.parametrize("tool", ["trace", "script"])
def test_torchscript(tool):
    (stock, ours), x = pair(small_block()), doubles(2, 4, 4, 4)
    made = torch.jit.trace(ours, x) if tool == "trace" else torch.jit.script(ours)
    torch.testing.assert_close(made(x := doubles(1, 4, 5, 3)), stock(x))


def test_the_report():
    layers = dict(blocks=nn.ModuleList([small_block(), small_block()]), tokens=nn.Sequential(nn.Linear(2, 2)))
    model = nn.Sequential(nn.ModuleDict(layers), torch.jit.ScriptModule())
    report = fo.optimize(types.SimpleNamespace(vae=model, others=[nn.TransformerEncoderLayer(4, 2)], steps=3))
    assert list(report.changed) == ["vae", "vae.0.blocks.0", "vae.0.blocks.1"]
    assert str(report).splitlines()[:5] == [
        "Changed 3 modules:",
        "  Sequential (vae and 2 more): fuses the steps between its convolutions, where a call gains from it",
        "Left 2 modules:",
        "  ScriptModule (vae.1): it is TorchScript",
        "  TransformerEncoderLayer (others.0): it has no convolution, so there is nothing to gain",
    ]
    assert ("no kernel runs" in str(report)) == (BACKEND != "interpreter")


def test_torchs_transformer_keeps_its_fast_path():
    class Hybrid(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv1d(4, 8, 3, padding=1, padding_mode="reflect")
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

        def forward(self, x):
            return self.encoder(self.stem(x).transpose(1, 2), src_key_padding_mask=x[:, 0].cumsum(1).isnan() | tail)

    tail = torch.arange(6, device=DEVICE) > 3
    stock, ours = pair(Hybrid().eval(), exact=True)
    with torch.no_grad():
        assert_same_bits(result := ours(x := randn(2, 4, 6)), stock(x))
    assert not result[:, 4:].any()  # Only that path skips the padding.


def test_a_lazy_model():
    fo.optimize(model := nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.ReLU()).to(DEVICE).eval())
    result = model(x := randn(2, 3, 5, 5))
    fo.restore(model)
    assert_as_stock(result, model(x), 1e-2)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("restores", [False, True])
def test_parametrizations(early, restores):
    stock = nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect").to(DEVICE).double()
    ours, x = copy.deepcopy(stock), doubles(1, 4, 5)
    for step in (parametrizations.weight_norm, fo.optimize)[:: 1 if early else -1]:
        step(ours)
    if restores:
        fo.restore(ours)
    with recorded_launches() as launches:
        torch.testing.assert_close(copy.deepcopy(ours)(x), stock(x))
    assert bool(launches) == (BACKEND != "torch" and not restores)
    parametrize.remove_parametrizations(ours, "weight")
    torch.testing.assert_close(ours(x), stock(x))
    assert type(ours) is nn.Conv1d


def test_classes_and_parameters_stay_and_a_second_call_replaces_the_first():
    model, x = small_generator().to(DEVICE), doubles(1, 3, 8, 8)
    parameters, keys, before, expected = list(model.parameters()), list(model.state_dict()), classes(model), model(x)
    attributes, signature = [set(vars(module)) for module in model.modules()], inspect.signature(model.forward)
    assert fo.optimize(model) == fo.optimize(model)
    assert (classes(model), list(model.state_dict()), inspect.signature(model.forward)) == (before, keys, signature)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    fo.optimize(model, exact=True)
    assert_same_bits(model(x), expected)
    fo.restore(model)
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.kernels
@pytest.mark.parametrize("undo", [fo.restore, functools.partial(fo.optimize, exact=True)])
@pytest.mark.parametrize("part", ["0", "0.1"])
def test_a_part_can_have_its_own_setting(undo, part):
    (stock, ours), x = pair(nn.Sequential(small_block(), small_block())), doubles(1, 4, 3, 3)
    undo(ours.get_submodule(part))
    for model in (ours, copy.deepcopy(ours)):
        report = fo.explain(model, x)
        assert_as_stock(report.result, stock(x))
        assert report.fused["group_norm"] == 1


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = small_block()

    def decode(self, latent):
        return self.decoder(latent)


def test_a_model_lives_exactly_as_long_as_it_did():
    stock, ours = pair(Autoencoder())
    decode, x, alive = ours.decode, doubles(1, 4, 3, 3), weakref.ref(ours.decoder[0].weight)
    gc.disable()
    try:
        del ours
        with torch.no_grad():
            assert_fuses_to(decode, x, stock.decode(x))
        del decode
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("shallow_copy", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_with_its_own_attributes(shallow_copy):
    stock, ours = pair(nn.GroupNorm(2, 4, affine=False))
    twin = shallow_copy(ours)
    twin.weight = twin.bias = None
    twin.num_groups = stock.num_groups = 1
    del ours
    assert_fuses_to(twin, x := doubles(1, 4, 3), stock(x))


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
        "torch.testing.assert_close(model(x), expected); print('torch_fillops' in sys.modules)"
    )
    assert run_python("-c", program, tmp_path / "model.pt").strip() == "True"


@pytest.mark.parametrize(("module", "flags"), [("_models.classes", 1), ("_fusion.entries", 1), ("_fusion.entries", 2)])
def test_the_calls_in_released_pickles_stay(module, flags):
    start = f"ctorch_fillops.{module}\nnew_module\n(ctorch.nn.modules.padding\nReflectionPad1d\n"
    assert type(pickle.load(io.BytesIO(start.encode() + b"I00\n" * flags + b"tR."))) is nn.ReflectionPad1d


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
    with runs():
        torch.testing.assert_close(compiled(x), stock(x))
    program = torch.export.export(ours, (x,), strict=dynamic)
    torch.testing.assert_close(program.module()(x), stock(x))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("part", ["layer", "wrapped block", "wrapped before", "forward", "function"])
def test_a_compiled_part_inside_an_optimized_model(part):
    (stock, ours), x = pair(nn.Sequential(small_block(), small_block())), doubles(1, 4, 3, 3)
    options = dict(fullgraph=True, backend="aot_eager")
    if part == "layer":
        ours[0][2] = Program(lambda x: F.silu(x))
        ours[0][2].compile(**options)
    elif part == "function":
        ours[0][2] = Program(torch.compile(lambda x: x * x.sigmoid(), **options))
    elif part == "forward":
        ours[0][2].forward = torch.compile(lambda x: x * x.sigmoid(), **options)
    else:
        ours[1] = torch.compile(ours[1], **options)
    if part == "wrapped before":
        assert "compiled" in fo.optimize(ours).left["1"]
    with torch.no_grad():
        for _ in range(1 + (part == "function")):  # Only a run shows that a function is compiled.
            assert_as_stock(ours(x), stock(x))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_fuses_to(ours, x, stock(x))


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

"""The backend as ``torch.compile`` calls it: what it fuses, what it leaves to Inductor, and with which settings."""

import copy
import importlib.metadata

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from ..fusion.autoencoders import decode, encode, small_autoencoder
from ..fusion.models import GPU_SIZES, assert_as_stock, doubles, optimized, with_sizes
from ..fusion.test_convolutions import small_integers
from ..fusion.test_rules import ONE_PASS
from ..helpers import BACKEND, DEVICE, channels_last, randn, recorded_launches, run_python, runs
from .compiled import compiled, compiling

pytestmark = [
    pytest.mark.graphs,
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.usefixtures("full_precision"),
]
kernels = pytest.mark.kernels

WITHOUT_AN_IMPORT = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.GroupNorm(2, 4)).requires_grad_(False)
compiled, x = torch.compile(model, backend="fillops"), torch.randn(1, 2, 5, 5)
torch.testing.assert_close(compiled(x), model(x))
print("torch_fillops" in sys.modules)
"""
WITH_CACHES = """
import os, sys
os.environ["TORCHINDUCTOR_CACHE_DIR"] = sys.argv[1]
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "1"
import torch, torch_fillops
from tests.fusion.models import doubles, fusing_at_any_size
from tests.graphs.test_backend import Block, compiled, counters, step
block, x = Block(), doubles(1, 4, 3, 3)
for torch_fillops.__version__ in ("1", "1", "2"):
    torch.compiler.reset(), counters.clear()
    with fusing_at_any_size():
        torch.testing.assert_close(step(compiled(block), x)[0], block(x))
    print(counters["aot_autograd"]["autograd_cache_hit"], min(counters["inductor"]["fxgraph_cache_hit"], 1))
"""


class Block(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        self.norm, self.factor = norm or nn.GroupNorm(2, 4), 1.0
        self.to(DEVICE, torch.float64)

    def forward(self, x):
        return (x + self.second(F.silu(self.norm(self.first(x))))) * self.factor


def step(model, x):
    """The result, the gradients and the buffers after one pass forward and back."""
    model.zero_grad()
    (result := model(x)).sin().sum().backward()
    return result, [each.grad.contiguous().flatten() for each in model.parameters()], [*model.buffers()]


def in_a_new_process(script, *args):
    return run_python("-c", script, *args, interpret="1" if BACKEND == "interpreter" else "0").split()


def is_installed():
    return "fillops" in importlib.metadata.entry_points(group="torch_dynamo_backends").names


@pytest.mark.skipif(not is_installed(), reason="needs an install, which holds the entry point")
def test_torch_finds_it_by_name():
    assert in_a_new_process(WITHOUT_AN_IMPORT)[-1] == "True"


@kernels
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ONE_PASS)
def test_the_rules_of_optimize_apply_and_only_statistics_stay_ours(name, dynamic):
    kind, steps = ONE_PASS[name]
    conv = nn.Conv2d(4, 4, 3, padding=1).to(DEVICE, torch.float64)

    def function(x):
        return conv(steps(conv(x), x))

    with compiling(generates=False) as compiler, torch.no_grad():
        assert_as_stock(compiled(function, dynamic=dynamic)(x := channels_last(doubles(2, 4, 4, 4))), function(x))
    assert compiler.calls["convolution"] == 2
    assert compiler.calls["_norm"] == (kind not in ("epilogue", "batch_norm"))


@kernels
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_lone_pad_is_ours_unless_it_is_constant(mode):
    def function(x):
        return F.pad(x, (1, 2, 0, 1), mode).sin()

    with compiling(), recorded_launches() as launches:
        assert_as_stock(compiled(function)(x := doubles(2, 3, 4, 5)), function(x))
    assert len(launches) == (mode != "constant")


@kernels
@pytest.mark.parametrize(
    "key", [f"Autoencoder{name}" for name in ("KL", "KLHunyuanVideo", "KLQwenImage", "KLLTX2Video", "DC")]
)
def test_a_decoder_runs_at_a_new_size_without_a_new_graph(key):
    model, sample = small_autoencoder(key)
    with compiling(generates=False) as compiler, torch.no_grad():
        latent, ours = (
            encode(model, sample),
            compiled(lambda latent: model.decode(latent).sample, dynamic=True, fullgraph=True),
        )
        for plane in ((6, 10), (10, 14)) if key == "AutoencoderDC" else ((5, 6), (7, 10)):
            with recorded_launches() as launches:
                found = ours(latent := doubles(1, *latent.shape[1:-2], *plane))
            torch.testing.assert_close(found, decode(model, latent), rtol=1e-5, atol=1e-5)
            assert launches or (DEVICE, key) == ("cuda", "AutoencoderDC")
    assert len(compiler.graphs) == 1
    assert not compiler.calls.keys() & {"conv2d", "conv3d", "group_norm", "normalize"}


@kernels
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True)], ids=["batch", "instance"])
def test_training_gives_stocks_gradients_and_running_statistics(norm, dynamic):
    stock = nn.Sequential(block := Block(copy.deepcopy(norm)), block)
    with compiling() as compiler:
        ours = compiled(copy.deepcopy(stock), dynamic=dynamic, fullgraph=True)
        for plane in ((5, 6), (7, 9) if dynamic else (5, 6)):
            with recorded_launches() as launches:
                found = step(ours, x := doubles(2, 4, *plane))
            assert_as_stock(found, step(stock, x))
    assert len(compiler.graphs) == 1
    assert compiler.calls["_norm"] == (4 if dynamic else 2)  # Then also the sums, for the gradients of their biases.
    assert len(launches) >= 4


@kernels
@pytest.mark.parametrize("dims", [2, 3])
def test_a_u_net_trains_at_a_new_size_without_a_new_graph(dims):
    conv = getattr(nn, f"Conv{dims}d")
    first, down, up, last = stock = nn.ModuleList(
        nn.Sequential(conv(before, 4, 3, stride, 1), nn.GroupNorm(2, 4), nn.SiLU())
        for before, stride in ((3, 1), (4, 2), (4, 1), (8, 1))
    ).to(DEVICE, torch.float64)

    def u_net(x):
        return last(torch.cat([F.interpolate(up(down(skip := first(x))), scale_factor=2), skip], 1))

    with compiling() as compiler:
        ours = compiled(u_net, dynamic=True, fullgraph=True)
        for sizes in ((4, 6, 10), (6, 8, 12)):
            results = ours(x := doubles(2, 3, *sizes[-dims:])), u_net(x)
            torch.testing.assert_close(*[torch.autograd.grad(each.sin().sum(), stock.parameters()) for each in results])
    assert [graph["convolution"] for graph in compiler.graphs] == [4]


@kernels
@pytest.mark.parametrize("frozen", ["nothing", "input", "filters"])
def test_a_convolution_of_pairs_at_any_even_width(frozen):
    conv = nn.Conv3d(8, 6, 3, padding=1).to(DEVICE, torch.half).requires_grad_(frozen != "filters")
    conv.weight.data, conv.bias.data = small_integers(6, 8, 3, 3, 3), small_integers(6)
    with compiling() as compiler:
        ours = compiled(conv, dynamic=True)
        for width in (4, 10):
            x = small_integers(2, 8, 3, 5, width).requires_grad_(frozen != "input")
            leaves, results = [each for each in (x, conv.weight) if each.requires_grad], (ours(x), conv(x))
            grad = small_integers(*results[0].shape)
            torch.testing.assert_close(*[(each, *torch.autograd.grad(each, leaves, grad)) for each in results])
    assert [graph["pairs"] for graph in compiler.graphs] == [1]


@kernels
@pytest.mark.parametrize(
    ("pool", "is_opaque"),
    [
        (nn.MaxPool2d(3, 2, 1), True),
        (lambda x: F.max_pool2d(x, (2, 3), stride=[1], dilation=(2, 1), ceil_mode=True), True),
        (lambda x: torch.max_pool2d(x, [3], (3, 2), ceil_mode=True), True),
        (lambda x: torch.max_pool2d(x, 2), False),
    ],
    ids=["module", "dilated", "lists", "apart"],
)
def test_windows_of_a_max_pool_that_overlap_take_torchs_kernels_with_dynamic_sizes(pool, is_opaque):
    conv = nn.Conv2d(8, 8, 3, bias=False).to(DEVICE, torch.half)
    conv.weight.data = small_integers(8, 8, 3, 3)

    def function(x):
        return pool(conv(x))

    with compiling() as compiler:
        ours = compiled(function, dynamic=True, fullgraph=True)
        for plane in ((11, 13), (17, 19)):  # With `ceil_mode`, torch guards on the remainder by the stride.
            results = ours(x := small_integers(2, 8, *plane).requires_grad_()), function(x)
            grad = small_integers(*results[0].shape)
            torch.testing.assert_close(*[(each, *torch.autograd.grad(each, x, grad)) for each in results])
    assert [graph["max_pool"] for graph in compiler.graphs] == [is_opaque]


@kernels
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_buffers_of_all_batch_norms_are_written_together(dynamic):
    stock = nn.Sequential(*(Block(nn.BatchNorm2d(4, momentum=momentum)) for momentum in (0.1, 0.5, 0.9)))
    with compiling() as compiler:
        ours = compiled(copy.deepcopy(stock), dynamic=dynamic, fullgraph=True)
        for scale in (1, 3):
            assert_as_stock(step(ours, x := doubles(2, 4, 5, 6) * scale), step(stock, x))
    assert [compiler.calls[name] for name in ("_foreach_copy_", "add_", "copy_")] == [2, 0, 0]  # One for each dtype.


@kernels
def test_a_late_write_comes_before_whatever_reads_or_writes_its_buffer():
    def function(block, x):
        norm, counts = block.norm, block.norm.num_batches_tracked.view(1)
        y = block(x) + counts + norm.running_mean.sum()
        y = block(y)
        norm.running_var.mul_(2)
        norm.num_batches_tracked.add_(2)
        return y, norm.num_batches_tracked.add_(3, alpha=2) + 0

    ours = copy.deepcopy(stock := Block(nn.BatchNorm2d(4)))
    with compiling() as compiler:
        found = compiled(function, fullgraph=True)(ours, x := doubles(2, 4, 5, 6))
    assert_as_stock((found, [*ours.buffers()]), (function(stock, x), [*stock.buffers()]))
    assert compiler.calls["_foreach_copy_"] > 2


@kernels
def test_running_statistics_are_updated_once_whatever_reads_the_result():
    def function(x, mean, var):
        F.batch_norm(x, mean, var, training=True)
        before = mean * 2
        y = F.batch_norm(x + 1, mean, var, training=True)
        return before, y.relu(), F.batch_norm(y, mean, var), mean, var

    inputs = doubles(2, 4, 3, 3), doubles(4), doubles(4).exp()
    with compiling():
        assert_as_stock(compiled(function)(*copy.deepcopy(inputs)), function(*copy.deepcopy(inputs)))


@kernels
def test_an_instance_norm_reads_its_operands_before_a_later_write():
    def function(x, mean, var):
        own = torch.instance_norm(x, None, None, None, None, True, 0.1, 1e-5, True)
        tracked = F.instance_norm(x, mean, var, use_input_stats=False)
        updating = F.instance_norm(x.mul_(x), mean, var)
        return own, tracked, updating, mean

    inputs = doubles(2, 4, 3, 3), doubles(4), doubles(4).exp()
    with compiling(generates=False):
        assert_as_stock(compiled(function)(*copy.deepcopy(inputs)), function(*copy.deepcopy(inputs)))


@kernels
def test_autocast_and_grad_mode_inside_the_graph():
    block = Block().float()

    def function(x):
        with torch.no_grad():
            frozen = block(x)
        with torch.autocast(DEVICE, torch.bfloat16):
            narrow = block.first(block(x))
        return frozen, narrow, block(x)

    with compiling() as compiler:
        found, expected = compiled(function, fullgraph=True)(x := randn(2, 4, 5, 5)), function(x)
    assert_as_stock(found, expected, 0.05)
    assert [each.requires_grad for each in found] == [False, True, True]
    assert compiler.calls["_norm"] == 3
    assert torch.is_grad_enabled()


@kernels
@pytest.mark.parametrize("outer", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_inference_mode_inside_the_graph(outer):
    def function(x):
        with torch.inference_mode():
            inner = block(x)
        return inner + 0, block(x)

    block, x = Block(), doubles(2, 4, 5, 6)
    with compiling() as compiler, outer():
        found, expected = compiled(function, fullgraph=True)(x), function(x)
    assert_as_stock(found, expected)
    assert [each.requires_grad for each in found] == [False, outer is torch.enable_grad]
    assert compiler.calls["convolution"] == 4


@kernels
def test_each_graph_between_breaks_is_fused():
    block = Block()

    def function(x):
        x = block(x)
        torch._dynamo.graph_break()
        return block(x)

    with compiling(generates=False) as compiler:
        assert_as_stock(compiled(function)(x := doubles(2, 4, 5, 5)), function(x))
    assert [graph["_norm"] for graph in compiler.graphs] == [1, 1]


@kernels
def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    stock = nn.Sequential(Block(), Block(), Block())
    with compiling() as compiler, torch.no_grad():
        for block in (ours := copy.deepcopy(stock)):
            block.forward = compiled(block.forward)
        with recorded_launches() as launches:
            assert_as_stock(ours(x := doubles(2, 4, 5, 5)), stock(x))
    assert len(compiler.graphs) == 1
    assert len(launches) >= 3


@kernels
@pytest.mark.parametrize("region", ["checkpoint", "nested"])
def test_the_graph_of_a_region_is_fused_too(region):
    class Regions(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False) if region == "checkpoint" else nested(block, x)
            return x

    nested, stock = torch.compiler.nested_compile_region(lambda block, x: block(x)), Regions(Block(), Block())
    with compiling(), recorded_launches() as launches:
        found = step(compiled(copy.deepcopy(stock), fullgraph=True), x := doubles(2, 4, 5, 5))
    assert_as_stock(found, step(stock, x))
    assert len(launches) >= 4


@kernels
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_mode_of_inductor(mode):
    stock = nn.Sequential(Block(nn.BatchNorm2d(4)), Block()).float()
    with compiling() as compiler:
        ours, skips = compiled(copy.deepcopy(stock), mode=mode), counters["inductor"]["cudagraph_skips"]
        for _ in range(4):  # A CUDA graph is recorded at the second call, and replayed from the third.
            assert_as_stock(step(ours, x := randn(2, 4, 8, 8)), step(stock, x), 1e-3)
    assert compiler.config["triton.cudagraphs"]
    assert compiler.calls["_norm"] == 2
    assert counters["inductor"]["cudagraph_skips"] == skips or DEVICE != "cuda"


@kernels
def test_options_reach_inductor_and_a_wrong_one_is_refused():
    with compiling(generates=False) as compiler, torch.no_grad():
        compiled(Block(), options={"layout_optimization": True})(x := doubles(1, 4, 3, 3))
        assert compiler.config["layout_optimization"]
        with pytest.raises(RuntimeError, match="Unexpected optimization option"):
            compiled(Block(), options={"no_such_option": 1})(x)


@kernels
def test_the_caches_serve_this_version_only(tmp_path):
    assert in_a_new_process(WITH_CACHES, tmp_path)[-6:] == ["0", "0", "1", "1", "0", "0"]


@kernels
def test_a_float_is_a_constant_only_until_it_changes():
    block, x = Block(), doubles(2, 4, 5, 5)
    with compiling() as compiler, torch.no_grad():
        ours = compiled(block, dynamic=True)
        for block.factor in (1.0, 0.5, 0.25, 0.125):
            assert_as_stock(ours(x), block(x))
    assert [graph["_norm"] for graph in compiler.graphs] == [1, 1]


@kernels
def test_a_result_and_its_clone_do_not_share_memory():
    conv = nn.Conv2d(4, 4, 3, bias=False).to(DEVICE, memory_format=torch.channels_last)

    def function(x):
        return (y := F.group_norm(conv(x), 2)), y.clone(), y[:1]

    with compiling(), torch.no_grad():
        result, clone, view = compiled(function)(channels_last(randn(2, 4, 5, 5)))
    assert result.data_ptr() == view.data_ptr() != clone.data_ptr()


@kernels
def test_a_write_by_a_positional_inplace_is_seen():
    def function(x):
        y = F.pad(x, (1, 1), "reflect")
        z = y + F.pad(x, (2, 0), "reflect")
        F.selu(x, True), F.selu(y, True)
        return x, y, z

    with compiling(generates=False):
        assert_as_stock(compiled(function)((x := doubles(2, 3, 4)).clone()), function(x))


@kernels
def test_sizes_that_depend_on_data_and_transforms_are_left_to_inductor():
    block = Block()

    def picking(x):
        return block(x).flatten(2)[:, :, (x[0, 0] > 0).flatten()].relu()

    def of_samples(x):
        return torch.vmap(lambda sample: block(sample))(x[:, None])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), torch.no_grad():
        for function, norms in ((picking, 1), (of_samples, 0)):
            with compiling(generates=False) as compiler:
                torch.testing.assert_close(compiled(function, fullgraph=True)(x := doubles(2, 4, 3, 3)), function(x))
            assert compiler.calls["_norm"] == norms


def test_a_small_graph_and_one_without_kernels_stay_as_they_are():
    block, x = Block(), doubles(2, 4, 5, 5)
    with with_sizes(**GPU_SIZES if BACKEND != "torch" else {"LEAST_BYTES": 0}), compiling(False) as compiler, runs():
        assert_as_stock(compiled(block)(x), block(x), 0)
    assert compiler.calls["conv2d"] == 2
    assert "layout_optimization" not in compiler.config


@kernels
def test_the_norms_of_a_transformer_stay_inductors():
    def function(x, weight):
        heads = F.conv2d(x, weight).flatten(2).mT.unflatten(2, (2, 2)).softmax(-1)
        return F.scaled_dot_product_attention(F.rms_norm(heads, (2,)), heads, heads)

    with compiling(generates=False) as compiler:
        assert_as_stock(compiled(function)(*(inputs := (doubles(2, 3, 4, 4), doubles(4, 3, 1, 1)))), function(*inputs))
    assert (compiler.calls["convolution"], compiler.calls["rms_norm"], compiler.calls["_norm"]) == (1, 1, 0)


@kernels
def test_an_optimized_model_gets_the_same_graph():
    graphs, stock, x = [], nn.Sequential(Block(), Block()), doubles(2, 4, 5, 5)
    for model in (stock, optimized(stock)):
        with compiling(generates=False) as compiler:
            assert_as_stock(compiled(model, fullgraph=True)(x), stock(x))
        graphs.append(compiler.graphs)
    assert graphs[0] == graphs[1]


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_wide_attention_depthwise_filters_and_the_ends_of_a_video_in_bf16(dynamic):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.video, self.depthwise = (
                nn.Conv3d(8, 264, 3, padding=(0, 1, 1)),
                nn.Conv2d(264, 264, 3, 1, 1, groups=264),
            )
            self.grouped = nn.Conv2d(264, 264, 1, groups=3)

        def forward(self, x):
            with torch.no_grad():
                h = self.video(F.pad(x, (0, 0, 0, 0, 2, 0), "replicate")).mean(2)
                h = self.grouped(self.depthwise(F.group_norm(h, 2)))
            tokens = self.grouped(h).flatten(2).mT.unsqueeze(1)
            return F.scaled_dot_product_attention(tokens, tokens * 2, tokens + 1)

    def outcome(model, x):
        result = model(x)
        return result, *torch.autograd.grad(result.square().sum(), [*model.parameters()][-2:])

    stock, x = Model().to(DEVICE, torch.bfloat16), randn(1, 8, 5, 7, 9).bfloat16()
    with compiling() as compiler:
        found = outcome(compiled(stock, dynamic=dynamic), x)
    for ours, theirs, exact in zip(found, outcome(stock, x), outcome(stock.double(), x.double()), strict=True):
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
    assert [compiler.calls[name] for name in ("in_parts", "depthwise", "bmm", "attend")] == [1, 1, 1, 1]

"""The norms under torch.compile, torch.export, CUDA graphs and the transforms."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo

from ..helpers import BACKEND, DEVICE, assert_same_bits, channels_last, python_calls, randn, recorded_launches, runs
from .reference import KINDS, Call, assert_near

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ops = torch.ops.fillops


def leaf(*shape, last=False):
    return (channels_last(randn(shape)) if last else randn(shape)).requires_grad_()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.group = fo.nn.GroupNorm(2, 4, act="silu", pad=(1, 1), pad_mode="replicate")
        self.batch = fo.nn.BatchNorm(4, act="gelu")
        self.instance = fo.nn.InstanceNorm(4, affine=True, track_running_stats=True, act="silu")
        self.channel = fo.nn.ChannelNorm(4, pad=(0, 0, 1, 0))

    def forward(self, x, prefix):
        y = self.channel(self.instance(self.batch(self.group(x, prefix))))
        return fo.whiten(y, *fo.norm_stats(y, "group", 2, strided=True), "group", 2, strided=True)


def step(block, call, batch, width):
    """The result, the gradients and the state after one training step on fixed inputs."""
    torch.manual_seed(width)
    x, prefix = leaf(batch, 4, 3, width, last=True), leaf(batch, 4, 2, width)
    y = call(x, prefix)
    return y, torch.autograd.grad(y, [x, prefix, *block.parameters()], randn(y.shape)), dict(block.state_dict())


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_compiled_training_step_runs_the_kernels_and_updates_the_statistics(dynamic):
    eager, block = Block().to(DEVICE), Block().to(DEVICE)
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic)
    for number, sizes in enumerate([(5, 6), (7, 9)] if dynamic else [(2, 5)]):
        with recorded_launches() as seen, torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            actual = step(block, compiled, *sizes)
        torch.testing.assert_close(actual, step(eager, eager, *sizes), atol=1e-4, rtol=1e-4)
        names = {launch.kernel.__name__ for launch in seen}
        assert BACKEND == "torch" or {"norm_backward_one_pass_kernel", "channel_norm_backward_kernel"} <= names


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_running_statistics_that_are_views(mode):
    def function(norm, x, running):
        return norm(x, running[1], running[3], training=True, momentum=0.5)

    with mode():
        x, ours = randn(5, 6, 3), randn(4, 6).abs()
        torchs = ours.clone()
        actual = torch.compile(function, fullgraph=True, dynamic=True)(fo.batch_norm, x, ours)
        torch.testing.assert_close((actual, ours), (function(F.batch_norm, x, torchs), torchs))


def test_compiled_autocast():
    def function(x, weight):
        with torch.autocast(DEVICE, torch.bfloat16):
            return fo.group_norm(x, 2, weight, act="silu"), F.group_norm(x, 2, weight)

    x, weight = randn(2, 4, 6).bfloat16(), randn(4)
    actual, torchs = torch.compile(function, fullgraph=True)(x, weight)
    assert actual.dtype == torchs.dtype
    assert_same_bits(actual, function(x, weight)[0])


@pytest.mark.parametrize("training", [False, True])
def test_export_with_dynamic_sizes_and_a_round_trip(training):
    block, auto = Block().to(DEVICE).train(training), torch.export.Dim.DYNAMIC
    inputs = (channels_last(randn(5, 4, 3, 6)), randn(5, 4, 2, 6))
    program = torch.export.export(copy.deepcopy(block), inputs, dynamic_shapes=[{0: auto, 3: auto}] * 2)
    assert ops.batch_norm.default in {node.target for node in program.graph.nodes}
    for stored in (program, program.run_decompositions()):
        torch.export.save(stored, file := io.BytesIO())
        loaded, eager = torch.export.load(io.BytesIO(file.getvalue())).module(), copy.deepcopy(block)
        torch.testing.assert_close(step(loaded, loaded, 3, 7), step(eager, eager, 3, 7), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_torch_func(kind):
    call = Call(kind, 2, "silu", (1, 1), "reflect")
    x, weight, tangent = (randn(shape, dtype=torch.float64) for shape in ((3, 2, 4, 2, 3), (3, 4), (2, 4, 2, 3)))

    def transformed(norm):
        gradient = torch.func.grad(lambda *tensors: norm(*tensors).square().sum(), (0, 1))
        if norm == call.ours:
            gradients, results = torch.vmap(gradient)(x, weight), torch.vmap(norm)(x)
        else:
            gradients, results = (
                map(torch.stack, zip(*map(gradient, x, weight), strict=True)),
                torch.stack([*map(norm, x)]),
            )
        return *gradients, results, torch.func.jvp(norm, (x[0],), (tangent,))[1]

    for actual, expected in zip(transformed(call.ours), transformed(call.torchs), strict=True):
        assert_near(actual, expected)


def test_statistics_under_vmap():
    x = randn(3, 2, 4, 5)
    torch.testing.assert_close(torch.vmap(lambda x: fo.norm_stats(x, "batch")[0])(x), x.mean((1, 3)))


def test_activation_checkpointing():
    x, weight = leaf(2, 4, 5), leaf(4)
    call = Call("group", act="silu").ours
    with python_calls("pack_hook") as saved:
        y = torch.utils.checkpoint.checkpoint(call, x, weight, use_reentrant=False)
    assert len(saved) == 2  # The input and the statistics, but not the weight.
    with runs("norm_one_pass_kernel", "norm_backward_one_pass", "norm_backward_merge"):
        actual = torch.autograd.grad(y.sum(), [x, weight])
    for a, b in zip(actual, torch.autograd.grad(call(x, weight).sum(), [x, weight]), strict=True):
        assert_same_bits(a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [6, 6000])
def test_a_cuda_graph_replays_a_training_step(width):
    block, eager = Block().to(DEVICE), Block().to(DEVICE)
    x, prefix, grad = leaf(2, 4, 3, width), randn(2, 4, 2, width), randn(2, 4, 6, width + 2)

    def run(module):
        y = module(x, prefix)
        return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], grad)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(block), run(eager)
    with torch.cuda.graph(graph, stream=stream):
        captured = run(block)
    x.detach().normal_()
    graph.replay()
    for actual, expected in zip([*captured, *block.buffers()], [*run(eager), *eager.buffers()], strict=True):
        assert_same_bits(actual, expected)

"""An optimized model under plain ``torch.compile`` and ``torch.export`` gives the very graphs of the stock model."""

import re

import pytest
import torch
from torch import nn

from ..fusion.autoencoders import small_autoencoder
from ..fusion.models import doubles, optimized
from .test_backend import Block

pytestmark = [pytest.mark.graphs, pytest.mark.filterwarnings("ignore::FutureWarning")]


class Broken(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[1](x)


def calls_in(module):
    return [re.sub(r" at 0x\w+", "", str(node.target)) for node in module.graph.nodes if node.op.startswith("call")]


def graphs_of(model, compile_in, inputs):
    graphs = []

    def keeping(module, examples):
        graphs.append(calls_in(module))
        return module

    torch.compiler.reset()
    run = compile_in(model, keeping)
    with torch.no_grad():
        return [run(x) for x in inputs], graphs


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def by_blocks(model, backend):
    for block in model:
        block.compile(backend=backend)
    return model


def by_forward(model, backend):
    return torch.compile(model.forward, backend=backend)


def decoding(model, backend):
    return torch.compile(lambda latent: model.decode(latent).sample, backend=backend)


def assert_same_graphs(stock, compile_in, inputs):
    (found, ours), (expected, theirs) = (graphs_of(model, compile_in, inputs) for model in (optimized(stock), stock))
    assert ours == theirs != []
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("compile_in", [whole, in_place, by_blocks, by_forward])
def test_it_breaks_and_recompiles_where_stock_does(compile_in):
    inputs = [doubles(2, 4, size, 5) for size in (5, 5, 6, 7)]
    assert_same_graphs(Broken(Block(), Block(nn.InstanceNorm2d(4))), compile_in, inputs)


def test_so_does_a_method_of_an_autoencoder():
    model, _ = small_autoencoder("AutoencoderKL")
    assert_same_graphs(model, decoding, [doubles(1, model.config.latent_channels, size, 3) for size in (2, 2, 5)])


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports_as_stock_does(strict):
    stock, x = nn.Sequential(Block(), Block()), doubles(2, 4, 5, 5)
    ours, theirs = (calls_in(torch.export.export(model, (x,), strict=strict)) for model in (optimized(stock), stock))
    assert ours == theirs != []

"""The random programs of ``optimize`` give under the backend what they give in stock torch."""

import operator
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, fx
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ..fusion import test_programs as programs
from ..fusion.models import TOLERANCE, assert_as_stock, with_sizes
from .compiled import compiled, compiling

pytestmark = [pytest.mark.kernels, pytest.mark.graphs]

_BEYOND_A_GRAPH = (programs.read_unseen, programs.change_context, programs.scale_gradient)
"""They use threads, extensions and hooks. ``whole`` has the steps of theirs that a graph can hold."""


class Recorder(TorchFunctionMode):
    """It writes the calls of a program that succeed as a graph, since Dynamo cannot follow its random choices."""

    def __init__(self):
        super().__init__()
        self.graph, self.nodes, self.inputs, self.is_on = fx.Graph(), {}, [], True

    def unseen(self, function, *args, **kwargs):
        self.is_on = False
        try:
            return function(*args, **kwargs)
        finally:
            self.is_on = True

    def add_input(self, tensor):
        with self.graph.inserting_before():
            self.nodes[id(tensor)] = self.graph.placeholder(f"x{len(self.inputs)}"), tensor
        self.inputs.insert(0, tensor.detach().clone().requires_grad_(tensor.requires_grad))
        return tensor

    def node_of(self, arg):
        return self.nodes[id(arg)][0] if isinstance(arg, Tensor) else arg

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if not (self.is_on and (isinstance(result, Tensor) or name in ("__setitem__", "chunk", "split", "unbind"))):
            return result
        if name.startswith("dropout") and result is args[0]:  # Any compiler gives a copy.
            return result
        args, kwargs = map_aggregate((args, kwargs or {}), self.node_of)
        if name == "__get__":
            node = self.graph.call_function(getattr, (args[0], func.__self__.__name__))
        elif name == "__setitem__" or name == "__getitem__":
            node = self.graph.call_function(getattr(operator, name), args)
        elif getattr(Tensor, name, None) is func:
            node = self.graph.call_method(name, args, kwargs)
        else:
            node = self.graph.call_function(func, args, kwargs)
        self.nodes[id(result)] = node, result
        for at, part in enumerate(result if isinstance(result, tuple) else ()):
            self.nodes[id(part)] = self.graph.call_function(operator.getitem, (node, at)), part
        return result


def block(x, other):
    return torch.nn.functional.silu(torch.nn.functional.group_norm(x + other, 1, eps=0.1))


def without_gradient(x, other):
    with torch.no_grad():
        return block(x, other)


def in_a_checkpoint(x, other):
    return checkpoint(block, x, other, use_reentrant=False)


def squared(x, other):
    return programs.Square.apply(x + other)


def after_a_break(x, other):
    torch._dynamo.graph_break()
    return x + other


def whole(run, x):
    functions = [without_gradient, squared, after_a_break] + [in_a_checkpoint] * (not run.overwrites)
    function, other = run.pick(functions), run.like(x)
    result = run.recorder.unseen(function, x, other)
    node = run.recorder.graph.call_function(function, (run.recorder.node_of(x), run.recorder.node_of(other)))
    run.recorder.nodes[id(result)] = node, result
    return result


class Run(programs.Run):
    steps = (*(step for step in programs.STEPS if step not in _BEYOND_A_GRAPH), whole, whole, whole)

    def maybe(self, *shape):
        """On a GPU, torch's own backward pass raises for a norm that has a bias and no weight."""
        return self.new(*shape) if self.requires_grad else super().maybe(*shape)

    def new(self, *shape, **options):
        return self.recorder.unseen(lambda: self.recorder.add_input(programs.Run.new(self, *shape, **options)))


def recorded(seed, shape, count, mode, overwrites):
    """A program as a module, and its inputs."""
    run = Run(seed, torch.float64, mode, overwrites, None)
    run.recorder = recorder = Recorder()
    with torch.set_grad_enabled(run.requires_grad), recorder:
        results = run.go(programs.convolve_first(run, run.new(*shape)), count)
    recorder.graph.output([*map(recorder.node_of, results)])
    return fx.GraphModule({}, recorder.graph), recorder.inputs


def outcome(function, inputs):
    inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
    leaves, gradients = [each for each in inputs if each.requires_grad], []
    torch.manual_seed(0)
    with torch.set_grad_enabled(bool(leaves)):
        results = function(*inputs)
    if losses := [result.sin().sum() for result in results if result.requires_grad]:
        gradients = torch.autograd.grad(sum(losses), leaves, materialize_grads=True)
    return results + inputs, [gradient.contiguous().flatten() for gradient in gradients]


def check(seed, mode, dynamic, generates):
    pick = random.Random(seed).choice
    shape, count, sizes = pick(programs.SHAPES), pick(range(3, 13)), pick(programs.SIZES)
    try:
        module, inputs = recorded(seed, shape, count, mode, True)
        expected, gradients = outcome(module, inputs)
    except RuntimeError:  # Autograd has refused a write.
        module, inputs = recorded(seed, shape, count, mode, False)
        expected, gradients = outcome(module, inputs)
    # The backend gives each result the strides of Dynamo's example. torch's own may differ from those.
    with with_sizes(**sizes), compiling(generates) as compiler, torch._inductor.config.patch(fallback_random=True):
        results, found = outcome(compiled(module, dynamic=dynamic), inputs)
    assert_as_stock(
        [each.contiguous().flatten() for each in results],
        [each.contiguous().flatten() for each in expected],
        10 * TOLERANCE,
    )
    assert_as_stock(found, gradients, max(100 * TOLERANCE, 1e-6))
    assert [each.shape for each in results] == [each.shape for each in expected]
    assert programs.aliases_of(results) == programs.aliases_of(expected)
    first = f"conv{len(shape) - 2}d"
    assert compiler.calls[first] < module.code.count(f"torch.{first}(") or sizes.get("LEAST_BYTES")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["inference", "gradients"])
@settings(max_examples=settings().max_examples // 3)
@given(seed=st.integers(0, 2**32))
def test_the_graph_that_the_rules_leave_gives_what_stock_gives(mode, dynamic, seed):
    check(seed, mode, dynamic, generates=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["inference", "gradients"])
@settings(max_examples=settings().max_examples // 20)
@given(seed=st.integers(0, 2**32))
def test_the_code_that_inductor_makes_of_it_does_too(mode, dynamic, seed):
    check(seed, mode, dynamic, generates=True)

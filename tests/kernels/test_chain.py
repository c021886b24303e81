"""Launches that overlap the one before them give the bits of launches that do not."""

import pytest
import torch

from torch_fillops.geometry import norm_tiles

from ..helpers import assert_same_bits, channels_last, recorded_launches
from ..norms.reference import Call, normal, with_gradients
from ..norms.steps import by_name
from ..sources import patched

pytestmark = pytest.mark.gpu


@pytest.mark.allocator
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])
@pytest.mark.parametrize("call", [Call("group", 8, "silu"), Call("batch", act="relu")], ids=lambda call: call.kind)
def test_overlapping_launches_wait_for_what_they_read(call, layout):
    """The inputs change at every step, so a kernel that read too early would find the last step's numbers."""
    shape = (4, 64, 160, 160)
    x, residual, grad = (layout(normal(shape, torch.bfloat16)) for _ in range(3))
    operands = dict(x=x, residual=residual, weight=normal((64,), x.dtype), input_bias=normal((4, 64), x.dtype))
    function, tensors = by_name(call.ours, operands)
    start = x.clone()

    def step():
        x.mul_(-1.25).add_(1)
        return with_gradients(function, tensors, grad)

    def steps(run):
        x.copy_(start)
        return [result.clone() for _ in range(8) for result in run()]

    with patched(norm_tiles, is_chained=lambda _: False):
        expected = steps(step)
    with recorded_launches() as seen:
        eager = steps(step)
    assert sum(bool(variant.constants.get("WAITS")) for variant in seen) == 8 * 5
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for found in (eager, steps(lambda: graph.replay() or captured)):
        for actual, wanted in zip(found, expected, strict=True):
            assert_same_bits(actual, wanted)

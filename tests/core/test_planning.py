"""A traced plan is the planner's own, and caches stay bounded however many shapes come."""

import gc
import operator
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops._core import cache, planning
from torch_fillops.geometry.symbols import gcd, largest

from ..helpers import DEVICE, python_calls, randn, without_kernels
from ..sources import patched

ops = torch.ops.fillops

STEPS = [
    *(operator.add, operator.sub, operator.mul, gcd, largest, min, max),
    lambda a, b: sum(divmod(a, b or 3)),
    lambda a, b: -abs(a).bit_length() << b % 3,
    lambda a, b: 2 ** (a % 4) + (b >> 1),
    lambda a, b: a if a / (abs(b) + 1) < 0.5 else b,
    lambda a, b: (a, b, 7)[b % 3],
    lambda a, b: {0: a, 1: 5}.get(b, 2),
    lambda a, b: len([0] * (a % 3)) + (a == b) + (a != 1) + (b >= 2),
    lambda a, b: sorted([a, b, 1])[1] * (1 if a < float("inf") else 0),
]
small = st.integers(-3, 4)


class Pair(NamedTuple):
    first: object
    rest: object


@settings(max_examples=5 * settings().max_examples)
@given(st.lists(st.tuples(st.sampled_from(STEPS), small, small), max_size=4), st.tuples(small, small), st.sets(small))
def test_a_program_gives_the_planners_result_or_none(steps, traced_on, varying):
    def planner(a, rest):
        found = [a, *rest, 2]
        for step, left, right in steps:
            found.append(step(found[left % len(found)], found[right % len(found)]))
        return Pair(found[-1], (None, "text", *found))

    program = planning.trace(planner, (traced_on[0], traced_on[1:]), varying | {0})
    assert program(*traced_on) == planner(traced_on[0], traced_on[1:])
    for a in range(-3, 5):
        for b in range(-3, 5):
            assert type(result := program(a, b)) is int or result == planner(a, (b,))


def with_gradients(function):
    def call(x):
        weight = x.new_empty(x.shape[1]).requires_grad_()
        result = function(x := x.detach().requires_grad_(), weight)
        return torch.autograd.grad(result, [x, weight], torch.empty_like(result), allow_unused=True)[0]

    return call


def offsets(x):
    return torch.zeros(x.shape[0] + 1, dtype=torch.int32, device=DEVICE)


CALLS = {
    "fill": lambda x: fo.zero_(x[..., 1:]),
    "tails": lambda x: fo.fill_tails_(x, offsets(x)[1:], dim=2),
    "constant pad": with_gradients(lambda x, _: fo.pad(x, (-1, 400 - x.shape[3]))),
    "other pads": with_gradients(lambda x, _: fo.pad(x, (2, 9, 1, 1), ("replicate", "reflect"), prefix=x)),
    "reshape": lambda x: fo.norm_reshape(x, "group", 2),
    "unpad": lambda x: fo.unpad(x, offsets(x), x.shape[3]),
    "pad_sequence": lambda x: fo.pad_sequence(x.transpose(1, 3).unbind()),
    "group norm": with_gradients(lambda x, weight: fo.group_norm(x, 2, weight, act="silu", pad=(1, 1))),
    "batch norm": with_gradients(lambda x, weight: fo.batch_norm(x, *[weight.detach()] * 2, weight)),
    "channel norm": with_gradients(fo.channel_norm),
    "steps": with_gradients(
        lambda x, w: fo.group_norm(
            x, 2, input_bias=w, scale=x[..., :1, :], residual=x, act="elu", pad=(1, 1), pad_mode="reflect"
        )
    ),
    "epilogue into a slice": lambda x: fo.epilogue(
        x, act="relu", out=torch.empty_like(x.repeat(1, 2, 1, 1))[:, : x.shape[1]]
    ),
    "pad into a slice": lambda x: fo.pad(x, (1, 1), out=x.new_empty(*x.shape[:3], x.shape[3] + 5)[..., 3:]),
    "statistics": lambda x: fo.norm_stats(x, "instance")[0],
    "fused add": lambda x: ops._fused_add(x, x[0, :, 0, 0], x),
    "fused norm": lambda x: ops._fused_norm(x, *[None] * 5, "group", 2, 0.1, None, (1, 1), "constant", x.dtype),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.mark.kernels
@every_call
@settings(max_examples=max(settings().max_examples // 15, 2))
@given(data=st.data())
def test_traced_plans_make_the_planners_launches(call, data):
    dtype, last = data.draw(st.sampled_from([torch.bfloat16, torch.float32])), data.draw(st.booleans())
    sizes = st.tuples(st.integers(1, 3), st.sampled_from([4, 6, 32]), st.integers(2, 40), st.integers(2, 300))
    shapes = [
        (*shape[:3], shape[3] + 8 * step)
        for shape in data.draw(st.lists(sizes, min_size=2, max_size=3))
        for step in range(4)
    ]
    layout = torch.channels_last if last else torch.contiguous_format
    inputs = [torch.empty(shape, dtype=dtype, device=DEVICE, memory_format=layout) for shape in shapes]

    def launches(plans_before_a_trace):
        with patched(planning, _PLANS_BEFORE_A_TRACE=plans_before_a_trace), without_kernels() as seen:
            return [(result.shape, result.stride()) for result in map(call, inputs)], seen

    assert launches(1) == launches(99)


@pytest.mark.kernels
@every_call
def test_few_new_lengths_need_the_planner(call):
    # A fill's plan also depends on where its input starts in a cache line, which a CPU's allocator leaves to chance.
    storage = torch.empty(2 * 4 * 3 * 250, device=DEVICE)
    lengths = random.Random(0).sample(range(130, 250), 120)
    inputs = [storage[: 2 * 4 * 3 * length].view(2, 4, 3, length) for length in lengths]
    with without_kernels() as seen:
        for x in inputs[:80]:
            call(x)
        seen.clear()
        with python_calls("split_layout") as planned:
            for x in inputs[80:]:
                call(x)
    assert len(planned) < len(seen) / 4


@pytest.mark.kernels
def test_a_traced_plan_runs_and_leaves_errors_to_the_planner():
    cache.clear_caches()
    for length in range(5, 10):
        x = randn(2, length)
        with python_calls("gather_layout") as planned:
            assert torch.equal(fo.pad(x, (-4, length)), F.pad(x, (-4, length)))
    assert not planned
    with pytest.raises(ValueError, match="crops more than the 3 elements"):
        fo.pad(randn(2, 3), (-4, 9))
    with pytest.raises(ValueError, match="overflows"):
        fo.pad(randn(2, 9), (-4, 2**60))


@pytest.mark.kernels
def test_ever_new_shapes_leave_a_bounded_number_of_objects():
    from torch_fillops.kernels.common.launch import Launch

    storage, counts = torch.empty(8 * 3000, device=DEVICE), []
    with without_kernels() as seen:
        for lengths in (range(2, 1300), range(1300, 2600)):
            for length in lengths:
                fo.zero_(fo.pad(storage[: 8 * length].view(2, 4, length), (1, 1)))
            seen.clear()
            gc.collect()
            counts.append([len(objects := gc.get_objects()), sum(type(item) is Launch for item in objects)])
            del objects
    assert counts[1][0] < counts[0][0] + 3 * 1300  # Each shape that stayed would add dozens.
    assert counts[1][1] < counts[0][1] + 100

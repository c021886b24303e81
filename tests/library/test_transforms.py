"""Forward mode and ``torch.func``, each against the same function written with torch's operators."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import torch_fillops as fo

from ..helpers import ANY_GATHER, BACKEND, DEVICE, assert_same_bits, randn, recorded_launches, runs, tensor
from ..op_db import with_value

ops = torch.ops.fillops


def doubles(*shape):
    return randn(shape, dtype=torch.float64)


def filled(x, index, value):
    """``x`` with ``value`` at ``index``, out of place."""
    mask = torch.zeros(x.shape, dtype=torch.bool, device=x.device)
    mask[index] = True
    return torch.where(mask, value, x)


def after(write):
    def function(x):
        y = x * 1
        write(y, x[0, 0] * 2)
        return y

    return function


# Functions of a [2, 4] tensor: ours, then torch's.
PAIRS = {
    "pad": (lambda x: fo.pad(x, (2, 1), "reflect"), lambda x: F.pad(x, (2, 1), "reflect")),
    "pad operator": (lambda x: ops.pad(x, (1, -1), "constant", 3), lambda x: F.pad(x, (1, -1), value=3)),
    "pad with a value": (
        lambda x: fo.pad(x, (1, 0, 0, 1), value=x[1, 1]),
        lambda x: with_value(F.pad(x, (1, 0, 0, 1)), x[1, 1]),
    ),
    "pad with a prefix": (
        lambda x: fo.pad(x, (1, 2), "wrap", prefix=x[:, :2] * 3, prefix_dim=-1),
        lambda x: F.pad(torch.cat([x[:, :2] * 3, x], 1), (1, 2), "circular"),
    ),
    "prefix alone": (
        lambda x: fo.pad(torch.ones_like(x), (1, 0), "edge", prefix=x, prefix_dim=0),
        lambda x: F.pad(torch.cat([x, torch.ones_like(x)]), (1, 0), "replicate"),
    ),
    "pad_packed": (
        lambda x: fo.pad_packed(x.t(), [0, 1, 4], 3, side="left", value=x[0, 1]),
        lambda x: with_value(torch.stack([F.pad(x.t()[:1], (0, 0, 2, 0)), x.t()[1:]]), x[0, 1]),
    ),
    "unpad": (lambda x: fo.unpad(x, tensor([0, 1, 4]), 5), lambda x: F.pad(torch.cat([x[0, :1], x[1, :3]]), (0, 1))),
    "pad_sequence": (
        lambda x: fo.pad_sequence([x[0, :2], x[1]], padding_value=5),
        lambda x: torch.stack([F.pad(x[0, :2], (0, 2), value=5), x[1]], 1),
    ),
    "norm_reshape": (lambda x: fo.norm_reshape(x, "group", 2), lambda x: x.reshape(4, 2).t()),
    "norm_unreshape": (lambda x: ops.norm_unreshape(x, "layer", (4, 2)), lambda x: x.t()),
    "full": (lambda x: fo.full((3,), x[0, 1], dtype=x.dtype, device=x.device), lambda x: x[0, 1].expand(3)),
    "fill_": (after(lambda y, _: fo.fill_(y[:, 1], 3)), lambda x: filled(x, (..., 1), 3)),
    "zero_ operator": (after(lambda y, _: ops.zero_(y[1])), lambda x: filled(x, 1, 0)),
    "fill_ with a value": (after(lambda y, value: fo.fill_(y[1], value)), lambda x: filled(x, 1, x[0, 0] * 2)),
    "fill_ of a constant": (lambda x: fo.fill_(torch.ones_like(x)[0], x[1, 2]), lambda x: x[1, 2].expand(4)),
    "regions": (after(lambda y, _: fo.fill_regions_(y, [(3, 5)], 2)), lambda x: filled(x, ([0, 1], [3, 0]), 2)),
    "regions along a dim": (
        after(lambda y, _: fo.zero_regions_(y, [(1, 2)], dim=-1)),
        lambda x: filled(x, (..., 1), 0),
    ),
    "tails": (after(lambda y, _: fo.fill_tails_(y, tensor([4, 3]), 2)), lambda x: filled(x, (1, 3), 2)),
    "blocks": (after(lambda y, _: fo.fill_blocks_(y, [1], 2)), lambda x: filled(x, 1, 2)),
}


def forward_mode(function, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))))


def loss(function):
    return lambda x: (function(x) ** 3).sum()


def tangent_of(function, tangent):
    return lambda x: jvp(function, (x,), (tangent,))[1]


# Each takes a function, a point and a direction.
TRANSFORMS = {
    "forward_ad": forward_mode,
    "jvp": lambda f, x, t: jvp(f, (x,), (t,)),
    "grad": lambda f, x, t: grad(loss(f))(x),
    "vjp": lambda f, x, t: vjp(f, x)[1](f(t)),
    "vmap": lambda f, x, t: vmap(f, 1)(torch.stack([x, t, -x], 1)),
    "vmap of vmap": lambda f, x, t: vmap(vmap(f, 2))(torch.stack([x, t], 2)[None]),
    "vmap of grad": lambda f, x, t: vmap(grad(loss(f)))(torch.stack([x, t])),
    "grad of vmap": lambda f, x, t: grad(loss(vmap(f)))(torch.stack([x, t])),
    "vmap of jvp": lambda f, x, t: vmap(lambda t: tangent_of(f, t)(x))(torch.stack([x, t])),
    "grad of grad": lambda f, x, t: grad(lambda x: (grad(loss(f))(x) * t).sum())(x),
    "jvp of grad": lambda f, x, t: tangent_of(grad(loss(f)), t)(x),
    "grad of jvp": lambda f, x, t: grad(tangent_of(loss(f), t))(x),
    "jvp of jvp": lambda f, x, t: tangent_of(tangent_of(lambda x: loss(f)(x * x), t), t)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_matches_torch(pair, transform):
    (ours, theirs), x, tangent = pair, doubles(2, 4), doubles(2, 4)
    with recorded_launches() as launches:
        actual = transform(ours, x, tangent)
    assert launches or BACKEND == "torch"
    assert_close(actual, transform(theirs, x, tangent))


@pytest.mark.parametrize("transform", [jacfwd, jacrev, hessian])
@pytest.mark.parametrize(
    "name", ["pad with a prefix", "pad with a value", "fill_ with a value", "norm_reshape", "unpad"]
)
def test_jacobians_match_torch(name, transform):
    x = doubles(2, 4)
    assert_close(*(transform(lambda x, f=f: f(x) ** 2)(x) for f in PAIRS[name]))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("transform", "backend"),
    [
        *((name, "inductor") for name in ("jvp", "grad", "vmap", "vmap of grad")),
        *(("forward_ad", backend) for backend in ("eager", "aot_eager")),
    ],
)
def test_inside_torch_compile(transform, backend, monkeypatch):
    monkeypatch.setattr("torch_fillops._compat.autograd._forward_mode_was_compiled", False)
    x, tangent = doubles(2, 4), doubles(2, 4)
    names = ("pad with a prefix", "pad_packed", "norm_reshape", "fill_ with a value", "tails")
    ours, theirs = (
        lambda x, side=side: torch.cat([PAIRS[name][side](x).flatten() for name in names]) for side in (0, 1)
    )
    compiled = torch.compile(lambda x, t: TRANSFORMS[transform](ours, x, t), fullgraph=True, backend=backend)
    assert_close(compiled(x, tangent), TRANSFORMS[transform](theirs, x, tangent))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_function_never_leaves_a_tangent_stale():
    x, compiled = randn(3), torch.compile(lambda x: fo.pad(x, (1, 0)) * 2)
    if torch.__version__ < "2.14":
        with pytest.raises(NotImplementedError, match="forward-mode"):
            forward_mode(compiled, x, x)
    else:  # Dynamo leaves the call to eager code.
        assert_same_bits(forward_mode(compiled, x, x + 1)[1], F.pad(x + 1, (1, 0)) * 2)
    assert_same_bits(tangent_of(compiled, x)(x), F.pad(x, (1, 0)) * 2)


def test_vmap_is_one_launch_where_only_the_data_is_batched():
    x = randn(5, 2, 4, 3)
    with runs(ANY_GATHER, ANY_GATHER, "pad_ragged_kernel", "fill_kernel"):
        padded = vmap(lambda x: fo.pad(x, (1, 1), "reflect", prefix=x.new_ones(()).expand(2, 4, 1)).view(-1))(x)
        reshaped = vmap(lambda x: fo.norm_reshape(x, "layer").view(-1))(x)
        stacked = vmap(lambda x: fo.pad_sequence([x[0], x[1, :2]]))(x)
        y = vmap(lambda x: fo.zero_(x[1]))(x.clone())
    assert_same_bits(padded, F.pad(F.pad(x, (1, 0), value=1), (1, 1, 0, 0), "reflect").flatten(1))
    assert_same_bits(reshaped, x.transpose(1, 2).flatten(1))
    assert_same_bits(stacked, torch.stack([pad_sequence([sample[0], sample[1, :2]]) for sample in x]))
    assert not y.any()


def test_vmap_over_indices_and_lists():
    x, y = torch.ones(2, 2, 2, device=DEVICE), torch.ones(2, 3, device=DEVICE)
    vmap(fo.fill_tails_)(x, tensor([[2, 1], [0, 2]]))
    assert x.flatten().tolist() == [1, 1, 1, 0, 0, 0, 1, 1]
    vmap(lambda x, y, value: fo.fill_many_([x[0], y[1:]], value))(x, y, tensor([5, 6]))
    vmap(lambda x, y: fo.clear_accumulators([x[1], y[:1]], "prod"))(x, y)
    assert (x.flatten().tolist(), y.tolist()) == ([5, 5, 1, 1, 6, 6, 1, 1], [[1, 5, 5], [1, 6, 6]])
    padded = vmap(lambda offsets: fo.pad_packed(y[0], offsets, 2))(tensor([[0, 1], [1, 3]]))
    assert padded.tolist() == [[[1, 0]], [[5, 5]]]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: fo.pad(x, (1, 1, 1, 1)), RuntimeError, "at most 1 dims"),
        (lambda x: ops.pad(x, (), prefix=x, prefix_dim=-2), IndexError, "prefix_dim"),
        (lambda x: ops.norm_reshape(x, "batch"), RuntimeError, "rank 2 or more"),
        (lambda x: ops.fill_blocks_([x], tensor([0]), 0, 1), IndexError, "dim must be in"),
        (lambda x: fo.pad_sequence([x[0]]), ValueError, "at least 1 dims"),
        (lambda x: fo.fill_(torch.ones(3, device=DEVICE), x[0]), RuntimeError, "not batched"),
    ],
)
def test_vmap_checks_arguments_against_a_sample(function, error, message):
    with pytest.raises(error, match=message):
        vmap(function)(randn(2, 3))


def test_batched_gradients_of_torch_autograd():
    x = randn(4, requires_grad=True)
    rows = torch.eye(7, device=DEVICE)
    (jacobian,) = torch.autograd.grad(fo.pad(x, (2, 1), "reflect"), x, rows, is_grads_batched=True)
    assert_same_bits(jacobian, rows[[2, 1, 0, 1, 2, 3, 2], :4])


def test_a_view_that_gets_its_first_tangent_gives_its_base_one():
    with forward_ad.dual_level():
        x = torch.zeros(2, 2, device=DEVICE)
        fo.fill_(x[1], forward_ad.make_dual(tensor(3.0), tensor(5.0)))
        assert [part.tolist() for part in forward_ad.unpack_dual(x)] == [[[0, 0], [3, 3]], [[0, 0], [5, 5]]]


def test_an_integer_result_has_no_tangent():
    with forward_ad.dual_level():
        padded = fo.pad(tensor([1]), (1, 0), value=forward_ad.make_dual(tensor(3.0), tensor(5.0)))
        assert (padded.tolist(), forward_ad.unpack_dual(padded).tangent) == ([3, 1], None)


@pytest.mark.parametrize("transform", ["grad", "jvp"])
@pytest.mark.parametrize("select", [lambda x: x, lambda x: x[1:]], ids=["norm_one_pass", "view"])
def test_a_derivative_cannot_be_written_to_a_captured_tensor(select, transform):
    captured = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="captured"):
        TRANSFORMS[transform](lambda x: fo.fill_(select(captured), x[0]), randn(2), randn(2))
    assert captured.tolist() == [1, 1, 1]


def run_plan(x):
    plan = fo.FillPlan()
    plan.add(x)
    plan.run()


LISTS = {
    "fill_many_": lambda x: fo.fill_many_([x]),
    "clear_accumulators": lambda x: fo.clear_accumulators([x]),
    "fill_blocks_": lambda x: fo.fill_blocks_([x[0], x[1]], [0]),
    "FillPlan": run_plan,
    "BlockPlan": lambda x: fo.BlockPlan([x]).run([0]),
}


@pytest.mark.parametrize("transform", ["forward_ad", "jvp", "grad"])
@pytest.mark.parametrize("write", LISTS.values(), ids=LISTS)
def test_lists_and_plans_refuse_derivatives(write, transform):
    with pytest.raises((RuntimeError, TypeError), match=r"forward-mode|must not require grad|a plan cannot hold"):
        TRANSFORMS[transform](after(lambda y, _: write(y)), randn(2, 3), randn(2, 3))

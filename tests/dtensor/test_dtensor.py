"""DTensor on two gloo ranks, against the same call on one whole tensor. Each test runs its body on both."""

import contextlib
import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops.geometry.shards import split_ranges

from ..helpers import assert_same_bits, recorded_launches
from ..norms.reference import Call
from ..norms.steps import by_name
from ..op_calls import Sample, assert_results
from ..op_db import ROWS
from ..ranks import communicates, fixture_of_ranks, mesh, on_every_rank

# isort: split
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

PLACEMENTS = {
    "replicate": Replicate(),
    **{f"shard {dim}": Shard(dim) for dim in range(4)},
    **{reduction: Partial(reduction) for reduction in ("sum", "avg", "max")},
    "strided": _StridedShard(2, split_factor=2),
}
SHAPE = (3, 1, 8, 5)
"""Two ranks get uneven shards of dims 0 and 3, and the second gets an empty one of dim 1."""
STRIDED = pytest.param("strided", marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot gather it"))


ranks = fixture_of_ranks(2)


def spread(x, placement):
    """A DTensor that holds ``x``. The ranks of a partial one hold different numbers, none of them 0."""
    placement, x, rank = PLACEMENTS.get(placement, placement), x.detach().clone(), dist.get_rank()
    if not placement.is_partial():
        return distribute_tensor(x, mesh(), [placement])
    parts = {"sum": (x - 3, x * 0 + 3), "avg": (x - 1, x + 1), "max": (x - 1, x)}[placement.reduce_op]
    return DTensor.from_local(parts[rank], mesh(), [placement])


def numbers(*shape):
    """Whole numbers, which partial sums keep exactly."""
    return torch.randint(-9, 10, shape or SHAPE).double()


def assert_holds(actual, expected):
    assert isinstance(actual, DTensor)
    torch.testing.assert_close(whole(actual), expected)


def whole(x):
    if getattr(x, "placements", None) == (PLACEMENTS["strided"],):  # torch 2.11 cannot gather this one.
        dist.all_gather_object(parts := [None, None], x.to_local().detach())
        return torch.cat([part.chunk(2, 2)[piece] for piece in range(2) for part in parts], 2)
    return x.full_tensor() if isinstance(x, DTensor) else x


# The call, and the same with torch on a whole tensor.
FILLS = [
    (lambda x: fo.fill_(x, 7), lambda x: x.fill_(7)),
    (lambda x: fo.fill_(x, torch.tensor([2.5])), lambda x: x.fill_(2.5)),
    (fo.zero_, torch.Tensor.zero_),
    (lambda x: torch.ops.fillops.fill_(x, -3), lambda x: x.fill_(-3)),
    (lambda x: fo.clear_accumulators([x], "prod"), lambda x: x.fill_(1)),
    (lambda x: fo.clear_accumulators([x], "max"), lambda x: x.fill_(-math.inf)),
    (
        lambda x: fo.fill_regions_(x, [(3, 47), (118, 120)], 7),
        lambda x: (x.view(-1)[3:47].fill_(7), x.view(-1)[118:].fill_(7)),
    ),
    (
        lambda x: fo.fill_regions_(x, torch.tensor([[-5, 2], [9, 4], [77, 999]], dtype=torch.int32), 7),
        lambda x: (x.view(-1)[:2].fill_(7), x.view(-1)[77:].fill_(7)),
    ),
    (lambda x: fo.fill_regions_(x, [(1, 4)], 7, dim=-1), lambda x: x[..., 1:4].fill_(7)),
    (lambda x: fo.zero_regions_(x, [(1, 5)], dim=2), lambda x: x[:, :, 1:5].zero_()),
    (lambda x: fo.zero_tiles_(x, [[(0, 9)], [(9, 85)], [(85, 120)]], 1), lambda x: x.view(-1)[9:85].zero_()),
    (
        lambda x: fo.fill_blocks_(x, torch.tensor([6, -1, 2, 99]), 7, dim=2),
        lambda x: x.index_fill_(2, torch.tensor([2, 6]), 7),
    ),
    (lambda x: fo.fill_blocks_(x, [2], 7), lambda x: x[2].fill_(7)),
    (
        lambda x: fo.fill_tails_(x, torch.tensor([4, -1, 1]), 7, dim=3),
        lambda x: (x[0, ..., 4:].fill_(7), x[2, ..., 1:].fill_(7)),
    ),
]


@pytest.mark.parametrize("name", [row.name for row in ROWS if Sample(row).tensors])
@on_every_rank
def test_every_operator_takes_a_dtensor(name):
    (sample,) = (Sample(row, "cpu") for row in ROWS if row.name == name)
    first, *others = sample.tensors
    actual = sample.ours(spread(first, "shard 0" if first.dim() else "replicate"), *others)
    assert any(isinstance(result, DTensor) for result in actual) or "out" in name  # That is a plain tensor.
    assert_results(list(map(whole, actual)), sample.torchs(first, *others))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("inference", [False, True])
@on_every_rank
def test_fills_write_each_shard_with_no_communication(placement, inference):
    for fill, reference in FILLS:
        x = spread(expected := numbers(), placement)
        reference(expected)
        version = x._version
        with torch.inference_mode(inference), communicates(False):
            fill(x)
        assert x.placements == (PLACEMENTS[placement],)
        assert x._version > version
        assert_holds(x, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["shard 0", "shard 1", "shard 2", "sum"])
@on_every_rank
def test_shards_on_a_gpu_come_out_as_those_on_a_cpu(placement):
    """Both ranks may share one GPU, since nothing here communicates."""
    gpus = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    for call in [*(fill for fill, _ in FILLS), lambda x: fo.pad(x, (1, 2), value=3)]:
        x = spread(numbers(), placement)
        on_gpu = DTensor.from_local(x.to_local().cuda(), gpus, x.placements, shape=x.shape, stride=x.stride())
        try:
            found = [call(tensor) for tensor in (on_gpu, x)]
        except IndexError:  # Indices that only the tensor's own device would clip.
            assert call in [FILLS[at][0] for at in (7, 11, 13)]
            continue
        actual, expected = found if isinstance(found[0], DTensor) else (on_gpu, x)
        assert_same_bits(actual.to_local(), expected.to_local())


@on_every_rank
def test_one_rank_of_a_sum_writes_the_value():
    x = fo.fill_(spread(numbers(), "sum"), 7)
    assert_same_bits(x.to_local(), torch.full(SHAPE, 0.0 if dist.get_rank() else 7.0).double())
    assert fo.fill_(x, -0.0).full_tensor().signbit().all()
    assert_holds(
        fo.fill_(DTensor.from_local(numbers(), mesh(), [Partial("product")]), 7), torch.full(SHAPE, 7.0).double()
    )


@on_every_rank
def test_any_regions_of_a_tensor_that_is_sharded_twice():
    for shape, dims in itertools.product([(2, 1), (1, 2)], itertools.product(range(3), repeat=2)):
        expected, regions = numbers(3, 4, 5), torch.randint(61, (4, 2)).sort().values
        x = fo.fill_regions_(distribute_tensor(expected.clone(), mesh(*shape), list(map(Shard, dims))), regions, 0.5)
        for begin, end in regions:
            expected.view(-1)[begin:end] = 0.5
        assert_holds(x, expected)


@on_every_rank
def test_the_placements_of_fsdp_over_tensor_parallelism():
    x = distribute_tensor(expected := numbers(6, 2), mesh(1, 2), [_StridedShard(0, split_factor=2), Shard(0)])
    expected = expected.index_fill(0, torch.tensor([2, 3]), 0)
    with communicates(False):
        fo.zero_regions_(x, [(4, 8)])
    assert_holds(x, expected)


@given(st.integers(0, 40), st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3), st.integers(1, 3)), max_size=3))
def test_a_rank_owns_the_positions_that_chunking_gives_it(size, splits):
    def chunks(x, count):
        return [*x.chunk(count), *[x[:0]] * count][:count]

    positions, ranges = torch.arange(size), ((0, size),)
    for count, rank, pieces in splits:
        positions = torch.cat([chunks(piece, count)[rank % count] for piece in chunks(positions, pieces)])
        ranges = split_ranges(ranges, count, rank % count, pieces)
    assert [position for pair in ranges for position in range(*pair)] == positions.tolist()


@on_every_rank
def test_a_list_of_mixed_placements_takes_one_launch():
    tensors = [*(spread(numbers(), placement) for placement in PLACEMENTS), numbers()]
    values = [*range(1, len(tensors)), 0.5]
    with communicates(False), recorded_launches() as launches:
        fo.fill_many_(tensors, values)
    assert len(launches) == (fo.backend(tensors[-1]) != "torch")
    with communicates(False):
        fo.fill_blocks_(tensors, [1, 4], -1, dim=-1)
    for tensor, value in zip(tensors, values, strict=True):
        assert_same_bits(whole(tensor), torch.tensor([value, -1, value, value, -1]).double().expand(SHAPE).clone())
    with communicates(False):
        fo.clear_accumulators(tensors)
    assert not any(whole(tensor).any() for tensor in tensors)


@on_every_rank
def test_every_rank_refuses_bad_input_before_any_write():
    first, small = spread(before := numbers(), "shard 0"), spread(torch.ones(3, dtype=torch.int8), "sum")
    with pytest.raises(ValueError, match="must fit"):
        fo.fill_many_([first, small], 300)
    with pytest.raises(ValueError, match="must fit"):
        fo.pad(small, (1, 1), value=300)
    with pytest.raises(IndexError, match="between 0 and 3"):
        fo.zero_regions_(first, [(0, 4)], dim=0)
    with pytest.raises(ValueError, match="weight must have shape"):
        fo.instance_norm(spread(before, "shard 1"), weight=torch.ones(0))
    with pytest.raises(ValueError, match="one device mesh"):
        fo.pad(first, (1, 1), prefix=distribute_tensor(before, mesh(2, 1)))
    with pytest.raises(ValueError, match="give this rank"):
        fo.zero_regions_(
            DTensor.from_local(torch.ones(1 + 2 * dist.get_rank()), mesh(), [Shard(0)], shape=(4,), stride=(1,)),
            [(0, 1)],
        )
    with pytest.raises(RuntimeError, match="leaf"):
        fo.zero_(first.requires_grad_())
    assert_holds(first, before)


@on_every_rank
def test_a_rank_outside_the_mesh_does_nothing():
    x = distribute_tensor(numbers(), DeviceMesh("cpu", [0]), [Shard(0)])
    padded = fo.group_norm(fo.pad(fo.zero_regions_(fo.fill_(x, 2), [(0, 1)], dim=0), (1, 0)), 1)
    assert padded.shape == (3, 1, 8, 6)
    assert x.to_local().sum() == (0 if dist.get_rank() else 160)


def assert_acts_like(ours, reference, inputs, placements, *, local, grads=True):
    """Results and gradients. A placement of None leaves a plain tensor. ``local`` promises no communication."""
    leaves = [x.clone().requires_grad_(grads) for x in inputs]
    spreads = [
        (x.clone() if p is None else spread(x, p)).requires_grad_(grads)
        for x, p in zip(inputs, placements, strict=True)
    ]
    with communicates(not local) if local is not None else contextlib.nullcontext():
        result = ours(*spreads)
    assert_holds(result, expected := reference(*leaves))
    if grads:
        grad = torch.randn_like(expected)
        found = torch.autograd.grad(result.full_tensor(), spreads, grad)
        assert list(map(type, found)) == list(map(type, spreads))
        torch.testing.assert_close(list(map(whole, found)), list(torch.autograd.grad(expected, leaves, grad)))
    return result


@pytest.mark.parametrize("placement", ["replicate", "shard 0", "shard 1", "shard 3"])
@on_every_rank
def test_gradients_pass_through_fills(placement):
    def ours(x, value):
        return fo.zero_regions_(x * 2, [(1, 4)], dim=3) + fo.fill_(x * 3, value)

    def reference(x, value):
        return x * torch.tensor([2, 0, 0, 0, 2]) + value

    for of_value in (None, "replicate"):
        assert_acts_like(ours, reference, [numbers(), torch.tensor(1.5).double()], [placement, of_value], local=True)


@pytest.mark.parametrize("placement", [*list(PLACEMENTS)[:-1], STRIDED])
@on_every_rank
def test_pad(placement):
    def with_value(x, value):
        return F.pad(x - value, (2, -1, 0, 0)) + value

    local, grads = None if placement == "shard 3" else True, placement not in ("avg", "max")
    for ours, reference, others in [
        (lambda x: fo.pad(x, (2, 1, 0, 0), "reflect"), lambda x: F.pad(x, (2, 1, 0, 0), "reflect"), []),
        (lambda x: fo.pad_to(x, 9, value=4), lambda x: F.pad(x, (0, 4), value=4), []),
        (lambda x, value: fo.pad(x, (2, -1, 0, 0), value=value), with_value, [torch.tensor(1.5).double()]),
    ]:
        inputs, placements = [numbers(), *others], [placement, *[None] * len(others)]
        result = assert_acts_like(ours, reference, inputs, placements, local=local, grads=grads)
        assert result.placements == (PLACEMENTS[placement],)


@pytest.mark.parametrize(
    ("placements", "local"),
    [
        (["shard 0", "shard 0"], True),
        (["shard 1", None], True),
        (["sum", "sum"], True),
        ([None, "replicate"], True),
        (["sum", "replicate"], False),
        (["shard 2", "shard 2"], False),
        (["shard 0", "shard 1"], False),
    ],
    ids=str,
)
@on_every_rank
def test_pad_with_a_prefix(placements, local):
    def reference(x, prefix):
        return F.pad(torch.cat([prefix, x], 2), (1, 1), value=2)

    inputs = [numbers(), numbers(3, 1, 2, 5)]
    assert_acts_like(lambda x, p: fo.pad(x, (1, 1), value=2, prefix=p), reference, inputs, placements, local=local)


def layer_norm(x, weight, bias):
    return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)


def per_frame(x, weight, bias):
    return torch.stack([F.group_norm(frame, 1, weight, bias) for frame in x.unbind(2)], 2)


# Ours, torch's, and the dims whose shards need no communication.
NORMS = {
    "group": (lambda x, *p: fo.group_norm(x, 1, *p, act="silu"), lambda x, *p: F.silu(F.group_norm(x, 1, *p)), {0}),
    "frames": (lambda x, *p: fo.group_norm(x, 1, *p, per_frame=True), per_frame, {0, 2}),
    "instance": (
        lambda x, *p: torch.ops.fillops.instance_norm(x, None, None, *p),
        lambda x, *p: F.instance_norm(x, None, None, *p),
        {0, 1},
    ),
    "batch": (
        lambda x, *p: fo.batch_norm(x, None, None, *p, True),
        lambda x, *p: F.batch_norm(x, None, None, *p, True),
        {1},
    ),
    "batch, eval": (
        lambda x, w, b: fo.batch_norm(x, b.detach(), torch.ones(len(b)).double(), w, b),
        lambda x, w, b: F.batch_norm(x, b.detach(), torch.ones(len(b)).double(), w, b),
        {0, 1, 2, 3},
    ),
    "channel": (
        lambda x, *p: fo.channel_norm(x, *p, center=True, pad=(1, 2), pad_mode="replicate"),
        lambda x, *p: F.pad(layer_norm(x, *p), (1, 2, 0, 0), "replicate"),
        {0, 2},
    ),
}


@pytest.mark.parametrize("placement", ["replicate", "shard 0", "shard 1", "shard 2", "shard 3", "sum", STRIDED])
@pytest.mark.parametrize("name", NORMS)
@on_every_rank
def test_norms(name, placement):
    ours, reference, free = NORMS[name]
    local = placement == "replicate" or getattr(PLACEMENTS[placement], "dim", None) in free
    local = (
        None if (name, placement) == ("channel", "shard 3") else local
    )  # Whether its pad moves rows depends on sizes.
    for shape, of_parameters in (((3, 3, 4, 5), "replicate"), ((1, 1, 4, 3), None)):
        inputs = [numbers(*shape), numbers(shape[1]), numbers(shape[1])]
        result = assert_acts_like(ours, reference, inputs, [placement, *[of_parameters] * 2], local=local)
        assert result.placements == (Replicate() if placement == "sum" else PLACEMENTS[placement],)
    with torch.inference_mode():
        assert_holds(ours(spread(inputs[0], placement), *inputs[1:]), reference(*inputs))


@pytest.mark.parametrize("placement", ["shard 0", "shard 1", "shard 2", "shard 3", "sum"])
@pytest.mark.parametrize("kind", ["none", "instance", "given"])
@on_every_rank
def test_the_operands_of_the_steps_follow_the_shards(kind, placement):
    call = Call("instance" if kind == "given" else kind, act="snake")
    operands = dict(x=numbers(4, 3, 4, 6), input_bias=numbers(4, 3), scale=numbers(1, 3, 4, 3), shift=numbers(3))
    operands |= dict(residual=numbers(4, 3, 4, 6), act_arg=numbers(3).abs() + 1)
    operands |= dict(mean=numbers(12), inv_std=numbers(12)) if kind == "given" else {}
    (ours, inputs), (torchs, _) = by_name(call.ours, operands), by_name(call.torchs, operands)
    local = placement in ("shard 0", "shard 1") or (placement == "shard 2" and kind != "instance")
    placements = [placement if x.shape == inputs[0].shape else None for x in inputs]
    result = assert_acts_like(ours, torchs, inputs, placements, local=local)
    is_gathered = placement in ("shard 3", "sum")  # The scale is upsampled along dim 3.
    assert result.placements == (Replicate() if is_gathered else PLACEMENTS[placement],)


@pytest.mark.parametrize("of_out", ["shard 0", "shard 1", "replicate", None])
@on_every_rank
def test_out_keeps_its_placement(of_out):
    x = spread(before := numbers(3, 4, 5), "shard 0")
    for write, expected in [
        (lambda out: fo.group_norm(x, 2, pad=(1, 1), out=out), F.pad(F.group_norm(before, 2), (1, 1))),
        (lambda out: fo.pad(x, (1, 1), out=out), F.pad(before, (1, 1))),
    ]:
        out = numbers(3, 4, 7) if of_out is None else spread(numbers(3, 4, 7), of_out)
        with communicates(of_out != "shard 0"):
            assert write(out) is out
        torch.testing.assert_close(whole(out), expected)
        assert of_out is None or out.placements == (PLACEMENTS[of_out],)
    assert_holds(fo.epilogue(x, act="relu", out=x), before.relu())
    with pytest.raises(ValueError, match="share no memory"):
        fo.epilogue(x, scale=x, out=x)


@pytest.mark.parametrize("placement", ["shard 0", "shard 1", "shard 2", "sum"])
@pytest.mark.parametrize("of_statistics", [None, "replicate", "shard 0"])
@on_every_rank
def test_running_statistics_are_those_of_the_whole_batch(placement, of_statistics):
    for ours, theirs in ((fo.batch_norm, F.batch_norm), (fo.instance_norm, F.instance_norm)):
        x, expected = numbers(3, 3, 4), [numbers(3), numbers(3).abs()]
        running = [v.clone() if of_statistics is None else spread(v, of_statistics) for v in expected]
        sharded = spread(x, placement)
        with communicates((placement, of_statistics) != ("shard 1", "shard 0")):
            result = ours(sharded, *running, None, None, True)
        assert_holds(result, theirs(x, *expected, None, None, True))
        torch.testing.assert_close(list(map(whole, running)), expected)


@pytest.mark.parametrize("placement", ["shard 0", "shard 1", "shard 2", "sum"])
@pytest.mark.parametrize("batch", [3, 4])
@on_every_rank
def test_statistics_and_whitening(placement, batch):
    for kind, groups, reference, local in [
        (("group", 2), 2, lambda x: F.group_norm(x, 2), placement == "shard 0" and batch == 4),
        (("layer",), 1, lambda x: F.group_norm(x, 1), placement == "shard 0"),
        (("instance", 4), 4, F.instance_norm, placement == "shard 0" and batch == 4),
        (("batch",), None, lambda x: F.batch_norm(x, None, None, training=True), placement == "shard 1"),
    ]:
        x = numbers(batch, 4, 5)
        assert_acts_like(
            lambda x, kind=kind: fo.whiten(x, *fo.norm_stats(x, *kind), *kind), reference, [x], [placement], local=local
        )
        assert_holds(
            fo.norm_stats(spread(x, placement), *kind)[0],
            x.view(batch * groups, -1).mean(1) if groups else x.mean((0, 2)),
        )


@on_every_rank
def test_an_empty_batch_takes_statistics_while_its_channels_are_sharded():
    result = fo.whiten(spread(numbers(0, 4, 5), "shard 1"), numbers(0), numbers(0), "instance")
    assert (result.shape, result.to_local().shape) == ((0, 4, 5), (0, 2, 5))


@on_every_rank
def test_results_keep_channels_last():
    x = numbers(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    x = DTensor.from_local(x, mesh(), [Shard(0)])
    for result in (fo.pad(x, (1, 1)), fo.group_norm(x, 2), fo.pad(x, (0, 0, 0, 0, 0, 0, 1, 0))):
        assert result.is_contiguous(memory_format=torch.channels_last)
        assert result.to_local().is_contiguous(memory_format=torch.channels_last)


@on_every_rank
def test_the_other_operators_gather_their_input():
    def reshaped(x):
        return x.view(3, 2, 2, 5).movedim(2, 0).flatten(1, 2)

    assert_acts_like(lambda x: fo.norm_reshape(x, "group", 2), reshaped, [numbers(3, 4, 5)], ["shard 0"], local=False)
    sequences, stock = [numbers(3, 2), numbers(1, 2)], torch.nn.utils.rnn.pad_sequence
    assert_acts_like(lambda *s: fo.pad_sequence(s), lambda *s: stock(s), sequences, ["shard 0", None], local=False)


@pytest.mark.graphs
@pytest.mark.parametrize(
    ("backend", "placement"), [("aot_eager", "shard 3"), ("inductor", "shard 0"), ("inductor", "shard 3")]
)
@on_every_rank
def test_compiled(backend, placement):
    def ours(x, buffer):
        fo.fill_regions_(buffer, [(30, 90)], 2)
        return fo.group_norm(fo.pad(x, (1, 1), "circular"), 1)

    buffer = spread(expected := numbers(), "shard 3")
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    reference = lambda x: F.group_norm(F.pad(x, (1, 1, 0, 0), "circular"), 1)  # noqa: E731
    assert_acts_like(lambda x: compiled(x, buffer), reference, [numbers()], [placement], local=None)
    expected.view(-1)[30:90] = 2
    assert_holds(buffer, expected)


@pytest.mark.parametrize("early", [True, False])
@on_every_rank
def test_zero_grad_and_optimize_under_fsdp(early):
    layers = [torch.nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect"), torch.nn.GroupNorm(1, 3), torch.nn.SiLU()]
    stock = torch.nn.Sequential(*layers, torch.nn.Conv1d(3, 1, 1)).double()  # The last leaves a rank no rows.
    model, x = copy.deepcopy(stock), torch.randn(2, 2, 6).double()
    steps = [lambda: fo.optimize(model), lambda: [fully_shard(module, mesh=mesh()) for module in (model[0], model)]]
    for step in steps if early else steps[::-1]:
        step()
    stock(x).square().sum().backward()
    for step in range(3):
        if step == 2:
            fo.restore(model)
        with recorded_launches() as fused:
            model(x).square().sum().backward()
        assert bool(fused) == (fo.backend(x) != "torch" and step < 2)
        grads = [parameter.grad for parameter in model.parameters()]
        torch.testing.assert_close(list(map(whole, grads)), [parameter.grad for parameter in stock.parameters()])
        with communicates(False), recorded_launches() as launches:
            fo.zero_grad(model)
        assert len(launches) == (fo.backend(x) != "torch")
        assert all(parameter.grad is grad for parameter, grad in zip(model.parameters(), grads, strict=True))
        assert not any(whole(grad).any() for grad in grads)


@pytest.mark.parametrize("units", ["blocks", "layers"])
@on_every_rank
def test_training_steps_under_fsdp(units):
    """A block ends with a norm, whose parameters are not gathered while the next block's backward pass runs."""
    blocks = ([torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.GroupNorm(2, 4), torch.nn.SiLU()] for _ in range(4))
    stock = torch.nn.Sequential(*(torch.nn.Sequential(*next(blocks), *next(blocks)) for _ in range(2))).double()
    fo.optimize(model := copy.deepcopy(stock))
    layers = [layer for layer in model.modules() if hasattr(layer, "weight")]
    for unit in (*(model if units == "blocks" else layers), model):
        fully_shard(unit, mesh=mesh())
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (stock, model)]
    for x in torch.randn(3, 2, 4, 4, 4).double():
        stock(x).square().mean().backward()
        with recorded_launches() as fused:
            model(x.chunk(2)[dist.get_rank()]).square().mean().backward()
        assert bool(fused) == (fo.backend(x) != "torch")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close([whole(parameter) for parameter in model.parameters()], [*stock.parameters()])


@on_every_rank
def test_strips_run_before_fsdp_frees_their_filters():
    stock = torch.nn.Sequential(*(torch.nn.Conv1d(2, 2, 3) for _ in range(3))).double()
    fo.optimize(model := copy.deepcopy(stock), low_memory=True)
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh())
    with torch.no_grad():
        report = fo.explain(model, x := numbers(1, 2, 12))
        torch.testing.assert_close(report.result, stock(x))
    assert bool(report.fused["strip"]) == (fo.backend(x) != "torch")


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph", "gradient_as_bucket_view"])
@on_every_rank
def test_optimize_under_ddp(option):
    layers = [torch.nn.Conv2d(2, 4, 3), torch.nn.GroupNorm(2, 4), torch.nn.SiLU(), torch.nn.Conv2d(4, 2, 1)]
    stock, x = torch.nn.Sequential(*layers).double(), torch.randn(2, 2, 5, 5).double()
    fo.optimize(model := torch.nn.parallel.DistributedDataParallel(copy.deepcopy(stock), **{option: True}))
    stock(x).square().mean().backward()
    for _ in range(3):
        model.zero_grad()
        with recorded_launches() as fused:
            model(x.chunk(2)[dist.get_rank()]).square().mean().backward()
        assert bool(fused) == (fo.backend(x) != "torch")
        torch.testing.assert_close(*([parameter.grad for parameter in each.parameters()] for each in (model, stock)))

"""Pads along a sharded dim, and norms over one, on two, three and four gloo ranks."""

import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo

from ..helpers import assert_same_bits, noise, recorded_launches
from ..pad.reference import MODES, reference_pad
from ..ranks import fixture_of_ranks, mesh, mesh_of, on_every_rank, sends_at_most

# isort: split
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

on_2_3_and_4 = pytest.mark.parametrize("count", [2, 3, 4])


ranks = fixture_of_ranks(4)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def spread(x, ranks, *dims):
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distribute_tensor(x.detach(), ranks, placements, src_data_rank=None)


def assert_stays_sharded(ours, reference, x, others, ranks, *dims):
    """The result and all gradients. The ``others`` are plain tensors."""
    sharded, leaves = spread(x, ranks, *dims).requires_grad_(), [each.clone().requires_grad_() for each in others]
    result = ours(sharded, *leaves)
    expected = reference(*(wholes := [each.clone().requires_grad_() for each in (x, *others)]))
    assert result.placements == sharded.placements
    torch.testing.assert_close(result.to_local(), spread(expected, ranks, *dims).to_local())
    grad = torch.randn_like(expected)
    of_x, *rest = torch.autograd.grad(result, [sharded, *leaves], spread(grad, ranks, *dims), materialize_grads=True)
    assert of_x.placements == sharded.placements
    wanted = torch.autograd.grad(expected, wholes, grad, materialize_grads=True)
    torch.testing.assert_close([of_x.full_tensor(), *rest], [*wanted])


# With 2 or 5 rows some shards are empty, and with 5 or 9 they are uneven. The last widths pass several shards.
ROWS_AND_WIDTHS = [(9, (1, 1)), (5, (2, 0)), (2, (0, 1)), (9, (-3, 2)), (9, (1, -4)), (5, (-2, -3)), (5, (7, 12))]


@on_2_3_and_4
@pytest.mark.parametrize("mode", MODES)
@on_every_rank
def test_every_mode_of_pad(mode, count):
    for rows, widths in ROWS_AND_WIDTHS if (ranks := mesh_of(count)) else ():
        pad, value = (1, 0, *widths), doubles()

        def ours(x, value, pad=pad):
            return fo.pad(x, pad, mode, value if mode == "constant" else None)

        def reference(x, value, pad=pad):
            return reference_pad(x, pad, [mode] * 2, value)

        assert_stays_sharded(ours, reference, doubles(2, rows, 3), [value], ranks, 1)


@on_2_3_and_4
@pytest.mark.parametrize("dim", [2, 3])
@on_every_rank
def test_a_pad_with_a_prefix(dim, count):
    for mode in ("constant", "circular") if (ranks := mesh_of(count)) else ():

        def ours(x, prefix, mode=mode):
            return fo.pad(x, (1, 2, 2, 1), mode, prefix=prefix)

        def reference(x, prefix, mode=mode):
            return F.pad(torch.cat([prefix, x], 2), (1, 2, 2, 1), mode)

        assert_stays_sharded(ours, reference, doubles(1, 2, 5, 7), [doubles(1, 2, 3, 7)], ranks, dim)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.complex64], ids=str)
@on_every_rank
def test_the_borders_of_any_dtype_keep_their_bits(dtype):
    x = noise((8, 3), dtype, "cpu")
    result = fo.pad(spread(x, mesh(), 0), (0, 0, 2, 2), "circular")
    assert_same_bits(result.to_local(), torch.cat([x[-2:], x, x[:2]]).chunk(4)[mesh().get_local_rank()])


def layer_norm(x, weight, bias):
    return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)


def strided_group_norm(x, weight, bias):
    order = torch.arange(6).view(3, 2).t().flatten()
    return F.group_norm(x[:, order], 2, weight[order], bias[order])[:, order.argsort()]


NORMS = {
    "group": (
        lambda x, w, b: fo.group_norm(x, 2, w, b, input_bias=b, act="silu", pad=(0, 0, 1, 2), pad_mode="replicate"),
        lambda x, w, b: F.pad(F.silu(F.group_norm(x + b[:, None, None], 2, w, b)), (0, 0, 1, 2), "replicate"),
    ),
    "strided": (lambda x, *p: fo.group_norm(x, 2, *p, strided=True), strided_group_norm),
    "frames": (
        lambda x, *p: fo.group_norm(x, 3, *p, per_frame=True),
        lambda x, *p: torch.stack([F.group_norm(frame, 3, *p) for frame in x.unbind(2)], 2),
    ),
    "instance": (lambda x, *p: fo.instance_norm(x, None, None, *p), lambda x, *p: F.instance_norm(x, None, None, *p)),
    "batch": (
        lambda x, *p: fo.batch_norm(x, None, None, *p, True),
        lambda x, *p: F.batch_norm(x, None, None, *p, True),
    ),
    "layer": (lambda x, *p: fo.channel_norm(x, *p, center=True), layer_norm),
    "rms": (
        lambda x, w, b: fo.channel_norm(x, w, b, eps=0.1),
        lambda x, w, b: (F.rms_norm(x.movedim(1, -1), (6,), w, 0.1) + b).movedim(-1, 1),
    ),
    "two halves": (
        lambda x, *_: fo.whiten(x, *fo.norm_stats(x, "group", 2), "group", 2),
        lambda x, *_: F.group_norm(x, 2),
    ),
    "partials": (
        lambda x, *_: fo.whiten(x, *fo.merge_partials([fo.norm_partials(x, "layer")] * 2), "layer"),
        lambda x, *_: F.group_norm(x, 1),
    ),
}


@on_2_3_and_4
@pytest.mark.parametrize("name", NORMS)
@on_every_rank
def test_a_norm_over_any_sharded_dim(name, count):
    """Four ranks have an empty shard of each dim, and groups that lie on two of them."""
    for dim in {2: [0], 3: [2], 4: [0, 1, 2, 3]}[count] if (ranks := mesh_of(count)) else ():
        assert_stays_sharded(*NORMS[name], doubles(2, 6, 5, 3) + 5, [doubles(6), doubles(6)], ranks, dim)


@pytest.mark.parametrize("dim", [0, 2])
@on_every_rank
def test_partials_are_at_least_fp32(dim):
    rows = (x := doubles(4, 2, 5).half()).double().flatten(1)
    expected = torch.stack([torch.full((4,), 10.0), rows.mean(1), 9 * rows.var(1)])
    for asked, dtype in ((None, torch.float32), (torch.float16, torch.float32), (torch.float64, torch.float64)):
        partials = fo.norm_partials(spread(x, mesh(), dim), "layer", partials_dtype=asked)
        torch.testing.assert_close(partials.full_tensor(), expected.to(dtype))


@pytest.mark.parametrize("dims", [(2, 3), (0, 2), (1, 2), (None, 3)], ids=str)
@on_every_rank
def test_a_mesh_of_two_dims(dims):
    def reference(x, prefix):
        return F.pad(torch.cat([prefix, F.group_norm(x, 3)], 2), (2, 1, 1, 3), "reflect")

    def ours(x, prefix):
        return fo.group_norm(x, 3, pad=(2, 1, 1, 3), pad_mode="reflect", prefix=prefix)

    assert_stays_sharded(ours, reference, doubles(3, 6, 5, 3), [doubles(3, 6, 2, 3)], mesh(2, 2), *dims)


@on_every_rank
def test_a_dim_that_two_dims_of_a_mesh_shard_stays_sharded_by_the_first():
    result = fo.pad(spread(x := doubles(1, 9), mesh(2, 2), 1, 1), (2, 1), "reflect")
    assert result.placements == (Shard(1), Replicate())
    torch.testing.assert_close(result.full_tensor(), F.pad(x, (2, 1), "reflect"))


@on_2_3_and_4
@on_every_rank
def test_only_borders_and_partials_are_sent(count):
    if (ranks := mesh_of(count)) is None:
        return
    x, row, groups = spread(doubles(1, 4, 240, 8), ranks, 2).requires_grad_(), 4 * 8 * 8, 2
    for mode in ("constant", "circular"):
        with sends_at_most(4 * row + 3 * groups * 8), recorded_launches() as launches:
            result = fo.group_norm(x, groups, pad=(1, 1, 1, 1), pad_mode=mode)
        assert bool(launches) == (fo.backend(x.to_local()) != "torch")
        with sends_at_most(4 * row + 3 * groups * 8 * count):
            result.backward(result.detach())

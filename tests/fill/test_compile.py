"""Regions, tails and blocks under torch.compile and torch.export."""

import numpy as np
import pytest
import torch

import torch_fillops as fo

from ..helpers import DEVICE, assert_same_bits, randn, runs, tensor
from ..library.test_compile import VIEWS, static_and_dynamic

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def by_device_indices(x, y, regions, lengths, ids, value):
    fo.fill_regions_(x[1:], regions, value)
    fo.zero_regions_(y, regions, dim=-1)
    fo.fill_tails_(x[2:4, 1:], lengths, -1.5)
    fo.fill_blocks_([x[:, 5:], y], ids, value, dim=1)
    return x + 1


def by_host_indices(x, y):
    fo.fill_regions_(x[1:], [(0, 2), (x.shape[0], x.shape[0] + 1)], 7)
    fo.zero_regions_(y, [], dim=0)
    fo.zero_tiles_(y, [[(0, 1)], [(3, 5), (6, 7)]], 1)
    fo.fill_tails_(x[2:4], (7, x.shape[1] - 2))
    fo.fill_blocks_([x[4:], y], range(1), 8)
    fo.fill_blocks_(y, np.array([2]), 9, dim=1)
    return x + 1


def indices(shift):
    return (
        tensor([[1 + shift, 3], [4, 99]], torch.int32),
        tensor([-1, 2 + shift]),
        tensor([shift, 7]),
        tensor(5.0 + shift),
    )


def assert_acts_like(traced, function, tensors, *others):
    copies = [x.clone() for x in tensors]
    for actual, expected in zip(
        [traced(*tensors, *others), *tensors], [function(*copies, *others), *copies], strict=True
    ):
        assert_same_bits(actual, expected)


@static_and_dynamic
def test_a_graph_reads_its_indices_at_every_call(dynamic):
    compiled = torch.compile(by_device_indices, fullgraph=True, dynamic=dynamic)
    assert_acts_like(compiled, by_device_indices, [randn(6, 8), randn(3, 5)], *indices(0))
    with torch.compiler.set_stance("fail_on_recompile"), runs(*(["fill_entry_kernel"] * 3 + ["fill_table_kernel"]) * 2):
        assert_acts_like(compiled, by_device_indices, [randn(6 + dynamic, 8 + dynamic), randn(3, 5)], *indices(1))


@static_and_dynamic
def test_sequences_compile_and_are_still_checked(dynamic):
    compiled = torch.compile(by_host_indices, fullgraph=True, dynamic=dynamic)
    for rows in (6, 9)[: 1 + dynamic]:
        assert_acts_like(compiled, by_host_indices, [randn(rows, 8), randn(3, 5)])
    y = torch.ones(2, 3, device=DEVICE)
    with pytest.raises(Exception, match="regions must lie between"):
        compiled(randn(6, 8), y)
    assert y.all()


@pytest.mark.parametrize("name", ["row", "column of transpose", "expanded", "detached", "as integers", "as complex"])
def test_compiled_writes_to_a_view_hit_its_elements(name):
    def function(x, regions, ids):
        made = x + 1
        fo.fill_regions_(VIEWS[name](x), regions, 5)
        fo.fill_blocks_(VIEWS[name](made), ids, 7, dim=-1)
        return made

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    assert_acts_like(compiled, function, [randn(6, 8)], tensor([[1, 2], [3, 9]]), tensor([1, -1, 99]))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn], ids=str)
def test_compiled_parts_of_other_dtypes(dtype):
    def function(x, lengths):
        fo.fill_tails_(x[1:], lengths, 2)
        return fo.fill_blocks_([x], lengths, 3, dim=1)[0]

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    assert_acts_like(compiled, function, [randn(4, 5).to(dtype)], tensor([-1, 4, 1]))


@static_and_dynamic
def test_compiled_training_matches_eager(dynamic):
    def single(x, regions, lengths, ids, value):
        y = x * x
        fo.fill_regions_(y[1:], regions[:1], value)
        fo.fill_tails_(y[2:4], lengths)
        return fo.fill_blocks_(y, ids, dim=1).sin()

    x = randn(6, 8, requires_grad=True)
    results = torch.compile(single, fullgraph=True, dynamic=dynamic)(x, *indices(0)), single(x, *indices(0))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_a_number_of_ids_that_depends_on_data():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x):
        ids = (x < 0).nonzero()
        fo.zero_regions_(x, torch.cat([ids + 1, ids + 2], 1))
        return fo.fill_blocks_(x, ids[:, 0], 7)

    assert function(tensor([1, -1, 2, 3, -1])).tolist() == [1, 7, 0, 3, 7]


@pytest.mark.parametrize("decompose", [False, True])
def test_export_saves_and_loads(tmp_path, decompose):
    class Model(torch.nn.Module):
        def forward(self, x, regions, lengths, ids, value):
            y = x[:3, :5].clone()
            return by_device_indices(x + 1, y, regions, lengths, ids, value) + by_host_indices(x + 2, y) * y.sum()

    shapes = ({0: torch.export.Dim.DYNAMIC}, *[None] * 4)
    program = torch.export.export(Model(), (randn(6, 8), *indices(0)), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "model.pt2")
    assert_acts_like(torch.export.load(tmp_path / "model.pt2").module(), Model(), [randn(9, 8)], *indices(1))

"""``torch.jit.trace``, saved, loaded and run at a size that the trace has not seen."""

import io

import pytest
import torch

import torch_fillops as fo

from ..helpers import BACKEND, randn, recorded_launches
from ..op_calls import Sample, assert_results
from ..op_db import ROWS
from .models import MODELS, assert_as_eager, with_inputs

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no tracer"),
    pytest.mark.filterwarnings("ignore:.*jit", "ignore:.*trace"),
    pytest.mark.usefixtures("full_precision"),
]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_at_a_new_height_and_width(name):
    model, example, x = with_inputs(name)
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(model, example), stored := io.BytesIO())
        traced = torch.jit.load(io.BytesIO(stored.getvalue()))
        for _ in range(3):  # It is optimised after its first calls.
            with recorded_launches() as launches:
                found = traced(x)
            assert_as_eager(found, model, x)
    assert bool(launches) is (BACKEND != "torch" and name != "optimized")


@pytest.mark.parametrize("row", [row for row in ROWS if Sample(row).tensors], ids=lambda row: row.name)
def test_every_operator_follows_new_inputs(row):
    sample, tensors = Sample(row), Sample(row).tensors
    assert_results(torch.jit.trace(sample.ours, tuple(sample.tensors))(*tensors), sample.torchs(*tensors))


def test_a_packet_that_writes_to_a_list_is_followed_too():
    def cleared(x):
        torch.ops.fillops.fill_many_([(copy := x.clone())[1:]], 2)
        return copy

    assert torch.jit.trace(cleared, randn(2))(torch.ones_like(randn(3))).tolist() == [1, 2, 2]


def test_a_number_of_groups_may_come_from_the_channels():
    def normed(x):
        return fo.group_norm(x, x.shape[1] // 2)

    torch.testing.assert_close(torch.jit.trace(normed, randn(1, 4, 3))(x := randn(2, 4, 5)), normed(x))


def test_a_fused_pad_that_depends_on_a_size_is_refused_with_the_way_round():
    with pytest.raises(NotImplementedError, match=r"call torch_fillops\.pad on its result"):
        torch.jit.trace(lambda x: fo.group_norm(x, 2, pad=(0, x.shape[2])), randn(1, 4, 3))


def test_a_wrong_size_raises_while_it_is_traced():
    with pytest.raises(ValueError, match="crops more"):
        torch.jit.trace(lambda x: fo.pad(x, (0, -2 * x.shape[0])), randn(3))

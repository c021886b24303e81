"""Calls that something must see reach their operator. ``test_operators.py`` has the checks for every operator."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import torch_fillops as fo

from ..helpers import DEVICE, randn


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no tracer")
def test_the_jit_tracer_sees_the_operator():
    assert "fillops::pad" in str(torch.jit.trace(lambda x: fo.pad(x, (1, 1)), randn(2, 3)).graph)


def test_a_subclass_sees_the_operator():
    pair = fo.pad(TwoTensor(torch.ones(2, device=DEVICE), torch.zeros(2, device=DEVICE)), (1, 0), value=5)
    assert (pair.a.tolist(), pair.b.tolist()) == ([5, 1, 1], [5, 0, 0])

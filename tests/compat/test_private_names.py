"""The private names of torch still mean what we rely on."""

import torch
from torch.testing._internal.two_tensor import TwoTensor

from torch_fillops._compat.dispatcher import only_backend_left
from torch_fillops._compat.modules import members_of
from torch_fillops._compat.tensors import layout_guard

from ..helpers import randn


def test_only_plain_tensors_leave_nothing_to_redispatch():
    x = randn(2, dtype=torch.complex64)
    assert only_backend_left(torch._C._dispatch_keys(x))
    for other in (x.conj(), x.to("meta"), x.to_sparse(), TwoTensor(x, x)):
        assert not only_backend_left(torch._C._dispatch_keys(other))


def test_a_layout_guard_tells_apart_all_that_a_table_depends_on():
    x = randn(2, 2, dtype=torch.complex64)
    with torch.inference_mode():
        frozen = x.clone()
    others = [x.t(), x[:1], x[None], x.view(torch.int64), x.conj(), torch._neg_view(x), x.to("meta"), x.to_sparse()]
    others += [x.clone().requires_grad_(), torch.nn.Parameter(x, requires_grad=False), frozen]
    same, twice = layout_guard([x]), layout_guard([x, x])
    assert same(x.clone())
    assert twice(x, x)
    assert not any(same(other) or twice(x, other) for other in others)


def test_the_members_of_a_module_are_torchs():
    shared = torch.nn.ReLU()
    model = torch.nn.Sequential(shared, torch.nn.Sequential(torch.nn.Linear(1, 1), shared))
    model[1][0].owner = model
    model.register_module("unset", None)
    assert set(members_of(model)) == set(model.modules())

import gc
import math
import weakref

import pytest
import torch
from torch import nn

import torch_fillops as fo

from ..helpers import DEVICE, randn, runs, tensor


def trained_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3, bias=False), nn.LayerNorm(3)), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.unused = nn.Parameter(torch.ones(2))
    model.register_module("absent", None)
    return dirty(model.to(DEVICE), skip=model.unused)


def dirty(model, skip=None):
    for parameter in model.parameters():
        if parameter is not skip:
            parameter.grad = torch.full_like(parameter, math.nan)
    return model


def all_zero(model):
    return not any(p.grad.any() for p in model.parameters() if p.grad is not None)


FORMS = {
    "module": lambda model: model,
    "optimizer": lambda model: torch.optim.SGD([{"params": [p]} for p in model.parameters()]),
    "generator": lambda model: model.parameters(),
    "list": lambda model: list(model.parameters()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_it_zeroes_in_one_launch_and_keeps_the_buffers(form):
    model = trained_model()
    buffers, weights = [p.grad for p in model.parameters()], [p.clone() for p in model.parameters()]
    for _ in range(3):
        version = model[0].bias.grad.fill_(math.inf)._version
        with runs("fill_table_kernel"):
            assert fo.zero_grad(form(model)) is None
        assert all_zero(model)
        assert model[0].bias.grad._version > version
    assert all(p.grad is buffer for p, buffer in zip(model.parameters(), buffers, strict=True))
    assert all(map(torch.equal, model.parameters(), weights))


@pytest.mark.kernels
def test_a_repeated_call_reuses_its_table(monkeypatch):
    model = trained_model()
    fo.zero_grad(model)
    monkeypatch.setattr("torch_fillops._fill.lists.Tables", lambda *args, **options: pytest.fail("rebuilt"))
    model[0].weight.grad.fill_(1)
    fo.zero_grad(model)
    assert all_zero(model)


def test_a_repeated_call_sees_new_gradients_and_parameters():
    model = trained_model()
    fo.zero_grad(model)
    old = model[0].bias.grad.fill_(1)
    model[1][1].extra = nn.Linear(2, 2).to(DEVICE)
    fo.zero_grad(dirty(model))
    assert all_zero(model)
    assert old.tolist() == [1] * 3


def test_a_gradient_with_another_layout_at_the_same_address():
    first, parameter, bucket = nn.Parameter(randn(1)), nn.Parameter(randn(3)), randn(6)
    first.grad = randn(1)
    for view, left in [(bucket[:3], [0, 0, 0, 1, 1, 1]), (bucket[::2], [0, 1] * 3)] * 2:
        parameter.grad = view
        bucket.fill_(1)
        fo.zero_grad([first, parameter])
        assert bucket.tolist() == left


def test_freed_gradients_raise_and_dropped_ones_are_not_kept():
    model = trained_model()
    fo.zero_grad(model)
    model[0].bias.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        fo.zero_grad(model)
    storage = weakref.ref(model[0].weight.grad.untyped_storage())
    model.zero_grad(set_to_none=True)
    gc.collect()
    assert storage() is None
    with runs():
        fo.zero_grad(model)


@pytest.mark.filterwarnings("ignore:.*create_graph")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_gradients_that_require_grad_are_detached(mode):
    w, v = tensor([2.0], requires_grad=True), tensor([1.0, 1.0], requires_grad=True)
    (w**3).sum().backward(create_graph=True)
    v.grad = tensor([1.0] * 3)[1:].requires_grad_()
    with mode():
        fo.zero_grad([w, v])
    assert (w.grad.tolist(), w.grad.requires_grad, v.grad.tolist(), v.grad.requires_grad) == ([0], False, [0, 0], False)


def test_sparse_gradients_beside_dense_ones():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1)).to(DEVICE)
    model(tensor([1, 3])).sum().backward()
    fo.zero_grad(list(model.parameters())[::-1])
    assert not any(p.grad.to_dense().any() for p in model.parameters())


def test_unusual_modules_and_a_lone_parameter():
    class Hiding(nn.Linear):
        def named_parameters(self, *args, **options):
            yield "bias", self.bias

    ring, hiding = trained_model(), Hiding(2, 2, device=DEVICE)
    ring[1][0].owner = ring
    hiding.weight.grad, hiding.bias.grad = randn(2, 2), randn(2)
    fo.zero_grad(ring), fo.zero_grad(hiding)
    assert all_zero(ring)
    assert (hiding.weight.grad.all().item(), hiding.bias.grad.any().item()) == (True, False)
    fo.zero_grad(hiding.weight)
    assert not hiding.weight.grad.any()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("form", ["module", "list"])
def test_it_compiles(form):
    model = trained_model()
    params = FORMS[form](model)
    with runs("fill_table_kernel"):
        torch.compile(lambda: fo.zero_grad(params), fullgraph=True)()
    assert all_zero(model)


@pytest.mark.parametrize("params", [3, [{"params": []}], "weights"])
def test_other_arguments_raise(params):
    with pytest.raises(TypeError, match="params must be"):
        fo.zero_grad(params)

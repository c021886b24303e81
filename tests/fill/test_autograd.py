import pytest
import torch

import torch_fillops as fo

from ..helpers import DEVICE, randn, tensor

ops = torch.ops.fillops
WRITES = {
    "fill_": lambda x: fo.fill_(x, 0),
    "fill_ tensor": lambda x: fo.fill_(x, tensor(0.0)),
    "zero_": fo.zero_,
    "ops.fill_": lambda x: ops.fill_(x, 0),
    "ops.zero_": ops.zero_,
    "fill_regions_": lambda x: fo.fill_regions_(x, [(0, x.numel())], tensor(0.0)),
    "zero_regions_": lambda x: fo.zero_regions_(x, tensor([[0, 9]])),
    "zero_tiles_": lambda x: fo.zero_tiles_(x, [[(0, x.numel())]]),
    "ops.zero_regions_": lambda x: ops.zero_regions_(x, tensor([[0, 9]])),
    "fill_blocks_": lambda x: fo.fill_blocks_(x, range(len(x))),
    "fill_tails_": lambda x: fo.fill_tails_(x[None], [0]),
    "ops.fill_blocks_": lambda x: ops.fill_blocks_([x], tensor([0, 1, 2])),
    "ops.fill_tails_": lambda x: ops.fill_tails_(x[None], tensor([0])),
}
LIST_WRITES = {
    "fill_many_": lambda x: fo.fill_many_([x]),
    "clear_accumulators": lambda x: fo.clear_accumulators([x]),
    "ops.fill_many_": lambda x: ops.fill_many_([x], [0]),
    "ops.clear_accumulators": lambda x: ops.clear_accumulators([x]),
    "fill_blocks_ of a list": lambda x: fo.fill_blocks_([x, randn(3)], tensor([0, 1, 2])),
    "BlockPlan": lambda x: fo.BlockPlan(x).run(range(len(x))),
}
single_writes = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
all_writes = pytest.mark.parametrize("write", (WRITES | LIST_WRITES).values(), ids=WRITES | LIST_WRITES)


@all_writes
def test_changing_a_saved_tensor_is_noticed(write):
    w, b = randn(3, requires_grad=True), randn(3)
    y = (w * b).sum()
    write(b[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@all_writes
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_version_advances_by_one(write, mode):
    x = randn(3)
    with mode():
        write(x)
    assert (x._version, x.tolist()) == (1, [0, 0, 0])


@single_writes
def test_filled_elements_get_no_gradient(write):
    w = randn(4, requires_grad=True)
    y = 2 * w
    write(y[:1])
    y.sum().backward()
    assert w.grad.tolist() == [0, 2, 2, 2]


@all_writes
@pytest.mark.parametrize("select", [lambda x: x, lambda x: x[1:]], ids=["leaf", "view"])
def test_a_leaf_raises_before_the_write(write, select):
    x = tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(RuntimeError, match=r"requires? grad"):
        write(select(x))
    assert (x._version, x.tolist()) == (0, [1, 2])
    with torch.no_grad():
        write(select(x))
    assert x[1] == 0


@single_writes
def test_a_view_that_autograd_cannot_follow_raises_before_the_write(write):
    y = 2 * tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(RuntimeError, match="one of several outputs"):
        write(y.split(1)[0])
    assert y.tolist() == [2, 4]


@all_writes
def test_an_inference_tensor_changes_only_in_inference_mode(write):
    with torch.inference_mode():
        x = tensor([1.0, 2.0])
    with pytest.raises(RuntimeError, match="inference tensor"):
        write(x)
    assert x.tolist() == [1, 2]
    with torch.inference_mode():
        write(x)
    assert x.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="inference tensor"):  # Now that its table is cached.
        write(x)


def test_a_bad_value_leaves_the_graph_as_it_was():
    w = randn(2, requires_grad=True)
    y = 2 * w
    with pytest.raises(RuntimeError, match="value must fit"):
        fo.fill_(y, 1j)
    y.sum().backward()
    assert w.grad.tolist() == [2, 2]


def test_lists_refuse_what_requires_grad():
    x, y = tensor([1.0]), 2 * tensor([1.0], requires_grad=True)
    for call in (lambda: fo.fill_many_([x, y]), lambda: fo.fill_many_([x], y), lambda: fo.fill_many_([x], [y])):
        with pytest.raises(RuntimeError, match="must not require grad"):
            call()
    assert (x.item(), y.item()) == (1, 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_of_input_and_value(dtype):
    def function(x, value):
        y = x * x
        fo.fill_(y[1:, ::2], value)
        return y * y + fo.full((2, 3), value, dtype=dtype, device=DEVICE)

    inputs = (randn(2, 3, dtype=dtype, requires_grad=True), randn(1, dtype=dtype, requires_grad=True))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_a_value_gradient_has_the_dtype_shape_and_device_of_the_value(dtype):
    value = torch.ones(1, 1, requires_grad=True)
    x = fo.fill_(torch.empty(999, dtype=dtype, device=DEVICE), value)
    x.backward(torch.ones_like(x))
    assert value.grad.tolist() == [[999]]


def test_gradients_of_regions_tails_and_blocks():
    def function(x):
        y = x * x
        fo.fill_regions_(y.t(), [(1, 3)], 2.0)
        fo.zero_regions_(y[1:], tensor([[3, 9]]), dim=1)
        fo.fill_tails_(y, tensor([-1, 4, 2]), tensor(3.0))
        fo.fill_blocks_(y, [2], 4, dim=-1)
        return y * y

    x = randn(3, 4, dtype=torch.float64, requires_grad=True)
    (grad,) = torch.autograd.grad(function(x).sum(), x)
    assert (grad != 0).tolist() == [[True, True, False, True], [False, True, False, False], [False, True, False, False]]
    assert torch.autograd.gradcheck(function, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_parts_refuse_a_value_or_a_list_that_requires_grad():
    x, y = tensor([[1.0]]), 2 * tensor([1.0], requires_grad=True)
    for call in (
        lambda: fo.fill_regions_(x, [(0, 1)], y),
        lambda: fo.fill_tails_(x, [0], y),
        lambda: fo.fill_blocks_(x, [0], y),
        lambda: fo.fill_blocks_([y], [0]),
        lambda: ops.fill_blocks_([x, y], tensor([0])),
        lambda: fo.BlockPlan([x], y).run([0]),
    ):
        with pytest.raises(RuntimeError, match="must not require grad"):
            call()
    assert (x.item(), y.item()) == (1, 2)


def test_indices_that_change_before_the_backward_pass_are_noticed():
    ids = tensor([0])
    y = fo.fill_blocks_(2 * randn(2, requires_grad=True), ids)
    ids += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

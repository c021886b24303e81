import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from .helpers import ANY_GATHER, DEVICE, assert_same_bits, randn, runs, tensor, views
from .pad_reference import MODES, pads, reference_pad

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def check_gradients(x, pad, modes, make_grad):
    """Small integers sum exactly in fp32 in any order, so the result is the exact sum rounded once."""
    exact = torch.complex128 if x.is_complex() else torch.float64
    inputs = [x.requires_grad_(), torch.zeros((), dtype=exact, device=DEVICE, requires_grad=True)]
    result = fo.pad(x, pad, modes, inputs[1] if "constant" in modes else None)
    grad = make_grad(result.shape)
    actual = torch.autograd.grad(result, inputs, grad, materialize_grads=True)
    wide = [t.detach().cpu().to(exact).requires_grad_() for t in inputs]
    expected = torch.autograd.grad(reference_pad(wide[0], pad, modes, wide[1]), wide, grad.cpu().to(exact))
    assert torch.equal(actual[0].cpu(), expected[0].to(x.dtype))
    assert actual[1].item() == expected[1].item()


def small_integers(shape, dtype):
    real, imaginary = torch.randint(-120, 121, (2, *shape), device=DEVICE)
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


@given(pads(max_cells=200), st.sampled_from(DTYPES), st.data())
def test_gradients_are_exact_sums_for_any_layout_of_the_gradient(case, dtype, data):
    view, pad, modes = case

    def make_grad(shape):
        layout = data.draw(views(st.just(shape)))
        return layout.of(small_integers([layout.storage_size], dtype))

    check_gradients(torch.zeros(view.shape, dtype=dtype, device=DEVICE), pad, modes, make_grad)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "pad"),
    [((2, 3), (70, 300)), ((2, 1), (150, 40, 130, 1)), ((3, 4), (-2, 9, 5, -1)), ((40, 9), (1, 2, 1, 0))],
    ids=["wide", "wide corner", "cropped", "many rows"],
)
def test_wide_and_cropped_borders(mode, shape, pad):
    x = torch.zeros(shape, device=DEVICE)
    check_gradients(x, pad, [mode] * (len(pad) // 2), lambda shape: small_integers(shape, x.dtype))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "symmetric"])
@pytest.mark.parametrize("pad", [(-5, 6), (7, -6)])
def test_crops_past_the_whole_input(mode, pad):
    check_gradients(randn(2, 3), pad, [mode], lambda shape: small_integers(shape, torch.float32))


@pytest.mark.parametrize(
    ("pad", "mode", "expected"),
    [
        ((2, 2), "reflect", [1, 2, 3, 2, 1]),
        ((2, 2), "replicate", [3, 1, 1, 1, 3]),
        ((-1, 3), "reflect", [0, 2, 2, 2, 1]),
    ],
)
def test_known_gradients(pad, mode, expected):
    x = randn(5, requires_grad=True)
    total = fo.pad(x, pad, mode).sum()
    with runs(ANY_GATHER, "fold_kernel"):
        total.backward()
    assert x.grad.tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=str)
def test_sums_run_in_fp32(dtype):
    x = tensor([1.0]).to(dtype).requires_grad_()
    fo.pad(x, (999, 0), "replicate").backward(torch.ones(1000, device=DEVICE).to(dtype))
    assert x.grad.item() == (1000 if dtype == torch.bfloat16 else 1024)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_nan_and_infinity_pass_through_sums(dtype):
    x = randn(3, 2, dtype=dtype, requires_grad=True)
    inf = float("inf")
    fo.pad(x, (1, 0), "replicate").backward(tensor([[inf, 1, 1], [inf, -inf, 1], [float("nan"), 1, 1]], dtype))
    torch.testing.assert_close(x.grad[:, 0], tensor([inf, float("nan"), float("nan")], dtype), equal_nan=True)


@pytest.mark.gpu
def test_more_rows_than_a_grid_has_on_its_second_axis():
    x = randn(65537, 1, 3, requires_grad=True)
    fo.pad(x, (1, 1), "reflect").sum().backward()
    assert (x.grad == tensor([1, 3, 1])).all()


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_matches_torch_and_repeats_its_bits(mode):
    x = randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    result = fo.pad(x, (2, 1, 3, 2), mode)
    grad = torch.randn_like(result)
    first, second = (torch.autograd.grad(result, x, grad, retain_graph=True)[0] for _ in range(2))
    torch.testing.assert_close(first, torch.autograd.grad(F.pad(x, (2, 1, 3, 2), mode), x, grad)[0])
    assert_same_bits(first, second)
    assert first.stride() == x.stride()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_first_and_second_order_gradcheck(dtype):
    def function(x, value):
        return fo.pad(x.conj(), (3, -1, 1, 2), ("symmetric", "constant"), value).conj() ** 2

    inputs = (randn(2, 3, dtype=dtype, requires_grad=True), randn(1, dtype=dtype, requires_grad=True))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)

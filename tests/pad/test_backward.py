import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops.geometry import pad_backward

from ..helpers import ANY_GATHER, DEVICE, any_view, assert_same_bits, randn, runs, tensor
from ..sources import patched
from .reference import MODES, check_gradients, large_tiles, pads, small_integers

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@given(pads(max_elements=200), st.sampled_from(DTYPES), st.booleans(), st.data())
def test_gradients_are_exact_sums_for_any_layout_of_the_gradient(case, dtype, large, data):
    view, pad, modes = case

    def make_grad(shape):
        return any_view(data, shape, dtype, small_integers)

    with large_tiles(large):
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


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize("planes", [1, 3, 9, 17])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["contiguous", "channels-last"])
def test_any_number_of_planes_takes_one_launch(layout, planes, dtype, mode):
    x = torch.zeros(planes, 8, 3, 5, dtype=dtype, device=DEVICE).contiguous(memory_format=layout)

    def make_grad(shape):
        return small_integers(shape, dtype).contiguous(memory_format=layout)

    with runs(ANY_GATHER, "pad_backward_kernel"):
        check_gradients(x, (2, 1, 1, 1), [mode] * 2, make_grad)


@pytest.mark.parametrize("mode", MODES[1:])
def test_large_planes_are_copied_and_only_their_borders_summed(mode):
    x = torch.zeros(41, 301, device=DEVICE)
    with (
        patched(pad_backward, _SMALL_ELEMENTS=0),
        runs(ANY_GATHER, ANY_GATHER, "pad_backward_kernel", "pad_backward_kernel"),
    ):
        check_gradients(x, (2, 3, 1, 1), [mode] * 2, lambda shape: small_integers(shape, x.dtype))


@pytest.mark.parametrize("mode", ["replicate", "circular", "reflect"])
@pytest.mark.parametrize(
    ("shape", "pad"),
    [((2, 3), (2500, 4100)), ((20, 3), (20, 9)), ((3, 8), (0, 0, 3000, 1)), ((3, 3), (30, 0, 0, 600))],
    ids=["columns", "many rows", "rows", "corner"],
)
def test_threads_share_the_terms_of_a_wide_border(mode, shape, pad):
    x = torch.zeros(shape, device=DEVICE)
    check_gradients(x, pad, [mode] * (len(pad) // 2), lambda shape: small_integers(shape, x.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "pad", "slabs"),
    [((300,), (9, 64), 0), ((3, 5, 16), (12, 0, 1, 2), 2), ((2, 40, 32), (16, 8, 12, 12), 2), ((7, 17), (0, 33), 0)],
)
def test_rows_with_wide_replicated_borders_are_copied_and_summed_at_once(shape, pad, slabs, dtype):
    x = torch.zeros(shape, dtype=dtype, device=DEVICE)
    with runs(ANY_GATHER, "pad_backward_rows_kernel", *["pad_backward_kernel"] * slabs):
        check_gradients(x, pad, ["replicate"] * (len(pad) // 2), lambda shape: small_integers(shape, x.dtype))


def test_the_gradient_has_the_order_of_dims_that_it_came_in():
    x, grad = randn(2, 5, 4, requires_grad=True), randn(2, 7, 5).transpose(1, 2)
    (actual,) = torch.autograd.grad(fo.pad(x, (2, 1), "reflect"), x, grad)
    torch.testing.assert_close(actual, torch.autograd.grad(F.pad(x, (2, 1), "reflect"), x, grad)[0])
    assert actual.stride() == (20, 1, 5)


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
    with runs(*[ANY_GATHER] * (min(pad) < 0), "pad_backward_kernel"):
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


@pytest.mark.kernels
def test_the_sign_of_a_zero_sum_does_not_depend_on_the_program():
    x = randn(200, 4, requires_grad=True)
    fo.pad(x, (0, 0, 1, 0), "reflect").backward(torch.full((201, 4), -0.0, device=DEVICE))
    assert not x.grad.signbit().any()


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

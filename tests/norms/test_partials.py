"""``norm_partials`` and ``merge_partials``."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from ..helpers import BACKEND, DEVICE, any_view, randn, recorded_launches, tensor
from .reference import FLOATS, activations, fewer_examples, normal
from .test_stats import GROUPINGS, numbers, torch_stats


@pytest.mark.parametrize(("kind", "strided"), GROUPINGS)
@fewer_examples
@given(data=st.data())
def test_any_parts_merge_to_the_statistics_of_the_whole(kind, strided, data):
    shape, groups = data.draw(activations().filter(lambda drawn: len(drawn[0]) > 2 and math.prod(drawn[0]) < 3000))
    x, number = any_view(data, shape, data.draw(st.sampled_from(FLOATS)), normal), numbers(shape, kind, groups, strided)
    dim = data.draw(st.sampled_from([*range(2, len(shape)), *[0] * (kind == "batch")]))
    ends = sorted(data.draw(st.lists(st.integers(0, shape[dim]), max_size=3)))
    unbiased, as_stack = x.numel() > int(number.max()) + 1 and data.draw(st.booleans()), data.draw(st.booleans())
    leaves = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    with recorded_launches() as launches:
        parts = [
            fo.norm_partials(part, kind, groups if kind == "group" else None, strided=strided)
            for part in leaves[0].tensor_split(ends, dim)
        ]
    assert bool(launches) == (BACKEND != "torch")
    ours = torch.stack(fo.merge_partials(torch.stack(parts) if as_stack else parts, eps=0.1, unbiased=unbiased))
    expected = torch_stats(leaves[1], number, 0.1, unbiased)
    assert ours.dtype == torch.promote_types(x.dtype, torch.float32)
    torch.testing.assert_close(ours, expected.to(ours.dtype))
    grad = torch.randn_like(ours)
    found, wanted = torch.autograd.grad([ours, expected], leaves, [grad, grad.double()])
    torch.testing.assert_close(found, wanted.to(x.dtype))


def test_the_rows_are_the_count_the_mean_and_the_centred_squares():
    x = tensor([[[1.0, 3.0], [10.0, 10.0]], [[5.0, 7.0], [10.0, 30.0]]], torch.float16)
    expected = tensor([[4.0, 4.0], [4.0, 15.0], [20.0, 300.0]])
    for dtype in (None, torch.float16):  # fp16 could not count past 65504.
        torch.testing.assert_close(fo.norm_partials(x, "batch", partials_dtype=dtype), expected)
    torch.testing.assert_close(fo.norm_partials(x, "batch", partials_dtype=torch.float64), expected.double())


def test_empty_parts_count_for_nothing():
    empty = fo.norm_partials(randn(2, 3, 0), "batch")
    assert empty.tolist() == [[0, 0, 0]] * 3
    assert all(row.isnan().all() for row in fo.merge_partials([empty, empty]))


def test_counts_past_what_fp32_counts_exactly_cost_no_accuracy():
    """One large part, and so many of a single element that adding their counts one by one would lose them all."""
    large, ones = 2.0**25, 2**16
    stack = torch.cat([tensor([[[large], [0.0], [large]]]), tensor([1.0, 8.0, 0.0]).view(1, 3, 1).expand(ones, 3, 1)])
    mean = 8 * ones / (large + ones)
    variance = (large * (1 + mean**2) + ones * (8 - mean) ** 2) / (large + ones)
    torch.testing.assert_close(
        fo.merge_partials(stack, eps=0), (tensor([mean]), tensor([variance**-0.5])), rtol=1e-7, atol=0
    )


def test_a_large_mean_costs_no_accuracy():
    x = randn(2, 2, 300) + 1000
    _, inv_std = fo.merge_partials([fo.norm_partials(part, "batch") for part in x.split(70, 2)], eps=0)
    torch.testing.assert_close(inv_std, x.double().var((0, 2), correction=0).rsqrt().float(), rtol=2e-5, atol=0)


def test_second_derivatives_flow_through_both():
    def merged(x):
        return fo.merge_partials([fo.norm_partials(part, "group", 2) for part in x.split([1, 0, 2], 2)])

    assert torch.autograd.gradgradcheck(merged, torch.randn(1, 4, 3, device=DEVICE).double().requires_grad_())


@pytest.mark.parametrize(
    ("partials", "error", "message"),
    [
        (3, TypeError, "a tensor or a sequence"),
        ([None], TypeError, "each of partials"),
        ([], ValueError, "one or more"),
        ([torch.ones(3, 2), torch.ones(3, 1)], ValueError, "of one shape"),
        (torch.ones(3, 2), ValueError, r"\[P, 3, C1\]"),
        (torch.ones(1, 3, 2).half(), TypeError, "float32 or float64"),
    ],
)
def test_bad_partials_are_refused(partials, error, message):
    with pytest.raises(error, match=message):
        fo.merge_partials(partials)

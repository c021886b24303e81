"""Matrices that a Python loop fills row by row."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.dlpack import from_dlpack, to_dlpack

import torch_fillops as fo

from ..helpers import assert_same_bits
from .models import check, doubles, program

pytestmark = pytest.mark.kernels


def causal_mask(like, frames, positions):
    mask = torch.full((frames * positions,) * 2, -math.inf, dtype=like.dtype, device=like.device)
    for row in range(frames * positions):
        mask[row, : (row // positions + 1) * positions] = 0
    return mask


def test_equal_rows_take_one_fill():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=causal_mask(x, 3, 5).unsqueeze(0))

    report = check(function, doubles(1, 1, 15, 4))
    assert report.fused["fill of rows"] == 1
    assert [entry.calls for entry in report.unfused if entry.operator in ("fill_", "__setitem__")] == [3]
    assert check(function, doubles(1, 1, 15, 4), exact=True).fused["fill of rows"] == 1


def test_rows_that_all_differ_are_left_to_torch_after_a_while():
    assert check(lambda x: causal_mask(x, 300, 1), doubles(1)).fused["fill of rows"] == 1


_COLUMNS = st.sampled_from([slice(None), slice(2), slice(-3, 9), slice(3, 1), slice(0, 4, 2), 1, ..., [0, 2]])
_NUMBERS = st.sampled_from([0, 0.0, -0.0, 1, 0.1, True, math.inf, math.nan, 2**40 + 1, 1e30, 2**70])
_STEPS = st.tuples(st.sampled_from(["rows", "rows", "rows", "clone", "view"]), st.integers(-1, 5), _COLUMNS, _NUMBERS)


@given(st.lists(_STEPS, max_size=6), st.sampled_from([torch.float16, torch.bfloat16, torch.float64, torch.int32]))
def test_any_assignments_give_stocks_bits_and_errors(steps, dtype):
    def function(x):
        matrix, kept, errors = torch.ones(6, 4, dtype=dtype, device=x.device), [], []
        for kind, first, columns, number in steps:
            kept += [matrix.clone()] if kind == "clone" else [matrix[first]] if kind == "view" else []
            for row in (first, first + 1):
                try:
                    matrix[row, columns] = number
                except (IndexError, RuntimeError, ValueError, OverflowError) as error:
                    errors.append(str(error))
        return [matrix, *kept], errors

    model, (expected, errors) = program(function), function(x := doubles(1))
    for _ in range(3):
        found, own_errors = model(x)
        assert own_errors == errors
        for pair in zip(found, expected, strict=True):
            assert_same_bits(*pair)


def test_a_reader_in_cpp_sees_the_rows():
    def function(x):
        return from_dlpack(to_dlpack(causal_mask(x, 2, 2))).clone()

    assert fo.explain(program(function), doubles(1)).fused["fill of rows"] == 1
    check(function, doubles(1))

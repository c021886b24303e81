"""The check of compiler hints that every test runs under the interpreter, and norms that a false hint would break."""

import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo

from ..helpers import BACKEND, channels_last, randn
from ..norms.reference import assert_near

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402


@triton.jit
def hinted_copy(x, start, stride, count):
    place = tl.arange(0, 8)
    pointers = tl.multiple_of(tl.max_contiguous(x + start + place * stride, 4), 16)
    tl.store(x + 32 + place, tl.load(pointers, tl.max_constancy(place < count, 4)))


@pytest.mark.skipif(BACKEND != "interpreter", reason="hints are checked under the interpreter")
@pytest.mark.parametrize(
    ("arguments", "false_hint"), [((1, 1, 8), "divisibility"), ((4, 2, 8), "contiguity"), ((4, 1, 7), "constancy")]
)
def test_a_false_hint_fails(arguments, false_hint):
    x = torch.arange(40.0)
    hinted_copy[(1,)](x, 4, 1, 8)
    assert x[32:].tolist() == list(range(4, 12))
    with pytest.raises(triton.TritonError, match=f"false hint: tt.{false_hint}"):
        hinted_copy[(1,)](x, *arguments)


def test_a_norm_whose_padded_rows_have_no_adjacent_elements():
    x = randn(2, 16, 33, 70)
    actual = fo.group_norm(x, 2, act="silu", pad=(1, 1, 1, 1), pad_mode="replicate")
    assert_near(actual, F.pad(F.silu(F.group_norm(x.double(), 2)), (1, 1, 1, 1), "replicate"))


def test_a_norm_of_every_second_channel_of_channels_last():
    x = channels_last(randn(2, 32, 9, 14))[:, ::2]
    assert_near(fo.group_norm(x, 2), F.group_norm(x.double().contiguous(), 2))

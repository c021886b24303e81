"""``pad(..., out=)``, against the same call with a new result, which has tests of its own."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from ..helpers import (
    BACKEND,
    ONE_OF_EACH_WIDTH,
    any_view,
    assert_same_bits,
    channels_last,
    noise,
    randn,
    recorded_launches,
    runs,
    tensor,
    views,
    watched,
)

both_doors = pytest.mark.parametrize("door", [contextlib.nullcontext, watched], ids=["route", "dispatcher"])


@given(data=st.data())
def test_out_may_be_any_view_and_nothing_around_it_changes(data):
    shape, dtype = (
        data.draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=4)),
        data.draw(st.sampled_from(ONE_OF_EACH_WIDTH)),
    )
    widths = data.draw(st.lists(st.sampled_from([0, 0, 1, 2, 8]), min_size=2 * len(shape), max_size=2 * len(shape)))
    widths, mode = widths[:6], data.draw(st.sampled_from(["constant", "reflect", "replicate", "circular"]))
    value = data.draw(st.sampled_from([None, 3, tensor(5)])) if mode == "constant" else None
    joined = {"prefix": any_view(data, [2, *shape[1:]], dtype), "prefix_dim": 0} if data.draw(st.booleans()) else {}
    x = any_view(data, shape, dtype)
    expected = fo.pad(x, widths, mode, value, **joined)
    view = data.draw(views(st.just(expected.shape), expanded=False))
    storage = noise([view.storage_size], dtype)
    before, out = storage.clone(), view.of(storage)
    with data.draw(st.sampled_from([contextlib.nullcontext, watched]))(), recorded_launches() as seen:
        assert fo.pad(x, widths, mode, value, out=out, **joined) is out
    assert len(seen) == (BACKEND != "torch")
    view.of(before).copy_(expected)
    assert_same_bits(storage, before)


@both_doors
@pytest.mark.parametrize(
    ("make_out", "kernel"),
    [
        (lambda: randn(2, 16, 3, 6), "pad_gather_kernel"),
        (lambda: channels_last(randn(2, 16, 3, 6)), "pad_transpose_kernel"),
        (lambda: randn(2, 32, 3, 6)[:, 16:], "pad_gather_strided_kernel"),
    ],
)
def test_only_a_view_with_gaps_takes_the_strided_kernel(make_out, kernel, door):
    x, out = randn(2, 16, 3, 4), make_out()
    with door(), runs(kernel):
        fo.pad(x, (1, 1), "reflect", out=out)
    assert torch.equal(out, F.pad(x, (1, 1, 0, 0), "reflect"))
    assert out._version == 1


def test_out_sets_the_dtype_and_may_be_lazy_or_all_border():
    x = tensor([1.5, 2.5])
    assert fo.pad(x, (1, 0), value=0.1, out=x.new_empty(3).double()).tolist() == [0.1, 1.5, 2.5]
    assert fo.pad(x, (1, 0), value=3, out=torch._neg_view(x.new_empty(3))).tolist() == [3, 1.5, 2.5]
    assert fo.pad(x[:0], (1, 1), value=3, out=x.new_empty(4)[::2]).tolist() == [3, 3]
    assert fo.pad(x, (), out=x).tolist() == [1.5, 2.5]


BAD_OUTS = {
    r"shape of the result, \(2, 6\)": lambda b: dict(out=b[1, :, :5]),
    "can be cast to": lambda b: dict(out=b[1].view(torch.int32)),
    "out must be on the device": lambda b: dict(out=b[1].to("meta")),
    "out must be a tensor": lambda b: dict(out=0),
    "not overlap itself": lambda b: dict(out=b[1, :1].expand(2, 6)),
    "share no memory with input": lambda b: dict(out=b[0]),
    "share no memory with value": lambda b: dict(out=b[1], value=b[1, 0, 0]),
    "memory_format must be None": lambda b: dict(out=b[1], memory_format=torch.contiguous_format),
    "must not require grad": lambda b: dict(out=b[1], value=randn(1, requires_grad=True)),
}


@both_doors
@pytest.mark.parametrize("message", BAD_OUTS)
def test_a_bad_out_raises_before_any_write(message, door):
    buffer = randn(2, 2, 6)
    before, options = buffer.clone(), BAD_OUTS[message](buffer)
    with door(), runs(), pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        fo.pad(buffer[0, :, 1:5], (1, 1), **options)
    assert_same_bits(buffer, before)

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops._core import cache

from ..helpers import (
    ALL_DTYPES,
    DEVICE,
    ONE_OF_EACH_WIDTH,
    as_bytes,
    assert_same_bits,
    bytes_of,
    noise,
    randn,
    recorded_launches,
    runs,
    shapes,
    tensor,
    views,
)
from ..sources import patched

entries = st.tuples(
    views(shapes(max_rank=4), overlap=True),
    st.sampled_from(ONE_OF_EACH_WIDTH),
    st.sampled_from([0, 1, 77]),
    st.booleans(),
)


def values_of(listed):
    return [tensor(value, dtype) if on_device else value for _, dtype, value, on_device in listed]


@given(st.lists(entries, max_size=5))
def test_a_mixed_list_is_one_launch(listed):
    storages = [noise([view.storage_size], dtype) for view, dtype, *_ in listed]
    expected = [as_bytes(storage).clone() for storage in storages]
    for elements, (view, dtype, value, _) in zip(expected, listed, strict=True):
        elements[view.elements()] = bytes_of(value, dtype)
    with recorded_launches() as seen:
        fo.fill_many_(
            [view.of(storage) for storage, (view, *_) in zip(storages, listed, strict=True)], values_of(listed)
        )
    assert all(map(torch.equal, map(as_bytes, storages), expected))
    launched = fo.backend(tensor(0)) != "torch" and any(0 not in view.shape for view, *_ in listed)
    assert sum(launch.kernel.__name__ == "fill_table_kernel" for launch in seen) == launched


@given(st.lists(entries, min_size=2, max_size=5))
def test_overlapping_entries_act_as_a_loop(listed):
    storage = noise([16 * max(view.storage_size for view, *_ in listed)], torch.uint8)
    expected = storage.cpu().clone()
    for view, dtype, value, _ in listed:
        expected.view(-1, dtype.itemsize)[view.elements()] = bytes_of(value, dtype)
    fo.fill_many_([view.of(storage.view(dtype)) for view, dtype, *_ in listed], values_of(listed))
    assert torch.equal(storage.cpu(), expected)


def test_only_overlap_with_another_value_takes_a_further_launch():
    x = torch.zeros(4, 6, dtype=torch.int32, device=DEVICE)
    with runs("fill_table_kernel"):
        fo.fill_many_([x[:, 0::2], x[:, 1::2], x[1:3, 1]], [1, 2, 2])
    assert x.tolist() == [[1, 2] * 3] * 4
    with runs("fill_table_kernel", "fill_table_kernel", "fill_table_kernel"):
        fo.fill_many_([x, x[0], x[:, 0]], [1, 2, 1])
    assert x.tolist() == [[1] + [2] * 5] + [[1] * 6] * 3


def test_every_dtype_in_one_list():
    tensors = [noise([37], dtype)[1:] for dtype in ALL_DTYPES]
    with runs("fill_table_kernel"):
        assert fo.fill_many_(iter(tensors), 2) == tensors
    for x in tensors:
        assert torch.equal(as_bytes(x), bytes_of(2, x.dtype).expand(36, -1))


def test_large_and_tiny_tensors_share_a_launch():
    storage = randn(30000)
    expected = storage.clone()
    parts = [slice(1, 2), slice(3, 20001), *(slice(20002 + 3 * i, 20004 + 3 * i) for i in range(20)), slice(21000, -1)]
    with runs("fill_table_kernel"):
        fo.fill_many_([storage[part] for part in parts], np.arange(len(parts)))
    for value, part in enumerate(parts):
        expected[part] = value
    assert_same_bits(storage, expected)


def test_a_repeated_call_sees_new_values_and_storage():
    x, value = randn(9), tensor(1.0)
    for number in (0.0, -0.0, 3):
        assert_same_bits(fo.fill_many_([x], number)[0], torch.full((9,), float(number)))
        assert_same_bits(fo.fill_many_([x], value.fill_(number))[0], torch.full((9,), float(number)))
    old = x.detach()
    x.set_(randn(9))
    fo.fill_many_([x], 3)
    fo.fill_many_([x], 4)
    assert (old.tolist(), x.tolist()) == ([3] * 9, [4] * 9)


def test_tensor_values_are_read_before_any_write():
    a, b = tensor([1.0, 2.0]), tensor([3.0, 4.0])
    fo.fill_many_([a, b], [b[0], a[1]])
    assert (a.tolist(), b.tolist()) == ([3, 3], [2, 2])


def test_conjugated_and_negated_views():
    a, b = (torch.zeros(2, dtype=torch.complex64, device=DEVICE) for _ in range(2))
    fo.fill_many_([a.conj(), b.conj().imag], [1 + 2j, 3])
    assert (a.tolist(), b.tolist()) == ([1 - 2j] * 2, [-3j] * 2)


def test_an_empty_list_does_nothing():
    with runs():
        assert fo.fill_many_([]) == fo.fill_many_([], []) == fo.clear_accumulators([]) == []
        torch.ops.fillops.fill_many_([], 0)
        torch.ops.fillops.clear_accumulators([])


@pytest.mark.parametrize(
    ("dtype", "lowest", "highest"),
    [
        (torch.bool, False, True),
        (torch.uint8, 0, 255),
        (torch.int64, -(2**63), 2**63 - 1),
        (torch.uint64, 0, 2**64 - 1),
        (torch.float16, -math.inf, math.inf),
        (torch.float64, -math.inf, math.inf),
        (torch.float8_e5m2, -math.inf, math.inf),
        (torch.float8_e4m3fn, -448, 448),
        (torch.float8_e5m2fnuz, -57344, 57344),
    ],
)
def test_accumulators_hold_the_identity(dtype, lowest, highest):
    for reduction, identity in {"sum": 0, "prod": 1, "max": lowest, "min": highest}.items():
        x, y = noise([3], dtype), tensor([math.nan, math.inf])
        with runs("fill_table_kernel"):
            fo.clear_accumulators([x, y], reduction)
        assert x.tolist() == [identity] * 3
        assert y.tolist() == [{"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf}[reduction]] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fo.fill_many_([x, noise([1], torch.uint8)], 300), RuntimeError, "value must fit"),
        (lambda x: fo.fill_many_([x, x], [0]), ValueError, "one for each of the 2"),
        (lambda x: torch.ops.fillops.fill_many_([x, x], [0]), ValueError, "one for each of the 2"),
        (lambda x: fo.fill_many_([x, x], [0, randn(2)]), RuntimeError, "one element"),
        (lambda x: fo.fill_many_([x, x], [0, "a"]), TypeError, "values must be a number"),
        (lambda x: fo.fill_many_([x, None]), TypeError, "must be a tensor"),
        (lambda x: fo.fill_many_(x), TypeError, "list of tensors"),
        (lambda x: fo.fill_many_([x, x.to("meta")]), ValueError, "meta"),
        (lambda x: fo.fill_many_([x, x.to_sparse()]), TypeError, "dense and strided"),
        (lambda x: fo.clear_accumulators([x], "mean"), ValueError, "reduction must be one of"),
        (lambda x: fo.clear_accumulators([x, x.cfloat()], "max"), TypeError, "ordered"),
    ],
)
def test_a_bad_entry_leaves_all_unwritten(call, error, message):
    x = tensor([1.0, 2.0])
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [1, 2]


@pytest.mark.kernels
@pytest.mark.parametrize("change", ["moved", "shorter", "shrunk", "requires grad", "no tensor"])
def test_a_long_list_sees_a_change_to_any_tensor(change):
    """Only some addresses are in the key, and the guard takes the list in parts."""
    with patched(cache, _TESTED_AT_ONCE=8):
        tensors, at = [torch.ones(6, device=DEVICE) for _ in range(37)], 34
        old = fo.clear_accumulators(tensors)[at].fill_(1)
        if change in ("moved", "shorter"):
            tensors[at] = old.clone() if change == "moved" else old[:2]
            assert not torch.cat(fo.clear_accumulators(tensors)).any()
            assert old.sum() == (6 if change == "moved" else 4)
            return
        if change == "shrunk":
            old.untyped_storage().resize_(0).resize_(8)
        tensors[at] = 3 if change == "no tensor" else old.requires_grad_(change == "requires grad")
        tensors[0].fill_(1)
        with pytest.raises((RuntimeError, TypeError), match=r"bytes of storage|require grad|must be a tensor"):
            fo.clear_accumulators(tensors)
        assert tensors[0].all()

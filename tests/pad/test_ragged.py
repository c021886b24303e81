import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import torch_fillops as fo
from torch_fillops._pad import fallback

from ..helpers import (
    ALL_DTYPES,
    DEVICE,
    ONE_OF_EACH_WIDTH,
    any_view,
    as_bytes,
    assert_same_bits,
    bytes_of,
    noise,
    randn,
    runs,
    tensor,
)
from ..norms.reference import FLOATS
from ..sources import patched
from .reference import small_integers

sides = st.sampled_from(["left", "right"])
dtypes = st.sampled_from(ONE_OF_EACH_WIDTH)
items = st.lists(st.sampled_from([1, 2, 3, 4, 8, 16, 0]), max_size=3).filter(lambda item: np.prod(item) <= 200)
both_sides = pytest.mark.parametrize("side", ["left", "right"])


def places(offsets, total, max_len, side):
    """For each sequence, its number, its slice of the packed items, and its slice of a padded row."""
    for b, (begin, end) in enumerate(itertools.pairwise(np.clip(offsets, 0, total).tolist())):
        length = min(end - begin, max_len)
        start = max_len - length if side == "left" else 0
        yield b, slice(begin, begin + length), slice(start, start + length)


def launches(source, result):
    return runs(*["pad_ragged_kernel" if source.numel() else "fill_kernel"] * (result.numel() > 0))


def check_pad_packed(values, offsets, max_len, side, given_offsets):
    elements = as_bytes(values)
    expected = bytes_of(77, values.dtype).expand(len(offsets) - 1, max_len, *elements.shape[1:]).clone()
    for b, packed, padded in places(offsets, len(values), max_len, side):
        expected[b, padded] = elements[packed]
    with launches(values, expected):
        result = fo.pad_packed(values, given_offsets, max_len, side=side, value=77)
    assert (result.dtype, result.is_contiguous()) == (values.dtype, True)
    assert torch.equal(as_bytes(result), expected)


def check_unpad(x, offsets, total, side, given_offsets):
    elements = as_bytes(x)
    expected = bytes_of(0, x.dtype).expand(total, *elements.shape[2:]).clone()
    for b, packed, padded in places(offsets, total, x.shape[1], side):
        expected[packed] = elements[b, padded]
    with launches(x, expected):
        result = fo.unpad(x, given_offsets, total, side=side)
    assert (result.dtype, result.is_contiguous()) == (x.dtype, True)
    assert torch.equal(as_bytes(result), expected)


def check_pad_sequence(sequences, batch_first, side, multiple=1):
    length = -(-max(map(len, sequences)) // multiple) * multiple
    elements = [as_bytes(sequence) for sequence in sequences]
    expected = bytes_of(77, sequences[0].dtype).expand(len(elements), length, *elements[0].shape[1:]).clone()
    for row, sequence in zip(expected, elements, strict=True):
        row.narrow(0, (length - len(sequence)) * (side == "left"), len(sequence)).copy_(sequence)
    with launches(expected, expected):
        result = fo.pad_sequence(sequences, batch_first, 77, side, multiple=multiple)
    assert (result.dtype, result.is_contiguous()) == (sequences[0].dtype, True)
    assert torch.equal(as_bytes(result), expected if batch_first else expected.transpose(0, 1))


@st.composite
def device_offsets(draw, total):
    """Some lie outside the tensor, and they are int32 or int64, and maybe not adjacent."""
    offsets = sorted(draw(st.lists(st.integers(-2, total + 2), min_size=1, max_size=9)))
    dtype, step = draw(st.sampled_from([torch.int32, torch.int64])), draw(st.sampled_from([1, 3]))
    return offsets, tensor(offsets, dtype).repeat_interleave(step)[::step]


@given(st.integers(0, 60), st.integers(0, 20), items, sides, dtypes, st.data())
def test_pad_packed_matches_slicing_on_any_view(total, max_len, item, side, dtype, data):
    offsets, on_device = data.draw(device_offsets(total))
    check_pad_packed(any_view(data, (total, *item), dtype), offsets, max_len, side, on_device)


@given(st.integers(0, 60), st.integers(0, 20), items, sides, dtypes, st.data())
def test_unpad_matches_slicing_on_any_view(total, max_len, item, side, dtype, data):
    offsets, on_device = data.draw(device_offsets(total))
    check_unpad(any_view(data, (len(offsets) - 1, max_len, *item), dtype), offsets, total, side, on_device)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=5), items, st.booleans(), sides, dtypes, st.data())
def test_pad_sequence_matches_slicing_on_any_views(lengths, item, batch_first, side, dtype, data):
    dense = data.draw(st.booleans())
    sequences = [noise((n, *item), dtype) if dense else any_view(data, (n, *item), dtype) for n in lengths]
    check_pad_sequence(sequences, batch_first, side, data.draw(st.sampled_from([1, 4, 7])))


@both_sides
@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH, ids=str)
@pytest.mark.parametrize(("width", "unit"), [(257, 16), (256, 16), (1, 4001), (16400, 1)])
def test_sequences_that_span_many_programs(width, unit, dtype, side):
    unit = max(unit // dtype.itemsize, 1)
    width = width if unit > 1 or width < 1000 else width // dtype.itemsize
    offsets, max_len = [unit * n for n in (0, 7, 7, 8, 13)], 8 * unit
    values = noise([offsets[-1], width + 16], dtype)
    for source in (values[:, :width], values[:, 1 : width + 1].contiguous()):
        check_pad_packed(source, offsets, max_len, side, offsets)
        check_pad_sequence(source.tensor_split(offsets[1:-1]), side == "left", side)
    check_unpad(noise([4, max_len, width], dtype), offsets, 18 * unit, side, np.array(offsets))


def test_thousands_of_short_sequences():
    offsets = [0, *torch.randint(4, (3000,)).cumsum(0).tolist()]
    check_pad_packed(noise([offsets[-1]], torch.int32), offsets, 2, "left", tensor(offsets))
    check_unpad(noise([3000, 2], torch.int32), offsets, offsets[-1], "left", tensor(offsets))


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype(dtype):
    values, value = noise([3, 2], dtype), as_bytes(fo.full((1, 2), 2, dtype=dtype))
    expected = torch.cat([as_bytes(values)[:1], value, as_bytes(values)[1:]]).unflatten(0, (2, 2))
    padded = fo.pad_packed(values, [0, 1, 3], 2, value=2)
    assert torch.equal(as_bytes(padded), expected)
    assert_same_bits(fo.pad_sequence([values[:1], values[1:]], True, 2), padded)
    assert_same_bits(fo.unpad(padded, [0, 1, 3], 3), values)


@both_sides
@pytest.mark.parametrize("batch_first", [False, True])
def test_pad_sequence_takes_the_calls_of_torch(batch_first, side):
    for sequences in ([randn(3, 2), randn(0, 2), randn(5, 2).double()], (tensor([1, 2]), tensor([3])), randn(2, 3)):
        options = dict(batch_first=batch_first, padding_value=-1.5, padding_side=side)
        assert_same_bits(fo.pad_sequence(sequences, **options), pad_sequence(sequences, **options))
    assert fo.pad_sequence(iter([tensor([1]), tensor([2, 3])])).tolist() == [[1, 2], [0, 3]]


def test_a_long_sequence_keeps_its_first_items_on_either_side():
    values, offsets = tensor([1, 2, 3, 4]), tensor([0, 3, 4])
    assert fo.pad_packed(values, offsets, 2).tolist() == [[1, 2], [4, 0]]
    assert fo.pad_packed(values, offsets, 2, side="left").tolist() == [[1, 2], [0, 4]]
    assert fo.unpad(tensor([[1, 2], [9, 4]]), offsets, 4, side="left").tolist() == [1, 2, 0, 4]


@given(st.lists(st.sampled_from([-(2**63), -1, 0, 2, 5, 9, 2**40, 2**63 - 1]), min_size=4, max_size=4), sides)
def test_offsets_in_any_order_read_nothing_outside(offsets, side):
    storage = torch.full((60,), 9, device=DEVICE)
    values, x = storage[20:26].fill_(1), storage[30:39].fill_(1).view(3, 3)
    assert fo.pad_packed(values, tensor(offsets), 3, side=side).max() <= 1
    assert fo.unpad(x, tensor(offsets), 6, side=side).max() <= 1


def test_values_are_exact_and_may_be_tensors():
    values = tensor([1, 2])
    for value in (2**53 + 1, np.int64(2**53 + 1), tensor([2**53 + 1]), torch.tensor(2**53 + 1)):
        assert fo.pad_packed(values, [0, 1, 2], 2, value=value)[:, 1].tolist() == [2**53 + 1] * 2
        assert fo.pad_sequence([values, values[:1]], True, value)[1, 1].item() == 2**53 + 1


def test_conjugated_and_negated_views():
    z = randn(3, dtype=torch.complex64)
    for a, b, value in ((z.conj(), z.conj()[:1], 1j), (z.conj(), z[:1], 1j), (z.conj().imag, z.conj().imag[:1], 3.0)):
        expected = torch.stack([a, torch.cat([b, tensor([value] * 2)])])
        assert_same_bits(fo.pad_sequence([a, b], True, value), expected)
        assert_same_bits(fo.pad_packed(a, [0, 3], 4, value=value)[0], torch.cat([a, tensor([value])]))
        assert_same_bits(fo.unpad(a[None], [0, 2], 3), torch.cat([a[:2], tensor([0.0])]))


@both_sides
def test_derivatives_of_every_order_and_mode(side):
    offsets = tensor([1, 2, 2, 6])  # Item 0 and item 6 are in no sequence, and item 5 is one too many.

    def function(values, other, value):
        padded = fo.pad_packed(values, offsets, 3, side=side, value=value) ** 2
        stacked = fo.pad_sequence([values[:2], other], side == "left", value, side, multiple=2)
        return padded, fo.unpad(padded.flip(1), offsets, 7, side=side), stacked**2

    inputs = [randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 2), (3, 2), ())]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)


def test_known_gradients():
    values, value = randn(5, requires_grad=True), tensor(0.0, requires_grad=True)
    padded = fo.pad_packed(values, tensor([0, 3, 4]), 2, side="left", value=value)
    with runs("pad_ragged_value_backward_kernel", "pad_ragged_kernel"):
        padded.backward(tensor([[1, torch.inf], [3, 4]]))
    assert (values.grad.tolist(), value.grad.item()) == ([1, torch.inf, 0, 4, 0], 3)


@given(
    st.sampled_from([0, 1, 3, 20, 400]),
    items,
    sides,
    st.sampled_from([*FLOATS, torch.complex64, torch.float8_e5m2]),
    st.data(),
)
def test_the_value_gets_the_exact_sum_over_the_padding_of_any_gradient(max_len, item, side, dtype, data):
    """Small integers sum exactly in fp32. The data's own gradient is NaN, which must not get into the sum."""
    total, item = 2 * max_len, item if max_len <= 20 else item[:1]
    offsets, on_device = data.draw(device_offsets(total))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    value = torch.zeros((), dtype=wide, device=DEVICE, requires_grad=True)
    padded = fo.pad_packed(
        torch.zeros(total, *item, dtype=dtype, device=DEVICE), on_device, max_len, side=side, value=value
    )
    grad = any_view(data, padded.shape, dtype, small_integers)
    expected = grad.cpu().to(wide).clone(memory_format=torch.contiguous_format)
    for b, _, kept in places(offsets, total, max_len, side):
        expected[b, kept] = 0
        if 0 not in grad.stride():
            grad[b, kept] = math.nan
    with runs(*["pad_ragged_value_backward_kernel"] * (grad.numel() > 0) * (dtype.is_complex + (dtype.itemsize > 1))):
        (actual,) = torch.autograd.grad(padded, value, grad.conj())
    assert actual.item() == expected.sum().conj().item()


@pytest.mark.allocator
def test_the_gradient_of_the_value_makes_nothing_of_the_size_of_the_result():
    value, offsets = tensor(0.0, requires_grad=True), tensor([0, 5, 9])
    padded = fo.pad_packed(randn(9), offsets, 3000, value=value)
    grad = torch.ones_like(padded)
    with patched(fallback, _SUMMED_ELEMENTS=100), torch.profiler.profile(profile_memory=True) as profile:
        padded.backward(grad)
    sizes = [max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()]
    assert value.grad.item() == 6000 - 9
    assert 0 < max(sizes) < padded.numel()


def test_the_operators_take_a_tensor_value_by_keyword():
    x, value, ops = randn(3), tensor(2.0, requires_grad=True), torch.ops.fillops
    total = (
        ops.pad_packed(x, tensor([0, 3]), 5, value=value).sum()
        + ops.pad_sequence([x, x[:2]], padding_value=value).sum()
    )
    assert torch.autograd.grad(total, value)[0].item() == 3
    assert ops.pad_packed.Tensor(x, tensor([0, 0]), 1).item() == ops.pad_sequence.Tensor([x, x[:0]])[0, 1].item() == 0


def test_changing_the_offsets_before_the_backward_pass_raises():
    offsets = tensor([0, 1])
    padded = fo.pad_packed(randn(2, requires_grad=True), offsets, 2)
    offsets += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        padded.sum().backward()


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fo.pad_packed(x, [0, 5], 9), IndexError, "offsets must lie between 0 and 4, got 5"),
        (lambda x: fo.pad_packed(x, [-1, 2], 9), IndexError, "got -1"),
        (lambda x: fo.pad_packed(x, [0, 3, 2], 9), ValueError, "must not decrease"),
        (lambda x: fo.pad_packed(x, [0, 1, 4], 2), ValueError, "no sequence more than 2 items, got 3"),
        (lambda x: fo.pad_packed(x, [], 2), ValueError, "one entry more"),
        (lambda x: fo.pad_packed(x, [0.0, 1.0], 2), TypeError, "offsets takes integers"),
        (lambda x: fo.pad_packed(x, x[0], 2), TypeError, "int32 or int64"),
        (lambda x: fo.pad_packed(x, x.long(), 2), ValueError, "one dim"),
        (lambda x: fo.pad_packed(x, [0], -1), ValueError, "max_len must not be negative"),
        (lambda x: fo.pad_packed(x, [0], 1, side="both"), ValueError, "side must be 'left' or 'right'"),
        (lambda x: fo.pad_packed(x, [0], 1, value=x), RuntimeError, "one element"),
        (lambda x: fo.pad_packed(x[0, 0], [0], 1), ValueError, r"\[total, ...\], got \(\)"),
        (lambda x: fo.pad_packed([1], [0], 1), TypeError, "values must be a tensor"),
        (lambda x: fo.unpad(x, [0, 1], 1), ValueError, "5 entries for 4 sequences, got 2"),
        (lambda x: fo.unpad(x[:1], [0, 4], 4), ValueError, "more than 3 items"),
        (lambda x: fo.unpad(x[:1], [0, 3], 2), IndexError, "between 0 and 2"),
        (lambda x: fo.unpad(x[:1], [0, 0], -1), ValueError, "total must not be negative"),
        (lambda x: fo.unpad(x[0], [0], 0), ValueError, r"\[B, L, ...\]"),
        (lambda x: fo.pad_sequence([]), RuntimeError, "at least one"),
        (lambda x: fo.pad_sequence(3), TypeError, "list of tensors"),
        (lambda x: fo.pad_sequence([x, None]), TypeError, "each of sequences must be a tensor"),
        (lambda x: fo.pad_sequence([x, x.t()]), RuntimeError, r"got \(4, 3\) for number 0 and \(3, 4\) for number 1"),
        (
            lambda x: fo.pad_sequence([x[None], x]),
            RuntimeError,
            r"got \(1, 4, 3\) for number 0 and \(4, 3\) for number 1",
        ),
        (lambda x: fo.pad_sequence([x], multiple=2**62), RuntimeError, "multiple asks for"),
        (lambda x: fo.pad_packed(x, [0, 1], 2**63), RuntimeError, "max_len must fit in 64 bits"),
        (lambda x: fo.unpad(x[:1], [0, 1], 2**62), RuntimeError, "total asks for"),
        (lambda x: fo.pad_sequence([x[0, 0]]), RuntimeError, r"got \(\)"),
        (lambda x: fo.pad_sequence([x], multiple=0), ValueError, "multiple must be at least 1"),
        (lambda x: fo.pad_sequence([x], padding_side="top"), ValueError, "padding_side must be"),
        (lambda x: fo.pad_sequence([torch.ones(4, 3), x.to("meta")]), RuntimeError, "must all be"),
        (lambda x: torch.ops.fillops.pad_sequence([x, x.double()]), RuntimeError, "must all be"),
    ],
)
def test_bad_arguments(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 3, device=device))


def test_a_value_that_overflows_and_a_freed_storage_raise():
    values = torch.ones(4, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(RuntimeError, match="value must fit"):
        fo.pad_packed(values, [0, 4], 4, value=300)
    values.untyped_storage().resize_(1)
    for call in (lambda: fo.pad_packed(values, [0, 4], 4), lambda: fo.pad_sequence([values])):
        with pytest.raises(RuntimeError, match="bytes of storage"):
            call()

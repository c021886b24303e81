import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from ..helpers import (
    ALL_DTYPES,
    BACKEND,
    DEVICE,
    ONE_OF_EACH_WIDTH,
    View,
    as_bytes,
    assert_same_bits,
    bytes_of,
    deterministic,
    noise,
    randn,
    runs,
    shapes,
    tensor,
    views,
)

# No two bytes of a value are equal, so a pattern out of phase shows.
VALUES = {1: 0xA5, 2: -1.23, 4: -1.2345678, 8: 0x0102030405060708, 16: 0.1 - 1j / 3}

both_entries = pytest.mark.parametrize("fill_", [fo.fill_, torch.ops.fillops.fill_], ids=["function", "operator"])


def check_fill(view, dtype, *, on_device=False):
    storage, value = noise([view.storage_size], dtype), VALUES[dtype.itemsize]
    expected = as_bytes(storage).clone()
    expected[view.elements()] = bytes_of(value, dtype)
    with runs(*["fill_kernel"] * (0 not in view.shape)):
        fo.fill_(view.of(storage), tensor(value, dtype) if on_device else value)
    assert torch.equal(as_bytes(storage), expected)


@given(views(shapes(), overlap=True), st.sampled_from(ONE_OF_EACH_WIDTH), st.booleans())
def test_writes_exactly_the_view(view, dtype, on_device):
    check_fill(view, dtype, on_device=on_device)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH, ids=str)
def test_every_short_length_at_every_offset(dtype):
    storage, value = noise([17, 71, 128], dtype), VALUES[dtype.itemsize]
    expected = as_bytes(storage).clone()
    for offset in range(17):
        for length in range(71):
            fo.fill_(storage[offset, length, 16 + offset : 16 + offset + length], value)
            expected[offset, length, 16 + offset : 16 + offset + length] = bytes_of(value, dtype)
    assert torch.equal(as_bytes(storage), expected)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH, ids=str)
@pytest.mark.parametrize(
    "view",
    [
        View((9001,), (1,), 3),
        View((5000,), (2,), 1),
        View((700, 8), (24, 1), 0),
        View((300, 13), (17, 1), 1),
        View((150, 9), (200, 1), 1),
        View((150, 40), (88, 1), 0),
        View((70, 259), (263, 1), 5),
        View((2, 3, 2500), (9000, 2511, 1), 7),
        View((3, 2176), (2304, 1), 16),
    ],
    ids=lambda view: "x".join(map(str, view.shape)),
)
def test_views_that_span_several_programs(view, dtype):
    check_fill(view, dtype)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype(dtype):
    x = noise([50], dtype)
    expected = as_bytes(x).clone()
    with runs("fill_kernel", "fill_kernel", "fill_kernel"):
        fo.fill_(x[1:40], 2)
        fo.zero_(x[5:9])
        made = fo.full((3, 7), 2, dtype=dtype, device=DEVICE)
    expected[1:40], expected[5:9] = bytes_of(2, dtype), 0
    assert torch.equal(as_bytes(x), expected)
    assert torch.equal(as_bytes(made), bytes_of(2, dtype).expand(3, 7, -1))


@both_entries
def test_fills_every_second_element(fill_):
    x = torch.arange(6, device=DEVICE)
    fill_(x[1::2], 9)
    assert x.tolist() == [0, 9, 2, 9, 4, 9]


@both_entries
@pytest.mark.parametrize(
    ("dtype", "value", "bits"),
    [
        (torch.int64, 2**63 - 1, "7fffffffffffffff"),
        (torch.uint64, 2**64 - 1, "ffffffffffffffff"),
        (torch.float64, 0.1, "3fb999999999999a"),
        (torch.float32, -0.0, "80000000"),
        (torch.float32, math.nan, "7fc00000"),
        (torch.bfloat16, 3, "4040"),
        (torch.float16, -math.inf, "fc00"),
        (torch.int8, 1.7, "01"),
        (torch.uint8, -1, "ff"),
        (torch.bool, 2, "01"),
        (torch.complex64, complex(1, -0.0), "800000003f800000"),
    ],
)
def test_values_keep_their_bits(fill_, dtype, value, bits):
    x = noise([5], dtype)
    fill_(x, value)
    assert [bytes(element[::-1]).hex() for element in as_bytes(x).tolist()] == [bits] * 5


def test_equal_values_with_other_bits_are_not_confused():
    x, z = randn(4), randn(4, dtype=torch.complex64)
    for zero in (0.0, -0.0, 0, -0.0, False):
        assert_same_bits(fo.fill_(x, zero), torch.full((4,), zero, dtype=x.dtype))
        assert_same_bits(fo.full((4,), zero, dtype=x.dtype, device=DEVICE), torch.full((4,), zero, dtype=x.dtype))
        assert_same_bits(fo.fill_(z, complex(1, zero)), torch.full((4,), complex(1, zero)))


@pytest.mark.parametrize(
    "value", [np.float32(1.5), np.float64(1.5), np.int64(2**62 + 1), np.uint8(7), np.True_, np.array(3)]
)
def test_numpy_scalars(value):
    dtype = torch.float64 if isinstance(value, np.floating) else torch.int64
    assert fo.fill_(noise([3], dtype), value).tolist() == [value.item()] * 3


@both_entries
@pytest.mark.parametrize("length", [0, 1, 5])
@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.uint8, 300), (torch.int32, math.nan), (torch.float16, 1e10), (torch.float32, 1 + 2j)]
)
def test_overflow_raises_and_writes_nothing(fill_, dtype, value, length):
    x = noise([5], dtype)
    before = x.clone()
    with pytest.raises(RuntimeError, match="value must fit"):
        fill_(x[:length], value)
    assert_same_bits(x, before)
    assert x._version == 0


@both_entries
@pytest.mark.parametrize("wrap", [lambda v: v, tensor], ids=["number", "tensor"])
def test_conjugated_and_negated_views(fill_, wrap):
    z = torch.zeros(3, dtype=torch.complex64, device=DEVICE)
    fill_(z.conj(), wrap(1 + 2j))
    assert z.tolist() == [1 - 2j] * 3
    fill_(z.conj().imag, wrap(5.0))
    assert z.tolist() == [1 - 5j] * 3


def test_a_conjugated_value_is_read_as_it_appears():
    assert fo.fill_(randn(2, dtype=torch.complex64), tensor(1 + 2j).conj()).tolist() == [1 - 2j] * 2


@both_entries
def test_expanded_view(fill_):
    x = torch.arange(3, device=DEVICE)
    fill_(x.expand(2, 3), 5)
    assert x.tolist() == [5, 5, 5]


@pytest.mark.parametrize("value_device", sorted({"cpu", DEVICE}))
def test_a_tensor_value_converts_unchecked(value_device):
    value = torch.tensor([[300]], device=value_device)
    assert fo.fill_(noise([3], torch.uint8), value).tolist() == [44] * 3


def test_a_value_inside_the_tensor():
    x = torch.arange(5000, device=DEVICE)
    assert (fo.fill_(x, x[7]) == 7).all()


def test_zero_clears_nan_and_infinity():
    assert fo.zero_(tensor([math.nan, math.inf])).tolist() == [0, 0]


@pytest.mark.skipif(not hasattr(torch, "quantize_per_tensor"), reason="this torch has no quantized tensors")
@pytest.mark.filterwarnings("ignore:.*quantize")
class TestQuantized:
    @pytest.mark.parametrize(("value", "code"), [(3, 16), (300, 255), (0, 10), (-math.inf, 0), (1e30, 255)])
    @pytest.mark.parametrize("wrap", [lambda v: v, tensor], ids=["number", "tensor"])
    def test_fill_saturates(self, value, code, wrap):
        x = torch.quantize_per_tensor(torch.ones(4, device=DEVICE), 0.5, 10, torch.quint8)
        with runs("fill_kernel"):
            fo.fill_(x[1:], wrap(value))
        assert x.int_repr().tolist() == [12, code, code, code]

    @pytest.mark.parametrize("value", [-3.3, 0.05, 0.15, 0.25, 7.77])
    def test_fill_rounds_as_torch(self, value):
        expected = torch.quantize_per_tensor(torch.full((4,), value), 0.1, -3, torch.qint8)
        x = torch.quantize_per_tensor(randn(4), 0.1, -3, torch.qint8)
        assert fo.fill_(x, value).int_repr().tolist() == expected.int_repr().tolist()

    def test_zeros_are_the_zero_point(self):
        x = torch.quantize_per_tensor(torch.ones(3, device=DEVICE), 0.5, 10, torch.quint8)
        assert fo.pad(x, (1, 0)).int_repr().tolist() == [10, 12, 12, 12]
        fo.zero_(x[:1])
        fo.clear_accumulators([x[2:]])
        assert x.int_repr().tolist() == [10, 12, 10]

    def test_per_channel_is_refused(self):
        x = torch.quantize_per_channel(torch.ones(2, 2), torch.ones(2), torch.zeros(2, dtype=int), 0, torch.quint8)
        with pytest.raises(TypeError, match="per-tensor"):
            fo.zero_(x)


@pytest.mark.parametrize(
    "value", [True, 3, 1.5, 1j, np.float64(2), np.int32(2), torch.tensor(2), torch.tensor(2.5).double()], ids=repr
)
@pytest.mark.parametrize("size", [(), (0, 3), (2, 3)])
def test_full_infers_as_torch(size, value):
    made, expected = fo.full(size, value, device=DEVICE), torch.full(size, value, device=DEVICE)
    assert_same_bits(made, expected)
    assert (made.stride(), made.device) == (expected.stride(), expected.device)


def test_full_follows_the_default_device():
    assert fo.full((2,), 1).device.type == "cpu"
    with torch.device("meta"):
        assert fo.full((2,), 1).is_meta
    assert fo.full(np.array([2, 3]), 1, device="meta").shape == (2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fo.fill_(x, tensor([5.0, 6.0])), RuntimeError, "one element"),
        (lambda x: fo.fill_(x, torch.ones((), device="meta")), RuntimeError, "meta"),
        (lambda x: fo.fill_(x, "1"), TypeError, "value must be a number"),
        (lambda x: fo.fill_(x, None), TypeError, "value must be a number"),
        (lambda x: fo.fill_([1.0], 1), TypeError, "input must be a tensor"),
        (lambda x: fo.zero_(x.to_sparse()), TypeError, "dense and strided"),
        (lambda x: fo.full((-1,), 1), RuntimeError, "negative"),
        (lambda x: fo.full((2**63,), 1), RuntimeError, "size asks for"),
        (lambda x: fo.full((2**63,), x[0]), RuntimeError, "size must fit in 64 bits"),
        (lambda x: fo.full((1.5,), 1), TypeError, "size takes integers"),
        (lambda x: fo.full(3, 1), TypeError, "size must be a sequence"),
        (lambda x: fo.backend(3), TypeError, "input must be a tensor"),
    ],
)
def test_bad_arguments(call, error, message):
    x = tensor([1.0, 2.0])
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize("kept_bytes", [0, 36])
@pytest.mark.parametrize(
    "call",
    [
        fo.zero_,
        torch.ops.fillops.zero_,
        lambda x: fo.fill_many_([x]),
        lambda x: fo.pad(x, (1, 1)),
        lambda x: fo.norm_reshape(x, "layer"),
    ],
)
def test_freed_or_shrunk_storage_is_refused(call, kept_bytes):
    x = randn(10)[2:].view(2, 4)
    call(x)
    x.untyped_storage().resize_(kept_bytes)
    with pytest.raises(RuntimeError, match="needs 40 bytes of storage"):
        call(x)


@pytest.mark.skipif(BACKEND != "interpreter", reason="needs kernels on a buffer of the host")
def test_misaligned_elements_are_refused():
    with pytest.raises(RuntimeError, match="multiple of its element size"):
        fo.fill_(torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1), 1.5)


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.bits16, torch.uint4], ids=str)
def test_a_dtype_that_torch_cannot_fill_is_zeroed(dtype):
    raw = torch.full((4, 6), 7, dtype=torch.uint8, device=DEVICE)
    x, expected = raw.view(dtype), raw.clone()
    fo.zero_(x[0]), fo.clear_accumulators([x[1]]), fo.zero_regions_(x, [(2, 3)], dim=0)
    expected[:3] = 0
    assert torch.equal(raw, expected)
    assert torch.equal(fo.pad(x, (0, 0, 0, 1)).view(torch.uint8), F.pad(expected, (0, 0, 0, 1)))
    assert not fo.full((3,), 0, dtype=dtype, device=DEVICE).view(torch.uint8).any()
    for value in (1, -0.0):
        with pytest.raises(ValueError, match="value must fit"):
            fo.fill_(x, value)


@pytest.mark.parametrize(
    "make",
    [lambda x: fo.full((5, 3), 2.5, device=x.device), lambda x: fo.pad(x[:0], (5, 0), value=2.5)],
    ids=["full", "pad"],
)
def test_deterministic_mode_adds_no_fill_of_its_own(make):
    x = randn(3)
    with (
        deterministic(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile,
        runs("fill_kernel"),
    ):
        made = make(x)
    assert (made == 2.5).all()
    filled = [math.prod(event.input_shapes[0]) for event in profile.events() if event.name == "aten::fill_"]
    assert filled.count(made.numel()) == (BACKEND == "torch")

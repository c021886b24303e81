import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops.geometry import gather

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
    without_kernels,
)
from ..sources import patched
from .reference import MODES, check_pad, pads, source_elements, source_indices

V = [1, 2, 3, 4, 5]


@given(pads(), st.sampled_from(ONE_OF_EACH_WIDTH), st.booleans())
def test_matches_numpy_on_any_view(case, dtype, on_device):
    view, pad, modes = case
    check_pad(view.of(noise([view.storage_size], dtype)), pad, modes, on_device=on_device)


@pytest.mark.parametrize("mode", MODES)
def test_every_width_of_short_rows_matches_numpy_or_raises(mode):
    for extent, lower, upper in itertools.product([0, 1, 2, 3], [-4, -2, -1, 0, 1, 7], [-3, -1, 0, 2, 6]):
        x, expected = torch.arange(extent, device=DEVICE), source_elements(extent, lower, upper, mode)
        if expected is None:
            with pytest.raises(RuntimeError, match=r"crops more|no element"):
                fo.pad(x, (lower, upper), mode)
        else:
            assert fo.pad(x, (lower, upper), mode, -1 if mode == "constant" else None).tolist() == expected.tolist()


@given(
    st.sampled_from([torch.uint8, torch.float16]),
    st.integers(400, 700),
    st.integers(0, 15),
    st.tuples(st.integers(-9, 9), st.integers(-9, 9), st.integers(0, 2), st.integers(0, 1)).filter(
        lambda pad: any(pad[:2])
    ),
    st.tuples(st.sampled_from(MODES), st.sampled_from(MODES)),
)
def test_long_rows_at_any_alignment(dtype, length, offset, pad, modes):
    x = noise([7 * (length | 1) + offset], dtype)[offset:].view(7, -1)
    check_pad(x, pad, modes, "pad_gather_rows_kernel", on_device=offset % 2)


@pytest.mark.parametrize("mode", MODES)
def test_wide_borders_of_long_rows(mode):
    check_pad(noise([2, 9001], torch.uint8), (700, 1100), [mode], "pad_gather_rows_kernel")


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH[:4], ids=str)
@pytest.mark.parametrize(
    ("shape", "pad", "modes"),
    [
        ((2, 150, 48), (2, 0), ["constant"]),
        ((2, 61, 32), (1, 2, 0, 0, 1, 0), ["reflect", "constant", "constant"]),
        ((3, 13, 67), (1, 2, 3, 1), ["replicate", "constant"]),
        ((1, 300, 9), (4, 0, 0, 1), ["circular", "symmetric"]),
    ],
)
def test_transposed_inputs_go_in_tiles(dtype, shape, pad, modes):
    check_pad(noise(shape, dtype).transpose(1, 2), pad, modes, "pad_transpose_kernel")


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH[:2], ids=str)
@pytest.mark.parametrize("channels", [3, 5])
@pytest.mark.parametrize("mode", MODES)
def test_rows_of_pixels_count_as_long_rows(mode, channels, dtype):
    x = noise([2, 3, 201, channels], dtype).movedim(-1, 1)
    check_pad(x, (3, 2, 1, 1), [mode, "reflect"], "pad_gather_rows_kernel")
    check_pad(x, (-2, 1), [mode], "pad_gather_rows_kernel", prefix=x[..., :2], prefix_dim=3)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH[:2], ids=str)
@pytest.mark.parametrize("planes", [256, 299])
@patched(gather, _MIN_REPEATED_BYTES=0)
def test_small_planes_share_their_offsets(planes, dtype):
    x, prefix = noise([planes, 3, 5], dtype), noise([3, planes, 5], dtype).transpose(0, 1)
    with recorded_launches() as seen:
        fo.pad(x, (1, 1, 2, 0), ("reflect", "constant"))
    assert all(launch.constants["REPEATS"] > 1 for launch in seen)
    check_pad(x, (1, 1, 2, 0), ("reflect", "constant"), "pad_gather_kernel")
    check_pad(x, (2, 0, 0, 1), ("constant", "symmetric"), "pad_gather_kernel", prefix=prefix, prefix_dim=1)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype(dtype):
    x = noise([3, 7], dtype)
    elements = torch.cat([as_bytes(x).flatten(0, 1), bytes_of(2, dtype)[None]])
    with runs("pad_gather_kernel"):
        result = fo.pad(x, (2, 1, 1, 0), ("reflect", "constant"), 2)
    assert torch.equal(as_bytes(result), elements[source_indices((3, 7), (2, 1, 1, 0), ("reflect", "constant"))])


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((2, 3, 9), torch.contiguous_format),
        ((2, 3, 6, 7), torch.contiguous_format),
        ((2, 3, 6, 7), torch.channels_last),
        ((2, 8, 4, 5, 6), torch.channels_last_3d),
    ],
)
def test_matches_torch_and_keeps_the_layout(mode, shape, layout):
    x, pad = (
        randn(shape, dtype=torch.bfloat16).contiguous(memory_format=layout),
        (1, 2, 3, 0, -1, 1)[: 2 * len(shape) - 4],
    )
    result = fo.pad(x, pad, mode)
    assert_same_bits(result, F.pad(x, pad, mode))
    assert result.stride() == torch.empty(result.shape, memory_format=layout).stride()


@given(views(shapes(4, 5, 300)))
def test_the_layout_is_the_one_torch_suggests(view):
    x, pad = view.of(torch.zeros(view.storage_size)), (1, 1, 1, 1, 1, 1)
    if x.numel():
        assert fo.pad(x.to("meta").as_strided(*view[:2]), pad).stride() == F.pad(x, pad).stride()


@pytest.mark.parametrize("pad_", [fo.pad, torch.ops.fillops.pad], ids=["function", "operator"])
@pytest.mark.parametrize(
    ("elements", "pad", "mode", "expected"),
    [
        (V, (2, -2), "constant", [0, 0, 1, 2, 3]),
        (V, (2, -2), "reflect", [3, 2, 1, 2, 3]),
        (V, (2, -2), "replicate", [1, 1, 1, 2, 3]),
        (V, (2, -2), "edge", [1, 1, 1, 2, 3]),
        (V, (2, -2), "circular", [2, 3, 1, 2, 3]),
        (V, (2, -2), "wrap", [2, 3, 1, 2, 3]),
        (V, (-3, 3), "reflect", [4, 5, 4, 3, 2]),
        (V, (3, -3), "circular", [2, 1, 2, 1, 2]),
        (V, (2, 1), "symmetric", [2, 1, 1, 2, 3, 4, 5, 5]),
        ([1, 2, 3], (5, 0), "reflect", [2, 1, 2, 3, 2, 1, 2, 3]),
        (7, (), "constant", 7),
    ],
)
def test_known_results(pad_, elements, pad, mode, expected):
    assert pad_(tensor(elements), pad, mode).tolist() == expected


def test_values_are_exact():
    assert fo.pad(tensor([1]), (1, 0), value=2**53 + 1).tolist() == [2**53 + 1, 1]
    assert fo.pad(tensor([1, 2, 3, 4]), (0, 1), value=tensor([5])).tolist() == V
    assert torch.ops.fillops.pad(tensor([1, 2, 3, 4]), (0, 1), value=tensor([5])).tolist() == V
    assert fo.pad(tensor([1.0]), np.array([1, 0]), value=np.float32(-0.0)).signbit().tolist() == [True, False]


@pytest.mark.parametrize("value", [0, 0.0, torch.tensor(0.0)])
def test_zero_is_a_value_in_every_mode(value):
    assert fo.pad(tensor(V), (1, 0), "reflect", value).tolist() == [2, *V]


def test_empty_inputs_and_results():
    assert fo.pad(randn(2, 0), (0, 0, 1, 1)).shape == (4, 0)
    assert fo.pad(randn(0, 3), (1, 1), "reflect").shape == (0, 5)
    assert fo.pad(randn(0), (1, 1), value=3).tolist() == [3, 3]


def test_the_result_is_new_even_without_widths():
    x = randn(4)
    for pad in ((), (0, 0), (-1, 0)):
        assert fo.pad(x, pad).untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_conjugated_and_negated_views():
    z = randn(2, 5, dtype=torch.complex64).conj()
    for x, value in ((z, 1 + 2j), (z.imag, 3.0), (z.imag, 0.0)):
        result = fo.pad(x, (1, 2), value=value)
        expected = torch.full((2, 8), value, device=DEVICE)
        expected[:, 1:6] = x
        assert_same_bits(result, expected)
        assert not result.is_conj()
        assert not result.is_neg()


def test_autocast_keeps_the_dtype():
    x = randn(1, 2, 5, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.ops.fillops.pad(x, (1, 1), "reflect").dtype == torch.bfloat16


def test_pad_dims_counts_from_dim_0():
    x = randn(3, 4, 5)
    expected = np.pad(np.pad(x.cpu().numpy(), [(1, 0), (0, 0), (0, 0)], "wrap"), [(0, 0), (0, 2), (3, 1)], "edge")
    for mode in (["circular", "edge", "edge"], "circular,edge,edge"):
        assert_same_bits(fo.pad_dims(x, (1, 0, 3), (0, 2, 1), mode), torch.from_numpy(expected))
    assert fo.pad_dims(tensor(3), (), ()).item() == 3


@pytest.mark.parametrize("dim", [0, 1, -1, -3])
def test_pad_dim_pads_one_dim(dim):
    x, widths = randn(3, 4, 5), [(0, 0)] * 3
    widths[dim] = (2, 1)
    expected = np.pad(x.cpu().numpy(), widths, "symmetric")
    assert_same_bits(fo.pad_dim(x, 2, 1, dim, "symmetric"), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        (dict(size=9), [(0, 0), (0, 0), (0, 4)]),
        (dict(size=np.int64(5), side="left"), [(0, 0), (0, 0), (0, 0)]),
        (dict(size=(6, 4), dim=(-1, 0), side="left"), [(1, 0), (0, 0), (1, 0)]),
        (dict(size=torch.Size([6, 7]), dim=[1, 2]), [(0, 0), (0, 2), (0, 2)]),
        (dict(multiple=4, dim=range(3)), [(0, 1), (0, 0), (0, 3)]),
        (dict(multiple=np.array([2, 7]), dim=(0, 1)), [(0, 1), (0, 3), (0, 0)]),
        (dict(multiple=8, dim=()), [(0, 0)] * 3),
    ],
)
def test_pad_to_a_size_or_a_multiple(options, widths):
    x = randn(3, 4, 5)
    assert_same_bits(
        fo.pad_to(x, mode="reflect", **options), torch.from_numpy(np.pad(x.cpu().numpy(), widths, "reflect"))
    )
    expected = np.pad(x.cpu().numpy(), widths, constant_values=2)
    assert_same_bits(fo.pad_to(x, value=2, **options), torch.from_numpy(expected))


def test_pad_to_takes_a_mode_for_each_dim():
    padded = fo.pad_to(tensor([[[1, 2]]]), (2, 3), dim=(0, 2), mode=("constant", "wrap"), value=9)
    assert padded.tolist() == [[[1, 2, 1]], [[9, 9, 9]]]


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fo.pad(x, (1,)), RuntimeError, "two widths"),
        (lambda x: fo.pad(x, (1,) * 6), RuntimeError, "at most 2 dims"),
        (lambda x: fo.pad(x, (1.0, 1)), TypeError, "pad takes integers"),
        (lambda x: fo.pad(x, (2**63, 0)), RuntimeError, "pad must fit in 64 bits"),
        (lambda x: fo.pad(x, (-(2**64), 2**64), "reflect"), RuntimeError, "pad must fit in 64 bits"),
        (lambda x: fo.pad(x, (2**62, 2**62)), RuntimeError, "pad asks for"),
        (lambda x: fo.pad(x, (2**40, 0, 2**40, 0)), RuntimeError, "pad asks for"),
        (lambda x: fo.pad(x, np.ones((2, 2), int)), TypeError, "pad takes integers.*pad_dims"),
        (lambda x: fo.pad(x, [(1, 1), (1, 1)]), TypeError, "pad takes integers.*pad_dims"),
        (lambda x: fo.pad(x, torch.ones(2)), TypeError, "pad takes integers, got Tensor of torch.float32"),
        (lambda x: fo.pad_dims(x, np.ones((2, 2), int), (1, 1)), TypeError, "lower takes integers"),
        (lambda x: fo.pad(x, (1, 1), "mirror"), ValueError, "mode must be one of"),
        (lambda x: fo.pad(x, (1, 1), None), TypeError, "mode must be a name"),
        (lambda x: fo.pad(x, (1, 1), ()), ValueError, "mode must be one"),
        (lambda x: fo.pad(x, (1, 1), ("edge", "edge")), ValueError, "one for each of the 1"),
        (lambda x: fo.pad(x, (1, 1), "reflect", 1), RuntimeError, "None or 0"),
        (lambda x: fo.pad(x, (1, 1), value=tensor([5, 6])), RuntimeError, "one element"),
        (lambda x: fo.pad(x, (-2, -2), "reflect"), RuntimeError, "crops more than the 3 elements of dim 1"),
        (lambda x: fo.pad(x, (-4, 5)), RuntimeError, "crops more"),
        (lambda x: fo.pad(x, (-3, 1), "circular"), RuntimeError, "only constant mode"),
        (lambda x: fo.pad_dims(x, (1,), (1,)), ValueError, "all 2 dims"),
        (lambda x: fo.pad_dim(x, 1, 1, 2), IndexError, r"dim must be in \[-2, 1\]"),
        (lambda x: fo.pad_dim(x, 1, 1, 0, ("edge", "wrap")), ValueError, "one name"),
        (lambda x: fo.pad_to(x), ValueError, "exactly one of size and multiple"),
        (lambda x: fo.pad_to(x, 4, multiple=2), ValueError, "exactly one of size and multiple"),
        (lambda x: fo.pad_to(x, 2), ValueError, "at least the 3 elements of dim 1, got 2"),
        (lambda x: fo.pad_to(x, multiple=0), ValueError, "multiple must be at least 1"),
        (lambda x: fo.pad_to(x, (4, 4)), ValueError, "one for each of the 1 dims, got 2"),
        (lambda x: fo.pad_to(x, 4, dim=(1, -1)), ValueError, "must not repeat"),
        (lambda x: fo.pad_to(x, 4, dim=2), IndexError, "dim must be in"),
        (lambda x: fo.pad_to(x, 4, side="both"), ValueError, "side must be"),
        (lambda x: fo.pad_to(x, 4, mode=("edge", "wrap")), ValueError, "mode must be one for all"),
        (lambda x: fo.pad_to(x, 4.0), TypeError, "size takes integers"),
        (lambda x: fo.pad(x.shape, (1, 1)), TypeError, "input must be a tensor"),
    ],
)
def test_bad_arguments(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, device=device))


def test_an_unused_tensor_value_and_an_overflow_raise():
    with pytest.raises(RuntimeError, match="None or 0"):
        fo.pad(tensor(V), (1, 1), "reflect", tensor(1))
    with pytest.raises(RuntimeError, match="value must fit"):
        fo.pad(tensor(V, torch.uint8), (1, 1), value=300)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH[:3], ids=str)
@pytest.mark.parametrize(
    ("rows", "pad", "mode"),
    [
        ((), (0, 1), "constant"),
        ((3,), (2, 2), "reflect"),
        ((2, 3), (16, 0), "circular"),
        ((2, 3), (4, 0, 1, 1), "constant"),
    ],
)
def test_200_lengths_compile_at_most_8_kernels(dtype, rows, pad, mode):
    for lengths in (range(1, 201), range(100, 7500, 37)):
        with without_kernels() as seen:
            for length in lengths:
                fo.pad(torch.empty(*rows, length, dtype=dtype, device=DEVICE), pad, mode)
        assert len(seen) == 200
        assert len({launch.variant for launch in seen}) <= 8

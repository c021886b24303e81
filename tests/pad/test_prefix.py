"""``prefix`` and ``memory_format``."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from ..helpers import (
    ANY_GATHER,
    DEVICE,
    ONE_OF_EACH_WIDTH,
    any_view,
    assert_same_bits,
    channels_last,
    noise,
    randn,
    runs,
    tensor,
    views,
)
from .reference import MODES, check_gradients, check_pad, large_tiles, pads, small_integers

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@st.composite
def joined_pads(draw, max_elements=2000):
    """The views of a prefix and an input, the dim that joins them, and valid widths and modes."""
    whole, pad, modes = draw(pads(max_elements))
    dim = draw(st.integers(-len(whole.shape), len(whole.shape) - 1))
    size = draw(st.integers(0, whole.shape[dim]))
    parts = []
    for elements in (size, whole.shape[dim] - size):
        shape = list(whole.shape)
        shape[dim] = elements
        parts.append(draw(views(st.just(shape)) | st.just(whole._replace(shape=tuple(shape)))))
    return *parts, dim, pad, modes


@given(joined_pads(), st.sampled_from(ONE_OF_EACH_WIDTH), st.booleans(), st.booleans())
def test_a_prefix_matches_numpy_on_any_views(case, dtype, on_device, reformat):
    *sources, dim, pad, modes = case
    prefix, x = (view.of(noise([view.storage_size], dtype)) for view in sources)
    memory_format = FORMATS.get(x.dim(), torch.contiguous_format) if reformat else None
    check_pad(x, pad, modes, on_device=on_device, prefix=prefix, prefix_dim=dim, memory_format=memory_format)


@given(
    st.sampled_from([torch.uint8, torch.float16]),
    st.sampled_from([1, 2]),
    st.integers(0, 5),
    st.tuples(st.integers(-7, 5), st.integers(1, 5), st.integers(-1, 2), st.integers(0, 1)),
    st.tuples(st.sampled_from(MODES), st.sampled_from(MODES)),
)
def test_a_prefix_of_long_rows_or_along_them(dtype, dim, size, pad, modes):
    x = noise([2, 3, 601], dtype)
    prefix = noise([2, size, 603], dtype)[..., 1:-1] if dim == 1 else noise([size, 3, 2], dtype).permute(2, 1, 0)
    check_pad(x, pad, modes, "pad_gather_rows_kernel", prefix=prefix, prefix_dim=dim)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH[:4], ids=str)
@pytest.mark.parametrize("result_last", [False, True], ids=["to contiguous", "to channels-last"])
@pytest.mark.parametrize("prefix_last", [False, True], ids=["contiguous prefix", "channels-last prefix"])
@pytest.mark.parametrize("input_last", [False, True], ids=["contiguous input", "channels-last input"])
def test_every_mix_of_layouts_takes_one_pass(input_last, prefix_last, result_last, dtype):
    x, prefix = noise([2, 32, 3, 4, 14], dtype), noise([2, 32, 2, 4, 14], dtype)
    x, prefix = channels_last(x) if input_last else x, channels_last(prefix) if prefix_last else prefix
    layout = torch.channels_last_3d if result_last else torch.contiguous_format
    kernel = "pad_gather_kernel" if input_last == prefix_last == result_last else "pad_transpose_kernel"
    pad, modes = (1, 1, 1, 0, 1, 2), ("replicate", "constant", "reflect")
    result = check_pad(x, pad, modes, kernel, prefix=prefix, memory_format=layout)
    assert result.stride() == torch.empty(result.shape, memory_format=layout).stride()


def test_the_layout_follows_the_input_and_not_the_prefix():
    x = randn(2, 3, 4, 5)
    for memory_format in (None, torch.preserve_format):
        assert fo.pad(x, (1, 1), prefix=channels_last(x), memory_format=memory_format).is_contiguous()
        result = fo.pad(channels_last(x), (1, 1), prefix=x, memory_format=memory_format)
        assert result.is_contiguous(memory_format=torch.channels_last)


def test_chunks_with_cached_frames_match_the_whole_video():
    video, pad = randn(1, 4, 7, 5, 6), (1, 1, 1, 1, 0, 0)
    whole = F.pad(video, pad)
    for start in (2, 4, 6):
        chunk = fo.pad(video[:, :, start : start + 2], pad, prefix=video[:, :, start - 2 : start])
        assert_same_bits(chunk, whole[:, :, start - 2 : start + 2])


def test_dtypes_promote_and_lazy_views_resolve_as_in_cat():
    z = randn(3, dtype=torch.complex64)
    for prefix, x in ((z.conj(), z), (z, z.conj()), (z.conj(), z.conj()), (z.real.half(), z.conj().imag), (z, z.real)):
        result = fo.pad(x, (1, 0), value=2, prefix=prefix, prefix_dim=0)
        assert_same_bits(result, torch.cat([tensor([2]), prefix, x]))


@given(joined_pads(200), st.sampled_from([torch.bfloat16, torch.float32, torch.complex64]), st.data())
def test_both_gradients_are_exact_sums(case, dtype, data):
    *sources, dim, pad, modes = case
    prefix, x = (torch.zeros(view.shape, dtype=dtype, device=DEVICE) for view in sources)

    def make_grad(shape):
        return any_view(data, shape, dtype, small_integers)

    with large_tiles(data.draw(st.booleans())):
        check_gradients(x, pad, modes, make_grad, prefix=prefix, prefix_dim=dim)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dim", "size"), [(0, 1), (1, 8), (2, 16)])
def test_gradients_in_vectors_and_under_wide_borders(mode, dim, size):
    shape = [3, 16, 32]
    x, shape[dim] = torch.zeros(shape, device=DEVICE), size
    for pad in ((0, 0, 1, 2, 1, 0), (8, 4, 0, 0, 0, 0), (0, 0, 20, 1, 0, 0)):
        prefix = torch.zeros(shape, device=DEVICE)
        check_gradients(x, pad, [mode] * 3, lambda shape: small_integers(shape, x.dtype), prefix=prefix, prefix_dim=dim)


def test_a_cached_prefix_costs_the_backward_pass_nothing():
    x = randn(1, 2, 3, 4, requires_grad=True)
    result = fo.pad(x, (1, 1), prefix=randn(1, 2, 2, 4), memory_format=torch.channels_last)
    grad = torch.randn_like(result)
    with runs(ANY_GATHER):
        (for_x,) = torch.autograd.grad(result, x, grad)
    assert_same_bits(for_x, grad[:, :, 2:, 1:-1])
    assert for_x.untyped_storage().nbytes() == x.nbytes


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives_of_every_order_and_mode(dtype):
    def function(x, prefix, value):
        return fo.pad(x, (1, 0, 3, 1), ("constant", "reflect"), value, prefix=prefix, prefix_dim=-2) ** 2

    inputs = [randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 3), (1, 3), ())]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fo.pad(x, (), prefix=x[0]), RuntimeError, r"shape of input, \(2, 3, 4\), in all but dim 2"),
        (lambda x: fo.pad(x, (), prefix=x[:1]), RuntimeError, r"got \(1, 3, 4\)"),
        (lambda x: fo.pad(x[0], (), prefix=x[0]), IndexError, r"prefix_dim must be in \[-2, 1\]"),
        (lambda x: fo.pad(x, (), prefix=x, prefix_dim=1.0), TypeError, "prefix_dim takes integers"),
        (lambda x: fo.pad(x, (), prefix=[1]), TypeError, "prefix must be a tensor"),
        (lambda x: fo.pad(x.to("meta"), (), prefix=torch.ones(2, 3, 4)), RuntimeError, "device of input"),
        (lambda x: torch.ops.fillops.pad(x, (), prefix=x.half()), TypeError, "dtype of input"),
        (lambda x: fo.pad(x, (-9, 0), prefix=x), RuntimeError, "crops more than the 8 elements"),
        (lambda x: fo.pad(x, (), memory_format=torch.channels_last), RuntimeError, "needs an input of 4 dims, got 3"),
        (lambda x: fo.pad(x, (), memory_format="channels_last"), TypeError, "memory_format must be"),
    ],
)
def test_bad_arguments(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, 4, device=device))


def test_a_prefix_whose_storage_was_freed_raises():
    prefix = randn(4)
    prefix.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="bytes of storage"):
        fo.pad(randn(4), (1, 1), prefix=prefix, prefix_dim=0)

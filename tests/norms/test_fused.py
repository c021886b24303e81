"""The two private operators of rewritten models, against float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from torch_fillops.geometry import norm_tiles

from ..helpers import BACKEND, any_view, randn, recorded_launches, runs
from ..sources import patched

add, norm = torch.ops.fillops._fused_add.default, torch.ops.fillops._fused_norm.default
DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])


def numbers(shape, dtype):
    return randn(*shape).to(dtype)


def last(*shape, dtype=torch.float32):
    return randn(shape[0], *shape[2:], shape[1]).to(dtype).movedim(-1, 1)


def along(vector, x):
    return vector.double().view(-1, *[1] * (x.dim() - 2))


def assert_rounded(actual, expected, dtype, slack=1):
    assert actual.dtype == dtype
    tolerance = slack * max(torch.finfo(dtype).eps, 1e-12)
    torch.testing.assert_close(
        actual.double(), expected, rtol=tolerance, atol=tolerance * (1 + expected.abs().max().item())
    )


def reference(x, weight, bias, prefix, added, modulation, kind, groups, eps, act, widths, mode, dtype):
    z = x.double() + (0 if added is None else along(added, x))
    if kind == "channel_rms":
        z = z / (z.square().mean(1, keepdim=True) + eps).sqrt()
    elif kind == "frame":
        z = torch.stack([F.group_norm(frame.contiguous(), groups, eps=eps) for frame in z.unbind(2)], 2)
    else:
        z = F.group_norm(z.contiguous(), groups, eps=eps)
    z = z * along(weight, x) + along(bias, x)
    if modulation is not None:
        scales, shifts = F.interpolate(modulation.double(), x.shape[2:]).chunk(2, 1)
        z = z * scales + shifts
    z = F.silu(z) if act else z
    return F.pad(z if prefix is None else torch.cat([prefix.double(), z], 2), widths, mode)


@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 8, 17]), min_size=2, max_size=4), DTYPES, DTYPES, st.booleans())
def test_add_of_any_layouts(data, shape, dtype, other_dtype, has_other):
    x, bias = any_view(data, shape, dtype, numbers), any_view(data, shape[1:2], other_dtype, numbers)
    other = any_view(data, shape, other_dtype, numbers) if has_other else None
    with runs("norm_forward"):
        result = add(x, bias, other)
    expected = x.double() + along(bias, x) + (other.double() if has_other else 0)
    assert result.dtype == (torch.promote_types(dtype, other_dtype) if has_other else dtype)
    assert_rounded(result.to(dtype), expected, dtype, 4 if other_dtype.itemsize > 2 or dtype.itemsize > 2 else 16)


@given(st.data(), st.sampled_from(["group", "frame", "channel_rms"]), DTYPES)
def test_norm_of_any_layouts(data, kind, dtype):
    def maybe(shape):
        return any_view(data, shape, dtype, numbers) if data.draw(st.booleans()) else None

    batch, groups, members, frames, *small = (data.draw(st.integers(1, most)) for most in (2, 3, 4, 3, 3, 2))
    channels, plane = groups * members * 2, [size * data.draw(st.integers(1, 3)) for size in small]
    x = data.draw(st.sampled_from([last, randn]))(batch, channels, frames, *plane).to(dtype)
    x = x if data.draw(st.booleans()) else any_view(data, x.shape, dtype, numbers)
    widths = data.draw(st.sampled_from([(0, 0, 0, 0, 0, 0), (0, 0, 0, 0, 2, 0), (1, 1, 1, 1, 2, 0)]))
    prefix, modulation = maybe((batch, channels, 2, *plane)), maybe((batch, 2 * channels, frames, *small))
    options = (kind, None if kind == "channel_rms" else groups, 0.5, data.draw(st.sampled_from([None, "silu"])), widths)
    args = (x, *numbers((2, channels), dtype), prefix, maybe((channels,)), modulation, *options)
    args = (*args, data.draw(st.sampled_from(["constant", "replicate"])), dtype)
    as_large = data.draw(st.booleans())
    with patched(norm_tiles, _SMALL_ELEMENTS=0 if as_large else 2**22), recorded_launches() as seen:
        result = norm(*args)
    kernels = {variant.kernel.__name__.partition("_")[0] for variant in seen}
    assert kernels == (set() if BACKEND == "torch" else {"channel" if kind == "channel_rms" else "norm"})
    assert_rounded(result, reference(*args), dtype, 8)


@pytest.mark.parametrize("as_large", [False, True])
@pytest.mark.parametrize("kind", ["group", "frame", "channel_rms"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_norm_of_many_rows_with_a_large_bias(kind, dtype, as_large):
    x, (weight, bias, added) = last(1, 64, 2, 24, 32, dtype=dtype), numbers((3, 64), dtype)
    modulation = last(1, 128, 2, 3, 4, dtype=dtype) if kind == "group" and as_large else None
    tensors = (x, weight, bias, last(1, 64, 2, 24, 32, dtype=dtype), 100 + added, modulation)
    args = (*tensors, kind, None if kind == "channel_rms" else 8, 1e-6, "silu", (0,) * 6, "constant", dtype)
    with patched(norm_tiles, _SMALL_ELEMENTS=0 if as_large else 2**22):
        result = norm(*args)
    assert_rounded(result, reference(*args), dtype, 2 if dtype == torch.bfloat16 else 200)
    assert result.is_contiguous(memory_format=torch.channels_last_3d)


def samples(make, **options):
    def tensor(*shape):
        return (make if len(shape) > 1 else randn)(*shape).double().requires_grad_(options.get("requires_grad", False))

    x, vectors = tensor(1, 4, 2, 2, 2), [tensor(4) for _ in range(3)]
    epilogue = (1e-5, "silu", (0, 0, 0, 0, 1, 0), "replicate", torch.float64)
    yield add, (x, vectors[0], tensor(1, 4, 2, 2, 2))
    yield norm, (x, *vectors[:2], tensor(1, 4, 1, 2, 2), vectors[2], tensor(1, 8, 2, 1, 2), "group", 2, *epilogue)
    yield norm, (x, *vectors[:2], None, vectors[2], None, "channel_rms", None, *epilogue)


@pytest.mark.parametrize("make", [last, randn])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(make, requires_grad):
    for op, args in samples(make, requires_grad=requires_grad):
        torch.library.opcheck(op, args)


def test_gradients():
    for op, args in samples(last, requires_grad=True):
        assert torch.autograd.gradcheck(op, args, fast_mode=True)


def test_bad_input_is_refused():
    x, epilogue = randn(1, 4, 2, 4, 4), ("group", 2, 1e-5, None, (), "constant", torch.float32)
    for call, message in [
        (lambda: add(x, randn(3)), "bias must have shape"),
        (lambda: add(x, randn(4), x[:, :, :1]), "residual must have shape"),
        (lambda: norm(x, None, None, None, randn(3), None, *epilogue), "input_bias must have shape"),
        (lambda: norm(x, None, None, None, None, randn(1, 8, 2, 3, 4), *epilogue), "scale must have shape"),
        (lambda: norm(x, None, None, None, None, randn(1, 4, 2, 4, 4), *epilogue), "modulation must"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.huge
@pytest.mark.parametrize("kind", ["group", "channel_rms"])
def test_past_2_to_the_31_elements(kind):
    """Every frame is the same, so the last must come out as a lone one does."""
    frame, (weight, bias, added) = last(1, 128, 1, 512, 512, dtype=torch.bfloat16), numbers((3, 128), torch.bfloat16)
    x = frame.expand(-1, -1, 65, -1, -1).contiguous(memory_format=torch.channels_last_3d)
    modulation = last(1, 256, 1, 64, 64, dtype=torch.bfloat16) if kind == "group" else None
    epilogue = (kind, 32 if kind == "group" else None, 1e-6, "silu", (0,) * 6, "constant", torch.bfloat16)
    result = norm(
        x,
        weight,
        bias,
        None,
        added,
        modulation if modulation is None else modulation.expand(-1, -1, 65, -1, -1),
        *epilogue,
    )
    assert x.numel() > 2**31
    assert_rounded(
        result[:, :, -1:], reference(frame, weight, bias, None, added, modulation, *epilogue), torch.bfloat16, 2
    )
    expected = frame.double() + along(bias, x) + result[:, :, -1:]
    assert_rounded(add(x, bias, result)[:, :, -1:], expected, torch.bfloat16)

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from ..helpers import ALL_DTYPES, ANY_GATHER, ONE_OF_EACH_WIDTH, any_view, as_bytes, noise, randn, runs, shapes


def reference(x, kind, groups=None, strided=False):
    """The definition, element by element over batch and channel."""
    if kind == "batch":
        return x.clone()
    batch, channels = x.shape[:2]
    groups = {"layer": 1, "instance": channels}.get(kind, groups)
    members = 1 if kind == "instance" else channels // groups
    y = x.new_empty(members, batch * groups, *x.shape[2:])
    for b in range(batch):
        for g in range(groups):
            for k in range(members):
                y[k, b * groups + g] = x[b, k * groups + g if strided else g * members + k]
    return y


@st.composite
def cases(draw):
    kind = draw(st.sampled_from(["group", "batch", "layer", "instance"]))
    groups, members = draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, 3, 8, 0]))
    shape = (draw(st.sampled_from([2, 1, 3, 0])), groups * members, *draw(shapes(0, 3, 150)))
    return shape, kind, groups if kind == "group" else None, draw(st.booleans())


@given(cases(), st.sampled_from(ONE_OF_EACH_WIDTH), st.data())
def test_reshape_and_inverse_follow_the_definition_on_any_view(case, dtype, data):
    shape, kind, groups, strided = case

    x = any_view(data, shape, dtype)
    with runs(*[ANY_GATHER] * (x.numel() > 0)):
        y = fo.norm_reshape(x, kind, groups, strided=strided)
    assert y.is_contiguous()
    assert torch.equal(as_bytes(y), reference(as_bytes(x), kind, groups, strided))

    y = any_view(data, y.shape, dtype)
    with runs(*[ANY_GATHER] * (x.numel() > 0)):
        back = fo.norm_unreshape(y, kind, shape, groups, strided=strided)
    assert back.is_contiguous()
    assert torch.equal(reference(as_bytes(back), kind, groups, strided), as_bytes(y))


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH[:4], ids=str)
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("shape", [(3, 32, 12, 12), (2, 48, 7, 7), (5, 10, 4, 4), (1, 8, 33, 20)])
def test_channels_last_goes_in_tiles(dtype, strided, shape):
    x = noise((shape[0], *shape[2:], shape[1]), dtype).movedim(-1, 1)
    with runs("pad_transpose_kernel"):
        y = fo.norm_reshape(x, "group", 2, strided=strided)
    assert torch.equal(as_bytes(y), reference(as_bytes(x), "group", 2, strided))


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype(dtype):
    x = noise((2, 4, 3), dtype)
    assert torch.equal(as_bytes(fo.norm_reshape(x, "group", 2)), reference(as_bytes(x), "group", 2))


@pytest.mark.parametrize(("kind", "groups"), [("group", 2), ("layer", 1), ("instance", 6)])
def test_batch_norm_of_the_reshape_is_group_norm(kind, groups):
    x = randn(2, 6, 5, dtype=torch.float64)
    normalised = F.batch_norm(fo.norm_reshape(x, kind, groups), None, None, training=True)
    torch.testing.assert_close(fo.norm_unreshape(normalised, kind, x.shape, groups), F.group_norm(x, groups))


def test_the_result_is_new():
    x = randn(2, 3)
    assert fo.norm_reshape(x, "batch").data_ptr() != x.data_ptr()


@pytest.mark.parametrize("strided", [False, True])
def test_gradients(strided):
    def function(x):
        y = fo.norm_reshape(x, "group", 2, strided=strided)
        return fo.norm_unreshape(y.cumsum(0) ** 2, "group", x.shape, 2, strided=strided)

    x = randn(2, 6, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_field_dims_are_views():
    flat, deep = randn(2, 3), randn(2, 3, 1)
    assert fo.add_field_dim(flat).shape == (2, 3, 1)
    assert fo.drop_field_dim(fo.add_field_dim(flat), 2).is_set_to(flat)
    assert fo.add_field_dim(deep) is deep
    assert fo.drop_field_dim(deep, 3) is deep


@pytest.mark.parametrize(
    ("input_dtype", "requested", "expected", "warns"),
    [
        (torch.float16, None, torch.float32, False),
        (torch.float64, None, torch.float64, False),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16, False),
        (torch.float32, torch.float64, torch.float64, False),
        (torch.float32, torch.float16, torch.float32, True),
        (torch.float64, torch.float32, torch.float64, True),
        (torch.bfloat16, torch.float16, torch.float32, True),
    ],
)
def test_partials_dtype(input_dtype, requested, expected, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fo.resolve_partials_dtype(input_dtype, requested) == expected
    assert ["narrower" in str(warning.message) for warning in caught] == [True] * warns


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fo.norm_reshape(x[0], "batch"), ValueError, "rank 2 or more"),
        (lambda x: fo.norm_reshape(x, "group", 4), ValueError, "must divide the 6 channels, got 4"),
        (lambda x: fo.norm_reshape(x, "group"), ValueError, "positive integer"),
        (lambda x: fo.norm_reshape(x, "group", 0), ValueError, "positive integer"),
        (lambda x: fo.norm_reshape(x, "group", 2.0), TypeError, "num_groups takes integers"),
        (lambda x: fo.norm_reshape(x, "layer", 2), ValueError, "None or 1"),
        (lambda x: fo.norm_reshape(x, "rms"), ValueError, "kind must be one of"),
        (lambda x: fo.norm_unreshape(x, "layer", (2, 6)), ValueError, r"must have shape \(6, 2\)"),
        (lambda x: fo.add_field_dim(x[0]), ValueError, "rank 2 or more"),
        (lambda x: fo.drop_field_dim(x.view(2, 3, 2), 2), ValueError, "rank must be"),
        (lambda x: fo.resolve_partials_dtype(torch.int32), TypeError, "input_dtype must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(2, 6))

"""The modules, beside torch's."""

import copy
import doctest
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_fillops as fo

from .helpers import DEVICE, assert_same_bits, randn, runs, tensor

PAIRS = {
    "group": (fo.nn.GroupNorm, nn.GroupNorm, (2, 4), {}),
    "group, plain": (fo.nn.GroupNorm, nn.GroupNorm, (2, 4, 0.1, False), {}),
    "batch": (fo.nn.BatchNorm, nn.BatchNorm2d, (4,), {}),
    "batch, average": (fo.nn.BatchNorm, nn.BatchNorm2d, (4,), dict(momentum=None, affine=False)),
    "batch, untracked": (fo.nn.BatchNorm, nn.BatchNorm2d, (4,), dict(track_running_stats=False)),
    "instance": (fo.nn.InstanceNorm, nn.InstanceNorm2d, (4,), {}),
    "instance, tracked": (fo.nn.InstanceNorm, nn.InstanceNorm2d, (4, 0.1, 0.3, True, True), {}),
}


def scrambled(module):
    with torch.no_grad():
        for value in module.state_dict().values():
            value.copy_(torch.rand(value.shape) + 2)
    return module


@pytest.mark.parametrize("name", PAIRS)
def test_a_module_loads_torchs_state_and_trains_alike(name):
    our_class, torch_class, args, options = PAIRS[name]
    options = dict(options, device=DEVICE, dtype=torch.float64)
    ours, torchs = our_class(*args, **options, act="silu", pad=(1, 2), pad_mode="edge"), torch_class(*args, **options)
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict())
    ours.load_state_dict(scrambled(torchs).state_dict())
    for training in (True, True, False):
        x, prefix = randn(3, 4, 2, 5, dtype=torch.float64), randn(3, 4, 1, 5, dtype=torch.float64, requires_grad=True)
        actual = ours.train(training)(x, prefix)
        expected = F.pad(torch.cat([prefix, F.silu(torchs.train(training)(x))], 2), (1, 2, 0, 0), "replicate")
        (actual.square().sum() + expected.square().sum()).backward()
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(ours.state_dict(), torchs.state_dict())
        torch.testing.assert_close(*([p.grad for p in module.parameters()] for module in (ours, torchs)))
    torchs.load_state_dict(ours.state_dict())
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_bits(twin(x, prefix), actual)
    assert "act='silu', pad=(1, 2), pad_mode='edge'" in repr(ours)


@pytest.mark.parametrize(("torch_class", "options"), [(nn.RMSNorm, {}), (nn.LayerNorm, dict(bias=True, center=True))])
def test_a_channel_norm_loads_torchs_last_dim_norms(torch_class, options):
    ours, torchs, x = (
        fo.nn.ChannelNorm(6, **options, device=DEVICE),
        torch_class(6, 1e-5, device=DEVICE),
        randn(2, 6, 3),
    )
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict())
    ours.load_state_dict(scrambled(torchs).state_dict())
    with runs("channel_norm"):
        torch.testing.assert_close(ours(x), torchs(x.mT).mT)
    assert not fo.nn.ChannelNorm(6, affine=False, bias=True).state_dict()


def test_a_state_dict_from_before_the_count_of_batches_loads():
    state = dict(scrambled(nn.BatchNorm1d(4)).state_dict())
    del state["num_batches_tracked"]
    ours = fo.nn.BatchNorm(4)
    ours.load_state_dict(state)
    assert torch.equal(ours.running_var, state["running_var"])


def test_a_refused_input_is_not_counted():
    norm = fo.nn.BatchNorm(4, device=DEVICE)
    with pytest.raises(ValueError, match="must have shape"):
        norm(randn(2, 5))
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize("epilogue", [dict(act="relu"), dict(pad=(1, 1))], ids=["act", "pad"])
def test_a_conversion_to_sync_batch_norm_that_would_lose_the_epilogue_is_refused(epilogue):
    model = nn.Sequential(fo.nn.BatchNorm(4, **epilogue))
    with pytest.raises(ValueError, match="SyncBatchNorm has no epilogue"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert [type(module) for module in model.modules()] == [nn.Sequential, fo.nn.BatchNorm]
    assert list(model[0].children()) == []


def test_a_batch_norm_without_an_epilogue_converts():
    plain = fo.nn.BatchNorm(4)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(plain)
    assert (type(converted), converted.weight is plain.weight) == (nn.SyncBatchNorm, True)


def test_an_unbatched_instance_norm():
    x, ours = randn(4, 4, 5), fo.nn.InstanceNorm(4, spatial_dims=2)
    torch.testing.assert_close(ours(x), nn.InstanceNorm2d(4)(x))
    torch.testing.assert_close(ours(x, x[:, :1]), torch.cat([x[:, :1], nn.InstanceNorm2d(4)(x)], 1))
    torch.testing.assert_close(fo.nn.InstanceNorm(4)(x), nn.InstanceNorm1d(4)(x))
    with pytest.raises(ValueError, match="3 or 4 dims"):
        ours(x[0])
    with pytest.warns(UserWarning, match="num_features is 4"):
        ours(x[:3])


def test_the_options_of_a_group_norm():
    x, norm = randn(2, 6, 2, 3), fo.nn.GroupNorm(2, 6, bias=False, strided=True, per_frame=True, device=DEVICE)
    scrambled(norm).reset_parameters()
    assert list(norm.state_dict()) == ["weight"]
    variance, mean = torch.var_mean(x[:, 1::2, 1], (1, 2), correction=0, keepdim=True)
    torch.testing.assert_close(norm(x)[:, 1::2, 1], (x[:, 1::2, 1] - mean) / (variance + 1e-5).sqrt())


def test_a_pad_module_with_each_kind_of_value():
    x = tensor([1.0, 2])
    assert fo.nn.Pad((1, 0), value=7)(x).tolist() == [7, 1, 2]
    fixed, trained = (
        fo.nn.Pad([0, 1], value=torch.tensor(3.0)),
        fo.nn.Pad((2, 1), value=nn.Parameter(torch.tensor(3.0))),
    )
    assert (fixed.to(DEVICE)(x).tolist(), fixed.state_dict(), fixed.double().value.dtype) == (
        [1, 2, 3],
        {},
        torch.float64,
    )
    trained.to(DEVICE)(x).sum().backward()
    assert [p.grad.item() for p in trained.parameters()] == [3]


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("two widths", lambda: fo.nn.Pad((1, 2, 3))),
        ("mode must be one of", lambda: fo.nn.BatchNorm(4, pad=(1, 1), pad_mode="zeros")),
        ("act must be", lambda: fo.nn.ChannelNorm(4, act="swish")),
        ("divisible", lambda: fo.nn.GroupNorm(4, 6)),
        ("num_groups must be a positive", lambda: fo.nn.GroupNorm(0, 6)),
        ("spatial_dims must be", lambda: fo.nn.InstanceNorm(4, spatial_dims=0)),
    ],
)
def test_bad_arguments_raise_when_the_module_is_made(message, make):
    with pytest.raises(ValueError, match=message):
        make()


def test_docstring_examples():
    assert doctest.testmod(fo.nn) == (0, 8)


@pytest.mark.parametrize("name", ["group", "batch", "instance"])
def test_a_module_takes_the_steps_and_trains_its_act_arg(name):
    our_class, torch_class, args, _ = PAIRS[name]
    slopes, x = nn.Parameter(randn(4)), randn(3, 4, 2, 6)
    ours, torchs = our_class(*args, device=DEVICE, act="leaky_relu", act_arg=slopes), torch_class(*args, device=DEVICE)
    added, scale, shift, residual = randn(3, 4), randn(3, 4, 1, 6), randn(4), randn(3, 4, 2, 6)
    actual = ours(x, input_bias=added, scale=scale, shift=shift, residual=residual)
    expected = F.prelu(torchs(x + added[..., None, None]) * scale + shift[:, None, None] + residual, slopes)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), slopes) for y in (actual, expected)))
    assert ours.state_dict().keys() - torchs.state_dict().keys() == {"act_arg"}
    assert "act='leaky_relu', act_arg=[4]" in repr(ours)


def test_an_act_arg_that_is_no_parameter_stays_out_of_the_state():
    x = tensor([[[-4.0, 4.0]]], torch.float64)
    for act_arg in (0.5, torch.tensor([0.5])):
        module = fo.nn.ChannelNorm(1, 0, False, act="leaky_relu", act_arg=act_arg).to(DEVICE, torch.float64)
        assert (module(x).tolist(), module.state_dict()) == ([[[-0.5, 1]]], {})
    with pytest.raises(ValueError, match="act_arg is only for"):
        fo.nn.GroupNorm(1, 1, act="silu", act_arg=0.5)


def test_an_unbatched_instance_norm_takes_unbatched_steps():
    x, shift, residual = randn(4, 6), randn(4), randn(4, 6)
    actual = fo.nn.InstanceNorm(4, spatial_dims=1)(x, scale=residual[:, :1], shift=shift, residual=residual)
    torch.testing.assert_close(actual, nn.InstanceNorm1d(4)(x) * residual[:, :1] + shift[:, None] + residual)

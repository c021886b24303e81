"""torch's own OpInfo samples and error inputs, run through the functions that stand in for its operators."""

import pytest
import torch
from torch.utils import _pytree as pytree

import torch_fillops as fo

from .helpers import BACKEND, DEVICE, assert_same_bits, recorded_launches
from .norms.reference import assert_near

OURS = {
    "nn.functional.pad": fo.pad,
    "nn.functional.group_norm": fo.group_norm,
    "nn.functional.instance_norm": fo.instance_norm,
    "nn.functional.batch_norm": fo.batch_norm,
    "fill": lambda input, value: fo.fill_(input.clone(), value),
    "zero_": lambda input: fo.zero_(input.clone()),
    "full": fo.full,
}


def infos_of(name):
    from torch.testing._internal.common_methods_invocations import op_db  # It takes seconds to import.

    infos = [info for info in op_db if info.name == name]
    assert infos
    return infos


def samples_of(name):
    """The interpreter is slow, and the samples are the same in every dtype, so it takes just one."""
    for info in infos_of(name):
        for dtype in sorted(info.supported_dtypes(DEVICE), key=str):
            if BACKEND != "interpreter" or dtype == torch.float64:
                for sample in info.reference_inputs(DEVICE, dtype, requires_grad=dtype == torch.float64):
                    yield info, (sample.input, sample.args, sample.kwargs)


def outcome(function, sample, convert=torch.clone):
    """The result, the arguments as the call has left them, and the gradients of those that require one."""
    input, args, options = copies = pytree.tree_map_only(
        torch.Tensor, lambda tensor: convert(tensor.detach()).requires_grad_(tensor.requires_grad), sample
    )
    result = function(input, *args, **options)
    tensors = [leaf for leaf in pytree.tree_leaves(copies) if isinstance(leaf, torch.Tensor)]
    leaves, gradients = [tensor for tensor in tensors if tensor.requires_grad], ()
    if leaves and result.requires_grad:
        grad = (torch.arange(result.numel(), device=result.device) % 7).view(result.shape).to(result.dtype)
        gradients = torch.autograd.grad(result, leaves, grad, materialize_grads=True)
    return [tensor.detach() for tensor in (result, *tensors, *gradients)]


def in_float64(tensor):
    return tensor.to(torch.float64, copy=True)


@pytest.mark.parametrize("name", OURS)
def test_every_sample_gives_torchs_result(name):
    count, is_norm = 0, name.endswith("_norm")
    with recorded_launches() as launches:
        for count, (info, sample) in enumerate(samples_of(name), 1):
            actual, expected = (
                outcome(OURS[name], sample),
                outcome(info, sample, in_float64 if is_norm else torch.clone),
            )
            for ours, torchs in zip(actual, expected, strict=True):
                if is_norm:
                    assert ours.dtype == sample[0].dtype, count
                    assert_near(ours, torchs, roundings=4096 if ours.dtype == torch.float64 else 2)
                else:
                    assert_same_bits(ours, torchs)
    assert count > 0
    assert launches or BACKEND == "torch"


def test_every_error_input_raises_the_same_kind_of_error():
    infos = [info for name in OURS for info in infos_of(name) if info.error_inputs_func]
    errors = [(info.name, error) for info in infos for error in info.error_inputs(DEVICE)]
    assert errors
    for name, error in errors:
        if name.endswith("group_norm") and 0 in error.sample_input.input.shape:  # torch took these before 2.14.
            continue
        with pytest.raises(error.error_type):
            OURS[name](error.sample_input.input, *error.sample_input.args, **error.sample_input.kwargs)

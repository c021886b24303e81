"""The private names of Triton still mean what we rely on."""

import contextlib
import traceback
from unittest import mock

import pytest
import torch

import torch_fillops as fo
from torch_fillops._norms import activations
from torch_fillops.kernels.common import internals

from ..helpers import BACKEND, DEVICE, python_calls, randn, recorded_launches
from ..sources import every_kernel, patched


@pytest.mark.skipif(BACKEND != "interpreter", reason="needs the interpreter")
def test_the_interpreter_keeps_its_options():
    from triton.runtime.interpreter import interpreter_builder

    with internals.quick_interpreter():
        assert not interpreter_builder.options.sanitize_overflow
    assert interpreter_builder.options.sanitize_overflow


@pytest.mark.skipif(BACKEND != "interpreter", reason="needs the interpreter")
def test_the_interpreter_patches_the_language_once_for_ours_and_once_for_each_of_its_modules(monkeypatch):
    from triton.runtime import interpreter

    patch, modules = interpreter._patch_lang, []
    monkeypatch.setattr(
        interpreter, "_patch_lang", lambda function: modules.append(function.__module__) or patch(function)
    )
    assert fo.channel_norm(torch.ones(2, 3), eps=0).tolist() == [[1] * 3] * 2
    assert 1 < len(modules) == len(set(modules))


@pytest.mark.kernels
@pytest.mark.parametrize("backward", [False, True])
def test_the_kernels_refuse_an_activation_that_they_lack(backward):
    x = torch.ones(2, 3, device=DEVICE)
    options = ("channel_rms", None, False, 0.1, "new", [], "constant", x.dtype)
    op, args = torch.ops.fillops._norm, (x, *[None] * 6, *options, False)
    if backward:
        op, args = torch.ops.fillops._norm_backward, (x, None, *args[:-1], 0, True, False)
    with patched(activations, ACTIVATIONS={"new": None}), pytest.raises(Exception) as raised:  # noqa: PT011
        op(*args)
    assert "unknown activation" in "".join(traceback.format_exception(raised.value))


@contextlib.contextmanager
def unknown_triton():
    """As with a release that we have not tested, with no kernel loaded yet."""
    from torch_fillops.kernels.common import launch

    with mock.patch.object(internals, "DIRECT_TRITON", ()), patched(launch, _on_gpus={}):
        yield


@pytest.mark.gpu
def test_the_public_launcher_runs_every_kernel():
    """It serves the Triton releases and backends where the direct one has not run."""

    def everything():
        x = torch.arange(12000.0, device=DEVICE).half().view(2, 10, 600).requires_grad_()
        y = fo.pad(x, (1, 1), "reflect")
        results = [y, *torch.autograd.grad(y.sum(), x), fo.pad(x.mT, (1, 1)), fo.full((9,), 2, device=DEVICE)]
        regions = torch.arange(9000, device=DEVICE).view(-1, 2)
        results.append(fo.zero_regions_(torch.ones(9000, device=DEVICE), regions))
        value = torch.ones((), device=DEVICE, requires_grad=True)
        results += [fo.pad(x[..., :9], (1, 1)), y := fo.pad_packed(x[0], [0, 3, 7], 5, value=value)]
        results += [*torch.autograd.grad(y.sum(), value), torch.ops.fillops._fused_add(x.detach(), x[0, :, 0].detach())]
        for norm in (lambda x: fo.group_norm(x, 2), fo.channel_norm, lambda x: fo.group_norm(x.repeat(1, 1, 400), 1)):
            results += [y := norm(x), *torch.autograd.grad(y.square().sum(), x)]
        return results + fo.fill_many_([torch.ones(3, device=DEVICE)])

    with recorded_launches() as seen:
        direct = everything()
    with unknown_triton(), python_calls("_public") as public:
        assert all(map(torch.equal, direct, everything()))
    assert len(public) == len(seen)
    assert {launch.kernel.__name__ for launch in seen} == every_kernel()


@pytest.mark.gpu
def test_tritons_launch_hook_sees_our_kernels():
    from triton import knobs

    names = []
    hook = lambda metadata: names.append(metadata.get()["name"])  # noqa: E731
    knobs.runtime.launch_enter_hook.add(hook)
    try:
        fo.zero_(randn(3))
    finally:
        knobs.runtime.launch_enter_hook.remove(hook)
    assert names == ["fill_kernel"]

"""The private names of Triton still mean what we rely on."""

import traceback

import pytest
import torch

import torch_fillops as fo
from torch_fillops._norms import activations

from ..helpers import BACKEND, DEVICE
from ..sources import patched

internals = pytest.importorskip("torch_fillops.kernels.common.internals")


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
    with patched(activations, ACTIVATIONS={"new": activations.ACTIVATIONS["relu"]}), pytest.raises(Exception) as raised:  # noqa: PT011
        op(*args)
    assert "unknown activation" in "".join(traceback.format_exception(raised.value))

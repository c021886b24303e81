"""Errors against float64, beside those of torch's own operators in the same dtype."""

import contextlib

import pytest
import torch

from ..helpers import BACKEND, DEVICE, channels_last
from .reference import Call, exact, in_chunks, normal, with_gradients
from .steps import by_name

# On a GPU, statistics that one program takes whole and ones that are split. The interpreter is told to split.
SHAPES = (
    {"whole": (8, 96, 12, 12), "split": (2, 96, 368, 368)}
    if DEVICE == "cuda"
    else dict.fromkeys(("whole", "split"), (2, 24, 8, 8))
)
INPUTS = {
    "fp16": (torch.float16, 0.5),
    "bf16": (torch.bfloat16, 0.5),
    "fp32": (torch.float32, 0.5),
    "far": (torch.float32, 1e4),
}
CALLS = [
    Call("group", 4),
    Call("group", 4, "silu"),
    Call("instance", act="gelu"),
    Call("batch"),
    Call("layer"),
    Call("rms"),
]


def errors(actual, expected):
    """The largest, and the root mean square."""
    error = actual.double() - expected
    return float(error.abs().max()), float(error.square().mean().sqrt())


@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("input", INPUTS)
@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call.kind}-{call.act}")
def test_the_error_is_at_most_twice_torchs(call, input, size):
    (dtype, mean), shape = INPUTS[input], SHAPES[size]
    x, grad = normal(shape, dtype, mean), normal(shape, dtype, 0)
    affine = [normal(shape[1:2], dtype), normal(shape[1:2], dtype)]
    expected, torchs = exact(call.torchs, [x, *affine], grad), with_gradients(call.torchs, [x, *affine], grad)
    forced = size == "split" and DEVICE != "cuda" and call.kind not in ("layer", "rms")
    for layout in (torch.Tensor.contiguous, channels_last):
        with in_chunks(merged_once=True) if forced else contextlib.nullcontext():
            ours = with_gradients(call.ours, [layout(x), *affine], layout(grad))
        for name, a, b, e in zip(("result", "input", "weight", "bias"), ours, torchs, expected, strict=True):
            for our_error, torch_error in zip(errors(a, e), errors(b, e), strict=True):
                assert our_error <= 2 * torch_error, (name, layout.__name__)


STEPS = {
    "U-Net": (Call("group", 4, "silu"), ("weight", "bias", "input_bias", "scale", "shift")),
    "ResNet": (Call("batch", act="relu"), ("weight", "bias", "input_bias", "residual")),
    "codec": (Call("none", act="snake", pad=(2, 1), mode="reflect"), ("input_bias", "act_arg")),
    "channels": (Call("layer", act="mish"), ("weight", "bias", "scale", "shift", "residual")),
    **{
        act: (Call("none", act=act), ("input_bias", "scale", "residual"))
        for act in ("elu", "gelu_tanh", "hardswish", "tanh")
    },
}


@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_the_error_of_fused_steps_is_at_most_that_of_separate_ones(name, dtype, size):
    """In fp32 both round equally often, so the errors differ by chance: most in a sum, which has few samples."""
    (call, names), shape = STEPS[name], SHAPES[size]
    shapes = {"input_bias": shape[:2], "scale": shape[:2], "residual": shape}
    operands = {"x": normal(shape, dtype)} | {name: normal(shapes.get(name, shape[1:2]), dtype) for name in names}
    operands |= {"act_arg": operands["act_arg"].abs() + 0.5} if "act_arg" in names else {}
    (ours, tensors), (torchs, _) = by_name(call.ours, operands), by_name(call.torchs, operands)
    grad = torch.randn_like(torchs(*tensors))
    with (
        in_chunks(merged_once=True)
        if size == "split" and DEVICE != "cuda" and name != "channels"
        else contextlib.nullcontext()
    ):
        actual = with_gradients(ours, tensors, grad)
    found = zip(actual, with_gradients(torchs, tensors, grad), exact(torchs, tensors, grad), strict=True)
    for which, (a, b, expected) in zip(("result", *operands), found, strict=True):
        slack = 1 if dtype.itemsize == 2 else 1.25 if a.dim() > 2 else 2
        if BACKEND == "torch" and dtype.itemsize == 4:  # The fallback also rounds each step of the norm.
            slack *= 2
        assert errors(a, expected)[1] <= slack * errors(b, expected)[1], which


@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call.kind}-{call.act}")
def test_an_fp64_result_of_fp32_operands_has_the_accuracy_of_fp64(call):
    x = normal(SHAPES["whole"], torch.float32)
    operands = [x, normal(x.shape[1:2], x.dtype), normal(x.shape[1:2], x.dtype)]
    expected = call.torchs(*(tensor.double() for tensor in operands))
    torch.testing.assert_close(call.ours(*operands, out_dtype=torch.float64), expected, rtol=1e-11, atol=1e-11)

"""Against float64, a norm's error is at most twice that of torch's contiguous kernel in the same dtype."""

import contextlib

import pytest
import torch

from ..helpers import DEVICE, channels_last
from .reference import Call, exact, in_chunks, normal, with_gradients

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

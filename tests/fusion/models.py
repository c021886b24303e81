"""Optimized models made of one function, and their comparison with stock."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_fillops as fo
from torch_fillops._core.cache import clear_caches
from torch_fillops._fusion import sizes

from ..helpers import BACKEND, DEVICE, recorded_launches

TOLERANCE = 1e-6 if DEVICE == "cuda" else 1e-9
"""For float64. On a GPU, torch's hardswish has a constant of fp32."""

GPU_SIZES = dict(
    LEAST_BYTES=2**21,
    BYTES_FOR_EACH_MODULE=3 * 2**14,
    LEAST_CHANNELS=5,
    LEAST_CHECKPOINTED_BYTES=2**24,
    LEAST_COPY_BYTES=2**25,
    LEAST_FILTER_BYTES=2**23,
    LEAST_POSITIONS=2**14,
    LEAST_RECOMPUTED_BYTES=2**23,
    LEAST_SAVED_PRODUCTS=2**36,
    LEAST_STRIP_BYTES=2**26,
)


@contextlib.contextmanager
def with_sizes(**values):
    clear_caches()
    with mock.patch.multiple(sizes, **values):
        yield
    clear_caches()


def fusing_at_any_size():
    """A GPU then decides as the interpreter does."""
    return with_sizes(**dict.fromkeys(GPU_SIZES, 0)) if BACKEND == "triton" else contextlib.nullcontext()


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def program(function, **options):
    fo.optimize(model := Program(function), **options)
    return model


def optimized(model, **options):
    fo.optimize(ours := copy.deepcopy(model), **options)
    return ours


def doubles(*shape, **options):
    """In float64, nothing but a mistake makes a difference."""
    return torch.randn(shape, device=DEVICE, dtype=torch.float64, **options)


def in_preferred_layout(images):
    """The layout that a convolution takes as it is. On a GPU, that of fp64 is contiguous."""
    return images.to(memory_format=torch.contiguous_format if DEVICE == "cuda" else torch.channels_last)


def in_checkpoint(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


def under_a_hook(function):
    def run(*args):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            return function(*args)

    return run


def assert_as_stock(actual, expected, tolerance=TOLERANCE):
    """Plain tensors with stock's elements, dtypes and strides."""
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=True, equal_nan=True)
    assert list(map(type, tree_leaves(actual))) == list(map(type, tree_leaves(expected)))


def check(function, *inputs, tolerance=TOLERANCE, **options):
    """Compare a function with its optimized form: by its rules, while they are recorded, and from their replays.

    It gives the explanation, after making sure that kernels ran for what that counts.
    """
    model, expected = program(function, **options), function(*copy.deepcopy(inputs))
    with recorded_launches() as launches:
        report = fo.explain(model, *copy.deepcopy(inputs))
    assert_as_stock(report.result, expected, tolerance)
    assert len(launches) >= sum(
        count for kind, count in report.fused.items() if kind.endswith(("norm", "epilogue", "pad"))
    )
    for _ in range(3):
        assert_as_stock(model(*copy.deepcopy(inputs)), expected, tolerance)
    return report

"""Private ways to allocate and compare tensors, and to find the stream, in less host time than the public ones."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

_current_gpu: Any = getattr(_C, "_cuda_getDevice", None)  # A CPU build of torch lacks it.
_empty_on_cpu, _empty_on_current_gpu = _C._dynamo.guards._empty_strided_cpu, _C._dynamo.guards._empty_strided_cuda

is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
"""``torch.are_deterministic_algorithms_enabled`` without its Python frame."""


builtin_pad = _C._nn.pad
"""What ``F.pad`` calls, and so what Dynamo records."""


def negated_view(tensor: Tensor) -> Tensor:
    """The counterpart of ``Tensor.conj`` for the negative bit."""
    return torch._neg_view(tensor)


def empty_on(device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A dense tensor for the kernels to write, on a GPU or else on the CPU, which is -1.

    It is ``torch.empty_strided`` as Inductor calls it: quicker, and not filled in deterministic mode.
    """
    if device < 0:
        return _empty_on_cpu(tuple(shape), strides, dtype)
    if device == _current_gpu():
        return _empty_on_current_gpu(tuple(shape), strides, dtype)  # It refuses a torch.Size.
    with torch.cuda.device(device):
        return empty_on(device, shape, strides, dtype)


def allocator(
    device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """``empty_on`` with these arguments. Where there is only one GPU, no Python runs in it."""
    if device >= 0 and torch.cuda.device_count() == 1:
        return functools.partial(_empty_on_current_gpu, tuple(shape), strides, dtype)
    return functools.partial(empty_on, device, shape, strides, dtype)


def empty_quantized(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor with the scale and zero point of ``like``. ``new_empty`` loses them."""
    return torch._empty_affine_quantized(
        shape, scale=like.q_scale(), zero_point=like.q_zero_point(), dtype=like.dtype, device=like.device
    )


def stream_readers() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The current GPU, and the handle of a GPU's current stream. The public forms cost as much as a launch."""
    return _current_gpu, _C._cuda_getCurrentRawStream


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test, in one C++ call, that as many arguments have these types, flags, dtypes, devices, sizes and strides.

    It holds no tensor. It also fails where the thread has since entered or left autocast or inference mode.
    """
    firsts: dict[int, int] = {}
    origins = [firsts.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)]
    # torch's guard fails on a tensor that comes twice, so repeats are compared with their origins instead.
    is_first = [origin == place for place, origin in enumerate(origins)]
    repeats = [(place, origin) for place, origin in enumerate(origins) if origin != place]
    distinct = itertools.compress(tensors, is_first)
    check = _C._dynamo.guards.TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if not repeats:
        return check
    return lambda *given: check(*itertools.compress(given, is_first)) and all(given[a] is given[b] for a, b in repeats)

"""Which path a tensor takes: the Triton kernels on a GPU, the same kernels under the interpreter, or plain PyTorch."""

import importlib.util
from typing import Any, Literal

import torch
from torch import Tensor

from ._arguments import check_tensor

HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON:
    from .kernels.launch import INTERPRETING
else:
    INTERPRETING = False

CACHE_SIZE = 4096
"""Entries in each cache of layouts, launches and values."""

_ON_GPU = HAS_TRITON and not INTERPRETING
_PARAMETER, _STRIDED = torch.nn.Parameter, torch.strided


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda if _ON_GPU else INTERPRETING and tensor.is_cpu


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for its device. In torch 2.11, Dynamo cannot trace the question of which have it."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    return (device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)


def is_ordinary(tensor: Any, with_gradient: bool = False) -> bool:
    """Whether this is a tensor for the kernels that needs nothing from the dispatcher: no subclass, gradient or flag.

    A trip through the dispatcher costs as much host time as all of ``Tensor.fill_``. So the wrappers launch directly
    where this holds and the thread is plain. They keep the version counter and every check. A caller that records the
    gradient itself can take a tensor ``with_gradient``.
    """
    return (
        (type(tensor) is Tensor or type(tensor) is _PARAMETER)
        and (tensor.is_cuda if _ON_GPU else uses_kernels(tensor))
        and tensor.layout is _STRIDED
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and (with_gradient or not (tensor.requires_grad and torch.is_grad_enabled()))
    )


def backend(input: Tensor) -> Literal["triton", "interpreter", "torch"]:
    """What runs the operations on ``input``.

    ``"triton"`` for a GPU tensor, and ``"interpreter"`` for a CPU tensor if ``TRITON_INTERPRET=1`` was set before
    Triton was imported. Everything else takes the plain PyTorch path, ``"torch"``.

    >>> backend(torch.empty(3, device="meta"))
    'torch'
    """
    check_tensor(input)
    if not uses_kernels(input):
        return "torch"
    return "interpreter" if INTERPRETING else "triton"

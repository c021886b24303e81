"""Which path a tensor takes: the Triton kernels on a GPU, the same kernels under the interpreter, or plain PyTorch."""

import importlib.util
from typing import Literal

import torch
from torch import Tensor

from .arguments import check_tensor

HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON:
    from ..kernels.common.launch import INTERPRETING
else:
    INTERPRETING = False


ON_GPU = HAS_TRITON and not INTERPRETING


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda if ON_GPU else INTERPRETING and tensor.is_cpu


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for its device. In torch 2.11, Dynamo cannot trace the question of which have it."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    return (device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)


def backend(input: Tensor) -> Literal["triton", "interpreter", "torch"]:
    """What runs the operations on ``input``.

    ``"triton"`` for a GPU tensor, and ``"interpreter"`` for a CPU tensor if ``TRITON_INTERPRET=1`` was set before
    Triton was imported. Everything else takes the fallback in plain PyTorch, ``"torch"``.

    >>> backend(torch.empty(3, device="meta"))
    'torch'
    """
    check_tensor(input)
    if not uses_kernels(input):
        return "torch"
    return "interpreter" if INTERPRETING else "triton"

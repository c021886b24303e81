"""Which path a tensor takes: the Triton kernels on a GPU, the same kernels under the interpreter, or plain PyTorch."""

import importlib.util
from typing import Literal

from torch import Tensor

HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON:
    from .kernels.launch import INTERPRETING
else:
    INTERPRETING = False

CACHE_SIZE = 4096
"""Entries in each cache of layouts, launches and values."""


def uses_kernels(tensor: Tensor) -> bool:
    if INTERPRETING:
        # Only a foreign buffer can put elements off their natural alignment, which the kernels rely on.
        return tensor.is_cpu and tensor.data_ptr() % tensor.itemsize == 0
    return HAS_TRITON and tensor.is_cuda


def backend(input: Tensor) -> Literal["triton", "interpreter", "torch"]:
    """What runs the operations on ``input``.

    ``"triton"`` for a GPU tensor, and ``"interpreter"`` for a CPU tensor if ``TRITON_INTERPRET=1`` was set before
    Triton was imported. Everything else takes the plain PyTorch path, ``"torch"``.

    >>> backend(torch.empty(3, device="meta"))
    'torch'
    """
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    if INTERPRETING:
        return "interpreter" if input.is_cpu else "torch"
    return "triton" if uses_kernels(input) else "torch"

"""Sums that backward passes share."""

import functools

import torch
from torch import Tensor


class ValueGradient:
    """Sums the gradients of filled cells into one that is shaped, typed and placed like the value."""

    def __init__(self, value: Tensor) -> None:
        self.shape, self.dtype, self.device = value.shape, value.dtype, value.device

    def __call__(self, *parts: Tensor) -> Tensor:
        sums = [(part.float() if part.itemsize == 1 else part).sum(dtype=accumulation_dtype(part)) for part in parts]
        total = functools.reduce(torch.add, sums)
        total = total.real if total.is_complex() and not self.dtype.is_complex else total
        return total.to(self.device, self.dtype).reshape(self.shape)


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of sums over the tensor: its own, and at least fp32."""
    if tensor.is_complex():
        return torch.promote_types(tensor.dtype, torch.complex64)
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32

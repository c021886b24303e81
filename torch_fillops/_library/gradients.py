"""What the gradients of ``Linear`` operators share."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class TensorMeta(NamedTuple):
    """What a backward pass knows of an input, which it does not keep alive."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def zeros(self) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


def value_gradient(value: object, filled: Callable[[], Iterable[Tensor]]) -> list[Tensor | None]:
    """The gradient of a fill value, which is the sum of all that ``filled()`` lists. A number has no entry at all."""
    if not isinstance(value, TensorMeta):
        return []
    if not value.requires_grad:
        return [None]
    total = functools.reduce(torch.add, map(wide_sum, filled()))
    total = total.real if total.is_complex() and not value.dtype.is_complex else total
    return [total.to(value.device, value.dtype).reshape(value.shape)]


def wide_sum(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.itemsize == 1 else tensor).sum(dtype=accumulation_dtype(tensor))


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of sums over the tensor: its own, and at least fp32."""
    if tensor.is_complex():
        return torch.promote_types(tensor.dtype, torch.complex64)
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32

"""The identity of each reduction, in each dtype."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.arguments import Number, Scalar
from .._core.cache import cached
from .._core.values import value_dtype

REDUCTIONS = ("sum", "prod", "max", "min")


def check_reduction(reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, got {reduction!r}")


def identities(tensors: Sequence[Tensor], reduction: str) -> list[Scalar]:
    check_reduction(reduction)
    if reduction in ("sum", "prod"):
        return [int(reduction == "prod")] * len(tensors)
    return [_extremes(value_dtype(t))[reduction == "min"] for t in tensors]


@cached()
def _extremes(dtype: torch.dtype) -> tuple[Number, Number]:
    if dtype.is_complex:
        raise TypeError(f"reduction 'max' or 'min' needs tensors whose values are ordered, got {dtype}")
    if dtype == torch.bool:
        return False, True
    if not dtype.is_floating_point:
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if dtype.itemsize > 1 or dtype == torch.float8_e5m2:
        return -math.inf, math.inf
    return torch.finfo(dtype).min, torch.finfo(dtype).max

"""The operators under ``torch.vmap``: one call where only the data is batched, and else a call for each sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .declaration import Batching, Kernel, Operator, Role

_Dims = int | list[int | None] | None
"""The dim of an argument that holds the samples, or that of each of its items. None where it is not batched."""


def batching_rule(operator: Operator, batching: Batching | None) -> Kernel:
    """The function that ``torch.library.register_vmap`` takes."""
    op, data_at = operator.op, operator.places_of(Role.DATA, Role.WRITTEN)

    def rule(info: Any, in_dims: Sequence[_Dims], *given: object, **options: object) -> tuple[object, int | None]:
        args, size = operator.complete(given), info.batch_size
        dims = [*in_dims, *[None] * (len(args) - len(in_dims))]
        only_data = not any(any(_batched(dim)) for at, dim in enumerate(dims) if at not in data_at)
        if operator.in_place and not only_data and not all(_batched(dims[0])):
            raise RuntimeError(f"vmap: {op} cannot write batched values or indices into a tensor that is not batched")
        if only_data and batching is not None:
            moved = [
                _each(arg, dim, lambda tensor, dim: _with_samples_at(tensor, dim, batching.dim, size))
                if at in data_at
                else arg
                for at, (arg, dim) in enumerate(zip(args, dims, strict=True))
            ]
            if (adjusted := moved if batching.adjust is None else batching.adjust(*moved)) is not None:
                return op(*adjusted, **options), None if operator.in_place else batching.result_dim

        def sample(number: int) -> list[object]:
            def select(tensor: Tensor, dim: int | None) -> Tensor:
                return tensor if dim is None else tensor.select(dim, number)

            return [_each(arg, dim, select) for arg, dim in zip(args, dims, strict=True)]

        if not size and not operator.in_place:
            raise RuntimeError(f"vmap: {op} needs at least one sample where its value or its offsets are batched")
        results = [op(*sample(number), **options) for number in range(size)]
        return (None, None) if operator.in_place else (torch.stack(results), 0)

    return rule


def _batched(dims: _Dims) -> list[bool]:
    return [dim is not None for dim in (dims if isinstance(dims, list) else [dims])]


def _each(arg: object, dims: _Dims, function: Callable[[Tensor, int | None], Tensor]) -> object:
    if not isinstance(dims, list):
        return function(arg, dims) if isinstance(arg, Tensor) else arg
    return [_each(item, dim, function) for item, dim in zip(arg, dims, strict=True)] if isinstance(arg, list) else arg


def _with_samples_at(tensor: Tensor, dim: int | None, place: int, size: int) -> Tensor:
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    if place >= tensor.dim():
        raise ValueError(f"vmap: each sample must have at least {place} dims, got {tensor.dim() - 1}")
    return tensor.movedim(dim, place)

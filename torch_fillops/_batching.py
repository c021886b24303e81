"""The operators under ``torch.vmap``: one call where only the data is batched, and else a call for each sample."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._roles import Role, Signature


class Batching(NamedTuple):
    """How an operator takes all samples at once."""

    dim: int
    """The dim of its data that holds the samples."""
    adjust: Callable[..., Sequence[Any] | None] | None = None
    """From its arguments, with the data batched, to those of the one call, or None if there is no such call."""
    result_dim: int = 0


def batching_rule(op: Any, signature: Signature, batching: Batching | None) -> Callable[..., Any]:
    """The function that ``torch.library.register_vmap`` takes."""

    def rule(info: Any, in_dims: Sequence[Any], *given: Any, **options: Any) -> tuple[Any, int | None]:
        args, size = signature.complete(given), info.batch_size
        dims = [*in_dims, *[None] * (len(args) - len(in_dims))]
        only_data = not any(
            any(_batched(d)) for d, role in zip(dims, signature.roles, strict=True) if role != Role.DATA
        )
        if signature.in_place and not only_data and not all(_batched(dims[0])):
            raise RuntimeError(f"vmap: {op} cannot write batched values or indices into a tensor that is not batched")
        if only_data and batching is not None:
            moved: Any = [
                _each(arg, dim, lambda tensor, dim: _with_samples_at(tensor, dim, batching.dim, size))
                if role == Role.DATA
                else arg
                for arg, dim, role in zip(args, dims, signature.roles, strict=True)
            ]
            if batching.adjust is None or (moved := batching.adjust(*moved)) is not None:
                return op(*moved, **options), None if signature.in_place else batching.result_dim

        def sample(number: int) -> list[Any]:
            def select(tensor: Tensor, dim: int | None) -> Tensor:
                return tensor if dim is None else tensor.select(dim, number)

            return [_each(arg, dim, select) for arg, dim in zip(args, dims, strict=True)]

        if not size and not signature.in_place:
            raise RuntimeError(f"vmap: {op} needs at least one sample where its value or its offsets are batched")
        results = [op(*sample(number), **options) for number in range(size)]
        return (None, None) if signature.in_place else (torch.stack(results), 0)

    return rule


def _batched(dims: Any) -> list[bool]:
    return [dim is not None for dim in (dims if isinstance(dims, list) else [dims])]


def _each(arg: Any, dims: Any, function: Callable[[Tensor, int | None], Tensor]) -> Any:
    if isinstance(arg, list) and isinstance(dims, list):
        return [_each(item, dim, function) for item, dim in zip(arg, dims, strict=True)]
    return function(arg, dims) if isinstance(arg, Tensor) else arg


def _with_samples_at(tensor: Tensor, dim: int | None, place: int, size: int) -> Tensor:
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    if place >= tensor.dim():
        raise ValueError(f"vmap: each sample must have at least {place} dims, got {tensor.dim() - 1}")
    return tensor.movedim(dim, place)

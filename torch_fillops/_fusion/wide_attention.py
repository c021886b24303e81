"""Attention with one wide head as matrix products, on some rows of scores at a time.

As in torch's kernel, scores are in fp32 and weights in 16 bits, and the backward pass computes both again.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import handle_torch_function, has_torch_function_unary

_SCORES_FOR_EACH_ELEMENT = 4
"""How many scores are held at a time, for each element of the queries. That bounds the memory."""


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """For three tensors of ``[B, positions, width]``. A mode sees this call whole.

    Without gradients, there may be fewer queries than keys.
    """
    if has_torch_function_unary(queries):
        return handle_torch_function(attend, (queries,), queries, keys, values)
    return _Attend.apply(queries, keys, values)


class _Attend(torch.autograd.Function):
    @staticmethod
    @torch.autocast("cuda", enabled=False)
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys, values)
        result, count, (keys, values) = queries.new_empty(queries.shape), keys.shape[1], _aligned(keys, values)
        for rows in _chunks(queries, count):
            torch.bmm(_weights(queries[:, rows], keys, count).to(values.dtype), values, out=result[:, rows])
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return gradients_of_attention(grad, *ctx.saved_tensors)


@torch.autocast("cuda", enabled=False)
def gradients_of_attention(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """All three are contiguous."""
    of_queries, scale, (keys, values) = queries.new_empty(queries.shape), keys.shape[2] ** -0.5, _aligned(keys, values)
    of_keys, of_values = (keys.new_zeros(keys.shape, dtype=torch.float32) for _ in range(2))
    for rows in _chunks(queries, queries.shape[1]):
        weights = _weights(queries[:, rows], keys, queries.shape[1])
        _product(weights.to(grad.dtype).mT, grad[:, rows], into=of_values)
        of_scores = _product(grad[:, rows], values.mT, scale)
        of_scores = torch.ops.aten._softmax_backward_data(of_scores, weights, -1, torch.float32).to(grad.dtype)
        torch.bmm(of_scores, keys, out=of_queries[:, rows])
        _product(of_scores.mT, queries[:, rows], into=of_keys)
        del weights, of_scores
    of_keys, of_values = (
        queries.new_empty(queries.shape).copy_(each[:, : queries.shape[1]]) for each in (of_keys, of_values)
    )
    return of_queries, of_keys, of_values


def _aligned(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The fast kernels need aligned rows of scores. The keys that are added get no weight."""
    widths = 0, 0, 0, -keys.shape[1] % 8
    return (F.pad(keys, widths), F.pad(values, widths)) if any(widths) else (keys, values)


def _chunks(queries: Tensor, keys: int) -> Iterator[slice]:
    """No chunk has fewer rows than a query has elements, so that the products stay fast."""
    _, positions, width = queries.shape
    count = width * min(max(round(_SCORES_FOR_EACH_ELEMENT * positions / keys), 1), _SCORES_FOR_EACH_ELEMENT)
    return (slice(first, first + count) for first in range(0, positions, count))


def _weights(queries: Tensor, keys: Tensor, positions: int) -> Tensor:
    """Only so many of the keys are real."""
    scores = _product(queries, keys.mT, keys.shape[2] ** -0.5)
    if keys.shape[1] > positions:
        scores[..., positions:].fill_(-math.inf)
    return scores.softmax(-1)


def _product(left: Tensor, right: Tensor, factor: float = 1.0, into: Tensor | None = None) -> Tensor:
    """In fp32: a new tensor, or a term of the one that is given."""
    out = left.new_empty((*left.shape[:2], right.shape[2]), dtype=torch.float32) if into is None else into
    return torch.baddbmm(out, left, right, torch.float32, beta=int(into is not None), alpha=factor, out=out)

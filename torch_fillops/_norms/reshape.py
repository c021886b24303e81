"""``norm_reshape``, its inverse, and the helpers around them."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .._core.arguments import as_int, as_ints, check_tensor
from .._library.declaration import Batching, Declaration, Linear, Role
from .._library.declare import declare
from .._library.dispatch import caller
from .._library.gradients import TensorMeta
from .._pad.gather import gather, gather_route
from ..geometry.dims import Mapping
from ..geometry.integers import contiguous_strides, guard_or_false
from ..geometry.norm import Grouping, norm_mapping, parse_grouping

NORM_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def norm_reshape(input: Tensor, kind: str, num_groups: SupportsIndex | None = None, *, strided: bool = False) -> Tensor:
    """Copy ``[B, C, *F]`` to a contiguous ``[N1, C1, *F]`` in which each index of dim 1 is one statistic of a norm.

    With ``K = C / num_groups``, the result for each ``kind`` is ``[B, C, *F]`` for ``"batch"``,
    ``[K, B * num_groups, *F]`` for ``"group"``, ``[C, B, *F]`` for ``"layer"`` and ``[1, B * C, *F]`` for
    ``"instance"``. A group is ``K`` adjacent channels, or every ``num_groups``-th channel if ``strided``.

    >>> norm_reshape(torch.arange(6).reshape(1, 6), "group", 2)
    tensor([[0, 3],
            [1, 4],
            [2, 5]])
    """
    check_tensor(input)
    groups = None if num_groups is None else as_int(num_groups, "num_groups")
    return _call_reshape(input, kind, groups, strided=strided)


def norm_unreshape(
    input: Tensor,
    kind: str,
    shape: Sequence[SupportsIndex],
    num_groups: SupportsIndex | None = None,
    *,
    strided: bool = False,
) -> Tensor:
    """The inverse of ``norm_reshape``: copy ``[N1, C1, *F]`` to a contiguous tensor of ``shape``, ``[B, C, *F]``.

    >>> norm_unreshape(torch.tensor([[0, 3], [1, 4], [2, 5]]), "group", (1, 6), 2)
    tensor([[0, 1, 2, 3, 4, 5]])
    """
    check_tensor(input)
    sizes, groups = as_ints(shape, "shape"), None if num_groups is None else as_int(num_groups, "num_groups")
    return _call_unreshape(input, kind, sizes, groups, strided=strided)


def add_field_dim(input: Tensor) -> Tensor:
    """View ``[B, C]`` as ``[B, C, 1]``. An input that has field dims is returned as it is.

    >>> add_field_dim(torch.empty(2, 3)).shape
    torch.Size([2, 3, 1])
    """
    check_tensor(input)
    parse_grouping(input.shape, "batch", None, False)
    return input.unsqueeze(2) if input.dim() == 2 else input


def drop_field_dim(input: Tensor, rank: int) -> Tensor:
    """Undo ``add_field_dim`` for activations that had ``rank`` dims.

    >>> drop_field_dim(torch.empty(2, 3, 1), 2).shape
    torch.Size([2, 3])
    """
    check_tensor(input)
    if rank == 2 and input.dim() == 3 and input.shape[2] == 1:
        return input.squeeze(2)
    if rank < 2 or rank != input.dim():
        raise ValueError(f"rank must be that of input, or 2 for [B, C, 1], got {rank} for {tuple(input.shape)}")
    return input


def resolve_partials_dtype(input_dtype: torch.dtype, partials_dtype: torch.dtype | None = None) -> torch.dtype:
    """The dtype of a norm's statistics: fp32 by default, and fp64 for an fp64 input.

    A ``partials_dtype`` that cannot hold every value of ``input_dtype`` is widened until it can, with a warning.

    >>> resolve_partials_dtype(torch.bfloat16)
    torch.float32
    """
    requested = torch.float32 if partials_dtype is None else partials_dtype
    for name, dtype in (("input_dtype", input_dtype), ("partials_dtype", requested)):
        if dtype not in NORM_DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")
    resolved = torch.promote_types(input_dtype, requested)
    if partials_dtype not in (None, resolved):
        warnings.warn(
            f"partials_dtype {requested} is narrower than the input's {input_dtype}: using {resolved}", stacklevel=2
        )
    return resolved


def _mapping(
    source: tuple[int, ...],
    strides: tuple[int, ...],
    kind: str,
    shape: tuple[int, ...] | None,
    num_groups: int | None,
    strided: bool,
) -> Mapping:
    """The reshape of ``source``, or its inverse if there is a ``shape`` to go back to."""
    if shape is None:
        return norm_mapping(parse_grouping(source, kind, num_groups, strided), strides, inverse=False)
    return norm_mapping(_inverse_grouping(source, kind, shape, num_groups, strided), strides, inverse=True)


def _inverse_grouping(
    source: Sequence[int], kind: str, shape: Sequence[int], num_groups: int | None, strided: bool
) -> Grouping:
    grouping = parse_grouping(shape, kind, num_groups, strided)
    expected = grouping.reshaped
    if len(source) != len(expected) or any(guard_or_false(a != b) for a, b in zip(source, expected, strict=True)):
        raise ValueError(f"input must have shape {expected}, the {kind} reshape of {tuple(shape)}, got {tuple(source)}")
    return grouping


def _reshape(
    input: Tensor, kind: str, num_groups: int | None = None, *, strided: bool = False, by: Callable[..., Any] = gather
) -> Any:
    """``by`` is ``gather`` for the result, or ``gather_route`` for the route."""
    return by(input, (_mapping, (input.shape, input.stride(), kind, None, num_groups, strided)))


def _unreshape(
    input: Tensor,
    kind: str,
    shape: Sequence[int],
    num_groups: int | None = None,
    *,
    strided: bool = False,
    by: Callable[..., Any] = gather,
) -> Any:
    return by(input, (_mapping, (input.shape, input.stride(), kind, tuple(shape), num_groups, strided)))


def _reshape_fake(input: Tensor, kind: str, num_groups: int | None = None, *, strided: bool = False) -> Tensor:
    return _empty_contiguous(input, parse_grouping(input.shape, kind, num_groups, strided).reshaped)


def _unreshape_fake(
    input: Tensor, kind: str, shape: Sequence[int], num_groups: int | None = None, *, strided: bool = False
) -> Tensor:
    return _empty_contiguous(input, _inverse_grouping(input.shape, kind, shape, num_groups, strided).shape)


def _reshape_decomposed(input: Tensor, kind: str, num_groups: int | None, *, strided: bool = False) -> Tensor:
    (batch, _, *field), groups, members, _ = grouping = parse_grouping(input.shape, kind, num_groups, strided)
    if groups is not None:
        parts = input.reshape(batch, *((members, groups) if strided else (groups, members)), *field)
        input = parts.movedim(1 if strided else 2, 0)
    return input.clone(memory_format=torch.contiguous_format).reshape(grouping.reshaped)


def _unreshape_decomposed(
    input: Tensor, kind: str, shape: Sequence[int], num_groups: int | None, *, strided: bool = False
) -> Tensor:
    (batch, _, *field), groups, members, _ = parse_grouping(shape, kind, num_groups, strided)
    if groups is not None:
        input = input.reshape(members, batch, groups, *field).movedim(0, 1 if strided else 2)
    return input.clone(memory_format=torch.contiguous_format).reshape(shape)


def _empty_contiguous(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty_strided(shape, contiguous_strides(shape))


def _reshape_gradients(
    grad: Tensor, input: TensorMeta, kind: str, num_groups: int | None, **options: bool
) -> list[Tensor]:
    return [_UNRESHAPE(grad, kind, input.shape, num_groups, **options)]


def _unreshape_gradients(
    grad: Tensor, input: TensorMeta, kind: str, shape: Sequence[int], num_groups: int | None, **options: bool
) -> list[Tensor]:
    return [_RESHAPE(grad, kind, num_groups, **options)]


def _reshape_samples(input: Tensor, kind: str, num_groups: int | None) -> tuple[object, ...]:
    """The samples of a ``vmap`` are one more field dim, the last, so that each result can be viewed in any shape."""
    parse_grouping(input.shape[:-1], kind, num_groups, False)
    return input, kind, num_groups


def _unreshape_samples(input: Tensor, kind: str, shape: Sequence[int], num_groups: int | None) -> tuple[object, ...]:
    _inverse_grouping(input.shape[:-1], kind, shape, num_groups, False)
    return input, kind, [*shape, input.shape[-1]], num_groups


_RESHAPE = declare(
    "norm_reshape(Tensor input, str kind, SymInt? num_groups=None, *, bool strided=False) -> Tensor",
    Declaration(
        roles={"input": Role.DATA},
        kernel=_reshape,
        route=functools.partial(_reshape, by=gather_route),
        fake=_reshape_fake,
        decomposition=_reshape_decomposed,
        derivative=Linear(_reshape_gradients, Batching(-1, _reshape_samples, result_dim=-1)),
    ),
)
_UNRESHAPE = declare(
    "norm_unreshape(Tensor input, str kind, SymInt[] shape, SymInt? num_groups=None, *, bool strided=False) -> Tensor",
    Declaration(
        roles={"input": Role.DATA},
        kernel=_unreshape,
        route=functools.partial(_unreshape, by=gather_route),
        fake=_unreshape_fake,
        decomposition=_unreshape_decomposed,
        derivative=Linear(_unreshape_gradients, Batching(-1, _unreshape_samples, result_dim=-1)),
    ),
)
_call_reshape, _call_unreshape = caller(_RESHAPE), caller(_UNRESHAPE)

"""``norm_partials`` and ``merge_partials``: the statistics of a tensor that is seen in parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from .._compat.autograd import apply_at_this_level
from .._core.arguments import as_float, as_int, check_tensor
from .._core.backend import uses_kernels
from .._core.gate import skips_dispatcher
from .._core.storage import check_storages
from .._library.declaration import Declaration, Kernel, Nonlinear, Role
from .._library.declare import declare
from ..errors import ArgumentError
from ..geometry.integers import guard_or_false
from ..geometry.norm import Matrices
from .call import Norm
from .fallback import moments
from .stats import check_stats, sloped
from .tables import measure


def norm_partials(
    input: Tensor,
    kind: str,
    num_groups: SupportsIndex | None = None,
    *,
    strided: bool = False,
    partials_dtype: torch.dtype | None = None,
) -> Tensor:
    """A ``[3, C1]`` tensor: the count, the mean and the sum of centred squares of each statistic of ``norm_stats``.

    Its dtype is that of ``norm_stats``, but at least fp32. An empty input gives zeros. The result passes gradients.

    >>> norm_partials(torch.tensor([[1.0, 5.0, 10.0, 30.0]]), "group", 2).tolist()
    [[2.0, 2.0], [3.0, 20.0], [8.0, 200.0]]
    """
    check_tensor(input)
    groups = None if num_groups is None else as_int(num_groups, "num_groups")
    if skips_dispatcher((input,)):
        return _partials(_Call(input, kind, groups, strided, partials_dtype))
    return _PARTIALS(input, kind, groups, strided=strided, partials_dtype=partials_dtype)


def merge_partials(
    partials: Tensor | Sequence[Tensor], *, eps: float = 1e-5, unbiased: bool = False
) -> tuple[Tensor, Tensor]:
    """What ``norm_stats`` gives for all the parts together, from their ``norm_partials`` or a ``[P, 3, C1]`` stack.

    >>> parts = torch.tensor([[1.0], [1.0], [5.0], [5.0]]).split([1, 0, 3])
    >>> merge_partials([norm_partials(part, "batch") for part in parts], eps=0)
    (tensor([3.]), tensor([0.5000]))
    """
    eps, stack = as_float(eps, "eps"), _stacked(partials)
    return tuple(row.to(stack.dtype) for row in concluded(combined(stack.double()), eps, unbiased))  # type: ignore[return-value]


def check_partials(
    input: Tensor, kind: str, num_groups: int | None, strided: bool, partials_dtype: torch.dtype | None
) -> tuple[Matrices, torch.dtype]:
    """``check_stats``, with a dtype that can hold the counts."""
    matrices, dtype = check_stats(input, kind, num_groups, strided, partials_dtype)
    return matrices, torch.promote_types(dtype, torch.float32)


def combined(stack: Tensor) -> Tensor:
    """The partials of all the parts along dim 0 together."""
    counts, means, squares = stack[:, 0].detach(), stack[:, 1], stack[:, 2]
    mean = (counts * means).sum(0) / (count := counts.sum(0)).clamp(min=1)
    return torch.stack([count, mean, (squares + counts * (means - mean).square()).sum(0)])


def concluded(partials: Tensor, eps: float, unbiased: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and ``inv_std``. Like those of ``norm_stats``, they are NaN for no elements."""
    count, mean, squares = partials[0].detach(), partials[1], partials[2]
    return mean.where(count > 0, torch.nan), (squares / (count - int(unbiased)).clamp(min=0) + eps).rsqrt()


def partials_of(input: Tensor, matrices: Matrices, dtype: torch.dtype) -> Tensor:
    """From torch's operators, for any kind of norm."""
    if guard_or_false(input.numel() == 0):
        return input.sum().to(dtype).expand(3, matrices.total).clone()
    _, mean, _, variance = moments(input, matrices, dtype)
    return _from_moments(mean.flatten(), variance.flatten(), matrices.elements)


def _from_moments(mean: Tensor, variance: Tensor, count: int) -> Tensor:
    return torch.stack([torch.full_like(mean, count), mean, variance * count])


def _stacked(partials: Tensor | Sequence[Tensor]) -> Tensor:
    if not isinstance(partials, Tensor):
        if not isinstance(partials, Sequence):
            raise TypeError(f"partials must be a tensor or a sequence of tensors, got {type(partials).__name__}")
        for part in partials:
            check_tensor(part, "each of partials")
        if not partials or any(part.shape != partials[0].shape for part in partials):
            raise ArgumentError(f"partials must be one or more of one shape, got {[tuple(p.shape) for p in partials]}")
        partials = torch.stack(list(partials))
    if partials.dim() != 3 or partials.shape[1] != 3:
        raise ArgumentError(f"the stack of partials must have a shape [P, 3, C1], got {tuple(partials.shape)}")
    if partials.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"partials must be float32 or float64, got {partials.dtype}")
    return partials


class _Call(NamedTuple):
    input: Tensor
    kind: str
    num_groups: int | None = None
    strided: bool = False
    partials_dtype: torch.dtype | None = None


def _partials(call: _Call) -> Tensor:
    (input, kind, num_groups, strided, _), (matrices, dtype) = call, check_partials(*call)
    if not (uses_kernels(input) and input.numel()):
        check_storages(input)
        return partials_of(input, matrices, dtype)
    norm = Norm(kind, num_groups, strided, eps=0.0, act=None, pad=(), pad_mode="constant", dtype=dtype)
    mean, *_, variance = measure(norm, 0.0, input, None, None, None)
    return _from_moments(mean, variance, matrices.elements)


def _fake(call: _Call) -> Tensor:
    matrices, dtype = check_partials(*call)
    return call.input.new_empty((3, matrices.total), dtype=dtype)


class _Partials(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, rest: tuple[Kernel, _Call]) -> Tensor:
        below, (_, kind, num_groups, strided, dtype) = rest
        partials = below(input, kind, num_groups, strided=strided, partials_dtype=dtype)
        ctx.grouping = kind, num_groups, strided
        ctx.save_for_backward(input, partials)
        return partials

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        input, (count, mean, _) = ctx.saved_tensors
        return sloped(input, ctx.grouping, mean, 2 * grad[2], grad[1] / count.detach().clamp(min=1)), None


_PARTIALS = declare(
    "norm_partials(Tensor input, str kind, SymInt? num_groups=None, *, bool strided=False, "
    "ScalarType? partials_dtype=None) -> Tensor",
    Declaration(
        roles={"input": Role.DATA},
        parse=_Call,
        kernel=_partials,
        fake=_fake,
        derivative=Nonlinear(
            composed=lambda call: partials_of(call.input, *check_partials(*call)),
            recorded=lambda below, call: apply_at_this_level(_Partials, call.input, (below, call)),
        ),
    ),
)

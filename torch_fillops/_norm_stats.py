"""``norm_stats`` and ``whiten``: the two halves of a norm."""

import functools
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._arguments import as_float, as_int, check_tensor
from ._backend import CACHE_SIZE, is_ordinary, uses_kernels
from ._library import define_composite, define_nonlinear
from ._norm_call import Norm, Operands, check_input, describe, float_bits, stored
from ._norm_forward import Reduction, outputs_of, reduction_of
from ._norm_operators import Normalize, can_run_directly, directly, through_operator
from ._norm_reshape import resolve_partials_dtype
from ._norm_with_torch import check_storages, moments
from ._storage import check_storage, empty_on
from .geometry.norm import Matrices, parse_grouping, parse_matrices
from .geometry.norm_views import norm_index_bits
from .kernels import internals


def norm_stats(
    input: Tensor,
    kind: str,
    num_groups: SupportsIndex | None = None,
    *,
    eps: float = 1e-5,
    strided: bool = False,
    unbiased: bool = False,
    partials_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean and ``1 / sqrt(variance + eps)`` of each statistic of ``[B, C, *F]``.

    There is one for each index of dim 1 of ``norm_reshape(input, kind, num_groups, strided=strided)``, which is never
    built. Both results have the dtype that ``resolve_partials_dtype`` gives, and both pass gradients.

    >>> norm_stats(torch.tensor([[1.0, 5.0, 10.0, 30.0]]), "group", 2, eps=0)
    (tensor([ 3., 20.]), tensor([0.5000, 0.1000]))
    """
    check_tensor(input)
    groups = None if num_groups is None else as_int(num_groups, "num_groups")
    run = _stats if internals.thread_is_plain() and is_ordinary(input) else _STATS
    eps = as_float(eps, "eps")
    return run(input, kind, groups, eps=eps, strided=strided, unbiased=unbiased, partials_dtype=partials_dtype)


def whiten(
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    kind: str,
    num_groups: SupportsIndex | None = None,
    *,
    strided: bool = False,
) -> Tensor:
    """``(input - mean) * inv_std``, for statistics in the order that ``norm_stats`` gives. All three get gradients.

    The result has the shape and dtype of ``input``, and is channels-last if that is.

    >>> whiten(torch.tensor([[1.0, 5.0, 10.0, 30.0]]), torch.tensor([3.0, 20.0]), torch.tensor([0.5, 0.1]), "group", 2)
    tensor([[-1.,  1., -1.,  1.]])
    """
    for name, tensor in (("input", input), ("mean", mean), ("inv_std", inv_std)):
        check_tensor(tensor, name)
    groups = None if num_groups is None else as_int(num_groups, "num_groups")
    run = _whiten if can_run_directly(input, mean, inv_std) else _WHITEN
    return run(input, mean, inv_std, kind, groups, strided=strided)


def _whiten(
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    kind: str,
    num_groups: int | None = None,
    *,
    strided: bool = False,
    shift: Tensor | None = None,
    run: Normalize = directly,
) -> Tensor:
    parse_grouping(input.shape, kind, num_groups, strided)
    norm = Norm(kind, num_groups, strided, None, None, (), "constant", input.dtype)
    return run(Operands(input, None, None, None, mean, inv_std, shift), norm, None)


def check_stats(
    input: Any,
    kind: str,
    num_groups: int | None = None,
    *,
    strided: bool = False,
    partials_dtype: torch.dtype | None = None,
    **_: Any,
) -> tuple[Matrices, torch.dtype]:
    check_input(input)
    parse_grouping(input.shape, kind, num_groups, strided)
    return parse_matrices(input.shape, kind, num_groups, strided), resolve_partials_dtype(input.dtype, partials_dtype)


def _stats(input: Tensor, kind: str, num_groups: int | None = None, **options: Any) -> tuple[Tensor, Tensor]:
    if not (uses_kernels(input) and input.numel()):
        check_storages(input)
        return _stats_with_torch(input, kind, num_groups, **options)
    (address,), key = describe([input])
    if (dtype := options.get("partials_dtype")) is not None:  # Outside the cache, since it may warn.
        dtype = resolve_partials_dtype(input.dtype, dtype)
    flags = (options.get("strided", False), options.get("unbiased", False))
    reduction, total, dtype, reach = _plan(key, kind, num_groups, *flags, dtype)
    check_storage(input, reach)
    device = input.get_device()
    mean, inv_std = empty_on(device, (total,), (1,), dtype), empty_on(device, (total,), (1,), dtype)
    reduction.run_alone(
        device, address, mean.data_ptr(), inv_std.data_ptr(), 0, 0, 0, float_bits(options.get("eps", 1e-5)), 0
    )
    return mean, inv_std


@functools.lru_cache(CACHE_SIZE)
def _plan(
    key: tuple[Any, ...], kind: str, num_groups: int | None, strided: bool, unbiased: bool, dtype: torch.dtype | None
) -> tuple[Reduction, int, torch.dtype, int]:
    (input,) = stored(key)
    matrices, dtype = check_stats(input, kind, num_groups, strided=strided, partials_dtype=dtype)
    outputs, sums = outputs_of(matrices, dtype, int(unbiased)), torch.promote_types(dtype, torch.float32)
    return (
        reduction_of(input, matrices, outputs, sums, norm_index_bits([input], matrices)),
        matrices.total,
        dtype,
        input.reach,
    )


def _stats_with_torch(
    input: Tensor, *args: Any, eps: float = 1e-5, unbiased: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    matrices, dtype = check_stats(input, *args, **options)
    _, mean, _, variance = moments(input, matrices, torch.promote_types(dtype, torch.float32))
    variance = variance + variance / (matrices.cells - 1) if unbiased else variance
    return mean.flatten().to(dtype), (variance + eps).rsqrt().flatten().to(dtype)


def _stats_fake(input: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    matrices, dtype = check_stats(input, *args, **options)
    return input.new_empty(matrices.total, dtype=dtype), input.new_empty(matrices.total, dtype=dtype)


class _Stats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, call: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        below, ctx.args, ctx.options = call
        mean, inv_std = below(input, *ctx.args, **ctx.options)
        ctx.save_for_backward(input, mean, inv_std)
        return mean, inv_std

    @staticmethod
    def backward(ctx: Any, mean_grad: Tensor, inv_std_grad: Tensor) -> tuple[Tensor, None]:
        """Within each statistic the gradient is ``(input - mean) * slope + level``: a whitening."""
        input, mean, inv_std = ctx.saved_tensors
        strided, dtype = ctx.options.get("strided", False), torch.promote_types(mean.dtype, torch.float32)
        count = check_stats(input, *ctx.args)[0].cells
        slope = inv_std_grad.to(dtype) * inv_std.to(dtype) ** 3 / (int(ctx.options.get("unbiased", False)) - count)
        level = mean_grad.to(dtype) / count
        return _whiten(input, mean, slope, *ctx.args, strided=strided, shift=level, run=through_operator), None


def _stats_recorded(below: Callable[..., Any], input: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return internals.apply_at_this_level(_Stats, input, (below, args, options))


_STATS = define_nonlinear(
    "norm_stats(Tensor input, str kind, SymInt? num_groups=None, *, float eps=1e-05, bool strided=False, "
    "bool unbiased=False, ScalarType? partials_dtype=None) -> (Tensor, Tensor)",
    _stats,
    _stats_fake,
    _stats_with_torch,
    _stats_recorded,
)
_WHITEN = define_composite(
    "whiten(Tensor input, Tensor mean, Tensor inv_std, str kind, SymInt? num_groups=None, *, bool strided=False)"
    " -> Tensor",
    functools.partial(_whiten, run=through_operator),
)

"""``norm_stats`` and ``whiten``: the two halves of a norm."""

from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from .._compat.autograd import apply_at_this_level
from .._compat.tensors import empty_on
from .._core.arguments import as_float, as_int, check_tensor
from .._core.backend import uses_kernels
from .._core.gate import skips_dispatcher
from .._core.planning import planned
from .._core.storage import check_storage, check_storages
from .._library.declaration import Composite, Declaration, Kernel, Nonlinear, Role
from .._library.declare import declare
from .._library.dispatch import caller
from ..geometry.norm import Matrices, parse_grouping, parse_matrices
from ..geometry.norm_steps import StepLayouts, arranged
from ..geometry.norm_views import norm_index_bits
from .call import Described, Norm, NormCall, Operands, check_input
from .fallback import moments
from .layouts import Key, describe, float_bits, layouts_in
from .operators import through_operator
from .reduction import Reduction, outputs_of, reduction_of
from .reshape import resolve_partials_dtype
from .routes import norm_route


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
    eps = as_float(eps, "eps")
    if skips_dispatcher((input,)):
        return _stats(_StatsCall(input, kind, groups, eps, strided, unbiased, partials_dtype))
    return _STATS(input, kind, groups, eps=eps, strided=strided, unbiased=unbiased, partials_dtype=partials_dtype)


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
    return _call_whiten(input, mean, inv_std, kind, groups, strided=strided)


class _StatsCall(NamedTuple):
    """The arguments of ``norm_stats``."""

    input: Tensor
    kind: str
    num_groups: int | None = None
    eps: float = 1e-5
    strided: bool = False
    unbiased: bool = False
    partials_dtype: torch.dtype | None = None


class _Plan(NamedTuple):
    reduction: Reduction
    total: int
    dtype: torch.dtype
    reach: int


def _parse_whiten(
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    kind: str,
    num_groups: int | None = None,
    strided: bool = False,
    offset: Tensor | None = None,
) -> NormCall:
    parse_grouping(input.shape, kind, num_groups, strided)
    norm = Norm(kind, num_groups, strided, eps=None, act=None, pad=(), pad_mode="constant", dtype=input.dtype)
    return NormCall(Operands(input, mean=mean, spread=inv_std, offset=offset), norm)


def check_stats(
    input: Described, kind: str, num_groups: int | None, strided: bool, partials_dtype: torch.dtype | None = None
) -> tuple[Matrices, torch.dtype]:
    """Which elements share each statistic, and the dtype of the results."""
    check_input(input)
    parse_grouping(input.shape, kind, num_groups, strided)
    return parse_matrices(input.shape, kind, num_groups, strided), resolve_partials_dtype(input.dtype, partials_dtype)


def _stats(call: _StatsCall) -> tuple[Tensor, Tensor]:
    if not (uses_kernels(call.input) and call.input.numel()):
        check_storages(call.input)
        return _stats_fallback(call)
    input, kind, num_groups, eps, strided, unbiased, dtype = call
    (address,), key = describe([input])
    if dtype is not None:  # Outside the cache, since it may warn.
        dtype = resolve_partials_dtype(input.dtype, dtype)
    reduction, total, dtype, reach = _plan(key, kind, num_groups, strided, unbiased, dtype)
    check_storage(input, reach)
    device = input.get_device()
    mean, inv_std = empty_on(device, (total,), (1,), dtype), empty_on(device, (total,), (1,), dtype)
    reduction.run_alone(device, address, 0, (mean.data_ptr(), inv_std.data_ptr(), 0), float_bits(eps))
    return mean, inv_std


@planned
def _plan(
    key: Key, kind: str, num_groups: int | None, strided: bool, unbiased: bool, dtype: torch.dtype | None
) -> _Plan:
    (input,) = filter(None, layouts_in(key))
    matrices, dtype = check_stats(input, kind, num_groups, strided, dtype)
    outputs, sums = outputs_of(matrices, dtype, correction=int(unbiased)), torch.promote_types(dtype, torch.float32)
    matrices = arranged(matrices, StepLayouts(input), is_padded=False)
    reduction = reduction_of(input, matrices, outputs, sums, norm_index_bits([input], matrices))
    return _Plan(reduction, matrices.total, dtype, input.reach)


def _stats_fallback(call: _StatsCall) -> tuple[Tensor, Tensor]:
    matrices, dtype = check_stats(call.input, call.kind, call.num_groups, call.strided, call.partials_dtype)
    _, mean, _, variance = moments(call.input, matrices, torch.promote_types(dtype, torch.float32))
    variance = variance + variance / (matrices.elements - 1) if call.unbiased else variance
    return mean.flatten().to(dtype), (variance + call.eps).rsqrt().flatten().to(dtype)


def _stats_fake(call: _StatsCall) -> tuple[Tensor, Tensor]:
    matrices, dtype = check_stats(call.input, call.kind, call.num_groups, call.strided, call.partials_dtype)
    return call.input.new_empty(matrices.total, dtype=dtype), call.input.new_empty(matrices.total, dtype=dtype)


class _Stats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, rest: tuple[Kernel, _StatsCall]) -> tuple[Tensor, Tensor]:
        below, (_, kind, num_groups, eps, strided, unbiased, dtype) = rest
        mean, inv_std = below(
            input, kind, num_groups, eps=eps, strided=strided, unbiased=unbiased, partials_dtype=dtype
        )
        ctx.grouping, ctx.correction = (kind, num_groups, strided), int(unbiased)
        ctx.save_for_backward(input, mean, inv_std)
        return mean, inv_std

    @staticmethod
    def backward(ctx: Any, mean_grad: Tensor, inv_std_grad: Tensor) -> tuple[Tensor, None]:
        (input, mean, inv_std), (kind, num_groups, strided) = ctx.saved_tensors, ctx.grouping
        dtype, count = (
            torch.promote_types(mean.dtype, torch.float32),
            check_stats(input, kind, num_groups, strided)[0].elements,
        )
        slope = inv_std_grad.to(dtype) * inv_std.to(dtype) ** 3 / (ctx.correction - count)
        return sloped(input, ctx.grouping, mean, slope, mean_grad.to(dtype) / count), None


def sloped(input: Tensor, grouping: tuple[str, int | None, bool], mean: Tensor, slope: Tensor, level: Tensor) -> Tensor:
    """``(input - mean) * slope + level``, by ``whiten``'s kernel. The gradient of any statistic has this form."""
    return through_operator(_parse_whiten(input, mean, slope, *grouping, offset=level))


def _stats_recorded(below: Kernel, call: _StatsCall) -> tuple[Tensor, Tensor]:
    return apply_at_this_level(_Stats, call.input, (below, call))


_STATS = declare(
    "norm_stats(Tensor input, str kind, SymInt? num_groups=None, *, float eps=1e-05, bool strided=False, "
    "bool unbiased=False, ScalarType? partials_dtype=None) -> (Tensor, Tensor)",
    Declaration(
        roles={"input": Role.DATA},
        parse=_StatsCall,
        kernel=_stats,
        fake=_stats_fake,
        derivative=Nonlinear(composed=_stats_fallback, recorded=_stats_recorded),
    ),
)
_WHITEN = declare(
    "whiten(Tensor input, Tensor mean, Tensor inv_std, str kind, SymInt? num_groups=None, *, bool strided=False)"
    " -> Tensor",
    Declaration(
        roles=dict.fromkeys(("input", "mean", "inv_std"), Role.DATA),
        parse=_parse_whiten,
        kernel=through_operator,
        route=lambda *args, **options: norm_route(_parse_whiten(*args, **options), args),
        derivative=Composite(),
    ),
)
_call_whiten = caller(_WHITEN)

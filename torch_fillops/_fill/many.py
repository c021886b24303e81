"""``fill_many_`` and ``clear_accumulators``."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._compat.autograd import advance_versions
from .._core.arguments import NUMBER_TYPES, Number, Scalar, Value, as_value
from .._core.cache import cached
from .._core.gate import skips_dispatcher
from .._core.values import check_value, value_dtype
from .._library.declaration import Batching, Declaration, Linear, Role
from .._library.declare import declare
from .fill import fill_by_copies, full
from .lists import Values, as_list, check_no_mixed_meta, fill_list, ordinary_tables

REDUCTIONS = ("sum", "prod", "max", "min")


def fill_many_(tensors: Iterable[Tensor], values: Value | Sequence[Value] = 0) -> list[Tensor]:
    """Fill each of ``tensors`` with one value, or with its own, in one launch for each device. Returns the list.

    Dtypes, sizes and views may be mixed. Where tensors overlap, the later value wins. Tensor values are read before
    anything is written.

    >>> fill_many_([torch.ones(2), torch.ones(3, dtype=torch.int64)], [0.5, -1])
    [tensor([0.5000, 0.5000]), tensor([-1, -1, -1])]
    """
    tensors = as_list(tensors)
    each: Values
    if type(values) in NUMBER_TYPES:  # The usual call, which the next test would slow.
        op, each = _FILL_MANY, values  # type: ignore[assignment]
    elif isinstance(values, Sequence) or (isinstance(values, np.ndarray) and values.ndim > 0):
        each = [as_value(value, "values") for value in values]
        _check_count(tensors, each)
        op = _FILL_MANY_SCALARS
        has_tensor = any(type(value) not in NUMBER_TYPES and isinstance(value, Tensor) for value in each)
        # An exported program cannot be saved with a list of numbers of several types.
        if has_tensor or (torch.compiler.is_exporting() and len({type(value) for value in each}) > 1):
            op, each = _FILL_MANY_TENSORS, [_as_tensor(v, t) for v, t in zip(each, tensors, strict=True)]
    else:
        each = as_value(values, "values")
        op = _FILL_MANY_TENSOR if isinstance(each, Tensor) else _FILL_MANY
    if tensors and not (
        op in (_FILL_MANY, _FILL_MANY_SCALARS) and skips_dispatcher(tensors[:1]) and _fill_directly(tensors, each)
    ):
        op(tensors, each)
    return tensors


def clear_accumulators(tensors: Iterable[Tensor], reduction: str = "sum") -> list[Tensor]:
    """Reset each of ``tensors`` to the identity of ``reduction`` in its dtype, in one launch. Returns the list.

    That is 0 for ``"sum"`` and 1 for ``"prod"``. For ``"max"`` it is -inf, or the lowest value of a dtype that has no
    infinity, and ``"min"`` mirrors it.

    >>> clear_accumulators([torch.ones(2), torch.ones(2, dtype=torch.int8)], "max")
    [tensor([-inf, -inf]), tensor([-128, -128], dtype=torch.int8)]
    """
    tensors = as_list(tensors)
    _check_reduction(reduction)
    if tensors and not (skips_dispatcher(tensors[:1]) and _fill_directly(tensors, identities(tensors, reduction))):
        _CLEAR(tensors, reduction)
    return tensors


def _fill_directly(tensors: list[Tensor], values: Values) -> bool:
    """Launch without the dispatcher, and return True, if the other tensors of the list are ordinary too."""
    if (tables := ordinary_tables(tensors, values)) is not None:
        tables.run()
        advance_versions(tensors)
    return tables is not None


def _as_tensor(value: Scalar, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # On the CPU it costs no launch, but a compiled CUDA graph cannot hold a CPU tensor.
    device = like.device if torch.compiler.is_compiling() else "cpu"
    return full((), value, dtype=value_dtype(like), device=device)


def _check_count(tensors: Sequence[Tensor], values: Sequence[Scalar]) -> None:
    if len(values) != len(tensors):
        raise ValueError(f"values must be one value, or one for each of the {len(tensors)} tensors, got {len(values)}")


def _check_reduction(reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, got {reduction!r}")


def each_value(tensors: Sequence[Tensor], values: Values) -> list[Scalar]:
    if not isinstance(values, list):
        return [values] * len(tensors)
    _check_count(tensors, values)
    return values


def identities(tensors: Sequence[Tensor], reduction: str) -> list[Scalar]:
    _check_reduction(reduction)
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


def _fill_many(tensors: list[Tensor], values: Values = 0) -> None:
    if isinstance(values, list):
        _check_count(tensors, values)
    fill_list(tensors, values)


def _fill_many_fake(tensors: list[Tensor], values: Values = 0) -> None:
    check_no_mixed_meta(tensors)
    for tensor, value in zip(tensors, each_value(tensors, values), strict=True):
        check_value(value, tensor)


def _fill_many_by_copies(tensors: list[Tensor], values: Values = 0) -> None:
    _fill_many_fake(tensors, values)
    fill_by_copies(tensors, each_value(tensors, values))


def _clear_by_copies(tensors: list[Tensor], reduction: str = "sum") -> None:
    _fill_many_by_copies(tensors, identities(tensors, reduction))


def _clear(tensors: list[Tensor], reduction: str = "sum") -> None:
    _fill_many(tensors, identities(tensors, reduction))


def _clear_fake(tensors: list[Tensor], reduction: str = "sum") -> None:
    _fill_many_fake(tensors, identities(tensors, reduction))


_LIST_FILLS = Declaration(
    roles={"tensors": Role.WRITTEN, "values": Role.VALUE},
    kernel=_fill_many,
    fake=_fill_many_fake,
    derivative=Linear(gradients=None, batching=Batching(0)),
    by_copies=_fill_many_by_copies,
)
_FILL_MANY = declare("fill_many_(Tensor(a!)[] tensors, Scalar values=0) -> ()", _LIST_FILLS)
_FILL_MANY_SCALARS = declare("fill_many_.ScalarList(Tensor(a!)[] tensors, Scalar[] values) -> ()", _LIST_FILLS)
_FILL_MANY_TENSOR = declare("fill_many_.Tensor(Tensor(a!)[] tensors, Tensor values) -> ()", _LIST_FILLS)
_FILL_MANY_TENSORS = declare("fill_many_.TensorList(Tensor(a!)[] tensors, Tensor[] values) -> ()", _LIST_FILLS)
_CLEAR = declare(
    'clear_accumulators(Tensor(a!)[] tensors, str reduction="sum") -> ()',
    Declaration(
        roles={"tensors": Role.WRITTEN},
        kernel=_clear,
        fake=_clear_fake,
        derivative=Linear(gradients=None, batching=Batching(0)),
        by_copies=_clear_by_copies,
    ),
)

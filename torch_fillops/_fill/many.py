"""``fill_many_`` and ``clear_accumulators``."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._compat.autograd import advance_versions
from .._compat.dispatcher import thread_is_plain
from .._core.arguments import NUMBER_TYPES, Scalar, Value, as_value
from .._core.values import check_value, value_dtype
from .._library.declaration import Batching, Declaration, Linear, Role
from .._library.declare import declare
from .fill import fill_by_copies, full
from .identities import check_reduction, identities
from .lists import Values, as_list, check_each, check_no_mixed_meta, fill_list, ordinary_tables


def fill_many_(tensors: Iterable[Tensor], values: Value | Sequence[Value] = 0) -> list[Tensor]:
    """Fill each of ``tensors`` with one value, or with its own, in one launch for each device. Returns the list.

    Dtypes, sizes and views may be mixed. Where tensors overlap, the later value wins. Tensor values are read before
    anything is written.

    >>> fill_many_([torch.ones(2), torch.ones(3, dtype=torch.int64)], [0.5, -1])
    [tensor([0.5000, 0.5000]), tensor([-1, -1, -1])]
    """
    tensors = as_list(tensors, checked=False)
    if type(values) in NUMBER_TYPES:  # The usual call, whose guard also tests the types of the tensors.
        if tensors and not _fill_directly(tensors, values):  # type: ignore[arg-type]
            check_each(tensors)
            _FILL_MANY(tensors, values)
        return tensors
    check_each(tensors)
    each: Values
    if isinstance(values, Sequence) or (isinstance(values, np.ndarray) and values.ndim > 0):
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
    if tensors and not (op in (_FILL_MANY, _FILL_MANY_SCALARS) and _fill_directly(tensors, each)):
        op(tensors, each)
    return tensors


def clear_accumulators(tensors: Iterable[Tensor], reduction: str = "sum") -> list[Tensor]:
    """Reset each of ``tensors`` to the identity of ``reduction`` in its dtype, in one launch. Returns the list.

    That is 0 for ``"sum"`` and 1 for ``"prod"``. For ``"max"`` it is -inf, or the lowest value of a dtype that has no
    infinity, and ``"min"`` mirrors it.

    >>> clear_accumulators([torch.ones(2), torch.ones(2, dtype=torch.int8)], "max")
    [tensor([-inf, -inf]), tensor([-128, -128], dtype=torch.int8)]
    """
    tensors = as_list(tensors, checked=False)
    check_reduction(reduction)
    if tensors and not _fill_directly(tensors, reduction):
        check_each(tensors)
        _CLEAR(tensors, reduction)
    return tensors


def _fill_directly(tensors: list[Tensor], values: Values | str) -> bool:
    """Launch without the dispatcher, and return True, if nothing needs to see the call."""
    if not thread_is_plain() or (tables := ordinary_tables(tensors, values)) is None:
        return False
    tables.run()
    advance_versions(tensors)
    return True


def _as_tensor(value: Scalar, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # On the CPU it costs no launch, but a compiled CUDA graph cannot hold a CPU tensor.
    device = like.device if torch.compiler.is_compiling() else "cpu"
    return full((), value, dtype=value_dtype(like), device=device)


def _check_count(tensors: Sequence[Tensor], values: Sequence[Scalar]) -> None:
    if len(values) != len(tensors):
        raise ValueError(f"values must be one value, or one for each of the {len(tensors)} tensors, got {len(values)}")


def each_value(tensors: Sequence[Tensor], values: Values) -> list[Scalar]:
    if not isinstance(values, list):
        return [values] * len(tensors)
    _check_count(tensors, values)
    return values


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
    check_reduction(reduction)
    if tensors and (tables := ordinary_tables(tensors, reduction)) is not None:
        tables.run()
    else:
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

"""``fill_blocks_``: the same slices of one tensor or of many."""

from collections.abc import Iterable
from typing import overload

import torch
from torch import Tensor

from .._compat.autograd import advance_versions
from .._core.arguments import Scalar, Value, as_int, as_value
from .._core.gate import skips_dispatcher
from .._core.indices import Numbers, as_argument, as_ids, as_part
from .._core.storage import check_writable
from .._library.autograd import refuse_gradients
from .._library.declaration import Batching, Declaration, Linear, Role
from .._library.declare import declare
from .._library.gradients import TensorMeta
from ..kernels.common.records import Select
from .lists import as_list, check_no_mixed_meta, fill_list, ordinary_tables
from .parts import check_part, dim_before_samples, fill_part, fill_parts_by_copies, part_gradients

_BLOCKS = Select.BLOCKS


@overload
def fill_blocks_(tensors: Tensor, ids: Numbers, value: Value = 0, *, dim: int = 0) -> Tensor: ...
@overload
def fill_blocks_(tensors: Iterable[Tensor], ids: Numbers, value: Value = 0, *, dim: int = 0) -> list[Tensor]: ...
def fill_blocks_(
    tensors: Tensor | Iterable[Tensor], ids: Numbers, value: Value = 0, *, dim: int = 0
) -> Tensor | list[Tensor]:
    """Fill slice ``i`` along ``dim`` for each ``i`` of ``ids``, in a tensor or in each of a list. Returns that.

    The tensors may differ in dtype, strides and block size. A tensor of ids on their device is read there, and ids
    outside a tensor are skipped, so -1 means none. Any other ids are checked first.

    >>> fill_blocks_([torch.ones(3), torch.ones(3, 2, dtype=torch.int64)], [0, 2])
    [tensor([0., 1., 0.]), tensor([[0, 0],
            [1, 1],
            [0, 0]])]
    """
    single = isinstance(tensors, Tensor)
    listed = [tensors] if isinstance(tensors, Tensor) else as_list(tensors)
    value, dim = as_value(value), as_int(dim, "dim")
    if listed and not _fill_directly(listed, ids, value, dim):
        if not single and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in listed):
            refuse_gradients()
        _operator(listed, as_argument(as_ids(ids, listed, dim)), value, dim)
    return listed[0] if single else listed


def _fill_directly(tensors: list[Tensor], ids: Numbers, value: Scalar, dim: int) -> bool:
    """Launch without the dispatcher, and return True, if nothing needs it."""
    if not skips_dispatcher(tensors[:1], value) or (isinstance(ids, Tensor) and type(ids) is not Tensor):
        return False
    if len(tensors) == 1:
        check_writable(tensors[0])
        _fill_blocks(tensors, ids, value, dim)
    elif (tables := ordinary_tables(tensors, value, dim)) is not None:
        tables.run(tables.as_ids(ids, tensors))
    else:
        return False
    advance_versions(tensors)
    return True


def _operator(tensors: list[Tensor], ids: Tensor, value: Scalar, dim: int) -> None:
    (_FILL_BLOCKS_TENSOR if isinstance(value, Tensor) else _FILL_BLOCKS)(tensors, ids, value, dim)


def _operator_on_one(input: Tensor, ids: Tensor, value: Scalar, dim: int) -> None:
    _operator([input], ids, value, dim)


def _fill_blocks(tensors: list[Tensor], ids: Numbers, value: Scalar = 0, dim: int = 0) -> None:
    if len(tensors) == 1:
        checked, number = as_part(_BLOCKS, tensors[0], ids, dim)
        fill_part(_BLOCKS, tensors[0], checked, value, number)
    elif tensors:
        fill_list(tensors, value, as_ids(ids, tensors, dim), dim)


def _fake(tensors: list[Tensor], ids: Tensor, value: Scalar = 0, dim: int = 0) -> None:
    check_no_mixed_meta(tensors)
    for tensor in tensors:
        check_part(_BLOCKS, tensor, ids, value, dim)


def _gradients(grad: Tensor, tensors: list[TensorMeta], ids: Tensor, value: object, dim: int) -> list[Tensor | None]:
    return part_gradients(_operator_on_one, grad, ids, value, dim)


def _for_all_samples(tensors: list[Tensor], ids: Tensor, value: Scalar, dim: int) -> tuple[object, ...]:
    return tensors, ids, value, [dim_before_samples(tensor, dim) for tensor in tensors][-1]


def _by_copies(tensors: list[Tensor], ids: Tensor, value: Scalar = 0, dim: int = 0) -> None:
    fill_parts_by_copies(_BLOCKS, tensors, ids, value, dim)


_BLOCK_FILLS = Declaration(
    roles={"tensors": Role.WRITTEN, "ids": Role.INDICES, "value": Role.VALUE},
    kernel=_fill_blocks,
    fake=_fake,
    derivative=Linear(_gradients, Batching(-1, _for_all_samples)),
    by_copies=_by_copies,
)
_FILL_BLOCKS = declare("fill_blocks_(Tensor(a!)[] tensors, Tensor ids, Scalar value=0, int dim=0) -> ()", _BLOCK_FILLS)
_FILL_BLOCKS_TENSOR = declare(
    "fill_blocks_.Tensor(Tensor(a!)[] tensors, Tensor ids, Tensor value, int dim=0) -> ()", _BLOCK_FILLS
)

"""A norm's two passes apart: one fills its table of statistics, and the other writes a result from that table.

``optimize`` measures a batch norm at once, and writes its result when the steps after it are known. It also writes a
result again in the backward pass. Strips, bands and ``norm_partials`` run a pass on a piece of a tensor.
All tensors are plain, not empty, and on a device with kernels.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._compat.tensors import empty_on
from .._core.planning import planned
from ..geometry.norm_steps import StepLayouts, arranged
from ..geometry.norm_views import TensorLayout, norm_index_bits
from ..kernels.common.records import VECTOR_BYTES
from ..kernels.norm.backward_records import Slot
from .call import TABLE_ROWS, Norm, Operands, check_piece, check_running
from .forward import Plan, choose_forward, prepare
from .layouts import Key, float_bits, layouts_in, reaches_of, table_addresses
from .reduction import outputs_of, reduction_of

_MEAN = int(Slot.MEAN)


def measure(norm: Norm, momentum: float, *tensors: Any) -> Tensor:
    """The table for an input, its bias and two running statistics. Like torch, it advances no version of those."""
    plan, (x, added, *running) = prepare(tensors, norm, _plan_measure)
    assert plan is not None
    reduction, total, sums, device = plan.reduction, plan.total, plan.sums, tensors[0].get_device()
    assert reduction is not None
    table = empty_on(device, (TABLE_ROWS, total), (total, 1), sums)
    rows = table_addresses(table.data_ptr(), total, sums)
    reduction.run_alone(device, x, added, rows, plan.eps, running, float_bits(momentum))
    return table


def write(
    operands: Sequence[Any], norm: Norm, table: Tensor | None, out: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and the table if one is given or it is asked to ``keep`` one. ``out`` overlaps no operand."""
    plan, addresses = prepare((*operands, None, None, out), norm, None if table is None else _plan_write)
    assert plan is not None
    device = operands[0].get_device()
    result = empty_on(device, plan.shape, plan.strides, plan.dtype) if out is None else out
    if table is None:
        return result, plan.run_into(result.data_ptr(), device, addresses, 0, keep)
    if table.dtype is not plan.sums:  # A step after the norm has cast to or from float64.
        table = table.to(plan.sums)
    addresses[_MEAN : _MEAN + 3] = table_addresses(table.data_ptr(), plan.total, plan.sums)
    plan.run_into(result.data_ptr(), device, addresses, 0, False)
    return result, table


@planned
def _plan_measure(key: Key, norm: Norm) -> Plan:
    input, added, running_mean, running_var = tensors = layouts_in(key)
    assert input is not None
    matrices, _, shape, strides, sums = check_piece(operands := Operands(input, input_bias=added), input.strides, norm)
    if running_mean and running_var:
        check_running([running_mean, running_var], [running_mean.strides, running_var.strides], input)
    matrices = arranged(matrices, sources := StepLayouts.of(operands), is_padded=False)
    outputs = outputs_of(matrices, sums, running_mean=running_mean, running_var=running_var)
    bits = norm_index_bits(tensors, matrices, ())
    reduction = reduction_of(input, matrices, outputs, sums, bits, input_bias=sources.input_bias)
    numbers = matrices.total, float_bits(norm.eps), 0
    return Plan(shape, strides, norm.dtype, sums, reaches_of(tensors), *numbers, reduction=reduction)


@planned
def _plan_write(key: Key, norm: Norm) -> Plan | None:
    """That of a call whose statistics are given, as three rows of the table."""
    layouts, count = layouts_in(key), len(Operands._fields)
    operands: Operands[TensorLayout] = Operands._make(layouts[:count])
    checked = check_piece(operands, operands.input.strides, norm)
    total, sums = checked.matrices.total, checked.sums
    starts = table_addresses(0, total, sums)
    rows: Any = [((total,), (1,), sums, operands.input.device, start % VECTOR_BYTES) for start in starts]
    plan = choose_forward((*key[:_MEAN], *rows, *key[count:]), norm._replace(eps=None))
    return plan and plan._replace(reaches=reaches_of(layouts))

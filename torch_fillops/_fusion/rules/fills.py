"""New matrices of one number, and the assignments that then fill their rows."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._norms.reshape import NORM_DTYPES
from ..deferred import State
from ..stock import Form, Unsure
from ..values.base import Computed
from ..values.fills import Filled, Run
from .table import NEVER, Arguments, Described, Site, Work, is_number, rule

_MOST_RUNS = 256
"""Rows that all differ gain nothing, and are then left to torch."""
_ALL, _BOUNDS = slice(None), (int, type(None))


def _matrix_bytes(args: Arguments) -> float:
    size = args[0] if isinstance(args[0], (tuple, list)) else args
    return 2 * size[0] * size[1] if len(size) == 2 and type(size[0]) is type(size[1]) is int else NEVER


@rule([torch.full, torch.zeros, torch.ones], Work.KEPT, _matrix_bytes, is_exact=True)
def _matrix(site: Site, func: Any, *args: Any, dtype: Any = None, device: Any = None) -> Described:
    if dtype not in NORM_DTYPES or device != site.device or any(isinstance(arg, Tensor) for arg in args):
        raise Unsure("it is not given a number, a floating-point dtype and the model's device")
    if (matrix := func(*args, dtype=dtype, device=device)).numel() == 0:
        raise Unsure("its result is empty")
    return Described(Computed(matrix), Form(matrix.shape, matrix.stride(), dtype, device))


def assign(state: State, index: Any, number: Any) -> bool:
    """Defer ``matrix[row, columns] = number``, if it is that. It has no replay, since every row would need its own."""
    row, columns = index if type(index) is tuple and len(index) == 2 else (index, _ALL)
    if type(row) is not int or type(columns) is not slice or state.aliases or state.origin:
        return False
    value = state.value
    if len(value.shape) != 2 or not 0 <= row < value.shape[0]:
        return False
    if type(columns.start) not in _BOUNDS or type(columns.stop) not in _BOUNDS or columns.step is not None:
        return False
    earlier: tuple[Run, ...] = ()
    if type(value) is Filled and value.tensor is None:
        first, end, same_columns, same_number = last = value.last
        if row == end and columns == same_columns and (number is same_number or repr(number) == repr(same_number)):
            state.value = Filled(value.inputs[0], value.earlier, Run(first, row + 1, columns, number))
            return True
        earlier, value = (*value.earlier, last), value.inputs[0]
    if len(earlier) > _MOST_RUNS or not is_number(number):
        return False
    if min(torch.finfo(value.dtype).max, 2**63 - 1 if type(number) is int else math.inf) < abs(number) < math.inf:
        return False  # torch raises.
    state.value = Filled(value, earlier, Run(row, row + 1, columns, number))
    return True

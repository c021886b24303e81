"""Turn what users pass into what the operators' schemas take: NumPy scalars, and any sequence of integers."""

import math
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import SupportsFloat, SupportsIndex, TypeGuard

import numpy as np
import torch
from torch import Tensor

from .._compat.exporters import is_jit_tracing

Number = bool | int | float | complex
Scalar = Number | Tensor
"""A fill value as the operators take it. A tensor has one element."""
Value = Number | np.number | np.bool_ | Tensor

NUMBER_TYPES = (float, int, bool, complex)
_SEQUENCES = (tuple, list, Iterable)  # The first two only for speed.
_INTEGERS, _FLOATS = (int, torch.SymInt), (float, torch.SymFloat)
_SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def as_value(value: object, name: str = "value") -> Number | Tensor:
    """A Python number, or a tensor."""
    if type(value) in NUMBER_TYPES or isinstance(value, (Tensor, *_SYMBOLIC_NUMBERS)):
        return value  # type: ignore[return-value]
    if isinstance(value, np.ndarray) and value.ndim == 0:
        # Dynamo traces a NumPy scalar as such an array, whose number it does not know.
        return torch.as_tensor(value) if torch.compiler.is_dynamo_compiling() else as_value(value.item(), name)
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, (int, np.integer)):
        return int(value)
    if isinstance(value, (float, np.floating)):
        return float(value)
    if isinstance(value, (complex, np.complexfloating)):
        return complex(value)
    raise TypeError(f"{name} must be a number or a tensor of one element, got {type(value).__name__}")


def as_int(number: SupportsIndex, name: str) -> int:
    if isinstance(number, _INTEGERS):
        return number  # type: ignore[return-value]
    if type(number) is Tensor and number.dtype is torch.int64 and not number.dim() and is_jit_tracing():
        return number  # type: ignore[return-value]  # A size, which the trace must follow.
    if hasattr(number, "__index__") and _is_single(number):
        try:
            return operator.index(number)
        except TypeError:  # Every array and tensor has the method, whatever its dtype.
            pass
    raise TypeError(f"{name} takes integers, got {_kind_of(number)}")


def as_float(number: SupportsFloat, name: str) -> float:
    if isinstance(number, _FLOATS):
        return number  # type: ignore[return-value]
    if not (hasattr(number, "__float__") and _is_single(number)):
        raise TypeError(f"{name} must be a number, got {_kind_of(number)}")
    return float(number)


def as_ints(numbers: Iterable[SupportsIndex], name: str, if_nested: str = "") -> tuple[int, ...]:
    """``if_nested`` is advice for a caller who passed a sequence of sequences."""
    if not isinstance(numbers, _SEQUENCES):
        raise TypeError(f"{name} must be a sequence of integers, got {type(numbers).__name__}")
    integers = tuple(numbers)
    for number in integers:
        if type(number) is not int:
            if if_nested and (isinstance(number, (tuple, list)) or not _is_single(number)):
                raise TypeError(f"{name} takes integers, got {_kind_of(number)}: {if_nested}")
            return tuple(as_int(number, name) for number in integers)
    return integers  # type: ignore[return-value]


def is_several(numbers: object) -> TypeGuard[Iterable[SupportsIndex]]:
    """For an argument that is one integer or several. An array or tensor of no dims is one."""
    return isinstance(numbers, Iterable) and getattr(numbers, "ndim", 1) > 0


def dim_from_front(dim: SupportsIndex, rank: int, name: str = "dim") -> int:
    number = as_int(dim, name)
    if not -rank <= number < rank:
        raise IndexError(f"{name} must be in [{-rank}, {rank - 1}] for an input of {rank} dims, got {number}")
    return number % rank


def check_tensor(tensor: object, name: str = "input") -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")


def tensors_in(args: Iterable[object]) -> Iterator[Tensor]:
    """The tensors among an operator's arguments, those in lists too."""
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, list):
            yield from tensors_in(arg)


def has_dtensor(args: Iterable[object]) -> bool:
    """It imports nothing, since there can be no ``DTensor`` until torch's module for them is loaded."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and any(isinstance(tensor, kind) for tensor in tensors_in(args))


def _is_single(number: object) -> bool:
    return not isinstance(number, (Tensor, np.ndarray)) or math.prod(number.shape) == 1


def _kind_of(number: object) -> str:
    if isinstance(number, (Tensor, np.ndarray)):
        return f"{type(number).__name__} of {number.dtype} with shape {tuple(number.shape)}"
    return type(number).__name__

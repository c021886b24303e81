"""What the wrappers take beyond the operators' schemas: NumPy scalars, and any sequence of integers."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

Number = bool | int | float | complex
Value = Number | np.number | np.bool_ | Tensor

NUMBER_TYPES = (float, int, bool, complex)
_SEQUENCES = (tuple, list, Iterable)  # The first two only for speed.
_SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def as_value(value: Any, name: str = "value") -> Number | Tensor:
    """A Python number, or a tensor."""
    if type(value) in NUMBER_TYPES or isinstance(value, (Tensor, *_SYMBOLIC_NUMBERS)):
        return value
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
    if isinstance(number, (int, torch.SymInt)):
        return number  # type: ignore[return-value]
    if not hasattr(number, "__index__"):
        raise TypeError(f"{name} takes integers, got {type(number).__name__}")
    return operator.index(number)


def as_float(number: Any, name: str) -> float:
    if isinstance(number, (float, torch.SymFloat)):
        return number  # type: ignore[return-value]
    if not hasattr(number, "__float__"):
        raise TypeError(f"{name} must be a number, got {type(number).__name__}")
    return float(number)


def as_ints(numbers: Iterable[SupportsIndex], name: str) -> tuple[int, ...]:
    if not isinstance(numbers, _SEQUENCES):
        raise TypeError(f"{name} must be a sequence of integers, got {type(numbers).__name__}")
    integers: tuple[Any, ...] = tuple(numbers)
    for number in integers:
        if type(number) is not int:
            return tuple(as_int(number, name) for number in integers)
    return integers


def dim_from_front(dim: SupportsIndex, rank: int, name: str = "dim") -> int:
    number = as_int(dim, name)
    if not -rank <= number < rank:
        raise IndexError(f"{name} must be in [{-rank}, {rank - 1}] for an input of {rank} dims, got {number}")
    return number % rank


def check_tensor(tensor: Any, name: str = "input") -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")

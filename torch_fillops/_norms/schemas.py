"""The arguments that the private operators of the norms share, and the records that they stand for."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._library.declaration import Role
from .call import Norm, Operands

_OPTIONS = (
    "str kind, SymInt? num_groups, bool strided, float? eps, str? act, SymInt[] pad, str pad_mode, ScalarType dtype"
)
_FIRST_OPERANDS = ("input", "weight", "bias", "prefix", "mean", "spread", "shift")


def _tensors(names: Sequence[str]) -> str:
    return ", ".join(f"Tensor{'?' * (name != 'input')} {name}" for name in names)


CALL = f"{_tensors(Operands._fields)}, {_OPTIONS}, float? act_number"
"""The fields of ``Operands``, and then those of ``Norm``."""
FIRST_CALL = f"{_tensors(_FIRST_OPERANDS)}, {_OPTIONS}"
"""The same without the fused steps, as ``_norm`` and ``_norm_backward`` begin. Its ``shift`` is the offset."""
ROLES, FIRST_ROLES = dict.fromkeys(Operands._fields, Role.DATA), dict.fromkeys(_FIRST_OPERANDS, Role.DATA)

Parsed = tuple[Operands[Tensor], Norm, Sequence[Any]]
"""The two records, and the arguments after them."""


def parse_call(args: Sequence[Any]) -> Parsed:
    """For arguments that begin with those of ``CALL``."""
    tensors, options = len(Operands._fields), len(Operands._fields) + len(Norm._fields)
    norm = Norm._make(args[tensors:options])
    return Operands._make(args[:tensors]), norm._replace(pad=tuple(norm.pad)), args[options:]


def first_call(args: Sequence[Any]) -> Parsed:
    """For arguments that begin with those of ``FIRST_CALL``."""
    input, weight, bias, prefix, mean, spread, offset, kind, num_groups, strided, eps, act, pad, mode, dtype, *rest = (
        args
    )
    operands = Operands(input, weight, bias, prefix=prefix, mean=mean, spread=spread, offset=offset)
    return operands, Norm(kind, num_groups, strided, eps, act, tuple(pad), mode, dtype), rest

"""What each argument of an operator is to autograd and to ``vmap``. Its name in the schema says so."""

import enum
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor


class Role(enum.Enum):
    DATA = enum.auto()
    """A tensor, or a list of them, whose cells the operator moves or overwrites."""
    VALUE = enum.auto()
    INDICES = enum.auto()
    OPTION = enum.auto()


_ROLES = {
    "prefix": Role.DATA,
    **dict.fromkeys(("value", "values", "fill_value", "padding_value"), Role.VALUE),
    **dict.fromkeys(("regions", "lengths", "ids", "offsets"), Role.INDICES),
}


class Signature:
    """The positional parameters of an operator."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        first, *others = positional = [parameter for parameter in parameters if not parameter.kwarg_only]
        self.in_place = first.is_write
        self.roles = [Role.DATA if "Tensor" in str(first.type) else Role.OPTION]
        self.roles += [_ROLES.get(parameter.name, Role.OPTION) for parameter in others]
        self.linear_at = [at for at, role in enumerate(self.roles) if role in (Role.DATA, Role.VALUE)]
        self.indices_at = self.roles.index(Role.INDICES) if Role.INDICES in self.roles else None
        self._defaults = tuple(parameter.default_value for parameter in positional)

    def complete(self, args: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves out the last arguments if they equal their defaults."""
        return [*args, *self._defaults[len(args) :]]


def has_dtensor(args: Sequence[Any]) -> bool:
    """It imports nothing: there can be none until their module is loaded."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and any(isinstance(tensor, kind) for tensor in tensors_in(args))


def tensors_in(args: Sequence[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, list):
            yield from tensors_in(arg)

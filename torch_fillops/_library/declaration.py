"""What the author of an operator states about it. ``declare`` takes a schema and a ``Declaration``."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._compat.dispatcher import OpOverload, parameters_in_schema
from .._core.routes import Route

Kernel = Callable[..., Any]
"""A function of an operator's arguments. The dispatcher leaves out the last ones if they equal their defaults."""

Gradients = Callable[..., Sequence[Tensor | None]]
"""From the gradient of the result and all of the operator's arguments, to a gradient for each data and value tensor.

Each of those tensors comes as a ``TensorMeta``, so none is kept alive. A tensor of indices comes as it is.
"""


class Role(enum.Enum):
    """What a tensor or a ``Scalar`` is to its operator. Autograd and ``vmap`` treat it accordingly."""

    DATA = enum.auto()
    """It is read, and gets a gradient. It may be a list of tensors, or a number that another overload takes as one."""
    WRITTEN = enum.auto()
    """Data that the operator changes in place. Only the first argument can be."""
    VALUE = enum.auto()
    """The number or one-element tensor that filled elements get. A tensor gets a gradient."""
    INDICES = enum.auto()
    """Integers that say where to read or write. They are saved for the backward pass."""
    STATE = enum.auto()
    """Running or saved statistics, which get no gradient."""
    OUT = enum.auto()
    """The tensor that a ``Composite`` writes its result to, and returns."""


class Batching(NamedTuple):
    """How an operator takes all the samples of a ``vmap`` in one call."""

    dim: int
    """The dim of its data that holds the samples."""
    adjust: Callable[..., Sequence[object] | None] | None = None
    """From its arguments, with the data batched, to those of the one call, or None if there is no such call."""
    result_dim: int = 0


class Linear(NamedTuple):
    """The operator is linear in its data and its value, so its tangent is the operator itself, run on the tangents."""

    gradients: Gradients | None
    """With None, the operator refuses gradients and tangents."""
    batching: Batching | None
    """With None, ``vmap`` calls it for each sample."""


class Nonlinear(NamedTuple):
    """The operator is pure, and torch's operators give the derivatives that it has no kernel for."""

    composed: Kernel
    """The same result from differentiable operators. It serves forward mode, ``vmap`` and ``torch.func``."""
    recorded: Kernel | None = None
    """For plain autograd: ``recorded(below, *args)`` calls ``below``, the operator below autograd, and records its
    backward pass. With None, ``composed`` serves there too."""


class Composite(NamedTuple):
    """The kernel only calls other operators. Autograd, ``vmap``, modes and compilers see those in its place."""


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """All that an operator is, apart from its schema. Overloads with the same parameter names can share one."""

    roles: Mapping[str, Role]
    """The role of each tensor and each ``Scalar``, by its name in the schema."""
    kernel: Kernel
    """The operator itself, for every device."""
    derivative: Linear | Nonlinear | Composite
    fake: Kernel | None = None
    """The checks that need no data, and an empty result with the real one's strides. A ``Composite`` needs none."""
    by_copies: Kernel | None = None
    """For an in-place operator: the same from pure operators and ``copy_``. ``in_place.py`` says when that runs."""
    decomposition: Kernel | None = None
    """The same from torch's own operators, for any sizes. It is given every argument, and makes no check.

    A pure ``Linear`` operator needs one. For others, ``by_copies``, ``composed`` or a composite kernel can serve.
    """
    route: Callable[..., Route | None] | None = None
    """From the arguments of a call on ordinary tensors, to what ``_core/routes.py`` runs for all calls like it.

    It makes the kernel's checks, and may give None. Such calls then take ``kernel``, as do those with a tensor value.
    The route of an in-place operator advances the version itself.
    """
    plan: Kernel | None = None
    """From a call on meta tensors, to nested tuples that hold each ``Launch`` which it would make on the kernels.

    With it, the backend compiles those while Inductor works, and not one by one in the first run.
    """
    parse: Kernel | None = None
    """It makes one record of the arguments, which ``kernel``, ``fake``, a ``Nonlinear`` and the like take."""


class Operator:
    """A schema and its declaration, checked against each other."""

    op: OpOverload
    shortcut: Kernel
    """These two are set when the operator is registered. ``shortcuts.py`` describes the second."""

    def __init__(self, schema: str, declaration: Declaration) -> None:
        self.schema, self.declaration, self.name = schema, declaration, schema.partition("(")[0]
        self.parameters = parameters_in_schema(schema)
        positional = [parameter for parameter in self.parameters if not parameter.is_keyword_only]
        self.roles = [declaration.roles.get(parameter.name) for parameter in positional]
        """For each positional parameter. Options have None."""
        self.in_place = self.roles[0] is Role.WRITTEN
        self.linear_at = self.places_of(Role.DATA, Role.WRITTEN, Role.VALUE)
        self.indices_at = next(iter(self.places_of(Role.INDICES)), None)
        self.has_tensor_value = any(positional[at].holds_tensors for at in self.places_of(Role.VALUE))
        self._defaults = tuple(parameter.default for parameter in positional)
        if fault := next(self._faults(), None):
            raise TypeError(f"the declaration of fillops::{self.name} {fault}")

    def places_of(self, *roles: Role | None) -> list[int]:
        return [at for at, role in enumerate(self.roles) if role in roles]

    def complete(self, args: Sequence[object]) -> list[Any]:
        """The positional arguments, with the defaults that the dispatcher has left out."""
        return [*args, *self._defaults[len(args) :]]

    def bound(self, args: Sequence[object], options: Mapping[str, object]) -> tuple[list[Any], dict[str, Any]]:
        """All the positional arguments of a call in any spelling, and then the keywords that it gives."""
        names = [parameter.name for parameter in self.parameters[: len(self.roles)]]
        later = [options.get(name, default) for name, default in zip(names, self._defaults, strict=True)][len(args) :]
        return [*args, *later], {name: option for name, option in options.items() if name not in names}

    def on_arguments(self, function: Kernel) -> Kernel:
        """A function of the declaration, as one that takes the dispatcher's arguments."""
        if (parse := self.declaration.parse) is None:
            return function
        return lambda *args, **options: function(parse(*args, **options))

    def _faults(self) -> Iterator[str]:
        declaration = self.declaration
        is_linear, is_composite = (isinstance(declaration.derivative, kind) for kind in (Linear, Composite))
        operands = {p.name: p for p in self.parameters if p.holds_tensors or p.holds_scalars}
        for name in sorted(declaration.roles.keys() - operands.keys()):
            yield f"gives a role to {name}, which is no tensor or Scalar of the schema"
        for name, parameter in operands.items():
            if (role := declaration.roles.get(name)) is None:
                yield f"states no role for {name}"
            elif parameter.is_keyword_only:
                yield f"has {name} as a keyword, which autograd and vmap would not follow"
            elif parameter.is_written != (role is Role.WRITTEN) and not (
                role in (Role.STATE, Role.OUT) and is_composite
            ):
                yield f"and its schema disagree on whether {name} is written"
        if self.places_of(Role.WRITTEN) != [0] * (self.in_place and is_linear):
            yield "may write only to the first argument of a Linear operator"
        if is_linear and (len(self.places_of(Role.INDICES)) > 1 or self.places_of(Role.STATE)):
            yield "is Linear, and so may have one tensor of indices and no state"
        if declaration.fake is None and not is_composite:
            yield "lacks a fake"

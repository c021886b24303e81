"""What a rule is, and how it reads its arguments."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.gate import PLAIN_TYPES, is_ordinary
from ..._core.routes import Arguments as Arguments
from ..._norms.reshape import NORM_DTYPES
from ..bridge import Origin
from ..cuts.jobs import waits_for_job
from ..cuts.schedule import Schedule
from ..deferred import Deferred
from ..stock import Form, Unsure
from ..symbolic import INTEGERS
from ..traced import Traced
from ..values.base import Computed, Given, Value

Function = TypeVar("Function", bound=Callable[..., Any])

NEVER = -1
"""From ``Rule.starts``."""

IMAGE_RANKS = (3, 4, 5)
"""Those of the batches that convolutions take."""


class Work(enum.Enum):
    """What stock's operator does on the device."""

    NONE = enum.auto()
    PASS = enum.auto()
    CONVOLUTION = enum.auto()
    KEPT = enum.auto()
    """It still does it, though perhaps in another layout."""


class Rule(NamedTuple):
    apply: Callable[..., Any]
    """It takes the scope, the function and its arguments. It gives a ``Described``, a list of them, or the result.

    It raises ``Unsure`` to leave the call to torch, and must not have changed anything by then.
    """
    work: Work
    starts: Callable[[Arguments], float] | None
    """For a call with no deferred tensor, the bytes at stake. The rule takes such a call if there are enough."""
    is_exact: bool


class Described(NamedTuple):
    """A result that is to be deferred."""

    value: Value
    form: Form
    base: Deferred | None = None
    """The tensor of which stock's result is a view."""
    target: Deferred | None = None
    """The tensor to which an in-place operator writes it."""
    origin: Origin | None = None
    """What its gradient would go to. The scope adds this."""


class Site(Protocol):
    """What a rule needs of the scope."""

    schedule: Schedule | None
    """That of a model which runs in strips or in bands."""

    @property
    def device(self) -> torch.device: ...


RULES: dict[Any, Rule] = {}


def spellings(*names: str) -> list[Any]:
    """The functions and methods of these names."""
    found = [getattr(holder, name, None) for name in names for holder in (torch, F, Tensor)]
    return [function for function in found if callable(function)]


def rule(
    functions: Sequence[Any],
    work: Work = Work.PASS,
    starts: Callable[[Arguments], float] | None = None,
    is_exact: bool = False,
) -> Callable[[Function], Function]:
    def register(apply: Function) -> Function:
        RULES.update(dict.fromkeys(functions, Rule(apply, work, starts, is_exact)))
        return apply

    return register


def applied(site: Site, func: Any, args: Any, kwargs: Any) -> Any:
    """What the rule of a function gives for a call."""
    try:
        return RULES[func].apply(site, func, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise Unsure("no rule takes these arguments") from None


def input_bytes(args: Arguments, ranks: Sequence[int] = IMAGE_RANKS) -> float:
    first = args[0]
    return first.numel() * first.itemsize if type(first) in PLAIN_TYPES and first.dim() in ranks else NEVER


def image_bytes(args: Arguments) -> float:
    """For operators that transformers use too, on tensors of rank 3."""
    return input_bytes(args, (4, 5))


def operand(site: Site, tensor: Any) -> tuple[Value, Form]:
    if type(tensor) is Deferred:
        if (state := tensor.state).owner is not site:
            raise Unsure("an operand has been handed to C++, or comes from another call")
        return state.value, state.form
    if not (is_ordinary(tensor) or type(tensor) is Traced):
        raise Unsure("an operand is a tensor subclass, or no dense tensor")
    form = Form(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    if form.dtype not in NORM_DTYPES or form.device != site.device or 0 in form.shape:
        raise Unsure("an operand is empty, on another device, or not of 16 to 64 floating-point bits")
    if len(form.shape) > 2 and torch.is_grad_enabled() and not (tensor.requires_grad or type(tensor) is Traced):
        tensor = tensor.view_as(tensor)  # A checkpoint would save the model's own object, which must keep its memory.
    return Given(tensor), form


def image(site: Site, tensor: Any) -> tuple[Value, Form]:
    value, form = operand(site, tensor)
    if len(form.shape) not in IMAGE_RANKS:
        raise Unsure("its input does not have 3 to 5 dims")
    return value, form


def vector(site: Site, tensor: Any, size: int) -> tuple[Value | None, Form | None]:
    """An optional operand with one number for each channel."""
    if tensor is None:
        return None, None
    value, form = operand(site, tensor)
    if form.shape != (size,):
        raise Unsure("an operand does not have one number for each channel")
    return value, form


def target_of(tensor: Any) -> Deferred:
    """The first argument of an in-place operator, if a new value can simply take the place of its old one."""
    if type(tensor) is not Deferred or tensor.state.aliases is not None:
        raise Unsure("it writes to memory that other tensors share")
    return tensor


def written(described: Described, target: Deferred | None) -> Described:
    """The result of an operator, or of its in-place form if there is a ``target``."""
    return (
        described if target is None else Described(described.value, target.state.form._replace(offset=0), None, target)
    )


def computed(result: Tensor, form: Form) -> Described | Tensor:
    """A new tensor that torch's operator has just given. It needs no deferring if it has stock's layout."""
    return result if result.stride() == form.strides else Described(Computed(result), form)


def postponing(site: Site, *sized: Value | Form) -> Schedule | None:
    """The schedule, if it takes a step that reads and gives tensors of these sizes."""
    schedule = site.schedule
    return schedule if schedule and schedule.takes(max(math.prod(t.shape) * t.dtype.itemsize for t in sized)) else None


def following(site: Site, values: Sequence[Value]) -> Schedule | None:
    """The schedule, if reading these values would make it run its jobs early."""
    return site.schedule if site.schedule and any(map(waits_for_job, values)) else None


def as_dim(dim: Any, rank: int) -> int:
    if type(dim) in (list, tuple) and len(dim) == 1:
        (dim,) = dim
    if type(dim) is not int or not -rank <= dim < rank:
        raise Unsure("it does not work along one dim")
    return dim % rank


def as_ints(numbers: Any, count: int) -> tuple[int, ...]:
    """One integer for all of ``count`` dims, or one for each."""
    numbers = (numbers,) if type(numbers) in INTEGERS else numbers
    if not isinstance(numbers, (list, tuple)) or len(numbers) not in (1, count) or set(map(type, numbers)) - INTEGERS:
        raise Unsure("its sizes are not plain integers")
    return tuple(numbers) * (count // len(numbers))


def is_bare(tensor: object) -> bool:
    """Whether it is neither deferred nor a parameter."""
    return type(tensor) is Tensor or type(tensor) is Traced


def is_number(number: object) -> bool:
    return type(number) is float or type(number) is int

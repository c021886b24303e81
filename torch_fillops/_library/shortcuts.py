"""Each operator's way past the dispatcher, which its function and ``torch.ops`` both take.

A shortcut has the parameters of its operator. It does all that the dispatcher would for ordinary tensors, and returns
``NotImplemented`` for any other call. Dynamo cannot trace one, so a function asks ``is_dynamo_compiling`` first.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .._compat.autograd import any_requires_grad, may_be_in_forward_mode
from .._compat.compiler import hide_from_dynamo
from .._compat.dispatcher import SchemaParameter, autograd_is_excluded
from .._core.arguments import NUMBER_TYPES
from .._core.cache import Table
from .._core.gate import skips_dispatcher
from .._core.routes import Arguments, Follower, Route, routed
from .._core.storage import check_writable
from .autograd import recorded_route
from .declaration import Kernel, Linear, Nonlinear, Operator, Role

_SHORT_LIST = 8
"""The dispatcher unpacks a longer list of tensors in less time than Python checks it."""
_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (float, int),
    "bool": (bool,),
    "str": (str,),
    "number": NUMBER_TYPES,
    "List[int]": (list, tuple),
    "ScalarType": (torch.dtype,),
    "MemoryFormat": (torch.memory_format,),
    "Device": (torch.device, str),
}
"""What a kernel can take as it is, for each type of a schema. The dispatcher converts or refuses all else."""


def shortcut_of(operator: Operator, below: Kernel) -> Kernel:
    """``below`` is the operator below autograd, with the advance of any versions."""
    positional, names = len(operator.roles), [parameter.name for parameter in operator.parameters]

    def call(function: Kernel, args: Arguments) -> Any:
        if len(names) == positional:
            return function(*args[:positional])
        return function(*args[:positional], **dict(zip(names[positional:], args[positional:], strict=True)))

    def build(args: Arguments) -> Route | None:
        derivative = operator.declaration.derivative
        route_for = None if operator.has_tensor_value else operator.declaration.route
        records = torch.is_grad_enabled() and any_requires_grad(*args)
        if not _has_plain_options(operator, args) or (records and not _can_record(operator, args)):
            return None
        if not (route := route_for and (route_for(*args) if pairs else call(route_for, args))):
            route = lambda addresses, args: call(below, args)  # noqa: E731
        elif operator.in_place and (args[0].is_inference() or autograd_is_excluded()):
            route = _checked_write(route)
        return recorded_route(operator, args, route) if records and isinstance(derivative, Linear) else route

    pairs = sum(map(_is_pair, operator.parameters))
    tensors_at = [at for at, p in enumerate(operator.parameters) if p.holds_tensors and not _is_pair(p)]
    tensors_at += range(len(names), len(names) + 2 * pairs)
    follower = routed if operator.parameters[0].type == "Tensor" else _gated
    return _with_parameters(operator, follower(tensors_at, build))


def front_door(shortcuts: Sequence[Kernel], dispatcher: Kernel) -> Kernel:
    """What ``torch.ops`` calls in place of the ``dispatcher``, which alone takes as long as a small fill.

    It takes the first of the ``shortcuts`` whose parameters fit the arguments.
    """

    def call(*args: object, **options: object) -> object:
        if not may_be_in_forward_mode():
            for shortcut in shortcuts:
                try:
                    if (result := shortcut(*args, **options)) is not NotImplemented:
                        return result
                    break
                except TypeError:  # The arguments may be for another overload. If not, the dispatcher raises too.
                    pass
        return dispatcher(*args, **options)

    hide_from_dynamo(call)
    return call


def _with_parameters(operator: Operator, follow: Follower) -> Kernel:
    """A function with the schema's parameters, which hands ``follow`` the arguments and their key.

    It is generated, so that Python itself binds keywords and defaults. For ``fill_`` it is
    ``lambda input, value: follow((input, value), (type(value),))``. The two tensors of a pair follow the arguments.
    """
    declared, key = [], []
    for parameter in operator.parameters:
        name = parameter.name
        declared += ["*"] * (parameter.is_keyword_only and "*" not in declared)
        declared.append(f"{name}={parameter.default!r}" if parameter.has_default else name)
        if parameter.holds_scalars:  # A route reads a value at each call. Any other number is part of its plan.
            key.append(
                f"type({name}),"
                if operator.declaration.roles[name] is Role.VALUE
                else f"None if {name} is None else number({name}),"
            )
        elif parameter.type == "List[int]":
            key.append(f"None if {name} is None else tuple({name}),")
        elif not parameter.holds_tensors:
            key.append(f"{name},")
        elif parameter.is_optional:
            key.append(f"{name} is None,")
    args = "".join(f"{parameter.name}," for parameter in operator.parameters)
    args += "".join(
        f"*((None, None) if {p.name} is None else pair({p.name}))," for p in filter(_is_pair, operator.parameters)
    )
    namespace = {"follow": follow, "pair": _pair, "number": _number}
    shortcut = eval(f"lambda {', '.join(declared)}: follow(({args}), ({''.join(key)}))", namespace)
    hide_from_dynamo(shortcut)
    return shortcut


def _is_pair(parameter: SchemaParameter) -> bool:
    """An optional list of tensors holds two, such as a mean and an ``inv_std``."""
    return parameter.type == "List[Tensor]" and parameter.is_optional


def _pair(tensors: Any) -> Sequence[object]:
    if type(tensors) not in (list, tuple) or len(tensors) != 2 or tensors[0] is None or tensors[1] is None:
        raise TypeError("no pair of tensors")  # The dispatcher says what is wrong.
    return tensors


def _number(number: object) -> object:
    if isinstance(number, torch.Tensor):
        raise TypeError("no number")  # It is for another overload.
    return number


def _gated(tensors_at: Sequence[int], build: Callable[[Arguments], Route | None]) -> Follower:
    """``routed`` for an operator that begins with a list, or has no tensor. Its routes get no addresses."""
    routes = Table[Route]()

    def follow(args: Arguments, options: Hashable) -> Any:
        tensors = [args[at] for at in tensors_at] if tensors_at else ()
        if 0 in tensors_at:
            if type(args[0]) is not list or len(args[0]) > _SHORT_LIST:
                return NotImplemented
            tensors = [*args[0], *tensors[1:]]
        if not skips_dispatcher(tensors):
            return NotImplemented
        if (route := routes.get(options)) is None:
            if (route := build(args)) is None:
                return NotImplemented
            routes.add(options, route)
        return route((), args)

    return follow


def _has_plain_options(operator: Operator, args: Arguments) -> bool:
    return all(map(_is_plain, operator.parameters, args))


def _is_plain(parameter: SchemaParameter, arg: Any) -> bool:
    if arg is None or parameter.holds_tensors:
        return arg is not None or parameter.is_optional
    if type(arg) not in _OPTION_TYPES.get(parameter.type, ()):
        return False
    return parameter.type != "List[int]" or all(type(item) is int for item in arg)


def _can_record(operator: Operator, args: Arguments) -> bool:
    """Writes, saved indices and the autograd of a ``Nonlinear`` operator are left to the dispatcher."""
    is_simple = not (operator.in_place or isinstance(operator.declaration.derivative, Nonlinear))
    return is_simple and operator.indices_at is None and not autograd_is_excluded()


def _checked_write(route: Route) -> Route:
    """Without autograd's keys, a guard cannot tell an inference tensor from another, nor one mode from the other."""

    def write(addresses: Sequence[int], args: Arguments) -> None:
        check_writable(args[0])
        route(addresses, args)

    return write

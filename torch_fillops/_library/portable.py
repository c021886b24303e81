"""Our operators as torch's own, for runtimes without Python, and the calls in which exporters get those instead."""

import contextvars
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat.dispatcher import OpOverload
from .._compat.exporters import (
    is_exporting_to_onnx,
    is_functionalizing,
    is_jit_tracing,
    open_wrapped_writes,
    outside_jit_trace,
    overload_for,
    table_in_use,
)
from .._compat.subclasses import tree_map_only
from .._core.arguments import tensors_in
from .declaration import Kernel, Linear, Nonlinear, Operator

OPERATORS: dict[OpOverload, Operator] = {}

_is_decomposing = contextvars.ContextVar("is_decomposing", default=False)


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """A table for ``ExportedProgram.run_decompositions``, which leaves none of our operators in the program.

    The program then runs where this package does not, as in an AOTInductor package. torch's own operators stay as they
    are, unless the table is merged with ``torch.export.default_decompositions()``.

    >>> program = torch.export.export(nn.Pad((1, 1), "reflect"), (torch.arange(3.0),))
    >>> "fillops" in str(program.graph), "fillops" in str(program.run_decompositions(decompositions()).graph)
    (True, False)
    """
    open_wrapped_writes(_is_in_table)
    return {op: _decomposition(operator) for op, operator in OPERATORS.items()}


def _is_in_table(op: Any) -> bool:
    return op in OPERATORS and (op in table_in_use() or is_exporting_to_onnx())


def _decomposition(operator: Operator) -> Kernel:
    """Any operator of ours that it calls is decomposed too."""
    declaration, derivative = operator.declaration, operator.declaration.derivative
    function = declaration.decomposition or declaration.by_copies
    if function is None and not isinstance(derivative, Linear):
        function = derivative.composed if isinstance(derivative, Nonlinear) else declaration.kernel
    if function is None:
        raise NotImplementedError(f"the declaration of fillops::{operator.name} lacks a decomposition")
    on_arguments = operator.on_arguments(function)

    def decomposed(*args: Any, **options: Any) -> Any:
        token = _is_decomposing.set(True)
        try:
            positional, keywords = operator.bound(args, options)
            return on_arguments(*positional, **keywords)
        finally:
            _is_decomposing.reset(token)

    return decomposed


def for_exporters(target: Any, dispatcher: Kernel) -> Kernel:
    """The ``dispatcher`` of an overload or a packet, but for the calls that an exporter could not take."""

    def call(*args: Any, **options: Any) -> Any:
        if is_jit_tracing():
            op = target if isinstance(target, OpOverload) else overload_for(target, args, options)
            return _traced(OPERATORS[op], dispatcher, args, options)
        if target in OPERATORS:
            if is_for_onnx := is_exporting_to_onnx():
                open_wrapped_writes(_is_in_table)  # Each graph is run once before it is recorded.
            if _is_decomposing.get() or (is_for_onnx and is_functionalizing()):
                return _decomposition(OPERATORS[target])(*args, **options)
            if OPERATORS[target].in_place and (decomposition := table_in_use().get(target)):
                return decomposition(*args, **options)
        return dispatcher(*args, **options)

    return call


def _traced(operator: Operator, dispatcher: Kernel, args: Any, options: Any) -> Any:
    """``torch.jit.trace`` records the operator, so that its kernel runs, wherever that gives the right results.

    It would miss a write to a list, refuses a device, and would make a constant of a size that it has traced.
    """
    if is_exporting_to_onnx():
        raise NotImplementedError(
            f"torch.onnx.export(dynamo=False) cannot export fillops::{operator.name}: pass dynamo=True"
        )
    args, options = operator.bound(args, options)
    sizes = [at for at in operator.places_of(None) if [*tensors_in([_listed(args[at])])]]
    writes_list = operator.in_place and isinstance(args[0], list)
    if not (sizes or writes_list or "device" in options or _is_decomposing.get()):
        return dispatcher(*args, **options)
    with outside_jit_trace():
        fixed = [tree_map_only(Tensor, int, arg) if at in sizes else arg for at, arg in enumerate(args)]
        if (check := operator.declaration.fake) is not None:
            operator.on_arguments(check)(*fixed, **options)
    if isinstance(operator.declaration.derivative, Linear):
        return _decomposition(operator)(*args, **options)
    if any(isinstance(_listed(args[at]), list) for at in sizes):
        raise NotImplementedError(
            f"torch.jit.trace cannot follow a pad of fillops::{operator.name} that depends on a size: "
            "call torch_fillops.pad on its result, or use torch.export"
        )
    return dispatcher(*fixed, **options)  # A number of groups, which depends only on the channels.


def _listed(arg: Any) -> Any:
    return list(arg) if isinstance(arg, tuple) else arg

"""What an operator does at each of the dispatcher's keys, before its kernel runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import advance_versions, any_requires_grad, is_transformed, under_torch_func
from .._compat.compiler import hide_from_dynamo
from .._compat.dispatcher import (
    AFTER_AUTOGRAD,
    AFTER_IN_PLACE,
    TORCH_FUNC_KEY,
    VMAP_KEY,
    KeySet,
    OpOverload,
    below_autograd,
    below_in_place,
    only_backend_left,
    put_in_front,
)
from .._core.arguments import tensors_in
from .._core.storage import check_strided, check_writable
from .autograd import differentiate, has_tangent
from .batching import batching_rule
from .declaration import Composite, Declaration, Kernel, Linear, Nonlinear, Operator
from .portable import OPERATORS, for_exporters
from .shortcuts import front_door, shortcut_of

LIBRARY = torch.library.Library("fillops", "DEF")

_extensions: list[Callable[[Operator], None]] = []


def register(schema: str, declaration: Declaration) -> Operator:
    operator, derivative = Operator(schema, declaration), declaration.derivative
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    name, _, overload = operator.name.partition(".")
    operator.op = getattr(getattr(torch.ops.fillops, name), overload or "default")
    kernel = operator.on_arguments(declaration.kernel)
    below = _with_versions(kernel) if operator.in_place else kernel
    _add_shortcut(operator, name, below)
    if isinstance(derivative, Composite):
        _register_composite(operator, kernel)
    else:
        _register_backend(operator, kernel)
        if isinstance(derivative, Linear):
            _register_linear(operator, below, derivative)
        else:
            _register_nonlinear(operator, kernel, derivative)
    if declaration.fake is not None:
        torch.library.register_fake(operator.op, operator.on_arguments(declaration.fake), lib=LIBRARY)
    OPERATORS[operator.op] = operator
    for extend in _extensions:
        extend(operator)
    return operator


def for_every_operator(extend: Callable[[Operator], None]) -> None:
    """Call ``extend`` with each operator that is declared, now or later. A layer above adds its own keys that way."""
    _extensions.append(extend)
    for operator in OPERATORS.values():
        extend(operator)


def shortcut(op: OpOverload) -> Kernel:
    """The function that ``shortcuts.py`` describes. It saves a public function the frames of ``torch.ops``."""
    return OPERATORS[op].shortcut


def caller(op: OpOverload) -> Kernel:
    """A function that takes the operator's ``shortcut`` where it can, and else calls the operator."""
    take_shortcut = shortcut(op)

    def call(*args: object, **options: object) -> object:
        result = NotImplemented if torch.compiler.is_dynamo_compiling() else take_shortcut(*args, **options)
        return op(*args, **options) if result is NotImplemented else result

    return call


def implement(operator: Operator, key: str, kernel: Kernel, *, with_keyset: bool = False) -> None:
    hide_from_dynamo(kernel)
    LIBRARY.impl(operator.name, kernel, key, with_keyset=with_keyset)


def written_tensors(written: Tensor | list[Tensor]) -> list[Tensor]:
    """The first argument of an in-place operator, as a list."""
    return written if isinstance(written, list) else [written]


def _add_shortcut(operator: Operator, name: str, below: Kernel) -> None:
    """A packet tries the shortcuts of its first overload and of those that are composite.

    Each new overload resets the packet, so this is done again.
    """
    operator.shortcut = shortcut_of(operator, below)
    first, *others = (other for other in [*OPERATORS.values(), operator] if other.name.partition(".")[0] == name)
    tried = [first, *(other for other in others if isinstance(other.declaration.derivative, Composite))]
    for target, served in ((operator.op, [operator]), (getattr(torch.ops.fillops, name), tried)):
        put_in_front(target, functools.partial(_door, target, [one.shortcut for one in served]))


def _door(target: Any, shortcuts: Sequence[Kernel], dispatcher: Kernel) -> Kernel:
    return front_door(shortcuts, for_exporters(target, dispatcher))


def _register_composite(operator: Operator, kernel: Kernel) -> None:
    def composite_kernel(*args: object, **options: object) -> object:
        return kernel(*args, **options)

    for key in ("CompositeImplicitAutograd", VMAP_KEY):
        implement(operator, key, composite_kernel)


def _register_backend(operator: Operator, kernel: Kernel) -> None:
    def backend_kernel(*args: Any, **options: object) -> object:
        for tensor in tensors_in(args):
            check_strided(tensor)
        for tensor in written_tensors(args[0]) if operator.in_place else ():
            check_writable(tensor)
        return kernel(*args, **options)

    implement(operator, "CompositeExplicitAutograd", backend_kernel)


def _below_autograd(op: OpOverload, kernel: Kernel) -> Callable[[KeySet, Sequence[object], dict[str, object]], object]:
    """The rest of a call. It goes straight to ``kernel`` where it can, as a redispatch costs as much as a launch."""

    def run(keyset: KeySet, args: Sequence[object], options: dict[str, object]) -> object:
        if only_backend_left(keyset):
            return kernel(*args, **options)
        with below_autograd():
            return op.redispatch(keyset & AFTER_AUTOGRAD, *args, **options)

    return run


def _register_linear(operator: Operator, kernel: Kernel, derivative: Linear) -> None:
    below = _below_autograd(operator.op, kernel)
    if operator.in_place:
        _register_in_place(operator, kernel)

    def autograd_kernel(keyset: KeySet, *args: object, **options: object) -> object:
        if (torch.is_grad_enabled() and any_requires_grad(*args)) or has_tangent(args):
            return differentiate(operator, lambda: below(keyset, args, options), args, options)
        return below(keyset, args, options)

    implement(operator, "Autograd", autograd_kernel, with_keyset=True)
    for key in ("Conjugate", "Negative"):  # By default these keys pass a resolved copy to the kernel.
        LIBRARY.impl(operator.name, torch.library.fallthrough_kernel, key)
    hide_from_dynamo(vmap_rule := batching_rule(operator, derivative.batching))
    torch.library.register_vmap(operator.op, vmap_rule, lib=LIBRARY)
    if operator.in_place and operator.has_tensor_value and derivative.gradients is not None:
        _guard_captured_tensors(operator)


def _with_versions(kernel: Kernel) -> Kernel:
    """The whole of a write that has no keys left: its kernel, and the advance of the versions."""

    def write(target: Tensor | list[Tensor], *args: object) -> None:
        written = written_tensors(target)
        for tensor in filter(Tensor.is_inference, written):
            check_writable(tensor)
        kernel(target, *args)
        advance_versions(written)

    return write


def _register_in_place(operator: Operator, write: Kernel) -> None:
    def in_place_kernel(keyset: KeySet, target: Tensor | list[Tensor], *args: object) -> None:
        if only_backend_left(keyset):
            write(target, *args)
        else:
            with below_in_place():
                operator.op.redispatch(keyset & AFTER_IN_PLACE, target, *args)
            advance_versions(written_tensors(target))

    implement(operator, "ADInplaceOrView", in_place_kernel, with_keyset=True)


def _register_nonlinear(operator: Operator, kernel: Kernel, derivative: Nonlinear) -> None:
    below, composed = _below_autograd(operator.op, kernel), operator.on_arguments(derivative.composed)
    recorded, parse = derivative.recorded, operator.declaration.parse

    def autograd_kernel(keyset: KeySet, *args: object, **options: object) -> object:
        records = torch.is_grad_enabled() and any_requires_grad(*args)
        if has_tangent(args) or (records and (recorded is None or under_torch_func())):
            return composed(*args, **options)
        if not records or recorded is None:
            return below(keyset, args, options)

        def run_below(*args: object, **options: object) -> object:
            return below(keyset, args, options)

        return recorded(run_below, parse(*args, **options)) if parse else recorded(run_below, *args, **options)

    implement(operator, "Autograd", autograd_kernel, with_keyset=True)
    LIBRARY.impl(operator.name, composed, VMAP_KEY)
    if operator.schema.endswith("[]"):  # For batched gradients, torch loops over any operator that returns no list.
        LIBRARY.impl(operator.name, composed, "Batched")


def _guard_captured_tensors(operator: Operator) -> None:
    """Refuse to write a value that ``torch.func`` differentiates into a tensor from outside the transformed function.

    Its derivative would be lost. ``torch.func`` makes that check only for an operator that returns its input, so we
    let it check an empty write by one of torch's.
    """
    transform = torch.library.get_kernel(operator.op, TORCH_FUNC_KEY)

    def guarded(keyset: KeySet, *args: object) -> None:
        written, *others = tensors_in(args)
        if others and is_transformed(others[-1]):
            written.detach().unsqueeze(0)[:0].zero_()
        transform.call_boxed(keyset, *args)

    implement(operator, TORCH_FUNC_KEY, guarded, with_keyset=True)

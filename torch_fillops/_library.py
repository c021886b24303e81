"""Registration: what every operator does in the dispatcher before its kernel runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._autograd import Call, Gradients, differentiate, has_tangent
from ._batching import Batching, batching_rule
from ._roles import Signature, has_dtensor, tensors_in
from ._storage import check_strided
from .kernels import internals

LIBRARY = torch.library.Library("fillops", "DEF")

Kernel = Callable[..., Any]


def define(schema: str, kernel: Kernel, fake: Kernel, gradients: Gradients | None, batching: Batching | None) -> Any:
    """Register an operator, and return it. An in-place one writes to its first argument only.

    The dispatcher leaves out arguments that equal their defaults, so ``kernel`` and ``fake`` repeat the schema's.
    Without ``gradients`` it refuses derivatives, and without ``batching`` a ``vmap`` calls it for each sample.
    """
    name, op = _declare(schema)
    signature = Signature(internals.parameters_in_schema(op))
    call, in_place = Call(op, signature, gradients), signature.in_place

    def written_by(args: Sequence[Any]) -> list[Tensor]:
        return list(tensors_in(args[:1])) if in_place else []

    def backend_kernel(*args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in(args):
            check_strided(tensor)
        for tensor in written_by(args):
            check_writable(tensor)
        return kernel(*args, **kwargs)

    def in_place_kernel(keyset: Any, *args: Any) -> None:
        written = written_by(args)
        if internals.only_backend_left(keyset):
            for tensor in written:
                check_writable(tensor)
            kernel(*args)
        else:
            with internals.below_in_place():
                op.redispatch(keyset & internals.AFTER_IN_PLACE, *args)
        internals.advance_versions(written)

    def below_autograd(keyset: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if internals.only_backend_left(keyset):  # Each redispatch would cost as much as the launch.
            return in_place_kernel(keyset, *args) if in_place else kernel(*args, **kwargs)
        with internals.below_autograd():
            return op.redispatch(keyset & internals.AFTER_AUTOGRAD, *args, **kwargs)

    def autograd_kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if (torch.is_grad_enabled() and internals.any_requires_grad(*args)) or has_tangent(args):
            return differentiate(call, lambda: below_autograd(keyset, args, kwargs), args, kwargs)
        return below_autograd(keyset, args, kwargs)

    def write_shards(*args: Any) -> None:
        """Autograd has to follow the write to the ``DTensor`` itself, where any other operator only follows shards."""
        from . import _dtensor

        def write() -> None:
            with torch.no_grad():
                _dtensor.run(op, args, {})
            internals.advance_versions(written_by(args))

        if not (torch.is_grad_enabled() and internals.any_requires_grad(*args)):
            return write()
        args = _dtensor.with_value_like_input(args)
        return differentiate(call, write, args, {})

    _catch_dtensors(op, name, write_shards if in_place else None)
    vmap_rule = batching_rule(op, signature, batching)
    for entry in (backend_kernel, in_place_kernel, autograd_kernel, vmap_rule):
        internals.hide_from_dynamo(entry)
    LIBRARY.impl(name, backend_kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd_kernel, "Autograd", with_keyset=True)
    if in_place:
        LIBRARY.impl(name, in_place_kernel, "ADInplaceOrView", with_keyset=True)
    # By default these keys pass a resolved copy to the kernel.
    for key in ("Conjugate", "Negative"):
        LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(op, fake, lib=LIBRARY)
    torch.library.register_vmap(op, vmap_rule, lib=LIBRARY)
    if in_place and gradients is not None and name.endswith(".Tensor"):
        _guard_captured_tensors(op, name)
    return op


def define_nonlinear(schema: str, kernel: Kernel, fake: Kernel, composed: Kernel, recorded: Kernel | None) -> Any:
    """Register a pure operator that is not linear, and return it.

    ``composed`` is the same from differentiable operators, and serves forward mode and ``torch.func``. For plain
    autograd, ``recorded(below, *args)`` records the gradients of a call to ``below``, which is the operator below
    autograd. Without it, ``composed`` serves there too.
    """
    name, op = _declare(schema)

    def backend_kernel(*args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in(args):
            check_strided(tensor)
        return kernel(*args, **kwargs)

    def autograd_kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        def below(*args: Any, **kwargs: Any) -> Any:
            if internals.only_backend_left(keyset):
                return kernel(*args, **kwargs)
            with internals.below_autograd():
                return op.redispatch(keyset & internals.AFTER_AUTOGRAD, *args, **kwargs)

        records = torch.is_grad_enabled() and internals.any_requires_grad(*args)
        if has_tangent(args) or (records and (recorded is None or internals.under_torch_func())):
            return composed(*args, **kwargs)
        return recorded(below, *args, **kwargs) if records and recorded else below(*args, **kwargs)

    _catch_dtensors(op, name)
    for entry in (backend_kernel, autograd_kernel):
        internals.hide_from_dynamo(entry)
    LIBRARY.impl(name, backend_kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd_kernel, "Autograd", with_keyset=True)
    LIBRARY.impl(name, composed, internals.VMAP_KEY)
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op


def define_composite(schema: str, function: Kernel) -> Any:
    """Register an operator that only calls others, and return it. Autograd, modes and compilers look inside it."""
    name, op = _declare(schema)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    _catch_dtensors(op, name, function)
    internals.hide_from_dynamo(kernel)
    for key in ("CompositeImplicitAutograd", internals.VMAP_KEY):
        LIBRARY.impl(name, kernel, key)
    return op


def _declare(schema: str) -> tuple[str, Any]:
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    return name, getattr(getattr(torch.ops.fillops, packet), overload or "default")


def _catch_dtensors(op: Any, name: str, kernel: Kernel | None = None) -> None:
    """Send the calls that have a ``DTensor`` to ``kernel``, or else to the operator's rule for them."""
    others = torch.library.get_kernel(op, internals.SUBCLASS_KEY)

    def catch(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_dtensor(args):
            return others.call_boxed(keyset, *args, **kwargs)
        from . import _dtensor

        return kernel(*args, **kwargs) if kernel else _dtensor.run(op, args, kwargs)

    internals.hide_from_dynamo(catch)
    LIBRARY.impl(name, catch, internals.SUBCLASS_KEY, with_keyset=True)


def _guard_captured_tensors(op: Any, name: str) -> None:
    """A value's derivative is lost if it is written to a tensor from outside the transformed function.

    ``torch.func`` refuses such a write only for an operator that returns its input, so one of torch's asks for us.
    """
    transform = torch.library.get_kernel(op, internals.TORCH_FUNC_KEY)

    def guarded(keyset: Any, *args: Any) -> None:
        written, *others = tensors_in(args)
        if others and internals.is_transformed(others[-1]):
            written.detach().unsqueeze(0)[:0].zero_()
        transform.call_boxed(keyset, *args)

    internals.hide_from_dynamo(guarded)
    LIBRARY.impl(name, guarded, internals.TORCH_FUNC_KEY, with_keyset=True)


def check_writable(tensor: Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("an inference tensor cannot be changed in place outside inference mode: clone it first")

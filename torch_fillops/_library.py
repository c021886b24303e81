"""Registration: what every operator does in the dispatcher before its kernel runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._storage import check_strided
from .kernels import internals

LIBRARY = torch.library.Library("fillops", "DEF")

Kernel = Callable[..., Any]


def define(schema: str, kernel: Kernel, fake: Kernel, differentiate: Kernel) -> Any:
    """Register an operator, and return it. An in-place one writes to its first argument only.

    ``differentiate`` is called in place of ``kernel`` when an argument needs a gradient. The dispatcher leaves out
    arguments that equal their defaults, so all three functions repeat the schema's.
    """
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.fillops, packet), overload or "default")
    in_place = "(a!)" in schema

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

    def autograd_kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.in_forward_mode() and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors_in(args)):
            raise NotImplementedError(f"{op} does not support forward-mode differentiation")
        if torch.is_grad_enabled() and internals.any_requires_grad(*args):
            if internals.under_torch_func():
                raise NotImplementedError(f"{op} cannot be differentiated by torch.func: use torch.autograd")
            return differentiate(*args, **kwargs)
        if internals.only_backend_left(keyset):  # Each redispatch would cost as much as the launch.
            return in_place_kernel(keyset, *args) if in_place else kernel(*args, **kwargs)
        with internals.below_autograd():
            return op.redispatch(keyset & internals.AFTER_AUTOGRAD, *args, **kwargs)

    for entry in (backend_kernel, in_place_kernel, autograd_kernel):
        internals.hide_from_dynamo(entry)
    LIBRARY.impl(name, backend_kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd_kernel, "Autograd", with_keyset=True)
    if in_place:
        LIBRARY.impl(name, in_place_kernel, "ADInplaceOrView", with_keyset=True)
    # By default these keys pass a resolved copy to the kernel.
    for key in ("Conjugate", "Negative"):
        LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op


def check_writable(tensor: Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("an inference tensor cannot be changed in place outside inference mode: clone it first")


def tensors_in(args: Sequence[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, list):
            yield from tensors_in(arg)

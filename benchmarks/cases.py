"""From an entry of a workloads file to calls that can be checked and timed."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fillops as fo

from . import clear_cases
from .case import Call, Case, Workload, compare_with, contenders, in_place_case, random_input, select_view, value_of


def unsupported(workload: Workload) -> str | None:
    """Why the package cannot run this workload, if it cannot."""
    args = workload["args"]
    if args["op"] not in _BUILDERS:
        return f"no operator for {args['op']}"
    return "pad takes no prefix" if "prefix_frames" in args else None


def build(workload: Workload, device: torch.device) -> Case:
    """The contenders are ``ours``, ``operator`` (through ``torch.ops``), ``eager`` and ``compiled``.

    Where ``ours`` runs a plan, ``function`` does the same without one.
    """
    torch.manual_seed(0)
    builder = _pad_backward if workload["family"] == "pad_backward" else _BUILDERS[workload["args"]["op"]]
    return builder(workload, device)


def _fill(workload: Workload, device: torch.device) -> Case:
    base, value, op = random_input(workload, device), value_of(workload["args"]), torch.ops.fillops.fill_.default
    x = select_view(base, workload.get("view"))
    calls = contenders(lambda x: x.fill_(value), [x], ours=lambda: fo.fill_(x, value), operator=lambda: op(x, value))
    calls["eager"] = lambda: x.fill_(value)
    if fo.backend(x) == "triton":
        from .masked_tail import MaskedFill

        if MaskedFill.takes(x):
            calls["masked"] = MaskedFill(x, value)
    return in_place_case([base], x.nbytes, calls)


def _full(workload: Workload, device: torch.device) -> Case:
    shape, value, dtype = workload["shape"], value_of(workload["args"]), getattr(torch, workload["dtype"])
    op = torch.ops.fillops.full.default

    def eager() -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=device)

    calls = contenders(
        eager,
        [],
        ours=lambda: fo.full(shape, value, dtype=dtype, device=device),
        operator=lambda: op(shape, value, dtype=dtype, device=device),
    )
    calls["eager"] = eager
    return Case(calls, compare_with(eager), 0, math.prod(shape) * dtype.itemsize)


def _torch_pad(args: Workload) -> Callable[[Tensor], Tensor]:
    """``F.pad`` takes one mode, so there is a call for each run of equal modes."""
    widths, mode = args["pad"], args["mode"]
    if isinstance(mode, str):
        return lambda x: F.pad(x, widths, mode, value_of(args))
    padded = len(mode)

    def pad(x: Tensor) -> Tensor:
        # Torch's other modes want exactly two dims before the padded ones.
        leading, x = x.shape[:-padded], x.reshape(1, -1, *x.shape[-padded:])
        for name in dict.fromkeys(mode):
            x = F.pad(x, [width if mode[i // 2] == name else 0 for i, width in enumerate(widths)], name)
        return x.reshape(*leading, *x.shape[-padded:])

    return pad


def _pad(workload: Workload, device: torch.device) -> Case:
    x, args = select_view(random_input(workload, device), workload.get("view")), workload["args"]
    widths, mode, value, op = args["pad"], args["mode"], value_of(args), torch.ops.fillops.pad.default
    modes = mode if isinstance(mode, str) else ",".join(mode)
    calls = contenders(
        _torch_pad(args), [x], ours=lambda: fo.pad(x, widths, mode, value), operator=lambda: op(x, widths, modes, value)
    )
    if isinstance(mode, str):
        calls["eager"] = lambda: F.pad(x, widths, mode, value)
    result = calls["eager"]()
    read = math.prod(map(min, x.shape, result.shape)) * x.itemsize
    return Case(calls, compare_with(calls["eager"]), read, result.nbytes)


def _pad_backward(workload: Workload, device: torch.device) -> Case:
    x, args = random_input(workload, device).requires_grad_(), workload["args"]
    reference = _torch_pad(args)
    grad = torch.randn_like(reference(x))

    def backward_of(forward: Callable[[Tensor], Tensor]) -> Call:
        result = functools.cache(lambda: forward(x))
        return lambda: torch.autograd.grad(result(), x, grad, retain_graph=True)[0]

    def check(call: Call) -> None:
        exact = x.detach().double().requires_grad_()
        torch.testing.assert_close(call(), torch.autograd.grad(reference(exact), exact, grad.double())[0].to(x.dtype))

    calls = {
        "ours": backward_of(lambda x: fo.pad(x, args["pad"], args["mode"])),
        "eager": backward_of(reference),
        "compiled": backward_of(lambda x: torch.compile(reference, dynamic=False)(x)),
    }
    return Case(calls, check, grad.nbytes, x.nbytes)


def _reshape(workload: Workload, device: torch.device) -> Case:
    x, groups, strided = random_input(workload, device), workload["args"]["groups"], workload["args"]["strided"]

    def reference(x: Tensor) -> Tensor:
        members = x.unflatten(1, (-1, groups)).movedim(1, 0) if strided else x.unflatten(1, (groups, -1)).movedim(2, 0)
        return members.contiguous().flatten(1, 2)

    calls = contenders(reference, [x], ours=lambda: fo.norm_reshape(x, "group", groups, strided=strided))
    return Case(calls, compare_with(calls["eager"]), x.nbytes, x.nbytes)


_BUILDERS = {"fill_": _fill, "full": _full, "pad": _pad, "reshape": _reshape, **clear_cases.BUILDERS}

"""From an entry of a workloads file to calls that can be checked and timed."""

import math

import torch
from torch import Tensor

import torch_fillops as fo

from . import clear_cases, norm_cases, pad_cases
from .case import Case, Workload, compare_with, contenders, in_place_case, random_input, select_view, value_of


def build(workload: Workload, device: torch.device) -> Case:
    """The contenders are ``ours``, ``operator`` (through ``torch.ops``), ``eager`` and ``compiled``.

    Where ``ours`` runs a plan, ``function`` does the same without one. ``ours_dynamic`` and ``compiled_dynamic`` are
    ours and torch's inside ``torch.compile(dynamic=True)``. ``liger`` is Liger's GroupNorm, where it is installed.
    """
    torch.manual_seed(0)
    return _BUILDERS[workload["args"]["op"]](workload, device)


def _fill(workload: Workload, device: torch.device) -> Case:
    base, value, op = random_input(workload, device), value_of(workload["args"]), torch.ops.fillops.fill_.default
    x = select_view(base, workload.get("view"))
    calls = contenders(lambda x: x.fill_(value), [x], ours=lambda: fo.fill_(x, value), operator=lambda: op(x, value))
    calls["eager"] = lambda: x.fill_(value)  # As users write it, with no call around it.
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


def _reshape(workload: Workload, device: torch.device) -> Case:
    x, groups, strided = random_input(workload, device), workload["args"]["groups"], workload["args"]["strided"]

    def reference(x: Tensor) -> Tensor:
        members = x.unflatten(1, (-1, groups)).movedim(1, 0) if strided else x.unflatten(1, (groups, -1)).movedim(2, 0)
        return members.contiguous().flatten(1, 2)

    calls = contenders(reference, [x], ours=lambda: fo.norm_reshape(x, "group", groups, strided=strided))
    return Case(calls, compare_with(calls["eager"]), x.nbytes, x.nbytes)


_BUILDERS = {
    "fill_": _fill,
    "full": _full,
    "reshape": _reshape,
    **clear_cases.BUILDERS,
    **pad_cases.BUILDERS,
    **norm_cases.BUILDERS,
}

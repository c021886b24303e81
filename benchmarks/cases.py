"""From an entry of a workloads file to calls that can be checked and timed."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fillops as fo

Workload = dict[str, Any]
Call = Callable[[], Any]


@dataclass
class Case:
    """``calls`` maps each contender to a call. ``check`` raises unless a call of ours gives torch's result."""

    calls: dict[str, Call]
    check: Callable[[Call], None]
    read_bytes: int
    written_bytes: int
    in_place: bool = False


def unsupported(workload: Workload) -> str | None:
    """Why the package cannot run this workload, if it cannot."""
    args = workload["args"]
    if args["op"] not in _BUILDERS:
        return f"no operator for {args['op']}"
    return "pad takes no prefix" if "prefix_frames" in args else None


def build(workload: Workload, device: torch.device) -> Case:
    """The contenders are ``ours`` (the function), ``operator`` (through ``torch.ops``), ``eager`` and ``compiled``."""
    torch.manual_seed(0)
    builder = _pad_backward if workload["family"] == "pad_backward" else _BUILDERS[workload["args"]["op"]]
    return builder(workload, device)


def _random(spec: Workload, device: torch.device) -> Tensor:
    dtype = getattr(torch, spec["dtype"])
    if dtype.is_floating_point or dtype.is_complex:
        x = torch.randn(spec["shape"], device=device).to(dtype)
    else:
        x = torch.randint(2 if dtype == torch.bool else 100, spec["shape"], dtype=dtype, device=device)
    layout = spec.get("layout", "contiguous")
    return x if layout == "contiguous" else x.contiguous(memory_format=getattr(torch, layout))


def _select(x: Tensor, view: str | None) -> Tensor:
    return eval(view, {"__builtins__": {}, "x": x}) if view else x


def _assert_same_bits(actual: Tensor, expected: Tensor) -> None:
    bits = [t.contiguous().view(torch.uint8) for t in (actual, expected)]
    if actual.shape != expected.shape or not torch.equal(*bits):
        raise AssertionError("the result differs from torch's")


def _contenders(reference: Callable[..., Any], inputs: list[Tensor], **ours: Call) -> dict[str, Call]:
    compiled = functools.cache(lambda: torch.compile(reference, dynamic=False))
    return {**ours, "eager": lambda: reference(*inputs), "compiled": lambda: compiled()(*inputs)}


def _compare_with(eager: Call) -> Callable[[Call], None]:
    return lambda call: _assert_same_bits(call(), eager())


def _in_place_case(bases: list[Tensor], views: list[Tensor], calls: dict[str, Call]) -> Case:
    def check(call: Call) -> None:
        """Compare whole storages, so that a stray write shows."""
        before = [base.clone() for base in bases]
        calls["eager"]()
        expected = [base.clone() for base in bases]
        for base, contents in zip(bases, before, strict=True):
            base.copy_(contents)
        call()
        for base, wanted, contents in zip(bases, expected, before, strict=True):
            _assert_same_bits(base, wanted)
            base.copy_(contents)

    return Case(calls, check, 0, sum(view.nbytes for view in views), in_place=True)


def _value(args: Workload) -> Any:
    value = args.get("value")
    return float(value) if isinstance(value, str) else value


def _fill(workload: Workload, device: torch.device) -> Case:
    base, value, op = _random(workload, device), _value(workload["args"]), torch.ops.fillops.fill_.default
    x = _select(base, workload.get("view"))
    calls = _contenders(lambda x: x.fill_(value), [x], ours=lambda: fo.fill_(x, value), operator=lambda: op(x, value))
    calls["eager"] = lambda: x.fill_(value)
    if fo.backend(x) == "triton":
        from .masked_tail import MaskedFill

        if MaskedFill.takes(x):
            calls["masked"] = MaskedFill(x, value)
    return _in_place_case([base], [x], calls)


def _full(workload: Workload, device: torch.device) -> Case:
    shape, value, dtype = workload["shape"], _value(workload["args"]), getattr(torch, workload["dtype"])
    op = torch.ops.fillops.full.default

    def eager() -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=device)

    calls = _contenders(
        eager,
        [],
        ours=lambda: fo.full(shape, value, dtype=dtype, device=device),
        operator=lambda: op(shape, value, dtype=dtype, device=device),
    )
    calls["eager"] = eager
    return Case(calls, _compare_with(eager), 0, math.prod(shape) * dtype.itemsize)


def _fill_many(workload: Workload, device: torch.device) -> Case:
    specs = [spec for spec in workload["args"]["tensors"] for _ in range(spec["count"])]
    bases, values = [_random(spec, device) for spec in specs], [spec["value"] for spec in specs]
    views = [_select(base, spec["region"]) for base, spec in zip(bases, specs, strict=True)]

    def reference(*views: Tensor) -> None:
        if not any(values):
            torch._foreach_zero_(list(views))
            return
        for view, value in zip(views, values, strict=True):
            view.fill_(value)

    return _in_place_case(bases, views, _contenders(reference, views, ours=lambda: fo.fill_many_(views, values)))


def _torch_pad(args: Workload) -> Callable[[Tensor], Tensor]:
    """``F.pad`` takes one mode, so there is a call for each run of equal modes."""
    widths, mode = args["pad"], args["mode"]
    if isinstance(mode, str):
        return lambda x: F.pad(x, widths, mode, _value(args))
    padded = len(mode)

    def pad(x: Tensor) -> Tensor:
        # Torch's other modes want exactly two dims before the padded ones.
        leading, x = x.shape[:-padded], x.reshape(1, -1, *x.shape[-padded:])
        for name in dict.fromkeys(mode):
            x = F.pad(x, [width if mode[i // 2] == name else 0 for i, width in enumerate(widths)], name)
        return x.reshape(*leading, *x.shape[-padded:])

    return pad


def _pad(workload: Workload, device: torch.device) -> Case:
    x, args = _select(_random(workload, device), workload.get("view")), workload["args"]
    widths, mode, value, op = args["pad"], args["mode"], _value(args), torch.ops.fillops.pad.default
    modes = mode if isinstance(mode, str) else ",".join(mode)
    calls = _contenders(
        _torch_pad(args), [x], ours=lambda: fo.pad(x, widths, mode, value), operator=lambda: op(x, widths, modes, value)
    )
    if isinstance(mode, str):
        calls["eager"] = lambda: F.pad(x, widths, mode, value)
    result = calls["eager"]()
    read = math.prod(map(min, x.shape, result.shape)) * x.itemsize
    return Case(calls, _compare_with(calls["eager"]), read, result.nbytes)


def _pad_backward(workload: Workload, device: torch.device) -> Case:
    x, args = _random(workload, device).requires_grad_(), workload["args"]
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
    x, groups, strided = _random(workload, device), workload["args"]["groups"], workload["args"]["strided"]

    def reference(x: Tensor) -> Tensor:
        members = x.unflatten(1, (-1, groups)).movedim(1, 0) if strided else x.unflatten(1, (groups, -1)).movedim(2, 0)
        return members.contiguous().flatten(1, 2)

    calls = _contenders(reference, [x], ours=lambda: fo.norm_reshape(x, "group", groups, strided=strided))
    return Case(calls, _compare_with(calls["eager"]), x.nbytes, x.nbytes)


_BUILDERS = {"fill_": _fill, "full": _full, "fill_many": _fill_many, "pad": _pad, "reshape": _reshape}

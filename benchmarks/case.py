"""A case as the runner sees it, and the parts that every builder uses."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
    new_plan: Call | None = None
    """Where ``ours`` runs a plan: makes another, and runs it once."""
    input_bytes: int = 0
    """For a norm, what its workspace is compared with."""
    new_bytes: int | None = None
    """What a call allocates for its results, unless that is all that it writes."""


def random_input(spec: Workload, device: torch.device) -> Tensor:
    dtype = getattr(torch, spec["dtype"])
    if dtype.is_floating_point or dtype.is_complex:
        x = torch.randn(spec["shape"], device=device).to(dtype)
    else:
        x = torch.randint(2 if dtype == torch.bool else 100, spec["shape"], dtype=dtype, device=device)
    layout = spec.get("layout", "contiguous")
    return x if layout == "contiguous" else x.contiguous(memory_format=getattr(torch, layout))


def select_view(x: Tensor, view: str | None) -> Tensor:
    return eval(view, {"__builtins__": {}, "x": x}) if view else x


def inputs_with_prefix(workload: Workload, device: torch.device) -> list[Tensor]:
    """The input, and any prefix."""
    x, args = select_view(random_input(workload, device), workload.get("view")), workload["args"]
    if "prefix_frames" not in args:
        return [x]
    layout = args.get("prefix_layout", workload.get("layout", "contiguous"))
    shape = [*x.shape[:2], args["prefix_frames"], *x.shape[3:]]
    return [x, random_input({**workload, "shape": shape, "layout": layout}, device)]


def assert_same_bits(actual: Tensor, expected: Tensor) -> None:
    bits = [t.contiguous().view(torch.uint8) for t in (actual, expected)]
    if actual.shape != expected.shape or not torch.equal(*bits):
        raise AssertionError("the result differs from torch's")


def contenders(reference: Callable[..., Any], inputs: list[Tensor], **ours: Call) -> dict[str, Call]:
    compiled = functools.cache(lambda: torch.compile(reference, dynamic=False))
    return {**ours, "eager": lambda: reference(*inputs), "compiled": lambda: compiled()(*inputs)}


def backward_of(forward: Callable[..., Tensor], inputs: list[Any], grad: Tensor, wanted: int = 1) -> Call:
    """A call that finds the gradients of the first ``wanted`` inputs."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:wanted] if tensor is not None]
    result = functools.cache(lambda: forward(*leaves, *inputs[len(leaves) :]))
    return lambda: torch.autograd.grad(result(), leaves, grad, retain_graph=True)


def compare_with(eager: Call) -> Callable[[Call], None]:
    return lambda call: assert_same_bits(call(), eager())


def in_place_case(
    bases: list[Tensor], written_bytes: int, calls: dict[str, Call], new_plan: Call | None = None
) -> Case:
    def check(call: Call) -> None:
        """Compare whole storages, so that a stray write shows."""
        before = [base.clone() for base in bases]
        calls["eager"]()
        expected = [base.clone() for base in bases]
        for base, contents in zip(bases, before, strict=True):
            base.copy_(contents)
        call()
        for base, wanted, contents in zip(bases, expected, before, strict=True):
            assert_same_bits(base, wanted)
            base.copy_(contents)

    return Case(calls, check, 0, written_bytes, in_place=True, new_plan=new_plan)


def value_of(args: Workload) -> Any:
    value = args.get("value")
    return float(value) if isinstance(value, str) else value

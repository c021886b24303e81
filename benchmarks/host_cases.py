"""Calls on small tensors, whose time is the host's: each of ours through every door, beside torch's own."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fillops as fo

from .case import Call

ops = torch.ops.fillops


class HostCase(NamedTuple):
    """``calls`` has ``"torch"`` and each of our doors, which must all give the same result."""

    name: str
    calls: dict[str, Call]
    repeats: int = 200


class NewShapeCase(NamedTuple):
    name: str
    call: Callable[[Tensor], Any]
    """It takes a ``[2, 32, length]`` input."""


def small_cases(device: str) -> Iterator[HostCase]:
    x, rows = torch.randn(2, 32, 16, 16, device=device), torch.randn(8, 64, 100, device=device).bfloat16()
    yield from _fills(x.clone(), device)
    yield from _pads(x, rows)
    yield from _norms(x)


def _fills(x: Tensor, device: str) -> Iterator[HostCase]:
    view, place = x[..., 3:], torch.device(device)
    yield _doors("fill_", lambda: x.fill_(1.5), lambda: fo.fill_(x, 1.5), lambda: ops.fill_(x, 1.5))
    yield _doors("fill_, view", lambda: view.fill_(2), lambda: fo.fill_(view, 2), lambda: ops.fill_(view, 2))
    yield _doors("zero_", lambda: x.zero_(), lambda: fo.zero_(x), lambda: ops.zero_(x))
    yield _doors(
        "full",
        lambda: torch.full((64, 64), 1.5, device=place),
        lambda: fo.full((64, 64), 1.5, device=place),
        lambda: ops.full((64, 64), 1.5, device=place),
    )


def _pads(x: Tensor, rows: Tensor) -> Iterator[HostCase]:
    def case(name: str, input: Tensor, widths: tuple[int, ...], mode: str, stock: torch.nn.Module) -> HostCase:
        module = fo.nn.Pad(widths, mode)
        return _with_modules(
            name, input, stock, module, lambda x: F.pad(x, widths, mode), lambda x: fo.pad(x, widths, mode),
            lambda x: ops.pad(x, widths, mode),
        )  # fmt: skip

    yield case("pad, constant", x, (1, 1, 1, 1), "constant", torch.nn.ZeroPad2d(1))
    yield case("pad, reflect", x, (1, 1, 1, 1), "reflect", torch.nn.ReflectionPad2d(1))
    yield case("pad, replicate, bf16", rows, (3, 0), "replicate", torch.nn.ReplicationPad1d((3, 0)))
    yield case("pad, crop, bf16", rows, (-96, 0), "constant", torch.nn.ZeroPad1d((-96, 0)))


def _norms(x: Tensor) -> Iterator[HostCase]:
    def modules(name: str, *args: Any, training: bool = True, **options: Any) -> list[Any]:
        kinds = getattr(torch.nn, name), getattr(fo.nn, name.removesuffix("2d"))
        return [kind(*args, **options, device=x.device).train(training) for kind in kinds]

    def case(name: str, pair: list[Any], function: str, arguments: Callable[[Any], tuple[Any, ...]]) -> HostCase:
        args, (torchs, ours, op) = arguments(pair[0]), (getattr(space, function) for space in (F, fo, ops))
        calls = (lambda x: torchs(x, *args), lambda x: ours(x, *args), lambda x: op(x, *args))
        return _with_modules(name, x, pair[0], pair[1], *calls)

    def tracked(module: Any) -> tuple[Any, ...]:
        return module.running_mean, module.running_var, module.weight, module.bias, module.training

    yield case("group norm", modules("GroupNorm", 8, 32), "group_norm", lambda m: (8, m.weight, m.bias))
    yield case("instance norm", modules("InstanceNorm2d", 32, affine=True), "instance_norm", tracked)
    yield case("batch norm, eval", modules("BatchNorm2d", 32, training=False), "batch_norm", tracked)
    yield case("batch norm, training", modules("BatchNorm2d", 32), "batch_norm", tracked)


def _doors(name: str, torchs: Call, function: Call, operator: Call) -> HostCase:
    return HostCase(name, {"torch": torchs, "function": function, "operator": operator})


def _with_modules(name: str, x: Tensor, stock: Any, module: Any, *calls: Callable[[Tensor], Tensor]) -> HostCase:
    """``calls`` are torch's function, ours and our operator. The first two also run with a backward pass."""
    torchs, function, operator = calls
    leaf, grad = x.detach().requires_grad_(), torch.randn_like(torchs(x))
    leaves = [leaf, *stock.parameters()]
    return HostCase(
        name,
        {
            **_doors(name, lambda: torchs(x), lambda: function(x), lambda: operator(x)).calls,
            "torch module": lambda: stock(x),
            "module": lambda: module(x),
            "torch training": lambda: torch.autograd.grad(torchs(leaf), leaves, grad),
            "training": lambda: torch.autograd.grad(function(leaf), leaves, grad),
        },
    )


def fused_cases(device: str) -> Iterator[HostCase]:
    """The step between two convolutions. ``"torch"`` is only its first part, so ``"unfused"`` gives the result."""
    for shape, layout in (((2, 32, 16, 16), torch.contiguous_format), ((1, 256, 32, 32), torch.channels_last)):
        x = torch.randn(shape, device=device).bfloat16().contiguous(memory_format=layout)
        yield _fused(f"{'x'.join(map(str, shape))}, {str(layout).removeprefix('torch.')}", x)


def _fused(name: str, x: Tensor) -> HostCase:
    weight, bias, added = torch.randn(3, x.shape[1], device=x.device).to(x.dtype).unbind()
    args = (x, weight, bias, None, added, None, "group", 8, 1e-5, "silu", (1, 1, 1, 1), "constant", x.dtype)
    return HostCase(
        name,
        {
            "torch": lambda: F.group_norm(x, 8, weight, bias),
            "unfused": lambda: F.pad(F.silu(F.group_norm(x + added[:, None, None], 8, weight, bias)), (1, 1, 1, 1)),
            "fused": lambda: ops._fused_norm(*args),
        },
    )


def list_cases(device: str, count: int = 10_000) -> Iterator[HostCase]:
    tensors = [torch.randn(16 + number % 100, device=device) for number in range(count)]
    calls: dict[str, Call] = {
        "torch": lambda: torch._foreach_zero_(tensors),
        "list": lambda: fo.clear_accumulators(tensors),
    }
    yield HostCase(f"{count:,} tensors", calls, repeats=3)


def new_shape_cases(device: str) -> Iterator[NewShapeCase]:
    weight, bias, mean, var = (torch.rand(32, device=device) + 0.5 for _ in range(4))
    offsets = torch.tensor([0, 20, 64], device=device)
    fused = (weight, bias, None, mean, None, "group", 8, 1e-5, "silu", (1, 1), "constant", torch.float32)
    yield NewShapeCase("fill_, view", lambda x: fo.fill_(x[..., 3:], 1.5))
    yield NewShapeCase("pad, reflect", lambda x: fo.pad(x, (1, 1), "reflect"))
    yield NewShapeCase("pad to a length", lambda x: fo.pad(x, (0, 4096 - x.shape[2])))
    yield NewShapeCase("pad, backward", lambda x: ops._pad_backward(x, (1, 1), "reflect"))
    yield NewShapeCase("pad_packed", lambda x: fo.pad_packed(x.view(-1, 64), offsets, x.shape[2]))
    yield NewShapeCase("group norm", lambda x: fo.group_norm(x, 8, weight, bias))
    yield NewShapeCase("batch norm, eval", lambda x: fo.batch_norm(x, mean, var, weight, bias))
    yield NewShapeCase("channel norm", lambda x: fo.channel_norm(x, weight, bias))
    yield NewShapeCase("fused norm", lambda x: ops._fused_norm(x, *fused))

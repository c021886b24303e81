"""Builders for norms, their gradients and their statistics."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fillops as fo

from .case import Call, Case, Workload, backward_of, contenders, inputs_with_prefix, random_input

Function = Callable[..., Tensor]


def _running(x: Tensor) -> list[Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [torch.full(x.shape[1:2], value, dtype=dtype, device=x.device) for value in (0.25, 1.5)]


def _torch_norm(args: Workload, x: Tensor) -> Function:
    """The norm as models write it in torch."""
    kind, eps, groups, running = args["norm"], args["eps"], args.get("groups", 1), _running(x)

    def norm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if kind == "group" and args.get("per_frame"):
            frames = F.group_norm(x.transpose(1, 2).flatten(0, 1), groups, weight, bias, eps)
            return frames.unflatten(0, (x.shape[0], -1)).transpose(1, 2)
        if kind == "group":
            return F.group_norm(x, groups, weight, bias, eps)
        if kind == "instance":
            return F.instance_norm(x, weight=weight, bias=bias, eps=eps)
        if kind == "batch":
            return F.batch_norm(x, running[0], running[1], weight, bias, args["training"], eps=eps)
        if kind == "channel_layer":
            return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias, eps).movedim(-1, 1)
        return F.rms_norm(x.movedim(1, -1), weight.shape, weight, eps).movedim(-1, 1)

    return _with_epilogue(norm, args)


def _with_epilogue(norm: Function, args: Workload) -> Function:
    def run(x: Tensor, weight: Tensor, bias: Tensor | None, prefix: Tensor | None = None) -> Tensor:
        y = norm(x, weight, bias)
        y = getattr(F, args["act"])(y) if "act" in args else y
        y = y if prefix is None else torch.cat([prefix, y], 2)
        return F.pad(y, args["pad"], args["mode"]) if "pad" in args else y

    return run


def _our_norm(args: Workload, x: Tensor) -> Function:
    kind, eps, (mean, var) = args["norm"], args["eps"], _running(x)
    options = {
        ours: args[name] for ours, name in (("act", "act"), ("pad", "pad"), ("pad_mode", "mode")) if name in args
    }
    groups, per_frame, training = args.get("groups", 1), args.get("per_frame", False), args.get("training", False)

    def norm(x: Tensor, weight: Tensor, bias: Tensor | None, prefix: Tensor | None = None) -> Tensor:
        if kind == "group":
            return fo.group_norm(x, groups, weight, bias, eps, per_frame=per_frame, prefix=prefix, **options)
        if kind == "instance":
            return fo.instance_norm(x, weight=weight, bias=bias, eps=eps, prefix=prefix, **options)
        if kind == "batch":
            return fo.batch_norm(x, mean, var, weight, bias, training, eps=eps, prefix=prefix, **options)
        return fo.channel_norm(x, weight, bias, eps, center=kind == "channel_layer", prefix=prefix, **options)

    return norm


def _liger_norm(args: Workload, x: Tensor) -> Function | None:
    """Liger's GroupNorm with torch's activation and pad, if the ``liger-kernel`` package is installed."""
    if (
        args["norm"] != "group"
        or args.get("per_frame")
        or not x.is_cuda
        or not importlib.util.find_spec("liger_kernel")
    ):
        return None
    function = importlib.import_module("liger_kernel.ops.group_norm").LigerGroupNormFunction
    return _with_epilogue(lambda x, *affine: function.apply(x, *affine, x.shape[1], args["groups"], args["eps"]), args)


def _assert_rounded(actual: Tensor, exact: Tensor) -> None:
    rounding = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=rounding, atol=max(4 * rounding, 1e-4))


def _norm(workload: Workload, device: torch.device) -> Case:
    (x, *prefix), args = inputs_with_prefix(workload, device), workload["args"]
    # cuDNN takes a 16-bit batch norm only with fp32 parameters.
    vector = {"shape": x.shape[1:2], "dtype": "float32" if args["norm"] == "batch" else workload["dtype"]}
    weight, bias = 1 + random_input(vector, device) / 4, random_input(vector, device)
    inputs: list[Any] = [x, weight, None if args["norm"] == "channel_rms" else bias, *prefix]
    ours, reference, liger = _our_norm(args, x), _torch_norm(args, x), _liger_norm(args, x)
    # A norm that reduces over the field reads its inputs twice.
    reads = 1 if args["norm"].startswith("channel") or args.get("training") is False else 2

    def exact() -> list[Any]:
        return [None if tensor is None else tensor.detach().double().contiguous() for tensor in inputs]

    def exactly(*inputs: Any) -> Tensor:
        return _torch_norm(args, inputs[0])(*inputs)

    result = ours(*inputs)
    if "backward" not in workload["family"]:
        calls = contenders(reference, inputs, ours=lambda: ours(*inputs))
        if liger:
            calls["liger"] = lambda: liger(*inputs)
        read = reads * x.nbytes + sum(tensor.nbytes for tensor in prefix)
        return Case(
            calls, lambda call: _assert_rounded(call(), exactly(*exact())), read, result.nbytes, input_bytes=x.nbytes
        )

    grad, wanted = torch.randn_like(result), 3 if args.get("parameters") else 1

    def check(call: Call) -> None:
        _assert_rounded(call(), backward_of(exactly, exact(), grad.double())())

    functions = {"ours": ours, "eager": reference, "liger": liger}
    # With running statistics of its own: eager's backward pass refuses ones that compiled code has since updated.
    functions["compiled"] = lambda *inputs: torch.compile(_torch_norm(args, x), dynamic=False)(*inputs)
    calls = {name: backward_of(function, inputs, grad, wanted) for name, function in functions.items() if function}
    return Case(calls, check, reads * (x.nbytes + grad.nbytes), x.nbytes, input_bytes=x.nbytes)


def _stats(workload: Workload, device: torch.device) -> Case:
    x, kind = random_input(workload, device), workload["args"]["norm"]
    dims = [*{"batch": [0], "layer": [1], "instance": []}[kind], *range(2, x.dim())]

    def reference(x: Tensor) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(x, dims, correction=0)
        return mean.flatten(), (variance + 1e-5).rsqrt().flatten()

    def check(call: Call) -> None:
        for actual, exact in zip(call(), reference(x.double()), strict=True):
            _assert_rounded(actual, exact)

    calls = contenders(reference, [x], ours=lambda: fo.norm_stats(x, kind))
    return Case(calls, check, x.nbytes, sum(result.nbytes for result in calls["ours"]()), input_bytes=x.nbytes)


BUILDERS = {"norm": _norm, "stats": _stats}

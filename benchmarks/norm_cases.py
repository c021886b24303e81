"""Builders for norms, their gradients and their statistics."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fillops as fo

from .case import Call, Case, Workload, backward_of, contenders, inputs_with_prefix, random_input

Operands = dict[str, Tensor]
Function = Callable[[Tensor, Operands], Tensor]
"""It takes the input, and the other tensors by our keywords. The result goes to the first half of any ``buffer``."""


def _running(x: Tensor) -> list[Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [torch.full(x.shape[1:2], value, dtype=dtype, device=x.device) for value in (0.25, 1.5)]


def _enlarged(operand: Tensor, x: Tensor) -> Tensor:
    """An operand of the steps as models line it up with the activations."""
    if operand.dim() <= 2:
        return operand.view(-1, x.shape[1], *[1] * (x.dim() - 2))
    return operand if operand.shape == x.shape else F.interpolate(operand, x.shape[2:])


def _torch_norm(args: Workload, x: Tensor) -> Function:
    """The norm and its steps as models write them in torch."""
    kind, eps, groups, running = args["norm"], args.get("eps", 0), args.get("groups", 1), _running(x)

    def norm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if kind == "none":
            return x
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

    return _with_steps(norm, args)


def _with_steps(norm: Callable[..., Tensor], args: Workload) -> Function:
    def run(x: Tensor, given: Operands) -> Tensor:
        steps = {name: _enlarged(given[name], x) for name in args.get("steps", ())}
        y = norm(x + steps["input_bias"] if "input_bias" in steps else x, given.get("weight"), given.get("bias"))
        y = y * steps["scale"] + steps["shift"] if "scale" in steps else y
        y = y + steps["residual"] if "residual" in steps else y
        if args.get("act") == "snake":
            y = y + (steps["act_arg"] * y).sin().square() / (steps["act_arg"] + 1e-9)
        elif "act" in args:
            y = getattr(F, args["act"])(y)
        y = torch.cat([given["prefix"], y], 2) if "prefix" in given else y
        y = F.pad(y, args["pad"], args["mode"]) if "pad" in args else y
        return given["buffer"][:, : x.shape[1]].copy_(y) if "buffer" in given else y

    return run


def our_norm(args: Workload, x: Tensor) -> Function:
    kind, eps, (mean, var) = args["norm"], args.get("eps", 0), _running(x)
    options = {
        ours: args[name] for ours, name in (("act", "act"), ("pad", "pad"), ("pad_mode", "mode")) if name in args
    }
    norms: dict[str, Callable[..., Tensor]] = {
        "none": fo.epilogue,
        "group": partial(
            fo.group_norm, num_groups=args.get("groups", 1), eps=eps, per_frame=args.get("per_frame", False)
        ),
        "instance": partial(fo.instance_norm, eps=eps),
        "batch": partial(
            fo.batch_norm, running_mean=mean, running_var=var, training=args.get("training", False), eps=eps
        ),
    }
    norm = norms.get(kind, partial(fo.channel_norm, eps=eps, center=kind == "channel_layer"))

    def run(x: Tensor, given: Operands) -> Tensor:
        if "buffer" in given:
            given = dict(given)
            given["out"] = given.pop("buffer")[:, : x.shape[1]]
        return norm(x, **given, **options)

    return run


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
    return _with_steps(lambda x, *affine: function.apply(x, *affine, x.shape[1], args["groups"], args["eps"]), args)


def _assert_rounded(actual: Tensor, exact: Tensor) -> None:
    rounding = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=rounding, atol=max(4 * rounding, 1e-4))


def operands_of(workload: Workload, device: torch.device) -> tuple[Tensor, Operands]:
    (x, *prefix), args = inputs_with_prefix(workload, device), workload["args"]
    # cuDNN takes a 16-bit batch norm only with fp32 parameters.
    vector = {"shape": x.shape[1:2], "dtype": "float32" if args["norm"] == "batch" else workload["dtype"]}
    given = {} if args["norm"] == "none" else {"weight": 1 + random_input(vector, device) / 4}
    if args["norm"] not in ("none", "channel_rms"):
        given["bias"] = random_input(vector, device)
    for name, shape in args.get("steps", {}).items():
        operand = random_input({**workload, "shape": shape} | ({} if shape[2:] else {"layout": "contiguous"}), device)
        given[name] = 1 + operand / 8 if name in ("scale", "act_arg") else operand
    if args.get("into_half"):
        given["buffer"] = random_input({**workload, "shape": [len(x), 2 * x.shape[1], *x.shape[2:]]}, device)
    return x, given | dict(zip(["prefix"], prefix, strict=False))


def _norm(workload: Workload, device: torch.device) -> Case:
    (x, given), args = operands_of(workload, device), workload["args"]
    inputs, liger = [x, *given.values()], _liger_norm(args, x)
    # A norm that reduces over the field reads its input twice.
    reads = 1 if args["norm"].startswith(("channel", "none")) or args.get("training") is False else 2
    steps = sum(given[name].nbytes for name in args.get("steps", ()))

    def flat(function: Function) -> Callable[..., Tensor]:
        return lambda x, *others: function(x, dict(zip(given, others, strict=True)))

    def exact() -> list[Tensor]:
        return [tensor.detach().double().contiguous() for tensor in inputs]

    def exactly(*inputs: Tensor) -> Tensor:
        return flat(_torch_norm(args, inputs[0]))(*inputs)

    ours, reference = our_norm(args, x), flat(_torch_norm(args, x))
    result = ours(x, given)
    if "backward" not in workload["family"]:
        calls = contenders(reference, inputs, ours=lambda: ours(x, given))
        if liger:
            calls["liger"] = lambda: liger(x, given)
        read = reads * x.nbytes + steps + (given["prefix"].nbytes if "prefix" in given else 0)
        check = lambda call: _assert_rounded(call(), exactly(*exact()))  # noqa: E731
        return Case(
            calls, check, read, result.nbytes, input_bytes=x.nbytes, new_bytes=result.nbytes * ("buffer" not in given)
        )

    grad, wanted = torch.randn_like(result), len(inputs) if args.get("parameters") else 1

    def check_gradient(call: Call) -> None:
        (actual, *others), (expected, *exact_others) = call(), backward_of(exactly, exact(), grad.double(), wanted)()
        for other, exact_other in zip(others, exact_others, strict=True):  # Sums cancel, so they are judged as a whole.
            error = float((other - exact_other).norm() / exact_other.norm())
            assert error <= max(2 * torch.finfo(x.dtype).eps, 1e-4), f"a gradient of {other.shape} is off by {error}"
        if args.get("act") in ("relu", "leaky_relu"):  # Within rounding of 0, either slope is right.
            before = flat(_torch_norm({name: arg for name, arg in args.items() if name != "act"}, expected))(*exact())
            expected = torch.where(before.abs() < 1e-5, actual, expected)
        _assert_rounded(actual, expected)

    functions = {"ours": flat(ours), "eager": reference, "liger": liger and flat(liger)}
    # With running statistics of its own: eager's backward pass refuses ones that compiled code has since updated.
    functions["compiled"] = lambda *inputs: torch.compile(flat(_torch_norm(args, x)), dynamic=False)(*inputs)
    calls = {name: backward_of(function, inputs, grad, wanted) for name, function in functions.items() if function}
    return Case(calls, check_gradient, reads * (x.nbytes + grad.nbytes) + steps, x.nbytes + steps, input_bytes=x.nbytes)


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

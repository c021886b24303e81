"""Builders for pads, their gradients and ragged batches."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torch_fillops as fo

from .case import (
    Call,
    Case,
    Workload,
    backward_of,
    compare_with,
    contenders,
    inputs_with_prefix,
    random_input,
    value_of,
)


def _torch_pad(args: Workload) -> Callable[..., Tensor]:
    """``F.pad`` takes one mode, so there is a call for each run of equal modes."""
    widths, mode, value, memory_format = args["pad"], args["mode"], value_of(args), _memory_format(args)

    def mixed(x: Tensor) -> Tensor:
        # Torch's other modes want exactly two dims before the padded ones.
        leading, x = x.shape[: -len(mode)], x.reshape(1, -1, *x.shape[-len(mode) :])
        for name in dict.fromkeys(mode):
            x = F.pad(x, [width if mode[i // 2] == name else 0 for i, width in enumerate(widths)], name)
        return x.reshape(*leading, *x.shape[-len(mode) :])

    def pad(x: Tensor, prefix: Tensor | None = None) -> Tensor:
        x = x if prefix is None else torch.cat([prefix, x], 2)
        x = F.pad(x, widths, mode, value) if isinstance(mode, str) else mixed(x)
        return x if memory_format is None else x.contiguous(memory_format=memory_format)

    return pad


def _memory_format(args: Workload) -> torch.memory_format | None:
    return getattr(torch, args["memory_format"]) if "memory_format" in args else None


def _pad(workload: Workload, device: torch.device) -> Case:
    if workload["family"].startswith("pad_backward"):
        return _pad_backward(workload, device)
    inputs, args, op = inputs_with_prefix(workload, device), workload["args"], torch.ops.fillops.pad.default
    widths, mode, value, memory_format = args["pad"], args["mode"], value_of(args), _memory_format(args)
    modes, reference = mode if isinstance(mode, str) else ",".join(mode), _torch_pad(args)
    x, prefix, *_ = *inputs, None

    def ours(x: Tensor, prefix: Tensor | None = None) -> Tensor:
        return fo.pad(x, widths, mode, value, prefix=prefix, memory_format=memory_format)

    calls = contenders(
        reference,
        inputs,
        ours=lambda: ours(*inputs),
        operator=lambda: op(x, widths, modes, value, prefix, 2, memory_format),
    )
    if isinstance(mode, str) and prefix is None and memory_format is None:  # As users write it, with no call around it.
        calls["ours"], calls["eager"] = lambda: fo.pad(x, widths, mode, value), lambda: F.pad(x, widths, mode, value)
    if workload["family"] == "pad":
        for name, function in (("ours_dynamic", ours), ("compiled_dynamic", reference)):
            calls[name] = _dynamic(function, inputs)
    result = calls["eager"]()
    read = sum(math.prod(map(min, source.shape, result.shape)) for source in inputs) * x.itemsize
    return Case(calls, compare_with(calls["eager"]), read, result.nbytes)


def _dynamic(function: Callable[..., Tensor], inputs: list[Tensor]) -> Call:
    # Dynamo keeps its graphs by code object, so this one needs its own to be compiled apart from the static one.
    compiled = functools.cache(lambda: torch.compile(lambda *tensors: function(*tensors), dynamic=True, fullgraph=True))
    return lambda: compiled()(*inputs)


def _pad_backward(workload: Workload, device: torch.device) -> Case:
    inputs, args = inputs_with_prefix(workload, device), workload["args"]
    x, reference = inputs[0], _torch_pad(args)

    def ours(x: Tensor, prefix: Tensor | None = None) -> Tensor:
        return fo.pad(x, args["pad"], args["mode"], prefix=prefix)

    grad = torch.randn_like(ours(*inputs))

    def check(call: Call) -> None:
        (expected,) = backward_of(reference, [tensor.double() for tensor in inputs], grad.double())()
        # A sum of thousands of terms in fp32 can be off by more than the default allows near zero.
        torch.testing.assert_close(call(), (expected.to(x.dtype),), atol=1e-3, rtol=2 * torch.finfo(x.dtype).eps)

    calls = {
        "ours": backward_of(ours, inputs, grad),
        "deterministic": _deterministically(backward_of(ours, inputs, grad)),
        "eager": backward_of(reference, inputs, grad),
        "compiled": backward_of(lambda *inputs: torch.compile(reference, dynamic=False)(*inputs), inputs, grad),
    }
    read = grad.nbytes * x.numel() // sum(tensor.numel() for tensor in inputs)
    return Case(calls, check, read, x.nbytes)


def _deterministically(call: Call) -> Call:
    def run() -> Any:
        torch.use_deterministic_algorithms(True)
        try:
            return call()
        finally:
            torch.use_deterministic_algorithms(False)

    return run


def _lengths(workload: Workload) -> list[int]:
    """As listed, or drawn from ``shortest`` up to the padded length, which the first one has."""
    args, (batch, max_len, *_) = workload["args"], workload["shape"]
    if "lengths" in args:
        return args["lengths"]
    draw = random.Random(0)
    return [max_len, *(draw.randint(args["shortest"], max_len) for _ in range(batch - 1))]


def _ragged(workload: Workload, device: torch.device) -> Case:
    """torch gets ready-made indices of the items, as in FlashAttention's ``pad_input`` and ``unpad_input``."""
    padded, args, lengths = random_input(workload, device), workload["args"], _lengths(workload)
    (batch, max_len, *item), side, value = padded.shape, args["side"], value_of(args) or 0
    kept = torch.arange(max_len, device=device) < torch.tensor(lengths, device=device)[:, None]
    indices = (kept.flip(1) if side == "left" else kept).flatten().nonzero().flatten()
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    packed, total = padded.flatten(0, 1)[indices], sum(lengths)

    def scatter(packed: Tensor, indices: Tensor) -> Tensor:
        result = packed.new_full((batch * max_len, *item), value)
        result[indices] = packed
        return result.unflatten(0, (batch, max_len))

    if args["op"] == "packed_to_padded":
        calls = contenders(
            scatter, [packed, indices], ours=lambda: fo.pad_packed(packed, offsets, max_len, side=side, value=value)
        )
    elif args["op"] == "padded_to_packed":
        calls = contenders(
            lambda padded, indices: padded.flatten(0, 1).index_select(0, indices),
            [padded, indices],
            ours=lambda: fo.unpad(padded, offsets, total, side=side),
        )
    else:
        sequences, options = (
            [part.clone() for part in packed.split(lengths)],
            (args.get("batch_first", True), value, side),
        )
        calls = contenders(
            lambda *sequences: pad_sequence(list(sequences), *options),
            sequences,
            ours=lambda: fo.pad_sequence(sequences, *options),
        )
    return Case(calls, compare_with(calls["eager"]), packed.nbytes, calls["eager"]().nbytes)


BUILDERS = {"pad": _pad, **dict.fromkeys(("packed_to_padded", "padded_to_packed", "pad_sequence"), _ragged)}

"""The function ``pad``. ``operators.py`` and ``out.py`` have the operators that it calls."""

from collections.abc import Sequence
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.arguments import Value, as_int, as_ints, as_value, check_tensor
from .._library.dispatch import shortcut
from ..geometry.integers import check_int64
from .operators import PAD, PAD_TENSOR, Format
from .out import PAD_OUT, PAD_TENSOR_OUT

Modes = str | Sequence[str]

FLAT_WIDTHS = "list the widths flat and last dim first, or use pad_dims for a lower and an upper width of each dim"

_shortcut, _out_shortcut = shortcut(PAD), shortcut(PAD_OUT)


def pad(
    input: Tensor,
    pad: Sequence[SupportsIndex],
    mode: Modes = "constant",
    value: Value | None = None,
    *,
    prefix: Tensor | None = None,
    prefix_dim: SupportsIndex = 2,
    memory_format: Format = None,
    out: Tensor | None = None,
) -> Tensor:
    """Pad ``input`` by ``pad = (lower, upper, ...)``, last dim first, as ``torch.nn.functional.pad`` does.

    ``mode`` is ``"constant"``, ``"reflect"``, ``"replicate"`` (or ``"edge"``), ``"circular"`` (or ``"wrap"``) or
    ``"symmetric"``, or one name for each pair of widths. Negative widths crop, and widths beyond the input repeat the
    pattern. Elements outside the input along a constant dim are ``value``: a number, or a tensor of one element, which
    gets a gradient. The result is a new tensor in ``memory_format``, by default channels-last if ``input`` is.

    With a ``prefix``, what is padded is ``torch.cat([prefix, input], prefix_dim)``, which is never built. With
    ``out``, the result is written to that view, in its dtype. No tensor of such a call may require grad.

    >>> pad(torch.tensor([[1, 2, 3]]), (2, 0, 0, 1), ("reflect", "constant"), 9)
    tensor([[3, 2, 1, 2, 3],
            [9, 9, 9, 9, 9]])
    """
    widths, modes = as_ints(pad, "pad", FLAT_WIDTHS), mode if type(mode) is str else ",".join(mode_names(mode))
    if memory_format is not None and not isinstance(memory_format, torch.memory_format):
        raise TypeError(f"memory_format must be a torch.memory_format or None, got {memory_format!r}")
    joint = 2
    if prefix is not None:
        check_tensor(input)
        check_tensor(prefix, "prefix")
        joint = as_int(prefix_dim, "prefix_dim")
        if prefix.dtype != input.dtype:
            dtype = torch.promote_types(prefix.dtype, input.dtype)
            prefix, input = prefix.to(dtype), input.to(dtype)
    if not is_dynamo_compiling():
        if out is None:
            result = _shortcut(input, widths, modes, value, prefix, joint, memory_format)
        else:
            result = _out_shortcut(input, widths, modes, value, prefix, joint, memory_format, out)
        if result is not NotImplemented:
            return result
    check_tensor(input)
    check_int64(widths, "pad")
    filler = None if value is None else as_value(value)
    args, has_tensor = (input, widths, modes, filler, prefix, joint, memory_format), isinstance(filler, Tensor)
    if out is None:
        return (PAD_TENSOR if has_tensor else PAD)(*args)
    check_tensor(out, "out")
    return (PAD_TENSOR_OUT if has_tensor else PAD_OUT)(*args, out)


def mode_names(mode: Modes) -> list[str]:
    if isinstance(mode, str):
        return mode.split(",")
    if not isinstance(mode, Sequence) or not all(isinstance(name, str) for name in mode):
        raise TypeError(f"mode must be a name or a sequence of names, got {mode!r}")
    return list(mode)

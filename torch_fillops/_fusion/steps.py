"""The steps that rewritten modules are made of. Activations are ``[B, C, *F]``."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat.modules import widths_of
from .._core.backend import autocasts
from .._norms.fused import fused_add, fused_norm
from .._pad.pad import pad
from ..geometry.integers import row_major, suggested_order

ACTIVATIONS = (nn.SiLU, nn.ReLU, nn.GELU)
_CONVOLUTIONS: dict[int, Any] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def activation_name(module: Any) -> str | None:
    """As a norm's epilogue takes it, or None if that has no such activation."""
    if isinstance(module, nn.GELU):
        return "gelu" if module.approximate == "none" else None
    return "silu" if isinstance(module, nn.SiLU) else "relu" if isinstance(module, nn.ReLU) else None


def unknown_activation(block: Any) -> str | None:
    return None if activation_name(block.nonlinearity) else "its activation has no fused form"


def is_packed(weight: Tensor) -> bool:
    """Quantized and sharded weights are subclasses that their own layer can use, but that may not be rearranged."""
    return hasattr(weight, "__tensor_flatten__")


def drops(dropout: Any) -> bool:
    """Dropout comes between an activation and its pad, so no epilogue can hold both while it is at work."""
    return dropout.training and dropout.p > 0


def is_row_major(x: Tensor) -> bool:
    """Whether torch's operators give a contiguous result for it, and not a channels-last one."""
    return suggested_order(x.shape, x.stride()) == row_major(x.dim())


def contiguous_copy(x: Tensor) -> Tensor:
    return pad(x, (), memory_format=torch.contiguous_format)


def channels_last(x: Tensor) -> Tensor:
    """With the very strides of that layout. torch misjudges a tensor of one frame by those of its unit dims."""
    last = x.movedim(1, -1)
    dense = last.view(last.shape) if last.is_contiguous() else contiguous_copy(last)
    return dense.movedim(-1, 1)


def upsample(x: Tensor, factors: Sequence[int]) -> Tensor:
    """Repeat each element along the dims of ``F``. The result is channels-last, and written in one gather."""
    last, shape = x.movedim(1, -1), list(x.shape)
    for dim in range(len(factors), 0, -1):
        repeated = [*last.shape[: dim + 1], factors[dim - 1], *last.shape[dim + 1 :]]
        last = last.unsqueeze(dim + 1).expand(repeated)
        shape[dim + 1] *= factors[dim - 1]
    return contiguous_copy(last).view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def pad_as_torch(x: Tensor, widths: Sequence[int], mode: str, value: Any, exact: bool, prefix: Any = None) -> Tensor:
    """``F.pad``, after a ``cat``. If ``exact``, torch's own runs wherever its layout, dtype or bits could differ."""
    if exact:
        grows = any(width > 0 for width in widths) or prefix is not None
        same_layout = is_row_major(x) or (mode == "constant" and prefix is None)
        same_elements = x.is_floating_point() and not any(width < 0 for width in widths)
        if not (grows and same_layout and same_elements and (mode == "constant" or not autocasts(x))):
            return F.pad(x if prefix is None else torch.cat([prefix, x], 2), widths, mode, value)
    return pad(x, widths, mode, value, prefix=prefix)


def convolution_dtype(x: Tensor) -> torch.dtype:
    """What autocast would cast ``x`` to for a convolution. A norm can write that at once."""
    return torch.get_autocast_dtype(x.device.type) if autocasts(x) and x.dtype != torch.float64 else x.dtype


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: tuple[str, int | None, float],
    activation: Any,
    *,
    added: Tensor | None = None,
    modulation: Tensor | None = None,
    widths: Sequence[int] = (),
    mode: str = "constant",
    prefix: Tensor | None = None,
) -> Tensor:
    """The input of a convolution. ``statistics`` are the kind of norm, its groups and its ``eps``."""
    dtype = convolution_dtype(x)
    prefix = None if prefix is None else prefix.to(x.device, dtype)
    epilogue = (activation_name(activation), widths, mode, dtype)
    return fused_norm(x, weight, bias, prefix, added, modulation, *statistics, *epilogue)


def group_normalize(x: Tensor, norm: Any, activation: Any, kind: str = "group", **options: Any) -> Tensor:
    """``normalize`` with the settings of a ``GroupNorm``."""
    return normalize(x, norm.weight, norm.bias, (kind, norm.num_groups, norm.eps), activation, **options)


def convolve(x: Tensor, conv: Any, *, padding: Any = None, bias: Tensor | None = None, exact: bool = False) -> Tensor:
    """A convolution module without its bias. torch would add that in a pass of its own, at half the speed of memory."""
    if conv.padding_mode != "zeros":
        x, padding = pad_as_torch(x, widths_of(conv), conv.padding_mode, None, exact), 0
    options = (conv.stride, conv.padding if padding is None else padding, conv.dilation, conv.groups)
    return _CONVOLUTIONS[len(conv.kernel_size)](x, conv.weight, bias, *options)


def convolve_with_bias(x: Tensor, conv: Any, padding: Any = None) -> Tensor:
    if conv.out_channels < 64:  # An image or a latent is too small to be worth a kernel of its own.
        return convolve(x, conv, padding=padding, bias=conv.bias)
    return add(convolve(x, conv, padding=padding), conv.bias)


def add(x: Tensor, bias: Tensor | None, residual: Tensor | None = None, residual_bias: Tensor | None = None) -> Tensor:
    """The sum of the results of one or two convolutions, and of the biases that they still lack."""
    if residual_bias is not None:
        bias = residual_bias if bias is None else bias + residual_bias
    if bias is None:
        return x if residual is None else x + residual
    return fused_add(x, bias, residual)

"""diffusers' ``AutoencoderKLWan``."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._norms.fused import fused_norm
from .._pad.pad import pad
from . import steps
from .coders import AUTOENCODERS, run_channels_last
from .rules import rule

_FAMILY = f"{AUTOENCODERS}.autoencoder_kl_wan.Wan"
_CACHED_FRAMES = 2

run_channels_last(f"{_FAMILY}Encoder3d", f"{_FAMILY}Decoder3d")


def _causal_pad(conv: Any, cache: Tensor | None) -> tuple[tuple[int, ...], Tensor | None, tuple[int, ...]]:
    """The widths along time, the prefix, and the padding of height and width that the convolution adds at no cost."""
    width, _, height, _, frames, _ = conv._padding
    prefix = cache if frames else None
    return (0, 0, 0, 0, frames - (0 if prefix is None else prefix.shape[2]), 0), prefix, (0, height, width)


def _unusual_pad(conv: Any) -> str | None:
    left, right, top, bottom, _, after = conv._padding
    is_usual = left == right and top == bottom and not (after or any(conv.padding)) and conv.padding_mode == "zeros"
    return None if is_usual else "its padding has been changed"


@rule(
    f"{_FAMILY}CausalConv3d",
    does="joins and pads its frames in one pass",
    known=("0112ca92c2a8",),
    keeps_bits=True,
    refuses=_unusual_pad,
)
def causal_conv(conv: Any, x: Tensor, cache_x: Tensor | None = None, *, exact: bool) -> Tensor:
    widths, prefix, padding = _causal_pad(conv, None if cache_x is None else cache_x.to(x.device))
    if exact:
        padded = steps.pad_as_torch(x, (*conv._padding[:4], *widths[4:]), "constant", None, exact, prefix)
        return steps.convolve(padded, conv, bias=conv.bias)
    return steps.convolve_with_bias(pad(x, widths, prefix=prefix) if conv._padding[4] else x, conv, padding)


def _is_faster_with_128(x: Tensor) -> bool:
    """On Hopper, cuDNN takes an older kernel for 96 filters of 16 bits, which needs 1.4 times as long as 128 do."""
    if not x.is_cuda or torch.version.hip or x.dtype.itemsize != 2 or torch.is_grad_enabled():
        return False
    return torch.cuda.get_device_properties(x.device).major == 9


def _convolve(x: Tensor, conv: Any, padding: tuple[int, ...]) -> Tensor:
    """Without the bias. The norm or the sum that follows reads a slice in place."""
    if conv.out_channels != 96 or conv.groups != 1 or steps.is_packed(conv.weight) or not _is_faster_with_128(x):
        return steps.convolve(x, conv, padding=padding)
    filters = F.pad(conv.weight, (0,) * 9 + (32,))
    return F.conv3d(x, filters, None, conv.stride, padding, conv.dilation)[:, :96]


def _rms_parameters(norm: Any) -> tuple[Tensor, Tensor | None, float]:
    """Weight, bias and eps. ``F.normalize`` holds the length of a position at 1e-12 or more."""
    weight = norm.gamma.flatten()
    return weight, norm.bias.flatten() if isinstance(norm.bias, Tensor) else None, 1e-24 / len(weight)


def _unusual_norm(norm: Any) -> str | None:
    has_bias = isinstance(norm.bias, Tensor) or norm.bias == 0
    is_usual = norm.channel_first and has_bias and norm.scale == norm.gamma.numel() ** 0.5
    return None if is_usual else "it is not an RMS norm over dim 1"


@rule(
    f"{_FAMILY}RMS_norm", does="normalises in one pass", known=("f41a0d533661", "6b6ac1f34588"), refuses=_unusual_norm
)
def rms_norm(norm: Any, x: Tensor) -> Tensor:
    weight, bias, eps = _rms_parameters(norm)
    x, dtype = steps.channels_last(x), torch.promote_types(x.dtype, weight.dtype)
    return fused_norm(x, weight, bias, None, None, None, "channel_rms", None, eps, None, (), "constant", dtype)


@rule(
    f"{_FAMILY}ResidualBlock",
    does="fuses its norms, activations, cached frames, biases and residual",
    known=("9d90d10ba707",),
    parts={
        **dict.fromkeys(("norm1", "norm2"), (rms_norm,)),
        **dict.fromkeys(("conv1", "conv2"), (causal_conv,)),
        "conv_shortcut": (causal_conv, nn.Identity),
        "nonlinearity": steps.ACTIVATIONS,
        "dropout": (nn.Dropout,),
    },
    refuses=steps.unknown_activation,
)
def residual_block(block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Any:
    shortcut = None if isinstance(block.conv_shortcut, nn.Identity) else block.conv_shortcut
    if (
        steps.drops(block.dropout)
        or (feat_cache is not None and feat_idx is None)
        or (shortcut and any(shortcut._padding))
    ):
        return NotImplemented
    h = x = steps.channels_last(x)
    added = None
    for norm, conv in ((block.norm1, block.conv1), (block.norm2, block.conv2)):
        weight, bias, eps = _rms_parameters(norm)
        widths, prefix, padding = _causal_pad(conv, None if feat_cache is None else feat_cache[feat_idx[0]])
        statistics = ("channel_rms", None, eps)
        h = steps.normalize(h, weight, bias, statistics, block.nonlinearity, added=added, widths=widths, prefix=prefix)
        if feat_cache is not None:  # After one frame this holds a frame of zeros too, which the next would pad anyway.
            feat_cache[feat_idx[0]] = h[:, :, -_CACHED_FRAMES:].clone()
            feat_idx[0] += 1
        h, added = _convolve(h, conv, padding), conv.bias
    return steps.add(h, added, *((x,) if shortcut is None else (steps.convolve(x, shortcut), shortcut.bias)))


def _unusual_upsample(module: Any) -> str | None:
    doubles = module.mode in ("nearest", "nearest-exact") and module.scale_factor == (2, 2)
    return None if doubles else "it does not repeat each element twice"


@rule(f"{_FAMILY}Upsample", does="upsamples in one gather", known=("11ee1458b1c8",), refuses=_unusual_upsample)
def upsample(module: Any, x: Tensor) -> Tensor:
    return steps.upsample(x, (2, 2))

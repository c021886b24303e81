"""diffusers' ``AutoencoderKLHunyuanVideo``."""

from typing import Any

from torch import Tensor, nn

from .._pad.pad import pad
from . import steps
from .coders import AUTOENCODERS, run_channels_last
from .layers import CONV3D, group_norm
from .rules import rule

_FAMILY = f"{AUTOENCODERS}.autoencoder_kl_hunyuan_video.HunyuanVideo"

run_channels_last(f"{_FAMILY}Encoder3D", f"{_FAMILY}Decoder3D")


@rule(
    f"{_FAMILY}CausalConv3d", does="pads in one pass", known=("8e85a71467a4",), parts={"conv": CONV3D}, keeps_bits=True
)
def causal_conv(module: Any, hidden_states: Tensor, *, exact: bool) -> Tensor:
    padded = steps.pad_as_torch(hidden_states, module.time_causal_padding, module.pad_mode, None, exact)
    return module.conv(padded) if exact else steps.convolve_with_bias(padded, module.conv)


def _norm_and_conv(x: Tensor, norm: Any, act: Any, causal: Any, added: Tensor | None = None) -> Tensor:
    x = steps.group_normalize(x, norm, act, added=added, widths=causal.time_causal_padding, mode=causal.pad_mode)
    return steps.convolve(x, causal.conv)


@rule(
    f"{_FAMILY}ResnetBlockCausal3D",
    does="fuses its norms, activations, causal pads, biases and residual",
    known=("29e500f1f3b8",),
    parts={
        **dict.fromkeys(("norm1", "norm2"), (group_norm,)),
        **dict.fromkeys(("conv1", "conv2"), (causal_conv,)),
        "conv_shortcut": (causal_conv, None),
        "nonlinearity": steps.ACTIVATIONS,
        "dropout": (nn.Dropout,),
    },
    refuses=steps.unknown_activation,
)
def resnet(block: Any, hidden_states: Tensor) -> Any:
    if steps.drops(block.dropout):
        return NotImplemented
    x, act, shortcut = steps.channels_last(hidden_states), block.nonlinearity, block.conv_shortcut
    h = _norm_and_conv(x, block.norm1, act, block.conv1)
    h = _norm_and_conv(h, block.norm2, act, block.conv2, block.conv1.conv.bias)
    if shortcut is None:
        return steps.add(h, block.conv2.conv.bias, x)
    x = pad(x, shortcut.time_causal_padding, shortcut.pad_mode) if any(shortcut.time_causal_padding) else x
    return steps.add(h, block.conv2.conv.bias, steps.convolve(x, shortcut.conv), shortcut.conv.bias)


@rule(
    f"{_FAMILY}UpsampleCausal3D",
    does="upsamples in one gather",
    known=("a5184362946c",),
    refuses=lambda module: None if all(f == int(f) for f in module.upsample_factor) else "its factors are not whole",
)
def upsample(module: Any, hidden_states: Tensor) -> Tensor:
    factors = [int(factor) for factor in module.upsample_factor]
    return module.conv(steps.upsample(hidden_states, factors)[:, :, factors[0] - 1 :])  # The first frame stays single.

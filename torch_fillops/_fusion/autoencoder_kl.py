"""diffusers' ``AutoencoderKL``. Its blocks keep the layout that they are given, since other models use them too."""

from typing import Any

from torch import Tensor, nn

from .._pad.pad import pad
from . import steps
from .coders import AUTOENCODERS, run_channels_last
from .layers import CONV2D, group_norm
from .rules import rule

run_channels_last(f"{AUTOENCODERS}.vae.Encoder", f"{AUTOENCODERS}.vae.Decoder")


def _unusual_block(block: Any) -> str | None:
    if block.time_emb_proj is not None or block.time_embedding_norm == "scale_shift":
        return "it takes a time embedding"
    if block.upsample is not None or block.downsample is not None:
        return "it resamples between its norm and its convolution"
    return steps.unknown_activation(block)


@rule(
    "diffusers.models.resnet.ResnetBlock2D",
    does="fuses its norms, activations, biases and residual",
    known=("3145cf291601", "c269855b8f80"),
    parts={
        **dict.fromkeys(("norm1", "norm2"), (group_norm,)),
        **dict.fromkeys(("conv1", "conv2"), CONV2D),
        "conv_shortcut": (*CONV2D, None),
        "nonlinearity": steps.ACTIVATIONS,
        "dropout": (nn.Dropout,),
    },
    refuses=_unusual_block,
)
def resnet(block: Any, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    if temb is not None or args or kwargs or steps.drops(block.dropout):
        return NotImplemented
    x, act, shortcut = input_tensor, block.nonlinearity, block.conv_shortcut
    h = steps.convolve(steps.group_normalize(x, block.norm1, act), block.conv1)
    h = steps.group_normalize(h, block.norm2, act, added=block.conv1.bias)
    h = steps.convolve(h, block.conv2)
    h = steps.add(h, block.conv2.bias, *((x,) if shortcut is None else (steps.convolve(x, shortcut), shortcut.bias)))
    return h if block.output_scale_factor == 1 else h / block.output_scale_factor


@rule(
    "diffusers.models.upsampling.Upsample2D",
    does="upsamples in one gather",
    known=("aa057cb195e2", "d09386a9460f"),
    parts={"conv": CONV2D, "norm": (None,)},
    concerns=lambda module: module.interpolate and not module.use_conv_transpose,
)
def upsample(module: Any, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Any:
    if output_size is not None or args or kwargs or steps.is_row_major(hidden_states):
        return NotImplemented
    return steps.convolve_with_bias(steps.upsample(hidden_states, (2, 2)), module.conv)


@rule(
    "diffusers.models.downsampling.Downsample2D",
    does="pads in one pass",
    known=("3b44cbd3e195",),
    parts={"conv": CONV2D, "norm": (None,)},
    concerns=lambda module: module.use_conv and module.padding == 0,
)
def downsample(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if args or kwargs else steps.convolve_with_bias(pad(hidden_states, (0, 1, 0, 1)), module.conv)

"""diffusers' ``AutoencoderKLMochi``. Its linear layers make it channels-last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._norms.functions import group_norm as normalize
from . import cogvideox, steps
from .coders import AUTOENCODERS
from .layers import group_norm
from .rules import rule

_FAMILY = f"{AUTOENCODERS}.autoencoder_kl_mochi.Mochi"


@rule(
    f"{_FAMILY}ChunkedGroupNorm3D",
    does="normalises all frames at once, in place",
    known=("2cbc7061eec6",),
    parts={"norm_layer": (group_norm,)},
)
def frame_norm(module: Any, x: Tensor) -> Tensor:
    norm = module.norm_layer
    return normalize(x, norm.num_groups, norm.weight, norm.bias, norm.eps, per_frame=True)


@rule(
    f"{_FAMILY}ResnetBlock3D",
    does="fuses its norms, activations, causal pads, biases and residual",
    known=("37aba83f082c",),
    parts={
        **dict.fromkeys(("norm1", "norm2"), (frame_norm,)),
        **cogvideox.CONVOLUTIONS,
        "nonlinearity": steps.ACTIVATIONS,
    },
    refuses=steps.unknown_activation,
)
def resnet(block: Any, inputs: Tensor, conv_cache: Any = None) -> tuple[Tensor, dict[str, Any]]:
    h, bias, caches = cogvideox.branch(block, x := steps.channels_last(inputs), conv_cache, "frame")
    return steps.add(h, bias, x), caches


@rule(
    f"{_FAMILY}UpBlock3D",
    does="spreads its channels over time and space in one gather",
    known=("a4ff9b897ca8",),
    parts={"proj": (nn.Linear,)},
    refuses=lambda block: "its projection has a packed weight" if steps.is_packed(block.proj.weight) else None,
)
def up_block(block: Any, hidden_states: Tensor, conv_cache: Any = None) -> tuple[Tensor, dict[str, Any]]:
    h, caches = hidden_states, {}
    for number, layer in enumerate(block.resnets):
        name = f"resnet_{number}"
        if torch.is_grad_enabled() and block.gradient_checkpointing:
            h, caches[name] = block._gradient_checkpointing_func(layer, h, (conv_cache or {}).get(name))
        else:
            h, caches[name] = layer(h, conv_cache=(conv_cache or {}).get(name))

    # With the rows of the projection in this order, the channels of each new element lie side by side.
    factors, proj = (block.temporal_expansion, block.spatial_expansion, block.spatial_expansion), block.proj
    weight = proj.weight.unflatten(0, (-1, *factors)).movedim(0, 3).flatten(0, 3)
    bias = None if proj.bias is None else proj.bias.unflatten(0, (-1, *factors)).movedim(0, 3).flatten()
    h = F.linear(h.movedim(1, -1), weight, bias).unflatten(-1, (*factors, -1))
    h = steps.contiguous_copy(h.permute(0, 1, 4, 2, 5, 3, 6, 7))
    return h.flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1), caches

"""diffusers' ``AutoencoderKLCogVideoX``. Mochi shares its causal convolution and its residual branch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._pad.pad import pad
from . import steps
from .coders import AUTOENCODERS, run_channels_last
from .layers import CONV2D, group_norm
from .rules import rule

_FAMILY = f"{AUTOENCODERS}.autoencoder_kl_cogvideox.CogVideoX"
_MOST_ELEMENTS = 2**30
"""Beyond this, the model convolves a tensor in chunks."""

run_channels_last(f"{_FAMILY}Encoder3D", f"{_FAMILY}Decoder3D")


@rule(f"{_FAMILY}SafeConv3d", does="adds its bias in one pass", known=("e60e01cc9bb5",))
def safe_conv(conv: Any, input: Tensor) -> Any:
    return NotImplemented if input.numel() > _MOST_ELEMENTS else steps.convolve_with_bias(input, conv)


def _convolve(x: Tensor, conv: Any) -> tuple[Tensor, Tensor | None]:
    """The result of a safe convolution, and the bias that it still lacks."""
    return (conv(x), None) if x.numel() > _MOST_ELEMENTS else (steps.convolve(x, conv), conv.bias)


def _causal_pad(causal: Any, cache: Tensor | None) -> dict[str, Any]:
    """Without a cache, the first frame repeats."""
    if causal.pad_mode == "replicate":
        return {"widths": causal.time_causal_padding, "mode": "replicate", "prefix": None}
    frames = causal.time_kernel_size - 1
    prefix = cache if frames else None
    return {"widths": (0, 0, 0, 0, frames if prefix is None else 0, 0), "mode": "replicate", "prefix": prefix}


def _next_cache(causal: Any, padded: Tensor) -> Tensor | None:
    return None if causal.pad_mode == "replicate" else padded[:, :, 1 - causal.time_kernel_size :].clone()


@rule(
    f"{_FAMILY}CausalConv3d",
    does="joins and pads its frames in one pass",
    known=("252aea8b1562",),
    methods=("forward", "fake_context_parallel_forward"),
    keeps_bits=True,
    refuses=lambda module: "its pad has been replaced" if "fake_context_parallel_forward" in vars(module) else None,
)
def causal_conv(module: Any, inputs: Tensor, conv_cache: Tensor | None = None, *, exact: bool) -> Any:
    # In the other modes stock makes a `cat`, which keeps channels-last where `F.pad` may not.
    if module.pad_mode != "replicate" and (module.time_kernel_size == 1 or (exact and not steps.is_row_major(inputs))):
        return NotImplemented
    padded = steps.pad_as_torch(inputs, value=None, exact=exact, **_causal_pad(module, conv_cache))
    return module.conv(padded), _next_cache(module, padded)


def _modulation(norm: Any, x: Tensor, zq: Tensor) -> Tensor:
    """A spatial norm's scales and shifts. Its convolutions are pointwise, so they can run before ``zq`` is enlarged."""
    frames, size = x.shape[2], zq.shape[3:]
    if any(many % few != 0 for many, few in zip(x.shape[3:], size, strict=True)):
        size = x.shape[3:]
    if frames > 1 and frames % 2 == 1:
        zq = torch.cat([F.interpolate(zq[:, :, :1], (1, *size)), F.interpolate(zq[:, :, 1:], (frames - 1, *size))], 2)
    else:
        zq = F.interpolate(zq, (frames, *size))
    scales, shifts = norm.conv_y.conv, norm.conv_b.conv
    weight, bias = torch.cat([scales.weight, shifts.weight]).flatten(1), torch.cat([scales.bias, shifts.bias])
    return F.linear(zq.movedim(1, -1).contiguous(), weight, bias).movedim(-1, 1)


def _unusual_norm(norm: Any) -> str | None:
    for conv in (norm.conv_y.conv, norm.conv_b.conv):
        is_pointwise = conv.kernel_size == conv.stride == (1, 1, 1) and conv.groups == 1
        if not is_pointwise or conv.bias is None or steps.is_packed(conv.weight):
            return "its convolutions are not plain pointwise ones"
    return None


@rule(
    f"{_FAMILY}SpatialNorm3D",
    does="computes its scales and shifts at the latent's resolution, and applies them in the norm",
    known=("a448c5183322",),
    parts={"norm_layer": (group_norm,), "conv_y": (causal_conv,), "conv_b": (causal_conv,)}
    | dict.fromkeys(("conv_y.conv", "conv_b.conv"), (safe_conv,)),
    refuses=_unusual_norm,
)
def spatial_norm(norm: Any, f: Tensor, zq: Tensor, conv_cache: Any = None) -> tuple[Tensor, dict[str, Any]]:
    return steps.group_normalize(f, norm.norm_layer, None, modulation=_modulation(norm, f, zq)), {}


CONVOLUTIONS = {
    **dict.fromkeys(("conv1", "conv2"), (causal_conv,)),
    **dict.fromkeys(("conv1.conv", "conv2.conv"), (safe_conv,)),
}


def branch(
    block: Any, h: Tensor, conv_cache: Any, kind: str, zq: Tensor | None = None
) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
    """Both norms and convolutions of a residual block: their result, the bias that it lacks, and the next caches."""
    bias, caches = None, {}
    for norm, causal, name in ((block.norm1, block.conv1, "conv1"), (block.norm2, block.conv2, "conv2")):
        options = _causal_pad(causal, (conv_cache or {}).get(name))
        if zq is not None:
            options["modulation"] = _modulation(norm, h, zq)
        layer = norm if isinstance(norm, nn.GroupNorm) else norm.norm_layer
        h = steps.group_normalize(h, layer, block.nonlinearity, kind, added=bias, **options)
        caches[name] = _next_cache(causal, h)
        h, bias = _convolve(h, causal.conv)
    return h, bias, caches


@rule(
    f"{_FAMILY}ResnetBlock3D",
    does="fuses its norms, activations, cached frames, biases and residual",
    known=("641c196c9c9f",),
    parts={
        **dict.fromkeys(("norm1", "norm2"), (group_norm, spatial_norm)),
        **CONVOLUTIONS,
        "conv_shortcut": (safe_conv, None),
        "nonlinearity": steps.ACTIVATIONS,
        "dropout": (nn.Dropout,),
    },
    refuses=steps.unknown_activation,
)
def resnet(block: Any, inputs: Tensor, temb: Any = None, zq: Tensor | None = None, conv_cache: Any = None) -> Any:
    if temb is not None or steps.drops(block.dropout) or (zq is None) != isinstance(block.norm1, nn.GroupNorm):
        return NotImplemented
    h, bias, caches = branch(block, x := steps.channels_last(inputs), conv_cache, "group", zq)
    residual = (x, None) if block.in_channels == block.out_channels else _convolve(x, block.conv_shortcut)
    return steps.add(h, bias, *residual), caches


def _each_frame(x: Tensor, conv: Any) -> Tensor:
    frames = steps.convolve_with_bias(steps.channels_last(x.transpose(1, 2).flatten(0, 1)), conv)
    return frames.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)


@rule(
    "diffusers.models.upsampling.CogVideoXUpsample3D",
    does="upsamples in one gather, and convolves each frame before it repeats it",
    known=("d1878c01dadb",),
    parts={"conv": CONV2D},
)
def upsample(module: Any, inputs: Tensor) -> Tensor:
    x, frames = _each_frame(steps.upsample(inputs, (1, 2, 2)), module.conv), inputs.shape[2]
    return steps.upsample(x, (2, 1, 1))[:, :, frames % 2 :] if module.compress_time and frames > 1 else x


@rule(
    "diffusers.models.downsampling.CogVideoXDownsample3D",
    does="averages and pads its frames channels-last",
    known=("49b4179a424b",),
    parts={"conv": CONV2D},
)
def downsample(module: Any, x: Tensor) -> Tensor:
    first = None
    if module.compress_time and x.shape[2] > 1:
        single = x.shape[2] % 2
        first, x = x[:, :, :1] if single else None, torch.lerp(x[:, :, single::2], x[:, :, single + 1 :: 2], 0.5)
    return _each_frame(pad(x, (0, 1, 0, 1), prefix=first, memory_format=torch.channels_last_3d), module.conv)

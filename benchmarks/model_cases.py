"""The models of the benchmarks, with random weights."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class ModelCase(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    """Of the input, as is ``other_shape``: the second resolution."""
    other_shape: tuple[int, ...]
    run: Callable[[Any, Tensor], Tensor]
    compiled_part: str | None = None
    """The submodule that ``torch.compile`` is given. Of the cases without a loss, the chart has those with one."""
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """Of the result and the input. With it, a call is a forward and a backward pass."""
    autocasts: bool = False
    """Whether the weights and the input stay in fp32."""
    is_captured: bool = False
    """Whether each contender is timed as the replay of a CUDA graph. Ours then have ``always=True``."""

    def prepared(self) -> tuple[nn.Module, Tensor, Tensor]:
        """The model on the GPU, and an input of each shape. Every process gets the same."""
        torch.manual_seed(0)
        with torch.device("cuda"):
            dtype = torch.float32 if self.autocasts else torch.bfloat16
            model = nn.Module.to(self.build(), "cuda", dtype)
            return model, torch.randn(self.shape).to(dtype), torch.randn(self.other_shape).to(dtype)

    def call(self, model: Any, x: Tensor) -> Tensor:
        if self.loss is None:
            return self.run(model, x)
        model.zero_grad()
        x.grad = None
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.autocasts):
            loss = self.loss(result := self.run(model, x), x)
        loss.backward()
        return result.detach()


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + self[0](input)


def generator(width: int = 64, blocks: int = 9) -> nn.Module:
    """The ResNet generator of CycleGAN (Zhu et al., 2017)."""

    def normed(conv: Any) -> list[nn.Module]:
        return [conv, nn.InstanceNorm2d(conv.out_channels), nn.ReLU(True)]

    def block(channels: int) -> nn.Module:
        first, second = ([nn.ReflectionPad2d(1), *normed(nn.Conv2d(channels, channels, 3))] for _ in range(2))
        return _Residual(nn.Sequential(*first, *second[:-1]))

    return nn.Sequential(
        nn.ReflectionPad2d(3),
        *normed(nn.Conv2d(3, width, 7)),
        *(layer for n in (width, 2 * width) for layer in normed(nn.Conv2d(n, 2 * n, 3, 2, 1))),
        *(block(4 * width) for _ in range(blocks)),
        *(layer for n in (2 * width, width) for layer in normed(nn.ConvTranspose2d(2 * n, n, 3, 2, 1, 1))),
        nn.ReflectionPad2d(3),
        nn.Conv2d(width, 3, 7),
        nn.Tanh(),
    )


class UNet3d(nn.Module):
    """The usual U-Net of medical segmentation: instance norms, leaky ReLUs, and skips that are joined by ``cat``."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 320, 320), classes: int = 3) -> None:
        super().__init__()

        def stage(before: int, width: int, stride: int) -> nn.Module:
            convs = nn.Conv3d(before, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1)
            steps = ((conv, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(inplace=True)) for conv in convs)
            return nn.Sequential(*itertools.chain(*steps))

        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([stage(1, widths[0], 1), *(stage(few, many, 2) for few, many in pairs)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(many, few, 2, 2) for few, many in reversed(pairs))
        self.merge = nn.ModuleList(stage(2 * few, few, 1) for few, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := stage(x) for stage in self.down][:-1]
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


@torch.no_grad()
def _call(model: Any, x: Tensor) -> Tensor:
    return model(x)


@torch.no_grad()
def _decode(vae: Any, latent: Tensor) -> Tensor:
    return vae.decode(latent).sample


@torch.no_grad()
def _decode_frames(vae: Any, latents: Tensor) -> Tensor:
    return vae.decode(latents, num_frames=len(latents)).sample


@torch.no_grad()
def _encode(vae: Any, sample: Tensor) -> Tensor:
    return vae.encode(sample).latent_dist.mode()


def _decode_tiles(vae: Any, latent: Tensor) -> Tensor:
    vae.enable_tiling()
    return _decode(vae, latent)


@torch.no_grad()
def _denoise(unet: Any, latent: Tensor) -> Tensor:
    text = torch.arange(77 * 768, device=latent.device).sin().view(77, 768).to(latent.dtype)
    return unet(latent, text[0, :1], text.expand(len(latent), -1, -1).contiguous()).sample


def _forward(model: Any, x: Tensor) -> Tensor:
    return model(x)


def _reconstruct(vae: Any, images: Tensor) -> Tensor:
    return vae.decode(vae.encode(images).latent_dist.mode()).sample


def _reconstruct_in_checkpoints(vae: Any, images: Tensor) -> Tensor:
    vae.enable_gradient_checkpointing()
    return _reconstruct(vae, images)


def _decode_with_gradient(vae: Any, latent: Tensor) -> Tensor:
    return vae.decode(latent.requires_grad_()).sample


def _distance(result: Tensor, x: Tensor) -> Tensor:
    return (result - x).abs().mean()


def _cross_entropy(logits: Tensor, images: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, torch.arange(len(images), device=images.device))


def _brightness(images: Tensor, latent: Tensor) -> Tensor:
    """It stands for a reward."""
    return images.square().mean()


def _diffusers(name: str, **config: Any) -> Callable[[], nn.Module]:
    """A weight norm that is built in grad mode cannot be copied."""
    return torch.no_grad()(lambda: getattr(importlib.import_module("diffusers"), name)(**config).eval())


def _timm(name: str, **config: Any) -> Callable[[], nn.Module]:
    return lambda: importlib.import_module("timm").create_model(name, **config).eval()


def _case(
    title: str,
    build: Callable[[], nn.Module],
    shape: tuple[int, ...],
    other: tuple[int, ...],
    run: Callable[[Any, Tensor], Tensor] = _decode,
    compiled_part: str | None = None,
) -> ModelCase:
    """``other`` has the last sizes of the second resolution."""
    return ModelCase(title, build, shape, (*shape[: len(shape) - len(other)], *other), run, compiled_part)


def _vae(title: str, name: str, shape: tuple[int, ...], other: tuple[int, int], **config: Any) -> ModelCase:
    return _case(title, _diffusers(name, **config), shape, other, _decode, "decoder")


_WIDTHS: dict[str, Any] = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "layers_per_block": 2,
}
_KL = _diffusers("AutoencoderKL", **_WIDTHS, up_block_types=("UpDecoderBlock2D",) * 4, sample_size=512)
_SANA: dict[str, Any] = {
    **dict.fromkeys(("encoder_block_types", "decoder_block_types"), ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3),
    "upsample_block_type": "interpolate",
}
_WAN, _COGVIDEOX = _diffusers("AutoencoderKLWan"), _diffusers("AutoencoderKLCogVideoX")
_HUNYUAN_15 = _diffusers("AutoencoderKLHunyuanVideo15")
_TEMPORAL = _diffusers("AutoencoderKLTemporalDecoder", **_WIDTHS)
_UNET = _diffusers("UNet2DConditionModel", cross_attention_dim=768)
_RESNET = _timm("resnet50", zero_init_last=False)

INFERENCE_CASES = {
    "kl": _case("AutoencoderKL", _KL, (1, 4, 128, 128), (96, 168), _decode, "decoder"),
    "wan": _vae("Wan", "AutoencoderKLWan", (1, 16, 3, 60, 104), (48, 64)),
    "hunyuan": _vae("HunyuanVideo", "AutoencoderKLHunyuanVideo", (1, 16, 4, 32, 32), (24, 40)),
    "cogvideox": _vae("CogVideoX", "AutoencoderKLCogVideoX", (1, 16, 3, 60, 90), (48, 64)),
    "mochi": _vae("Mochi", "AutoencoderKLMochi", (1, 12, 2, 60, 106), (48, 64)),
    "qwen": _vae("QwenImage", "AutoencoderKLQwenImage", (1, 16, 1, 166, 166), (116, 208)),
    "ltx": _vae("LTXVideo", "AutoencoderKLLTXVideo", (1, 128, 10, 16, 22), (15, 26)),
    "ltx2": _vae("LTX2Video", "AutoencoderKLLTX2Video", (1, 128, 8, 16, 24), (15, 26), decoder_causal=False),
    # Its middle block builds a mask in a loop of thousands of steps, which Dynamo would unroll.
    "hunyuan15": _case("HunyuanVideo15", _HUNYUAN_15, (1, 32, 3, 30, 53), (24, 40), _decode, "decoder.up_blocks"),
    "dc": _vae("AutoencoderDC", "AutoencoderDC", (1, 32, 32, 32), (24, 42), **_SANA),
    "temporal": _case("TemporalDecoder", _TEMPORAL, (4, 4, 72, 128), (64, 96), _decode_frames, "decoder"),
    "unet3d": _case("3-d U-Net", lambda: UNet3d().eval(), (2, 1, 128, 128, 128), (96, 160), _call, ""),
    "resnet": _case("ResNet-50", _RESNET, (256, 3, 224, 224), (192, 256), _call, ""),
    "unet": _case("Stable Diffusion 1.5's U-Net", _UNET, (8, 4, 64, 64), (48, 80), _denoise, ""),
    "kl_encode": _case("AutoencoderKL, encoding", _KL, (1, 3, 1024, 1024), (768, 1344), _encode),
    "wan_encode": _case("Wan, encoding", _WAN, (1, 3, 9, 480, 832), (384, 512), _encode),
    "kl_tiles": _case("AutoencoderKL, in tiles", _KL, (1, 4, 192, 192), (144, 240), _decode_tiles),
    "oobleck": _case("Oobleck, an audio codec", _diffusers("AutoencoderOobleck"), (1, 64, 1024), (768,)),
    "convnext": _case("ConvNeXt-T", _timm("convnext_tiny"), (128, 3, 224, 224), (192, 256), _call),
    "efficientnet": _case("EfficientNet-B0", _timm("efficientnet_b0"), (256, 3, 224, 224), (192, 256), _call),
    "vit": _case("ViT-B/16, a transformer", _timm("vit_base_patch16_224"), (32, 3, 224, 224), (), _call),
    "resnet_1": _case("ResNet-50, batch 1", _RESNET, (1, 3, 224, 224), (192, 256), _call),
    "kl_small": _case("AutoencoderKL, small", _KL, (1, 4, 16, 16), (12, 20)),
    "unet_1": _case("Stable Diffusion 1.5's U-Net, batch 1", _UNET, (1, 4, 64, 64), (48, 80), _denoise),
}

_TRAINED = {
    "kl": _case("AutoencoderKL", _KL, (2, 3, 512, 512), (384, 640), _reconstruct),
    "wan": _case("Wan", _WAN, (1, 3, 5, 256, 256), (192, 320), _reconstruct),
    "cogvideox": _case("CogVideoX", _COGVIDEOX, (1, 3, 9, 256, 256), (192, 320), _reconstruct),
    "unet3d": _case("3-d U-Net", UNet3d, (2, 1, 128, 128, 128), (96, 160), _forward, ""),
    "resnet": _case("ResNet-50", lambda: _RESNET().train(), (128, 3, 224, 224), (192, 256), _forward, ""),
    "generator": _case("CycleGAN generator", generator, (16, 3, 256, 256), (192, 320), _forward, ""),
}
_TRAINED = {
    name: case._replace(loss=_cross_entropy if name == "resnet" else _distance) for name, case in _TRAINED.items()
}


def _frozen(title: str, build: Callable[[], nn.Module], shape: tuple[int, ...], other: tuple[int, int]) -> ModelCase:
    case = _case(f"{title}, frozen decoder", lambda: build().requires_grad_(False), shape, other, _decode_with_gradient)
    return case._replace(loss=_brightness)


TRAINING_CASES = {
    **{"generator" if name == "generator" else f"{name}_training": case for name, case in _TRAINED.items()},
    **{
        f"{name}_autocast": case._replace(title=f"{case.title}, autocast", compiled_part=None, autocasts=True)
        for name, case in _TRAINED.items()
    },
    "kl_checkpointed": _TRAINED["kl"]._replace(title="AutoencoderKL, checkpoints", run=_reconstruct_in_checkpoints),
    "kl_frozen": _frozen("AutoencoderKL", _KL, (1, 4, 128, 128), (96, 168)),
    "wan_frozen": _frozen("Wan", _WAN, (1, 16, 3, 32, 56), (40, 40)),
    **{
        f"{name}_graph": case._replace(title=f"{case.title}, CUDA graph", compiled_part=None, is_captured=True)
        for name, case in _TRAINED.items()
        if name in ("wan", "resnet", "generator")
    },
}
CASES = INFERENCE_CASES | TRAINING_CASES


def _large(name: str, size: str, *shape: int) -> ModelCase:
    case = INFERENCE_CASES[name]
    return case._replace(title=f"{case.title}, {size}", shape=(*case.shape[:2], *shape))


LARGE_CASES = {
    **{f"kl_{side}": _large("kl", f"{side} x {side}", side // 8, side // 8) for side in (1024, 4096)},
    "qwen": _large("qwen", "1328 x 1328", 1, 166, 166),
    "qwen_2656": _large("qwen", "2656 x 2656", 1, 332, 332),
    "wan": _large("wan", "9 frames of 720p", 3, 90, 160),
    "wan_long": _large("wan", "81 frames of 720p", 21, 90, 160),
    "cogvideox": _large("cogvideox", "9 frames of 720p", 3, 90, 160),
    "cogvideox_long": _large("cogvideox", "25 frames of 720p", 7, 90, 160),
    "hunyuan": _large("hunyuan", "13 frames of 720p", 4, 90, 160),
    "ltx": _large("ltx", "73 frames of 704 x 1280", 10, 22, 40),
    "dc": _large("dc", "2048 x 2048", 64, 64),
    "kl_8192": _large("kl", "8192 x 8192", 1024, 1024),
}
"""The decodes of ``benchmarks.strips`` and ``benchmarks.bands``."""

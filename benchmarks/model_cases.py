"""The models of ``benchmarks.models``, with random weights."""

from collections.abc import Callable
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
    compiled_part: str
    """The submodule that ``torch.compile`` is given."""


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


def _training_step(model: Any, images: Tensor) -> Tensor:
    """Forward, backward and SGD. Its rate is 0, so that every contender has the same weights."""
    model.zero_grad()
    result = model(images)
    (result - images).abs().mean().backward()
    parameters = list(model.parameters())
    with torch.no_grad():  # `torch.optim` would import the compiler, within the time of our first call.
        torch._foreach_add_(parameters, [parameter.grad for parameter in parameters], alpha=0)
    return result.detach()


def _decode(vae: Any, latent: Tensor) -> Tensor:
    with torch.no_grad():
        return vae.decode(latent).sample


def _vae(title: str, name: str, shape: tuple[int, ...], other: tuple[int, int], **config: Any) -> ModelCase:
    def build() -> nn.Module:
        import diffusers

        return getattr(diffusers, name)(**config).eval()

    return ModelCase(title, build, shape, (*shape[:-2], *other), _decode, "decoder")


_STABLE_DIFFUSION: dict[str, Any] = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
CASES = {
    "kl": _vae("AutoencoderKL", "AutoencoderKL", (1, 4, 128, 128), (96, 168), **_STABLE_DIFFUSION),
    "hunyuan": _vae("HunyuanVideo", "AutoencoderKLHunyuanVideo", (1, 16, 4, 32, 32), (24, 40)),
    "cogvideox": _vae("CogVideoX", "AutoencoderKLCogVideoX", (1, 16, 3, 60, 90), (48, 64)),
    "mochi": _vae("Mochi", "AutoencoderKLMochi", (1, 12, 2, 60, 106), (48, 64)),
    "wan": _vae("Wan", "AutoencoderKLWan", (1, 16, 3, 60, 104), (48, 64)),
    "generator": ModelCase("CycleGAN generator", generator, (16, 3, 256, 256), (16, 3, 192, 320), _training_step, ""),
}

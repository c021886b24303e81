"""Small VAEs of the real diffusers classes."""

import copy
import functools

import pytest
import torch

from ..helpers import DEVICE

diffusers = pytest.importorskip("diffusers")

BLOCKS_2D = dict(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2)
SMALL = dict(latent_channels=4, layers_per_block=1, norm_num_groups=2)
WAN = dict(base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True], scale_factor_spatial=2)

# The class, its config, the shape of a latent and that of a sample.
FAMILIES = {
    "kl": ("AutoencoderKL", dict(block_out_channels=(8, 64), **BLOCKS_2D, **SMALL), (2, 4, 3, 5), (2, 3, 6, 10)),
    "hunyuan": (
        "AutoencoderKLHunyuanVideo",
        dict(
            block_out_channels=(8, 8, 16),
            down_block_types=("HunyuanVideoDownBlock3D",) * 3,
            up_block_types=("HunyuanVideoUpBlock3D",) * 3,
            spatial_compression_ratio=4,
            **SMALL,
        ),
        (1, 4, 2, 2, 3),
        (1, 3, 5, 8, 12),
    ),
    "cogvideox": (
        "AutoencoderKLCogVideoX",
        dict(
            block_out_channels=(8, 16),
            down_block_types=("CogVideoXDownBlock3D",) * 2,
            up_block_types=("CogVideoXUpBlock3D",) * 2,
            temporal_compression_ratio=2,
            **SMALL,
        ),
        (1, 4, 5, 2, 3),
        (1, 3, 17, 4, 6),
    ),
    "mochi": (
        "AutoencoderKLMochi",
        dict(
            encoder_block_out_channels=(32, 64),
            decoder_block_out_channels=(32, 64),
            latent_channels=4,
            layers_per_block=(1, 1, 1),
            temporal_expansions=(3,),
            spatial_expansions=(2,),
            add_attention_block=(False, True, True),
        ),
        (1, 4, 2, 2, 3),
        (1, 3, 4, 4, 6),
    ),
    "wan": ("AutoencoderKLWan", WAN, (1, 4, 3, 2, 3), (1, 3, 9, 4, 6)),
    "wan 2.2": (
        "AutoencoderKLWan",
        {
            **WAN,
            "dim_mult": [1, 1],
            "is_residual": True,
            "patch_size": 2,
            "in_channels": 12,
            "out_channels": 12,
            "scale_factor_spatial": 4,
        },
        (2, 4, 2, 2, 3),
        (2, 3, 5, 8, 12),
    ),
}


@functools.cache
def _built(family):
    name, config, *_ = FAMILIES[family]
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        vae = getattr(diffusers, name)(**config).eval()
        for parameter in vae.parameters():
            if parameter.squeeze().dim() == 1:  # Norms start as the identity, and biases too small to be missed.
                parameter.data += 0.3 * torch.randn_like(parameter)
    return vae


def small_vae(family, dtype=torch.float64):
    """The model, a latent and a sample. float64 leaves nothing but a mistake to make a difference."""
    inputs = (torch.randn(shape, device=DEVICE).to(dtype) for shape in FAMILIES[family][2:])
    return torch.nn.Module.to(copy.deepcopy(_built(family)), DEVICE, dtype), *inputs


@torch.no_grad()
def decode(vae, latent):
    return vae.decode(latent).sample


@torch.no_grad()
def encode(vae, sample):
    return vae.encode(sample).latent_dist.parameters

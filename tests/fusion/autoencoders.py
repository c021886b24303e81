"""A small config of every autoencoder of diffusers, and an input for it."""

import copy
import functools
from typing import NamedTuple

import pytest
import torch

from ..helpers import DEVICE

LIBRARY = pytest.importorskip("diffusers.models.autoencoders")


class Small(NamedTuple):
    shape: tuple
    """That of a sample, or of a latent for a model that only decodes."""
    config: dict
    name: str | None = None
    """The class, where that is not the key."""
    decoding: tuple = ()
    """The arguments of ``decode`` after the latent."""


def blocks(name, count=2):
    return dict(down_block_types=(name.format("Down"),) * count, up_block_types=(name.format("Up"),) * count)


IMAGE, VIDEO = (2, 3, 6, 10), (1, 3, 5, 4, 6)
SMALL = dict(latent_channels=4, layers_per_block=1, norm_num_groups=2)
BLOCKS_2D = dict(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2)
KL = dict(block_out_channels=(8, 16), **BLOCKS_2D, **SMALL)
QWEN = dict(base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True])
HUNYUAN = dict(latent_channels=4, layers_per_block=1, block_out_channels=(8, 16, 16), spatial_compression_ratio=4)
H3 = dict(
    **SMALL,
    block_out_channels=(8, 16),
    spatial_downsample_factors=(2, 2),
    temporal_downsample_factors=(2, 2),
    decoder_num_layers=1,
    decoder_num_attention_heads=2,
    decoder_attention_head_dim=24,
)
LTX = dict(
    latent_channels=8,
    block_out_channels=(8, 16),
    layers_per_block=(1, 1, 1),
    decoder_layers_per_block=(1, 1, 1),
    decoder_inject_noise=(False,) * 3,
    patch_size=2,
)
VOCODER = dict(resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1, 3),))

AUTOENCODERS = {
    "AsymmetricAutoencoderKL": Small(
        IMAGE, dict(**BLOCKS_2D, down_block_out_channels=(8, 16), up_block_out_channels=(8, 16), norm_num_groups=2)
    ),
    "AutoencoderDC": Small(
        IMAGE,
        dict(
            latent_channels=4,
            attention_head_dim=4,
            **{f"{side}_block_types": ("ResBlock", "EfficientViTBlock") for side in ("encoder", "decoder")},
            **{f"{side}_block_out_channels": (8, 16) for side in ("encoder", "decoder")},
            **{f"{side}_layers_per_block": (1, 1) for side in ("encoder", "decoder")},
            **{f"{side}_qkv_multiscales": ((), (3,)) for side in ("encoder", "decoder")},
        ),
    ),
    "AutoencoderKL": Small(IMAGE, KL),
    "AutoencoderKLAllegro": Small(
        (1, 3, 4, 8, 8),
        dict(
            **blocks("Allegro{}Block3D"),
            **SMALL,
            block_out_channels=(8, 8),
            temporal_downsample_blocks=(True, False),
            temporal_upsample_blocks=(True, False),
            temporal_compression_ratio=2,
        ),
    ),
    "AutoencoderKLCogVideoX": Small(
        (1, 3, 17, 4, 6),
        dict(**blocks("CogVideoX{}Block3D"), **SMALL, block_out_channels=(8, 16), temporal_compression_ratio=2),
    ),
    "AutoencoderKLCosmos": Small(
        (1, 3, 9, 16, 16),
        dict(
            latent_channels=4,
            encoder_block_out_channels=(8, 8, 8),
            decode_block_out_channels=(8, 8, 8),
            attention_resolutions=(8,),
            resolution=32,
            num_layers=1,
        ),
    ),
    "AutoencoderKLFlux2": Small(IMAGE, KL),
    "AutoencoderKLHunyuanImage": Small(
        (1, 3, 4, 6),
        dict(
            HUNYUAN,
            in_channels=3,
            out_channels=3,
            block_out_channels=(32, 64),
            spatial_compression_ratio=2,
            sample_size=8,
        ),
    ),
    "AutoencoderKLHunyuanImageRefiner": Small((1, 3, 1, 8, 8), HUNYUAN),
    "AutoencoderKLHunyuanVideo": Small(
        (1, 3, 5, 8, 12), dict(**blocks("HunyuanVideo{}Block3D", 3), **HUNYUAN, norm_num_groups=2)
    ),
    "AutoencoderKLHunyuanVideo15": Small((1, 3, 5, 8, 8), HUNYUAN),
    "AutoencoderKLKVAE": Small(
        (1, 3, 4, 6), dict(channels=32, num_enc_blocks=1, num_dec_blocks=1, z_channels=4, ch_mult=(1, 2))
    ),
    "AutoencoderKLKVAEAudio": Small(
        (1, 1, 48),
        dict(
            encoder_dim=4,
            encoder_rates=[2, 3],
            latent_dim=16,
            codebook_dim=4,
            decoder_dim=16,
            decoder_rates=[3, 2],
            attn_num_heads=2,
        ),
    ),
    "AutoencoderKLKVAEVideo": Small(
        (1, 3, 3, 4, 6), dict(ch=32, ch_mult=(1, 2), num_res_blocks=1, z_channels=4, temporal_compress_times=2)
    ),
    "AutoencoderKLLTX2Audio": Small(
        (1, 2, 9, 8),
        dict(base_channels=8, ch_mult=(1, 2), num_res_blocks=1, resolution=16, latent_channels=4, mel_bins=8),
    ),
    "AutoencoderKLLTX2Video": Small(
        (1, 3, 5, 16, 16),
        dict(
            LTX,
            down_block_types=("LTX2VideoDownBlock3D",) * 2,
            decoder_block_out_channels=(16, 32),
            **dict.fromkeys(
                ("spatio_temporal_scaling", "decoder_spatio_temporal_scaling", "upsample_residual"), (True, True)
            ),
            **dict.fromkeys(("downsample_type", "upsample_type"), ("spatiotemporal",) * 2),
            upsample_factor=(2, 2),
            decoder_causal=False,
        ),
    ),
    "AutoencoderKLLTXVideo": Small(
        (1, 3, 5, 8, 8),
        dict(
            LTX,
            down_block_types=("LTXVideoDownBlock3D",) * 2,
            decoder_block_out_channels=(8, 16),
            **dict.fromkeys(("spatio_temporal_scaling", "decoder_spatio_temporal_scaling"), (True, False)),
            downsample_type=("conv",) * 2,
            upsample_residual=(False, False),
            upsample_factor=(1, 1),
        ),
    ),
    "AutoencoderKLMagvit": Small(
        VIDEO,
        dict(
            **SMALL,
            block_out_channels=[8, 16],
            down_block_types=["SpatialTemporalDownBlock3D"] * 2,
            up_block_types=["SpatialTemporalUpBlock3D"] * 2,
        ),
    ),
    "AutoencoderKLMiniMaxH3": Small((1, 3, 22, 8, 8), H3),
    "AutoencoderKLMiniMaxH3Audio": Small(
        (1, 1, 64),
        dict(
            VOCODER,
            encoder_dim=4,
            encoder_rates=(2, 2),
            latent_dim=16,
            latent_channels=4,
            num_attention_heads=2,
            decoder_dim=16,
            decoder_rates=(2, 2),
            decoder_kernel_sizes=(4, 4),
        ),
    ),
    "AutoencoderKLMiniMaxH3Image": Small((1, 3, 8, 8), H3),
    "AutoencoderKLMochi": Small(
        (1, 3, 10, 4, 4),
        dict(
            encoder_block_out_channels=(32, 64),
            decoder_block_out_channels=(32, 64),
            latent_channels=4,
            layers_per_block=(1, 1, 1),
            temporal_expansions=(3,),
            spatial_expansions=(2,),
            add_attention_block=(False, True, True),
        ),
    ),
    "AutoencoderKLPH3Image": Small((1, 3, 1, 8, 8), H3),
    "AutoencoderKLQwenImage": Small((1, 3, 1, 4, 6), QWEN),
    "AutoencoderKLQwenImage21": Small(
        (1, 4, 1, 4, 6), dict(QWEN, decoder_base_dim=8, dim_mult=[1, 1], scale_factor_spatial=2)
    ),
    "AutoencoderKLTemporalDecoder": Small(
        (2, 3, 4, 6),
        dict(down_block_types=("DownEncoderBlock2D",) * 2, block_out_channels=(32, 64), layers_per_block=2),
        decoding=(2,),
    ),
    "AutoencoderKLWan": Small((1, 3, 9, 4, 6), dict(QWEN, scale_factor_spatial=2)),
    "Wan 2.2": Small(
        (2, 3, 5, 8, 12),
        dict(
            QWEN,
            dim_mult=[1, 1],
            is_residual=True,
            patch_size=2,
            in_channels=12,
            out_channels=12,
            scale_factor_spatial=4,
        ),
        "AutoencoderKLWan",
    ),
    "AutoencoderOobleck": Small(
        (1, 2, 64),
        dict(
            encoder_hidden_size=8,
            downsampling_ratios=[2, 4],
            channel_multiples=[1, 2],
            decoder_channels=8,
            decoder_input_channels=4,
        ),
    ),
    "AutoencoderRAE": Small(
        (1, 3, 28, 28),
        dict(
            encoder_hidden_size=64,
            encoder_num_hidden_layers=1,
            decoder_hidden_size=16,
            decoder_num_hidden_layers=1,
            decoder_num_attention_heads=2,
            decoder_intermediate_size=16,
            encoder_input_size=28,
        ),
    ),
    "AutoencoderSAME": Small(
        (1, 2, 64),
        dict(
            patch_size=4,
            encoder_channels=8,
            encoder_c_mults=(2,),
            encoder_strides=(4,),
            encoder_transformer_depths=(1,),
            latent_dim=4,
            dim_heads=8,
        ),
    ),
    "AutoencoderTiny": Small(
        IMAGE,
        dict(
            encoder_block_out_channels=(8, 8),
            decoder_block_out_channels=(8, 8),
            num_encoder_blocks=(1, 1),
            num_decoder_blocks=(1, 1),
        ),
    ),
    "AutoencoderVidTok": Small((1, 3, 4, 8, 8), dict(ch=32, ch_mult=[1, 1, 1], num_res_blocks=1)),
    "ConsistencyDecoderVAE": Small(
        (1, 3, 4, 4),
        dict(
            encoder_block_out_channels=(8, 8),
            encoder_down_block_types=("DownEncoderBlock2D",) * 2,
            decoder_block_out_channels=(8, 8),
            decoder_down_block_types=("ResnetDownsampleBlock2D",) * 2,
            decoder_up_block_types=("ResnetUpsampleBlock2D",) * 2,
            **{f"{side}_layers_per_block": 1 for side in ("encoder", "decoder")},
            **{f"{side}_norm_num_groups": 2 for side in ("encoder", "decoder")},
        ),
    ),
    "Cosmos3AVAEAudioTokenizer": Small(
        (1, 2, 128),
        dict(
            vocoder_input_dim=4,
            dec_dim=4,
            dec_c_mults=(1, 2),
            dec_strides=(2, 4),
            enc_dim=4,
            enc_intermediate_dim=8,
            enc_num_blocks=1,
            enc_n_fft=8,
            enc_hop_length=2,
            enc_latent_dim=8,
            enc_c_mults=(1,),
            enc_strides=(4,),
        ),
    ),
    "Kandinsky6SRVAE": Small(
        (1, 3, 5, 8, 8),
        dict(
            latent_channels=4,
            encoder_block_out_channels=(8, 16, 32),
            decoder_block_out_channels=(8, 16, 32),
            layers_per_block=1,
            temporal_compression_ratio=2,
            temporal_compression_start_level=0,
        ),
    ),
    "LTX2VideoDiffusionDecoderModel": Small(
        (1, 4, 3, 3, 3),
        dict(
            latent_channels=4,
            patch_size=1,
            decoder_head_dim=16,
            decoder_stage_channels=(32, 16, 16, 16, 16),
            decoder_stage_depths=(1,) * 5,
            decoder_stage_kernels=((3, 3, 3),) * 4,
            decoder_upsample_channel_reductions=(2, 1, 1, 1),
            decoder_stage5_kernel=(3, 3, 3),
            decoder_t_emb_dim=16,
            decoder_upsample_strides=((1, 2, 2), (2, 1, 1), (1, 1, 1), (1, 1, 1)),
            spatial_compression_ratio=2,
            temporal_compression_ratio=2,
        ),
    ),
    "LongCatAudioDiTVae": Small(
        (1, 1, 64),
        dict(channels=8, c_mults=[1, 2], strides=[2, 4], latent_dim=4, encoder_latent_dim=8, downsampling_ratio=8),
    ),
    "MMAudioVAE": Small(
        (1, 512),
        dict(
            mel_bins=8,
            latent_channels=4,
            hidden_channels=8,
            channel_multipliers=(1, 2),
            layers_per_block=1,
            n_fft=64,
            hop_length=16,
        ),
    ),
    "MMAudioVocoder": Small(
        (1, 8, 6),
        dict(VOCODER, num_mels=8, upsample_initial_channel=16, upsample_rates=(2, 2), upsample_kernel_sizes=(4, 4)),
    ),
    "MiniMaxMusic3Vocoder": Small(
        (1, 8, 6), dict(latent_channels=8, decoder_input_dim=8, decoder_hidden_dim=16, upsampling_ratios=(2, 2))
    ),
    "VQModel": Small(IMAGE, dict(KL, num_vq_embeddings=8)),
}


@functools.cache
def _built(key):
    small = AUTOENCODERS[key]
    if key == "AutoencoderRAE":
        pytest.importorskip("transformers")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(1)
        model = getattr(LIBRARY, small.name or key)(**small.config).eval()
        for parameter in model.parameters():
            if parameter.squeeze().dim() == 1:  # Norms start as the identity, and biases too small to be missed.
                parameter += 0.3 * torch.randn_like(parameter)
    if key == "AutoencoderKLAllegro":  # It only works in tiles, whose sizes no config sets.
        model.enable_tiling()
        model.kernel = model.stride = small.shape[2:]
        model.tile_overlap_t = model.tile_overlap_h = model.tile_overlap_w = 0
    return model


def small_autoencoder(key, dtype=torch.float64):
    """The model and its input. float64 leaves nothing but a mistake to make a difference."""
    dtype = torch.float32 if key == "MMAudioVAE" else dtype  # Its spectrogram is always in that.
    model = torch.nn.Module.to(copy.deepcopy(_built(key)), DEVICE, dtype)
    return model, torch.randn(AUTOENCODERS[key].shape, device=DEVICE).to(dtype)


def _tensor_in(result):
    while not isinstance(result, torch.Tensor):
        result = result.mode() if hasattr(result, "mode") else result[0]
    return result


def encode(model, sample):
    """For a model that only decodes, the sample is a latent already."""
    torch.manual_seed(2)
    return _tensor_in(model.encode(sample)) if hasattr(model, "encode") else sample


def decode(model, latent, *args):
    torch.manual_seed(2)
    return _tensor_in(getattr(model, "decode", model)(latent, *args))

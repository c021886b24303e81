"""``optimize`` on the models of diffusers, against the same models as they come."""

import copy
import inspect
import io
import re

import pytest
import torch
from matplotlib import cbook, image

import torch_fillops as fo

from ..helpers import DEVICE, ROOT, assert_same_bits, recorded_launches, runs
from .autoencoders import AUTOENCODERS, LIBRARY, decode, encode, small_autoencoder
from .models import assert_as_stock, optimized

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::FutureWarning")]

FAMILIES = [f"AutoencoderKL{name}" for name in ("", "HunyuanVideo", "CogVideoX", "Wan")]
OF_TOKENS = {"LTX2VideoDiffusionDecoderModel", "RFD4ProteinaAutoencoder"}
"""These have no convolution."""


@pytest.fixture(autouse=True)
def _inference(full_precision):
    with torch.no_grad():
        yield


def with_latent(key, dtype=torch.float64):
    model, sample = small_autoencoder(key, dtype)
    return model, encode(model, sample)


def test_the_table_has_every_autoencoder_and_the_package_names_none():
    names = {name for name, member in vars(LIBRARY).items() if inspect.isclass(member)}
    assert names - set(AUTOENCODERS) <= OF_TOKENS
    source = "".join(path.read_text("utf-8") for path in (ROOT / "torch_fillops").rglob("*.py"))
    assert not re.search("|".join([*names, "diffusers", "timm"]), source)


def test_the_autoencoder_of_proteins_is_left_as_it_is():
    options = dict(atom37_mask=[[True] * 37], allowed_residue_types=[0], n_residue_types=1)
    with torch.device("meta"):
        report = fo.optimize(LIBRARY.RFD4ProteinaAutoencoder(**options, nlayers=1))
    assert (report.changed, list(report.left)) == ({}, [""])


@pytest.mark.parametrize("key", AUTOENCODERS)
def test_encoding_and_decoding_give_what_stock_gives(key):
    (model, sample), options = small_autoencoder(key), AUTOENCODERS[key].decoding
    tolerance = 1e-5 if sample.dtype == torch.float64 else 1e-3  # Many compute a few steps in fp32.
    expected = decode(model, latent := encode(model, sample), *options)
    fo.optimize(model)
    with recorded_launches() as launches:
        assert_as_stock(encode(model, sample), latent, tolerance)
        assert_as_stock(decode(model, latent, *options), expected, tolerance)
    assert launches or key in OF_TOKENS


@pytest.mark.parametrize(
    "key", [*FAMILIES, "AutoencoderKLMochi", "AutoencoderKLLTXVideo", "AutoencoderKLHunyuanVideo15"]
)
def test_no_norm_activation_or_pad_of_a_decoder_is_left_to_torch(key):
    model, latent = with_latent(key, torch.float32)
    report = fo.explain(optimized(model).decode, latent[:, :, :3])
    assert not {"group_norm", "normalize", "silu", "pad", "rsqrt"} & {entry.operator for entry in report.unfused}
    assert sum(count for kind, count in report.fused.items() if kind.endswith("norm")) >= 6


@pytest.mark.parametrize("key", FAMILIES[1:])
def test_exact_keeps_the_bits_and_the_layout(key):
    model, sample = small_autoencoder(key, torch.bfloat16)
    ours, latent = optimized(model, exact=True), encode(model, sample)
    with recorded_launches() as launches:
        for run, x in ((encode, sample), (decode, latent)):
            assert_same_bits(result := run(ours, x), expected := run(model, x))
            assert result.stride() == expected.stride()
    assert launches


@pytest.mark.parametrize("key", FAMILIES)
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_accurate_as_the_stock_model(key, autocast):
    model, latent = with_latent(key, torch.bfloat16)
    reference = decode(copy.deepcopy(model).double(), latent.double())
    model, latent = (model.float(), latent.float()) if autocast else (model, latent)
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        result, expected = decode(optimized(model), latent), decode(model, latent)
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    assert (result - reference).norm() <= 1.5 * (expected - reference).norm()


@pytest.mark.parametrize("key", ["AutoencoderKL", "AutoencoderKLWan"])
def test_tiles(key):
    model, latent = with_latent(key)
    if key == "AutoencoderKL":
        model.enable_tiling()
        model.tile_sample_min_size, model.tile_latent_min_size = 8, 4
    else:
        model.enable_tiling(4, 4, 4, 4)
    calls, latent = [], latent[:1, :, : 2 if latent.dim() == 5 else None]
    model.decoder.register_forward_hook(lambda *args: calls.append(None))
    assert_as_stock(decode(optimized(model), latent), decode(model, latent), 1e-5)
    assert len(calls) >= 4


@pytest.mark.parametrize("key", FAMILIES[1:])
def test_a_batch_of_single_frames(key):
    model, latent = with_latent(key)
    frames = torch.cat([latent[:, :, :1], latent[:, :, 1:2]])
    assert_as_stock(decode(optimized(model), frames), decode(model, frames), 1e-5)


@pytest.mark.parametrize("key", FAMILIES)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_training(key, checkpoints):
    model, sample = small_autoencoder(key)
    if checkpoints and model._supports_gradient_checkpointing:
        model.enable_gradient_checkpointing()
    found = []
    for each in (optimized(model.train()), model):
        with torch.enable_grad():
            x = sample[:1, :, :5].clone().requires_grad_()[:, :, : 4 if sample.dim() == 4 else None]
            loss = decode(each, encode(each, x)).square().sum()
            found.append(torch.autograd.grad(loss, [x, *each.parameters()], allow_unused=True))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Wan", "CogVideoX"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("how", ["patched", "subclassed"])
def test_a_changed_causal_convolution_takes_effect(name, exact, how, monkeypatch):
    model, latent = with_latent(f"AutoencoderKL{name}")
    ours, kind, latent = optimized(model, exact=exact), type(model.decoder.conv_in), latent[:, :, :2]
    forward, before = kind.forward, decode(model, latent)

    def changed(self, x, *args, **kwargs):
        return forward(self, x.roll(1, -1), *args, **kwargs)

    if how == "patched":
        monkeypatch.setattr(kind, "forward", changed)
    else:
        for each in (model, ours):
            each.decoder.mid_block.resnets[0].conv2.__class__ = type("Changed", (kind,), {"forward": changed})
    assert_as_stock(decode(ours, latent), expected := decode(model, latent), 0 if exact else 1e-5)
    assert not torch.allclose(expected, before)


def test_a_decoder_leaves_plain_tensors_in_the_cache_that_it_is_given():
    model, latent = with_latent("AutoencoderKLWan")
    caches = [[None] * 32, [None] * 32]
    for decoder, cache in zip((optimized(model).decoder, model.decoder), caches, strict=True):
        for frame in latent[:, :, :2].split(1, 2):
            decoder(frame, feat_cache=cache, feat_idx=[0])
    assert_as_stock(*([entry for entry in cache if torch.is_tensor(entry)] for cache in caches), 1e-5)


def test_layerwise_casting_before_and_after():
    model, latent = with_latent("AutoencoderKL", torch.float32)
    ours = optimized(model)
    for each in (model, ours):
        each.enable_layerwise_casting(torch.bfloat16, torch.float32)
    expected = decode(model, latent)
    fo.optimize(model)
    assert_as_stock([decode(ours, latent), decode(model, latent)], [expected] * 2, 1e-3)


def test_saving_copying_and_restoring(tmp_path):
    model, latent = with_latent("AutoencoderKL", torch.float32)
    expected = decode(ours := optimized(model), latent)
    torch.save(ours, file := io.BytesIO())
    for other in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert [type(module) for module in other.modules()] == [type(module) for module in ours.modules()]
        assert_same_bits(decode(other, latent), expected)
    assert inspect.signature(ours.decode) == inspect.signature(model.decode)
    ours.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, low_cpu_mem_usage=False).to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=True)
    fo.restore(ours)
    assert [type(module) for module in ours.modules()] == [type(module) for module in model.modules()]
    with runs():
        assert_same_bits(decode(ours, latent), decode(model, latent))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("part", ["decode", "decoder", "blocks"])
def test_a_part_compiles_as_one_graph(part):
    model, latent = with_latent("AutoencoderKL")
    ours, options = optimized(model), dict(fullgraph=True, backend="eager")
    if part == "decode":
        ours.decode = torch.compile(ours.decode, **options)
    for module in dict(decode=[], decoder=[ours.decoder], blocks=ours.decoder.up_blocks)[part]:
        module.compile(**options)
    decode(ours, latent)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_stock(decode(ours, latent), decode(model, latent))


def test_a_pipeline_with_a_unet():
    diffusers = pytest.importorskip("diffusers")
    blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"))
    unet = diffusers.UNet2DModel(4, block_out_channels=(8, 16), norm_num_groups=2, layers_per_block=1, **blocks)
    pipeline = diffusers.DDIMPipeline(unet.to(DEVICE).eval(), diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def sample():
        return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images

    expected = sample()
    assert "unet.mid_block.resnets.0" in fo.optimize(pipeline).changed
    report = fo.explain(sample)
    torch.testing.assert_close(report.result, expected, rtol=1e-3, atol=1e-3)
    assert report.fused["group_norm"] == 2 * sum(isinstance(module, torch.nn.GroupNorm) for module in unet.modules())
    fo.restore(pipeline)
    assert not fo.explain(sample).fused


def test_stable_diffusions_own_weights_reconstruct_a_photograph_as_well_as_stock():
    try:
        stock = LIBRARY.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse", low_cpu_mem_usage=False).to(DEVICE)
    except OSError:
        pytest.skip("needs the weights from the Hugging Face Hub")
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photograph = torch.tensor(image.imread(file, "jpg")).permute(2, 0, 1)[None, :, :512] / 127.5 - 1
    x = (photograph if DEVICE == "cuda" else photograph[..., 176:208, 208:240]).contiguous().to(DEVICE)
    with recorded_launches() as launches:
        ours, theirs = (decode(model, encode(model, x)) for model in (optimized(stock), stock))
    assert launches
    assert_as_stock(ours, theirs, 1e-3)
    assert (ours - x).norm() <= 1.001 * (theirs - x).norm() < 0.5 * x.norm()

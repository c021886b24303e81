"""``optimize`` on diffusers' VAEs, against the same models as they come."""

import copy
import inspect
import io
from unittest import mock

import pytest
import torch

import torch_fillops as fo
from torch_fillops._fusion import cogvideox, rules, wan

from ..helpers import BACKEND, DEVICE, assert_same_bits, recorded_launches
from .vaes import FAMILIES, decode, diffusers, encode, small_vae

every_family = pytest.mark.parametrize("family", FAMILIES)
both_ways = pytest.mark.parametrize("run", [decode, encode])


def optimized(vae, **options):
    ours = copy.deepcopy(vae)
    fo.optimize(ours, **options)
    return ours


def assert_close(actual, expected):
    """Wan's stock upsampling rounds to fp32."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def block_of(vae):
    return vae.decoder.up_blocks[0].resnets[0]


def adds_a_residual(launch):
    return hasattr(launch.form, "steps") and bool(launch.form.steps.residual.rows)


@every_family
@both_ways
def test_the_result_is_that_of_the_stock_model(family, run):
    vae, latent, sample = small_vae(family)
    x, ours = latent if run is decode else sample, copy.deepcopy(vae)
    assert fo.optimize(ours).left == {}
    with recorded_launches() as launches, mock.patch("torch.nn.functional.group_norm", side_effect=AssertionError):
        result = run(ours, x)
    expected = run(vae, x)
    assert_close(result, expected)
    assert result.is_contiguous() or not expected.is_contiguous()
    assert BACKEND == "torch" or any(map(adds_a_residual, launches))


@every_family
@both_ways
def test_exact_keeps_the_bits_and_the_layout(family, run):
    vae, latent, sample = small_vae(family, torch.bfloat16)
    x = latent if run is decode else sample
    with recorded_launches() as launches:
        result = run(optimized(vae, exact=True), x)
    assert_same_bits(result, expected := run(vae, x))
    assert result.stride() == expected.stride()
    # The first has nothing exact to gain. The second may stay channels-last, where only torch knows its pad's layout.
    assert launches or BACKEND == "torch" or family == "kl" or (family, run) == ("mochi", encode)


@every_family
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_accurate_as_the_stock_model(family, autocast):
    vae, latent, _ = small_vae(family, torch.bfloat16)
    reference = decode(copy.deepcopy(vae).double(), latent.double())
    vae, latent = (vae.float(), latent.float()) if autocast else (vae, latent)
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        result, expected = decode(optimized(vae), latent), decode(vae, latent)
    assert result.dtype == expected.dtype
    assert (result - reference).norm() <= 1.5 * (expected - reference).norm()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "wan 2.2"])
@both_ways
def test_tiles(family, run):
    vae, latent, sample = small_vae(family)
    x, ratio = (latent if run is decode else sample)[:1], sample.shape[-1] // latent.shape[-1]
    x = x[:, :, : 2 if run is decode else 5] if x.dim() == 5 else x
    if family == "kl":
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = 8, 4
    elif family == "cogvideox":
        vae.enable_tiling(4, 4, 1e-9, 0.5)
        vae.tile_overlap_factor_height = 0
    else:
        sizes = {f"tile_sample_{n}_{side}": 2 * ratio for n in ("min", "stride") for side in ("height", "width")}
        vae.enable_tiling(**sizes)
    calls = []
    (vae.decoder if run is decode else vae.encoder).register_forward_hook(lambda *args: calls.append(None))
    assert_close(run(optimized(vae), x), run(vae, x))
    assert len(calls) >= 4


@pytest.mark.parametrize("family", ["hunyuan", "cogvideox", "wan"])
def test_a_batch_of_single_frames(family):
    vae, latent, sample = small_vae(family)
    for run, x in ((decode, latent), (encode, sample)):
        x = torch.cat([x[:, :, :1], x[:, :, 1:2]])
        assert_close(run(optimized(vae), x), run(vae, x))


def test_hunyuan_in_chunks_of_time():
    vae, latent, _ = small_vae("hunyuan")
    vae.tile_sample_min_num_frames = vae.tile_sample_stride_num_frames = 4
    assert_close(decode(optimized(vae), latent), decode(vae, latent))


def test_cogvideox_with_a_latent_that_does_not_divide_its_activations():
    block = block_of(small_vae("cogvideox")[0])
    x, zq = (torch.randn(2, *shape, device=DEVICE).double() for shape in ((16, 3, 5, 6), (4, 2, 2, 3)))
    with torch.no_grad():
        assert_close(optimized(block)(x, None, zq)[0], block(x, None, zq)[0])


@pytest.mark.parametrize("family", ["cogvideox", "mochi"])
def test_convolutions_that_the_model_splits_get_their_bias_once(family, monkeypatch):
    monkeypatch.setattr(cogvideox, "_MOST_ELEMENTS", 1000)
    vae, latent, _ = small_vae(family)
    assert_close(decode(optimized(vae), latent[:, :, :2]), decode(vae, latent[:, :, :2]))


@pytest.mark.usefixtures("fresh_compiler")
def test_wan_at_the_width_where_it_may_add_filters(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(wan, "_is_faster_with_128", lambda x: True)
    block = type(block_of(small_vae("wan")[0]))(96, 96).to(DEVICE, torch.float16)
    x, ours = torch.randn(1, 96, 2, 3, 4, device=DEVICE, dtype=torch.float16), optimized(block)
    with torch.no_grad():
        found = [ours(x), torch.compile(ours, fullgraph=True, backend="aot_eager")(x)]
        torch.testing.assert_close(found, [block.float()(x.float()).half()] * 2, rtol=5e-3, atol=5e-3)


@every_family
def test_training(family):
    vae, _, sample = small_vae(family)
    if vae.train()._supports_gradient_checkpointing:
        vae.enable_gradient_checkpointing()
    found = []
    for model in (optimized(vae), vae):
        x = sample[:1, :, :5].clone().requires_grad_()[:, :, : 4 if family == "kl" else None]
        loss = model.decode(model.encode(x).latent_dist.mode()).sample.square().sum()
        found.append(torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["kl", "hunyuan", "cogvideox", "wan"])
def test_dropout_still_drops(family):
    vae, latent, _ = small_vae(family)
    ours = optimized(vae)
    for model in (vae, ours):
        block_of(model).dropout.train().p = 1.0
    assert_close(decode(ours, latent[:, :, :2]), decode(vae, latent[:, :, :2]))


@pytest.mark.parametrize("family", ["kl", "hunyuan", "cogvideox", "mochi", "wan"])
@pytest.mark.parametrize("part", ["norm2", "conv1", "nonlinearity"])
def test_a_hook_on_a_fused_part_runs_whenever_it_was_added(family, part):
    def double_input(module, args):
        return (2 * args[0], *args[1:])

    vae, latent, _ = small_vae(family)
    latent, later = latent[:1, :, :2], optimized(vae)
    for model in (vae, later):
        getattr(block_of(model), part).register_forward_pre_hook(double_input)
    assert_close(decode(later, latent), decode(vae, latent))
    assert fo.optimize(vae).left["decoder.up_blocks.0.resnets.0"] == f"its {part} has hooks"


def test_an_adapter_or_a_seamless_pad_that_comes_later_is_honoured():
    vae, latent, _ = small_vae("kl")
    ours = optimized(vae)
    for model in (vae, ours):
        block_of(model).conv1 = torch.nn.Sequential(block_of(model).conv1, torch.nn.Tanh())
        model.decoder.up_blocks[1].resnets[0].conv2.padding_mode = "circular"
    assert_close(decode(ours, latent), decode(vae, latent))


@pytest.mark.parametrize(("family", "layer"), [("mochi", "up_blocks.0.proj"), ("cogvideox", "norm_out.conv_y.conv")])
def test_a_weight_of_a_subclass_is_not_rearranged(family, layer):
    decoder = small_vae(family)[0].decoder
    weight = decoder.get_submodule(layer).weight
    weight.__tensor_flatten__ = None
    assert layer.removesuffix(".conv").rpartition(".")[0] in fo.optimize(decoder).left


def test_layerwise_casting_before_and_after():
    vae, latent, _ = small_vae("kl", torch.float32)
    ours = optimized(vae)
    for model in (vae, ours):
        model.enable_layerwise_casting(torch.bfloat16, torch.float32)
    expected = decode(vae, latent)
    fo.optimize(vae)
    torch.testing.assert_close([decode(ours, latent), decode(vae, latent)], [expected] * 2, rtol=5e-3, atol=5e-3)


@every_family
def test_saving_copying_and_restoring(family, tmp_path):
    vae, latent, _ = small_vae(family, torch.float32)
    ours, latent = optimized(vae), latent[:1, :, :1]
    expected = decode(ours, latent)
    torch.save(ours, file := io.BytesIO())
    for other in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert [type(module) for module in other.modules()] == [type(module) for module in ours.modules()]
        assert_same_bits(decode(other, latent), expected)
    ours.save_pretrained(tmp_path)
    loaded = type(vae).from_pretrained(tmp_path, low_cpu_mem_usage=False).to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0, check_stride=True)
    fo.restore(ours)
    assert [type(module) for module in ours.modules()] == [type(module) for module in vae.modules()]
    assert_same_bits(decode(ours, latent), decode(vae, latent))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("family", ["kl", "hunyuan", "cogvideox", "mochi", "wan"])
@pytest.mark.parametrize("exact", [False, True])
def test_the_decoder_compiles_as_one_graph(family, exact):
    vae, latent, _ = small_vae(family)
    ours = optimized(vae, exact=exact)
    ours.decoder.compile(fullgraph=True, backend="aot_eager" if exact or family != "kl" else "inductor")
    latent = latent[:, :, :2]
    assert_close(decode(ours, latent), decode(vae, latent))


def test_a_version_that_we_do_not_know_is_left_alone(tmp_path, monkeypatch):
    vae, latent, _ = small_vae("hunyuan")
    kind = type(block_of(vae))
    source = "class Changed:\n" + inspect.getsource(kind.forward).replace("+ residual", "- residual")
    (path := tmp_path / "changed.py").write_text(source)
    exec(compile(source, path, "exec"), scope := {"__name__": kind.__module__, "torch": torch})
    ours = optimized(vae)
    torch.save(ours, file := io.BytesIO())
    monkeypatch.setattr(kind, "forward", scope["Changed"].forward)

    expected, report = decode(vae, latent), fo.optimize(ours)
    assert "this version of diffusers" in report.left["decoder.up_blocks.0.resnets.0"]
    assert "decoder.up_blocks.0.resnets.0.conv1" in report.changed
    assert_close(decode(ours, latent), expected)
    assert_close(decode(torch.load(io.BytesIO(file.getvalue()), weights_only=False), latent), expected)


def test_a_fingerprint_sees_code_and_nothing_else():
    def first():
        def forward(x: int, scale=0) -> int:
            """Words."""
            return x * scale

        return forward

    def same():
        def forward(x, scale=0):
            return x * scale  # Other words.

        return forward

    def other():
        def forward(x, scale=1):
            return x * scale

        return forward

    assert rules.fingerprint(first()) == rules.fingerprint(same()) != rules.fingerprint(other())


def test_a_unet_keeps_its_blocks_and_gets_our_norms():
    blocks = dict(down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, layers_per_block=1)
    unet = diffusers.UNet2DModel(block_out_channels=(8, 16), norm_num_groups=2, **blocks).to(DEVICE).double()
    x = torch.randn(1, 3, 4, 4, device=DEVICE).double()
    with torch.no_grad():
        expected, report = unet(x, 5).sample, fo.optimize(unet)
        assert_close(unet(x, 5).sample, expected)
    assert report.left["mid_block.resnets.0"] == "it takes a time embedding"
    assert "mid_block.resnets.0.norm1" in report.changed

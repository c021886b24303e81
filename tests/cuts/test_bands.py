"""``optimize(model, mesh=mesh)`` against stock, on two, three and four gloo ranks. On a GPU they share the card."""

import copy
import functools
import gc
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings

import torch_fillops as fo

from ..fusion.autoencoders import AUTOENCODERS, decode, encode, small_autoencoder
from ..fusion.models import assert_as_stock, check, doubles, fusing_at_any_size, optimized, program
from ..fusion.test_programs import check_program
from ..helpers import DEVICE, recorded_launches
from ..ranks import fixture_of_ranks, mesh, mesh_of, on_every_rank
from .programs import CONVOLUTIONS, PAD_MODES, RANDOM_PROGRAMS, around_a_convolution, decoder

pytestmark = pytest.mark.kernels
fewer_examples = settings(max_examples=settings().max_examples // 3)


ranks = fixture_of_ranks(4)


def on_ranks(body):
    """The body runs on so many ranks as ``count`` says, in inference, and is given their mesh in its place."""

    @functools.wraps(body)
    def run(count, **options):
        if own := mesh_of(count):
            with torch.no_grad(), fusing_at_any_size(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                body(own, **options)

    return on_every_rank(run)


def counts(*numbers):
    return pytest.mark.parametrize("count", numbers)


@fewer_examples
@given(**RANDOM_PROGRAMS)
def test_a_random_program_gives_what_stock_gives(ranks, seed, shape, count, sizes):
    ranks.run(random_program, 2 + seed % 2, seed, shape, count, sizes)


def random_program(world, *choices):
    if own := mesh_of(world):
        with fusing_at_any_size():
            check_program("inference", *choices, mesh=own, low_memory=choices[0] % 5 == 0)


@fewer_examples
@given(options=CONVOLUTIONS)
def test_any_convolution_pad_and_upsampling(ranks, options):
    ranks.run(convolution, options)


@torch.no_grad()
def convolution(options):
    function, x = around_a_convolution(**options)
    with fusing_at_any_size():
        report = fo.explain(program(function, mesh=mesh()), x)
    assert_as_stock(report.result, function(x))
    assert report.collectives["partials"] == report.collectives["gathers"] == 1


@counts(3)
@pytest.mark.parametrize(
    "key", [f"AutoencoderKL{name}" for name in ("", "Wan", "CogVideoX", "HunyuanVideo", "LTXVideo")]
)
@on_ranks
def test_no_operator_of_an_autoencoder_gathers(count, key):
    (model, sample), options = small_autoencoder(key), AUTOENCODERS[key].decoding
    expected = decode(model, latent := encode(model, sample), *options)
    report = fo.explain(decode, optimized(model, mesh=count), latent, *options)
    assert_as_stock(report.result, expected, 1e-5)
    assert report.sent["borders"]
    assert not any("gathered" in entry.reason for entry in report.unfused)


@counts(2, 4)
@pytest.mark.parametrize("mode", ["zeros", PAD_MODES[-1]])
@on_ranks
def test_only_borders_and_partials_are_sent_before_the_result(count, mode):
    with recorded_launches() as launches:
        report = check(decoder(blocks=1, mode=mode).forward, doubles(1, 2, 8, 3), mesh=count)
    assert launches
    inner, others, row = 0 < count.get_local_rank() < count.size() - 1, count.size() - 1, 4 * 6 * 8
    assert report.collectives == {"shapes": 1, "borders": 4, "partials": 2, "gathers": 1}
    assert report.sent["borders"] == (1 + inner) * 3 * row // 2 + (2 if inner or mode != "zeros" else 1) * 2 * row
    assert report.sent["partials"] == 2 * 4 * 2 * 8 * others
    assert report.sent["gathers"] == 16 // count.size() * 6 * 8 * others


@counts(2)
@on_ranks
def test_bands_combine_with_strips(count):
    report = check(decoder(blocks=1).forward, doubles(1, 2, 4, 2), mesh=count, low_memory=True)
    assert report.fused["strip"]
    assert report.sent["borders"]


@counts(3)
@on_ranks
def test_a_step_may_read_one_tensor_both_in_bands_and_across_them(count):
    def function(x):
        y = F.conv2d(x, weight, padding=1)
        return torch.maximum(y, y.transpose(2, 3))

    weight = doubles(2, 2, 3, 3)
    assert check(function, doubles(1, 2, 7, 7), mesh=count).collectives["steps that mix rows"] == 1


@counts(4)
@on_ranks
def test_a_tensor_with_fewer_rows_than_ranks_is_computed_whole(count):
    weight = doubles(2, 2, 3, 3)
    report = check(lambda x: F.conv2d(F.conv2d(x, weight), weight), doubles(1, 2, 7, 5), mesh=count)
    assert report.collectives == {"shapes": 1, "steps that mix rows": 1}


@counts(3)
@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.3}, {"attn_mask": (20, 20)}, {"attn_mask": (1, 1, 1, 20)}], ids=str
)
@on_ranks
def test_attention_keeps_its_own_queries(count, options):
    weight, matrix = doubles(12, 2, 1, 1), doubles(4, 4)
    options = {name: doubles(*option) if name == "attn_mask" else option for name, option in options.items()}

    def function(x):
        q, k, v = F.conv2d(x, weight).flatten(2).transpose(1, 2).chunk(3, 2)
        heads = (each.unflatten(2, (2, 2)).transpose(1, 2) for each in (F.layer_norm(q, (4,)), k, v))
        attended = F.scaled_dot_product_attention(*heads, **options)
        return attended, F.linear(attended.transpose(1, 2).flatten(2), matrix).abs()

    report = check(function, doubles(2, 2, 5, 4), mesh=count)
    assert (report.collectives["keys and values"], report.collectives["gathers"]) == (2, 2)


@pytest.mark.gpu
@counts(4)
@on_ranks
def test_one_wide_head_keeps_its_own_queries(count):
    weight, x = (torch.randn(shape, device=DEVICE).bfloat16() / 4 for shape in ((264, 8, 1, 1), (1, 8, 41, 27)))

    def function(x):
        tokens = F.conv2d(x, weight).flatten(2).transpose(1, 2).contiguous()[:, None]
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    report = fo.explain(program(function, mesh=count), x)
    torch.testing.assert_close(report.result, function(x), atol=0.02, rtol=0.02)
    assert report.fused["attention by products"] == 1


@counts(2)
@on_ranks
def test_explain_names_an_operator_that_gathers(count):
    weight = doubles(2, 2, 3, 3)
    report = check(lambda x: F.conv2d(F.conv2d(x, weight).cumsum(2), weight), doubles(1, 2, 8, 5), mesh=count)
    (entry,) = (entry for entry in report.unfused if "gathered" in entry.reason)
    assert (entry.operator, entry.bytes, entry.calls) == ("cumsum", 2 * 3 * 3 * 8, 1)
    assert "1 x cumsum" in repr(report)
    assert "2 x gathers" in repr(report)


@counts(3)
@on_ranks
def test_every_rank_raises_if_their_inputs_differ_and_can_then_go_on(count):
    model, is_odd = optimized(stock := decoder(blocks=0), mesh=count), count.get_local_rank() == 1
    x = doubles(1, 2, 4, 2)
    for odd in (x[:, :, :3], x.float(), x[0], None):
        with pytest.raises(ValueError, match=r"same whole input, but rank 0 got .*\(1, 2, 4, 2\)"):
            model(odd if is_odd else x)
    assert_as_stock(model(x), stock(x))


@counts(2)
@on_ranks
def test_ranks_agree_although_only_one_would_have_collected_its_garbage(count):
    def function(x):
        (cycle := [F.conv1d(x, weight)]).append(cycle)
        del cycle
        _ = [[] for _ in range(10 * gc.get_threshold()[0] * count.get_local_rank())]
        return F.conv1d(x, 2 * weight)

    weight = doubles(2, 2, 3)
    check(function, doubles(1, 2, 8), mesh=count)
    assert gc.isenabled()


@counts(2)
@on_ranks
def test_an_error_on_one_rank_sends_nothing_more(count):
    def function(x):
        return F.conv1d(x, doubles(2, 2, 3)), 1 / 0

    if count.get_local_rank():
        model = program(function, mesh=count)
    else:
        model = program(lambda x: 1 / 0, mesh=count)
    with pytest.raises(ZeroDivisionError):
        model(doubles(1, 2, 8))
    dist.barrier(count.get_group())


@counts(2)
@on_ranks
def test_a_copy_keeps_the_mesh_and_a_pickle_runs_alone(count):
    model, x = optimized(stock := decoder(blocks=0), mesh=count, low_memory=True), doubles(1, 2, 4, 2)
    torch.save(model, file := io.BytesIO())
    copied, loaded = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (copied, loaded):
        assert_as_stock((report := fo.explain(other, x)).result, stock(x))
        assert (bool(report.sent), bool(report.fused["strip"])) == (other is copied, True)


@on_every_rank
def test_only_a_mesh_of_one_dim_with_this_rank_is_taken():
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        fo.optimize(decoder(), mesh=dist.group.WORLD)
    with pytest.raises(ValueError, match="must have one dim"):
        fo.optimize(decoder(), mesh=mesh(2, 2))
    with pytest.raises(ValueError, match="exact=True"):
        fo.optimize(decoder(), mesh=mesh(), exact=True)
    assert "bands on 2 ranks" in fo.optimize(decoder(), mesh=mesh(2, 2)["inner"]).changed[""]

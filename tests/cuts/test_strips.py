"""``optimize(model, low_memory=True)`` against stock, and the memory that it takes."""

import copy
import io
import threading
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch import nn

import torch_fillops as fo
from torch_fillops._fusion.cuts import order, strips
from torch_fillops._fusion.cuts.schedule import Schedule
from torch_fillops._fusion.values.base import Computed, channels_last_strides
from torch_fillops._fusion.values.gathers import narrowed

from ..fusion.autoencoders import AUTOENCODERS, decode, encode, small_autoencoder
from ..fusion.models import GPU_SIZES, assert_as_stock, check, doubles, optimized, program, with_sizes
from ..fusion.test_programs import check_program
from ..helpers import DEVICE, assert_same_bits
from .programs import CONVOLUTIONS, PAD_MODES, RANDOM_PROGRAMS, around_a_convolution, decoder

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.fixture(autouse=True)
def _inference(full_precision, monkeypatch):
    monkeypatch.setattr(strips, "_USUAL_COUNT", 3)  # A first, an inner and a last strip.
    with torch.no_grad():
        yield


class Written(NamedTuple):
    shape: torch.Size
    is_over_another: bool


@pytest.fixture
def written(monkeypatch):
    """Each tensor that is written in strips."""

    def replay(schedule, function, recipe, out, *rest):
        found.append(Written(out.shape, rest[-1] is not None))
        return stock(schedule, function, recipe, out, *rest)

    found, stock = [], Schedule.replay
    monkeypatch.setattr(Schedule, "replay", replay)
    return found


@given(**RANDOM_PROGRAMS)
def test_a_random_program_gives_what_stock_gives(seed, shape, count, sizes):
    check_program("inference", seed, shape, count, sizes, low_memory=True)


@given(CONVOLUTIONS)
def test_any_convolution_pad_and_upsampling(options):
    function, x = around_a_convolution(**options)
    assert check(function, x, low_memory=True).fused["strip"] >= 3


@pytest.mark.parametrize("key", AUTOENCODERS)
def test_every_autoencoder_decodes_as_stock_does(key, monkeypatch):
    monkeypatch.setattr(strips, "_USUAL_COUNT", 2)
    (model, sample), options = small_autoencoder(key), AUTOENCODERS[key].decoding
    expected = decode(model, latent := encode(model, sample), *options)
    fo.optimize(model, low_memory=True)
    assert_as_stock(decode(model, latent, *options), expected, 1e-5 if sample.dtype == torch.float64 else 1e-3)


@pytest.mark.parametrize("waiting", [0, 3, 64])
def test_causal_caches_however_many_convolutions_may_wait(waiting, monkeypatch):
    monkeypatch.setattr(order, "_MOST_CONVOLUTIONS", waiting)
    model, sample = small_autoencoder("AutoencoderKLWan")
    expected = decode(model, latent := encode(model, sample))
    report = fo.explain(decode, optimized(model, low_memory=True), latent)
    assert_as_stock(report.result, expected, 1e-5)
    assert report.fused["strip"]


@pytest.mark.parametrize("mode", ["constant", "replicate"])
def test_a_scale_and_a_shift_that_are_upsampled_by_different_factors(mode):
    def function(x, scale, shift):
        scale, shift = (F.interpolate(each, size=x.shape[2:]) for each in (scale, shift))
        y = F.silu(F.group_norm(F.conv3d(x, first), 1) * scale + shift)
        return F.conv3d(F.pad(y, (0, 0, 0, 0, 1, 0), mode), second, padding=(0, 1, 0))

    first, second = doubles(2, 2, 1, 1, 1), doubles(2, 2, 2, 3, 1)
    with torch.inference_mode():
        report = check(function, *(doubles(1, 2, 3, rows, 2) for rows in (12, 3, 4)), low_memory=True)
    assert report.fused["group_norm"] > 3  # The rows of a strip that have only a part of a repeat take a pass apart.


@pytest.mark.parametrize("join", [lambda *parts: torch.cat(parts, 1), lambda *parts: torch.cat(parts, 2)])
def test_a_join_that_is_read_whole_leaves_its_parts_to_their_strips(join):
    """Convolutions without a bias are jobs themselves, with no chain around them."""

    def function(x):
        return join(F.conv3d(x, first), F.conv3d(x, second)).flip(1)

    first, second = doubles(2, 2, 1, 3, 1), doubles(2, 2, 1, 3, 1)
    assert check(function, doubles(1, 2, 2, 14, 2), low_memory=True).fused["strip"] == 2 * 3


def test_a_cache_can_be_compared_with_a_marker_and_still_never_be_made():
    def function(x):
        cache = F.conv1d(x, weight)
        assert cache != "unset"
        assert cache not in ("unset", None)
        return x

    weight = doubles(2, 2, 3)
    assert not check(function, doubles(1, 2, 8), low_memory=True).fused


@pytest.mark.parametrize("mode", ["zeros", *PAD_MODES[1:]])
def test_a_residual_stream_is_written_over_itself(mode, written):
    assert check(decoder(mode=mode).forward, doubles(2, 2, 5, 3), low_memory=True).fused["strip"]
    assert sum(each.is_over_another for each in written) == 2 * 4  # Each block, in each of the calls.


@pytest.mark.parametrize("frames", [1, 3])
def test_the_strips_of_one_video_are_summed_in_place(frames, written, monkeypatch):
    """The stride of their batch differs between views of the same rows."""

    def function(x):
        y = F.conv3d(x, weight, padding=(0, 1, 0))
        return F.conv3d(y + F.conv3d(y.tanh(), weight, padding=(0, 1, 0)), weight)

    def apart_from(strip, out):
        result = stock(strip, out)
        is_pending.append(result.tensor is None)
        return result

    weight, is_pending, stock = doubles(2, 2, 1, 3, 1), [], strips._apart_from
    monkeypatch.setattr(strips, "_apart_from", apart_from)
    check(function, doubles(1, 2, frames, 12, 2), low_memory=True)
    assert any(each.is_over_another for each in written)
    assert set(is_pending) == {True}


@pytest.mark.parametrize(
    ("shape", "dim"), [((1, 4, 3, 8, 2), 3), ((1, 4, 1, 3, 8), 4), ((1, 4, 3, 8), 3), ((1, 8, 3, 2), 1)]
)
def test_a_part_of_a_tensor_with_channels_last_still_suggests_that_layout(shape, dim):
    whole = torch.empty_strided(shape, channels_last_strides(shape), device=DEVICE).normal_()
    part = narrowed(Computed(whole), dim, 2, 4).read()
    assert_same_bits(part, whole.narrow(dim, 2, 4))
    assert fo.epilogue(part, act="relu").stride() == channels_last_strides(part.shape)


@pytest.mark.parametrize("mode", PAD_MODES)
@pytest.mark.parametrize("taps", [3, 13])
def test_a_convolution_over_its_input_waits_for_the_strips_that_read_those_rows(mode, taps, written):
    first, second = doubles(3, 3, 1), doubles(3, 3, taps)

    def function(x):
        return F.conv1d(F.pad(F.conv1d(x, first).tanh(), (taps // 2,) * 2, mode), second)

    check(function, doubles(1, 3, 12), low_memory=True)
    assert [each.is_over_another for each in written[:2]] == [False, True]


@pytest.mark.parametrize("held", ["tensor", "view", "step", "shown", "transposed", "flipped"])
def test_nothing_is_written_over_what_can_still_be_seen(held, written):
    weight, bias = doubles(2, 2, 3, 3), doubles(2)

    def function(x):
        y = F.conv2d(x, weight, padding=1)
        if held == "shown":
            y.data_ptr()
        kept = {"tensor": y, "view": y[:, :1], "step": y.relu(), "shown": y}.get(held)
        other = {"transposed": y.transpose(2, 3), "flipped": torch.cat(y.chunk(2, 2)[::-1], 2)}.get(held, y)
        total = F.conv2d(y, weight, bias, padding=1) + other
        del y, other
        return total.cumsum(0), kept

    check(function, doubles(1, 2, 6, 6), low_memory=True)
    assert written[1].is_over_another == (held == "flipped")


def test_nothing_is_written_over_a_result_that_serves_as_filters():
    def function(x):
        y = F.conv2d(x, weight, padding=1)
        return F.conv2d(y, weight, padding=1), F.conv2d(x, y, padding=2)

    weight = doubles(2, 2, 3, 3)
    check(function, doubles(1, 2, 6, 3), low_memory=True)


def test_the_input_and_the_filters_are_read_before_the_model_writes_to_them():
    def function(x, weight):
        y = F.conv2d(F.conv2d(x, weight, padding=1), weight, padding=1)
        x.zero_()
        weight.data.mul_(2)
        return y

    assert check(function, doubles(1, 2, 6, 3), doubles(2, 2, 3, 3), low_memory=True).fused["strip"] == 6


def test_a_tensor_that_nothing_reads_is_never_computed():
    def function(x):
        for weight in weights:
            y = F.conv1d(x, weight)
        return y

    weights = doubles(12, 2, 2, 3)
    report = check(function, doubles(1, 2, 8), low_memory=True)
    assert report.fused["strip"] == 3


def test_a_convolution_under_flags_of_its_own_runs_while_they_hold():
    def function(x):
        with torch.backends.cudnn.flags(enabled=False):
            return F.conv1d(x, weight)

    weight = doubles(2, 2, 3)
    assert not check(function, doubles(1, 2, 8), low_memory=True).fused["strip"]


def test_another_thread_can_read_a_tensor_that_is_waiting():
    def function(x):
        y, found = F.conv1d(F.group_norm(F.conv1d(x, weight), 1), weight), []
        (thread := threading.Thread(target=lambda: found.append(y.neg()))).start()
        thread.join()
        return found[0]

    weight = doubles(2, 2, 3)
    check(function, doubles(1, 2, 12), low_memory=True)


def test_a_tensor_whose_strips_failed_is_never_read():
    def function(x):
        y = F.conv1d(F.conv1d(x, weight, padding=1), weight, padding=1)
        with mock.patch.object(strips, "_apart_from", side_effect=MemoryError), pytest.raises(MemoryError):
            y.sum()
        return y.sum()

    weight = doubles(2, 2, 3)
    with pytest.raises(RuntimeError, match="was lost"):
        fo.explain(program(function, low_memory=True), doubles(1, 2, 8))


def test_a_short_video_runs_layer_by_layer(written):
    """Its caches would take more than all the frames of one layer."""

    def function(video):
        caches, results = [None] * 6, []
        for x in video.split(4, 2):
            for at, cache in enumerate(caches):
                x = x.tanh()
                joined = F.pad(x, (0, 0, 0, 0, 2, 0)) if cache is None else torch.cat([cache, x], 2)
                caches[at], x = x[:, :, -2:].clone(), F.conv3d(joined, weight)
            results.append(x)
        return torch.cat(results, 2) * 2

    weight = doubles(2, 2, 3, 1, 1)
    check(function, doubles(1, 2, 7, 2, 2), low_memory=True)
    frames = [each.shape[2] for each in written]
    assert [count for count in frames if count > 2][:12] == [4, 3] * 6  # A cache has two.


def test_small_tensors_are_not_cut_and_large_ones_are_by_their_size():
    model, x = optimized(decoder(), low_memory=True, always=True), doubles(1, 2, 8, 4)
    for strip, count in ((2048, 0), (2047, 2 * 6), (1000, 3 * 6)):  # Six steps give or read a tensor of 4096 bytes.
        with with_sizes(LEAST_STRIP_BYTES=strip):
            assert fo.explain(model, x).fused["strip"] == count


def test_a_call_that_would_gain_no_time_still_saves_its_memory():
    model, x = optimized(decoder(), low_memory=True), doubles(1, 2, 8, 4)
    with with_sizes(LEAST_BYTES=8, LEAST_STRIP_BYTES=1000):
        assert all(fo.explain(model, x).fused["strip"] for _ in range(2))
        assert [bool(fo.explain(model, x[..., :2, :]).fused) for _ in range(2)] == [True, False]


def test_a_call_that_records_gradients_is_not_cut():
    model, x = decoder(blocks=1), doubles(1, 2, 4, 2, requires_grad=True)
    with torch.enable_grad():
        report = fo.explain(optimized(model, low_memory=True), x)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (report.result, model(x))))
    assert report.fused
    assert not report.fused["strip"]


@pytest.mark.parametrize("inner", [True, False])
def test_a_part_of_a_model_may_have_another_setting(inner):
    expected = (model := decoder())(x := doubles(1, 2, 4, 2))
    fo.optimize(model, low_memory=not inner)
    fo.optimize(model[3], low_memory=inner)
    report = fo.explain(model, x)
    assert_as_stock(report.result, expected)
    assert report.fused["strip"] == (2 * 2 if inner else 2 * 5)


def test_copies_and_pickles_keep_the_setting():
    model, x = optimized(decoder(blocks=1), low_memory=True), doubles(1, 2, 4, 2)
    torch.save(model, file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        report = fo.explain(other, x)
        assert report.fused["strip"]
        assert_same_bits(report.result, model(x))


def test_exact_is_refused_before_anything_changes():
    model = optimized(nn.Conv1d(1, 1, 1).to(DEVICE), low_memory=True)
    with pytest.raises(ValueError, match="exact=True keeps every bit"):
        fo.optimize(model, exact=True, low_memory=True)
    assert fo.explain(model, torch.ones(1, 1, 4, device=DEVICE)).fused["strip"]


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_the_error_is_that_of_a_whole_tensor(autocast):
    model, x = decoder(8, dtype=torch.float32), torch.randn(1, 2, 12, 4, device=DEVICE) + 3
    expected, dtype = model(x), torch.float32 if autocast else torch.bfloat16
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        ours, stock = (each.to(dtype)(x.to(dtype)) for each in (optimized(model, low_memory=True), model))
    assert (ours.dtype, ours.stride()) == (stock.dtype, stock.stride())
    assert (ours - expected).norm() <= 1.5 * (stock - expected).norm()


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_strips():
    model, x = optimized(stock := decoder(), low_memory=True, always=True), doubles(1, 2, 6, 4)
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    x.normal_()
    graph.replay()
    assert_as_stock(result, stock(x))


@pytest.mark.gpu
def test_strips_are_replayed_although_their_shapes_were_first_timed_as_they_were_recorded(monkeypatch):
    with with_sizes(LEAST_BYTES=1, LEAST_STRIP_BYTES=0):
        model, x = optimized(decoder(8, 1, dtype=torch.half), low_memory=True, always=True), doubles(1, 2, 12, 4).half()
        for count in (3, 3, 2):
            monkeypatch.setattr(strips, "_USUAL_COUNT", count)
            expected = model(x)
        with mock.patch.object(strips, "cut", wraps=strips.cut) as cut:
            assert_same_bits(model(x), expected)
            assert not cut.called
            assert fo.explain(model, x).fused["strip"]


@pytest.mark.huge
def test_a_tensor_past_2_to_the_31_elements():
    """Its input repeats every 64 rows, and so must its result. Statistics of any 64 rows are then those of all."""
    model, tile = decoder(64, 1, "circular", torch.bfloat16), torch.randn(1, 2, 32, 2048, device=DEVICE).bfloat16()
    for conv in (model[0], model[2], model[-1]):
        conv.padding_mode = "circular"
    with with_sizes(**GPU_SIZES):
        result = optimized(model, low_memory=True)(tile.repeat(1, 1, 130, 1)).unflatten(2, (130, 64))
    assert 64 * result.numel() > 2**31
    torch.testing.assert_close(
        result.float(), model.float()(tile.float())[:, :, None].expand_as(result), atol=0.05, rtol=0
    )

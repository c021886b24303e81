"""The backend starts to compile our kernels before Inductor is done, and those are the ones that then run."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_fillops as fo

from ..fusion.models import assert_as_stock, doubles
from ..helpers import DEVICE, channels_last, randn, recorded_launches
from ..sources import patched
from .compiled import compiled, compiling
from .test_backend import Block, in_a_new_process, step

launch = pytest.importorskip("torch_fillops.kernels.common.launch")
pytestmark = [pytest.mark.graphs, pytest.mark.kernels, pytest.mark.filterwarnings("ignore::FutureWarning")]

COUNTING_COMPILATIONS = """
import os, sys
os.environ.pop("TRITON_CACHE_DIR", None)
os.environ["TRITON_HOME"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = sys.argv[1]
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "1"
import torch, triton, torch_fillops as fo
from torch_fillops._fusion.graphs.backend import backend
os.environ["TRITON_PTXAS_PATH"] = triton.knobs.nvidia.ptxas.path  # Without its workers, Inductor would change that.
hits = []
triton.knobs.compilation.listener = lambda src, cache_hit, **_: src.name.startswith("pad_") and hits.append(cache_hit)
torch.compile(lambda x: fo.pad(x, (1, 1), "reflect").sin(), backend=backend)(torch.ones(3, 9, device="cuda"))
print(*hits)
"""


@contextlib.contextmanager
def forecast():
    """The variants that are compiled ahead. A hit in Inductor's caches would skip the graph."""
    variants = set()
    with (
        compiling(),
        torch.compiler.config.patch(force_disable_caches=True),
        mock.patch.object(launch.Launch, "compile_ahead", lambda one, device: variants.add(one.variant)),
    ):
        yield variants


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_forecast_of_a_training_step_is_what_runs(dynamic):
    model = nn.Sequential(Block(), Block(nn.BatchNorm2d(4)))
    with forecast() as variants, recorded_launches() as launches:
        step(compiled(model, dynamic=dynamic), doubles(2, 4, 5, 6))
    assert len(variants) >= 4
    assert variants == set(launches)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fo.pad(x[1:, :, 1:, 1:], (2, 1, 1, 1), "reflect"),
        lambda x: fo.pad(x, (1, 1), value=x[0, 0, 0, 0], prefix=x[:, :, :2]),
        lambda x: fo.group_norm(x, 3, pad=(4, 4, 3, 3), pad_mode="circular"),
        lambda x: fo.channel_norm(x, act="silu", pad=(1, 1), pad_mode="replicate"),
        lambda x: fo.group_norm(x[:0], 3).sum() + fo.pad(x, (1, 0)),
    ],
    ids=["view", "prefix", "wide pad", "channels", "empty"],
)
def test_the_forecast_holds_for_calls_of_our_functions(function):
    x = doubles(2, 3, 5, 7).requires_grad_()
    with forecast() as variants, recorded_launches() as launches:
        compiled(function)(x).sin().sum().backward()
    assert variants
    assert variants == set(launches)


def test_a_size_that_depends_on_data_has_no_forecast():
    def function(x):
        return fo.pad(x[x > 0], (1, 1))

    with forecast() as variants, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_as_stock(compiled(function, fullgraph=True)(x := doubles(9)), F.pad(x[x > 0], (1, 1)))
    assert not variants


@pytest.mark.parametrize("is_global", [False, True])
def test_a_pass_of_the_users_keeps_its_place(is_global):
    options = {"joint_custom_post_pass": lambda graph: seen.append(graph)}
    seen, x = [], doubles(1, 4, 3, 3)
    with forecast(), torch._inductor.config.patch(options if is_global else {}):
        assert_as_stock(compiled(block := Block(), options={} if is_global else options)(x), block(x))
    assert len(seen) == 1


@pytest.mark.gpu
def test_other_threads_compile_them():
    def compile_in(variant, target=None):
        threads[variant] = threading.current_thread()
        return compile_variant(variant, target)

    threads, compile_variant = {}, launch.Variant.compile
    model = nn.Sequential(nn.Conv2d(16, 16, 3, groups=16), nn.GroupNorm(2, 16)).to(DEVICE, torch.bfloat16)
    with (
        compiling(),
        torch.no_grad(),
        torch.compiler.config.patch(force_disable_caches=True),
        patched(launch, _on_gpus={}),
        mock.patch.object(launch.Variant, "compile", compile_in),
        recorded_launches() as launches,
    ):
        found = compiled(model)(x := channels_last(randn(2, 16, 9, 9).bfloat16()))
    torch.testing.assert_close(found, model(x), rtol=0.02, atol=0.05)
    assert len(threads) >= 2
    assert threads.keys() == set(launches)
    assert threading.current_thread() not in threads.values()


@pytest.mark.gpu
def test_a_later_process_finds_them_in_the_cache(tmp_path):
    assert [in_a_new_process(COUNTING_COMPILATIONS, str(tmp_path)) for _ in range(2)] == [["False"], ["True"]]

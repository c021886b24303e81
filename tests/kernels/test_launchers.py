"""The direct launcher and Triton's public one: which runs when, and that each keeps what the other offers."""

import contextlib
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo
from torch_fillops._core.backend import launcher
from torch_fillops._fusion.convolutions.depthwise import depthwise

from ..helpers import DEVICE, python_calls, randn, recorded_launches
from ..sources import every_kernel, patched

triton = pytest.importorskip("triton")
launch = pytest.importorskip("torch_fillops.kernels.common.launch")
internals = launch.internals


def unloaded():
    """As in a new process. The kernels that were loaded come back afterwards."""
    return patched(launch, _on_gpus={})


@contextlib.contextmanager
def unknown_triton():
    with mock.patch.object(internals, "DIRECT_TRITON", ()), unloaded():
        yield


@pytest.mark.parametrize(
    ("version", "backend", "reason"),
    [
        *((version, "cuda", None) for version in ("3.6.0", "3.7.1", "3.8.0+git1234", "3.9.0")),
        ("3.10.0", "cuda", "the direct one has not been tested with Triton 3.10.0"),
        ("3.60.0", "cuda", "the direct one has not been tested with Triton 3.60.0"),
        ("3.9.0", "hip", "the direct one is for NVIDIA's driver, and Triton's backend is hip"),
    ],
)
def test_only_tested_releases_and_backends_launch_directly(monkeypatch, version, backend, reason):
    monkeypatch.setattr(triton, "__version__", version)
    assert internals.why_not_direct(backend) == reason


def test_threads_wait_for_the_one_that_loads_a_kernel(monkeypatch):
    def slowly(result):
        return mock.Mock(side_effect=lambda *args: time.sleep(0.02) or result)

    metadata = mock.Mock(global_scratch_size=0, profile_scratch_size=0, target=mock.Mock(backend="cuda"))
    variant, loaded = mock.Mock(compile=slowly(mock.Mock(metadata=metadata))), mock.Mock()
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(launch, "LoadedKernel", load := slowly(loaded))
    with unloaded(), ThreadPoolExecutor(8) as pool:
        binders = list(pool.map(lambda _: launch._on_gpu(variant, 0).binder(())[0], range(8)))
    assert (variant.compile.call_count, load.call_count) == (1, 1)
    assert binders == [loaded.binder.return_value] * 8


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_kernel_that_is_compiled_ahead_is_compiled_once_and_waits_for_no_other(monkeypatch, has_begun):
    def compile_in(target=None):
        begun.set()
        time.sleep(0.02)
        threads.append(threading.current_thread())
        return mock.Mock(metadata=mock.Mock(target=mock.Mock(backend="hip")))

    begun, done, threads, variant = threading.Event(), threading.Event(), [], mock.Mock(compile=compile_in)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with ThreadPoolExecutor(1) as pool, patched(launch, _on_gpus={}, _compilers=pool, current_target=mock.Mock()):
        pool.submit(done.wait, 0 if has_begun else 60)
        for _ in range(2):
            (on_gpu := launch._on_gpu(variant, 0)).compile_ahead()
            assert not has_begun or begun.wait(60)
            on_gpu.binder(())
        done.set()
    assert [thread is threading.current_thread() for thread in threads] == [not has_begun]


def test_a_kernel_that_failed_to_compile_ahead_is_compiled_again(monkeypatch):
    compiled = mock.Mock(metadata=mock.Mock(target=mock.Mock(backend="hip")))
    variant = mock.Mock(compile=mock.Mock(side_effect=[FileNotFoundError, compiled]))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with ThreadPoolExecutor(1) as pool, patched(launch, _on_gpus={}, _compilers=pool, current_target=mock.Mock()):
        (on_gpu := launch._on_gpu(variant, 0)).compile_ahead()
        pool.shutdown()
        on_gpu.binder(())
    assert variant.compile.call_count == 2


def everything():
    x = torch.arange(12000.0, device=DEVICE).half().view(2, 10, 600).requires_grad_()
    y = fo.pad(x, (1, 1), "reflect")
    results = [y, *torch.autograd.grad(y.sum(), x), fo.pad(x.mT, (1, 1)), fo.full((9,), 2, device=DEVICE)]
    regions = torch.arange(9000, device=DEVICE).view(-1, 2)
    results.append(fo.zero_regions_(torch.ones(9000, device=DEVICE), regions))
    value = torch.ones((), device=DEVICE, requires_grad=True)
    results += [fo.pad(x[..., :9], (1, 1)), y := fo.pad_packed(x[0], [0, 3, 7], 5, value=value)]
    results += [*torch.autograd.grad(y.sum(), value), torch.ops.fillops._fused_add(x.detach(), x[0, :, 0].detach())]
    for norm in (lambda x: fo.group_norm(x, 2), fo.channel_norm, lambda x: fo.group_norm(x.repeat(1, 1, 400), 1)):
        results += [y := norm(x), *torch.autograd.grad(y.square().sum(), x)]
    y = fo.pad(x, (12, 12), "replicate")
    results += [*torch.autograd.grad(y, x, y), fo.pad(x.detach(), (), out=x.new_empty(2, 11, 600)[:, 1:])]
    signals = x.detach().mT
    results.append(depthwise(signals, x.new_ones(600, 1, 3), signals.shape, (1,), (1,)))
    return results + fo.fill_many_([torch.ones(3, device=DEVICE)])


@pytest.mark.gpu
def test_both_launchers_run_every_kernel_alike():
    from torch_fillops.kernels.fill.ranges import WEIGH

    with recorded_launches() as seen, python_calls("_public") as public:
        direct = everything()
    assert {variant.kernel.__name__ for variant in seen} == every_kernel()
    assert (public, launcher(randn(1))) == ([], "direct, through NVIDIA's driver")
    with unknown_triton(), mock.patch.dict(WEIGH, clear=True), python_calls("_public") as public:
        assert all(map(torch.equal, direct, everything()))
        assert "slower, because the direct one has not been tested" in launcher(randn(1))
    assert len(public) == len(seen)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("chained", [True, False])
def test_tritons_hooks_see_a_call_that_has_run_before(monkeypatch, name, chained):
    x, names = fo.fill_(randn(3), 1), []

    def hook(metadata):
        names.append(metadata.get()["name"])

    with monkeypatch.context() as patch:
        if chained:
            patch.setattr(getattr(triton.knobs.runtime, name), "calls", [hook])
        else:
            patch.setattr(triton.knobs.runtime, name, hook)
        assert fo.fill_(x, 2).tolist() == [2] * 3
    assert fo.fill_(x, 3).tolist() == [3] * 3
    assert names == ["fill_kernel"]


@pytest.mark.gpu
def test_torchs_profiler_sees_the_kernel():
    x = fo.zero_(randn(3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fo.zero_(x)
        torch.cuda.synchronize()
    assert "fill_kernel" in {event.name for event in profile.events()}


@pytest.mark.gpu
def test_a_launch_can_be_the_first_thing_that_a_thread_does():
    x = fo.fill_(randn(3), 1)
    (thread := threading.Thread(target=fo.fill_, args=(x, 2))).start()
    thread.join()
    assert x.tolist() == [2] * 3


@pytest.mark.gpu
def test_a_launch_leaves_another_context_current(monkeypatch):
    """A second context on this GPU stands for that of a second GPU."""
    cuda, other, current, x = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p(), randn(3)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with unloaded():
        assert fo.fill_(x, 1).tolist() == [1] * 3
        assert cuda.cuCtxCreate_v2(ctypes.byref(other), 0, x.get_device()) == 0
        try:
            fo.fill_(x, 2)
            cuda.cuCtxGetCurrent(ctypes.byref(current))
        finally:
            cuda.cuCtxDestroy_v2(other)
    assert (x.tolist(), current.value) == ([2] * 3, other.value)


@pytest.mark.gpu
def test_a_launch_that_the_driver_refuses_raises():
    from torch_fillops._fill.fill import _plan

    x = randn(3)
    good, _ = _plan(x.shape, x.stride(), 4, 0)
    with pytest.raises(RuntimeError, match="CUDA error 1: invalid argument"):
        launch.Launch(good.variant, 2**31, good.numbers)[x.get_device()](x.data_ptr(), 0, 0, 0, 0)
    assert fo.fill_(x, 2).tolist() == [2] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("triton_is", [unloaded, unknown_triton], ids=["direct", "public"])
def test_eight_threads_call_cold_and_warm_operators_on_their_own_streams(triton_is):
    """Each stream sleeps first, so a launch on any other would run before its input exists."""
    start, ops = threading.Barrier(8), torch.ops.fillops

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            pairs = []
            for step in range(40):
                torch.cuda._sleep(200_000)
                x = torch.rand(2, 8, 256 + 16 * (step % 4 + number * (step % 3)), device=DEVICE) + number
                weight, value = torch.rand(8, device=DEVICE), 100 * number + step
                pairs.append((ops.pad(x, (2, 2), "reflect"), F.pad(x, (2, 2), "reflect")))
                pairs.append((fo.fill_(x.clone(), value), torch.full_like(x, value)))
                pairs += zip(
                    fo.fill_many_([x.clone(), weight.clone()], value), (x * 0 + value, weight * 0 + value), strict=True
                )
                both = [norm(x.requires_grad_(), 4, weight) for norm in (fo.group_norm, F.group_norm)]
                pairs += [both, [torch.autograd.grad(y, x, both[1].detach() ** 2)[0] for y in both]]
            for ours, torchs in pairs:
                torch.testing.assert_close(ours, torchs, rtol=1e-3, atol=1e-3)

    with triton_is(), recorded_launches() as seen, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(seen) == 8 * 40 * 5

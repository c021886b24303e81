"""``python -m torch_fillops``: check each kind of operation against torch, and say which backend ran."""

import copy
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fillops as fo

from ._core.backend import HAS_TRITON, launcher


class Check(NamedTuple):
    """Two calls that must give the same tensors, each working on its own."""

    title: str
    ours: Callable[[], list[Tensor]]
    torchs: Callable[[], list[Tensor]]


def checks(device: str) -> Iterator[Check]:
    """Sizes are those of real models on a GPU, and small on a CPU."""
    large = device == "cuda"

    a = torch.randn((16384, 8192) if large else (16, 512), device=device, dtype=torch.bfloat16)
    b = a.clone()
    yield Check(
        f"fill_ of x[:, 64:], bf16 {list(a.shape)}",
        lambda: [a, fo.fill_(a[:, 64:], -torch.inf)],
        lambda: [b, b[:, 64:].fill_(-torch.inf)],
    )

    video = torch.randn((1, 128, 17, 256, 256) if large else (1, 4, 3, 12, 12), device=device, dtype=torch.float16)
    yield Check(
        f"pad, causal replicate, fp16 {list(video.shape)}",
        lambda: [fo.pad(video, (1, 1, 1, 1, 2, 0), "replicate")],
        lambda: [F.pad(video, (1, 1, 1, 1, 2, 0), "replicate")],
    )

    dtypes = [torch.float32, torch.bfloat16, torch.int64] * 8
    ours = [torch.ones((2048, 2048) if large else (8, 30), device=device, dtype=dtype)[:, 16:] for dtype in dtypes]
    torchs = [buffer.new_ones(buffer.shape[0], buffer.stride(0))[:, 16:] for buffer in ours]
    yield Check(
        f"clear_accumulators, {len(ours)} views of 3 dtypes",
        lambda: fo.clear_accumulators(ours),
        lambda: [buffer.zero_() for buffer in torchs],
    )

    caches = [torch.ones((2, 1024, 8192) if large else (2, 8, 64), device=device).bfloat16() for _ in range(12)]
    copies, freed = [cache.clone() for cache in caches], torch.arange(1, caches[0].shape[1], 3, device=device)
    yield Check(
        f"fill_blocks_, {len(freed)} blocks of {len(caches)} caches",
        lambda: fo.fill_blocks_(caches, freed, dim=1),
        lambda: [cache.index_fill_(1, freed, 0) for cache in copies],
    )

    images = torch.randn((8, 128, 128, 256) if large else (2, 8, 8, 64), device=device).bfloat16().movedim(-1, 1)
    yield Check(
        f"norm_reshape, channels-last bf16 {list(images.shape)}",
        lambda: [fo.norm_reshape(images, "group", 32)],
        lambda: [images.unflatten(1, (32, -1)).movedim(2, 0).contiguous().flatten(1, 2)],
    )


def training_step_matches(device: str) -> bool:
    """One step of a reflect-padded convolution and a group norm, in float64 so that only a wrong element can differ."""
    conv = torch.nn.Conv2d(3, 8, 3, device=device, dtype=torch.float64)
    reference = copy.deepcopy(conv)
    x = torch.randn(2, 3, 8, 8, device=device, dtype=torch.float64, requires_grad=True)
    target, x_reference = torch.randn(2, 8, 8, 8, device=device, dtype=torch.float64), x.detach().requires_grad_()

    for parameter in conv.parameters():
        parameter.grad = torch.randn_like(parameter)  # Left over from an earlier step.
    fo.clear_accumulators([p.grad for p in conv.parameters() if p.grad is not None])
    y = conv(fo.pad(x, (1, 1, 1, 1), "reflect"))
    y = F.batch_norm(fo.norm_reshape(y, "group", 2), None, None, training=True)
    y = fo.norm_unreshape(y, "group", target.shape, 2)
    fo.fill_(y[:, :, -1], 0)
    F.mse_loss(y, target).backward()

    y = F.group_norm(reference(F.pad(x_reference, (1, 1, 1, 1), "reflect")), 2)
    y[:, :, -1] = 0
    F.mse_loss(y, target).backward()

    for model in (conv, reference):
        with torch.no_grad():
            for parameter in model.parameters():
                assert parameter.grad is not None
                parameter.sub_(parameter.grad, alpha=0.1)
    pairs = zip([x.grad, *conv.parameters()], [x_reference.grad, *reference.parameters()], strict=True)
    return all(a is not None and b is not None and torch.allclose(a, b) for a, b in pairs)


def optimized_model_matches(device: str) -> bool:
    """A fused norm, activation and pad, forward and backward."""
    layers = [torch.nn.GroupNorm(2, 8), torch.nn.SiLU(), torch.nn.ReflectionPad2d(1), torch.nn.Conv2d(8, 3, 3)]
    stock = torch.nn.Sequential(*layers).to(device, torch.float64)
    fo.optimize(ours := copy.deepcopy(stock))
    side = 6 if device == "cpu" else 160  # On a GPU, small tensors are left to torch.
    x = torch.randn(2, 8, side, side, device=device, dtype=torch.float64, requires_grad=True)
    report = fo.explain(ours, x)
    found = [
        (y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()]))
        for model, y in ((ours, report.result), (stock, stock(x)))
    ]
    return all(map(torch.allclose, *found)) and bool(report.fused) == (fo.backend(x) != "torch")


def microseconds(call: Callable[[], object], repeats: int = 20) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / repeats


def main() -> int:
    if not torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ and HAS_TRITON:
        # Triton reads the variable when it is imported, which has already happened.
        return subprocess.call([sys.executable, "-m", "torch_fillops"], env={**os.environ, "TRITON_INTERPRET": "1"})

    on_gpu = torch.cuda.is_available() and fo.backend(torch.empty(0)) != "interpreter"
    device = "cuda" if on_gpu else "cpu"
    place = torch.cuda.get_device_name() if on_gpu else "the CPU"
    probe = torch.empty(0, device=device)
    print(f"torch-fillops {fo.__version__}, backend: {fo.backend(probe)}, on {place}\nlauncher: {launcher(probe)}")
    torch.manual_seed(0)
    passed = []
    for title, ours, torchs in checks(device):
        passed.append(all(map(torch.equal, ours(), torchs())))
        times = f"  {microseconds(ours):7.0f} us, torch {microseconds(torchs):5.0f} us" if on_gpu else ""
        print(f"  {title:55} {'ok' if passed[-1] else 'WRONG'}{times}")
    for title, matches in (
        ("a training step that fills, clears, pads and reshapes", training_step_matches),
        ("optimize of a norm, an activation and a pad", optimized_model_matches),
    ):
        # Autograd's GPU thread can abort a process that exits just after a backward pass, so this one does the work.
        with torch.autograd.set_multithreading_enabled(False):
            passed.append(matches(device))
        print(f"  {title:55} {'ok' if passed[-1] else 'WRONG'}")
    print("All results match torch." if all(passed) else "Some results differ from torch.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

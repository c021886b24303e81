"""Train a small autoencoder twice from one seed, stock and optimized, and compare the losses, the time and the memory.

Run it with ``python examples/train_autoencoder.py``. It draws its own pictures, so it needs no download. On a CPU it
takes a few steps of a tiny model, and ``TRITON_INTERPRET=1`` runs the Triton kernels too.
"""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_fillops as fo


class Setup(NamedTuple):
    device: str
    widths: tuple[int, ...]
    batch: int
    size: int
    steps: int


class Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        halves = ((nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2))
        super().__init__(*itertools.chain(*halves))

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def autoencoder(widths: tuple[int, ...]) -> nn.Module:
    """Each stage halves the picture, down to a latent of 8 channels."""
    layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 3, padding=1)]
    for few, many in itertools.pairwise(widths):
        layers += [Block(few), nn.Conv2d(few, many, 3, 2, 1)]
    layers += [Block(widths[-1]), nn.Conv2d(widths[-1], 8, 1), nn.Conv2d(8, widths[-1], 3, padding=1)]
    for many, few in itertools.pairwise(reversed(widths)):
        layers += [Block(many), nn.Upsample(scale_factor=2), nn.Conv2d(many, few, 3, padding=1)]
    return nn.Sequential(*layers, nn.GroupNorm(8, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 3, 3, padding=1))


def pictures(setup: Setup) -> Tensor:
    """Blobs of colour with sharp edges."""
    noise = torch.randn(setup.batch, 3, 12, 12, device=setup.device)
    return (4 * nn.functional.interpolate(noise, setup.size, mode="bicubic")).tanh()


def train(setup: Setup, optimize: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    model, on_gpu = autoencoder(setup.widths).to(setup.device), setup.device == "cuda"
    if optimize:
        fo.optimize(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-4, setup.steps)
    losses, ends = [], [time.perf_counter()]
    for step in range(setup.steps):
        if on_gpu and step == 1:  # The first step compiles kernels, and tries cuDNN's.
            torch.cuda.reset_peak_memory_stats()
        with torch.autocast(setup.device, torch.bfloat16):
            loss = nn.functional.mse_loss(model(images := pictures(setup)), images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(round(loss.item(), 6))
        ends.append(time.perf_counter())
    seconds = [end - start for start, end in itertools.pairwise(ends)]
    return {
        "first_step_s": round(seconds[0], 1),
        "step_ms": round(1e3 * statistics.median(seconds[1:]), 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2) if on_gpu else None,
        "losses": losses,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write every loss to this JSON file")
    output = parser.parse_args().output
    on_gpu = torch.cuda.is_available() and fo.backend(torch.empty(0)) != "interpreter"
    setup = Setup("cuda", (64, 128, 256), 32, 256, 400) if on_gpu else Setup("cpu", (8, 16), 2, 8, 4)
    runs = {"stock": train(setup, False), "optimized": train(setup, True)}
    if output:
        card = torch.cuda.get_device_name() if on_gpu else "CPU"
        output.write_text(json.dumps({"card": card, "torch": torch.__version__, "runs": runs}) + "\n")

    last = {name: statistics.mean(run["losses"][-20:]) for name, run in runs.items()}
    for name, run in runs.items():
        costs = f", {run['step_ms']} ms a step, {run['peak_gib']} GiB" * on_gpu
        print(f"{name:>9}: the loss goes from {run['losses'][0]:.4f} to {last[name]:.4f}{costs}")
    # The runs agree closely until the first spike in the loss, after which each goes its own way.
    early = zip(runs["optimized"]["losses"][:20], runs["stock"]["losses"], strict=False)
    if not (all(abs(ours / stock - 1) < 0.02 for ours, stock in early) and last["optimized"] < 2 * last["stock"]):
        raise SystemExit("The optimized model does not learn as the stock one does.")
    print(f"The training matches torch (backend: {fo.backend(torch.empty(0, device=setup.device))})")


if __name__ == "__main__":
    main()

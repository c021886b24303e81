"""Time small calls on a GPU beside torch's own, and calls whose shapes have not been seen before."""

import argparse
import json
import math
import random
import resource
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import torch_fillops as fo

from . import host_cases, timing
from .host_cases import HostCase, NewShapeCase
from .host_report import DOORS, over_torch
from .saving import describe_setup, save

_LENGTHS = range(200, 2200)
_ROUNDS = 21


def check(case: HostCase) -> None:
    """Raise unless each door that returns tensors gives torch's."""
    for door in case.calls.keys() & DOORS.keys():
        with torch.set_grad_enabled(door == "training"):
            actual, expected = case.calls[door](), case.calls["unfused" if door == "fused" else DOORS[door][0]]()
        if actual is not None and expected is not None:
            torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)  # torch rounds bf16 at each step.


def wall_times(case: HostCase) -> dict[str, float]:
    training = {door: call for door, call in case.calls.items() if door.endswith("training")}
    with torch.no_grad():
        others = {door: call for door, call in case.calls.items() if door not in training}
        times = timing.wall_times(others, case.repeats, _ROUNDS)
    return {door: round(us, 2) for door, us in (times | timing.wall_times(training, 50, _ROUNDS)).items()}


def new_shape_times(case: NewShapeCase, device: str, lengths: Sequence[int] = _LENGTHS) -> dict[str, float]:
    """The host's time for lengths that come once each, in random order. The first half only compiles the kernels."""
    shuffled = random.Random(0).sample(lengths, len(lengths))
    storage, times = torch.randn(64 * max(lengths), device=device), []
    for length in shuffled:
        x = storage[: 64 * length].view(2, 32, length)
        start = time.perf_counter()
        case.call(x)
        times.append((time.perf_counter() - start) * 1e6)
    timed = times[len(times) // 2 :]
    return {"median": round(statistics.median(timed), 1), "mean": round(statistics.mean(timed), 1)}


def growth(device: str, calls: int = 100_000) -> dict[str, int]:
    """How much more memory the last four fifths of so many calls take, if no call has a shape that came before."""
    shapes = [(rows, 32, length) for rows in range(2, 22) for length in range(200, 200 + calls // 100)]
    random.Random(0).shuffle(shapes)
    storage, weight, used = (
        torch.randn(32 * 22 * (200 + calls // 100), device=device),
        torch.ones(32, device=device),
        [],
    )
    for some in (shapes[: len(shapes) // 5], shapes[len(shapes) // 5 :]):
        for shape in some:
            x = storage[: math.prod(shape)].view(shape).requires_grad_()
            y = fo.pad(x, (1, 1), "reflect")
            fo.zero_(fo.channel_norm(torch.autograd.grad(y, x, y)[0], weight))
            fo.clear_accumulators([y.detach()])
        free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
        used.append((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, total - free))
    return {"host": used[1][0] - used[0][0], "device": used[1][1] - used[0][1]}


def cases(device: str) -> Iterator[HostCase]:
    for group in (host_cases.small_cases, host_cases.fused_cases, host_cases.list_cases):
        yield from group(device)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    kept = "it keeps the runs that it has for other releases of Triton (default: %(default)s)"
    parser.add_argument("--output", type=Path, default=Path("host.json"), help=kept)
    output = parser.parse_args(argv).output
    run: dict[str, Any] = describe_setup(parser) | {"calls": [], "new_shapes": []}
    for case in cases("cuda"):
        check(case)
        run["calls"].append({"name": case.name, "wall_us": (times := wall_times(case))})
        print(f"{case.name:32}", *(f"{door} {us:.1f}" for door, us in times.items()), sep=" | ")
    for door in DOORS:
        print(f"{door:10} over torch: {over_torch(run['calls'], door)}", flush=True)
    for ragged in host_cases.new_shape_cases("cuda"):
        run["new_shapes"].append({"name": ragged.name, "host_us": (times := new_shape_times(ragged, "cuda"))})
        print(f"new shape, {ragged.name:20} {times}", flush=True)
    run["growth_bytes"] = growth("cuda")
    print(f"growth in bytes: {run['growth_bytes']}")
    runs = json.loads(output.read_text())["host"] if output.exists() else {}
    save({"host": runs | {run["versions"]["triton"]: run}}, output)


if __name__ == "__main__":
    main()

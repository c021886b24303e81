"""Time small calls on a GPU beside torch's own, and calls whose shapes have not been seen before."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from . import host_cases, timing
from .host_cases import HostCase, NewShapeCase
from .run import describe_setup

BASELINES = {
    "function": "torch",
    "operator": "torch",
    "module": "torch module",
    "training": "torch training",
    "fused": "torch",
    "list": "torch",
}
"""What each of our doors is compared with."""

_LENGTHS = range(200, 2200)
_ROUNDS = 21


def check(case: HostCase) -> None:
    """Raise unless each door that returns tensors gives torch's."""
    for door in case.calls.keys() & BASELINES.keys():
        with torch.set_grad_enabled(door == "training"):
            actual, expected = case.calls[door](), case.calls["unfused" if door == "fused" else BASELINES[door]]()
        if actual is not None and expected is not None:
            torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)  # torch rounds bf16 at each step.


def wall_times(case: HostCase) -> dict[str, float]:
    training = {door: call for door, call in case.calls.items() if door.endswith("training")}
    with torch.no_grad():
        others = {door: call for door, call in case.calls.items() if door not in training}
        times = timing.wall_times(others, case.repeats, _ROUNDS)
    return {door: round(us, 2) for door, us in (times | timing.wall_times(training, 50, _ROUNDS)).items()}


def new_shape_times(case: NewShapeCase, device: str, lengths: Sequence[int] = _LENGTHS) -> dict[str, float]:
    """The host's time for lengths that come once each. Others, drawn from the same range, first compile the kernels."""
    shuffled = random.Random(0).sample(lengths, len(lengths))
    storage, times = torch.randn(64 * max(lengths), device=device), []
    for length in shuffled:
        x = storage[: 64 * length].view(2, 32, length)
        start = time.perf_counter()
        case.call(x)
        times.append((time.perf_counter() - start) * 1e6)
    timed = times[len(times) // 2 :]
    return {"median": round(statistics.median(timed), 1), "mean": round(statistics.mean(timed), 1)}


def ratios(rows: Sequence[dict[str, Any]], door: str) -> list[float]:
    return [row["wall_us"][door] / row["wall_us"][BASELINES[door]] for row in rows if door in row["wall_us"]]


def cases(device: str) -> Iterator[HostCase]:
    for group in (host_cases.small_cases, host_cases.fused_cases, host_cases.list_cases):
        yield from group(device)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("host.json"), help="default: %(default)s")
    options = parser.parse_args(argv)
    results = {**describe_setup(parser), "calls": (calls := []), "new_shapes": (new_shapes := [])}
    for case in cases("cuda"):
        check(case)
        calls.append({"name": case.name, "wall_us": wall_times(case)})
        print(f"{case.name:32}", *(f"{door} {us:.1f}" for door, us in calls[-1]["wall_us"].items()), sep=" | ")
    for door in BASELINES:
        found = ratios(calls, door)
        print(f"{door:10} over torch: {statistics.geometric_mean(found):.2f} ({max(found):.2f})", flush=True)
    for ragged in host_cases.new_shape_cases("cuda"):
        new_shapes.append({"name": ragged.name, "host_us": new_shape_times(ragged, "cuda")})
        print(f"new shape, {ragged.name:20} {new_shapes[-1]['host_us']}", flush=True)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

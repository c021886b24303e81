"""Time whole models on a GPU: stock, after ``optimize``, and under ``torch.compile``."""

import argparse
import contextlib
import copy
import functools
import importlib.metadata
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_fillops as fo

from . import timing
from .model_cases import CASES, ModelCase
from .run import describe_setup
from .turns import Turn, add_jobs_option, empty_caches, in_turns

_LEAST_ROUNDS, _MOST_ROUNDS = 7, 41


def measure(name: str, compiled: bool, turn: Turn) -> dict[str, Any]:
    """For a new process, so that its first call finds nothing compiled."""
    with empty_caches():
        return {"name": name, **_measure(CASES[name], compiled, turn)}


def _measure(case: ModelCase, compiled: bool, turn: Turn) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = torch.nn.Module.to(case.build(), "cuda", torch.bfloat16)
        x, other = torch.randn(case.shape).bfloat16(), torch.randn(case.other_shape).bfloat16()
    models = {"stock": stock, "ours": copy.deepcopy(stock), "exact": copy.deepcopy(stock)}
    seconds = {"ours": timing.seconds(lambda: (fo.optimize(models["ours"]), case.run(models["ours"], x)))}
    torch.cuda.empty_cache()
    case.run(stock, x)
    fo.optimize(models["exact"], exact=True)
    torch.cuda.empty_cache()  # Short of memory, cuDNN would pick a slow plan and keep it.
    case.run(models["exact"], x)
    torch.cuda.empty_cache()
    if compiled and case.compiled_part is not None:
        models["compiled"] = copy.deepcopy(stock)
        whole = models["compiled"].get_submodule(case.compiled_part)
        for part in whole if isinstance(whole, torch.nn.ModuleList) else [whole]:
            part.forward = torch.compile(part.forward)  # `Module.compile` would skip the top of a `Sequential`.
        seconds["compiled"] = timing.seconds(lambda: case.run(models["compiled"], x))
    torch.cuda.empty_cache()
    with turn:
        seconds["second_resolution"] = timing.seconds(lambda: case.run(models["ours"], other))
        seconds["stock_second_resolution"] = timing.seconds(lambda: case.run(stock, other))
        results = {name: case.run(model, x) for name, model in models.items()}
        times: dict[str, list[float]] = {name: [] for name in models}
        rounds = int(0.5 / timing.seconds(lambda: case.run(stock, x)))  # Short calls are noisier.
        for name in [*models] * min(max(rounds, _LEAST_ROUNDS), _MOST_ROUNDS):
            times[name].append(timing.seconds(lambda: case.run(models[name], x)))  # noqa: B023
        peaks = {name: timing.peak_bytes(lambda: case.run(model, x)) for name, model in models.items()}  # noqa: B023
        busy = timing.busy_seconds(lambda: case.run(models["ours"], x))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            reference = case.run(copy.deepcopy(stock).float(), x.float())
        torch.cuda.empty_cache()
    return {
        "title": case.title,
        "shape": case.shape,
        "ms": {name: round(1e3 * statistics.median(found), 2) for name, found in times.items()},
        "busy_ms": round(1e3 * busy, 2),
        "is_charted": case.compiled_part is not None,
        "first_call_s": {name: round(taken, 2) for name, taken in seconds.items()},
        "peak_bytes": peaks,
        "error": {name: float(f"{_error(result, reference):.4g}") for name, result in results.items()},
        "exact_is_exact": torch.equal(results["exact"], results["stock"]),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--name", nargs="+", choices=CASES, default=[*CASES], help="run these models")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    add_jobs_option(parser)
    parser.add_argument("--output", type=Path, default=Path("results.json"), help="default: %(default)s")
    options = parser.parse_args(argv)
    results: dict[str, Any] = describe_setup(parser) | {"jobs": options.jobs, "models": {}}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        results["versions"]["diffusers"] = importlib.metadata.version("diffusers")

    options.output.parent.mkdir(parents=True, exist_ok=True)
    work = functools.partial(measure, compiled=not options.no_compile)
    for row in in_turns(work, options.name, options.jobs, fresh=True):
        results["models"][row.pop("name")] = row
        print(f"{row['title']:20} ms: {row['ms']}, first call in s: {row['first_call_s']}", flush=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")


def _error(result: Tensor, reference: Tensor) -> float:
    return float((result.float() - reference).norm() / reference.norm())


if __name__ == "__main__":
    main()

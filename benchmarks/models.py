"""Time whole models on a GPU: stock, after ``optimize``, and under ``torch.compile``."""

import argparse
import concurrent.futures
import contextlib
import copy
import importlib.metadata
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_fillops as fo

from . import timing
from .model_cases import CASES, ModelCase
from .run import describe_setup

_ROUNDS = 7


def measure(case: ModelCase, compiled: bool, ready: Callable[[], Any], turn: Any) -> dict[str, Any]:
    """Everything is compiled first. It then waits until the others are ``ready``, and is timed in its ``turn``."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = case.build().bfloat16()
        x, other = torch.randn(case.shape).bfloat16(), torch.randn(case.other_shape).bfloat16()
    models = {"stock": stock, "ours": copy.deepcopy(stock), "exact": copy.deepcopy(stock)}
    seconds = {
        "ours": _seconds(lambda: (fo.optimize(models["ours"]), case.run(models["ours"], x))),
        "second_resolution": _seconds(lambda: case.run(models["ours"], other)),
    }
    fo.optimize(models["exact"], exact=True)
    case.run(models["exact"], x)
    if compiled:
        models["compiled"] = copy.deepcopy(stock)
        models["compiled"].get_submodule(case.compiled_part).compile()
        seconds["compiled"] = _seconds(lambda: case.run(models["compiled"], x))
    torch.cuda.empty_cache()
    ready()
    with turn:
        results = {name: case.run(model, x) for name, model in models.items()}
        times: dict[str, list[float]] = {name: [] for name in models}
        for name in [*models] * _ROUNDS:
            times[name].append(_seconds(lambda: case.run(models[name], x)))  # noqa: B023
        peaks = {name: timing.peak_bytes(lambda: case.run(model, x)) for name, model in models.items()}  # noqa: B023
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            reference = case.run(copy.deepcopy(stock).float(), x.float())
        torch.cuda.empty_cache()
    return {
        "title": case.title,
        "shape": case.shape,
        "ms": {name: round(1e3 * statistics.median(rounds), 2) for name, rounds in times.items()},
        "first_call_s": {name: round(taken, 2) for name, taken in seconds.items()},
        "peak_bytes": peaks,
        "error": {name: float(f"{_error(result, reference):.4g}") for name, result in results.items()},
        "exact_is_exact": torch.equal(results["exact"], results["stock"]),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--name", nargs="+", choices=CASES, default=[*CASES], help="run these models")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--jobs", type=int, default=1, help="models that compile at once; timing is one at a time")
    parser.add_argument("--output", type=Path, default=Path("results.json"), help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")
    results = describe_setup(parser) | {"jobs": options.jobs, "models": {}}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        results["versions"]["diffusers"] = importlib.metadata.version("diffusers")

    options.output.parent.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(options.name), options.jobs):
        names = options.name[first : first + options.jobs]
        with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(len(names), context) as pool:
            shared = (not options.no_compile, manager.Barrier(len(names)), manager.Lock())
            jobs = {name: pool.submit(_in_new_process, name, *shared) for name in names}
            for name, job in jobs.items():
                results["models"][name] = row = job.result()
                print(f"{row['title']:20} ms: {row['ms']}, first call in s: {row['first_call_s']}", flush=True)
                options.output.write_text(json.dumps(results, indent=1) + "\n")


def _in_new_process(name: str, compiled: bool, barrier: Any, turn: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update(TRITON_CACHE_DIR=f"{empty}/triton", TORCHINDUCTOR_CACHE_DIR=f"{empty}/inductor")
        waited: list[int] = []
        try:
            return measure(CASES[name], compiled, lambda: waited.append(barrier.wait()), turn)
        finally:
            if not waited:  # The others would wait for ever.
                barrier.wait()


def _seconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _error(result: Tensor, reference: Tensor) -> float:
    return float((result.float() - reference).norm() / reference.norm())


if __name__ == "__main__":
    main()

"""Time whole models on a GPU: stock, after ``optimize``, and under ``torch.compile``."""

import argparse
import copy
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import torch_fillops as fo

from . import timing
from .accuracy import outcome, relative_error
from .model_cases import CASES, INFERENCE_CASES, TRAINING_CASES, ModelCase
from .saving import add_output_option, describe_setup, save
from .turns import Turn, add_jobs_option, empty_caches, in_turns

_LEAST_ROUNDS, _MOST_ROUNDS = 7, 41


def measure(name: str, compiled: bool, turn: Turn) -> dict[str, Any]:
    """For a new process, so that its first call finds nothing compiled."""
    with empty_caches():
        return {"name": name, **_measure(CASES[name], compiled, turn)}


def _measure(case: ModelCase, compiled: bool, turn: Turn) -> dict[str, Any]:
    stock, x, other = case.prepared()
    models = {"stock": stock, "ours": copy.deepcopy(stock), "exact": copy.deepcopy(stock)}
    optimize = functools.partial(fo.optimize, always=case.is_captured)
    seconds = {"ours": timing.seconds(lambda: (optimize(models["ours"]), case.call(models["ours"], x)))}
    torch.cuda.empty_cache()
    case.call(stock, x)
    optimize(models["exact"], exact=True)
    torch.cuda.empty_cache()  # Short of memory, cuDNN would pick a slow plan and keep it.
    case.call(models["exact"], x)
    torch.cuda.empty_cache()
    if compiled and case.compiled_part is not None:
        models["compiled"] = copy.deepcopy(stock)
        whole = models["compiled"].get_submodule(case.compiled_part)
        for part in whole if isinstance(whole, torch.nn.ModuleList) else [whole]:
            part.forward = torch.compile(part.forward)  # `Module.compile` would skip the top of a `Sequential`.
        seconds["compiled"] = timing.seconds(lambda: case.call(models["compiled"], x))
    torch.cuda.empty_cache()
    with turn:
        seconds["second_resolution"] = timing.seconds(lambda: case.call(models["ours"], other))
        seconds["stock_second_resolution"] = timing.seconds(lambda: case.call(stock, other))
        results = {name: outcome(case, model, x) for name, model in models.items()}
        milliseconds, busy = _times(case, models, x)
        peaks = {name: timing.peak_bytes(lambda: case.call(model, x)) for name, model in models.items()}  # noqa: B023
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            reference = outcome(case._replace(autocasts=False), copy.deepcopy(stock).float(), x.detach().float())
        # These take many threads, which would slow the host in the next case's turn.
        errors = {name: relative_error(result[-1], reference[-1]) for name, result in results.items()}
        models.clear()
        stock.zero_grad()
        torch.cuda.empty_cache()
    return {
        "title": case.title,
        "shape": case.shape,
        "ms": milliseconds,
        "busy_ms": busy,
        "is_charted": case.compiled_part is not None and case.loss is None,
        "first_call_s": {name: round(taken, 2) for name, taken in seconds.items()},
        "peak_bytes": peaks,
        "error": errors,
        "exact_is_exact": torch.equal(results["exact"][0], results["stock"][0]),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--name", nargs="+", choices=CASES, help="run these models")
    parser.add_argument("--training", action="store_true", help="run the training steps, and not inference")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    add_jobs_option(parser)
    add_output_option(parser)
    options = parser.parse_args(argv)
    results: dict[str, Any] = describe_setup(parser, "diffusers") | {"jobs": options.jobs, "models": {}}
    work = functools.partial(measure, compiled=not options.no_compile)
    names = options.name or [*(TRAINING_CASES if options.training else INFERENCE_CASES)]
    results["training"] = all(name in TRAINING_CASES for name in names)
    for row in in_turns(work, names, options.jobs, fresh=True):
        results["models"][row.pop("name")] = row
        print(f"{row['title']:30} ms: {row['ms']}, first call in s: {row['first_call_s']}", flush=True)
        save(results, options.output)


def _times(case: ModelCase, models: Mapping[str, torch.nn.Module], x: Tensor) -> tuple[dict[str, float], float]:
    """Each contender's call, and how long ours keeps the GPU busy, in milliseconds."""
    calls: dict[str, Callable[[], Any]] = {name: functools.partial(case.call, each, x) for name, each in models.items()}
    if case.is_captured:
        calls = {name: _captured(call) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    rounds = int(0.5 / timing.seconds(calls["stock"]))  # Short calls are noisier.
    for name in [*calls] * min(max(rounds, _LEAST_ROUNDS), _MOST_ROUNDS):
        times[name].append(timing.seconds(calls[name]))
    medians = {name: round(1e3 * statistics.median(found), 2) for name, found in times.items()}
    return medians, round(1e3 * timing.busy_seconds(calls["ours"]), 2)


def _captured(call: Callable[[], Any]) -> Callable[[], None]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


if __name__ == "__main__":
    main()

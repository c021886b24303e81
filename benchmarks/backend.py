"""Time whole models on a GPU under ``torch.compile``: with our backend, and with Inductor alone."""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor.async_compile import shutdown_compile_workers

import torch_fillops as fo

from . import timing
from .accuracy import outcome, relative_error
from .model_cases import CASES, ModelCase
from .saving import add_output_option, describe_setup, save
from .turns import Turn, add_jobs_option, empty_caches, in_turns

NAMES = ("kl", "hunyuan", "qwen", "ltx2", "dc", "unet", "unet3d_training", "resnet_training", "kl_training")
COMPILED: dict[str, dict[str, Any]] = {
    "inductor": {},
    "backend": {"backend": "fillops"},
    "backend_dynamic": {"backend": "fillops", "dynamic": True},
}
CONTENDERS = (*COMPILED, "eager")
"""``eager`` times the stock model and ``optimize``, and gives the result in fp32."""

_TIMED_TURNS, _CALLS_IN_A_TURN, _SAMPLES = 4, 5, 2**18
_TURNS = _TIMED_TURNS + 2
"""Then comes one for the result, and one for the profile or the result in fp32."""


def measure(item: tuple[str, str], mode: str | None, turn: Turn) -> dict[str, dict[str, Any]]:
    """For a new process, so that its first call finds nothing compiled."""
    name, contender = item
    with empty_caches():
        model, x, other = (case := CASES[name]).prepared()
        if contender == "eager":
            return {name: _eager(case, model, x, turn)}
        return {name: {contender: _compiled(case, model, x, other, {**COMPILED[contender], "mode": mode}, turn)}}


def _eager(case: ModelCase, stock: torch.nn.Module, x: Tensor, turn: Turn) -> dict[str, Any]:
    fo.optimize(ours := copy.deepcopy(stock))
    for model in (stock, ours):
        case.call(model, x)
        _let_go(model)
    found = _timed(case, {"stock": stock, "optimize": ours}, x, turn)
    with turn, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found["fp32"] = {"sample": _sample(case._replace(autocasts=False), stock.float(), x.detach().float())}
        _let_go(stock)
    return found


def _compiled(
    case: ModelCase, model: torch.nn.Module, x: Tensor, other: Tensor, options: dict[str, Any], turn: Turn
) -> dict[str, Any]:
    """With dynamic shapes, it is compiled for the ``other`` input."""
    start = time.perf_counter()  # For Inductor alone, `torch.compile` itself does a part of the work.
    case = case._replace(run=torch.compile(case.run, **options))
    timing.seconds(lambda: case.call(model, other if options.get("dynamic") else x))
    first_call, graphs = time.perf_counter() - start, counters["stats"]["unique_graphs"]
    case.call(model, x)
    found = {"first_call_s": round(first_call, 1), "recompiles": counters["stats"]["unique_graphs"] - graphs}
    _let_go(model)
    shutdown_compile_workers()  # They would leave by themselves, during some timing.
    found |= _timed(case, {"": model}, x, turn)[""]
    with turn:
        case.call(model, x)
        found["busy_ms"] = round(1e3 * timing.busy_seconds(lambda: case.call(model, x)), 2)
        _let_go(model)
    return found


def _timed(case: ModelCase, models: dict[str, torch.nn.Module], x: Tensor, turn: Turn) -> dict[str, dict[str, Any]]:
    """The host's speed drifts, so each model is timed in several turns, between those of the other contenders."""
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(_TIMED_TURNS):
        with turn:
            for name, model in models.items():
                (call := functools.partial(case.call, model, x))()
                seconds[name] += [timing.seconds(call) for _ in range(_CALLS_IN_A_TURN)]
                _let_go(model)
    found: dict[str, dict[str, Any]] = {
        name: {"ms": round(1e3 * statistics.median(seconds[name]), 2)} for name in models
    }
    with turn:
        for name, model in models.items():
            found[name]["sample"] = _sample(case, model, x)
            found[name]["peak_bytes"] = timing.peak_bytes(functools.partial(case.call, model, x))
            _let_go(model)
    return found


def _let_go(model: torch.nn.Module) -> None:
    """The other processes need the memory."""
    model.zero_grad()
    torch.cuda.empty_cache()


def _sample(case: ModelCase, model: torch.nn.Module, x: Tensor) -> list[float]:
    """Evenly spaced elements of the result, or of all gradients if there are any."""
    whole = outcome(case, model, x)[-1].flatten()
    return whole[:: max(len(whole) // _SAMPLES, 1) | 1].tolist()


def _with_errors(contenders: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each one's distance from the result in fp32, in place of its sample."""
    samples = {name: torch.tensor(found["sample"], dtype=torch.float64) for name, found in contenders.items()}
    rows = {name: {k: v for k, v in found.items() if k != "sample"} for name, found in contenders.items()}
    if rows.pop("fp32", None) is not None:
        for name, row in rows.items():
            row["error"] = relative_error(samples[name], samples["fp32"])
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    parser.add_argument("--name", nargs="+", choices=CASES, default=NAMES, help="run these models")
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run these contenders")
    parser.add_argument("--mode", help="the mode of torch.compile")
    add_jobs_option(parser)
    add_output_option(parser)
    options = parser.parse_args(argv)
    results: dict[str, Any] = describe_setup(parser) | {"jobs": options.jobs, "mode": options.mode, "backend": {}}
    items = [(name, contender) for name in options.name for contender in options.contender]
    measured: dict[str, dict[str, Any]] = {name: {} for name in options.name}
    work = functools.partial(measure, mode=options.mode)
    for found in in_turns(work, items, options.jobs, fresh=True, turns=_TURNS):
        ((name, contenders),) = found.items()
        measured[name] |= contenders
        rows, case = _with_errors(measured[name]), CASES[name]
        results["backend"][name] = {"title": case.title, "shape": case.shape, "training": bool(case.loss), **rows}
        print(name, {contender: rows[contender] for contender in contenders.keys() & rows.keys()}, flush=True)
        save(results, options.output)


if __name__ == "__main__":
    main()

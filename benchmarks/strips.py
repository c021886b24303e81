"""Measure large decodes on a GPU: stock, in diffusers' tiles, after ``optimize``, and in strips with ``low_memory``."""

import argparse
import copy
import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import torch_fillops as fo

from . import timing
from .accuracy import relative_error
from .model_cases import LARGE_CASES, ModelCase
from .saving import add_output_option, add_update_option, describe_setup, kept, save
from .turns import Turn, add_jobs_option, in_turns

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 25, 1.5
"""Each of our two contenders is timed for about so long. A call of torch's that takes twice as long is timed once."""
_ONLY_IN_STRIPS, _CARD_BYTES = {"kl_8192"}, 78 * 2**30
"""These make one call, in no more memory than a card of 80 GB offers."""


def measure(name: str, turn: Turn) -> dict[str, Any]:
    case = LARGE_CASES[name]
    stock, x, _ = case.prepared()
    models: dict[str, Any] = {name: copy.deepcopy(stock) for name in ("strips", "optimize", "tiles")} | {"stock": stock}
    fo.optimize(models["optimize"])
    fo.optimize(models["strips"], low_memory=True)
    models["tiles"].enable_tiling()
    row: dict[str, Any] = {"name": name, "title": case.title}
    if name in _ONLY_IN_STRIPS:
        with turn:
            torch.cuda.set_per_process_memory_fraction(min(_CARD_BYTES / torch.cuda.mem_get_info()[1], 1.0))
            return row | {"strips": _once(case, models["strips"], x)[0]}
    case.call(models["strips"], x)  # It compiles most kernels, and needs little memory.
    torch.cuda.empty_cache()
    with turn:
        results = {}
        for contender, model in models.items():
            row[contender], results[contender] = _once(case, model, x)
            if row[contender]["ms"] < 2e3 * _SECONDS or contender in ("strips", "optimize"):
                row[contender], results[contender] = _once(case, model, x)
            torch.cuda.empty_cache()  # Short of memory, cuDNN would pick a slow plan and keep it.
        calls = {name: functools.partial(case.call, models[name], x) for name in ("strips", "optimize")}
        rounds = range(min(max(math.ceil(1e3 * _SECONDS / row["strips"]["ms"]), _LEAST_ROUNDS), _MOST_ROUNDS))
        times = [{name: 1e3 * timing.seconds(call) for name, call in calls.items()} for _ in rounds]
        for contender, call in calls.items():  # The profiler comes last, since it slows later launches.
            row[contender]["ms"] = round(statistics.median(each[contender] for each in times), 2)
            row[contender]["busy_ms"] = round(1e3 * timing.busy_seconds(call), 2)
        torch.cuda.empty_cache()
        reference, row["reference"] = _reference(case, stock, x, row["stock"]["peak_bytes"])
        for contender in models:
            row[contender]["error"] = relative_error(results.pop(contender).cuda(), reference)
        print(name, row, flush=True)
        del reference
        torch.cuda.empty_cache()
    return row


def _once(case: ModelCase, model: Any, x: Tensor) -> tuple[dict[str, Any], Tensor]:
    """The figures of one call, and its result on the CPU, where it keeps no large block of the GPU's in use."""
    results, seconds = [], []
    peak = timing.peak_bytes(lambda: seconds.append(timing.seconds(lambda: results.append(case.call(model, x)))))
    assert results[0].isfinite().all()
    return {"ms": round(1e3 * seconds[0], 2), "peak_bytes": peak}, results[0].cpu()


def _reference(case: ModelCase, stock: Any, x: Tensor, peak: int) -> tuple[Tensor, str]:
    """An untiled decode in fp32. It is stock's where that fits, and else that of ``optimize`` without strips."""
    model, fits = copy.deepcopy(stock).float(), 2.2 * peak < torch.cuda.mem_get_info()[0]
    if not fits:
        fo.optimize(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        return case.call(model, x.float()), "stock" if fits else "optimize"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.strips", description=__doc__)
    parser.add_argument("--name", nargs="+", choices=LARGE_CASES, default=[*LARGE_CASES], help="run these decodes")
    add_jobs_option(parser)
    add_update_option(parser)
    add_output_option(parser)
    options = parser.parse_args(argv)
    results: dict[str, Any] = describe_setup(parser, "diffusers") | {"jobs": options.jobs}
    rows = kept(parser, options, results).get("strips", {})
    for row in in_turns(measure, options.name, options.jobs, fresh=True):
        rows[row.pop("name")] = row
        results["strips"] = {name: rows[name] for name in LARGE_CASES if name in rows}
        save(results, options.output)


if __name__ == "__main__":
    main()

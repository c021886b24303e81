"""Check and time the workloads on a GPU, beside torch eager and ``torch.compile``."""

import argparse
import contextlib
import fnmatch
import functools
import gc
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import cases, timing
from .case import Call, Case, Workload
from .saving import add_output_option, add_update_option, describe_setup, kept, save
from .turns import Turn, add_jobs_option, in_turns

WORKLOAD_FILES = [
    Path(__file__).with_name(name) for name in ("workloads.json", "more_workloads.json", "step_workloads.json")
]
LARGE_FLOOR_US = 25

_ALONE = contextlib.nullcontext()
_TIME_IMPORT = (
    "import time, torch, triton; t = time.perf_counter(); import torch_fillops; print(time.perf_counter() - t)"
)


def select(names: Sequence[str], families: Sequence[str]) -> list[Workload]:
    """The workloads that match any of the name patterns and any of the families. An empty filter matches all."""
    return [
        workload
        for path in WORKLOAD_FILES
        for workload in json.loads(path.read_text())
        if (not names or any(fnmatch.fnmatch(workload["name"], name) for name in names))
        and (not families or workload["family"] in families)
    ]


def measure(workload: Workload, ceilings: timing.Ceilings, *, compiled: bool, turn: Turn = _ALONE) -> dict[str, Any]:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    case = cases.build(workload, torch.device("cuda"))
    calls = dict(case.calls)
    for name in ("compiled", "compiled_dynamic", "ours_dynamic", "liger"):
        if name in calls and not ((compiled or name == "liger") and _runs(name, calls[name], workload["name"])):
            del calls[name]
    kept_bytes = timing.kept_bytes(calls["ours"]) if case.in_place else 0
    for name in calls.keys() - {"eager", "compiled", "compiled_dynamic", "liger"}:
        case.check(calls[name])
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with turn:
        row = {"name": workload["name"], "family": workload["family"], **_time(case, calls, ceilings, kept_bytes)}
        torch.cuda.empty_cache()
    return row


def _time(case: Case, calls: dict[str, Call], ceilings: timing.Ceilings, kept_bytes: int) -> dict[str, Any]:
    new_bytes = 0 if case.in_place else case.written_bytes if case.new_bytes is None else case.new_bytes
    floor = (case.read_bytes + case.written_bytes) / (ceilings.copy if case.read_bytes else ceilings.fill)
    large = floor >= LARGE_FLOOR_US
    device_us = {name: timing.device_time(call) for name, call in calls.items()}
    return {
        "floor_us": float(f"{floor:.5g}"),
        "large": large,
        "device_us": _rounded(device_us),
        "wall_us": _rounded(timing.wall_times(calls, _calls_in_a_loop(max(device_us.values())))),
        "written_bytes": case.written_bytes,
        "extra_bytes": kept_bytes + timing.peak_bytes(calls["ours"]) - new_bytes,
        **({"input_bytes": case.input_bytes} if case.input_bytes else {}),
        **({"new_plan_us": round(timing.setup_time(case.new_plan))} if case.new_plan else {}),
    }


def import_seconds() -> float:
    """What importing the package adds to importing torch and Triton."""
    runs = (subprocess.check_output([sys.executable, "-c", _TIME_IMPORT]) for _ in range(3))
    return round(statistics.median(map(float, runs)), 3)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("--name", nargs="+", default=[], help="run these cases; * and ? are wildcards")
    parser.add_argument("--family", nargs="+", default=[], help="run these families, such as fill, pad or norm_reshape")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes most of a run")
    parser.add_argument("--list", action="store_true", help="print the cases and run nothing")
    add_update_option(parser)
    add_output_option(parser)
    add_jobs_option(parser)
    options = parser.parse_args(argv)

    chosen = select(options.name, options.family)
    if not chosen:
        parser.error("no case matches the filters: see --list")
    if options.list:
        for workload in chosen:
            print(f"{workload['name']:30} {workload['family']}")
        return
    results, ceilings = describe_setup(parser), timing.measure_ceilings()
    results["ceilings_tb_s"] = {name: round(rate / 1e6, 3) for name, rate in ceilings._asdict().items()}
    results["import_seconds"] = import_seconds()
    rows = {row["name"]: row for row in kept(parser, options, results).get("cases", [])}
    order = [workload["name"] for workload in select([], [])]
    print(f"{results['card']}, TB/s: {results['ceilings_tb_s']}")
    torch.cuda.empty_cache()
    work = functools.partial(measure, ceilings=ceilings, compiled=not options.no_compile)
    for number, row in enumerate(in_turns(work, chosen, options.jobs), 1):
        print(f"[{number}/{len(chosen)}] {row['name']:28} {_progress(row)}", flush=True)
        rows[row["name"]] = row
        results["cases"] = [rows[name] for name in order if name in rows]
        save(results, options.output)


def _runs(name: str, call: Call, case: str) -> bool:
    try:
        call()
    except Exception as error:  # Triton's errors have no narrower base.
        print(f"{name} fails on {case}: {type(error).__name__}")
        return False
    return True


def _calls_in_a_loop(slowest_us: float) -> int:
    return 300 if slowest_us <= 200 else 20 if slowest_us <= 5000 else 5 if slowest_us <= 100_000 else 1


def _rounded(times: dict[str, float]) -> dict[str, float]:
    return {name: round(time, 2) for name, time in times.items()}


def _progress(row: dict[str, Any]) -> str:
    if row["large"]:
        return "over floor: " + ", ".join(f"{name} {us / row['floor_us']:.2f}" for name, us in row["device_us"].items())
    return "wall time: " + ", ".join(f"{name} {us:.1f} us" for name, us in row["wall_us"].items())


if __name__ == "__main__":
    main()

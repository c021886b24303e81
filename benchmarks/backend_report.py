"""The tables for the JSON of ``benchmarks.backend``."""

from collections.abc import Callable
from typing import Any

from .markdown import Row, figure, number, ratio, setup_of_models, table

_TIMED = ("stock", "optimize", "inductor", "backend")


def tables(results: dict[str, Any]) -> str:
    def of_rows(header: list[str], cells: Callable[[Row], list[str]]) -> str:
        rows = results["backend"].values()
        return table(["Model", *header], ([row["title"] + ", training" * row["training"], *cells(row)] for row in rows))

    times = ["Stock, ms", "`optimize`, ms", "Inductor, ms", "Backend, ms"]
    speed = of_rows([*times, "Speed-up over Inductor", "Speed kept with `dynamic=True`", "In GPU time"], _speeds)
    seconds = ["First call, s", "Inductor's, s", "With `dynamic=True`, s"]
    costs = of_rows([*seconds, "Peak memory, GiB", "Inductor's, GiB", "Error over stock's"], _costs)
    return f"{setup_of_models(results)}\n\n{speed}\n\n{costs}"


def _speeds(row: Row) -> list[str]:
    gain = ratio(row, "ms", "inductor", "backend")
    kept = (ratio(row, name, "backend", "backend_dynamic") for name in ("ms", "busy_ms"))
    times = (number(figure(row, name, "ms"), 1) for name in _TIMED)
    return [*times, number(gain, 2), *("" if share is None else f"{share:.0%}" for share in kept)]


def _costs(row: Row) -> list[str]:
    seconds = (number(figure(row, name, "first_call_s"), 0) for name in ("backend", "inductor", "backend_dynamic"))
    peaks = (number(figure(row, name, "peak_bytes", 2**30), 2) for name in ("backend", "inductor"))
    return [*seconds, *peaks, number(ratio(row, "error", "backend", "stock"), 2)]

"""The tables and the chart for the JSON of ``benchmarks.models``."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .markdown import COLOURS, number, table

_LABELS = {"stock": "Stock", "compiled": "torch.compile", "ours": "fo.optimize"}


def tables(results: dict[str, Any]) -> str:
    rows, versions = results["models"].values(), results["versions"]
    libraries = ", ".join(
        f"{name} {versions[name.lower()]}" for name in ("torch", "Triton", "diffusers") if name.lower() in versions
    )
    speed = table(
        ["Model", "Input", "Stock, ms", "`optimize`, ms", "Speed-up", "With `exact=True`", "`torch.compile`"],
        (
            [
                *(
                    row["title"],
                    "x".join(map(str, row["shape"])),
                    *(number(row["ms"][c], 1) for c in ("stock", "ours")),
                ),
                *(number(_speed_up(row, contender), 2) for contender in ("ours", "exact", "compiled")),
            ]
            for row in rows
        ),
    )
    header = ["Model", "First call, s", "Second resolution, s", "First call of `torch.compile`, s", "Peak memory, GiB"]
    costs = table(
        [*header, "Stock peak memory, GiB", "Error over stock's", "`exact=True` has stock's bits"],
        (
            [
                row["title"],
                *(number(row["first_call_s"].get(c), 1) for c in ("ours", "second_resolution", "compiled")),
                *(number(row["peak_bytes"][contender] / 2**30, 2) for contender in ("ours", "stock")),
                *(number(row["error"]["ours"] / row["error"]["stock"], 2), "Yes" if row["exact_is_exact"] else "No"),
            ]
            for row in rows
        ),
    )
    setup = f"Measured on one {results['card']} on {results['date']}, with {libraries} and `--jobs {results['jobs']}`."
    return f"{setup} The last three columns are speed-ups over stock.\n\n{speed}\n\n{costs}"


def chart(results: dict[str, Any], path: Path) -> None:
    rows = list(results["models"].values())
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    for place, (contender, label) in enumerate(_LABELS.items()):
        bars = {i + 0.28 * (place - 1): gain for i, row in enumerate(rows) if (gain := _speed_up(row, contender))}
        if bars:
            drawn = axes.bar(
                list(bars), list(bars.values()), 0.28, label=label, color=COLOURS.get(contender, COLOURS["eager"])
            )
            axes.bar_label(drawn, fmt="%.1f", padding=1, fontsize=8)
    axes.set_xticks(range(len(rows)), [row["title"] for row in rows], fontsize=9)
    axes.set_ylabel("Speed-up")
    axes.set_title(f"VAE decodes and a training step, bf16, {results['card']}", fontsize=9, loc="left")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def _speed_up(row: dict[str, Any], contender: str) -> float | None:
    return row["ms"]["stock"] / row["ms"][contender] if contender in row["ms"] else None

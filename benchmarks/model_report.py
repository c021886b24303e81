"""The tables and the chart for the JSON of ``benchmarks.models``."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .markdown import COLOURS, number, setup_of_models, table

_LABELS = {"ours": "fo.optimize", "compiled": "torch.compile"}


def tables(results: dict[str, Any]) -> str:
    rows = results["models"].values()
    speed = table(
        [
            "Model",
            "Input",
            "Stock, ms",
            "`optimize`, ms",
            "GPU busy, ms",
            "Speed-up",
            "With `exact=True`",
            "`torch.compile`",
        ],
        (
            [
                *(
                    row["title"],
                    "x".join(map(str, row["shape"])),
                    *(number(row["ms"][c], 1) for c in ("stock", "ours")),
                    number(row["busy_ms"], 1),
                ),
                *(number(_speed_up(row, contender), 2) for contender in ("ours", "exact", "compiled")),
            ]
            for row in rows
        ),
    )
    header = [
        "Model",
        "First call, s",
        "Second resolution, s",
        "Stock's, s",
        "First call of `torch.compile`, s",
        "Peak memory, GiB",
    ]
    costs = table(
        [*header, "Stock peak memory, GiB", "Error over stock's", "`exact=True` has stock's bits"],
        (
            [
                row["title"],
                *(
                    number(row["first_call_s"].get(c), 2 if "second" in c else 1)
                    for c in ("ours", "second_resolution", "stock_second_resolution", "compiled")
                ),
                *(number(row["peak_bytes"][contender] / 2**30, 2) for contender in ("ours", "stock")),
                *(number(row["error"]["ours"] / row["error"]["stock"], 2), "Yes" if row["exact_is_exact"] else "No"),
            ]
            for row in rows
        ),
    )
    return f"{setup_of_models(results)} The last three columns are speed-ups over stock.\n\n{speed}\n\n{costs}"


def chart(results: dict[str, Any], path: Path) -> None:
    rows = sorted(
        (row for row in results["models"].values() if row["is_charted"]), key=lambda row: _speed_up(row, "ours") or 0
    )
    figure = Figure(figsize=(8, 0.9 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, (contender, label) in zip((0.2, -0.2), _LABELS.items(), strict=True):
        if bars := {at + shift: gain for at, row in enumerate(rows) if (gain := _speed_up(row, contender))}:
            drawn = axes.barh(list(bars), list(bars.values()), 0.4, label=label, color=COLOURS[contender])
            axes.bar_label(drawn, fmt="%.1f", padding=2, fontsize=8)
    axes.axvline(1, color=COLOURS["eager"], linewidth=1, zorder=0)
    axes.set_yticks(range(len(rows)), [row["title"] for row in rows], fontsize=9)
    axes.set_xlabel("Speed-up over stock PyTorch")
    axes.set_title(
        f"Inference in bf16, {results['card']}, torch {results['versions']['torch']}", fontsize=9, loc="left"
    )
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def _speed_up(row: dict[str, Any], contender: str) -> float | None:
    return row["ms"]["stock"] / row["ms"][contender] if contender in row["ms"] else None

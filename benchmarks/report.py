"""Turn the benchmark's JSON into the tables and the chart of the docs."""

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from . import backend_report, host_report, large_report, model_report
from .markdown import COLOURS, Row, number, table

LABELS = {"ours": "torch-fillops", "eager": "torch eager", "compiled": "torch.compile"}
_NORM_FAMILIES = ("norm", "norm_act_pad", "norm_backward")
CHARTED_FAMILIES = ("fill", "clear", "zero_regions", "pad", "pad_backward", "ragged", "norm_reshape", *_NORM_FAMILIES)
CLEARING_FAMILIES = ("clear", "zero_regions", "zero_grad", "regions_other", "scale")


def over_floor(row: Row, contender: str) -> float | None:
    return row["device_us"][contender] / row["floor_us"] if contender in row["device_us"] else None


def summary(results: Row) -> str:
    """The set-up of the run, and a line for each family."""
    rows, versions, ceilings = results["cases"], results["versions"], results["ceilings_tb_s"]
    moves = [row for row in rows if row["family"] not in CLEARING_FAMILIES and "input_bytes" not in row]
    families = table(
        ["Family", "Cases", *LABELS.values()],
        (
            [f"`{name}`", str(len(group)), *(_summary(group, c) for c in LABELS)]
            for name, group in _families(rows).items()
        ),
    )
    return (
        f"Measured on one {results['card']} on {results['date']}, with torch {versions['torch']} and Triton "
        f"{versions['triton']}. The ceilings were {ceilings['fill']:.2f} TB/s for a fill and {ceilings['copy']:.2f} "
        f"TB/s for a copy.\n"
        f"Importing the package added {results['import_seconds']:.2f} s to importing torch and Triton. "
        f"Beyond their results, fills, pads, gradients and reshapes allocated {_most_memory(moves, False):,} bytes, "
        f"and ragged batches at most {_most_memory(moves, True):,}.\n\n"
        "### Families\n\nLarge cases, as time over floor: the geometric mean, and the worst case in brackets.\n\n"
        f"{families}"
    )


def tables(results: Row) -> str:
    """A line for each case."""
    rows = results["cases"]
    large, families = [row for row in rows if row["large"]], _families(rows)
    clearing = [row for family in CLEARING_FAMILIES for row in rows if row["family"] == family]
    others = [row for row in rows if row not in clearing]
    norms = [row for row in others if "input_bytes" in row]
    moves = [row for row in others if row not in norms]
    sections = [
        "## Large cases\n\nDevice time over floor.",
        table(
            ["Case", "Family", "Floor, µs", *LABELS.values(), "Our wall time, µs", "Eager wall time, µs"],
            (
                [
                    *(f"`{row['name']}`", row["family"], number(row["floor_us"], 0)),
                    *(number(over_floor(row, contender), 2) for contender in LABELS),
                    *(number(row["wall_us"][contender], 0) for contender in ("ours", "eager")),
                ]
                for group in families.values()
                for row in group
                if row in moves
            ),
        ),
        *_norm_section([row for group in families.values() for row in group if row in norms]),
        "## Pads with dynamic shapes\n\nTime over floor, in eager code and inside `torch.compile(dynamic=True)`.",
        _comparison(
            large, {"ours": "`pad`, eager", "ours_dynamic": "`pad`, compiled", "compiled_dynamic": "`F.pad`, compiled"}
        ),
        "## Deterministic gradients\n\nDevice time over floor, without and with `torch.use_deterministic_algorithms`.",
        _comparison(large, {"ours": "Without", "deterministic": "With"}),
        "## Lists, blocks, regions and tails\n\nTimes are in µs a call. Our memory is all that we allocate or keep.",
        _clearing_table(clearing),
        "## Step-back beside a masked tail\n\nDense fills, as time over floor.",
        _comparison(large, {"ours": "Step-back", "masked": "Masked tail"}),
        "## Small cases\n\nWall time a call, in µs. The ratio is that of the function to torch eager.",
        table(
            ["Case", "Family", "Function", "Through `torch.ops`", "torch eager", "torch.compile", "Ratio"],
            (
                [
                    *(f"`{row['name']}`", row["family"]),
                    *(number(row["wall_us"].get(c), 1) for c in ("ours", "operator", "eager", "compiled")),
                    number(row["wall_us"]["ours"] / row["wall_us"]["eager"], 2),
                ]
                for row in others
                if not row["large"]
            ),
        ),
    ]
    return "\n\n".join(sections)


def chart(results: Row, path: Path) -> None:
    large = [row for row in results["cases"] if row["large"]]
    rows = [row for family in CHARTED_FAMILIES for row in large if row["family"] == family] or large
    figure = Figure(figsize=(8, 1.2 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (contender, label) in enumerate(LABELS.items()):
        bars = {i + 0.29 * (place - 1): ratio for i, row in enumerate(rows) if (ratio := over_floor(row, contender))}
        if bars:
            drawn = axes.barh(list(bars), list(bars.values()), 0.29, label=label, color=COLOURS[contender])
            axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=6.5)
    axes.axvline(1, color="black", linewidth=0.7, linestyle=":")
    axes.set_yticks(range(len(rows)), [f"{row['name']} ({row['family']})" for row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel(f"Time over the memory floor on an {results['card']} (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=110)


def marks(name: str) -> tuple[str, str]:
    return f"<!-- {name} begin -->", f"<!-- {name} end -->"


def _of_models(results: dict[str, Any], page: Path) -> str:
    model_report.chart(results, picture := page.with_name("models.png"))
    return f"![Speed-up of each model]({picture.name})\n\n{model_report.tables(results)}"


def _of_operators(results: dict[str, Any], page: Path) -> str:
    chart(results, picture := page.with_suffix(".png"))
    cases = page.with_stem(f"{page.stem}-cases")
    cases.write_text(
        f"# Every benchmark case\n\n[Performance]({page.name}) has the method, the card and the versions.\n\n"
        f"![Time over floor for each large case]({picture.name})\n\n{tables(results)}\n",
        encoding="utf-8",
    )
    return f"{summary(results)}\n\n[Every case]({cases.name}) has a line of its own on another page."


_SECTIONS: dict[str, Callable[[dict[str, Any], Path], str]] = {
    "backend": lambda results, page: backend_report.tables(results),
    "bands": lambda results, page: large_report.bands(results),
    "host": lambda results, page: host_report.tables(results),
    "strips": lambda results, page: large_report.strips(results),
    "training": lambda results, page: model_report.tables(results),
    "models": _of_models,
    "results": _of_operators,
}
"""The first of these keys that a file of results has is its kind, and names its marks on the page."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that one of the benchmarks saved")
    parser.add_argument(
        "--page",
        type=Path,
        default=Path(__file__).parent.parent / "docs" / "performance.md",
        help="the page to update or create; the chart and the single cases go beside it (default: docs/performance.md)",
    )
    options = parser.parse_args(argv)
    if not options.results.is_file():
        parser.error(f"{options.results} does not exist: run python -m benchmarks.run first")
    results, page = json.loads(options.results.read_text()), options.page
    kind = next((kind for kind in _SECTIONS if results.get(kind)), "results")
    text = page.read_text(encoding="utf-8") if page.exists() else "\n".join([*marks(kind), ""])
    own = marks(options.results.stem)  # A second card's results have marks of their own.
    begin, end = own if own[0] in text else marks(kind)
    if begin not in text or end not in text:
        parser.error(f"{page} must mark the place of the tables with {begin} and {end}")
    body = _SECTIONS[kind](results, page)
    page.write_text(f"{text.partition(begin)[0]}{begin}\n{body}\n{end}{text.partition(end)[2]}", encoding="utf-8")
    print(f"Wrote {page} and the files that it links to")


def _families(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The large cases of each."""
    large = [row for row in rows if row["large"]]
    return {row["family"]: [other for other in large if other["family"] == row["family"]] for row in large}


def _most_memory(rows: Sequence[Row], ragged: bool) -> int:
    return max((row["extra_bytes"] for row in rows if row["family"].startswith("ragged") == ragged), default=0)


def _comparison(rows: Sequence[Row], columns: dict[str, str]) -> str:
    """The cases that timed all these contenders."""
    timed = [row for row in rows if columns.keys() <= row["device_us"].keys()]
    cells = ([f"`{row['name']}`", *(number(over_floor(row, c), 2) for c in columns)] for row in timed)
    return table(["Case", *columns.values()], cells)


def _norm_section(rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    title = "## Norms\n\nDevice time over floor. Workspace is our peak memory beyond the result, over the input's size."
    cases = table(
        ["Case", "Family", "Floor, µs", *LABELS.values(), "Liger", "Workspace"],
        (
            [
                *(f"`{row['name']}`", row["family"], number(row["floor_us"], 0)),
                *(number(over_floor(row, contender), 2) for contender in (*LABELS, "liger")),
                f"{row['extra_bytes'] / row['input_bytes']:.2%}",
            ]
            for row in rows
        ),
    )
    return [title, cases]


def _clearing_table(rows: Sequence[Row]) -> str:
    header = ["Case", "Family", "MB cleared", "Device time", "Over floor", "Wall time", "Wall time without a plan"]
    header += ["torch eager wall time", "torch.compile wall time", "Our memory, bytes", "New plan"]
    return table(
        header,
        (
            [
                *(f"`{row['name']}`", row["family"], number(row["written_bytes"] / 1e6, 2)),
                *(number(row["device_us"]["ours"], 1), number(over_floor(row, "ours") if row["large"] else None, 2)),
                *(number(row["wall_us"].get(c), 1) for c in ("ours", "function", "eager", "compiled")),
                *(f"{row['extra_bytes']:,}", f"{row['new_plan_us']:,}" if "new_plan_us" in row else ""),
            ]
            for row in rows
        ),
    )


def _summary(rows: Sequence[Row], contender: str) -> str:
    ratios = [ratio for row in rows if (ratio := over_floor(row, contender))]
    return f"{statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f})" if ratios else ""


if __name__ == "__main__":
    main()

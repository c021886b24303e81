"""The tables of ``benchmarks.host``, with a column for each release of Triton."""

import statistics
from collections.abc import Sequence

from .markdown import Row, number, table

DOORS = {
    "function": ("torch", "Fills, pads and norms"),
    "operator": ("torch", "The same through `torch.ops.fillops`, over torch's function"),
    "module": ("torch module", "Modules"),
    "training": ("torch training", "Forward and backward together"),
    "fused": ("torch", "A fused bias, group norm, SiLU and pad, over `F.group_norm` alone"),
    "list": ("torch", "`clear_accumulators` on 10,000 small tensors, over `_foreach_zero_`"),
}
"""For each of our doors, the contender that it is compared with, and its title."""


def over_torch(calls: Sequence[Row], door: str) -> str:
    """The geometric mean, and the worst case in brackets."""
    ratios = [us[door] / us[DOORS[door][0]] for row in calls if door in (us := row["wall_us"])]
    return f"{statistics.geometric_mean(ratios):.2f}" + f" ({max(ratios):.2f})" * (len(ratios) > 1)


def tables(results: Row) -> str:
    runs = list(results["host"].values())
    newest, releases = runs[-1], [f"Triton {release}" for release in results["host"]]
    setup = f"Measured on one {newest['card']} on {newest['date']}, with torch {newest['versions']['torch']}."
    ratios = table(
        ["Our wall time over torch's", *releases],
        ([title, *(over_torch(run["calls"], door) for run in runs)] for door, (_, title) in DOORS.items()),
    )
    doors = ["torch", "function", "operator", "torch module", "module", "torch training", "training"]
    calls = table(
        [
            f"µs a call, {releases[-1]}",
            "torch",
            "Function",
            "Operator",
            "torch's module",
            "Module",
            "torch, with backward",
            "With backward",
        ],
        (
            [row["name"], *(number(row["wall_us"].get(door), 1) for door in doors)]
            for row in newest["calls"]
            if "function" in row["wall_us"]
        ),
    )
    new_shapes = table(
        ["Host µs for a new shape: median (mean)", *releases],
        (
            [rows[0]["name"], *("{median:.0f} ({mean:.0f})".format(**row["host_us"]) for row in rows)]
            for rows in zip(*(run["new_shapes"] for run in runs), strict=True)
        ),
    )
    host, device = (max(run["growth_bytes"][place] for run in runs) / 2**20 for place in ("host", "device"))
    growth = (
        f"In the last 80,000 of 100,000 calls with ever new shapes, the host's peak memory grew by at most "
        f"{host:.1f} MiB, and the GPU's by {device:.1f} MiB."
    )
    return "\n\n".join([setup, ratios, calls, new_shapes, growth])

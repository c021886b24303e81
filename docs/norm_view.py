"""Draw norm-view.png. Run ``python docs/norm_view.py`` with the package installed."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import torch_fillops as fo

BATCH, CHANNELS = 2, 6
KINDS: dict[str, tuple[str, int | None, bool]] = {
    "batch": ("batch", None, False),
    "group, 2 groups": ("group", 2, False),
    "group, 2 strided": ("group", 2, True),
    "layer": ("layer", None, False),
    "instance": ("instance", None, False),
}


def draw(axes: Any, elements: torch.Tensor, statistics: torch.Tensor, across: str, down: str) -> None:
    axes.imshow(statistics, cmap="Set3", vmin=0, vmax=12)
    for row, numbers in enumerate(elements.tolist()):
        for column, number in enumerate(numbers):
            label = f"{'ab'[number // CHANNELS]}{number % CHANNELS}"
            axes.text(column, row, label, ha="center", va="center", fontsize=7)
    axes.set(xticks=[], yticks=[], xlabel=across, ylabel=down, anchor="N")


figure = Figure(figsize=(11, 3.6), layout="constrained")
grid = figure.subplots(2, len(KINDS), height_ratios=[2, 6], width_ratios=[6, 6, 6, 6, 11])
x = torch.arange(BATCH * CHANNELS).reshape(BATCH, CHANNELS)
for (above, below), (title, (kind, groups, strided)) in zip(grid.T, KINDS.items(), strict=True):
    y = fo.norm_reshape(x, kind, groups, strided=strided)
    statistic = torch.arange(y.shape[1]).expand_as(y)
    draw(above, x, fo.norm_unreshape(statistic, kind, x.shape, groups, strided=strided), "C", "B")
    draw(below, y, statistic, "C1", "N1")
    above.set_title(title, fontsize=10)
figure.savefig(Path(__file__).with_name("norm-view.png"), dpi=100)

"""Draw the picture of the modes in pad.md: ``python docs/pad_modes.py``."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import torch_fillops as fo

MODES = ("constant", "reflect", "symmetric", "replicate", "circular")
ROWS, COLUMNS, WIDTH = 3, 3, 2


def main() -> None:
    x = torch.arange(1, ROWS * COLUMNS + 1).reshape(ROWS, COLUMNS)
    figure = Figure(figsize=(11, 2.5), layout="constrained")
    for axes, mode in zip(figure.subplots(1, len(MODES)), MODES, strict=True):
        padded = fo.pad(x, [WIDTH] * 4, mode).numpy()
        axes.imshow(np.ma.masked_equal(padded, 0), cmap="Set3", vmin=1, vmax=12)
        for (row, column), number in np.ndenumerate(padded):
            axes.text(column, row, str(number), ha="center", va="center")
        axes.add_patch(Rectangle((WIDTH - 0.5, WIDTH - 0.5), COLUMNS, ROWS, fill=False, linewidth=2))
        axes.set(title=mode, xticks=[], yticks=[])
    figure.savefig(Path(__file__).with_name("pad-modes.png"), dpi=90)


if __name__ == "__main__":
    main()

"""What a pad must give, from ``numpy.pad`` over the indices of each dim."""

import numpy as np
import torch
from hypothesis import strategies as st

from .helpers import shapes, views

NUMPY_MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}
MODES = list(NUMPY_MODES)


def source_cells(extent, lower, upper, mode):
    """The cell that each position reads, or -1. None if the pad is an error."""
    cells, cut_lower, cut_upper = np.arange(extent), max(-lower, 0), max(-upper, 0)
    if extent + lower + upper < 0:
        return None
    if mode in ("constant", "circular"):
        if cut_lower + cut_upper > extent:
            return None
        cells, cut_lower, cut_upper = cells[cut_lower : extent - cut_upper], 0, 0
    if extent + lower + upper == 0:
        return cells[:0]
    if mode != "constant" and not len(cells):
        return None
    options = {"constant_values": -1} if mode == "constant" else {}
    cells = np.pad(cells, (max(lower, 0), max(upper, 0)), NUMPY_MODES[mode], **options)
    return cells[cut_lower : len(cells) - cut_upper]


def source_indices(shape, pad, modes):
    """For each cell of the result, its flat index in the input. ``numel`` stands for the value."""
    count = int(np.prod(shape))
    indices = np.arange(count).reshape(shape)
    for i, mode in enumerate(modes):
        dim = len(shape) - 1 - i
        with_value = np.pad(indices, [(0, int(d == dim)) for d in range(len(shape))], constant_values=count)
        indices = with_value.take(source_cells(shape[dim], pad[2 * i], pad[2 * i + 1], mode), dim)
    return torch.as_tensor(indices)


def reference_pad(x, pad, modes, value):
    """Differentiable in ``x`` and in the tensor ``value``."""
    return torch.cat([x.flatten(), value.reshape(1)])[source_indices(x.shape, pad, modes).to(x.device)]


@st.composite
def pads(draw, max_cells=2000):
    """A view, and valid widths and modes for some of its last dims."""
    view = draw(views(shapes(1, 5, max_cells)))
    pad, modes, cells = [], [], int(np.prod(view.shape))
    for extent in view.shape[::-1][: draw(st.integers(1, 3))]:
        mode = draw(st.sampled_from(MODES))
        widths = st.sampled_from([0, 1, 2, 8]) | st.integers(-extent - 1, min(2 * extent + 3, 20))
        lower, upper = draw(widths), draw(widths)
        grown = cells * (extent + lower + upper) // max(extent, 1)
        if source_cells(extent, lower, upper, mode) is None or grown > 4 * max_cells:
            lower, upper, grown = 0, 0, cells
        pad, modes, cells = [*pad, lower, upper], [*modes, mode], grown
    return view, pad, modes

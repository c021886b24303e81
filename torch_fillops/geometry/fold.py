"""The layout of a pad's gradient.

Most input cells are read once, so their gradient is a shifted copy. The rest lie near the ends of the padded dims.
They form one slab for each such dim: its ends, times the middles of the dims before it, times all of those after it.
"""

import math
from collections.abc import Sequence

from ..kernels.records import BorderAxis, FoldLayout, Slab
from .dims import Dim
from .integers import divisor, index_bits, reach


def read_once(dim: Dim) -> range:
    """The cells that no border reads."""
    lower, upper = max(dim.lower, 0), max(dim.upper, 0)
    if dim.mode == "circular":
        before, after = upper, lower
    elif dim.mode == "replicate":
        before, after = min(lower, 1), min(upper, 1)
    elif dim.mode == "reflect":
        before, after = lower and lower + 1, upper and upper + 1
    elif dim.mode == "symmetric":
        before, after = lower, upper
    else:
        before, after = 0, 0
    return range(before, dim.extent - after) if before + after < dim.extent else range(0)


def fan_in(dim: Dim) -> int:
    """A bound on the positions that read one cell."""
    if dim.mode in (None, "constant"):
        return 1
    if dim.mode == "replicate":
        return dim.size if dim.extent == 1 else 1 + max(dim.lower, dim.upper)
    return -(-dim.size // dim.period) * (1 if dim.mode == "circular" else 2)


def fold_layouts(dims: Sequence[Dim]) -> list[FoldLayout]:
    """The slabs of a pad whose input and result are not empty. ``dims`` are innermost first."""
    bits = index_bits(
        math.prod(max(dim.size, dim.extent) for dim in dims),
        reach([dim.size for dim in dims], [dim.target for dim in dims]),
        reach([dim.extent for dim in dims], [dim.stride for dim in dims]),
        *(max(dim.largest_index, dim.stride, dim.target) for dim in dims),
    )

    def border_axis(dim: Dim, cells: int, gap_at: int, gap: int) -> BorderAxis:
        padded = dim.axis(bits)._replace(stride=dim.target)
        return BorderAxis(divisor(cells, bits), gap_at, gap, dim.extent, dim.stride, padded)

    layouts = []
    axes = [border_axis(dim, dim.extent, 0, 0) for dim in dims]
    # Outer dims go first, so that most border cells are summed in whole rows.
    for d, dim in reversed(list(enumerate(dims))):
        middle = read_once(dim)
        if len(middle) < dim.extent:
            axes[d] = border_axis(dim, dim.extent - len(middle), middle.start, len(middle))
            slab = Slab(math.prod(axis.cells.value for axis in axes), tuple(axes))
            layouts.append(FoldLayout(slab, math.prod(map(fan_in, dims[: d + 1])), bits))
        if not middle:
            break
        axes[d] = border_axis(dim, len(middle), 0, middle.start)
    return layouts

"""What the plans of the forward and the backward pass share: from a tile and a layout to a ``Launch``."""

from typing import Any, NamedTuple

import torch

from .._core.backend import HAS_TRITON
from ..geometry import norm_tiles as tiles
from ..geometry import norm_views as views
from ..geometry.integers import fast_divmod, power_above
from ..geometry.norm import Matrices
from ..kernels.norm import records
from .call import CheckedNorm, Norm

if HAS_TRITON:
    from ..kernels.common.floats import STORED_AS
    from ..kernels.common.launch import Launch
    from ..kernels.norm.forward import norm_one_pass_kernel


class Arithmetic(NamedTuple):
    """The constants that end the parameters of every kernel with an activation."""

    ACT: str
    QUICK: bool
    """Whether approximations are allowed, because the result has 16 bits."""
    DTYPE: object
    """Triton's dtype for the sums."""


def arithmetic_of(norm: Norm, checked: CheckedNorm) -> Arithmetic:
    quick = norm.dtype.itemsize == 2 and checked.sums == torch.float32
    return Arithmetic(ACT=norm.act or "", QUICK=quick, DTYPE=STORED_AS[checked.sums])


def tiled(
    kernel: object,
    programs: int,
    layout: tuple[object, ...],
    bits: int,
    tile: records.Tile,
    down: int = 8,
    across: int = 8,
    **constants: Any,
) -> "Launch":
    """The launch of a kernel whose constants begin with its tile's shape. ``down`` and ``across`` cut vectors."""
    layout = views.with_vector_size(layout, min(tile.vector_size, down), min(tile.vector_size, across))
    return Launch.of(
        kernel,
        programs,
        layout,
        bits,
        warps=tile.warps,
        registers=tile.registers,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        PIECES=tile.pieces,
        **constants,
    )


def in_groups(
    kernel: object,
    programs: int,
    layout: tuple[object, ...],
    bits: int,
    tile: records.Tile,
    matrices: Matrices,
    arithmetic: Arithmetic,
) -> "Launch":
    """The launch of a one-pass kernel, whose programs take whole groups."""
    members, across = power_above(matrices.members), tiles.groups_run(matrices)
    constants = dict(MEMBERS=members, RESULT_ROWS=tile.written, **arithmetic._asdict())
    return tiled(kernel, programs, layout, bits, tile, across=across, **constants)


def one_pass_launch(
    view: records.View,
    matrices: Matrices,
    tile: records.Tile,
    result_rows: int,
    outputs: records.Outputs,
    steps: records.Steps,
    epilogue: records.Epilogue,
    bits: int,
    arithmetic: Arithmetic,
) -> "Launch":
    blocks, rows = tiles.group_blocks(matrices, tile), matrices.size(matrices.rows)
    layout = records.WholeGroups(
        fast_divmod(blocks, bits), views.groups_of(matrices), rows, result_rows, view, outputs, steps, epilogue
    )
    return in_groups(
        norm_one_pass_kernel, matrices.size(matrices.samples) * blocks, layout, bits, tile, matrices, arithmetic
    )

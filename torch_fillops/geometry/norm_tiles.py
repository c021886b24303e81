"""How the norm kernels share out their work: tiles, chunks, and when one program takes whole statistics."""

from collections.abc import Sequence

from ..kernels.norm_records import Grid, Terms, Tile, View
from ..kernels.records import Step
from .integers import divisor
from .norm import Matrices

MOST_CHANNELS = 16384
"""What the registers of one program hold."""

_WARPS = 4
_PIECES = 4
_WRITE_WARPS = 4
_WRITE_DEPTH = 4
_WRITE_STEPS = 1
_SHARED = 4
_WIDTH = 64
_WRITE_WIDTH = 64
_PROGRAMS = 2048
_LEAST_SPAN = 512
"""Rows in a chunk. Partial sums then take 1.2% of a 16-bit input."""
_MOST_STEPS = 64
"""A thread adds its terms one after another, and the error grows with their number."""
_MOST_MEMBERS = 128
_FEW_CELLS = 2**14
_CACHED_CELLS = 2**17
_FULL_GPU = 256
_WHOLE_WARPS = 0
_WHOLE_SHRINK = 1
_CHANNEL_WARPS = 4
_CHANNEL_DEPTH = 1
_CHANNEL_PROGRAMS = 1024


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(n: int) -> int:
    """The least power of two that is ``n`` or more."""
    return 1 << (n - 1).bit_length()


def sum_tile(views: Sequence[View], rows: int, columns: int, members: int = 1, warps: int = 0) -> Tile:
    """For a reduction over rows. Each piece gives a thread one vector of each view, and ``members`` columns fit."""
    lanes, warps = views[0].lanes.value, warps or _WARPS
    pieces = (_PIECES if lanes > 2 else 2 * _PIECES) // len(views)
    cells = max(32 * warps * lanes, members)
    return Tile(*_shape(views, rows, columns, cells, pieces, members, _WIDTH), pieces, warps)


def write_tile(views: Sequence[View], rows: int, columns: int, loaded: int = 1) -> Tile:
    """For a pass that writes the first of ``views``, and has ``loaded`` tensors in flight."""
    lanes = max(view.lanes.value for view in views)
    cells = 32 * _WRITE_WARPS * max(lanes, 4) * _WRITE_DEPTH // loaded
    # Where a thread finds each row by itself, several columns share that work.
    shared = _SHARED if any(view.lanes.value < 4 and len(view.rows) > 1 for view in views) else 1
    if shared > 1 and views[0].lead.value == 0:
        cells = 32 * _WRITE_WARPS * max(views[0].lanes.value, 2) * shared * _WRITE_DEPTH // 4
    return Tile(*_shape(views, rows, columns, cells, 1, shared, _WRITE_WIDTH), _WRITE_STEPS, _WRITE_WARPS)


def whole_tile(views: Sequence[View], matrices: Matrices) -> Tile | None:
    """The tile if one program should take whole statistics: they are small, or many and within the cache."""
    rows, members = matrices.size(matrices.rows), power_above(matrices.members)
    if members > _MOST_MEMBERS or (matrices.steps[1] != 1 and members > 1 and views[0].lead.value == 1):
        return None
    tile = sum_tile(views, rows, matrices.groups * members, members)
    cells = rows * tile.columns
    if cells > _FEW_CELLS:
        programs = matrices.size(matrices.samples) * ceil_div(matrices.groups * members, tile.columns)
        if cells * len(views) > _CACHED_CELLS or programs < _FULL_GPU:
            return None
        tile = sum_tile(views, rows, matrices.groups * members, members, 8)
    if _WHOLE_WARPS:
        tile = sum_tile(views, rows, matrices.groups * members, members, _WHOLE_WARPS)
    if _WHOLE_SHRINK != 1:
        tile = Tile(int(tile.rows / _WHOLE_SHRINK), int(tile.columns * _WHOLE_SHRINK), tile.pieces, tile.warps)
    return tile


def channel_tile(view: View, columns: int) -> Tile:
    """For a channel norm: three to five pieces, unless there are few channels."""
    width = max(power_above(ceil_div(columns, 5)), min(power_above(columns), 8))
    lanes = view.lanes.value
    rows = max(32 * _CHANNEL_WARPS * max(lanes, 4) * _CHANNEL_DEPTH // width, 1)
    if view.lead.value == 0:  # Each column should give at least a sector, and better a line.
        rows = max(rows, min(64, max(4096 // width, 1)))
    return Tile(
        rows, width, ceil_div(columns, width), min(max(rows * width // (256 * _CHANNEL_DEPTH), _CHANNEL_WARPS), 16)
    )


def channel_span(tile: Tile, rows: int, summed: bool) -> int:
    """The rows for each program of a channel norm's backward pass."""
    span = (
        max(min(ceil_div(rows, _CHANNEL_PROGRAMS), _MOST_STEPS * 4 * tile.rows), min(rows // _FULL_GPU, 256))
        if summed
        else 1
    )
    return ceil_div(span, tile.rows) * tile.rows


def sample_span(matrices: Matrices, blocks: int) -> int:
    """How many samples a program sums for the gradients of weight and bias, so that partial sums stay small."""
    samples = matrices.size(matrices.samples)
    return max(min(ceil_div(_LEAST_SPAN // 2, matrices.size(matrices.rows)), samples * blocks // _FULL_GPU), 1)


def sum_grid(view: View, tile: Tile, samples: int, rows: int, columns: int, bits: int) -> tuple[Grid, int]:
    """Enough chunks to fill the GPU, and the number of programs."""
    step, chunks = tile.rows * tile.pieces, ceil_div(_PROGRAMS, samples * ceil_div(columns, tile.columns))
    span = max(min(ceil_div(rows, chunks), _MOST_STEPS * step), _LEAST_SPAN)
    return _grid(view, tile, samples, rows, columns, ceil_div(span, step) * step, bits)


def write_grid(view: View, tile: Tile, samples: int, rows: int, columns: int, bits: int) -> tuple[Grid, int]:
    return _grid(view, tile, samples, rows, columns, tile.rows * tile.pieces, bits)


def statistic_terms(matrices: Matrices, chunks: int, bits: int) -> Terms:
    """Each statistic adds its members in every chunk."""
    samples, columns, (group_step, member_step) = matrices.size(matrices.samples), matrices.shape[1], matrices.steps
    firsts = _steps(bits, (matrices.groups, group_step), (samples, chunks * columns))
    steps = _steps(bits, (matrices.members, member_step), (chunks, columns))
    return Terms(matrices.total, matrices.members * chunks, samples * chunks * columns, firsts, steps)


def channel_terms(parts: int, columns: int, bits: int) -> Terms:
    """Each channel adds a column of ``parts`` partial sums."""
    return Terms(columns, parts, parts * columns, _steps(bits, (columns, 1)), _steps(bits, (parts, columns)))


def terms_tile(terms: Terms) -> tuple[int, int]:
    """The terms and the totals that a program of 8 warps adds at once."""
    return (16, 32) if terms.count <= 32 else (128, 4) if terms.count <= 256 else (1024, 1)


def _shape(
    views: Sequence[View], rows: int, columns: int, cells: int, depth: int, least: int, width: int
) -> tuple[int, int]:
    """A tile of ``cells``, with at least ``least`` columns, of which ``depth`` do not go far beyond the rows."""
    if any(view.lead.value for view in views):
        if columns <= 16:
            width = 4 if columns <= 4 else 16
        while width > 16 and -columns % width > columns // 8:
            width //= 2
        least = max(least, width)
    tall = max(cells // least, 1)
    while tall > 1 and tall * depth >= 2 * rows and cells // tall < columns:
        tall = max(tall // 4, 1)
    return tall, max(cells // tall, least)


def _grid(view: View, tile: Tile, samples: int, rows: int, columns: int, span: int, bits: int) -> tuple[Grid, int]:
    chunks, blocks = ceil_div(rows, span), ceil_div(columns, tile.columns)
    blocks_first = view.columns[0].stride < view.rows[-1].stride * (1 if len(view.rows) > 1 else span)
    inner, outer = (blocks, chunks) if blocks_first else (chunks, blocks)
    grid = Grid(rows, columns, span, chunks, divisor(inner, bits), divisor(outer, bits), int(blocks_first))
    return grid, samples * chunks * blocks


def _steps(bits: int, *dims: tuple[int, int]) -> tuple[Step, ...]:
    return tuple(Step(divisor(size, bits), stride) for size, stride in dims)

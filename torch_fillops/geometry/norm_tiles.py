"""How the norm kernels share out their work: tiles, chunks, and when one program takes whole statistics.

Where ``views`` are given, the first is the one whose vectors the tile follows. The numbers were measured on an H200.
"""

import math
from collections.abc import Sequence

from ..kernels.common.records import Step, ceil_div
from ..kernels.norm.records import Grid, Terms, Tile, View
from .integers import alignment, fast_divmod, power_above
from .norm import Matrices

MOST_CHANNELS = 16384
"""What the registers of one program hold."""
LEAST_SPAN = 512
"""With fewer rows in a chunk, its partial sums would be over 1.2% of a 16-bit input."""

_MOST_STEPS = 64
"""A thread adds its terms one after another, and the error grows with their number."""
_MOST_MEMBERS = 128
_FEW_TERMS = 32
_SMALL_ELEMENTS = 2**22
"""Up to here a launch takes the host longer than the work takes the GPU."""
_CACHED_ELEMENTS = 2**17
_FULL_GPU = 256
_ONE_WAVE = 528
"""Programs of 4 warps that all run at once, whatever their registers."""


def is_small(matrices: Matrices) -> bool:
    return math.prod(matrices.shape) <= _SMALL_ELEMENTS


def sum_tile(views: Sequence[View], rows: int, columns: int) -> Tile:
    """The tile of a reduction over chunks of rows, of one view or of two together."""
    vector_size = views[0].vector_size.value
    if _across(views):  # Two views and a thread's coefficients leave registers for vectors of 4.
        vector_size = min(vector_size, 8 // len(views))
        return _fit(Tile(128 * vector_size, 1, 8 // len(views), 4, vector_size), _width(columns, 64), rows, columns)
    if _gathers(views[:1]):
        return _fit(Tile(512 * vector_size, 1, 2, 4), 4, rows, columns)
    return _fit(Tile(128 * vector_size, 1, (4 if vector_size > 2 else 8) // len(views), 4), 1, rows, columns)


def write_tile(views: Sequence[View], rows: int, columns: int) -> Tile:
    """The tile of a pass that writes one view from one or two others."""
    vector_size, sources = views[0].vector_size.value, len(views) - 1
    if _across(views):
        # With a column for each thread, the threads work out the coefficients once and share them.
        width = _width(columns, 128 // sources)
        warps = width // 32 or 4
        return _fit(Tile(32 * warps * max(vector_size, 2) * 4, 1, 1, warps), width, rows, columns)
    if _gathers(views):  # Four columns share the work of finding each row, and many rows that of the coefficients.
        tall = max(256 * min(vector_size, 4) // sources, 256)
        return _fit(Tile(4 * tall, 1, 2 if tall > 256 else 4, 4, 4), 4, rows, columns)
    return _fit(Tile(256 * vector_size if vector_size > 2 else 2048 // sources, 1, 1, 4), 1, rows, columns)


def whole_tile(views: Sequence[View], matrices: Matrices) -> Tile | None:
    """The tile if one program should take whole statistics, and read them again from the cache."""
    rows, members, across = matrices.size(matrices.rows), power_above(matrices.members), _across(views)
    if members > _MOST_MEMBERS or (across and members > 1 and matrices.steps[1] != 1):
        return None
    columns, is_short = matrices.groups * members, rows < LEAST_SPAN
    width = max(members, _width(columns, 64 if is_short else 16) if across else 1)
    elements = rows * width
    is_many = matrices.total >= _FULL_GPU and len(views) == 1 and not across and len(views[0].rows) == 1
    if not (is_short or (elements <= _CACHED_ELEMENTS and (is_small(matrices) or is_many))):
        return None
    vector_size = min(views[0].vector_size.value, groups_run(matrices) if across else 8)
    warps = 16 if elements > 2**15 else 8 if elements > 2**13 else 2 if across else 4
    tile = _fit(Tile(32 * warps * vector_size, 1, 4 if vector_size > 2 else 8, warps), width, rows, columns)
    pieces = tile.pieces // len(views)
    return tile._replace(pieces=pieces, written=tile.rows * min(pieces, 4))


def merges_again(matrices: Matrices, terms: Terms) -> bool:
    """Whether every program that writes should merge its own statistics, in place of a launch that merges them once."""
    return is_small(matrices) and terms.length <= _FEW_TERMS


def channel_tile(views: Sequence[View], columns: int, backward: bool = False) -> Tile:
    """The tile of a channel norm: three to five pieces, unless there are few channels."""
    width = max(power_above(ceil_div(columns, 5)), min(power_above(columns), 8))
    if views[0].inner_dim.value:
        rows, elements, vector_size = max((1024 if backward else 512) // width, 1), 8, 8
    elif _gathers(views):
        rows, elements, vector_size = max(512 // width, 32), 8, 1
    else:  # Few rows, since sums across warps are slow. Each column still gives two sectors.
        rows, elements, vector_size = max(1024 // width, 32), *((8, 4) if backward else (16, 8))
    rows = max(min(rows, 256 * elements // width), 1)
    return Tile(rows, width, ceil_div(columns, width), min(max(rows * width // (32 * elements), 1), 16), vector_size)


def channel_span(tile: Tile, rows: int, summed: bool) -> int:
    """The rows for each program of a channel norm's backward pass. If they are ``summed``, many share a partial sum."""
    least = min(rows // _FULL_GPU, LEAST_SPAN // 2)
    span = max(min(ceil_div(rows, 4 * _ONE_WAVE), 4 * _MOST_STEPS * tile.rows), least) if summed else 1
    return ceil_div(span, tile.rows) * tile.rows


def sample_span(matrices: Matrices, blocks: int) -> int:
    """How many samples a program sums for the gradients of weight and bias, so that partial sums stay small."""
    samples = matrices.size(matrices.samples)
    return max(min(ceil_div(LEAST_SPAN // 2, matrices.size(matrices.rows)), samples * blocks // _FULL_GPU), 1)


def sum_grid(views: Sequence[View], tile: Tile, samples: int, rows: int, columns: int, bits: int) -> tuple[Grid, int]:
    """The chunks of a reduction, and the number of programs.

    Short programs read memory most nearly in order. But a wide tile is slow to sum up, so those run in one wave.
    """
    step, programs = (
        tile.rows * tile.pieces,
        _ONE_WAVE * (len(views) if _across(views) else 8 if _gathers(views) else 32),
    )
    chunks = ceil_div(programs, samples * ceil_div(columns, tile.columns))
    chunks = min(chunks, _FEW_TERMS) if samples * rows * columns <= _SMALL_ELEMENTS else chunks
    span = max(min(ceil_div(rows, chunks), _MOST_STEPS * step), LEAST_SPAN, 2 * step)
    return _grid(views[0], tile, samples, rows, columns, ceil_div(span, step) * step, bits)


def write_grid(view: View, tile: Tile, samples: int, rows: int, columns: int, bits: int) -> tuple[Grid, int]:
    return _grid(view, tile, samples, rows, columns, tile.rows * tile.pieces, bits)


def group_blocks(matrices: Matrices, tile: Tile) -> int:
    return ceil_div(matrices.groups * power_above(matrices.members), tile.columns)


def groups_run(matrices: Matrices) -> int:
    """The most columns that stay neighbours in a tile which rounds each group up to a power of two."""
    members = matrices.members
    if members > 1 and matrices.steps[1] != 1:
        return 1
    return 8 if members == power_above(members) else alignment(8, members)


def statistic_terms(matrices: Matrices, chunks: int, bits: int) -> Terms:
    """Each statistic adds its members in every chunk."""
    samples, columns, (group_step, member_step) = matrices.size(matrices.samples), matrices.shape[1], matrices.steps
    firsts = _steps(bits, (matrices.groups, group_step * chunks), (samples, columns * chunks))
    steps = _steps(bits, (chunks, 1), (matrices.members, member_step * chunks))
    return Terms(matrices.total, matrices.members * chunks, samples * chunks * columns, firsts, steps)


def channel_terms(samples: int, columns: int, chunks: int, bits: int) -> tuple[Terms, tuple[Step, ...]]:
    """Each channel adds its chunks in every sample. Then the steps from a term back to its channel."""
    firsts, steps = _steps(bits, (columns, chunks)), _steps(bits, (chunks, 1), (samples, columns * chunks))
    terms = Terms(columns, samples * chunks, samples * columns * chunks, firsts, steps)
    return terms, _steps(bits, (chunks, 0), (columns, 1), (samples, 0))


def terms_tile(terms: Terms) -> tuple[int, int]:
    """The terms and the totals that a program of 8 warps adds at once."""
    return (16, 32) if terms.length <= _FEW_TERMS else (128, 4) if terms.length <= 128 else (1024, 1)


def _across(views: Sequence[View]) -> bool:
    """Whether neighbouring columns are closest in memory in any view, as in channels-last."""
    return any(view.inner_dim.value for view in views)


def _gathers(views: Sequence[View]) -> bool:
    """Whether any view takes several divisions to find a row, and has no vectors to spread them over."""
    return any(view.vector_size.value < 4 and len(view.rows) > 1 for view in views)


def _width(columns: int, most: int) -> int:
    """The widest tile that leaves few places empty."""
    if columns <= 16:
        return 4 if columns <= 4 else 16
    while most > 16 and -columns % most > columns // 8:
        most //= 2
    return most


def _fit(column: Tile, width: int, rows: int, columns: int) -> Tile:
    """Reshape a tile of one column to at least ``width``, and wider while its pieces cover all the rows."""
    tall = max(column.rows // width, 1)
    while tall > 1 and tall * column.pieces >= max(rows, 2 * rows // column.pieces) and column.rows // tall < columns:
        tall //= 2
    return column._replace(rows=tall, columns=max(column.rows // tall, width))


def _grid(view: View, tile: Tile, samples: int, rows: int, columns: int, span: int, bits: int) -> tuple[Grid, int]:
    chunks, blocks = ceil_div(rows, span), ceil_div(columns, tile.columns)
    blocks_first = view.columns[0].stride < view.rows[-1].stride * (1 if len(view.rows) > 1 else span)
    inner, outer = (blocks, chunks) if blocks_first else (chunks, blocks)
    grid = Grid(rows, columns, span, chunks, fast_divmod(inner, bits), fast_divmod(outer, bits), int(blocks_first))
    return grid, samples * chunks * blocks


def _steps(bits: int, *dims: tuple[int, int]) -> tuple[Step, ...]:
    return tuple(Step(fast_divmod(size, bits), stride) for size, stride in dims)

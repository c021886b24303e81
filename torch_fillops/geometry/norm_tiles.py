"""How the norm kernels share out their work: tiles, chunks, and when one program takes whole statistics.

Where ``views`` are given, the first is the one whose vectors the tile follows. The numbers were measured on Hopper.
"""

import math
from collections.abc import Sequence

from ..kernels.common.records import DTYPE_CODES, Constant, ceil_div
from ..kernels.norm.backward_records import Windows
from ..kernels.norm.records import Grid, Terms, Tile, View
from .integers import alignment, fast_divmod, power_above
from .norm import Matrices

MOST_CHANNELS = 16384
"""What the registers of one program hold."""
LEAST_SPAN = 512
"""With fewer rows in a chunk, its partial sums would be over 1.2% of a 16-bit input."""
LEAST_CUT_ROWS = 512
"""Shorter rows are mostly edge."""

_LONG_PLANE = 2048
"""Below this, a plane is too little work to pay for cutting its edges in a reduction."""
_LEAST_BATCH = 32
_LEAST_VECTOR_BYTES = 8
_MOST_STAGED_BYTES = 56 * 2**10
"""Every GPU gives a program this much shared memory, and room for a reduction beside it."""
_ITEMSIZES = {code: dtype.itemsize for dtype, code in DTYPE_CODES.items() if dtype}
_MOST_TERMS = 256
"""A thread adds its terms one after another, and the error grows with their number."""
_MOST_MEMBERS = 128
_FEW_TERMS = 32
_SMALL_ELEMENTS = 2**22
"""Up to here a launch takes the host longer than the work takes the GPU."""
_CACHED_ELEMENTS = 2**17
_MOST_SHARED_OUT = 2**15
"""Larger statistics are so few that the last programs would leave most of the GPU idle."""
_FULL_GPU = 256
_PROCESSORS = 132
_ONE_WAVE = 4 * _PROCESSORS
"""Programs of 4 warps that all run at once, whatever their registers."""


def is_small(matrices: Matrices) -> bool:
    return math.prod(matrices.shape) <= _SMALL_ELEMENTS


def is_chained(matrices: Matrices) -> bool:
    """Whether each launch of a call should overlap the one before it. Those of a small call wait for the host."""
    return not is_small(matrices)


def takes_planes_as_columns(batch: int, plane: int) -> bool:
    """For a batch norm whose planes allow no vectors. Its rows are then the batch, which must not be too few."""
    return batch >= (_LEAST_BATCH if plane < LEAST_CUT_ROWS else 3 * _LEAST_BATCH) and plane < _LONG_PLANE


def sum_tile(views: Sequence[View], rows: int, columns: int, *, in_windows: bool = False) -> Tile:
    """The tile of a reduction over chunks of rows, of one view or of several together."""
    vector_size = views[0].vector_size.value
    if _across(views):  # These run in one wave, so each program must keep loads in flight while it computes.
        pieces, stages = (4, 3) if len(views) == 1 else (1, 4)
        warps = 4 if in_windows or (len(views) == 1 and rows >= LEAST_SPAN) else 2
        return _fit(Tile(32 * warps * vector_size, 1, pieces, warps, stages=stages), _width(columns, 64), rows, columns)
    if _gathers(views[:1]):
        vector_size = min(max(view.vector_size.value for view in views), 4)
        return _fit(Tile(512 * vector_size, 1, 2 if vector_size < 4 else 1, 4, 4), 4, rows, columns)
    if in_windows:
        return _fit(Tile(128 * vector_size, 1, 1, 4, stages=4), 1, rows, columns)
    return _fit(Tile(128 * vector_size, 1, (4 if vector_size > 2 else 8) // len(views), 4), 1, rows, columns)


def write_tile(views: Sequence[View], rows: int, columns: int, *, is_heavy: bool = False) -> Tile:
    """The tile of a pass that writes one view from others. It ``is_heavy`` if its columns take long to prepare."""
    vector_size, sources = views[0].vector_size.value, min(len(views) - 1, 2)
    if _across(views):
        # With a column for each thread, the threads work out the coefficients once and share them.
        width = _width(columns, 128 // sources)
        warps = 4 if is_heavy else width // 32 or 4
        return _fit(Tile(32 * warps * max(vector_size, 2) * 4, 1, 1, warps), width, rows, columns)
    if _gathers(views):  # Four columns share the work of finding each row, and many rows that of the coefficients.
        tall = max(256 * min(vector_size, 4) // sources, 256)
        return _fit(Tile(4 * tall, 1, 2 if tall > 256 else 4, 4, 4), 4, rows, columns)
    return _fit(Tile(256 * vector_size if vector_size > 2 else 2048 // sources, 1, 1, 4), 1, rows, columns)


def for_residual(tile: Tile, views: Sequence[View], rows: int, columns: int) -> Tile:
    """The tile of a forward pass that reads two whole tensors. Wider rows read them more nearly in order."""
    if not _across(views):
        return tile
    return _fit(Tile(256 * max(views[0].vector_size.value, 2), 1, 1, 4), _width(columns, 256), rows, columns)


def for_windows(tile: Tile, windows: Windows) -> Tile:
    """The tile of a reduction whose pieces are steps within each window."""
    pieces = min(tile.pieces, power_above(windows.length))
    return tile._replace(rows=max(tile.rows, windows.folded.value), pieces=pieces)


def for_rereads(tile: Tile, views: Sequence[View], *, writes: bool) -> Tile:
    """The tile where a loop adds further terms of the gradient. It takes registers, and no load can run ahead of it."""
    if writes and tile.pieces == 1 and tile.rows > 1:
        return tile._replace(rows=tile.rows // 2, pieces=2)
    return tile._replace(pieces=2, stages=1) if _across(views) else tile


def stages_of(tile: Tile, views: Sequence[View]) -> int:
    """The tile's, if the shared memory holds so many tiles of these views."""
    staged = tile.rows * tile.columns * tile.pieces * sum(_ITEMSIZES[view.dtype_code.value] for view in views)
    return tile.stages if (tile.stages - 1) * staged <= _MOST_STAGED_BYTES else 1


def has_edges(views: Sequence[View], matrices: Matrices, itemsize: int) -> bool:
    """Whether chunks should be cut at aligned addresses of the first view, whose long rows begin anywhere."""
    (rows, *outer), is_narrow = views[0].rows, views[0].vector_size.value * itemsize < _LEAST_VECTOR_BYTES
    is_long = not outer and rows.stride == 1 and matrices.size(matrices.rows) >= LEAST_CUT_ROWS
    return is_narrow and is_long and not (is_small(matrices) or _across(views) or _gathers(views))


def with_edges(tile: Tile, rows: int) -> Tile:
    """The tile as one column, which a chunk with edges needs. Few warps share out few edges."""
    tall, warps = tile.rows * tile.columns // 2, tile.warps // 2
    if max(tall * tile.pieces, _LONG_PLANE // 2) > 1.25 * rows:
        tile = tile._replace(pieces=min(max(tile.pieces, 2), ceil_div(rows, tall // 2)))
        tall, warps = tall // 2, warps // 2
    return tile._replace(rows=tall, columns=1, warps=warps, edge=16 * warps)


def whole_tile(views: Sequence[View], matrices: Matrices, by_sample: bool = False) -> Tile | None:
    """The tile if one program should take whole statistics, and read them again from the cache.

    ``by_sample`` says that a line differs between the samples, so that each needs sums of its own in any case.
    """
    rows, members, across = matrices.size(matrices.rows), power_above(matrices.members), _across(views)
    is_apart = across and members > 1 and matrices.steps[1] != 1
    if matrices.shared or matrices.planes or members > _MOST_MEMBERS or is_apart:
        return None
    columns, is_backward, is_large = matrices.groups * members, len(views) > 1, not is_small(matrices)
    width = max(members, _width(columns, 64 if rows < LEAST_SPAN else 16) if across else 1)
    elements, vector_size = rows * width, min(views[0].vector_size.value, groups_run(matrices) if across else 8)
    is_many = matrices.total >= _FULL_GPU and not (is_backward or across) and len(views[0].rows) == 1
    if is_many and is_large and members == 1 and vector_size < 4 and LEAST_SPAN // 2 <= rows < 2 * _LONG_PLANE:
        warps = 1 + (rows >= _LONG_PLANE)  # Each warp more would repeat what a plane costs apart from its elements.
        return Tile(32 * warps, 1, 4 if rows < 1024 else 8, warps, 1, written=32 * warps * (4 if rows < 1024 else 8))
    # Wide tiles take so many registers that two passes are quicker, once their partial sums are few.
    is_wide = (across or members > 32) if is_backward else across and members > 1
    is_short = rows < (LEAST_SPAN // 4 if is_wide and is_large and by_sample else LEAST_SPAN)
    is_cached = elements <= (_MOST_SHARED_OUT * (is_many and vector_size >= 4) if is_large else _CACHED_ELEMENTS)
    if not (is_short or is_cached):
        return None
    warps = 16 if elements > 2**15 else 8 if elements > 2**13 else 2 if across else 4
    most = 4 if across and is_backward and is_large else 8
    if is_backward and is_large and is_wide and (members > 32 or vector_size > most):
        warps, vector_size = 4, min(vector_size, most)
    tile = _fit(Tile(32 * warps * vector_size, 1, 4 if vector_size > 2 else 8, warps, most), width, rows, columns)
    pieces = tile.pieces // power_above(len(views))
    return tile._replace(pieces=pieces, written=tile.rows * min(pieces, 4))


def merges_again(matrices: Matrices, terms: Terms) -> bool:
    """Whether every program that writes should merge its own statistics, in place of a launch that merges them once."""
    return is_small(matrices) and terms.length <= _FEW_TERMS


def channel_tile(views: Sequence[View], columns: int) -> Tile:
    """The tile of a channel norm: three to five pieces, unless there are few channels."""
    if views[0].inner_dim.value:
        return _channel_tile(columns, 512, 1, 8, 8)
    if _gathers(views) or views[0].vector_size.value < 4:  # Many rows, since tiles meet inside sectors.
        return _channel_tile(columns, 4096, 64, 16, 2)
    return _channel_tile(columns, 1024, 32, 16, 8)  # Few rows, since sums across warps are slow.


def channel_backward_tile(views: Sequence[View], columns: int) -> Tile:
    if views[0].inner_dim.value:
        return _channel_tile(columns, 1024, 1, 8, 8)._replace(stages=3)
    if _gathers(views):
        return _channel_tile(columns, 512, 32, 8, 1)
    return _channel_tile(columns, 1024, 32, 8, 4)._replace(stages=3)


def channel_span(tile: Tile, views: Sequence[View], rows: int, summed: bool) -> int:
    """The rows for each program of a channel norm's backward pass. If they are ``summed``, many share a partial sum.

    The registers of a processor hold 12 of its warps. Contiguous rows take one wave, so that neighbours run together.
    """
    programs = _PROCESSORS * max(12 // tile.warps, 1) * (4 if _across(views) else 1)
    least = min(rows // _FULL_GPU, LEAST_SPAN // 2)
    span = max(min(ceil_div(rows, programs), _MOST_TERMS * tile.rows), least) if summed else 1
    return ceil_div(span, tile.rows) * tile.rows


def sample_span(matrices: Matrices, blocks: int) -> int:
    """How many samples a program sums for the gradients of weight and bias, so that partial sums stay small."""
    samples = matrices.size(matrices.samples)
    return max(min(ceil_div(LEAST_SPAN // 2, matrices.size(matrices.rows)), samples * blocks // _FULL_GPU), 1)


def sum_grid(
    views: Sequence[View],
    tile: Tile,
    samples: int,
    rows: int,
    columns: int,
    bits: int,
    window: int = 0,
    is_uneven: bool = False,
) -> tuple[Grid, int]:
    """The chunks of a reduction, and the number of programs. Each row may stand for a ``window`` of rows.

    Short programs read memory most nearly in order. But a wide tile is slow to sum up, so those run in whole waves,
    unless the work ``is_uneven``.
    """
    step = tile.rows * tile.pieces
    programs = _ONE_WAVE * (min(len(views), 2) if _across(views) else 8 if _gathers(views) else 32)
    programs *= 8 if is_uneven and _across(views) else 1
    if window:
        return _grid(views[0], tile, samples, rows, columns, ceil_div(LEAST_SPAN, window * tile.rows) * tile.rows, bits)
    chunks = max(programs // (samples * ceil_div(columns, tile.columns)), 1)
    chunks = min(chunks, _FEW_TERMS) if samples * rows * columns <= _SMALL_ELEMENTS else chunks
    waves = ceil_div(rows, chunks * _MOST_TERMS * tile.rows)
    span = max(ceil_div(rows, chunks * waves), LEAST_SPAN, 2 * step)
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


def terms_tile(terms: Terms) -> tuple[int, int]:
    """The terms and the totals that a program of 8 warps adds at once."""
    if terms.length <= 2 and terms.totals >= 32 * _FULL_GPU:
        return 2, 256
    if terms.length <= _FEW_TERMS:
        return 16, 32
    return (128, 4) if terms.length <= (512 if terms.totals >= 512 else 128) else (1024, 1)


def _channel_tile(columns: int, piece: int, least_rows: int, elements: int, vector_size: int) -> Tile:
    """Pieces of about ``piece`` elements, of which a thread holds so many ``elements``."""
    width = max(power_above(ceil_div(columns, 5)), min(power_above(columns), 8))
    rows = max(min(max(piece // width, least_rows), 256 * elements // width), 1)
    return Tile(rows, width, ceil_div(columns, width), min(max(rows * width // (32 * elements), 1), 16), vector_size)


def _across(views: Sequence[View]) -> bool:
    """Whether neighbouring columns are closest in memory in any view, as in channels-last."""
    return any(view.inner_dim.value for view in views)


def _gathers(views: Sequence[View]) -> bool:
    """Whether any view takes several divisions to find a row, and has no vectors to spread them over."""
    return any(max(view.vector_size.value, view.run.value) < 4 and len(view.rows) > 1 for view in views)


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
    order = fast_divmod(inner, bits), fast_divmod(outer, bits), int(blocks_first)
    grid = Grid(rows, columns, span, chunks, *order, Constant(tile.edge))
    return grid, samples * chunks * blocks

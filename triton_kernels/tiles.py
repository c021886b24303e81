"""Tiles of rows and columns: how the norm kernels read and write any layout, padded or not.

``locate`` gives the address of every cell, and hints tell the compiler what the host has proved of them. A vector
access uses only its first address, so the work for the other lanes is never done.

Threads must lie along the dim whose neighbours are closest in memory. The compiler finds that dim from a run of
adjacent cells, and without one it takes a fixed dim. So each access is transposed, if need be, to make them the same.
That only renames registers. All accesses follow the rule, since the compiler aligns the layouts of those of one shape.
"""

import triton
import triton.language as tl

from .floats import narrow, numbers_at, widen
from .indexing import divide, locate
from .internals import default_thread_dim
from .norm_records import Grid, Groups, Tail, Vector, View

_THREAD_DIM = tl.constexpr(default_thread_dim(triton.__version__))

Span = tuple[tl.tensor, tl.tensor]
"""The rows or the columns of a tile, and which of them exist. Triton takes an alias only in quotes."""


@triton.jit
def rows_from(first: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> "Span":
    rows = first + tl.arange(0, ROWS)[:, None]
    return rows, rows < end


@triton.jit
def columns_from(first: tl.tensor, end: tl.tensor, COLUMNS: tl.constexpr) -> "Span":
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return columns, columns < end


@triton.jit
def share_of(program: tl.tensor, grid: Grid, COLUMNS: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """A program's sample, its first row and the end of its rows, its columns, and where their partial sums go."""
    rest, inner = divide(program, grid.inner)
    sample, outer = divide(rest, grid.outer)
    block, chunk = tl.where(grid.blocks_first != 0, inner, outer), tl.where(grid.blocks_first != 0, outer, inner)
    first, columns = chunk * grid.span, columns_from(block * COLUMNS, grid.columns, COLUMNS)
    slots = (sample * grid.columns + columns[0]) * grid.chunks + chunk
    return sample, first, first + tl.minimum(grid.rows - first, grid.span), columns, slots


@triton.jit
def whole_groups(block: tl.tensor, groups: Groups, COLUMNS: tl.constexpr, MEMBERS: tl.constexpr) -> "tuple[Span, ...]":
    """The columns of a tile that gives ``MEMBERS`` places to each group. Then their groups, and which come first."""
    place = tl.arange(0, COLUMNS)[None, :]
    group, member = block * (COLUMNS // MEMBERS) + place // MEMBERS, (place % MEMBERS).to(block.dtype)
    live = (group < groups.groups) & (member < groups.members)
    return (group * groups.group_step + member * groups.member_step, live), (group, live & (member == 0))


@triton.jit
def sum_rows(tile: tl.tensor, view: View) -> tl.tensor:
    """The sum of each column. For a view of fp32 numbers it is in fp64, as the little work after it then is."""
    return tl.sum(tile.to(tl.float64) if view.element == 3 else tile, 0, keep_dims=True)


@triton.jit
def sum_members(row: tl.tensor, MEMBERS: tl.constexpr) -> tl.tensor:
    """For each column of such a tile, the sum over its group."""
    if MEMBERS == 1:
        return row
    else:
        groups = row.reshape(row.shape[1] // MEMBERS, MEMBERS)
        return tl.broadcast_to(tl.sum(groups, 1, keep_dims=True), groups.shape).reshape(row.shape)


@triton.jit
def _cells(
    address: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span", PREFIX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers of a tile, and which of them lie in the tensor."""
    offset, in_sample = locate(sample, view.samples, PREFIX)
    down, in_rows = locate(rows[0], view.rows, PREFIX)
    across, in_columns = locate(columns[0], view.columns, PREFIX)
    cells = (numbers_at(address, view.element) + (offset + view.start + across)) + down
    mask = (rows[1] & in_rows) & (columns[1] & in_columns & in_sample)
    ITEM: tl.constexpr = cells.dtype.element_ty.primitive_bitwidth // 8
    LANES: tl.constexpr = min(view.lanes, cells.shape[view.lead])
    if view.lead == 0:
        cells = tl.multiple_of(tl.max_contiguous(cells, (LANES, 1)), (LANES * ITEM, ITEM))
        return cells, tl.max_constancy(mask, (LANES, 1))
    else:
        cells = tl.multiple_of(tl.max_contiguous(cells, (1, LANES)), (ITEM, LANES * ITEM))
        return cells, tl.max_constancy(mask, (1, LANES))


@triton.jit
def _oriented(tile: tl.tensor, view: View) -> tl.tensor:
    """A tile as an access to this view takes it, or the reverse."""
    if view.lead == _THREAD_DIM or tile.shape[0] == 1 or tile.shape[1] == 1:
        return tile
    else:
        return tl.trans(tile)


@triton.jit
def _load(cells: tl.tensor, mask: tl.tensor, view: View) -> tl.tensor:
    return _oriented(tl.load(_oriented(cells, view), _oriented(mask, view), 0), view)


@triton.jit
def _store(cells: tl.tensor, tile: tl.tensor, mask: tl.tensor, view: View) -> None:
    tl.store(_oriented(cells, view), _oriented(tile, view), _oriented(mask, view))


@triton.jit
def load_tile(
    address: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span"
) -> tuple[tl.tensor, tl.tensor]:
    """A tile in at least fp32 with zeros outside the tensor, and which cells are inside."""
    cells, inside = _cells(address, view, sample, rows, columns, False)
    return widen(_load(cells, inside, view)), inside


@triton.jit
def store_tile(
    address: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span", tile: tl.tensor
) -> None:
    cells, live = _cells(address, view, sample, rows, columns, False)
    _store(cells, narrow(tile, cells.dtype.element_ty), live, view)


@triton.jit
def _load_prefix(prefix: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span") -> tl.tensor:
    cells, inside = _cells(prefix, view, sample, rows, columns, True)
    return _load(cells, inside, view)


@triton.jit
def load_sources(
    input: tl.tensor, prefix: tl.tensor, tail: Tail, sample: tl.tensor, first: tl.tensor, rows: "Span", columns: "Span"
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a tile of the result from row ``first``: the input, where it shows, and what lies elsewhere."""
    x, inside = load_tile(input, tail.source, sample, rows, columns)
    if tail.prefix.element == 0:
        return x, inside, tl.full((1, 1), 0, tl.float32)
    elif isinstance(tail.prefix_rows, tl.tensor):
        border = tl.full(x.shape, 0, numbers_at(prefix, tail.prefix.element).dtype.element_ty)
        _, place = divide(first, tail.period)
        if (place < tail.prefix_rows) | (place + x.shape[0] > tail.period.value):
            border = _load_prefix(prefix, tail.prefix, sample, rows, columns)
        return x, inside, border
    else:
        return x, inside, _load_prefix(prefix, tail.prefix, sample, rows, columns)


@triton.jit
def store_result(
    result: tl.tensor,
    tail: Tail,
    sample: tl.tensor,
    rows: "Span",
    columns: "Span",
    tile: tl.tensor,
    inside: tl.tensor,
    border: tl.tensor,
) -> None:
    cells, live = _cells(result, tail.result, sample, rows, columns, False)
    tile = narrow(tile, cells.dtype.element_ty)
    if tail.bordered:
        tile = tl.where(inside, tile, border.to(tile.dtype))
    _store(cells, tile, live, tail.result)


@triton.jit
def load_vector(address: tl.tensor, vector: Vector, at: "Span", ABSENT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A number for each column. Columns that do not exist get 0."""
    if vector.element == 0:
        return tl.full(at[0].shape, ABSENT, DTYPE)
    else:
        cells, live = numbers_at(address, vector.element) + at[0] * vector.stride, at[1]
        LANES: tl.constexpr = min(vector.lanes, cells.shape[1])
        if LANES > 1:
            ITEM: tl.constexpr = cells.dtype.element_ty.primitive_bitwidth // 8
            cells = tl.multiple_of(tl.max_contiguous(cells, (1, LANES)), (ITEM, LANES * ITEM))
            live = tl.max_constancy(live & (at[0] >= 0), (1, LANES))  # A hint needs an operation to sit on.
        return widen(tl.load(cells, live, 0)).to(DTYPE)


@triton.jit
def store_vector(address: tl.tensor, ELEMENT: tl.constexpr, at: "Span", numbers: tl.tensor) -> None:
    cells = numbers_at(address, ELEMENT)
    tl.store(cells + at[0], narrow(numbers, cells.dtype.element_ty), at[1])


@triton.jit
def scratch(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A pointer to partial sums."""
    return tl.cast(address, tl.int64).to(tl.pointer_type(DTYPE))

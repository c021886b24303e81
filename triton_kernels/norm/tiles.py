"""Tiles of rows and columns: how the norm kernels read and write any layout, padded or not.

``locate`` gives the address of every element, and hints tell the compiler what the host has proved of them. A vector
access uses only its first address, so the other addresses are never computed.

Threads must lie along the dim whose neighbours are closest in memory. The compiler finds that dim from a run of
adjacent elements, and without one it takes a fixed dim. So an access is transposed where those two dims differ, which
only renames registers. All accesses follow this rule, since the compiler aligns the layouts of those of one shape.
"""

import triton
import triton.language as tl

from ..common.floats import narrow, numbers_at, widen
from ..common.indexing import KEEP, divide, locate
from ..common.internals import default_thread_dim
from .records import Grid, Groups, Vector, View

_THREAD_DIM = tl.constexpr(default_thread_dim(triton.__version__))

Span = tuple[tl.tensor, tl.tensor]
"""The rows or the columns of a tile, and which of them exist. Triton takes an alias only in quotes."""
Bounds = tuple[tl.tensor, tl.tensor]
"""The lowest and the highest of a tile's rows that exist."""


@triton.jit
def rows_from(first: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> "Span":
    rows = first + tl.arange(0, ROWS)[:, None]
    return rows, rows < end


@triton.jit
def bounds_from(first: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> "Bounds":
    return first, tl.minimum(first + ROWS, end) - 1


@triton.jit
def columns_from(first: tl.tensor, end: tl.tensor, COLUMNS: tl.constexpr) -> "Span":
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return columns, columns < end


@triton.jit
def _place_of(program: tl.tensor, grid: Grid) -> "tuple[tl.tensor, ...]":
    """A program's sample, block and chunk."""
    rest, inner = divide(program, grid.inner)
    sample, outer = divide(rest, grid.outer)
    return sample, tl.where(grid.blocks_first != 0, inner, outer), tl.where(grid.blocks_first != 0, outer, inner)


@triton.jit
def share_of(program: tl.tensor, grid: Grid, COLUMNS: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """A program's sample, its first row and the end of its rows, its columns, and where their partial sums go."""
    sample, block, chunk = _place_of(program, grid)
    first, columns = chunk * grid.span, columns_from(block * COLUMNS, grid.columns, COLUMNS)
    slots = (sample * grid.columns + columns[0]) * grid.chunks + chunk
    return sample, first, first + tl.minimum(grid.rows - first, grid.span), columns, slots


@triton.jit
def cut_edges(
    address: tl.tensor, view: View, program: tl.tensor, grid: Grid, first: tl.tensor, end: tl.tensor
) -> "tuple[tl.tensor, tl.tensor, Span]":
    """For a chunk of one column, whose rows are adjacent: the first and the end of its aligned rows, and the others.

    Those edges lie along dim 1 of their tile. Its dim 0 then has no run, so the hints claim no vectors for it.
    """
    EDGE: tl.constexpr = grid.edge
    if EDGE == 0:
        return first, end, columns_from(first, first, 1)
    else:
        sample, column, _ = _place_of(program, grid)
        origin = tl.cast(address, tl.int64) // (
            numbers_at(address, view.dtype_code).dtype.element_ty.primitive_bitwidth // 8
        )
        origin = origin.to(first.dtype) + locate(sample, view.samples)[0] + locate(column, view.columns)[0]
        start = first + (-(origin + view.start + first) & (EDGE - 1))
        stop = start + (tl.maximum(end - start, 0) & -EDGE)
        place = tl.arange(0, 2 * EDGE)[None, :]
        rows = tl.where(place < EDGE, first, stop - EDGE) + place
        return start, stop, (rows, (rows < end) & ((place >= EDGE) | (rows < start)))


@triton.jit
def add_edges(sums: tl.tensor, edges: tl.tensor) -> tl.tensor:
    """Running sums of one column, with all that a tile of edges holds added to the first."""
    return sums + tl.where(tl.arange(0, sums.shape[0])[:, None] == 0, tl.sum(edges), 0.0)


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
    return tl.sum(tile.to(tl.float64) if view.dtype_code == 3 else tile, 0, keep_dims=True)


@triton.jit
def fold_rows(tile: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    """The sum of each ``FOLDED`` neighbouring rows."""
    return tile if FOLDED == 1 else tl.sum(tile.reshape(tile.shape[0] // FOLDED, FOLDED, tile.shape[1]), 1)


@triton.jit
def sum_members(row: tl.tensor, MEMBERS: tl.constexpr) -> tl.tensor:
    """For each column of a tile of ``whole_groups``, the sum over its group."""
    if MEMBERS == 1:
        return row
    else:
        groups = row.reshape(row.shape[1] // MEMBERS, MEMBERS)
        return tl.broadcast_to(tl.sum(groups, 1, keep_dims=True), groups.shape).reshape(row.shape)


@triton.jit
def runs_of(rows: tl.tensor, view: View) -> tuple[tl.tensor, tl.tensor]:
    """The first row of each row's run, and its place in that. Runs that are vectors too need no such help."""
    RUN: tl.constexpr = min(view.run, rows.shape[0]) if view.run > view.vector_size else 1
    lane = (tl.arange(0, rows.shape[0])[:, None] % RUN).to(rows.dtype)
    return rows if RUN == 1 else tl.max_constancy(rows - lane, (RUN, 1)), lane


@triton.jit
def _pointers(
    address: tl.tensor,
    view: View,
    sample: tl.tensor,
    rows: "Span",
    columns: "Span",
    PREFIX: tl.constexpr = False,
    moved: tl.tensor | None = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers of a tile, and which of them lie in the tensor. Each row may be ``moved`` by some elements."""
    offset, in_sample = locate(sample, view.samples, PREFIX)
    leader, lane = runs_of(rows[0], view)
    down, in_rows = locate(leader, view.rows, PREFIX)
    if moved is not None:
        down += moved
    across, in_columns = locate(columns[0], view.columns, PREFIX)
    first = numbers_at(address, view.dtype_code)
    if view.inner_dim == 0 and columns[0].shape[1] > 16:
        # A thread has more columns than rows, so a row's part is shared.
        pointers = (first + (offset + view.start + down)) + across
    else:
        pointers = (first + (offset + view.start + across)) + down
    if view.run > view.vector_size:
        pointers += lane
    mask = (rows[1] & in_rows) & (columns[1] & in_columns & in_sample)
    ITEM: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth // 8
    VECTOR_SIZE: tl.constexpr = min(view.vector_size, pointers.shape[view.inner_dim])
    if view.inner_dim == 0:
        pointers = tl.multiple_of(tl.max_contiguous(pointers, (VECTOR_SIZE, 1)), (VECTOR_SIZE * ITEM, ITEM))
        return pointers, tl.max_constancy(mask, (VECTOR_SIZE, 1))
    else:
        pointers = tl.multiple_of(tl.max_contiguous(pointers, (1, VECTOR_SIZE)), (ITEM, VECTOR_SIZE * ITEM))
        return pointers, tl.max_constancy(mask, (1, VECTOR_SIZE))


@triton.jit
def _oriented(tile: tl.tensor, view: View) -> tl.tensor:
    """A tile as an access to this view takes it, or the reverse."""
    if view.inner_dim == _THREAD_DIM or tile.shape[0] == 1 or tile.shape[1] == 1:
        return tile
    else:
        return tl.trans(tile)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, view: View) -> tl.tensor:
    return _oriented(tl.load(_oriented(pointers, view), _oriented(mask, view), 0), view)


@triton.jit
def _store(pointers: tl.tensor, tile: tl.tensor, mask: tl.tensor, view: View) -> None:
    tl.store(_oriented(pointers, view), _oriented(tile, view), _oriented(mask, view))


@triton.jit
def load_tile(
    address: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span"
) -> tuple[tl.tensor, tl.tensor]:
    """A tile in at least fp32 with zeros outside the tensor, and which elements are inside."""
    pointers, inside = _pointers(address, view, sample, rows, columns)
    return widen(_load(pointers, inside, view)), inside


@triton.jit
def load_moved(
    address: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span", moved: tl.tensor
) -> tl.tensor:
    pointers, inside = _pointers(address, view, sample, rows, columns, False, moved)
    return widen(_load(pointers, inside, view))


@triton.jit
def store_words(
    address: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span", words: tl.tensor
) -> None:
    """Store a tile that has the view's dtype already."""
    pointers, live = _pointers(address, view, sample, rows, columns)
    _store(pointers, words, live, view)


@triton.jit
def store_tile(
    address: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span", tile: tl.tensor
) -> None:
    store_words(
        address, view, sample, rows, columns, narrow(tile, numbers_at(address, view.dtype_code).dtype.element_ty)
    )


@triton.jit
def load_prefix(prefix: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span") -> tl.tensor:
    """What a tile of the result shows where it does not show the input, as it is stored: the prefix, or zeros."""
    pointers, inside = _pointers(prefix, view, sample, rows, columns, True)
    return _load(pointers, inside, view)


@triton.jit
def _load_across(first: tl.tensor, offsets: tl.tensor, at: "Span", VECTOR_SIZE: tl.constexpr) -> tl.tensor:
    pointers, live = first + offsets, at[1]
    RUN: tl.constexpr = min(VECTOR_SIZE, pointers.shape[1])
    if RUN > 1:
        ITEM: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth // 8
        pointers = tl.multiple_of(tl.max_contiguous(pointers, (1, RUN)), (ITEM, RUN * ITEM))
        live = tl.max_constancy(live & (at[0] >= 0), (1, RUN))  # A hint needs an operation to sit on.
    return widen(tl.load(pointers, live, 0))


@triton.jit
def load_vector(address: tl.tensor, vector: Vector, at: "Span", ABSENT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A number of its statistic for each column. Columns that do not exist get 0."""
    if vector.dtype_code == 0:
        return tl.full(at[0].shape, ABSENT, DTYPE)
    else:
        first = numbers_at(address, vector.dtype_code)
        return _load_across(first, at[0] * vector.stride, at, vector.vector_size).to(DTYPE)


@triton.jit
def load_line(
    address: tl.tensor, view: View, sample: tl.tensor, columns: "Span", ABSENT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The same for an operand. It counts as absent unless it is a line."""
    if view.dtype_code == 0 or len(view.rows) > 0:
        return tl.full(columns[0].shape, ABSENT, DTYPE)
    else:
        offset, in_sample = locate(sample, view.samples)
        across, in_columns = locate(columns[0], view.columns)
        if view.vector_size > 1 and len(view.columns) == 1 and view.columns[0].rule == KEEP:
            across = columns[0]  # With the stride known, a thread's loads share one address.
        first = numbers_at(address, view.dtype_code) + (offset + view.start)
        return _load_across(first, across, (columns[0], columns[1] & in_columns & in_sample), view.vector_size).to(
            DTYPE
        )


@triton.jit
def store_vector(address: tl.tensor, DTYPE_CODE: tl.constexpr, at: "Span", numbers: tl.tensor) -> None:
    pointers = numbers_at(address, DTYPE_CODE)
    tl.store(pointers + at[0], narrow(numbers, pointers.dtype.element_ty), at[1])

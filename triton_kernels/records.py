"""The arguments of the kernels. The host builds these tuples and a kernel reads the same fields by name.

Integer fields are run-time arguments, while each ``Rule``, each ``Constant`` and the length of each tuple is
compiled in. Tuples of axes list the innermost axis first.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

VECTOR_BYTES = 16
"""The widest load or store. It must be aligned."""

SECTOR_BYTES = 32
"""The least that a GPU's cache writes to memory. Writing part of a sector makes it read the rest."""

LINE_BYTES = 128
"""A cache line. A layout depends on the address only through its place in a line."""

TILE_LINES = 128
"""The lines that a program of the table-driven fill writes at once, a thread to each."""

GROUP_RANGES = 128
"""The ids or ranges that such a program chooses its lines from."""


@dataclass(frozen=True)
class Constant:
    """A number that is compiled in."""

    value: int


class Rule(enum.Enum):
    """How an ``Axis`` maps a position to a cell, with ``p = position + shift``."""

    KEEP = 0
    """The position itself."""
    CONSTANT = 1
    """``p`` where ``0 <= p <= limit``, and no cell elsewhere."""
    CLAMP = 2
    """``p`` clamped to ``[0, limit]``."""
    PERIODIC = 3
    """``min(r, limit - r)`` with ``r = p % period``, which wraps, reflects or mirrors."""


class Select(enum.IntEnum):
    """What indices take of a view."""

    WHOLE = 0
    BLOCKS = 1
    """The slice of each id."""
    REGIONS = 2
    """The positions from each begin to its end."""
    TAILS = 3
    """The positions from each length on, in the row of the same number."""
    SEQUENCES = 4
    """The positions from each offset to the next. No fill takes these."""


class Cut(enum.IntEnum):
    """The part of each region that an entry takes, where positions come in whole grains."""

    NONE = 0
    BODY = 1
    """The grains inside the region. The entry counts these as its positions."""
    HEAD = 2
    """What lies before the body."""
    TAIL = 3


class Regroup(enum.IntEnum):
    """What the ragged kernel makes, and from what."""

    PAD = 0
    """``[B, L, ...]`` from packed sequences."""
    UNPAD = 1
    """Packed sequences from ``[B, L, ...]``."""
    STACK = 2
    """``[B, L, ...]`` from a table with a row for each sequence: its address, its length and its strides."""
    INTERLEAVE = 3
    """``[L, B, ...]`` from such a table."""


class Pattern(NamedTuple):
    """The 16 bytes that a fill repeats."""

    low: int
    """Bytes 0 to 7 as an int64."""
    high: int
    """Bytes 8 to 15."""
    value: int = 0
    """The address of a value that is read on the device in their place."""
    width: int = 0
    """Its size, or 0 if there is none."""


class Divisor(NamedTuple):
    """``n // value`` is ``(umulhi(n, magic) + n) >> shift`` for every non-negative index ``n``."""

    value: int
    magic: int
    shift: int


class Step(NamedTuple):
    """One dim of a view."""

    size: Divisor
    stride: int


class Axis(NamedTuple):
    """One dim of a result, and the cells of a source that it reads. Fields that the rule does not use are None."""

    size: Divisor
    stride: int
    rule: Rule = Rule.KEEP
    shift: Any = None
    limit: Any = None
    period: Any = None
    """A ``Divisor``."""
    prefix_stride: Any = None
    """The stride of the prefix, where there is one and it differs."""
    split: Any = None
    """Along the dim that joins them, cells below this are the prefix's. Both sources count cells from its first."""


class Rows(NamedTuple):
    """A view as rows of adjacent bytes, each cut into slots of one store. Offsets and strides are in bytes."""

    start: int
    run: int
    """The length of a row."""
    line: int
    """Slot 0 of a ragged row lies at its start, rounded down to a multiple of this."""
    slots: Divisor
    """Slots in a row."""
    total: int
    """Slots in all rows."""
    steps: tuple[Step, ...]


class Pace(NamedTuple):
    """What one program of a fill takes on."""

    slots: int
    warps: int
    preload: bool
    """Whether it loads the sectors that it writes in part, before writing them."""


class FillLayout(NamedTuple):
    """A fill of one view."""

    rows: Rows
    word: int
    """Bytes in a slot."""
    ragged: bool
    """Whether rows may begin or end inside a slot."""
    pace: Pace
    index_bits: int


class Indices(NamedTuple):
    """Ids, lengths or pairs in memory. Distances are in bytes."""

    address: int = 0
    items: int = 0
    step: int = 0
    """From one item to the next."""
    gap: int = 0
    """From a begin to its end."""
    width: int = 0
    """4 or 8, or 0 if there are no indices."""
    work: int = 0
    """The address of the running work of the groups of ranges, or 0 if each group gets as many programs."""


class Lines(NamedTuple):
    """A view as rows of adjacent bytes, each cut into lines of ``LINE_BYTES``. Strides are in bytes."""

    run: int
    """The length of a row."""
    align: int
    """The lines of a row count from its start, rounded down to a multiple of this."""
    per_row: Divisor
    total: int
    steps: tuple[Step, ...]


class Positions(NamedTuple):
    """What indices count. Ranges see the first ``rows`` rows of a view as one string of bytes."""

    limit: int = 0
    """The size of the dim."""
    unit: int = 0
    """The bytes of that string in one position. For blocks, the stride."""
    run: Divisor = Divisor(1, 1, 0)
    slack: int = 0
    """No row starts further than this into its first line."""
    rows: int = 0
    copies: int = 0
    """Each further ``rows`` rows take the same ranges. This counts them with the first."""
    cut: int = 0
    """A ``Cut``."""
    grain: int = 1


class Entry(NamedTuple):
    """The geometry of one table-driven fill. For blocks, ``lines`` is block 0."""

    lines: Lines
    positions: Positions = Positions()


class Cells(NamedTuple):
    """A dense result as rows of words. Strides are in words."""

    total: int
    width: Divisor
    """Words in a row: the product of the ``inner`` sizes."""
    last_row: int
    inner: tuple[Axis, ...]
    outer: tuple[Axis, ...]


class Repeat(NamedTuple):
    """Parts of a result that read their sources in the same way, and how many words apart they lie in each tensor."""

    result: int
    source: int
    prefix: int


class Gather(NamedTuple):
    """A result, and its parts if it is cut into any."""

    cells: Cells
    repeat: Any = None


class GatherLayout(NamedTuple):
    """A gather in the order of the result."""

    gather: Gather
    word: int
    lanes: int
    """Words that a thread gathers for one store. A row has at least as many."""
    repeats: int
    joined: bool
    """Whether there is a prefix."""
    index_bits: int


class Seams(NamedTuple):
    """Long rows that are adjacent words of the source, but for a seam: the borders between one row and the next."""

    cells: Cells
    before: int
    """Words at the start of a row that belong to the seam."""
    after: int
    """And at its end."""
    skip: int
    """From a column between the seams to its source."""
    span: Divisor
    """No seam, rounded out to whole vectors, has more words."""


class SeamLayout(NamedTuple):
    """A gather of long rows."""

    seams: Seams
    word: int
    lanes: int
    joined: bool
    index_bits: int


class Matrix(NamedTuple):
    """A result whose columns are adjacent in its own memory, while its rows are adjacent in the source's."""

    row_vectors: int
    """Rows over the most that a load takes."""
    column_vectors: int
    """Columns over ``store_lanes``."""
    column_tiles: Divisor
    columns: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    targets: tuple[Step, ...]
    """``rows`` with the strides of the result."""


class TransposeLayout(NamedTuple):
    """A gather in tiles."""

    matrix: Matrix
    word: int
    tile: tuple[int, int]
    load_lanes: tuple[int, ...]
    """For the input and for any prefix: the rows in one load, or minus its columns if those are adjacent."""
    store_lanes: int
    index_bits: int


class BorderAxis(NamedTuple):
    """The input cells that a slab takes along one dim."""

    cells: Divisor
    """How many."""
    stride: int
    """The stride of the input's gradient."""
    padded: Axis
    """The forward mapping, with the stride of the result's gradient. Where its rule is ``KEEP``, the rest is None."""
    start: Any = None
    gap_at: Any = None
    """The cells count up from ``start``, and skip ``gap`` after this many."""
    gap: Any = None
    extent: Any = None
    """The size of the input."""


class Slab(NamedTuple):
    """A box of input cells, and the copies of it along one more dim, whose terms lie alike. Strides are in vectors."""

    total: int
    """The cells of the box, once for each group of copies that a thread takes."""
    axes: tuple[BorderAxis, ...]
    copies: int
    copy_stride: int
    copy_target: int
    """From one copy to the next in the result's gradient."""


class FoldTile(NamedTuple):
    """What a program of a fold loads at once."""

    copies: int
    depth: int
    """Terms along the axis numbered ``deep``, which is -1 if this is 1."""
    cells: int
    terms: int
    """Terms along the innermost axis."""
    deep: int
    warps: int


class FoldLayout(NamedTuple):
    """The sums for one slab."""

    slab: Slab
    result_offset: int
    """In elements, as is ``grad_offset``."""
    grad_offset: int
    lanes: int
    """Elements in a vector."""
    tile: FoldTile
    index_bits: int


class Ragged(NamedTuple):
    """A batch of sequences of items. Sizes and strides are in words."""

    total: int
    """The size of the result."""
    item: Divisor
    slot: Divisor
    """The adjacent words of a padded result that one sequence has."""
    batch: Divisor
    max_len: int
    packed: int
    """Items in the packed tensor."""
    left: int
    """1 if the padding comes first, and 0 if it comes last."""
    item_stride: int
    batch_stride: int
    steps: tuple[Step, ...]
    """From the number of a word in a sequence to its offset in the source. A table holds its own strides."""

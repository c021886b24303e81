"""The arguments of the pad kernels. ``common/records.py`` says how a kernel reads them."""

import enum
from typing import Any, NamedTuple

from ..common.records import Axis, FastDivmod, Step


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


class Elements(NamedTuple):
    """A dense result as rows of words. Strides are in words."""

    total: int
    width: FastDivmod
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

    elements: Elements
    repeat: Any = None


class GatherLayout(NamedTuple):
    """A gather in the order of the result."""

    gather: Gather
    word: int
    vector_size: int
    """Words that a thread gathers for one store. A row has at least as many."""
    repeats: int
    joined: bool
    """Whether there is a prefix."""
    index_bits: int


class Strided(NamedTuple):
    """A result that is any view. Strides are in words."""

    total: int
    axes: tuple[Axis, ...]
    targets: tuple[Step, ...]


class StridedLayout(NamedTuple):
    words: Strided
    word: int
    joined: bool
    index_bits: int


class Seams(NamedTuple):
    """Long rows that are adjacent words of the source, but for a seam: the borders between one row and the next."""

    elements: Elements
    before: int
    """Words at the start of a row that belong to the seam."""
    after: int
    """And at its end."""
    skip: int
    """From a column between the seams to its source."""
    span: FastDivmod
    """No seam, rounded out to whole vectors, has more words."""


class SeamLayout(NamedTuple):
    """A gather of long rows."""

    seams: Seams
    word: int
    vector_size: int
    joined: bool
    index_bits: int


class Matrix(NamedTuple):
    """A result whose columns are adjacent in its own memory, while its rows are adjacent in the source's."""

    row_vectors: int
    """Rows over the most that a load takes."""
    column_vectors: int
    """Columns over ``store_vector_size``."""
    column_tiles: FastDivmod
    columns: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    targets: tuple[Step, ...]
    """``rows`` with the strides of the result."""


class TransposeLayout(NamedTuple):
    """A gather in tiles."""

    matrix: Matrix
    word: int
    tile: tuple[int, int]
    load_vector_sizes: tuple[int, ...]
    """For the input and for any prefix: the rows in one load, or minus its columns if those are adjacent."""
    store_vector_size: int
    index_bits: int


class BorderAxis(NamedTuple):
    """The input elements that a slab takes along one dim."""

    elements: FastDivmod
    """How many."""
    stride: int
    """The stride of the input's gradient."""
    padded: Axis
    """The forward mapping, with the stride of the result's gradient. Where its rule is ``KEEP``, the rest is None."""
    start: Any = None
    gap_at: Any = None
    """The elements count up from ``start``, and skip ``gap`` after this many."""
    gap: Any = None
    extent: Any = None
    """The size of the input."""


class Slab(NamedTuple):
    """A box of input elements, and its copies along one more dim, whose terms lie alike. Strides are in vectors."""

    total: int
    """The elements of the box, once for each group of copies that a thread takes."""
    axes: tuple[BorderAxis, ...]
    copies: int
    copy_stride: int
    copy_target: int
    """From one copy to the next in the result's gradient."""


class PadBackwardTile(NamedTuple):
    """What a program of the backward pass loads at once."""

    copies: int
    depth: int
    """Terms along the axis numbered ``deep``, which is -1 if this is 1."""
    elements: int
    terms: int
    """Terms along the innermost axis."""
    deep: int
    warps: int


class PadBackwardLayout(NamedTuple):
    """The sums for one slab."""

    slab: Slab
    result_offset: int
    """In elements, as is ``grad_offset``."""
    grad_offset: int
    vector_size: int
    """Elements in a vector."""
    tile: PadBackwardTile
    index_bits: int


class Rows(NamedTuple):
    """The rows of an input, whose adjacent elements a replicate pad has widened. Strides are in elements."""

    total: int
    width: int
    lower: int
    upper: int
    blocks: FastDivmod
    """The programs along a row."""
    sources: tuple[Step, ...]
    """From a row to its first element in the result's gradient."""
    targets: tuple[Step, ...]
    """And in the input's."""


class RowsLayout(NamedTuple):
    rows: Rows
    result_offset: int
    grad_offset: int
    tile: tuple[int, int]
    border: int
    """A power of two that holds either border."""
    vector_size: int
    index_bits: int


class Ragged(NamedTuple):
    """A batch of sequences of items. Sizes and strides are in words."""

    total: int
    """The size of the result."""
    item: FastDivmod
    slot: FastDivmod
    """The adjacent words of a padded result that one sequence has."""
    batch: FastDivmod
    max_len: int
    packed: int
    """Items in the packed tensor."""
    left: int
    """1 if the padding comes first, and 0 if it comes last."""
    item_stride: int
    batch_stride: int
    steps: tuple[Step, ...]
    """From the number of a word in a sequence to its offset in the source. A table holds its own strides."""


class Padding(NamedTuple):
    """A padded batch ``[B, L, ...]`` whose padding is summed. Sizes and strides are in elements."""

    total: int
    item: int
    sequence: FastDivmod
    """The size of one padded sequence."""
    batch: int
    max_len: int
    packed: int
    left: int
    batch_stride: int
    steps: tuple[Step, ...]
    """From the number of an element in a sequence to its offset."""

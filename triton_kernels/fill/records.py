"""The arguments of the fill kernels. ``common/records.py`` says how a kernel reads them."""

import enum
from typing import NamedTuple

from ..common.records import FastDivmod, Step

TILE_LINES = 128
"""The lines that a program of the table-driven fill writes at once, a thread to each."""

GROUP_RANGES = 128
"""The ids or ranges that such a program chooses its lines from."""


class Cut(enum.IntEnum):
    """The part of each region that an entry takes, where positions come in whole grains."""

    NONE = 0
    BODY = 1
    """The grains inside the region. The entry counts these as its positions."""
    HEAD = 2
    """What lies before the body."""
    TAIL = 3


class Rows(NamedTuple):
    """A view as rows of adjacent bytes, each cut into slots of one store. Offsets and strides are in bytes."""

    start: int
    run: int
    """The length of a row."""
    line: int
    """Slot 0 of a ragged row lies at its start, rounded down to a multiple of this."""
    slots: FastDivmod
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


class Lines(NamedTuple):
    """A view as rows of adjacent bytes, each cut into lines of ``LINE_BYTES``. Strides are in bytes."""

    run: int
    """The length of a row."""
    align: int
    """The lines of a row count from its start, rounded down to a multiple of this."""
    per_row: FastDivmod
    total: int
    steps: tuple[Step, ...]


class Positions(NamedTuple):
    """What indices count. Ranges see the first ``rows`` rows of a view as one string of bytes."""

    limit: int = 0
    """The size of the dim."""
    unit: int = 0
    """The bytes of that string in one position. For blocks, the stride."""
    run: FastDivmod = FastDivmod(1, 1, 0)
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

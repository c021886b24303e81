"""The arguments of the kernels. The host builds these tuples and a kernel reads the same fields by name.

Integer fields are run-time arguments, while each ``Rule``, each ``Constant`` and the length of each tuple is
compiled in. Tuples of axes list the innermost axis first.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

VECTOR_BYTES = 16
"""The widest load or store. It must be aligned."""

SECTOR_BYTES = 32
"""The least that a GPU's cache writes to memory. Writing part of a sector makes it read the rest."""

LINE_BYTES = 128
"""A cache line. A layout depends on the address only through its place in a line."""


def ceil_div(a: int, b: int) -> int:
    """``triton.cdiv`` takes the host microseconds."""
    return -(-a // b)


@dataclass(frozen=True, slots=True)
class Constant:
    """A number that is compiled in."""

    value: int


class Rule(enum.Enum):
    """How an ``Axis`` maps a position to an element, with ``p = position + shift``."""

    KEEP = 0
    """The position itself."""
    CONSTANT = 1
    """``p`` where ``0 <= p <= limit``, and no element elsewhere."""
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


class FastDivmod(NamedTuple):
    """``n // value`` is ``(umulhi(n, magic) + n) >> shift`` for every non-negative index ``n``."""

    value: int
    magic: int
    shift: int


class Step(NamedTuple):
    """One dim of a view."""

    size: FastDivmod
    stride: int


class Axis(NamedTuple):
    """One dim of a result, and the elements of a source that it reads. Fields that the rule does not use are None."""

    size: FastDivmod
    stride: int
    rule: Rule = Rule.KEEP
    shift: Any = None
    limit: Any = None
    period: Any = None
    """A ``FastDivmod``."""
    prefix_stride: Any = None
    """The stride of the prefix, where there is one and it differs."""
    split: Any = None
    """Along the dim that joins them, elements below this are the prefix's. Both sources count from its first."""
    repeat: Any = ()
    """An ``Upsampling``, if the source is smaller along this dim."""


class Upsampling(NamedTuple):
    """A source that is enlarged as by nearest upsampling. Element ``e`` is then its ``(e + skipped) // times``."""

    times: FastDivmod
    skipped: int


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


DTYPE_CODES = {None: 0, torch.float16: 1, torch.bfloat16: 2, torch.float32: 3, torch.float64: 4}
"""The code of each dtype. A tensor that is absent has 0."""

"""Which views share memory, and so which fills of a list may run together.

Where two fills overlap with different values, the later one must come later.
"""

import functools
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..kernels.common.records import Pattern
from .fill import Footprint
from .ranges import intersect

# Exact overlap is NP-complete. Slices take a few steps; a pair that takes more counts as overlapping.
_MAX_WORK = 1000


class Write(NamedTuple):
    address: int
    view: Footprint
    pattern: Pattern
    space: Hashable = None
    """Writes with the same space, other than None, number the same elements alike, and write only their ``ranges``."""
    ranges: np.ndarray = np.empty((0, 2), np.int64)


def waves(writes: Sequence[Write]) -> list[list[int]]:
    """Group the numbers of ``writes`` into waves that run in turn. The order within a wave does not matter."""
    wave_of = [0] * len(writes)
    for later, earlier in sorted(_conflicts(writes)):
        wave_of[later] = max(wave_of[later], wave_of[earlier] + 1)
    groups: list[list[int]] = [[] for _ in range(max(wave_of, default=-1) + 1)]
    for number, wave in enumerate(wave_of):
        groups[wave].append(number)
    return groups


def _conflicts(writes: Sequence[Write]) -> list[tuple[int, int]]:
    """``(later, earlier)`` pairs, from a sweep over addresses that compares only views whose reaches meet."""
    if len({write.pattern for write in writes}) < 2:
        return []
    ends = [write.address + write.view.reach for write in writes]
    elements = functools.cache(lambda i: _as_array(writes[i]))  # Most views meet no other, and need none.

    def meet(i: int, j: int) -> bool:
        if writes[i].space is not None and writes[i].space == writes[j].space:
            return intersect(writes[i].ranges, writes[j].ranges)
        return _share_bytes(elements(i), elements(j))

    pairs: list[tuple[int, int]] = []
    reaching: list[int] = []
    for i in sorted(range(len(writes)), key=lambda i: writes[i].address):
        reaching = [j for j in reaching if ends[j] > writes[i].address]
        for j in reaching:
            if writes[i].pattern != writes[j].pattern and meet(i, j):
                pairs.append((max(i, j), min(i, j)))
        reaching.append(i)
    return pairs


def views_overlap(distance: int, a: Sequence[tuple[int, int]], b: Sequence[tuple[int, int]]) -> bool:
    """Whether two views share a byte, if ``b`` begins ``distance`` bytes after ``a``. Dims are as in ``_array_at``."""
    return _share_bytes(_array_at(2**62, a), _array_at(2**62 + distance, b))


def _as_array(write: Write) -> np.ndarray:
    return _array_at(write.address, [(write.view.run, 1), *write.view.dims])


def _array_at(address: int, dims: Sequence[tuple[int, int]]) -> np.ndarray:
    """An array of bytes with these sizes and strides, for NumPy's solver. It is never read."""
    shape, strides = zip(*dims, strict=True)
    interface = {"version": 3, "typestr": "|u1", "data": (address, True), "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_WORK))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True

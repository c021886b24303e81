"""Ranges that the host knows, as ``[R, 2]`` int64 arrays of begins and ends."""

import numpy as np

from ..kernels.common.records import LINE_BYTES
from ..kernels.fill.records import GROUP_RANGES


def union(ranges: np.ndarray) -> np.ndarray:
    """The same positions as sorted ranges that are neither empty nor touching."""
    begins, ends = ranges[:, 0], ranges[:, 1]
    edges = ranges.reshape(-1)
    if not np.count_nonzero(edges[1:] <= edges[:-1]):
        return ranges
    # Sorted apart, the begins and ends still cover each position as often.
    filled = begins < ends
    begins, ends = np.sort(begins[filled]), np.sort(ends[filled])
    bounds = np.ones(len(begins) + 1, bool)
    bounds[1:-1] = begins[1:] > ends[:-1]
    return np.stack([begins[bounds[:-1]], ends[bounds[1:]]], axis=1)


def intersect(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two unions share a position."""
    return bool((np.searchsorted(b[:, 1], a[:, 0], side="right") < np.searchsorted(b[:, 0], a[:, 1])).any())


def running_work(ranges: np.ndarray, unit: int) -> np.ndarray:
    """The work before each group of a union, and after the last, as ``fill_weigh_regions_kernel`` counts it."""
    starts = np.arange(0, len(ranges), GROUP_RANGES)
    sums = np.zeros(len(starts) + 1, np.int64)
    np.add.accumulate(np.add.reduceat((ranges[:, 1] - ranges[:, 0]) * unit + LINE_BYTES, starts), out=sums[1:])
    return sums

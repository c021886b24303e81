"""Ranges that the host knows, as ``[R, 2]`` int64 arrays of begins and ends."""

import numpy as np

from ..kernels.records import GROUP_RANGES, LINE_BYTES


def union(ranges: np.ndarray) -> np.ndarray:
    """The same positions as sorted ranges that are neither empty nor touching."""
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    if (ranges[1:, 0] > ranges[:-1, 1]).all():
        return ranges
    ranges = ranges[ranges[:, 0].argsort()]
    begins, ends = ranges[:, 0], np.maximum.accumulate(ranges[:, 1])
    gaps = begins[1:] > ends[:-1]
    return np.stack([begins[np.r_[True, gaps]], ends[np.r_[gaps, True]]], axis=1)


def intersect(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two unions share a position."""
    return bool((np.searchsorted(b[:, 1], a[:, 0], side="right") < np.searchsorted(b[:, 0], a[:, 1])).any())


def running_work(ranges: np.ndarray, unit: int) -> np.ndarray:
    """The work before each group of a union, and after the last, as ``weigh_kernel`` counts it."""
    weights = (ranges[:, 1] - ranges[:, 0]) * unit + LINE_BYTES
    sums = np.zeros(-(-len(ranges) // GROUP_RANGES) + 1, np.int64)
    np.add.reduceat(weights, np.arange(0, len(ranges), GROUP_RANGES)).cumsum(out=sums[1:])
    return sums

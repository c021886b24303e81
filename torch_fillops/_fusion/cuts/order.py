"""Which of the waiting jobs run when. That decides the peak of memory, and how long the GPU waits for the host."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .jobs import Job, is_inlined, steps_of

_MOST_CONVOLUTIONS, _MOST_JOBS = 64, 1024
"""So many may wait. That is more than a decoder has for one chunk of a video, so it has dropped the older caches."""
_NEWEST = 8
"""So many always wait, since a later job may yet inline one of them, or write over its input."""


class Entry(NamedTuple):
    """A waiting job. It is held weakly, so that one whose tensor the model has dropped never runs."""

    job: "weakref.ref[Job]"
    number: int
    reads: frozenset[int]
    """The numbers of the jobs that it reads."""
    frame_bytes: int
    is_large_convolution: bool


def due(waiting: Sequence[Entry], largest_frame: int) -> list[Entry]:
    """The jobs that should run now, although nothing has asked for their results.

    The oldest do if too many wait. While few wait, so do those of a decoder's lower resolutions: they cannot set the
    peak, and they keep the GPU busy while the model's code runs. In a long video their results would pile up.
    """
    excess, found = sum(entry.is_large_convolution for entry in waiting) - _MOST_CONVOLUTIONS, list[Entry]()
    if excess <= -_MOST_CONVOLUTIONS // 2 and len(waiting) <= _MOST_JOBS // 2:
        held: set[int] = set()
        for entry in waiting[:-_NEWEST]:
            if 2 * entry.frame_bytes <= largest_frame and held.isdisjoint(entry.reads):
                found.append(entry)
            else:
                held.add(entry.number)
    while excess > 0 or len(waiting) - len(found) > _MOST_JOBS:
        found.append(entry := waiting[len(found)])
        excess -= entry.is_large_convolution
    return found


def in_leanest_order(entries: Sequence[Entry]) -> list["weakref.ref[Job]"]:
    """The model's own order, or layer by layer. A short video then needs less, since no layer's cache has to wait."""
    jobs = [job for entry in entries if (job := entry.job()) and not (job.has_run or job.is_inlined)]
    if not any(job.inputs[0].holds_more for job in jobs):
        return [*map(weakref.ref, jobs)]
    parts = {job: steps_of(job.inputs[0], inlined=True) for job in jobs}
    reads = {job: {part for part in parts[job] if type(part) is Job and not is_inlined(part)} for job in jobs}
    heights: Counter[Job] = Counter()
    for job in reversed(jobs):
        for read in reads[job]:
            heights[read] = max(heights[read], heights[job] + (not job.inputs[0].holds_more))

    def peak(order: list[Job]) -> int:
        readers, held, most = Counter(read for job in order for read in reads[job]), 0, 0
        for job in order:
            readers.subtract(reads[job])
            most = max(most, held + job.nbytes)
            held += job.nbytes - sum(read.nbytes for read in reads[job] if not readers[read])
        return most

    return [*map(weakref.ref, min(jobs, sorted(jobs, key=lambda job: -heights[job]), key=peak))]

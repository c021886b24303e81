"""Which job a program works on, where jobs of any size share one grid."""

import triton
import triton.language as tl

from .words import pointer

_WAYS = tl.constexpr(32)
"""The jobs that one round of the search tests."""


@triton.jit
def find_share(
    work: tl.tensor, jobs: tl.tensor, program: tl.tensor, scale: tl.tensor, quota: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The job of a program, which of that job's programs it is, and how many those are.

    ``work`` is the address of ``jobs + 1`` running sums, from 0. Job ``j`` starts at program
    ``j + work[j] * scale // quota``, so each has a program, and at least one for each ``quota`` of its scaled work.
    """
    sums = pointer(work, 8)
    job = tl.cast(0, tl.int64)
    beyond = tl.cast(jobs, tl.int64)
    while beyond - job > 1:
        stride = (beyond - job + _WAYS - 1) // _WAYS
        probe = job + tl.arange(0, _WAYS) * stride
        started = (probe < beyond) & (tl.load(sums + probe, probe < beyond, 0) * scale < (program - probe + 1) * quota)
        job += (tl.sum(started.to(tl.int32)) - 1) * stride
        beyond = tl.minimum(job + stride, beyond)
    before = tl.load(sums + job) * scale // quota
    return job, program - job - before, tl.load(sums + job + 1) * scale // quota - before + 1

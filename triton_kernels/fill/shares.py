"""Which job a program works on, where jobs of any size share one grid."""

import triton
import triton.language as tl

from ..common.records import LINE_BYTES, Indices
from ..common.words import pointer
from .ranges import listed_ids
from .records import GROUP_RANGES, TILE_LINES

_GROUP, _TILE_BYTES = tl.constexpr(GROUP_RANGES), tl.constexpr(TILE_LINES * LINE_BYTES)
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


@triton.jit
def _groups(indices: Indices) -> tl.tensor:
    return (tl.cast(indices.items, tl.int64) + _GROUP - 1) // _GROUP


@triton.jit
def find_group(indices: Indices, copies: tl.tensor, share: tl.tensor, shares: tl.tensor) -> tuple[tl.tensor, ...]:
    """Divide an entry's programs among its groups of ranges: by their work where that is known, or else evenly.

    Returns this program's group, which of that group's programs it is, and how many those are.
    """
    groups = _groups(indices)
    group = tl.cast(0, tl.int64)
    if groups > 1:
        if indices.work != 0:
            total = tl.load(pointer(indices.work, 8) + groups)
            two_tiles = tl.cast(2 * _TILE_BYTES, tl.int64) // copies
            quota = tl.maximum(total // tl.maximum(shares - groups, 1), two_tiles) + 1
            if (share - groups) * quota < total:
                group, share, shares = find_share(indices.work, groups, share, 1, quota)
            else:
                share = shares  # There is too little work for so many programs.
        else:
            shares //= groups
            group = share // shares
            share -= group * shares
    return group, share, shares


@triton.jit
def find_ids(ids: Indices) -> tuple[tl.tensor, ...]:
    """Deal the programs out to the groups of ids in turn, so that they all work on one tensor at a time.

    Returns what ``find_group`` does, and the group's ``listed_ids``.
    """
    groups = _groups(ids).to(tl.int32)
    group, share = (tl.program_id(0) % groups).to(tl.int64), (tl.program_id(0) // groups).to(tl.int64)
    return group, share, tl.num_programs(0) // groups, listed_ids(ids, group)

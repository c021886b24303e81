"""The launches that add a backward pass's partial sums up to gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._core.backend import HAS_TRITON
from ..geometry.norm_tiles import terms_tile
from ..kernels.common.records import DTYPE_CODES, Constant, Step, ceil_div
from ..kernels.norm.backward_records import Job, Jobs, Slot, Total
from ..kernels.norm.records import Terms

if HAS_TRITON:
    from ..kernels.common.floats import STORED_AS
    from ..kernels.common.launch import Launch
    from ..kernels.norm.totals import norm_backward_merge_kernel


class Sum(NamedTuple):
    """A gradient, and where its terms begin in the workspace."""

    slot: Slot
    dtype: torch.dtype
    terms: Terms
    start: int
    statistic_of: tuple[Step, ...] = ()
    corrections: int | None = None
    """These two are as in a ``Job``."""


def totals_launches(sums: Sequence[Sum], dtype: torch.dtype, bits: int, waits: bool) -> "tuple[Launch, ...]":
    """One launch for all the sums, and another for any that need the first's sums of the statistics."""
    stages = ([one for one in sums if bool(one.statistic_of) == is_later] for is_later in (False, True))
    return tuple(_launch(stage, dtype, bits, waits) for stage in stages if stage)


def _launch(sums: Sequence[Sum], dtype: torch.dtype, bits: int, waits: bool) -> "Launch":
    jobs, programs = [], 0
    while sums:
        _, _, terms, _, statistic_of, corrections = sums[0]
        alike, sums = [one for one in sums if one.terms == terms], [one for one in sums if one.terms != terms]
        totals = tuple(Total(one.start, Constant(int(one.slot)), Constant(DTYPE_CODES[one.dtype])) for one in alike)
        terms_at_once, totals_at_once = terms_tile(terms)
        first, programs = programs, programs + ceil_div(terms.totals, totals_at_once)
        tile = Constant(terms_at_once), Constant(totals_at_once)
        jobs.append(Job(terms, first, programs, totals, statistic_of, corrections, *tile))
    return Launch.of(
        norm_backward_merge_kernel, programs, Jobs(tuple(jobs)), bits, warps=8, WAITS=waits, DTYPE=STORED_AS[dtype]
    )

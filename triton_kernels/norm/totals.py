"""The launch that turns a backward pass's partial sums into gradients. It adds them in fp64, in a fixed order."""

import triton
import triton.language as tl

from ..common.chain import release_next, wait_for_previous
from ..common.floats import scratch
from ..common.indexing import offset_of
from .backward_records import Job, Jobs
from .records import Addresses
from .stats import terms_from
from .tiles import columns_from, store_vector


@triton.jit
def _add_terms(into: Addresses, partials: tl.tensor, job: Job, program: tl.tensor, DTYPE: tl.constexpr) -> None:
    TERMS: tl.constexpr = job.terms_at_once
    totals = columns_from(program * job.totals_at_once, job.terms.totals, job.totals_at_once)
    sums, first = (), tl.cast(0, program.dtype)  # type: tuple, tl.tensor
    for _ in tl.static_range(len(job.totals)):
        sums = sums + (tl.full((TERMS, job.totals_at_once), 0, tl.float64),)
    while first < job.terms.length:
        _term, slots, live = terms_from(first, job.terms, totals, TERMS)
        added = ()  # type: tuple
        for t in tl.static_range(len(job.totals)):
            term = tl.load(partials + (slots + job.totals[t].start), live, 0).to(tl.float64)
            if len(job.statistic_of) > 0:
                statistic, factors = offset_of(slots, job.statistic_of), partials + (slots + job.corrections)
                of_spread = tl.load(scratch(into.spread, DTYPE) + statistic, live, 0).to(tl.float64)
                of_offset = tl.load(scratch(into.offset, DTYPE) + statistic, live, 0).to(tl.float64)
                term -= of_spread * tl.load(factors, live, 0) + of_offset * tl.load(factors + job.terms.plane, live, 0)
            added = added + (sums[t] + term,)
        sums = added
        first += TERMS
    for t in tl.static_range(len(job.totals)):
        store_vector(into[job.totals[t].slot], job.totals[t].dtype_code, totals, tl.sum(sums[t], 0, keep_dims=True))


@triton.jit
def norm_backward_merge_kernel(
    into: Addresses, partials: tl.tensor, layout: Jobs, WAITS: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr
) -> None:
    """One program finishes some elements of the gradients of one job."""
    release_next(WAITS)
    wait_for_previous(WAITS)
    program = tl.program_id(0).to(INDEX)
    for j in tl.static_range(len(layout.jobs)):
        if (program >= layout.jobs[j].first_program) & (program < layout.jobs[j].end_program):
            _add_terms(into, scratch(partials, DTYPE), layout.jobs[j], program - layout.jobs[j].first_program, DTYPE)

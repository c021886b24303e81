"""The workspace of a backward pass, and the launches that add what it holds up to gradients.

It holds the two sums of each statistic, then any gradients of the modulation that are still to be summed, and then a
plane of partial sums for each slot that is summed by column.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._core.backend import HAS_TRITON
from ..geometry.integers import dense_strides
from ..geometry.norm_sums import Plane, operand_terms
from ..geometry.norm_tiles import is_chained, terms_tile
from ..geometry.norm_views import ABSENT, view_of
from ..kernels.common.records import DTYPE_CODES, Constant, Step, ceil_div
from ..kernels.norm.backward_records import Flow, Job, Jobs, Slot, Total
from ..kernels.norm.records import Terms
from .backward_plan import BackwardPlan
from .flows import Pass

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

    def as_zero(self) -> "Sum":
        return self._replace(terms=self.terms._replace(length=0))


class Workspace:
    """The workspace and its ``sums``, while the planner adds to them in the order above."""

    def __init__(self, call: Pass) -> None:
        self.sums: list[Sum] = []
        self._kept: list[tuple[Slot, int]] = []
        self._staged: list[tuple[Slot, int]] = []
        self._call, self._size, self._planes = call, 0, 0

    def keep(self, slot: Slot, numbers: int) -> None:
        """Make room for what a later launch reads from this slot."""
        self._kept.append((slot, self._take(numbers)))

    def with_modulation(self, flow: Flow, shape: tuple[int, ...]) -> Flow:
        """The flow with the modulation's gradients, summed to ``shape``. Any that is smaller still is staged."""
        call, written, inner_dim = self._call, {}, flow.steps.input.inner_dim.value
        for slot, gradient in call.modulation.items():
            if gradient.shape != shape:
                plane, start = Plane(shape, dense_strides(shape, call.order)), self._take(math.prod(shape))
                self.sums.append(self.sum_of(slot, plane, start))
                self._staged.append((slot, start))
                gradient = gradient._replace(shape=shape, strides=plane.strides, dtype=call.plan.dtype)
            written[slot] = view_of(gradient, call.matrices, call.bits, inner_dim=inner_dim)
        return flow._replace(scale=written.get(Slot.SCALE, ABSENT), shift=written.get(Slot.SHIFT, ABSENT))

    def planes(self, slots: Sequence[Slot], plane: Plane) -> dict[Slot, int]:
        """Where the plane of each of these slots begins."""
        self._planes = self._take(len(slots) * plane.size)
        return {slot: self._planes + number * plane.size for number, slot in enumerate(sorted(slots))}

    def sum_lines(self, slots: Sequence[Slot], plane: Plane) -> None:
        self.sums += [self.sum_of(slot, plane, start) for slot, start in self.planes(slots, plane).items()]

    def sum_of(self, slot: Slot, plane: Plane, start: int) -> Sum:
        gradient = self._call.gradients[slot]
        order = sorted(self._call.order, key=lambda dim: gradient.strides[dim])
        return Sum(slot, gradient.dtype, operand_terms(plane, gradient.shape, order, self._call.bits), start)

    def plan(self, first: "Launch") -> BackwardPlan:
        """One launch makes all the sums, apart from any that need those of the statistics."""
        plan, bits, waits = self._call.plan, self._call.bits, is_chained(self._call.matrices)
        stages = ([one for one in self.sums if bool(one.statistic_of) == is_later] for is_later in (False, True))
        totals = tuple(_launch(stage, plan.dtype, bits, waits) for stage in stages if stage)
        plan = plan._replace(first=first, totals=totals, workspace=self._size, planes=self._planes)
        return plan._replace(kept=tuple(self._kept), staged=tuple(self._staged))

    def _take(self, numbers: int) -> int:
        """Where so many numbers begin, aligned."""
        start, self._size = self._size, self._size + ceil_div(numbers, 4) * 4
        return start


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

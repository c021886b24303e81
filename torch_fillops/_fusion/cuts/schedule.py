"""The large steps of a model that runs in strips or in bands. They run later than the model calls them.

By then its code has dropped the tensors that it no longer needs, so those can be freed or written over, and a cache
that is never read is never made.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.subclasses import convolves_in_tf32, without_function_modes
from ...kernels.common.records import ceil_div
from .. import sizes
from ..convolutions.record import Convolution
from ..replay import replayed
from ..stock import Form
from ..values.base import Value
from ..values.chains import Chain, behind_permutation, with_bias
from ..values.formulas import Formula, Term
from ..values.gathers import Gather, as_gather, permuted
from .convolved import Convolved
from .jobs import Job, largest_bytes, steps_of, waits_for_job
from .order import Entry, due, in_leanest_order
from .ranks import MIXING, Ranks
from .running import run_cut, run_whole
from .strips import strip_count

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Cuts(NamedTuple):
    """These arguments of ``optimize``."""

    low_memory: bool = False
    mesh: "DeviceMesh | None" = None


class Schedule:
    """The jobs of one scope, in the order in which they were made."""

    number: int
    """That of the scope."""
    context: str | None
    """The name of the scope's context, or None if it records no replays."""

    def __init__(self, cuts: Cuts) -> None:
        self.cuts, self.ranks = cuts, None if cuts.mesh is None else Ranks(cuts.mesh)
        self.least_bytes = sizes.LEAST_BYTES if self.ranks else 2 * sizes.LEAST_STRIP_BYTES + 1
        self.name = f" cut from {self.least_bytes} {self.ranks is None}"
        """The same for all schedules under which rules do the same."""
        self._waiting, self._flags = list[Entry](), _flags()
        self._has_grown, self._largest, self._largest_frame = False, 0, 0

    def takes(self, nbytes: int) -> bool:
        """A step that the model runs under flags of its own must run while those hold."""
        return nbytes >= self.least_bytes and not torch.is_grad_enabled() and _flags() == self._flags

    def convolution(self, conv: Convolution, bias: Value | None) -> Value:
        return with_bias(self.job(Convolved(conv)), bias)

    def formula(self, name: str, form: Form, function: Callable[..., Tensor], arguments: Sequence[Any]) -> Value:
        """A call of torch's that is ``"pointwise"``, ``"of rows"`` along the last dim, or ``"attention"``."""
        term = Term(name, next(argument for argument in arguments if isinstance(argument, Value)))
        return self.job(Formula(form.shape, form.dtype, function, arguments, term), name != "pointwise")

    def adopted(self, value: Value) -> Value:
        """A rule's result, as a job if it must be stored: a residual stream, or a cache of a part of a tensor."""
        inner, order = (type(value) is Gather and behind_permutation(value)) or (value, None)
        is_sum = type(inner) is Chain and inner.inputs and inner.inputs.residual
        if not (is_sum or inner.holds_more) or inner.tensor is not None or torch.is_grad_enabled():
            return value
        if not (waits_for_job(inner) or any(self.takes(part.nbytes) for part in steps_of(inner))):
            return value
        return permuted(self.job(inner), order) if order else self.job(inner)

    def job(self, recipe: Value, is_contiguous: bool = False, purpose: str | None = None) -> Job:
        for chain in steps_of(recipe):
            if type(chain) is Chain and chain.tensor is None and chain.is_unmeasured:
                self._store_source(chain)
        convolves, inlines = type(recipe) is Convolved, type(recipe) not in (Convolved, Formula)
        reads = {part for part in steps_of(recipe) if type(part) is Job and not part.has_run}
        for read in reads:
            read.is_inlined = read.is_inlined is None and inlines and type(read.inputs[0]) is Convolved
        job = Job(recipe, self.run_until, is_contiguous, purpose)
        frame_bytes = job.nbytes // (job.shape[0] * (job.shape[2] if len(job.shape) == 5 else 1))
        is_large = (nbytes := largest_bytes(recipe)) >= self.least_bytes and convolves
        self._waiting.append(
            Entry(weakref.ref(job), job.number, frozenset(r.number for r in reads), frame_bytes, is_large)
        )
        self._largest, self._largest_frame = max(self._largest, nbytes), max(self._largest_frame, frame_bytes)
        self._has_grown = True
        return job

    def _store_source(self, norm: Chain) -> None:
        """Statistics need all of it before any strip can be normalised."""
        stored, index_map = as_gather(source := norm.inputs.source)
        if (stored.tensor is None and type(stored) is not Job) or index_map.distinct < math.prod(source.shape):
            norm.inputs, norm.tag = norm.inputs._replace(source=(stored := self.job(source))), None
        if type(stored) is Job:
            stored.is_inlined = False

    def catch_up(self) -> None:
        """Run what is due, if a job has been made since the last call."""
        if self._has_grown:
            self._has_grown = False
            self._run([entry.job for entry in self._taken(due(self._waiting, self._largest_frame))])

    def run_until(self, job: Job) -> None:
        """Run a job, after all that were made before it."""
        job.is_inlined = False
        count = next((at for at, entry in enumerate(self._waiting, 1) if entry.job() is job), 0)
        self._run([*in_leanest_order(self._taken(self._waiting[:count])), weakref.ref(job)])

    def run_readers(self, is_written: Callable[[Any], bool]) -> None:
        """Run the jobs that read a tensor which is about to be written."""
        for entry in reversed(self._waiting):
            parts = steps_of(job.inputs[0], inlined=True) if (job := entry.job()) and not job.has_run else ()
            if job and any(is_written(p.tensor) for p in parts if p.tensor is not None and p.memory.is_shown):
                return self.run_until(job)

    def _taken(self, entries: list[Entry]) -> list[Entry]:
        if taken := {entry.number for entry in entries}:
            self._waiting = [entry for entry in self._waiting if entry.number not in taken]
        return entries

    def _run(self, jobs: Sequence["weakref.ref[Job]"]) -> None:
        for reference in jobs:
            if (job := reference()) and not (job.has_run or job.is_inlined):
                with without_function_modes(), contextlib.ExitStack() as stack:
                    if self.ranks:
                        stack.callback(setattr, self.ranks, "reader", self.ranks.reader)
                        self.ranks.reader = MIXING
                    self._run_one(job)

    def _run_one(self, job: Job) -> None:
        dim, ranks, nbytes = job.dim, self.ranks, largest_bytes(job.inputs[0])
        if dim is None or (job.shape[dim] < ranks.count if ranks else nbytes < self.least_bytes):
            return run_whole(job)
        own, largest = (ceil_div(each, ranks.count if ranks else 1) for each in (nbytes, max(self._largest, nbytes)))
        run_cut(job, dim, strip_count(own, largest) if self.cuts.low_memory else 1, ranks, self.replay)

    def replay(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.context is None:
            return function(*args)
        return replayed(self, self.context, function, args, {}, lambda function, args, _: function(*args))


def _flags() -> tuple[bool, ...]:
    cudnn = torch.backends.cudnn
    return cudnn.enabled, cudnn.deterministic, convolves_in_tf32()

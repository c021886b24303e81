"""The large steps of a model that runs in strips or in bands. They run later than the model calls them.

By then its code has dropped the tensors that it no longer needs, so those can be freed or written over, and a cache
that is never read is never made.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.subclasses import convolves_in_tf32, without_function_modes
from .. import sizes
from ..convolutions.record import Convolution
from ..replay import replayed
from ..stock import Form
from ..values.base import Value, pending
from ..values.chains import Chain, behind_permutation, with_bias
from ..values.formulas import Formula, Term
from ..values.gathers import permuted
from .bands import GATHERS
from .convolved import Convolved
from .jobs import Job, is_inlined, steps_of
from .ranks import Ranks
from .strips import write_strips

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_MOST_CONVOLUTIONS, _MOST_JOBS = 64, 1024
"""So many may wait. That is more than a decoder has for one chunk of a video, and their inputs take little memory."""


class Cuts(NamedTuple):
    """These arguments of ``optimize``."""

    low_memory: bool = False
    mesh: "DeviceMesh | None" = None


class _Entry(NamedTuple):
    job: "weakref.ref[Job]"
    convolves: bool


class Schedule:
    """The jobs of one scope, in the order in which they were made. It holds them weakly, so a dead one never runs."""

    number: int
    """That of the scope."""
    context: str | None
    """The name of the scope's context, or None if it records no replays."""

    def __init__(self, cuts: Cuts) -> None:
        self.cuts = cuts
        self.low_memory, self.ranks = cuts.low_memory, None if cuts.mesh is None else Ranks(cuts.mesh)
        self.least_bytes = sizes.LEAST_BYTES if self.ranks else 2 * sizes.LEAST_STRIP_BYTES
        self.name = f" cut from {self.least_bytes} {self.ranks is None}"
        """The same for all schedules under which rules do the same."""
        self._queue, self._convolutions, self._flags = deque[_Entry](), 0, _flags()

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
        inner, order = behind_permutation(value) or (value, None)
        is_sum = (chain := pending(inner, Chain)) and chain.inputs.residual
        if torch.is_grad_enabled() or inner.tensor is not None or not (is_sum or inner.holds_more):
            return value
        if not any(type(part) is Job or part.nbytes >= self.least_bytes for part in steps_of(inner)):
            return value
        return permuted(self.job(inner), order) if order else self.job(inner)

    def job(self, recipe: Value, is_contiguous: bool = False, purpose: str = GATHERS) -> Job:
        for chain in steps_of(recipe):
            if type(chain) is Chain and chain.tensor is None and chain.is_unmeasured:
                self._store_source(chain)
        convolves = type(recipe) is Convolved
        for read in {part for part in steps_of(recipe) if type(part) is Job and not part.has_run}:
            read.is_inlined = read.is_inlined is None and not convolves and type(read.inputs[0]) is Convolved
        job = Job(recipe, self, is_contiguous, purpose)
        job.is_queued, self._convolutions = True, self._convolutions + convolves
        self._queue.append(_Entry(weakref.ref(job), convolves))
        return job

    def _store_source(self, norm: Chain) -> None:
        """Statistics need all of it before any strip can be normalised."""
        if (source := norm.inputs.source).tensor is None and type(source) is not Job:
            norm.inputs, norm.tag = norm.inputs._replace(source=(source := self.job(source))), None
        if type(source) is Job:
            source.is_inlined = False

    def catch_up(self) -> None:
        while self._convolutions > _MOST_CONVOLUTIONS or len(self._queue) > _MOST_JOBS:
            self._run(self._taken(1))

    def run_until(self, job: Job) -> None:
        """Run a job, after all that were made before it."""
        job.is_inlined = False
        count = next(at for at, entry in enumerate(self._queue, 1) if entry.job() is job) if job.is_queued else 0
        self._run([*_in_leanest_order(self._taken(count)), weakref.ref(job)])

    def run_readers(self, is_written: Callable[[Any], bool]) -> None:
        """Run the jobs that read a tensor which is about to be written."""
        for entry in reversed(self._queue):
            parts = steps_of(job.inputs[0], inlined=True) if (job := entry.job()) and not job.has_run else ()
            if job and any(is_written(p.tensor) for p in parts if p.tensor is not None and p.memory.is_shown):
                return self.run_until(job)

    def _taken(self, count: int) -> list["weakref.ref[Job]"]:
        entries = [self._queue.popleft() for _ in range(count)]
        self._convolutions -= sum(entry.convolves for entry in entries)
        for job in filter(None, (entry.job() for entry in entries)):
            job.is_queued = False
        return [entry.job for entry in entries]

    def _run(self, jobs: Sequence["weakref.ref[Job]"]) -> None:
        with without_function_modes():
            for reference in jobs:
                if (job := reference()) and not (job.has_run or job.is_inlined):
                    job.run()

    def write_strips(self, *args: Any) -> None:
        if self.context is None:
            write_strips(*args)
        else:
            replayed(self, self.context, write_strips, args, {}, lambda function, args, _: function(*args))


def _flags() -> tuple[bool, ...]:
    cudnn = torch.backends.cudnn
    return cudnn.enabled, cudnn.deterministic, convolves_in_tf32()


def _in_leanest_order(references: list["weakref.ref[Job]"]) -> list["weakref.ref[Job]"]:
    """The model's own order, or layer by layer. A short video then needs less, since no layer's cache has to wait."""
    jobs = [job for reference in references if (job := reference()) and not (job.has_run or job.is_inlined)]
    if not any(job.inputs[0].holds_more for job in jobs):
        return references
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

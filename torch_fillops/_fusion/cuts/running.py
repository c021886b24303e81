"""Running a job: its statistics, the rows that it needs of other ranks, and the memory for its result."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._norms.call import Norm
from ...geometry.integers import contiguous_strides
from ...geometry.rows import bands_of, widened
from .. import sizes
from ..values.base import Computed, Given, Memory, Shape, Strides, Value, channels_last_strides, empty, read_optional
from ..values.chains import Chain
from ..values.gathers import Gather
from ..values.passes import measuring_pass
from .bands import Band, Wanted, merged_table, with_margins
from .jobs import Job, dim_to_cut, is_inlined, largest_bytes, waits_for_job
from .ranks import Ranks
from .rows import Pieces, cut, input_dims
from .strips import write_strips

Replay = Callable[..., Any]
"""It calls a function of values, or does what that did for values of the same kind."""


class _Own(Memory):
    """That of a tensor which a job has allocated. Every value that views the tensor holds this object."""

    __slots__ = ()


def run_whole(job: Job) -> None:
    (recipe,), job.inputs, job.has_run = job.inputs, (), True
    recipe.read()
    job.inputs = (recipe,)


def run_cut(job: Job, dim: int, strips: int, ranks: Ranks | None, replay: Replay) -> None:
    """Compute all its rows, or this rank's band, in so many strips."""
    (recipe,), job.inputs, job.has_run = job.inputs, (), True
    border = int(recipe.holds_more)  # A cache comes with the border that its reader will want.
    copier = _Copier(ranks, replay)
    recipe = copier.copy(recipe, dim)  # What only the original held is freed by this.
    copier.provide(recipe, dim, border)
    shape = with_margins(job.shape, dim, ranks) if ranks else job.shape
    strides = (contiguous_strides if job.is_contiguous else channels_last_strides)(shape)
    spent, tensor = copier.spent(dim, shape, strides, job.dtype)
    stored: Value = Computed(empty(copier.like, shape, strides, job.dtype) if tensor is None else tensor)
    stored.memory, out, first = _Own(), stored.read(), 0
    if ranks:
        stored = Band(job.shape, stored, dim, ranks, border, job.purpose)
        rows = widened(stored.own, border, job.shape[dim])
        out, first = stored.view(rows), rows.start
    replay(write_strips, recipe, out, dim, first, strips, spent)
    job.inputs = (stored,)


class _Leaf(NamedTuple):
    copy: Value
    dim: int | None
    tensor: Tensor
    memory: "weakref.ref[Memory]"
    """That of the original, if a job has allocated it and the model has not been shown it."""


class _Copier:
    """It copies a recipe, and computes all in it that cannot be cut. The copy holds tensors, but no value of another.

    So once the recipe has been dropped, a ``Memory`` is dead if nothing but this job could see its tensor.
    """

    like: Tensor
    """Any tensor on the job's device."""

    def __init__(self, ranks: Ranks | None, replay: Replay) -> None:
        self._ranks, self._replay = ranks, replay
        self._copies = weakref.WeakKeyDictionary[Value, dict[int | None, Value]]()
        self._leaves: list[_Leaf] = []
        self._bands: list[tuple[Band, Pieces]] = []

    def copy(self, value: Any, dim: int | None) -> Any:
        if value is None:
            return None
        if dim not in (copies := self._copies.setdefault(value, {})):
            copies[dim] = self._copied(value, dim)
        return copies[dim]

    def _copied(self, value: Value, dim: int | None) -> Value:
        if dim is not None and is_inlined(value) and input_dims(value.inputs[0], dim):
            return self.copy(value.inputs[0], dim)
        if type(value) is Job and (band := value.band()) and band.dim == dim:
            self._bands.append((band, pieces := Pieces(value.shape, value.dtype, band.dim)))
            return self._leaf(pieces, dim, band.inputs[0])
        if dim is None or (dims := input_dims(value, dim)) is None or self._is_small(value):
            tensor = value.read()
            return self._leaf(Given(tensor) if value.memory.is_shown else Computed(tensor), dim, value)
        if type(value) is Chain and value.is_unmeasured:
            _measure(value, self._ranks, self._replay)
        copy = value.rebuilt(map(self.copy, value.inputs, dims), value.shape)
        copy.tag = value.tag
        return copy

    def _is_small(self, value: Value) -> bool:
        """One copy of such a gather, as of a scale before its upsampling, costs less than one for each strip."""
        return self._ranks is None and type(value) is Gather and largest_bytes(value) < sizes.LEAST_STRIP_BYTES

    def _leaf(self, copy: Value, dim: int | None, original: Value) -> Value:
        self.like = original.read()
        if type(original.memory) is _Own and not original.memory.is_shown:
            self._leaves.append(_Leaf(copy, dim, self.like, weakref.ref(original.memory)))
        return copy

    def provide(self, recipe: Value, dim: int, border: int) -> None:
        """Fetch all that this rank lacks for its band of the copy, and for so many rows on each side of that."""
        if self._ranks and self._bands:
            wanted = self._replay(_wanted, recipe, dim, border, self._ranks.count, [each for _, each in self._bands])
            for (band, pieces), rows in zip(self._bands, wanted, strict=True):
                band.provide(pieces, rows)
            self._bands.clear()

    def spent(self, dim: int, shape: Shape, strides: Strides, dtype: object) -> tuple[Value | None, Tensor | None]:
        """A leaf over whose tensor the result can be written. The last is best, since that is any residual."""
        for copy, own, tensor, memory in reversed(self._leaves):
            fits = (own, tensor.shape, tensor.stride(), tensor.dtype) == (dim, shape, strides, dtype)
            if fits and memory() is None and sum(leaf.memory is memory for leaf in self._leaves) == 1:
                return copy, tensor
        return None, None


def _wanted(recipe: Value, dim: int, border: int, count: int, leaves: list[Pieces]) -> tuple[Wanted, ...]:
    size = recipe.shape[dim]
    reads = [cut(recipe, dim, widened(band, border, size))[1] for band in bands_of(size, count)]
    return tuple(
        tuple(tuple(read.rows for read in own if read.source is leaf and read.dim == leaf.dim) for own in reads)
        for leaf in leaves
    )


def _measure(chain: Chain, ranks: Ranks | None, replay: Replay) -> None:
    """Give a norm the statistics of its whole source. Its elements stay what they were."""
    (source, bias, *_), (name, groups, eps, *_) = chain.inputs, chain.options
    assert name is not None
    norm = Norm(name, groups, False, eps, None, (), "constant", chain.dtype)
    dim = None if ranks is None else source.dim if type(source) is Job else dim_to_cut(source)
    if ranks and dim and dim > 1 + (name == "frame") and source.shape[dim] >= ranks.count and waits_for_job(source):
        table = measuring_pass(norm, 0.0, _own_band(source, dim, ranks, replay), read_optional(bias), None, None)
        table = merged_table(table, source.shape[dim], eps or 0, ranks)
    else:
        table = measuring_pass(norm, 0.0, source.read(), read_optional(bias), None, None)
    chain.inputs, chain.tag = chain.inputs._replace(mean=Computed(table)), None


def _own_band(value: Value, dim: int, ranks: Ranks, replay: Replay) -> Tensor:
    if type(value) is Job and (band := value.band()):
        return band.view(band.own)
    copier = _Copier(ranks, replay)
    copier.provide(copy := copier.copy(value, dim), dim, 0)
    return cut(copy, dim, ranks.bands(value.shape[dim])[ranks.rank])[0].read()

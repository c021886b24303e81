"""A job: one tensor that will be stored, and the steps that give it from tensors that are stored before it."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..._norms.call import Norm
from ...geometry.integers import contiguous_strides
from ...geometry.rows import widened
from .. import sizes
from ..values.base import (
    Computed,
    Given,
    Memory,
    Shape,
    Strides,
    Value,
    channels_last_strides,
    copy_into,
    empty,
    read_optional,
)
from ..values.chains import Chain
from ..values.gathers import Gather
from ..values.passes import measuring_pass
from .bands import Band, merged_table, with_margins
from .convolved import Convolved
from .ranks import Ranks
from .rows import Pieces, cut, input_dims

_numbers = itertools.count()


class Runner(Protocol):
    """What a job needs of its schedule."""

    least_bytes: int
    ranks: Ranks | None

    def strip_count(self, nbytes: int, bands: int) -> int: ...

    def run_until(self, job: "Job") -> None: ...

    def write_strips(self, *args: Any) -> None: ...


class _Own(Memory):
    """That of a tensor which a job has allocated. Every value that views the tensor holds this object."""

    __slots__ = ()


class Job(Value):
    """Its one input is its recipe. Once it has run it has a tensor, or else its input is a ``Band``."""

    __slots__ = ("dim", "has_run", "is_contiguous", "is_inlined", "number", "purpose", "runner")
    is_sealed = True

    def __init__(self, recipe: Value, runner: Runner, is_contiguous: bool = False, purpose: str | None = None) -> None:
        super().__init__(recipe.shape, recipe.dtype, (recipe,))
        self.runner, self.purpose, self.has_run = runner, purpose, False
        self.number, self.dim = next(_numbers), _dim_to_cut(recipe)
        self.is_contiguous = is_contiguous or self.dim == 1
        self.is_inlined: bool | None = None
        """Whether it is a convolution that its only reader will run, in that job's strips. None without a reader."""

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        tensor = self._stored().read(strides)
        if out is not None:
            return copy_into(out, tensor)
        self.memory = self.inputs[0].memory
        return tensor

    def _stored(self) -> Value:
        """A computed value or a band."""
        if not self.has_run:
            self.runner.run_until(self)
        if not self.inputs:
            raise RuntimeError("This tensor was lost, since an error stopped the optimized model as it computed it.")
        return self.inputs[0]

    def band(self) -> Band | None:
        stored = self._stored() if self.tensor is None else None
        return stored if type(stored) is Band and stored.tensor is None else None

    def run(self) -> None:
        """A job that fails may have written over what it reads, so it is never run twice."""
        (recipe,), dim, ranks = self.inputs, self.dim, self.runner.ranks
        self.has_run, self.inputs = True, ()
        nbytes = largest_bytes(recipe)
        if dim is None or (self.shape[dim] < ranks.count if ranks else nbytes < self.runner.least_bytes):
            recipe.read()
            self.inputs = (recipe,)
            return
        border, copier = (
            int(recipe.holds_more),
            _Copier(ranks),
        )  # A cache comes with the border that its reader will want.
        recipe = copier.copy(recipe, dim)  # What only the original held is freed by this.
        rows = [widened(band, border, self.shape[dim]) for band in ranks.bands(self.shape[dim])] if ranks else []
        copier.provide(recipe, dim, rows)
        shape = with_margins(self.shape, dim, ranks) if ranks else self.shape
        strides = (contiguous_strides if self.is_contiguous else channels_last_strides)(shape)
        spent, tensor = copier.spent(dim, shape, strides, self.dtype)
        stored: Value = Computed(empty(copier.like, shape, strides, self.dtype) if tensor is None else tensor)
        stored.memory, out, first = _Own(), stored.read(), 0
        if ranks:
            stored = Band(self.shape, stored, dim, ranks, border, self.purpose)
            out, first = stored.view(rows[ranks.rank]), rows[ranks.rank].start
        count = self.runner.strip_count(nbytes, ranks.count if ranks else 1)
        self.runner.write_strips(recipe, out, dim, first, count, spent)
        self.inputs = (stored,)


def largest_bytes(recipe: Value) -> int:
    """Of all that its steps give, and that its convolutions read."""
    steps = [part for part in steps_of(recipe, inlined=True)[1:] if part.tensor is None and type(part) is not Job]
    return max(max(s.nbytes, s.inputs[0].nbytes if type(s) is Convolved else 0) for s in (recipe, *steps))


def is_inlined(value: Value) -> bool:
    return type(value) is Job and bool(value.is_inlined) and not value.has_run


def steps_of(recipe: Value, inlined: bool = False) -> list[Value]:
    """The recipe and all its parts, as far as other jobs. It may look into those that are ``inlined``."""
    parts = [recipe]
    for part in parts:
        if type(part) is not Job or (inlined and is_inlined(part)):
            parts += filter(None, part.inputs)
    return parts


def waits_for_job(value: Value) -> bool:
    return any(type(part) is Job and part.tensor is None for part in steps_of(value))


def _dim_to_cut(recipe: Value) -> int | None:
    """The height, unless an image is far wider than high or the jobs that the recipe reads are cut along another."""
    shape, rank = recipe.shape, len(recipe.shape)
    usual = rank - 2 if rank > 3 and 16 * shape[-2] >= shape[-1] else rank - 1
    dims = [dim for dim in dict.fromkeys((usual, *range(rank - 1, 0, -1))) if dim > 0 and input_dims(recipe, dim)]
    if type(recipe) is Convolved:
        return dims[0] if dims else None
    return max(dims, key=lambda dim: sum(job.nbytes for job in _cut_alike(recipe, dim)), default=None)


def _cut_alike(value: Value, dim: int) -> Iterator[Job]:
    if type(value) is Job and value.dim == dim:
        yield value
    for part, own in zip(value.inputs, input_dims(value, dim) or (), strict=False):
        if own is not None:
            yield from _cut_alike(part, own)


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

    def __init__(self, ranks: Ranks | None) -> None:
        self._ranks = ranks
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
            _measure(value, self._ranks)
        return value.rebuilt(map(self.copy, value.inputs, dims), value.shape)

    def _is_small(self, value: Value) -> bool:
        """One copy of such a gather, as of a scale before its upsampling, costs less than one for each strip."""
        return self._ranks is None and type(value) is Gather and largest_bytes(value) < sizes.LEAST_STRIP_BYTES

    def _leaf(self, copy: Value, dim: int | None, original: Value) -> Value:
        self.like = original.read()
        if type(original.memory) is _Own and not original.memory.is_shown:
            self._leaves.append(_Leaf(copy, dim, self.like, weakref.ref(original.memory)))
        return copy

    def provide(self, recipe: Value, dim: int, rows: list[range]) -> None:
        """Fetch all that this rank lacks for its own of these rows of the copy."""
        reads = [cut(recipe, dim, own)[1] for own in rows] if self._bands else []
        while self._bands:
            band, pieces = self._bands.pop(0)
            band.provide(pieces, [[r.rows for r in each if r[:2] == (pieces, band.dim)] for each in reads])

    def spent(self, dim: int, shape: Shape, strides: Strides, dtype: object) -> tuple[Value | None, Tensor | None]:
        """A leaf over whose tensor the result can be written. The last is best, since that is any residual."""
        for copy, own, tensor, memory in reversed(self._leaves):
            fits = (own, tensor.shape, tensor.stride(), tensor.dtype) == (dim, shape, strides, dtype)
            if fits and memory() is None and sum(leaf.memory is memory for leaf in self._leaves) == 1:
                return copy, tensor
        return None, None


def _measure(chain: Chain, ranks: Ranks | None) -> None:
    """Give a norm the statistics of its whole source. Its elements stay what they were."""
    (source, bias, *_), (name, groups, eps, *_) = chain.inputs, chain.options
    kind = "frame" if name == "frame" else "group"  # Unlike an instance norm, that takes a band of one element.
    norm = Norm(kind, groups or chain.shape[1], False, eps, None, (), "constant", chain.dtype)
    dim = source.dim if type(source) is Job else _dim_to_cut(source)
    if ranks and waits_for_job(source) and dim and dim > 1 + (kind == "frame") and source.shape[dim] >= ranks.count:
        copier, bands = _Copier(ranks), ranks.bands(source.shape[dim])
        copier.provide(source := copier.copy(source, dim), dim, bands)
        table = measuring_pass(
            norm, 0.0, cut(source, dim, bands[ranks.rank])[0].read(), read_optional(bias), None, None
        )
        table = merged_table(table, source.shape[dim], eps or 0, ranks)
    else:
        table = measuring_pass(norm, 0.0, source.read(), read_optional(bias), None, None)
    chain.inputs, chain.tag = chain.inputs._replace(mean=Computed(table)), None

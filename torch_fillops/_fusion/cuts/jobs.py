"""A job: one tensor that will be stored, and the steps that give it from tensors that are stored before it."""

import itertools
from collections.abc import Callable

from torch import Tensor

from ..values.base import Strides, Value, copy_into
from .bands import Band
from .convolved import Convolved
from .rows import input_dims

_numbers = itertools.count()


class Job(Value):
    """Its one input is its recipe, and once it has run, a computed value or a ``Band``.

    A job that fails may have written over what it reads. So it is left without an input, and never runs again.
    """

    __slots__ = ("dim", "has_run", "is_contiguous", "is_inlined", "number", "purpose", "run_until")
    is_sealed = True

    def __init__(
        self, recipe: Value, run_until: Callable[["Job"], None], is_contiguous: bool, purpose: str | None
    ) -> None:
        super().__init__(recipe.shape, recipe.dtype, (recipe,))
        self.run_until, self.purpose, self.has_run = run_until, purpose, False
        self.number, self.dim = next(_numbers), dim_to_cut(recipe)
        self.is_contiguous = is_contiguous or self.dim == 1
        self.is_inlined: bool | None = None
        """Whether it is a convolution that its only reader will run, in that job's strips. None without a reader."""

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        tensor = self._stored().read(strides)
        if out is not None:
            return copy_into(out, tensor)
        self.memory = self.inputs[0].memory
        return tensor

    def prepare(self) -> None:
        """Only its schedule may compute its recipe."""
        if self.tensor is None:
            self._stored()

    def _stored(self) -> Value:
        if not self.has_run:
            self.run_until(self)
        if not self.inputs:
            raise RuntimeError("This tensor was lost, since an error stopped the optimized model as it computed it.")
        return self.inputs[0]

    def band(self) -> Band | None:
        stored = self._stored() if self.tensor is None else None
        return stored if type(stored) is Band and stored.tensor is None else None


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


def dim_to_cut(recipe: Value) -> int | None:
    """The height, unless an image is far wider than high or the jobs that the recipe reads are cut along another."""
    shape, rank = recipe.shape, len(recipe.shape)
    usual = rank - 2 if rank > 3 and 16 * shape[-2] >= shape[-1] else rank - 1
    dims = [dim for dim in dict.fromkeys((usual, *range(rank - 1, 0, -1))) if dim > 0 and input_dims(recipe, dim)]
    alike = (dim for dim in dims if type(recipe) is Convolved or _follows_a_job(recipe, dim))
    return next(alike, dims[0] if dims else None)


def _follows_a_job(value: Value, dim: int) -> bool:
    """Whether its rows along this dim are rows along which some job is cut."""
    if type(value) is Job:
        return value.dim == dim
    pairs = zip(value.inputs, input_dims(value, dim) or (), strict=False)
    return any(own is not None and _follows_a_job(part, own) for part, own in pairs)

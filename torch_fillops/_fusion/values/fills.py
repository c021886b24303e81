"""A matrix that a Python loop fills row by row, as for a mask of attention. Equal neighbours take one launch."""

from typing import NamedTuple

from torch import Tensor

from .base import Strides, Value, count_pass


class Run(NamedTuple):
    """``matrix[first:end, columns] = number``."""

    first: int
    end: int
    columns: slice
    number: float


class Filled(Value):
    """Its source, after the ``earlier`` runs and then the ``last``."""

    __slots__ = ("earlier", "last")

    def __init__(self, source: Value, earlier: tuple[Run, ...], last: Run) -> None:
        super().__init__(source.shape, source.dtype, (source,))
        self.earlier, self.last = earlier, last

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        source = self.inputs[0].read()
        result = source.clone() if out is None else out.copy_(source)
        count_pass("fill of rows")
        for first, end, columns, number in (*self.earlier, self.last):
            result[first:end, columns].fill_(number)
        return result

"""One convolution, and the shape of its result."""

from typing import NamedTuple

from torch import Tensor

from ..._core.cache import cached
from ...geometry.rows import Reading, Window, convolution_reads, transposed_reads
from ..values.base import Shape, Value


class Convolution(NamedTuple):
    """The arguments of ``torch.convolution``, without the bias."""

    input: Value
    weight: Tensor
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    @property
    def kernel(self) -> Shape:
        return self.weight.shape[2:]

    @property
    def shape(self) -> Shape:
        """That of its result."""
        return self.checked_shape(self.input.shape, self.weight.shape, *self[2:]) or ()

    def reading(self, dim: int, rows: range) -> Reading:
        """What these rows of its result need, along a dim after the channels."""
        at = dim - 2
        reach = self.dilation[at] * (self.kernel[at] - 1)
        window = Window(self.input.shape[dim], reach, self.stride[at], self.padding[at])
        if self.transposed:
            return transposed_reads(window, self.output_padding[at], rows)
        return convolution_reads(window, rows)

    def of_rows(self, input: Value, dim: int, padding: int) -> "Convolution":
        """The same for the rows and the padding of a ``reading``."""
        return self._replace(input=input, padding=(*self.padding[: dim - 2], padding, *self.padding[dim - 1 :]))

    @staticmethod
    @cached()
    def checked_shape(
        input: Shape,
        weight: Shape,
        stride: Shape,
        padding: Shape,
        dilation: Shape,
        transposed: bool,
        extra: Shape,
        groups: int,
    ) -> Shape | None:
        """The shape of the result, or None if torch would raise."""
        if min(groups, *stride, *dilation) < 1 or min(padding + extra) < 0 or weight[0] % groups:
            return None
        channels, filters = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
        extents = [
            (size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1
            if transposed
            else (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
            for size, taps, step, pad, gap, more in zip(
                input[2:], weight[2:], stride, padding, dilation, extra, strict=True
            )
        ]
        return (input[0], filters, *extents) if channels == input[1] and all(extent > 0 for extent in extents) else None

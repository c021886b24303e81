"""A convolution that has yet to run."""

import torch
from torch import Tensor

from ..convolutions.record import Convolution
from ..convolutions.shrink import launched
from ..values.base import Given, Strides, Value, copy_into


class Convolved(Value):
    """Its inputs are the convolution's input and its filters. It has been shrunk, and has no bias."""

    __slots__ = ("options",)

    def __init__(self, conv: Convolution, filters: Value | None = None) -> None:
        super().__init__(torch.Size(conv.shape), conv.input.dtype, (conv.input, filters or Given(conv.weight)))
        self.options = conv[2:]

    @property
    def convolution(self) -> Convolution:
        return Convolution(self.inputs[0], self.inputs[1].read(), *self.options)

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        result = launched(self.convolution, None).read()
        return result if out is None else copy_into(out, result)

"""The layout and dtype that the stock model's result would have, which a deferred tensor shows as its own.

They differ between devices and between releases of torch. So they are found by running the operator itself, once, on
tensors that have the same order of dims but at most two elements along each. In a graph, Dynamo has found them.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.subclasses import convolution_format, unbacked, without_function_protocol
from .._core.cache import cached
from ..geometry.integers import (
    channels_last,
    contiguous_strides,
    dense_strides,
    elements_are_distinct,
    reach,
    row_major,
    suggested_order,
)
from .traced import TRACER
from .values.base import Shape
from .views import same_layout


class Unsure(Exception):
    """A rule leaves this call to torch. The message is the reason that ``explain`` gives."""


class Form(NamedTuple):
    """All that the model's code can see of a tensor without reading it."""

    shape: torch.Size
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    offset: int = 0

    def contiguous(self, shape: Shape) -> "Form":
        """That of a new tensor."""
        return Form(torch.Size(shape), _contiguous_strides(shape), self.dtype, self.device)


_contiguous_strides = cached()(contiguous_strides)


@cached()
def is_dense(shape: Shape, strides: Shape) -> bool:
    return elements_are_distinct(shape, strides) and reach(shape, strides) == math.prod(shape)


@cached()
def suggests_row_major(form: Form) -> bool:
    return suggested_order(form.shape, form.strides) == row_major(len(form.shape))


def result_form(probe: Callable[..., Tensor], shape: Shape, *args: Hashable, **options: Hashable) -> Form:
    """The form of a result of this shape. ``probe`` is called with a small tensor in place of each form."""
    if tracer := TRACER.get():
        return tracer.result
    device = next(arg.device.type for arg in args if type(arg) is Form)
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    if (form := _result_form(probe, shape, args, tuple(options.items()), autocast)) is None:
        raise Unsure("torch refuses these arguments, or gives no floating-point result")
    return form


@cached(4096)
def _result_form(probe: Callable[..., Tensor], shape: Shape, args: Any, options: Any, autocast: object) -> Form | None:
    miniatures = tuple(_miniature(arg) if type(arg) is Form else arg for arg in args)
    if (small := _probed(probe, miniatures, options, autocast)) is None or len(small.shape) != len(shape):
        return None
    first = args[0]
    if type(first) is Form and first.shape == shape and small[:2] == miniatures[0][:2] and is_dense(*first[:2]):
        return first._replace(dtype=small.dtype, offset=0)  # It keeps even odd strides of unit dims.
    order = sorted(range(len(shape)), key=lambda dim: (small.strides[dim], small.shape[dim] > 1, -dim))
    return Form(torch.Size(shape), dense_strides(shape, order), small.dtype, small.device)


@cached()
def _probed(probe: Callable[..., Tensor], args: Any, options: Any, autocast: object) -> Form | None:
    with without_function_protocol(), torch.no_grad():
        tensors = [_allocated(arg) if type(arg) is Form else arg for arg in args]
        try:
            result = probe(*tensors, **dict(options))
        except (RuntimeError, ValueError, TypeError, IndexError):
            return None
        return Form(result.shape, result.stride(), result.dtype, result.device) if result.is_floating_point() else None


def blank(form: Form) -> Tensor:
    """A tensor whose elements nothing may read."""
    if tracer := TRACER.get():
        return tracer.call(torch.empty_strided, form[:2], {"dtype": form.dtype, "device": form.device})
    with without_function_protocol():
        return unbacked(*form[:4])


def _allocated(form: Form) -> Tensor:
    return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)


def _miniature(form: Form) -> Form:
    """It keeps which strides are equal, which follow one another with no gap, and which are zero."""
    shape, strides = form.shape, [0] * len(form.shape)
    covered = small = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (form.strides[dim], shape[dim] > 1)):
        if not (stride := form.strides[dim]):
            continue
        if shape[dim] <= 1:
            strides[dim] = small if stride == covered else 2 * small if stride > covered else small - 1
        else:
            strides[dim] = small if stride == covered else 2 * small
            covered, small = stride * shape[dim], 2 * strides[dim]
    return Form(torch.Size(min(size, 2) for size in shape), tuple(strides), form.dtype, form.device)


def convolution_form(input: Form, weight: Form, shape: Shape, options: tuple[Any, ...]) -> Form:
    """For ``torch.convolution(input, weight, None, *options)``, whose choice of a layout also depends on sizes."""
    return tracer.result if (tracer := TRACER.get()) else _convolution_form(input, weight, shape, options)


@cached()
def _convolution_form(input: Form, weight: Form, shape: Shape, options: tuple[Any, ...]) -> Form:
    if len(shape) == 3:  # torch makes it a 2-d one, of a contiguous input, which may keep odd strides of unit dims.
        if not same_layout(input.shape, input.strides, _contiguous_strides(input.shape)):
            input = input.contiguous(input.shape)
        input, weight = _as_one_row(input), _as_one_row(weight)
        stride, padding, dilation, transposed, extra, groups = options
        options = (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra), groups
    if suggests_row_major(input) and suggests_row_major(weight):
        return input.contiguous(shape)
    with without_function_protocol():
        tensors = (unbacked(form.shape, form.strides, input.dtype, input.device) for form in (input, weight))
        is_row_major = convolution_format(*tensors, *options) == torch.contiguous_format
    order = (row_major if is_row_major else channels_last)(len(shape))
    return Form(torch.Size(shape), dense_strides(shape, order), input.dtype, input.device)


def _as_one_row(form: Form) -> Form:
    (*sizes, length), (*steps, step) = form.shape, form.strides
    return form._replace(shape=torch.Size((*sizes, 1, length)), strides=(*steps, length * step, step))

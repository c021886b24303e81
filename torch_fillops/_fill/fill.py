"""``fill_``, ``zero_`` and ``full``."""

from collections.abc import Sequence
from dataclasses import replace
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat.autograd import advance_versions
from .._compat.tensors import empty_on, is_deterministic, stream_readers
from .._core.arguments import Number, Scalar, Value, as_ints, as_value, check_tensor
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.planning import planned
from .._core.routes import Arguments, Route
from .._core.storage import Device, check_aligned, check_storage, empty_unfilled
from .._core.values import check_value, number_pattern, stored_element, value_pattern
from .._library.declaration import Batching, Declaration, Linear, Role
from .._library.declare import declare
from .._library.dispatch import shortcut
from .._library.gradients import TensorMeta, value_gradient
from ..errors import ArgumentError
from ..geometry.fill import fill_layout, footprint
from ..geometry.integers import check_count, check_int64, contiguous_strides, guard_or_false, reach
from ..kernels.common.records import LINE_BYTES
from .fallback import fill_fallback

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.fill.view import fill_launch


def fill_(input: Tensor, value: Value) -> Tensor:
    """Set every element of ``input``, which may be any view, to ``value``. Returns ``input``.

    A number converts as in ``Tensor.fill_``, and raises on overflow. A tensor of one element converts as
    ``.to(input.dtype)``, is read on the device without a sync, and gets a gradient.

    >>> x = torch.arange(6)
    >>> _ = fill_(x[1::2], 9)
    >>> x
    tensor([0, 9, 2, 9, 4, 9])
    """
    if is_dynamo_compiling() or _fill_shortcut(input, value) is NotImplemented:
        check_tensor(input)
        value = as_value(value)
        (_FILL_TENSOR if isinstance(value, Tensor) else _FILL)(input, value)
    return input


def zero_(input: Tensor) -> Tensor:
    """Set every element of ``input`` to zero, NaN and infinities too. Returns ``input``.

    >>> zero_(torch.tensor([float("nan"), 1.0]))
    tensor([0., 0.])
    """
    if is_dynamo_compiling() or _zero_shortcut(input) is NotImplemented:
        check_tensor(input)
        _ZERO(input)
    return input


def full(
    size: Sequence[SupportsIndex],
    fill_value: Value,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Tensor:
    """A new contiguous tensor of shape ``size`` that holds ``fill_value``. Defaults are those of ``torch.full``.

    >>> full((2, 2), 1.5)
    tensor([[1.5000, 1.5000],
            [1.5000, 1.5000]])
    """
    shape = as_ints(size, "size")
    if not is_dynamo_compiling():
        result = _full_shortcut(shape, fill_value, dtype=dtype, device=device)
        if result is not NotImplemented:
            return result
    check_int64(shape, "size")
    value = as_value(fill_value, "fill_value")
    # `torch.set_default_device` acts on torch's own factories only, so ask one.
    device = torch.empty(0).device if device is None else torch.device(device)
    return (_FULL_TENSOR if isinstance(value, Tensor) else _FULL)(shape, value, dtype=dtype, device=device)


def fill_view(input: Tensor, value: Scalar = 0) -> None:
    """Fill one view, below autograd."""
    if not uses_kernels(input):
        fill_fallback(input, stored_element(value, input))
        return
    pattern, _keep_alive = value_pattern(value, input)
    address = input.data_ptr()
    start = address % LINE_BYTES
    launch, elements = _plan(input.shape, input.stride(), input.itemsize, start)
    if launch is not None:
        check_storage(input, elements)
        launch[input.get_device()](address - start, *pattern)


@planned
def _plan(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, start: int) -> tuple["Launch | None", int]:
    if 0 in shape:
        return None, 0
    check_aligned(start, itemsize)
    return fill_launch(fill_layout(footprint(shape, strides, itemsize), start)), reach(shape, strides)


def _fill_route(input: Tensor, value: Number | None = None) -> Route | None:
    start, dtype = input.data_ptr() % LINE_BYTES, input.dtype
    launch, _ = _plan(input.shape, input.stride(), input.itemsize, start)
    if launch is None:
        return None
    run, has_value, number = launch[input.get_device()], value is not None, 0 if value is None else value
    last = number, *number_pattern(number, dtype)[:2]

    def route(addresses: Sequence[int], args: Arguments) -> None:
        nonlocal last
        number, low, high = last
        if has_value and args[1] is not number:  # A constant in the caller's code is the same object each time.
            _, low, high = last = args[1], *number_pattern(args[1], dtype)[:2]
        run(addresses[0] - start, low, high, 0, 0)
        advance_versions((args[0],))

    return route


def fill_by_copies(tensors: Sequence[Tensor], values: Sequence[Scalar]) -> None:
    """The fills as ``copy_``, for the views and dtypes that the compiler cannot hand to our in-place operators."""
    for tensor, element in zip(tensors, elements_for_copies(tensors, values), strict=True):
        tensor.copy_(element.expand_as(tensor))


def elements_for_copies(tensors: Sequence[Tensor], values: Sequence[Scalar]) -> list[Tensor]:
    """Each value in the dtype of its tensor. It raises for a tensor that ``copy_`` cannot write to."""
    for tensor in tensors:
        if any(
            guard_or_false(stride == 0) and guard_or_false(n > 1)
            for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise NotImplementedError("a compiled fill of this expanded view is unsafe: fill what it expands")
    return [element_of(value, tensor) for tensor, value in zip(tensors, values, strict=True)]


def element_of(value: Scalar, like: Tensor) -> Tensor:
    """The value as a tensor with no dims."""
    return full((), value, dtype=like.dtype, device=like.device)


def _fill_by_copy(input: Tensor, value: Scalar = 0) -> None:
    fill_by_copies([input], [value])


def _fill_fake(input: Tensor, value: Scalar = 0) -> None:
    check_value(value, input)


def _full_fake(
    size: Sequence[int], value: Scalar, *, dtype: torch.dtype | None = None, device: Device = None
) -> Tensor:
    result = torch.empty(size, dtype=dtype or _inferred_dtype(value), device=device)
    check_value(value, result)
    return result


def _full(size: Sequence[int], value: Scalar, *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
    shape, dtype = tuple(size), dtype or _inferred_dtype(value)
    strides = _full_strides(shape, dtype)
    allocate = empty_unfilled if is_deterministic() else torch.empty_strided  # Half the host time of `torch.empty`.
    result = allocate(shape, strides, dtype=dtype, device=device)
    fill_view(result, value)
    return result


def _full_decomposed(
    size: Sequence[int], value: Scalar, *, dtype: torch.dtype | None = None, device: Device = None
) -> Tensor:
    dtype = dtype or _inferred_dtype(value)
    if not isinstance(value, Tensor):
        return torch.full(size, value, dtype=dtype, device=device)
    return value.reshape(()).to(device or "cpu", dtype).expand(size).clone(memory_format=torch.contiguous_format)


def _full_route(size: Sequence[int], value: Number, *, dtype: torch.dtype | None, device: Device) -> Route | None:
    """The default dtype, and the GPU that a device without an index means, may differ at each call."""
    if device is None:
        return None
    probe = torch.empty(0, device=device)
    shape, default, chosen = tuple(size), torch.get_default_dtype(), dtype or _inferred_dtype(value)
    strides = _full_strides(shape, chosen)
    if not uses_kernels(probe) or (launch := _plan(shape, strides, chosen.itemsize, 0)[0]) is None:
        return None
    index, is_current = probe.get_device(), probe.is_cuda and torch.device(device).index is None
    current = stream_readers()[0] if is_current else None

    def route(addresses: Sequence[int], args: Arguments) -> Tensor:
        if dtype is None and torch.get_default_dtype() is not default:
            return _full(shape, args[1], device=device)
        (low, high, _, _), on = number_pattern(args[1], chosen), current() if current else index
        result = empty_on(on, shape, strides, chosen)
        launch[on](result.data_ptr(), low, high, 0, 0)  # Every allocator aligns to a vector, which is all it needs.
        return result

    return route


def _full_strides(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, ...]:
    if any(size < 0 for size in shape):
        raise ArgumentError(f"size must not be negative, got {shape}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {type(dtype).__name__}")
    check_count(shape, "size")
    return contiguous_strides(shape)


def _inferred_dtype(value: Scalar) -> torch.dtype:
    """The default dtype for a value. As in ``torch.full``, only the kind of the value counts, and not its width."""
    dtype = value.dtype if isinstance(value, Tensor) else None
    if dtype == torch.bool or isinstance(value, (bool, torch.SymBool)):
        return torch.bool
    if isinstance(value, complex) or (dtype and dtype.is_complex):
        return torch.complex128 if torch.get_default_dtype() == torch.float64 else torch.complex64
    if isinstance(value, (float, torch.SymFloat)) or (dtype and dtype.is_floating_point):
        return torch.get_default_dtype()
    return torch.int64


def _fill_gradients(grad: Tensor, input: TensorMeta, value: object = 0) -> list[Tensor | None]:
    return [torch.zeros_like(grad) if input.requires_grad else None, *value_gradient(value, lambda: [grad])]


def _full_gradients(grad: Tensor, size: Sequence[int], value: TensorMeta, **options: object) -> list[Tensor | None]:
    return value_gradient(value, lambda: [grad])


_FILLS = Declaration(
    roles={"input": Role.WRITTEN, "value": Role.VALUE},
    kernel=fill_view,
    route=_fill_route,
    fake=_fill_fake,
    derivative=Linear(_fill_gradients, Batching(0)),
    by_copies=_fill_by_copy,
)
_FILL = declare("fill_(Tensor(a!) input, Scalar value) -> ()", _FILLS)
_FILL_TENSOR = declare("fill_.Tensor(Tensor(a!) input, Tensor value) -> ()", _FILLS)
_ZERO = declare("zero_(Tensor(a!) input) -> ()", replace(_FILLS, roles={"input": Role.WRITTEN}))
_fill_shortcut, _zero_shortcut = shortcut(_FILL), shortcut(_ZERO)

_FULLS = Declaration(
    roles={"fill_value": Role.VALUE},
    kernel=_full,
    route=_full_route,
    fake=_full_fake,
    decomposition=_full_decomposed,
    derivative=Linear(_full_gradients, batching=None),
)
_PLACE = "ScalarType? dtype=None, Device? device=None"
_FULL = declare(f"full(SymInt[] size, Scalar fill_value, *, {_PLACE}) -> Tensor", _FULLS)
_FULL_TENSOR = declare(f"full.Tensor(SymInt[] size, Tensor fill_value, *, {_PLACE}) -> Tensor", _FULLS)
_full_shortcut = shortcut(_FULL)

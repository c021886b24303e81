"""``fill_``, ``zero_`` and ``full``."""

import functools
from collections.abc import Callable, Sequence
from math import copysign
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._arguments import NUMBER_TYPES, Number, Value, as_ints, as_value, check_tensor
from ._backend import CACHE_SIZE, HAS_TRITON, is_ordinary, uses_kernels
from ._batching import Batching
from ._gradients import Like, value_gradient
from ._in_place import define_in_place
from ._library import check_writable, define
from ._storage import bits_view, check_aligned, check_storage
from ._values import check_value, number_pattern, stored_cell, value_pattern
from .errors import ArgumentError
from .geometry.fill import fill_layout, footprint
from .geometry.integers import contiguous_strides, reach, surely
from .kernels.internals import advance_versions, thread_is_plain
from .kernels.records import LINE_BYTES

if HAS_TRITON:
    from .kernels.fill import fill_launch
    from .kernels.launch import Launch


def fill_(input: Tensor, value: Value) -> Tensor:
    """Set every element of ``input``, which may be any view, to ``value``. Returns ``input``.

    A number converts as in ``Tensor.fill_``, and raises on overflow. A tensor of one element converts as
    ``.to(input.dtype)``, is read on the device without a sync, and gets a gradient.

    >>> x = torch.arange(6)
    >>> _ = fill_(x[1::2], 9)
    >>> x
    tensor([0, 9, 2, 9, 4, 9])
    """
    if thread_is_plain() and (type(value) is int or type(value) is float) and is_ordinary(input):
        # This is `fill_view`, flattened: at a few microseconds a call, each Python frame and cache shows.
        if input.is_inference():
            check_writable(input)
        address = input.data_ptr()
        start, zero_sign = address % LINE_BYTES, not value and copysign(1, value)
        run, low, high, cells, itemsize = _prepare(
            input.shape, input.stride(), input.dtype, start, input.get_device(), value, zero_sign
        )
        if (input.storage_offset() + cells) * itemsize > input.untyped_storage().nbytes():
            check_storage(input, cells)
        run(address - start, low, high, 0, 0)
        advance_versions((input,))
    else:
        check_tensor(input)
        value = as_value(value)
        (_FILL_TENSOR if isinstance(value, Tensor) else _FILL)(input, value)
    return input


def zero_(input: Tensor) -> Tensor:
    """Set every element of ``input`` to zero, NaN and infinities too. Returns ``input``.

    >>> zero_(torch.tensor([float("nan"), 1.0]))
    tensor([0., 0.])
    """
    if thread_is_plain():
        return fill_(input, 0)
    check_tensor(input)
    _ZERO(input)
    return input


def full(
    size: Sequence[SupportsIndex],
    fill_value: Value,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """A new contiguous tensor of shape ``size`` that holds ``fill_value``. Defaults are those of ``torch.full``.

    >>> full((2, 2), 1.5)
    tensor([[1.5000, 1.5000],
            [1.5000, 1.5000]])
    """
    shape = as_ints(size, "size")
    if thread_is_plain() and type(fill_value) in NUMBER_TYPES:
        return _full(shape, fill_value, dtype=dtype, device=device)
    value = as_value(fill_value, "fill_value")
    # `torch.set_default_device` acts on torch's own factories only, so ask one.
    device = torch.empty(0).device if device is None else torch.device(device)
    return (_FULL_TENSOR if isinstance(value, Tensor) else _FULL)(shape, value, dtype=dtype, device=device)


def fill_view(input: Tensor, value: Number | Tensor = 0) -> None:
    """The fill itself, below autograd."""
    if not uses_kernels(input):
        fill_with_torch(input, stored_cell(value, input))
        return
    pattern, _keep_alive = value_pattern(value, input)
    address = input.data_ptr()
    start = address % LINE_BYTES
    launch, cells = _plan(input.shape, input.stride(), input.itemsize, start)
    if launch is not None:
        check_storage(input, cells)
        launch[input.get_device()](address - start, *pattern)


def fill_with_torch(input: Tensor, cell: Tensor) -> None:
    """The plain PyTorch path, given the ``stored_cell``."""
    if input.numel() and not input.is_meta:
        check_storage(input, reach(input.shape, input.stride()))
        shape = [size if stride else 1 for size, stride in zip(input.shape, input.stride(), strict=True)]
        bits_view(input, shape, input.stride()).fill_(bits_view(cell, (), ()).clone())


@functools.lru_cache(CACHE_SIZE)
def _plan(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, start: int) -> tuple["Launch | None", int]:
    if 0 in shape:
        return None, 0
    check_aligned(start, itemsize)
    return fill_launch(fill_layout(footprint(shape, strides, itemsize), start)), reach(shape, strides)


@functools.lru_cache(CACHE_SIZE, typed=True)
def _prepare(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    start: int,
    device: int,
    value: float,
    zero_sign: float,
) -> tuple[Callable[..., None], int, int, int, int]:
    """All that a fill with a number needs. ``zero_sign`` is for the cache, to which 0.0 equals -0.0."""
    low, high, *_ = number_pattern(value, dtype)
    launch, cells = _plan(shape, strides, dtype.itemsize, start)
    return (lambda *leading: None) if launch is None else launch[device], low, high, cells, dtype.itemsize


def fill_by_copies(tensors: Sequence[Tensor], values: Sequence[Number | Tensor]) -> None:
    """The fills as ``copy_``, for the views and dtypes that the compiler cannot hand to our in-place operators."""
    for tensor, cell in zip(tensors, cells_for_copies(tensors, values), strict=True):
        tensor.copy_(cell)


def cells_for_copies(tensors: Sequence[Tensor], values: Sequence[Number | Tensor]) -> list[Tensor]:
    """Each value in the dtype of its tensor. It raises for a tensor that ``copy_`` cannot write to."""
    for tensor in tensors:
        if any(surely(stride == 0) and surely(n > 1) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise NotImplementedError("a compiled fill of this expanded view is unsafe: fill what it expands")
    return [full((), value, dtype=t.dtype, device=t.device) for t, value in zip(tensors, values, strict=True)]


def _fill_by_copy(input: Tensor, value: Number | Tensor = 0) -> None:
    fill_by_copies([input], [value])


def _fill_fake(input: Tensor, value: Number | Tensor = 0) -> None:
    check_value(value, input)


def _full_fake(size: Sequence[int], value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    result = torch.empty(size, dtype=dtype or _inferred_dtype(value), device=device)
    check_value(value, result)
    return result


def _full(size: Sequence[int], value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    shape, dtype = tuple(size), dtype or _inferred_dtype(value)
    strides, launch = _plan_full(shape, dtype)
    result = torch.empty_strided(shape, strides, dtype=dtype, device=device)  # Half the host time of `torch.empty`.
    if launch is not None and type(value) in NUMBER_TYPES and uses_kernels(result):
        launch[result.get_device()](result.data_ptr(), *number_pattern(value, dtype))
    else:
        fill_view(result, value)
    return result


@functools.lru_cache(CACHE_SIZE)
def _plan_full(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[tuple[int, ...], "Launch | None"]:
    """Every allocator aligns to a vector, which is all that the kernel needs of its base."""
    if any(size < 0 for size in shape):
        raise ArgumentError(f"size must not be negative, got {shape}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {type(dtype).__name__}")
    strides = contiguous_strides(shape)
    return strides, _plan(shape, strides, dtype.itemsize, 0)[0] if HAS_TRITON else None


def _inferred_dtype(value: Any) -> torch.dtype:
    """As in ``torch.full``, only the kind of the value counts."""
    dtype = value.dtype if isinstance(value, Tensor) else None
    if dtype == torch.bool or isinstance(value, (bool, torch.SymBool)):
        return torch.bool
    if isinstance(value, complex) or (dtype and dtype.is_complex):
        return torch.complex128 if torch.get_default_dtype() == torch.float64 else torch.complex64
    if isinstance(value, (float, torch.SymFloat)) or (dtype and dtype.is_floating_point):
        return torch.get_default_dtype()
    return torch.int64


def _fill_gradients(grad: Tensor, input: Like, value: Any = 0) -> list[Tensor | None]:
    return [torch.zeros_like(grad) if input.requires_grad else None, *value_gradient(value, lambda: [grad])]


def _full_gradients(grad: Tensor, size: Sequence[int], value: Like, **options: Any) -> list[Tensor | None]:
    return value_gradient(value, lambda: [grad])


_FILL, _FILL_TENSOR, _ZERO = (
    define_in_place(schema, fill_view, _fill_fake, _fill_gradients, Batching(0), _fill_by_copy)
    for schema in (
        "fill_(Tensor(a!) input, Scalar value) -> ()",
        "fill_.Tensor(Tensor(a!) input, Tensor value) -> ()",
        "zero_(Tensor(a!) input) -> ()",
    )
)
_FULL, _FULL_TENSOR = (
    define(schema, _full, _full_fake, _full_gradients, None)
    for schema in (
        "full(SymInt[] size, Scalar fill_value, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
        "full.Tensor(SymInt[] size, Tensor fill_value, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
    )
)

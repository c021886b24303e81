"""``_fused_add``, the private operator that ends a rewritten model's convolution: its bias, and a residual."""

import functools
from typing import Any

import torch
from torch import Tensor

from ._backend import CACHE_SIZE, HAS_TRITON, uses_kernels
from ._library import define_nonlinear
from ._norm_call import check_input, check_reaches, check_vector, describe, reaches_of, stored
from ._norm_forward import tiled
from ._norm_with_torch import along_channels, in_order
from ._storage import empty_on
from .errors import ArgumentError
from .geometry import norm_tiles as tiles
from .geometry import norm_views as views
from .geometry.integers import dense_strides, suggested_order, surely
from .geometry.norm import parse_matrices
from .geometry.norm_views import Stored
from .kernels.norm_records import Addition

if HAS_TRITON:
    from .kernels.add import add_kernel
    from .kernels.floats import STORED_AS


def _checked_dtype(input: Any, bias: Any, other: Any) -> torch.dtype:
    """Of the result. The bias does not count, since autocast would have cast it."""
    check_input(input)
    parse_matrices(input.shape, "batch", None, False)
    check_vector(bias, "bias", input.shape[1], "channel", input)
    if other is None:
        return input.dtype
    check_input(other)
    alike = len(other.shape) == len(input.shape) and other.device == input.device
    if not alike or any(surely(a != b) for a, b in zip(input.shape, other.shape, strict=True)):
        raise ArgumentError(
            f"other must have the shape and device of input, {tuple(input.shape)} on {input.device}, "
            f"got {tuple(other.shape)} on {other.device}"
        )
    return torch.promote_types(input.dtype, other.dtype)


def _add(input: Tensor, bias: Tensor, other: Tensor | None = None) -> Tensor:
    if not (uses_kernels(input) and input.numel()):
        return _composed(input, bias, other)
    (x, vector, y), key = describe(tensors := (input, bias, other))
    launch, like, reaches = _plan(key)
    check_reaches(tensors, reaches)
    result = empty_on(device := input.get_device(), like.shape, like.strides, like.dtype)
    launch[device](result.data_ptr(), x, y, vector)
    return result


@functools.lru_cache(CACHE_SIZE)
def _plan(key: tuple[Any, ...]) -> tuple[Any, Stored, tuple[tuple[int, int], ...]]:
    input, bias, other = tensors = stored(key)
    dtype, matrices = _checked_dtype(input, bias, other), parse_matrices(input.shape, "instance", None, False)
    result = Stored(input.shape, dense_strides(input.shape, suggested_order(*input[:2])), dtype, input.device)
    bits = views.norm_index_bits([*tensors, result], matrices)
    written = views.view_of(result, matrices, bits)
    x, y = (views.view_of(t, matrices, bits, lead=written.lead.value) if t else views.ABSENT for t in (input, other))
    sizes = matrices.size(matrices.samples), matrices.size(matrices.rows), input.shape[1]
    tile = tiles.write_tile([written, x, y][: 3 if other else 2], *sizes[1:])
    grid, programs = tiles.write_grid(written, tile, *sizes, bits)
    layout = Addition(grid, written, x, y, views.vector_of(bias, views.run_of(written, matrices)))
    sums = STORED_AS[torch.promote_types(dtype, torch.float32)]
    return tiled(add_kernel, programs, layout, bits, tile, DTYPE=sums), result, reaches_of(tensors)


def _composed(input: Tensor, bias: Tensor, other: Tensor | None = None) -> Tensor:
    _checked_dtype(input, bias, other)
    total = input + along_channels(bias, input)
    return in_order(total if other is None else total + other, suggested_order(input.shape, input.stride()))


def _fake(input: Tensor, bias: Tensor, other: Tensor | None = None) -> Tensor:
    strides = dense_strides(input.shape, suggested_order(input.shape, input.stride()))
    return input.new_empty_strided(input.shape, strides, dtype=_checked_dtype(input, bias, other))


fused_add = define_nonlinear(
    "_fused_add(Tensor input, Tensor bias, Tensor? other=None) -> Tensor", _add, _fake, _composed, None
)

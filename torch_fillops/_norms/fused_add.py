"""``_fused_add``, the private operator that ends a rewritten model's convolution: its bias, and a residual."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.tensors import allocator, empty_on
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.planning import planned
from .._core.routes import Arguments, Route
from .._core.storage import in_order
from .._library.declaration import Declaration, Nonlinear, Role
from .._library.declare import declare
from ..errors import ArgumentError
from ..geometry import norm_tiles as tiles
from ..geometry import norm_views as views
from ..geometry.integers import dense_strides, guard_or_false, suggested_order
from ..geometry.norm import parse_matrices
from ..geometry.norm_views import TensorLayout
from ..kernels.norm.records import Addition
from .call import Described, check_input, check_vector
from .fallback import along_channels
from .launches import tiled
from .layouts import Key, Reaches, check_reaches, describe, layouts_in, reaches_of

if HAS_TRITON:
    from ..kernels.common.floats import STORED_AS
    from ..kernels.common.launch import Launch
    from ..kernels.norm.add import bias_residual_add_kernel


def _checked_dtype(input: Described, bias: Described, other: Described | None) -> torch.dtype:
    """Check the call, and give the result's dtype. The bias does not count, since autocast would have cast it."""
    check_input(input)
    parse_matrices(input.shape, "batch", None, False)
    check_vector(bias, "bias", input.shape[1], "channel", input)
    if other is None:
        return input.dtype
    check_input(other)
    alike = len(other.shape) == len(input.shape) and other.device == input.device
    if not alike or any(guard_or_false(a != b) for a, b in zip(input.shape, other.shape, strict=True)):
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


def _route(input: Tensor, bias: Tensor, other: Tensor | None) -> Route | None:
    if not input.numel():
        return None
    launch, (shape, strides, dtype, _, _), _ = _plan(describe((input, bias, other))[1])
    run, allocate = launch[input.get_device()], allocator(input.get_device(), shape, strides, dtype)

    def route(addresses: Sequence[int], args: Arguments) -> Tensor:
        (x, vector, y, _), result = addresses, allocate()
        run(result.data_ptr(), x, y, vector)
        return result

    return route


@planned
def _plan(key: Key) -> "tuple[Launch, TensorLayout, Reaches]":
    input, bias, other = tensors = layouts_in(key)
    assert input is not None
    assert bias is not None
    dtype, matrices = _checked_dtype(input, bias, other), parse_matrices(input.shape, "instance", None, False)
    result = TensorLayout(
        input.shape, dense_strides(input.shape, suggested_order(input.shape, input.strides)), dtype, input.device
    )
    bits = views.norm_index_bits([*tensors, result], matrices)
    written = views.view_of(result, matrices, bits)
    x, y = (
        views.view_of(t, matrices, bits, inner_dim=written.inner_dim.value) if t else views.ABSENT
        for t in (input, other)
    )
    sizes = matrices.size(matrices.samples), matrices.size(matrices.rows), input.shape[1]
    tile = tiles.write_tile([written, x, y][: 3 if other else 2], *sizes[1:])
    grid, programs = tiles.write_grid(written, tile, *sizes, bits)
    layout = Addition(grid, written, x, y, views.vector_of(bias, views.run_of(written, matrices)))
    sums = STORED_AS[torch.promote_types(dtype, torch.float32)]
    return tiled(bias_residual_add_kernel, programs, layout, bits, tile, DTYPE=sums), result, reaches_of(tensors)


def _composed(input: Tensor, bias: Tensor, other: Tensor | None = None) -> Tensor:
    _checked_dtype(input, bias, other)
    total = input + along_channels(bias, input)
    return in_order(total if other is None else total + other, suggested_order(input.shape, input.stride()))


def _fake(input: Tensor, bias: Tensor, other: Tensor | None = None) -> Tensor:
    strides = dense_strides(input.shape, suggested_order(input.shape, input.stride()))
    return input.new_empty_strided(input.shape, strides, dtype=_checked_dtype(input, bias, other))


fused_add = declare(
    "_fused_add(Tensor input, Tensor bias, Tensor? other=None) -> Tensor",
    Declaration(
        roles=dict.fromkeys(("input", "bias", "other"), Role.DATA),
        kernel=_add,
        route=_route,
        fake=_fake,
        derivative=Nonlinear(_composed),
    ),
)

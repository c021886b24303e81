"""Build the result of a ``Mapping``: the one pass behind pads and reshapes."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from .._compat.tensors import allocator
from .._core.arguments import Scalar
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import cached
from .._core.planning import planned
from .._core.routes import Arguments, Route
from .._core.storage import check_aligned, check_storage, check_storages, empty_like, resolve_like
from .._core.values import number_pattern, stored_element, value_pattern
from .._fill.fill import fill_view
from ..geometry.dims import Mapping
from ..geometry.gather import gather_layout, is_dense, strided_layout
from ..geometry.integers import alignment
from ..kernels.common.records import VECTOR_BYTES
from ..kernels.pad.records import GatherLayout, SeamLayout
from .fallback import gather_fallback

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.pad.gather import gather_launch
    from ..kernels.pad.gather_rows import gather_rows_launch
    from ..kernels.pad.gather_strided import gather_strided_launch
    from ..kernels.pad.transpose import transpose_launch

Recipe = tuple[Callable[..., Mapping], tuple[Hashable, ...]]
"""A function that checks a call and gives its mapping, and its arguments."""


class GatherPlan(NamedTuple):
    """The fields of a ``Mapping``, with offsets in bytes. There is no launch if it reads nothing."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    reach: int
    prefix_offset: int
    prefix_reach: int
    launch: "Launch | None"


def gather(input: Tensor, recipe: Recipe, value: Scalar = 0, prefix: Tensor | None = None) -> Tensor:
    """A new tensor with the elements of ``input`` where the mapping points, and ``value`` where it points nowhere.

    A ``prefix`` and the input must have been through ``stored_alike``.
    """
    if not uses_kernels(input):
        mapping = _mapping(*recipe)
        result = empty_like(input, mapping.shape, mapping.strides)
        if not mapping.reads_nothing:
            gather_fallback(result, input, prefix, mapping, stored_element(value, input))
            return resolve_like(result, input)
    else:
        plan = plan_for(input, recipe, prefix)
        result = empty_like(input, plan.shape, plan.strides)
        if plan.launch is not None:
            _launch(plan, result, input, value, prefix)
            return resolve_like(result, input)
    fill_view(result, value)
    return result


def gather_into(out: Tensor, input: Tensor, recipe: Recipe, value: Scalar, prefix: Tensor | None) -> None:
    """``gather`` on the kernels, into the view that the mapping describes. All three hold their bits alike."""
    plan = plan_for(input, recipe, prefix, out)
    if plan.launch is None:
        fill_view(out, value)
    else:
        check_storages(out)
        _launch(plan, out, input, value, prefix)


def _launch(plan: GatherPlan, result: Tensor, input: Tensor, value: Scalar, prefix: Tensor | None) -> None:
    assert plan.launch is not None
    (pattern, _keep_alive), prefix_address = value_pattern(value, input), 0
    check_storage(input, plan.reach)
    if prefix is not None:
        check_storage(prefix, plan.prefix_reach)
        prefix_address = prefix.data_ptr() + plan.prefix_offset
    plan.launch[input.get_device()](result.data_ptr(), input.data_ptr() + plan.offset, prefix_address, *pattern)


def gather_route(
    input: Tensor,
    recipe: Recipe,
    value_at: int | None = None,
    prefix: Tensor | None = None,
    prefix_at: int = -1,
    out: Tensor | None = None,
) -> Route | None:
    """The route of an operator whose first argument is the input, and whose last is any ``out``.

    Without a place for a value, that is 0.
    """
    shape, strides, offset, _, prefix_offset, _, launch = plan_for(input, recipe, prefix, out)
    if launch is None:
        return None
    device, dtype, prefix_at = input.get_device(), input.dtype, -1 if prefix is None else prefix_at
    run, allocate = launch[device], allocator(device, shape, strides, dtype) if out is None else None

    def route(addresses: Sequence[int], args: Arguments) -> Tensor:
        low, high, _, _ = (0, 0, 0, 0) if value_at is None else number_pattern(args[value_at], dtype)
        result = allocate() if allocate else args[-1]
        run(result.data_ptr(), addresses[0] + offset, addresses[prefix_at] + prefix_offset, low, high, 0, 0)
        return result

    return route


def plan_gather(mapping: Mapping, itemsize: int, *starts: int, out_start: int | None = None) -> GatherPlan:
    """The input and any prefix begin ``starts`` bytes into a vector, and any ``out`` begins ``out_start``."""
    offsets, launch = (mapping.offset * itemsize, mapping.prefix_offset * itemsize), None
    if not mapping.reads_nothing:
        starts = tuple((start + offset) % VECTOR_BYTES for start, offset in zip(starts, offsets, strict=False))
        check_aligned(alignment(VECTOR_BYTES, *starts, out_start or 0), itemsize)
        if out_start is not None and (out_start or not is_dense(mapping.dims)):
            launch = gather_strided_launch(strided_layout(mapping.dims, itemsize, out_start, *starts))
        elif isinstance(layout := gather_layout(mapping.dims, itemsize, *starts), SeamLayout):
            launch = gather_rows_launch(layout)
        else:
            launch = gather_launch(layout) if isinstance(layout, GatherLayout) else transpose_launch(layout)
    return GatherPlan(
        mapping.shape, mapping.strides, offsets[0], mapping.reach, offsets[1], mapping.prefix_reach, launch
    )


def plan_for(input: Tensor, recipe: Recipe, prefix: Tensor | None, out: Tensor | None = None) -> GatherPlan:
    of_prefix = () if prefix is None else (prefix.data_ptr() % VECTOR_BYTES,)
    out_start = None if out is None else out.data_ptr() % VECTOR_BYTES
    return _plan(*recipe, input.itemsize, out_start, input.data_ptr() % VECTOR_BYTES, *of_prefix)


@planned
def _plan(
    mapping_of: Callable[..., Mapping], args: tuple[Hashable, ...], itemsize: int, out_start: int | None, *starts: int
) -> GatherPlan:
    return plan_gather(mapping_of(*args), itemsize, *starts, out_start=out_start)


@cached()
def _mapping(mapping_of: Callable[..., Mapping], args: tuple[Hashable, ...]) -> Mapping:
    return mapping_of(*args)

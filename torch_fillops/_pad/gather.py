"""Build the result of a ``Mapping``: the one pass behind pads and reshapes."""

import math

from torch import Tensor

from .._compat.tensors import empty_on
from .._core.arguments import Number, Scalar
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import cached
from .._core.storage import check_aligned, check_storage, empty_like, resolve_like
from .._core.values import number_pattern, stored_element, value_pattern
from .._fill.fill import fill_view
from ..geometry.dims import Mapping
from ..geometry.gather import gather_layout
from ..kernels.common.records import VECTOR_BYTES, Pattern
from ..kernels.pad.records import GatherLayout, SeamLayout
from .fallback import gather_fallback

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.pad.gather import gather_launch
    from ..kernels.pad.gather_rows import gather_rows_launch
    from ..kernels.pad.transpose import transpose_launch

_ZERO = Pattern(0, 0)


def gather(input: Tensor, mapping: Mapping, value: Scalar = 0, prefix: Tensor | None = None) -> Tensor:
    """A new tensor with the elements of ``input`` where ``mapping`` points, and ``value`` where it points nowhere.

    A ``prefix`` and the input must have been through ``stored_alike``.
    """
    result = empty_like(input, mapping.shape, mapping.strides)
    if mapping.reads_nothing:
        fill_view(result, value)
        return result
    if uses_kernels(input):
        pattern, _keep_alive = value_pattern(value, input)
        _launch(result, input, prefix, mapping, pattern)
    else:
        gather_fallback(result, input, prefix, mapping, stored_element(value, input))
    return resolve_like(result, input)


def gather_ordinary(input: Tensor, mapping: Mapping, value: Number | None, prefix: Tensor | None = None) -> Tensor:
    """``gather`` in less host time, for tensors that are ordinary and a value that is a number or None."""
    if mapping.reads_nothing:
        return gather(input, mapping, 0 if value is None else value)
    result = empty_on(input.get_device(), mapping.shape, mapping.strides, input.dtype)
    _launch(result, input, prefix, mapping, _ZERO if value is None else number_pattern(value, input.dtype))
    return result


def _launch(result: Tensor, input: Tensor, prefix: Tensor | None, mapping: Mapping, pattern: Pattern) -> None:
    check_storage(input, mapping.reach)
    itemsize = input.itemsize
    address = input.data_ptr() + mapping.offset * itemsize
    if prefix is None:
        launch, prefix_address = _plan(mapping, itemsize, address % VECTOR_BYTES), 0
    else:
        check_storage(prefix, mapping.prefix_reach)
        prefix_address = prefix.data_ptr() + mapping.prefix_offset * itemsize
        launch = _plan(mapping, itemsize, address % VECTOR_BYTES, prefix_address % VECTOR_BYTES)
    launch[input.get_device()](result.data_ptr(), address, prefix_address, *pattern)


@cached()
def _plan(mapping: Mapping, itemsize: int, *starts: int) -> "Launch":
    check_aligned(math.gcd(*starts), itemsize)
    layout = gather_layout(mapping.dims, itemsize, *starts)
    if isinstance(layout, SeamLayout):
        return gather_rows_launch(layout)
    return gather_launch(layout) if isinstance(layout, GatherLayout) else transpose_launch(layout)

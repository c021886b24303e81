"""Where the norm kernels find each sample, row and column of a tensor, and which neighbours make a vector."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..kernels.common.records import DTYPE_CODES, VECTOR_BYTES, Axis, Constant, Rule, Step
from ..kernels.norm.records import Affine, Epilogue, Groups, Origins, Statistics, Vector, View
from .dims import Dim, grain, merge
from .integers import alignment, dot, fast_divmod, index_bits, reach
from .modes import CIRCULAR, CONSTANT, UNPADDED
from .norm import Matrices
from .norm_tiles import LEAST_SPAN
from .pad import Border, padded_dims, split_at
from .symbols import largest

ABSENT = View(Constant(0))
NO_EPILOGUE = Epilogue(ABSENT, ABSENT, ABSENT, None, None, Constant(0))

_WIDE_GROUP_BYTES = 128


class TensorLayout(NamedTuple):
    """All that a launch depends on of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    start: int = 0
    """The bytes from an aligned address to its first element."""

    @property
    def reach(self) -> int:
        return reach(self.shape, self.strides)


def norm_index_bits(
    tensors: Sequence[TensorLayout | None],
    matrices: Matrices,
    borders: Sequence[Border] = (),
    prefix: TensorLayout | None = None,
) -> int:
    """The first of ``tensors`` is the input."""
    input, *_ = present = [tensor for tensor in tensors if tensor is not None]
    most = largest(*(n for tensor in present for n in (math.prod(tensor.shape), tensor.reach, *tensor.strides)))
    if prefix is not None:  # Both sources count elements from the prefix's first.
        most += prefix.shape[2] * input.strides[2]
    # A period is up to twice a dim, and a circular dim merges with those inside it.
    is_circular = any(border.mode is CIRCULAR for border in borders)
    longest = most if is_circular else largest(*(size for tensor in present for size in tensor.shape))
    widths = sum(abs(lower) + abs(upper) for lower, upper, _ in borders)
    # With one or two rows, the three planes of partial sums outgrow the input.
    return index_bits(most, 4 * longest + widths, 3 * matrices.size(matrices.samples) * matrices.shape[1])


def view_of(
    tensor: TensorLayout, matrices: Matrices, bits: int, borders: Sequence[Border] = (), *, inner_dim: int = 0
) -> View:
    """The tensor, or what padding it gives. ``inner_dim`` decides where its strides do not."""
    firsts, dims = _dims(tensor.shape, tensor.strides, borders)
    return _view(tensor, dims, dot(firsts, tensor.strides), matrices, bits, inner_dim)


def epilogue_of(
    result: TensorLayout,
    input: TensorLayout,
    prefix: TensorLayout | None,
    matrices: Matrices,
    borders: Sequence[Border],
    bits: int,
) -> Epilogue:
    written, before = view_of(result, matrices, bits), 0 if prefix is None else prefix.shape[2]
    source, joined = source_view(input, prefix, matrices, borders, bits, written.inner_dim.value), ABSENT
    if prefix is not None:
        firsts, dims = _joined_dims(input.shape, prefix.strides, borders, before)
        joined = _view(prefix, dims, dot(firsts, prefix.strides), matrices, bits, written.inner_dim.value)
    bordered = prefix is not None or any(mode is CONSTANT and max(widths) > 0 for *widths, mode in borders)
    period = prefix_rows = None
    # Where the prefix is read element by element, it pays to skip the tiles that have none of it.
    if prefix and joined.vector_size.value == 1 and 2 in matrices.rows and borders[2].mode.rule is not Rule.PERIODIC:
        frame = math.prod(result.shape[3:])
        period, prefix_rows = fast_divmod(result.shape[2] * frame, bits), max(before + borders[2].lower, 0) * frame
    return Epilogue(written, source, joined, period, prefix_rows, Constant(int(bordered)))


def source_view(
    tensor: TensorLayout,
    prefix: TensorLayout | None,
    matrices: Matrices,
    borders: Sequence[Border],
    bits: int,
    inner_dim: int,
) -> View:
    """What a result shows of a tensor that is padded, after any prefix."""
    before = None if prefix is None else prefix.shape[2]
    firsts, dims = _joined_dims(tensor.shape, tensor.strides, borders, before)
    start = dot(firsts, tensor.strides) - (before * tensor.strides[2] if before else 0)
    return _view(tensor, dims, start, matrices, bits, inner_dim)


def origins_of(matrices: Matrices, borders: Sequence[Border], before: int | None, bits: int) -> Origins:
    """``before`` is the size of any prefix."""
    numbers = [0] * len(matrices.shape)
    for place, dim in enumerate(matrices.samples):
        numbers[dim] = matrices.size(matrices.samples[:place])
    first_sample = -before * numbers[2] if before else 0
    firsts, dims = _joined_dims(matrices.shape, [numbers[0], 1, *numbers[2:]], borders, before)
    samples, channels = (_axes(merge(dims[dim] for dim in some), bits) for some in (matrices.samples, [1]))
    return Origins(first_sample + dot(firsts, numbers), samples, firsts[1], channels)


def as_reduced(input: TensorLayout, matrices: Matrices, by_channel: bool = False) -> tuple[TensorLayout, Matrices]:
    """The same statistics in the form that is best to reduce. Rows follow the order of memory.

    A reduction needs no weights, so the members of a group can be rows: the norm reshape, as a view. They stay columns
    only where each row has a few of them side by side, or the caller needs partial sums ``by_channel``.
    """
    shape, strides, rows = input.shape, input.strides, matrices.rows
    group_step, member_step = matrices.steps
    side_by_side = member_step * strides[1] == 1 and matrices.members * input.dtype.itemsize < _WIDE_GROUP_BYTES
    if not (by_channel or (side_by_side and matrices.groups > 1 and matrices.size(rows) >= LEAST_SPAN)):
        shape = (shape[0], matrices.groups, *shape[2:], matrices.members)
        strides = (strides[0], strides[1] * group_step, *strides[2:], strides[1] * member_step)
        rows, matrices = (*rows, len(shape) - 1), matrices._replace(shape=shape, members=1, strided=False)
    rows = tuple(sorted(rows, key=lambda dim: strides[dim] or math.inf))
    return input._replace(shape=shape, strides=strides), matrices._replace(rows=rows)


def with_vector_size(record: Any, vector_size: int, across: int) -> Any:
    """The record with every vector cut to ``vector_size``, and those that run across columns also to ``across``."""
    if isinstance(record, Vector) or (isinstance(record, View) and record is not ABSENT):
        most = min(vector_size, across) if isinstance(record, Vector) or record.inner_dim.value else vector_size
        return record._replace(vector_size=Constant(min(record.vector_size.value, most)))
    if hasattr(record, "_fields") and record is not ABSENT:
        return record._make(with_vector_size(field, vector_size, across) for field in record)
    return record


def groups_of(matrices: Matrices) -> Groups:
    return Groups(matrices.groups, matrices.members, *matrices.steps)


def vector_of(tensor: TensorLayout | None, run: int = 1) -> Vector:
    """The kernel reads aligned runs of ``run`` entries in order, or of any power of two that divides it."""
    if tensor is None:
        return Vector(Constant(0), Constant(1), None)
    itemsize, (stride,) = tensor.dtype.itemsize, tensor.strides
    vector_size = alignment(VECTOR_BYTES // itemsize, run, tensor.start // itemsize) if stride == 1 else 1
    return Vector(Constant(DTYPE_CODES[tensor.dtype]), Constant(vector_size), stride)


def affine_of(weight: TensorLayout | None, bias: TensorLayout | None, run: int = 1) -> Affine:
    return Affine(vector_of(weight, run), vector_of(bias, run))


def statistics_of(
    vectors: Sequence[TensorLayout | None], is_variance: bool, matrices: Matrices, bits: int, run: int = 1
) -> Statistics:
    """``vectors`` are the mean, the spread and the shift. ``run`` counts channels."""
    group, member = Step(fast_divmod(matrices.groups, bits), 1), Step(fast_divmod(matrices.members, bits), 0)
    mean, spread, shift = (vector_of(vector, run if matrices.members == 1 else 1) for vector in vectors)
    group_of = (group, member) if matrices.strided else (member, group)
    return Statistics(mean, spread, shift, matrices.groups, group_of, Constant(int(is_variance)))


def run_of(view: View, matrices: Matrices) -> int:
    """The channels that a thread takes side by side, if no pad moves them."""
    return alignment(view.vector_size.value, matrices.shape[1]) if view.inner_dim.value else 1


def _dims(shape: Sequence[int], strides: Sequence[int], borders: Sequence[Border]) -> tuple[list[int], list[Dim]]:
    """Each view numbers its own elements, so there are no targets to keep dims from merging."""
    return padded_dims(shape, strides, [0] * len(shape), borders or [Border(0, 0, UNPADDED)] * len(shape))


def _joined_dims(
    shape: Sequence[int], strides: Sequence[int], borders: Sequence[Border], before: int | None
) -> tuple[list[int], list[Dim]]:
    if before is None:
        return _dims(shape, strides, borders)
    firsts, dims = _dims([*shape[:2], before + shape[2], *shape[3:]], strides, borders)
    dims[2] = split_at(dims[2], before - firsts[2])
    return firsts, dims


def _view(tensor: TensorLayout, dims: Sequence[Dim], start: int, matrices: Matrices, bits: int, inner_dim: int) -> View:
    samples, rows, columns = (merge(dims[dim] for dim in some) for some in (matrices.samples, matrices.rows, [1]))
    down, across = (dim.stride if dim.stride and dim.extent > 1 else math.inf for dim in (rows[0], columns[0]))
    inner_dim = inner_dim if down == across else int(across < down)
    inner, *others = (*columns, *rows) if inner_dim else (*rows, *columns)
    itemsize, adjacent = tensor.dtype.itemsize, grain([inner._replace(target=1), *others, *samples])
    vector_size = alignment(VECTOR_BYTES // itemsize, adjacent, tensor.start // itemsize + start)
    axes = (_axes([_aligned(dim, vector_size) for dim in some], bits) for some in (samples, rows, columns))
    return View(Constant(DTYPE_CODES[tensor.dtype]), Constant(inner_dim), Constant(vector_size), start, *axes)


def _aligned(dim: Dim, vector_size: int) -> Dim:
    """The stride of a dim of one element moves only masked positions, whose addresses the hints must hold for too."""
    return dim._replace(stride=dim.stride - dim.stride % vector_size) if dim.extent <= 1 else dim


def _axes(dims: Sequence[Dim], bits: int) -> tuple[Axis, ...]:
    """``locate`` never divides by the size of the last, and each argument costs host time."""
    *inner, last = (dim.axis(bits) for dim in dims)
    return (*inner, last._replace(size=None))  # type: ignore[arg-type]

"""Where the norm kernels find each sample, row and column of a tensor, and which neighbours make a vector."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..kernels.common.records import DTYPE_CODES, VECTOR_BYTES, Axis, Constant, Rule, Step
from ..kernels.norm.records import Epilogue, Groups, Origins, Spread, Statistics, Vector, View
from .dims import Dim, grain, merge
from .integers import alignment, dot, fast_divmod, index_bits, reach
from .modes import CIRCULAR, CONSTANT, UNPADDED
from .norm import Matrices
from .norm_tiles import LEAST_SPAN
from .pad import Border, padded_dims, split_at
from .symbols import largest

ABSENT = View(Constant(0))
NO_EPILOGUE = Epilogue(ABSENT, ABSENT, None, None, Constant(0))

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
    others: int = 0,
) -> int:
    """``others`` is a bound on any other index that the kernels compute."""
    present = [tensor for tensor in tensors if tensor is not None]
    most = largest(*(n for tensor in present for n in (math.prod(tensor.shape), tensor.reach, *tensor.strides)))
    if prefix is not None:  # All sources count elements from the prefix's first.
        most += prefix.shape[2] * largest(0, *(tensor.strides[2] for tensor in present if len(tensor.shape) > 2))
    # A period is up to twice a dim, and a circular dim merges with those inside it.
    is_circular = any(border.mode is CIRCULAR for border in borders)
    longest = most if is_circular else largest(*(size for tensor in present for size in tensor.shape))
    widths = sum(abs(lower) + abs(upper) for lower, upper, _ in borders)
    # With one or two rows, the three planes of partial sums outgrow the input.
    return index_bits(most, 4 * longest + widths, 3 * matrices.size(matrices.samples + matrices.columns), others)


def view_of(
    tensor: TensorLayout, matrices: Matrices, bits: int, borders: Sequence[Border] = (), *, inner_dim: int = 0
) -> View:
    """The tensor, or what padding it gives. ``inner_dim`` decides where its strides do not."""
    firsts, dims = joined_dims(tensor.shape, tensor.strides, borders, None)
    return view_along(tensor, dims, dot(firsts, tensor.strides), matrices, bits, inner_dim)


def is_all_border(input: TensorLayout, borders: Sequence[Border], prefix: TensorLayout | None) -> bool:
    """Whether a crop leaves nothing, which no view can describe."""
    if all(lower >= 0 and upper >= 0 for lower, upper, _ in borders):
        return False
    _, dims = joined_dims(input.shape, input.strides, borders, prefix.shape[2] if prefix else None)
    return any(dim.extent == 0 for dim in dims)


def epilogue_of(
    result: View, prefix: TensorLayout | None, matrices: Matrices, borders: Sequence[Border], bits: int
) -> Epilogue:
    bordered = prefix is not None or any(mode is CONSTANT and max(widths) > 0 for *widths, mode in borders)
    if prefix is None:
        return Epilogue(result, ABSENT, None, None, Constant(int(bordered)))
    before, period, prefix_rows = prefix.shape[2], None, None
    firsts, dims = joined_dims(matrices.shape, prefix.strides, borders, before)
    joined = view_along(prefix, dims, dot(firsts, prefix.strides), matrices, bits, result.inner_dim.value)
    # Where the prefix is read element by element, it pays to skip the tiles that have none of it.
    if before and joined.vector_size.value == 1 and 2 in matrices.rows and borders[2].mode.rule is not Rule.PERIODIC:
        frame = math.prod(dim.size for dim in dims[3:])
        period, prefix_rows = fast_divmod(dims[2].size * frame, bits), max(before + borders[2].lower, 0) * frame
    return Epilogue(result, joined, period, prefix_rows, Constant(1))


def origins_of(matrices: Matrices, borders: Sequence[Border], before: int | None, bits: int) -> Origins:
    """``before`` is the size of any prefix."""
    numbers = [0] * len(matrices.shape)
    for some in (matrices.samples, matrices.columns):
        for place, dim in enumerate(some):
            numbers[dim] = matrices.size(some[:place])
    firsts, dims = joined_dims(matrices.shape, numbers, borders, before)
    first_sample = sum(firsts[dim] * numbers[dim] for dim in matrices.samples) - (before * numbers[2] if before else 0)
    samples, columns = (_axes(merge(dims[d] for d in some), bits) for some in (matrices.samples, matrices.columns))
    return Origins(first_sample, samples, firsts[1] * numbers[1], columns)


def as_reduced(input: TensorLayout, matrices: Matrices, by_channel: bool = False) -> tuple[TensorLayout, Matrices]:
    """The same statistics in the form that is best to reduce. Rows follow the order of memory.

    A reduction needs no weights, so the members of a group can be rows: the norm reshape, as a view. They stay columns
    only where each row has a few of them side by side, or the caller needs partial sums ``by_channel``.
    """
    shape, strides, rows = input.shape, input.strides, matrices.rows
    group_step, member_step = matrices.steps
    side_by_side = member_step * strides[1] == 1 and matrices.members * input.dtype.itemsize < _WIDE_GROUP_BYTES
    if not (
        by_channel or matrices.planes or (side_by_side and matrices.groups > 1 and matrices.size(rows) >= LEAST_SPAN)
    ):
        shape = (shape[0], matrices.groups, *shape[2:], matrices.members)
        strides = (strides[0], strides[1] * group_step, *strides[2:], strides[1] * member_step)
        rows, matrices = (*rows, len(shape) - 1), matrices._replace(shape=shape, members=1, strided=False)
    rows = tuple(sorted(rows, key=lambda dim: strides[dim] or math.inf))
    return input._replace(shape=shape, strides=strides), matrices._replace(rows=rows)


def with_vector_size(record: Any, down: int, across: int) -> Any:
    """The record with its runs and vectors of rows cut to ``down``, and its other vectors to ``across``."""
    if isinstance(record, Vector):
        return record._replace(vector_size=Constant(min(record.vector_size.value, across)))
    if isinstance(record, View) and record is not ABSENT:
        vector_size = min(record.vector_size.value, across if record.inner_dim.value else down)
        return record._replace(vector_size=Constant(vector_size), run=Constant(min(record.run.value, down)))
    if hasattr(record, "_fields") and record is not ABSENT:
        return record._make(with_vector_size(field, down, across) for field in record)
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


def statistics_of(
    vectors: Sequence[TensorLayout | None], kind: Spread, matrices: Matrices, bits: int, run: int = 1
) -> Statistics:
    """``vectors`` are the mean, the spread and the offset. ``run`` counts channels."""
    group, member = Step(fast_divmod(matrices.groups, bits), 1), Step(fast_divmod(matrices.width, bits), 0)
    mean, spread, offset = (vector_of(vector, run if matrices.width == 1 else 1) for vector in vectors)
    group_of = (group, member) if matrices.strided else (member, group)
    flags = Constant(int(kind is not Spread.INV_STD)), Constant(int(kind is Spread.VARIANCE_OR_ONE))
    return Statistics(mean, spread, offset, 0 if matrices.shared else matrices.groups, group_of, *flags)


def run_of(view: View, matrices: Matrices) -> int:
    """The channels that a thread takes side by side, if no pad moves them."""
    return alignment(view.vector_size.value, matrices.shape[1]) if view.inner_dim.value else 1


def joined_dims(
    shape: Sequence[int], strides: Sequence[int], borders: Sequence[Border], before: int | None
) -> tuple[list[int], list[Dim]]:
    """``padded_dims`` after a prefix of ``before`` elements, if there is one.

    Each view numbers its own elements, so there are no targets to keep dims from merging.
    """
    joined = shape if before is None else [*shape[:2], before + shape[2], *shape[3:]]
    firsts, dims = padded_dims(joined, strides, [0] * len(shape), borders or [Border(0, 0, UNPADDED)] * len(shape))
    if before is not None:
        dims[2] = split_at(dims[2], before - firsts[2])
    return firsts, dims


def view_along(
    tensor: TensorLayout, dims: Sequence[Dim], start: int, matrices: Matrices, bits: int, inner_dim: int
) -> View:
    """The view that reads a tensor along these dims, from ``start`` elements after its first."""
    samples, rows, columns = (
        merge(dims[d] for d in some) for some in (matrices.samples, matrices.rows, matrices.columns)
    )
    down, across = (dim.stride if dim.stride and dim.extent > 1 else math.inf for dim in (rows[0], columns[0]))
    inner_dim = inner_dim if down == across else int(across < down)
    inner, *others = (*columns, *rows) if inner_dim else (*rows, *columns)
    itemsize, adjacent = tensor.dtype.itemsize, grain([inner._replace(target=1), *others, *samples])
    vector_size = alignment(VECTOR_BYTES // itemsize, adjacent, tensor.start // itemsize + start)
    run = 1 if inner_dim else alignment(VECTOR_BYTES // itemsize, grain([inner._replace(target=1)]))
    axes = (_axes([_aligned(dim, vector_size) for dim in some], bits) for some in (samples, rows, columns))
    return View(
        Constant(DTYPE_CODES[tensor.dtype]), Constant(inner_dim), Constant(vector_size), Constant(run), start, *axes
    )


def _aligned(dim: Dim, vector_size: int) -> Dim:
    """The stride of a dim of one element moves only masked positions, whose addresses the hints must hold for too."""
    return dim._replace(stride=dim.stride - dim.stride % vector_size) if dim.extent <= 1 else dim


def _axes(dims: Sequence[Dim], bits: int) -> tuple[Axis, ...]:
    """``locate`` never divides by the size of the last, and each argument costs host time."""
    *inner, last = (dim.axis(bits) for dim in dims)
    return (*inner, last._replace(size=None))  # type: ignore[arg-type]

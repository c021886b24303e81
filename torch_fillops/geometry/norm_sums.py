"""Which numbers make up each sum of a norm: partial sums, windows of rows, and the terms under a pad."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.common.records import Constant, Rule, Step
from ..kernels.norm.backward_records import Reread, Side, Windows
from ..kernels.norm.records import Terms, View
from .dims import Dim
from .integers import alignment, fast_divmod, merged
from .norm import Matrices
from .norm_views import TensorLayout, joined_dims
from .pad import Border
from .pad_backward import read_once
from .symbols import gcd, largest

NO_WINDOWS = Windows((), (), None, Constant(1))

_MOST_WINDOW = 256
"""A thread sums a window alone, so larger ones would leave the GPU too few threads."""
_MOST_FOLDED = 8
_MOST_REREADS = 8
"""Along one dim. All the elements of a tile wait for the one that has most."""
_EAGER_ROWS = 4096

Dims = Sequence[tuple[int, int]]
"""Sizes and strides, innermost first."""


class Plane(NamedTuple):
    """Partial sums as a tensor of the input's rank, and the ``others`` of its dims, which every total adds up."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    others: tuple[tuple[int, int], ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape) * math.prod(size for size, _ in self.others)


def column_plane(matrices: Matrices, chunks: int, *, chunks_first: bool = True) -> Plane:
    """One of ``[samples, columns, chunks]``, or else of ``[samples, chunks, columns]``."""
    shape, strides, columns = [1] * len(matrices.shape), [0] * len(matrices.shape), matrices.size(matrices.columns)
    for place, dim in enumerate(matrices.samples):
        shape[dim], strides[dim] = matrices.shape[dim], matrices.size(matrices.samples[:place]) * columns * chunks
    inner = matrices.size(matrices.planes) * chunks
    shape[1], strides[1] = matrices.shape[1], inner if chunks_first else 1
    return Plane(tuple(shape), tuple(strides), ((inner, 1) if chunks_first else (chunks, columns),))


def operand_terms(plane: Plane, shape: Sequence[int], order: Sequence[int], bits: int) -> Terms:
    """The terms of a gradient that has this shape, and whose dims lie in this order."""
    times = [many // few for many, few in zip(plane.shape, shape, strict=True)]
    kept = [(shape[dim], plane.strides[dim] * times[dim]) for dim in order]
    summed = [*plane.others, *((times[dim], plane.strides[dim]) for dim in order)]
    return _terms(merged(kept), merged(summed), plane.size, bits)


def statistic_terms(matrices: Matrices, chunks: int, bits: int) -> Terms:
    """Each statistic adds its columns in every chunk. The chunks are the first of its steps."""
    (samples, _, columns), (group_step, member_step) = matrices.sizes, matrices.steps
    kept, summed = [(matrices.groups, group_step * chunks)], [(chunks, 1), (matrices.width, member_step * chunks)]
    (summed if matrices.shared else kept).append((samples, columns * chunks))
    return _terms(kept, summed, samples * columns * chunks, bits)


def statistic_of_term(matrices: Matrices, chunks: int, bits: int) -> tuple[Step, ...]:
    """From the offset of a partial sum to its statistic."""
    group, member = (matrices.groups, 1), (matrices.width, 0)
    samples = (matrices.size(matrices.samples), 0 if matrices.shared else matrices.groups)
    return _steps([(chunks, 0), *((group, member) if matrices.strided else (member, group)), samples], bits)


def windows_of(
    modulation: Sequence[TensorLayout], matrices: Matrices, inner_dim: int, bits: int
) -> tuple[Windows, tuple[int, ...]]:
    """Windows in which all these tensors are constant, and the shape that has one element for each window."""
    shape, firsts, steps, folded, room = list(matrices.shape), [], [], 1, _MOST_WINDOW
    for place, dim in enumerate(matrices.rows):
        times = gcd(*(shape[dim] // tensor.shape[dim] for tensor in modulation))
        stride = matrices.size(matrices.rows[:place])
        if place == 0 and inner_dim == 0:  # Neighbouring threads must read neighbouring rows.
            folded, times = alignment(_MOST_FOLDED, times), 1
            room //= folded
        elif times > room:
            times = gcd(times, 1 << (room.bit_length() - 1))
        firsts.append((shape[dim] // times, stride * times))
        steps.append((times, stride))
        shape[dim], room = shape[dim] // (folded if place == 0 and inner_dim == 0 else times), room // times
    length = math.prod(size for size, _ in steps)
    if length * folded == 1:
        return NO_WINDOWS, matrices.shape
    windows = Windows(_steps(merged(firsts) or [(1, 0)], bits), _steps(merged(steps), bits), length, Constant(folded))
    return windows, tuple(shape)


def reads_in_place(shape: Sequence[int], borders: Sequence[Border], before: int) -> bool:
    """Whether the kernels can sum the gradient under this pad themselves. ``before`` is the size of any prefix."""
    if any(lower < 0 or upper < 0 for lower, upper, _ in borders):
        return False
    dims = joined_dims(shape, [0] * len(shape), borders, before or None)[1]
    rereading = (dim for dim in dims if dim.mode.rereads)
    return not dims[1].mode.rereads and all(max(dim.lower, dim.upper) <= _widest_border(dim) for dim in rereading)


def rereads_of(
    grad: TensorLayout, own: View, matrices: Matrices, borders: Sequence[Border], before: int, bits: int
) -> tuple[View, tuple[Reread, ...]]:
    """The view of each element's ``own`` term, fit to read the others too, and the dims along which there are any."""
    dims, rereads = joined_dims(matrices.shape, grad.strides, borders, before or None)[1], []
    vector_size, run = own.vector_size.value, own.run.value
    for some in (matrices.rows, matrices.samples):
        for place, d in enumerate(some):
            dim, inner, of_samples = dims[d], matrices.size(some[:place]), some is matrices.samples
            if not dim.mode.rereads:
                continue
            vector_size = alignment(vector_size, dim.stride, 0 if of_samples or own.inner_dim.value else inner)
            run = run if of_samples else alignment(run, inner if place else matrices.shape[d])
            skipped = before if d == 2 else 0
            once, (low, high) = read_once(dim), _sides(dim, skipped)
            reread = Reread(
                inner=fast_divmod(inner, bits) if place else (),
                size=fast_divmod(matrices.shape[d], bits),
                stride=dim.stride,
                low=low,
                high=high,
                once_start=once.start - skipped,
                once_stop=once.stop - skipped,
                most=1 + largest(low.terms, high.skipped + high.terms),
                reach=Constant(0 if place or of_samples or run == 1 else _reach(dim)),
                mirrors=Constant(int(dim.mode.mirrors)),
                of_samples=Constant(int(of_samples)),
            )
            rereads.append(reread)
    return own._replace(vector_size=Constant(vector_size), run=Constant(run)), tuple(rereads)


def is_eager(rereads: Sequence[Reread]) -> bool:
    """Whether the borders of the first dim come so often among the rows that most tiles reach one."""
    first = next(iter(rereads), None)
    return first is not None and not (first.of_samples.value or first.inner) and first.size.value <= _EAGER_ROWS


def _widest_border(dim: Dim) -> int:
    """A wider one has too many terms for an element, or repeats its pattern."""
    if dim.mode.rule is Rule.CLAMP:
        return _MOST_REREADS
    return dim.extent - (dim.mode.mirrors and not dim.mode.repeats_edge)


def _reach(dim: Dim) -> int:
    """The elements at each end of a dim that the border next to it reads, if those are very few. Otherwise 0."""
    if dim.split is not None:
        return 0
    return 1 if dim.mode.rule is Rule.CLAMP else 2 if dim.mode.mirrors and max(dim.lower, dim.upper) == 1 else 0


def _sides(dim: Dim, before: int) -> tuple[Side, Side]:
    """The lower and the upper border. The elements are the input's, which follow ``before`` of a prefix."""
    lower, upper, last, edge = dim.lower, dim.upper, dim.extent - 1, int(dim.mode.repeats_edge)
    if dim.mode.rule is Rule.CLAMP:
        low, high = Side(0, 1, 0, lower, -1), Side(last, 1, 0, upper, 1)
    elif dim.mode.mirrors:
        low = Side(1 - edge, lower, 0, 1, -edge - 2 * before)
        high = Side(last - upper + edge, upper, 0, 1, 2 * (last - before) + edge)
    else:
        low, high = Side(dim.extent - lower, lower, 0, 1, -dim.extent), Side(0, upper, 0, 1, dim.extent)
    # Terms of both borders can have the same numbers, unless an element has some in each.
    meet = low.first < high.first + high.width and high.first < low.first + low.width
    return low._replace(first=low.first - before), high._replace(first=high.first - before, skipped=low.terms * meet)


def _terms(kept: Dims, summed: Dims, plane: int, bits: int) -> Terms:
    totals, length = (math.prod(size for size, _ in dims) for dims in (kept, summed))
    return Terms(totals, length, plane, _steps(kept, bits), _steps(summed, bits), Constant(len(kept)))


def _steps(dims: Dims, bits: int) -> tuple[Step, ...]:
    return tuple(Step(fast_divmod(size, bits), stride) for size, stride in dims)

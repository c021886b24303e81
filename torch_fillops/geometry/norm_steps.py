"""How the kernels read the operands of the fused steps, and which arrangement of the activations suits those."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..kernels.common.records import VECTOR_BYTES, Constant, Rule
from ..kernels.norm.records import Steps, View
from . import norm_tiles
from .dims import Dim
from .integers import alignment, contiguous_strides
from .norm import Matrices
from .norm_views import ABSENT, TensorLayout, joined_dims, view_along
from .pad import Border
from .symbols import gcd

NO_STEPS = Steps(ABSENT, ABSENT, ABSENT, ABSENT, ABSENT, ABSENT, ABSENT, ABSENT, has_offset=Constant(0))


class StepLayouts(NamedTuple):
    """The tensors of ``Steps``. All have the rank of the input, and sizes that divide its own."""

    input: TensorLayout
    weight: TensorLayout | None = None
    bias: TensorLayout | None = None
    input_bias: TensorLayout | None = None
    scale: TensorLayout | None = None
    shift: TensorLayout | None = None
    act_arg: TensorLayout | None = None
    residual: TensorLayout | None = None

    @classmethod
    def of(cls, tensors: Sequence[TensorLayout | None]) -> "StepLayouts":
        """From the operands of a call, which begin with these."""
        input, *others = tensors[: len(cls._fields)]
        assert input is not None
        return cls(input, *(tensor and at_rank(tensor, len(input.shape)) for tensor in others))

    def vary_along(self, dims: Sequence[int]) -> bool:
        """Whether any operand that could be a line differs along these dims."""
        return any(varies(tensor, dims) for tensor in self[1:-1])

    def modulation(self, matrices: Matrices) -> tuple[TensorLayout | None, TensorLayout | None]:
        """The scale and the shift, each if it is no line."""
        if varies(self.scale, matrices.rows):
            return self.scale, self.shift
        return None, self.shift if varies(self.shift, matrices.rows) else None


def shape_at_rank(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """That of an operand, with the unit dims that line it up with the input."""
    return (*(shape if len(shape) > 1 else (1, *shape)), *[1] * rank)[:rank]


def varies(tensor: TensorLayout | None, dims: Iterable[int]) -> bool:
    return tensor is not None and any(tensor.shape[dim] > 1 for dim in dims)


def arranged(matrices: Matrices, layouts: StepLayouts, *, is_padded: bool) -> Matrices:
    """The best of the three ways to see a batch norm, or a call without a norm. Other norms have only one.

    The batch is usually among the rows. Short planes that allow no vectors count as columns, which makes the input
    look channels-last. The batch gives the samples where such planes are long, or where a line differs between them.
    """
    if matrices.samples:
        return matrices
    input, field = layouts.input, matrices.rows[:-1]
    plane, dense = matrices.size(field), contiguous_strides(input.shape)
    in_one_piece = plane > 1 and all(input.strides[dim] == dense[dim] or input.shape[dim] == 1 for dim in field)
    is_odd = in_one_piece and not norm_tiles.is_small(matrices) and (is_padded or plane * input.dtype.itemsize % 8 != 0)
    is_plain = not (is_padded or layouts.vary_along([0, *field])) and input.strides[1] == plane
    if is_odd and is_plain and norm_tiles.takes_planes_as_columns(input.shape[0], plane):
        return matrices._replace(rows=(0,), planes=field)
    if layouts.vary_along([0]) or (is_odd and plane >= norm_tiles.LEAST_CUT_ROWS):
        return matrices._replace(samples=(0,), rows=field, shared=True)
    return matrices


def as_positions(matrices: Matrices, layouts: StepLayouts) -> Matrices:
    """A channel norm's own kernels take its samples as rows. The batch stays apart only where a line needs that."""
    *field, batch = matrices.samples
    if layouts.vary_along([batch]):
        return matrices._replace(samples=(batch,), rows=tuple(field))
    return matrices._replace(samples=(), rows=matrices.samples)


def steps_of(
    layouts: StepLayouts,
    matrices: Matrices,
    bits: int,
    inner_dim: int,
    run: int,
    has_statistics: bool,
    borders: Sequence[Border] = (),
    before: int | None = None,
) -> Steps:
    """What a result shows of each operand, after a prefix of ``before`` elements. A thread takes ``run`` columns."""
    scale, shift = layouts.modulation(matrices)

    def tile(tensor: TensorLayout | None) -> View:
        return _tile_view(tensor, matrices, borders, before, bits, inner_dim) if tensor else ABSENT

    def line(tensor: TensorLayout | None) -> View:
        return line_view(tensor, matrices, bits, run, borders, before)

    steps = Steps(
        input=tile(layouts.input),
        weight=line(layouts.weight),
        bias=line(layouts.bias),
        input_bias=line(layouts.input_bias),
        scale=tile(scale) if scale else line(layouts.scale),
        shift=tile(shift) if shift else line(layouts.shift),
        act_arg=line(layouts.act_arg),
        residual=tile(layouts.residual),
        has_offset=Constant(int(has_statistics or bool(layouts.bias or (layouts.shift and not shift)))),
    )
    varying = [view for view in (steps.scale, steps.shift) if view.rows]
    repeats = alignment(8, *map(_repeats, varying)) if varying and not inner_dim else 1
    return steps._replace(alike=Constant(int(bool(scale) and steps.scale == steps.shift)), repeats=Constant(repeats))


def line_view(
    tensor: TensorLayout | None,
    matrices: Matrices,
    bits: int,
    run: int = 1,
    borders: Sequence[Border] = (),
    before: int | None = None,
) -> View:
    if tensor is None:
        return ABSENT
    # A prefix must not move it along a dim of one element, as it does a tile of the input's shape.
    strides = tuple(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    tensor = tensor._replace(strides=strides)
    dims, start = _enlarged_dims(tensor, matrices, borders, before)
    view = view_along(tensor, dims, start, matrices._replace(rows=()), bits, inner_dim=1)
    samples = view.samples if varies(tensor, matrices.samples) else ()
    return view._replace(vector_size=Constant(alignment(view.vector_size.value, run)), samples=samples, rows=())


def realigned(view: View, tensor: TensorLayout | None, leader: TensorLayout, matrices: Matrices) -> View:
    """The view, for chunks that are cut at aligned addresses of ``leader``.

    It has vectors if its own addresses are then aligned too. Give no ``tensor`` for a view that a pad has moved.
    """
    if not view.rows:
        return view
    vector_size, (rows, *outer) = 1, view.rows
    if tensor and tensor.shape == leader.shape and not outer and rows.stride == 1 and rows.rule is Rule.KEEP:
        sizes = tensor.dtype.itemsize, leader.dtype.itemsize
        apart = (tensor.strides[d] - leader.strides[d] for d in (1, *matrices.samples) if tensor.shape[d] > 1)
        vector_size = alignment(VECTOR_BYTES // max(sizes), tensor.start // sizes[0] - leader.start // sizes[1], *apart)
    return view._replace(vector_size=Constant(vector_size), run=Constant(1))


def realigned_steps(steps: Steps, layouts: StepLayouts | None, leader: TensorLayout, matrices: Matrices) -> Steps:
    tensors = layouts or [None] * len(StepLayouts._fields)
    views = (realigned(view, tensor, leader, matrices) for view, tensor in zip(steps, tensors, strict=False))  # type: ignore[arg-type]
    cut = Steps._make((*views, steps.has_offset, Constant(0), Constant(1)))
    return cut._replace(alike=Constant(int(steps.alike.value and cut.scale == cut.shift)))


def tile_views(steps: Steps) -> list[View]:
    """The views that are read tile by tile, the input's first. A modulation that is read once for many rows is none."""
    modulation = (steps.scale, steps.shift) if steps.repeats.value < 4 else ()
    return [view for view in (steps.input, steps.residual, *modulation) if view.rows]


def at_rank(tensor: TensorLayout, rank: int) -> TensorLayout:
    strides = tensor.strides if len(tensor.strides) > 1 else (0, *tensor.strides)
    return tensor._replace(shape=shape_at_rank(tensor.shape, rank), strides=(*strides, *[0] * rank)[:rank])


def _repeats(view: View) -> int:
    """The aligned runs of rows in which a view reads one element. It is 0 if all rows do."""
    axis = view.rows[0]
    if axis.rule is not Rule.KEEP or axis.split is not None:
        return 1
    size = axis.size.value if len(view.rows) > 1 else 0
    return gcd(size, axis.repeat.times.value, axis.repeat.skipped) if axis.repeat else 1 if axis.stride else size


def _tile_view(
    tensor: TensorLayout, matrices: Matrices, borders: Sequence[Border], before: int | None, bits: int, inner_dim: int
) -> View:
    dims, start = _enlarged_dims(tensor, matrices, borders, before)
    view = view_along(tensor, dims, start, matrices, bits, inner_dim)
    inner = (view.columns if inner_dim else view.rows)[0]
    if view.inner_dim.value != inner_dim and tensor.shape != matrices.shape and not inner.stride:
        # Threads that lie along the dim in which it is constant all read one element, which needs no transpose.
        return view._replace(inner_dim=Constant(inner_dim), vector_size=Constant(1), run=Constant(1))
    return view


def _enlarged_dims(
    tensor: TensorLayout, matrices: Matrices, borders: Sequence[Border], before: int | None
) -> tuple[list[Dim], int]:
    """The dims of a tensor that is enlarged to the input's shape and then padded, and where they start in it."""
    (firsts, dims), start = joined_dims(matrices.shape, tensor.strides, borders, before), 0
    for d, (dim, few, many) in enumerate(zip(dims, tensor.shape, matrices.shape, strict=True)):
        skipped = firsts[d] - before if d == 2 and before else firsts[d]
        if few == many:
            start += skipped * dim.stride
        elif few == 1:
            dims[d] = Dim(dim.size, 0, dim.size, 0)
        elif dim.size == 1 and dim.split is None and dim.mode.rule is Rule.KEEP:  # `merge` drops it.
            start += skipped // (many // few) * dim.stride
        else:
            dims[d] = dim._replace(upsampling=(many // few, skipped))
    return dims, start

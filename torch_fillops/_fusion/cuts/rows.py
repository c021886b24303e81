"""Some rows of a pending value, as the same steps on rows of its inputs. Nothing is computed here."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.cache import cached
from ...geometry.rows import Placed, overlap
from ...kernels.common.records import ceil_div
from ..values.base import Computed, Shape, Value
from ..values.chains import Chain
from ..values.formulas import Formula
from ..values.gathers import Compact, Gather, gathered, narrowed
from ..values.joins import Concatenation, Edge, Padded, padded
from .convolved import Convolved

Dims = Sequence[int | None]
"""For each input of a value, the dim along which it is cut. None stands for an input that is read whole."""

_placed = cached()(Placed.of)


class Pieces(Value):
    """Those rows of a tensor that this rank has been given. Each input holds the rows from one of the ``starts`` on."""

    __slots__ = ("dim", "starts")

    def __init__(self, shape: Shape, dtype: torch.dtype, dim: int) -> None:
        super().__init__(shape, dtype, ())
        self.dim, self.starts = dim, tuple[int, ...]()

    def hold(self, starts: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self.starts, self.inputs, self.tag = tuple(starts), tuple(map(Computed, tensors)), None


class Read(NamedTuple):
    source: Value
    dim: int
    rows: range


def input_dims(value: Value, dim: int) -> Dims | None:
    """None unless the value's rows along ``dim`` can be computed apart. The answer is the same for any rows."""
    kind = _KINDS.get(type(value)) if value.tensor is None and value.shape[dim] > 1 else None
    return kind and kind[0](value, dim)


def cut(value: Value, dim: int, rows: range) -> tuple[Value, list[Read]]:
    """These rows of the value, and what they read of the values that cannot be cut."""
    cutter = _Cutter()
    return cutter.rows(value, dim, rows), cutter.reads


class _Cutter:
    def __init__(self) -> None:
        self.reads: list[Read] = []
        self._made: dict[Read, Value] = {}

    def rows(self, value: Any, dim: int | None, rows: range) -> Value:
        if dim is None:
            return value
        if (found := self._made.get(read := Read(value, dim, rows))) is None:
            if (dims := input_dims(value, dim)) is None:
                self.reads.append(read)
            found = self._made[read] = _KINDS[type(value)][1](self, value, dims, dim, rows) if dims else _viewed(*read)
        return found


def _viewed(value: Value, dim: int, rows: range) -> Value:
    if type(value) is Pieces and dim == value.dim:
        for start, piece in zip(value.starts, value.inputs, strict=True):
            if start <= rows.start and rows.stop <= start + piece.shape[dim]:
                return narrowed(piece, dim, rows.start - start, len(rows))
    return narrowed(value, dim, rows.start, len(rows))


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return torch.Size(_replaced(shape, dim, size))


def _replaced(items: tuple[Any, ...], at: int, item: Any) -> tuple[Any, ...]:
    return *items[:at], item, *items[at + 1 :]


def _chain_dims(chain: Chain, dim: int) -> Dims | None:
    def of(operand: Value | None) -> int | None:
        own = 0 if operand and len(operand.shape) == 1 and dim == 1 else dim
        return own if operand and own < len(operand.shape) and operand.shape[own] > 1 else None

    norm = chain.options.norm
    if dim == 0 or (norm and dim == 1) or (norm == "frame" and dim == 2):
        return None
    return [*map(of, chain.inputs._replace(mean=None))]


def _chain_rows(cutter: _Cutter, chain: Chain, dims: Dims, dim: int, rows: range) -> Value:
    """The kernels upsample a scale or a shift by whole repeats. So rows that have a part of one take a pass apart."""
    assert not chain.is_unmeasured
    size, operands = chain.shape[dim], [*zip(chain.inputs, dims, strict=True)]
    repeats = [1 if own is None else size // operand.shape[own] for operand, own in operands]  # type: ignore[union-attr]
    for count in repeats:
        first, end = ceil_div(rows.start, count) * count, rows.stop // count * count
        if edge := next((at for at in (first, end) if rows.start < at < rows.stop), None):
            halves = range(rows.start, edge), range(edge, rows.stop)
            return Concatenation([cutter.rows(chain, dim, half) for half in halves], dim)
    inputs = (
        cutter.rows(operand, own, range(rows.start // count, ceil_div(rows.stop, count)))
        for (operand, own), count in zip(operands, repeats, strict=True)
    )
    return chain.rebuilt(inputs, resized(chain.shape, dim, len(rows)))


def _gather_dims(gather: Gather, dim: int) -> Dims | None:
    placed = _placed(gather.map, shape) if (shape := gather.inputs[0].shape) else None
    return None if placed is None or (along := placed.source_dim(dim)) is None else [along]


def _gather_rows(cutter: _Cutter, gather: Gather, dims: Dims, dim: int, rows: range) -> Value:
    """Where it picks a part of a pending source along other dims too, such as some frames, only that is computed."""
    source, along = gather.inputs[0], dims[0]
    box, index_map, skipped = _placed(gather.map, source.shape).picked(dim, rows)  # type: ignore[union-attr]
    source = cutter.rows(source, along, box[along])  # type: ignore[index]
    for other, wanted in enumerate(box):
        if len(wanted) < source.shape[other]:
            is_cut = other > 1 and type(source) is not Gather and input_dims(source, other)
            source = (cutter.rows if is_cut else _viewed)(source, other, wanted)
    return narrowed(gathered(source, index_map), dim, skipped, len(rows))


def _joined_rows(cutter: _Cutter, parts: Sequence[Value], dim: int, rows: range) -> list[Value]:
    """What some rows of a concatenation have of each of its parts, without those that they miss."""
    found, start = [], 0
    for part in parts:
        if own := overlap(range(rows.start - start, rows.stop - start), range(part.shape[dim])):
            found.append(cutter.rows(part, dim, own))
        start += part.shape[dim]
    return found


def _concatenated(parts: Sequence[Value], dim: int) -> Value:
    return parts[0] if len(parts) == 1 else Concatenation(parts, dim)


def _concatenation_rows(cutter: _Cutter, value: Concatenation, dims: Dims, dim: int, rows: range) -> Value:
    if dim == value.dim:
        return _concatenated(_joined_rows(cutter, value.inputs, dim, rows), dim)
    return Concatenation([cutter.rows(part, dim, rows) for part in value.inputs], value.dim)


def _padded_rows(cutter: _Cutter, pad: Padded, dims: Dims, dim: int, rows: range) -> Value:
    """Rows that meet an edge get all of its border, and enough rows of the source for a reflection."""
    (source, prefix), (lower, upper, mode) = pad.inputs, pad.edges[dim]
    parts, size = [prefix, source] if prefix and dim == 2 else [source], pad.shape[dim] - lower - upper
    first, end = rows.start - lower, rows.stop - lower

    def with_edge(inner: range, edge: Edge) -> Value:
        *before, own = _joined_rows(cutter, parts, dim, inner)
        before += [cutter.rows(prefix, dim, inner)] if prefix and dim != 2 else []
        return padded(own, _replaced(pad.edges, dim, edge), pad.fill, *before)

    if mode == "circular":
        turns = (overlap(range(first + shift, end + shift), range(size)) for shift in (size, 0, -size))
        return _concatenated([with_edge(turn, Edge()) for turn in turns if turn], dim)
    edge = Edge(lower * (first < 0), upper * (end > size), mode)
    least = min(size, 1 + max(edge[:2]) * (mode == "reflect"))
    inner = range(max(min(first, size - least), 0), min(max(end, least), size))
    return narrowed(with_edge(inner, edge or Edge()), dim, first - inner.start + edge.lower, len(rows))


def _formula_dims(formula: Formula, dim: int) -> Dims | None:
    """Its operands broadcast, except for those after the first of a step that mixes the last dim."""
    name, from_end = formula.term[0], dim - len(formula.shape)
    if (name == "of rows" and from_end == -1) or (name == "attention" and from_end != -2):
        return None
    whole = (1, 2) if name in ("of rows", "attention") else ()
    return [
        len(value.shape) + from_end
        if at not in whole and len(value.shape) >= -from_end and value.shape[from_end] > 1
        else None
        for at, value in enumerate(formula.operands)
    ]


def _formula_rows(cutter: _Cutter, formula: Formula, dims: Dims, dim: int, rows: range) -> Value:
    inputs = map(functools.partial(cutter.rows, rows=rows), formula.inputs, dims)
    return formula.rebuilt(inputs, resized(formula.shape, dim, len(rows)))


def _convolved_rows(cutter: _Cutter, value: Convolved, dims: Dims, dim: int, rows: range) -> Value:
    read, padding, skipped = (conv := value.convolution).reading(dim, rows)
    conv = conv.of_rows(cutter.rows(conv.input, dim, read), dim, padding)
    return narrowed(Convolved(conv, value.inputs[1]), dim, skipped, len(rows))


def _same_dim(value: Value, dim: int) -> Dims:
    return [part and dim for part in value.inputs]


_KINDS: dict[type, tuple[Callable[..., Dims | None], Callable[..., Value]]] = {
    Chain: (_chain_dims, _chain_rows),
    Compact: (_same_dim, lambda cutter, value, dims, dim, rows: cutter.rows(value.inputs[0], dim, rows)),
    Concatenation: (_same_dim, _concatenation_rows),
    Convolved: (lambda value, dim: (dim, None) if dim > 1 else None, _convolved_rows),
    Formula: (_formula_dims, _formula_rows),
    Gather: (_gather_dims, _gather_rows),
    Padded: (lambda pad, dim: _same_dim(pad, dim) if dim > 1 else None, _padded_rows),
}
"""For each kind of value, the dims of its inputs, and its rows."""

"""Values that are larger than their sources: pads and concatenations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.cache import cached
from ..._pad.pad import pad
from ...geometry.index_maps import concatenated
from ...geometry.integers import contiguous_strides, dense_strides, dot
from ..symbolic import expected
from ..traced import TRACER, Traced, may_write_parts, outermost_first
from ..views import view_of
from .base import (
    Shape,
    Strides,
    Value,
    as_wished,
    channels_last_strides,
    count_pass,
    empty,
    pending,
    read_optional,
    same,
    wish_for,
)
from .chains import Chain, converted
from .gathers import Gather, as_gather, gathered, narrowed, repeated, repeats_of, same_elements, unrepeated


class Edge(NamedTuple):
    """The pad of one dim."""

    lower: int = 0
    upper: int = 0
    mode: str = "constant"

    def __bool__(self) -> bool:
        return bool(self.lower or self.upper)


class Padded(Value):
    """A pad of its source, after any prefix along dim 2. A pending chain writes it in its own pass."""

    __slots__ = ("edges", "fill")
    is_linear = True

    def __init__(self, source: Value, prefix: Value | None, edges: tuple[Edge, ...], fill: float = 0.0) -> None:
        shape = [size + edge.lower + edge.upper for size, edge in zip(source.shape, edges, strict=True)]
        if prefix:
            shape[2] += prefix.shape[2]
        super().__init__(torch.Size(shape), source.dtype, (source, prefix))
        self.edges, self.fill = edges, fill

    @property
    def fills_zeros(self) -> bool:
        return self.fill == 0 and math.copysign(1, self.fill) > 0

    @property
    def holds_more(self) -> bool:
        prefix = pending(self.inputs[1], Gather) if self.inputs else None
        return prefix is not None and not prefix.covers_source

    def with_edges(self, edges: Sequence[Edge]) -> Value:
        source, prefix = self.inputs
        return padded(source, tuple(edges), self.fill, prefix)

    def prepare(self) -> None:
        """A pending source is computed in the pad's own pass."""
        for part in filter(None, self.inputs):
            part.prepare()

    def cast(self, dtype: torch.dtype) -> Value | None:
        source, prefix = self.inputs
        inner = source.cast(dtype) if source.tensor is None and self.fills_zeros else None
        return inner and Padded(inner, prefix and converted(prefix, dtype), self.edges)

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        (source, prefix), (widths, modes) = self.inputs, _arguments(self.edges)
        if self._only_adds_frames and may_write_parts():
            return self._in_parts(strides, out)
        rows = pending(source, Concatenation)
        if rows and rows.dim == len(self.shape) - 2 == 3 and not (prefix or self.edges[3]) and may_write_parts():
            # A strip of a video may be a few chains, each of which can write its own part of the pad.
            whole = Concatenation([padded(part, self.edges, self.fill) for part in rows.inputs], rows.dim)
            whole.memory = self.memory
            return whole.compute(strides, out)
        before = read_optional(prefix)
        if (chain := pending(source, Chain)) and self.fills_zeros:
            result = chain.run(self.shape, strides, out, pad=widths, pad_mode=modes, prefix=before)
            starts = [edge.lower for edge in self.edges]
            starts[2] += prefix.shape[2] if prefix else 0
            chain.keep(_inside(result, starts, chain.shape), self.memory)
            return result
        tensor = source.read()
        strides = strides or (wish_for(tensor, self.shape) if out is None else None)
        if strides and may_write_parts():
            out = empty(tensor, self.shape, strides, self.dtype)
        elif type(tensor) is Traced:
            tensor = as_wished(tensor, strides)
        count_pass("pad")
        return pad(tensor, widths, modes, None if self.fills_zeros else self.fill, prefix=before, out=out)

    @property
    def _only_adds_frames(self) -> bool:
        edge = self.edges[2]
        return (
            len(self.shape) == 5
            and edge.mode == "constant"
            and self.fills_zeros
            and sum(map(bool, self.edges)) == bool(edge)
        )

    def _in_parts(self, strides: Strides | None, out: Tensor | None) -> Tensor:
        """Whole frames are long runs of memory. Plain copies write them faster than a gather, with no new kernel."""
        (source, prefix), (start, upper, _) = self.inputs, self.edges[2]
        self.prepare()
        out = _allocated(self, strides or channels_last_strides(self.shape)) if out is None else out
        count_pass("cat")
        for first, count in ((0, start), (self.shape[2] - upper, upper)):
            if count:
                out.narrow(2, first, count).zero_()
        for part in filter(None, (prefix, source)):
            part.write(out.narrow(2, start, part.shape[2]), self.memory)
            start += part.shape[2]
        return out


def _inside(whole: Tensor, starts: list[int], shape: Shape) -> Tensor:
    if type(whole) is Traced:
        return whole[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))]
    return view_of(whole, shape, whole.stride(), dot(starts, whole.stride()))


def _allocated(value: Value, strides: Strides) -> Tensor:
    like: Any = value.leaves()[0].tensor
    return empty(like, value.shape, strides, value.dtype)


@cached()
def _arguments(edges: tuple[Edge, ...]) -> tuple[tuple[int, ...], str]:
    """The widths and the modes, as ``pad`` takes them."""
    edges = edges[next((dim for dim, edge in enumerate(edges) if edge), len(edges)) :][::-1]
    modes = [edge.mode if edge else edges[-1].mode for edge in edges]
    widths = tuple(width for edge in edges for width in edge[:2])
    return widths, ",".join(modes[:1] if len(set(modes)) == 1 else modes) or "constant"


def padded(value: Value, edges: tuple[Edge, ...], fill: float = 0.0, prefix: Value | None = None) -> Value:
    """Two pads of different dims are one pad."""
    if not (any(edges) or prefix):
        return value
    outer, inner = Padded(value, prefix, edges, fill), pending(value, Padded)
    if inner and not prefix and inner.fills_zeros and outer.fills_zeros:
        pairs = list(zip(inner.edges, edges, strict=True))
        if not any(first and second for first, second in pairs):
            return Padded(inner.inputs[0], inner.inputs[1], tuple(first or second for first, second in pairs))
    return outer


def unpadded(value: Value) -> Value:
    """Frames that were cut from a pending pad in time, as frames of its source. The pad then need not be written."""
    source, index_map = as_gather(value)
    pad = pending(source, Padded)
    if not (pad and len(pad.shape) == len(value.shape) == 5 and sum(map(bool, pad.edges)) == bool(pad.edges[2])):
        return value
    video, count, first = pad.inputs[0], value.shape[2], index_map.offset // math.prod(pad.shape[3:])
    start = first - (pad.shape[2] - pad.edges[2].upper - video.shape[2])
    is_inside = 0 <= start <= video.shape[2] - count and same_elements(value, narrowed(pad, 2, first, count))
    return narrowed(video, 2, start, count) if is_inside else value


class Concatenation(Value):
    """Each pending part is computed straight into its place."""

    __slots__ = ("dim",)
    is_linear = True

    def __init__(self, parts: Sequence[Value], dim: int) -> None:
        first = parts[0].shape
        shape = torch.Size((*first[:dim], sum(part.shape[dim] for part in parts), *first[dim + 1 :]))
        super().__init__(shape, parts[0].dtype, tuple(parts))
        self.dim = dim

    def prepare(self) -> None:
        for part in self.inputs:
            part.prepare()

    def cast(self, dtype: torch.dtype) -> Value | None:
        is_narrower = dtype.itemsize < self.dtype.itemsize
        return Concatenation([converted(part, dtype) for part in self.inputs], self.dim) if is_narrower else None

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        is_last = self.dim == len(self.shape) - 1 > 2  # Such a tensor has been permuted to have its channels last.
        layout = contiguous_strides if is_last else channels_last_strides
        if TRACER.get():
            order = outermost_first(self.shape, strides or layout(self.shape))
            parts = [part.read_as(dense_strides(part.shape, order[::-1])) for part in self.inputs]
            return torch.cat(parts, self.dim)
        if torch.is_grad_enabled():
            return torch.cat([part.read() for part in self.inputs], self.dim)
        if out is None:
            self.prepare()
            out = _allocated(self, strides or layout(self.shape))
        count_pass("cat")
        start = 0
        for part in self.inputs:
            part.write(out.narrow(self.dim, start, part.shape[self.dim]), self.memory)
            start += part.shape[self.dim]
        return out


def joined(parts: Sequence[Value], dim: int) -> Value:
    """``torch.cat`` of values of one dtype, in the form that takes the fewest passes."""
    if len(parts) == 1:
        return parts[0]
    if found := (dim > 1 and _replicated(parts, dim)) or _one_gather(parts, dim) or _one_chain(parts, dim):
        return found
    common = [math.gcd(*counts) for counts in zip(*map(repeats_of, parts), strict=True)]
    common[dim] = 1
    if max(common) > 1:  # The upsampling comes last, where a convolution can take it.
        return repeated(joined([unrepeated(part, tuple(common)) for part in parts], dim), tuple(common))
    if dim == 2 and len(parts) == 2 and len(common) in (3, 5):
        return padded(parts[1], (Edge(),) * len(common), prefix=parts[0])
    return Concatenation(parts, dim)


def _replicated(parts: Sequence[Value], dim: int) -> Value | None:
    """A value between copies of its first and of its last slice, which is a pad."""
    at = max(reversed(range(len(parts))), key=lambda at: expected(parts[at].shape[dim] // repeats_of(parts[at])[dim]))
    middle, widths = parts[at], []
    for others, end in ((parts[:at], 0), (parts[at + 1 :], middle.shape[dim] - 1)):
        for part in others:
            each = tuple(part.shape[dim] if other == dim else 1 for other in range(len(middle.shape)))
            if not same_elements(part, repeated(narrowed(middle, dim, end, 1), each)):
                return None
        widths.append(sum(part.shape[dim] for part in others))
    edge = Edge(widths[0], widths[1], "replicate")
    return padded(middle, tuple(edge if other == dim else Edge() for other in range(len(middle.shape))))


def _one_gather(parts: Sequence[Value], dim: int) -> Value | None:
    """Parts that were cut from one value."""
    sources, maps = zip(*map(as_gather, parts), strict=True)
    index_map = concatenated(maps, dim) if all(same(source, sources[0]) for source in sources) else None
    return index_map and gathered(sources[0], index_map)


def _one_chain(parts: Sequence[Value], dim: int) -> Value | None:
    """The same steps on each of some chunks of a batch."""
    chains = [chain for part in parts if (chain := pending(part, Chain))]
    if dim or len(chains) < len(parts) or not (first := chains[0]).has_only_vectors:
        return None
    for chain in chains:
        if chain.options != first.options or not all(map(same, chain.inputs[1:], first.inputs[1:])):
            return None
    source = _one_gather([chain.inputs.source for chain in chains], dim)
    return source and Chain(first.inputs._replace(source=source), first.options, first.dtype)

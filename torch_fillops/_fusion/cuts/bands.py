"""A tensor of which each rank holds a band of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.cache import cached
from ...geometry.integers import dense_strides, memory_order
from ...geometry.rows import bands_of, overlap, union, widened
from ..values.base import Shape, Strides, Value, copy_into, empty
from .ranks import Ranks
from .rows import Pieces, resized

Wanted = Sequence[Sequence[range]]
"""For each rank, some ranges of rows."""

_MARGIN = 2
"""A band has room for so many rows of its neighbours on each side. Only a wider border takes a copy of the band."""


def with_margins(shape: Shape, dim: int, ranks: Ranks) -> Shape:
    """The shape of the buffer for this rank's band."""
    return resized(shape, dim, len(ranks.bands(shape[dim])[ranks.rank]) + 2 * _MARGIN)


class Band(Value):
    """Its input is a buffer ``with_margins``. Reading it gathers the whole tensor."""

    __slots__ = ("bands", "border", "dim", "purpose", "ranks")

    def __init__(self, shape: Shape, buffer: Value, dim: int, ranks: Ranks, border: int, purpose: str | None) -> None:
        super().__init__(shape, buffer.dtype, (buffer,))
        self.dim, self.ranks, self.purpose, self.bands = dim, ranks, purpose, ranks.bands(shape[dim])
        self.border = border
        """How many rows of its margins every rank has."""

    @property
    def own(self) -> range:
        return self.bands[self.ranks.rank]

    def view(self, rows: range) -> Tensor:
        return self.inputs[0].read().narrow(self.dim, rows.start - self.own.start + _MARGIN, len(rows))

    def compute(self, strides: Strides | None, out: Tensor | None = None) -> Tensor:
        buffer, dim = self.inputs[0].read(), self.dim
        order, purpose = memory_order(buffer.shape, buffer.stride()), self.purpose or self.ranks.reader
        longest = range(self.own.start, self.own.start + max(map(len, self.bands)))  # It may end in the margin.
        stack = self.ranks.all_gather(self.view(longest).movedim(1, -1).contiguous(), purpose).movedim(-1, 2)
        out = empty(buffer, self.shape, strides or dense_strides(self.shape, order), self.dtype) if out is None else out
        for rows, band in zip(self.bands, stack, strict=True):
            copy_into(out.narrow(dim, rows.start, len(rows)), band.narrow(dim, 0, len(rows)))
        return out

    def provide(self, pieces: Pieces, wanted: Wanted) -> None:
        """Give ``pieces`` the rows that this rank wants. Each rank also knows those that the others want."""
        if self.tensor is not None:  # Another part of the same job has gathered it.
            return pieces.hold([0], [self.tensor])
        pairs = zip(self.bands, wanted, strict=True)
        reach = max((max(own.start - r.start, r.stop - own.stop) for own, each in pairs for r in each), default=0)
        if reach <= _MARGIN:
            self._fill_margins(reach)
            return pieces.hold([self.own.start - _MARGIN], [self.inputs[0].read()])
        wanted, buffer = [*map(union, wanted)], self.inputs[0].read()
        shapes = (resized(self.shape, self.dim, len(rows)) for rows in wanted[self.ranks.rank])
        order = memory_order(buffer.shape, buffer.stride())
        outs = [empty(buffer, shape, dense_strides(shape, order), self.dtype) for shape in shapes]
        self._fetch(wanted, outs)
        pieces.hold([rows.start for rows in wanted[self.ranks.rank]], outs)

    def _fill_margins(self, border: int) -> None:
        if border <= self.border:
            return
        wanted = []
        for own in self.bands:
            old, new = (widened(own, width, self.shape[self.dim]) for width in (self.border, border))
            wanted.append([range(new.start, old.start), range(old.stop, new.stop)])
        self._fetch(wanted, [*map(self.view, wanted[self.ranks.rank])])
        self.border = border

    def _fetch(self, wanted: Wanted, outs: Sequence[Tensor]) -> None:
        """``outs`` has a tensor for each range that this rank wants."""
        rank = self.ranks.rank
        sent = [[self.view(part) for rows in each if (part := overlap(rows, self.own))] for each in wanted]
        received = [
            [
                out.narrow(self.dim, part.start - rows.start, len(part))
                for rows, out in zip(wanted[rank], outs, strict=True)
                if (part := overlap(rows, band))
            ]
            for band in self.bands
        ]
        for out, piece in zip(received[rank], sent[rank], strict=True):
            copy_into(out, piece)
        sent[rank] = received[rank] = []
        self.ranks.exchange(sent, received, self.inputs[0].read())


def merged_table(table: Tensor, size: int, eps: float, ranks: Ranks) -> Tensor:
    """A norm's table of statistics for a tensor of so many rows, from that of this rank's band.

    The host knows the counts here, so this takes fewer launches than merging partials would.
    """
    means, inv_stds, offsets, variances = ranks.all_gather(table, "partials").double().unbind(1)
    shares, means = _shares(size, ranks.count, table.device), means.addcdiv(offsets, inv_stds, value=-1)
    distances = means - (mean := shares @ means)
    variance, rounded = shares @ variances.addcmul(distances, distances), mean.to(table.dtype)
    inv_std = (variance + eps).rsqrt()
    return torch.stack([rounded, inv_std, (rounded - mean) * inv_std, variance]).to(table.dtype)


@cached()
def _shares(size: int, count: int, device: torch.device) -> Tensor:
    """A copy from the host would wait for the GPU at every norm."""
    return torch.tensor([len(rows) / size for rows in bands_of(size, count)], dtype=torch.float64, device=device)

"""The positions of a dim that one rank holds, before a pad and after it."""

from typing import NamedTuple

from ..kernels.common.records import Rule, ceil_div
from .pad import Border, Dim, padded_dims
from .rows import overlap

Ranges = tuple[tuple[int, int], ...]
"""Half-open, in rising order."""


def split_ranges(ranges: Ranges, count: int, rank: int, pieces: int = 1) -> Ranges:
    """Cut the positions into ``pieces``, and take chunk ``rank`` of ``count`` from each. Cuts are ``torch.chunk``'s."""
    return tuple(part for piece in range(pieces) for part in _chunk(_chunk(ranges, pieces, piece), count, rank))


def _chunk(ranges: Ranges, count: int, number: int) -> Ranges:
    size = ceil_div(sum(end - begin for begin, end in ranges), count)
    skipped, parts = number * size, []
    for begin, end in ranges:
        first, last = begin + max(skipped, 0), min(begin + skipped + size, end)
        if first < last:
            parts.append((first, last))
        skipped -= end - begin
    return tuple(parts)


def shards_of(size: int, count: int) -> list[range]:
    """The positions of each rank of a plain shard."""
    return [range(*next(iter(_chunk(((0, size),), count, rank)), (size, size))) for rank in range(count)]


class PaddedShard(NamedTuple):
    """One rank's positions of a padded dim, in order. They count the elements of any prefix, and then the input's."""

    lower: int
    """So many constants come first, and ``upper`` ones last."""
    before: list[int]
    kept: range
    """Elements that the rank holds already."""
    after: list[int]
    upper: int


def padded_shards(size: int, prefix: int, border: Border, count: int) -> list[PaddedShard]:
    """Both the input, of this ``size``, and the result are divided among ``count`` ranks."""
    (lower, upper, mode), extent, found = border, prefix + size, []
    (first,), (dim,) = padded_dims([extent], [1], [1], [border])
    for held, own in zip(shards_of(size, count), shards_of(extent + lower + upper, count), strict=True):
        whole = range(own.start - lower, own.stop - lower)
        read = whole if mode.rereads else overlap(whole, range(extent))
        kept = overlap(read, range(held.start + prefix, held.stop + prefix)) or range(read.stop, read.stop)
        before, after = (
            [first + _element(lower + at, dim) for at in positions]
            for positions in (range(read.start, kept.start), range(kept.stop, read.stop))
        )
        constants = min(read.start - whole.start, len(whole))
        found.append(PaddedShard(constants, before, kept, after, len(whole) - constants - len(read)))
    return found


def _element(position: int, dim: Dim) -> int:
    """The element that a position of the padded dim reads."""
    at = position - dim.lower
    if dim.mode.rule is not Rule.PERIODIC:
        return min(max(at, 0), dim.extent - 1)
    phase = at % dim.period
    return min(phase, dim.mirror - phase) if dim.mode.mirrors else phase

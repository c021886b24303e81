"""The positions of a dim that one rank holds."""

from ..kernels.common.records import ceil_div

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

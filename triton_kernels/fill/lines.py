"""The stores of the table-driven fill: a tile of cache lines, each with its own first and last byte."""

import triton
import triton.language as tl

from ..common.records import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES
from ..common.words import pointer, store_ends, store_word
from .records import TILE_LINES

_LINE, _TILE = tl.constexpr(LINE_BYTES), tl.constexpr(TILE_LINES)
_SECTOR, _VECTORS = tl.constexpr(SECTOR_BYTES), tl.constexpr(LINE_BYTES // VECTOR_BYTES)


@triton.jit
def _load_if_split(edge: tl.tensor, byte: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(pointer(byte, 1), wanted & (edge & (_SECTOR - 1) != 0), 0, cache_modifier=".cg")


@triton.jit
def fill_lines(
    row: tl.tensor,
    line: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    align: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    CACHE: tl.constexpr = tl.constexpr(""),
) -> None:
    """Of the row at each address ``row``, fill the bytes ``[begin, end)`` that lie in line number ``line``."""
    base = (row & -align) + line * _LINE
    at = tl.minimum(tl.maximum(row + begin - base, 0), _LINE).to(tl.int32)
    stop = tl.minimum(tl.maximum(row + end - base, 0), _LINE).to(tl.int32)
    # A store to part of an absent sector holds up the cache while it fetches the rest. Loads overlap instead, so they
    # go first: the stores wait for a zero that the compiler cannot foresee.
    seen = _load_if_split(base + at, base + at, at < stop) | _load_if_split(base + stop, base + stop - 1, at < stop)
    base += seen & tl.cast(align >> 30, tl.int8)
    store_ends(base, at, stop, low)
    # Each line goes to a thread for each vector, as the address of its first whole vector with their count in the low
    # bits. A broadcast would do, but the compiler would then repeat all the work before it in each of those threads.
    at = (at + 15) & -16
    slot = tl.arange(0, _TILE * _VECTORS)
    handed = tl.gather(base + (at + (tl.maximum(stop - at, 0) >> 4)), slot // _VECTORS, 0)
    vector = slot % _VECTORS
    store_word((handed & -16) + vector * 16, low, high, vector < (handed.to(tl.int32) & 15), 16, CACHE)

"""Memory as integer words: pointers from addresses, and the pattern of a value."""

import triton
import triton.language as tl


@triton.jit
def pointer(address: tl.tensor, WORD: tl.constexpr, ALIGNMENT: tl.constexpr = 1) -> tl.tensor:
    """A pointer to integers of ``WORD`` bytes, known to be a multiple of ``ALIGNMENT``. A 16-byte word is two int64.

    The hint must sit on the cast itself: one on the integer, or on what this function returns, is lost.
    """
    ELEMENT: tl.constexpr = tl.int8 if WORD == 1 else tl.int16 if WORD == 2 else tl.int32 if WORD == 4 else tl.int64
    return tl.multiple_of(tl.cast(address, tl.int64).to(tl.pointer_type(ELEMENT)), ALIGNMENT)


@triton.jit
def read_pattern(low: tl.tensor, high: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of a ``Pattern``, loading and repeating the value if it is on the device."""
    low = tl.cast(low, tl.int64)
    high = tl.cast(high, tl.int64)
    if width == 16:
        halves = pointer(low, 8)
        low = tl.load(halves)
        high = tl.load(halves + 1)
    elif width != 0:
        if width == 1:
            low = (tl.load(pointer(low, 1)).to(tl.int64) & 0xFF) * 0x0101010101010101
        elif width == 2:
            low = (tl.load(pointer(low, 2)).to(tl.int64) & 0xFFFF) * 0x0001000100010001
        elif width == 4:
            low = tl.load(pointer(low, 4)).to(tl.uint32).to(tl.int64) * 0x0000000100000001
        else:
            low = tl.load(pointer(low, 8))
        high = low
    return low, high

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
def read_pattern(low: tl.tensor, high: tl.tensor, value: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of a ``Pattern``, loading and repeating the value if it is on the device.

    The address needs an argument of its own. Were it passed in ``low``, the load would get one register for its
    address and its result, and Triton sets the result before it loads.
    """
    low = tl.cast(low, tl.int64)
    high = tl.cast(high, tl.int64)
    if width != 0:
        byte = tl.load(pointer(value, 1), width == 1, 0).to(tl.uint8).to(tl.int64) * 0x0101010101010101
        half = tl.load(pointer(value, 2), width == 2, 0).to(tl.uint16).to(tl.int64) * 0x0001000100010001
        word = tl.load(pointer(value, 4), width == 4, 0).to(tl.uint32).to(tl.int64) * 0x0000000100000001
        low = tl.load(pointer(value, 8), width >= 8, byte | half | word)
        high = tl.load(pointer(value, 8) + 1, width == 16, low)
    return low, high

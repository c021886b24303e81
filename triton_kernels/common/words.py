"""Memory as integer words: pointers from addresses, the pattern of a value, and its stores."""

import triton
import triton.language as tl


@triton.jit
def pointer(address: tl.tensor, WORD: tl.constexpr, ALIGNMENT: tl.constexpr = 1) -> tl.tensor:
    """A pointer to integers of ``WORD`` bytes, known to be a multiple of ``ALIGNMENT``. A 16-byte word is two int64.

    The hint must sit on the cast itself: one on the integer, or on what this function returns, is lost.
    """
    INTEGER: tl.constexpr = tl.int8 if WORD == 1 else tl.int16 if WORD == 2 else tl.int32 if WORD == 4 else tl.int64
    return tl.multiple_of(tl.cast(address, tl.int64).to(tl.pointer_type(INTEGER)), ALIGNMENT)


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


@triton.jit
def bfloat16_bits(number: tl.tensor) -> tl.tensor:
    """An fp32 number as the int16 bits of the nearest bfloat16. A GPU rounds so, but the interpreter truncates."""
    bits = number.to(tl.int32, bitcast=True)
    return tl.where(number == number, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)


@triton.jit
def spread(index: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """A matrix of word indices, as indices for a ``pointer``. 16-byte words come in a column, and become pairs."""
    if WORD == 16:
        return index * 2 + tl.arange(0, 2)[None, :]
    else:
        return index


@triton.jit
def pattern_words(low: tl.tensor, high: tl.tensor, words: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """The pattern, for the masked elements of a load from the pointer ``words`` at indices that were ``spread``."""
    if WORD == 16:
        return tl.where(tl.arange(0, 2)[None, :] == 0, low, high)
    else:
        return low.to(words.dtype.element_ty)


@triton.jit
def store_word(
    address: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    mask: tl.tensor,
    WORD: tl.constexpr,
    CACHE: tl.constexpr = tl.constexpr(""),
) -> None:
    """Store one word of the pattern at each address. A 16-byte word must be aligned even where it is masked."""
    words = pointer(address, WORD, 16 if WORD == 16 else 1)
    if WORD == 16:
        half = tl.arange(0, 2)[None, :]
        tl.store(words[:, None] + half, tl.where(half == 0, low, high), mask[:, None], cache_modifier=CACHE)
    else:
        tl.store(words, low.to(words.dtype.element_ty), mask, cache_modifier=CACHE)


@triton.jit
def store_ends(base: tl.tensor, at: tl.tensor, end: tl.tensor, low: tl.tensor) -> None:
    """Fill what whole vectors leave at both ends of each span ``[at, end)``, counted from a ``base`` on a vector.

    Up to 15 bytes at each end take one aligned store of 1, 2, 4 and 8 bytes at most. None splits an element.
    """
    for bit in tl.static_range(4):
        fits = (at & (1 << bit) != 0) & (at + (1 << bit) <= end)
        store_word(base + at, low, low, fits, 1 << bit)
        at = tl.where(fits, at + (1 << bit), at)
    at = tl.maximum(at, end & -16)
    for bit in tl.static_range(4):
        fits = at + (8 >> bit) <= end
        store_word(base + at, low, low, fits, 8 >> bit)
        at = tl.where(fits, at + (8 >> bit), at)

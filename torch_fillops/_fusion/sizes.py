"""The sizes from which fusing pays for its time on the host. Under the interpreter, size is no reason."""

from .._core.backend import INTERPRETING

LEAST_BYTES = 0 if INTERPRETING else 2**21
"""An operator on plain tensors is left to torch if they are smaller."""

SMALL_BYTES = LEAST_BYTES // 8
"""A smaller result of a convolution is a plain tensor again."""

LEAST_CHANNELS = 0 if INTERPRETING else 5
"""So is one with fewer channels, such as a picture."""

LEAST_COPY_BYTES = LEAST_BYTES * 4
"""torch makes any smaller copy. Ours would save microseconds, and each kind of copy is one more kernel to compile."""

LEAST_POSITIONS = LEAST_BYTES // 128
"""A convolution with fewer outputs for each filter takes less time than deriving other filters for it would."""

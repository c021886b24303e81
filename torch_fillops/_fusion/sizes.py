"""The sizes from which fusing pays for its time on the host. Under the interpreter, size is no reason."""

from .._core.backend import INTERPRETING

LEAST_BYTES = 0 if INTERPRETING else 2**21
"""An operator on smaller plain tensors is left to torch, and a smaller result of a convolution is plain again."""

BYTES_FOR_EACH_MODULE = LEAST_BYTES * 3 // 128
"""The more modules a model has, the longer the host takes, and the larger the tensor must be at which fusing begins."""

LEAST_CHANNELS = 0 if INTERPRETING else 5
"""A result with fewer channels, such as a picture, is plain too."""

LEAST_CHECKPOINTED_BYTES = LEAST_BYTES * 8
"""A block in a checkpoint has no trial. It is fused from its first tensor of as many, if its input has a quarter."""

LEAST_COPY_BYTES = LEAST_BYTES * 16
"""torch makes any smaller copy. Ours would save microseconds, and each kind of copy is one more kernel to compile."""

LEAST_FILTER_BYTES = LEAST_BYTES * 4
"""The same for copies of filters, which all share one kernel."""

LEAST_STRIP_BYTES = LEAST_BYTES * 32
"""The host takes as long for a smaller strip as the GPU. So a tensor is cut only if it has over twice as many."""

LEAST_POSITIONS = LEAST_BYTES // 128
"""A convolution with fewer outputs for each filter takes less time than deriving other filters for it would."""

LEAST_SAVED_PRODUCTS = LEAST_BYTES * 2**15
"""A convolution runs in parts only if that saves as many, which take a fifth of a millisecond."""

LEAST_RECOMPUTED_BYTES = LEAST_BYTES * 4
"""A convolution saves any smaller result of a norm. The GPU would wait while the host had it written again."""

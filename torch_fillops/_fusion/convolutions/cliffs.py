"""The few shapes for which cuDNN has no tensor-core kernel with channels last, and takes a far slower one.

No rule predicts them: one dilation or one length is enough. So each new shape is timed at its first call.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._compat.subclasses import without_function_protocol
from ..._core.cache import Table
from .. import sizes
from ..device import FLOPS_PER_BYTE, bytes_per_second
from .filters import sharing_filters
from .record import Convolution

_SUSPECT, _LEAST_S = 12, 500e-6
"""A convolution is tried in the other layout if it takes so many times its floor, and is long enough to matter."""
_SLOWER = 3
"""Far beyond the noise of a timing, so that every run decides alike."""
_MOST_PAIRS, _LONGEST_STALL_S = 4, 0.05
"""Two runs in a row that each take longer than this are not timed again."""

_found = Table[bool]()


def is_cliff(conv: Convolution, channels_last: Callable[[], Tensor], contiguous: Callable[[], Tensor]) -> bool:
    """The two functions run the convolution in each layout."""
    input, weight, *options = conv
    if not (weight.is_cuda and sizes.LEAST_BYTES):
        return False
    if (found := _found.get(key := (input.shape, input.dtype, weight.shape, weight.device, *options))) is None:
        if torch.cuda.is_current_stream_capturing() or torch.are_deterministic_algorithms_enabled():
            return False
        # A replay that is being recorded sees none of this, so it must not be left with filters that were derived here.
        with without_function_protocol(), sharing_filters(), torch.no_grad(), torch.cuda.device(weight.device):
            found = _is_far_slower(channels_last, contiguous, max(_SUSPECT * _floor(conv), _LEAST_S))
        _found.add(key, found)
    return found


def _is_far_slower(preferred: Callable[[], Tensor], other: Callable[[], Tensor], suspect: float) -> bool:
    seconds = _seconds(preferred, suspect)
    return seconds >= suspect and _seconds(other, seconds / _SLOWER) < seconds / _SLOWER


def _floor(conv: Convolution) -> float:
    inputs, results, itemsize = math.prod(conv.input.shape), math.prod(conv.shape), conv.input.dtype.itemsize
    products = (inputs if conv.transposed else results) * math.prod(conv.weight.shape[1:])
    return itemsize * max(inputs + results, products / FLOPS_PER_BYTE) / bytes_per_second(conv.weight.device)


def _seconds(run: Callable[[], Tensor], enough: float) -> float:
    """The least of some timings, or the first under ``enough``. A busy host, or another process, can lengthen any."""
    least = math.inf
    for _ in range(_MOST_PAIRS):
        least = min(least, *_two_timings(run))
        if not enough <= least < _LONGEST_STALL_S:
            break
    return least


def _two_timings(run: Callable[[], Tensor]) -> tuple[float, float]:
    """The first run may build cuDNN's plan. It keeps the device busy while the host queues the second."""
    start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    start.record()
    for event in (middle, end):
        run()
        event.record()
    end.synchronize()
    return start.elapsed_time(middle) / 1e3, middle.elapsed_time(end) / 1e3

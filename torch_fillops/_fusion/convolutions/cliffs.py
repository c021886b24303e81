"""The few shapes for which cuDNN has no tensor-core kernel with channels last, and takes a far slower one.

No rule predicts them: one dilation or one length is enough. So each new shape is timed once.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._compat.subclasses import without_function_protocol
from ..._core.cache import Table
from .. import sizes
from ..device import FLOPS_PER_BYTE, bytes_per_second
from .record import Convolution

_SUSPECT, _LEAST_S = 12, 500e-6
"""A convolution is tried in the other layout if it takes so many times its floor, and is long enough to matter."""
_SLOWER = 3
"""Far beyond the noise of a timing, so that every run decides alike."""

_found = Table[bool]()


def is_cliff(conv: Convolution, channels_last: Callable[[], Tensor], contiguous: Callable[[], Tensor]) -> bool:
    """The two functions run the convolution in each layout."""
    input, weight, *options = conv
    if not (weight.is_cuda and sizes.LEAST_BYTES):
        return False
    if (found := _found.get(key := (input.shape, input.dtype, weight.shape, weight.device, *options))) is None:
        if torch.cuda.is_current_stream_capturing() or torch.are_deterministic_algorithms_enabled():
            return False
        with without_function_protocol(), torch.no_grad(), torch.cuda.device(weight.device):
            seconds = _seconds(channels_last)
            found = seconds > max(_SUSPECT * _floor(conv), _LEAST_S) and seconds > _SLOWER * _seconds(contiguous)
        _found.add(key, found)
    return found


def _floor(conv: Convolution) -> float:
    inputs, results, itemsize = math.prod(conv.input.shape), math.prod(conv.shape), conv.input.dtype.itemsize
    products = (inputs if conv.transposed else results) * math.prod(conv.weight.shape[1:])
    return itemsize * max(inputs + results, products / FLOPS_PER_BYTE) / bytes_per_second(conv.weight.device)


def _seconds(run: Callable[[], Tensor]) -> float:
    """The first run builds cuDNN's plan, and keeps the device busy while the host queues the second."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3

"""Rewrites that take arithmetic out of a convolution, or give it a faster kernel.

Filters that are derived from the model's are derived at every call, since a write through ``.data`` leaves no trace.
"""

import math
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function

from .. import sizes
from ..symbolic import expected_count
from ..traced import Traced
from ..values.base import Computed, Shape, Value, channels_last_strides, count_pass, pending
from ..values.chains import with_bias
from ..values.gathers import repeated, repeats_of, unrepeated, unshuffled
from ..values.joins import Edge, Padded, padded
from .filters import derivation
from .frames import of_one_frame, with_ends_apart
from .huge import by_parts
from .layouts import run
from .record import Convolution

_RUN = 8


def launched(conv: Convolution, bias: Value | None) -> Value:
    """Run a convolution that has been shrunk."""
    parts = by_parts(conv, _launched_whole)
    return _launched_whole(conv, bias) if parts is None else with_bias(parts, bias)


def _launched_whole(conv: Convolution, bias: Value | None) -> Value:
    if conv.transposed:
        return run(conv, bias)
    result = _in_pairs(conv) if _has_few_filters(conv) else _in_runs(conv) or with_ends_apart(conv)
    return run(conv, bias) if result is None else with_bias(result, bias)


def convolved(
    conv: Convolution, bias: Value | None, launch: Callable[[Convolution, Value | None], Value] = launched
) -> Value:
    if conv.transposed:
        return launch(conv, bias)
    conv = _with_own_padding(of_one_frame(conv))
    if math.prod(conv.kernel + conv.stride) == 1 and not any(conv.padding) and max(each := repeats_of(conv.input)) > 1:
        count_pass("convolution before upsampling")
        return repeated(launch(conv._replace(input=unrepeated(conv.input, each)), bias), each)
    return launch(_of_upsampled(conv) or _of_few_channels(conv) or conv, bias)


def _positions(conv: Convolution) -> int:
    """The results of each filter."""
    return expected_count((conv.shape[0], *conv.shape[2:]))


def _with_own_padding(conv: Convolution) -> Convolution:
    """A convolution adds zeros at no cost, but only as many on one side of a dim as on the other."""
    pad = pending(conv.input, Padded)
    if not (pad and pad.fills_zeros):
        return conv
    widths = [min(edge[:2]) if edge.mode == "constant" else 0 for edge in pad.edges[2:]]
    if not any(widths):
        return conv
    edges = [
        Edge(lower - n, upper - n, mode) for (lower, upper, mode), n in zip(pad.edges, (0, 0, *widths), strict=True)
    ]
    return conv._replace(input=pad.with_edges(edges), padding=tuple(map(operator.add, conv.padding, widths)))


def _of_upsampled(conv: Convolution) -> Convolution | None:
    """A 3x3 convolution of an image that was doubled is a transposed 4x4 one, with 4/9 of the arithmetic."""
    pad = pending(conv.input, Padded)
    source, rank = pad.inputs[0] if pad else conv.input, len(conv.kernel)
    if conv.kernel[-2:] != (3, 3) or math.prod(conv.stride + conv.dilation) * conv.groups > 1:
        return None
    if any(count % 2 for count in repeats_of(source)[-2:]) or (pad and (pad.inputs[1] or not pad.fills_zeros)):
        return None
    # Only one element of border may be added, which is the same before and after the doubling.
    edges = pad.edges if pad else (Edge(),) * (rank + 2)
    for edge, zeros in zip(edges[-2:], conv.padding[-2:], strict=True):
        if (edge or zeros != 1) and (zeros or edge[:2] != (1, 1) or edge.mode == "reflect"):
            return None
    others = [taps - 1 - zeros for taps, zeros in zip(conv.kernel[:-2], conv.padding, strict=False)]
    if min(others, default=0) < 0 or _positions(conv) < sizes.LEAST_POSITIONS:
        return None
    count_pass("convolution of upsampled")
    sums = F.avg_pool2d(conv.weight.flatten(1, -3), 2, 1, 1, divisor_override=1)
    weight = sums.unflatten(1, conv.weight.shape[1:-2]).flip(list(range(2, rank + 2))).transpose(0, 1)
    small = padded(unrepeated(source, (1,) * rank + (2, 2)), edges)
    padding = (*others, *(3 if edge else 1 for edge in edges[-2:]))
    return conv._replace(input=small, weight=weight, stride=(*conv.stride[:-2], 2, 2), padding=padding, transposed=True)


def _of_few_channels(conv: Convolution) -> Convolution | None:
    """Tensor cores need more channels than an image has. With a stride of 2, each 2x2 block can be one position."""
    (_, channels, *extents), kernel = conv.input.shape, conv.kernel
    if channels > 4 or conv.stride != (2, 2) or max(conv.dilation) * conv.groups > 1 or min(kernel) < 5:
        return None
    if conv.input.dtype.itemsize > 2 or _positions(conv) < 16 * sizes.LEAST_POSITIONS:
        return None
    needed = [2 * (size - 1) + taps + taps % 2 for size, taps in zip(conv.shape[2:], kernel, strict=True)]
    edges = [Edge(zeros, n - zeros - size) for n, zeros, size in zip(needed, conv.padding, extents, strict=True)]
    if min(edge.upper for edge in edges) < 0:
        return None
    count_pass("convolution of 2x2 blocks")
    blocks = unshuffled(padded(conv.input, (Edge(), Edge(0, 4 - channels), *edges)), 2)
    weight = F.pixel_unshuffle(F.pad(conv.weight, (0, kernel[1] % 2, 0, kernel[0] % 2, 0, 4 - channels)), 2)
    return conv._replace(input=blocks, weight=weight, stride=(1, 1), padding=(0, 0))


def _in_runs(conv: Convolution) -> Value | None:
    """Tensor cores need more filters than give a picture. A run of results along a row can be one position.

    With channels last, the result is then only a view. With a smaller kernel or fewer channels it can be slower.
    """
    (filters, channels, *kernel), shape = conv.weight.shape, conv.shape
    if filters > 4 or len(kernel) != 2 or min(kernel) < 7 or math.prod(conv.stride + conv.dilation) * conv.groups > 1:
        return None
    if channels % 32 or conv.input.dtype.itemsize > 2:
        return None
    if _positions(conv) < 16 * sizes.LEAST_POSITIONS or shape[-1] % _RUN:
        return None
    count_pass("convolution of runs")
    taps = F.pad(conv.weight, (_RUN - 1, _RUN - 1)).unfold(3, kernel[1] + _RUN - 1, 1).flip(3)
    runs = run(conv._replace(weight=taps.movedim(3, 0).flatten(0, 1), stride=(1, _RUN)), None).read()
    return Computed(runs.movedim(1, -1).reshape(shape[0], *shape[2:], filters).movedim(-1, 1))


def _has_few_filters(conv: Convolution) -> bool:
    """On Hopper, cuDNN has only older kernels in 3-d for up to 48 filters of 16 bits, and for 96."""
    (filters, channels, *kernel), weight = conv.weight.shape, conv.weight
    if len(kernel) < 3 or kernel[-1] != 3 or math.prod(conv.stride + conv.dilation) * conv.groups > 1:
        return False
    if channels % 8 or conv.padding[-1] > 1 or conv.input.dtype.itemsize > 2:
        return False
    if _positions(conv) < 16 * sizes.LEAST_POSITIONS:
        return False
    is_hopper = not weight.is_cuda or (
        not torch.version.hip and torch.cuda.get_device_properties(weight.device).major == 9
    )
    is_few = filters <= 48 or filters == channels == 96
    return is_hopper and is_few and kernel[0] > 1 and not conv.input.shape[-1] % 2


def _in_pairs(conv: Convolution) -> Value:
    """Each two neighbours along the last dim as one position, with twice the channels and twice the filters.

    With channels last, input and result are then only views. It takes 4/3 of the arithmetic, in a much faster kernel.
    """
    count_pass("convolution of pairs")
    filters, zeros, weight = conv.weight.shape[0], conv.padding[-1], _of_pairs(conv.weight)
    x = conv.input.read_as(channels_last_strides(conv.input.shape))
    columns = slice(zeros, zeros + conv.shape[-1])
    if type(x) is Traced:
        singles = handle_torch_function(convolve_pairs, (x,), x, weight, conv.padding)
        return Computed(singles[:, :filters, ..., columns])
    # The gradient of a slice is contiguous, so the channels go last for it.
    return Computed(convolve_pairs(x, weight, conv.padding).movedim(1, -1)[..., columns, :filters].movedim(-1, 1))


@derivation
def _of_pairs(weight: Tensor) -> Tensor:
    more = [0, 0] * (weight.dim() - 2) + [0, -weight.shape[0] % 4]
    taps = torch.stack([F.pad(weight, [first, 1 - first, *more]) for first in (0, 1)]).flatten(0, 1)
    return taps.unflatten(-1, (2, 2)).movedim(-1, 1).flatten(1, 2)


def convolve_pairs(x: Tensor, weight: Tensor, padding: Shape) -> Tensor:
    """The filters are those of pairs. ``x`` and the result are not paired, and have channels last."""
    ones, zeros = (1,) * len(padding), (0,) * len(padding)
    return unpaired(run(Convolution(Computed(paired(x)), weight, ones, padding, ones, False, zeros, 1), None).read())


def paired(x: Tensor) -> Tensor:
    positions = x.movedim(1, -1)
    return positions.view(*positions.shape[:-2], -1, 2 * x.shape[1]).movedim(-1, 1)


def unpaired(pairs: Tensor) -> Tensor:
    """The inverse of ``paired``."""
    positions = pairs.movedim(1, -1)
    return positions.reshape(*positions.shape[:-2], -1, pairs.shape[1] // 2).movedim(-1, 1)

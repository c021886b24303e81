"""Convolutions of a video that is padded in time.

A tap that meets a frame of zeros adds nothing, and the taps that meet copies of one frame add up. So each frame at an
end of the result needs fewer taps than the filters have, and the pad need not be written.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .. import sizes
from ..symbolic import expected_count
from ..traced import Traced
from ..values.base import Computed, Shape, Value, channels_last_strides, count_pass, empty, pending
from ..values.joins import Edge, Padded
from ..views import view_of
from .filters import derivation
from .layouts import can_run_into, run_into
from .record import Convolution


def _unpadded(conv: Convolution) -> tuple[Value, Edge] | None:
    """The input without its pad in time, and that pad."""
    pad = pending(conv.input, Padded)
    if not (pad and len(pad.shape) == 5 and pad.fills_zeros) or conv.padding[0] or conv.dilation[0] > 1:
        return None
    edge, frames = pad.edges[2], pad.shape[2] - sum(pad.edges[2][:2])
    if not edge or max(edge[:2]) >= conv.kernel[0] or (edge.mode not in ("constant", "replicate") and frames > 1):
        return None
    return pad.with_edges([*pad.edges[:2], Edge(), *pad.edges[3:]]), edge


@derivation
def _folded(weight: Tensor, edge: Edge) -> Tensor:
    """The filters for one frame of the result, whose first and last taps meet this much of the pad."""
    before, after, mode = edge
    count = weight.shape[2] - before - after
    if mode == "constant":
        return weight.narrow(2, before, count)
    if count == 1:
        return weight.sum(2, keepdim=True)
    folded = weight.narrow(2, before, count).clone(memory_format=torch.channels_last_3d)
    for tap in (*range(before), *range(before + count, weight.shape[2])):
        folded.narrow(2, 0 if tap < before else count - 1, 1).add_(weight.narrow(2, tap, 1))
    return folded


def of_one_frame(conv: Convolution) -> Convolution:
    """Where the result is a single frame, the whole convolution shrinks."""
    if (found := _unpadded(conv)) is None or conv.input.shape[2] != conv.kernel[0]:
        return conv
    count_pass("convolution of one frame")
    return conv._replace(input=found[0], weight=_folded(conv.weight, found[1]))


def with_ends_apart(conv: Convolution) -> Value | None:
    """One convolution for each frame that meets the pad, and one for all others. Each writes its part of the result."""
    if conv.stride[0] > 1 or (found := _unpadded(conv)) is None or not can_run_into(conv):
        return None
    (value, (lower, upper, mode)), count, taps = found, conv.shape[2], conv.kernel[0]
    frames, plane = value.shape[2], expected_count(conv.shape[3:])
    # Where each part of the result begins. A short video has only ends.
    starts = [*range(lower + 1), *(count - n for n in range(upper, 0, -1))] if frames >= taps else [*range(count)]
    edges = [Edge(max(0, lower - at), max(0, at - lower + taps - frames), mode) for at in starts]
    saved = sum(sum(edge[:2]) for edge in edges) * plane * conv.weight.numel() // taps
    if saved < sizes.LEAST_SAVED_PRODUCTS or plane < sizes.LEAST_POSITIONS // 4:
        return None
    count_pass("convolution with its ends apart")
    x = value.read_as(channels_last_strides(value.shape))
    weights = (_folded(conv.weight, edge) if edge else conv.weight for edge in edges)
    firsts, steps = [max(0, at - lower) for at in starts], (conv.stride, conv.padding, conv.dilation, conv.groups)
    if type(x) is Traced:
        return Computed(handle_torch_function(in_parts, (x,), x, [*weights], starts, firsts, conv.shape, *steps))
    return Computed(in_parts(x, weights, starts, firsts, conv.shape, *steps))


def in_parts(
    x: Tensor,
    weights: Iterable[Tensor],
    starts: Sequence[int],
    firsts: Sequence[int],
    shape: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
) -> Tensor:
    """Each of the ``weights`` gives the result's frames from one of the ``starts``, of ``x`` from one of ``firsts``."""
    result = empty(x, shape, channels_last_strides(shape), x.dtype)
    for weight, start, end, first in zip(weights, starts, (*starts[1:], shape[2]), firsts, strict=True):
        part = Computed(_frames(x, first, end - start + weight.shape[2] - 1))
        conv = Convolution(part, weight, stride, padding, dilation, False, (0, 0, 0), groups)
        run_into(_frames(result, start, end - start), conv)
    return result


def _frames(video: Tensor, first: int, count: int) -> Tensor:
    """In a batch of one with channels last, these are dense."""
    shape = (*video.shape[:2], count, *video.shape[3:])
    return view_of(video, shape, channels_last_strides(shape), first * video.stride(2))

"""Models that strips and bands must both get right."""

import itertools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from ..fusion.models import doubles
from ..fusion.test_programs import SIZES
from ..helpers import DEVICE

PAD_MODES = ["constant", "reflect", "replicate", "circular"]

RANDOM_PROGRAMS = dict(
    seed=st.integers(0, 2**32),
    shape=st.sampled_from([(1, 2, 9, 4), (2, 3, 14), (1, 2, 2, 7, 3), (2, 4, 5, 2)]),
    count=st.integers(4, 12),
    sizes=st.sampled_from(SIZES),
)

CONVOLUTIONS = st.fixed_dictionaries(
    dict(
        rank=st.integers(1, 3),
        taps=st.integers(1, 5),
        stride=st.integers(1, 3),
        dilation=st.integers(1, 3),
        widths=st.tuples(st.integers(0, 4), st.integers(0, 4)),
        mode=st.sampled_from(PAD_MODES),
        factor=st.integers(1, 3),
        transposed=st.booleans(),
    )
)


def around_a_convolution(rank, taps, stride, dilation, widths, mode, factor, transposed):
    """A function and its input. All but ``rank`` are for the dim that is cut."""
    at, x = max(rank - 2, 0), doubles(2, 4, *[(13,), (13, 3), (2, 13, 3)][rank - 1])

    def along(number, others):
        return [number if dim == at else others for dim in range(rank)]

    first, weight, bias = doubles(4, 4, *[1] * rank), doubles(4, 4, *along(taps, 1)), doubles(4)
    convolve, pad = getattr(F, f"conv{rank}d"), [*itertools.chain(*along(widths, (0, 0))[::-1])]
    second = getattr(F, f"conv_transpose{rank}d") if transposed else convolve

    def function(x):
        y = F.interpolate(F.silu(F.group_norm(convolve(x, first, bias), 2)), scale_factor=along(factor, 1))
        options = dict(stride=along(stride, 1), padding=along(min(widths), 0), dilation=along(dilation, 1))
        return second(F.pad(y, pad, mode), weight, bias, **options)

    return function, x


class Residual(nn.Module):
    def __init__(self, channels, mode):
        super().__init__()
        convs = (nn.Conv2d(channels, channels, 3, padding=1, padding_mode=mode) for _ in range(2))
        self.layers = nn.Sequential(*itertools.chain(*((nn.GroupNorm(2, channels), nn.SiLU(), conv) for conv in convs)))

    def forward(self, x):
        return x + self.layers(x)


def decoder(channels=4, blocks=2, mode="zeros", dtype=torch.float64):
    layers = nn.Conv2d(2, channels, 3, padding=1), nn.Upsample(scale_factor=2), nn.Conv2d(channels, channels, 3, 1, 1)
    stream = (Residual(channels, mode) for _ in range(blocks))
    return nn.Sequential(*layers, *stream, nn.Conv2d(channels, 1, 3, padding=1)).to(DEVICE, dtype)

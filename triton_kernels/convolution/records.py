"""The arguments of the depthwise kernel."""

from typing import NamedTuple

from ..common.records import FastDivmod

RUN = 8
"""The neighbours in one row of the result that a thread sums."""

COLUMN_BYTES = 64
"""The channels of a program. More would gain little, and would leave threads idle in narrow layers."""


class Depthwise(NamedTuple):
    """Dense images with channels last."""

    runs: int
    """In the whole batch. They are numbered down an image, then across it, and then by image."""
    column_blocks: FastDivmod
    result_height: FastDivmod
    runs_across: FastDivmod
    result_width: int
    height: int
    width: int
    vectors: int
    """The channels, in vectors."""
    taps_down: int
    stride_down: int
    zeros_above: int
    zeros_left: int

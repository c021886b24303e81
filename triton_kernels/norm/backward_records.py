"""The arguments of the norms' backward kernels. ``records.py`` has the rule about a ``seal``."""

import enum
from typing import Any, NamedTuple

from ..common.records import Constant, FastDivmod, Step
from .records import Grid, Groups, Statistics, Steps, Terms, Vector, View


class Slot(enum.IntEnum):
    """The place of an operand in ``Addresses``. A set of them is an integer with those bits."""

    INPUT = 0
    WEIGHT = 1
    BIAS = 2
    INPUT_BIAS = 3
    SCALE = 4
    SHIFT = 5
    ACT_ARG = 6
    RESIDUAL = 7
    PREFIX = 8
    MEAN = 9
    SPREAD = 10
    OFFSET = 11
    PER_SPREAD = 12
    PER_OFFSET = 13
    """These two have no address. They say what the input's bias loses for each unit of those two sums."""


class Side(NamedTuple):
    """The elements that one border reads. Each has ``terms`` there, whose numbers follow the ``skipped`` ones."""

    first: int
    width: int
    skipped: int
    terms: int
    distance: int
    """The positions from an element's own term to its first term here, and on to each next one."""


class Reread(NamedTuple):
    """A dim whose pad reads some elements of the input again, so that their gradients have further terms."""

    inner: Any
    """A ``FastDivmod`` of the rows or samples from one element to the next, or () for the innermost dim."""
    size: FastDivmod
    stride: int
    """That of the gradient."""
    low: Side
    high: Side
    once_start: int
    once_stop: int
    """The elements from the start to the stop have no further terms."""
    most: int
    """A bound on the terms of an element."""
    reach: Any
    """A ``Constant``. If not 0, each border reads only so many rows at its end of a run."""
    mirrors: Constant
    """If so, each distance is that of element 0, and those of the others are smaller by twice their index."""
    of_samples: Constant
    """Whether the dim is one of the samples, and not of the rows."""


class Flow(NamedTuple):
    """The tensors of a backward pass. The views follow the rows of the input."""

    steps: Steps
    grad: View
    """The elements of the result's gradient that lie where the pad has put the input."""
    rereads: tuple[Reread, ...]
    is_eager: Any
    """A ``Constant``: whether most tiles reach a border of the first of those, so that all look for a term there."""
    bordered: Constant
    """Whether the views follow the rows of the result instead, and some of those show no input."""
    input: View
    scale: View
    shift: View
    residual: View
    """These four are the gradients that are written tile by tile."""
    sums: Constant
    """The set of slots that are summed by column."""
    own: Constant
    """Whether the statistics are the input's own, and so depend on it."""


class Windows(NamedTuple):
    """The rows as windows, in each of which the modulation is constant. A grid's rows then number the windows.

    Where neighbouring rows are closest in memory, the grid takes ``folded`` of them side by side from each window.
    """

    firsts: tuple[Step, ...]
    """From a row of the grid to the first of its rows of the input."""
    steps: tuple[Step, ...]
    """From there to the others."""
    length: Any
    folded: Constant


class Partials(NamedTuple):
    grid: Grid
    flow: Flow
    statistics: Statistics
    windows: Windows
    plane: int
    elements: int
    """The elements in a statistic."""
    seal: None = None


class InputGradient(NamedTuple):
    grid: Grid
    flow: Flow
    statistics: Statistics
    elements: int
    stat_sums: Vector
    """How to read the two sums of each statistic, if those are the input's own."""
    seal: None = None


class WholeBackward(NamedTuple):
    blocks: FastDivmod
    groups: Groups
    rows: int
    samples: int
    span: int
    """The samples that a program takes in turn."""
    plane: int
    flow: Flow
    statistics: Statistics
    seal: None = None


class ChannelsBackward(NamedTuple):
    rows: int
    columns: int
    chunks: FastDivmod
    """The programs of a sample."""
    plane: int
    flow: Flow
    seal: None = None


class Total(NamedTuple):
    """A gradient that is summed from a plane of the workspace."""

    start: int
    slot: Constant
    dtype_code: Constant


class Job(NamedTuple):
    """Gradients whose terms lie alike in their planes, and the programs that add them."""

    terms: Terms
    first_program: int
    end_program: int
    totals: tuple[Total, ...]
    statistic_of: tuple[Step, ...]
    """For the input's bias under a norm: from the offset of a term to its statistic."""
    corrections: Any
    """And where the planes of ``Slot.PER_SPREAD`` and ``Slot.PER_OFFSET`` begin, one after the other."""
    terms_at_once: Constant
    totals_at_once: Constant


class Jobs(NamedTuple):
    jobs: tuple[Job, ...]

"""The arguments of the norm kernels, in the manner of ``common/records.py``.

These kernels see a tensor as samples, each a matrix with a row for each position and a column for each channel. A
statistic covers all rows of a group of columns. In a channel norm it covers one row.

A record that holds both numbers and records with a ``Constant`` must end in a field that is compiled in, if only a
``seal``. Otherwise Triton 3.6 forgets those constants at a loop or a branch, and silently reads them as None.
"""

from typing import Any, NamedTuple

from ..common.records import Axis, Constant, FastDivmod, Step


class View(NamedTuple):
    """Where a tensor keeps each sample, row and column. Axes may pad, as those of a gather do."""

    dtype_code: Constant
    inner_dim: Any = None
    """A ``Constant``: 0 if neighbouring rows are closest in memory, and 1 if columns are."""
    vector_size: Any = None
    """A ``Constant``: so many of those neighbours make an aligned vector, which is read whole or not at all."""
    start: Any = None
    samples: tuple[Axis, ...] = ()
    rows: tuple[Axis, ...] = ()
    columns: tuple[Axis, ...] = ()


class Vector(NamedTuple):
    """A number for each channel or statistic."""

    dtype_code: Constant
    vector_size: Any
    stride: Any


class Affine(NamedTuple):
    weight: Vector
    bias: Vector


class Statistics(NamedTuple):
    """How to read what makes ``(x - mean) * inv_std + shift``. The shift undoes the rounding of the mean."""

    mean: Vector
    spread: Vector
    """``inv_std``, or the variance."""
    shift: Vector
    groups: int
    group_of: tuple[Step, ...]
    """From a channel to its group."""
    is_variance: Constant


class Outputs(NamedTuple):
    """Where the statistics that a kernel has computed go."""

    total: int
    elements: int
    """The elements in each."""
    correction: int
    """What the variance takes off that count."""
    running_mean: Vector
    running_var: Vector
    dtype_code: Constant


class Groups(NamedTuple):
    """Member ``k`` of group ``g`` is channel ``g * group_step + k * member_step``."""

    groups: int
    members: int
    group_step: int
    member_step: int


class Grid(NamedTuple):
    """Each program takes a block of columns in a chunk of rows, in one sample."""

    rows: int
    columns: int
    span: int
    """The rows of a chunk."""
    chunks: int
    inner: FastDivmod
    """How many blocks there are if ``blocks_first``, or else chunks. Programs follow the order of memory."""
    outer: FastDivmod
    blocks_first: int


class Tile(NamedTuple):
    """What a program has in flight: ``pieces`` matrices, one below the other. A channel norm's lie side by side."""

    rows: int
    columns: int
    pieces: int
    warps: int
    vector_size: int = 8
    """The most that a thread takes side by side."""
    written: int = 0
    """The rows that a program writes at once, after it has summed whole statistics."""


class Terms(NamedTuple):
    """Which partial sums make up each total. Partials are planes of shape ``[samples, columns, chunks]``."""

    totals: int
    length: int
    """The terms of each total."""
    plane: int
    firsts: tuple[Step, ...]
    """From a total to its first term."""
    steps: tuple[Step, ...]
    """From there to the others."""


class Epilogue(NamedTuple):
    """A result, and the elements of the input and of any prefix that it shows."""

    result: View
    source: View
    prefix: View
    period: Any
    """A ``FastDivmod``, or None. In each run of so many rows, the prefix shows only in the first ``prefix_rows``."""
    prefix_rows: Any
    bordered: Constant
    """Whether any element of the result is a constant or the prefix's."""


class Origins(NamedTuple):
    """From a sample and a column of the result to those of the input."""

    first_sample: int
    samples: tuple[Axis, ...]
    first_channel: int
    channels: tuple[Axis, ...]


class Flow(NamedTuple):
    """The tensors of a backward pass. All have the shape of the input."""

    input: View
    grad: View
    result: View
    affine: Affine


class PartialStats(NamedTuple):
    grid: Grid
    input: View
    plane: int
    added: Vector
    """Added to each channel of the input first: the bias of the convolution that made it."""
    seal: None = None


class Merge(NamedTuple):
    terms: Terms
    rows: int
    span: int
    outputs: Outputs
    seal: None = None


class Apply(NamedTuple):
    grid: Grid
    epilogue: Epilogue
    origins: Origins
    statistics: Statistics
    affine: Affine
    merge: Any
    """A ``Merge``, or None if the statistics are finished."""
    added: Vector
    modulation: View
    """The layout of both the scales and the shifts that come between the norm and its activation."""
    seal: None = None


class WholeGroups(NamedTuple):
    blocks: FastDivmod
    groups: Groups
    rows: int
    result_rows: int
    input: View
    outputs: Outputs
    epilogue: Epilogue
    affine: Affine
    added: Vector
    seal: None = None


class Backward(NamedTuple):
    grid: Grid
    flow: Flow
    statistics: Statistics
    plane: int
    elements: int
    """The elements in a statistic."""
    total: int
    """The statistics."""
    stat_sums: Vector
    """Absent where the statistics do not depend on the input."""
    seal: None = None


class Totals(NamedTuple):
    """The sums of a backward pass: first those of the statistics, then those of the channels."""

    statistics: Terms
    programs: int
    """How many programs take statistics."""
    channels: Terms
    channel_of: tuple[Step, ...]
    """From the offset of a partial sum to its channel."""
    affine: Affine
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


class Channels(NamedTuple):
    rows: int
    columns: int
    epilogue: Epilogue
    affine: Affine
    added: Vector
    seal: None = None


class Addition(NamedTuple):
    grid: Grid
    result: View
    input: View
    other: View
    bias: Vector
    seal: None = None


class ChannelsBackward(NamedTuple):
    rows: int
    columns: int
    span: int
    """The rows of a program."""
    plane: int
    flow: Flow
    seal: None = None

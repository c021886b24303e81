"""The arguments of the norm kernels, in the manner of ``common/records.py``.

These kernels see a tensor as samples, each a matrix with a row for each position and a column for each channel. A
statistic covers all rows of a group of columns. In a channel norm it covers one row.

A record that holds both numbers and records with a ``Constant`` must end in a field that is compiled in, if only a
``seal``. Otherwise Triton 3.6 forgets those constants at a loop or a branch, and silently reads them as None.

Triton 3.6 also compiles a helper once for all arguments that have the same numbers and constants, however their tuples
group the numbers. So two records of a layout that group theirs differently must differ in a constant.
"""

import enum
from typing import Any, NamedTuple

from ..common.records import Axis, Constant, FastDivmod, Step


class View(NamedTuple):
    """Where a tensor keeps each sample, row and column. Axes may pad, as those of a gather do."""

    dtype_code: Constant
    inner_dim: Any = None
    """A ``Constant``: 0 if neighbouring rows are closest in memory, and 1 if columns are."""
    vector_size: Any = None
    """A ``Constant``: so many of those neighbours make an aligned vector, which is read whole or not at all."""
    run: Any = None
    """A ``Constant``: so many rows are adjacent in memory, aligned or not. They share the work of finding them."""
    start: Any = None
    samples: tuple[Axis, ...] = ()
    rows: tuple[Axis, ...] = ()
    columns: tuple[Axis, ...] = ()


class Addresses(NamedTuple):
    """The address of each operand of a norm or of each gradient, or 0. A kernel takes them as one leading parameter."""

    input: Any
    weight: Any
    bias: Any
    input_bias: Any
    scale: Any
    shift: Any
    act_arg: Any
    """Where it is a number and no tensor, this holds its bits as an fp64."""
    residual: Any
    prefix: Any
    mean: Any
    spread: Any
    """``inv_std``, or the variance."""
    offset: Any


class Steps(NamedTuple):
    """Where to read the operands of ``act((norm(input + input_bias) * weight + bias) * scale + shift + residual)``.

    They are in the order of ``Addresses``. A view without rows has one number for each column of a sample, and is a
    *line*. Only ``input`` and ``residual`` never are lines, and only ``scale`` and ``shift`` may be either. The shift
    is a line only if the scale is, or is absent.
    """

    input: View
    weight: View
    bias: View
    input_bias: View
    scale: View
    shift: View
    act_arg: View
    residual: View
    has_offset: Constant
    """Whether anything is added after the lines have scaled the input. Adding 0 would turn -0.0 into 0.0."""
    alike: Constant = Constant(0)
    """Whether the scale's view is also the shift's, so that they can share the work of finding their elements."""
    repeats: Any = Constant(1)
    """A ``Constant``: in each aligned run of so many rows, a scale and a shift that are no lines do not change."""


class Vector(NamedTuple):
    """A number for each statistic."""

    dtype_code: Constant
    vector_size: Any
    stride: Any


class Spread(enum.IntEnum):
    """What the spread of some statistics is."""

    INV_STD = 0
    VARIANCE = 1
    VARIANCE_OR_ONE = 2
    """A variance, which takes no ``eps`` where it is exactly 1."""


class Statistics(NamedTuple):
    """How to read what makes ``(x - mean) * inv_std + offset``. The offset undoes the rounding of the mean."""

    mean: Vector
    spread: Vector
    offset: Vector
    groups: int
    """From a sample's statistics to those of the next, which is 0 if all samples share them."""
    group_of: tuple[Step, ...]
    """From a column to its group."""
    is_variance: Constant
    spares_ones: Constant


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
    edge: Constant
    """If not 0, vectors begin anywhere in a chunk. ``cut_edges`` then aligns its rows to so many elements."""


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
    edge: int = 0
    """That of its ``Grid``."""
    stages: int = 1
    """How many steps of a loop have their loads in flight, by way of shared memory."""
    registers: int | None = None
    """The most that a thread may have, where the programs that run at once matter more than a few spills."""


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
    dims: Constant
    """The length of ``firsts``, which tells apart records that have as many numbers."""


class Epilogue(NamedTuple):
    """A result, and the elements of any prefix that it shows."""

    result: View
    prefix: View
    period: Any
    """A ``FastDivmod``, or None. In each run of so many rows, the first ``prefix_rows`` show no input, and only
    they show the prefix.
    """
    prefix_rows: Any
    bordered: Constant
    """Whether any element of the result is a constant or the prefix's."""


class Origins(NamedTuple):
    """From a sample and a column of the result to those of the input."""

    first_sample: int
    samples: tuple[Axis, ...]
    first_column: int
    columns: tuple[Axis, ...]


class PartialStats(NamedTuple):
    grid: Grid
    input: View
    plane: int
    input_bias: View
    seal: None = None


class Merge(NamedTuple):
    terms: Terms
    rows: int
    span: int
    outputs: Outputs
    seal: None = None


class Apply(NamedTuple):
    """The views of ``steps`` follow the rows of the result, in this record and in the next two."""

    grid: Grid
    steps: Steps
    epilogue: Epilogue
    origins: Origins
    statistics: Statistics
    merge: Any
    """A ``Merge``, or None if the statistics are finished."""
    seal: None = None


class WholeGroups(NamedTuple):
    blocks: FastDivmod
    groups: Groups
    rows: int
    result_rows: int
    input: View
    outputs: Outputs
    steps: Steps
    epilogue: Epilogue
    seal: None = None


class Channels(NamedTuple):
    rows: int
    columns: int
    chunks: FastDivmod
    """The programs of a sample."""
    steps: Steps
    epilogue: Epilogue
    seal: None = None

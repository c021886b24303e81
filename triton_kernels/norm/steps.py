"""The fused steps of one tile, which every kernel of the norms shares, forward and backward.

All that is constant down a column folds into a *line*, so an element costs the same with or without those steps:

    z = ((x - centre) * gain + offset) * scale + shift + residual

Here ``scale`` and ``shift`` are only those that vary from row to row, which are the *modulation*. Whether a step is
present is compiled in, so one that is absent leaves no instruction.
"""

import triton
import triton.language as tl

from ..common.floats import from_bits, multiply_add, narrow, numbers_at
from ..common.indexing import divide
from .activations import activate, activation_gradients
from .records import Addresses, Epilogue, Steps, View
from .tiles import Bounds, Span, load_line, load_prefix, load_tile, store_words

Tiles = tuple[tl.tensor, ...]
Sources = tuple[Tiles, Tiles, tl.tensor, Bounds]
"""All that a tile of the result is made of: its inputs, its modulation and its border. Then its bounds."""


@triton.jit
def line_of(at: Addresses, steps: Steps, found: "Tiles", sample: tl.tensor, columns: "Span") -> "Tiles":
    """``(centre, gain, offset, act_arg)`` for each column, from the statistics that were ``found``.

    Then come the weight, the bias and the scale that went into them.
    """
    DTYPE: tl.constexpr = found[0].dtype
    weight = load_line(at.weight, steps.weight, sample, columns, 1, DTYPE)
    bias = load_line(at.bias, steps.bias, sample, columns, 0, DTYPE)
    scale = load_line(at.scale, steps.scale, sample, columns, 1, DTYPE)
    centre = found[0] - load_line(at.input_bias, steps.input_bias, sample, columns, 0, DTYPE)
    offset = (found[2] * weight + bias if len(found) > 2 else bias) * scale
    if steps.shift.dtype_code != 0 and len(steps.shift.rows) == 0:
        offset += load_line(at.shift, steps.shift, sample, columns, 0, DTYPE)
    if steps.act_arg.dtype_code != 0:
        arg = load_line(at.act_arg, steps.act_arg, sample, columns, 0, DTYPE)
    else:
        arg = from_bits(at.act_arg, DTYPE) + tl.full((1, 1), 0, DTYPE)
    return centre, found[1] * weight * scale, offset, arg, weight, bias, scale


@triton.jit
def no_statistics(columns: "Span", DTYPE: tl.constexpr) -> "Tiles":
    return tl.full(columns[0].shape, 0, DTYPE), tl.full(columns[0].shape, 1, DTYPE)


@triton.jit
def _load_varying(
    address: tl.tensor, view: View, sample: tl.tensor, rows: "Span", columns: "Span", DTYPE: tl.constexpr
) -> tl.tensor:
    if len(view.rows) == 0:
        return tl.full((1, 1), 0, DTYPE)
    else:
        return load_tile(address, view, sample, rows, columns)[0].to(DTYPE)


@triton.jit
def load_inputs(
    at: Addresses, steps: Steps, sample: tl.tensor, rows: "Span", columns: "Span", DTYPE: tl.constexpr
) -> "Tiles":
    """The input, the mask of where it shows, and the residual."""
    x, inside = load_tile(at.input, steps.input, sample, rows, columns)
    return x.to(DTYPE), inside, _load_varying(at.residual, steps.residual, sample, rows, columns, DTYPE)


@triton.jit
def load_modulation_at(
    at: Addresses, steps: Steps, sample: tl.tensor, rows: "Span", columns: "Span", DTYPE: tl.constexpr
) -> "Tiles":
    scale = _load_varying(at.scale, steps.scale, sample, rows, columns, DTYPE)
    return scale, _load_varying(at.shift, steps.scale if steps.alike else steps.shift, sample, rows, columns, DTYPE)


@triton.jit
def _repeated(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if tile.shape[0] == 1:
        return tile
    else:
        return tl.broadcast_to(tile[:, None, :], tile.shape[0], ROWS // tile.shape[0], tile.shape[1]).reshape(
            ROWS, tile.shape[1]
        )


@triton.jit
def load_modulation(
    at: Addresses, steps: Steps, sample: tl.tensor, bounds: "Bounds", rows: "Span", columns: "Span", DTYPE: tl.constexpr
) -> "Tiles":
    """That of adjacent rows. It reads one row of each run in which the modulation is constant."""
    ROWS: tl.constexpr = rows[0].shape[0]
    RUN: tl.constexpr = min(steps.repeats, ROWS)
    if RUN == 1:
        return load_modulation_at(at, steps, sample, rows, columns, DTYPE)
    else:
        firsts = bounds[0] + tl.arange(0, ROWS // RUN)[:, None] * RUN
        scale, shift = load_modulation_at(at, steps, sample, (firsts, firsts <= bounds[1]), columns, DTYPE)
        return _repeated(scale, ROWS), _repeated(shift, ROWS)


@triton.jit
def modulated(tile: tl.tensor, steps: Steps, modulation: "Tiles") -> tl.tensor:
    """A tile times the scale, if that varies from row to row."""
    return tile * modulation[0] if len(steps.scale.rows) > 0 else tile


@triton.jit
def _before_activation(
    centred: tl.tensor, steps: Steps, line: "Tiles", modulation: "Tiles", residual: tl.tensor
) -> tl.tensor:
    z = modulated(multiply_add(centred, line[1], line[2]) if steps.has_offset else centred * line[1], steps, modulation)
    if len(steps.shift.rows) > 0:
        z += modulation[1]
    if len(steps.residual.rows) > 0:
        z += residual
    return z


@triton.jit
def prefix_in(epilogue: Epilogue, bounds: "Bounds") -> tuple[tl.tensor, tl.tensor]:
    """For a prefix that only some tiles read: whether these rows of the result may show it, and whether no input."""
    _, place = divide(bounds[0], epilogue.period)
    last = place + (bounds[1] - bounds[0])
    return (place < epilogue.prefix_rows) | (last >= epilogue.period.value), last < epilogue.prefix_rows


@triton.jit
def load_sources(
    at: Addresses,
    steps: Steps,
    epilogue: Epilogue,
    sample: tl.tensor,
    bounds: "Bounds",
    rows: "Span",
    columns: "Span",
    DTYPE: tl.constexpr,
) -> "Sources":
    inputs = load_inputs(at, steps, sample, rows, columns, DTYPE)
    modulation = load_modulation(at, steps, sample, bounds, rows, columns, DTYPE)
    if epilogue.prefix.dtype_code == 0 or isinstance(epilogue.prefix_rows, tl.tensor):
        border = tl.full((1, 1), 0, tl.float32)
    else:
        border = load_prefix(at.prefix, epilogue.prefix, sample, rows, columns)
    return inputs, modulation, border, bounds


@triton.jit
def write_steps(
    result: tl.tensor,
    at: Addresses,
    steps: Steps,
    epilogue: Epilogue,
    sample: tl.tensor,
    rows: "Span",
    columns: "Span",
    centred: tl.tensor,
    line: "Tiles",
    sources: "Sources",
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
) -> None:
    """Write a tile of the result, from the input less its centre."""
    inputs, modulation, border, bounds = sources
    z = activate(_before_activation(centred, steps, line, modulation, inputs[2]), line[3], ACT, QUICK)
    words = narrow(z, numbers_at(result, epilogue.result.dtype_code).dtype.element_ty)
    if epilogue.bordered:
        words = tl.where(inputs[1], words, border.to(words.dtype))
    if isinstance(epilogue.prefix_rows, tl.tensor):
        if prefix_in(epilogue, bounds)[0]:  # Read this late, it takes no registers from the other tiles.
            words = tl.where(inputs[1], words, load_prefix(at.prefix, epilogue.prefix, sample, rows, columns))
    store_words(result, epilogue.result, sample, rows, columns, words)


@triton.jit
def undo_activation(
    grad: tl.tensor,
    centred: tl.tensor,
    steps: Steps,
    line: "Tiles",
    modulation: "Tiles",
    residual: tl.tensor,
    ACT: tl.constexpr,
    QUICK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From the gradient of the activation to that of ``z``, and to the terms of that of ``act_arg``."""
    z = _before_activation(centred, steps, line, modulation, residual)
    return activation_gradients(grad, z, line[3], ACT, QUICK)

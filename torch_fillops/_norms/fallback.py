"""Norms, their fused steps and their gradients from torch's differentiable operators.

They serve devices without kernels, and the derivatives that no kernel gives: forward mode and double backward.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.storage import format_of, in_format, in_order
from .._pad.operators import source_gradient
from .._pad.pad import pad
from ..geometry.integers import guard_or_false, suggested_order
from ..geometry.norm import NO_NORM, Matrices
from ..geometry.norm_steps import shape_at_rank
from ..kernels.norm.backward_records import Slot
from ..kernels.norm.records import Spread
from .activations import ACTIVATIONS, Arg
from .call import (
    BackwardCall,
    CheckedNorm,
    Norm,
    Operands,
    Running,
    check_call,
    gradient_order,
    operand_in,
    slots_in,
    spread_of,
)


def moments(input: Tensor, matrices: Matrices, dtype: torch.dtype, center: bool = True) -> tuple[Tensor, ...]:
    """The grouped input less its mean, then the mean, what rounding left out of it, and the variance."""
    x, dims = _grouped(input.to(dtype), matrices), _reduced(matrices)
    if not center:
        square = x.square().mean(dims, keepdim=True)
        return x, torch.zeros_like(square), torch.zeros_like(square), square
    pivot = x.detach().mean(dims, keepdim=True)
    offset = (x - pivot).mean(dims, keepdim=True)
    centred, mean = x - pivot - offset, pivot + offset
    return centred, mean, (pivot - mean + offset).detach(), centred.square().mean(dims, keepdim=True)


def norm_fallback(operands: Operands[Tensor], norm: Norm, keep: bool) -> tuple[Tensor, Tensor]:
    """The result, and the table of statistics if asked to ``keep`` it."""
    input, prefix = operands.input, operands.prefix
    checked = check_call(operands, input.stride(), norm)
    result, table = before_pad(operands, norm, checked)
    order = suggested_order(input.shape, input.stride())
    if norm.pad or prefix is not None:
        result = pad(result, norm.pad, norm.pad_mode, prefix=prefix, memory_format=format_of(order))
    elif norm.kind == NO_NORM and norm.act is None:  # It may still be a view of the input.
        result = result.clone()
    kept = torch.stack([*map(_flattened, table)]).detach() if keep else input.new_empty(0)
    return in_order(result, order), kept


def norm_decomposed(operands: Operands[Tensor], norm: Norm, keep: bool) -> tuple[Tensor, Tensor]:
    """``norm_fallback`` for exported programs. Their compilers take the statistics of ``var_mean`` in one pass."""
    input, prefix, table = operands.input, operands.prefix, []
    checked = check_call(operands, input.stride(), norm)
    if operands.mean is None and norm.kind != NO_NORM:
        x = _grouped(_plus(input.to(checked.sums), operands.input_bias), checked.matrices)
        if norm.kind == "channel_rms":
            mean = torch.zeros_like(variance := x.square().mean(_reduced(checked.matrices), keepdim=True))
        else:
            variance, mean = torch.var_mean(x, _reduced(checked.matrices), correction=0, keepdim=True)
        table = [
            _flattened(row) for row in (mean, (variance + (norm.eps or 0)).rsqrt(), torch.zeros_like(mean), variance)
        ]
        operands, norm = operands._replace(mean=table[0], spread=table[1]), norm._replace(eps=None)
    result, _ = before_pad(operands, norm, checked)
    if norm.pad or prefix is not None:
        result = pad(result, norm.pad, norm.pad_mode, prefix=prefix)
    result = in_format(result, suggested_order(input.shape, input.stride()), copy=result is input)
    return result, torch.stack(table).detach() if keep else input.new_empty(0)


def before_pad(operands: Operands[Tensor], norm: Norm, checked: CheckedNorm) -> tuple[Tensor, list[Tensor]]:
    """The result of all other steps, in any layout, and the rows of the table."""
    table: list[Tensor]
    if norm.kind == NO_NORM:
        normalised, table = _plus(operands.input.to(checked.sums), operands.input_bias), []
    else:
        _, grouped, _, table = _normalise(operands, norm, checked)
        normalised = _ungrouped(grouped, checked.matrices)
    _, z = _steps(normalised, operands)
    return ACTIVATIONS[norm.act].forward(z, _act_arg(operands, norm, z)).to(norm.dtype), table


def gradients_fallback(call: BackwardCall) -> list[Tensor]:
    """It computes the statistics again instead of reading the table, so that they have a graph."""
    grad, _, operands, norm, prefix_size, wanted = call
    checked = check_call(operands, operands.input.stride(), norm.unpadded())
    matrices, dims, activation = checked.matrices, _reduced(checked.matrices), ACTIVATIONS[norm.act]
    centred, normalised, inv_std, _ = _normalise(operands, norm, checked)
    n = _ungrouped(normalised, matrices)
    y, z = _steps(n, operands)
    arg, grad = _act_arg(operands, norm, z), grad.to(checked.sums)
    grad = source_gradient(grad, norm.pad, norm.pad_mode, 2, prefix_size) if norm.pad or prefix_size else grad
    slope = activation.slope(z, arg)
    d = torch.where(slope.bool(), grad, 0) if activation.is_gate else grad * slope
    e = _times(d, operands.scale)
    weighted = corrected = _grouped(_times(e, operands.weight), matrices)
    if operands.mean is None and norm.kind != NO_NORM:
        corrected = corrected - normalised * (weighted * normalised).mean(dims, keepdim=True)
        corrected = corrected if norm.kind == "channel_rms" else corrected - weighted.mean(dims, keepdim=True)
    of_input = _ungrouped(corrected * inv_std, matrices)
    terms: dict[Slot, Callable[[], Tensor]] = {
        Slot.INPUT: lambda: of_input,
        Slot.WEIGHT: lambda: e * n,
        Slot.BIAS: lambda: e,
        Slot.INPUT_BIAS: lambda: of_input,
        Slot.SCALE: lambda: d * y,
        Slot.SHIFT: lambda: d,
        Slot.ACT_ARG: lambda: grad * (activation.by_arg or activation.slope)(z, arg),
        Slot.RESIDUAL: lambda: d,
        Slot.MEAN: lambda: -weighted * inv_std,
        Slot.SPREAD: lambda: weighted * centred * (1 if norm.eps is None else -0.5 * inv_std**3),
        Slot.OFFSET: lambda: weighted,
    }

    def gradient(slot: Slot) -> Tensor:
        operand = operand_in(operands, slot)
        term = terms[slot]()
        total = _flattened(term.sum(dims, keepdim=True)) if slot >= Slot.MEAN else _summed_to(term, operand)
        total = total.reshape(operand.shape).to(operand.dtype, copy=True)  # No two may share memory.
        return in_order(total, gradient_order(operand, operands.input.shape, operands.input.stride()))

    return [gradient(slot) for slot in slots_in(wanted)]


def update_running(
    running: Running, table: Tensor, input: Tensor, write: Callable[[Tensor, Tensor], object] = Tensor.copy_
) -> None:
    """Blend in the statistics of ``input``. Where every sample has its own, their average counts."""
    if input.numel():
        blend_running(running, table, input.numel() // table.shape[1], write)


def blend_running(
    running: Running, rows: Tensor, count: int, write: Callable[[Tensor, Tensor], object] = Tensor.copy_
) -> None:
    """The first of the ``rows`` has the means and the last the variances, of ``count`` elements each."""
    mean, *_, variance = rows.unflatten(1, (-1, running.mean.shape[0])).mean(1)
    for old, new in ((running.mean, mean), (running.var, variance + variance / (count - 1))):
        write(old, (1 - running.momentum) * old.to(new.dtype) + running.momentum * new)


def _grouped(tensor: Tensor, matrices: Matrices) -> Tensor:
    """A view as ``[B, groups, members, *F]``. Batched gradients have no ``unflatten``."""
    batch, _, *field = matrices.shape
    if matrices.strided:
        return tensor.reshape(batch, matrices.members, matrices.groups, *field).transpose(1, 2)
    return tensor.reshape(batch, matrices.groups, matrices.members, *field)


def _ungrouped(tensor: Tensor, matrices: Matrices) -> Tensor:
    return (tensor.transpose(1, 2) if matrices.strided else tensor).reshape(matrices.shape)


def _reduced(matrices: Matrices) -> list[int]:
    """The dims of that view which a statistic covers."""
    return [2, *(dim and dim + 1 for dim in matrices.rows)]


def _flattened(statistics: Tensor) -> Tensor:
    """From the dims of that view to the order of a table: samples, then any frames, then groups."""
    return statistics.movedim(1, -1).reshape(statistics.numel())


def _normalise(
    operands: Operands[Tensor], norm: Norm, checked: CheckedNorm
) -> tuple[Tensor, Tensor, Tensor | float, list[Tensor]]:
    """The grouped input centred and then normalised, ``inv_std``, and the rows of the table if it computed them."""
    matrices, dtype = checked.matrices, checked.sums
    input = _plus(operands.input.to(dtype), operands.input_bias)
    x, dims = _grouped(input, matrices), _reduced(matrices)
    if norm.kind == NO_NORM:
        return x, x, 1.0, []
    if operands.mean is None or operands.spread is None:
        centred, mean, rest, variance = moments(input, matrices, dtype, norm.kind != "channel_rms")
        inv_std = (variance + (norm.eps or 0)).rsqrt()
        return centred, centred * inv_std, inv_std, [mean, inv_std, -rest * inv_std, variance]
    batch, groups, *others = (1 if dim in dims else size for dim, size in enumerate(x.shape))

    def unflattened(vector: Tensor) -> Tensor:
        return vector.to(dtype).reshape(batch, *others, groups).movedim(-1, 1)

    centred, spread = x - unflattened(operands.mean), unflattened(operands.spread)
    if norm.eps is None:
        inv_std = spread
    elif spread_of(operands, norm) is Spread.VARIANCE_OR_ONE:
        inv_std = torch.where(spread == 1, spread, spread + norm.eps).rsqrt()
    else:
        inv_std = (spread + norm.eps).rsqrt()
    scaled, offset = centred * inv_std, operands.offset
    return centred, scaled if offset is None else scaled + unflattened(offset), inv_std, []


def _steps(normalised: Tensor, operands: Operands[Tensor]) -> tuple[Tensor, Tensor]:
    """What the scale multiplies, and what the activation takes."""
    y = _plus(_times(normalised, operands.weight), operands.bias)
    return y, _plus(_plus(_times(y, operands.scale), operands.shift), operands.residual)


def _act_arg(operands: Operands[Tensor], norm: Norm, like: Tensor) -> Arg:
    return norm.number if operands.act_arg is None else _enlarged(operands.act_arg, like)


def _plus(tensor: Tensor, operand: Tensor | None) -> Tensor:
    return tensor if operand is None else tensor + _enlarged(operand, tensor)


def _times(tensor: Tensor, operand: Tensor | None) -> Tensor:
    return tensor if operand is None else tensor * _enlarged(operand, tensor)


def _enlarged(operand: Tensor, like: Tensor) -> Tensor:
    """An operand in the dtype of ``like``, and in a shape that broadcasts to it."""
    tensor = operand.to(like.dtype).reshape(shape_at_rank(operand.shape, like.dim()))
    for dim, (few, many) in enumerate(zip(tensor.shape, like.shape, strict=True)):
        if not (guard_or_false(few == 1) or guard_or_false(few == many)):
            tensor = tensor.repeat_interleave(many // few, dim)
    return tensor


def _summed_to(terms: Tensor, operand: Tensor) -> Tensor:
    """The inverse of ``_enlarged`` for gradients, with an operand's elements in their order."""
    shape, summed = [], []  # type: list[int], list[int]
    for few, many in zip(shape_at_rank(operand.shape, terms.dim()), terms.shape, strict=True):
        shape.append(few)
        if not guard_or_false(few == many):
            summed.append(len(shape))
            shape.append(many // few)
    return terms.reshape(shape).sum(summed) if summed else terms

"""Norms and their gradients from torch's differentiable operators.

They serve devices without kernels, and the derivatives that no kernel gives: forward mode and double backward.
"""

import torch
from torch import Tensor

from .._core.storage import in_order
from .._pad.pad import pad, source_gradient
from ..geometry.integers import channels_last, suggested_order
from ..geometry.norm import Matrices
from .activations import ACTIVATIONS
from .call import BackwardCall, CheckedNorm, Norm, NormGradients, Operands, Running, check_call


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
    input, weight, bias, prefix, *_ = operands
    checked = check_call(operands, input.stride(), norm)
    _, normalised, _, table = _normalise(operands, norm, checked)
    z = _affine(_ungrouped(normalised, checked.matrices), weight, bias)
    result, order = ACTIVATIONS[norm.act].forward(z).to(norm.dtype), suggested_order(input.shape, input.stride())
    if norm.pad or prefix is not None:
        is_last = input.dim() > 3 and order == channels_last(input.dim())
        layout = (torch.channels_last, torch.channels_last_3d)[input.dim() - 4] if is_last else torch.contiguous_format
        result = pad(result, norm.pad, norm.pad_mode, prefix=prefix, memory_format=layout)
    kept = torch.stack(table).flatten(1).detach() if keep else input.new_empty(0)
    return in_order(result, order), kept


def gradients_fallback(call: BackwardCall) -> NormGradients:
    """It computes the statistics again instead of reading the table, so that they have a graph."""
    grad, _, operands, norm, prefix_size, for_input, for_others = call
    input, weight, bias, _, mean, *_ = operands
    checked = check_call(operands, input.stride(), norm.unpadded())
    matrices, dims = checked.matrices, _reduced(checked.matrices)
    centred, normalised, inv_std, _ = _normalise(operands, norm, checked)
    n = _ungrouped(normalised, matrices)
    d = source_gradient(grad, norm.pad, norm.pad_mode, 2, prefix_size) if norm.pad or prefix_size else grad
    d = ACTIVATIONS[norm.act].backward(d.to(checked.sums), _affine(n, weight, bias))
    weighted = _grouped(_affine(d, weight, None), matrices)
    of_input = of_weight = of_bias = None
    if for_input:
        corrected = weighted
        if mean is None:
            corrected = corrected - normalised * (weighted * normalised).mean(dims, keepdim=True)
            corrected = corrected if norm.kind == "channel_rms" else corrected - weighted.mean(dims, keepdim=True)
        gradient = _ungrouped(corrected * inv_std, matrices).to(input.dtype)
        of_input = in_order(gradient, suggested_order(input.shape, input.stride()))
    if for_others and norm.eps is None:
        of_weight, of_bias = (terms.sum(dims).flatten() for terms in (weighted * centred, weighted))
    elif for_others:
        others = [0, *range(2, input.dim())]
        of_weight = None if weight is None else (d * n).sum(others).to(weight.dtype)
        of_bias = None if bias is None else d.sum(others).to(bias.dtype)
    return of_input, of_weight, of_bias


def update_running(running: Running, table: Tensor, input: Tensor) -> None:
    """Blend in the statistics of ``input``. Where every sample has its own, their average counts."""
    if not input.numel():
        return
    count = input.numel() // table.shape[1]
    mean, *_, variance = table.unflatten(1, (-1, running.mean.shape[0])).mean(1)
    for old, new in ((running.mean, mean), (running.var, variance + variance / (count - 1))):
        old.copy_((1 - running.momentum) * old.to(new.dtype) + running.momentum * new)


def _grouped(tensor: Tensor, matrices: Matrices) -> Tensor:
    """A view as ``[B, groups, members, *F]``."""
    if matrices.strided:
        return tensor.unflatten(1, (matrices.members, matrices.groups)).transpose(1, 2)
    return tensor.unflatten(1, (matrices.groups, matrices.members))


def _ungrouped(tensor: Tensor, matrices: Matrices) -> Tensor:
    return (tensor.transpose(1, 2) if matrices.strided else tensor).flatten(1, 2)


def _reduced(matrices: Matrices) -> list[int]:
    """The dims of that view which a statistic covers."""
    return [2, *(dim and dim + 1 for dim in matrices.rows)]


def _normalise(
    operands: Operands[Tensor], norm: Norm, checked: CheckedNorm
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """The grouped input centred and then normalised, ``inv_std``, and the rows of the table if it computed them."""
    input, matrices, dtype = operands.input, checked.matrices, checked.sums
    if operands.mean is None or operands.spread is None:
        centred, mean, rest, variance = moments(input, matrices, dtype, norm.kind != "channel_rms")
        inv_std = (variance + (norm.eps or 0)).rsqrt()
        return centred, centred * inv_std, inv_std, [mean, inv_std, -rest * inv_std, variance]
    x, dims = _grouped(input.to(dtype), matrices), _reduced(matrices)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    centred, spread = x - operands.mean.to(dtype).reshape(shape), operands.spread.to(dtype).reshape(shape)
    inv_std = spread if norm.eps is None else (spread + norm.eps).rsqrt()
    scaled = centred * inv_std
    return centred, scaled if operands.shift is None else scaled + operands.shift.to(dtype).reshape(shape), inv_std, []


def along_channels(vector: Tensor, like: Tensor) -> Tensor:
    """A number for each channel, in the dtype of ``like`` and a shape that broadcasts to it."""
    return vector.to(like.dtype).reshape(like.shape[1], *[1] * (like.dim() - 2))


def _affine(tensor: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    tensor = tensor if weight is None else tensor * along_channels(weight, tensor)
    return tensor if bias is None else tensor + along_channels(bias, tensor)

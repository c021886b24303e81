"""Norms and their gradients from differentiable operators: the plain path, and the derivatives that no kernel gives."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._norm_call import Checked, Norm, Operands, Running, check_call
from ._pad import pad, source_gradient
from ._storage import check_storage
from .geometry.integers import channels_last, dense_strides, reach, suggested_order
from .geometry.norm import Matrices

ACTIVATIONS: dict[str | None, Any] = {None: lambda z: z, "relu": F.relu, "silu": F.silu, "gelu": F.gelu}


def check_storages(*tensors: Tensor | None) -> None:
    """torch's own operators would read freed memory."""
    for tensor in tensors:
        if tensor is not None:
            check_storage(tensor, reach(tensor.shape, tensor.stride()))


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


def norm_with_torch(operands: Operands, norm: Norm, keep: bool) -> tuple[Tensor, Tensor]:
    """The result, and the table of statistics if asked to ``keep`` it."""
    input, weight, bias, prefix, *_ = operands
    checked = check_call(operands, input.stride(), norm)
    _, normalised, _, table = _normalise(operands, norm, checked)
    z = _affine(_ungrouped(normalised, checked.matrices), weight, bias)
    result, order = ACTIVATIONS[norm.act](z).to(norm.dtype), suggested_order(input.shape, input.stride())
    if norm.pad or prefix is not None:
        is_last = input.dim() > 3 and order == channels_last(input.dim())
        layout = (torch.channels_last, torch.channels_last_3d)[input.dim() - 4] if is_last else torch.contiguous_format
        result = pad(result, norm.pad, norm.pad_mode, prefix=prefix, memory_format=layout)
    kept = torch.stack(table).flatten(1).detach() if keep else input.new_empty(0)
    return in_order(result, order), kept


def gradients_with_torch(
    grad: Tensor, operands: Operands, norm: Norm, prefix_size: int, for_input: bool, for_others: bool
) -> tuple[Tensor | None, ...]:
    """What ``_norm_backward.gradients`` gives. It measures the input again, so that the statistics have a graph."""
    input, weight, bias, _, mean, *_ = operands
    checked = check_call(operands, input.stride(), norm._replace(pad=(), pad_mode="constant"))
    matrices, dims = checked.matrices, _reduced(checked.matrices)
    centred, normalised, inv_std, _ = _normalise(operands, norm, checked)
    n = _ungrouped(normalised, matrices)
    d = source_gradient(grad, norm.pad, norm.pad_mode, 2, prefix_size) if norm.pad or prefix_size else grad
    d = _before_activation(d.to(checked.sums), _affine(n, weight, bias), norm.act)
    weighted = _grouped(_affine(d, weight, None), matrices)
    results: list[Tensor | None] = [None, None, None]
    if for_input:
        pulled = weighted
        if mean is None:
            pulled = pulled - normalised * (weighted * normalised).mean(dims, keepdim=True)
            pulled = pulled if norm.kind == "channel_rms" else pulled - weighted.mean(dims, keepdim=True)
        gradient = _ungrouped(pulled * inv_std, matrices).to(input.dtype)
        results[0] = in_order(gradient, suggested_order(input.shape, input.stride()))
    if for_others and norm.eps is None:
        results[1:] = [terms.sum(dims).flatten() for terms in (weighted * centred, weighted)]
    elif for_others:
        others = [0, *range(2, input.dim())]
        results[1] = None if weight is None else (d * n).sum(others).to(weight.dtype)
        results[2] = None if bias is None else d.sum(others).to(bias.dtype)
    return tuple(results)


def update_running(running: Running, table: Tensor, count: int) -> None:
    """Blend in the statistics of ``count`` cells each. Where every sample has its own, their average counts."""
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


def _normalise(operands: Operands, norm: Norm, checked: Checked) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """The grouped input centred and then normalised, ``inv_std``, and the rows of the table if it was measured."""
    input, matrices, dtype = operands.input, checked.matrices, checked.sums
    if operands.mean is None:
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


def _before_activation(grad: Tensor, z: Tensor, act: str | None) -> Tensor:
    if act == "relu":
        return torch.where(z <= 0, 0, grad)
    if act == "silu":
        return grad * z.sigmoid() * (1 + z * (-z).sigmoid())
    if act == "gelu":
        return grad * (0.5 + 0.5 * (z * math.sqrt(0.5)).erf() + z * (-0.5 * z * z).exp() / math.sqrt(2 * math.pi))
    return grad


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """With exactly the strides of a dense tensor in this order. ``contiguous`` would leave those of unit dims."""
    if tensor.stride() == dense_strides(tensor.shape, order):
        return tensor
    outermost_first = order[::-1]
    dense = tensor.permute(outermost_first).clone(memory_format=torch.contiguous_format)
    return dense.permute([outermost_first.index(dim) for dim in range(tensor.dim())])

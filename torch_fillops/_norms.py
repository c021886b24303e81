"""``group_norm``, ``instance_norm``, ``batch_norm`` and ``channel_norm``."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._arguments import as_float, as_int, as_ints
from ._backend import autocasts
from ._norm_call import Norm, Operands, Running, check_activation
from ._norm_shortcuts import Call, NormOperator
from ._pad import mode_names
from .errors import ArgumentError

Widths = Sequence[SupportsIndex] | None
Modes = str | Sequence[str]


def group_norm(
    input: Tensor,
    num_groups: SupportsIndex,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    strided: bool = False,
    per_frame: bool = False,
    act: str | None = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.group_norm`` of ``[B, C, *F]``, and a tail in the pass that writes the result.

    A group is adjacent channels, or every ``num_groups``-th channel if ``strided``. With ``per_frame``, each index of
    dim 2 has statistics of its own.

    The tail gives ``pad(act(normalised), pad, pad_mode, prefix=prefix)``. ``act`` is None, ``"relu"``, ``"silu"`` or
    ``"gelu"``. ``prefix`` is cast to the dtype of the result, and goes before it along dim 2, not normalised. The
    result is channels-last if ``input`` is.

    >>> group_norm(torch.tensor([[[1.0, 3.0], [10.0, 50.0]]]), 2, eps=0, act="relu", pad=(0, 1), pad_mode="replicate")
    tensor([[[0., 1., 1.],
             [0., 1., 1.]]])
    """
    groups, eps = as_int(num_groups, "num_groups"), as_float(eps, "eps")
    return _GROUP_NORM(input, groups, weight, bias, eps, strided, per_frame, *_tail(act, pad, pad_mode), prefix)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    act: str | None = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.instance_norm`` of ``[B, C, *F]``, with the tail that ``group_norm`` describes.

    >>> instance_norm(torch.tensor([[[1.0, 3.0]]]), eps=0, prefix=torch.tensor([[[7.0]]]))
    tensor([[[ 7., -1.,  1.]]])
    """
    options = (use_input_stats, as_float(momentum, "momentum"), as_float(eps, "eps"), *_tail(act, pad, pad_mode))
    return _INSTANCE_NORM(input, running_mean, running_var, weight, bias, *options, prefix)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    act: str | None = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.batch_norm`` of ``[B, C, *F]``, with the tail that ``group_norm`` describes.

    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> batch_norm(torch.tensor([[1.0], [3.0]]), mean, var, training=True, momentum=1).round().tolist(), mean, var
    ([[-1.0], [1.0]], tensor([2.]), tensor([2.]))
    """
    options = (training, as_float(momentum, "momentum"), as_float(eps, "eps"), *_tail(act, pad, pad_mode))
    return _BATCH_NORM(input, running_mean, running_var, weight, bias, *options, prefix)


def channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    center: bool = False,
    act: str | None = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
) -> Tensor:
    """Normalise each position of ``[B, C, *F]`` over C, with the tail that ``group_norm`` describes.

    This is the RMS norm ``x / sqrt(mean(x^2) + eps)``. With ``center`` it is a layer norm: the mean goes first.

    >>> channel_norm(torch.tensor([[1.0, 7.0]]), eps=0)
    tensor([[0.2000, 1.4000]])
    """
    return _CHANNEL_NORM(input, weight, bias, as_float(eps, "eps"), center, *_tail(act, pad, pad_mode), prefix)


def _tail(act: str | None, pad: Widths, pad_mode: Modes) -> tuple[Any, ...]:
    check_activation(act)
    modes = pad_mode if type(pad_mode) is str else ",".join(mode_names(pad_mode))
    return act, None if pad is None else as_ints(pad, "pad"), modes


def _call(
    operands: tuple[Any, ...],
    statistics: tuple[Any, ...],
    dtype: torch.dtype,
    running: Running | None,
    act: str | None = None,
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
    prefix: Tensor | None = None,
) -> Call:
    """``operands`` are those of ``Operands`` but the prefix, and ``statistics`` the first four fields of ``Norm``."""
    if prefix is not None and prefix.dtype != dtype:
        prefix = prefix.to(dtype)
    norm = Norm(*statistics, act, tuple(pad) if pad else (), pad_mode, dtype)  # type: ignore[call-arg]
    return Operands(operands[0], operands[1], operands[2], prefix, *operands[3:]), norm, running


def _autocast_dtype(input: Tensor) -> torch.dtype:
    """Except on a CPU, autocast runs torch's group and layer norms in fp32."""
    return torch.float32 if input.itemsize == 2 and not input.is_cpu and autocasts(input) else input.dtype


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    strided: bool = False,
    per_frame: bool = False,
    *tail: Any,
) -> Call:
    statistics = ("frame" if per_frame else "group", num_groups, strided, eps)
    return _call((input, weight, bias), statistics, _autocast_dtype(input), None, *tail)


def _channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    center: bool = False,
    *tail: Any,
) -> Call:
    statistics = ("channel_layer" if center else "channel_rms", None, False, eps)
    return _call((input, weight, bias), statistics, _autocast_dtype(input), None, *tail)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *tail: Any,
) -> Call:
    kind = "instance" if use_input_stats else None
    return _tracked((input, weight, bias), kind, running_mean, running_var, momentum, eps, tail)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *tail: Any,
) -> Call:
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    # torch's batch norm counts only the elements of these two.
    weight = weight if weight is None or weight.dim() == 1 else weight.flatten()
    bias = bias if bias is None or bias.dim() == 1 else bias.flatten()
    kind = "batch" if training else None
    return _tracked((input, weight, bias), kind, running_mean, running_var, momentum, eps, tail)


def _tracked(
    operands: tuple[Any, ...],
    kind: str | None,
    mean: Tensor | None,
    var: Tensor | None,
    momentum: float,
    eps: float,
    tail: tuple[Any, ...],
) -> Call:
    """A norm that measures statistics of this ``kind`` and updates any running ones. Without a kind it uses those."""
    input, running = operands[0], None
    if (mean is None) != (var is None):
        raise ArgumentError("running_mean and running_var must both be tensors, or both be None")
    if mean is not None and var is not None:
        if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
            raise RuntimeError("running_mean and running_var get no gradient, and must not require one: detach them")
        running = Running(mean, var, momentum)
    if kind is None:
        if running is None:
            raise ArgumentError("running_mean and running_var must be given unless the input's statistics are used")
        return _call((*operands, mean, var), ("batch", None, False, eps), input.dtype, None, *tail)
    return _call(operands, (kind, None, False, eps), input.dtype, running, *tail)


_AFFINE = "Tensor? weight=None, Tensor? bias=None"
_TAIL = 'str? act=None, SymInt[]? pad=None, str pad_mode="constant", Tensor? prefix=None) -> Tensor'
_GROUP_NORM = NormOperator(
    f"group_norm(Tensor input, SymInt num_groups, {_AFFINE}, float eps=1e-05, bool strided=False, "
    f"bool per_frame=False, {_TAIL}",
    _group_norm,
)
_INSTANCE_NORM = NormOperator(
    f"instance_norm(Tensor input, Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, {_AFFINE}, "
    f"bool use_input_stats=True, float momentum=0.1, float eps=1e-05, {_TAIL}",
    _instance_norm,
)
_BATCH_NORM = NormOperator(
    f"batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, {_AFFINE}, bool training=False, "
    f"float momentum=0.1, float eps=1e-05, {_TAIL}",
    _batch_norm,
)
_CHANNEL_NORM = NormOperator(
    f"channel_norm(Tensor input, {_AFFINE}, float eps=1e-05, bool center=False, {_TAIL}", _channel_norm
)

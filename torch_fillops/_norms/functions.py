"""The four norms and ``epilogue``, which all take the keywords of the fused steps."""

from collections.abc import Sequence
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch import Tensor

from .._core.arguments import as_float, as_int, as_ints, check_tensor
from .._pad.pad import FLAT_WIDTHS, Modes, mode_names
from .activations import check_activation
from .public_operators import BATCH_NORM, CHANNEL_NORM, EPILOGUE, GROUP_NORM, INSTANCE_NORM

Widths = Sequence[SupportsIndex] | None
ActArg = Tensor | SupportsFloat | None


def group_norm(
    input: Tensor,
    num_groups: SupportsIndex,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    strided: bool = False,
    per_frame: bool = False,
    input_bias: Tensor | None = None,
    stats: Sequence[Tensor] | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    act: str | None = None,
    act_arg: ActArg = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.group_norm`` of ``[B, C, *F]``, with the steps of ``epilogue`` around it.

    The result is ``pad(act(norm(input + input_bias) * scale + shift + residual), pad, pad_mode, prefix=prefix)``.
    A group is adjacent channels, or every ``num_groups``-th channel if ``strided``. With ``per_frame``, each index of
    dim 2 has statistics of its own. Any ``stats`` are a ``(mean, inv_std)`` as ``norm_stats`` gives, and stand in for
    those of ``input + input_bias``.

    >>> group_norm(torch.tensor([[[1.0, 3.0], [10.0, 50.0]]]), 2, eps=0, act="relu", pad=(0, 1), pad_mode="replicate")
    tensor([[[0., 1., 1.],
             [0., 1., 1.]]])
    """
    groups, eps = as_int(num_groups, "num_groups"), as_float(eps, "eps")
    act_arg, widths, modes = _options(act, act_arg, pad, pad_mode)
    steps = (act, widths, modes, prefix, None if stats is None else _pair(stats), input_bias, scale, shift, residual)
    return GROUP_NORM((input, groups, weight, bias, eps, strided, per_frame, *steps, out_dtype), act_arg, out)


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
    input_bias: Tensor | None = None,
    stats: Sequence[Tensor] | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    act: str | None = None,
    act_arg: ActArg = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.instance_norm`` of ``[B, C, *F]``, with the steps and ``stats`` of ``group_norm``.

    With ``stats``, it updates no running statistics.

    >>> instance_norm(torch.tensor([[[1.0, 3.0]]]), eps=0, prefix=torch.tensor([[[7.0]]]))
    tensor([[[ 7., -1.,  1.]]])
    """
    options = (use_input_stats, as_float(momentum, "momentum"), as_float(eps, "eps"))
    act_arg, widths, modes = _options(act, act_arg, pad, pad_mode)
    steps = (act, widths, modes, prefix, None if stats is None else _pair(stats), input_bias, scale, shift, residual)
    return INSTANCE_NORM((input, running_mean, running_var, weight, bias, *options, *steps, out_dtype), act_arg, out)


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
    input_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    act: str | None = None,
    act_arg: ActArg = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.batch_norm`` of ``[B, C, *F]``, with the steps of ``epilogue`` around it.

    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> batch_norm(torch.tensor([[1.0], [3.0]]), mean, var, training=True, momentum=1).round().tolist(), mean, var
    ([[-1.0], [1.0]], tensor([2.]), tensor([2.]))
    """
    act_arg, widths, modes = _options(act, act_arg, pad, pad_mode)
    steps = (act, widths, modes, prefix, input_bias, scale, shift, residual, out_dtype)
    args = (
        running_mean,
        running_var,
        weight,
        bias,
        training,
        as_float(momentum, "momentum"),
        as_float(eps, "eps"),
        *steps,
    )
    if isinstance(input, Tensor) and input.dim() == 1 and input.shape[0] == 0 and pad is None and prefix is None:
        # torch takes this as an empty batch, with as many channels as the other tensors have.
        channels = next((vector.numel() for vector in args[:4] if isinstance(vector, Tensor)), 0)
        return BATCH_NORM((input.view(0, channels), *args), act_arg, out).flatten()
    return BATCH_NORM((input, *args), act_arg, out)


def channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    center: bool = False,
    input_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    act: str | None = None,
    act_arg: ActArg = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Normalise each position of ``[B, C, *F]`` over C, with the steps of ``epilogue`` around it.

    This is the RMS norm ``x / sqrt(mean(x^2) + eps)``. With ``center`` it is a layer norm: the mean goes first.

    >>> channel_norm(torch.tensor([[1.0, 7.0]]), eps=0)
    tensor([[0.2000, 1.4000]])
    """
    act_arg, widths, modes = _options(act, act_arg, pad, pad_mode)
    steps = (act, widths, modes, prefix, input_bias, scale, shift, residual, out_dtype)
    return CHANNEL_NORM((input, weight, bias, as_float(eps, "eps"), center, *steps), act_arg, out)


def epilogue(
    input: Tensor,
    *,
    input_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    act: str | None = None,
    act_arg: ActArg = None,
    pad: Widths = None,
    pad_mode: Modes = "constant",
    prefix: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``pad(act((input + input_bias) * scale + shift + residual), pad, pad_mode, prefix=prefix)`` in one pass.

    ``input`` is ``[B, C, *F]``. Arithmetic is in at least fp32, and is rounded once. Every tensor but ``out`` gets a
    gradient.

    - ``input_bias`` is ``[C]`` or ``[B, C]``. So are ``scale`` and ``shift``, or they have the input's rank and sizes
      that divide its own, and are enlarged as by nearest upsampling. ``residual`` has the input's shape.
    - ``act`` is ``"relu"``, ``"relu6"``, ``"leaky_relu"``, ``"elu"``, ``"silu"``, ``"gelu"``, ``"gelu_tanh"``,
      ``"hardswish"``, ``"mish"``, ``"tanh"`` or ``"snake"``. ``act_arg``, a number or ``[C]``, is the slope of
      ``leaky_relu`` or the alpha of ``elu`` or ``snake``.
    - ``prefix`` is cast to the dtype of the result, and goes before it along dim 2.
    - The result has ``out_dtype`` if that is given, and is channels-last if ``input`` is. Or it is written to ``out``,
      which may be any view. Without a pad or a prefix, that may be ``input`` or ``residual`` itself.

    >>> x, skip = torch.tensor([[[1.0, -3.0]]]), torch.tensor([[[10.0, 0.0]]])
    >>> epilogue(x, input_bias=torch.tensor([1.0]), residual=skip, act="leaky_relu", act_arg=0.5, pad=(1, 0))
    tensor([[[ 0., 12., -1.]]])
    """
    act_arg, widths, modes = _options(act, act_arg, pad, pad_mode)
    return EPILOGUE((input, act, widths, modes, prefix, input_bias, scale, shift, residual, out_dtype), act_arg, out)


def as_act_arg(act_arg: ActArg) -> Tensor | float | None:
    return act_arg if act_arg is None or isinstance(act_arg, Tensor) else as_float(act_arg, "act_arg")


def _options(act: str | None, act_arg: ActArg, pad: Widths, pad_mode: Modes) -> tuple[Any, tuple[int, ...] | None, str]:
    """The last three arguments as the operators take them."""
    if act is not None:
        check_activation(act)
    modes = pad_mode if type(pad_mode) is str else ",".join(mode_names(pad_mode))
    widths = None if pad is None else as_ints(pad, "pad", FLAT_WIDTHS)
    return None if act_arg is None else as_act_arg(act_arg), widths, modes


def _pair(stats: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(stats, (tuple, list)) or len(stats) != 2:
        raise TypeError(f"stats must be a pair (mean, inv_std), got {type(stats).__name__}")
    check_tensor(stats[0], "the mean in stats")
    check_tensor(stats[1], "the inv_std in stats")
    return list(stats)

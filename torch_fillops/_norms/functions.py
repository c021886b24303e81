"""``group_norm``, ``instance_norm``, ``batch_norm`` and ``channel_norm``."""

from collections.abc import Sequence
from typing import SupportsIndex

from torch import Tensor

from .._core.arguments import as_float, as_int, as_ints
from .._pad.pad import FLAT_WIDTHS, Modes, mode_names
from .activations import check_activation
from .public_operators import BATCH_NORM, CHANNEL_NORM, GROUP_NORM, INSTANCE_NORM

Widths = Sequence[SupportsIndex] | None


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
    """``torch.nn.functional.group_norm`` of ``[B, C, *F]``, and an epilogue in the pass that writes the result.

    A group is adjacent channels, or every ``num_groups``-th channel if ``strided``. With ``per_frame``, each index of
    dim 2 has statistics of its own.

    The epilogue gives ``pad(act(normalised), pad, pad_mode, prefix=prefix)``. ``act`` is None, ``"relu"``, ``"silu"``
    or ``"gelu"``. ``prefix`` is cast to the dtype of the result, and goes before it along dim 2, not normalised. The
    result is channels-last if ``input`` is.

    >>> group_norm(torch.tensor([[[1.0, 3.0], [10.0, 50.0]]]), 2, eps=0, act="relu", pad=(0, 1), pad_mode="replicate")
    tensor([[[0., 1., 1.],
             [0., 1., 1.]]])
    """
    groups, eps = as_int(num_groups, "num_groups"), as_float(eps, "eps")
    return GROUP_NORM(input, groups, weight, bias, eps, strided, per_frame, *_epilogue(act, pad, pad_mode), prefix)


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
    """``torch.nn.functional.instance_norm`` of ``[B, C, *F]``, with the epilogue that ``group_norm`` describes.

    >>> instance_norm(torch.tensor([[[1.0, 3.0]]]), eps=0, prefix=torch.tensor([[[7.0]]]))
    tensor([[[ 7., -1.,  1.]]])
    """
    options = (use_input_stats, as_float(momentum, "momentum"), as_float(eps, "eps"), *_epilogue(act, pad, pad_mode))
    return INSTANCE_NORM(input, running_mean, running_var, weight, bias, *options, prefix)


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
    """``torch.nn.functional.batch_norm`` of ``[B, C, *F]``, with the epilogue that ``group_norm`` describes.

    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> batch_norm(torch.tensor([[1.0], [3.0]]), mean, var, training=True, momentum=1).round().tolist(), mean, var
    ([[-1.0], [1.0]], tensor([2.]), tensor([2.]))
    """
    if isinstance(input, Tensor) and input.dim() == 1 and input.shape[0] == 0 and pad is None and prefix is None:
        # torch takes this as an empty batch, with as many channels as the other tensors have.
        vectors = (running_mean, running_var, weight, bias)
        channels = next((vector.numel() for vector in vectors if isinstance(vector, Tensor)), 0)
        return batch_norm(input.view(0, channels), *vectors, training, momentum, eps, act=act).flatten()
    options = (training, as_float(momentum, "momentum"), as_float(eps, "eps"), *_epilogue(act, pad, pad_mode))
    return BATCH_NORM(input, running_mean, running_var, weight, bias, *options, prefix)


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
    """Normalise each position of ``[B, C, *F]`` over C, with the epilogue that ``group_norm`` describes.

    This is the RMS norm ``x / sqrt(mean(x^2) + eps)``. With ``center`` it is a layer norm: the mean goes first.

    >>> channel_norm(torch.tensor([[1.0, 7.0]]), eps=0)
    tensor([[0.2000, 1.4000]])
    """
    return CHANNEL_NORM(input, weight, bias, as_float(eps, "eps"), center, *_epilogue(act, pad, pad_mode), prefix)


def _epilogue(act: str | None, pad: Widths, pad_mode: Modes) -> tuple[str | None, tuple[int, ...] | None, str]:
    """These three arguments as the operators take them."""
    if act is not None:
        check_activation(act)
    modes = pad_mode if type(pad_mode) is str else ",".join(mode_names(pad_mode))
    return act, None if pad is None else as_ints(pad, "pad", FLAT_WIDTHS), modes

"""The operators of the four norms: their schemas, and the call of ``_norm`` that each comes down to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat.dispatcher import parameters_in_schema
from .._core.arguments import check_tensor
from .._core.backend import autocasts
from .._library.declaration import Composite, Declaration, Role
from .._library.declare import declare
from .._library.dispatch import shortcut
from ..errors import ArgumentError
from ..geometry.integers import check_int64
from .call import Norm, NormCall, Operands, Running
from .operators import norm_route, through_operator


def _declare(schema: str, roles: Mapping[str, Role], parse: Callable[..., NormCall]) -> Callable[..., Tensor]:
    """Declare a public norm, and give the function that calls it. That takes all the operator's arguments.

    ``parse`` takes those too, with their defaults, and says what they ask for.
    """
    op = declare(
        schema,
        Declaration(
            roles=roles,
            parse=parse,
            kernel=through_operator,
            route=lambda *args: norm_route(parse(*args), args),
            derivative=Composite(),
        ),
    )
    names, take_shortcut = [parameter.name for parameter in parameters_in_schema(schema)], shortcut(op)

    def call(*args: Any) -> Tensor:
        if not is_dynamo_compiling() and (result := take_shortcut(*args)) is not NotImplemented:
            return result
        for name, arg in zip(names, args, strict=True):  # The dispatcher's own errors are hard to read.
            if name in roles and (arg is not None or name == "input"):
                check_tensor(arg, name)
        check_int64(args[names.index("pad")] or (), "pad")
        return op(*args)

    return call


def _parse_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    strided: bool = False,
    per_frame: bool = False,
    act: str | None = None,
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
    prefix: Tensor | None = None,
) -> NormCall:
    kind, dtype = "frame" if per_frame else "group", _autocast_dtype(input)
    norm = Norm(kind, num_groups, strided, eps, act, tuple(pad or ()), pad_mode, dtype)
    return NormCall(Operands(input, weight, bias, _cast(prefix, dtype)), norm)


def _parse_channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    center: bool = False,
    act: str | None = None,
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
    prefix: Tensor | None = None,
) -> NormCall:
    kind, dtype = "channel_layer" if center else "channel_rms", _autocast_dtype(input)
    return NormCall(
        Operands(input, weight, bias, _cast(prefix, dtype)), _ungrouped(kind, eps, act, pad, pad_mode, dtype)
    )


def _parse_instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    act: str | None = None,
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
    prefix: Tensor | None = None,
) -> NormCall:
    norm = _ungrouped("instance" if use_input_stats else "batch", eps, act, pad, pad_mode, input.dtype)
    running = _running(running_mean, running_var, momentum)
    return _tracked(Operands(input, weight, bias, _cast(prefix, input.dtype)), norm, running, use_input_stats)


def _parse_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    act: str | None = None,
    pad: Sequence[int] | None = None,
    pad_mode: str = "constant",
    prefix: Tensor | None = None,
) -> NormCall:
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    # torch's batch norm counts only the elements of these two.
    weight = weight if weight is None or weight.dim() == 1 else weight.flatten()
    bias = bias if bias is None or bias.dim() == 1 else bias.flatten()
    norm, running = (
        _ungrouped("batch", eps, act, pad, pad_mode, input.dtype),
        _running(running_mean, running_var, momentum),
    )
    return _tracked(Operands(input, weight, bias, _cast(prefix, input.dtype)), norm, running, training)


def _ungrouped(
    kind: str, eps: float, act: str | None, pad: Sequence[int] | None, pad_mode: str, dtype: torch.dtype
) -> Norm:
    num_groups, strided = None, False
    return Norm(kind, num_groups, strided, eps, act, tuple(pad or ()), pad_mode, dtype)


def _running(mean: Tensor | None, var: Tensor | None, momentum: float) -> Running | None:
    if mean is None and var is None:
        return None
    if mean is None or var is None:
        raise ArgumentError("running_mean and running_var must both be tensors, or both be None")
    if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("running_mean and running_var get no gradient, and must not require one: detach them")
    return Running(mean, var, momentum)


def _tracked(operands: Operands[Tensor], norm: Norm, running: Running | None, use_input_stats: bool) -> NormCall:
    """A norm that computes its statistics and updates any running ones, or else normalises with those."""
    if use_input_stats:
        return NormCall(operands, norm, running)
    if running is None:
        raise ArgumentError("running_mean and running_var must be given unless the input's statistics are used")
    input, weight, bias, prefix, *_ = operands
    return NormCall(Operands(input, weight, bias, prefix, running.mean, running.var), norm)


def _cast(prefix: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return prefix if prefix is None or prefix.dtype == dtype else prefix.to(dtype)


def _autocast_dtype(input: Tensor) -> torch.dtype:
    """Except on a CPU, autocast runs torch's group and layer norms in fp32."""
    return torch.float32 if input.itemsize == 2 and not input.is_cpu and autocasts(input) else input.dtype


_AFFINE = "Tensor? weight=None, Tensor? bias=None"
_EPILOGUE = 'str? act=None, SymInt[]? pad=None, str pad_mode="constant", Tensor? prefix=None'
_ROLES = dict.fromkeys(("input", "weight", "bias", "prefix"), Role.DATA)
_TRACKED_ROLES = {**_ROLES, "running_mean": Role.STATE, "running_var": Role.STATE}

GROUP_NORM = _declare(
    f"group_norm(Tensor input, SymInt num_groups, {_AFFINE}, float eps=1e-05, bool strided=False, "
    f"bool per_frame=False, {_EPILOGUE}) -> Tensor",
    _ROLES,
    _parse_group_norm,
)
INSTANCE_NORM = _declare(
    f"instance_norm(Tensor input, Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, {_AFFINE}, "
    f"bool use_input_stats=True, float momentum=0.1, float eps=1e-05, {_EPILOGUE}) -> Tensor",
    _TRACKED_ROLES,
    _parse_instance_norm,
)
BATCH_NORM = _declare(
    f"batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, {_AFFINE}, bool training=False, "
    f"float momentum=0.1, float eps=1e-05, {_EPILOGUE}) -> Tensor",
    _TRACKED_ROLES,
    _parse_batch_norm,
)
CHANNEL_NORM = _declare(
    f"channel_norm(Tensor input, {_AFFINE}, float eps=1e-05, bool center=False, {_EPILOGUE}) -> Tensor",
    _ROLES,
    _parse_channel_norm,
)

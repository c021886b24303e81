"""The operators of the four norms and of ``epilogue``: their schemas, and the call of ``_norm`` that each comes to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat.dispatcher import OpOverload, parameters_in_schema
from .._core.arguments import as_float, check_tensor
from .._core.backend import autocasts
from .._library.declaration import Composite, Declaration, Role
from .._library.declare import declare
from .._library.dispatch import shortcut
from ..errors import ArgumentError
from ..geometry.integers import check_int64
from ..geometry.norm import NO_NORM
from .call import Norm, NormCall, Operands, Running
from .operators import through_operator
from .routes import norm_route


class _Steps(NamedTuple):
    """The arguments that end every schema here."""

    act: str | None = None
    pad: Sequence[int] | None = None
    pad_mode: str = "constant"
    prefix: Tensor | None = None
    input_bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    residual: Tensor | None = None
    out_dtype: torch.dtype | None = None
    act_arg: Tensor | float | None = None
    out: Tensor | None = None

    def after(
        self,
        operands: Operands[Tensor],
        kind: str,
        eps: float | None,
        usual_dtype: torch.dtype,
        num_groups: int | None = None,
        strided: bool = False,
    ) -> NormCall:
        """The call that has these steps after a norm."""
        act, pad, pad_mode, prefix, input_bias, scale, shift, residual, dtype, arg, out = self
        dtype = dtype or (usual_dtype if out is None else out.dtype)
        tensor, number = (arg, None) if arg is None or isinstance(arg, Tensor) else (None, as_float(arg, "act_arg"))
        prefix = prefix if prefix is None or prefix.dtype == dtype else prefix.to(dtype)
        operands = operands._replace(input_bias=input_bias, scale=scale, shift=shift, act_arg=tensor)
        norm = Norm(kind, num_groups, strided, eps, act, tuple(pad or ()), pad_mode, dtype, number)
        return NormCall(operands._replace(residual=residual, prefix=prefix), norm, out=out)


def _declare(
    name: str, own: str, roles: Mapping[str, Role], parse: Callable[..., NormCall], stats: str = ""
) -> Callable[..., Tensor]:
    """Declare the four overloads of an operator, and give the function that calls the right one.

    The schemas have the operator's ``own`` parameters, and then those of ``_Steps``. The function takes all but the
    last two in a tuple. ``parse`` takes them all by name, and says what they ask for.
    """

    def schema(has_tensor: bool, has_out: bool) -> str:
        overload = "_".join(["Tensor"] * has_tensor + ["out"] * has_out)
        act_arg = f"{'Tensor' if has_tensor else 'Scalar'}? act_arg=None"
        steps = f"{_EPILOGUE}, {stats}{_OPERANDS}, ScalarType? out_dtype=None, {act_arg}"
        last = ", Tensor(c!)? out=None) -> Tensor(c!)" if has_out else ") -> Tensor"
        return f"{name}{'.' * bool(overload)}{overload}({own}, {steps}{last}"

    names = [parameter.name for parameter in parameters_in_schema(schema(True, True))]
    tensors = {**dict.fromkeys((*_DATA, *["stats"] * bool(stats)), Role.DATA), **roles}

    def by_name(*args: Any) -> NormCall:
        return parse(**dict(zip(names, args, strict=False)))

    def declared(has_tensor: bool, has_out: bool) -> OpOverload:
        declaration = Declaration(
            roles={**tensors, "out": Role.OUT} if has_out else tensors,
            parse=by_name,
            kernel=through_operator,
            route=lambda *args: norm_route(by_name(*args[: len(names) - (not has_out)]), args),
            derivative=Composite(),
        )
        return declare(schema(has_tensor, has_out), declaration)

    ops = [declared(has_tensor, has_out) for has_out in (False, True) for has_tensor in (False, True)]
    shortcuts, optional = list(map(shortcut, ops)), {*tensors, "out"} - {"stats", "act_arg"}

    def call(first: tuple[Any, ...], act_arg: Any, out: Tensor | None) -> Tensor:
        overload, args = (0, (*first, act_arg)) if out is None else (2, (*first, act_arg, out))
        if act_arg is not None and isinstance(act_arg, Tensor):
            overload += 1
        if not is_dynamo_compiling() and (result := shortcuts[overload](*args)) is not NotImplemented:
            return result
        for name, arg in zip(names, args, strict=False):  # The dispatcher's own errors are hard to read.
            if name == "input" or (name in optional and arg is not None):
                check_tensor(arg, name)
        if not isinstance(dtype := first[-1], torch.dtype | None):
            raise TypeError(f"out_dtype must be a torch.dtype or None, got {dtype!r}")
        check_int64(args[names.index("pad")] or (), "pad")
        return ops[overload](*args)

    return call


def _parse_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    strided: bool = False,
    per_frame: bool = False,
    stats: Sequence[Tensor] | None = None,
    **steps: Any,
) -> NormCall:
    operands, kind = _with_stats(Operands(input, weight, bias), stats), "frame" if per_frame else "group"
    return _Steps(**steps).after(
        operands, kind, eps if stats is None else None, _autocast_dtype(input), num_groups, strided
    )


def _parse_channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    center: bool = False,
    **steps: Any,
) -> NormCall:
    kind = "channel_layer" if center else "channel_rms"
    return _Steps(**steps).after(Operands(input, weight, bias), kind, eps, _autocast_dtype(input))


def _parse_instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    stats: Sequence[Tensor] | None = None,
    **steps: Any,
) -> NormCall:
    operands, running = Operands(input, weight, bias), _running(running_mean, running_var, momentum)
    if stats is None:
        call = _Steps(**steps).after(operands, "instance" if use_input_stats else "batch", eps, input.dtype)
        return _tracked(call, running, use_input_stats)
    if not use_input_stats:
        raise ArgumentError("stats stand in for the input's statistics, so use_input_stats must be True")
    return _Steps(**steps).after(_with_stats(operands, stats), "instance", None, input.dtype)


def _parse_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **steps: Any,
) -> NormCall:
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    # torch's batch norm counts only the elements of these two.
    weight = weight if weight is None or weight.dim() == 1 else weight.flatten()
    bias = bias if bias is None or bias.dim() == 1 else bias.flatten()
    call = _Steps(**steps).after(Operands(input, weight, bias), "batch", eps, input.dtype)
    return _tracked(call, _running(running_mean, running_var, momentum), training)


def _parse_epilogue(input: Tensor, **steps: Any) -> NormCall:
    return _Steps(**steps).after(Operands(input), NO_NORM, None, input.dtype)


def _with_stats(operands: Operands[Tensor], stats: Sequence[Tensor] | None) -> Operands[Tensor]:
    if stats is None:
        return operands
    if len(stats) != 2:
        raise ArgumentError(f"stats must be (mean, inv_std), got {len(stats)} tensors")
    return operands._replace(mean=stats[0], spread=stats[1])


def _running(mean: Tensor | None, var: Tensor | None, momentum: float) -> Running | None:
    if mean is None and var is None:
        return None
    if mean is None or var is None:
        raise ArgumentError("running_mean and running_var must both be tensors, or both be None")
    if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("running_mean and running_var get no gradient, and must not require one: detach them")
    return Running(mean, var, momentum)


def _tracked(call: NormCall, running: Running | None, use_input_stats: bool) -> NormCall:
    """A norm that computes its statistics and updates any running ones, or else normalises with those."""
    if use_input_stats:
        return call._replace(running=running)
    if running is None:
        raise ArgumentError("running_mean and running_var must be given unless the input's statistics are used")
    return call._replace(operands=call.operands._replace(mean=running.mean, spread=running.var))


def _autocast_dtype(input: Tensor) -> torch.dtype:
    """Except on a CPU, autocast runs torch's group and layer norms in fp32."""
    return torch.float32 if input.itemsize == 2 and not input.is_cpu and autocasts(input) else input.dtype


_AFFINE = "Tensor? weight=None, Tensor? bias=None"
_EPILOGUE = 'str? act=None, SymInt[]? pad=None, str pad_mode="constant", Tensor? prefix=None'
_STATS = "Tensor[]? stats=None, "
_OPERANDS = "Tensor? input_bias=None, Tensor? scale=None, Tensor? shift=None, Tensor? residual=None"
_DATA = ("input", "prefix", "input_bias", "scale", "shift", "residual", "act_arg")
_ROLES = dict.fromkeys(("weight", "bias"), Role.DATA)
_TRACKED_ROLES = {**_ROLES, "running_mean": Role.STATE, "running_var": Role.STATE}

GROUP_NORM = _declare(
    "group_norm",
    f"Tensor input, SymInt num_groups, {_AFFINE}, float eps=1e-05, bool strided=False, bool per_frame=False",
    _ROLES,
    _parse_group_norm,
    _STATS,
)
INSTANCE_NORM = _declare(
    "instance_norm",
    f"Tensor input, Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, {_AFFINE}, "
    "bool use_input_stats=True, float momentum=0.1, float eps=1e-05",
    _TRACKED_ROLES,
    _parse_instance_norm,
    _STATS,
)
BATCH_NORM = _declare(
    "batch_norm",
    f"Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, {_AFFINE}, bool training=False, "
    "float momentum=0.1, float eps=1e-05",
    _TRACKED_ROLES,
    _parse_batch_norm,
)
CHANNEL_NORM = _declare(
    "channel_norm", f"Tensor input, {_AFFINE}, float eps=1e-05, bool center=False", _ROLES, _parse_channel_norm
)
EPILOGUE = _declare("epilogue", "Tensor input", {}, _parse_epilogue)

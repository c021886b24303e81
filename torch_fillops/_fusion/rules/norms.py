"""The norms that torch has by name."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._norms.call import Running
from ..stock import Unsure, result_form
from ..values.base import pending, read_optional
from ..values.chains import Chain, Options, measured, normed
from ..values.gathers import moved
from .patterns import channel_normed
from .table import (
    Described,
    Site,
    as_dim,
    computed,
    image,
    image_bytes,
    input_bytes,
    is_bare,
    is_number,
    postponing,
    rule,
    vector,
)

_NORMALIZE_EPS = 1e-12
"""``F.normalize`` holds a length at ``eps`` or more, and ours adds it. They agree only while it is this small."""


def _eps(eps: Any) -> float:
    if not is_number(eps) or eps <= 0:
        raise Unsure("its eps is no positive number")
    return float(eps)


def _vectors(site: Site, size: int, *tensors: Any) -> Iterator[tuple[Any, ...]]:
    """The values of these optional operands, and then their forms."""
    return zip(*(vector(site, tensor, size) for tensor in tensors), strict=True)


@rule([F.group_norm, torch.group_norm], starts=input_bytes)
def _group_norm(
    site: Site,
    func: Any,
    input: Any,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enabled: bool = True,
) -> Described:
    value, form = image(site, input)
    channels = form.shape[1]
    if type(num_groups) is not int or num_groups < 1 or channels % num_groups or math.prod(form.shape) == num_groups:
        raise Unsure("its groups do not divide its channels")
    (weights, biases), forms = _vectors(site, channels, weight, bias)
    form = result_form(torch.group_norm, form.shape, form, 1, *forms)
    options = Options("group", num_groups, _eps(eps))
    return Described(normed(value, options, form.dtype, weight=weights, bias=biases), form)


def _tracked(site: Site, input: Any, vectors: tuple[Any, ...], kind: str, eps: Any, probe: Any) -> Described:
    """``vectors`` are the running mean and variance, the weight and the bias."""
    value, form = image(site, input)
    (mean, var, weight, bias), forms = _vectors(site, form.shape[1], *vectors)
    if any(each is not None and each.requires_grad for each in vectors[:2]):
        raise Unsure("its running statistics require a gradient")
    form = result_form(probe, form.shape, form, *forms, kind == "instance")
    steps = {"mean": mean, "var": var, "weight": weight, "bias": bias}
    return Described(normed(value, Options(kind, eps=_eps(eps)), form.dtype, **steps), form)


_INSTANCE_NORM, _BATCH_NORM = F.instance_norm, F.batch_norm


@rule([F.instance_norm], starts=input_bytes)
def _instance_norm(
    site: Site,
    func: Any,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Described:
    if use_input_stats and (running_mean is not None or running_var is not None):
        raise Unsure("it updates running statistics")
    kind = "instance" if use_input_stats else "batch"
    return _tracked(site, input, (running_mean, running_var, weight, bias), kind, eps, _INSTANCE_NORM)


@rule([F.batch_norm], starts=input_bytes)
def _batch_norm(
    site: Site,
    func: Any,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Described:
    vectors = running_mean, running_var, weight, bias
    if not training:
        return _tracked(site, input, vectors, "batch", eps, _BATCH_NORM)
    value, form = image(site, input)
    (mean, var, weight, bias), forms = _vectors(site, form.shape[1], *vectors)
    if not is_number(momentum) or (mean is None) is not (var is None) or not all(map(_is_updatable, vectors[:2])):
        raise Unsure("its running statistics or its momentum are unusual")
    form = result_form(_BATCH_NORM, form.shape, form, *forms, True)
    running = mean and var and Running(mean.read(), var.read(), float(momentum))
    return Described(measured(value, _eps(eps), running, form.dtype, weight=weight, bias=bias), form)


def _is_updatable(running: Any) -> bool:
    return running is None or (is_bare(running) and running.stride() == (1,) and not running.requires_grad)


@rule([torch.batch_norm], starts=input_bytes)
def _torch_batch_norm(
    site: Site, func: Any, input: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any
) -> Described:
    return _batch_norm(site, func, input, mean, var, weight, bias, training, *rest[:2])


@rule([torch.instance_norm], starts=input_bytes)
def _torch_instance_norm(
    site: Site, func: Any, input: Any, weight: Any, bias: Any, mean: Any, var: Any, use_input_stats: bool, *rest: Any
) -> Described:
    return _instance_norm(site, func, input, mean, var, weight, bias, use_input_stats, *rest[:2])


def _last_dim(site: Site, input: Any, shape: Any, weight: Any, bias: Any, options: Options) -> Described | Tensor:
    """A layer norm or an RMS norm. On tokens, and not images, torch's own is as fast."""
    value, form = image(site, input)
    last = len(form.shape) - 1
    if not isinstance(shape, (list, tuple)) or tuple(shape) != form.shape[-1:]:
        raise Unsure("it normalises more than one dim")
    (weights, biases), forms = _vectors(site, form.shape[-1], weight, bias)
    function: Any = torch.layer_norm if options.norm == "layer" else torch.rms_norm
    count = 2 if options.norm == "layer" else 1
    form = result_form(function, form.shape, form, (min(form.shape[-1], 2),), *forms[:count])
    if last == 2 and not pending(moved(value, last, 1), Chain):
        if schedule := postponing(site, form):
            arguments = value, tuple(shape), *(weights, biases)[:count], options.eps
            return Described(schedule.formula("of rows", form, function, arguments), form)
        vectors = map(read_optional, (weights, biases)[:count])
        return computed(function(value.read(), shape, *vectors, options.eps), form)
    return Described(channel_normed(value, last, options, form.dtype, weight=weights, bias=biases), form)


@rule([F.layer_norm, torch.layer_norm], starts=image_bytes)
def _layer_norm(
    site: Site,
    func: Any,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Described | Tensor:
    return _last_dim(site, input, normalized_shape, weight, bias, Options("layer", eps=_eps(eps)))


@rule([F.rms_norm, torch.rms_norm], starts=image_bytes)
def _rms_norm(
    site: Site, func: Any, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Described | Tensor:
    if eps is None:  # That of the arithmetic.
        eps = torch.finfo(torch.float64 if input.dtype == torch.float64 else torch.float32).eps
    return _last_dim(site, input, normalized_shape, weight, None, Options("rms", eps=_eps(eps)))


_NORMALIZE = F.normalize


@rule([F.normalize], starts=input_bytes)
def _normalize(
    site: Site, func: Any, input: Any, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: Any = None
) -> Described:
    value, form = image(site, input)
    dim = as_dim(dim, len(form.shape))
    if not (is_number(p) and p == 2 and dim > 0 and _eps(eps) <= _NORMALIZE_EPS and out is None):
        raise Unsure("it is no RMS norm")
    if type(form.shape[dim]) is not int:
        raise Unsure("its factor would depend on a dynamic size")
    count, form = form.shape[dim], result_form(_NORMALIZE, form.shape, form, 2.0, dim)
    options = Options("rms", eps=eps**2 / count, factor=count**-0.5)
    return Described(channel_normed(value, dim, options, form.dtype), form)

"""Operators whose result is a new tensor of the same elements: copies, casts, repeats, upsampling and shuffles."""

import math
import operator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.cache import cached
from ..._norms.reshape import NORM_DTYPES
from .. import sizes
from ..stock import Form, Unsure, result_form
from ..symbolic import INTEGERS, Size, expected
from ..values.base import pending
from ..values.chains import converted
from ..values.gathers import Compact, Gather, permuted, repeated, reshaped, unshuffled
from ..values.joins import unpadded
from ..views import same_layout
from .passing import in_any_layout
from .table import (
    NEVER,
    Arguments,
    Described,
    Site,
    Work,
    as_dim,
    as_ints,
    image,
    image_bytes,
    input_bytes,
    is_bare,
    is_number,
    operand,
    rule,
    spellings,
)

_DTYPES = {Tensor.float: torch.float32, Tensor.double: torch.float64, Tensor.half: torch.float16}
_DTYPES[Tensor.bfloat16] = torch.bfloat16
_INTERPOLATE = F.interpolate


@rule(spellings("clone"))
def _clone(site: Site, func: Any, input: Any, *, memory_format: Any = None) -> Described:
    value, form = operand(site, input)
    if (gather := pending(value, Gather)) and not gather.covers_source:
        value = unpadded(value)
        is_saved = torch.is_grad_enabled() and gather.inputs[0].nbytes < sizes.LEAST_RECOMPUTED_BYTES
        if not (is_saved and value.requires_grad()):  # Autograd would keep the whole in any case.
            value = Compact(value.shape, value.dtype, (value,))
    return Described(value, result_form(torch.clone, form.shape, form, memory_format=memory_format))


@rule([Tensor.contiguous], Work.NONE)
def _contiguous(site: Site, func: Any, input: Any, memory_format: Any = torch.contiguous_format) -> Described | Tensor:
    value, form = operand(site, input)
    dense = result_form(torch.clone, form.shape, form, memory_format=memory_format)
    if memory_format is torch.preserve_format:
        raise Unsure("torch refuses this format")
    return input if same_layout(form.shape, form.strides, dense.strides) else Described(value, dense)


def _cast(site: Site, input: Any, dtype: Any) -> Described | Tensor:
    if dtype == input.dtype:
        return input
    value, form = image(site, input)
    if dtype not in NORM_DTYPES:
        raise Unsure("it casts to a dtype that is not of 16 to 64 floating-point bits")
    return Described(converted(value, dtype), result_form(Tensor.to, form.shape, form, dtype))


@rule(list(_DTYPES), starts=image_bytes)
def _named_cast(site: Site, func: Any, input: Any) -> Described | Tensor:
    return _cast(site, input, _DTYPES[func])


def _widens(args: Arguments) -> float:
    return image_bytes(args) if len(args) == 2 and args[1] is torch.float32 else NEVER


@rule([Tensor.to, Tensor.type_as], starts=_widens)
def _to(site: Site, func: Any, input: Any, *args: Any, dtype: Any = None, device: Any = None) -> Described | Tensor:
    for arg in args:
        if isinstance(arg, Tensor):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, torch.dtype):
            dtype = arg
        elif isinstance(arg, (torch.device, str)):
            device = arg
        else:
            raise Unsure("no rule takes these arguments")
    if is_bare(input) and device is not None:  # Only the dtype and device of the deferred tensor are wanted.
        return input.to(device, dtype)
    if device is not None and torch.device(device) != site.device:
        raise Unsure("it moves to another device")
    operand(site, input)
    return _cast(site, input, dtype or input.dtype)


def _counts(counts: Any, rank: int) -> tuple[int, ...]:
    counts = as_ints(counts, rank)
    if min(counts) < 1:
        raise Unsure("its result is empty")
    return counts


@rule([Tensor.repeat])
def _repeat(site: Site, func: Any, input: Any, *repeats: Any) -> Described | Tensor:
    value, form = operand(site, input)
    counts = repeats[0] if len(repeats) == 1 and isinstance(repeats[0], (list, tuple)) else repeats
    if len(counts) != len(form.shape):
        raise Unsure("it adds dims")
    if min(as_ints(counts, len(counts)), default=1) == 0 and input.state.origin is None:
        return torch.empty([*map(operator.mul, form.shape, counts)], dtype=form.dtype, device=form.device)
    value = repeated(value, (1,) * len(counts), _counts(counts, len(counts)))
    return Described(value, form.contiguous(value.shape))


@rule(spellings("repeat_interleave"))
def _repeat_interleave(
    site: Site, func: Any, input: Any, repeats: Any, dim: Any, *, output_size: Any = None
) -> Described:
    value, form = operand(site, input)
    dim, (count,) = as_dim(dim, len(form.shape)), _counts(repeats, 1)
    if output_size not in (None, count * form.shape[dim]):
        raise Unsure("torch refuses these arguments")
    value = repeated(value, tuple(count if at == dim else 1 for at in range(len(form.shape))))
    return Described(value, form.contiguous(value.shape))


def _enlarges(args: Arguments) -> float:
    """Its result may be far larger than its input. The rule finds out, once fusing has begun."""
    return max(4 * (nbytes := input_bytes(args)), min(256 * nbytes, sizes.LEAST_BYTES))


@rule([F.interpolate], starts=_enlarges)
def _interpolate(
    site: Site,
    func: Any,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
) -> Described | Tensor:
    value, form = image(site, input)
    factors = _whole_factors(form, size, scale_factor)
    if mode not in ("nearest", "nearest-exact") or not factors or align_corners is not None:
        if len(form.shape) != 4:
            raise Unsure("it does not repeat each element a whole number of times")
        options = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        return in_any_layout(site, _INTERPOLATE, input, *options)
    if antialias or (size is not None and recompute_scale_factor):
        raise Unsure("torch refuses these arguments")
    shape = (*form.shape[:2], *map(operator.mul, form.shape[2:], factors))
    if type(input) is Tensor and math.prod(shape) * form.dtype.itemsize < sizes.LEAST_BYTES:
        raise Unsure("its result is small")
    form = result_form(_INTERPOLATE, shape, form, None, tuple(min(factor, 2) for factor in factors), mode)
    return Described(repeated(converted(value, form.dtype), (1, 1, *factors)), form)


def _whole_factors(form: Form, size: Any, scale_factor: Any) -> tuple[int, ...] | None:
    sizes, given = form.shape[2:], scale_factor if size is None else size
    given = given if isinstance(given, (list, tuple)) else (given,) * len(sizes)
    if (
        (size is None) == (scale_factor is None)
        or len(given) != len(sizes)
        or (size is None and not all(map(is_number, given)))
    ):
        return None
    if size is not None and any(type(each) not in INTEGERS for each in given):
        return None
    factors = given if size is None else [expected(new) / expected(old) for new, old in zip(given, sizes, strict=True)]
    if all(
        factor >= 1 and factor % 1 == 0 and (size is None or new == old * int(factor)) and _repeats(old, int(factor))
        for factor, old, new in zip(factors, sizes, given, strict=True)
    ):
        return tuple(map(int, factors))
    return None


@cached()
def _repeats(size: int, factor: int) -> bool:
    """Whether torch, which finds each source in fp32, repeats every element equally often."""
    if type(size) is Size:  # What holds for one size holds for all below it.
        most = max(2**14, 4 * expected(size))
        return (size <= most and _repeats(most, factor)) or _repeats(int(size), factor)
    starts = np.arange(size) * factor
    ends = np.stack([starts, starts + 0.5, starts + factor - 1, starts + factor - 0.5]).astype(np.float32)
    return bool((np.floor(ends * np.float32(1 / factor)) == np.arange(size)).all())


def _shuffled(site: Site, input: Any, factor: Any) -> tuple[Any, Form, int]:
    value, form = image(site, input)
    if len(form.shape) != 4:
        raise Unsure("its input is no batch of images")
    return value, form, _counts(factor, 1)[0]


@rule(spellings("pixel_shuffle"), starts=image_bytes)
def _pixel_shuffle(site: Site, func: Any, input: Any, upscale_factor: Any) -> Described:
    value, form, factor = _shuffled(site, input, upscale_factor)
    batch, channels, height, width = form.shape
    if channels % factor**2 or channels == factor**2:
        raise Unsure("its factor leaves no channels, or only one")
    parts = reshaped(value, (batch, channels // factor**2, factor, factor, height, width))
    shape = (batch, channels // factor**2, height * factor, width * factor)
    return Described(reshaped(permuted(parts, (0, 1, 4, 2, 5, 3)), shape), result_form(func, shape, form, 1))


@rule(spellings("pixel_unshuffle"), starts=image_bytes)
def _pixel_unshuffle(site: Site, func: Any, input: Any, downscale_factor: Any) -> Described:
    value, form, factor = _shuffled(site, input, downscale_factor)
    if any(size % factor for size in form.shape[2:]) or 1 in form.shape[1:] or factor in form.shape[2:]:
        raise Unsure("its factor does not divide its input into planes")
    value = unshuffled(value, factor)
    return Described(value, result_form(func, value.shape, form, 1))

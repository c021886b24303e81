"""Pads and concatenations. They move elements and compute nothing, so they are also fused with ``exact=True``."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.tensors import builtin_pad
from ..._core.gate import PLAIN_TYPES
from ..stock import Form, Unsure, result_form
from ..values.base import Value
from ..values.chains import converted
from ..values.gathers import reshaped
from ..values.joins import Edge, joined, padded
from .table import (
    NEVER,
    Arguments,
    Described,
    Site,
    as_dim,
    as_ints,
    image,
    input_bytes,
    is_bare,
    is_number,
    operand,
    rule,
    spellings,
)

_PAD = F.pad


@rule([F.pad, builtin_pad], starts=input_bytes, is_exact=True)
def _pad(site: Site, func: Any, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Described:
    source, form = image(site, input)
    rank, widths = len(form.shape), as_ints(pad, len(pad)) if len(pad) else ()
    if len(widths) % 2 or len(widths) > 2 * rank or min(widths, default=-1) < 0:
        raise Unsure("it crops")
    if not (value is None or (is_number(value) and abs(value) <= torch.finfo(form.dtype).max)):
        raise Unsure("its value is no finite number")
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * rank][:rank][::-1]
    widest = {"reflect": -1, "circular": 0}.get(mode)
    if widest is not None and any(max(pair) > size + widest for pair, size in zip(pairs, form.shape, strict=True)):
        raise Unsure("it is wider than its input")
    shape = tuple(size + sum(pair) for size, pair in zip(form.shape, pairs, strict=True))
    result = result_form(_PAD, shape, form, tuple(min(width, 1) for width in widths), mode, value and 1.0)
    edges = tuple(Edge(*pair, mode) if any(pair) else Edge() for pair in pairs)
    return Described(padded(converted(source, result.dtype), edges, 0.0 if value is None else value), result)


def _joins_images(args: Arguments) -> float:
    """Attention joins its keys along dim 2 of four, and is left alone."""
    parts, dim = args[0], args[1] if len(args) > 1 else None
    last = parts[-1] if len(parts) else None
    if type(last) not in PLAIN_TYPES or not (last.dim() == 5 or (last.dim() == 4 and dim == 1)):  # type: ignore[union-attr]
        return NEVER
    return sum(part.numel() * part.itemsize for part in parts if type(part) in PLAIN_TYPES)


def _cat_probe(dim: int, *parts: Tensor) -> Tensor:
    return torch.cat(parts, dim)


def _stack_probe(dim: int, *parts: Tensor) -> Tensor:
    return torch.stack(parts, dim)


def _part(site: Site, tensor: Any) -> tuple[Value | None, Form]:
    """An empty part has no value, but it counts for the dtype and the layout."""
    if is_bare(tensor) and tensor.numel() == 0 and not tensor.requires_grad:
        return None, Form(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    return operand(site, tensor)


def _parts(site: Site, tensors: Any, dim: int | None) -> tuple[list[Value], list[Form]]:
    """They must have one shape, apart from ``dim``."""
    values, forms = zip(*(_part(site, tensor) for tensor in tensors), strict=True)
    rank = len(forms[0].shape)
    first, *others = ([None if at == dim else size for at, size in enumerate(form.shape)] for form in forms)
    if any(other != first for other in others) or rank < 3:
        raise Unsure("its parts differ in shape, or have under 3 dims")
    if not any(values) or (dim is None and not all(values)):
        raise Unsure("its result is empty")
    return list(filter(None, values)), list(forms)


@rule(spellings("cat", "concat", "concatenate"), starts=_joins_images, is_exact=True)
def _cat(site: Site, func: Any, tensors: Any, dim: Any = 0, *, axis: Any = None) -> Described:
    dim = as_dim(dim if axis is None else axis, tensors[0].dim())
    values, forms = _parts(site, tensors, dim)
    shape = (*forms[0].shape[:dim], sum(form.shape[dim] for form in forms), *forms[0].shape[dim + 1 :])
    form = result_form(_cat_probe, shape, dim, *forms)
    if any(value.dtype != form.dtype for value in values) and len(shape) > 5:
        raise Unsure("its parts differ in dtype")
    return Described(joined([converted(value, form.dtype) for value in values], dim), form)


@rule(spellings("stack"))
def _stack(site: Site, func: Any, tensors: Any, dim: Any = 0) -> Described:
    dim = as_dim(dim, tensors[0].dim() + 1)
    values, forms = _parts(site, tensors, None)
    if len({form.dtype for form in forms}) > 1:
        raise Unsure("its parts differ in dtype")
    before, after = forms[0].shape[:dim], forms[0].shape[dim:]
    value = joined([reshaped(value, (*before, 1, *after)) for value in values], dim)
    return Described(value, result_form(_stack_probe, value.shape, dim, *forms))

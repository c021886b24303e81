"""Attention on several ranks, and that of an autoencoder, whose one head is too wide for torch's flash kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...geometry.integers import dense_strides, memory_order
from .. import sizes
from ..cuts.schedule import Schedule
from ..stock import Form, result_form
from ..symbolic import Size, expected
from ..values.base import Shape, count_pass
from ..wide_attention import attend
from .passing import in_stock_layout
from .table import NEVER, Arguments, Described, Site, Work, input_bytes, is_number, operand, postponing, rule

_WIDEST_FLASH_HEAD = 256
_ATTENTION: Callable[..., Tensor] = F.scaled_dot_product_attention


def _wide_bytes(args: Arguments) -> float:
    """torch's backward pass of such a head is slow enough for a smaller one to count."""
    if (nbytes := input_bytes(args, (4,))) <= 0 or args[0].shape[-1] <= _WIDEST_FLASH_HEAD:
        return NEVER
    return 4 * nbytes if torch.is_grad_enabled() else nbytes


@rule([F.scaled_dot_product_attention], Work.KEPT, _wide_bytes)
def _attention(site: Site, func: Any, *args: Any, **kwargs: Any) -> Any:
    if (schedule := site.schedule) and schedule.ranks and (banded := _in_bands(site, schedule, *args, **kwargs)):
        return banded
    has_options = any(
        each is not None and (name == "scale" or isinstance(each, Tensor) or each) for name, each in kwargs.items()
    )
    if len(args) != 3 or has_options or not _gains(site, [operand(site, tensor)[1] for tensor in args]):
        return in_stock_layout(site, func, *args, **kwargs)
    return _by_products(*(operand(site, tensor)[0].read() for tensor in args))


def _by_products(*tensors: Tensor) -> Tensor:
    count_pass("attention by products")
    return attend(*(tensor.squeeze(1) for tensor in tensors)).unsqueeze(2).transpose(1, 2)


def _in_bands(
    site: Site,
    schedule: Schedule,
    query: Any = None,
    key: Any = None,
    value: Any = None,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Described | None:
    """Each rank takes its own queries and its own rows of any mask, with all the keys and values."""
    if dropout_p or is_causal or enable_gqa or not (scale is None or is_number(scale)):
        return None
    values, forms = zip(*(operand(site, t) for t in (query, key, value, attn_mask) if t is not None), strict=True)
    if len(forms) < 3 or not _fit_together(*(form.shape for form in forms)) or not postponing(site, *forms[:3]):
        return None
    shape, widths = (*query.shape[:3], value.shape[3]), tuple(form.shape[3] for form in forms[:3])
    form, (queries, *others) = result_form(_probe, shape, widths, *forms), values
    others[:2] = (schedule.job(each, True, "keys and values") if each.tensor is None else each for each in others[:2])
    if attn_mask is None and scale is None and _gains(site, [*forms]):
        return Described(schedule.formula("attention", form, _by_products, [queries, *others]), form)
    return Described(schedule.formula("attention", form, _by_torch, [scale, queries, *others]), form)


def _fit_together(query: Shape, key: Shape, value: Shape, mask: Shape = (1, 1)) -> bool:
    if not (len(query) == len(key) == len(value) == 4 and 2 <= len(mask) <= 4):
        return False
    broadcasts = all(size in (1, full) for size, full in zip(mask[::-1], (key[2], *query[2::-1]), strict=False))
    return broadcasts and key == (*query[:2], value[2], query[3]) and value[:2] == query[:2]


def _probe(widths: Shape, *tensors: Tensor) -> Tensor:
    """The layout of torch's result depends on its kernel, and so on the widths of the heads."""
    shapes = [(*tensor.shape[:3], width) for tensor, width in zip(tensors, widths, strict=False)]
    wide = (
        tensor.new_empty_strided(shape, dense_strides(shape, memory_order(tensor.shape, tensor.stride())))
        for tensor, shape in zip(tensors, shapes, strict=False)
    )
    return _ATTENTION(*wide, *tensors[3:])


def _by_torch(scale: float | None, *tensors: Tensor) -> Tensor:
    """Its fast kernels need the last dim to be dense."""
    return _ATTENTION(*(t if t.stride(-1) == 1 else t.contiguous() for t in tensors), scale=scale)


def _gains(site: Site, forms: list[Form]) -> bool:
    shape, dtype = forms[0].shape, forms[0].dtype
    if len(shape) != 4 or dtype.itemsize > 2 or shape[-1] <= _WIDEST_FLASH_HEAD:
        return False
    if any((form.shape, form.dtype) != (shape, dtype) for form in forms):
        return False
    if site.device.type != "cuda" or torch.version.hip:
        return False
    if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != dtype:
        return False
    _, heads, positions, width = shape
    least = sizes.LEAST_POSITIONS // (16 if type(positions) is Size else 4)  # A later call may have many more.
    return heads == 1 and width % 8 == 0 and expected(positions) >= least

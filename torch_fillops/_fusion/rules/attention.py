"""The attention in the middle of an autoencoder, whose one head is too wide for torch's flash kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import sizes
from ..stock import Form
from ..symbolic import Size, expected
from ..values.base import count_pass
from ..wide_attention import attend
from .passing import in_stock_layout
from .table import NEVER, Arguments, Site, Work, input_bytes, operand, rule

_WIDEST_FLASH_HEAD = 256


def _wide_bytes(args: Arguments) -> float:
    """torch's backward pass of such a head is slow enough for a smaller one to count."""
    if (nbytes := input_bytes(args, (4,))) <= 0 or args[0].shape[-1] <= _WIDEST_FLASH_HEAD:
        return NEVER
    return 4 * nbytes if torch.is_grad_enabled() else nbytes


@rule([F.scaled_dot_product_attention], Work.KEPT, _wide_bytes)
def _attention(site: Site, func: Any, *args: Any, **kwargs: Any) -> Any:
    has_options = any(
        each is not None and (name == "scale" or isinstance(each, Tensor) or each) for name, each in kwargs.items()
    )
    if len(args) != 3 or has_options or not _gains(site, [operand(site, tensor)[1] for tensor in args]):
        return in_stock_layout(site, func, *args, **kwargs)
    count_pass("attention by products")
    result = attend(*(operand(site, tensor)[0].read().squeeze(1) for tensor in args))
    return result.unsqueeze(2).transpose(1, 2)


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

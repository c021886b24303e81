"""Operators that stay torch's, but need not wait for a tensor to be put in stock's layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.gate import PLAIN_TYPES
from ..convolutions.layouts import linear
from ..deferred import Deferred
from ..effects import tensors_in
from ..stock import Unsure, blank, is_dense, result_form, suggests_row_major
from ..values.base import Computed
from ..values.recipes import saving_less
from ..views import same_layout
from .table import Described, Site, Work, computed, image, is_bare, operand, postponing, rule, spellings


def _first(site: Site, input: Any, *others: Any) -> Any:
    if type(input) is not Deferred or any(type(tensor) is Deferred for tensor in tensors_in(others)):
        raise Unsure("an operand other than its input is deferred")
    return operand(site, input)


@rule(spellings("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"), Work.KEPT)
def in_any_layout(site: Site, func: Any, input: Any, *args: Any, **kwargs: Any) -> Described | Tensor:
    """For a function whose result is contiguous if its input is, and whose gradient needs none of its elements."""
    value, form = _first(site, input, args, kwargs)
    is_permuted = is_dense(*form[:2]) and not same_layout(form.shape, form.strides, form.contiguous(form.shape).strides)
    if is_permuted or not suggests_row_major(form) or kwargs.get("return_indices") or "out" in kwargs:
        raise Unsure("the layout of its result is not known")
    result = func(x := value.read(), *args, **kwargs)
    result = saving_less(result, x, False) if result.requires_grad else result
    return computed(result, form._replace(dtype=result.dtype).contiguous(result.shape))


@rule([F.linear], Work.KEPT)
def _linear(site: Site, func: Any, input: Any, weight: Any, bias: Any = None) -> Described | Tensor:
    value, form = _first(site, input, weight, bias)
    if len(operand(site, weight)[1].shape) != 2 or (
        bias is not None and operand(site, bias)[1].shape != weight.shape[:1]
    ):
        raise Unsure("its weight is no matrix, or its bias no vector")
    if (schedule := postponing(site, form)) and len(form.shape) > 2 and weight.shape[1] == form.shape[-1]:
        vectors = [operand(site, tensor) for tensor in (weight, bias) if tensor is not None]
        dtype = result_form(F.linear, form.shape, form.contiguous(form.shape), *(each for _, each in vectors)).dtype
        form = form._replace(dtype=dtype).contiguous((*form.shape[:-1], weight.shape[0]))
        return Described(schedule.formula("of rows", form, F.linear, [value, *(each for each, _ in vectors)]), form)
    x = value.read_as(form.contiguous(form.shape).strides)
    if x.dim() < 4:
        return func(x, weight, bias)
    result = linear(x, weight, bias)
    # This is a pointwise convolution between two permutes, so more of a convolutional model is likely to follow.
    return Described(Computed(result), form._replace(dtype=result.dtype).contiguous(result.shape))


@rule(spellings("matmul", "__matmul__", "bmm", "baddbmm", "softmax"), Work.KEPT)
def in_stock_layout(site: Site, func: Any, *args: Any, **kwargs: Any) -> Any:
    """These only read, and give a new tensor. So their operands can stay deferred, and their aliases uncomputed."""

    def read(arg: Any) -> Any:
        if not isinstance(arg, Tensor) or type(arg) in PLAIN_TYPES or is_bare(arg):
            return arg
        value, form = operand(site, arg)
        if not is_dense(form.shape, form.strides):
            raise Unsure("an operand is a slice")
        return value.read_as(form.strides)

    if "out" in kwargs:
        raise Unsure("it is given out")
    return func(*map(read, args), **{name: read(arg) for name, arg in kwargs.items()})


@rule(spellings("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"), Work.NONE)
def _dropout(
    site: Site, func: Any, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Described | Tensor:
    """A seed drops the same channels in any layout, but not the same elements."""
    ranks = {"dropout1d": 3, "dropout2d": 4, "dropout3d": 5}
    if not 0 <= p <= 1 or input.dim() != ranks.get(func.__name__, input.dim()):
        raise Unsure("torch refuses these arguments, or its input is no batch")
    if not (training and train and p > 0):
        return input
    if func.__name__ == "dropout" or inplace or p == 1:
        raise Unsure("it drops elements")
    value, form = image(site, input)
    factors = form.contiguous((*form.shape[:2], *[1] * (len(form.shape) - 2)))
    form = result_form(torch.mul, form.shape, form, factors)
    return computed(torch.feature_dropout(value.read(), p, True), form)


_LIKE = [f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")]
_NEW = [f"new_{name}" for name in ("empty", "zeros", "ones", "full", "tensor")]
_QUESTIONS = ["is_contiguous", "is_floating_point", "is_complex", "element_size", "get_device", "__len__", "numel"]
_PROPERTIES = ["layout", "is_sparse", "is_nested", "is_quantized", "is_meta", "itemsize", "nbytes"]


@rule(
    [*spellings(*_LIKE, *_NEW, *_QUESTIONS), *(getattr(Tensor, name).__get__ for name in _PROPERTIES)],
    Work.NONE,
    None,
    True,
)
def _described_only(site: Site, func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """These read none of the input's elements."""
    _, form = _first(site, input, args, kwargs)
    return func(blank(form), *args, **kwargs)


@rule([Tensor.requires_grad.__get__], Work.NONE, is_exact=True)  # type: ignore[attr-defined]
def _requires_grad(site: Site, func: Any, input: Deferred) -> bool:
    _first(site, input)
    return input.state.origin is not None


@rule([Tensor.__eq__, Tensor.__ne__], Work.NONE, is_exact=True)
def _compared(site: Site, func: Any, input: Any, other: Any) -> bool:
    """A model's list of caches may hold a marker in place of a tensor."""
    if not (other is None or type(other) is str):
        raise Unsure("it compares elements")
    return func is Tensor.__ne__


@rule(spellings("detach"), Work.NONE)
def _detach(site: Site, func: Any, input: Any) -> Described:
    if torch.is_grad_enabled():
        raise Unsure("gradients are recorded")
    value, form = _first(site, input)
    return Described(value, form, base=input)

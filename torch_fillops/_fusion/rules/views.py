"""Views of deferred tensors. torch's own operator, on meta tensors, says which elements each one shows."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.subclasses import without_function_protocol
from ..._core.cache import Table
from ...geometry.index_maps import IndexMap, identity, strided
from ..deferred import Deferred
from ..stock import Form, Unsure
from ..symbolic import INTEGERS, hashable
from ..traced import TRACER
from ..values.chains import by_frames
from ..values.gathers import gathered
from .table import Described, Site, Work, operand, rule, spellings

_RESHAPES = frozenset(spellings("reshape", "flatten"))
"""They copy where no view has their shape."""
_REGROUPS = _RESHAPES | set(spellings("view", "unflatten"))
_PICKS = spellings(
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "squeeze", "unsqueeze", "expand"),
    *("__getitem__", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind"),
)


class _View(NamedTuple):
    map: IndexMap
    form: Form
    is_alias: bool


_views = Table[_View | list[_View]]()


@rule([*_REGROUPS, *_PICKS], Work.NONE)
def _view(site: Site, func: Any, input: Any, *args: Any, **kwargs: Any) -> Described | list[Described]:
    if type(input) is not Deferred:
        raise Unsure("its index is deferred")
    value, form = operand(site, input)
    key = func, form, _key(args), _key(tuple(kwargs.items())) if kwargs else None
    if (found := _views.get(key)) is None:
        _views.add(key, found := _described(func, form, args, kwargs))
    if isinstance(found, list):
        return [Described(gathered(value, view.map), view.form, input) for view in found]
    return Described(by_frames(gathered(value, found.map)), found.form, input if found.is_alias else None)


def _key(arg: Any) -> Hashable:
    kind = type(arg)
    if kind in INTEGERS or kind is str or arg is None or arg is Ellipsis:
        return arg
    if kind is slice:
        return slice, _key(arg.start), _key(arg.stop), _key(arg.step)
    if kind is tuple or kind is list or kind is torch.Size:
        return kind, *map(_key, arg)
    raise Unsure("it is given something other than integers and slices")


def _described(func: Any, form: Form, args: Any, kwargs: Any) -> _View | list[_View]:
    with without_function_protocol(), torch.inference_mode(False), _symbolic():
        numbered = torch.empty(form.shape, device="meta")
        stock = torch.empty_strided(form.shape, form.strides, device="meta")
        if func is Tensor.__getitem__ and any(type(index) is list for index in (*args, *_items(args[0]))):
            raise Unsure("its index is a list")
        try:
            picked = func(numbered, *args, **kwargs)
            shown: Any = _reshaped(stock, picked.shape) if func in _RESHAPES else func(stock, *args, **kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError):
            raise Unsure("torch refuses these arguments") from None
        if isinstance(picked, Tensor):
            return _one(form, picked, shown, func in _REGROUPS)
        return [_one(form, *pair, False) for pair in zip(picked, shown, strict=True)]


def _symbolic() -> contextlib.AbstractContextManager[object]:
    return tracer.faking() if (tracer := TRACER.get()) else contextlib.nullcontext()


def _items(index: Any) -> tuple[Any, ...]:
    """The parts of an index. A sequence among them picks by value, as a list does."""
    return tuple(list(item) if isinstance(item, tuple) else item for item in index) if isinstance(index, tuple) else ()


def _reshaped(stock: Tensor, shape: torch.Size) -> Tensor | None:
    """The view that ``reshape`` gives, or None if it copies."""
    try:
        return stock.view(shape)
    except (RuntimeError, ValueError):  # The second is for a fake tensor.
        return None


def _one(form: Form, picked: Tensor, shown: Tensor | None, regroups: bool) -> _View:
    if picked.numel() == 0:
        raise Unsure("its result is empty")
    shape, strides, offset = _layout_of(picked)
    index_map = identity(shape) if regroups else strided(shape, strides, offset)
    if shown is None:
        return _View(index_map, form.contiguous(shape), is_alias=False)
    shape, strides, offset = _layout_of(shown)
    return _View(index_map, Form(shape, strides, form.dtype, form.device, form.offset + offset), is_alias=True)


def _layout_of(tensor: Tensor) -> Any:
    return hashable((tensor.shape, tensor.stride(), tensor.storage_offset()))

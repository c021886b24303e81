"""The cached way from a call's arguments to its launches.

Checking and describing tensors in Python takes longer than a launch. So the first call of a kind makes every check,
and leaves a *route*: a function that only allocates and launches. With it goes a guard, which tells in one C++ call
that the tensors of a later call have the same types, flags, dtypes, devices and layouts.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatcher import thread_keys_are_plain
from .._compat.tensors import layout_guard
from ..geometry.integers import reach
from ..kernels.common.records import LINE_BYTES, VECTOR_BYTES
from .cache import cached
from .gate import PLAIN_TYPES, is_ordinary

Arguments = tuple[Any, ...]
Route = Callable[[list[int], Arguments], Any]
"""It takes the address of each argument and then a 0, and the arguments. What is no tensor has the address 0."""
Locator = Callable[[Arguments], list[int] | None]
"""It gives those addresses, or None unless the tensors are like those of the first call, and lie in their storages."""

_KEPT_ROUTES = 8
"""For each key. They differ in what only a guard sees, such as strides and dtypes."""
_is_grad_enabled = torch.is_grad_enabled


def routed(
    tensors_at: Sequence[int], build: Callable[[Arguments], Route | None]
) -> Callable[[Arguments, Hashable], Any]:
    """A function that runs a call by its route, or returns ``NotImplemented`` if the call needs the dispatcher.

    It takes the arguments, and a key for all that a route depends on besides the tensors and grad mode. Those at
    ``tensors_at`` are tensors or None, and the first argument is a tensor. ``build`` sees ordinary tensors only, and
    must keep none of them.
    """
    table: Callable[..., list[tuple[Locator, Route]]] = cached()(lambda *key: [])

    def follow(args: Arguments, options: Hashable) -> Any:
        first = args[0]
        if type(first) not in PLAIN_TYPES:
            return NotImplemented
        try:
            routes = table(first.shape, first.data_ptr() % LINE_BYTES, _is_grad_enabled(), options)
        except (RuntimeError, TypeError):  # A sparse tensor has no address, and a symbolic size no hash.
            return NotImplemented
        for locate, route in routes:
            if addresses := locate(args):
                return route(addresses, args)
        return add_route(routes, args)

    def add_route(routes: list[tuple[Locator, Route]], args: Arguments) -> Any:
        present = [at for at in tensors_at if args[at] is not None]
        if not (thread_keys_are_plain() and all(is_ordinary(args[at]) for at in present)):
            return NotImplemented
        locate = _locator(args, present, [at for at in tensors_at if args[at] is None])
        if not (addresses := locate(args)) or not (route := build(args)):
            return NotImplemented
        routes[:] = (locate, route), *routes[: _KEPT_ROUTES - 1]
        return route(addresses, args)

    return follow


def picker(args: Arguments, tensors: Sequence[Tensor | None]) -> Callable[[Sequence[Any]], tuple[Any, ...]] | None:
    """From a route's addresses to those of these tensors. None if any is not an argument itself, such as a cast."""
    places = {id(arg): at for at, arg in enumerate(args)} | {id(None): -1}
    found = [places.get(id(tensor)) for tensor in tensors]
    return None if None in found else operator.itemgetter(*found)


def _locator(args: Arguments, present: list[int], absent: list[int]) -> Locator:
    tensors, blank = [args[at] for at in present], [0] * (len(args) + 1)
    fits, given = layout_guard(tensors), operator.itemgetter(*present if len(present) > 1 else [slice(1)])
    places = [
        (at, tensor.data_ptr() % VECTOR_BYTES, reach(tensor.shape, tensor.stride()), tensor.itemsize)
        for at, tensor in zip(present, tensors, strict=True)
    ]

    def locate(args: Arguments) -> list[int] | None:
        if not fits(*given(args)):
            return None
        for at in absent:
            if args[at] is not None:
                return None
        addresses = blank.copy()
        for at, start, span, itemsize in places:
            tensor = args[at]
            addresses[at] = address = tensor.data_ptr()
            held = tensor.untyped_storage().nbytes()
            if address % VECTOR_BYTES != start or (tensor.storage_offset() + span) * itemsize > held:
                return None
        return addresses

    return locate

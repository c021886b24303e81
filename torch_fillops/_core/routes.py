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

from .._compat.dispatcher import is_watched, thread_keys_are_plain
from .._compat.tensors import layout_guard
from ..geometry.integers import reach
from ..kernels.common.records import LINE_BYTES, VECTOR_BYTES
from .cache import Table
from .gate import PLAIN_TYPES, is_ordinary

Arguments = tuple[Any, ...]
Route = Callable[[Sequence[int], Arguments], Any]
"""It takes the addresses and the arguments. Each tensor's address is at its place, and the last address is 0."""
Follower = Callable[[Arguments, Hashable], Any]
"""It runs a call, or returns ``NotImplemented`` if the call needs the dispatcher.

It takes the arguments, and a key for all that a route depends on besides grad mode and what a guard tests. That
includes which tensors are None.
"""

_Place = tuple[int, int, int, int]
"""A tensor's place among the arguments, its start in a vector, the elements that it spans, and their size."""
_Entry = tuple[Callable[..., bool], Callable[[Arguments], Arguments] | None, tuple[_Place, ...], Route]
"""A guard, what picks its tensors from the arguments unless there is only one, their places, and the route."""

_KEPT_ROUTES = 8
"""For each key. They differ in what only a guard sees, such as strides and dtypes."""
_is_grad_enabled = torch.is_grad_enabled


def routed(tensors_at: Sequence[int], build: Callable[[Arguments], Route | None]) -> Follower:
    """For calls whose first argument is a tensor, and whose others at ``tensors_at`` are tensors or None.

    ``build`` sees ordinary tensors only, and must keep none of them.
    """
    table = Table[tuple[_Entry, ...]]()
    find = table.get

    def follow(args: Arguments, options: Hashable) -> Any:
        first = args[0]
        if type(first) not in PLAIN_TYPES or is_watched():
            return NotImplemented
        try:
            address = first.data_ptr()
            entries = find(key := (first.shape, address % LINE_BYTES, _is_grad_enabled(), options), ())
        except (RuntimeError, TypeError):  # A sparse tensor has no address, and a symbolic size no hash.
            return NotImplemented
        for fits, tensors_in, places, route in entries:
            if tensors_in is None:  # `_addresses`, written out for the shortest calls.
                ((_, _, span, itemsize),) = places
                if fits(first) and (first.storage_offset() + span) * itemsize <= len(first.untyped_storage()):
                    return route((address, 0), args)
            elif fits(*tensors_in(args)) and (addresses := _addresses(places, args)):
                return route(addresses, args)
        return add_route(key, args)

    def add_route(key: Hashable, args: Arguments) -> Any:
        present = [at for at in tensors_at if args[at] is not None]
        if not (thread_keys_are_plain() and all(is_ordinary(args[at]) for at in present)):
            return NotImplemented
        places = tuple([_place(at, args[at]) for at in present])
        if not (addresses := _addresses(places, args)) or not (route := build(args)):
            return NotImplemented
        tensors_in = operator.itemgetter(*present) if len(present) > 1 else None
        entry = layout_guard([args[at] for at in present]), tensors_in, places, route
        table.add(key, (entry, *find(key, ())[: _KEPT_ROUTES - 1]))
        return route(addresses, args)

    return follow


def picker(args: Arguments, tensors: Sequence[Tensor | None]) -> Callable[[Sequence[Any]], tuple[Any, ...]] | None:
    """From a route's addresses to those of these tensors. None if any is not an argument itself, such as a cast."""
    places = {id(arg): at for at, arg in enumerate(args)} | {id(None): -1}
    found = [places.get(id(tensor)) for tensor in tensors]
    return None if None in found else operator.itemgetter(*found)


def _place(at: int, tensor: Tensor) -> _Place:
    return at, tensor.data_ptr() % VECTOR_BYTES, reach(tensor.shape, tensor.stride()), tensor.itemsize


def _addresses(places: Sequence[_Place], args: Arguments) -> list[int] | None:
    addresses = [0] * (len(args) + 1)
    for at, start, span, itemsize in places:
        tensor = args[at]
        addresses[at] = address = tensor.data_ptr()
        needed = (tensor.storage_offset() + span) * itemsize
        if address % VECTOR_BYTES != start or needed > len(tensor.untyped_storage()):
            return None
    return addresses

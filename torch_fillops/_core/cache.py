"""What the host remembers between calls. Every cache is bounded, and none keeps a tensor alive.

``cached`` and ``Table`` find a result by a hashable key. Describing many tensors in such a key would take longer than
the launch, so ``Recent`` instead tests the tensors themselves against a few guards, which run in C++.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from torch import Tensor

from .._compat.tensors import layout_guard

Built = TypeVar("Built")
Guard = Callable[[list[Tensor]], bool]

_ENTRIES = 1024
_KEPT_BUILDS = 4
_TESTED_AT_ONCE = 1024
_address, _storage = Tensor.data_ptr, Tensor.untyped_storage
_clears: list[Callable[[], None]] = []


def cached(size: int = _ENTRIES) -> Callable[[Callable[..., Built]], Callable[..., Built]]:
    """``functools.lru_cache``, in a form that ``clear_caches`` reaches."""

    def decorate(function: Callable[..., Built]) -> Callable[..., Built]:
        cache = functools.lru_cache(size)(function)
        _clears.append(cache.cache_clear)
        return cache

    return decorate


class Table(collections.OrderedDict[Hashable, Built]):
    """A cache in which a miss stores nothing, so that a refused call leaves no key. Its oldest entry goes first."""

    def __init__(self, size: int | None = None) -> None:
        self._size = size
        _clears.append(self.clear)

    def add(self, key: Hashable, built: Built) -> None:
        self[key] = built
        if len(self) > (self._size or _ENTRIES):
            self.popitem(last=False)


def clear_caches() -> None:
    """Forget every layout, launch and table. Compiled kernels stay loaded, since a CUDA graph may hold them."""
    for clear in _clears:
        clear()


class Recent(Generic[Built]):
    """The last few things that were built for lists of tensors of one length, each with the guard of its list."""

    def __init__(self) -> None:
        self._builds: list[tuple[Guard, Built]] = []

    def find(self, tensors: list[Tensor]) -> Built | None:
        for guard, built in self._builds:
            if guard(tensors):
                return built
        return None

    def add(self, guard: Guard, built: Built) -> Built:
        self._builds = [(guard, built), *self._builds[: _KEPT_BUILDS - 1]]
        return built


def memory_guard(tensors: list[Tensor]) -> Guard:
    """A test for these layouts, addresses and storage sizes. It tests types first, so it can be given anything.

    It takes a long list in parts, so that the processor's cache still holds each tensor for its second and third test.
    """
    parts = [slice(start, start + _TESTED_AT_ONCE) for start in range(0, len(tensors), _TESTED_AT_ONCE)]
    tests = [(part, layout_guard(some := tensors[part]), [*map(_address, some)], _size_guard(some)) for part in parts]

    def guard(given: list[Tensor]) -> bool:
        for part, same_layouts, addresses, same_sizes in tests:
            some = given[part]
            if not (same_layouts(*some) and addresses == [*map(_address, some)] and same_sizes(some)):
                return False
        return True

    return guard


def _size_guard(tensors: list[Tensor]) -> Guard:
    """For tensors at the same addresses: a test that no storage has been freed and made again there, but smaller.

    It asks the first tensors' storages for as long as those live, which takes half the time.
    """
    storages = [weakref.proxy(_storage(tensor)) for tensor in tensors]
    held = [*map(len, storages)]

    def guard(given: list[Tensor]) -> bool:
        try:
            return held == [*map(len, storages)]
        except ReferenceError:
            return held == [*map(len, map(_storage, given))]

    return guard

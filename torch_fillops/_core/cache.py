"""What the host remembers between calls. Every cache is bounded, and none keeps a tensor alive.

``cached`` finds a result by hashable arguments. Describing many tensors in such a key would take longer than the
launch, so ``Recent`` instead tests the tensors themselves against a few guards, which run in C++.
"""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .._compat.tensors import address_guard, layout_guard

Built = TypeVar("Built")
Guard = Callable[[list[Tensor]], bool]

_KEPT_BUILDS = 4
_TESTED_AT_ONCE = 128
_storage, _size = Tensor.untyped_storage, torch.UntypedStorage.nbytes
_clears: list[Callable[[], None]] = []


def cached(size: int = 1024) -> Callable[[Callable[..., Built]], Callable[..., Built]]:
    """``functools.lru_cache``, in a form that ``clear_caches`` reaches."""

    def decorate(function: Callable[..., Built]) -> Callable[..., Built]:
        cache = functools.lru_cache(size)(function)
        _clears.append(cache.cache_clear)
        return cache

    return decorate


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
    tests = [
        (part, layout_guard(some := tensors[part]), address_guard(some), [*map(_size, map(_storage, some))])
        for part in parts
    ]

    def guard(given: list[Tensor]) -> bool:
        for part, same_layouts, same_addresses, held in tests:
            some = given[part]
            if not (same_layouts(*some) and same_addresses(some) and held == [*map(_size, map(_storage, some))]):
                return False
        return True

    return guard

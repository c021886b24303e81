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
Guard = Callable[..., bool]
"""A test of some tensors, which it takes as its arguments."""

_KEPT_BUILDS = 4
_storage, _size = Tensor.untyped_storage, torch.UntypedStorage.nbytes
_clears: list[Callable[[], None]] = []


def cached(size: int = 4096) -> Callable[[Callable[..., Built]], Callable[..., Built]]:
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
            if guard(*tensors):
                return built
        return None

    def add(self, guard: Guard, built: Built) -> Built:
        self._builds = [(guard, built), *self._builds[: _KEPT_BUILDS - 1]]
        return built


def memory_guard(tensors: list[Tensor]) -> Guard:
    """A test for these layouts, addresses and storage sizes. It tests types first, so it can be given anything."""
    same_layouts, same_addresses = layout_guard(tensors), address_guard(tensors)
    held = list(map(_size, map(_storage, tensors)))
    return lambda *given: (
        same_layouts(*given) and same_addresses([*given]) and held == [*map(_size, map(_storage, given))]
    )

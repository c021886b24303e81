"""What was built for a list of tensors, found again only while they lie exactly as they did."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .kernels.internals import layout_guard

Built = TypeVar("Built")

_KEPT = 4
_address, _storage, _size = Tensor.data_ptr, Tensor.untyped_storage, torch.UntypedStorage.nbytes


def addresses_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(map(_address, tensors))


class Recent(Generic[Built]):
    """The last few builds. It holds no tensor, and each test is a loop in C, which keeps a long list cheap."""

    def __init__(self) -> None:
        self._builds: list[tuple[tuple[int, ...], list[int], Callable[[Sequence[Tensor]], bool], Built]] = []

    def find(self, tensors: Sequence[Any], addresses: tuple[int, ...] | None = None) -> Built | None:
        """The list must be as long as those before it. Without its ``addresses``, it may hold anything."""
        for known, held, same_layouts, built in self._builds:
            if (
                same_layouts(tensors)
                and known == (addresses or addresses_of(tensors))
                and held == list(map(_size, map(_storage, tensors)))
            ):
                return built
        return None

    def add(self, tensors: Sequence[Tensor], built: Built) -> Built:
        held = list(map(_size, map(_storage, tensors)))
        self._builds = [(addresses_of(tensors), held, layout_guard(tensors), built), *self._builds[: _KEPT - 1]]
        return built

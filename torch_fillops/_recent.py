"""What was built for a list of tensors, found again only while they lie exactly as they did."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .kernels.internals import address_guard, layout_guard

Built = TypeVar("Built")
_Guard = Callable[[list[Tensor]], bool]

_KEPT = 4
_storage, _size = Tensor.untyped_storage, torch.UntypedStorage.nbytes


class Recent(Generic[Built]):
    """The last few builds for lists of one length. It holds no tensor, and each test is a loop in C."""

    def __init__(self) -> None:
        self._builds: list[tuple[_Guard, _Guard, list[int], Built]] = []

    def find(self, tensors: list[Any]) -> Built | None:
        """The list may hold anything: the first test is of its types."""
        for same_layouts, same_addresses, held, built in self._builds:
            if same_layouts(tensors) and same_addresses(tensors) and held == list(map(_size, map(_storage, tensors))):
                return built
        return None

    def add(self, tensors: list[Tensor], built: Built) -> Built:
        held = list(map(_size, map(_storage, tensors)))
        self._builds = [(layout_guard(tensors), address_guard(tensors), held, built), *self._builds[: _KEPT - 1]]
        return built

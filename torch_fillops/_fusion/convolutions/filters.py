"""Filters that are derived from the model's. The strips of one convolution share them."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

_derived = contextvars.ContextVar[dict[Hashable, tuple[Tensor, Tensor]] | None]("derived", default=None)


@contextlib.contextmanager
def sharing_filters() -> Iterator[None]:
    """For a block in which no filters are written."""
    token = _derived.set({})
    try:
        yield
    finally:
        _derived.reset(token)


def are_shared() -> bool:
    return _derived.get() is not None


def derivation(derive: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a function of some filters and of constants."""

    @functools.wraps(derive)
    def shared(weight: Tensor, *constants: Any) -> Tensor:
        if (known := _derived.get()) is None:
            return derive(weight, *constants)
        if (key := (derive, id(weight), *constants)) not in known:
            known[key] = derive(weight, *constants), weight  # While it is held, no other tensor has its id.
        return known[key][0]

    return shared

"""Fill the views of a list on one device, through tables that are built once and sent with each launch.

Tables are cached in pinned host memory and never changed, so no stream can see one half written. Nothing is kept on
the device, where a cached table could land in the private pool of a CUDA graph that does not know of it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._storage import check_aligned
from .geometry.fill import LINE_BYTES, footprint, ragged_rows
from .geometry.overlap import Write, waves
from .kernels.fill_table import fill_table_launch
from .kernels.launch import Launch
from .kernels.records import Pattern

_CACHED_LISTS = 64

# A graph copies its tables again at every replay, so they are kept for good.
_captured: set[Tensor] = set()


class Entry(NamedTuple):
    """All that a table holds of one view. A cached table serves only an equal list, so it is never stale."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    pattern: Pattern


def prepare(entries: Sequence[Entry], device: torch.device) -> list[tuple[Launch, Tensor]]:
    """A launch and a host table for each wave of the views, none of which is empty."""
    return _prepare(tuple(entries), device.type != "cpu")


def run(launch: Launch, table: Tensor, device: torch.device) -> None:
    if device.type != "cpu":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                _captured.add(table)
        table = table.to(device, non_blocking=True)
    launch(table.get_device(), table.data_ptr())


@functools.lru_cache(_CACHED_LISTS)
def _prepare(entries: tuple[Entry, ...], pinned: bool) -> list[tuple[Launch, Tensor]]:
    writes, views = [], []
    for address, shape, strides, itemsize, pattern in entries:
        check_aligned(address, itemsize)
        view, start = footprint(shape, strides, itemsize), address % LINE_BYTES
        writes.append(Write(address, view, pattern))
        views.append((address - start, pattern, ragged_rows(view, start, 64)))
    tables = (fill_table_launch([views[i] for i in wave]) for wave in waves(writes))
    return [(launch, torch.tensor(table, dtype=torch.int64, device="cpu", pin_memory=pinned)) for launch, table in tables]

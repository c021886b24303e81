"""Fill the views of a list through tables that are built once, and sent with each launch.

Tables are cached in pinned host memory and never changed, so no stream can see one half written. Nothing is kept on
the device, where a cached table could land in a memory pool that its owner discards or a CUDA graph reuses.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._storage import check_aligned, check_room
from .geometry.fill import LINE_BYTES, footprint, ragged_rows
from .geometry.overlap import Write, waves
from .kernels.fill_table import fill_table_launch
from .kernels.launch import Launch
from .kernels.records import Pattern, Rows

_CACHED_LISTS = 64

# A graph copies its tables again at every replay, so they are kept for good.
_captured: set[Tensor] = set()


class _Wave(NamedTuple):
    device: int
    launch: Launch
    table: Tensor


def fill_through_tables(tensors: Sequence[Tensor], patterns: Sequence[Pattern]) -> None:
    # The key holds all that a table does, so a cached table is never stale.
    views = tuple(
        [
            (
                t.get_device(),
                t.data_ptr(),
                t.shape,
                t.stride(),
                t.itemsize,
                t.storage_offset(),
                t.untyped_storage().nbytes(),
            )
            for t in tensors
        ]
    )
    for device, launch, table in _prepare(views, tuple(patterns)):
        sent = table if device < 0 else _send(table, device)
        launch[device](sent.data_ptr())


def _send(table: Tensor, device: int) -> Tensor:
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _send(table, device)
    if torch.cuda.is_current_stream_capturing():
        _captured.add(table)
    return table.cuda(device, non_blocking=True)


@functools.lru_cache(_CACHED_LISTS)
def _prepare(views: tuple[tuple, ...], patterns: tuple[Pattern, ...]) -> list[_Wave]:
    writes: dict[int, list[Write]] = {}
    for (device, address, shape, strides, itemsize, offset, held), pattern in zip(views, patterns, strict=True):
        if 0 not in shape:
            view = footprint(shape, strides, itemsize)
            check_aligned(address, itemsize)
            check_room(shape, offset * itemsize + view.reach, held)
            writes.setdefault(device, []).append(Write(address, view, pattern))
    return [_wave(device, wave) for device, listed in writes.items() for wave in waves(listed)]


def _wave(device: int, writes: Sequence[Write]) -> _Wave:
    launch, table = fill_table_launch([_entry(write) for write in writes])
    return _Wave(device, launch, torch.tensor(table, dtype=torch.int64, device="cpu", pin_memory=device >= 0))


def _entry(write: Write) -> tuple[int, Pattern, Rows]:
    start = write.address % LINE_BYTES
    return write.address - start, write.pattern, ragged_rows(write.view, start, 64)

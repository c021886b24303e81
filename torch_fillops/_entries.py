"""From a tensor and its indices to an entry of the table-driven fill, and the launch of a single one."""

import functools

import numpy as np
import torch
from torch import Tensor

from ._backend import CACHE_SIZE
from ._indices import Checked, in_memory
from ._storage import check_aligned, check_storage
from ._transfer import send
from .geometry.entries import groups, needs_weights, part_entry, programs_for, programs_for_work, whole_entry
from .geometry.fill import Footprint, footprint
from .geometry.integers import reach
from .geometry.ranges import running_work, union
from .kernels.fill_entry import fill_entry_launch
from .kernels.launch import Launch
from .kernels.ranges import weigh
from .kernels.records import LINE_BYTES, Entry, Indices, Pattern, Select


def entry_of(select: Select, tensor: Tensor, dim: int | None) -> tuple[Entry, Footprint]:
    """For a tensor that is not empty. It raises unless the storage holds all of it."""
    start = tensor.data_ptr() % LINE_BYTES
    entry, view, cells = _geometry(select, tensor.shape, tensor.stride(), tensor.itemsize, start, dim)
    check_storage(tensor, cells)
    return entry, view


def host_regions(ranges: np.ndarray, entry: Entry) -> tuple[np.ndarray, Indices, int]:
    """For a union: the words to send, the ``Indices`` with addresses that count from the first, and the programs."""
    work = running_work(ranges, entry.positions.unit)
    pairs = ranges.astype(np.int32 if entry.positions.limit < 2**31 else np.int64, order="C")
    indices = Indices(work.nbytes, len(pairs), 2 * pairs.itemsize, pairs.itemsize, pairs.itemsize, 0)
    programs = programs_for_work(entry, len(pairs), int(work[-1]))
    return np.concatenate([work, pairs.reshape(-1).view(np.int64)]), indices, programs


def sum_work(work: Tensor, regions: Indices, entry: Entry) -> None:
    """Set ``work``, which has a word for each group of regions and one more, to their running work."""
    weigh(work.get_device(), regions._replace(work=work.data_ptr()), entry.positions.limit, entry.positions.unit)
    work.cumsum_(0)


def fill_entry(select: Select, input: Tensor, indices: Checked, pattern: Pattern, dim: int | None) -> None:
    """One launch with no table. Many regions on the device are weighed first."""
    if not input.numel():
        return
    device, address = input.get_device(), input.data_ptr()
    launch, cells = _launch(select, input.shape, input.stride(), input.itemsize, address % LINE_BYTES, dim)
    check_storage(input, cells)
    entry = launch.layout
    if select == Select.REGIONS and isinstance(indices, np.ndarray):
        if len(ranges := union(indices)):
            words, found, programs = host_regions(ranges, entry)
            sent = send(words, device)
            at = sent.data_ptr()
            launch[device](programs, address, *pattern, at + found.address, *found[1:-1], at)
    elif len(indices):
        if isinstance(indices, np.ndarray):
            indices = send(indices, device)
        elif indices.is_neg() or indices.untyped_storage().data_ptr() == input.untyped_storage().data_ptr():
            indices = indices.clone()  # The kernel reads stored bits, which the fill must not overwrite.
        found = in_memory(indices)
        if needs_weights(select, found.items):
            work = torch.empty(groups(found.items) + 1, dtype=torch.int64, device=input.device)
            sum_work(work, found, entry)
            found = found._replace(work=work.data_ptr())
        launch[device](programs_for(select, entry, found.items), address, *pattern, *found)


@functools.lru_cache(CACHE_SIZE)
def _geometry(
    select: Select, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, start: int, dim: int | None
) -> tuple[Entry, Footprint, int]:
    check_aligned(start, itemsize)
    view = footprint(shape, strides, itemsize)
    whole = select == Select.WHOLE
    entry = whole_entry(view, start) if whole else part_entry(select, shape, strides, itemsize, start, dim)
    return entry, view, reach(shape, strides)


@functools.lru_cache(CACHE_SIZE)
def _launch(
    select: Select, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, start: int, dim: int | None
) -> tuple[Launch, int]:
    entry, _, cells = _geometry(select, shape, strides, itemsize, start, dim)
    return fill_entry_launch(entry, select), cells

"""From a tensor and its indices to an entry of the table-driven fill, and the launch of a single one."""

import numpy as np
import torch
from torch import Tensor

from .._core.indices import Checked, in_memory
from .._core.planning import planned
from .._core.storage import check_aligned, check_storage
from .._core.transfer import send
from ..geometry.entries import (
    GPU_BUDGET,
    INTERPRETER_BUDGET,
    groups,
    needs_weights,
    part_entries,
    programs_for,
    whole_entry,
)
from ..geometry.fill import Footprint, footprint
from ..geometry.integers import reach
from ..geometry.ranges import running_work, union
from ..kernels.common.launch import INTERPRETING, Launch
from ..kernels.common.records import LINE_BYTES, Indices, Pattern, Select
from ..kernels.fill.entry import fill_entry_launch
from ..kernels.fill.ranges import weigh
from ..kernels.fill.records import Entry

BUDGET = INTERPRETER_BUDGET if INTERPRETING else GPU_BUDGET


def entries_of(select: Select, tensor: Tensor, dim: int | None) -> tuple[tuple[Entry, ...], Footprint]:
    """The entries and the bytes of a tensor that is not empty. It raises unless the storage holds all of it."""
    start = tensor.data_ptr() % LINE_BYTES
    entries, view, elements = _cached_geometry(select, tensor.shape, tensor.stride(), tensor.itemsize, start, dim)
    check_storage(tensor, elements)
    return entries, view


def host_regions(ranges: np.ndarray, entry: Entry) -> tuple[np.ndarray, Indices, int]:
    """Pack a ``union`` of regions for the device.

    Returns the words to send, ``Indices`` whose addresses count from the first of those words, and the total work.
    """
    work = running_work(ranges, entry.positions.unit)
    pairs = ranges.astype(np.int32 if entry.positions.limit < 2**31 else np.int64, order="C")
    indices = Indices(work.nbytes, len(pairs), 2 * pairs.itemsize, pairs.itemsize, pairs.itemsize, 0)
    return np.concatenate([work, pairs.reshape(-1).view(np.int64)]), indices, int(work[-1])


def sum_work(sums: Tensor, regions: Indices, entry: Entry) -> None:
    """Set ``sums``, which has a word for each group of regions and one more, to their running work."""
    weights = torch.empty_like(sums)  # Another stream may be reading a plan's sums, which must never hold these.
    weigh(sums.get_device(), regions._replace(work=weights.data_ptr()), entry.positions.limit, entry.positions.unit)
    torch.cumsum(weights, 0, out=sums)


def fill_entries(select: Select, input: Tensor, indices: Checked, pattern: Pattern, dim: int | None) -> None:
    """Launch the entry of one tensor with no table. Many regions on the device are weighed first."""
    device, address, work = input.get_device(), input.data_ptr(), None
    entries, launches, elements = _launches(
        select, input.shape, input.stride(), input.itemsize, address % LINE_BYTES, dim
    )
    if not launches:
        return
    check_storage(input, elements)
    if isinstance(indices, np.ndarray) and select == Select.REGIONS:
        indices = union(indices)
    if not indices.shape[0]:
        return
    if isinstance(indices, Tensor):
        if indices.is_neg() or indices.untyped_storage().data_ptr() == input.untyped_storage().data_ptr():
            indices = indices.clone()  # The kernel reads stored bits, which the fill must not overwrite.
        found = in_memory(indices)
        if needs_weights(select, found.items):
            sums = torch.empty(groups(found.items) + 1, dtype=torch.int64, device=input.device)
            sum_work(sums, found, entries[0])
            found = found._replace(work=sums.data_ptr())
    elif select == Select.REGIONS:
        words, found, work = host_regions(indices, entries[0])
        sent = send(words, device)
        found = found._replace(address=sent.data_ptr() + found.address, work=sent.data_ptr())
    else:
        sent = send(indices, device)
        found = in_memory(sent)
    for entry, launch in zip(entries, launches, strict=True):
        launch[device](programs_for(select, entry, found.items, work, BUDGET), address, *pattern, *found)


def _geometry(
    select: Select, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, start: int, dim: int | None
) -> tuple[tuple[Entry, ...], Footprint, int]:
    check_aligned(start, itemsize)
    view = footprint(shape, strides, itemsize)
    whole = select == Select.WHOLE
    entries = (whole_entry(view, start),) if whole else part_entries(select, shape, strides, itemsize, start, dim)
    return entries, view, reach(shape, strides)


_cached_geometry = planned(_geometry)


@planned
def _launches(
    select: Select, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, start: int, dim: int | None
) -> tuple[tuple[Entry, ...], tuple[Launch, ...], int]:
    if 0 in shape:
        return (), (), 0
    entries, _, elements = _geometry(select, shape, strides, itemsize, start, dim)
    return entries, tuple(fill_entry_launch(entry, select) for entry in entries), elements

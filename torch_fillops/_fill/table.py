"""The tables for a list of fills: built once for each device, then launched any number of times."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._core.cache import cached
from .._core.indices import Checked, Numbers, as_indices, in_memory
from .._core.transfer import Buffer, Inside, send
from .._core.values import stored_element
from ..geometry.entries import block_programs, groups, needs_weights, programs_for
from ..geometry.fill import Footprint, footprint
from ..geometry.integers import elements_are_distinct
from ..geometry.overlap import Write, waves
from ..geometry.ranges import union
from ..kernels.common.launch import Launch
from ..kernels.common.records import Indices, Pattern, Select
from ..kernels.fill.records import TILE_LINES, Entry
from ..kernels.fill.table import Row, fill_table_launch, pack
from .entries import BUDGET, entries_of, host_regions, sum_work

_table_launch = cached()(fill_table_launch)


class Fill(NamedTuple):
    tensor: Tensor
    value: Pattern | Tensor
    """A tensor is read at every run."""
    regions: Checked | None = None
    dim: int | None = None


class Tables:
    """One launch for each device, and a further one where different values overlap.

    With ``blocks``, each run takes ids along the ``dim`` of each fill. The tensors that are written are not kept alive.
    """

    def __init__(self, fills: Sequence[Fill], *, blocks: bool = False, lasting: bool = False) -> None:
        by_device: dict[int, list[Fill]] = {}
        for fill in fills:
            if fill.tensor.numel():
                by_device.setdefault(fill.tensor.get_device(), []).append(fill)
        self._written = {fill.tensor.untyped_storage().data_ptr() for fill in fills}
        if blocks:
            self._limit = min(fill.tensor.shape[fill.dim or 0] for fill in fills)
            self._one_on_each_device = list({fill.tensor.device: i for i, fill in enumerate(fills)}.values())
        self._tables = [
            _Table(listed, Buffer(device, lasting=lasting), self._written, blocks)
            for device, listed in by_device.items()
        ]

    def as_ids(self, ids: Numbers, tensors: Sequence[Tensor]) -> Checked:
        """Check ids for the tensors of these tables, with no step for each of them."""
        for number in self._one_on_each_device:
            ids = checked = as_indices(Select.BLOCKS, ids, tensors[number], self._limit)
        return checked

    def run(self, ids: Checked | None = None) -> None:
        """Tables for blocks take ids, and no others do."""
        if isinstance(ids, Tensor) and (ids.is_neg() or ids.untyped_storage().data_ptr() in self._written):
            ids = ids.clone()  # The kernel reads stored bits, which the fill must not overwrite.
        for table in self._tables:
            if ids is None:
                table.run()
                continue
            sent = ids if isinstance(ids, Tensor) else send(ids, table.buffer.device)
            if (found := in_memory(sent)).items:
                table.run(found)


class _Wave(NamedTuple):
    launch: Launch
    place: int
    entries: int
    work: int


class _Table:
    def __init__(self, fills: Sequence[Fill], buffer: Buffer, written: set[int], blocks: bool) -> None:
        self.buffer = buffer
        self._written = written
        self._before: list[Callable[[Tensor], object]] = []
        """What each run does first to the words of the buffer."""
        self._elements: dict[Hashable, Pattern] = {}
        blind = sum(isinstance(fill.regions, Tensor) for fill in fills)
        self._budget = BUDGET._replace(blind=BUDGET.blind // max(blind, 1))
        found = [pair for fill in fills if (pair := self._rows(fill, blocks))]
        ordered = waves([write for _, write in found])
        self._waves = [self._wave([row for i in wave for row in found[i][0]], blocks) for wave in ordered]

    def run(self, ids: Indices | None = None) -> None:
        words, at = self.buffer.locate()
        for step in self._before:
            step(words)
        device = self.buffer.device
        for launch, place, entries, work in self._waves:
            if ids is None:
                launch[device](entries + work // TILE_LINES, at + place, entries, 0, 0, 0, 0, 0)
            else:
                address, items, stride, _, width, _ = ids
                programs = block_programs(entries, work, items, BUDGET)
                launch[device](programs, at + place, entries, work, address, items, stride, width)

    def _wave(self, rows: list[Row], blocks: bool) -> _Wave:
        rows = list(dict.fromkeys(rows))  # Tied weights list a tensor twice.
        rank = max(len(row.entry.lines.steps) for row in rows)
        select = Select.BLOCKS if blocks else Select.REGIONS if any(r.indices.width for r in rows) else Select.WHOLE
        place = self.buffer.append(pack(rows, rank, select))
        return _Wave(_table_launch(rank, select), int(place), len(rows), sum(row.work for row in rows))

    def _rows(self, fill: Fill, blocks: bool) -> tuple[list[Row], Write] | None:
        tensor, value, regions, dim = fill
        select = Select.BLOCKS if blocks else Select.WHOLE if regions is None else Select.REGIONS
        (entries, view), address = entries_of(select, tensor, dim), tensor.data_ptr()
        pattern = self._pattern(value, tensor) if isinstance(value, Tensor) else value
        first, write = entries[0], Write(address, view, pattern)
        if regions is None:
            return [Row(address, pattern, first, first.lines.total)], write
        if isinstance(regions, np.ndarray):
            regions = union(regions)
        if not len(regions):
            return None
        if isinstance(regions, Tensor):
            indices, work = self._device_regions(regions, first), None
        else:
            words, indices, work = host_regions(regions, first)
            place = self.buffer.append(words)
            indices = indices._replace(address=Inside(place + indices.address), work=place)
            write = _narrowed(write, tensor, regions, dim)
        # An entry gets one program, and another for each tile of its work.
        lines = [(programs_for(select, entry, len(regions), work, self._budget) - 1) * TILE_LINES for entry in entries]
        return [Row(address, pattern, *row, indices) for row in zip(entries, lines, strict=True)], write

    def _pattern(self, value: Tensor, like: Tensor) -> Pattern:
        """Point to the value itself, unless it must be converted or could be overwritten. Then each run copies it."""
        flagged = any(t.is_conj() or t.is_neg() or t.is_quantized for t in (value, like))
        if not flagged and (value.dtype, value.device) == (like.dtype, like.device) and not self._is_written(value):
            return Pattern(0, 0, value.data_ptr(), value.itemsize)
        key = id(value), id(like) if flagged else like.dtype
        if key not in self._elements:
            place = self.buffer.append([0, 0])
            self._elements[key] = Pattern(0, 0, place, like.itemsize)

            def copy(words: Tensor) -> None:
                element = stored_element(value, like)
                words[place // 8 :].view(element.dtype)[0].copy_(element)

            self._before.append(copy)
        return self._elements[key]

    def _device_regions(self, regions: Tensor, entry: Entry) -> Indices:
        indices, count = in_memory(regions), len(regions)
        if self._is_written(regions) or regions.is_neg():
            place = self.buffer.append(np.zeros(2 * count, np.int64))
            indices = Indices(place, count, 16, 8, 8)
            self._before.append(lambda words: words[place // 8 :][: 2 * count].view(count, 2).copy_(regions))
        if not needs_weights(Select.REGIONS, count):
            return indices
        size = groups(count) + 1
        work = self.buffer.append(np.zeros(size, np.int64))

        def weigh(words: Tensor) -> None:
            address = indices.address + words.data_ptr() * isinstance(indices.address, Inside)
            sum_work(words[work // 8 :][:size], indices._replace(address=address), entry)

        self._before.append(weigh)
        return indices._replace(work=work)

    def _is_written(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._written


def _narrowed(write: Write, tensor: Tensor, ranges: np.ndarray, dim: int | None) -> Write:
    """Cut a write down to its regions, so that it needs no launch of its own beside writes that it does not touch."""
    shape, strides, itemsize = list(tensor.shape), tensor.stride(), tensor.itemsize
    begin, end = int(ranges[0, 0]), int(ranges[-1, 1])
    address, view = write.address, write.view
    if dim is not None:
        shape[dim] = end - begin
        address, view = address + begin * strides[dim] * itemsize, footprint(shape, strides, itemsize)
    elif tensor.is_contiguous():
        address, view = address + begin * itemsize, Footprint((end - begin) * itemsize, ())
    apart = elements_are_distinct(tensor.shape, strides)  # Or else different positions may be the same bytes.
    space = (write.address, tensor.shape, strides, itemsize, dim) if apart else None
    return Write(address, view, write.pattern, space, ranges)

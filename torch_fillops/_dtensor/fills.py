"""Fills of a ``DTensor``: each rank writes its own shard. Values and indices are those of the whole tensor.

These run with gradients off. All that can fail does so on every rank, and before any write.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._core.arguments import Scalar
from .._core.indices import as_argument, as_ids, as_part
from .._core.storage import check_writable
from .._fill.blocks import fill_blocks_
from .._fill.fill import fill_
from .._fill.lists import Values
from .._fill.many import each_value, fill_many_, identities
from .._fill.regions import fill_regions_, fill_tails_
from .._library.declaration import Kernel
from ..geometry.shards import Ranges
from ..kernels.common.records import Select
from .shards import check_on_every_rank, owned, share_of, whole


def _shares(tensors: Sequence[Tensor], values: Sequence[Scalar]) -> list[tuple[Tensor, Tensor, Scalar]]:
    """For each tensor that this rank has a part of: that tensor, the part, and the value to write there."""
    shares = []
    for tensor, value in zip(tensors, values, strict=True):
        check_writable(tensor)
        check_on_every_rank(value, tensor)
        if not isinstance(tensor, DTensor):
            shares.append((tensor, tensor, value))
        elif tensor.device_mesh.get_coordinate() is not None:
            shares.append((tensor, tensor.to_local(), share_of(value, tensor.device_mesh, tensor.placements)))
    return shares


def _fill(input: Tensor, value: Scalar = 0) -> None:
    for _, shard, share in _shares([input], [whole(value)]):
        fill_(shard, share)


def _fill_many(tensors: list[Tensor], values: Values) -> None:
    shares = _shares(tensors, each_value(tensors, whole(values)))
    fill_many_([shard for _, shard, _ in shares], [share for *_, share in shares])


def _clear(tensors: list[Tensor], reduction: str) -> None:
    _fill_many(tensors, identities(tensors, reduction))


def _held_below(positions: Tensor, ranges: Ranges) -> Tensor:
    """How many of this rank's positions come before each. That turns a global bound into a local one."""
    return sum((positions.clamp(begin, end) - begin for begin, end in ranges), torch.zeros_like(positions))


def _holds(positions: Tensor, ranges: Ranges) -> Tensor:
    return _held_below(positions + 1, ranges) > _held_below(positions, ranges)


def _elements_below(elements: Tensor, tensor: DTensor) -> Tensor:
    """``_held_below`` for elements that are counted in row-major order, which a shard keeps."""
    sizes, rest = tensor.to_local().shape, elements.clamp(0, tensor.numel())
    if tensor.dim() == 0 or tensor.numel() == 0:
        return rest
    count, inside = torch.zeros_like(rest), torch.ones_like(rest)
    for dim in range(tensor.dim()):
        ranges, step = owned(tensor, dim), math.prod(tensor.shape[dim + 1 :])
        position, rest = rest // step, rest % step
        count = count + inside * _held_below(position, ranges) * math.prod(sizes[dim + 1 :])
        inside = inside * _holds(position, ranges)
    return count


def _checked(select: Select, indices: Tensor, input: Tensor, dim: int | None) -> tuple[Tensor, int | None]:
    checked, dim = as_part(select, input, whole(indices), dim)
    return as_argument(checked).long(), dim


def _fill_regions(input: Tensor, regions: Tensor, dim: int | None, value: Scalar = 0) -> None:
    regions, dim = _checked(Select.REGIONS, regions, input, dim)
    for tensor, shard, share in _shares([input], [whole(value)]):
        if isinstance(tensor, DTensor):
            regions = _elements_below(regions, tensor) if dim is None else _held_below(regions, owned(tensor, dim))
        fill_regions_(shard, regions, share, dim=dim)


def _fill_tails(input: Tensor, lengths: Tensor, value: Scalar, dim: int) -> None:
    lengths, dim = _checked(Select.TAILS, lengths, input, dim)[0], dim % input.dim()
    for tensor, shard, share in _shares([input], [whole(value)]):
        if isinstance(tensor, DTensor):
            lengths = torch.cat([lengths[:0], *(lengths[begin:end] for begin, end in owned(tensor, 0))])
            lengths = torch.where(lengths < 0, lengths, _held_below(lengths, owned(tensor, dim)))
        fill_tails_(shard, lengths, share, dim=dim)


def _fill_blocks(tensors: list[Tensor], ids: Tensor, value: Scalar, dim: int) -> None:
    """Tensors that are sharded alike along ``dim`` share a launch."""
    checked, value = as_ids(whole(ids), tensors, dim), whole(value)
    ids = as_argument(checked).long()
    groups: dict[tuple[Ranges, Scalar | None], list[Tensor]] = {}
    for tensor, shard, share in _shares(tensors, [value] * len(tensors)):
        along = dim % tensor.dim()
        ranges = owned(tensor, along) if isinstance(tensor, DTensor) else ((0, tensor.shape[along]),)
        groups.setdefault((ranges, None if share is value else share), []).append(shard)
    for (ranges, neutral), group in groups.items():
        own, held = _held_below(ids, ranges), _holds(ids, ranges)
        own = own[held] if isinstance(checked, np.ndarray) else torch.where(held, own, -1)  # The host refuses a -1.
        fill_blocks_(group, own, value if neutral is None else neutral, dim=dim)


RULES: dict[str, Kernel] = {
    "fill_": _fill,
    "zero_": _fill,
    "fill_many_": _fill_many,
    "clear_accumulators": _clear,
    "fill_regions_": _fill_regions,
    "zero_regions_": _fill_regions,
    "fill_tails_": _fill_tails,
    "fill_blocks_": _fill_blocks,
}

"""``pad`` of a ``DTensor``. The result is sharded as the input is, and a ``Partial`` stays one."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._core.arguments import Scalar
from .._core.storage import format_of
from .._pad.operators import Format, checked_result
from .._pad.out import PadInto
from .._pad.pad import pad as pad_tensor
from ..geometry.integers import guard_or_false
from ..geometry.modes import CONSTANT, parse_modes
from ..geometry.pad import Border, parse_borders
from . import shards
from .borders import shifted


def changed_dims(borders: Sequence[Border], prefix_dim: int | None) -> set[int]:
    """Those that are padded or cropped, and that of any prefix."""
    return {
        dim
        for dim, (lower, upper, _) in enumerate(borders)
        if dim == prefix_dim or not (guard_or_false(lower == 0) and guard_or_false(upper == 0))
    }


def _placements(input: DTensor, prefix: DTensor, changed: set[int]) -> list[Placement]:
    """Along a dim that changes, only a plain shard stays, and only that of the first dim of the mesh that has one."""
    dims = [*map(shards.dim_of, input.placements)]

    def stays(at: int, own: Placement, other: Placement) -> bool:
        if dims[at] is None:
            return shards.is_plain_partial(own) and own == other
        return dims[at] not in changed or (type(own) is Shard and dims.index(dims[at]) == at)

    pairs = zip(input.placements, prefix.placements, strict=True)
    return [own if stays(at, own, other) else Replicate() for at, (own, other) in enumerate(pairs)]


def pad(
    input: Tensor,
    pad: list[int],
    mode: str,
    value: Scalar | None,
    prefix: Tensor | None,
    prefix_dim: int,
    memory_format: Format,
) -> Tensor:
    mesh = shards.mesh_of(input, value, prefix)
    shape, order = checked_result(input, pad, mode, value, prefix, prefix_dim, memory_format)
    shards.check_on_every_rank(value, input)
    sources = [shards.distributed(tensor, mesh) for tensor in (input, prefix) if tensor is not None]
    borders, joining = parse_borders(input.dim(), pad, mode), None if prefix is None else prefix_dim % input.dim()
    changed = changed_dims(borders, joining)
    placements = _placements(sources[0], sources[-1], changed)
    x, joined = shards.local(input, mesh, placements), None
    if prefix is not None:  # Along its own dim, every rank gets all of it.
        along = [shards.dim_of(placement) == joining for placement in placements]
        of_prefix = [Replicate() if is_along else p for is_along, p in zip(along, placements, strict=True)]
        joined = shards.local(prefix, mesh, of_prefix, along)
    if isinstance(value, Tensor):
        summed = [shards.dim_of(p) is not None or p.is_partial("sum") or p.is_partial("product") for p in placements]
        value = (
            shards.local(value, mesh, [Replicate()] * mesh.ndim, summed) if value.requires_grad else shards.whole(value)
        )
    if CONSTANT in parse_modes(mode) and (share := shards.share_of(value, mesh, placements)) is not value:
        # A tensor stays in the graph, since every rank takes part in the sum of its gradient.
        value = (
            value.where(value.new_zeros((), dtype=torch.bool), cast(int, share)) if isinstance(value, Tensor) else share
        )
    if mesh.get_coordinate() is not None:
        widths, mesh_dims = list(pad), {shards.dim_of(placement): at for at, placement in enumerate(placements)}
        for dim in sorted(changed & mesh_dims.keys(), key=lambda dim: (dim != joining, dim)):
            where = dim, input.shape[dim], borders[dim], mesh, mesh_dims[dim]
            x, *constants = shifted(x, joined if dim == joining else None, *where)
            joined = None if joined is None or dim == joining else shifted(joined, None, *where)[0]
            if (at := 2 * (x.dim() - 1 - dim)) < len(widths):
                widths[at : at + 2] = constants
        x = pad_tensor(x, widths, mode, value, prefix=joined, prefix_dim=prefix_dim, memory_format=format_of(order))
    return shards.joined(x, mesh, placements, shape, order)


def pad_out(call: PadInto) -> Tensor:
    out, input, widths, mode, value, prefix, prefix_dim = cast_call = call.cast()
    cast_call.check()
    shards.check_shards_apart(out, call.named_tensors(), call.may_be_out())
    return shards.written(out, pad_tensor(input, widths, mode, value, prefix=prefix, prefix_dim=prefix_dim))

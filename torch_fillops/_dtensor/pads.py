"""``pad`` of a ``DTensor``. Shards of the dims that it leaves alone stay where they are, and so does a ``Partial``."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import Placement, Replicate

from .._core.arguments import Scalar
from .._pad.operators import Format, checked_result
from .._pad.out import PadInto
from .._pad.pad import pad as pad_tensor
from ..geometry.integers import guard_or_false
from ..geometry.modes import CONSTANT, parse_modes
from ..geometry.pad import Border, parse_borders
from . import shards


def unpadded_dims(borders: Sequence[Border]) -> set[int]:
    return {
        dim
        for dim, (lower, upper, _) in enumerate(borders)
        if guard_or_false(lower == 0) and guard_or_false(upper == 0)
    }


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
    free = unpadded_dims(parse_borders(input.dim(), pad, mode)) - ({prefix_dim % input.dim()} if sources[1:] else set())
    placements: list[Placement] = [
        own if shards.dim_of(own) in free or (shards.is_plain_partial(own) and own == other) else Replicate()
        for own, other in zip(sources[0].placements, sources[-1].placements, strict=True)
    ]
    x, *joined = (shards.local(source, mesh, placements) for source in sources)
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
        x = pad_tensor(
            x,
            pad,
            mode,
            value,
            prefix=joined[0] if joined else None,
            prefix_dim=prefix_dim,
            memory_format=memory_format,
        )
    return shards.joined(x, mesh, placements, shape, order)


def pad_out(call: PadInto) -> Tensor:
    out, input, widths, mode, value, prefix, prefix_dim = cast_call = call.cast()
    cast_call.check()
    shards.check_shards_apart(out, call.named_tensors(), call.may_be_out())
    return shards.written(out, pad_tensor(input, widths, mode, value, prefix=prefix, prefix_dim=prefix_dim))

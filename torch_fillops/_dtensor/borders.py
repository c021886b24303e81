"""A pad along a sharded dim. Each rank keeps what it can of its shard, and receives only the rows that it lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._compat.collectives import all_to_all
from ..geometry.pad import Border
from ..geometry.shards import padded_shards, shards_of


def shifted(
    shard: Tensor, prefix: Tensor | None, dim: int, size: int, border: Border, mesh: DeviceMesh, mesh_dim: int
) -> tuple[Tensor, int, int]:
    """This rank's part of the result without its constants, and how many of those come before and after it.

    ``size`` is that of the whole input along ``dim``. Every rank has all of any prefix along that dim.
    """
    count, rank = mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
    skipped = 0 if prefix is None else int(prefix.shape[dim])
    size, border = int(size), Border(int(border.lower), int(border.upper), border.mode)
    held = [range(own.start + skipped, own.stop + skipped) for own in shards_of(size, count)]
    plans = padded_shards(size, skipped, border, count)
    wanted = [sorted({row for row in (*plan.before, *plan.after) if row >= skipped}) for plan in plans]

    def picked(tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor.index_select(dim, torch.tensor(rows, dtype=torch.int64, device=shard.device))

    sent = [[row - held[rank].start for row in rows if row in held[rank]] for rows in wanted]
    pool = picked(shard, [row for rows in sent for row in rows])
    if any(row not in own for rows, own in zip(wanted, held, strict=True) for row in rows):
        received = [sum(row in own for row in wanted[rank]) for own in held]
        pool = _Exchange.apply(pool.movedim(dim, 0), [*map(len, sent)], received, mesh, mesh_dim).movedim(0, dim)
    pool = pool if prefix is None else torch.cat([prefix, pool], dim)
    lower, before, kept, after, upper = plans[rank]
    places = {row: at for at, row in enumerate([*range(skipped), *wanted[rank]])}
    # Even empty parts stay in the graph, since every rank takes part in the exchange of the backward pass.
    ends = [picked(pool, [places[row] for row in rows]) for rows in (before, after)]
    middle = shard.narrow(dim, kept.start - held[rank].start if kept else 0, len(kept))
    return torch.cat([ends[0], middle, ends[1]], dim), lower, upper


class _Exchange(torch.autograd.Function):
    """So many rows go to each rank, and so many come from it. They travel as bytes, which every backend takes."""

    @staticmethod
    def forward(rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh, mesh_dim: int) -> Tensor:
        width = rows.shape[1:].numel() * rows.itemsize
        data = rows.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        data = all_to_all(data, [n * width for n in received], [n * width for n in sent], (mesh, mesh_dim))
        return data.view(rows.dtype).view(sum(received), *rows.shape[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.sent, ctx.received, *ctx.group = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, ctx.received, ctx.sent, *ctx.group), None, None, None, None

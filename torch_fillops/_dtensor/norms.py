"""The norms of a ``DTensor``. Shards stay where they are along each dim that is neither reduced nor padded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._compat.autograd import advance_versions
from .._norms import stats
from .._norms.call import NormCall, Operands, Running, check_call, check_updatable
from .._norms.operators import through_operator
from ..geometry.integers import suggested_order
from ..geometry.norm import Matrices
from . import shards
from .pads import unpadded_dims
from .shards import Placements


def normalize(call: NormCall) -> Tensor:
    operands, norm, running = call
    if running:
        check_updatable(running, operands.input)
    input, weight, bias, prefix, *given = operands
    mesh = shards.mesh_of(*operands, *(running or ()))
    matrices, borders, shape, *_ = check_call(operands, input.stride(), norm)
    free = _statistic_dims(norm.kind, matrices) | (set() if given[0] is None else set(matrices.rows))
    free &= unpadded_dims(borders) - (set() if prefix is None else {2})
    if running:  # Instance norm averages them over the batch.
        free -= {0}
    placements = _kept(shards.distributed(input, mesh), free)
    channels, summed = shards.moved(placements, {1: 0}), [shards.dim_of(p) is not None for p in placements]

    x = shards.local(input, mesh, placements)
    if mesh.get_coordinate() is not None:
        prefix = None if prefix is None else shards.local(prefix, mesh, placements)
        weight, bias = (t if t is None else shards.local(t, mesh, channels, summed) for t in (weight, bias))
        given = [t if t is None else _local_statistics(t, norm.kind, matrices, mesh, placements, summed) for t in given]
        own = None
        if running:
            with torch.no_grad():
                mean, var = (shards.local(vector, mesh, channels) for vector in (running.mean, running.var))
            own = Running(mean, var, running.momentum)
        local_norm = norm._replace(num_groups=None) if norm.kind == "instance" else norm
        x = through_operator(NormCall(Operands(x, weight, bias, prefix, *given), local_norm, own))
        if running and own:
            _write_back((running.mean, running.var), (own.mean, own.var), mesh, channels)
    return shards.joined(x, mesh, placements, shape, suggested_order(input.shape, input.stride()))


def norm_stats(input: DTensor, kind: str, num_groups: int | None, **options: Any) -> tuple[Tensor, ...]:
    """Each rank reduces its own shard. Only statistics that no placement can describe are gathered."""
    mesh, (matrices, dtype) = (
        input.device_mesh,
        stats.check_stats(input, kind, num_groups, options["strided"], options["partials_dtype"]),
    )
    placements = _kept(input, _statistic_dims(kind, matrices))
    x, flat = shards.local(input, mesh, placements), _flat_placements(kind, matrices, mesh, placements)
    if mesh.get_coordinate() is None:
        return tuple(
            shards.joined(x.to(dtype), mesh, flat or [Replicate()] * mesh.ndim, [matrices.total], (0,))
            for _ in range(2)
        )
    found = stats.norm_stats(x, kind, None if kind == "instance" else num_groups, **options)
    if flat is not None:
        return tuple(shards.joined(vector, mesh, flat, [matrices.total], (0,)) for vector in found)
    own, shape = (x.shape[0], x.shape[1] if kind == "instance" else matrices.groups), (input.shape[0], matrices.groups)
    grids = (shards.joined(vector.view(own), mesh, placements, shape, (1, 0)) for vector in found)
    return tuple(shards.distributed(grid.full_tensor().flatten(), mesh) for grid in grids)


def _statistic_dims(kind: str, matrices: Matrices) -> set[int]:
    """The dims along which no statistic reaches."""
    return {*matrices.samples, *([1] if kind in ("batch", "instance") else [])}


def _kept(input: DTensor, dims: set[int]) -> list[Placement]:
    """Parameters and statistics follow the shards of dims 0 and 1, which they can do only for a plain ``Shard``."""
    return [
        p if (dim := shards.dim_of(p)) in dims and (dim not in (0, 1) or type(p) is Shard) else Replicate()
        for p in input.placements
    ]


def _flat_placements(kind: str, matrices: Matrices, mesh: DeviceMesh, placements: Placements) -> Placements | None:
    """Those of the vector of statistics, if its chunks are the statistics of each rank's shard."""
    if kind == "batch":
        return shards.moved(placements, {1: 0})
    ranks = [1, 1]
    for count, placement in zip(mesh.shape, placements, strict=True):
        if (dim := shards.dim_of(placement)) in (0, 1):
            ranks[dim] *= count
    if ranks[1] == 1 and (matrices.groups == 1 or matrices.shape[0] % ranks[0] == 0):
        return shards.moved(placements, {0: 0})
    return None


def _local_statistics(
    vector: Tensor, kind: str, matrices: Matrices, mesh: DeviceMesh, placements: Placements, summed: Sequence[bool]
) -> Tensor:
    if (flat := _flat_placements(kind, matrices, mesh, placements)) is not None:
        return shards.local(vector, mesh, flat, summed)
    grid = shards.whole(vector).reshape(matrices.shape[0], matrices.groups)
    return shards.local(grid, mesh, shards.moved(placements, {0: 0, 1: 1}), summed).flatten()


@torch.no_grad()
def _write_back(running: Sequence[Tensor], updated: Sequence[Tensor], mesh: DeviceMesh, channels: Placements) -> None:
    """Running statistics that lie as the channels do have been updated in place. Others get a copy."""
    for vector, shard in zip(running, updated, strict=True):
        target = shards.distributed(vector, mesh)
        if target.placements != tuple(channels):
            new = shards.joined(shard, mesh, channels, vector.shape, (0,))
            target.to_local().copy_(shards.local(new, mesh, target.placements))
    advance_versions(running)

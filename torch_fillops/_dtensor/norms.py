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
from .._norms.operators import check_call_with_out, through_operator
from ..geometry.integers import guard_or_false, suggested_order
from ..geometry.norm import NO_NORM, Matrices
from ..geometry.norm_steps import shape_at_rank
from ..kernels.norm.backward_records import Slot
from . import shards
from .pads import unpadded_dims
from .shards import Placements


def normalize(call: NormCall) -> Tensor:
    operands, norm, running, out = call
    input, prefix = operands.input, operands.prefix
    if running:
        check_updatable(running, input)
    if out is not None:
        check_call_with_out(call)
        shards.check_shards_apart(out, call.named_tensors(), call.may_be_out())
    mesh = shards.mesh_of(*operands, *(running or ()), out)
    matrices, borders, shape, *_ = check_call(operands, input.stride(), norm)
    placements = _kept(shards.distributed(input, mesh), _free_dims(call, matrices) & unpadded_dims(borders))
    channels, summed = shards.moved(placements, {1: 0}), [shards.dim_of(p) is not None for p in placements]

    x = shards.local(input, mesh, placements)
    if mesh.get_coordinate() is not None:
        prefix = None if prefix is None else shards.local(prefix, mesh, placements)
        steps = (
            t if t is None else _local_operand(t, input, mesh, placements, summed) for t in operands[1 : Slot.PREFIX]
        )
        given = (
            t if t is None else _local_statistics(t, norm.kind, matrices, mesh, placements, summed)
            for t in operands[Slot.MEAN :]
        )
        own = None
        if running:
            with torch.no_grad():
                mean, var = (shards.local(vector, mesh, channels) for vector in (running.mean, running.var))
            own = Running(mean, var, running.momentum)
        local_norm = norm._replace(num_groups=None) if norm.kind == "instance" else norm
        x = through_operator(NormCall(Operands._make((x, *steps, prefix, *given)), local_norm, own))
        if running and own:
            _write_back((running.mean, running.var), (own.mean, own.var), mesh, channels)
    result = shards.joined(x, mesh, placements, shape, suggested_order(input.shape, input.stride()))
    return result if out is None else shards.written(out, result)


def _free_dims(call: NormCall, matrices: Matrices) -> set[int]:
    """The dims along which each rank can work on its own shard, unless they are padded."""
    operands, norm, running, _ = call
    shape, free = operands.input.shape, _statistic_dims(norm.kind, matrices)
    if operands.mean is not None or norm.kind == NO_NORM:
        free = set(matrices.rows) | (set() if norm.kind == "frame" else free)
    if running:  # Instance norm averages them over the batch.
        free -= {0}
    if operands.prefix is not None:
        free -= {2}
    for tensor in (operands.scale, operands.shift):  # An upsampled element may lie on two ranks.
        sizes = () if tensor is None else shape_at_rank(tensor.shape, len(shape))
        free -= {
            dim
            for dim, size in enumerate(sizes)
            if not (guard_or_false(size == 1) or guard_or_false(size == shape[dim]))
        }
    return free


def _local_operand(
    operand: Tensor, input: Tensor, mesh: DeviceMesh, placements: Placements, summed: Sequence[bool]
) -> Tensor:
    """An operand of the steps follows the input's shards along the dims that it does not broadcast."""
    dims = {1: 0} if operand.dim() == 1 else {dim: dim for dim in range(operand.dim())}
    shared = {dim: own for dim, own in dims.items() if guard_or_false(operand.shape[own] == input.shape[dim])}
    moved = shards.moved(placements, shared)  # It knows only plain shards, so others stay as they are.
    alike = [
        own if shards.dim_of(own) == shards.dim_of(new) is not None else new
        for own, new in zip(placements, moved, strict=True)
    ]
    return shards.local(operand, mesh, alike, summed)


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
    return {*matrices.samples, *([1] if kind in ("batch", "instance", NO_NORM) else [])}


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

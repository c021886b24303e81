"""The norms of a ``DTensor``. Each rank normalises its own shard, with statistics that the ranks have merged."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._compat.autograd import advance_versions
from .._norms.call import Norm, NormCall, Operands, Running, check_call, check_updatable
from .._norms.fallback import blend_running
from .._norms.functions import epilogue
from .._norms.operators import check_call_with_out, through_operator
from .._norms.partials import concluded
from .._pad.pad import pad
from ..geometry.integers import guard_or_false, suggested_order
from ..geometry.norm import NO_NORM
from ..geometry.norm_steps import shape_at_rank
from ..kernels.norm.backward_records import Slot
from . import shards
from .pads import changed_dims
from .shards import Placements
from .statistics import Sharded, kept


def normalize(call: NormCall) -> Tensor:
    operands, norm, running, out = call
    input, prefix = operands.input, operands.prefix
    if running:
        check_updatable(running, input)
    if out is not None:
        check_call_with_out(call)
        shards.check_shards_apart(out, call.named_tensors(), call.may_be_out())
    mesh = shards.mesh_of(*operands, *(running or ()), out)
    matrices, borders, shape, _, sums = check_call(operands, input.stride(), norm)
    placements = kept(shards.distributed(input, mesh), _free_dims(call))
    if set(map(shards.dim_of, placements)) & changed_dims(borders, None if prefix is None else 2):
        result = normalize(NormCall(operands._replace(prefix=None), norm.unpadded(), running))
        result = pad(result, norm.pad, norm.pad_mode, prefix=prefix)
    else:
        sharded = Sharded(shards.placed(input, mesh, placements), norm.kind, matrices)
        x = shards.local(sharded.input, mesh, placements)
        x = x if mesh.get_coordinate() is None else _of_shard(call, sharded, x, sums)
        result = shards.joined(x, mesh, placements, shape, suggested_order(input.shape, input.stride()))
    return result if out is None else shards.written(out, result)


def _free_dims(call: NormCall) -> set[int]:
    """The dims along which each rank can work on its own shard."""
    operands, norm, running, _ = call
    shape = operands.input.shape
    free = set(range(len(shape)))
    if running and norm.kind == "instance":  # It averages them over the batch.
        free -= {0}
    if operands.mean is not None and norm.kind == "frame":
        free -= {2}
    for tensor in (operands.scale, operands.shift):  # An upsampled element may lie on two ranks.
        sizes = () if tensor is None else shape_at_rank(tensor.shape, len(shape))
        free -= {
            dim
            for dim, size in enumerate(sizes)
            if not (guard_or_false(size == 1) or guard_or_false(size == shape[dim]))
        }
    return free


def _of_shard(call: NormCall, sharded: Sharded, x: Tensor, sums: torch.dtype) -> Tensor:
    (operands, norm, running, _), mesh, placements = call, sharded.mesh, sharded.input.placements
    channels, summed = shards.moved(placements, {1: 0}), [shards.dim_of(p) is not None for p in placements]
    steps = [t if t is None else _local_operand(t, sharded, summed) for t in operands[1 : Slot.PREFIX]]
    prefix = None if operands.prefix is None else shards.local(operands.prefix, mesh, placements)
    given = [t if t is None else sharded.local(t, summed) for t in operands[Slot.MEAN :]]
    own = None
    if running:
        with torch.no_grad():
            mean, var = (shards.local(vector, mesh, channels) for vector in (running.mean, running.var))
        own = Running(mean, var, running.momentum)
    is_measured = operands.mean is None and norm.kind != NO_NORM and any(sharded.spanned)
    if is_measured:
        given[:2] = _statistics(sharded, x, steps[Slot.INPUT_BIAS - 1], norm, own, sums)
        norm = norm._replace(eps=None)
    if sharded.splits_groups:  # Each channel then counts as a group, with the statistics of its real one.
        given = [t if t is None else sharded.by_channel(t) for t in given]
        norm = norm._replace(kind="frame" if norm.kind == "frame" else "group", num_groups=max(x.shape[1], 1))
    elif norm.kind == "instance":
        norm = norm._replace(num_groups=None)
    x = through_operator(NormCall(Operands._make((x, *steps, prefix, *given)), norm, None if is_measured else own))
    if running and own:
        _write_back((running.mean, running.var), (own.mean, own.var), mesh, channels)
    return x


def _statistics(
    sharded: Sharded, x: Tensor, input_bias: Tensor | None, norm: Norm, running: Running | None, sums: torch.dtype
) -> list[Tensor]:
    """The mean and ``inv_std`` over all shards. It also updates this rank's running statistics."""
    x = x if input_bias is None else epilogue(x, input_bias=input_bias, out_dtype=sums)
    count, mean, squares = merged = sharded.merged(x, sums, is_shared=False)
    if running and sharded.matrices.elements and mean.numel():
        with torch.no_grad():
            blend_running(running, torch.stack([mean, squares / count]), sharded.matrices.elements)
    if norm.kind == "channel_rms":
        merged = torch.stack([count, torch.zeros_like(mean), squares + count.detach() * mean.square()])
    return [row.to(sums) for row in concluded(merged, norm.eps or 0)]


def _local_operand(operand: Tensor, sharded: Sharded, summed: Sequence[bool]) -> Tensor:
    """An operand of the steps follows the input's shards along the dims that it does not broadcast."""
    dims = {1: 0} if operand.dim() == 1 else {dim: dim for dim in range(operand.dim())}
    placements = sharded.input.placements
    shared = {dim: own for dim, own in dims.items() if guard_or_false(operand.shape[own] == sharded.input.shape[dim])}
    moved = shards.moved(placements, shared)  # It knows only plain shards, so others stay as they are.
    alike = [
        own if shards.dim_of(own) == shards.dim_of(new) is not None else new
        for own, new in zip(placements, moved, strict=True)
    ]
    return shards.local(operand, sharded.mesh, alike, summed)


@torch.no_grad()
def _write_back(running: Sequence[Tensor], updated: Sequence[Tensor], mesh: DeviceMesh, channels: Placements) -> None:
    """Running statistics that lie as the channels do have been updated in place. Others get a copy."""
    for vector, shard in zip(running, updated, strict=True):
        target = shards.distributed(vector, mesh)
        if target.placements != tuple(channels):
            new = shards.joined(shard, mesh, channels, vector.shape, (0,))
            target.to_local().copy_(shards.local(new, mesh, target.placements))
    advance_versions(running)

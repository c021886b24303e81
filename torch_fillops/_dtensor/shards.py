"""Which elements of a tensor this rank holds, and the way between a tensor and its shard."""

from collections.abc import Collection, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._core.arguments import NUMBER_TYPES, Scalar
from .._core.out import Operands, check_apart
from .._core.storage import in_order
from .._core.values import check_value, number_pattern, value_dtype
from ..errors import ArgumentError
from ..geometry.integers import dense_strides, guard_or_false
from ..geometry.shards import Ranges, split_ranges

Argument = TypeVar("Argument")
Placements = Sequence[Placement]

_NEUTRAL = {"sum": 0, "product": 1, "avg": None, "max": None, "min": None}
"""What all ranks but the first hold of a value. Under None, each holds the value itself."""


def mesh_of(*tensors: object) -> DeviceMesh:
    first, *others = (tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    for mesh in others:
        if mesh != first:
            raise ArgumentError(f"the tensors must all be on one device mesh, got {first} and {mesh}")
    return first


def whole(arg: Argument) -> Argument:
    """An argument as every rank sees it."""
    if isinstance(arg, list):
        return cast(Argument, list(map(whole, arg)))
    return cast(Argument, arg.full_tensor()) if isinstance(arg, DTensor) else arg


def distributed(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor counts as replicated."""
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def dim_of(placement: Placement) -> int | None:
    """The strided shard of FSDP over tensor parallelism has one too, but is no ``Shard``."""
    return getattr(placement, "dim", None)


def owned(tensor: DTensor, dim: int) -> Ranges:
    """The positions along ``dim`` that this rank holds, in order."""
    mesh, ranges = tensor.device_mesh, ((0, tensor.shape[dim]),)  # type: DeviceMesh, Ranges
    for count, rank, placement in zip(mesh.shape, mesh.get_coordinate() or (), tensor.placements, strict=True):
        if dim_of(placement) == dim:
            ranges = split_ranges(ranges, count, rank, getattr(placement, "split_factor", 1))
    expected, held = sum(end - begin for begin, end in ranges), tensor.to_local().shape[dim]
    if guard_or_false(expected != held):
        raise ArgumentError(f"placements {tensor.placements} give this rank {expected} along dim {dim}, got {held}")
    return ranges


def check_on_every_rank(value: Scalar | None, like: Tensor) -> None:
    """The checks of a value, for the ranks that will not write it too."""
    check_value(value, like)
    is_traced = type(like.to_local() if isinstance(like, DTensor) else like) not in (Tensor, torch.nn.Parameter)
    if isinstance(value, NUMBER_TYPES) and not is_traced:
        number_pattern(value, value_dtype(like))


def share_of(value: Argument, mesh: DeviceMesh, placements: Placements) -> Argument | int:
    """What this rank writes so that the ranks of a ``Partial`` reduce to ``value``."""
    neutral = None
    for rank, placement in zip(mesh.get_coordinate() or (), placements, strict=False):
        if isinstance(placement, Partial):
            if not is_plain_partial(placement):
                raise ArgumentError(f"a partial placement must reduce by one of {', '.join(_NEUTRAL)}, got {placement}")
            neutral = _NEUTRAL[placement.reduce_op] if rank and neutral is None else neutral
    # All ranks write a zero as it is, so that their sum keeps its sign.
    return value if neutral is None or (type(value) in NUMBER_TYPES and value == neutral) else neutral


def is_plain_partial(placement: Placement) -> bool:
    return type(placement) is Partial and placement.reduce_op in _NEUTRAL


def moved(placements: Placements, dims: dict[int, int]) -> list[Placement]:
    """The matching placements of another tensor. ``dims`` maps the dims that it shares, and the rest replicate."""
    return [Shard(dims[dim]) if (dim := dim_of(placement)) in dims else Replicate() for placement in placements]


def placed(tensor: Tensor, mesh: DeviceMesh, placements: Placements) -> DTensor:
    tensor = distributed(tensor, mesh)
    return tensor if tuple(placements) == tensor.placements else tensor.redistribute(mesh, placements)


def local(tensor: Tensor, mesh: DeviceMesh, placements: Placements, summed: Sequence[bool] = ()) -> Tensor:
    """This rank's part under ``placements``. Its gradient is a partial sum along the mesh dims that are ``summed``."""
    gradients = [
        placement if dim_of(placement) is not None else Partial() if is_summed else Replicate()
        for placement, is_summed in zip(placements, summed or [False] * mesh.ndim, strict=True)
    ]
    return placed(tensor, mesh, placements).to_local(grad_placements=gradients)


def joined(
    shard: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int], order: tuple[int, ...]
) -> DTensor:
    """A result whose dims lie in ``order``, from this rank's part of it."""
    shard = shard if mesh.get_coordinate() is None else in_order(shard, order)
    return DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=dense_strides(shape, order))


def check_shards_apart(out: Tensor, operands: Operands, may_be: Collection[str]) -> None:
    """``check_apart`` for what this rank holds."""
    with torch.no_grad():
        held = {name: t.to_local() if isinstance(t, DTensor) else t for name, t in {**operands, "out": out}.items()}
    check_apart(cast(Tensor, held.pop("out")), held, may_be)


def written(out: Tensor, result: Tensor) -> Tensor:
    """``out`` with the result in it. It keeps its own placements, and a plain tensor gets all of the result."""
    if not isinstance(out, DTensor):
        return out.copy_(whole(result))
    return out.copy_(distributed(result, out.device_mesh).redistribute(out.device_mesh, out.placements))

"""The operators on ``DTensor``. Only a call that has one imports this, since torch's own module is slow to load."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from .._roles import tensors_in
from ..kernels import internals
from . import fills, norms, pads, shards

_RULES: dict[str, Any] = {**fills.RULES, "pad": pads.pad, "norm_stats": norms.norm_stats}


def with_value_like_input(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of a fill, such that the gradient of its value is a ``DTensor`` only if that value is one."""
    input, value, *others = *args, None
    if not (isinstance(input, Tensor) and isinstance(value, Tensor) and value.requires_grad):
        return args
    value = shards.distributed(value, input.device_mesh) if isinstance(input, DTensor) else shards.whole(value)
    return input, value, *others[:-1]


def run(op: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call an operator on the shards of its arguments."""
    parameters = internals.parameters_in_schema(op)
    call = {parameter.name: parameter.default_value for parameter in parameters}
    call |= dict(zip(call, args, strict=False)) | options
    if rule := _RULES.get(op.overloadpacket.__name__):
        return rule(**call)
    # The others mix dims, or have no cell that belongs to one shard. Each rank computes all of the result.
    mesh = shards.mesh_of(*tensors_in(args))
    result = op(*map(shards.whole, args), **options)
    if isinstance(result, tuple):
        return tuple(shards.distributed(tensor, mesh) for tensor in result)
    return shards.distributed(result, mesh)

"""From a call that has a ``DTensor`` to the rule that runs it on each rank's shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat.autograd import advance_versions, any_requires_grad
from .._core.arguments import tensors_in
from .._library.autograd import differentiate
from .._library.declaration import Kernel, Operator
from .._library.dispatch import written_tensors
from .._norms.operators import through_operator
from . import fills, norms, pads, shards, statistics

_RULES: dict[str, Kernel] = {
    **fills.RULES,
    "pad": pads.pad,
    "norm_partials": statistics.norm_partials,
    "norm_stats": statistics.norm_stats,
}
"""By the name of the operator. Each takes all of its arguments as keywords."""


def run(operator: Operator, args: Sequence[object], options: dict[str, object]) -> object:
    if operator.declaration.kernel is through_operator:
        return operator.on_arguments(norms.normalize)(*args, **options)
    if operator.name in ("pad.out", "pad.Tensor_out"):
        return operator.on_arguments(pads.pad_out)(*args)
    if operator.name.partition(".")[0].endswith("_into"):
        _write_whole(operator, *args)
        return None
    if operator.in_place:
        _write(operator, args)
        return None
    return _on_shards(operator, args, options)


def _write_whole(operator: Operator, out: Any, *args: object) -> None:
    """For the private operators behind ``out``, which only a decomposed program calls with a ``DTensor``."""
    result = torch.empty(out.shape, dtype=out.dtype, device=out.device)
    operator.op(result, *map(shards.whole, args))
    shards.written(out, result)


def _write(operator: Operator, args: Sequence[Any]) -> None:
    """Autograd must record a write on the ``DTensor`` itself. For a pure operator it can follow the shards."""

    def write() -> None:
        with torch.no_grad():
            _on_shards(operator, args, {})
        advance_versions(written_tensors(args[0]))

    if torch.is_grad_enabled() and any_requires_grad(*args):
        args = _with_value_like_input(args)
        differentiate(operator, write, args, {})
    else:
        write()


def _with_value_like_input(args: Sequence[object]) -> Sequence[object]:
    """The arguments of a fill, such that the gradient of its value is a ``DTensor`` only if that value is one."""
    input, value, *others = *args, None
    if not (isinstance(input, Tensor) and isinstance(value, Tensor) and value.requires_grad):
        return args
    value = shards.distributed(value, input.device_mesh) if isinstance(input, DTensor) else shards.whole(value)
    return input, value, *others[:-1]


def _on_shards(operator: Operator, args: Sequence[object], options: dict[str, object]) -> object:
    if rule := _RULES.get(operator.name.partition(".")[0]):
        call = {parameter.name: parameter.default for parameter in operator.parameters}
        return rule(**call | dict(zip(call, args, strict=False)) | options)
    # The others mix dims, or have no element that belongs to one shard. Each rank computes all of the result.
    mesh = shards.mesh_of(*tensors_in(args))
    result = operator.op(*map(shards.whole, args), **options)
    if isinstance(result, tuple | list):
        return type(result)(shards.distributed(tensor, mesh) for tensor in result)
    return shards.distributed(result, mesh)

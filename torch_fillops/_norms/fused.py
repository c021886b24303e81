"""``_fused_norm`` and ``_fused_add``: two fixed forms of the fused steps.

Programs that were exported from models of the first release's ``optimize`` name them. Nothing else calls them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._compat.dispatcher import OpOverload
from .._library.declaration import Composite, Declaration, Role
from .._library.declare import declare
from ..errors import ArgumentError
from ..geometry.integers import guard_or_false
from ..geometry.norm import NO_NORM
from .call import Norm, NormCall, Operands
from .operators import through_operator
from .routes import norm_route


def _parse_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    prefix: Tensor | None,
    added: Tensor | None,
    modulation: Tensor | None,
    kind: str,
    num_groups: int | None,
    eps: float,
    act: str | None,
    widths: Sequence[int],
    pad_mode: str,
    dtype: torch.dtype,
) -> NormCall:
    """``added`` is the input's bias. ``modulation`` holds the scales and then the shifts along dim 1."""
    scale = shift = None
    if modulation is not None:
        if (
            input.dim() < 2
            or modulation.dim() != input.dim()
            or guard_or_false(modulation.shape[1] != 2 * input.shape[1])
        ):
            raise ArgumentError(
                f"modulation must have twice the channels of input, {tuple(input.shape)}, got {tuple(modulation.shape)}"
            )
        scale, shift = modulation.chunk(2, 1)
    norm = Norm(kind, num_groups, strided=False, eps=eps, act=act, pad=tuple(widths), pad_mode=pad_mode, dtype=dtype)
    return NormCall(Operands(input, weight, bias, added, scale, shift, prefix=prefix), norm)


def _parse_add(input: Tensor, bias: Tensor, other: Tensor | None = None) -> NormCall:
    """The bias does not count for the result's dtype, since autocast would have cast it."""
    dtype = input.dtype if other is None else torch.promote_types(input.dtype, other.dtype)
    norm = Norm(NO_NORM, None, strided=False, eps=None, act=None, pad=(), pad_mode="constant", dtype=dtype)
    return NormCall(Operands(input, input_bias=bias, residual=other), norm)


def _declare(schema: str, tensors: Sequence[str], parse: Callable[..., NormCall]) -> OpOverload:
    declaration = Declaration(
        roles=dict.fromkeys(tensors, Role.DATA),
        parse=parse,
        kernel=through_operator,
        route=lambda *args: norm_route(parse(*args), args),
        derivative=Composite(),
    )
    return declare(schema, declaration)


fused_norm = _declare(
    "_fused_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? prefix, Tensor? added, Tensor? modulation, "
    "str kind, SymInt? num_groups, float eps, str? act, SymInt[] pad, str pad_mode, ScalarType dtype) -> Tensor",
    ("input", "weight", "bias", "prefix", "added", "modulation"),
    _parse_norm,
)
fused_add = _declare(
    "_fused_add(Tensor input, Tensor bias, Tensor? other=None) -> Tensor", ("input", "bias", "other"), _parse_add
)

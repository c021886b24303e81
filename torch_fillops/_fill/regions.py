"""``fill_regions_``, ``zero_regions_``, ``zero_tiles_`` and ``fill_tails_``: ranges of one tensor."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, SupportsIndex, cast

import numpy as np
import torch
from torch import Tensor

from .._compat.autograd import advance_versions
from .._core.arguments import Scalar, Value, as_int, as_value, check_tensor, is_several
from .._core.gate import skips_dispatcher
from .._core.indices import Given, Numbers, Regions, as_argument, as_part
from .._core.storage import check_writable
from .._library.declaration import Batching, Declaration, Linear, Role
from .._library.declare import declare
from ..kernels.common.records import Select
from .parts import PartFill, check_part, dim_before_samples, fill_part, fill_parts_by_copies, part_gradients

TileRegions = Sequence[Regions] | Mapping[int, Regions] | Tensor
Tiles = SupportsIndex | Iterable[SupportsIndex] | None


def fill_regions_(input: Tensor, regions: Regions, value: Value, *, dim: int | None = None) -> Tensor:
    """Fill the half-open ``(begin, end)`` ranges of ``regions``, which may overlap. Returns ``input``.

    They count slices along ``dim``, or elements in row-major order if it is None. A tensor of shape ``[R, 2]`` on the
    device of ``input`` is read there and clipped. Any other regions are checked first.

    >>> fill_regions_(torch.zeros(2, 4, dtype=torch.int64), [(1, 2), (3, 6)], 7)
    tensor([[0, 7, 0, 7],
            [7, 7, 0, 0]])
    """
    return _call(Select.REGIONS, _fill_regions, input, regions, value, dim)


def zero_regions_(input: Tensor, regions: Regions, *, dim: int | None = None) -> Tensor:
    """``fill_regions_`` with zero.

    >>> zero_regions_(torch.ones(2, 3), [(0, 2)], dim=1)
    tensor([[0., 0., 1.],
            [0., 0., 1.]])
    """
    return _call(Select.REGIONS, _zero_regions, input, regions, 0, dim)


def zero_tiles_(input: Tensor, mapping: TileRegions, tiles: Tiles = None) -> Tensor:
    """Zero what some tiles own of a flat buffer, in one call of ``zero_regions_``. Returns ``input``.

    ``mapping[t]`` holds the regions of tile ``t``. ``tiles`` is one tile number, several, or None for all.

    >>> zero_tiles_(torch.ones(6), [[(0, 1), (4, 5)], [(1, 4)], [(5, 6)]], [0, 2])
    tensor([0., 1., 1., 1., 0., 0.])
    """
    owned = list(_owned_regions(mapping, tiles))
    if owned and all(isinstance(regions, Tensor) for regions in owned):
        return zero_regions_(input, torch.cat(owned) if len(owned) > 1 else owned[0])  # type: ignore[arg-type]
    return zero_regions_(input, [region for regions in owned for region in regions])


def fill_tails_(input: Tensor, lengths: Numbers, value: Value = 0, *, dim: int = 1) -> Tensor:
    """For each ``b`` along dim 0, fill positions ``lengths[b]`` and beyond along ``dim``. Returns ``input``.

    A tensor of lengths on the device of ``input`` is read there, and a row of negative length is left alone. Any other
    lengths are checked first.

    >>> fill_tails_(torch.ones(2, 3), [1, 2], -torch.inf)
    tensor([[1., -inf, -inf],
            [1., 1., -inf]])
    """
    return _call(Select.TAILS, _fill_tails, input, lengths, value, dim)


def _call(select: Select, operator: PartFill, input: Tensor, indices: Given, value: Value, dim: int | None) -> Tensor:
    check_tensor(input)
    scalar, (checked, dim) = as_value(value), as_part(select, input, indices, dim)
    if skips_dispatcher((input,) if isinstance(checked, np.ndarray) else (input, checked), scalar):
        check_writable(input)
        fill_part(select, input, checked, scalar, dim)
        advance_versions((input,))
    else:
        operator(input, as_argument(checked), scalar, dim)
    return input


def _owned_regions(mapping: TileRegions, tiles: Tiles) -> Iterator[Regions]:
    if not isinstance(mapping, (Sequence, Mapping, np.ndarray, Tensor)):
        raise TypeError(f"mapping must be a sequence or a dict of each tile's regions, got {type(mapping).__name__}")
    if isinstance(tiles, Tensor) and not tiles.is_cpu:
        raise TypeError(f"tiles must be numbers on the host, got a tensor on {tiles.device}: use zero_regions_")
    known = mapping if isinstance(mapping, Mapping) else range(len(mapping))
    listed = tiles if is_several(tiles) else [cast(SupportsIndex, tiles)]
    for tile in known if tiles is None else (as_int(number, "tiles") for number in listed):
        if tile not in known:
            raise IndexError(f"tiles must be among the {len(mapping)} tiles of mapping, got {tile}")
        yield mapping[tile]


def _fill_regions(input: Tensor, regions: Tensor, value: Scalar, dim: int | None) -> None:
    (_FILL_REGIONS_TENSOR if isinstance(value, Tensor) else _FILL_REGIONS)(input, regions, value, dim)


def _zero_regions(input: Tensor, regions: Tensor, zero: Scalar, dim: int | None) -> None:
    _ZERO_REGIONS(input, regions, dim)


def _fill_tails(input: Tensor, lengths: Tensor, value: Scalar, dim: int) -> None:
    (_FILL_TAILS_TENSOR if isinstance(value, Tensor) else _FILL_TAILS)(input, lengths, value, dim)


class _Call(NamedTuple):
    """The arguments of any of these operators."""

    select: Select
    input: Tensor
    indices: Tensor
    value: Scalar
    dim: int | None


def _kernel(call: _Call) -> None:
    select, input, indices, value, dim = call
    checked, dim = as_part(select, input, indices, dim)
    fill_part(select, input, checked, value, dim)


def _declaration(roles: Mapping[str, Role], parse: Callable[..., _Call], fill: PartFill) -> Declaration:
    """``fill`` calls the operator that fills the same part of another tensor."""

    def gradients(grad: Tensor, *args: object) -> list[Tensor | None]:
        call = parse(*args)
        return part_gradients(fill, grad, call.indices, call.value, call.dim)

    def for_all_samples(*args: object) -> tuple[object, ...] | None:
        call = parse(*args)
        return None if call.dim is None else (*args[:-1], dim_before_samples(call.input, call.dim))

    return Declaration(
        roles={"input": Role.WRITTEN, **roles},
        parse=parse,
        kernel=_kernel,
        fake=lambda call: check_part(*call),
        derivative=Linear(gradients, Batching(-1, for_all_samples)),
        by_copies=lambda call: fill_parts_by_copies(call.select, [call.input], call.indices, call.value, call.dim),
    )


_REGION_FILLS = _declaration(
    {"regions": Role.INDICES, "value": Role.VALUE},
    lambda input, regions, value, dim=None: _Call(Select.REGIONS, input, regions, value, dim),
    _fill_regions,
)
_FILL_REGIONS = declare(
    "fill_regions_(Tensor(a!) input, Tensor regions, Scalar value, int? dim=None) -> ()", _REGION_FILLS
)
_FILL_REGIONS_TENSOR = declare(
    "fill_regions_.Tensor(Tensor(a!) input, Tensor regions, Tensor value, int? dim=None) -> ()", _REGION_FILLS
)
_ZERO_REGIONS = declare(
    "zero_regions_(Tensor(a!) input, Tensor regions, int? dim=None) -> ()",
    _declaration(
        {"regions": Role.INDICES},
        lambda input, regions, dim=None: _Call(Select.REGIONS, input, regions, 0, dim),
        _fill_regions,
    ),
)

_TAIL_FILLS = _declaration(
    {"lengths": Role.INDICES, "value": Role.VALUE},
    lambda input, lengths, value=0, dim=1: _Call(Select.TAILS, input, lengths, value, dim),
    _fill_tails,
)
_FILL_TAILS = declare("fill_tails_(Tensor(a!) input, Tensor lengths, Scalar value=0, int dim=1) -> ()", _TAIL_FILLS)
_FILL_TAILS_TENSOR = declare(
    "fill_tails_.Tensor(Tensor(a!) input, Tensor lengths, Tensor value, int dim=1) -> ()", _TAIL_FILLS
)

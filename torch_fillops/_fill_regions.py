"""``fill_regions_``, ``zero_regions_``, ``zero_tiles_`` and ``fill_tails_``: ranges of one tensor."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from ._arguments import NUMBER_TYPES, Value, as_int, as_ints, as_value, check_tensor
from ._backend import is_ordinary
from ._batching import Batching
from ._in_place import define_in_place
from ._indices import Numbers, Regions, as_argument, as_dim, as_indices, extent
from ._library import check_writable
from ._parts import PartFill, check_part, dim_before_samples, fill_part, fill_parts_by_copies, part_gradients
from .kernels.internals import advance_versions, thread_is_plain
from .kernels.records import Select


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


def zero_tiles_(
    input: Tensor,
    mapping: Sequence[Regions] | Mapping[int, Regions] | Tensor,
    tiles: SupportsIndex | Iterable[SupportsIndex] | None = None,
) -> Tensor:
    """Zero what some tiles own of a flat buffer, in one call of ``zero_regions_``. Returns ``input``.

    ``mapping[t]`` holds the regions of tile ``t``. ``tiles`` is one tile number, several, or None for all.

    >>> zero_tiles_(torch.ones(6), [[(0, 1), (4, 5)], [(1, 4)], [(5, 6)]], [0, 2])
    tensor([0., 1., 1., 1., 0., 0.])
    """
    owned = [mapping[tile] for tile in _as_tiles(tiles, mapping)]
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


def _call(select: Select, operator: PartFill, input: Tensor, indices: Any, value: Any, dim: int | None) -> Tensor:
    check_tensor(input)
    value, dim = as_value(value), as_dim(select, input, dim)
    checked = as_indices(select, indices, input, extent(input, dim))
    if (
        thread_is_plain()
        and type(value) in NUMBER_TYPES
        and is_ordinary(input)
        and (isinstance(checked, np.ndarray) or is_ordinary(checked))
    ):
        check_writable(input)
        fill_part(select, input, checked, value, dim)
        advance_versions((input,))
    else:
        operator(input, as_argument(checked), value, dim)
    return input


def _as_tiles(tiles: Any, mapping: Any) -> Sequence[int]:
    if not isinstance(mapping, (Sequence, Mapping, np.ndarray, Tensor)):
        raise TypeError(f"mapping must be a sequence or a dict of each tile's regions, got {type(mapping).__name__}")
    known = mapping if isinstance(mapping, Mapping) else range(len(mapping))
    if tiles is None:
        return list(known)
    if isinstance(tiles, Tensor) and not tiles.is_cpu:
        raise TypeError(f"tiles must be numbers on the host, got a tensor on {tiles.device}: use zero_regions_")
    several = isinstance(tiles, Iterable) and getattr(tiles, "ndim", 1) > 0
    numbers = as_ints(tiles, "tiles") if several else (as_int(tiles, "tiles"),)
    for tile in numbers:
        if tile not in known:
            raise IndexError(f"tiles must be among the {len(mapping)} tiles of mapping, got {tile}")
    return numbers


def _fill_regions(input: Tensor, regions: Tensor, value: Any, dim: int | None) -> None:
    (_FILL_REGIONS_TENSOR if isinstance(value, Tensor) else _FILL_REGIONS)(input, regions, value, dim)


def _zero_regions(input: Tensor, regions: Tensor, zero: Any, dim: int | None) -> None:
    _ZERO_REGIONS(input, regions, dim)


def _fill_tails(input: Tensor, lengths: Tensor, value: Any, dim: int) -> None:
    (_FILL_TAILS_TENSOR if isinstance(value, Tensor) else _FILL_TAILS)(input, lengths, value, dim)


def _define(schema: str, select: Select, fill: PartFill) -> Any:
    """Register an operator whose arguments after the indices are the value, if it has one, and the dim."""
    has_value = "value" in schema
    defaults = (0, 1 if select == Select.TAILS else None)

    def completed(step: Any) -> Any:
        def with_defaults(input: Tensor, indices: Tensor, *given: Any) -> None:
            rest = given if has_value else (0, *given)
            step(input, indices, *rest, *defaults[len(rest) :])

        return with_defaults

    def kernel(input: Tensor, indices: Tensor, value: Any, dim: int | None) -> None:
        dim = as_dim(select, input, dim)
        fill_part(select, input, as_indices(select, indices, input, extent(input, dim)), value, dim)

    def for_all_samples(input: Tensor, *args: Any) -> tuple[Any, ...] | None:
        return None if args[-1] is None else (input, *args[:-1], dim_before_samples(input, args[-1]))

    return define_in_place(
        schema,
        completed(kernel),
        completed(lambda *args: check_part(select, *args)),
        lambda grad, input, indices, *rest: part_gradients(fill, grad, indices, rest[0], rest[-1]),
        Batching(-1, for_all_samples),
        completed(lambda input, *args: fill_parts_by_copies(select, fill, [input], *args)),
    )


_FILL_REGIONS, _FILL_REGIONS_TENSOR, _ZERO_REGIONS = (
    _define(schema, Select.REGIONS, _fill_regions)
    for schema in (
        "fill_regions_(Tensor(a!) input, Tensor regions, Scalar value, int? dim=None) -> ()",
        "fill_regions_.Tensor(Tensor(a!) input, Tensor regions, Tensor value, int? dim=None) -> ()",
        "zero_regions_(Tensor(a!) input, Tensor regions, int? dim=None) -> ()",
    )
)
_FILL_TAILS, _FILL_TAILS_TENSOR = (
    _define(schema, Select.TAILS, _fill_tails)
    for schema in (
        "fill_tails_(Tensor(a!) input, Tensor lengths, Scalar value=0, int dim=1) -> ()",
        "fill_tails_.Tensor(Tensor(a!) input, Tensor lengths, Tensor value, int dim=1) -> ()",
    )
)

"""What the functions on lists share: the argument, the cache of their tables, and the fill below autograd."""

import marshal
from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from .._core.arguments import NUMBER_TYPES, Number, Scalar, check_tensor
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import Recent, cached, memory_guard
from .._core.gate import PLAIN_TYPES, skips_dispatcher
from .._core.indices import Checked, as_dim
from .._core.storage import check_storages, check_writable
from .._core.values import check_value, number_pattern, stored_element, value_dtype, value_pattern
from ..kernels.common.records import Pattern, Select
from .fallback import fill_fallback, fill_part_fallback, host_copy
from .identities import identities

if HAS_TRITON:
    from .table import Fill, Tables

Values = Scalar | list[Scalar]
"""One value for all the tensors of a list, or one for each."""

_CACHED_LISTS = 64
_SAMPLED = 8
"""So many addresses of a list are in the key of its tables. A guard then tests them all."""


def as_list(tensors: Iterable[Tensor], checked: bool = True) -> list[Tensor]:
    """A caller that leaves it unchecked must call ``check_each``, unless ``ordinary_tables`` takes the list."""
    if isinstance(tensors, Tensor):
        raise TypeError("tensors must be a list of tensors, got a tensor: put it in a list")
    listed = tensors if isinstance(tensors, list) else list(tensors)
    if checked:
        check_each(listed)
    return listed


def check_each(tensors: list[Tensor]) -> None:
    if torch.compiler.is_dynamo_compiling() or not PLAIN_TYPES.issuperset(map(type, tensors)):
        for tensor in tensors:
            check_tensor(tensor, "each of tensors")


def check_no_mixed_meta(tensors: Sequence[Tensor]) -> None:
    """One meta tensor sends a whole call to the fake operator, which would leave the real ones unfilled."""
    if len({tensor.is_meta for tensor in tensors}) > 1:
        raise ValueError("tensors must not mix meta tensors with real ones")


def ordinary_tables(tensors: list[Tensor], values: Values | str, dim: int | None = None) -> "Tables | None":
    """The tables that fill a list, which is not empty, or None unless all of it is ordinary and needs no gradient.

    ``values`` are numbers, or the name of a reduction. With a ``dim`` the tables are for blocks. A list that has been
    seen before is checked without a Python step for each tensor.
    """
    sample = tensors[:: len(tensors) // _SAMPLED + 1]
    if not PLAIN_TYPES.issuperset(map(type, sample)):
        return None
    try:
        places = len(tensors), tensors[0].shape, *map(Tensor.data_ptr, sample)
    except RuntimeError:  # A sparse tensor has no address.
        return None
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    # As bytes, the values keep their types and the signs of their zeros.
    recent = recent_tables(places, marshal.dumps(values, 2), dim, modes)  # type: ignore[arg-type]
    tables = recent.find(tensors)
    if tables is None and skips_dispatcher(tensors, dispatched=True):
        for tensor in tensors:
            check_writable(tensor)
        given = identities(tensors, values) if isinstance(values, str) else values
        each = cast(list[Number], given if isinstance(given, list) else [given] * len(tensors))
        patterns = [number_pattern(value, tensor.dtype) for tensor, value in zip(tensors, each, strict=True)]
        tables = recent.add(memory_guard(tensors), _build(tensors, patterns, dim))
    return tables


def fill_list(tensors: list[Tensor], values: Values, ids: Checked | None = None, dim: int | None = None) -> None:
    """Fill any tensors, or their blocks, with one value or with a list of one for each."""
    are_numbers = set(map(type, values if isinstance(values, list) else [values])).issubset(NUMBER_TYPES)
    if tensors and are_numbers and (tables := ordinary_tables(tensors, values, dim)) is not None:
        tables.run(ids)
    else:
        _convert_and_fill(tensors, values if isinstance(values, list) else [values] * len(tensors), ids, dim)


def _convert_and_fill(tensors: list[Tensor], values: Sequence[Scalar], ids: Checked | None, dim: int | None) -> None:
    """Convert and check everything first, so that a bad entry leaves all the tensors as they were."""
    if any(isinstance(value, Tensor) for value in values):
        values = _snapshot(tensors, values)
    # A device takes one path for all its tensors, or the list would lose its order.
    plain_devices = {tensor.device for tensor in tensors if not uses_kernels(tensor)}
    plain, listed, converted = [], [], []
    for tensor, value in zip(tensors, values, strict=True):
        if plain_devices and tensor.device in plain_devices:
            check_storages(tensor)
            plain.append((tensor, stored_element(value, tensor)))
        else:
            listed.append(tensor)
            converted.append(value_pattern(value, tensor))
    if listed:
        patterns, addresses = tuple(pattern for pattern, _keep_alive in converted), tuple(map(Tensor.data_ptr, listed))
        recent = recent_tables(addresses, listed[0].shape, patterns, dim)
        tables = recent.find(listed) or recent.add(memory_guard(listed), _build(listed, patterns, dim))
        tables.run(ids)
    numbers = host_copy(ids) if plain and ids is not None else None
    for tensor, element in plain:
        if numbers is None:
            fill_fallback(tensor, element)
        else:
            fill_part_fallback(Select.BLOCKS, tensor, numbers, element, as_dim(Select.BLOCKS, tensor, dim))


@cached(_CACHED_LISTS)
def recent_tables(*key: Hashable) -> "Recent[Tables]":
    """The key must hold the length of the list, and all that its tables depend on besides its tensors."""
    return Recent()


def _build(tensors: Sequence[Tensor], patterns: Sequence[Pattern], dim: int | None) -> "Tables":
    fills = [
        Fill(tensor, pattern, None, None if dim is None else as_dim(Select.BLOCKS, tensor, dim))
        for tensor, pattern in zip(tensors, patterns, strict=True)
    ]
    return Tables(fills, blocks=dim is not None)


def _snapshot(tensors: Sequence[Tensor], values: Sequence[Scalar]) -> list[Scalar]:
    """Convert each distinct tensor value once for each dtype, and copy those that the fill could overwrite."""
    written = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    converted: dict[tuple[int, torch.dtype], Tensor] = {}

    def read(value: Tensor, like: Tensor) -> Tensor:
        check_value(value, like)
        dtype = value_dtype(like)
        if (id(value), dtype) not in converted:
            converted[id(value), dtype] = value.to(dtype, copy=value.untyped_storage().data_ptr() in written)
        return converted[id(value), dtype]

    return [read(v, t) if isinstance(v, Tensor) else v for t, v in zip(tensors, values, strict=True)]

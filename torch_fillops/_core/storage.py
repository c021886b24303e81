"""A tensor as the bits in its storage, whatever they mean."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.tensors import empty_on, empty_quantized, is_deterministic
from ..errors import ArgumentError
from ..geometry.integers import dense_strides, reach, row_major

Device = torch.device | str | int | None

BITS_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each element size, a dtype that every copy and index operator takes and leaves unchanged."""


def storage_view(
    tensor: Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    """A view of the tensor's storage that is neither conjugated, negated nor quantized."""
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    return view.set_(tensor.untyped_storage(), offset, shape, strides)


def bits_view(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Tensor:
    """The stored bits from ``skip`` elements after the tensor's first."""
    return storage_view(tensor, BITS_DTYPES[tensor.itemsize], shape, strides, int(tensor.storage_offset()) + skip)


def empty_unfilled(shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype, device: Device) -> Tensor:
    """``torch.empty_strided`` without the NaN that deterministic mode writes first. The caller writes all of it."""
    result = torch.empty(0, dtype=dtype, device=device)
    storage = torch.UntypedStorage(reach(shape, strides) * dtype.itemsize, device=result.device)
    return result.set_(storage, 0, shape, strides)


def empty_like(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """A dense result for the bits of ``tensor``. The caller writes all of it."""
    if tensor.is_quantized:
        return empty_quantized((math.prod(shape),), tensor).as_strided(shape, strides)
    if tensor.is_cuda:
        return empty_on(tensor.get_device(), shape, strides, tensor.dtype)
    allocate = empty_unfilled if is_deterministic() else torch.empty_strided
    return allocate(shape, strides, dtype=tensor.dtype, device=tensor.device)


def stored_alike(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Tensors of one dtype whose bits all mean the same. Lazy views are resolved only if they differ."""
    first = tensors[0]
    if first.is_quantized and len({(tensor.q_scale(), tensor.q_zero_point()) for tensor in tensors}) > 1:
        raise ArgumentError("quantized tensors must all have the same scale and zero point")
    if len({*map(Tensor.is_conj, tensors)}) > 1 or len({*map(Tensor.is_neg, tensors)}) > 1:
        return [tensor.resolve_conj().resolve_neg() for tensor in tensors]
    return tensors


def resolve_like(result: Tensor, source: Tensor) -> Tensor:
    """Conjugate and negate ``result`` in place, if it holds the stored bits of a lazy view."""
    if source.is_conj():
        result.conj_physical_()
    return result.neg_() if source.is_neg() else result


def check_strided(tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(f"tensors must be dense and strided, got one with layout {tensor.layout}")


def check_storage(tensor: Tensor, span: int) -> None:
    """Refuse a tensor whose storage was freed or shrunk, as sharded training does. ``span`` is its ``reach``."""
    needed, held = (tensor.storage_offset() + span) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if needed > held and span:
        raise ArgumentError(f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, but has {held}")


def check_storages(*tensors: Tensor | None) -> None:
    """``check_storage`` where no cached plan knows the reach. torch's own operators would read freed memory."""
    for tensor in tensors:
        if tensor is not None:
            check_storage(tensor, reach(tensor.shape, tensor.stride()))


def check_aligned(address: int, itemsize: int) -> None:
    if address % itemsize:
        raise ArgumentError(f"a tensor's address must be a multiple of its element size, {itemsize}")


def check_writable(tensor: Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("an inference tensor cannot be changed in place outside inference mode: clone it first")


def channels_last_format(rank: int) -> torch.memory_format:
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def format_of(order: tuple[int, ...]) -> torch.memory_format:
    """For an order that is row-major, or has channels last."""
    return torch.contiguous_format if order == row_major(len(order)) else channels_last_format(len(order))


def in_format(tensor: Tensor, order: tuple[int, ...], copy: bool = False) -> Tensor:
    """The tensor, contiguous or with channels last as this order says. Unlike ``in_order``, it compares no sizes."""
    layout = format_of(order)
    return tensor.clone(memory_format=layout) if copy else tensor.contiguous(memory_format=layout)


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """The tensor with the exact strides of a dense one in this order. ``contiguous`` keeps those of unit dims."""
    if tensor.stride() == dense_strides(tensor.shape, order):
        return tensor
    outermost_first = order[::-1]
    dense = tensor.permute(outermost_first).clone(memory_format=torch.contiguous_format)
    return dense.permute([outermost_first.index(dim) for dim in range(tensor.dim())])

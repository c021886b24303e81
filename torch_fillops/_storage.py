"""A tensor as the bits in its storage, whatever they mean."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .errors import ArgumentError
from .kernels import internals

BITS_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each element size, a dtype that every copy and index operator takes and leaves unchanged."""


def storage_view(
    tensor: Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    """A view of the tensor's storage that is neither conjugated, negated nor quantized."""
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    return view.set_(tensor.untyped_storage(), offset, shape, strides)


def bits_view(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Tensor:
    """The stored bits from ``skip`` cells after the tensor's first."""
    return storage_view(tensor, BITS_DTYPES[tensor.itemsize], shape, strides, int(tensor.storage_offset()) + skip)


def empty_like(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """A dense result for the bits of ``tensor``. The caller writes all of it."""
    if tensor.is_quantized:
        return internals.empty_quantized((math.prod(shape),), tensor).as_strided(shape, strides)
    if tensor.is_cuda:
        return internals.empty_on_gpu(shape, strides, tensor.dtype, tensor.get_device())
    return tensor.new_empty_strided(shape, strides)


def empty_on(device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A dense tensor for the kernels to write, on a GPU or else on the CPU, which is -1."""
    if device >= 0:
        return internals.empty_on_gpu(shape, strides, dtype, device)
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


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


def check_storage(tensor: Tensor, reach: int) -> None:
    """Refuse a tensor of ``reach`` cells whose storage was freed or shrunk, as sharded training does to parameters."""
    needed, held = (tensor.storage_offset() + reach) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if needed > held and reach:
        check_room(tensor.shape, int(needed), held)


def check_room(shape: Sequence[int], needed: int, held: int) -> None:
    if needed > held:
        raise ArgumentError(f"a tensor of shape {tuple(shape)} needs {needed} bytes of storage, but has {held}")


def check_aligned(address: int, itemsize: int) -> None:
    if address % itemsize:
        raise ArgumentError(f"a tensor's address must be a multiple of its element size, {itemsize}")

"""The one conversion from a value to the bits that a tensor's storage must hold."""

import struct

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..kernels.common.records import VECTOR_BYTES, Pattern
from .arguments import Number, Scalar
from .cache import cached
from .storage import bits_view

_QUANTIZED_DTYPES = ("torch.quint8", "torch.qint8", "torch.qint32")  # By name, since torch plans to remove them.


def check_value(value: Scalar | None, like: Tensor) -> None:
    """The checks that need no data, which fake operators make too."""
    if not isinstance(value, Tensor):
        return
    if value.numel() != 1:
        raise ArgumentError(f"a tensor value must have one element, got shape {tuple(value.shape)}")
    if value.is_meta and not like.is_meta:
        raise ArgumentError(f"a value on the meta device has no data for a tensor on {like.device}")


def value_dtype(like: Tensor) -> torch.dtype:
    """The dtype that a value for ``like`` converts to."""
    return torch.float32 if like.is_quantized else like.dtype


def stored_element(value: Scalar, like: Tensor) -> Tensor:
    """A 0-d tensor with the bits that make an element of ``like`` read as ``value``, on its device or on the CPU."""
    check_value(value, like)
    dtype = value_dtype(like)
    if isinstance(value, Tensor):
        element = value.detach().reshape(()).to(value.device if value.is_cpu else like.device, dtype)
    else:
        element = _convert(value, dtype)
    if like.is_quantized:
        return _quantize(element, like)
    element = element.conj() if like.is_conj() else element
    return (element.neg() if like.is_neg() else element).resolve_conj().resolve_neg()


def value_pattern(value: Scalar, like: Tensor) -> tuple[Pattern, Tensor | None]:
    """The pattern for the kernels, and any tensor that it points to, which must outlive the launch."""
    if isinstance(value, Tensor) or like.is_quantized or like.is_conj() or like.is_neg():
        element = stored_element(value, like)
        if isinstance(value, Tensor) and element.device == like.device:
            return Pattern(0, 0, element.data_ptr(), element.itemsize), element
        return _host_pattern(element), None
    return number_pattern(value, like.dtype), None


def number_pattern(value: Number, dtype: torch.dtype) -> Pattern:
    kind = type(value)
    if kind is int or (value and kind is float):
        return _cached_pattern(value, dtype, kind)
    return _cached_pattern(value, dtype, kind, struct.pack("dd", value.real, value.imag))


@cached()
def _cached_pattern(value: Number, dtype: torch.dtype, kind: type, bits: bytes = b"") -> Pattern:
    """The last two are for the cache, to which 1 equals 1.0 and 0.0 equals -0.0."""
    return _host_pattern(_convert(value, dtype))


def _convert(value: Number, dtype: torch.dtype) -> Tensor:
    try:
        # With a single element, torch skips the overflow check for some dtypes.
        return torch.empty(2, dtype=dtype, device="cpu").fill_(value)[0]
    except (RuntimeError, OverflowError) as error:
        if isinstance(error, NotImplementedError) and struct.pack("dd", value.real, value.imag) == bytes(16):
            # torch converts no number to a packed dtype, such as float4_e2m1fn_x2, but zero bytes are zeros there too.
            return torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)[0]
        raise ArgumentError(f"value must fit in {dtype}, got {value!r}: {error}") from None


def _host_pattern(element: Tensor) -> Pattern:
    stored = bits_view(element, (), ()).numpy().tobytes()
    low, high = struct.unpack("qq", stored * (VECTOR_BYTES // len(stored)))
    return Pattern(low, high)


def _quantize(element: Tensor, like: Tensor) -> Tensor:
    if str(like.dtype) not in _QUANTIZED_DTYPES or like.qscheme() != torch.per_tensor_affine:
        raise TypeError(
            f"a quantized tensor must be per-tensor quint8, qint8 or qint32, got {like.dtype}, {like.qscheme()}"
        )
    scale, zero_point, codes = like.q_scale(), like.q_zero_point(), torch.iinfo(like.dtype)
    # Beyond the range of an integer, torch's own saturation is undefined.
    element = element.clamp((codes.min - zero_point) * scale, (codes.max - zero_point) * scale)
    return torch.quantize_per_tensor(element, scale, zero_point, like.dtype).int_repr()

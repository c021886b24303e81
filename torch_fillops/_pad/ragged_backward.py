"""The gradient of the value of ``pad_packed``, below autograd: the sum of a padded batch over its padding."""

import torch
from torch import Tensor

from .._compat.tensors import empty_on, negated_view
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.indices import Checked, in_memory
from .._core.planning import planned
from .._core.storage import check_aligned, check_storages
from .._core.transfer import send
from .._library.gradients import accumulation_dtype
from ..geometry.ragged import Batch, padding_layout, parse_batch
from ..kernels.common.records import DTYPE_CODES
from ..kernels.pad.records import Regroup
from .fallback import padding_sum_fallback

if HAS_TRITON:
    from ..kernels.common.launch import Launch
    from ..kernels.pad.ragged_backward import padding_sum_launch


def padding_sum(input: Tensor, offsets: Checked, total: int, side: str) -> Tensor:
    """The sum, in at least fp32, of the items of ``[B, L, ...]`` that ``unpad`` would leave out."""
    if input.is_complex():
        return torch.complex(*(padding_sum(part, offsets, total, side) for part in (input.real, input.imag)))
    if input.is_neg():
        return -padding_sum(negated_view(input), offsets, total, side)
    batch, _ = parse_batch(Regroup.UNPAD, input.shape, len(offsets), total, side)
    dtype, device = accumulation_dtype(input), input.get_device()
    check_storages(input)
    if not (uses_kernels(input) and input.numel() and input.dtype in DTYPE_CODES):
        return padding_sum_fallback(input, torch.as_tensor(offsets), batch, dtype)
    check_aligned(input.data_ptr(), input.itemsize)
    offsets = offsets.resolve_neg() if isinstance(offsets, Tensor) else send(offsets, device)
    launch, found = _launch(input.shape, input.stride(), input.dtype, batch), in_memory(offsets)
    partials = empty_on(device, (launch.programs or 0,), (1,), dtype)
    launch[device](partials.data_ptr(), input.data_ptr(), found.address, found.step, found.width)
    return partials.sum()


@planned
def _launch(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, batch: Batch) -> "Launch":
    return padding_sum_launch(*padding_layout(shape, strides, batch), dtype)

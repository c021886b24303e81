"""The usual Triton fill, which masks its last block. The benchmark shows it beside step-back."""

import torch
import triton
import triton.language as tl

_BLOCK_BYTES = 8192
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def _masked_fill_kernel(cells: tl.tensor, bits: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(cells + index, bits, index < count)


class MaskedFill:
    """Fills a contiguous tensor with ``value`` when called."""

    def __init__(self, x: torch.Tensor, value: float) -> None:
        self.x = x
        self.cells = x.view(_INTEGERS[x.itemsize])
        self.bits = torch.full((1,), value, dtype=x.dtype).view(self.cells.dtype).item()

    @staticmethod
    def takes(x: torch.Tensor) -> bool:
        return x.is_cuda and x.is_contiguous() and x.itemsize in _INTEGERS

    def __call__(self) -> torch.Tensor:
        count, block = self.cells.numel(), _BLOCK_BYTES // self.x.itemsize
        _masked_fill_kernel[(triton.cdiv(count, block),)](self.cells, self.bits, count, BLOCK=block)
        return self.x

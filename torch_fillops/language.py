"""``triton.jit`` functions for your own kernels: identities in registers, and a fill of memory. It needs Triton."""

from .kernels.common.language import accumulator, clear, fill_span

__all__ = ["accumulator", "clear", "fill_span"]

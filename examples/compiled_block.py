"""A causal convolution block that uses ``torch.ops.fillops`` inside one ``torch.compile`` graph.

Run it with ``python examples/compiled_block.py``. On a CPU, ``TRITON_INTERPRET=1`` runs the Triton kernels too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fillops

GROUPS = 2
fillops = torch.ops.fillops


def block(x: Tensor, weight: Tensor, peaks: Tensor) -> Tensor:
    """Pad ``[B, C, T]`` causally, convolve, normalise by group and mask the last step. Resets ``peaks[1:]``."""
    fillops.clear_accumulators([peaks[1:]], "max")
    y = F.conv1d(fillops.pad(x, [2, 0], "replicate"), weight)
    groups = fillops.norm_reshape(y, "group", GROUPS)  # Each index of dim 1 is now one statistic.
    variance, mean = torch.var_mean(groups, dim=(0, 2), correction=0, keepdim=True)
    y = fillops.norm_unreshape((groups - mean) * torch.rsqrt(variance + 1e-5), "group", y.shape, GROUPS)
    fillops.zero_(y[:, :, -1])
    return y


def reference(x: Tensor, weight: Tensor) -> Tensor:
    y = F.group_norm(F.conv1d(F.pad(x, (2, 0), "replicate"), weight), GROUPS)
    y[:, :, -1] = 0
    return y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    weight = torch.randn(6, 4, 3, device=device, dtype=torch.float64, requires_grad=True)
    for length in (10, 17):
        x, peaks = torch.randn(5, 4, length, device=device, dtype=torch.float64), torch.zeros(3, device=device)
        actual, expected = compiled(x, weight, peaks), reference(x, weight)
        grad = torch.randn_like(expected)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            torch.autograd.grad(actual, weight, grad), torch.autograd.grad(expected, weight, grad)
        )
        torch.testing.assert_close(peaks.tolist(), [0.0, -torch.inf, -torch.inf])
        print(f"length {length}: the compiled block matches torch (backend: {torch_fillops.backend(x)})")


if __name__ == "__main__":
    main()

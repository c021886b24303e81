"""A split-K matrix product whose register tiles and global workspace are both cleared by torch-fillops.

Run it with ``python examples/split_k_matmul.py``. Without a GPU, set ``TRITON_INTERPRET=1``.

Each program sums a share of K and adds it to the workspace with atomics, so the last bits vary from run to run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_fillops
from torch_fillops.language import accumulator, clear

TILE = 32


@triton.jit
def split_k_kernel(
    a: tl.tensor, b: tl.tensor, workspace: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> None:
    """One program takes a band of rows and a share of K, and walks along the band with one tile of registers."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    total = accumulator((TILE, TILE), tl.float32)
    column = 0
    while column < n:
        columns = column + tl.arange(0, TILE)[None, :]
        depth = tl.program_id(1) * TILE
        while depth < k:
            inner = depth + tl.arange(0, TILE)
            left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0)
            right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0)
            total = tl.dot(left, right, total)
            depth += tl.num_programs(1) * TILE
        tl.atomic_add(workspace + rows * n + columns, total, (rows < m) & (columns < n))
        total = clear(total)
        column += TILE


def split_k_matmul(a: Tensor, b: Tensor, workspace: Tensor, splits: int) -> Tensor:
    """``a @ b`` for contiguous fp16 matrices, summed in the first elements of a flat fp32 ``workspace``."""
    (m, k), n = a.shape, b.shape[1]
    sums = workspace[: m * n].view(m, n)
    torch_fillops.clear_accumulators([sums])
    split_k_kernel[triton.cdiv(m, TILE), splits](a, b, sums, m, n, k, TILE)
    return sums.to(a.dtype)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    workspace = torch.full((64 * 128,), torch.nan, device=device)  # Whatever it holds is cleared.
    for m, n, k in ((48, 70, 500), (5, 100, 333)):
        a, b = torch.randn(m, k, device=device).half(), torch.randn(k, n, device=device).half()
        expected = torch.matmul(a.double(), b.double()).half()
        torch.testing.assert_close(split_k_matmul(a, b, workspace, splits=4), expected, rtol=2e-3, atol=1e-3)
        print(f"{m} x {k} by {k} x {n}: the product matches torch (backend: {torch_fillops.backend(a)})")


if __name__ == "__main__":
    main()

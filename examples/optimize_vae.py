"""Speed up a diffusers VAE with one line, and check its result. It needs ``pip install diffusers``, and no download.

Run it with ``python examples/optimize_vae.py``. On a GPU it decodes a 1024 x 1024 image with Stable Diffusion's
architecture. On a CPU it takes a small one, and ``TRITON_INTERPRET=1`` runs the Triton kernels too.
"""

import copy
import time
from typing import Any

import diffusers
import torch
from torch import Tensor

import torch_fillops as fo


@torch.no_grad()
def decode(vae: Any, latent: Tensor) -> Tensor:
    return vae.decode(latent).sample


def milliseconds(vae: Any, latent: Tensor, repeats: int = 5) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        decode(vae, latent)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def main() -> None:
    on_gpu = torch.cuda.is_available() and fo.backend(torch.empty(0)) != "interpreter"
    device, channels, size = ("cuda", (128, 256, 512, 512), 128) if on_gpu else ("cpu", (32, 64), 8)
    torch.manual_seed(0)
    # The weights are random. `diffusers.AutoencoderKL.from_pretrained(...)` or a pipeline's `vae` works the same way.
    vae: Any = diffusers.AutoencoderKL(
        block_out_channels=channels,
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
        layers_per_block=2,
    )
    vae = vae.to(device).bfloat16().eval()
    latent = torch.randn(1, 4, size, size, device=device, dtype=torch.bfloat16)
    stock, reference = copy.deepcopy(vae), decode(copy.deepcopy(vae).float(), latent.float())

    print(fo.optimize(vae))
    print(fo.explain(decode, vae, latent))

    ours, theirs = ((decode(model, latent) - reference).norm() / reference.norm() for model in (vae, stock))
    print(f"Error against fp32: {ours:.4f}, and {theirs:.4f} for the stock model")
    if not ours <= 1.5 * theirs:
        raise SystemExit("The optimized model is less accurate than it should be.")
    print(f"The decode matches torch (backend: {fo.backend(latent)})")
    if on_gpu:
        print(f"It takes {milliseconds(vae, latent):.0f} ms, and the stock model {milliseconds(stock, latent):.0f} ms")


if __name__ == "__main__":
    main()

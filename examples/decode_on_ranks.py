"""Decode one image on several GPUs, each of which holds a band of it. It needs ``pip install diffusers``.

Run it with ``torchrun --standalone --nproc-per-node 4 examples/decode_on_ranks.py``. Ranks that have no GPU of their
own use gloo. On CPUs the model is small, and only ``TRITON_INTERPRET=1`` makes the ranks share its work.
"""

import os
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import torch_fillops as fo


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available() and fo.backend(torch.empty(0)) != "interpreter"
    device, channels, size = ("cuda", (128, 256, 512, 512), 256) if on_gpu else ("cpu", (32, 32), 8)
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    has_own_gpu = on_gpu and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
    dist.init_process_group("nccl" if has_own_gpu else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    # Every rank needs the same weights and the same latent. Here they are random, from one seed.
    torch.manual_seed(0)
    vae: Any = diffusers.AutoencoderKL(
        block_out_channels=channels,
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
    )
    vae = vae.to(device).bfloat16().eval()
    latent = torch.randn(1, 4, size, size).to(device, torch.bfloat16)

    fo.optimize(vae, mesh=mesh)
    report = fo.explain(vae.decode, latent)  # Every rank makes this call, and gets the whole image.

    if dist.get_rank() == 0:
        print(report)
        fo.restore(vae)
        images = report.result.sample, vae.decode(latent).sample
        reference = vae.float().decode(latent.float()).sample
        ours, theirs = ((image - reference).norm() / reference.norm() for image in images)
        print(f"Error against fp32: {ours:.4f} on {mesh.size()} ranks, and {theirs:.4f} for the stock model on one")
        if not ours <= 1.5 * theirs:
            raise SystemExit("The decode in bands is less accurate than it should be.")
        print(f"The decode matches torch (backend: {fo.backend(latent)})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

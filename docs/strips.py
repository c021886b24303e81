"""Draw the picture in large.md: ``python docs/strips.py``. It downloads Stable Diffusion's autoencoder.

It runs on a CPU in fp32, under Triton's interpreter, which cuts tensors of any size. That takes about 45 minutes.
"""

import os
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import torch
from diffusers import AutoencoderKL
from matplotlib import cbook, image
from matplotlib.figure import Figure

import torch_fillops as fo


@torch.no_grad()
def main() -> None:
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photograph = torch.tensor(image.imread(file, "jpg"))[40:424, 64:448].permute(2, 0, 1)[None] / 127.5 - 1
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse", low_cpu_mem_usage=False)
    latent = vae.encode(photograph).latent_dist.mode()
    decodes = {"Whole": vae.decode(latent).sample}
    vae.enable_tiling()
    decodes["In tiles"] = vae.decode(latent).sample
    vae.disable_tiling()
    fo.optimize(vae, low_memory=True)
    report = fo.explain(vae.decode, latent)
    assert report.fused["strip"]
    decodes["In strips"] = report.result.sample

    figure = Figure(figsize=(8.4, 5.6), layout="constrained")
    pictures, differences = figure.subplots(2, 3)
    for above, below, (title, decoded) in zip(pictures, differences, decodes.items(), strict=True):
        above.imshow((decoded[0].permute(1, 2, 0) / 2 + 0.5).clamp(0, 1))
        above.set_title(title, fontsize=10)
        if title != "Whole":
            levels = 127.5 * (decoded - decodes["Whole"])[0].abs().amax(0)
            shown = below.imshow(levels, cmap="magma", vmin=0, vmax=20)
            below.set_title(f"Mean {levels.mean():.2g}, largest {levels.max():.2g}", fontsize=10)
        above.set_axis_off()
        below.set_axis_off()
    scale = figure.colorbar(shown, cax=differences[0].inset_axes((0.8, 0, 0.06, 1)), extend="max", ticklocation="left")
    scale.set_label("Difference from the whole decode,\nin levels of 255")
    figure.savefig(Path(__file__).with_name("strips.jpg"), dpi=100, pil_kwargs={"quality": 90})


if __name__ == "__main__":
    main()

"""``optimize`` and its rules: a file for torch's own layers, and one for each family of VAEs."""

from . import autoencoder_kl, cogvideox, hunyuan_video, layers, mochi, wan

__all__ = ["autoencoder_kl", "cogvideox", "hunyuan_video", "layers", "mochi", "wan"]

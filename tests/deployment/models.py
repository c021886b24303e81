"""Models that are exported at one size, and run at another."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_fillops as fo

from ..fusion.autoencoders import small_autoencoder
from ..helpers import DEVICE, randn


class OfModules(nn.Sequential):
    def __init__(self):
        super().__init__(
            fo.nn.Pad((2, 1, 0, 7), ("symmetric", "circular")),
            nn.Conv2d(4, 4, 3),
            fo.nn.GroupNorm(2, 4, act="silu", pad=(1, 1, 1, 1), pad_mode="reflect"),
            nn.Conv2d(4, 4, 3),
            fo.nn.BatchNorm(4, act="leaky_relu", act_arg=nn.Parameter(torch.rand(4))),
            fo.nn.InstanceNorm(4, affine=True, act="gelu"),
            fo.nn.ChannelNorm(4, pad=(1, 0, 0, 2), pad_mode="replicate"),
        )


class OfFunctions(nn.Module):
    def forward(self, x):
        filled, cleared, small = x * 2, [x + 1, x + 2], F.avg_pool2d(x, 2)
        ids = (x[:, 0, 0, 0] * 0).long() + torch.arange(2, device=x.device)
        fo.fill_(filled[:, 0], 1.5)
        fo.zero_regions_(filled, [(1, 2)], dim=1)
        fo.fill_blocks_([filled, cleared[1]], ids, -1, dim=2)
        fo.fill_tails_(filled, ids + 2, x.mean(), dim=3)
        fo.fill_many_([cleared[0][:, 1:], cleared[1][:1]], [0.5, 3.0])
        offsets = torch.cat([ids, ids[1:] + 2])
        padded, buffer = fo.pad_packed(x[0], offsets, x.shape[2], side="left"), torch.cat([x, x], 1)
        fo.epilogue(x, residual=filled, act="hardswish", out=buffer[:, 4:])
        return (
            *(filled, *cleared, buffer, fo.full(x.shape, 7.0, device=x.device)),
            fo.pad(x, (2, -1), "constant", x.sum(), prefix=filled),
            fo.pad_to(x, multiple=8, dim=(2, 3), mode="replicate"),
            *(padded, fo.unpad(padded, offsets, 4), fo.pad_sequence([x[0, 0], x[1, 0, 2:]], multiple=2)),
            fo.norm_unreshape(fo.norm_reshape(x, "group", 2) * 2, "group", x.shape, 2),
            fo.whiten(x, *fo.norm_stats(x, "layer"), "layer"),
            fo.group_norm(x, 2, input_bias=x[:, :, 0, 0], scale=small, shift=small, act="snake", per_frame=True),
        )


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = small_autoencoder("AutoencoderKL", torch.float32)[0].decoder
        fo.optimize(self)

    def forward(self, latent):
        return self.decoder(latent)


MODELS = {"modules": OfModules, "functions": OfFunctions, "optimized": Decoder}


def with_inputs(name):
    """The model, an example, and an input of another height and width."""
    return MODELS[name]().to(DEVICE).eval(), randn(2, 4, 6, 10), randn(2, 4, 12, 4)


def dynamic_plane():
    """Both are even, for the halved tensors."""
    return ({2: 2 * torch.export.Dim("height", min=2, max=64), 3: 2 * torch.export.Dim("width", min=2, max=64)},)


def assert_as_eager(found, model, x):
    with torch.no_grad():
        expected = model(x)
    found, expected = ([each] if isinstance(each, torch.Tensor) else [*each] for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


def names_ours(program):
    """As an operator of the graph, or as the one that ``auto_functionalized`` is given."""
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return any(getattr(each, "namespace", "") == "fillops" for node in calls for each in (node.target, *node.args))

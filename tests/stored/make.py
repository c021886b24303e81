"""Write the files of this folder, as users of one release would have stored them.

The files in ``format_1`` come from commit d41d2c5, on a CPU, with torch 2.11 and diffusers 0.43. Never make them again:
they stand for what is on users' disks. A release that stores something new adds a folder of its own.

    PYTHONPATH=<a checkout of the release> python tests/stored/make.py <folder>

Every expected result is computed by torch's own operators, or written out in the tests.
"""

import copy
import pickle
import sys
from pathlib import Path

import diffusers
import torch
import torch.nn.functional as F
from torch import nn

import torch_fillops as fo


def scrambled(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor += 0.3 * torch.rand(tensor.shape) if tensor.is_floating_point() else 2
    return model.eval()


def plans():
    """Both have run once, so they hold all that a plan ever does."""
    tensors = [torch.ones(4), torch.ones(2, 3), torch.ones(5, dtype=torch.int64), torch.ones(3, 2), torch.ones(2, 3)]
    fills = fo.FillPlan()
    fills.add(tensors[0][1:], -torch.inf)
    fills.add(tensors[1], torch.tensor(2.5), regions=[(1, 2)], dim=-1)
    fills.add(tensors[2], 7, regions=torch.tensor([[3, 9]]))
    blocks = fo.BlockPlan(tensors[3:], 4, dim=1)
    fills.run()
    blocks.run([0])
    for tensor in tensors:
        tensor.fill_(1)
    return tensors, fills, blocks


def layers():
    reflects = nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")
    tracked = nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    return scrambled(nn.Sequential(reflects, nn.GroupNorm(2, 4), nn.SiLU(), nn.ReplicationPad2d(1), tracked))


def decoders():
    """Each with a latent."""
    kl = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, mid_block_add_attention=False)
    wan = diffusers.AutoencoderKLWan(base_dim=2, z_dim=2, dim_mult=[1], num_res_blocks=1, temperal_downsample=[])
    return {
        "kl": (scrambled(kl.decoder), torch.randn(1, 4, 3, 4)),
        "wan": (scrambled(wan.decoder), torch.randn(1, 2, 2, 3, 4)),
    }


def optimized(stock, x, **options):
    model = copy.deepcopy(stock)
    fo.optimize(model, **options)
    return model, x, stock(x)


def modules():
    """Ours, an input, and what torch's own give."""
    ours = nn.Sequential(
        fo.nn.Pad((1, 0), value=nn.Parameter(torch.tensor(2.0))),
        fo.nn.GroupNorm(2, 4, act="silu", pad=(1, 1), pad_mode="reflect"),
        fo.nn.BatchNorm(4, act="relu"),
        fo.nn.InstanceNorm(4, affine=True, track_running_stats=True, spatial_dims=1),
        fo.nn.ChannelNorm(4, bias=True, center=True, act="gelu"),
    )
    pad, group, batch, instance, channel = scrambled(ours)
    x = torch.randn(2, 4, 5)
    y = F.group_norm(F.pad(x, (1, 0), value=pad.value.item()), 2, group.weight, group.bias)
    y = F.pad(F.silu(y), (1, 1), "reflect")
    y = F.batch_norm(y, batch.running_mean, batch.running_var, batch.weight, batch.bias).relu()
    y = F.batch_norm(y, instance.running_mean, instance.running_var, instance.weight, instance.bias)
    return ours, x, F.gelu(F.layer_norm(y.mT, (4,), channel.weight, channel.bias)).mT


class Fills(nn.Module):
    def forward(self, x, ids):
        y, z, copied = x * 2, x + 1, x[1:].clone()
        fo.fill_(y[:, 0], 1.5)
        fo.fill_(y[0, 1], x[0, 0, 0])
        fo.zero_(copied[0, 1])
        fo.zero_regions_(y[1], [(1, 2)], dim=0)
        fo.fill_regions_(y, [(20, 21)], 4)
        fo.fill_blocks_(y[:, 2:], ids[1:], -1, dim=1)
        fo.fill_tails_(z[:, 1:], ids, 3, dim=2)
        fo.fill_many_([z[0, 0], z[1, 0, :1]], [5, 6])
        fo.clear_accumulators([z[1, 0, 1:]], "prod")
        return y, z, copied, fo.full(x.shape, 7)

    def expected(self, x, ids):
        y, z, copied = x * 2, x + 1, x[1:].clone()
        y[:, 0], y[0, 1], copied[0, 1], y[1, 1] = 1.5, x[0, 0, 0], 0, 0
        y.view(-1)[20] = 4
        y[:, 2 + ids[1]] = -1
        z[0, 1:, ids[0] :] = z[1, 1:, ids[1] :] = 3
        z[0, 0], z[1, 0, :1], z[1, 0, 1:] = 5, 6, 1
        return y, z, copied, torch.full(x.shape, 7)


class Pads(nn.Module):
    def forward(self, x, ids):
        padded = fo.pad_packed(x[0], [0, 3, 4], 3, value=2)
        ragged = padded, fo.unpad(padded, [0, 3, 4], 4), fo.pad_sequence([x[0], x[1, :2]])
        return fo.pad(x, (2, 1), "circular", prefix=x * 2), fo.pad(x, (1, 0), value=x[0, 0, 0]), *ragged

    def expected(self, x, ids):
        stack = nn.utils.rnn.pad_sequence
        ragged = stack([x[0, :3], x[0, 3:]], True, 2), x[0], stack([x[0], x[1, :2]])
        return F.pad(torch.cat([x * 2, x], 2), (2, 1), "circular"), F.pad(x, (1, 0), value=x[0, 0, 0].item()), *ragged


class Norms(nn.Module):
    def forward(self, x, ids):
        reshaped = fo.norm_reshape(x, "layer")
        return (
            *(reshaped, fo.norm_unreshape(reshaped, "layer", x.shape)),
            fo.whiten(x, *fo.norm_stats(x, "layer"), "layer"),
            fo.group_norm(x, 2, act="silu", pad=(1, 1), pad_mode="reflect"),
            *(fo.batch_norm(x, None, None, training=True), fo.instance_norm(x), fo.channel_norm(x)),
        )

    def expected(self, x, ids):
        return (
            *(x.transpose(0, 1), x, F.group_norm(x, 1), F.pad(F.silu(F.group_norm(x, 2)), (1, 1), "reflect")),
            *(F.batch_norm(x, None, None, training=True), F.instance_norm(x), F.rms_norm(x.mT, (4,), eps=1e-5).mT),
        )


def export(folder, name, model, example, inputs, expected, **options):
    program = torch.export.export(model, example, **options)
    for suffix, stored in (("", program), ("_decomposed", program.run_decompositions())):
        for node in stored.graph.nodes:
            node.meta.pop("stack_trace", None)  # It would name the paths of one machine.
        torch.export.save(stored, folder / f"{name}{suffix}.pt2")
    torch.save((inputs, expected), folder / f"{name}_results.pt")


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    torch.save(plans(), folder / "plans.pt")
    (folder / "report.pickle").write_bytes(pickle.dumps(fo.optimize(layers(), exact=True)))

    stock, x = layers(), torch.randn(2, 3, 4, 5)
    torch.save(optimized(stock, x), folder / "optimized_layers.pt")
    torch.save(optimized(stock, x, exact=True), folder / "optimized_layers_exact.pt")
    torch.save(optimized(stock, x)[0].state_dict(), folder / "optimized_layers_state.pt")
    for name, (decoder, latent) in decoders().items():
        torch.save(stored := optimized(decoder, latent), folder / f"optimized_{name}.pt")
        if name == "kl":
            export(folder, "decoder", stored[0], (latent,), (latent,), stored[2])

    torch.save(stored := modules(), folder / "modules.pt")
    torch.save(stored[0].state_dict(), folder / "modules_state.pt")

    example, inputs = ((torch.randn(2, 4, n), torch.tensor([n - 3, 1])) for n in (6, 7))
    for name, model in (("fills", Fills()), ("pads", Pads()), ("norms", Norms())):
        sizes = ({2: torch.export.Dim.DYNAMIC}, None)
        export(folder, name, model, example, inputs, model.expected(*inputs), dynamic_shapes=sizes)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

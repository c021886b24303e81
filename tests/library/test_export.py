"""What stored programs depend on: the schemas, and a round trip through ``torch.export`` into a new process."""

import copy

import pytest
import torch

import torch_fillops as fo

from ..helpers import BACKEND, DEVICE, ROOT, randn, run_python, tensor

# Every released form of every operator. Add lines, and change none: a schema may only gain arguments with defaults.
SCHEMAS = (ROOT / "tests/schemas.txt").read_text().splitlines()

LOAD_AND_RUN = """
import sys, torch, torch_fillops
program, (inputs, expected) = torch.export.load(sys.argv[1]), torch.load(sys.argv[2])
with torch.no_grad():
    torch.testing.assert_close(list(program.module()(*inputs)), expected, rtol=1e-4, atol=1e-4)
print(*{node.target.overloadpacket.__name__ for node in program.graph.nodes if "fillops" in str(node.target)})
"""


def name_of(schema):
    return schema.removeprefix("fillops::").partition("(")[0]


@pytest.mark.parametrize("schema", SCHEMAS, ids=name_of)
def test_schemas_stay_compatible(schema):
    released = torch._C.parse_schema(f"fillops::{schema}")
    packet = getattr(torch.ops.fillops, released.name.removeprefix("fillops::"))
    assert getattr(packet, released.overload_name or "default")._schema.is_backward_compatible_with(released)


def test_every_operator_is_recorded():
    registered = {name_of(str(schema)) for schema in torch._C._jit_get_all_schemas() if "fillops::" in schema.name}
    assert registered == set(map(name_of, SCHEMAS))


def round_trip(model, example, inputs, folder, decompose=False, **options):
    """Compare the loaded program with the eager model, and return the names of our operators in it."""
    program = torch.export.export(copy.deepcopy(model), example, **options)
    torch.export.save(program.run_decompositions() if decompose else program, folder / "model.pt2")
    with torch.no_grad():
        torch.save((inputs, list(model(*inputs))), folder / "data.pt")
    interpret = "1" if BACKEND == "interpreter" else "0"
    return set(run_python("-c", LOAD_AND_RUN, folder / "model.pt2", folder / "data.pt", interpret=interpret).split())


class EveryFamily(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = torch.nn.Sequential(
            fo.nn.GroupNorm(2, 4, act="silu", pad=(1, 1), pad_mode="reflect"),
            fo.nn.BatchNorm(4),
            fo.nn.InstanceNorm(4),
            fo.nn.ChannelNorm(4),
        )

    def forward(self, x, ids, offsets):
        filled, cleared = x * 2, [x + 1, x + 2]
        fo.fill_(filled[:, 0], 1.5)
        fo.zero_regions_(filled, [(1, 2)], dim=1)
        fo.fill_blocks_(filled, ids, -1, dim=1)
        fo.fill_tails_(filled, ids, 3, dim=2)
        fo.clear_accumulators([cleared[0][:, 1:], cleared[1]], "prod")
        padded = fo.pad_packed(x[0], offsets, 3)
        return (
            *(filled, *cleared, fo.full(x.shape, 7, device=x.device)),
            fo.pad(x, (2, 1), "circular", prefix=filled),
            *(padded, fo.unpad(padded, offsets, 4), fo.pad_sequence([x[0], x[1, :2]])),
            fo.norm_unreshape(fo.norm_reshape(x, "group", 2) * 2, "group", x.shape, 2),
            fo.whiten(x, *fo.norm_stats(x, "layer"), "layer"),
            self.norms(x),
        )


@pytest.mark.parametrize("decompose", [False, True])
def test_every_family_runs_in_a_new_process_at_a_new_size(tmp_path, decompose):
    example, inputs = ((randn(2, 4, n), tensor([3, n - 4]), tensor([0, n - 4, 4])) for n in (5, 7))
    sizes = ({2: torch.export.Dim.DYNAMIC}, None, None)
    names = round_trip(EveryFamily().to(DEVICE), example, inputs, tmp_path, decompose, dynamic_shapes=sizes)
    assert names >= {
        "full",
        "pad",
        "pad_packed",
        "unpad",
        "pad_sequence",
        "norm_reshape",
        "norm_unreshape",
        "norm_stats",
    }
    if not decompose:
        assert names >= {"fill_", "zero_regions_", "fill_blocks_", "fill_tails_", "clear_accumulators", "group_norm"}


def test_an_optimized_decoder_exports_as_the_stock_one(tmp_path):
    from ..fusion.autoencoders import small_autoencoder

    class Decoder(torch.nn.Module):
        def __init__(self, vae):
            super().__init__()
            self.decoder = vae.decoder

        def forward(self, latent):
            return self.decoder(latent)[:1]

    vae, latent = small_autoencoder("AutoencoderKLCogVideoX", torch.float32)[0], randn(1, 4, 5, 2, 3)
    fo.optimize(vae)
    example, inputs = (latent[:, :, :3].clone(),), (latent[:, :, 2:].clone(),)
    assert round_trip(Decoder(vae), example, inputs, tmp_path) == set()

"""Files that the first release wrote still open, and give the right results. ``make.py`` says what each holds."""

import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export.passes import move_to_device_pass

import torch_fillops as fo

from ..fusion.models import fusing_at_any_size
from ..helpers import BACKEND, DEVICE, recorded_launches, run_python, runs

FOLDER = Path(__file__).with_name("format_1")
PICKLED_NAMES = {
    "torch_fillops._plans.FillPlan",
    "torch_fillops._plans.BlockPlan",
    "torch_fillops._plans._Step",
    "torch_fillops._recent.Recent",
    "torch_fillops.kernels.records.Select",
    "torch_fillops._optimize.Report",
    "torch_fillops._models.classes.new_module",
}
# The operators of ours that each program must hold: as exported, and decomposed.
PROGRAMS = {
    "fills": (
        {"fill_", "zero_", "full", "fill_regions_", "fill_blocks_", "fill_tails_", "fill_many_", "clear_accumulators"},
        {"_copy", "_on_bases_fill_", "_on_bases_fill_many_", "_on_bases_fill_blocks_", "_on_bases_fill_tails_"},
    ),
    "pads": ({"pad", "pad_packed", "unpad", "pad_sequence"},) * 2,
    "norms": (
        {"norm_reshape", "norm_unreshape", "whiten", "group_norm", "batch_norm", "instance_norm", "channel_norm"},
        {"norm_reshape", "norm_unreshape", "norm_stats", "_norm"},
    ),
    "decoder": ({"_fused_norm", "_fused_add"},) * 2,
}


def load(name):
    return torch.load(FOLDER / name, map_location=DEVICE, weights_only=False)


def assert_gives(model, inputs, expected):
    with (
        fusing_at_any_size(),
        torch.no_grad(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        recorded_launches() as launches,
    ):
        torch.testing.assert_close(model(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert launches or BACKEND == "torch"


def test_plans_fill_their_own_tensors():
    tensors, fills, blocks = load("plans.pt")
    assert (type(fills), type(blocks)) == (fo.FillPlan, fo.BlockPlan)
    fills.add(tensors[0][:1], 9)
    with runs("fill_table_kernel", "fill_table_kernel"):
        fills.run()
        blocks.run([1], check=False)
    expected = [[9, *[-math.inf] * 3], [[1, 2.5, 1]] * 2, [1, 1, 1, 7, 7], [[1, 4]] * 3, [[1, 4, 1]] * 2]
    assert [tensor.tolist() for tensor in tensors] == expected


def test_a_report_keeps_its_fields():
    report = pickle.loads((FOLDER / "report.pickle").read_bytes())
    assert type(report) is fo.Report
    assert report.changed == {"0": "pads its input in one pass", "3": "pads in one pass"}
    assert report.left == dict.fromkeys("14", "exact=True, and its result would round differently")
    assert report.classes == {"0": "Conv2d", "1": "GroupNorm", "3": "ReplicationPad2d", "4": "InstanceNorm2d"}
    assert len(report.notes) == 1
    assert "GroupNorm (1): exact=True" in str(report)


@pytest.mark.parametrize("name", ["layers", "layers_exact", "kl", "wan"])
def test_an_optimized_model_is_still_optimized_and_can_be_restored(name):
    model, x, expected = load(f"optimized_{name}.pt")
    assert_gives(model, [x], expected)
    fo.restore(model)
    with runs(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


def test_the_state_dict_of_an_optimized_model_loads_into_a_new_one():
    (_, x, expected), tracked = load("optimized_layers.pt"), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    reflects = nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")
    model = nn.Sequential(reflects, nn.GroupNorm(2, 4), nn.SiLU(), nn.ReplicationPad2d(1), tracked)
    fo.optimize(model.to(DEVICE).eval())
    model.load_state_dict(load("optimized_layers_state.pt"))
    assert_gives(model, [x], expected)


def test_modules_open_whole_and_from_their_state_dict():
    pickled, x, expected = load("modules.pt")
    assert_gives(pickled, [x], expected)
    new = nn.Sequential(
        fo.nn.Pad((1, 0), value=nn.Parameter(torch.tensor(0.0))),
        fo.nn.GroupNorm(2, 4, act="silu", pad=(1, 1), pad_mode="reflect"),
        fo.nn.BatchNorm(4, act="relu"),
        fo.nn.InstanceNorm(4, affine=True, track_running_stats=True),
        fo.nn.ChannelNorm(4, bias=True, center=True, act="gelu"),
    )
    new.to(DEVICE).eval().load_state_dict(load("modules_state.pt"))
    assert_gives(new, [x], expected)


@pytest.mark.parametrize("decomposed", [False, True], ids=["as exported", "decomposed"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_runs(name, decomposed):
    program = torch.export.load(FOLDER / f"{name}{'_decomposed' * decomposed}.pt2")
    assert not [op for op in PROGRAMS[name][decomposed] if f"fillops.{op}." not in program.graph_module.code]
    assert_gives(move_to_device_pass(program, DEVICE).module(), *load(f"{name}_results.pt"))


def test_pickles_open_in_a_process_that_has_imported_nothing_of_ours():
    program = (
        "import pickle, sys\n"
        "for name in sys.argv[1:]:\n"
        "    module, _, attribute = name.rpartition('.')\n"
        "    print(pickle.loads(f'c{module}\\n{attribute}\\n.'.encode()).__name__)"
    )
    names = sorted(PICKLED_NAMES)
    assert run_python("-c", program, *names).split() == [name.rpartition(".")[2] for name in names]


def test_new_pickles_name_nothing_private_that_the_first_release_did_not():
    """Whatever a pickle names must stay loadable for good."""
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    model, *_ = load("optimized_layers.pt")
    Reader(io.BytesIO(pickle.dumps([load("plans.pt"), load("modules.pt"), model, fo.optimize(model)]))).load()
    ours = {name for name in named if name.startswith("torch_fillops") and not name.startswith("torch_fillops.nn.")}
    assert {"torch_fillops._plans.FillPlan", "torch_fillops._models.classes.new_module"} <= ours <= PICKLED_NAMES

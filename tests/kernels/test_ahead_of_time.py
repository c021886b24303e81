"""Every kernel compiles for each GPU target, with 128-bit stores on its fast paths. This needs no GPU."""

import re
import struct
import warnings

import pytest
import torch

from torch_fillops._fill import fill as fills
from torch_fillops._fusion.convolutions import depthwise as depthwises
from torch_fillops._norms import backward_planner, forward
from torch_fillops._norms import reshape as reshapes
from torch_fillops._norms.call import Norm, Operands
from torch_fillops._pad import backward as pad_backward
from torch_fillops._pad import gather, ragged_backward, regroup
from torch_fillops._pad import operators as pads
from torch_fillops.geometry.pad import Source
from torch_fillops.geometry.ragged import Batch, item_layout
from torch_fillops.kernels.common.records import Constant, Rule, Select
from torch_fillops.kernels.norm.backward_records import Slot
from torch_fillops.kernels.pad.records import Regroup

from ..helpers import BACKEND
from ..sources import every_kernel

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(BACKEND == "interpreter", reason="Triton cannot compile under TRITON_INTERPRET=1")

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
WIDE_STORE = {"ptx": r"st\.global(\.cs)?(\.v4\.b32|\.v2\.b64)", "amdgcn": r"(global|buffer)_store_dwordx4"}
WIDE_LOAD = {"ptx": r"ld\.global(\.v4\.b32|\.v2\.b64)|cp\.async\.cg", "amdgcn": r"(global|buffer)_load_dwordx4"}
# Triton sets the result register before it loads, so a load into its own address register reads the wrong place.
LOAD_OVER_ITS_ADDRESS = r"ld\.global\S* \{[^}]*(%rd\d+)\b[^}]*\}, \[ \1 "


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def fill(x):
    return fills._plan(x.shape, x.stride(), x.itemsize, x.storage_offset() * x.itemsize)[0]


def table(rank, select):
    from torch_fillops.kernels.fill.table import fill_table_launch

    return fill_table_launch(rank, select)


def entry(select, x, dim):
    from torch_fillops._fill import entries as _entries

    return _entries._launches(select, x.shape, x.stride(), x.itemsize, 0, dim)[1][0]


def weigh():
    from torch_fillops.kernels.fill.ranges import WEIGH

    return WEIGH


def pad(x, widths, mode):
    return gather._plan(pads.mapping_of, (x.shape, x.stride(), widths, mode, None, None), x.itemsize, None, 0).launch


def pad_into(out, x, widths, mode):
    args = x.shape, x.stride(), widths, mode, None, None, out.stride()
    return gather._plan(pads.mapping_of, args, x.itemsize, 0, 0).launch


def reshape(x):
    return gather._plan(reshapes._mapping, (x.shape, x.stride(), "group", None, 4, False), x.itemsize, None, 0).launch


def joined(x, prefix, widths, mode, memory_format=None):
    args = x.shape, x.stride(), widths, mode, memory_format, pads.as_prefix(prefix, 2, x)
    return gather._plan(pads.mapping_of, args, x.itemsize, None, 0, 0).launch


def pad_gradient(grad, widths, mode):
    return pad_backward._plan(0, grad.shape, grad.stride(), grad.dtype, widths, mode, Source(0, 0, False)).slabs[0][0]


def ragged(kind, item, strides, itemsize=2, max_len=99):
    return regroup._launch(kind, item_layout(item, [strides], itemsize, 16), Batch(9, max_len, 500, False), (8, 800))


def padding_sum(x):
    return ragged_backward._launch(x.shape, x.stride(), x.dtype, Batch(*x.shape[:2], 500, False))


def described(*tensors):
    return tuple(t if t is None else (t.shape, t.stride(), t.dtype, t.device, 0) for t in tensors)


def norm_call(x, kind, act, widths, mode, steps):
    affine = dict.fromkeys(() if kind == "none" else ("weight", "bias"), meta(x.shape[1], dtype=x.dtype))
    eps = None if kind == "none" or "mean" in steps else 1e-5
    options = Norm(kind, 4 if kind in ("group", "frame") else None, False, eps, act, widths, mode, x.dtype)
    return Operands(x, **affine, **steps), options


def norm(x, kind, act=None, widths=(), mode="constant", running=False, out=None, **steps):
    operands, options = norm_call(x, kind, act, widths, mode, steps)
    return forward.plan_forward(described(*operands, *[operands.weight if running else None] * 2, out), options)


def norm_backward(x, kind, act=None, widths=(), mode="constant", **steps):
    """With every gradient."""
    operands, options = norm_call(x, kind, act, widths, mode, steps)
    plan, wanted = (
        norm(x, kind, act, widths, mode, **steps),
        [Slot(at) for at, operand in enumerate(operands) if operand is not None],
    )
    grad = x.new_empty_strided(plan.shape, plan.strides)
    return backward_planner.plan_backward(described(*operands, grad, None), options, 0, tuple(wanted))


def running(x):
    return Operands(x, residual=x, mean=meta(x.shape[1]), spread=meta(x.shape[1]))


def lines(x, *names):
    """Operands that differ between the samples."""
    return dict.fromkeys(names, meta(*x.shape[:2]))


def modulated(plan, x, small, *options, **steps):
    return plan(x, *options, scale=small, shift=small, **steps)


def depthwise(shape, taps, stride, dtype=torch.bfloat16):
    result, rank = (*shape[:2], *(size // stride for size in shape[2:])), len(shape) - 2
    return depthwises.launch_for(shape, (shape[1], 1, *[taps] * rank), result, (stride,) * rank, (1,) * rank, dtype)


def last(*shape):
    return meta(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


IMAGES, VIDEO, SOUNDS = last(2, 64, 512, 512), last(2, 64, 4, 128, 128), meta(2, 64, 160001)
EVAL = Norm("batch", None, False, 1e-5, "relu", (), "constant", torch.bfloat16)

# The launch, and whether its stores and its loads must be 128 bits wide.
VARIANTS = {
    "fill, odd offset": (lambda: fill(meta(9999)[1:]), True, False),
    "fill, 64-bit": (lambda: fill(meta(2**32)), True, False),
    "fill, aligned rows": (lambda: fill(meta(99, 128)[:, :64]), True, False),
    "fill, ragged rows": (lambda: fill(meta(9, 9, 4096)[:, :8, 1:]), True, False),
    "fill, every second": (lambda: fill(meta(9999)[::2]), False, False),
    "fill, half sectors": (lambda: fill(meta(999, 64)[:, :8]), False, False),
    "fill, short split rows": (lambda: fill(meta(999, 112)[:, :56]), True, False),
    "table, dense": (lambda: table(0, Select.WHOLE), True, False),
    "table, views": (lambda: table(2, Select.WHOLE), True, False),
    "table, blocks": (lambda: table(1, Select.BLOCKS), True, False),
    "table, regions": (lambda: table(0, Select.REGIONS), True, False),
    "entry, blocks": (lambda: entry(Select.BLOCKS, meta(2, 9, 99), 1), True, False),
    "entry, regions": (lambda: entry(Select.REGIONS, meta(9999), None), True, False),
    "entry, tails": (lambda: entry(Select.TAILS, meta(9, 9, 99), 2), True, False),
    "weigh": (weigh, False, False),
    "pad, wide words": (lambda: pad(meta(99, 128), (0, 64), "constant"), True, True),
    "pad, fp32": (lambda: pad(meta(9, 9, 99, dtype=torch.float32), (1, 1, 2, 0), "reflect,constant"), True, False),
    "pad, short rows": (lambda: pad(meta(99, 3, 3, dtype=torch.uint8), (1, 1, 1, 1), "replicate"), True, False),
    "pad, long rows": (lambda: pad(meta(9, 9, 999), (1, 1, 1, 1), "circular,constant"), True, False),
    "pad, long rows, 64-bit": (lambda: pad(meta(2**22, 999, dtype=torch.uint8), (1, 1), "symmetric"), True, False),
    "pad, transposed": (lambda: pad(meta(9, 99, 128).mT, (3, 0), "constant"), False, True),
    "pad, small planes": (lambda: pad(meta(2**16, 7, 7), (1, 1, 1, 1), "reflect"), True, False),
    "pad, 8-bit planes": (lambda: pad(meta(2**16, 7, 7, dtype=torch.uint8), (1, 1, 1, 1), "reflect"), False, False),
    "pad, three channels": (lambda: pad(last(2, 3, 99, 99), (1, 1, 1, 1), "reflect"), True, False),
    "prefix, wide words": (lambda: joined(last(2, 8, 4, 9), last(2, 8, 2, 9), (1, 1), "constant"), True, True),
    "prefix, long rows": (lambda: joined(meta(2, 8, 4, 999), meta(2, 8, 2, 999), (1, 1), "reflect"), True, False),
    "prefix, short rows": (lambda: joined(meta(999, 99, 4, 9), meta(999, 99, 2, 9), (1, 1), "constant"), True, False),
    "prefix, mixed layouts": (lambda: joined(meta(2, 64, 4, 62), last(2, 64, 2, 62), (1, 1), "constant"), True, True),
    "pad into a slice": (
        lambda: pad_into(last(2, 64, 9, 11)[:, :32], last(2, 32, 9, 9), (1, 1), "reflect"),
        True,
        True,
    ),
    "pad_packed": (lambda: ragged(Regroup.PAD, (64,), (64, 1)), True, True),
    "unpad": (lambda: ragged(Regroup.UNPAD, (4, 16), (128, 32, 1)), True, True),
    "unpad, odd items, 64-bit": (lambda: ragged(Regroup.UNPAD, (7,), (7, 1), max_len=2**31), True, False),
    "pad_sequence": (lambda: ragged(Regroup.STACK, (64,), (64, 1)), True, True),
    "pad_sequence, time first": (lambda: ragged(Regroup.INTERLEAVE, (), (1,), 8), True, False),
    "padding sum": (lambda: padding_sum(meta(9, 99, 7)), False, False),
    "padding sum, 64-bit": (lambda: padding_sum(meta(2**20, 7, 999, dtype=torch.float64).mT), False, False),
    "reshape": (lambda: reshape(meta(2, 64, 256)), True, True),
    "reshape, channels-last": (lambda: reshape(meta(2, 256, 64).mT), True, True),
    "pad backward, bf16": (lambda: pad_gradient(meta(9, 9, 9), (1, 1, 1, 1), "reflect,replicate"), False, False),
    "pad backward, channels-last": (lambda: pad_gradient(last(9, 64, 9, 9), (1, 1, 1, 1), "reflect"), True, True),
    "pad backward, rows": (lambda: pad_gradient(meta(9, 99, 160), (16, 16), "replicate"), True, True),
    "pad backward, wide fp64": (
        lambda: pad_gradient(meta(9, 999, dtype=torch.float64), (900, 0), "replicate"),
        False,
        False,
    ),
    "pad backward, corner fp16": (
        lambda: pad_gradient(meta(999, 999, dtype=torch.float16), (900, 0) * 2, "replicate"),
        False,
        False,
    ),
    "partial statistics": (lambda: norm(meta(2, 64, 512, 512), "group").reduction.partial, False, True),
    "partial statistics, channels-last": (lambda: norm(last(2, 64, 512, 512), "group").reduction.partial, False, True),
    "merge": (lambda: norm(last(2, 64, 512, 512), "batch", running=True).reduction.merge, False, False),
    "norm forward": (lambda: norm(meta(2, 64, 512, 512), "group", "silu").write, True, True),
    "norm forward, 64-bit": (
        lambda: norm(last(99, 64, 999, 999), "group", "gelu", (1, 1), "reflect").write,
        True,
        True,
    ),
    "norm forward and merge": (lambda: norm(last(32, 64, 32, 32), "batch", "relu", running=True).write, True, True),
    "norm forward, prefix": (
        lambda: norm(meta(2, 64, 4, 9999), "group", None, (1, 1), prefix=meta(2, 64, 2, 9999)).write,
        False,
        False,
    ),
    "whole groups": (lambda: norm(meta(2, 40, 16, 16), "group", "silu").whole, True, True),
    "whole groups, fp64": (lambda: norm(last(2, 64, 9, 9).double(), "batch", "gelu", running=True).whole, True, True),
    "channel norm": (lambda: norm(meta(2, 96, 56, 56), "channel_layer").channels, True, True),
    "channel norm, prefix": (
        lambda: norm(last(2, 192, 4, 99), "channel_rms", "silu", (1, 1), prefix=last(2, 192, 2, 99)).channels,
        True,
        True,
    ),
    "partial statistics, biased": (
        lambda: norm(IMAGES, "group", **lines(IMAGES, "input_bias")).reduction.partial,
        False,
        True,
    ),
    "partial statistics, odd planes": (
        lambda: norm(SOUNDS, "group", input_bias=meta(64)).reduction.partial,
        False,
        True,
    ),
    "norm forward, modulated": (
        lambda: modulated(norm, VIDEO, last(2, 64, 2, 8, 8), "group", "silu", prefix=VIDEO[:, :, :2]).write,
        True,
        True,
    ),
    "norm forward, odd planes": (lambda: norm(SOUNDS, "batch", "mish", residual=SOUNDS).write, True, True),
    "norm forward, planes as columns": (lambda: norm(meta(256, 512, 7, 7), "batch", "relu6").write, True, True),
    "whole groups, biased": (
        lambda: norm(last(2, 64, 4, 8, 8), "group", "tanh", input_bias=meta(64)).whole,
        True,
        True,
    ),
    "channel norm, all steps": (
        lambda: norm(VIDEO, "channel_rms", "hardswish", residual=VIDEO, **lines(VIDEO, "input_bias", "scale")).channels,
        True,
        True,
    ),
    "epilogue, into a slice": (
        lambda: norm(IMAGES, "none", "elu", residual=IMAGES, out=last(2, 128, 512, 512)[:, :64]).write,
        True,
        True,
    ),
    "epilogue, snake": (lambda: norm(SOUNDS, "none", "snake", (3, 3), "reflect", act_arg=meta(64)).write, True, False),
    "norm forward, running statistics": (
        lambda: forward.plan_forward(described(*running(IMAGES), None, None, None), EVAL).write,
        True,
        True,
    ),
    "depthwise": (lambda: depthwise((2, 72, 14, 14), 5, 2), False, False),
    "depthwise, 1-d, 64-bit": (lambda: depthwise((4, 8, 2**26), 7, 1, torch.float32), False, False),
    "gradient sums": (lambda: norm_backward(meta(2, 64, 512, 512), "group", "silu").first, False, True),
    "gradient sums, windows": (
        lambda: modulated(norm_backward, VIDEO, last(2, 64, 2, 8, 8), "group", "gelu_tanh", (1, 1), "reflect").first,
        True,
        False,
    ),
    "gradient sums, folded windows": (
        lambda: modulated(norm_backward, meta(2, 64, 512, 512), meta(1, 64, 64, 128), "batch").first,
        False,
        False,
    ),
    "gradient sums, odd planes": (lambda: norm_backward(SOUNDS, "none", "snake", act_arg=meta(64)).first, True, True),
    "gradient sums, given statistics": (
        lambda: norm_backward(IMAGES.float(), "group", "snake", mean=meta(8), spread=meta(8)).first,
        True,
        True,
    ),
    "gradient totals": (lambda: norm_backward(IMAGES, "group", **lines(IMAGES, "scale")).totals[0], False, False),
    "gradient totals, biased": (lambda: norm_backward(IMAGES, "group", input_bias=meta(64)).totals[1], False, False),
    "input gradient": (lambda: norm_backward(IMAGES.float(), "group", "gelu").second, True, True),
    "input gradient, padded": (
        lambda: norm_backward(VIDEO, "frame", "silu", (1, 1, 1, 1, 2, 0), "replicate").second,
        True,
        True,
    ),
    "input gradient, odd planes": (lambda: norm_backward(SOUNDS, "batch", "relu", residual=SOUNDS).second, True, True),
    "whole groups, backward": (
        lambda: norm_backward(meta(2, 40, 16, 16), "group", "leaky_relu", input_bias=meta(40), act_arg=meta(40)).first,
        True,
        True,
    ),
    "channel norm, backward": (lambda: norm_backward(last(2, 96, 56, 56), "channel_layer").first, True, True),
    "channel norm, backward, all steps": (
        lambda: (
            norm_backward(
                IMAGES, "channel_rms", "elu", (1, 1), "reflect", scale=IMAGES, **lines(IMAGES, "input_bias")
            ).first
        ),
        True,
        True,
    ),
}


def parameters_of(ptx, launch):
    """The bytes after the leading parameters, laid out as the kernel declares them, with null scratch pointers."""
    declared = re.findall(r"\.param \.[ubs](\d+)", re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL).group(1))
    leading = launch.variant.leading
    assert declared[:leading] == ["64"] * leading
    return struct.pack(
        "@" + "".join({"32": "i", "64": "q"}[bits] for bits in declared[leading:]), *launch.numbers, 0, 0
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_compiles_with_wide_accesses(variant, target):
    from triton.backends.compiler import GPUTarget

    make_launch, wide_stores, wide_loads = VARIANTS[variant]
    launch = make_launch()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fp_fusion")
        compiled = launch.variant.compile(GPUTarget(*TARGETS[target]))
    assembly = compiled.asm
    language, binary = ("amdgcn", "hsaco") if target == "gfx942" else ("ptx", "cubin")
    assert assembly[binary]
    assert compiled.metadata.enable_fp_fusion
    assert language != "ptx" or parameters_of(assembly["ptx"], launch) == launch.variant.trailing.pack(*launch.numbers)
    assert not re.search(LOAD_OVER_ITS_ADDRESS, assembly[language])
    assert bool(re.search(WIDE_STORE[language], assembly[language])) == wide_stores
    assert not wide_loads or re.search(WIDE_LOAD[language], assembly[language])


@pytest.mark.parametrize("channels_last", [False, True])
def test_threads_lie_along_the_closest_dim_where_no_elements_are_adjacent(channels_last):
    from triton.backends.compiler import GPUTarget

    x = last(2, 32, 9, 9)[:, ::2] if channels_last else meta(2, 16, 7, 7)
    launch = norm(x, "instance").whole.variant
    tile = [launch.constants["ROWS"], launch.constants["COLUMNS"]]
    assert min(tile) > 1
    assert tile[0] != tile[1]
    ir = launch.compile(GPUTarget(*TARGETS["sm_90"])).asm["ttgir"]
    *shape, layout = re.search(r"tt\.load .* : tensor<(\d+)x(\d+)x!tt\.ptr<bf16>, (#blocked\d*)>", ir).groups()
    fastest = int(re.search(rf"{layout} = .* order = \[(\d)", ir).group(1))
    assert int(shape[fastest]) == tile[channels_last]


@pytest.mark.parametrize("target", TARGETS)
def test_launches_overlap_only_where_the_gpu_can(target):
    from triton.backends.compiler import GPUTarget

    compiled = norm(meta(2, 64, 512, 512), "group", "silu").write.variant.compile(GPUTarget(*TARGETS[target]))
    waits = "griddepcontrol.wait" in compiled.asm.get("ptx", "")
    assert waits == getattr(compiled.metadata, "launch_pdl", False) == (target == "sm_90")


def test_a_norm_rounds_once_whatever_tritons_default(monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    compiled = norm(meta(2, 64, 512, 512), "group").write.variant.compile(GPUTarget(*TARGETS["sm_90"]))
    assert re.search(r"fma\.rn\.f32", compiled.asm["ptx"])


def forgets_constants(record):
    """Whether Triton 3.6 would lose a constant of this layout at a loop. ``norm/records.py`` has the rule."""

    def has_fields(some):
        return not all(isinstance(field, tuple) for field in some)

    def is_exposed(field):
        if isinstance(field, tuple):
            return has_fields(field) and any(map(is_exposed, field))
        return isinstance(field, (Constant, Rule))

    children = [field for field in record if isinstance(field, tuple)]
    is_open = has_fields(record) and isinstance(record[-1], (tuple, int))
    return (is_open and any(map(is_exposed, children))) or any(map(forgets_constants, children))


def test_no_layout_of_a_norm_forgets_its_constants():
    layouts = [launch.variant.layout(launch.numbers) for launch in (make() for make, *_ in VARIANTS.values())]
    norms = [layout for layout in layouts if ".norm." in type(layout).__module__]
    assert norms
    assert not any(map(forgets_constants, norms))
    assert forgets_constants(norms[0][:-1])


def leaves(record, path=()):
    for place, field in enumerate(record):
        yield from leaves(field, (*path, place)) if isinstance(field, tuple) else [((*path, place), field)]


def records_in(record):
    children = [field for field in record if isinstance(field, tuple)]
    return [record] * hasattr(record, "_fields") + [found for child in children for found in records_in(child)]


def confuses_records(form):
    """Whether Triton 3.6 would take two records of this form for one type, though they group their numbers apart."""
    groupings = {}
    for record in records_in(form):
        numbers = tuple(path for path, field in leaves(record) if field is int)
        constants = tuple((path, field) for path, field in leaves(record) if field is not int)
        groupings.setdefault((type(record), len(numbers), constants), set()).add(numbers)
    return any(len(found) > 1 for found in groupings.values())


def test_no_layout_has_records_that_triton_confuses():
    x = meta(3, 4, 4)
    (merge,) = norm_backward(x, "frame", input_bias=meta(3, 4), scale=x).totals
    forms = [merge.variant.form, *(make().variant.form for make, *_ in VARIANTS.values())]
    assert not any(map(confuses_records, forms))
    assert confuses_records([job.terms._replace(dims=None) for job in merge.variant.form.jobs])


def test_the_variants_cover_every_kernel():
    assert {make_launch().variant.kernel.__name__ for make_launch, *_ in VARIANTS.values()} == every_kernel()


def test_each_kernel_names_its_operator_in_a_profile():
    assert all(re.fullmatch(r"(fill|pad|norm|channel_norm|convolve)(_\w+)?_kernel", name) for name in every_kernel())

"""Every kernel compiles for each GPU target, with 128-bit stores on its fast paths. This needs no GPU."""

import importlib
import pkgutil
import re

import pytest
import torch

from torch_fillops import _fill, _gather, _norm_reshape, _pad, _pad_backward, kernels
from torch_fillops.geometry.ragged import Batch, item_layout, ragged_layout
from torch_fillops.kernels.records import Regroup, Select

from .helpers import BACKEND

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(BACKEND == "interpreter", reason="Triton cannot compile under TRITON_INTERPRET=1")

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
WIDE_STORE = {"ptx": r"st\.global(\.cs)?(\.v4\.b32|\.v2\.b64)", "amdgcn": r"(global|buffer)_store_dwordx4"}
WIDE_LOAD = {"ptx": r"ld\.global(\.v4\.b32|\.v2\.b64)", "amdgcn": r"(global|buffer)_load_dwordx4"}
# Triton sets the result register before it loads, so a load into its own address register reads the wrong place.
LOAD_OVER_ITS_ADDRESS = r"ld\.global\S* \{[^}]*(%rd\d+)\b[^}]*\}, \[ \1 "


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def fill(x):
    return _fill._plan(x.shape, x.stride(), x.itemsize, x.storage_offset() * x.itemsize)[0]


def table(rank, select):
    from torch_fillops.kernels.fill_table import fill_table_launch

    return fill_table_launch(rank, select)


def entry(select, x, dim):
    from torch_fillops import _entries

    return _entries._launches(select, x.shape, x.stride(), x.itemsize, 0, dim)[0][0]


def weigh():
    from torch_fillops.kernels.ranges import WEIGH

    return WEIGH


def pad(x, widths, mode):
    return _gather._plan(_pad._mapping(x.shape, x.stride(), widths, mode), x.itemsize, 0)


def reshape(x):
    return _gather._plan(_norm_reshape._mapping(x.shape, x.stride(), "group", None, 4, False), x.itemsize, 0)


def joined(x, prefix, widths, mode, memory_format=None):
    mapping = _pad._mapping(x.shape, x.stride(), widths, mode, memory_format, _pad._as_prefix(prefix, 2, x))
    return _gather._plan(mapping, x.itemsize, 0, 0)


def fold(grad, widths, mode):
    return _pad_backward._launches(0, grad.shape, grad.stride(), grad.dtype, widths, mode, (0, 0, False))[1][0][0]


def ragged(kind, item, strides, itemsize=2, max_len=99):
    from torch_fillops.kernels.ragged import ragged_launch

    items = item_layout(item, [strides], itemsize, 16)
    layout, bits = ragged_layout(kind, items, Batch(9, max_len, 500, False), (8, 800))
    return ragged_launch(layout, kind, items.word, bits, False)


def last(*shape):
    return meta(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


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
    "pad_packed": (lambda: ragged(Regroup.PAD, (64,), (64, 1)), True, True),
    "unpad": (lambda: ragged(Regroup.UNPAD, (4, 16), (128, 32, 1)), True, True),
    "unpad, odd items, 64-bit": (lambda: ragged(Regroup.UNPAD, (7,), (7, 1), max_len=2**31), True, False),
    "pad_sequence": (lambda: ragged(Regroup.STACK, (64,), (64, 1)), True, True),
    "pad_sequence, time first": (lambda: ragged(Regroup.INTERLEAVE, (), (1,), 8), True, False),
    "reshape": (lambda: reshape(meta(2, 64, 256)), True, True),
    "reshape, channels-last": (lambda: reshape(meta(2, 256, 64).mT), True, True),
    "fold, bf16": (lambda: fold(meta(9, 9, 9), (1, 1, 1, 1), "reflect,replicate"), False, False),
    "fold, channels-last": (lambda: fold(last(9, 64, 9, 9), (1, 1, 1, 1), "reflect"), True, True),
    "fold, wide fp64": (lambda: fold(meta(9, 999, dtype=torch.float64), (900, 0), "replicate"), False, False),
    "fold, corner fp16": (lambda: fold(meta(999, 999, dtype=torch.float16), (900, 0) * 2, "replicate"), False, False),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_compiles_with_wide_accesses(variant, target):
    from triton.backends.compiler import GPUTarget

    make_launch, wide_stores, wide_loads = VARIANTS[variant]
    assembly = make_launch().compile(GPUTarget(*TARGETS[target])).asm
    language, binary = ("amdgcn", "hsaco") if target == "gfx942" else ("ptx", "cubin")
    assert assembly[binary]
    assert not re.search(LOAD_OVER_ITS_ADDRESS, assembly[language])
    assert bool(re.search(WIDE_STORE[language], assembly[language])) == wide_stores
    assert not wide_loads or re.search(WIDE_LOAD[language], assembly[language])


def test_the_variants_cover_every_kernel():
    modules = (
        importlib.import_module(f"{kernels.__name__}.{found.name}") for found in pkgutil.iter_modules(kernels.__path__)
    )
    defined = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {make_launch().kernel.__name__ for make_launch, *_ in VARIANTS.values()} == defined

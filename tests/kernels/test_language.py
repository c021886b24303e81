"""``torch_fillops.language``, from kernels such as a user would write."""

import math
import re
import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from ..helpers import BACKEND, DEVICE, ROOT, as_bytes, assert_same_bits, bytes_of, noise, tensor

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from torch_fillops.language import accumulator, clear, fill_span  # noqa: E402

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32, torch.int64, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@triton.jit
def identities(out, REDUCTION: tl.constexpr):
    elements = out + tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(elements, accumulator((2, 4), out.dtype.element_ty, REDUCTION))
    tl.store(elements + 8, clear(tl.load(elements + 8), REDUCTION))


@triton.jit
def zeros_by_default(out):
    tl.store(out + tl.arange(0, 4), clear(accumulator((4,), out.dtype.element_ty) + 1))


@triton.jit
def row_peaks(x, peaks, rows, COLUMNS: tl.constexpr):
    peak = accumulator([COLUMNS], tl.float32, "max")
    row = 0
    while row < rows:
        peak = tl.maximum(peak, tl.load(x + row * COLUMNS + tl.arange(0, COLUMNS)))
        tl.store(peaks + row, tl.max(peak))
        peak = clear(peak, "max")
        row += 1


@triton.jit
def span_of_literal(x, start, n, VALUE: tl.constexpr, BLOCK: tl.constexpr):
    fill_span(x + start, n, VALUE, BLOCK)


@triton.jit
def span_of_element(x, start, n, value, BLOCK: tl.constexpr):
    fill_span(x + start, n, tl.load(value), BLOCK)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS, torch.float8_e5m2, torch.float8_e4m3fn], ids=str)
def test_tiles_hold_the_identity(dtype):
    if dtype == torch.bool:
        lowest, highest = False, True
    elif dtype.is_floating_point:
        lowest, highest = (-448, 448) if dtype == torch.float8_e4m3fn else (-math.inf, math.inf)
    else:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    for reduction, identity in {"sum": 0, "prod": 1, "max": lowest, "min": highest}.items():
        out = torch.full((16,), math.nan if dtype.is_floating_point else 1, dtype=dtype).to(DEVICE)
        identities[(1,)](out, reduction)
        assert torch.equal(as_bytes(out), bytes_of(identity, dtype).expand(16, -1))


@pytest.mark.kernels
def test_a_tile_is_cleared_inside_a_loop():
    x, peaks = tensor([[9.0, math.nan], [math.inf, 1.0], [-3.0, -2.0]]), tensor([0.0] * 3)
    row_peaks[(1,)](x, peaks, 3, 2)
    assert peaks[1:].tolist() == [math.inf, -2]


@pytest.mark.kernels
def test_the_default_is_a_sum():
    out = tensor([math.nan] * 4)
    zeros_by_default[(1,)](out)
    assert out.tolist() == [0] * 4


@pytest.mark.kernels
def test_an_unknown_reduction_is_named():
    with pytest.raises(triton.TritonError) as raised:
        identities[(1,)](tensor([0.0] * 16), "mean")
    error = raised.value
    while error.__cause__:
        error = error.__cause__
    assert "reduction must be one of" in str(error)


@pytest.mark.kernels
@given(
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64]),
    st.integers(0, 20),
    st.integers(-2, 70) | st.integers(0, 700),
    st.sampled_from([2, 128]),
)
def test_a_span_is_filled_and_nothing_else(dtype, start, n, block):
    x = noise([750], dtype)
    expected = as_bytes(x).clone()
    expected[start : start + max(n, 0)] = bytes_of(77, dtype)
    span_of_element[(1,)](x, start, n, tensor([77]), block)
    assert torch.equal(as_bytes(x), expected)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((dtype, value) for dtype in FLOATS for value in (0.1, -0.0, -math.inf, 3)),
        *[(torch.int64, 2**63 - 1), (torch.int8, -1.7), (torch.bool, 2), (torch.float8_e4m3fn, 1.5)],
    ],
    ids=str,
)
def test_a_literal_keeps_its_bits(dtype, value):
    x = noise([40], dtype)
    span_of_literal[(1,)](x, 0, 40, value, 32)
    assert_same_bits(x, torch.empty(40, dtype=dtype).fill_(value))


@pytest.mark.kernels
def test_the_kernel_in_the_docs(tmp_path):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/language.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "kernel.py").write_text(source)
    x, peaks = tensor([[-3.0, -2, -1, 9], [-5, 9, 9, 9]]), tensor([0.0, 0])
    runpy.run_path(str(tmp_path / "kernel.py"))["peaks_and_padding"][(2,)](x, peaks, tensor([3, 1]), 4, 2)
    assert (x.tolist(), peaks.tolist()) == ([[-3, -2, -1, 0], [-5, 0, 0, 0]], [-1, -5])


@pytest.mark.huge
def test_a_span_of_more_than_2_31_elements():
    x = torch.ones(2**31 + 40, dtype=torch.uint8, device=DEVICE)
    span_of_literal[(1,)](x, 3, 2**31 + 30, 0, 16384)
    assert x.nonzero().flatten().tolist() == [0, 1, 2, *range(2**31 + 33, 2**31 + 40)]


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
def test_kernels_that_use_it_compile_with_inductor():
    @torch.compile(fullgraph=True)
    def function(x):
        y = x + 1
        identities[(1,)](y, "max")
        zeros_by_default[(1,)](y)
        span_of_literal[(1,)](y, 17, 2, -0.0, 32)
        return y

    assert_same_bits(function(tensor([0.0] * 20)), tensor([0.0] * 4 + [-math.inf] * 12 + [1.0, -0.0, -0.0, 1.0]))


@pytest.mark.skipif(BACKEND == "interpreter", reason="Triton cannot compile under TRITON_INTERPRET=1")
@pytest.mark.parametrize("pointer", ["*i8", "*bf16", "*fp32", "*fp64"])
def test_everything_compiles_and_a_span_takes_wide_stores(pointer):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def ptx(kernel, arguments, **constants):
        signature = {**arguments, **dict.fromkeys(constants, "constexpr")}
        return triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32)).asm["ptx"]

    span = ptx(span_of_literal, {"x": pointer, "start": "i32", "n": "i32"}, VALUE=0.1, BLOCK=2048)
    assert re.search(r"st\.global(\.v4\.b32|\.v2\.b64)", span)
    assert "st.global" in ptx(identities, {"out": pointer}, REDUCTION="min")
    assert "st.global" in ptx(zeros_by_default, {"out": pointer})
    assert "st.global" in ptx(row_peaks, {"x": "*fp32", "peaks": pointer, "rows": "i32"}, COLUMNS=8)


def test_the_package_exposes_it():
    assert fo.language.fill_span is fill_span

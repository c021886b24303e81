"""Fills, pads and ragged batches under torch.compile and torch.export, beyond what ``test_operators.py`` checks."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo

from ..helpers import ANY_GATHER, DEVICE, assert_same_bits, randn, runs, tensor

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ops = torch.ops.fillops
static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def randn_channels_last(*shape, dtype=None, requires_grad=False):
    return randn(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1).requires_grad_(requires_grad)


VIEWS = {
    "row": lambda x: x[3],
    "box": lambda x: x[2:4, 1:5],
    "last rows": lambda x: x[-2:],
    "column of transpose": lambda x: x.t()[1:, 2],
    "diagonal": lambda x: x.diagonal(1),
    "expanded": lambda x: x[1].expand(2, -1),
    "data": lambda x: x.data[3, 1:],
    "detached": lambda x: x[3].detach(),
    "detached then sliced": lambda x: x[1:].detach()[2, 1:],
    "as integers": lambda x: x.view(torch.int32)[2],
    "row as integers": lambda x: x[2].view(torch.int32),
    "as complex": lambda x: torch.view_as_complex(x.view(-1, 2))[3:5],
}


def written(select, x, value=0):
    x = x.clone()
    select(x).fill_(value)
    return x


@pytest.mark.parametrize("select", VIEWS.values(), ids=VIEWS)
def test_compiled_writes_to_a_view_hit_its_elements(select):
    """Of an input, of an input with an offset of its own, and of a tensor made in the graph."""

    @torch.compile(fullgraph=True, dynamic=True)
    def function(x, offset):
        made = x + 1
        ops.zero_(select(x))
        fo.fill_(select(offset), 5)
        fo.fill_many_([select(made)], 7)
        return made

    for rows in (6, 9):
        x, storage = randn(rows, 8), randn(rows + 2, 8)
        expected = [written(select, x), written(lambda s: select(s[2:]), storage, 5), written(select, x + 1, 7)]
        with runs("fill", "fill", "fill"):
            made = function(x, storage[2:])
        for actual, wanted in zip((x, storage, made), expected, strict=True):
            assert_same_bits(actual, wanted)


@static_and_dynamic
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_list_of_views_with_shared_bases(dynamic, mode):
    def function(x, y, value):
        fo.fill_many_([x[3], y[1:, 2], x[:, 1], y[0]], [1, -math.inf, 2.5, 3])
        fo.fill_many_([x[4, 2:], y[2, 3:]], [value, 6])
        fo.clear_accumulators([x[5, 3:], y[3:, 0]], "prod")
        fo.fill_(x[0, 2:], value)
        return x[3] + 1

    with mode():
        x, y = randn(6, 8), randn(5, 7).t()
        a, b = x.clone(), y.clone()
        a[3], b[1:, 2], a[:, 1], b[0] = 1, -math.inf, 2.5, 3
        a[4, 2:], b[2, 3:], a[5, 3:], b[3:, 0], a[0, 2:] = 9, 6, 1, 1, 9
        result = torch.compile(function, fullgraph=True, dynamic=dynamic)(x, y, tensor(9.0))
    for actual, expected in ((x, a), (y, b), (result, a[3] + 1)):
        assert_same_bits(actual, expected)


COPIES = {
    "clone": lambda x: x[2:4].clone(),
    "chunk": lambda x: x.chunk(3)[1].clone(),
    "reshaped": lambda x: x[2:4].t().clone().t().flatten().clone().view(2, -1).clone(),
    "repeat": lambda x: torch.cat([x[2:4].repeat(1, 1)]),
    "copy_": lambda x: torch.empty_like(x[:2]).copy_(x[2:4]),
    "arithmetic": lambda x: (torch.zeros_like(x[:2]) + x[2:4] * 1) ** 1,
}


@static_and_dynamic
def test_compiled_writes_to_a_copy_of_a_slice_keep_its_other_elements(dynamic):
    """Inductor removes each of these copies."""

    def function(x, lengths):
        rows, tails = ([make(x) for make in COPIES.values()] for _ in range(2))
        for y, z in zip(rows, tails, strict=True):
            fo.zero_(y[0])
            fo.fill_tails_(z, lengths)
        return torch.stack(rows + tails)

    x, lengths = randn(6, 8), tensor([8, 3])
    assert_same_bits(torch.compile(function, fullgraph=True, dynamic=dynamic)(x, lengths), function(x, lengths))


@static_and_dynamic
def test_compiled_fill_of_an_expanded_tensor(dynamic):
    x = torch.arange(3, device=DEVICE)
    torch.compile(lambda x: fo.fill_(x.expand(2, 3), 5), fullgraph=True, dynamic=dynamic)(x)
    assert x.tolist() == [5, 5, 5]


def test_compiled_fill_of_an_expanded_view_without_a_base_raises():
    with pytest.raises(RuntimeError, match="fill what it expands"):
        torch.compile(lambda x: fo.zero_(x.expand(2, 3).detach()), fullgraph=True)(randn(3))


@static_and_dynamic
def test_compiled_list_of_aliases_without_a_common_base(dynamic):
    x = torch.zeros(9, device=DEVICE)
    function = lambda x: fo.fill_many_([x.detach()[1:4], x.detach()[5:7], x[3:5]], [1, 2, 3])[0] + 1  # noqa: E731
    assert torch.compile(function, fullgraph=True, dynamic=dynamic)(x).tolist() == [2, 2, 4]
    assert x.tolist() == [0, 1, 1, 3, 3, 2, 2, 0, 0]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn, torch.bool], ids=str)
def test_compiled_fills_of_other_dtypes(dtype):
    def function(x, y):
        fo.fill_(x[3], 2)
        fo.clear_accumulators([y], "prod")

    x, y = (torch.full((5, 4), 4.0, device=DEVICE).to(dtype) for _ in range(2))
    expected = written(lambda x: x[3], x, 2), written(lambda y: y, y, 1)
    torch.compile(function, fullgraph=True, dynamic=True)(x, y)
    assert_same_bits(x, expected[0])
    assert_same_bits(y, expected[1])


def test_inference_mode_inside_a_compiled_function():
    @torch.compile(fullgraph=True, dynamic=True)
    def function(x):
        with torch.inference_mode():
            y = x + 1
            fo.zero_(y[2])
            return y

    assert function(torch.zeros(3, 2, device=DEVICE)).tolist() == [[1, 1], [1, 1], [0, 0]]


def test_compiled_fill_keeps_earlier_reads_and_other_layouts():
    @torch.compile(fullgraph=True, dynamic=True)
    def function(x):
        y = x.permute(0, 2, 3, 1).sin()
        before = y.clone()
        fo.zero_(y[1, 1:, 2])
        return before, y

    x = randn(2, 3, 4, 5)
    before, after = function(x)
    torch.testing.assert_close(before, x.permute(0, 2, 3, 1).sin())
    assert_same_bits(after, written(lambda y: y[1, 1:, 2], before))


@static_and_dynamic
def test_compiled_training_matches_torch(dynamic):
    def ours(x, value):
        y = fo.pad(x * 2, (1, 2, 1, 0), ("reflect", "constant"), value)
        fo.fill_(y[1, 2:], value)
        fo.zero_(y[:, 1, 2])
        z = fo.norm_reshape(y, "group", 2).cumsum(0)
        return fo.norm_unreshape(z, "group", y.shape, 2) * fo.full(y.shape[-1:], value, device=x.device)

    def reference(x, value):
        y = F.pad(F.pad(x * 2, (1, 2, 0, 0), "reflect"), (0, 0, 1, 0))
        y[:, :, 0] = y[1, 2:] = value
        y[:, 1, 2] = 0
        return y.unflatten(1, (2, -1)).cumsum(2).flatten(1, 2) * value

    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic)
    for width in (5, 7)[: 1 + dynamic]:
        inputs = (randn(2, 4, 3, width, requires_grad=True), tensor(0.5, requires_grad=True))
        actual, expected = compiled(*inputs), reference(*inputs)
        grad = torch.randn_like(expected)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (actual, expected)))


@static_and_dynamic
def test_compiled_prefixes_and_ragged_batches_train_as_eager_ones(dynamic):
    def function(x, prefix, offsets, value):
        y = fo.pad(x * 2, (1, 1, 1, 0), "replicate", prefix=prefix, memory_format=torch.channels_last)
        packed = fo.pad_to(y, multiple=(8, 4), dim=(2, 3), value=3).flatten(0, 1)
        padded = fo.pad_packed(packed, offsets, x.shape[1] + 1, side="left", value=value).sin()
        stacked = fo.pad_sequence([packed[:2], packed], padding_value=value, multiple=5)
        return y, fo.unpad(padded, offsets, packed.shape[0]), stacked, fo.pad_packed(packed, [0, 1, 3], 2)

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for call, (channels, height, width) in enumerate([(3, 4, 5), (4, 8, 7)][: 1 + dynamic]):
        leaf = dict(dtype=torch.float64, requires_grad=True)  # The order of the sum for the value's gradient varies.
        x, prefix = randn(2, channels, height, width, **leaf), randn_channels_last(2, channels, 6, width, **leaf)
        inputs, offsets = (x, prefix, tensor(0.5, **leaf)), tensor([0, 1, 1, 2, 5, 5, 5, 6])
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            actual = compiled(x, prefix, offsets, inputs[2])
        expected = function(x, prefix, offsets, inputs[2])
        grads = [torch.randn_like(result) for result in expected]
        torch.testing.assert_close(actual, expected, check_stride=True)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grads) for y in (actual, expected)))


@pytest.mark.parametrize("decompose", [False, True])
def test_export_of_prefixes_and_ragged_batches(tmp_path, decompose):
    class Model(torch.nn.Module):
        def forward(self, x, offsets):
            padded = fo.pad_packed(x, offsets, 3, side="left", value=-1)
            joined = fo.pad(padded[None], (1, 0), prefix=padded[None], memory_format=torch.channels_last)
            return (
                joined,
                fo.unpad(padded, offsets, x.shape[0]),
                fo.pad_sequence([x[:1], fo.pad_to(x, multiple=4, dim=0)]),
            )

    sizes = ({0: torch.export.Dim.DYNAMIC},) * 2
    program = torch.export.export(Model(), (randn(5, 2), tensor([0, 2, 5])), dynamic_shapes=sizes)
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "model.pt2")
    inputs = randn(7, 2), tensor([0, 3, 4, 7])
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(*inputs), Model()(*inputs))


def test_pad_to_reuses_a_dynamic_graph_when_nothing_is_to_pad():
    function = torch.compile(lambda x: fo.pad_to(x, multiple=4) + 1, fullgraph=True, dynamic=True)
    function(randn(3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [function(randn(2, width)).shape[1] for width in (8, 9, 3)] == [8, 12, 4]


def test_new_sizes_and_widths_reuse_a_dynamic_graph():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def function(x, width):
        return fo.pad_dim(fo.pad_dims(x, (0, width), (1, 0), "replicate"), 0, -x.shape[1] % 4, 1)

    function(randn(3, 5), 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        x = randn(4, 10)
        assert_same_bits(function(x, 3), F.pad(F.pad(x[None], (3, 0, 0, 1), "replicate")[0], (0, 2)))


@static_and_dynamic
def test_compiled_values_keep_their_bits(dynamic):
    def function(x, n, z, number, scalar):
        fo.fill_(x[0], -0.0)
        fo.fill_(x[1], math.nan)
        fo.fill_(x[2], number)
        fo.fill_(x[3], scalar)
        fo.fill_(z[1:], 1 + 2j)
        return fo.pad(n, (1, 0), value=2**53 + 1), fo.full((2,), -math.inf, device=x.device)

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for number in (0.1, 0.7):
        x, z = randn(4, 2, dtype=torch.float64), torch.zeros(2, dtype=torch.complex64, device=DEVICE)
        padded, made = compiled(x, tensor([1, 2]), z, number, np.float32(2.5))
        assert_same_bits(x[:, 0], tensor([-0.0, math.nan, number, 2.5], torch.float64))
        assert (padded.tolist(), made.tolist(), z.tolist()) == ([2**53 + 1, 1, 2], [-math.inf] * 2, [0, 1 + 2j])


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 4, 5, 6)])
def test_eager_fake_and_compiled_strides_agree(shape):
    def function(x):
        return [
            fo.pad(x[:, :, 1:], (1, 2, 1, 0), mode) for mode in ("constant", "reflect", "edge", "wrap", "symmetric")
        ]

    x, layout = randn_channels_last(*shape), torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    with runs(*[ANY_GATHER] * 5):
        compiled = torch.compile(function, fullgraph=True)(x)
    for results in zip(function(x), function(x.to("meta")), compiled, strict=True):
        assert {y.stride() for y in results} == {torch.empty(results[0].shape, memory_format=layout).stride()}


def test_sizes_that_depend_on_data():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x):
        return fo.pad(x[x > 0], (2, -1), "reflect")

    assert function(tensor([1, -1, 2, 3])).tolist() == [3, 2, 1, 2]


def test_ragged_sizes_that_depend_on_data():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x, offsets):
        padded = fo.pad_packed(x, offsets, offsets.diff().max().item())
        return fo.pad_to(padded, multiple=4), fo.unpad(padded, offsets, offsets[-1].item())

    padded, packed = function(tensor([1, 2, 3, 4]), tensor([0, 1, 3]))
    assert (padded.tolist(), packed.tolist()) == ([[1, 0, 0, 0], [2, 3, 0, 0]], [1, 2, 3])


@pytest.mark.parametrize("decompose", [False, True])
def test_export_saves_and_loads(tmp_path, decompose):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = fo.norm_reshape(fo.pad(x, (1, 2), "reflect"), "group", 2)
            fo.zero_(y[1, 1])
            fo.fill_many_([y[0, :, 1], y[0, :, 2]], [3, 0.5])
            fo.fill_many_([y[0, :, 3]], 4)
            fo.clear_accumulators([y[1, :, 0]], "prod")
            return y + fo.full((1,), 1.5, device=x.device)

    program = torch.export.export(Model(), (randn(2, 4, 6),), dynamic_shapes=({2: torch.export.Dim.DYNAMIC},))
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "model.pt2")
    x = randn(2, 4, 9)
    y = F.pad(x, (1, 2), "reflect").view(4, 2, 12).transpose(0, 1)
    y[1, 1], y[0, :, 1], y[0, :, 2], y[0, :, 3], y[1, :, 0] = 0, 3, 0.5, 4, 1
    assert_same_bits(torch.export.load(tmp_path / "model.pt2").module()(x), y + 1.5)

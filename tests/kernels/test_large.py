"""Every kernel past 2^31: in offsets on any backend, and in elements on a GPU."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo

from ..helpers import BACKEND, DEVICE, assert_same_bits, channels_last, noise, recorded_launches, runs
from ..norms.reference import Call, assert_near, exact, in_chunks, normal, with_gradients
from ..norms.steps import by_name, result_shape


@pytest.fixture(autouse=True)
def release_memory():
    yield
    if DEVICE == "cuda":
        torch.cuda.empty_cache()


def far_apart(shape, strides, dtype):
    """Two planes, 2^31 elements apart. On a CPU the pages between them are never touched."""
    x = torch.empty(2**31 + 9000, dtype=dtype, device=DEVICE).as_strided((2, *shape), (2**31 + 1, *strides))
    return x.copy_(torch.randint(100, x.shape))


@pytest.mark.parametrize("length", [5, 3000])
def test_fills_reach_far_offsets(length):
    x = far_apart([length + 2], [1], torch.uint8)
    expected = x.clone()
    with runs("fill_kernel", "fill_table_kernel"):
        fo.fill_(x[:, 1:-1], 200)
        fo.fill_many_([x[:, 2:4]], 201)
    expected[:, 1:-1], expected[:, 2:4] = 200, 201
    assert_same_bits(x, expected)


def test_parts_reach_far_offsets():
    x = far_apart([12], [1], torch.uint8)
    expected = x.clone()
    with runs(*["fill_entry_kernel"] * 3, "fill_table_kernel"):
        fo.fill_blocks_(x[:, :2], [1], 200)
        fo.fill_regions_(x, [(11, 13)], 201)
        fo.fill_tails_(x, [12, 10], 202)
        fo.fill_blocks_([x[:, 4], x[:, 6]], [1], 203)
    expected[1, :2], expected[0, 11], expected[1, 0], expected[1, 10:], expected[1, 4:7:2] = 200, 201, 201, 202, 203
    assert_same_bits(x, expected)


@pytest.mark.parametrize(
    ("shape", "strides", "kernel"),
    [
        ((3, 20), (20, 1), "pad_gather_kernel"),
        ((3, 400), (400, 1), "pad_gather_rows"),
        ((16, 20), (1, 16), "pad_transpose"),
    ],
)
def test_pads_reach_far_offsets(shape, strides, kernel):
    x = far_apart(shape, strides, torch.uint8)
    with runs(kernel):
        result = fo.pad(x, (2, 3), "reflect")
    assert_same_bits(result, F.pad(x.float(), (2, 3), "reflect").byte())


def test_gradients_reach_far_offsets():
    grad, x = far_apart([6], [1], torch.float16), noise([2, 4], torch.float16).requires_grad_()
    result = fo.pad(x, (2, 0), "circular")
    with runs("pad_backward_kernel"):
        result.backward(grad)
    assert_same_bits(x.grad, grad[:, 2:] + F.pad(grad[:, :2], (2, 0)))


@pytest.mark.parametrize("length", [5, 400])
def test_a_prefix_reaches_far_offsets(length):
    prefix, x = far_apart([3, length], [length, 1], torch.uint8), noise([2, 2, length], torch.uint8)
    with runs("pad_gather"):
        result = fo.pad(x, (2, 3), prefix=prefix, prefix_dim=1)
    assert_same_bits(result, F.pad(torch.cat([prefix, x], 1), (2, 3)))


def test_ragged_batches_reach_far_offsets():
    x = far_apart([6], [1], torch.uint8)
    with runs(*["pad_ragged_kernel"] * 3):
        results = fo.pad_packed(x, [0, 1, 2], 1), fo.unpad(x, [0, 6, 12], 12), fo.pad_sequence([x[:0], x])[:, 1]
    assert all(torch.equal(result.reshape(2, 6), x) for result in results)


def test_the_sum_over_padding_reaches_far_offsets():
    grad = far_apart([6], [1], torch.float16)
    with runs("pad_ragged_value_backward_kernel"):
        total = torch.ops.fillops._padding_sum(grad, torch.tensor([0, 5, 7], device=DEVICE), 7, "right")
    assert total == grad[0, 5:].sum() + grad[1, 2:].sum()


def random_integers(shape, dtype):
    return torch.empty(shape, dtype=dtype, device=DEVICE).random_(1, 50)


@pytest.mark.huge
@pytest.mark.parametrize("select", [lambda x: x[3:-2], lambda x: x.view(-1, 2)[:, 1], lambda x: x.view(-1, 512)[:, 1:]])
def test_fill_of_more_than_2_31_elements(select):
    x = torch.ones(2**32 + 4096, dtype=torch.uint8, device=DEVICE)
    expected = x.clone()
    select(expected).fill_(7)
    with runs("fill_kernel"):
        fo.fill_(select(x), 7)
    assert torch.equal(x, expected)


@pytest.mark.huge
def test_one_list_with_4_bytes_and_8_gib():
    small, large = torch.ones(3, device=DEVICE), torch.ones(2**31 + 3, device=DEVICE)
    with runs("fill_table_kernel"):
        fo.fill_many_([small[1:2], large[1:-1]])
    assert (small.tolist(), large[:1].item(), large[-1].item()) == ([1, 0, 1], 1, 1)
    assert [bound.item() for bound in large[1:-1].aminmax()] == [0, 0]


@pytest.mark.huge
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("planned", [False, True])
def test_regions_of_more_than_2_31_elements(on_device, planned):
    x = torch.ones(2**32 + 2**16, dtype=torch.uint8, device=DEVICE)
    pairs = [(2**32 + 3 * i, 2**32 + 3 * i + 1) for i in range(5000)] + [(5, 2**31 + 9)]
    expected, plan = x.clone(), fo.FillPlan()
    expected[2**32 : 2**32 + 15000 : 3] = expected[5 : 2**31 + 9] = 0
    regions = torch.tensor(pairs, device=DEVICE) if on_device else pairs
    plan.add(x, regions=regions)
    with runs(*["fill_weigh_regions_kernel"] * on_device, "fill_table_kernel" if planned else "fill_entry_kernel"):
        plan.run() if planned else fo.zero_regions_(x, regions)
    assert torch.equal(x, expected)


@pytest.mark.huge
def test_blocks_and_tails_of_more_than_2_31_elements():
    x = torch.ones(3, 2**31 + 7, dtype=torch.uint8, device=DEVICE)
    expected = x.clone()
    with runs("fill_entry_kernel", "fill_table_kernel", "fill_entry_kernel"):
        fo.fill_blocks_(x[:, 1:], [2], 2)
        fo.BlockPlan([x[:, :-1]], 3).run([1])
        fo.fill_tails_(x, torch.tensor([1, -1, 2**31 + 3], device=DEVICE), 4)
    expected[2, 1:], expected[1, :-1], expected[0, 1:], expected[2, -4:] = 2, 3, 4, 4
    assert torch.equal(x, expected)


@pytest.mark.huge
def test_more_than_2_31_regions():
    x, regions = torch.ones(2**24, device=DEVICE), torch.zeros(2**31 + 9, 2, dtype=torch.int32, device=DEVICE)
    regions[-1] = torch.tensor([3, 2**24 - 1])
    with runs("fill_weigh_regions_kernel", "fill_entry_kernel"):
        fo.zero_regions_(x, regions)
    assert x.nonzero().flatten().tolist() == [0, 1, 2, 2**24 - 1]


@pytest.mark.huge
@pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.float16, "pad_gather_rows_kernel"), (torch.float32, "pad_gather_kernel")]
)
def test_pad_to_more_than_2_31_elements(dtype, kernel):
    x = random_integers((128, 19, 720, 1280), dtype)
    with runs(kernel):
        result = fo.pad(x, (1, 1, 1, 1), "reflect")
    assert result.shape == (128, 19, 722, 1282)
    for part, padded in zip(x.split(8), result.split(8), strict=True):
        assert torch.equal(padded, F.pad(part, (1, 1, 1, 1), "reflect"))


@pytest.mark.huge
def test_gradient_with_more_than_2_31_border_elements():
    grad = random_integers((2**30 + 5, 3), torch.float16)
    with runs("pad_backward_kernel"):
        result = torch.ops.fillops._pad_backward(grad, [0, 1], "reflect")
    for part, summed in zip(grad.split(2**27), result.split(2**27), strict=True):
        assert torch.equal(summed, torch.stack([part[:, 0] + part[:, 2], part[:, 1]], 1))


@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "layout", "kernel"),
    [
        ((2**22 + 3, 8, 5, 7), torch.contiguous_format, "pad_gather_kernel"),
        ((2**15 + 3, 16, 5, 500), torch.contiguous_format, "pad_gather_rows_kernel"),
        ((2**15 + 3, 16, 5, 500), torch.channels_last, "pad_transpose_kernel"),
    ],
)
def test_a_prefix_and_its_gradient_with_more_than_2_31_elements(shape, layout, kernel):
    x = random_integers(shape, torch.float16)
    prefix = (x[:, :, 1:] + 1).requires_grad_()
    with runs(kernel):
        result = fo.pad(x, (1, 0), "replicate", prefix=prefix, memory_format=layout)
    assert result.numel() > 2**31
    assert torch.equal(result[:, :, :4, 1:], prefix)
    assert torch.equal(result[:, :, 4:, 1:], x)
    assert torch.equal(result[..., 0], result[..., 1])
    (grad,) = torch.autograd.grad(result, prefix, result.detach())
    assert torch.equal(grad[..., 1:], prefix[..., 1:])
    assert torch.equal(grad[..., 0], 2 * prefix[..., 0])


@pytest.mark.huge
@pytest.mark.parametrize("item", [(), (16,)], ids=str)
def test_ragged_batches_of_more_than_2_31_elements(item):
    long = 2**31 // math.prod(item) + 5
    values, offsets = random_integers((long + 3, *item), torch.uint8), torch.tensor([0, 3, long + 3], device=DEVICE)
    with runs(*["pad_ragged_kernel"] * 3):
        padded = fo.pad_packed(values, offsets, long, side="left")
        assert torch.equal(fo.unpad(padded, offsets, long + 3, side="left"), values)
        assert torch.equal(fo.pad_sequence([values[:3], values[3:]], padding_side="left").transpose(0, 1), padded)
    assert torch.equal(padded.flatten(0, 1)[long - 3 :], values)
    assert not padded[0, :-3].any()


@pytest.mark.huge
def test_the_padding_of_more_than_2_31_elements_is_summed():
    grad = torch.zeros(3, 2**30, dtype=torch.bfloat16, device=DEVICE)
    grad[:, :9], grad[:, -3:] = 1, 2
    with runs("pad_ragged_value_backward_kernel"):
        total = torch.ops.fillops._padding_sum(grad, torch.tensor([0, 4, 4, 2**30 + 3], device=DEVICE), 2**31, "right")
    assert total.item() == (5 + 6) + (9 + 6) + 2


@pytest.mark.huge
def test_reshape_of_more_than_2_31_elements():
    x = random_integers((2, 4100, 4096, 64), torch.uint8).movedim(-1, 1)
    with runs("pad_transpose_kernel"):
        result = fo.norm_reshape(x, "layer")
    assert torch.equal(result, x.transpose(0, 1))


@pytest.mark.parametrize(("kind", "split"), [("group", False), ("batch", True), ("frame", True), ("layer", False)])
def test_norms_reach_far_offsets(kind, split):
    x, weight, call = (
        far_apart([4, 2, 6], [12, 6, 1], torch.float16),
        normal((4,), torch.float32),
        Call(kind, pad=(1, 0)),
    )
    tensors, grad = [x, weight, None, x[:, :, :1]], normal((2, 4, 3, 7), torch.float16)
    with in_chunks(kind == "frame") if split else contextlib.nullcontext(), recorded_launches() as seen:
        actual = with_gradients(call.ours, tensors, grad)
    assert BACKEND == "torch" or seen[0].index_bits == 64
    for ours, expected in zip(actual, exact(call.torchs, tensors, grad), strict=True):
        assert_near(ours, expected)


HUGE_NORMS = {
    "split": ("group", (9, 64, 2048, 2048), False, "norm_backward_input_kernel"),
    "split, channels-last": ("batch", (9, 64, 2048, 2048), True, "norm_backward_input_kernel"),
    "whole groups": ("group", (140000, 64, 16, 16), False, "norm_backward_one_pass_kernel"),
    "channels": ("layer", (9, 64, 2048, 2048), True, "channel_norm_backward_kernel"),
}


@pytest.mark.huge
@pytest.mark.parametrize("name", HUGE_NORMS)
def test_norms_past_2_to_the_31_elements(name):
    """Every sample is the same small one, so each must give its result, and the parameters the sum of theirs."""
    kind, (batch, channels, height, width), last, kernel = HUGE_NORMS[name]
    call, tiles = Call(kind, 8, "silu"), (batch, 1, height // 16, width // 16)
    tensors = [normal((1, channels, 16, 16), torch.bfloat16), *(normal((channels,), torch.float32) for _ in range(2))]
    grad, layout = normal(tensors[0].shape, torch.bfloat16), torch.channels_last if last else torch.contiguous_format
    x, tiled_grad = (small.repeat(tiles).contiguous(memory_format=layout) for small in (tensors[0], grad))
    assert x.numel() > 2**31
    with recorded_launches() as seen:
        actual = with_gradients(call.ours, [x, *tensors[1:]], tiled_grad)
    assert kernel in {launch.kernel.__name__ for launch in seen}
    expected = exact(call.torchs, tensors, grad)
    for ours, small in zip(actual[:2], expected, strict=False):
        assert_near(ours[-1:, :, -16:, -16:], small)
        elements = ours.unflatten(3, (-1, 16)).unflatten(2, (-1, 16))
        assert_near(elements.amax((0, 2, 4))[None], small)
        assert_near(elements.amin((0, 2, 4))[None], small)
    for ours, small in zip(actual[2:], expected[2:], strict=True):
        assert_near(ours / math.prod(tiles), small)


HUGE_STEPS = {
    "windows": ((130, 64, 512, 512), True, dict(scale=(1, 64, 4, 4), shift=(1, 64, 4, 4)), None),
    "residual and rereads": ((130, 64, 512, 512), False, dict(residual=None, input_bias=(64,)), (1, 1, 2, 0)),
    "odd planes": ((130, 64, 1, 262145), False, dict(residual=None, scale=(64,)), None),
}


@pytest.mark.huge
@pytest.mark.parametrize("name", HUGE_STEPS)
def test_steps_past_2_to_the_31_elements(name):
    """Every sample is the same, so the last must come out as a lone one does, and a shared operand gets their sum."""
    (batch, *shape), last, shapes, widths = HUGE_STEPS[name]
    call, layout = Call("group", 8, "silu", widths, "replicate"), channels_last if last else torch.Tensor.contiguous
    operands = {"x": layout(normal((1, *shape), torch.bfloat16))}
    operands |= {name: normal(own, torch.float32) if own else operands["x"].flip(1) for name, own in shapes.items()}
    (ours, tensors), (torchs, _) = by_name(call.ours, operands), by_name(call.torchs, operands)
    grad = layout(normal(result_shape(call, operands), torch.bfloat16))
    expected = exact(torchs, tensors, grad)
    *tensors, grad = (layout(t.repeat(batch, 1, 1, 1)) if t.itemsize == 2 else t for t in (*tensors, grad))
    assert tensors[0].numel() > 2**31
    for actual, small in zip(with_gradients(ours, tensors, grad), expected, strict=True):
        assert_near(actual[-1:] if actual.itemsize == 2 else actual / batch, small)


@pytest.mark.huge
def test_a_pad_into_a_slice_and_its_rows_with_more_than_2_31_elements():
    x = random_integers((2**24 + 3, 128), torch.float16).requires_grad_()
    out = torch.zeros(len(x), 160, dtype=x.dtype, device=DEVICE)[:, 3:155]
    with runs("pad_gather_strided_kernel"):
        fo.pad(x.detach(), (12, 12), "replicate", out=out)
    assert torch.equal(out[:, 12:-12], x)
    y = fo.pad(x, (12, 12), "replicate")
    with runs("pad_backward_rows_kernel"):
        (gradient,) = torch.autograd.grad(y, x, out)
    assert torch.equal(gradient[:, 1:-1], x[:, 1:-1])
    assert torch.equal(gradient[:, ::127], 13 * x[:, ::127])

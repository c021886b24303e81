"""Streams, CUDA graphs and devices."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo

from .helpers import assert_same_bits, randn, runs, tensor

pytestmark = pytest.mark.gpu


def step(x, buffers, value):
    fo.fill_(x[1], value)
    fo.fill_many_([buffers[0][1:], buffers[1]], [value, 2])
    fo.clear_accumulators([buffers[2]], "max")
    return fo.norm_reshape(fo.pad(x, (1, 1), value=value), "layer") + fo.full((1,), value, device=x.device)


def check_step(result, x, buffers, value):
    assert (x[1] == value).all()
    assert [buffer[1:].tolist() for buffer in buffers] == [[value] * 4, [2] * 4, [-torch.inf] * 4]
    assert_same_bits(result, F.pad(x, (1, 1), value=value).transpose(0, 1) + value)


def fresh_inputs(device="cuda"):
    return torch.randn(3, 4, 5, device=device), [torch.randn(5, device=device) for _ in range(3)]


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_device_values_cause_no_sync():
    (x, buffers), value = fresh_inputs(), tensor(3.0, torch.float64)
    with no_sync():
        result = step(x, buffers, value)
    check_step(result, x, buffers, 3)


@pytest.mark.parametrize("warm", [False, True], ids=["new tensors", "after a warm-up"])
def test_a_captured_graph_replays_after_the_caches_turn_over(warm):
    (x, buffers), value, graph = fresh_inputs(), tensor(1.0), torch.cuda.CUDAGraph()
    step(*((x, buffers) if warm else fresh_inputs()), value)
    with torch.cuda.graph(graph):
        result = step(x, buffers, value)
    other = randn(200)
    for i in range(200):
        fo.fill_many_([other[i:]], i)
    for number in (5.0, 6.0):
        for buffer in (x, *buffers):
            buffer.normal_()
        value.fill_(number)
        graph.replay()
        check_step(result, x, buffers, number)
    assert other.tolist() == list(range(200))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_with_cuda_graphs():
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    x, buffers = fresh_inputs()
    for static in (x, *buffers):
        torch._dynamo.mark_static_address(static)
    for number in range(5):
        check_step(compiled(x, buffers, tensor(float(number))), x, buffers, number)


def test_lists_on_a_busy_stream_keep_their_own_tables():
    x, stream = randn(200, 64), torch.cuda.Stream()
    fo.fill_many_([x[0]])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.fill_(-1)  # A launch on any other stream would come before this one.
        for block in range(199):
            fo.fill_many_([x[block]], block)
        padded = fo.pad(fo.fill_(x[199], 199), (1, 0))
    stream.synchronize()
    assert torch.equal(x, torch.arange(200.0, device="cuda")[:, None].expand(-1, 64))
    assert padded.tolist() == [0] + [199] * 64


def test_a_list_may_span_the_cpu_and_the_gpu():
    on_gpu, on_cpu = randn(2), torch.randn(2)
    with runs("fill_table_kernel"):
        fo.fill_many_([on_cpu, on_gpu], [tensor(1.0), torch.tensor(2)])
    assert (on_cpu.tolist(), on_gpu.tolist()) == ([1, 1], [2, 2])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_use_the_device_of_the_tensor():
    x, buffers = fresh_inputs("cuda:1")
    buffers[1] = buffers[1].to("cuda:0")
    check_step(step(x, buffers, tensor(3.0)), x, buffers, 3)
    assert torch.cuda.current_device() == 0

"""Streams, CUDA graphs and devices."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import torch_fillops as fo

from ..helpers import assert_same_bits, randn, runs, tensor

pytestmark = pytest.mark.gpu


def step(x, buffers, value):
    fo.fill_(x[1], value)
    fo.fill_many_([buffers[0][1:], buffers[1]], [value, 2])
    fo.clear_accumulators([buffers[2]], "max")
    fo.fill_tails_(x[2], [5, 5, 4, 5], value)
    fo.fill_regions_(x[0], [(1, 3)], value)
    fo.fill_blocks_([x[0], x[2]], [1], value)
    return fo.norm_reshape(fo.pad(x, (1, 1), value=value), "layer") + fo.full((1,), value, device=x.device)


def check_step(result, x, buffers, value):
    assert all((part == value).all() for part in (x[1], x[2, 2, 4], x[0, 0, 1:3], x[:, 1]))
    assert (x == value).sum() == 33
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


@pytest.mark.parametrize("planned", [False, True])
def test_ids_from_lists_on_a_busy_stream_keep_their_own_staging(planned):
    caches, stream = [torch.ones(200, 64, device="cuda") for _ in range(2)], torch.cuda.Stream()
    clear = fo.BlockPlan(caches).run if planned else lambda ids: fo.fill_blocks_(caches, ids)
    clear([0])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), no_sync():
        torch.cuda._sleep(200_000_000)
        torch._foreach_add_(caches, 1)
        for block in range(199):
            clear([block])
    stream.synchronize()
    assert [cache.any(1).nonzero().tolist() for cache in caches] == [[[199]]] * 2


class Parts:
    """Every way to give indices on the device. ``expect`` moves them, and says what a run must then leave."""

    def __init__(self):
        self.x, self.value, self.ids = torch.ones(6, 8, 9000, device="cuda"), tensor(0), tensor([0, -1], torch.int32)
        self.regions, self.lengths = torch.zeros(5000, 2, dtype=torch.int64, device="cuda"), tensor([0] * 8)
        self.blocks, self.fills = fo.BlockPlan([self.x[0], self.x[1]], self.value), fo.FillPlan()
        self.fills.add(self.x[2], self.value, regions=self.regions, dim=0)
        self.fills.add(self.x[5], regions=[(0, 9000)])

    def run(self):
        self.blocks.run(self.ids)
        self.fills.run()
        fo.fill_regions_(self.x[3], self.regions, self.value, dim=0)
        fo.fill_tails_(self.x[4], self.lengths, self.value)

    def expect(self, row):
        self.x.fill_(1), self.value.fill_(row + 2), self.ids[0].fill_(row), self.lengths.fill_(-1)[row].fill_(0)
        self.regions[4000] = torch.tensor([row, row + 1])
        expected = torch.ones_like(self.x)
        expected[:5, row], expected[5, 0] = row + 2, 0
        return expected


def test_device_indices_cause_no_sync():
    parts = Parts()
    for row in (1, 2):
        expected = parts.expect(row)
        with no_sync():
            parts.run()
        assert torch.equal(parts.x, expected)


@pytest.mark.parametrize("warm", [False, True], ids=["first run", "after a warm-up"])
def test_a_graph_of_plans_reads_new_indices_and_outlives_them(warm):
    parts, graph = Parts(), torch.cuda.CUDAGraph()
    (parts if warm else Parts()).run()
    with torch.cuda.graph(graph):
        parts.run()
    expected = parts.expect(7)
    parts.run()  # Nothing that was captured has run yet.
    assert torch.equal(parts.x, expected)
    del parts.blocks, parts.fills
    _litter = [torch.full((size,), -1, device="cuda") for size in (64, 128, 256) * 50]
    for row in (3, 5):
        expected = parts.expect(row)
        graph.replay()
        assert torch.equal(parts.x, expected)


def ragged_step(values, offsets, value):
    padded = fo.pad_packed(values, offsets, 3, value=value)
    listed = fo.pad_packed(values, [0, 1, 4], 3), fo.pad_sequence([values[:1], values[1:]], True)
    return padded, fo.unpad(padded, offsets, 4), *listed


def test_ragged_batches_cause_no_sync_forward_or_backward():
    values, value, offsets = randn(4, requires_grad=True), tensor(1.0, requires_grad=True), tensor([0, 2, 4])
    with no_sync():
        sum(result.sum() for result in ragged_step(values, offsets, value)).backward()
    assert (values.grad.tolist(), value.grad.item()) == ([4] * 4, 2)


def test_a_graph_of_ragged_batches_reads_new_offsets():
    values, value, offsets, graph = randn(4), tensor(1.0), tensor([0, 2, 4]), torch.cuda.CUDAGraph()
    ragged_step(values, offsets, value)
    with torch.cuda.graph(graph):
        results = ragged_step(values, offsets, value)
    values.copy_(tensor([1, 2, 3, 4])), value.fill_(9), offsets.copy_(tensor([0, 3, 3]))
    graph.replay()
    listed = [[1, 0, 0], [2, 3, 4]]
    assert [result.tolist() for result in results] == [[[1, 2, 3], [9, 9, 9]], [1, 2, 3, 0], listed, listed]


@pytest.mark.parametrize("pad", [(1, 1, 2, 2), (3000, 0, 0, 0)], ids=str)
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_backward_repeats_its_bits_with_the_same_kernels_in_deterministic_mode(mode, pad):
    x = randn(4, 16, 67, 130, requires_grad=True)
    result = fo.pad(x, pad, mode)
    grad, seen = torch.randn_like(result), []
    (expected,) = torch.autograd.grad(result, x, grad, retain_graph=True)
    for deterministic in (True, False):
        torch.use_deterministic_algorithms(deterministic)
        try:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                repeats = [torch.autograd.grad(result, x, grad, retain_graph=True)[0] for _ in range(20)]
                torch.cuda.synchronize()
        finally:
            torch.use_deterministic_algorithms(False)
        seen.append({event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA})
        assert all(torch.equal(repeat, expected) for repeat in repeats)
    assert "pad_backward_kernel" in seen[0]
    assert seen[0] == seen[1]


def test_a_warm_plan_is_one_kernel_and_no_copy_in_a_graph_too():
    caches, ids, graph = [randn(4, 5), randn(4, 9)], tensor([1]), torch.cuda.CUDAGraph()
    plan = fo.BlockPlan(caches)
    plan.run(ids)
    with torch.cuda.graph(graph):
        plan.run(ids)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        plan.run(ids)
        graph.replay()
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert on_gpu == ["fill_table_kernel"] * 2


@pytest.mark.allocator
def test_tables_stay_out_of_memory_pools():
    x, pool = randn(4, 5), torch.cuda.MemPool()
    plan = fo.BlockPlan([x])
    with torch.cuda.use_mem_pool(pool):
        plan.run([0])
        for _ in range(3):
            fo.fill_many_([x[1], x[2]])
    assert sum(segment["allocated_size"] for segment in pool.snapshot()) == 0
    assert x.any(1).tolist() == [False, False, False, True]


def test_indices_on_the_cpu_are_checked_for_a_gpu_tensor():
    x = torch.ones(2, 3, device="cuda")
    for call in (
        lambda: fo.zero_regions_(x, torch.tensor([[0, 7]])),
        lambda: torch.ops.fillops.fill_tails_(x, torch.tensor([0, -1])),
        lambda: fo.fill_blocks_([x.cpu(), x], torch.tensor([2])),
        lambda: fo.pad_packed(x, torch.tensor([0, 3]), 3),
        lambda: torch.ops.fillops.unpad(x, torch.tensor([0, 1, 7]), 6),
        lambda: fo.BlockPlan([x, x]).run(torch.tensor([-1])),
    ):
        with pytest.raises(IndexError, match="got"):
            call()
    with pytest.raises(ValueError, match="ids must be on the CPU or on cpu"):
        fo.fill_blocks_([x, x.cpu()], tensor([0]))
    assert x.all()
    on_cpu = torch.ones(2)
    fo.fill_blocks_([on_cpu, x], torch.tensor([1], dtype=torch.int32), 2)
    fo.BlockPlan([x, on_cpu], torch.tensor(3)).run([0])
    assert (x.tolist(), on_cpu.tolist()) == ([[3] * 3, [2] * 3], [3, 2])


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

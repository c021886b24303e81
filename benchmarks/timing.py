"""Clocks and ceilings. Times are medians in microseconds a call, unless a name says otherwise."""

import gc
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_ROUNDS = 7
_SLOW_US = 20_000  # A call that takes longer is timed once: some of torch's take seconds.
_CYCLES_PER_US = 2000  # No GPU's clock is much faster, so a sleep is at least as long as asked.


class Ceilings(NamedTuple):
    """Bytes a microsecond."""

    fill: float
    copy: float


def device_time(call: Callable[[], Any], calls: int = 10) -> float:
    """The GPU's time alone: the calls are queued while it sleeps, so it never waits for the host."""
    _wall_time(call, 1)
    if (once := _wall_time(call, 1)) > _SLOW_US:
        return once
    host_us, times = _host_time(call, calls), []
    for _ in range(_ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int((2 * host_us * calls + 500) * _CYCLES_PER_US))
        call()  # Leaves the cache as every later call finds it.
        start.record()
        for _ in range(calls):
            call()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return statistics.median(times)


def wall_times(contenders: dict[str, Callable[[], Any]], calls: int, rounds: int = _ROUNDS) -> dict[str, float]:
    """What a loop of calls takes, until the GPU is done. Contenders take turns, so a slow spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            if not times[name] or times[name][0] <= _SLOW_US:
                times[name].append(_wall_time(call, calls))
    return {name: statistics.median(found) for name, found in times.items()}


def seconds(call: Callable[[], Any]) -> float:
    """The wall time of one call, until the GPU is done."""
    return _wall_time(call, 1) / 1e6


def busy_seconds(call: Callable[[], Any]) -> float:
    """How long any kernel of one call runs. The rest of its wall time, the GPU waits for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(call)
    kernels = (event for event in profile.events() or () if event.device_type == torch.profiler.DeviceType.CUDA)
    busy = reached = 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in kernels):
        busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
    return busy / 1e6


def setup_time(call: Callable[[], Any]) -> float:
    """The wall time of one call, with Python's cycle collector off, whose pauses depend on all else in the process."""

    def once() -> None:
        call()
        torch.cuda.synchronize()

    return 1e6 * statistics.median(timeit.repeat(once, number=1, repeat=_ROUNDS))


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most memory that the call asks for at once, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def kept_bytes(call: Callable[[], Any]) -> int:
    """The memory that the first calls leave allocated: a table, which a list is given at its second use."""
    gc.collect()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.current"] - before


def measure_ceilings() -> Ceilings:
    """The rates of torch's fp32 fill and elementwise copy, on 1 GiB."""
    a, b = torch.randn(2**28, device="cuda"), torch.empty(2**28, device="cuda")
    return Ceilings(
        b.nbytes / device_time(lambda: b.fill_(1.5)), 2 * b.nbytes / device_time(lambda: torch.neg(a, out=b))
    )


def _wall_time(call: Callable[[], Any], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def _host_time(call: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()
    return elapsed * 1e6 / calls

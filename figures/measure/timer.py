"""Time and peak memory of one call."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

MOST_REPEATS = 100
# A call this slow is steady to well under a percent, so one timing is enough.
STEADY_MS = 100.0
# Past this, a call is too long to queue whole, and is timed only as it comes.
LONGEST_QUEUED_MS = 3.0
CYCLES_A_MS = 2e6
# A shared host runs at half speed for spells of about 100 ms. These rounds outlast most of those.
HOST_ROUNDS, HOST_ROUND_MS = 16, 12.0
BURSTS, CALLS_A_BURST = 7, 30


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(256 * 2**20 // 4, dtype=torch.int32, device="cuda")


def _gpu_times(call: Callable[[], object], repeats: int, head_start_ms: float = 0) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        if head_start_ms:
            torch.cuda._sleep(int(head_start_ms * CYCLES_A_MS))
        _larger_than_l2().zero_()  # Otherwise small inputs would be read from the cache.
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _cpu_times(call: Callable[[], object], repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def measure(
    call: Callable[[], object], device: str | torch.device, budget_ms: float = 30.0
) -> dict[str, float]:
    """The median `ms` of as many calls as fit the budget, and on a GPU their `peak_bytes`.

    An untimed call comes first, to compile. The peak counts all that a call allocates, results
    included, and nothing that was there before it, such as its inputs.

    `gpu_ms` is the kernels' time alone: the GPU is held back until the host has queued the whole
    call. Where the host is slower than that, the timing is repeated in rounds. Then `ms` is the
    median of the quietest round, and `median_ms` that of all of them.
    """
    on_gpu = torch.device(device).type == "cuda"
    timings = _gpu_times if on_gpu else _cpu_times
    call()
    if on_gpu:
        _larger_than_l2()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    times = timings(call, 1)
    memory = {"peak_bytes": torch.cuda.max_memory_allocated() - before} if on_gpu else {}
    if times[0] < max(STEADY_MS, budget_ms):
        times += timings(call, min(max(int(budget_ms / max(times[0], 1e-3)), 2), MOST_REPEATS))
    ms = statistics.median(times)
    if not on_gpu:
        return {"ms": ms}
    queued = _gpu_times(call, 7, 1.5 * ms + 0.5) if ms < LONGEST_QUEUED_MS else times
    gpu_ms = statistics.median(queued)
    for _ in range(HOST_ROUNDS):
        if ms < 1.03 * gpu_ms + 0.002:
            break
        more = _gpu_times(call, min(max(int(HOST_ROUND_MS / ms), 5), MOST_REPEATS))
        ms, times = min(ms, statistics.median(more)), times + more
    return {"ms": ms, "median_ms": statistics.median(times), "gpu_ms": gpu_ms, **memory}


def gpu_and_wall(call: Callable[[], object], device: str | torch.device) -> dict[str, float]:
    """For calls as short as their Python: the kernels' `gpu_ms`, and `ms` by the wall clock.

    `ms` is that of one call among many in a row, in the quietest of several bursts. Nothing is
    flushed between those, so the host cannot run ahead unseen, and small inputs stay in the cache.
    """
    call()
    on_gpu, bursts = torch.device(device).type == "cuda", []
    for _ in range(BURSTS if on_gpu else 1):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(CALLS_A_BURST):
            call()
        synchronize(device)
        bursts.append((time.perf_counter() - start) * 1e3 / CALLS_A_BURST)
    if not on_gpu:
        return {"ms": min(bursts)}
    queued = _gpu_times(call, 15, 2 * max(bursts) + 0.5)
    return {"ms": min(bursts), "gpu_ms": statistics.median(queued)}


def take_turns(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each call's median ms on a CPU, whose speed may drift by a third from one second to the next.

    A turn is an untimed call, which refills the caches and the allocator, and then a timed one.
    """
    times = [[_cpu_times(call, 2)[1] for call in calls] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def synchronize(device: str | torch.device) -> None:
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()

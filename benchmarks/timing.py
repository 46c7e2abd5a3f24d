"""Measures GPU time alone, by replaying CUDA graphs. The current stream must not be the default one."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch

MIN_CALLS = 16  # In one graph, to spread the cost of launching it.
REPLAYS = 5
HEAD_START = 2_000_000  # The GPU's cycles, about a millisecond.
REST, MAX_REST = 3, 0.5  # As a multiple of the time to be measured, and in seconds.


def microseconds(call: Callable[..., object], copies: list[list[torch.Tensor]], calls: int = MIN_CALLS) -> float:
    """The median time of a call, rotating through the copies of its operands."""
    for _ in range(2):  # Compiling and tuning cannot be captured.
        call(*copies[0])

    rounds = math.ceil(calls / len(copies))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(rounds):
            # Results live for a round, so that those which PyTorch allocates rotate too.
            results = [call(*operands) for operands in copies]
            results.clear()

    # A hot card lowers its clock, so it rests before and after each contender.
    torch.cuda.synchronize()
    start = time.perf_counter()
    graph.replay()
    torch.cuda.synchronize()
    rest = min(MAX_REST, REST * REPLAYS * (time.perf_counter() - start))
    time.sleep(rest)

    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    torch.cuda._sleep(HEAD_START)  # Or a short replay would end before the host had launched the next.
    for event in events:  # The replay before the first event is a warm-up.
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    time.sleep(rest)
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
    return 1000 * milliseconds / (rounds * len(copies))


def rough_microseconds(call: Callable[[], object]) -> float:
    """The GPU's time for one call, which is enough to choose among a few."""
    call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START)
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def kernel_microseconds(calls: list[Callable[[], object]]) -> dict[str, float]:
    """What each kernel adds to a call, on average. A kernel may start while the one before it still runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times, finished = defaultdict[str, float](float), 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):
        times[kernel.name] += (kernel.time_range.end - max(kernel.time_range.start, finished)) / len(calls)
        finished = kernel.time_range.end
    return dict(times)


def count_launches(call: Callable[..., object], operands: list[torch.Tensor]) -> int:
    from cuda.bindings import driver

    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call(*operands)
    _, _, count = driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))
    return count

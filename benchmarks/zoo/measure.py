"""Measures one job on one back end."""

import gc
import statistics
import time
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor

from benchmarks import records, workers
from benchmarks.steps import CUDA_GRAPH_PEERS, MODES, compiled, compiler_notes, entries, error, sample, timed
from benchmarks.workers import ALONE, Measurement
from benchmarks.zoo import jobs

WARM_UP = 4  # steps; by the last of them, "reduce-overhead" replays its CUDA graphs
# Steps and replays together must stay within the free slots of llama_decode's cache.
MIN_STEPS, MAX_STEPS, SECONDS = 10, 100, 0.4


class Step:
    """A job's step. In training it is both passes, and leaves new gradients in the parameters."""

    def __init__(self, build: Callable[[bool], jobs.Job], peer: str, device: str, small: bool) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self.job = build(small)
        self.model, self.peer, self.device = compiled(self.job.model, peer), peer, device
        self.parameters = list(self.job.model.parameters()) if self.job.training else []

    def __call__(self) -> Tensor:
        if self.peer in CUDA_GRAPH_PEERS:
            torch.compiler.cudagraph_mark_step_begin()
        for parameter in self.parameters:
            parameter.grad = None
        with torch.set_grad_enabled(self.job.training), torch.autocast(self.device, jobs.BF16, self.job.autocast):
            result = self.job.call(self.model)
        if self.job.training:
            result.backward()
        return result.detach()

    def samples(self, steps: int) -> dict[str, Tensor]:
        """Runs some steps, and samples the last one's results. Each key names the error that is computed from it."""
        for _ in range(steps - 1):
            self()
        found = {"error": sample(self())}
        gradients = [sample(parameter.grad) for parameter in self.parameters if parameter.grad is not None]
        return found | ({"gradient_error": torch.cat(gradients)} if gradients else {})


def measure(job: str, peer: str, device: str, small: bool, is_warm: bool = False) -> Measurement:
    yield from measured(getattr(jobs, job), peer, device, small, is_warm)


def measured(
    job: Callable[[bool], jobs.Job], peer: str, device: str, small: bool, is_warm: bool = False
) -> Generator[records.Record | str, None, Step]:
    """Returns the step, for further measurements. From warm caches, it measures only the first step and the errors."""
    yield {"machine": records.machine(device)}
    expected = Step(job, "eager", device, small).samples(WARM_UP)  # on a model of its own, as steps change state
    release_memory()
    step = Step(job, peer, device, small)
    release_memory()
    torch.manual_seed(1)  # Back ends draw dropout differently. With new draws, eager's own error shows that noise.
    if is_tuning := MODES.get(peer) == "max-autotune":  # which times kernels in the first step
        yield ALONE
    yield {"first_step_s": timed(step, device, workers.clock)[0]}
    actual = step.samples(WARM_UP - 1)
    yield {name: error(actual[name], expected[name]) for name in expected} | compiler_notes(peer)
    if is_warm:
        return step
    release_memory()

    if not is_tuning:
        yield ALONE
    yield {"step_us": microseconds(step, device)}
    if peer == "ours":
        yield {"before_us": statistics.median(microseconds_before(step, device) for _ in range(MIN_STEPS))}
    if device == "cuda" and peer not in CUDA_GRAPH_PEERS:  # whose memory is in the pools of its CUDA graphs
        yield {"peak_mb": peak_bytes(step) / 1e6, "reserved_mb": torch.cuda.memory_reserved() / 1e6}
        if peer != "eager":
            yield {"replay_us": microseconds(captured(step).replay, device)}
    return step


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def microseconds(call: Callable[[], Any], device: str) -> float:
    call()
    times = list[float]()
    while len(times) < MIN_STEPS or (len(times) < MAX_STEPS and sum(times) < SECONDS):
        times.append(timed(call, device)[0])
    return 1e6 * statistics.median(times)


def microseconds_before(step: Step, device: str) -> float:
    """From a step's start until the back end is first called: the caller's code, and Dynamo's guards."""
    entries.clear()
    start = timed(lambda: (time.perf_counter(), step())[0], device)[1]
    return 1e6 * (entries[0] - start)


def peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def captured(step: Any) -> torch.cuda.CUDAGraph:
    """The step in one CUDA graph, as a user would capture it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Another stream cannot reuse the default stream's blocks.
    with torch.cuda.stream(stream):
        for _ in range(2):
            step()
    for parameter in step.parameters:
        parameter.grad = None
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph

"""What the benchmarks of whole steps share: the back ends, the caller's time for a step, and its error."""

import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

SAMPLED = 2**16  # elements of a result that are compared
MODES = {
    "inductor": None,
    "graphs": "reduce-overhead",
    "tuned": "max-autotune",
    "ours": None,
    "ours_tuned": "max-autotune",
}
CUDA_GRAPH_PEERS = ("graphs", "tuned")
entries = deque[float](maxlen=64)  # the latest times at which Dynamo called a graph of ours


def compiled(model: nn.Module, peer: str, dynamic: bool | None = None) -> Any:
    if peer == "eager":
        return model
    settings = {"mode": MODES[peer], "dynamic": dynamic}
    if peer.startswith("ours"):
        import frontend.torch

        return torch.compile(model, backend=partial(_noting_entry, frontend.torch.backend), **settings)
    return torch.compile(model, **settings)


def _noting_entry(backend: Callable[..., Any], *graph: Any, **mode: str) -> Callable[..., Any]:
    compiled_graph = backend(*graph, **mode)

    def run(*arguments: Any) -> Any:
        entries.append(time.perf_counter())
        return compiled_graph(*arguments)

    return run


def compiler_notes(peer: str) -> dict[str, Any]:
    """The graphs that Dynamo has captured, those that AOTAutograd had cached, and what we have left to PyTorch."""
    from torch._dynamo.utils import counters

    notes = {"dynamo_graphs": counters["stats"]["unique_graphs"]}
    notes["cached_graphs"] = counters["aot_autograd"]["autograd_cache_hit"]
    return notes | ({"fallbacks": sys.modules["frontend.torch"].fallbacks()} if peer == "ours" else {})


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()


def timed(call: Callable[[], Any], device: str, clock: Callable[[], float] = time.perf_counter) -> tuple[float, Any]:
    """The seconds from a call on an idle device until the device is idle again, and the call's result."""
    synchronize(device)
    start = clock()
    result = call()
    synchronize(device)
    return clock() - start, result


def sample(x: Tensor) -> Tensor:
    """A copy of evenly spaced elements. The spacing is odd, so that it does not keep to a few columns."""
    return x.detach().flatten()[:: x.numel() // SAMPLED | 1].to("cpu", torch.float64, copy=True)


def error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()

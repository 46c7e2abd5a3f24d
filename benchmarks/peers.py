"""Compiles and times the libraries that we compare with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from benchmarks.problem import Problem, Workload
from benchmarks.records import print_failure
from benchmarks.timing import microseconds, rough_microseconds

Calls = list[Callable[..., object]]  # a peer's ways to run a workload; each takes all the operands
HOPELESS_FACTOR, HOPELESS_MARGIN = 1.3, 15.0  # a way whose single call is so far behind the best is not timed


def cudnn(row: Workload, problem: Problem) -> Calls:
    from benchmarks import cudnn_peer  # Late, so that a missing cuDNN costs only its column.

    if (row["op"], row["dtype"]) == ("matmul", "float32"):
        return []  # Its plans round to TF32, even those without the note of tensor cores.
    return cudnn_peer.first_plans(row, problem) if row["op"] in cudnn_peer.OPERATIONS else []


def eager(row: Workload, problem: Problem) -> Calls:
    return [lambda *operands: problem.pytorch(*operands[: problem.arity])]


def compiled(row: Workload, problem: Problem) -> Calls:
    if (row.get("epilogue") == [] and "pool" not in row) or row["family"] == "attention":
        return []  # It would make the same call as eager PyTorch.
    function = torch.compile(problem.pytorch, dynamic=False)
    function(*problem.operands[: problem.arity])
    return [lambda *operands: function(*operands[: problem.arity])]


PEERS = {"cuDNN": cudnn, "PyTorch": eager, "torch.compile": compiled}


def allow_tf32(allow: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allow


@contextmanager
def untuned() -> Iterator[None]:
    """Puts off PyTorch's tuning until the GPU is idle. Its cache of algorithms is keyed by `deterministic`."""
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    yield
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True


def prepared(row: Workload, problem: Problem) -> dict[str, Calls]:
    allow_tf32(row["dtype"] == "tfloat32")
    found = {}
    for name, prepare in PEERS.items():
        try:
            found[name] = prepare(row, problem)
        except Exception as error:
            print_failure(f"{row['name']} in {name}", error)
    return {name: calls for name, calls in found.items() if calls}


def timed(contenders: dict[str, Calls], problem: Problem) -> dict[str, float]:
    """The time of each peer's fastest way."""
    times = {}
    for name, calls in contenders.items():
        try:
            rough = {call: rough_microseconds(partial(call, *problem.operands)) for call in calls}
            limit = min(rough.values()) * HOPELESS_FACTOR + HOPELESS_MARGIN
            times[name] = min(microseconds(call, problem.copies) for call in calls if rough[call] <= limit)
        except Exception as error:
            print_failure(name, error)
    return times

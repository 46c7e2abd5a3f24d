"""Measures one row: every contender's passes are compiled and checked, and then timed with the GPU to themselves."""

import operator
import pkgutil
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks import records, timing
from benchmarks.attention_options import ours
from benchmarks.attention_options.problem import Call, Problem, Statement
from benchmarks.attention_options.rows import ROWS
from benchmarks.peers import allow_tf32
from benchmarks.problem import TYPES
from benchmarks.records import Record
from benchmarks.steps import timed
from benchmarks.workers import ALONE, Measurement

# Imported late, so that a missing library costs only its column.
PEERS = {"cudnn": "cudnn_peer:statements", "sdpa": "torch_peers:sdpa", "flex": "torch_peers:flex"}
CALLS = 4  # in a CUDA graph; these kernels are long
# A peer is checked only to show that it was given the same problem. With dropout it draws another mask.
PEER_TOLERANCE, OTHER_MASK_TOLERANCE = 0.05, 0.7


def measure(name: str, peers: list[str], plans: int, device: str, small: bool, earlier: Record) -> Measurement:
    yield earlier | {"machine": records.machine(device)}
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        timing.kernel_microseconds([lambda: torch.ones(1, device=device)])  # The profiler is slow to start.
    problem = Problem(ROWS[name].shrunk() if small else ROWS[name], device)
    contenders = [Contender(problem, peer) for peer in peers]
    yield from prepare(problem, contenders, plans)
    torch.cuda.empty_cache()

    yield ALONE
    for contender in contenders:
        for way in problem.row.passes:
            key, result = f"{way}/{contender.name}", contender.timed(way)
            yield {key: result}
            if contender.name == "ours" and device == "cuda" and "us" in result:
                yield {key: result | {"kernels": timing.kernel_microseconds(contender.calls[way][result["label"]] * 3)}}


def prepare(problem: Problem, contenders: list["Contender"], plans: int) -> Measurement:
    allow_tf32(False)
    expected = problem.expected(ours.kept_weights(problem) if problem.row.dropout else None)
    allow_tf32(problem.row.dtype == "tfloat32")
    for contender in contenders:
        torch.cuda.empty_cache()
        contender.prepare(expected, plans)
        yield {f"{way}/{contender.name}": {"refused": reason} for way, reason in contender.refusals.items()}


class Contender:
    def __init__(self, problem: Problem, name: str) -> None:
        self.name, self._problem = name, problem
        # For each pass, the calls of each statement that ran and was right: one for each copy of the arrays.
        self.calls = {way: dict[str, list[Call]]() for way in problem.row.passes}
        self.refusals = dict[str, str]()  # the first failure of each pass

    def prepare(self, expected: dict[str, list[Tensor]], plans: int) -> None:
        try:
            if self.name == "ours":
                statements = ours.statements(self._problem, plans)
            else:
                statements = pkgutil.resolve_name(f"{__package__}.{PEERS[self.name]}")(self._problem)
        except Exception as error:
            statements, self.refusals["forward"] = [], _reason(error)
        for statement in statements:
            self._try(statement, expected)

    def timed(self, way: str) -> Record:
        """The time of the fastest statement. A peer's statements may fail, but none of ours."""
        options, found = self.calls[way], {"refused": self.refusals[way]} if way in self.refusals else {}
        if not options or (found and self.name == "ours"):
            return found
        if self._problem.device == "cpu":
            label, (call,) = next(iter(options.items()))
            return {"us": 1e6 * timed(call, "cpu")[0], "label": label}
        try:
            tried = {label: timing.rough_microseconds(calls[0]) for label, calls in options.items()}
            label = min(tried, key=tried.get)
            time = timing.microseconds(operator.call, [[call] for call in options[label]], CALLS)
        except Exception as error:
            return {"refused": _reason(error)}
        return {"us": time, "label": label, "tried": tried}

    def _try(self, statement: Statement, expected: dict[str, list[Tensor]]) -> None:
        runs = [statement(arrays) for arrays in self._problem.copies]
        for way in self._problem.row.passes:
            try:
                labels, calls = zip(*map(next, runs), strict=True)
                self._check(calls[0](), expected[way])
                for call in calls[1:]:
                    call()
            except Exception as error:
                self.refusals.setdefault(way, _reason(error))
                return
            self.calls[way][labels[0]] = list(calls)

    def _check(self, results: Sequence[Tensor], expected: list[Tensor]) -> None:
        row = self._problem.row
        if self.name == "ours":
            tolerance, norms = TYPES[row.dtype][2], (2, torch.inf)
        else:
            tolerance, norms = OTHER_MASK_TOLERANCE if row.dropout else PEER_TOLERANCE, (2,)
        for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            for norm in norms:
                wrong, whole = (torch.linalg.vector_norm(x, norm).item() for x in (result.detach() - wanted, wanted))
                if not wrong <= tolerance * whole:
                    raise AssertionError(f"result {number} is off by {wrong / whole:.2g} of its {norm}-norm")


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"

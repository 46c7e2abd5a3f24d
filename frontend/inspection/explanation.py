"""What `frontend.torch.explain` returns: the graphs, kernels, times and fallbacks of a model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, Self

from frontend.ir.sizes import actual
from frontend.planner.backend import Backend
from frontend.planner.candidate import Pick
from frontend.planner.plan import Plan

from .text import duration, printable, table

MAX_LABEL = 72  # characters of a step's operations in the table


@dataclass(frozen=True)
class ExplainedStep:
    """Fused operations that one engine runs."""

    operations: str
    nodes: tuple[str, ...]
    dims: tuple[int, ...]  # of its main operation's result, or of what it reduces
    engine: str
    kernels: tuple[str, ...]  # their names; the CPU has none
    microseconds: float  # infinite if it cannot run on scratch buffers
    launches: int  # fewer than its kernels, if some of those join an earlier launch


@dataclass(frozen=True)
class ExplainedGraph:
    """Operators that we run as one plan."""

    device: str
    is_modelled: bool  # whether the times come from the cost model, for want of the device
    steps: tuple[ExplainedStep, ...]
    workspace_size: int
    plan: str = field(repr=False)  # the text that `Graph.explain` would give

    @classmethod
    def of(cls, backend: Backend[Any], plan: Plan) -> Self:
        times = _measured(backend, plan) if backend.can_run else [pick.candidate.microseconds for pick in plan.picks]
        steps = tuple(_step(backend, *each) for each in zip(plan.picks, times, plan.launches, strict=True))
        return cls(backend.name, not backend.can_run, steps, actual(plan.workspace_size), plan.explain(backend.name))


@dataclass(frozen=True)
class Fallback:
    """An operator that PyTorch runs."""

    count: int
    reason: str


@dataclass(frozen=True)
class ExplainedPass:
    """The inference, forward or backward pass of one of Dynamo's graphs."""

    number: int  # of Dynamo's graph, from 1
    kind: str
    calls: int
    graphs: tuple[ExplainedGraph, ...]
    fallbacks: Mapping[str, Fallback]

    @property
    def steps(self) -> list[ExplainedStep]:
        return [step for graph in self.graphs for step in graph.steps]

    @property
    def kernel_count(self) -> int:
        return sum(step.launches for step in self.steps)

    @property
    def microseconds(self) -> float:
        """The sum of the steps' times in one call. It leaves out fallbacks, and steps that were not timed."""
        return sum(step.microseconds for step in self.steps if isfinite(step.microseconds))


@dataclass(frozen=True, repr=False)
class Explanation:
    """It prints as a table for each pass, with equal steps in one row and the longest first."""

    passes: tuple[ExplainedPass, ...]
    graph_breaks: tuple[str, ...]  # Dynamo's reasons

    @property
    def graphs(self) -> list[ExplainedGraph]:
        return [graph for each in self.passes for graph in each.graphs]

    @property
    def kernel_count(self) -> int:
        return sum(each.calls * each.kernel_count for each in self.passes)

    @property
    def microseconds(self) -> float:
        return sum(each.calls * each.microseconds for each in self.passes)

    @property
    def fallbacks(self) -> dict[str, str]:
        """Each operator that PyTorch runs, with the reason."""
        return {name: fallback.reason for each in self.passes for name, fallback in each.fallbacks.items()}

    def plans(self) -> str:
        """Every step in the order in which it runs, with its kernels' launch shapes and the engines that declined."""
        return "\n\n".join(f"{_title(each)}\n{graph.plan}" for each in self.passes for graph in each.graphs)

    def __repr__(self) -> str:
        devices = dict.fromkeys(f"{g.device} ({'modelled' if g.is_modelled else 'measured'})" for g in self.graphs)
        counts = _counts(len(self.graphs), self.kernel_count, self.microseconds)
        heading = f"{counts}{' on ' * bool(devices)}{', '.join(devices)}; {len(self.fallbacks)} operator(s) fall back"
        breaks = [f"Graph break: {printable(reason)}" for reason in self.graph_breaks]
        return "\n".join([heading, *breaks, *(line for each in self.passes for line in _lines(each))])


def _measured(backend: Backend[Any], plan: Plan) -> list[float]:
    """Equal layers share a candidate, and are timed once."""
    distinct = {pick.candidate: pick for pick in plan.picks}
    times = dict(zip(distinct, backend.time([backend.plan([pick]) for pick in distinct.values()]), strict=True))
    return [times[pick.candidate] for pick in plan.picks]


def _step(backend: Backend[Any], pick: Pick, microseconds: float, launches: int) -> ExplainedStep:
    group, kernels = pick.group, tuple(backend.plan([pick]).launched)
    dims = tuple(map(actual, group.anchor.outputs[0].dims if group.anchor else group.dims))
    return ExplainedStep(group.label, pick.names, dims, pick.candidate.name, kernels, microseconds, launches)


def _title(each: ExplainedPass) -> str:
    return f"Dynamo graph {each.number}, {each.kind}" + f", in each of {each.calls} calls" * (each.calls > 1)


def _counts(graphs: int, kernels: int, microseconds: float) -> str:
    return f"{graphs} graph(s), {f'{kernels:,} kernel(s), ' if kernels else ''}{duration(microseconds)}"


def _lines(each: ExplainedPass) -> Iterator[str]:
    yield f"\n{_title(each)}: {_counts(len(each.graphs), each.kernel_count, each.microseconds)}"
    launches = defaultdict(list)  # of each of the equal steps
    for step in each.steps:
        launches[step.microseconds, step.dims, step.operations, step.engine].append(step.launches)
    rows = [["Time", "Steps", "Each", "Kernels", "Dims", "Operations", "Engine"]]
    for (time, dims, label, engine), counts in sorted(launches.items(), key=lambda row: -row[0][0] * len(row[1])):
        label = label if len(label) <= MAX_LABEL else f"{label[: MAX_LABEL - 3]}..."
        numbers = duration(len(counts) * time), str(len(counts)), duration(time), str(sum(counts) or "")
        rows.append([*numbers, str(list(dims)), label, engine])
    if launches:
        yield table(rows, right_aligned=range(4))
    for name, fallback in each.fallbacks.items():
        yield f"PyTorch runs {fallback.count} x {name}: {printable(fallback.reason)}"

"""Splits an FX graph into alternating runs of supported and unsupported operators.

PyTorch's CapabilityBasedPartitioner does not serve. Its time is at least quadratic in the nodes (3 s for a chain of
2,000, where `_runs` takes 4 ms), and it puts a view in one partition, which returns a copy where an alias is expected.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import getitem

import torch
from torch import fx

from .assembly import Assembly
from .bundles import PART
from .classification import reason_of
from .pieces import pieces_of
from .planning import Planner
from .running import Run
from .simplifying import simplify
from .support import device_of, is_mutation

_fallbacks: dict[str, str] = {}


def fallbacks() -> dict[str, str]:
    """Each operator that this process has left to PyTorch, with the latest reason."""
    return dict(_fallbacks)


def report(reasons: Mapping[str, str]) -> None:
    _fallbacks.update(reasons)


class Partition:
    """Its `graph` takes a dict for `Run`, the named sizes and the original arguments. Each of our runs is a call."""

    def __init__(self, graph: fx.Graph, planner: Planner) -> None:
        simplify(graph)
        self.runs, self.fallbacks = list[Run](), dict[str, str]()
        supported, inlined = planner.classified(graph, self.fallbacks)
        runs, views = list[list[fx.Node]](), {*inlined, *graph.find_nodes(op="call_function", target=PART)}
        for run in _runs(graph, supported, inlined):
            runs += pieces_of(run, views) if run[0] in supported else [run]
        shared, assembly = _read_by_other_runs(graph, runs, inlined), Assembly(graph, inlined, planner.names)
        for run in runs:
            if run[0] in supported:
                outputs = [node for node in run if node in shared]
                try:
                    planned = planner.planned(run, outputs, inlined)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # PyTorch can run whatever we fail to plan
                    self.fallbacks |= dict.fromkeys(_operators(run), reason_of(error))
                else:
                    self.runs.append(assembly.add_run(planned, outputs))
                    continue
            for node in run:
                assembly.add_for_pytorch(node)
        self.graph = assembly.finished()


def _operators(nodes: Iterable[fx.Node]) -> set[str]:
    return {str(node.target) for node in nodes if node.target is not getitem}


def _runs(graph: fx.Graph, supported: Collection[fx.Node], inlined: Collection[fx.Node]) -> list[list[fx.Node]]:
    """Even stages are PyTorch's and odd ones ours. A node joins its side's latest stage, unless an input is later."""
    stages, latest, runs = dict[fx.Node, int](), [0, 1], defaultdict[tuple[int, str], list[fx.Node]](list)
    first = last = 0  # the stages of the latest mutation, and of the latest node
    for node in graph.nodes:
        stage = max([first, *map(stages.__getitem__, node.all_input_nodes)])
        if is_mutation(node) or node.op == "output":  # it follows every reader of the old values
            stage = last
        if node not in inlined:
            side = node in supported
            if node.target is not getitem or not side:  # the results of one of our operators stay with it
                stage = latest[side] = max(latest[side], stage + (stage - side) % 2)
            runs[stage, str(device_of(node)) if side else ""].append(node)
        stages[node], last = stage, max(last, stage)
        first = stage if is_mutation(node) else first
    return [runs[key] for key in sorted(runs)]


def _read_by_other_runs(
    graph: fx.Graph, runs: Sequence[Sequence[fx.Node]], inlined: Collection[fx.Node]
) -> set[fx.Node]:
    numbers = {node: number for number, run in enumerate(runs) for node in run}
    readers: dict[fx.Node, set[int]] = {}  # the runs that read a node, directly or through views
    for node in reversed(graph.nodes):
        readers[node] = set().union(*(readers[user] if user in inlined else {numbers[user]} for user in node.users))
    return {node for node, number in numbers.items() if readers[node] - {number}}

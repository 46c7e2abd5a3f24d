"""Plans and runs a graph node by node."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import inf
from time import perf_counter

import numpy as np

from frontend.errors import GraphNotSupportedError
from frontend.ir import Node, Role, Value, memory
from frontend.ir.dtypes import Array
from frontend.ir.group import Group
from frontend.ops import ragged
from frontend.ops.custom import Custom
from frontend.ops.evaluate import evaluate
from frontend.passes.fold_constants import fold_constants
from frontend.passes.prune import prune
from frontend.planner.backend import Backend
from frontend.planner.candidate import Pick
from frontend.planner.plan import Plan
from frontend.runtime.executable import NO_CAPACITIES, NO_SIZES, Capacities, Executable, Launch, NamedSizes


@dataclass(frozen=True)
class CpuPlan(Plan, Executable):
    @property
    def nodes(self) -> list[Node]:
        return [node for pick in self.picks for node in pick.steps]

    @property
    def workspace_size(self) -> int:
        return 0  # NumPy allocates for itself

    def may_share(self, source: Value, output: Value) -> bool:
        return True  # outputs are written last

    def prepare(
        self,
        addresses: Mapping[Value, int],
        workspace: int,
        stream: int,
        capacities: Capacities = NO_CAPACITIES,
        sizes: NamedSizes = NO_SIZES,
    ) -> Launch:
        return partial(self.run, addresses, capacities)

    def run(self, addresses: Mapping[Value, int], capacities: Capacities = NO_CAPACITIES) -> None:
        nodes = self.nodes
        last_reader = {value: node for node in nodes for value in node.inputs}
        arrays = {value: memory.view(value, address) for value, address in addresses.items()}
        offsets = {v: np.array(arrays.get(o, o.data)) for v in addresses if (o := v.ragged_offset)}
        for value, numbers in offsets.items():
            ragged.check_offsets(value, numbers, capacities.get(value))
        arrays |= {v: ragged.read(v, addresses[v], offsets[v]) for v in offsets if v.role is Role.INPUT}
        results: dict[Value, Array] = {}
        for node in nodes:
            inputs = [arrays[value] if value.data is None else value.data for value in node.inputs]
            arrays.update(zip(node.outputs, evaluate(node, inputs), strict=True))
            # Copied, as a result can be a view of an input that another output overwrites.
            with memory.room_for(node.outputs[0], None):
                results |= {v: arrays[v].copy() for v in node.outputs if v.role is Role.OUTPUT and not v.is_empty}
            for value in node.inputs:
                if last_reader[value] is node:
                    arrays.pop(value, None)
        for value, result in results.items():
            if value in offsets:
                ragged.write(value, addresses[value], offsets[value], result)
            else:
                memory.view(value, addresses[value])[...] = result


@dataclass(frozen=True)
class CpuBackend(Backend[CpuPlan]):
    name: str = "cpu"
    target: None = None
    platform = "cpu"

    @property
    def model(self) -> str:
        return f"cpu {platform.machine()}"

    def groups(self, nodes: Sequence[Node]) -> list[Group]:
        """One group for each node that the user declared. Constant weights that are still quantized are expanded."""
        return [
            _group(list(parts)) for _, parts in groupby(prune(fold_constants(nodes)), lambda node: node.origin or node)
        ]

    def plan(self, picks: Sequence[Pick]) -> CpuPlan:
        return CpuPlan(tuple(picks))

    def build(self, plans: Sequence[CpuPlan]) -> list[Executable]:
        return list(plans)

    def time(self, plans: Sequence[CpuPlan]) -> list[float]:
        return [_microseconds(plan) for plan in plans]


def _group(nodes: list[Node]) -> Group:
    first, *others = nodes
    if isinstance(first.op, Custom) and not first.op.reference:
        raise GraphNotSupportedError(f"custom_kernel {first.name!r} needs a GPU, or a NumPy twin; call set_reference")
    made = {value for node in nodes for value in node.outputs}
    return Group(first, tuple(others), tuple(value for value in (first.origin or first).outputs if value in made))


def _microseconds(plan: CpuPlan) -> float:
    bound = {value for pick in plan.picks for node in pick.group.nodes for value in (*node.inputs, *node.outputs)}
    try:
        arrays = {value: memory.allocate(value) for value in bound}
        for array in arrays.values():
            array[...] = 1
        times: list[float] = []
        while len(times) < 3 and sum(times) < 1:
            start = perf_counter()
            plan.run({value: array.ctypes.data for value, array in arrays.items()})
            times.append(perf_counter() - start)
    except MemoryError:
        return inf
    return min(times) * 1e6

"""Plans and runs a graph node by node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .. import memory
from ..backend import Backend, Executable, Plan
from ..enums import HeurMode_t
from ..ir import Node, Role, Value
from .evaluate import evaluate


@dataclass(frozen=True)
class CpuPlan(Plan):
    nodes: tuple[Node, ...]

    def describe(self) -> list[str]:
        return [f"{node.op.label} -> {', '.join(repr(v.name) for v in node.outputs)}  [numpy]" for node in self.nodes]

    def may_share(self, source: Value, output: Value) -> bool:
        return True  # outputs are written last

    def __call__(self, addresses: Mapping[Value, int], workspace: int, stream: int) -> None:
        last_reader = {value: node for node in self.nodes for value in node.inputs}
        arrays = {value: memory.view(value, address) for value, address in addresses.items()}
        results = {}
        for node in self.nodes:
            inputs = [arrays[value] if value.data is None else value.data for value in node.inputs]
            arrays.update(zip(node.outputs, evaluate(node, inputs), strict=True))
            # Copied, as a result can be a view of an input that another output overwrites.
            results |= {value: arrays[value].copy() for value in node.outputs if value.role is Role.OUTPUT}
            for value in node.inputs:
                if last_reader[value] is node:
                    arrays.pop(value, None)
        for value, result in results.items():
            memory.view(value, addresses[value])[...] = result


@dataclass(frozen=True)
class CpuBackend(Backend[CpuPlan]):
    name: str = "cpu"

    def plans(self, nodes: Sequence[Node], modes: Sequence[HeurMode_t]) -> list[CpuPlan]:
        return [CpuPlan("numpy", 0, tuple(nodes))]

    def build(self, plans: Sequence[CpuPlan]) -> list[Executable]:
        return list(plans)

"""Translates and plans the runs of one graph, for one size class."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import fx

from frontend.api.handle import create_handle
from frontend.planner.backend import Backend
from frontend.planner.compilation import BEST, Compilation
from frontend.planner.dynamic import plan_traced
from frontend.runtime.capture import Captured

from .classification import classified
from .settings import Settings
from .symbols import TensorMeta
from .translation import Port, Translation

handle_for = cache(create_handle)
Binding = tuple[int | None, TensorMeta]  # a tensor's uid in the plan, if it has one, and its layout in PyTorch


class Interface(NamedTuple):
    """How a run's plan meets PyTorch's tensors."""

    device: torch.device
    inputs: dict[str, Binding]  # by the name of the FX node
    outputs: list[Binding]
    updates: list[tuple[int | None, int]]  # the uid of a result that overwrites an input, and that input's position
    checks: list[tuple[Binding, str]]  # a boolean that the plan computes, and the error to report if it is false


class PlannedRun(NamedTuple):
    interface: Interface
    compilation: Compilation


@dataclass
class Planner:
    """Does all that is slow in making a `Partition`."""

    names: Sequence[str]  # of the named sizes
    settings: Settings
    captured: Captured
    will_build: ClassVar[bool] = True

    def classified(self, graph: fx.Graph, reasons: dict[str, str]) -> tuple[set[fx.Node], set[fx.Node]]:
        return classified(graph, self.settings, reasons)

    def planned(self, run: Sequence[fx.Node], outputs: Sequence[fx.Node], inlined: Collection[fx.Node]) -> PlannedRun:
        translation = Translation(run, outputs, inlined, self.settings)
        declaration, backend = translation.graph.declaration, self.backend_for(translation.device)
        preference = None if self.settings.autotune else BEST
        compilation = plan_traced(
            declaration, backend, self.captured, preference=preference, compiles_ahead=self.will_build
        )
        return PlannedRun(_interface(translation), compilation)

    def backend_for(self, device: torch.device) -> Backend[Any]:
        return handle_for(str(device)).backend


def _interface(translation: Translation) -> Interface:
    """Planning has given the tensors their uids."""

    def binding(port: Port) -> Binding:
        return None if port[0] is None else port[0].uid, port[1]

    return Interface(
        translation.device,
        {node.name: binding(port) for node, port in translation.inputs.items()},
        list(map(binding, translation.outputs)),
        [(tensor.uid, position) for tensor, position in translation.updates],
        [(binding(port), message) for port, message in translation.checks],
    )

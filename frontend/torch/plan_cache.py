"""Keeps what a `Planner` found for a graph in the disk cache, so that a later process translates and plans nothing."""

import io
import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from torch import fx
from torch._ops import OperatorBase

from frontend.errors import MISFITS, FrontendError
from frontend.files import cached_plan
from frontend.ir.size_text import parse
from frontend.ir.sizes import Size, actual, typical
from frontend.ir.variables import Bounds
from frontend.log import logger
from frontend.planner.autotune import record_names
from frontend.planner.engines import ENGINES
from frontend.runtime import disk_cache
from frontend.runtime.capture import Captured

from .graph_key import software
from .planning import Interface, PlannedRun, Planner
from .settings import Settings
from .symbols import has_meta, meta_of


@dataclass
class _Entry:
    """Nodes are given by name, and a run by its first node."""

    supported: set[str]
    inlined: set[str]
    reasons: dict[str, str]
    runs: dict[str, tuple[Interface, cached_plan.CachedPlan]] = field(default_factory=dict)
    guards: list[int] = field(default_factory=list)
    tuning: dict[str, bytes] = field(default_factory=dict)  # the records from which autotuning chose


class CachingPlanner(Planner):
    """Only plans for GPUs are kept, as the CPU's are NumPy's view of the graph itself."""

    def __init__(self, sizes: Mapping[str, int], settings: Settings, captured: Captured, is_on: bool) -> None:
        super().__init__(list(sizes), settings, captured)
        self._sizes, self._name, self._fresh = sizes, "", dict[str, PlannedRun]()
        self._entry, self._is_on = _Entry(set(), set(), {}), is_on

    def classified(self, graph: fx.Graph, reasons: dict[str, str]) -> tuple[set[fx.Node], set[fx.Node]]:
        self._name = self._name_for(graph) if self._is_on else ""
        if entry := next(self._entries(), None):
            logger.info("loaded %d plan(s) from %s", len(entry.runs), disk_cache.folder() / self._name)
        else:
            supported, inlined = super().classified(graph, reasons)
            entry = _Entry({node.name for node in supported}, {node.name for node in inlined}, dict(reasons))
        self._entry, nodes = entry, {node.name: node for node in graph.nodes}
        reasons |= entry.reasons
        return {nodes[name] for name in entry.supported}, {nodes[name] for name in entry.inlined}

    def planned(self, run: Sequence[fx.Node], outputs: Sequence[fx.Node], inlined: Collection[fx.Node]) -> PlannedRun:
        if saved := self._entry.runs.get(run[0].name):
            interface, plan = saved
            backend = self.backend_for(interface.device)
            with suppress(*MISFITS):
                return PlannedRun(interface, cached_plan.load(plan, backend, self._sizes, self.captured))
        planned = super().planned(run, outputs, inlined)
        if planned.compilation.backend.platform == "gpu":
            self._fresh[run[0].name] = planned
        return planned

    def save(self, guards: Iterable[int]) -> None:
        """Call it once the plans are built, with all the guards that planning recorded."""
        entry = self._entry
        if entry.runs or not (self._fresh and self._name):
            return
        entry.guards = list(guards)
        for name, (interface, compilation) in self._fresh.items():
            with suppress(*MISFITS):  # a plan that no record can hold is made anew in each process
                entry.runs[name] = interface, cached_plan.dump(compilation)
            if self.settings.autotune:
                entry.tuning |= {record: disk_cache.read(record) for record in record_names(compilation.choices)}
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = lambda given: repr(given) if isinstance(given, Size) else None  # type: ignore
        pickler.dump(entry)
        disk_cache.add_version(self._name, file.getvalue())

    def _entries(self) -> Iterator[_Entry]:
        """Those that serve the actual sizes. Before it gives one, it records that one's guards."""
        for content in disk_cache.versions(self._name) if self._name else ():
            unpickler = pickle.Unpickler(io.BytesIO(content))
            unpickler.persistent_load = cache(partial(parse, variables=self._sizes))  # type: ignore
            try:
                entry: _Entry = unpickler.load()
            except MISFITS:  # such as a size whose text is too long to parse
                return
            is_current = all(disk_cache.read(name) == record for name, record in entry.tuning.items())
            if is_current and all(actual(g) >= 0 for g in entry.guards) and all(g >= 0 for g in entry.guards):
                yield entry

    def _name_for(self, graph: fx.Graph) -> str:
        """The entry's name covers all that planning reads. It is empty if nothing is to be kept."""
        hardware = []
        for device in dict.fromkeys(meta_of(node).device for node in graph.nodes if has_meta(node)):
            with suppress(FrontendError):  # a device that is not ours
                if (backend := self.backend_for(device)).platform == "gpu":
                    hardware.append((device, backend.target, self.settings.autotune and backend.model))
        if not hardware:
            return ""
        sizes = [(each, typical(each), _bounds(each)) for each in self._sizes.values()]
        context = repr((hardware, self.settings, sizes, [engine.name for engine in ENGINES]))
        return f"plans/{disk_cache.digest(software(), context, *map(_text, graph.nodes))}.pickle"


def _bounds(size: int) -> list[Bounds]:
    return [variable.bounds for variable in size.variables] if isinstance(size, Size) else []


def _text(node: fx.Node) -> str:
    target: Any = node.target
    name = str(target) if isinstance(target, str | OperatorBase) else getattr(target, "__name__", target)
    return repr((node.name, node.op, name, node.args, node.kwargs, node.meta))

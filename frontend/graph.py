"""The graph, and the stages that take it from its declaration to execution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from threading import RLock
from typing import Any, Self, TypeVar

from .backend import Plan
from .binding import Pack, Signature
from .builder import Builder
from .declaration import expect
from .enums import BuildPlanPolicy_t, HeurMode_t, NumericalNote_t
from .errors import FrontendError, error_code_t
from .execution import Runner
from .handle import Handle, create_handle
from .ir import Node
from .lowering import Lowered, check_complete, lower
from .planning.choices import Choices, EngineInfo, Selection, engines_named
from .planning.decompose import decompose
from .planning.fold import fold_constants
from .planning.prune import prune
from .planning.scoring import absorb_scoring

T = TypeVar("T")


@dataclass(frozen=True)
class _OperationGraph:
    handle: Handle
    nodes: list[Node]
    signature: Signature


@dataclass
class _Progress:
    """What the stages have made of one revision of the declaration."""

    revision: int
    lowered: Lowered | None = None
    operations: _OperationGraph | None = None
    choices: Choices | None = None
    plans: list[Plan] = field(default_factory=list)
    runners: dict[int, Runner] = field(default_factory=dict)
    chosen: int = 0


class Graph(Builder):
    """Declare tensors and operations, then `run`; or go through the stages, and `execute`.

    A stage first runs any earlier one that is missing. Once its plans are built, a graph cannot change.
    """

    def __init__(self) -> None:
        super().__init__()
        self._latest = _Progress(self._declared.revision)
        self._selection = Selection()
        self._building = RLock()

    # Stages

    def validate(self) -> Self:
        """Infers every shape, type and stride, and checks them."""
        self._lowered()
        return self

    def build_operation_graph(self, handle: Handle | None = None) -> Self:
        """Fixes the device, assigns uids, drops unused nodes and folds constants."""
        self._operation_graph(handle)
        return self

    def create_plans(self, modes: Sequence[HeurMode_t] = (HeurMode_t.A,)) -> Self:
        """Fuses the nodes into kernels, and lists candidate plans, the best first."""
        if not _listed(modes, HeurMode_t, "create_plans"):
            raise FrontendError("create_plans takes a list of one or more HeurMode_t")
        self._select(modes=tuple(modes))._plans()
        return self

    create_execution_plans = create_plans

    def check_support(self) -> Self:
        """Checks that the device can hold and compile the best plan."""
        self._operation_graph().handle._backend.check_support(self._plans()[0])
        return self

    def build_plans(self, policy: BuildPlanPolicy_t = BuildPlanPolicy_t.HEURISTICS_CHOICE) -> Self:
        """Compiles and loads the best plan, or all of them."""
        expect(policy, BuildPlanPolicy_t, "build_plans")
        self._build(range(len(self._plans())) if policy is BuildPlanPolicy_t.ALL else [self._progress.chosen])
        return self

    def build(self, handle: Handle | None = None, modes: Sequence[HeurMode_t] | None = None) -> Self:
        """Runs every stage that is missing."""
        with self._building:
            self.build_operation_graph(handle)
            return (self if modes is None else self.create_plans(modes)).build_plans()

    def autotune(self, handle: Handle | None = None) -> Self:
        """Builds the plan of the kernels that were timed fastest on this device, and makes it the plan that runs."""
        from .planning.autotune import autotune

        with self._building:
            self._operation_graph(handle).handle._backend.check_runnable()
            plans, fastest = self._plans(), autotune(self._choices())
            if fastest not in plans:
                plans.append(fastest)
            return self.build_plan_at_index(plans.index(fastest))

    def get_workspace_size(self) -> int:
        """The bytes of scratch memory that `execute` needs."""
        return self.get_workspace_size_plan_at_index(self._progress.chosen)

    def explain(self) -> str:
        """Describes the plan: each step, what is fused into it, and the engine that runs it."""
        plan = self._chosen_plan()
        device = self._operation_graph().handle.device
        heading = f"Plan on {device}: {plan.length}, workspace of {plan.workspace_size:,} bytes"
        return "\n".join([heading, *(f"{number:4}. {step}" for number, step in enumerate(plan.describe(), 1))])

    def execute(self, variant_pack: Pack, workspace: Any = None, handle: Handle | None = None) -> Self:
        """Runs the plan on arrays or addresses, keyed by tensor, uid or name. It does not wait for the GPU."""
        return self.execute_plan_at_index(variant_pack, workspace, self._progress.chosen, handle)

    def run(self, inputs: Pack, handle: Handle | None = None) -> dict[Any, Any]:
        """Builds if need be, allocates the outputs, and returns them keyed by tensor and by name."""
        progress = self.build(handle)._progress
        return progress.runners[progress.chosen].run(inputs, self._stream(handle))

    # Plans by index

    def get_execution_plan_count(self) -> int:
        return len(self._plans())

    def get_plan_name_at_index(self, index: int) -> str:
        return self._plan_at(index).name

    def get_workspace_size_plan_at_index(self, index: int) -> int:
        return self._plan_at(index).workspace_size

    def get_numeric_notes_for_plan_at_index(self, index: int) -> list[NumericalNote_t]:
        return self._plan_at(index).notes

    def build_plan_at_index(self, index: int) -> Self:
        """Compiles one candidate, and makes it the plan that runs."""
        self._plan_at(index)
        self._build([index])
        self._progress.chosen = index
        return self

    def execute_plan_at_index(
        self, variant_pack: Pack, workspace: Any, index: int, handle: Handle | None = None
    ) -> Self:
        runners = self._progress.runners
        if index not in runners:
            remedy = f"call build_plan_at_index({index!r})" if runners else "call build() before execute, or use run"
            message = f"{f'plan {index!r}' if runners else 'the graph'} is not built; {remedy}"
            raise FrontendError(message, error_code_t.GRAPH_EXECUTION_FAILED)
        runners[index].execute(variant_pack, workspace, self._stream(handle))
        return self

    # Engines, for convolutions, matmuls and attention

    def get_engines(self) -> list[EngineInfo]:
        """Every engine, with what it needs for this graph, or why it declined."""
        return self._choices().engines()

    def select_engines(self, names: Sequence[str]) -> Self:
        return self._select(engines=engines_named(_listed(names, str, "select_engines")))

    def deselect_engines(self, names: Sequence[str]) -> Self:
        more = engines_named(_listed(names, str, "deselect_engines"))
        return self._select(without_engines=self._selection.without_engines | more)

    def select_numeric_notes(self, notes: Sequence[NumericalNote_t]) -> Self:
        more = _listed(notes, NumericalNote_t, "select_numeric_notes")
        return self._select(notes=self._selection.notes.union(more))

    def deselect_numeric_notes(self, notes: Sequence[NumericalNote_t]) -> Self:
        more = _listed(notes, NumericalNote_t, "deselect_numeric_notes")
        return self._select(without_notes=self._selection.without_notes.union(more))

    def deselect_workspace_greater_than(self, size: int) -> Self:
        if not isinstance(size, Integral) or size < 0:
            raise FrontendError(f"a workspace limit is a number of bytes, not {size!r}")
        return self._select(workspace_limit=int(size))

    @property
    def _progress(self) -> _Progress:
        if self._latest.revision != self._declared.revision:
            self._latest = _Progress(self._declared.revision)
        return self._latest

    def _select(self, **changes: Any) -> Self:
        selection, progress = replace(self._selection, **changes), self._progress
        if selection != self._selection:
            if progress.runners:
                raise FrontendError("the graph is built with other modes, engines or limits; declare a new Graph")
            self._selection, progress.choices, progress.plans = selection, None, []
        return self

    def _lowered(self) -> Lowered:
        if self._progress.lowered is None:
            lowered = lower(self._declared)
            check_complete(lowered)
            self._progress.lowered = lowered
        return self._progress.lowered

    def _operation_graph(self, handle: Handle | None = None) -> _OperationGraph:
        if handle is not None:
            expect(handle, Handle, "handle")
        graph = self._progress.operations
        if graph and (handle is None or handle._backend == graph.handle._backend):
            return graph
        if graph and handle and self._progress.runners:
            message = f"the graph is built for {graph.handle.device}, not {handle.device}; declare one for each device"
            raise FrontendError(message, error_code_t.HANDLE_ERROR)
        lowered = self._lowered()
        self._declared.assign_uids()
        nodes = prune(fold_constants(absorb_scoring(decompose(lowered.nodes))))
        graph = _OperationGraph(handle or create_handle(), nodes, Signature(lowered.values, nodes))
        self._latest = _Progress(self._declared.revision, lowered, graph)
        return graph

    def _choices(self) -> Choices:
        graph, progress = self._operation_graph(), self._progress
        backend = graph.handle._backend
        progress.choices = progress.choices or Choices(backend, backend.groups(graph.nodes), self._selection)
        return progress.choices

    def _plans(self) -> list[Plan]:
        choices, progress = self._choices(), self._progress
        progress.plans = progress.plans or choices.plans()
        return progress.plans

    def _plan_at(self, index: int) -> Plan:
        plans = self._plans()
        if not isinstance(index, int) or not 0 <= index < len(plans):
            raise FrontendError(f"there is no plan {index!r}; the graph has {len(plans)}, numbered from 0")
        return plans[index]

    def _chosen_plan(self) -> Plan:
        return self._plan_at(self._progress.chosen)

    def _build(self, indices: Sequence[int]) -> None:
        plans, graph, runners = self._plans(), self._operation_graph(), self._progress.runners
        backend, missing = graph.handle._backend, [index for index in indices if index not in runners]
        if not missing:
            return
        for index in missing:
            backend.check_support(plans[index])
        for index, executable in zip(missing, backend.build([plans[index] for index in missing]), strict=True):
            runners[index] = Runner(backend, graph.signature, plans[index], executable)
        self._declared.is_frozen = True

    def _microseconds(self) -> float:
        """The time of the plan that runs, on scratch buffers; infinite if those do not fit."""
        return self._operation_graph().handle._backend.time([self._chosen_plan()])[0]

    def _stream(self, handle: Handle | None) -> int | None:
        own = self._operation_graph(handle).handle
        return (handle or own).get_stream()


def _listed(items: Sequence[T], kind: type[T], method: str) -> Sequence[T]:
    if isinstance(items, str) or not isinstance(items, Sequence) or not all(isinstance(item, kind) for item in items):
        raise FrontendError(f"{method} takes a list of {kind.__name__}, not {items!r}")
    return items

"""A declared graph on one back end: its operation graph, its candidates and its plans."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from frontend.declaration.declaration import Declaration
from frontend.declaration.reshaping import Override
from frontend.errors import FrontendError, error_code_t
from frontend.ir import Node
from frontend.log import logger
from frontend.passes.pipeline import operation_nodes
from frontend.runtime.arrays import examine
from frontend.runtime.binding import Pack, Signature, is_address, size_of
from frontend.runtime.capture import Captured
from frontend.runtime.execution import Runner

from .backend import Backend
from .choices import Choices, Combination
from .plan import Plan
from .selection import Selection
from .written_attention import with_fused_attention

Preference = tuple[str, int]  # an engine, or "" for any, and a rank among its candidates
BEST: Preference = ("", 0)


@dataclass(eq=False)
class Compilation:
    """One revision of a declaration, planned for one back end. Building a plan freezes the declaration."""

    declaration: Declaration
    backend: Backend[Any]
    nodes: list[Node]  # the operation graph
    signature: Signature
    selection: Selection = Selection()
    # A cache of compilations gives them all one, before they build.
    captured: Captured = field(default_factory=Captured)
    compiles_ahead: bool = False  # whether the best plan is known to be built next

    def __post_init__(self) -> None:
        self.revision = self.declaration.revision
        self.chosen = 0  # the index of the plan that runs
        self.plans: dict[int, Plan] = {}  # the generated plans, by index
        self.runners: dict[int, Runner] = {}  # the built plans, by index

    @classmethod
    def of(cls, declaration: Declaration, backend: Backend[Any], selection: Selection) -> Self:
        """Lowers the declaration, and runs the passes that every back end starts from."""
        lowered = declaration.validated().in_bytes()
        declaration.assign_uids()
        nodes = operation_nodes(lowered.nodes)
        values = {declaration.originals.get(tensor, tensor): value for tensor, value in lowered.values.items()}
        signature = Signature(values, (v for node in nodes for v in node.inputs), declaration.is_copy)
        return cls(declaration, backend, nodes, signature, selection)

    def selecting(self, selection: Selection) -> Compilation:
        """A compilation of the same operation graph under another selection, with no plans yet."""
        if self.runners:
            raise FrontendError("the graph is built with other modes, engines or limits; declare a new Graph")
        return replace(self, selection=selection)

    # Plans

    @cached_property
    def choices(self) -> Choices:
        """Fuses the nodes into groups, and asks the engines for candidates."""
        nodes = with_fused_attention(self.nodes, self.backend, self.selection)
        return Choices(self.backend, self.backend.groups(nodes), self.selection, self.compiles_ahead)

    @cached_property
    def ranking(self) -> list[Combination]:
        """The candidates of each plan, by its index."""
        return self.choices.ranked()

    @property
    def has_plans(self) -> bool:
        return "ranking" in vars(self)

    def preference_of(self, index: int) -> Preference:
        """A plan's engine and rank, by which the corresponding plan is found at other shapes."""
        if not index:
            return BEST
        self.plan(index)
        contested = [
            (c, own)
            for c, own in zip(self.choices.choices, self.ranking[index], strict=True)
            if own is not c.candidates[0]
        ]
        for choice, own in contested:
            if choice.competing:
                return own.engines[0], choice.of(own.engines[0]).index(own)
        return "", max((choice.candidates.index(own) for choice, own in contested), default=0)

    def prefer(self, preference: Preference) -> None:
        """Chooses the plan that best matches a preference from other shapes, without building it."""
        engine, rank = preference
        self.choices.check()
        combination = self.choices.favouring(engine, rank) if engine else self.choices.of_rank(rank)
        self.chosen = self.index_of(combination) if self.ranking and self.choices.fits(combination) else 0

    def index_of(self, combination: Combination) -> int:
        """The index of the plan with these candidates, which is listed last if it is new."""
        if combination not in self.ranking:
            self.ranking.append(combination)
        return self.ranking.index(combination)

    def plan(self, index: int | None = None) -> Plan:
        """Generates a plan, once. The default is the plan that runs."""
        index = self.chosen if index is None else index
        if not isinstance(index, int) or not 0 <= index < len(self.ranking):
            raise FrontendError(f"there is no plan {index!r}; the graph has {len(self.ranking)}, numbered from 0")
        if index not in self.plans:
            self.plans[index] = self.choices.generate(self.ranking[index])
        return self.plans[index]

    def build(self, indices: Iterable[int]) -> None:
        """Compiles and loads some plans together."""
        _build([(self, index) for index in indices])

    def with_plan(self, plan: Plan, signature: Signature) -> Self:
        """Builds a plan from a file, and makes it this compilation's only plan."""
        self.ranking, self.plans, self.signature = [()], {0: plan}, signature
        self.choose(0)
        return self

    def choose(self, index: int) -> None:
        """Builds a plan, and makes it the one that runs."""
        self.plan(index)
        self.build([index])
        self.chosen = index

    def tune(self) -> None:
        """Chooses the candidates that are timed fastest, without building their plan."""
        from .autotune import autotune

        self.backend.check_runnable()
        self.chosen = self.index_of(autotune(self.choices))

    def autotune(self) -> None:
        before = self.chosen
        self.tune()
        fastest, self.chosen = self.chosen, before  # if building fails, the earlier plan stays chosen
        self.choose(fastest)

    def microseconds(self) -> float:
        """The time of the plan that runs, on scratch buffers; infinite if those do not fit."""
        return self.backend.time([self.plan()])[0]

    def runner(self, index: int | None = None) -> Runner:
        index = self.chosen if index is None else index
        if index not in self.runners:
            raise not_built(index if self.runners else None)
        return self.runners[index]

    def check_declared(self, action: str) -> None:
        """Raises if the compilation came from a plan file, which holds no declaration."""

    def explain(self) -> str:
        return self.plan().explain(self.backend.name)

    # Calls with other shapes; the subclasses in dynamic.py accept them

    @property
    def example(self) -> Mapping[str, int]:
        """The values of the named sizes for which `plan` is."""
        return {}

    def workspace_size(self, overrides: tuple[Override, ...] = (), index: int | None = None) -> int:
        return self.runner_for({}, overrides, index).workspace_size if overrides else self.plan(index).workspace_size

    def runner_for(
        self, pack: Pack, overrides: tuple[Override, ...] = (), index: int | None = None, stream: int | None = None
    ) -> Runner:
        """The runner for the shapes of a call."""
        if overrides:
            self.check_declared("given other shapes")
            raise FrontendError("the graph has fixed shapes; call set_dynamic_shape_enabled(True) before building it")
        return self.runner(index)

    def execute(
        self, pack: Pack, workspace: Any, overrides: tuple[Override, ...], index: int | None, stream: int | None
    ) -> None:
        runner, workspace = self.fitting(pack, workspace, overrides, index, stream)
        runner.execute(pack, workspace, stream)

    def fitting(
        self,
        pack: Pack,
        workspace: Any = None,
        overrides: tuple[Override, ...] = (),
        index: int | None = None,
        stream: int | None = None,
    ) -> tuple[Runner, Any]:
        """The runner for a call's shapes, and the given workspace, or None if those shapes need a larger one."""
        runner = self.runner_for(pack, overrides, index, stream)
        if workspace is None or runner is self.runners.get(self.chosen if index is None else index):
            return runner, workspace
        return runner, workspace if runner.workspace_size <= self._size_of(workspace, index, stream) else None

    def _size_of(self, workspace: Any, index: int | None, stream: int | None) -> int:
        """A workspace's bytes. A raw address is trusted to have what `get_workspace_size` asked for."""
        if is_address(workspace):
            return self.workspace_size((), index)
        return size_of(examine("workspace", workspace, stream).buffer)


class LoadedCompilation(Compilation):
    """A compilation that was loaded from a plan file. Its declaration has only the inputs and outputs."""

    @cached_property
    def choices(self) -> Choices:
        raise _only_kernels("planned again")

    def check_declared(self, action: str) -> None:
        raise _only_kernels(action)


def build_together(compilations: Iterable[Compilation]) -> None:
    """Builds the chosen plan of each compilation, with all their kernels compiled at once."""
    _build([(compilation, compilation.chosen) for compilation in compilations])


def _build(wanted: Sequence[tuple[Compilation, int]]) -> None:
    missing = [(own, index, own.plan(index)) for own, index in wanted if index not in own.runners]
    for own, _, plan in missing:
        own.backend.check_support(plan)
    for backend in {id(own.backend): own.backend for own, _, _ in missing}.values():
        batch = [each for each in missing if each[0].backend is backend]
        for (own, index, plan), executable in zip(batch, backend.build([plan for *_, plan in batch]), strict=True):
            own.runners[index], own.declaration.is_frozen = Runner(own.signature, executable, own.captured), True
            _log_built(plan, backend.name)


def not_built(index: int | None = None) -> FrontendError:
    if index is None:
        message = "the graph is not built; call build() before execute, or use run"
    else:
        message = f"plan {index!r} is not built; call build_plan_at_index({index!r})"
    return FrontendError(message, error_code_t.GRAPH_EXECUTION_FAILED)


def _only_kernels(action: str) -> FrontendError:
    return FrontendError(f"a loaded plan has only its kernels, so it cannot be {action}; load the graph's JSON")


def _log_built(plan: Plan, device: str) -> None:
    if logger.isEnabledFor(logging.INFO):
        heading, _, steps = plan.explain(device).partition("\n")
        logger.info("%s", heading)
        logger.debug("its steps:\n%s", steps)

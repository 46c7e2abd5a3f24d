"""A pygraph's stages, and its choice among plans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import frontend as fe
from frontend.declaration.reshaping import Override, overrides_of
from frontend.errors import FrontendError, GraphNotSupportedError
from frontend.planner.choices import Combination
from frontend.planner.compilation import Compilation
from frontend.planner.dynamic import MAX_SHAPES
from frontend.planner.engines import selectable
from frontend.runtime import disk_cache

from . import enums
from .arguments import integer, integers
from .declaring import Declaring
from .defaults import apply_defaults, inferred_strides
from .errors import with_translated_errors
from .operations import check_view
from .tensors import tensor

Uids = Sequence[int | tensor] | None
Shapes = Sequence[Sequence[int]] | None
ANY_ENGINE = ""  # engine 0, whose knob numbers the heuristics' choices among all the engines
_KERNEL_CFG = enums.knob_type.KERNEL_CFG
# No plan promises these, and every plan propagates NaN.
_NEVER = (enums.numerical_note.BATCH_INVARIANT, enums.numerical_note.FULL_PRECISION_MATH)
_ALWAYS = (enums.numerical_note.STRICT_NAN_PROP,)
_checked = lru_cache(MAX_SHAPES)(overrides_of)  # checking takes longer than all the rest of a call


@dataclass(frozen=True, init=False)
class knob:
    type: enums.knob_type
    max_value: int
    min_value: int
    stride: int

    def __init__(self, knob_type: enums.knob_type, max_value: int, min_value: int, stride: int) -> None:
        vars(self).update(type=knob_type, max_value=max_value, min_value=min_value, stride=stride)


@dataclass(frozen=True)
class PlanConfig:
    """What `create_execution_plan` takes to make a plan again."""

    engine_id: int
    knobs: dict[enums.knob_type, int]


def overrides(uids: Uids, shapes: Shapes, strides: Shapes) -> tuple[Override, ...]:
    numbers = () if uids is None else tuple(uid.uid if isinstance(uid, tensor) else integer(uid) for uid in uids)
    return _checked(numbers, *(None if rows is None else tuple(map(integers, rows)) for rows in (shapes, strides)))


@with_translated_errors
class Plans(Declaring):
    def validate(self) -> None:
        if not (declaration := self._graph.declaration).is_frozen:
            strides = inferred_strides(declaration)
            for source, view in self._views:
                check_view(source, view, strides)
            self._views.clear()  # once defaults are applied, they look like strides that the program set
            apply_defaults(declaration, strides)
            for own in declaration.tensors:  # also those inside operations, so that later uids avoid theirs
                self._by_uid.admit(own)
        self._graph.validate()

    def build_operation_graph(self) -> None:
        self.validate()
        self._graph.build_operation_graph(self._handle)

    def create_execution_plans(self, heuristics: Sequence[enums.heur_mode] | None = None) -> None:
        """Our FALLBACK is far slower than cuDNN's, so every mode but B is A."""
        if not self._staged().declaration.is_frozen:
            self._graph.create_plans([fe.HeurMode_t.B if enums.heur_mode.B in (heuristics or ()) else fe.HeurMode_t.A])
        self._list_all()

    def check_support(self) -> None:
        self._position(0)
        self._graph.check_support()

    def build_plans(self, policy: enums.build_plan_policy = enums.build_plan_policy.HEURISTICS_CHOICE) -> None:
        if not self._listed:
            self.create_execution_plans()
        if policy is enums.build_plan_policy.ALL:
            self._graph.compilation.build(self._listed)
        self._graph.build_plan_at_index(self._listed[0] if self._selected is None else self._selected)

    def build_plan_at_index(self, index: int) -> Self:
        self._graph.build_plan_at_index(position := self._position(index))
        self._selected = position
        return self

    def select_plan(self, index: int) -> Self:
        """Makes this the plan that `build_plans` chooses, and builds it."""
        return self.build_plan_at_index(index)

    def build(self, heuristics: Sequence[enums.heur_mode] | None = None) -> None:
        """Runs every stage.

        Without heuristics, 1.23 stops after build_operation_graph and 1.35 goes on. So here the later stages wait
        until a plan is needed, and a program may still list its own.
        """
        self.build_operation_graph()
        self._lists_when_asked = True
        if heuristics is not None:
            if not self._listed:
                self.create_execution_plans(heuristics)
            self.build_plans()

    def key(self) -> int:
        """A hash of the declaration."""
        self.validate()
        return int(disk_cache.digest(self._graph.to_json())[:15], 16)

    # Plans by index

    @property
    def plans(self) -> list[PlanConfig]:
        return [PlanConfig(*self.get_engine_and_knobs_at_index(n)) for n in range(self.get_execution_plan_count())]

    def backend_plan_entries(self) -> list[PlanConfig]:
        """The plans, which are listed now if none is."""
        if not self._listed:
            self.create_execution_plans()
        return self.plans

    @property
    def selected_engine(self) -> None:
        """In cuDNN, the engine if it is written in Python. Ours count as engines of the back end."""

    def get_execution_plan_count(self) -> int:
        if self._lists_when_asked and not self._listed:
            self.create_execution_plans()
        return len(self._listed)

    def get_plan_name_at_index(self, index: int) -> str:
        return self._graph.get_plan_name_at_index(self._position(index))

    def get_workspace_size(
        self,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
    ) -> int:
        return self._compiled().workspace_size(overrides(override_uids, override_shapes, override_strides))

    def get_workspace_size_plan_at_index(
        self,
        index: int,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
    ) -> int:
        position, shapes = self._position(index), overrides(override_uids, override_shapes, override_strides)
        return self._graph.compilation.workspace_size(shapes, position)

    def get_context_size(self) -> int:
        """No plan here passes a context from one call to another."""
        return 0

    def get_behavior_notes(self) -> list[enums.behavior_note]:
        return self.get_behavior_notes_for_plan_at_index(0)

    def get_behavior_notes_for_plan_at_index(self, index: int) -> list[enums.behavior_note]:
        self._position(index)
        return self._behavior_notes()

    # Engines and knobs

    def get_engine_count(self) -> int:
        return len(self._engines())

    def get_knobs_for_engine(self, engine_id: int) -> list[knob]:
        """The one knob, KERNEL_CFG, numbers the engine's candidates from its best."""
        return [knob(_KERNEL_CFG, len(self._candidates(engine_id)) - 1, 0, 1)]

    def create_execution_plan(self, engine_id: int, knobs: Mapping[enums.knob_type, int] | None = None) -> Self:
        candidates, knobs = self._candidates(engine_id), knobs or {}
        if knobs.keys() - {_KERNEL_CFG} or not 0 <= (rank := integer(knobs.get(_KERNEL_CFG, 0))) < len(candidates):
            last = len(candidates) - 1
            raise FrontendError(f"engine {engine_id} has only KERNEL_CFG, from 0 to {last}; it got {knobs}")
        self._listed.append(self._graph.compilation.index_of(candidates[rank]))
        return self

    def get_engine_and_knobs_at_index(self, index: int) -> tuple[int, dict[enums.knob_type, int]]:
        if (position := self._position(index)) not in self._configs:  # programs look a plan up by these at each call
            self._configs[position] = self._config_of(self._graph.compilation.ranking[position])
        engine, rank = self._configs[position]
        return engine, {_KERNEL_CFG: rank}

    def deselect_engines(self, engine_names: Sequence[str]) -> Self:
        """Names of cuDNN's own engines match none of ours, and so drop nothing."""
        ours = [engine for engine in selectable() if any(name in engine or engine in name for name in engine_names)]
        return self._filtered(self._graph.deselect_engines, ours)

    def select_numeric_notes(self, notes: Sequence[enums.numerical_note]) -> Self:
        return self._filtered(self._graph.select_numeric_notes, _numerical(notes, _ALWAYS))

    def deselect_numeric_notes(self, notes: Sequence[enums.numerical_note]) -> Self:
        return self._filtered(self._graph.deselect_numeric_notes, _numerical(notes, (*_ALWAYS, *_NEVER)))

    def deselect_workspace_greater_than(self, workspace_limit: int) -> Self:
        return self._filtered(self._graph.deselect_workspace_greater_than, integer(workspace_limit))

    def select_behavior_notes(self, notes: Sequence[enums.behavior_note]) -> Self:
        if missing := [note for note in notes if note not in self._behavior_notes()]:
            raise GraphNotSupportedError(f"no plan has {missing[0]}")
        return self

    def deselect_behavior_notes(self, notes: Sequence[enums.behavior_note]) -> Self:
        """All plans have the same notes, so deselecting one of those would leave no plan."""
        return self

    def _behavior_notes(self) -> list[enums.behavior_note]:
        on_a_gpu = [enums.behavior_note.SUPPORTS_CUDA_GRAPH_NATIVE_API] * (self._handle.device != "cpu")
        return [enums.behavior_note.RUNTIME_COMPILATION, *on_a_gpu]

    def _staged(self) -> fe.Graph:
        if not self._graph.has_operation_graph:
            self.build_operation_graph()
        return self._graph

    def _compiled(self) -> Compilation:
        """The compilation, once its chosen plan is built."""
        if not (self._built or self._staged().compilation.runners):  # after the first call, no stage can be missing
            self.build_plans()
        return self._graph.compilation

    def _list_all(self) -> None:
        self._listed, self._configs = list(range(self._graph.get_execution_plan_count())), {}

    def _filtered(self, select: Callable[[Any], object], argument: object) -> Self:
        before = self._graph.compilation if self._listed else None
        select(argument)
        if before and before is not self._graph.compilation:
            self._list_all()
        return self

    def _position(self, index: int) -> int:
        if not 0 <= (index := integer(index)) < self.get_execution_plan_count():
            raise FrontendError(f"there is no plan {index}; create_execution_plans has listed {len(self._listed)}")
        return self._listed[index]

    def _engines(self) -> list[str]:
        choices = self._staged().compilation.choices
        choices.check()
        return [ANY_ENGINE, *(name for name in selectable() if any(c.of(name) for c in choices.choices))]

    def _config_of(self, plan: Combination) -> tuple[int, int]:
        """A plan's engine and rank. A real engine comes first, as its plans are the more alike from shape to shape."""
        for engine in reversed(range(self.get_engine_count())):
            if plan in (candidates := self._candidates(engine)):
                return engine, candidates.index(plan)
        raise FrontendError("the plan mixes engines to stay within the workspace limit, so no one knob gives it")

    def _candidates(self, engine_id: int) -> list[Combination]:
        """An engine's plans, by the value of its knob."""
        if not 0 <= (number := integer(engine_id)) < len(engines := self._engines()):
            raise FrontendError(f"there is no engine {number}; the graph has {len(engines)}")
        choices = self._graph.compilation.choices
        if (engine := engines[number]) != ANY_ENGINE:
            return [choices.favouring(engine, rank) for rank in range(choices.count(engine))]
        return list(map(choices.of_rank, range(max((len(c.candidates) for c in choices.choices), default=1))))


def _numerical(
    notes: Sequence[enums.numerical_note], ignored: Sequence[enums.numerical_note]
) -> list[fe.NumericalNote_t]:
    return [enums.fluent(note, fe.NumericalNote_t) for note in notes if note not in ignored]

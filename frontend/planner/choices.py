"""Asks the engines for their candidates, keeps those that the user allows, and combines them into ranked plans."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from frontend.enums import HeurMode_t, NumericalNote_t
from frontend.errors import GraphNotSupportedError
from frontend.ir import Value
from frontend.ir.group import Group
from frontend.ir.sizes import actual

from .backend import Backend
from .candidate import Candidate, Declined, Pick
from .engines import engines_for, selectable
from .plan import Plan
from .selection import NONLOCAL_NOTES, Selection
from .structure import rebound, structure_of

RANKED_PLANS = {HeurMode_t.A: 4, HeurMode_t.B: 16, HeurMode_t.FALLBACK: 1}


@dataclass(frozen=True)
class EngineInfo:
    """What an engine offers for a graph: its best plan's workspace and notes, or else why it declined."""

    name: str
    workspace_size: int | None = None
    numerical_notes: tuple[NumericalNote_t, ...] = ()
    declined: str | None = None


@dataclass(eq=False)
class Choice:
    """The candidates for a set of structurally equal groups, best first."""

    group: Group  # the first of the groups; code is generated for it, and rebound for the others
    values: list[Value]  # that group's tensors, in the order of `structure_of`
    candidates: list[Candidate] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)
    _steps: dict[Candidate, list[Any]] = field(default_factory=dict)

    @cached_property
    def competing(self) -> tuple[str, ...]:
        """The engines among which the user can select."""
        return selectable(self.group)

    def pick(self, candidate: Candidate) -> Pick:
        """Generates a candidate, once."""
        if candidate not in self._steps:
            self._steps[candidate] = candidate.generate()
        return Pick(self.group, candidate, self._steps[candidate])

    def of(self, engine: str) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.engines[0] == engine]

    def best_of(self, engine: str) -> Candidate | None:
        return next(iter(self.of(engine)), None)

    def shortlist(self, length: int) -> list[Candidate]:
        """The candidates worth timing: the best few, with and without last resorts, then the best of each engine."""
        fastest = sorted(self.candidates, key=lambda candidate: candidate.microseconds)[:length]
        return list(
            dict.fromkeys([*self.candidates[:length], *fastest, *filter(None, map(self.best_of, selectable()))])
        )


Combination = tuple[Candidate, ...]  # one for each Choice


class Choices:
    def __init__(
        self, backend: Backend[Any], groups: Iterable[Group], selection: Selection, compiles_ahead: bool = False
    ) -> None:
        """If it `compiles_ahead`, each group's best candidate compiles while the next groups are planned."""
        self.backend, self.selection = backend, selection
        self._groups: list[tuple[Group, list[Value], Choice]] = []
        distinct: dict[Hashable, Choice] = {}
        for group in groups:
            structure, values = structure_of(group)
            if (choice := distinct.get(structure)) is None:
                choice = distinct[structure] = self._choice(group, values)
                if compiles_ahead and choice.candidates:
                    backend.anticipate(choice.pick(choice.candidates[0]))
            self._groups.append((group, values, choice))
        self.choices = list(distinct.values())

    def ranked(self) -> list[Combination]:
        """The plans to list: the best combination, some of runners-up, then one for each engine."""
        self.check()
        ranks = range(max(RANKED_PLANS[mode] for mode in self.selection.modes))
        distinct = dict.fromkeys([*map(self.of_rank, ranks), *map(self.favouring, selectable())])
        return list(filter(self.fits, distinct)) or [self._leanest()]

    def check(self) -> None:
        for choice in self.choices:
            if not choice.candidates:
                node = choice.group.anchor
                assert node is not None
                reasons = "".join(f"\n  {engine}: {reason}" for engine, reason in choice.declined.items())
                raise GraphNotSupportedError(f"no engine can run {node.op.label} {node.name!r} as asked:{reasons}")

    def generate(self, combination: Combination) -> Plan:
        """Generates each candidate's code once, and binds it to the tensors of every group that it runs."""
        picks = {
            choice: choice.pick(candidate)._replace(declined=self._declined(choice))
            for choice, candidate in zip(self.choices, combination, strict=True)
        }

        def bound(group: Group, values: list[Value], choice: Choice) -> Pick:
            if group is choice.group:
                return picks[choice]
            return picks[choice]._replace(group=group, steps=rebound(picks[choice].steps, choice.values, values))

        plan: Plan = self.backend.plan([bound(*each) for each in self._groups])
        return plan

    def fits(self, combination: Combination) -> bool:
        limit = self.selection.workspace_limit
        return limit is None or self.generate(combination).workspace_size <= limit

    def of_rank(self, rank: int) -> Combination:
        return tuple(choice.candidates[: rank + 1][-1] for choice in self.choices)

    def favouring(self, engine: str, rank: int = 0) -> Combination:
        """The combination of each group's candidate of this rank from one engine, or its best if it has none."""
        return tuple((choice.of(engine)[: rank + 1] or choice.candidates[:1])[-1] for choice in self.choices)

    def count(self, engine: str) -> int:
        """The number of plans that `favouring` gives for an engine."""
        return max([1, *(len(choice.of(engine)) for choice in self.choices)])

    def engines(self) -> list[EngineInfo]:
        asked = {name: [c for c in self.choices if name in c.competing] for name in selectable()}
        return [self._engine(name, choices) for name, choices in asked.items() if choices]

    def _declined(self, choice: Choice) -> tuple[tuple[str, str], ...]:
        """The engines that declined a group, with their reasons, except those that the user deselected."""
        reasons, fastest = dict(choice.declined), min(choice.candidates, key=lambda candidate: candidate.microseconds)
        if self.selection.is_last_resort(fastest) and fastest.engines[0] != choice.candidates[0].engines[0]:
            note = min(note.name for note in fastest.notes & NONLOCAL_NOTES)
            reasons[fastest.engines[0]] = f"it is modelled faster, but needs allow_numeric_notes for {note}"
        return tuple(pair for pair in reasons.items() if self.selection.selects(choice.competing, pair[0]))

    def _engine(self, name: str, choices: list[Choice]) -> EngineInfo:
        offers = [offer for choice in choices if (offer := choice.best_of(name))]
        if not offers:
            return EngineInfo(name, declined=choices[0].declined[name])
        self.check()
        notes = tuple(note for note in NumericalNote_t if any(note in offer.notes for offer in offers))
        return EngineInfo(name, actual(self.generate(self.favouring(name)).workspace_size), notes)

    def _leanest(self) -> Combination:
        leanest = tuple(min(choice.candidates, key=partial(self._workspace, choice)) for choice in self.choices)
        if not self.fits(leanest):
            raise GraphNotSupportedError(
                f"with any engine, the tensors between this graph's kernels need a workspace of "
                f"{self.generate(leanest).workspace_size:,} bytes, over the limit of {self.selection.workspace_limit:,}"
            )
        return leanest

    def _workspace(self, choice: Choice, candidate: Candidate) -> int:
        return self.backend.plan([choice.pick(candidate)]).workspace_size  # type: ignore[no-any-return]

    def _choice(self, group: Group, values: list[Value]) -> Choice:
        choice, engines = Choice(group, values), engines_for(group, self.backend.platform)
        for name in choice.competing or engines:
            try:
                if name not in engines:
                    raise Declined("it needs a GPU")
                choice.candidates += self._allowed(choice, engines[name].candidates(group, self.backend.target))
            except Declined as reason:
                choice.declined[name] = str(reason)
        choice.candidates.sort(key=lambda c: (self.selection.is_last_resort(c), c.microseconds))
        return choice

    def _allowed(self, choice: Choice, candidates: list[Candidate]) -> list[Candidate]:
        if not choice.competing:
            return candidates
        allowed = [candidate for candidate in candidates if not self.selection.objection(choice.competing, candidate)]
        if not allowed:
            raise Declined(self.selection.objection(choice.competing, candidates[0]))
        if (limit := self.selection.workspace_limit) is None:
            return allowed
        sizes = {candidate: self._workspace(choice, candidate) for candidate in allowed}
        if min(sizes.values()) > limit:
            raise Declined(f"it needs a workspace of {min(sizes.values()):,} bytes, over the limit of {limit:,}")
        return [candidate for candidate, size in sizes.items() if size <= limit]

"""Which candidates the user allows."""

from collections.abc import Sequence
from dataclasses import dataclass

from frontend.enums import HeurMode_t, NumericalNote_t
from frontend.errors import FrontendError

from .candidate import Candidate
from .engines import selectable

# With these, an output's rounding error depends on inputs outside its window, such as a causal convolution's future.
NONLOCAL_NOTES = frozenset({NumericalNote_t.FFT, NumericalNote_t.WINOGRAD_TILE_6x6})


@dataclass(frozen=True)
class Selection:
    modes: tuple[HeurMode_t, ...] = (HeurMode_t.A,)
    engines: frozenset[str] | None = None  # None selects all
    without_engines: frozenset[str] = frozenset()
    notes: frozenset[NumericalNote_t] = frozenset()
    without_notes: frozenset[NumericalNote_t] = frozenset()
    workspace_limit: int | None = None
    allowed_notes: frozenset[NumericalNote_t] = frozenset()

    def is_last_resort(self, candidate: Candidate) -> bool:
        """Whether the heuristics rank a candidate behind the others, however fast it is."""
        return not candidate.notes & NONLOCAL_NOTES <= self.allowed_notes

    def selects(self, competing: Sequence[str], engine: str) -> bool:
        """Whether the user allows an engine. Selecting only attention engines leaves matmuls free, and so on."""
        selected = (
            competing if self.engines is None or (self.engines and self.engines.isdisjoint(competing)) else self.engines
        )
        return engine in selected and engine not in self.without_engines

    def objection(self, competing: Sequence[str], candidate: Candidate) -> str | None:
        engine = candidate.engines[0]
        if not self.selects(competing, engine) or self.without_engines.intersection(candidate.engines):
            return "it is not selected"
        if set(self.modes) == {HeurMode_t.FALLBACK} and engine != "direct":
            return "it is not part of HeurMode_t.FALLBACK"
        if unwanted := candidate.notes & self.without_notes:
            return f"it has the deselected note {min(note.name for note in unwanted)}"
        if missing := self.notes - candidate.notes:
            return f"it lacks the selected note {min(note.name for note in missing)}"
        return None


def engines_named(names: Sequence[str]) -> frozenset[str]:
    """The engines with these names. A prefix such as "implicit_gemm" names all the engines that start with it."""
    found = {name: {e for e in selectable() if f"{e}_".startswith(f"{name}_")} for name in names}
    if unknown := [name for name, engines in found.items() if not engines]:
        raise FrontendError(f"there is no engine {unknown[0]!r}; the engines are {', '.join(selectable())}")
    return frozenset[str]().union(*found.values())

"""One way to run a graph, as immutable data. Explaining, timing, saving and running all read it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from frontend.enums import NumericalNote_t

from .candidate import Pick
from .engines import selectable


@dataclass(frozen=True)
class Plan(ABC):
    picks: tuple[Pick, ...]

    @property
    def name(self) -> str:
        named = [pick.candidate for pick in self.picks if selectable(pick.group)] or [
            pick.candidate for pick in self.picks
        ]
        return named[0].name if len(named) == 1 else ", ".join(dict.fromkeys(c.engines[0] for c in named))

    @property
    def notes(self) -> list[NumericalNote_t]:
        return [note for note in NumericalNote_t if any(note in pick.candidate.notes for pick in self.picks)]

    @property
    def length(self) -> str:
        return f"{len(self.picks)} step(s)"

    @property
    def sources(self) -> list[tuple[str, str]]:
        """The name and the text of each kernel."""
        return []

    @property
    def launched(self) -> list[str]:
        """The names of the kernels that each call launches."""
        return []

    @property
    def launches(self) -> list[int]:
        """For each pick, its number of launches. One that several picks share counts for the first."""
        return [0] * len(self.picks)

    @property
    def traced_sizes(self) -> Mapping[str, int]:
        """The values at which it was planned of the named sizes, if its launches depend on any."""
        return {}

    def explain(self, device: str) -> str:
        heading = f"Plan on {device}: {self.length}, workspace of {self.workspace_size:,} bytes"
        steps = (step.replace("\n", "\n        ") for step in self.describe())
        return "\n".join([heading, *(f"{number:4}. {step}" for number, step in enumerate(steps, 1))])

    def describe(self) -> list[str]:
        """The text of `explain`: one entry for each group, whose first line sums it up."""
        return ["\n".join(self._lines(pick)) for pick in self.picks]

    def _lines(self, pick: Pick) -> Iterator[str]:
        results = ", ".join(dict.fromkeys(repr(value.name) for value in pick.group.results))
        yield f"{pick.group.label} -> {results}  [{pick.candidate.name}]"
        yield from self._details(pick)
        for reason in dict.fromkeys(reason for _, reason in pick.declined):
            yield f"{', '.join(engine for engine, own in pick.declined if own == reason)} declined: {reason}"

    def _details(self, pick: Pick) -> list[str]:
        return []

    @property
    @abstractmethod
    def workspace_size(self) -> int: ...

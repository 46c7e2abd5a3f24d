"""Results as Markdown."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

START, END = "<!-- table -->", "<!-- /table -->"


@dataclass
class Result:
    name: str
    family: str
    ours: float | None = None  # Microseconds; None if it failed.
    peers: dict[str, float] = field(default_factory=dict)
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return min(self.peers.values()) / self.ours if self.ours and self.peers else None


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(peers: Iterable[str]) -> str:
    numbers = [f"{name} (µs)" for name in ("Ours", *peers)] + ["Ratio"]
    return line("Workload", "Family", *numbers) + "\n" + line("---", "---", *["---:"] * len(numbers))


def table_row(result: Result, peers: Iterable[str]) -> str:
    return line(
        result.name,
        result.family,
        f"{result.ours:.1f}" if result.ours else "failed",
        *(f"{result.peers[name]:.1f}" if name in result.peers else "" for name in peers),
        f"{result.ratio:.2f}" if result.ratio else "",
    )


def summary(results: list[Result]) -> str:
    lines = [line("Family", "Rows compared", "Geometric mean of ratios"), line("---", "---:", "---:")]
    for family in dict.fromkeys(result.family for result in results):
        members = [result for result in results if result.family == family]
        ratios = [result.ratio for result in members if result.ratio]
        mean = f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""
        lines.append(line(family, f"{len(ratios)} of {len(members)}", mean))
    notes = [f"- {result.name}: {result.note}" for result in results if result.note]
    return "\n".join([*lines, "", *notes]).strip()


def write_table(path: Path, table: str) -> None:
    """Replaces what is between the markers; a file without them gets them at its end."""
    before, _, rest = (path.read_text("utf-8") if path.exists() else "").partition(START)
    after = rest.partition(END)[2] or "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{before}{START}\n{table}\n{END}{after}", "utf-8")


def print_failure(what: str, error: Exception) -> None:
    print(f"    {what} failed: {type(error).__name__}: {str(error)[:1000]}", flush=True)

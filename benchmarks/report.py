"""Results as Markdown."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

OURS = ("Ours", "Autotuned")


@dataclass
class Result:
    name: str
    family: str
    ours: dict[str, float] = field(default_factory=dict)  # Microseconds, by the names in OURS.
    peers: dict[str, float] = field(default_factory=dict)
    note: str = ""

    def ratio(self, plan: str) -> float | None:
        """The fastest peer's time over ours."""
        return min(self.peers.values()) / self.ours[plan] if plan in self.ours and self.peers else None


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}."


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(peers: Iterable[str]) -> str:
    numbers = [f"{name} (µs)" for name in (*OURS, *peers)] + ["Ratio", "Autotuned"]
    return line("Workload", "Family", *numbers) + "\n" + line("---", "---", *["---:"] * len(numbers))


def table_row(result: Result, peers: Iterable[str]) -> str:
    times = result.ours | result.peers
    return line(
        result.name,
        result.family,
        *(f"{times[name]:.1f}" if name in times else "" for name in (*OURS, *peers)),
        *(f"{ratio:.2f}" if ratio else "" for ratio in map(result.ratio, OURS)),
    )


def summary(results: list[Result]) -> str:
    lines = [line("Family", "Rows compared", "Ratio", "Autotuned"), line("---", *["---:"] * 3)]
    for family in dict.fromkeys(result.family for result in results):
        members = [result for result in results if result.family == family]
        ratios = [[ratio for result in members if (ratio := result.ratio(plan))] for plan in OURS]
        means = (f"{statistics.geometric_mean(column):.2f}" if column else "" for column in ratios)
        lines.append(line(family, f"{len(ratios[0])} of {len(members)}", *means))
    notes = [f"- {result.name}: {result.note}" for result in results if result.note]
    return "\n".join([*lines, "", *notes]).strip()


def write_table(path: Path, name: str, table: str) -> None:
    """Replaces what is between the table's markers; a file without them gets them at its end."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = (path.read_text("utf-8") if path.exists() else "").partition(start)
    after = rest.partition(end)[2] or "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{before}{start}\n{table}\n{end}{after}", "utf-8")


def print_failure(what: str, error: Exception) -> None:
    print(f"    {what} failed: {type(error).__name__}: {str(error)[:1000]}", flush=True)

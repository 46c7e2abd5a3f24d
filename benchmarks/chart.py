"""Draws the ratios in the tables of docs/performance.md. It needs no GPU."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = [["conv", "conv_other", "conv_backward"], ["matmul", "attention", "memory", "models"]]


def ratios(page: str, family: str) -> dict[str, float]:
    """Of the autotuned plans, where the table has those."""
    table = page.partition(f"<!-- {family} -->")[2].partition("<!--")[0]
    head, _, *rows, _ = ([cell.strip() for cell in line.split("|")] for line in re.findall(r"^\|(.*)\|$", table, re.M))
    column = head.index("Ratio: autotuned" if "Ratio: autotuned" in head else "Ratio: heuristics")
    return {row[0]: float(row[column]) for row in rows}


def main() -> None:
    page = (DOCS / "performance.md").read_text("utf-8")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ratios", "font.size": 8})
    figure, panels = plt.subplots(1, len(COLUMNS), figsize=(10, 6.5), layout="constrained", sharex=True)
    for panel, families in zip(panels, COLUMNS, strict=True):
        for family in families:
            found = ratios(page, family)
            bars = panel.barh(list(found), [ratio - 1 for ratio in found.values()], left=1, label=family)
            panel.bar_label(bars, [f"{ratio:.2f}" for ratio in found.values()], padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(xscale="log", xlim=(0.7, 5.5), xlabel="The fastest peer's time over ours")
        panel.set_xticks([1, 1.5, 2, 3, 4], ["1", "1.5", "2", "3", "4"])
        panel.minorticks_off()
        panel.margins(y=0.01)
        panel.invert_yaxis()
        panel.legend(loc="lower right")
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

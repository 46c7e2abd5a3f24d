"""Draws the ratios of benchmarks/results/kernels.json. It needs no GPU."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.records import FOLDER, Records, load, part_of

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = [["conv", "conv_other", "conv_backward"], ["matmul", "attention", "memory", "models"]]


def ratios(family: Records) -> dict[str, float]:
    """Of the autotuned plans, where there are those."""
    return {name: r["ratios"].get("Autotuned") or r["ratios"]["Heuristics"] for name, r in family.items()}


def main() -> None:
    kernels = load(FOLDER / "kernels.json")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ratios", "font.size": 8})
    figure, panels = plt.subplots(1, len(COLUMNS), figsize=(10, 6.5), layout="constrained", sharex=True)
    for panel, families in zip(panels, COLUMNS, strict=True):
        for family in families:
            found = ratios(part_of(kernels, family))
            bars = panel.barh(list(found), [ratio - 1 for ratio in found.values()], left=1, label=family)
            panel.bar_label(bars, [f"{ratio:.2f}" for ratio in found.values()], padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(xscale="log", xlim=(0.7, 7.5), xlabel="The fastest peer's time over ours")
        panel.set_xticks([1, 1.5, 2, 3, 4, 6], ["1", "1.5", "2", "3", "4", "6"])
        panel.minorticks_off()
        panel.margins(y=0.01)
        panel.invert_yaxis()
        panel.legend(loc="lower right")
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

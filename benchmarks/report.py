"""Rewrites the tables of README.md and docs/performance.md from benchmarks/results: `python -m benchmarks.report`."""

import re
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks import markdown
from benchmarks.attention_options import tables as attention
from benchmarks.decoding import tables as decoding
from benchmarks.families import family_table, ratios
from benchmarks.markdown import cell, mean, table
from benchmarks.problem import load_workloads
from benchmarks.records import FOLDER, Records, load, part_of
from benchmarks.shapes import tables as shapes
from benchmarks.zoo import tables as zoo

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^<!-- ([\w ]+) -->\n.*?^<!-- /\1 -->$", re.DOTALL | re.MULTILINE)
PLANS = ("Heuristics", "Autotuned")
# The README's rows, by the start of their records' names.
HEADLINES = {
    "network/resnet50_batch64": "ResNet-50 in fp16, batch 64",
    "network/resnet50_batch1": "ResNet-50 in fp16, batch 1",
    "conv/": "Common convolutions, with epilogues",
    "conv_other/": "Depthwise, grouped, 1D, 3D and FLOAT convolutions",
    "conv_backward/": "Gradients of convolutions",
    "depthwise_wgrad/": "Filters' gradients of depthwise and grouped convolutions",
    "matmul/": "Matmul",
    "float_matmul/": "Matmul in FLOAT, mostly of odd sizes",
    "memory/": "Pooling, gather, norms and softmax",
    "batchnorm_backward/": "Batch norm's backward pass",
    "attention/": "Attention, forward and backward",
    "random/": "Convolutions and matmuls of random shapes",
}
# The rows that lift a family's mean, as the README names them, and a pattern for their names.
OUTLIERS = {
    "conv_other": ("the depthwise and grouped rows", "depthwise|grouped"),
    "conv_backward": ("transposed convolution", "transposed"),
    "memory": ("group norm", "groupnorm"),
}


def pages(folder: Path = FOLDER) -> dict[Path, str]:
    """The text that each page should have."""
    kernels, models, changing, options, decoders, others = (
        load(folder / f"{name}.json") for name in ("kernels", "zoo", "shapes", "attention", "decoding", "tables")
    )
    summary = {"speed": "\n\n".join(filter(None, [_whole_steps(models, changing), _headlines(kernels)]))}
    details = _details(kernels, models, changing, options, decoders, others)
    if memory := part_of(load(folder / "h200.json"), "memory"):
        details["memory on an H200"] = family_table(memory)
    blocks = {"README.md": summary, "docs/performance.md": details}
    return {ROOT / name: filled((ROOT / name).read_text("utf-8"), own) for name, own in blocks.items()}


def filled(page: str, blocks: dict[str, str]) -> str:
    """Puts each block between its markers. Markers that have no block are left empty."""
    if missing := blocks.keys() - set(BLOCK.findall(page)):
        raise ValueError(f"the page has no markers <!-- {min(missing)} --> and <!-- /{min(missing)} -->")
    return BLOCK.sub(
        lambda m: "\n".join(filter(None, [f"<!-- {m[1]} -->", blocks.get(m[1]), f"<!-- /{m[1]} -->"])), page
    )


def _details(
    kernels: Records, models: Records, changing: Records, options: Records, decoders: Records, others: Records
) -> dict[str, str]:
    families = {family: part_of(kernels, family) for family in {name.split("/")[0] for name in kernels}}
    sources = families | {name: {name: record} for name, record in others.items()}
    sources |= {"zoo": models} | {f"shapes {part}": part_of(changing, part) for part in shapes.PARTS}
    blocks = {family: family_table(records) for family, records in families.items()}
    blocks |= {name: markdown.stored_tables(record) for name, record in others.items()}
    blocks |= (zoo.blocks(models) if models else {}) | shapes.blocks(changing)
    if options:
        blocks |= attention.blocks(options)
        sources["attention options"] = options
    if decoders:
        blocks |= decoding.blocks(decoders)
        sources["decoding"] = decoders

    usual = Counter(record["machine"] for record in kernels.values()).most_common(1)[0][0]
    for name, text in blocks.items():
        if (machines := {r["machine"] for r in sources[name].values() if "machine" in r}) - {usual}:
            blocks[name] = f"{' '.join(sorted(machines))}\n\n{text}"
    return blocks | {"machine": usual, "heuristics": _overall(families)}


def _overall(families: dict[str, Records]) -> str:
    def slowdowns(*names: str) -> dict[str, float]:
        times = {row: record["ours"] for name in names for row, record in families[name].items()}
        return {row: ours["Heuristics"] / ours["Autotuned"] for row, ours in times.items() if "Autotuned" in ours}

    names = sorted({row["family"] for row in load_workloads()})
    listed, drawn = slowdowns(*names), slowdowns("random")
    plain, tuned = ([r["ratios"][plan] for name in names for r in families[name].values()] for plan in PLANS)
    return (
        f"Over the {len(listed)} workloads the ratio is {mean(plain):.2f} by the heuristics and {mean(tuned):.2f} "
        f"autotuned (geometric means). Autotuned, the median is {median(tuned):.2f}\nand the worst {min(tuned):.2f}. "
        f"The heuristics' plan takes {mean(listed.values()) - 1:.0%} longer than the autotuned one, and "
        f"{mean(drawn.values()) - 1:.0%} longer on the random shapes.\n"
        f"The largest gap is `{max(listed, key=listed.get)}`."
    )


def _headlines(kernels: Records) -> str:
    rows, lifted = [], []
    for start, title in HEADLINES.items():
        family = part_of(kernels, start[:-1]) if start.endswith("/") else {start: kernels[start]}
        tuned = ratios(family, "Autotuned")
        rows.append(
            {"Workloads": title}
            | {plan: cell(mean(ratios(family, plan)), ".2f") for plan in PLANS}
            | {"Worst row, autotuned": cell(min(tuned) if len(tuned) > 1 and all(tuned) else None, ".2f")}
        )
    for name, (title, pattern) in OUTLIERS.items():
        family = part_of(kernels, name)
        rest = {row: record for row, record in family.items() if not re.search(pattern, row)}
        whole, without = (cell(mean(ratios(each, "Autotuned")), ".2f") for each in (family, rest))
        lifted.append(f"{whole} is {without} without {title}")
    heading = f"Kernels alone, on an {_cards(kernels)}, against the fastest of cuDNN, PyTorch and torch.compile:"
    return f"{heading}\n\n{table(rows)}\n\nA few rows lift some of these means. Autotuned,\n" + ";\n".join(lifted) + "."


def _whole_steps(models: Records, changing: Records) -> str:
    found = {
        "Models from their own libraries, against the faster of Inductor's two modes": zoo.ratios(models),
        "A new shape in every step, against the faster of eager and Inductor": shapes.ratios(
            part_of(changing, "changing")
        ),
    }
    rows = [
        {"Steps through `torch.compile`, host included": title, "Ratio": f"{average:.2f}"}
        | {"Worst job": f"{min(each.values()):.2f}"}
        for title, each in found.items()
        if (average := mean(each.values()))
    ]
    cards = _cards(models | part_of(changing, "changing"))
    return f"What the caller waits for, on an {cards}:\n\n{table(rows)}" if rows else ""


def _cards(records: Records) -> str:
    return " or ".join(sorted({record["machine"].split(",")[0] for record in records.values() if "machine" in record}))


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")

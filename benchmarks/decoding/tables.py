"""The results of decoding as Markdown."""

from benchmarks.markdown import Row, cell, ratio, table, with_notes
from benchmarks.records import Record, Records


def blocks(records: Records) -> dict[str, str]:
    rows = []
    for job in sorted({name.split("/")[0] for name in records}, key=lambda job: (job.split("_")[0], len(job), job)):
        theirs = [records.get(f"{job}/{peer}", {}) for peer in ("inductor", "graphs")]
        for peer, title in (("ours", job), ("fluent", f"{job}, fluent")):
            rows += [_row(title, *theirs, ours)] if (ours := records.get(f"{job}/{peer}")) else []
    return {"decoding": with_notes(table(rows), records)}


def _row(title: str, inductor: Record, graphs: Record, ours: Record) -> Row:
    floor = ratio([ours.get("bytes")], ours.get("copy_bytes_per_us"))
    steps = {"Inductor": inductor, "Graphs": graphs, "Ours": ours}
    return (
        {"Job": title}
        | {f"{name} (µs)": cell(record.get("step_us"), ",.0f") for name, record in steps.items()}
        | {"Ratio": cell(ratio([inductor.get("step_us"), graphs.get("step_us")], ours.get("step_us")), ".2f")}
        | {f"Replay: {name} (µs)": cell(steps[name].get("replay_us"), ",.0f") for name in ("Inductor", "Ours")}
        | {"Launches a layer": cell(ratio([ours.get("launches")], ours.get("layers")), ".1f")}
        | {"Share of the bandwidth": cell(ratio([floor], ours.get("replay_us")), ".0%")}
        | {f"Error: {name}": cell(steps[name].get("error"), ".2g") for name in ("Inductor", "Ours")}
    )

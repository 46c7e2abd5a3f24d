"""The results as Markdown."""

from collections.abc import Iterator

from benchmarks.attention_options.rows import ROWS
from benchmarks.markdown import MEAN, cell, mean, ratio, table, with_notes
from benchmarks.records import Record, Records

CONTENDERS = {"ours": "Ours", "cudnn": "cuDNN", "sdpa": "PyTorch", "flex": "FlexAttention"}
PEERS = [name for name in CONTENDERS if name != "ours"]
# The setter's row is only the yardstick of the tensor's, and is left out of the mean.
TENSOR, SETTER = "causal_tensor", "causal_setter"


def blocks(records: Records) -> dict[str, str]:
    rows, ratios, our_times = [], [], {}
    for name, way, results in _passes(records):
        times = {each: result.get("us") for each, result in results.items()}
        own, our_times[name, way] = ratio(filter(None, map(times.get, PEERS)), times["ours"]), times["ours"]
        ratios += [] if name == SETTER else [own]
        cells = {f"{CONTENDERS[each]} (µs)": cell(times[each], ",.1f") for each in (*PEERS, "ours")}
        rows.append({"Workload": name, "Pass": way} | cells | {"Ratio": cell(own, ".2f")})
    rows += [{"Workload": MEAN, "Ratio": f"{average:.2f}"}] if (average := mean(ratios)) else []

    costs = {way: ratio([our_times.get((TENSOR, way))], our_times.get((SETTER, way))) for way in ROWS[TENSOR].passes}
    parts = [table(rows)]
    if all(costs.values()):
        shares = " and ".join(f"{cost:.2f} times the setter's {way}" for way, cost in costs.items())
        parts.append(f"Our time for a causal mask given as a tensor is {shares}. The mean leaves out `{SETTER}`.")
    if machines := sorted({record["peers_machine"] for record in records.values() if "peers_machine" in record}):
        parts.append(f"Some times are from an earlier run: {' '.join(machines)}")
    return {"attention options": with_notes("\n\n".join(parts), records)}


def details(records: Records) -> str:
    """Our plans and their kernels, each peer's fastest statement, and why a cell is empty."""
    lines = []
    for name, way, results in _passes(records):
        ours = results["ours"]
        kernels = ", ".join(f"{kernel} {time:.1f}" for kernel, time in ours.get("kernels", {}).items())
        best = "; ".join(f"{peer}: {results[peer]['label']}" for peer in PEERS if "label" in results[peer])
        lines.append(f"{name} {way}: {ours.get('label', '')} [{kernels}] {best}".rstrip())
        if len(tried := ours.get("tried", {})) > 1:
            lines += [f"    about {time:.0f} µs: {label}" for label, time in tried.items()]
        lines += [f"    {each}: {r['refused'][:200]}" for each, r in results.items() if "refused" in r]
    return "\n".join(lines)


def has_our_failure(records: Records) -> bool:
    return any("refused" in results["ours"] for _, _, results in _passes(records))


def _passes(records: Records) -> Iterator[tuple[str, str, dict[str, Record]]]:
    for name in filter(records.__contains__, ROWS):
        for way in ROWS[name].passes:
            yield name, way, {each: records[name].get(f"{way}/{each}", {}) for each in CONTENDERS}

"""The zoo's results as Markdown."""

from benchmarks.markdown import MEAN, Row, cell, mean, ratio, table, with_notes
from benchmarks.records import Record, Records

PEERS = {"eager": "Eager", "inductor": "Inductor", "graphs": "Graphs", "ours": "Ours"}


def by_job(records: Records) -> dict[str, dict[str, Record]]:
    jobs = sorted({name.split("/")[0] for name in records})
    return {job: {peer: records.get(f"{job}/{peer}", {}) for peer in PEERS} for job in jobs}


def ratios(records: Records, key: str = "step_us", peers: tuple[str, ...] = ("inductor", "graphs")) -> Record:
    return {job: ratio((r[p].get(key) for p in peers), r["ours"].get(key)) for job, r in by_job(records).items()}


def blocks(records: Records) -> dict[str, str]:
    steps, replays = ratios(records), ratios(records, "replay_us", ("inductor",))
    times, costs = [], []
    for job, peers in by_job(records).items():
        compilers = {PEERS[peer]: peers[peer] for peer in ("inductor", "ours")}
        times.append(
            {"Job": job}
            | {f"{PEERS[peer]} (µs)": cell(r.get("step_us"), ",.0f") for peer, r in peers.items()}
            | {"Ratio": cell(steps[job], ".2f")}
            | {f"Replay: {name} (µs)": cell(r.get("replay_us"), ",.0f") for name, r in compilers.items()}
            | {"Ratio: replays": cell(replays[job], ".2f")}
            | {"Before the back end (µs)": cell(peers["ours"].get("before_us"), ",.0f")}
        )
        costs.append(
            {"Job": job}
            | {f"First step: {name} (s)": cell(r.get("first_step_s"), ".0f") for name, r in compilers.items()}
            | {f"Peak: {name} (MB)": cell(r.get("peak_mb"), ",.0f") for name, r in compilers.items()}
            | {f"Error: {PEERS[peer]}": _errors(peers[peer]) for peer in ("eager", "inductor", "ours")}
        )
    means = {"Ratio": cell(mean(steps.values()), ".2f"), "Ratio: replays": cell(mean(replays.values()), ".2f")}
    times += [{"Job": MEAN} | means] if any(means.values()) else []
    parts = [table(rows) for rows in (times, costs, _starts(records), _tuned(records)) if rows]
    return {"zoo": with_notes("\n\n".join(parts), records)}


def _starts(records: Records) -> list[Row]:
    """First steps from warm caches, and ours as a share of Inductor's. It is empty if none was measured."""

    def seconds(job: str, suffix: str) -> list[float | None]:
        return [records.get(f"{job}/{peer}{suffix}", {}).get("first_step_s") for peer in ("inductor", "ours")]

    cold, warm = ({job: seconds(job, suffix) for job in by_job(records)} for suffix in ("", "/warm"))
    shares = {
        f"Ours over Inductor's: {kind}": {job: ratio([ours], theirs) for job, (theirs, ours) in times.items()}
        for kind, times in (("cold", cold), ("warm", warm))
    }
    rows: list[Row] = [
        {
            "Job": job,
            "Warm first step: Inductor (s)": cell(theirs, ".1f"),
            "Warm first step: Ours (s)": cell(ours, ".1f"),
        }
        | {name: cell(each[job], ".2f") for name, each in shares.items()}
        for job, (theirs, ours) in warm.items()
    ]
    means = {name: cell(mean(each.values()), ".2f") for name, each in shares.items()}
    return rows + [{"Job": MEAN} | means] * any(means.values()) if any(map(any, warm.values())) else []


def _tuned(records: Records) -> list[Row]:
    """The jobs that ran with max-autotune."""
    rows = []
    for job in by_job(records):
        sides = {"Inductor": records.get(f"{job}/tuned", {}), "Ours": records.get(f"{job}/ours_tuned", {})}
        theirs, ours = (each.get("step_us") for each in sides.values())
        if not (theirs or ours):
            continue
        rows.append(
            {"Job": job}
            | {f"max-autotune: {name} (µs)": cell(r.get("step_us"), ",.0f") for name, r in sides.items()}
            | {"Ratio": cell(ratio([theirs], ours), ".2f")}
            | {f"First step: {name} (s)": cell(r.get("first_step_s"), ".0f") for name, r in sides.items()}
        )
    return rows


def _errors(record: Record) -> str:
    return "; ".join(cell(record[key], ".2g") for key in ("error", "gradient_error") if key in record)

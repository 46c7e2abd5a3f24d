"""The command line."""

from typing import Annotated

import typer

from benchmarks import options
from benchmarks.attention_options import tables
from benchmarks.attention_options.rows import ROWS
from benchmarks.records import Record, load
from benchmarks.workers import ONE_CORE, Task, run

GIGABYTES = 6


def main(
    results: options.Results,
    rows: options.Names = "",
    peers: options.Names = "",
    plans: Annotated[int, typer.Option(min=1, help="Report the fastest of so many of our plans.")] = 1,
    device: options.Device = "cuda",
    small: options.Small = False,
    workers: options.Workers = options.CORES,
    timeout: options.Timeout = 120,
    gigabytes: options.Gigabytes = 76,
) -> None:
    """Check and time each row in ours, cudnn, sdpa and flex. Those left out keep their times in the file."""
    names, contenders, stored = options.chosen(rows, ROWS), options.chosen(peers, tables.CONTENDERS), load(results)
    shared = {"peers": contenders, "plans": plans, "device": device, "small": small}
    tasks = [
        Task(
            name,
            "benchmarks.attention_options.measure:measure",
            shared | {"name": name, "earlier": kept(stored.get(name, {}), contenders)},
            GIGABYTES,
            ONE_CORE,
        )
        for name in names
    ]
    succeeded = run(tasks, results, workers, timeout, gigabytes)
    measured = {name: record for name, record in load(results).items() if name in names}
    print("", tables.details(measured), *tables.blocks(load(results)).values(), sep="\n\n")
    raise typer.Exit(0 if succeeded and not tables.has_our_failure(measured) else 1)


def kept(record: Record, contenders: list[str]) -> Record:
    """The stored results of those that do not run now."""
    found = {key: value for key, value in record.items() if "/" in key and key.split("/")[1] not in contenders}
    return found and found | {"peers_machine": record.get("peers_machine", record["machine"])}


if __name__ == "__main__":
    typer.run(main)

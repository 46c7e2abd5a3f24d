"""The command line."""

import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import networks, options
from benchmarks.families import family_table
from benchmarks.kernels import PROBLEMS
from benchmarks.problem import load_workloads
from benchmarks.random_shapes import random_workloads
from benchmarks.records import load, part_of
from benchmarks.workers import ONE_CORE, Task, run

GIGABYTES, ATTENTION_GIGABYTES = 4, 16  # attention's reference stores the scores


def main(
    pattern: Annotated[str, typer.Argument(help="Run the rows whose name or family this regex matches.")] = "",
    peers: Annotated[bool, typer.Option(help="Time cuDNN, PyTorch and torch.compile too.")] = True,
    autotune: Annotated[bool, typer.Option(help="Time the autotuned plan too.")] = True,
    without: Annotated[list[str] | None, typer.Option(help="Time the graph with this engine deselected too.")] = None,
    all_plans: Annotated[bool, typer.Option("--all-plans", help="Check and time every candidate plan.")] = False,
    results: options.Kept = None,
    workers: options.Workers = options.CORES,
    timeout: options.Timeout = 300,
    gigabytes: options.Gigabytes = 76,
) -> None:
    """Check each workload against PyTorch in float32, then time it. A ratio above 1 means that we are fastest."""
    settings = {"has_peers": peers, "autotune": autotune, "all_plans": all_plans, "without": without or []}
    tasks = [
        Task(
            f"{row['family']}/{row['name']}",
            "benchmarks.kernels:measure",
            settings | {"row": row},
            ATTENTION_GIGABYTES if row["family"] == "attention" else GIGABYTES,
            ONE_CORE,
        )
        for row in load_workloads() + load_workloads("further_workloads") + networks.NETWORKS + random_workloads()
        if row["op"] in PROBLEMS and any(re.search(pattern, row[key]) for key in ("name", "family"))
    ]
    if not tasks:
        raise typer.BadParameter(f"no workload that we can run matches {pattern!r}")

    with tempfile.TemporaryDirectory() as scratch:
        path = results or Path(scratch, "kernels.json")
        succeeded, stored = run(tasks, path, workers, timeout, gigabytes), load(path)
    measured = {task.name: stored[task.name] for task in tasks if "ours" in stored[task.name]}
    for family in dict.fromkeys(name.split("/")[0] for name in measured):
        print(f"\n{family_table(part_of(measured, family))}")
    raise typer.Exit(0 if succeeded else 1)


if __name__ == "__main__":
    typer.run(main)

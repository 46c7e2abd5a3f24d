"""The command line."""

from dataclasses import replace
from typing import Annotated

import typer

from benchmarks import options
from benchmarks.records import load
from benchmarks.workers import Task, run
from benchmarks.zoo import tables
from benchmarks.zoo.jobs import GIGABYTES

PEERS = ("inductor", "graphs", "ours", "eager")
TUNED_PEERS = ("tuned", "ours_tuned")  # max-autotune, which runs only if named
WARM_PEERS = ("inductor", "ours")
# With a compiling process for each core in each worker, Inductor would exhaust the host's memory.
SHARED_CORES = {"TORCHINDUCTOR_COMPILE_THREADS": "8"}


def main(
    results: options.Results,
    jobs: options.Names = "",
    peers: options.Names = "",
    device: options.Device = "cuda",
    small: options.Small = False,
    workers: options.Workers = options.CORES,
    timeout: options.Timeout = 300,
    gigabytes: options.Gigabytes = 76,
    warm: Annotated[
        bool, typer.Option(help="Also time a second process's first step, from the first's caches.")
    ] = True,
) -> None:
    """Time each job's step in eager PyTorch, Inductor, Inductor with CUDA graphs, and our back end."""
    tasks = [
        Task(
            f"{job}/{peer}",
            "benchmarks.zoo.measure:measure",
            {"job": job, "peer": peer, "device": device, "small": small},
            GIGABYTES[job],
            SHARED_CORES if workers > 2 else {},
        )
        for job in options.chosen(jobs, GIGABYTES)
        for peer in (options.chosen(peers, PEERS + TUNED_PEERS) if peers else PEERS)
    ]
    tasks += [
        replace(task, name=f"{task.name}/warm", arguments={**task.arguments, "is_warm": True}, after=task.name)
        for task in tasks
        if warm and task.arguments["peer"] in WARM_PEERS
    ]
    tasks.sort(key=lambda task: task.arguments["peer"] == "eager")  # The short tasks fill the gaps at the end.
    succeeded = run(tasks, results, workers, timeout, gigabytes)
    print("", *tables.blocks(load(results)).values(), sep="\n\n")
    raise typer.Exit(0 if succeeded else 1)


if __name__ == "__main__":
    typer.run(main)

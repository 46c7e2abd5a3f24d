"""The command line."""

import typer

from benchmarks import options
from benchmarks.decoding import tables
from benchmarks.decoding.jobs import FLUENT_JOB, GIGABYTES
from benchmarks.records import load
from benchmarks.workers import Task, run

PEERS = ("inductor", "graphs", "ours", "fluent")
SHARED_CORES = {"TORCHINDUCTOR_COMPILE_THREADS": "2"}  # a decoder has few distinct kernels


def main(
    results: options.Results,
    jobs: options.Names = "",
    peers: options.Names = "",
    device: options.Device = "cuda",
    small: options.Small = False,
    workers: options.Workers = options.CORES,
    timeout: options.Timeout = 300,
    gigabytes: options.Gigabytes = 77,
) -> None:
    """Time each decoder's step in Inductor, Inductor with CUDA graphs, our back end, and our fluent API."""
    tasks = [
        Task(
            f"{job}/{peer}",
            "benchmarks.decoding.measure:measure",
            {"job": job, "peer": peer, "device": device, "small": small},
            GIGABYTES[job],
            SHARED_CORES,
        )
        for job in options.chosen(jobs, GIGABYTES)
        for peer in options.chosen(peers, PEERS)
        if peer != "fluent" or job == FLUENT_JOB
    ]
    succeeded = run(tasks, results, workers, timeout, gigabytes)
    print("", *tables.blocks(load(results)).values(), sep="\n\n")
    raise typer.Exit(0 if succeeded else 1)


if __name__ == "__main__":
    typer.run(main)

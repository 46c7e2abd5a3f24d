"""The host's time for a call, and for a build: `python -m benchmarks.host`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import typer

import frontend as fe
from benchmarks import options, ours, records
from benchmarks.markdown import Row
from benchmarks.problem import Problem, load_workloads

CALLS, ROUNDS = 200, 15  # Few enough calls that the launch queue never fills.
BUILT = ["resnet50_c4_3x3", "square_4096", "layernorm_1024", "attention_1k_d64_causal"]


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def calls(handle: fe.Handle) -> dict[str, float]:
    """Of a matmul of 128 by 128, which is one kernel."""
    import cudnn

    import frontend.cudnn

    a, b, c = (torch.zeros(1, 128, 128, dtype=torch.float16, device="cuda") for _ in range(3))
    workspace, found = torch.empty(2**24, dtype=torch.uint8, device="cuda"), {}
    for name, module in {"cuDNN's `execute`": cudnn, "`frontend.cudnn`'s `execute`": frontend.cudnn}.items():
        theirs = module.create_handle()
        graph = module.pygraph(
            io_data_type=module.data_type.HALF, compute_data_type=module.data_type.FLOAT, handle=theirs
        )
        inputs = [graph.tensor_like(x) for x in (a, b)]
        pack = dict(zip([*inputs, graph.matmul(*inputs).set_output(True)], (a, b, c), strict=True))
        graph.build([module.heur_mode.A])
        found[name] = microseconds(lambda g=graph, p=pack, h=theirs: g.execute(p, workspace, h))

    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    x, w = map(graph.tensor_like, (a, b))
    pack = {x: a, w: b, (x @ w).set_output(True): c}
    graph.build(handle)
    found["`execute`, with all checks"] = microseconds(lambda: graph.execute(pack, workspace, handle))
    found["A bound call"] = microseconds(graph.bind(pack, workspace))
    return found


def builds(handle: fe.Handle) -> list[Row]:
    from benchmarks.kernels import PROBLEMS

    def seconds(problem: Problem) -> float:
        start = time.perf_counter()
        problem.graph.build(handle)
        return time.perf_counter() - start

    rows = []
    for row in (row for row in load_workloads() if row["name"] in BUILT):
        cold, *warm = (seconds(PROBLEMS[row["op"]](row)) for _ in range(4))
        again = 1000 * statistics.median(warm)
        rows.append({"Graph": row["name"], "Empty cache (s)": f"{cold:.2f}", "Built before (ms)": f"{again:.1f}"})
    return rows


def import_seconds() -> float:
    program = "import time; start = time.perf_counter(); import frontend; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as bytecode:  # Which an installed package has. The first run writes it.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        times = [float(subprocess.check_output([sys.executable, "-c", program], env=environment)) for _ in range(4)]
    return statistics.median(times[1:])


def main(results: options.Kept = None) -> None:
    """Time calls next to cuDNN's, builds from an empty cache and again, and the import."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FRONTEND_CACHE_DIR"] = cache
        handle = ours.start()
        built, times = builds(handle), calls(handle)
    theirs = next(iter(times.values()))
    rows = [{"Call": name, "µs": f"{t:.1f}", "Share of cuDNN's": f"{t / theirs:.2f}"} for name, t in times.items()]
    note = f"`import frontend` takes {import_seconds():.2f} s."
    records.show("host", {"machine": records.machine(), "tables": [rows, built], "note": note}, results)


if __name__ == "__main__":
    typer.run(main)

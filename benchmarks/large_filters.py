"""Convolutions with large filters, and the error of FFT and Winograd: `python -m benchmarks.large_filters`."""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
import typer

import frontend as fe
from benchmarks import options, ours, records
from benchmarks.markdown import Row, cell, ratio
from benchmarks.problem import TYPES, Problem, Workload, new_graph
from benchmarks.timing import microseconds, rough_microseconds

Note = fe.NumericalNote_t
SLOW_MICROSECONDS = 3000  # one call of a contender that is slower is enough to time it
CUDNN_PLANS = 3

# `transforms` are the sizes that torch.fft tries.
REPLKNET = {"x": [64, 128, 56, 56], "w": [128, 1, 31, 31], "pre_padding": [15, 15], "post_padding": [15, 15]}
REPLKNET |= {"dtype": "float16", "transforms": [72, 80, 96, 128]}
HYENA = {"x": [8, 768, 8192], "w": [768, 1, 8192], "pre_padding": [8191], "post_padding": [0]}
HYENA |= {"dtype": "bfloat16", "transforms": [16384]}
WORKLOADS = {
    "depthwise_31x31": REPLKNET | {"op": "conv_fprop"},
    "causal_8192": HYENA | {"op": "conv_fprop"},
    "wgrad_31x31": REPLKNET | {"op": "conv_wgrad"},
    "wgrad_8192": HYENA | {"op": "conv_wgrad"},
}
THREE_BY_THREE = {"x": [8, 128, 28, 28], "w": [128, 128, 3, 3], "pre_padding": [1, 1], "post_padding": [1, 1]}
# Each convolution whose error is measured, and the note that selects each algorithm for it.
ERRORS = {
    "3x3 of 128 channels": (THREE_BY_THREE, [Note.WINOGRAD_TILE_4x4, Note.WINOGRAD_TILE_6x6]),
    "31x31 depthwise": (REPLKNET | {"x": [1, 128, 56, 56]}, [Note.FFT]),
    "8,192 causal": (HYENA | {"x": [1, 16, 8192], "w": [16, 1, 8192]}, [Note.FFT]),
}


def by_taps(row: Workload, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """PyTorch's own convolution, which pads both sides alike."""
    is_wgrad, rank, pre = row["op"] == "conv_wgrad", a.ndim - 2, row["pre_padding"]
    x = b if is_wgrad else a
    if pre != row["post_padding"]:
        x, pre = F.pad(x, (*pre, *row["post_padding"])), [0]
    geometry = ([1] * rank, pre, [1] * rank, False, [0] * rank, row["x"][1] // row["w"][1])
    if not is_wgrad:
        return torch.convolution(x, b, None, *geometry)
    return torch.ops.aten.convolution_backward(a, x, a.new_empty(row["w"]), None, *geometry, [False, True, False])[1]


def by_fft(row: Workload, size: int, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A depthwise convolution by torch.fft, in float32 or wider."""
    axes, pre, wide = tuple(range(2, a.ndim)), row["pre_padding"], torch.promote_types(a.dtype, torch.float32)
    forward, inverse = (partial(each, s=[size] * len(axes), dim=axes) for each in (torch.fft.rfftn, torch.fft.irfftn))
    if row["op"] == "conv_wgrad":
        planes = inverse((forward(b.to(wide)) * forward(a.to(wide)).conj()).sum(0).unsqueeze(1)).roll(pre, axes)
        return planes[(..., *map(slice, row["w"][2:]))].to(a.dtype)
    planes = inverse(forward(a.to(wide)) * forward(b.flip(axes).to(wide)).transpose(0, 1))
    starts = [taps - 1 - before for taps, before in zip(b.shape[2:], pre, strict=True)]
    return planes[(..., *(slice(at, at + n) for at, n in zip(starts, a.shape[2:], strict=True)))].to(a.dtype)


def inputs_of(row: Workload, device: str) -> list[torch.Tensor]:
    """Each row's result is as large as its input."""
    torch.manual_seed(0)
    a, b = (torch.randn(row[name], device=device) for name in ("xx" if row["op"] == "conv_wgrad" else "xw"))
    return [each.to(TYPES[row["dtype"]][0]) for each in (a, b / math.sqrt(math.prod(b.shape[1:])))]


def declared(row: Workload, inputs: list[torch.Tensor]) -> tuple[fe.Graph, list[fe.Tensor_attributes]]:
    graph = new_graph(row)
    tensors = [graph.tensor_like(each) for each in inputs]
    attributes = fe.Conv_attributes().set_pre_padding(row["pre_padding"]).set_post_padding(row["post_padding"])
    result = getattr(graph, row["op"])(*tensors, attributes).set_dim(row["w" if row["op"] == "conv_wgrad" else "x"])
    return graph, [*tensors, result.set_output(True)]


def timed(call: Callable[..., object], copies: list[list[torch.Tensor]]) -> float:
    rough = rough_microseconds(partial(call, *copies[0]))
    return rough if rough > SLOW_MICROSECONDS else microseconds(call, copies)


def time_cudnn(row: Workload, problem: Problem) -> float | None:
    from benchmarks import cudnn_peer

    ones = [1] * len(row["pre_padding"])
    try:
        calls = cudnn_peer.plans(row | {"stride": ones, "dilation": ones, "epilogue": []}, problem)
        return min(timed(call, problem.copies) for call in islice(calls, CUDNN_PLANS))
    except Exception as error:
        records.print_failure("cuDNN", error)
        return None


def measure(name: str, handle: fe.Handle) -> Row:
    row = WORKLOADS[name]
    inputs, (dtype, _, tolerance) = inputs_of(row, "cuda"), TYPES[row["dtype"]]
    expected = by_fft(row, row["transforms"][0], *(each.float() for each in inputs))
    operands = [*inputs, torch.empty(expected.shape, dtype=dtype, device="cuda")]

    def time_ours(build: Callable[[fe.Graph], object]) -> tuple[float, Problem]:
        graph, tensors = declared(row, inputs)
        build(graph)
        problem = Problem(operands, graph, tensors, partial(by_taps, row), [expected], tolerance)
        problem.check(call := ours.launcher(problem, handle))
        return timed(call, problem.copies), problem

    without, _ = time_ours(lambda graph: graph.build(handle))
    allowed, _ = time_ours(lambda graph: graph.allow_numeric_notes([Note.FFT]).build(handle))
    tuned, problem = time_ours(lambda graph: graph.allow_numeric_notes([Note.FFT]).autotune(handle))
    copies = [each[:2] for each in problem.copies]
    peers = {
        "cuDNN": time_cudnn(row, problem),
        "PyTorch": timed(problem.pytorch, copies),
        "torch.fft": min(timed(partial(by_fft, row, size), copies) for size in row["transforms"]),
    }
    times = peers | {"Without FFT": without, "FFT allowed": allowed, "Autotuned": tuned}
    return (
        {"Workload": name, "Plan": problem.graph.compilation.plan().name}
        | {f"{each} (µs)": cell(time, ",.0f") for each, time in times.items()}
        | {"Ratio": cell(ratio(filter(None, peers.values()), tuned), ".2f")}
    )


def errors(name: str, handle: fe.Handle, device: str) -> list[Row]:
    """Each algorithm's error in FLOAT, over the root mean square of the exact result."""
    row, notes = ERRORS[name]
    row, rows = row | {"op": "conv_fprop", "dtype": "float32"}, []
    inputs = inputs_of(row, device)
    exact = by_taps(row, *(each.double() for each in inputs))
    for note in (None, *notes):
        graph, (*tensors, result) = declared(row, inputs)
        graph.select_numeric_notes([note]) if note else graph.select_engines(["direct"])
        error = (
            graph.run(dict(zip(tensors, inputs, strict=True)), handle)[result] - exact
        ) / exact.square().mean().sqrt()
        figures = {"Root mean square": error.square().mean().sqrt(), "Largest": error.abs().max()}
        algorithm = note.name if note else "A plain sum"
        rows.append({"Convolution": name, "Algorithm": algorithm} | {key: f"{x:.1e}" for key, x in figures.items()})
    return rows


def main(results: options.Kept = None, rows: options.Names = "") -> None:
    """Check each workload against torch.fft in float32, then time it. A ratio above 1 means that we are fastest."""
    handle, times = ours.start(), []
    torch.backends.cudnn.benchmark = False  # its search would take minutes, and cuDNN has a column of its own
    for name in options.chosen(rows, WORKLOADS):
        times.append(measure(name, handle))
        print(times[-1], flush=True)
    tables = [times, [row for name in ERRORS for row in errors(name, handle, "cuda")]]
    records.show("large filters", {"machine": records.machine(), "tables": tables}, results)


if __name__ == "__main__":
    typer.run(main)

"""BERT through ONNX against BERT through our torch.compile back end: `python -m benchmarks.onnx_bert`."""

import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import torch
import typer
from torch import Tensor, nn

import frontend as fe
from benchmarks import options, ours, records
from benchmarks.timing import REST, count_launches, microseconds
from benchmarks.workers import ALONE, Measurement, Task, run
from frontend.onnx import load
from frontend.torch import backend

SHAPES, SMALL_SHAPES = [(1, 128), (32, 384)], [(2, 12)]  # batch and length
SMALL = dict(hidden_size=32, num_attention_heads=2, num_hidden_layers=1, intermediate_size=32, vocab_size=99)
OPSETS = {"onnx": None, "onnx23": 23}
NAMES, TURNS, CALLS, TOLERANCE = ["ids", "mask"], 9, 5, 0.01

Step = Callable[[Tensor, Tensor], Tensor]


class Bert(nn.Module):
    def __init__(self, small: bool) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        torch.manual_seed(0)  # so that every process has the same weights
        self.model = BertModel(BertConfig(**SMALL if small else {}), add_pooling_layer=False)
        self.eval().requires_grad_(False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(ids, attention_mask=mask).last_hidden_state


def padded_batch(model: Bert, batch: int, length: int, device: str) -> list[Tensor]:
    mask = torch.arange(length) < torch.randint(length // 8, length, (batch, 1))
    return [torch.randint(model.model.config.vocab_size, (batch, length)).to(device), mask.long().to(device)]


def export(small: bool, opset: int | None, path: Path) -> Path:
    """With dynamic axes, so that one export serves every shape."""
    model, axes = Bert(small), dict(enumerate(map(torch.export.Dim, ("batch", "length"))))
    example = tuple(padded_batch(model, 2, 8, "cpu"))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, example, path, input_names=NAMES, dynamic_shapes=[axes] * 2, opset_version=opset, verbose=False
        )
    return path


def through_onnx(path: Path, shape: Sequence[int], is_exact: bool, device: str) -> Step:
    network = load(path, fe.DataType_t.HALF, fe.create_handle(device))
    for name in NAMES:
        network.set_input_shape(name, shape)
    network.optimize(is_exact)
    return lambda *inputs: next(iter(network.execute(dict(zip(NAMES, inputs, strict=True))).values()))


def error_of(step: Step, inputs: list[Tensor], expected: Tensor) -> float:
    if not (error := float((step(*inputs) - expected).norm() / expected.norm())) < TOLERANCE:
        raise AssertionError(f"the relative error is {error:.3g}, but may be {TOLERANCE}")
    return error


def with_the_host(step: Step, inputs: list[Tensor]) -> float:
    """The median of a few calls, in microseconds. The card then rests."""
    seconds = []
    for _ in range(CALLS):
        start = time.perf_counter()
        float(step(*inputs)[0, 0, 0])  # waits for the stream
        seconds.append(time.perf_counter() - start)
    time.sleep(REST * sum(seconds) * inputs[0].is_cuda)
    return 1e6 * statistics.median(seconds)


def in_turns(steps: Mapping[str, Step], measure: Callable[[Step], float], turns: int) -> dict[str, str]:
    """Each contender's median. They take turns, so that the card's clock treats them alike."""
    times = defaultdict[str, list[float]](list)
    for _, (name, step) in product(range(turns), steps.items()):
        times[name].append(measure(step))
    return {name: f"{statistics.median(own):,.0f}" for name, own in times.items()}


def measure(shape: Sequence[int], sizes: str, peers: Sequence[str], device: str, small: bool) -> Measurement:
    """One setting's rows. Other processes export the model while torch.compile is at work in this one."""
    exporters = ProcessPoolExecutor(len(OPSETS), multiprocessing.get_context("fork"), torch.set_num_threads, (1,))
    with tempfile.TemporaryDirectory() as folder, exporters, torch.no_grad():
        paths = {n: exporters.submit(export, small, OPSETS[n], Path(folder, f"{n}.onnx")) for n in peers if n in OPSETS}
        if device == "cuda":
            ours.start()
        model, steps, errors = Bert(small).to(device), dict[str, Step](), {}
        expected = model(*(inputs := padded_batch(model, shape[0], shape[1], device)))
        for name in peers:
            if name in paths:
                steps[name] = through_onnx(paths[name].result(), shape, sizes == "exact", device)
            else:
                steps[name] = torch.compile(model.half(), backend=backend, dynamic=sizes != "exact")
            errors[name] = f"{error_of(steps[name], inputs, expected):.1e}"
    yield ALONE
    columns = {"With the host (us)": in_turns(steps, partial(with_the_host, inputs=inputs), TURNS)}
    if device == "cuda":
        columns["Kernels alone (us)"] = in_turns(steps, partial(microseconds, copies=[inputs], calls=1), 3)
        columns["Launches"] = {name: str(count_launches(step, inputs)) for name, step in steps.items()}
    setting, columns["Error"] = {"Shape": "{} x {}".format(*shape), "Sizes": sizes}, errors
    yield {"rows": [setting | {"Contender": n} | {title: own[n] for title, own in columns.items()} for n in steps]}


def main(
    results: options.Kept = None,
    device: options.Device = "cuda",
    small: options.Small = False,
    peers: options.Names = "",
    workers: options.Workers = options.CORES,
    timeout: options.Timeout = 300,
) -> None:
    """Check BERT-base in fp16 on padded batches against float32, then time it."""
    common = {"peers": options.chosen(peers, ["torch", *OPSETS]), "device": device, "small": small}
    tasks = [
        Task(f"{shape}, {sizes}", "benchmarks.onnx_bert:measure", common | {"shape": shape, "sizes": sizes})
        for shape, sizes in product(SMALL_SHAPES if small else SHAPES, ("dynamic", "exact"))
    ]
    with tempfile.TemporaryDirectory() as folder:
        if not run(tasks, path := Path(folder, "rows.json"), workers, timeout):
            raise typer.Exit(1)
        table = [row for task in tasks for row in records.load(path)[task.name]["rows"]]
    records.show("onnx bert", {"machine": records.machine(device), "tables": [table]}, results)


if __name__ == "__main__":
    typer.run(main)

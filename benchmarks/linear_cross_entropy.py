"""A linear layer with cross entropy, both passes, against Inductor: `python -m benchmarks.linear_cross_entropy`."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
import typer

import frontend as fe
import frontend.torch
from benchmarks import options, records

SIZES, SMALL_SIZES = (8192, 2048, 128256), (32, 16, 100)  # rows, width and classes
CALLS, TOLERANCE, REFERENCE_ROWS = 7, 0.02, 1024

Step = Callable[[], Sequence[torch.Tensor]]  # gives the loss, and the gradients of x and of the weight
Stored = Annotated[list[int] | None, typer.Option(help="Also time ours with so many MiB of logits stored.")]


def loss_of(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def pytorch(function: Callable[..., torch.Tensor], x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> Step:
    leaves = [each.detach().requires_grad_() for each in (x, weight)]

    def step() -> Sequence[torch.Tensor]:
        loss = function(*leaves, labels)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return step


def ours(attributes: fe.Linear_cross_entropy_attributes, *inputs: torch.Tensor) -> Step:
    """The workspace comes from PyTorch's allocator, which then counts it."""
    graph, (x, weight, _) = fe.Graph().set_io_data_type(fe.DataType_t.BFLOAT16), inputs
    X, Weight, Labels = map(graph.tensor_like, inputs)
    outputs = [each.set_output(True) for each in graph.linear_cross_entropy(X, Weight, None, Labels, attributes, 1)[:3]]
    graph.build(fe.create_handle(x.device.type))

    def step() -> Sequence[torch.Tensor]:
        results = x.new_empty(1, dtype=torch.float32), torch.empty_like(x), torch.empty_like(weight)
        workspace = x.new_empty(graph.get_workspace_size(), dtype=torch.uint8)
        graph.execute(dict(zip([X, Weight, Labels, *outputs], [*inputs, *results], strict=True)), workspace)
        return results

    return step


def reference(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
    """In float32, some rows at a time."""
    total = x.new_zeros((), dtype=torch.float32)
    x, weight = (each.float().requires_grad_() for each in (x, weight))
    for rows in torch.arange(len(x), device=x.device).split(REFERENCE_ROWS):
        (share := loss_of(x[rows], weight, labels[rows]) * (len(rows) / len(x))).backward()
        total += share.detach()
    assert x.grad is not None and weight.grad is not None
    return [total, x.grad, weight.grad]


def measured(step: Step, expected: Sequence[torch.Tensor]) -> dict[str, str]:
    """The memory is the peak beyond the inputs and the results."""
    errors = [(got - true).norm() / true.norm() for got, true in zip(step(), expected, strict=True)]
    error = float(torch.stack(errors).max())  # Python's max could lose a NaN.
    if not error < TOLERANCE:
        raise AssertionError(f"the relative error is {error:.3g}, but may be {TOLERANCE}")
    is_gpu, seconds, memory = expected[0].is_cuda, [], ""
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
        results = step()
        memory = f"{(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6:,.0f}"
        del results
    for _ in range(CALLS):
        start = time.perf_counter()
        float(step()[0])  # waits for the stream
        seconds.append(time.perf_counter() - start)
        time.sleep(seconds[-1] * is_gpu)  # A hot card lowers its clock.
    return {"Time (ms)": f"{1000 * statistics.median(seconds):.2f}", "Memory (MB)": memory, "Error": f"{error:.1e}"}


def main(
    results: options.Kept = None,
    device: options.Device = "cuda",
    small: options.Small = False,
    peers: options.Names = "",
    stored: Stored = None,
) -> None:
    """Check the loss and both gradients in bfloat16 against float32, then measure the time and the peak memory."""
    torch.manual_seed(0)
    rows, width, classes = SMALL_SIZES if small else SIZES
    x, weight = torch.randn(rows, width, device=device), torch.randn(classes, width, device=device) / width**0.5
    inputs = (x := x.bfloat16()), (weight := weight.bfloat16()), torch.randint(classes, (rows,), device=device)
    attributes = fe.Linear_cross_entropy_attributes
    makers = {
        "ours": lambda: ours(attributes(), *inputs),
        "compiled": lambda: pytorch(torch.compile(loss_of, backend=frontend.torch.backend), *inputs),
        "inductor": lambda: pytorch(torch.compile(loss_of), *inputs),
        "eager": lambda: pytorch(loss_of, *inputs),
    }
    steps = {name: makers[name]() for name in options.chosen(peers, makers)}
    steps |= {f"ours, {n:,} MiB stored": ours(attributes().set_stored_bytes(n << 20), *inputs) for n in stored or ()}
    expected = reference(*inputs)
    table = [{"Contender": name} | measured(step, expected) for name, step in steps.items()]
    records.show("linear cross entropy", {"machine": records.machine(device), "tables": [table]}, results)


if __name__ == "__main__":
    typer.run(main)

"""A few rows times quantized weights, against the same in bfloat16: `python -m benchmarks.quantized`."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
import typer

import frontend as fe
from benchmarks import options, records, timing
from frontend import DataType_t as Type

SHAPES, SMALL_SHAPES = ((14336, 4096), (4096, 14336)), ((32, 256),)  # of the weights: outputs and inputs
ROWS = (1, 16)
ROTATED_BYTES = 200 * 10**6  # of weights, so that none is still in L2 when its turn comes again
TOLERANCE = 2**-7  # of the largest result
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Format(NamedTuple):
    codes: Type
    block: int | None  # None for a whole row
    scale: torch.dtype
    has_zero_point: bool = False


FORMATS = {
    "bfloat16": None,
    "INT8": Format(Type.INT8, None, torch.bfloat16),
    "FP8": Format(Type.FP8_E4M3, None, torch.float32),
    "INT4": Format(Type.INT4, 128, torch.bfloat16),
    "UINT4 with zero points": Format(Type.UINT4, 128, torch.bfloat16, True),
    "MXFP4": Format(Type.FP4_E2M1, 32, torch.float8_e8m0fnu),
    "NVFP4": Format(Type.FP4_E2M1, 16, torch.float8_e4m3fn),
}
NIBBLES = {Type.INT4: (*range(8), *range(-8, 0)), Type.UINT4: range(16), Type.FP4_E2M1: (*E2M1, *(-x for x in E2M1))}


def random_weights(form: Format | None, n: int, k: int, device: str) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The stored tensors, and the weights that PyTorch expands from them."""
    if form is None:
        return [weights := torch.randn(n, k, device=device).bfloat16()], weights
    if form.codes in NIBBLES:
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
        nibbles = torch.stack([codes & 15, codes >> 4], -1).int()
        numbers = torch.tensor(NIBBLES[form.codes], dtype=torch.float32, device=device)[nibbles]
    else:
        dtype = torch.int8 if form.codes is Type.INT8 else torch.float8_e4m3fn
        numbers = (codes := (torch.randn(n, k, device=device) * 30).clamp(-128, 127).to(dtype)).float()
    blocks = n, k // (form.block or k)
    scale = (0.1 + torch.rand(blocks, device=device)).to(form.scale)
    zero = torch.randint(16, blocks, dtype=torch.uint8, device=device) * form.has_zero_point
    weights = (numbers.reshape(*blocks, -1) - zero[..., None]) * scale.float()[..., None]
    return [codes, scale, zero][: 2 + form.has_zero_point], weights.reshape(n, k).bfloat16()


def declared(form: Format | None, x: torch.Tensor, stored: list[torch.Tensor]) -> tuple[fe.Graph, list[object]]:
    """The graph, with its inputs and then its output."""
    graph = fe.Graph().set_io_data_type(Type.BFLOAT16)
    X, *Scaling = map(graph.tensor_like, (x, *stored[1:]))
    Codes = graph.tensor_like(stored[0], packed=form.codes if form and form.codes in NIBBLES else None)
    W = graph.block_scale_dequantize(Codes, *Scaling) if form else Codes  # type: ignore[arg-type]
    return graph, [X, Codes, *Scaling, (X @ W.mT).set_output(True)]


def caller(graph: fe.Graph, tensors: list[object], x: torch.Tensor, n: int) -> Callable[..., torch.Tensor]:
    y, workspace = x.new_empty(len(x), n), x.new_empty(graph.get_workspace_size(), dtype=torch.uint8)

    def call(*stored: torch.Tensor) -> torch.Tensor:
        graph.execute(dict(zip(tensors, (x, *stored, y), strict=True)), workspace)
        return y

    return call


def copies_of(stored: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    return [[each.clone() for each in stored] for _ in range(1 + ROTATED_BYTES // sum(each.nbytes for each in stored))]


def microseconds(form: Format | None, rows: int, n: int, k: int, device: str) -> float:
    """Checks the result first. On the CPU that is all."""
    (stored, weights), x = random_weights(form, n, k, device), torch.randn(rows, k, device=device).bfloat16()
    graph, tensors = declared(form, x, stored)
    call, expected = caller(graph.build(fe.create_handle(device)), tensors, x, n), F.linear(x.float(), weights.float())
    if not (error := float((call(*stored) - expected).abs().max() / expected.abs().max())) < TOLERANCE:
        raise AssertionError(f"the relative error is {error:.3g}, but may be {TOLERANCE:.3g}")
    if device == "cpu":
        return float("nan")
    with torch.cuda.stream(torch.cuda.Stream()):
        return timing.microseconds(call, copies_of(stored))


def main(results: options.Kept = None, device: options.Device = "cuda", small: options.Small = False) -> None:
    """Check each format against PyTorch, then measure its time, and its speed relative to bfloat16 weights."""
    torch.manual_seed(0)
    table = [{"Weights": name} for name in FORMATS]
    for (n, k), rows in product(SMALL_SHAPES if small else SHAPES, ROWS):
        times = [microseconds(form, rows, n, k, device) for form in FORMATS.values()]
        for row, time in zip(table, times, strict=True):
            row[f"{rows} x {k:,} x {n:,}"] = f"{time:.1f} µs ({times[0] / time:.2f})"
    records.show("quantized weights", {"machine": records.machine(device), "tables": [table]}, results)


if __name__ == "__main__":
    typer.run(main)

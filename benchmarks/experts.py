"""Grouped matmuls against `torch._grouped_mm`: `python -m benchmarks.experts`."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import typer
from torch import Tensor

import frontend as fe
from benchmarks import markdown, options, ours, records, timing
from benchmarks.steps import error

# Rows, experts, K and N. The rows are the tokens times their choices.
LAYERS = {
    "Mixtral 8x7B, gate": (8192, 8, 4096, 14336),
    "Qwen3 30B-A3B, gate and up": (32768, 128, 2048, 1536),
    "Qwen3 30B-A3B, down": (32768, 128, 768, 2048),
    "Qwen3 30B-A3B, gate and up, decoding": (256, 128, 2048, 1536),
}
SKEWS = {"even": 0.0, "skewed": 1.0}  # expert n, in a random order, is chosen in proportion to n ** -skew
TOLERANCE, CALLS = 0.01, 4


def routed(rows: int, experts: int, skew: float) -> Tensor:
    """Where each expert's rows end, if every row draws its expert."""
    chances = torch.arange(1, experts + 1, dtype=torch.float64)[torch.randperm(experts)] ** -skew
    return chances.multinomial(rows, replacement=True).bincount(minlength=experts).cumsum(0).int()


def launcher(is_forward: bool, a: Tensor, b: Tensor, ends: Tensor, y: Tensor, handle: fe.Handle) -> Callable[[], None]:
    graph, attributes = fe.Graph(), fe.Moe_grouped_matmul_attributes().set_offsets("ends")
    A, B, Ends = map(graph.tensor_like, (a, b, ends))
    if is_forward:
        Y = graph.moe_grouped_matmul(A, B, Ends, None, None, attributes)
    else:
        Y = graph.moe_grouped_matmul_bwd(B, A, Ends, attributes)
    Y.set_output(True).set_data_type(fe.DataType_t.BFLOAT16)
    return partial(graph.build(handle).execute, {A: a, B: b, Ends: ends, Y: y}, None, handle)


def measured(sizes: tuple[int, ...], skew: float, is_forward: bool, handle: fe.Handle) -> tuple[float, float]:
    """PyTorch's time and ours. The weight is stored as (experts, N, K), as in transformers."""
    (rows, experts, k, n), random = sizes, partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    a, b, ends = (
        random(rows, k),
        random(experts, n, k).mT if is_forward else random(rows, n),
        routed(rows, experts, skew),
    )
    peer = partial(torch._grouped_mm, a if is_forward else a.T, b, ends := ends.cuda())
    expected = peer()
    call = launcher(is_forward, a, b, ends, actual := torch.full_like(expected, torch.nan), handle)
    call()
    if not (found := error(actual.float(), expected.float())) < TOLERANCE:
        raise AssertionError(f"the relative error is {found:.3g}, but may be {TOLERANCE}")
    return timing.microseconds(peer, [[]], CALLS), timing.microseconds(call, [[]], CALLS)


def main(results: options.Kept = None) -> None:
    """Check and time the product and the weight's gradient in bfloat16, with the heuristics' plans."""
    torch.manual_seed(0)
    handle, table, ratios = ours.start(), [], []
    for (name, sizes), (routing, skew), is_forward in product(LAYERS.items(), SKEWS.items(), (True, False)):
        if is_forward or "decoding" not in name:
            theirs, own = measured(sizes, skew, is_forward, handle)
            ratios.append(theirs / own)
            row = {"Layer": name, "Routing": routing, "Pass": "forward" if is_forward else "weight's gradient"}
            table.append(
                row | {"PyTorch (µs)": f"{theirs:,.0f}", "Ours (µs)": f"{own:,.0f}", "Ratio": f"{ratios[-1]:.2f}"}
            )
    table.append({"Layer": markdown.MEAN, "Ratio": markdown.cell(markdown.mean(ratios), ".2f")})
    records.show("experts", {"machine": records.machine("cuda"), "tables": [table]}, results)


if __name__ == "__main__":
    typer.run(main)

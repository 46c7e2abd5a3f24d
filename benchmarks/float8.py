"""FP8 matmuls with scales, against `torch._scaled_mm` and cuDNN: `python -m benchmarks.float8`."""

from collections.abc import Callable
from itertools import islice, product
from types import SimpleNamespace

import torch
import typer
from torch import Tensor

import frontend as fe
from benchmarks import markdown, options, ours, records, timing
from benchmarks.steps import error

SHAPES = ((4096, 4096, 4096), (8192, 4096, 14336), (4096, 7168, 2048), (512, 7168, 4096))  # M, K and N
BLOCK = 128
SCALINGS = ("rows", "blocks")  # the latter are 1 x 128 of the activations, and 128 x 128 of the weights
ROTATED_BYTES = 200 * 10**6  # of operands, so that none is still in L2 when its turn comes again
TOLERANCE, CALLS = 0.01, 8


def random_operands(scaling: str, m: int, k: int, n: int, device: str) -> list[Tensor]:
    """A, B and their scales, laid out as `torch._scaled_mm` needs them."""
    a, b = (torch.randn(rows, k, device=device).mul(100).clamp(-448, 448).to(torch.float8_e4m3fn) for rows in (m, n))
    shapes = [(1, m), (n, 1)] if scaling == "rows" else [(k // BLOCK, m), (n // BLOCK, k // BLOCK)]
    scale_a, scale_b = (torch.rand(shape, device=device).add(0.5).div(100).T for shape in shapes)
    return [a, b.T, scale_a, scale_b]


def reference(a: Tensor, b: Tensor, *scales: Tensor) -> Tensor:
    def dequantized(codes: Tensor, scale: Tensor) -> Tensor:
        blocks = codes.float().reshape(len(scale), -1, scale.shape[1], codes.shape[1] // scale.shape[1])
        return (blocks * scale[:, None, :, None]).reshape(codes.shape)

    return dequantized(a, scales[0]) @ dequantized(b, scales[1])


def declared(operands: list[Tensor]) -> tuple[fe.Graph, list[fe.Tensor_attributes]]:
    graph = fe.Graph().set_io_data_type(fe.DataType_t.BFLOAT16)
    A, B, ScaleA, ScaleB = tensors = list(map(graph.tensor_like, operands))
    Y = graph.block_scale_dequantize(A, ScaleA) @ graph.block_scale_dequantize(B, ScaleB)
    return graph, [*tensors, Y.set_output(True)]


def pytorch(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, y: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=y.dtype, out=y)


def cudnn_plans(scaling: str, operands: list[Tensor]) -> list[Callable[..., None]]:
    """Rows' scales multiply the product, which is how cuDNN takes them on Hopper."""
    import cudnn

    from benchmarks import cudnn_peer

    types, wide = cudnn_peer.TYPES | {torch.float8_e4m3fn: cudnn.data_type.FP8_E4M3}, cudnn.data_type.FLOAT
    cudnn.set_stream(cudnn_peer.handle(), torch.cuda.current_stream().cuda_stream)
    graph = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide, handle=cudnn_peer.handle())
    a, b, scale_a, scale_b = tensors = [
        graph.tensor(dim=[1, *x.shape], stride=[x.numel(), *x.stride()], data_type=types[x.dtype]) for x in operands[:4]
    ]
    if scaling == "rows":
        y = graph.mul(graph.mul(graph.matmul(a, b), scale_a), scale_b)
    else:
        sides = (a, scale_a, [1, BLOCK]), (b, scale_b, [BLOCK, BLOCK])
        y = graph.matmul(*(graph.block_scale_dequantize(*side) for side in sides))
    y.set_output(True).set_data_type(cudnn.data_type.BFLOAT16)
    try:
        cudnn_peer.list_plans(graph)
    except cudnn.cudnnGraphNotSupportedError:
        return []
    found = cudnn_peer.launchers(SimpleNamespace(graph=graph, tensors=[*tensors, y], scalars={}), operands)  # type: ignore[arg-type]
    return list(islice(found, cudnn_peer.MAX_PLANS))


def measured(scaling: str, sizes: tuple[int, int, int], handle: fe.Handle) -> dict[str, float | None]:
    operands = random_operands(scaling, *sizes, "cuda")
    (graph, tensors), expected = declared(operands), reference(*operands)
    operands.append(torch.empty_like(expected, dtype=torch.bfloat16))
    copies = [[x.clone() for x in operands] for _ in range(1 + ROTATED_BYTES // sum(x.nbytes for x in operands))]

    def own(*arrays: Tensor) -> None:
        graph.execute(dict(zip(tensors, arrays, strict=True)), None, handle)

    def checked_time(call: Callable[..., object]) -> float:
        operands[-1].fill_(torch.nan)
        call(*operands)
        if not (found := error(operands[-1].float(), expected)) < TOLERANCE:
            raise AssertionError(f"the relative error is {found:.3g}, but may be {TOLERANCE}")
        return timing.microseconds(call, copies, CALLS)

    graph.build(handle)
    contenders = {"PyTorch": [pytorch], "cuDNN": cudnn_plans(scaling, operands), "Ours": [own]}
    return {name: min(map(checked_time, calls), default=None) for name, calls in contenders.items()}


def main(results: options.Kept = None) -> None:
    """Check and time E4M3 products with a bfloat16 result. Ours is the heuristics' plan, and cuDNN's its fastest."""
    torch.manual_seed(0)
    handle, table, ratios = ours.start(), [], []
    for scaling, sizes in product(SCALINGS, SHAPES):
        *peers, own = (times := measured(scaling, sizes, handle)).values()
        assert own
        ratios.append(min(filter(None, peers)) / own)
        row = {"Scales for": scaling, "M x K x N": " x ".join(f"{size:,}" for size in sizes)}
        row |= {f"{name} (µs)": markdown.cell(time, ",.1f") for name, time in times.items()}
        table.append(row | {"Ratio": f"{ratios[-1]:.2f}"})
    table.append({"Scales for": markdown.MEAN, "Ratio": markdown.cell(markdown.mean(ratios), ".2f")})
    records.show("float8", {"machine": records.machine("cuda"), "tables": [table]}, results)


if __name__ == "__main__":
    typer.run(main)

"""Attention on FP8, against cuDNN and against our bfloat16: `python -m benchmarks.attention_fp8`."""

import math
from collections.abc import Callable
from itertools import islice
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
import typer

import frontend as fe
from benchmarks import options, records, timing
from benchmarks.problem import ROTATED_BYTES

E4M3 = torch.float8_e4m3fn
DESCALE, SCALE_S, SCALE_O = 1 / 16, 256, 64
TOLERANCE = 2**-4  # of the result's norm: half a unit of FP8
CUDNN_PLANS = 3
Call = Callable[..., object]  # takes Q, K, V and O


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    is_causal: bool = False

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.heads != self.kv_heads else self.heads
        return f"{self.batch} x {heads} x {self.keys:,} x {self.size}" + ", causal" * self.is_causal


PROMPTS = [
    Shape(4, 16, 16, 4096, 4096, 128),
    Shape(2, 32, 8, 8192, 8192, 128, True),
    Shape(1, 16, 16, 16384, 16384, 128),
    Shape(8, 32, 8, 2048, 2048, 128, True),
    Shape(16, 12, 12, 1024, 1024, 64, True),
]
DECODING = [Shape(32, 32, 8, 1, 4096, 128), Shape(4, 32, 8, 1, 32768, 128)]
SMALL = Shape(1, 2, 1, 16, 16, 16, True)


def operands(shape: Shape, device: str) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Q, K and V in FP8, and the output that PyTorch computes from them."""
    sides = [(shape.heads, shape.queries), *[(shape.kv_heads, shape.keys)] * 2]
    stored = [(torch.randn(shape.batch, *side, shape.size, device=device) / DESCALE).to(E4M3) for side in sides]
    wide = (x.bfloat16() * DESCALE for x in stored)
    return stored, F.scaled_dot_product_attention(*wide, is_causal=shape.is_causal, enable_gqa=True).float()


def numbers(device: torch.device) -> list[torch.Tensor]:
    """sdpa_fp8's descales and scales, then room for its two amaxes."""
    values = *[DESCALE] * 3, 1 / SCALE_S, SCALE_S, SCALE_O, 0, 0
    return [torch.full([1] * 4, float(x), device=device) for x in values]


def ours(shape: Shape, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Call:
    """O has the type of Q."""
    graph, given = fe.Graph(), numbers(q.device)
    attributes = fe.SDPA_attributes().set_attn_scale(shape.size**-0.5).set_causal_mask(shape.is_causal)
    matrices = Q, K, V = list(map(graph.tensor_like, (q, k, v)))
    if q.dtype is E4M3:
        Out, _, *amaxes = graph.sdpa_fp8(Q, K, V, *(others := list(map(graph.tensor_like, given[:6]))), attributes)
        others += [amax.set_output(True) for amax in amaxes]
    else:
        if others := list(map(graph.tensor_like, given[:2] if k.dtype is E4M3 else [])):
            attributes.set_descale_k(others[0]).set_descale_v(others[1])
        Out, _ = graph.sdpa(Q, K, V, attributes)
    tensors, fixed = (
        [*matrices, Out.set_output(True).set_data_type(Q.get_data_type())],
        dict(zip(others, given, strict=False)),
    )
    workspace = q.new_empty(graph.build(fe.create_handle(q.device.type)).get_workspace_size(), dtype=torch.uint8)
    return lambda *arrays: graph.execute(dict(zip(tensors, arrays, strict=True)) | fixed, workspace)


def cudnns(shape: Shape, arrays: list[torch.Tensor]) -> list[Call]:
    """cuDNN's first plans, or none if it refuses the shape."""
    import cudnn

    from benchmarks.cudnn_peer import handle, launchers, list_plans, shaped_like

    cudnn.set_stream(handle(), torch.cuda.current_stream().cuda_stream)
    fp8, wide, given = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT, numbers(arrays[0].device)
    graph = cudnn.pygraph(io_data_type=fp8, intermediate_data_type=wide, compute_data_type=wide, handle=handle())
    matrices = [graph.tensor(dim=list(x.shape), stride=list(x.stride()), data_type=fp8) for x in arrays[:3]]
    scales = list(map(graph.tensor_like, given[:6]))
    settings = {"attn_scale": shape.size**-0.5, "use_causal_mask": shape.is_causal, "generate_stats": False}
    o, _, *amaxes = graph.sdpa_fp8(*matrices, *scales, **settings)
    matrices.append(shaped_like(o, arrays[3]).set_output(True).set_data_type(fp8))
    scales += [shaped_like(amax, given[0]).set_output(True).set_data_type(wide) for amax in amaxes]
    try:
        list_plans(graph)
    except cudnn.cudnnGraphNotSupportedError:
        return []
    declared = SimpleNamespace(graph=graph, tensors=matrices, scalars=dict(zip(scales, given, strict=True)))
    return list(islice(launchers(declared, arrays), CUDNN_PLANS))


def microseconds(call: Call, arrays: list[torch.Tensor], expected: torch.Tensor) -> float:
    """Checks the result first. On the CPU that is all."""
    o = arrays[3].zero_()
    call(*arrays)
    if (
        not (error := float((o.float() / (SCALE_O if o.dtype is E4M3 else 1) - expected).norm() / expected.norm()))
        < TOLERANCE
    ):
        raise AssertionError(f"the relative error is {error:.3g}, but may be {TOLERANCE:.3g}")
    if not o.is_cuda:
        return math.nan
    count = math.ceil(ROTATED_BYTES / sum(x.nbytes for x in arrays))
    return timing.microseconds(call, [[x.clone() for x in arrays] for _ in range(count)])


def time_ours(shape: Shape, inputs: list[torch.Tensor], expected: torch.Tensor) -> float:
    return microseconds(ours(shape, *inputs), [*inputs, torch.empty_like(inputs[0])], expected)


def prompt_row(shape: Shape, device: str) -> dict[str, str]:
    stored, expected = operands(shape, device)
    wide, fp8 = (time_ours(shape, inputs, expected) for inputs in ([x.bfloat16() * DESCALE for x in stored], stored))
    arrays = [*stored, torch.empty_like(stored[0])]
    theirs = min(
        (microseconds(call, arrays, expected) for call in (cudnns(shape, arrays) if device != "cpu" else [])),
        default=None,
    )
    return {
        "Batch x heads x length x head size": str(shape),
        "Our bfloat16 (µs)": f"{wide:.1f}",
        "cuDNN's FP8 (µs)": f"{theirs:.1f}" if theirs else "",
        "Our FP8 (µs)": f"{fp8:.1f}",
        "Ratio to cuDNN": f"{theirs / fp8:.2f}" if theirs else "",
    }


def decoding_row(shape: Shape, device: str) -> dict[str, str]:
    stored, expected = operands(shape, device)
    q, k, v = (x.bfloat16() * DESCALE for x in stored)
    wide, fp8 = (time_ours(shape, [q, *cache], expected) for cache in ([k, v], stored[1:]))
    return {
        "One bfloat16 query: batch x heads x keys x head size": str(shape),
        "bfloat16 K and V (µs)": f"{wide:.1f}",
        "FP8 K and V (µs)": f"{fp8:.1f}",
        "Ratio": f"{wide / fp8:.2f}",
    }


def main(results: options.Kept = None, device: options.Device = "cuda", small: options.Small = False) -> None:
    """Check each contender against PyTorch, then measure its time."""
    torch.manual_seed(0)
    if device != "cpu":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    kinds = (prompt_row, PROMPTS), (decoding_row, DECODING)
    tables = [[row(shape, device) for shape in ([SMALL] if small else shapes)] for row, shapes in kinds]
    records.show("attention on FP8", {"machine": records.machine(device), "tables": tables}, results)


if __name__ == "__main__":
    typer.run(main)

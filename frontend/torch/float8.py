"""PyTorch's float8: casts that treat overflow as it does, and its scaled matmul."""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any

import torch

from frontend.api.graph import Graph
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import GraphNotSupportedError
from frontend.importing.dtypes import FLOAT32
from frontend.importing.model_tensor import ModelTensor
from frontend.ir.layout import ceil_div
from frontend.ops.quantization import Block_scale_dequantize_attributes

TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
BLOCK = 128
_ROW_BLOCKS, _TILES = 4, 5  # BlockWise1x128 and BlockWise128x128 of ScalingType
_LAST_TO_ROUND_DOWN = 464  # to 448, the greatest float8_e4m3fn


def with_overflow(x: ModelTensor, dtype: torch.dtype) -> ModelTensor:
    """Numbers that our cast, which saturates, turns into what PyTorch's gives for x."""
    if dtype == torch.float8_e5m2:
        raise GraphNotSupportedError("PyTorch's cast to float8_e5m2 can give infinity, and ours saturates")
    x = x.held_in(DataType_t.FLOAT).retyped(FLOAT32)
    saturates = not torch.tensor(inf, device="cpu").to(dtype).float().isnan()  # which depends on its version
    return x if saturates else (x.map("abs") > _LAST_TO_ROUND_DOWN).select(x.lift(nan), x)


def _scaled_mm(
    a: ModelTensor,
    b: ModelTensor,
    scale_a: ModelTensor,
    scale_b: ModelTensor,
    bias: ModelTensor | None = None,
    *ignored: Any,
    dtype: torch.dtype,
    **options: Any,
) -> ModelTensor:
    """Each axis of the scales has one for all of its operand's axis, for each element, or for each BLOCK."""
    if dtype in TYPES:
        raise GraphNotSupportedError("its result is float8")
    if {scale_a.dtype, scale_b.dtype} != {FLOAT32}:
        raise GraphNotSupportedError("its scales are of 8 bits, and lie in the order that Blackwell reads")
    if scale_a.size == scale_b.size == 1:
        scale_a, scale_b = (scale.reshaped((1, 1)) for scale in (scale_a, scale_b))
    shape, scales = (a.shape[0], b.shape[1]), [scale_a, scale_b]
    if scale_a.shape[1] == 1 and all(scale.shape[n] in (1, shape[n]) for n, scale in enumerate(scales)):
        y = a.scope.apply(lambda graph, a, b: a @ b, [a, b], FLOAT32, DataType_t.FLOAT, shape) * scale_b * scale_a
    else:
        y = a.scope.apply(_product_of_blocks, [a, b, *scales], FLOAT32, DataType_t.FLOAT, shape)
    return y + bias if bias else y


def _product_of_blocks(graph: Graph, *tensors: Tensor) -> Tensor:
    def dequantized(codes: Tensor, scale: Tensor) -> Tensor:
        block = [1 if count == size else BLOCK for count, size in zip(scale.shape, codes.shape, strict=True)]
        attributes = Block_scale_dequantize_attributes().set_block_size(block)
        return graph.block_scale_dequantize(codes, scale, None, attributes).set_data_type(DataType_t.FLOAT)

    return dequantized(*tensors[::2]) @ dequantized(*tensors[1::2])


def _scaled_mm_v2(a: ModelTensor, b: ModelTensor, *others: Any, dtype: torch.dtype, **options: Any) -> ModelTensor:
    scales_a, recipes_a, _, scales_b, recipes_b, _, bias, _, *rest = others
    axes: Sequence[int] = rest[0] if rest else options.get("contraction_dim", ())
    if len(scales_a) != 1 or len(scales_b) != 1 or list(axes) not in ([], [1, 0]):
        raise GraphNotSupportedError("it has two levels of scales, or sums over other axes")
    scale_a, scale_b, blocks = scales_a[0], scales_b[0], ceil_div(a.shape[1], BLOCK)
    # The scales of tiles have K first, padded. Those of a row's blocks have it last.
    if recipes_a[0] == _TILES:
        scale_a = scale_a.sliced(0, 0, blocks).transposed([1, 0])
    if recipes_b[0] in (_ROW_BLOCKS, _TILES):
        scale_b = scale_b.sliced(0, 0, blocks) if recipes_b[0] == _TILES else scale_b.transposed([1, 0])
    return _scaled_mm(a, b, scale_a, scale_b, bias, dtype=dtype)


OPERATORS: dict[str, Callable[..., Any]] = {"_scaled_mm": _scaled_mm, "_scaled_mm_v2": _scaled_mm_v2}

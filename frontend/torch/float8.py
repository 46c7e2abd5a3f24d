"""PyTorch's float8: casts that treat overflow as it does, and its scaled matmul."""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any

import torch

from frontend.enums import DataType_t
from frontend.errors import GraphNotSupportedError
from frontend.importing.dtypes import FLOAT32
from frontend.importing.model_tensor import ModelTensor

TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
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
    """The scales and the bias are the epilogue of a product that is not rounded before them."""
    if dtype in TYPES:
        raise GraphNotSupportedError("its result is float8")
    for scale, each in ((scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1]))):
        if scale.dtype != FLOAT32 or not (scale.size == 1 or scale.shape == each):
            raise GraphNotSupportedError("its scales are for blocks, not for a tensor or a row")
    y = a.scope.apply(lambda graph, a, b: a @ b, [a, b], FLOAT32, DataType_t.FLOAT, (a.shape[0], b.shape[1]))
    for scale in (scale_b, scale_a):
        y *= scale.reshaped(()) if scale.size == 1 else scale
    return y + bias if bias else y


def _scaled_mm_v2(a: ModelTensor, b: ModelTensor, *others: Any, dtype: torch.dtype, **options: Any) -> ModelTensor:
    scales_a, _, _, scales_b, _, _, bias, _, *rest = others
    axes: Sequence[int] = rest[0] if rest else options.get("contraction_dim", ())
    if len(scales_a) != 1 or len(scales_b) != 1 or list(axes) not in ([], [1, 0]):
        raise GraphNotSupportedError("it has two levels of scales, or sums over other axes")
    return _scaled_mm(a, b, scales_a[0], scales_b[0], bias, dtype=dtype)


OPERATORS: dict[str, Callable[..., Any]] = {"_scaled_mm": _scaled_mm, "_scaled_mm_v2": _scaled_mm_v2}

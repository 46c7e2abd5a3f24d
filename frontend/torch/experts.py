"""Translates `_grouped_mm`, in which the offsets cut the one axis that only matrices of two dimensions have."""

from typing import Any

from frontend.errors import GraphNotSupportedError
from frontend.importing.layers import matmul, swapped
from frontend.importing.model_tensor import ModelTensor
from frontend.ops.experts import Moe_grouped_matmul_attributes


def grouped_mm(
    a: ModelTensor, b: ModelTensor, offs: ModelTensor | None = None, bias: Any = None, out_dtype: Any = None
) -> ModelTensor:
    if bias is not None:
        raise GraphNotSupportedError("it has a bias")
    if offs is None:
        return matmul(a, b)
    if a.rank == 3:
        return swapped(grouped_mm(swapped(b), swapped(a), offs).stored())
    a, b, ends = a.stored(), b.stored(), Moe_grouped_matmul_attributes().set_offsets("ends")
    if b.rank == 3:
        return a.through(lambda graph, *tensors: graph.moe_grouped_matmul(*tensors, None, None, ends), b, offs)
    return b.through(lambda graph, *tensors: graph.moe_grouped_matmul_bwd(*tensors, ends), swapped(a), offs)

"""Quantized tensors, and their products as products of 8-bit integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from frontend.api.graph import Graph
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t, ReductionMode_t
from frontend.ops.reduction import Reduction_attributes

from .dtypes import INT32
from .model_tensor import ModelTensor

MAX_TERMS = (2**31 - 1) // 255**2  # of a sum of products that cannot overflow INT32


class Quantized(NamedTuple):
    """The numbers `(values - zero) * scale`. The scale and the zero broadcast to the values."""

    values: ModelTensor
    scale: ModelTensor
    zero: ModelTensor | None  # None if it is known to be 0

    @staticmethod
    def behind(x: ModelTensor, summed: Sequence[int]) -> Quantized | None:
        """What x was dequantized from, if those are 8-bit integers whose scale is the same along the summed axes."""
        own = x.scope.notes(Dequantized).get(x)
        if not own or own.values.dtype not in (np.int8, np.uint8):
            return None
        is_uniform = own.scale.size == 1 or all(own.scale.shape[axis] == 1 for axis in summed)
        return own if is_uniform and prod(x.shape[axis] for axis in summed) <= MAX_TERMS else None


class Dequantized(dict[ModelTensor, Quantized]):
    """What each result of DequantizeLinear was made from."""

    def note_transpose(self, x: ModelTensor, y: ModelTensor, axes: Sequence[int]) -> None:
        if x in self:
            self[y] = Quantized._make(part.transposed(axes) if part and part.rank else part for part in self[x])


def nonzero(zero: ModelTensor | None) -> ModelTensor | None:
    return zero if zero and (zero.inputs or zero.known.any()) else None


def summed_in_int32(x: ModelTensor, declare: Callable[..., Tensor], *others: ModelTensor) -> ModelTensor:
    return x.scope.apply(declare, [x, *others], INT32, DataType_t.INT32, None)


def integer_matmul(
    a: ModelTensor, b: ModelTensor, a_zero: ModelTensor | None, b_zero: ModelTensor | None
) -> ModelTensor:
    """(a - a_zero) @ (b - b_zero), multiplied out so that tensor cores get the 8-bit operands as they are."""
    y = summed_in_int32(a, lambda graph, a, b: a @ b, b)
    if a_zero:
        y -= a_zero.held_in(DataType_t.INT32) * sums(b, [b.rank - 2])
    if b_zero:
        rows = sums(a, [a.rank - 1])
        y -= (rows - a_zero.held_in(DataType_t.INT32) * a.shape[-1] if a_zero else rows) * b_zero
    return y


def sums(x: ModelTensor, axes: list[int]) -> ModelTensor:
    def declare(graph: Graph, x: Tensor) -> Tensor:
        attributes = Reduction_attributes().set_mode(ReductionMode_t.ADD).set_axes(axes)
        return graph.reduction(x, attributes.set_compute_data_type(DataType_t.INT32))

    return x.scope.once(("sums", *axes), INT32, lambda: summed_in_int32(x, declare), x)

"""A matmul of two dequantized FP8 tensors. Users declare none: passes/fold_scales.py finds it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from frontend.enums import DataType_t
from frontend.ir import Operation, Value
from frontend.ir.dtypes import Array, cast
from frontend.ir.layout import Dims
from frontend.ir.loops import Nest

from .matmul import Matmul
from .quantization import Block_scale_dequantize_attributes


@dataclass(frozen=True)
class ScaledMatmul(Operation):
    """Takes the codes of A and of B, and then the scales of each."""

    matmul: Matmul
    blocks: tuple[Dims, ...]  # for each operand, the codes that share a scale along each axis; 0 stands for all
    dtypes: tuple[DataType_t, ...]  # to which each dequantized operand is rounded, if it is computed at all

    label = "scaled_matmul"

    @property
    def nest(self) -> Nest:
        return self.matmul.nest

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def dequantizing(self, operand: int, inputs: Sequence[Value]) -> Operation:
        attributes = Block_scale_dequantize_attributes().set_block_size([size or 1 for size in self.blocks[operand]])
        return attributes._operation([value.dims for value in inputs], None)

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        operands = []
        for codes, scale, block, dtype in zip(inputs[:2], inputs[2:], self.blocks, self.dtypes, strict=True):
            for axis in (axis for axis in (-2, -1) if block[axis] > 1):
                scale = scale.take(np.arange(codes.shape[axis]) // block[axis], axis)
            operands.append(cast(cast(codes * scale, dtype), DataType_t.FLOAT))
        return self.matmul.evaluate(*operands)

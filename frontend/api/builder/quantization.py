"""Quantizing and dequantizing."""

from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import expect
from frontend.ir.dtypes import FOUR_BIT
from frontend.ops.quantization import Block_scale_dequantize_attributes, Block_scale_quantize_attributes

from .core import Core


class Quantization(Core):
    def block_scale_quantize(self, x: Tensor, attributes: Block_scale_quantize_attributes) -> tuple[Tensor, ...]:
        """Returns codes of x's shape and a scale for each block, then zero points if the attributes ask for them."""
        expect(attributes, Block_scale_quantize_attributes, "block_scale_quantize")
        results = self._nodes("block_scale_quantize", attributes, [x], attributes._ports().outputs)
        codes: DataType_t = attributes.data_type
        for tensor, dtype in zip(
            results, (codes, attributes.scale_data_type, FOUR_BIT.get(codes, codes)), strict=False
        ):
            tensor.set_data_type(dtype)
        return results

    def block_scale_dequantize(
        self,
        codes: Tensor,
        scale: Tensor | float,
        zero_point: Tensor | float | None = None,
        attributes: Block_scale_dequantize_attributes | None = None,
    ) -> Tensor:
        """(codes - zero_point) * scale, with one scale and one zero point for each block."""
        operands = [codes, scale, *([] if zero_point is None else [zero_point])]
        return self._node("block_scale_dequantize", attributes, list(map(self.declaration.operand, operands)))

"""A pygraph's block scaling."""

from collections.abc import Sequence

import frontend as fe
from frontend.ir import layout
from frontend.ir.dtypes import FP8

from .arguments import integer, integers
from .datatypes import DataType
from .declaring import Declaring, configured
from .enums import NodeType
from .nodes import operation
from .tensors import tensor, unwrapped


class Quantization(Declaring):
    @operation(NodeType.BLOCK_SCALE_QUANTIZE, "Y scale", "input group_offset block_size axis transpose")
    def block_scale_quantize(
        self,
        input: tensor,
        block_size: int,
        axis: int | None = None,
        transpose: bool = False,
        compute_data_type: DataType = None,
        name: str = "",
        *,
        group_offset: tensor | None = None,
        global_scale: tensor | None = None,
    ) -> list[tensor]:
        """The results' types are set later, and `apply_defaults` hands them to the node."""
        if group_offset or global_scale:
            raise fe.GraphNotSupportedError("group_offset and global_scale are not supported")
        attributes = fe.Block_scale_quantize_attributes(data_type=fe.DataType_t.FP8_E4M3)
        configured(attributes, compute_data_type, name, block_size=integer(block_size), axis=axis)
        results = self._graph.block_scale_quantize(unwrapped(input), attributes)
        if transpose:  # The axis of the blocks becomes the innermost.
            order = layout.axis_order(tuple(input.get_dim()), tuple(input.get_stride()))
            end = order.index(attributes.axis % len(order)) + 1
            for result in results:
                result.set_stride(layout.packed(result.shape, order[end:] + order[:end]))
        return self._all_wrapped([result.set_data_type(fe.DataType_t.NOT_SET) for result in results])

    @operation(NodeType.BLOCK_SCALE_DEQUANTIZE, "Y")
    def block_scale_dequantize(
        self,
        input: tensor,
        descale: tensor,
        block_size: Sequence[int] | int,
        is_negative_scale: bool = False,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> tensor:
        """The sizes of a block are those along the last axes."""
        if is_negative_scale:
            raise fe.GraphNotSupportedError("is_negative_scale is not supported")
        sizes = integers(block_size) if isinstance(block_size, Sequence) else integer(block_size)
        attributes = configured(fe.Block_scale_dequantize_attributes(), compute_data_type, name, block_size=sizes)
        y = self._graph.block_scale_dequantize(unwrapped(input), unwrapped(descale), None, attributes)
        # A matmul's operand would take the io type, which must not round it back to 8 bits.
        if self._graph.declaration.attributes.io_data_type in (*FP8, fe.DataType_t.INT8, fe.DataType_t.UINT8):
            y.set_data_type(fe.DataType_t.FLOAT)
        return self._wrapped(y)

"""Makes one node of a matmul and the `block_scale_dequantize` of both its FP8 operands.

Tensor cores can then multiply the codes, and the scales are applied to their sums.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from frontend.enums import DataType_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import FP8, SIXTEEN_BIT
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_fixed
from frontend.ops.composite import Term
from frontend.ops.matmul import Matmul
from frontend.ops.quantization import Dequantize
from frontend.ops.scaled_matmul import ScaledMatmul
from frontend.ops.views import Reshape, Transpose

from .fuse.expansions import has_few_rows

_WIDE = (*SIXTEEN_BIT, DataType_t.FLOAT)


class _Operand(NamedTuple):
    codes: Term
    scale: Term
    block: Dims  # see ScaledMatmul.blocks

    def transposed(self, axes: Dims) -> "_Operand":
        def moved(x: Term) -> Term:
            dims = (1,) * (len(axes) - len(x.dims)) + x.dims
            return x.reshaped(dims).apply(Transpose(tuple(dims[axis] for axis in axes), axes))[0]

        scale = moved(self.scale) if any(self.block) else self.scale
        return _Operand(moved(self.codes), scale, tuple(self.block[axis] for axis in axes))

    def as_matrix(self) -> "_Operand":
        """With the batch among the rows, if each of those has its own scales, or all have the same."""
        *rows, _ = self.codes.dims
        if not any(self.block[:-1]):
            scale = self.scale.reshaped(self.scale.dims[-2:])
        elif list(self.scale.dims[:-1]) == rows and max(self.block[:-1]) == 1:
            scale = self.scale.reshaped((prod(rows), self.scale.dims[-1]))
        else:
            return self
        codes = self.codes.reshaped((prod(rows), self.codes.dims[-1]))
        return _Operand(codes, scale, (max(self.block[:-1]), self.block[-1]))


def fold_scales(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that dequantize stay, for any other readers."""
    if not any(isinstance(node.op, Dequantize) for node in nodes):
        return list(nodes)
    makers = {value: node for node in nodes for value in node.outputs}
    return [new for node in nodes for new in _folded(node, makers) or [node]]


def _folded(node: Node, makers: Mapping[Value, Node]) -> list[Node]:
    # For a few rows, `quantized_matmul` reads the same codes, and is faster.
    if not isinstance(node.op, Matmul) or node.arithmetic is not DataType_t.FLOAT or has_few_rows(node):
        return []
    nodes: list[Node] = []
    a, b = (_operand(Term(value, node.compute, nodes, node.name), makers) for value in node.inputs)
    if not (a and b) or any(size > 1 for size in (*a.block[:-2], *b.block[:-2])):
        return []
    matmul, (result,) = node.op, node.outputs
    if len(b.codes.dims) == 2 and (a := a.as_matrix()).codes.dims != matmul.a:
        matmul = Matmul((a.codes.dims[0], matmul.dims[-1]), a.codes.dims, matmul.b)
        result = Value.free(result.name, matmul.dims, result.dtype)
    op = ScaledMatmul(matmul.dims, matmul, (a.block, b.block), tuple(value.dtype for value in node.inputs))
    inputs = tuple(each.value for each in (a.codes, b.codes, a.scale, b.scale))
    nodes.append(replace(node, op=op, inputs=inputs, outputs=(result,)))
    if result is not node.outputs[0]:
        nodes.append(Node(node.name, Reshape(node.op.dims), (result,), node.outputs, result.dtype))
    return nodes


def _operand(x: Term, makers: Mapping[Value, Node]) -> _Operand | None:
    node = makers.get(x.value)
    if node is None or x.value.dtype not in _WIDE:
        return None
    codes, *scaling = (replace(x, value=value) for value in node.inputs or [x.value])
    if isinstance(node.op, Transpose) and codes.value.dtype is x.value.dtype:
        return (operand := _operand(codes, makers)) and operand.transposed(node.op.axes)
    if not isinstance(node.op, Dequantize) or codes.value.dtype not in FP8 or len(scaling) > 1:
        return None
    counts = (1,) * (len(codes.dims) - len(scaling[0].dims)) + scaling[0].dims
    block = tuple(0 if count == 1 else size for count, size in zip(counts, node.op.block, strict=True))
    is_plain = node.arithmetic is DataType_t.FLOAT and is_fixed(*block)
    is_read_in_place = not any(value.ragged_offset or value.is_empty for value in node.inputs)
    return _Operand(codes, scaling[0], block) if is_plain and is_read_in_place else None

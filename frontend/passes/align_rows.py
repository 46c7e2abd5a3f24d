"""Pads the long rows of a matmul's operand to whole cache lines. A GEMM copies rows that are not aligned to 16 bytes.

Pointwise work writes its result padded. A tensor whose strides are given is copied once for all its matmuls.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from frontend.ir import Node, Value, layout
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_fixed
from frontend.ops.matmul import Matmul
from frontend.ops.pointwise import copy_node
from frontend.ops.views import Reshape, View

LINE_BYTES, MIN_ROW_BYTES = 128, 2048


def padded_dims(value: Value) -> Dims:
    *outer, length = value.dims
    size = TYPES[value.dtype].size
    is_odd = is_fixed(length) and length * size % 16 and length * size > MIN_ROW_BYTES
    return (*outer, layout.round_up(length, LINE_BYTES // size)) if is_odd else value.dims


def odd_matrices(nodes: Sequence[Node]) -> dict[Value, set[Node]]:
    """The values that are worth padding, each with the matmuls that read it, directly or through views."""
    readers, reshaped = defaultdict[Value, set[Node]](set), set[Value]()
    for node in reversed(nodes):
        source, result = node.values[0], node.outputs[0]
        if isinstance(node.op, Matmul):
            for value in node.inputs:
                readers[value].add(node)
        elif isinstance(node.op, View):
            readers[source] |= readers[result]
            if result in reshaped or (isinstance(node.op, Reshape) and source.dims[-1] != result.dims[-1]):
                reshaped.add(source)  # padding would cost the reshape a copy
    return {v: matmuls for v, matmuls in readers.items() if matmuls and v not in reshaped and padded_dims(v) != v.dims}


def share_padded_copies(nodes: Sequence[Node]) -> list[Node]:
    """Copies the given tensors that several matmuls would each copy. Layouts are chosen later, and pad the copy."""
    matrices, copies, result = odd_matrices(nodes), dict[Value, Value](), list[Node]()
    for node in nodes:
        if isinstance(node.op, Matmul | View):
            for value in node.inputs:
                if value not in copies and len(matrices.get(value, ())) > 1 and _is_given_packed(value):
                    copies[value] = Value(value.name, value.dims, value.strides, value.dtype, free_layout=True)
                    result.append(copy_node(replace(node, origin=None), value, copies[value]))
            node = node.given(copies) if copies.keys() & set(node.inputs) else node
        result.append(node)
    return result


def _is_given_packed(value: Value) -> bool:
    """Wider types may run on the CUDA cores, which read any rows."""
    is_packed = layout.same_strides(value.dims, value.strides, layout.packed(value.dims))
    return is_packed and not value.free_layout and value.data is None and TYPES[value.dtype].size <= 2

"""Computes, once, every node whose inputs are all constant."""

from collections.abc import Container, Sequence
from dataclasses import replace

from frontend.ir import Node, Role, Value, layout, memory
from frontend.ir.constants import interned
from frontend.ir.dtypes import Array
from frontend.ir.sizes import is_fixed
from frontend.ops.attention.primitive import Attention
from frontend.ops.custom import Custom
from frontend.ops.evaluate import evaluate
from frontend.ops.pointwise import Iota, copy_node
from frontend.ops.ragged import Repack


def fold_constants(nodes: Sequence[Node], kept: Container[Node] = ()) -> list[Node]:
    folded: dict[Value, Value] = {}
    remaining = []
    for node in nodes:
        inputs = () if isinstance(node.op, Iota) else tuple(folded.get(value, value) for value in node.inputs)
        arrays = [value.data for value in inputs if value.data is not None]
        is_known = len(arrays) == len(inputs) and all(value.is_fixed for value in node.outputs) and node not in kept
        if not (is_known and is_fixed(*getattr(node.op, "starts", ()))) or isinstance(
            node.op, Custom | Attention | Repack
        ):
            remaining.append(node if inputs == node.inputs else replace(node, inputs=inputs))
            continue
        for value, array in zip(node.outputs, evaluate(node, arrays), strict=True):
            folded[value] = _constant(value, array)
            if value.role is Role.OUTPUT:
                remaining.append(copy_node(node, folded[value], value))
    return remaining


def _constant(value: Value, array: Array) -> Value:
    """Makes a folded result a constant. Broadcast axes stay broadcast, and take no memory."""
    stored = memory.compact(array).shape
    strides = layout.broadcast_strides(stored, layout.packed(stored, value.order), len(stored))
    return Value(value.name, value.dims, strides, value.dtype, Role.CONSTANT, data=interned(array))

"""Common subexpression elimination. Models rebuild the same mask, table or cast in each layer."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from frontend.ir import Node, Role, Value, memory
from frontend.ops.attention.primitive import Attention, Placeholder
from frontend.ops.custom import Custom

MAX_COMPARED_BYTES = 256  # larger constants are equal only if they share their array, as interned ones do


def merge_equal(nodes: Sequence[Node]) -> list[Node]:
    """Of equal nodes with equal inputs, only the first stays, and those that write an output."""
    merged: dict[Value, Value] = {}
    constants: dict[Hashable, Value] = {}
    firsts: dict[Hashable, Node] = {}
    kept = []
    for node in nodes:
        for value in node.inputs:
            if value.role is Role.CONSTANT and value not in merged:
                merged[value] = constants.setdefault(_contents(value), value)
        if (inputs := tuple(merged.get(value, value) for value in node.inputs)) != node.inputs:
            node = replace(node, inputs=inputs)
        first = firsts.setdefault(_computation(node), node)
        if first is node or not all(map(_is_free, node.outputs)):
            kept.append(node)
        else:
            merged |= zip(node.outputs, first.outputs, strict=True)
    return kept


def _is_free(value: Value) -> bool:
    return value.role is Role.VIRTUAL and value.free_layout


def _contents(constant: Value) -> Hashable:
    if constant.data is None:
        return constant if constant.number is None else (constant.number, constant.dims, constant.dtype)
    stored = memory.compact(constant.data)
    elements = (stored.shape, stored.tobytes()) if stored.nbytes <= MAX_COMPARED_BYTES else id(constant.data)
    return elements, constant.dims, constant.strides, constant.dtype, constant.ragged_offset


def _computation(node: Node) -> Hashable:
    """A key that is equal for nodes whose results are."""
    if isinstance(node.op, Attention | Placeholder | Custom) or any(value.ragged_offset for value in node.outputs):
        return node
    return node.op.structure, node.compute, node.allows_tf32, node.inputs, tuple(v.dtype for v in node.outputs)

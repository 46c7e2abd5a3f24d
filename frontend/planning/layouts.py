"""Chooses the strides that the user left open, and turns each reshape into a view, with a copy where it needs one."""

from collections.abc import Sequence
from dataclasses import replace

from .. import layout
from ..ir import Node, Role, Value
from ..layout import Dims
from ..ops.conv_passes import Convolution
from ..ops.pointwise import Pointwise, copy_node


def choose_layouts(nodes: Sequence[Node]) -> list[Node]:
    placed: dict[Value, Value] = {}
    result = []
    for node in nodes:
        node = replace(node, inputs=tuple(placed.get(value, value) for value in node.inputs))
        if node.op.is_view:
            placed[node.outputs[0]], copies = _reshape(node)
            result += copies
            continue
        for value in node.outputs:
            if value.free_layout:
                placed[value] = replace(value, strides=layout.packed(value.dims, _best_order(node)), alignment=16)
        result.append(replace(node, outputs=tuple(placed.get(value, value) for value in node.outputs)))
    return result


def _best_order(node: Node) -> Dims | None:
    if isinstance(node.op, Convolution):
        return layout.channels_last(len(node.op.dims))  # what tensor cores write, and read next
    if isinstance(node.op, Pointwise):
        return node.op.output_order(sorted(node.inputs, key=lambda value: not value.free_layout))
    return node.op.output_order(node.inputs)


def _reshape(node: Node) -> tuple[Value, list[Node]]:
    """The value that stands for the result, and the copies that make it."""
    (source,), (target,), copies = node.inputs, node.outputs, []
    strides = layout.reshaped_strides(source.dims, source.strides, target.dims)
    if strides is None:
        row_major = Value(source.name, source.dims, layout.packed(source.dims), source.dtype)
        copies.append(copy_node(node.name, source, row_major))
        source, strides = row_major, layout.packed(target.dims)
    view = source.viewed(target.dims, strides)
    if target.role is Role.VIRTUAL and target.dtype is source.dtype:
        return view, copies
    return target, [*copies, copy_node(node.name, view, target)]

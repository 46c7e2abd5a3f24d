"""Chooses the strides that the user left open, and turns views and concatenations into places in memory.

A view normally lies within its input. Where it is an output or a part of a concatenation, its input is placed within
it instead, so that the producer writes there. What can be neither becomes a copy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from frontend.ir import Node, Role, Value, layout
from frontend.ir.layout import Dims
from frontend.ops.conv.primitive import Convolution
from frontend.ops.custom import Custom
from frontend.ops.gather import Select
from frontend.ops.pointwise import Pointwise, copy_node
from frontend.ops.views import Concatenate, Placement, View

from .align_rows import odd_matrices, padded_dims


def choose_layouts(nodes: Sequence[Node]) -> list[Node]:
    nodes = list(_with_strides(nodes))
    placed, result = _homes(nodes), list[Node]()
    for given in nodes:
        node = given.given(placed)
        source, target = (*node.inputs, *node.outputs)[0], node.outputs[0]
        if isinstance(node.op, View) and _is_loose(target) and source.dtype is target.dtype:
            if view := node.op.of(source):
                placed[target] = source if view.is_at(source) else view
                continue
        result += _copies(node) if isinstance(node.op, Placement) else _packed_for_custom(node)
    return result


def _is_loose(value: Value) -> bool:
    return value.role is Role.VIRTUAL and not value.base


def _with_strides(nodes: Sequence[Node]) -> Iterator[Node]:
    chosen: dict[Value, Value] = {}
    broadcasts: set[Value] = set()  # their order of axes is arbitrary, so other tensors do not copy it
    matrices = odd_matrices(nodes)
    for node in nodes:
        for value in node.outputs:
            if value.free_layout:
                order = _best_order(node.given(chosen), broadcasts)
                is_row_major = order is None or order[-1] == len(order) - 1
                is_pitched = value in matrices and isinstance(node.op, Pointwise) and is_row_major
                dims = padded_dims(value) if is_pitched else value.dims
                if ((strides := layout.packed(dims, order)), 16) != (value.strides, value.alignment):
                    chosen[value] = replace(value, strides=strides, alignment=16)
                if order is None and isinstance(node.op, Pointwise):
                    broadcasts.add(chosen.get(value, value))
        yield node.given(chosen)


def _best_order(node: Node, broadcasts: set[Value]) -> Dims | None:
    if isinstance(node.op, Convolution):
        return layout.channels_last(len(node.op.dims))  # the layout that tensor-core kernels write and read best
    if isinstance(node.op, Pointwise | Concatenate):
        telling = [value for value in node.inputs if value not in broadcasts]
        return node.op.output_order(sorted(telling, key=lambda value: not value.free_layout)) if telling else None
    if isinstance(node.op, Select) and len(node.op.dims) == len(node.inputs[0].dims):
        return node.inputs[0].order  # so an image that is upsampled by indexing stays channels-last
    if isinstance(node.op, View):
        view = node.op.of(node.inputs[0])
        return view.order if view else None
    return node.op.output_order(node.inputs)


def _homes(nodes: Sequence[Node]) -> dict[Value, Value]:
    homes: dict[Value, Value] = {}
    for node in reversed(nodes):
        home = homes.get(node.outputs[0], node.outputs[0])
        if isinstance(node.op, Placement) and not (isinstance(node.op, View) and _is_loose(home)):
            for source, place in zip(node.inputs, node.op.places(home, node.inputs), strict=True):
                if place and source.free_layout and source.dtype is home.dtype:
                    homes.setdefault(source, place)
    return homes


def _copies(node: Node) -> Iterator[Node]:
    assert isinstance(node.op, Placement)
    (target,) = node.outputs
    for source, place in zip(node.inputs, node.op.places(target, node.inputs), strict=True):
        if place is None:
            assert isinstance(node.op, View)
            if not node.op.of(source):
                yield copy_node(node, source, source := _row_major(source))
            view = node.op.of(source)
            assert view
            source, place = view, target
        if not source.is_at(place):
            yield copy_node(node, source, place)


def _packed_for_custom(node: Node) -> list[Node]:
    if not isinstance(node.op, Custom):
        return [node]
    tensors = (*node.inputs, *node.outputs)
    packed = {v: _row_major(v) for v in tensors if not layout.same_strides(v.dims, v.strides, layout.packed(v.dims))}
    before = [copy_node(node, value, packed[value]) for value in packed if value in node.inputs]
    after = [copy_node(node, packed[value], value) for value in packed if value in node.outputs]
    return [*before, node.given(packed), *after]


def _row_major(value: Value) -> Value:
    return Value(value.name, value.dims, layout.packed(value.dims), value.dtype)

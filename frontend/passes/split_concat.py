"""Moves pointwise work from after a concatenation to before it, where it joins the kernels that make the parts.

RoPE, written as x * cos + concatenate(-second_half, first_half) * sin, becomes one kernel this way.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from frontend.ir import Node, Role, Value, layout
from frontend.ops.pointwise import Pointwise, copy_node
from frontend.ops.views import Concatenate, Slice

from .prune import prune

MAX_PARTS, MAX_DEPTH = 4, 8


def split_at_concatenations(nodes: Sequence[Node]) -> list[Node]:
    splitter = _Splitter(nodes)
    for node in nodes:
        splitter.add(splitter.split(node) if isinstance(node.op, Pointwise) else node)
    return prune(splitter.nodes)


class _Splitter:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes: list[Node] = []
        self._readers = Counter(value for node in nodes for value in node.inputs)
        self._makers: dict[Value, Node] = {}

    def add(self, node: Node) -> Value:
        self.nodes.append(node)
        self._makers |= dict.fromkeys(node.outputs, node)
        return node.outputs[0]

    def split(self, node: Node) -> Node:
        """If a pointwise node reads a concatenation, returns an equivalent concatenation of pointwise parts."""
        for maker in filter(None, map(self._private_maker, node.inputs)):
            if isinstance(cut := maker.op, Concatenate) and cut.dims == node.op.dims and len(cut.sizes) <= MAX_PARTS:
                parts = tuple(self._computed(node, cut, number, MAX_DEPTH) for number in range(len(cut.sizes)))
                return replace(maker, inputs=parts, outputs=node.outputs)
        return node

    def _private_maker(self, value: Value) -> Node | None:
        return self._makers.get(value) if value.role is Role.VIRTUAL and self._readers[value] == 1 else None

    def _computed(self, node: Node, cut: Concatenate, number: int, depth: int) -> Value:
        inputs = tuple(self._piece(value, node, cut, number, depth) for value in node.inputs)
        dims = cut.parts[number].dims
        return self.add(
            replace(node, op=replace(node.op, dims=dims), inputs=inputs, outputs=_like(node.outputs[0], dims))
        )

    def _piece(self, value: Value, reader: Node, cut: Concatenate, number: int, depth: int) -> Value:
        part, maker = cut.parts[number], self._private_maker(value)
        if maker and maker.op == cut:
            given = maker.inputs[number]
            return given if given.dtype is value.dtype else self.add(copy_node(maker, given, *_like(value, part.dims)))
        if maker and isinstance(maker.op, Pointwise) and value.dims == cut.dims and depth:
            return self._computed(maker, cut, number, depth - 1)
        axis = cut.axis - len(cut.dims) + len(value.dims)
        if axis < 0 or value.dims[axis] == 1:
            return value
        op = Slice.along(value.dims, axis, part.starts[cut.axis], cut.sizes[number])
        return self.add(Node(reader.name, op, (value,), _like(value, op.dims), value.dtype))


def _like(value: Value, dims: layout.Dims) -> tuple[Value]:
    return (Value.free(value.name, dims, value.dtype),)

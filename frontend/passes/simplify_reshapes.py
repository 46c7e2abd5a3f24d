"""Merges reshapes, so that fewer need a copy.

- Two reshapes in a row become one.
- A reshape that only splits axes moves before a transpose, where it may merge with an earlier reshape.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

from frontend.ir import Node, Role, Value
from frontend.ir.layout import Dims
from frontend.ops.views import Reshape, Transpose

from .prune import prune


def simplify_reshapes(nodes: Sequence[Node]) -> list[Node]:
    simplifier = _Simplifier()
    for node in nodes:
        simplifier.add(node)
    return prune(simplifier.nodes)


class _Simplifier:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._makers: dict[Value, Node] = {}
        self._replaced: dict[Value, Value] = {}  # the results of reshapes that change nothing

    def add(self, node: Node) -> Value:
        """Appends a node or its rewritten form, and returns the value that holds its first result."""
        node = node.given(self._replaced)
        if isinstance(node.op, Reshape) and node.origin is None:  # The parts of a composite are already arranged.
            node = self._merged(node)
        result = node.outputs[0]
        if isinstance(node.op, Reshape) and _is_plain_view(node) and node.inputs[0].dims == result.dims:
            return self._replaced.setdefault(result, node.inputs[0])
        self.nodes.append(node)
        self._makers |= dict.fromkeys(node.outputs, node)
        return result

    def _merged(self, node: Node) -> Node:
        """Takes a reshape, and returns a node with the same result that reads an earlier value."""
        (source,), dims = node.inputs, node.op.dims
        if earlier := self._before_reshape(source):
            return self._merged(replace(node, inputs=(earlier,)))
        maker = self._makers.get(source)
        if not (maker and isinstance(maker.op, Transpose) and _is_plain_view(maker)):
            return node
        if not (parts := _split_axes(source.dims, dims)):
            return node
        order = [part for axis in range(len(parts)) for part in parts[maker.op.axes.index(axis)]]
        split = self._reshaped(node, maker.inputs[0], tuple(dims[part] for part in order))
        return replace(node, op=Transpose(dims, tuple(map(order.index, range(len(dims))))), inputs=(split,))

    def _before_reshape(self, value: Value) -> Value | None:
        """The computed value that `value` is a reshape of, if any."""
        maker = self._makers.get(value)
        if maker and isinstance(maker.op, Reshape) and maker.origin is None and _is_plain_view(maker):
            return maker.inputs[0] if maker.inputs[0] in self._makers else None
        return None

    def _reshaped(self, cause: Node, value: Value, dims: Dims) -> Value:
        return self.add(Node(cause.name, Reshape(dims), (value,), (_temporary(value, dims),), value.dtype))


def _is_plain_view(node: Node) -> bool:
    """Whether a node's result keeps the input's type, is not an output, and has no strides set by the user."""
    (source,), (result,) = node.inputs, node.outputs
    return result.role is Role.VIRTUAL and result.free_layout and result.dtype is source.dtype


def _temporary(like: Value, dims: Dims) -> Value:
    return Value.free(like.name, dims, like.dtype)


def _split_axes(old: Dims, new: Dims) -> list[range] | None:
    """The new axes that make up each old one, if a reshape only splits axes."""
    new_counts, old_counts = list(accumulate(new, mul, initial=1)), list(accumulate(old[:-1], mul, initial=1))
    if not all(count in new_counts for count in old_counts):
        return None
    return [range(*ends) for ends in pairwise([*map(new_counts.index, old_counts), len(new)])]

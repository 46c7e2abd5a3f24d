"""Splits a matmul in two if pointwise work combines the halves of its columns, as GEGLU and SwiGLU do.

No epilogue sees both halves of one matmul. With a matmul for each half, that work joins their common epilogue.
A thin product is split wherever its columns are, as into Q, K and V: the parts share a launch, with an epilogue each.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from frontend.ir import Node, Operation, Role, Value
from frontend.ir.group import Group
from frontend.ir.sizes import is_fixed
from frontend.ops.experts import GroupedMatmul
from frontend.ops.matmul import Matmul
from frontend.ops.pointwise import Pointwise, copy_node
from frontend.ops.views import Concatenate, Reshape, Slice, View

from .fuse.products import ThinProduct
from .prune import prune
from .quantized_weights import dequantizing

ALIGNED_COLUMNS, MAX_DEPTH, MAX_PARTS = 16, 8, 3


def split_gates(nodes: Sequence[Node]) -> list[Node]:
    graph, replaced = _Graph(nodes), dict[Node, list[Node]]()
    for whole, slices in graph.readers.items():
        if _are_parts(whole, slices) and (chain := graph.chain(whole, MAX_DEPTH)):
            if graph.is_thin(chain[0]) or (_are_halves(whole, slices) and graph.meet(*slices)):
                replaced |= {node: _for_part(chain, node) for node in slices}
    return prune([new for node in nodes for new in replaced.get(node, [node])]) if replaced else list(nodes)


class _Graph:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._makers = {value: node for node in nodes for value in node.outputs}
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self.readers[value].append(node)

    def meet(self, first: Node, second: Node) -> bool:
        return not self._following(first, MAX_DEPTH).isdisjoint(self._following(second, MAX_DEPTH))

    def is_thin(self, matmul: Node) -> bool:
        return ThinProduct.of(Group.of(replace(matmul, inputs=tuple(map(self._placed, matmul.inputs))))) is not None

    def chain(self, value: Value, depth: int) -> list[Node]:
        """A matmul, and the nodes that lead from it to this value, column by column. Nothing else reads those."""
        if value.role is not Role.VIRTUAL or not depth or (node := self._makers.get(value)) is None:
            return []
        if isinstance(node.op, Matmul | GroupedMatmul):  # Quantized weights are streamed only whole.
            return [] if dequantizing(node, self._makers) else [node]
        for source in node.inputs if isinstance(node.op, Pointwise | Reshape) else ():
            is_whole = source.dims[-1] == value.dims[-1] and prod(source.dims) == prod(value.dims)
            if is_whole and len(self.readers[source]) == 1 and (earlier := self.chain(source, depth - 1)):
                return [*earlier, node]
        return []

    def _placed(self, value: Value) -> Value:
        """A value with the strides that it will have if it is a view."""
        node = self._makers.get(value)
        return (node.op.of(self._placed(node.inputs[0])) if node and isinstance(node.op, View) else None) or value

    def _following(self, node: Node, depth: int) -> set[Node]:
        """The pointwise work on a node's result."""
        found, latest = set[Node](), {node}
        for _ in range(depth):
            readers = (reader for each in latest for reader in self.readers.get(each.outputs[0], ()))
            latest = {reader for reader in readers if isinstance(reader.op, Pointwise)} - found
            found |= latest
        return found


def _are_parts(whole: Value, readers: list[Node]) -> bool:
    """Whether the readers are a few slices that share out the columns."""
    cuts = [node.op for node in readers if isinstance(node.op, Slice) and node.outputs[0].role is Role.VIRTUAL]
    if not 1 < len(cuts) == len(readers) <= MAX_PARTS or not all(is_fixed(c.starts[-1], c.dims[-1]) for c in cuts):
        return False
    cuts.sort(key=lambda cut: cut.starts[-1])
    sizes = tuple(cut.dims[-1] for cut in cuts)
    is_aligned = is_fixed(whole.dims[-1]) and all(size % ALIGNED_COLUMNS == 0 for size in sizes)
    return (
        is_aligned
        and sum(sizes) == whole.dims[-1]
        and cuts == Concatenate(whole.dims, len(whole.dims) - 1, sizes).parts
    )


def _are_halves(whole: Value, parts: list[Node]) -> bool:
    return [2 * node.op.dims[-1] for node in parts] == [whole.dims[-1]] * 2


def _for_part(chain: list[Node], part: Node) -> list[Node]:
    """The chain, for only the columns that a slice keeps."""
    assert isinstance(part.op, Slice)
    start, size, nodes, cuts = part.op.starts[-1], part.op.dims[-1], list[Node](), dict[Value, Value]()

    def cut(value: Value) -> Value:
        if value not in cuts and value.dims[-1] != 1:
            op = Slice.along(value.dims, len(value.dims) - 1, start, size)
            nodes.append(Node(part.name, op, (value,), (cuts.setdefault(value, _like(value, size)),), value.dtype))
        return cuts.get(value, value)

    for node in chain:
        (output,) = node.outputs
        result = cuts[output] = _like(output, size)
        if isinstance(node.op, Matmul):
            inputs: tuple[Value, ...] = node.inputs[0], cut(node.inputs[1])
            op: Operation = Matmul(result.dims, inputs[0].dims, inputs[1].dims)
        elif isinstance(node.op, GroupedMatmul):
            inputs, op = (node.inputs[0], cut(node.inputs[1]), node.inputs[2]), replace(node.op, dims=result.dims)
        else:
            inputs, op = tuple(map(cut, node.inputs)), replace(node.op, dims=result.dims)
        nodes.append(replace(node, op=op, inputs=inputs, outputs=(result,)))
    return [*nodes, copy_node(part, result, part.outputs[0])]


def _like(value: Value, columns: int) -> Value:
    dims = (*value.dims[:-1], columns)
    return Value.free(value.name, dims, value.dtype)

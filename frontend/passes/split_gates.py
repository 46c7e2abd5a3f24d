"""Splits a matmul in two if pointwise work combines the halves of its columns, as GEGLU and SwiGLU do.

No epilogue sees both halves of one matmul. With a matmul for each half, that work joins the second one's epilogue.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from frontend.ir import Node, Operation, Role, Value
from frontend.ir.sizes import is_fixed, typical
from frontend.ops.matmul import Matmul
from frontend.ops.pointwise import Pointwise, copy_node
from frontend.ops.views import Reshape, Slice

from .prune import prune

MIN_ELEMENTS = 2**23  # for fewer, starting a second GEMM costs more than the traffic that it saves
ALIGNED_COLUMNS, MAX_DEPTH = 16, 8


def split_gates(nodes: Sequence[Node]) -> list[Node]:
    graph, replaced = _Graph(nodes), dict[Node, list[Node]]()
    for whole, slices in graph.readers.items():
        if _are_halves(whole, slices) and graph.meet(*slices) and (chain := graph.chain(whole, MAX_DEPTH)):
            replaced |= {node: _for_half(chain, node) for node in slices}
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

    def chain(self, value: Value, depth: int) -> list[Node]:
        """A matmul, and the nodes that lead from it to this value, column by column. Nothing else reads those."""
        if value.role is not Role.VIRTUAL or not depth or (node := self._makers.get(value)) is None:
            return []
        if isinstance(node.op, Matmul):
            return [node]
        for source in node.inputs if isinstance(node.op, Pointwise | Reshape) else ():
            is_whole = source.dims[-1] == value.dims[-1] and prod(source.dims) == prod(value.dims)
            if is_whole and len(self.readers[source]) == 1 and (earlier := self.chain(source, depth - 1)):
                return [*earlier, node]
        return []

    def _following(self, node: Node, depth: int) -> set[Node]:
        """The pointwise work on a node's result."""
        found, latest = set[Node](), {node}
        for _ in range(depth):
            readers = (reader for each in latest for reader in self.readers.get(each.outputs[0], ()))
            latest = {reader for reader in readers if isinstance(reader.op, Pointwise)} - found
            found |= latest
        return found


def _are_halves(whole: Value, readers: list[Node]) -> bool:
    if len(readers) != 2 or not all(isinstance(n.op, Slice) and n.outputs[0].role is Role.VIRTUAL for n in readers):
        return False
    *others, columns = whole.dims
    if not is_fixed(columns) or columns % (2 * ALIGNED_COLUMNS):
        return False
    halves = [Slice.along(whole.dims, len(others), start, columns // 2) for start in (0, columns // 2)]
    rows = typical(prod(others))  # the two products of one row are one kernel, however small they are
    return [node.op for node in readers] in (halves, halves[::-1]) and (rows == 1 or rows * columns >= MIN_ELEMENTS)


def _for_half(chain: list[Node], half: Node) -> list[Node]:
    """The chain, for only the columns that a slice keeps."""
    assert isinstance(half.op, Slice)
    start, size, nodes, halves = half.op.starts[-1], half.op.dims[-1], list[Node](), dict[Value, Value]()

    def cut(value: Value) -> Value:
        if value not in halves and value.dims[-1] != 1:
            op = Slice.along(value.dims, len(value.dims) - 1, start, size)
            nodes.append(Node(half.name, op, (value,), (halves.setdefault(value, _like(value, size)),), value.dtype))
        return halves.get(value, value)

    for node in chain:
        (output,) = node.outputs
        result = halves[output] = _like(output, size)
        if isinstance(node.op, Matmul):
            inputs: tuple[Value, ...] = node.inputs[0], cut(node.inputs[1])
            op: Operation = Matmul(result.dims, inputs[0].dims, inputs[1].dims)
        else:
            inputs, op = tuple(map(cut, node.inputs)), replace(node.op, dims=result.dims)
        nodes.append(replace(node, op=op, inputs=inputs, outputs=(result,)))
    return [*nodes, copy_node(half, result, half.outputs[0])]


def _like(value: Value, columns: int) -> Value:
    dims = (*value.dims[:-1], columns)
    return Value.free(value.name, dims, value.dtype)

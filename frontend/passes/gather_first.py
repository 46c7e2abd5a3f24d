"""Gathers before normalizing, so that cross entropy stores no log-probabilities.

gather(f(x, statistics)) becomes f(gather(x), statistics), where the statistics are reductions along the gathered axis.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Node, Role, Value
from frontend.ir.layout import Dims
from frontend.ops.composite import Term
from frontend.ops.gather import Select
from frontend.ops.monoid import Reduce
from frontend.ops.pointwise import Pointwise
from frontend.ops.views import View

from .prune import prune

_NARROW = (DataType_t.HALF, DataType_t.BFLOAT16)


def gather_first(nodes: Sequence[Node]) -> list[Node]:
    readers = Counter(value for node in nodes for value in node.inputs)
    makers = {value: node for node in nodes for value in node.outputs}
    following, result = dict[Value, Node](), list[Node]()  # the reductions, and the pointwise work on their results
    for node in nodes:
        if isinstance(node.op, Reduce) or (isinstance(node.op, Pointwise) and following.keys() & node.inputs):
            following |= dict.fromkeys(node.outputs, node)
        chain = _chain(node, following) if _gathers_within_rows(node) and readers[node.inputs[0]] == 1 else []
        result += _reordered(node, chain, makers) if chain else [node]
    return prune(result)


def _gathers_within_rows(node: Node) -> bool:
    if not isinstance(node.op, Select) or node.op.name != "gather_elements" or node.inputs[0].role is not Role.VIRTUAL:
        return False
    (axis,), data, few = node.op.selection.indexed_axes, node.inputs[0].dims, node.op.dims
    return (data[:axis], data[axis + 1 :]) == (few[:axis], few[axis + 1 :]) and few[axis] < data[axis]


def _chain(gather: Node, following: dict[Value, Node]) -> list[Node]:
    """The nodes that lead to the data, first to last. Of their operands, only one varies along the gathered axis."""
    chain, data, axis = list[Node](), gather.inputs[0], _axis(gather)
    while (node := following.get(data)) and isinstance(node.op, Pointwise):
        varying = {value for value in node.inputs if len(value.dims) >= -axis and value.dims[axis] != 1}
        if [value.dims for value in varying] != [data.dims]:
            break
        chain, (data,) = [node, *chain], varying
    return chain


def _reordered(gather: Node, chain: list[Node], makers: dict[Value, Node]) -> list[Node]:
    (data, indices), dims = gather.inputs, gather.op.dims
    source = next(value for value in chain[0].inputs if value.dims == data.dims)
    nodes = list[Node]()
    narrow = _before_widening(source, makers, nodes)
    few = {source: _like(narrow, dims)} | {node.outputs[0]: _like(node.outputs[0], dims) for node in chain}
    nodes.append(replace(gather, inputs=(narrow, indices), outputs=(few[source],), compute=narrow.dtype))
    nodes += (replace(node.given(few), op=replace(node.op, dims=dims), origin=None) for node in chain)
    # An index out of range gives zero, not f(0).
    index, size = Term(indices, DataType_t.INT64, nodes, gather.name), data.dims[_axis(gather)]
    is_inside = index.map(Mode.CMP_GE, -size).map(Mode.LOGICAL_AND, index.map(Mode.CMP_LT, size))
    Term(few[data], data.dtype, nodes, gather.name).where(is_inside)
    return [*nodes[:-1], replace(nodes[-1], outputs=gather.outputs)]


def _before_widening(value: Value, makers: dict[Value, Node], nodes: list[Node]) -> Value:
    """The same numbers in 16 bits, if they were cast from those. A gather reads memory, so the cast would be stored."""
    if (maker := makers.get(value)) is None or len(maker.inputs) != 1 or value.dtype is not DataType_t.FLOAT:
        return value
    (source,), op = maker.inputs, maker.op
    if isinstance(op, Pointwise) and op.mode is Mode.IDENTITY and source.dims == value.dims:
        return source if source.dtype in _NARROW and maker.compute in (source.dtype, value.dtype) else value
    if not isinstance(op, View) or (narrow := _before_widening(source, makers, nodes)) is source:
        return value
    nodes.append(replace(maker, inputs=(narrow,), outputs=(_like(narrow, value.dims),), compute=narrow.dtype))
    return nodes[-1].outputs[0]


def _axis(gather: Node) -> int:
    """Counted from the end, as broadcasting aligns operands there."""
    assert isinstance(gather.op, Select)
    return gather.op.selection.indexed_axes[0] - len(gather.op.dims)


def _like(value: Value, dims: Dims) -> Value:
    return Value.free(value.name, dims, value.dtype)

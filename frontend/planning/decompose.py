"""Replaces each composite node by its parts."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir import Node, Role, Value
from ..ops.composite import Composite
from ..ops.pointwise import Iota, Pointwise, copy_node


def decompose(nodes: Sequence[Node]) -> list[Node]:
    return [step for node in nodes for part in _parts(node) for step in _with_inputs_in_memory(part)]


def _parts(node: Node) -> list[Node]:
    if not isinstance(node.op, Composite):
        return [node]
    parts, results = node.op.expand(node)
    # A result that the formula uses again must stay unrounded, so its output is a copy.
    unread = {value for part in parts for value in part.outputs} - {value for part in parts for value in part.inputs}
    renamed: dict[Value, Value] = {}
    copies = []
    for result, output in zip(results, node.outputs, strict=True):
        if result in unread and result not in renamed:
            renamed[result] = output
        else:
            copies.append(replace(copy_node(node, renamed.get(result, result), output), origin=node))
    return [*(replace(part, outputs=tuple(renamed.get(v, v) for v in part.outputs)) for part in parts), *copies]


def _with_inputs_in_memory(node: Node) -> list[Node]:
    """Only pointwise nodes take numbers that are passed by value."""
    if isinstance(node.op, Pointwise | Iota):
        return [node]
    stored = {v: replace(v, role=Role.VIRTUAL, is_by_value=False) for v in node.inputs if v.is_by_value}
    copies = [copy_node(node, *pair) for pair in stored.items()]
    return [*copies, replace(node, inputs=tuple(stored.get(value, value) for value in node.inputs))]

"""Drops the nodes that no output depends on."""

from collections.abc import Sequence

from frontend.ir import Node, Role


def prune(nodes: Sequence[Node]) -> list[Node]:
    needed = {value for node in nodes for value in node.outputs if value.role is Role.OUTPUT}
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]

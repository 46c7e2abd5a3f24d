"""AOTAutograd's boxed calls: the callee takes a list and empties it, so that each argument dies at its last use."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

from torch import fx

from frontend.runtime.addresses import picker


def boxed_forward(module: fx.GraphModule, graph: fx.Graph, leading: int) -> Callable[..., Any]:
    """The graph as a function of its `leading` first arguments, and of a list with the others."""
    boxed, placeholders = fx.Graph(), graph.find_nodes(op="placeholder")
    copies = {node: boxed.node_copy(node) for node in placeholders[:leading]}
    box = boxed.placeholder("arguments")
    positions = {boxed.call_function(getitem, (box, n)): n for n in range(len(placeholders) - leading)}
    copies |= zip(placeholders[leading:], positions, strict=True)
    clearing = boxed.call_method("clear", (box,))
    boxed.output(boxed.graph_copy(graph, copies))

    # A run may take hundreds of arguments, and the GPU waits while Python takes them one by one.
    for node in list(boxed.nodes):
        given = node.args[-1] if node.op == "call_function" and node.args else None
        if type(given) is tuple and given and all(isinstance(x, fx.Node) and x in positions for x in given):
            with boxed.inserting_before(clearing):
                node.update_arg(len(node.args) - 1, boxed.call_function(_taking([positions[x] for x in given]), (box,)))
    for item in positions:
        if not item.users:
            boxed.erase_node(item)
    forward: Callable[..., Any] = fx.GraphModule(module, boxed).forward
    return forward


def _taking(positions: Sequence[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """FX can call only a function that has a name."""
    pick = picker(positions)

    def take(arguments: list[Any]) -> tuple[Any, ...]:
        return pick(arguments)

    return take

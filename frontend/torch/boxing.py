"""AOTAutograd's boxed calls: the callee takes a list and empties it, so that each argument dies at its last use."""

from collections.abc import Callable
from operator import getitem
from typing import Any

from torch import fx


def boxed_forward(module: fx.GraphModule, graph: fx.Graph, leading: int) -> Callable[..., Any]:
    """The graph as a function of its `leading` first arguments, and of a list with the others."""
    boxed, placeholders = fx.Graph(), graph.find_nodes(op="placeholder")
    copies = {node: boxed.node_copy(node) for node in placeholders[:leading]}
    box = boxed.placeholder("arguments")
    for position, node in enumerate(placeholders[leading:]):
        copies[node] = boxed.call_function(getitem, (box, position))
    boxed.call_method("clear", (box,))
    boxed.output(boxed.graph_copy(graph, copies))
    forward: Callable[..., Any] = fx.GraphModule(module, boxed).forward
    return forward

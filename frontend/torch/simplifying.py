"""Removes from a graph of `with_sizes` what would make operators fall back for no gain."""

import torch
from torch import fx

from .support import refusal
from .symbols import has_meta, meta_of

_aten = torch.ops.aten


def simplify(graph: fx.Graph) -> None:
    # An update gives back its destination. Once nothing reads it, a graph of ours can make it in place.
    for update in graph.find_nodes(op="call_function", target=_aten.copy_.default):
        graph.output_node().replace_input_with(update, update.args[0])
    for cat in graph.find_nodes(op="call_function", target=_aten.cat.default):
        _drop_empty_parts(cat)
    graph.eliminate_dead_code()


def _drop_empty_parts(cat: fx.Node) -> None:
    """A growing KV cache starts as an empty tensor, which would cut the graph in each layer."""
    parts = cat.args[0]
    if all(map(has_meta, (cat, *parts))):
        kept = [part for part in parts if meta_of(part).size or meta_of(part).dtype != meta_of(cat).dtype]
        cat.update_arg(0, kept or parts)
        if refusal(cat, set()):  # in PyTorch, even an empty part has a say in the result's layout
            cat.update_arg(0, parts)

"""Removes from a graph of `with_sizes` what would make operators fall back for no gain."""

from typing import Any

import torch
from torch import fx

from .aten import BROADCASTING
from .support import is_mutation, is_view, name_of, refusal
from .symbols import has_meta, meta_of

_aten = torch.ops.aten


def simplify(graph: fx.Graph) -> None:
    # An update gives back its destination. Once nothing reads it, a graph of ours can make it in place.
    for update in graph.find_nodes(op="call_function", target=_aten.copy_.default):
        graph.output_node().replace_input_with(update, update.args[0])
    for cat in graph.find_nodes(op="call_function", target=_aten.cat.default):
        _drop_empty_parts(cat)
    for node in filter(has_meta, graph.nodes):
        _skip_empty_work(node)
    graph.eliminate_dead_code()


def _drop_empty_parts(cat: fx.Node) -> None:
    """A growing KV cache starts as an empty tensor, which would cut the graph in each layer."""
    parts = cat.args[0]
    if all(map(has_meta, (cat, *parts))):
        kept = [part for part in parts if meta_of(part).size or meta_of(part).dtype != meta_of(cat).dtype]
        cat.update_arg(0, kept or parts)
        if refusal(cat, set()):  # in PyTorch, even an empty part has a say in the result's layout
            cat.update_arg(0, parts)


def _skip_empty_work(node: fx.Node) -> None:
    """An empty slice comes up where a model splits off a part that its settings leave empty, as in partial RoPE."""
    name, result = name_of(node), meta_of(node)
    placement = {"dtype": result.dtype, "device": result.device}
    if name in ("slice_scatter", "diagonal_scatter") and _is_empty(node.args[1]):
        _become(node, _aten.clone.default, node.args[0])
    elif name == "slice_backward" and _is_empty(node.args[0]):
        _become(node, _aten.full.default, [*result.shape], 0, **placement)
    elif name in BROADCASTING and node.all_input_nodes and not (is_view(node) or is_mutation(node) or result.size):
        node.target, node.kwargs = _aten.empty_strided.default, placement
        node.args = [*result.shape], [*result.strides]


def _become(node: fx.Node, operator: Any, *arguments: Any, **keywords: Any) -> None:
    """Only if we then run it, as in PyTorch the new operator might give another layout."""
    old = node.target, node.args, node.kwargs
    node.target, node.args, node.kwargs = operator, arguments, keywords
    if refusal(node, set()):
        node.target, node.args, node.kwargs = old


def _is_empty(node: fx.Node) -> bool:
    return has_meta(node) and not meta_of(node).size

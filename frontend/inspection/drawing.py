"""A declaration for Graphviz, with a box around the nodes that share a step on a GPU."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

import graphviz

from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import FrontendError
from frontend.ir import Node
from frontend.ir.group import Group
from frontend.ir.sizes import using_examples
from frontend.ops.attention.primitive import Attention
from frontend.passes.find_attention import find_attention
from frontend.passes.pipeline import kernel_groups, operation_nodes
from frontend.planner.compilation import Compilation

from .outline import Outline, operation_of
from .text import printable

MAX_LINE = 60  # characters
_FONT = {"fontname": "Helvetica", "fontsize": "10"}
_FILLS = {"input": "#dbeafe", "constant": "#e5e7eb", "output": "#dcfce7"}


def drawing(outline: Outline, compilation: Compilation | None) -> graphviz.Digraph:
    """Draws a graph; once it has GPU plans, boxes name their engines. Users' names go only into labels."""
    has_plans = compilation and compilation.backend.platform == "gpu" and compilation.has_plans
    picks = compilation.plan().picks if compilation and has_plans else ()
    declared, engines = outline.declared, [pick.candidate.engines[0] for pick in picks]
    dot = graphviz.Digraph(
        graph_attr={**_FONT, "label": _label(declared.attributes.name), "labelloc": "t", "ranksep": "0.25"},
        node_attr={**_FONT, "shape": "box", "style": "filled,rounded", "fillcolor": "white", "height": "0.3"},
        edge_attr={**_FONT, "fontsize": "9", "fontcolor": "#555555", "arrowsize": "0.7"},
    )
    ids = {tensor: f"tensor{number}" for number, tensor in enumerate(declared.tensors)}
    makers = {tensor: f"node{number}" for number, node in enumerate(declared.nodes) for tensor in node.outputs}

    def shape(tensor: Tensor) -> str:
        return f"{outline.data_type(tensor)} {outline.dims(tensor)}"

    for tensor in (*outline.sources, *(tensor for tensor in makers if not tensor.is_virtual)):
        fill = _FILLS.get(outline.role(tensor))
        dot.node(ids[tensor], _label(tensor.name, shape(tensor)), fillcolor=fill, style="filled")
        if tensor in makers:
            dot.edge(makers[tensor], ids[tensor])
    for number, node in enumerate(declared.nodes):
        numbers = ", ".join(tensor.name for tensor in node.inputs if outline.is_number(tensor))
        dot.node(f"node{number}", _label(node.attributes.name, operation_of(node) + (numbers and f" ({numbers})")))
        for tensor in (tensor for tensor in node.inputs if not outline.is_number(tensor)):
            label = _label(f" {shape(tensor)}") if tensor in makers else None
            dot.edge(makers.get(tensor, ids[tensor]), f"node{number}", label)
    for step, members in _members(
        outline, {pick.group.nodes[0].name for pick in picks if pick.group.is_anchored_by(Attention)}
    ).items():
        with dot.subgraph(name=f"cluster{step}") as box:
            title = _label(f"GPU step {step + 1}", *engines[step : step + 1])
            box.attr(label=title, labeljust="l", style="filled,rounded", color="#d97706", fillcolor="#fef3c7")
            for number in members:
                box.node(f"node{number}")
    return dot


class _Name(str):
    """A node's name as an object of its own, by whose identity the node is followed through the passes."""


def _members(outline: Outline, attentions: Container[str]) -> dict[int, list[int]]:
    """The declared nodes of each step. A view, or a node that is folded or dropped, is in none."""
    numbered = [replace(node, name=_Name(node.name)) for node in outline.lowered.nodes]
    positions = {id(node.name): number for number, node in enumerate(numbered)}
    try:
        with using_examples():
            groups = kernel_groups(find_attention(operation_nodes(numbered), lambda match: match.name in attentions))
    except FrontendError:  # the graph cannot be planned; building it reports why
        return {}
    parts = [(step, part) for step, group in enumerate(groups) for part in _parts(group) if id(part.name) in positions]
    # A node that is spread over several steps is drawn in the last one that does more than copy it.
    parts.sort(key=lambda pair: pair[1].op.label != "copy")
    members = defaultdict(list)
    for position, step in {positions[id(part.name)]: step for step, part in parts}.items():
        members[step].append(position)
    return members


def _parts(group: Group) -> list[Node]:
    op = group.anchor and group.anchor.op
    return [*group.nodes, *(op.scoring.nodes if isinstance(op, Attention) else ())]


def _label(*lines: str) -> str:
    """Escapes a label. Graphviz would take backslashes as escapes, ampersands as entities and <...> as HTML."""
    short = (line if len(line) <= MAX_LINE else f"{line[:MAX_LINE]}..." for line in filter(None, lines))
    label: str = graphviz.nohtml(r"\n".join(graphviz.escape(printable(line)).replace("&", "&amp;") for line in short))
    return label

"""Moves pointwise work on the scores into the attention node, so that the score matrix is never stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from frontend.errors import GraphNotSupportedError
from frontend.ir import Node, Role, Value, leading_to
from frontend.ops.attention.dropout import DropoutMask
from frontend.ops.attention.primitive import (
    GRADIENT,
    KEEP,
    OPERAND,
    PRODUCTS,
    SCALE_DP,
    SCALE_S,
    SCORE,
    SCORE_GRADIENT,
    Attention,
    Placeholder,
    Scoring,
)
from frontend.ops.composite import Term
from frontend.ops.derivatives import derivative
from frontend.ops.pointwise import Iota, Pointwise

from .prune import prune


def absorb_scoring(nodes: Sequence[Node]) -> list[Node]:
    nodes = [replace(node, inputs=()) if isinstance(node.op, Iota | Placeholder) else node for node in nodes]
    makers = {value: (time, node) for time, node in enumerate(nodes) for value in node.outputs}
    nodes = prune([_absorbing(node, nodes, makers) if isinstance(node.op, Attention) else node for node in nodes])
    if stray := next((node for node in nodes if isinstance(node.op, Placeholder)), None):
        raise GraphNotSupportedError(
            f"the scores of {stray.name!r} exist only inside it: a score_mod may apply only pointwise operations to "
            "them, and what it computes from them can be neither an output nor the input of another operation"
        )
    return nodes


def _absorbing(node: Node, nodes: Sequence[Node], makers: Mapping[Value, tuple[int, Node]]) -> Node:
    assert isinstance(op := node.op, Attention)
    named = op.named(node.inputs)
    results = {name: named.pop(name) for name in (SCORE, KEEP, GRADIENT, SCALE_S, SCALE_DP) if name in named}
    operand = named.pop(OPERAND, None)
    between = _between(operand, results[SCORE], nodes) if operand else []
    inside, pending = dict[int, Node](), list(results.values())
    while pending:
        time, maker = makers.get(pending.pop(), (0, node))
        if time not in inside and (maker in between or _belongs(maker, node)):
            inside[time] = maker
            pending += maker.inputs
    parts = [inside[time] for time in sorted(inside)]
    if op.is_backward and GRADIENT not in results:
        results[GRADIENT] = _derive(node, parts, results[SCORE], operand)
    made = {part.outputs[0] for part in parts}
    read = (*(value for part in parts for value in part.inputs), *results.values())
    scoring = Scoring(tuple(parts), tuple(dict.fromkeys(value for value in read if value not in made)), results)
    return replace(
        node, op=replace(op, ports=tuple(named), scoring=scoring), inputs=(*named.values(), *scoring.parameters)
    )


def _between(operand: Value, score: Value, nodes: Sequence[Node]) -> list[Node]:
    """The nodes through which the scores depend on an operand. They all move into attention, to be differentiated."""
    reached, found = {operand}, []
    for node in leading_to(nodes, [score], given=[operand]):
        if reached.intersection(node.inputs):
            if not isinstance(node.op, Pointwise) or node.outputs[0].role is not Role.VIRTUAL:
                raise GraphNotSupportedError(
                    f"{operand.name!r} reaches the scores through {node.op.label} {node.name!r}, but only pointwise "
                    "operations with virtual results are differentiated; ask for the gradient of that one's result"
                )
            reached.update(node.outputs)
            found.append(node)
    if score not in reached:
        raise GraphNotSupportedError(f"{operand.name!r} gets no gradient: it is passed by value, or no score reads it")
    return found


def _belongs(part: Node, attention: Node) -> bool:
    """Whether a node moves into attention. One that is smaller than the scores is computed once, beforehand."""
    assert isinstance(attention.op, Attention)
    scores = attention.op.scores
    if isinstance(part.op, Placeholder):
        return part.name == attention.name and part.op.dims == scores
    if part.outputs[0].role is not Role.VIRTUAL:
        return False
    if isinstance(part.op, DropoutMask):
        return part.op.dims == scores
    return isinstance(part.op, Pointwise | Iota) and part.op.dims[-2:] == scores[-2:]


def _derive(node: Node, parts: list[Node], score: Value, operand: Value | None) -> Value:
    """Appends the nodes that turn the gradient of the modified scores into that of the operand, or of Q times K."""
    assert isinstance(node.op, Attention)
    forward = list(parts)
    (change,) = Term(score, node.arithmetic, parts, node.name).apply(Placeholder(node.op.scores, SCORE_GRADIENT))
    parts[-1] = replace(parts[-1], inputs=())
    sources = [operand] if operand else Scoring(tuple(forward)).placeholders(PRODUCTS)
    return (derivative(forward, sources[0], change, score) if sources else change.lift(0)).value

"""Moves pointwise work on the scores into the attention node, so that the score matrix is never stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from frontend.errors import GraphNotSupportedError
from frontend.ir import Node, Role, Value
from frontend.ops.attention.dropout import DropoutMask
from frontend.ops.attention.primitive import (
    GRADIENT,
    KEEP,
    PRODUCTS,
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
    nodes = prune([_absorbing(node, makers) if isinstance(node.op, Attention) else node for node in nodes])
    if stray := next((node for node in nodes if isinstance(node.op, Placeholder)), None):
        raise GraphNotSupportedError(
            f"the scores of {stray.name!r} exist only inside it: a score_mod may apply only pointwise operations to "
            "them, and what it computes from them can be neither an output nor the input of another operation"
        )
    return nodes


def _absorbing(node: Node, makers: Mapping[Value, tuple[int, Node]]) -> Node:
    assert isinstance(op := node.op, Attention)
    named = op.named(node.inputs)
    results = {name: named.pop(name) for name in (SCORE, KEEP, GRADIENT) if name in named}
    inside, pending = dict[int, Node](), list(results.values())
    while pending:
        time, maker = makers.get(pending.pop(), (0, node))
        if time not in inside and _belongs(maker, node):
            inside[time] = maker
            pending += maker.inputs
    parts = [inside[time] for time in sorted(inside)]
    if op.is_backward and GRADIENT not in results:
        results[GRADIENT] = _derive(node, parts, results[SCORE])
    made = {part.outputs[0] for part in parts}
    read = (*(value for part in parts for value in part.inputs), *results.values())
    scoring = Scoring(tuple(parts), tuple(dict.fromkeys(value for value in read if value not in made)), results)
    return replace(
        node, op=replace(op, ports=tuple(named), scoring=scoring), inputs=(*named.values(), *scoring.parameters)
    )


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


def _derive(node: Node, parts: list[Node], score: Value) -> Value:
    """Appends the nodes that turn the gradient of the modified scores into that of Q times K."""
    assert isinstance(node.op, Attention)
    forward = list(parts)
    (change,) = Term(score, node.arithmetic, parts, node.name).apply(Placeholder(node.op.scores, SCORE_GRADIENT))
    parts[-1] = replace(parts[-1], inputs=())
    products = Scoring(tuple(forward)).placeholders(PRODUCTS)
    return (derivative(forward, products[0], change, score) if products else change.lift(0)).value

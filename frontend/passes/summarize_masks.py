"""Summarizes attention's masks by blocks, once for all the layers that share one, so that kernels can skip blocks."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from frontend.enums import DataType_t
from frontend.ir import Node, Value
from frontend.ir.layout import packed
from frontend.ir.sizes import typical
from frontend.ops.attention.masks import BIAS, SUMMARY, VISIBLE, MaskSummary, may_be_mask, number_of, separated
from frontend.ops.attention.primitive import Attention, Scoring

MIN_KEYS = 65  # fewer are one step of any kernel
SMALL_BYTES = 2**20
_TYPES = (DataType_t.UINT8, DataType_t.INT32, DataType_t.INT32)


def summarize_masks(nodes: Sequence[Node]) -> list[Node]:
    summaries, result = dict[Hashable, Node](), []
    for node in nodes:
        if isinstance(node.op, Attention) and (summary := _summary(node)):
            numbers = (value if number_of(value) is None else repr(value.data) for value in summary.inputs)
            if summaries.setdefault(key := (summary.op.structure, *numbers), summary) is summary:
                result.append(summary)
            node = _reading(node, summaries[key])
        result.append(node)
    return result


def _summary(node: Node) -> Node | None:
    assert isinstance(op := node.op, Attention)
    if typical(op.scores[3]) < MIN_KEYS or node.arithmetic is not DataType_t.FLOAT:
        return None
    scoring = separated(op.scoring_of(node.inputs), op.scores)
    if VISIBLE not in scoring.results:
        return None
    results = {VISIBLE: scoring.results[VISIBLE]}
    if (bias := scoring.results.get(BIAS)) and may_be_mask(scoring, bias, op.scores):
        results[BIAS] = bias
    summary = MaskSummary.of(Scoring.leading_to(scoring.nodes, results), op.scores)
    shapes = map(summary.output_dims, range(len(SUMMARY)))
    outputs = (
        Value(name, dims, packed(dims), dtype) for name, dims, dtype in zip(SUMMARY, shapes, _TYPES, strict=True)
    )
    return Node(node.name, summary, summary.scoring.parameters, tuple(outputs), node.compute)


def _reading(node: Node, summary: Node) -> Node:
    """A part of the summary that is larger than each of attention's inputs is left out, to keep memory linear."""
    assert isinstance(op := node.op, Attention)
    room = max(SMALL_BYTES, *(typical(value.nbytes) for value in node.inputs))
    wanted = list(zip(SUMMARY, summary.outputs, strict=True))[: 3 if op.is_backward else 2]
    added = {name: value for name, value in wanted if typical(value.nbytes) <= room}
    inputs = (*node.inputs[: len(op.ports)], *added.values(), *node.inputs[len(op.ports) :])
    return replace(node, op=replace(op, ports=(*op.ports, *added)), inputs=inputs)

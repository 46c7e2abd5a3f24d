"""Finds the masks and the bias in attention's work on its scores, and the primitive that summarizes them by blocks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import inf

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Node, Operation, Value, leading_to
from frontend.ir.dtypes import SIXTEEN_BIT, Array
from frontend.ir.layout import Dims, broadcast_strides, ceil_div
from frontend.ops.composite import Term
from frontend.ops.pointwise import Iota, Pointwise

from .primitive import SCORE, Placeholder, Scoring

VISIBLE, BIAS = "is_visible", "bias"
SUMMARY = ("flags", "query_bits", "key_bits")  # the outputs of MaskSummary, as attention's ports
BLOCK = 32
_HOLD_INFINITY = (*SIXTEEN_BIT, DataType_t.FLOAT, DataType_t.DOUBLE)


@dataclass(frozen=True)
class MaskSummary(Operation):
    """Evaluates VISIBLE and BIAS once, for blocks of 32 queries by 32 keys. Its inputs are its `Scoring`'s arguments.

    A block's flags say whether it has visible scores, hidden ones, and a bias other than 0. Its bits are a word for
    each of its queries, or for each of its keys, which says what is visible.
    """

    extents: Dims  # those of the scores, but 1 where the mask does not vary
    scoring: Scoring

    label = "mask_summary"
    takes_epilogue = False

    @staticmethod
    def of(scoring: Scoring, scores: Dims) -> "MaskSummary":
        extents = extents_of(scoring, scoring.results.values(), scores)
        return MaskSummary((*extents[:2], *(ceil_div(size, BLOCK) for size in extents[2:])), extents, scoring)

    @property
    def structure(self) -> str:
        return repr((self, self.scoring.structure))

    def output_dims(self, output: int) -> Dims:
        return (*self.dims, BLOCK) if output else self.dims

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        raise AssertionError("only the GPU's passes summarize masks")


def separated(scoring: Scoring, scores: Dims) -> Scoring:
    """Restates SCORE as `SCORE + BIAS if VISIBLE else -inf`. Neither new result reads the products; each may be absent.

    The other results then hold only where the score is visible.
    """
    conditions = _conditions(scoring)
    scoring = _assuming(scoring, conditions)
    nodes, results = list(scoring.nodes), dict(scoring.results)

    def term(value: Value) -> Term:
        return Term(value, DataType_t.FLOAT, nodes)

    tests = [term(value).map(Mode.CMP_NEQ if holds else Mode.CMP_EQ, 0) for value, holds in conditions.items()]
    summands = _summands(scoring, results[SCORE]) if results[SCORE].dtype is DataType_t.FLOAT else None
    if summands and scoring.loads([summands[1]]):
        results[SCORE], results[BIAS] = summands
        tests += [term(summands[1]).map(Mode.CMP_NEQ, -inf)] if may_be_mask(scoring, summands[1], scores) else []
    if tests:
        results[VISIBLE] = reduce(lambda a, b: a.map(Mode.LOGICAL_AND, b), tests).value
    return Scoring.leading_to(nodes, results)


def may_be_mask(scoring: Scoring, bias: Value, scores: Dims) -> bool:
    """Masks are shared by the heads. Searching another bias for -inf would take about as long as the attention."""
    return extents_of(scoring, [bias], scores)[1] == 1 and scores[1] > 1


def extents_of(scoring: Scoring, results: Iterable[Value], scores: Dims) -> Dims:
    """The scores' dimensions, with 1 for each axis along which none of the results varies."""
    results = list(results)
    steps = [broadcast_strides(value.dims, value.strides, 4) for value in scoring.loads(results)]
    iotas = [node.op for node in leading_to(scoring.nodes, results) if isinstance(node.op, Iota)]
    axes = {axis for each in steps for axis in range(4) if each[axis] != 0} | {
        op.axis + 4 - len(op.dims) for op in iotas
    }
    return tuple(size if axis in axes else 1 for axis, size in enumerate(scores))


def _conditions(scoring: Scoring) -> dict[Value, bool]:
    """The conditions that select -inf or add it, from the last step backwards, with their truth at visible scores."""
    found, score = dict[Value, bool](), scoring.results[SCORE]
    while True:
        if summands := _summands(scoring, score):
            score, added = summands
            while node := _maker(scoring, added, Mode.IDENTITY):
                added = node.inputs[0]
            found |= dict([hiding[1:]] if (hiding := _hiding(scoring, added)) else [])
        elif hiding := _hiding(scoring, score):
            score, condition, found[condition] = hiding
        elif node := _maker(scoring, score, Mode.IDENTITY):
            score = node.inputs[0]
        else:
            return found


def _hiding(scoring: Scoring, value: Value) -> tuple[Value, Value, bool] | None:
    """For a selection between -inf and something else: that, the condition, and the condition's truth for that."""
    if (node := _maker(scoring, value, Mode.BINARY_SELECT)) and not _reads_products(scoring, node.inputs[2]):
        for kept in (0, 1):
            if number_of(node.inputs[1 - kept]) == -inf:
                return node.inputs[kept], node.inputs[2], kept == 0
    return None


def _summands(scoring: Scoring, value: Value) -> tuple[Value, Value] | None:
    """For a sum: the operand that reads the products, and the one that does not."""
    if node := _maker(scoring, value, Mode.ADD):
        for score, added in (node.inputs, node.inputs[::-1]):
            if _reads_products(scoring, score) and not _reads_products(scoring, added):
                return score, added
    return None


def _assuming(scoring: Scoring, conditions: dict[Value, bool]) -> Scoring:
    """Leaves out the selections that these conditions decide, and the additions of 0 that then remain."""
    known, same, nodes = dict(conditions), dict[Value, Value](), []
    for node in (each.given(same) for each in scoring.nodes):
        mode, (result,) = getattr(node.op, "mode", None), node.outputs
        chosen = None
        if mode is Mode.LOGICAL_NOT and node.inputs[0] in known:
            known[result] = not known[node.inputs[0]]
        elif mode is Mode.BINARY_SELECT and node.inputs[2] in known:
            chosen = node.inputs[not known[node.inputs[2]]]
        elif mode is Mode.ADD and 0 in (numbers := list(map(number_of, node.inputs))):
            chosen = node.inputs[1 - numbers.index(0)]
        elif mode is Mode.IDENTITY:
            chosen = node.inputs[0]
        if chosen and result not in conditions and (number_of(chosen) == 0 or _is_unrounded(node, chosen)):
            same[result] = chosen
        else:
            nodes.append(replace(node, op=Pointwise(node.op.dims, Mode.IDENTITY), inputs=(chosen,)) if chosen else node)
    return replace(scoring, nodes=tuple(nodes)).given_results(same)


def _is_unrounded(node: Node, operand: Value) -> bool:
    return operand.dtype is node.outputs[0].dtype is node.arithmetic


def _maker(scoring: Scoring, value: Value, mode: Mode) -> Node | None:
    """The node that computes a value, if that has this mode and keeps -inf."""
    node = scoring.maker(value)
    if node and isinstance(node.op, Pointwise) and node.op.mode is mode:
        return node if value.dtype in _HOLD_INFINITY and node.arithmetic in _HOLD_INFINITY else None
    return None


def _reads_products(scoring: Scoring, value: Value) -> bool:
    return any(isinstance(node.op, Placeholder) for node in leading_to(scoring.nodes, [value]))


def number_of(value: Value) -> float | None:
    """The value of a constant of one element."""
    return float(value.data.flat[0]) if value.is_scalar and value.data is not None else None

"""Finds attention that is written out as a matmul, pointwise work, a softmax, dropout and a matmul.

The pointwise work becomes attention's scoring as it stands, so the scores keep every rounding. Only the weights are
rounded differently, as docs/results.md allows: before they are divided by their sum, and only once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product
from math import inf, prod
from typing import NamedTuple

import numpy as np

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError
from frontend.ir import Node, Role, Value, leading_to
from frontend.ir.dtypes import SIXTEEN_BIT, cast
from frontend.ir.layout import Dims
from frontend.ops.attention.api import SDPA_attributes
from frontend.ops.attention.formulas import Call
from frontend.ops.attention.masks import number_of
from frontend.ops.attention.primitive import PRODUCTS, Attention, Placeholder
from frontend.ops.composite import Term
from frontend.ops.matmul import Matmul
from frontend.ops.monoid import Monoid, Reduce
from frontend.ops.pointwise import Pointwise, copy_node, mode_of
from frontend.ops.views import Reshape, Transpose

from .head_axes import Matrices, swapped, swaps_matrix_axes
from .merge_equal import merge_equal
from .pipeline import operation_nodes
from .prune import prune

BOOLEAN, FLOAT = DataType_t.BOOLEAN, DataType_t.FLOAT
SWAMPING = 2.0**100  # a mask that lowers a score by this much leaves its key no weight


class Match(NamedTuple):
    """Two ways to compute one result from the same tensors."""

    name: str  # of the softmax, and so of the attention node
    written: Sequence[Node]
    fused: Sequence[Node]
    result: Value


def find_attention(nodes: Sequence[Node], is_wanted: Callable[[Match], bool]) -> list[Node]:
    """Takes and returns an operation graph."""
    links, taken, replacements = _Links(nodes), set[Node](), dict[Node, Sequence[Node]]()
    for node in nodes:
        rewrite = next(_rewrites(links, node), None)
        if rewrite and taken.isdisjoint(rewrite.inside) and is_wanted(match := rewrite.match(nodes)):
            taken.update(rewrite.inside)
            replacements[links.makers[match.result]] = match.fused
    if not taken:
        return list(nodes)
    return merge_equal(prune([new for node in nodes for new in replacements.get(node, [node])]))


class _Mismatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


class _Links:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.times = {node: time for time, node in enumerate(nodes)}
        self.makers = {value: node for node in nodes for value in node.outputs}
        self.readers = defaultdict[Value, list[Node]](list)
        for node in nodes:
            for value in dict.fromkeys(node.inputs):
                self.readers[value].append(node)

    def only_reader(self, value: Value) -> Node:
        _require(len(self.readers[value]) == 1)
        return self.readers[value][0]

    def behind(self, scores: Value) -> list[Node]:
        """The pointwise nodes and views that lead to the scores at their full size, and the matmuls that feed those."""
        found, pending = set[Node](), [scores]
        while pending:
            node = self.makers.get(pending.pop())
            if node and node not in found and prod(node.op.dims) == prod(scores.dims):
                if isinstance(node.op, Pointwise | Reshape | Transpose | Matmul):
                    found.add(node)
                    pending += () if isinstance(node.op, Matmul) else node.inputs
        return sorted(found, key=self.times.__getitem__)


def _rewrites(links: _Links, peak: Node) -> Iterator["_Rewrite"]:
    """The ways to read a node as the maximum in attention's softmax. A bias may come from a matmul too."""
    with suppress(_Mismatch):
        softmax, earlier = _softmax(links, peak), links.behind(peak.inputs[0])
        for first, is_swapped in product([node for node in earlier if isinstance(node.op, Matmul)], (False, True)):
            with suppress(_Mismatch, FrontendError):  # The latter is for operands that attention does not take.
                yield _Rewrite(links, first, is_swapped, earlier, softmax)


def _softmax(links: _Links, peak: Node) -> list[Node]:
    """The nodes of exp(x - max) / sum in FLOAT. The first takes the maximum, and the last gives the weights."""
    _require(isinstance(peak.op, Reduce) and peak.op.monoid is Monoid.MAX and peak.inputs[0].dims == peak.op.source)
    shift = links.only_reader(peak.outputs[0])
    exp = links.only_reader(shift.outputs[0])
    _require(mode_of(shift) is Mode.SUB and shift.inputs == (*peak.inputs, *peak.outputs) and mode_of(exp) is Mode.EXP)
    assert isinstance(peak.op, Reduce)
    sums = [node for node in links.readers[exp.outputs[0]] if node.op == replace(peak.op, monoid=Monoid.SUM)]
    _require(sums)
    nodes = [peak, shift, exp, sums[0], last := links.only_reader(sums[0].outputs[0])]
    if mode_of(last) is Mode.RECIPROCAL:
        nodes.append(scale := links.only_reader(last.outputs[0]))
        _require(mode_of(scale) is Mode.MUL and {*scale.inputs} == {*exp.outputs, *last.outputs})
    else:
        _require(mode_of(last) is Mode.DIV and last.inputs == (*exp.outputs, *sums[0].outputs))
    _require(all(node.arithmetic is FLOAT for node in nodes) and peak.outputs[0].dtype in (FLOAT, peak.inputs[0].dtype))
    _require(all(node.outputs[0].dtype is FLOAT for node in nodes[1:-1]))
    return nodes


class _Rewrite:
    """Follows the scores from the first matmul to the second, and builds their attention. Raises if it cannot."""

    def __init__(self, links: _Links, first: Node, is_swapped: bool, earlier: list[Node], softmax: list[Node]) -> None:
        self._links, self._name, self._nodes = links, softmax[0].name, list[Node]()
        self.inside = [first]  # the nodes that attention replaces
        # Each tensor that holds scores or weights, and whether its keys come before its queries.
        self._is_swapped = {first.outputs[0]: is_swapped}
        self._matrix = swapped(first.op.dims[-2:], is_swapped)
        for node in earlier:
            if any(value in self._is_swapped for value in node.inputs):
                self._follow(node)
        scoring = self.inside[1:]
        self._last_added = self._only_tensor_in(scoring)

        (scores,), (weights,) = softmax[0].inputs, softmax[-1].outputs
        _require(scores in self._is_swapped and isinstance(op := softmax[0].op, Reduce))
        _require(isinstance(op, Reduce) and op.axes == (len(scores.dims) - 1 - self._is_swapped[scores],))
        self.inside += softmax
        start = len(self.inside) - 1
        self._is_swapped[weights] = self._is_swapped[scores]
        dropout, hides_nan, weights = self._after_softmax(weights)
        self.inside.append(second := links.only_reader(weights))

        is_last_swapped = self._is_swapped[weights]
        (q, k), (own, v) = first.inputs[:: -1 if is_swapped else 1], second.inputs[:: -1 if is_last_swapped else 1]
        _require(own is weights and self._has_matrices(weights) and prod(second.op.dims[:-2]) == prod(own.dims[:-2]))
        types = {value.dtype for node in self.inside[start:-1] for value in node.outputs if value in self._is_swapped}
        _require(q.dtype is k.dtype is v.dtype is weights.dtype)
        allows_tf32 = first.allows_tf32 and second.allows_tf32  # or FLOAT matmuls must stay off tensor cores
        _require(v.dtype in SIXTEEN_BIT or (v.dtype is FLOAT and allows_tf32))
        _require(first.arithmetic is second.arithmetic is FLOAT and types <= {FLOAT, v.dtype})

        matrices = [
            Matrices.traced(value, node.op.dims[:-2], is_transposed, links.makers)
            for value, node, is_transposed in (
                (q, first, is_swapped),
                (k, first, not is_swapped),
                (v, second, is_last_swapped),
            )
        ]
        self._dims = (*self._batch_and_heads(matrices[0]), *self._matrix)
        terms = {name: self._placed(each, name) for name, each in zip("qkv", matrices, strict=True)}
        terms["scores"] = self._scores(terms["q"], first, scoring, scores)
        if dropout:
            terms |= {"dropout_mask": self._kept(terms["q"], dropout), "dropout_scale": terms["q"].lift(1)}
        self._result = self._finished(Call(SDPA_attributes(), terms).forward(["o"]), second, hides_nan)
        self._nodes = [replace(node, allows_tf32=allows_tf32) for node in self._nodes]

        hidden = {value for node in self.inside for value in node.outputs} - {self._result}
        _require(all(value.role is Role.VIRTUAL and {*links.readers[value]} <= {*self.inside} for value in hidden))
        _require(hidden.isdisjoint(value for node in self._nodes for value in node.inputs))

    def match(self, nodes: Sequence[Node]) -> Match:
        output = replace(self._result, role=Role.OUTPUT)  # or the passes would drop everything
        simplified = operation_nodes([node.given({self._result: output}) for node in self._nodes])
        fused = [node.given({output: self._result}) for node in simplified]
        given = {value for node in self._nodes for value in node.inputs}
        return Match(self._name, leading_to(nodes, [self._result], given), fused, self._result)

    # Following the scores

    def _follow(self, node: Node) -> None:
        """Takes in a pointwise node or a view that keeps each query's row together."""
        (result,), own = node.outputs, [value for value in node.inputs if value in self._is_swapped]
        source, is_swapped = own[0], self._is_swapped[own[0]]
        if isinstance(node.op, Pointwise):
            _require(all((value.dims, self._is_swapped[value]) == (result.dims, is_swapped) for value in own))
            _require(self._has_matrices(source) or all(prod(v.dims) == 1 for v in node.inputs if v not in own))
        elif isinstance(node.op, Reshape):
            _require(result.dims[-1 - is_swapped :] == source.dims[-1 - is_swapped :])
        else:
            _require(swaps_matrix_axes(node) and self._has_matrices(source))
            is_swapped = not is_swapped
        self._is_swapped[result] = is_swapped
        self.inside.append(node)

    def _only_tensor_in(self, scoring: Sequence[Node]) -> Value | None:
        """The tensor that the last step adds to the scores, if all other operands are numbers."""
        steps = [node for node in scoring if mode_of(node) not in (None, Mode.IDENTITY)]
        tensors = [v for node in steps for v in node.inputs if v not in self._is_swapped and not v.is_scalar]
        return (
            tensors[0]
            if len(tensors) == 1 and mode_of(steps[-1]) is Mode.ADD and tensors[0] in steps[-1].inputs
            else None
        )

    def _has_matrices(self, value: Value) -> bool:
        """Whether its last two axes are the queries and the keys, and not merged with others."""
        return swapped(value.dims[-2:], self._is_swapped[value]) == self._matrix

    def _after_softmax(self, weights: Value) -> tuple[list[Node], bool, Value]:
        """Follows the weights to the second matmul. Returns dropout's nodes, whether NaN became 0, and the weights."""
        dropout, hides_nan = list[Node](), False
        while True:
            if not dropout and _zeroes_nan(readers := self._links.readers[weights], weights):
                (test, node), hides_nan = readers, True
                self.inside.append(test)
            elif isinstance((node := self._links.only_reader(weights)).op, Matmul):
                return dropout, hides_nan, weights
            elif _is_dropout(node, weights):
                dropout.append(node)
            else:
                _require(mode_of(node) is Mode.IDENTITY or isinstance(node.op, Reshape | Transpose))
            _require(node.arithmetic is FLOAT)
            self._follow(node)
            (weights,) = node.outputs

    def _batch_and_heads(self, q: Matrices) -> Dims:
        """The axes that the model has for them, if it has any."""
        shapes = [*(value.dims[:-2] for value in self._is_swapped if self._has_matrices(value)), *q.seen]
        batch, *heads = min(shapes, key=lambda dims: (len(dims) != 2, len(dims) < 2)) or (1,)
        return batch, prod(heads)

    # Building

    def _term(self, value: Value) -> Term:
        return Term(value, FLOAT, self._nodes, self._name)

    def _placed(self, matrices: Matrices, role: str = "") -> Term:
        placed = matrices.by_head(self._term(matrices.value), self._dims[:2], role)
        _require(placed)
        assert placed
        return placed.computed_in(FLOAT)

    def _repeated(self, node: Node, known: dict[Value, Value], dtype: DataType_t) -> Value:
        """Repeats a pointwise node or a view on the scores as attention has them."""
        result = Value.free(node.outputs[0].name, self._dims, dtype)
        if not isinstance(node.op, Pointwise):
            source = known[node.inputs[0]]
            if source.dtype is dtype:
                return source
            self._nodes.append(replace(copy_node(node, source, result), origin=None))
            return result
        outer, is_swapped = node.op.dims[:-2], self._is_swapped[node.outputs[0]]
        inputs = tuple(known.get(value) or self._operand(value, outer, is_swapped).value for value in node.inputs)
        op = replace(node.op, dims=self._dims)
        self._nodes.append(replace(node, op=op, inputs=inputs, outputs=(result,), origin=None))
        return result

    def _operand(self, value: Value, outer: Dims, is_swapped: bool) -> Term:
        """A mask that selects one of two numbers is selected again inside, so that kernels read only its bits."""
        makers, types, source = self._links.makers, [value.dtype], value
        while (node := makers.get(source)) and mode_of(node) is Mode.IDENTITY and node.arithmetic is FLOAT:
            types.append((source := node.inputs[0]).dtype)
        if (
            node
            and mode_of(node) is Mode.BINARY_SELECT
            and node.arithmetic is FLOAT
            and node.inputs[2].dtype is BOOLEAN
        ):
            if None not in (numbers := [number_of(each) for each in node.inputs[:2]]):
                a, b = reduce(cast, [FLOAT, *reversed(types), FLOAT], np.array(numbers)).tolist()
                mask = self._placed(Matrices.traced(node.inputs[2], outer, is_swapped, makers, True))
                return self._selected(mask, a, b, may_hide=value is self._last_added)
        return self._placed(Matrices.traced(value, outer, is_swapped, makers, True))

    def _selected(self, mask: Term, a: float, b: float, may_hide: bool) -> Term:
        """A number that swamps the scores, such as the lowest float, becomes -inf so that kernels skip its tiles.

        It stays for a query that has only such keys, as that query still attends to them.
        """
        select = Pointwise(self._dims, Mode.BINARY_SELECT)
        if not (may_hide and SWAMPING < abs(a - b) < inf):
            return mask.lift(a).apply(select, b, mask)[0]
        bias = mask.lift(a).where(mask, b)
        peak = bias.reduce(Monoid.MAX, [3])
        return peak.apply(select, -inf, bias.map(Mode.CMP_EQ, peak))[0]

    def _scores(self, q: Term, first: Node, scoring: list[Node], scores: Value) -> Term:
        (products,), (stored,) = q.apply(Placeholder(self._dims, PRODUCTS)), first.outputs
        known = {stored: products.value}
        known[stored] = self._repeated(replace(first, op=Reshape(stored.dims), inputs=(stored,)), known, stored.dtype)
        for node in scoring:
            known[node.outputs[0]] = self._repeated(node, known, node.outputs[0].dtype)
        return self._term(known[scores])

    def _kept(self, q: Term, dropout: list[Node]) -> Term:
        """What dropout makes of a weight of 1."""
        kept = q.lift(1).value
        for node in dropout:
            kept = self._repeated(node, {value: kept for value in node.inputs if value in self._is_swapped}, FLOAT)
        return self._term(kept)

    def _finished(self, found: dict[str, Term], second: Node, hides_nan: bool) -> Value:
        """Gives attention's output the result's type and shape, and returns the result.

        Attention gives zeros for a row whose scores are all minus infinity, but a softmax gives NaN.
        """
        (result,), o = second.outputs, found["o"]
        readers = self._links.readers[result]
        if (result.dtype, result.role, len(readers)) == (FLOAT, Role.VIRTUAL, 1) and _narrows(readers[0]):
            self.inside += readers
            (result,) = readers[0].outputs
        stored = replace(o.value, dtype=result.dtype if result.dtype in SIXTEEN_BIT else FLOAT)
        self._nodes[:] = [node.given({o.value: stored}) for node in self._nodes]
        o, last = self._term(stored), self._nodes[-1]
        assert isinstance(last.op, Attention)
        self._nodes[-1] = replace(last, op=replace(last.op, gives_nan=not hides_nan, hides_nan=hides_nan))
        if o.value.dtype is not result.dtype:
            o = o.map(Mode.IDENTITY)
            self._nodes[-1] = self._nodes[-1].given({o.value: (typed := replace(o.value, dtype=result.dtype))})
            o = self._term(typed)
        o = o.computed_in(result.dtype)
        if second.inputs[1] in self._is_swapped:
            (o,) = o.apply(Transpose(swapped(o.dims), (0, 1, 3, 2)))
        self._nodes.append(Node(second.name, Reshape(result.dims), (o.value,), (result,), result.dtype))
        return result


def _is_dropout(node: Node, weights: Value) -> bool:
    """Whether it multiplies each weight by a number, or selects between it and 0."""
    if mode_of(node) is Mode.BINARY_SELECT:
        return node.inputs[2] is not weights and 0 in map(number_of, node.inputs[:2])
    is_product = mode_of(node) is Mode.MUL or (mode_of(node) is Mode.DIV and node.inputs[0] is weights)
    return is_product and node.inputs.count(weights) == 1


def _zeroes_nan(readers: Sequence[Node], weights: Value) -> bool:
    """Whether they are where(isnan(weights), 0, weights), as exporters write for PyTorch's attention."""
    if [mode_of(node) for node in readers] != [Mode.CMP_NEQ, Mode.BINARY_SELECT] or readers[0].arithmetic is not FLOAT:
        return False
    test, select = readers
    return (
        test.inputs == (weights, weights)
        and select.inputs[1:] == (weights, *test.outputs)
        and number_of(select.inputs[0]) == 0
    )


def _narrows(node: Node) -> bool:
    is_cast = mode_of(node) is Mode.IDENTITY and node.arithmetic is FLOAT and node.inputs[0].dims == node.op.dims
    return is_cast and node.outputs[0].dtype in SIXTEEN_BIT

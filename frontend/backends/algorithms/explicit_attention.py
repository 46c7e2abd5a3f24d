"""Attention as matmuls and a softmax, with the scores written out in memory. It takes any type and size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import inf

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Node, leading_to
from frontend.ops.attention.formulas import by_batch, delta_of, positions
from frontend.ops.attention.primitive import (
    GRADIENT,
    KEEP,
    PRODUCTS,
    SCALE_DP,
    SCALE_S,
    SCORE,
    SCORE_GRADIENT,
    WEIGHT_SCALE,
    Attention,
)
from frontend.ops.composite import Composite, Term
from frontend.ops.lookup import Lookup
from frontend.ops.matmul import Matmul
from frontend.ops.monoid import Monoid
from frontend.ops.views import Slice, Transpose
from frontend.passes.decompose import decompose


def explicit_attention(node: Node) -> list[Node]:
    assert isinstance(op := node.op, Attention)

    def formula(*terms: Term) -> list[Term]:
        steps = _Steps(op, terms)
        return steps.backward() if op.is_backward else steps.forward()

    return decompose([replace(node, op=Composite(op.dims, op.label, formula, tuple(d for _, d in op.results)))])


class _Steps:
    def __init__(self, op: Attention, terms: Sequence[Term]) -> None:
        self._op, self._terms = op, op.named(terms)
        self._scoring = op.scoring_of([term.value for term in terms])
        self._q = self._real("q")
        self._k, self._v = self._real("k"), self._real("v")
        products = self._by_keys(self._q, self._k)
        self._visible = self._mask(products)
        self._score = self._masked(self._computed(SCORE, PRODUCTS, products), -inf)
        self._keep = self._computed(KEEP, PRODUCTS, products) if KEEP in self._scoring.results else None

    def forward(self) -> list[Term]:
        sink, peak = self._terms.get("sink"), self._score.reduce(Monoid.MAX, [3])
        if sink and (lengths := self._terms.get("seq_len_q")):
            sink = sink.where(positions(peak, 2).map(Mode.CMP_LT, by_batch(lengths)), -inf)
        greatest = peak.map(Mode.MAX, sink) if sink else peak
        peak = greatest.where(greatest.map(Mode.CMP_NEQ, -inf))
        odds = (self._score - peak).map(Mode.EXP)
        total = odds.sum([3]) + (sink - peak).map(Mode.EXP) if sink else odds.sum([3])
        if self._op.weight_type:
            odds = (odds * WEIGHT_SCALE).rounded(self._op.weight_type) / WEIGHT_SCALE
        weights = (odds / total).where(total.map(Mode.CMP_GT, 0) if self._op.hides_nan else total, self._op.unseen)
        found = {"o": self._by_queries(self._dropped(weights), self._v), "stats": peak + total.map(Mode.LOG)}
        found |= {"peak": greatest} | ({"o_amax": _row_amax(found["o"])} if self._op.weight_type else {})
        return [found[name] for name, _ in self._op.results]

    def backward(self) -> list[Term]:
        do, stats = self._real("do"), self._terms["stats"]
        weights = self._masked((self._score - stats.where(stats.map(Mode.CMP_NEQ, -inf))).map(Mode.EXP))
        dscore = self._masked(weights * (self._dropped(self._by_keys(do, self._v)) - delta_of(self._real("o"), do)))
        gradient = self._masked(self._computed(GRADIENT, SCORE_GRADIENT, dscore))
        found = {"dscore": dscore, "doperand": gradient}
        if self._op.weight_type and self._op.gradient_type:
            found["gradient_amax"] = _row_amax(gradient)
            weights = self._rounded(weights, SCALE_S, self._op.weight_type)
            gradient = self._rounded(gradient, SCALE_DP, self._op.gradient_type)
        dk = _product(_transposed(_grouped(gradient, self._k)), _grouped(self._q, self._k))
        dv = _product(_transposed(_grouped(self._dropped(weights), self._v)), _grouped(do, self._v))
        found |= {"dq": self._by_queries(gradient, self._k), "dk": dk, "dv": dv}
        return [found[name].sum([0] if dims[0] == 1 else []) for name, dims in self._op.results]

    def _real(self, name: str) -> Term:
        """A matrix out of its pages, with zeros past its length, where anything may lie."""
        x, table = self._terms[name], self._terms.get(f"{name}_table")
        if table:
            (batch, _, pages, _), (_, heads, page, size) = table.dims, x.dims
            (x,) = x.apply(Lookup((batch, pages, heads, page, size), (0,)), table.reshaped((batch, pages)))
            (x,) = x.apply(Transpose((batch, heads, pages, page, size), (0, 2, 1, 3, 4)))
            x = x.reshaped((batch, heads, pages * page, size))
            (x,) = x.apply(Slice.along(x.dims, 2, 0, self._op.scores[3]))
        lengths = self._terms.get("seq_len_kv" if name in ("k", "v") else "seq_len_q")
        return x.where(positions(x, 2).map(Mode.CMP_LT, by_batch(lengths))) if lengths else x

    def _mask(self, scores: Term) -> Term | None:
        queries, keys, band = positions(scores, 2), positions(scores, 3), self._op.band
        tests, counts = [], []
        for name, indices, most in (("seq_len_q", queries, scores.dims[2]), ("seq_len_kv", keys, scores.dims[3])):
            counts.append(by_batch(self._terms[name]).map(Mode.MIN, most) if name in self._terms else keys.lift(most))
            tests += [indices.map(Mode.CMP_LT, counts[-1])] if name in self._terms else []
        diagonal = queries + counts[1] - counts[0] if band.is_bottom_right else queries
        bounds = ((Mode.CMP_GE, band.low), (Mode.CMP_LE, band.high))
        tests += [keys.map(test, diagonal + bound) for test, bound in bounds if bound is not None]
        return reduce(lambda a, b: a.computed_in(DataType_t.INT32).map(Mode.LOGICAL_AND, b), tests) if tests else None

    def _masked(self, x: Term, otherwise: float = 0) -> Term:
        return x.where(self._visible, otherwise) if self._visible else x

    def _dropped(self, x: Term) -> Term:
        return x * self._keep if self._keep else x

    def _rounded(self, x: Term, scale: str, dtype: DataType_t) -> Term:
        return (x * self._computed(scale, PRODUCTS, x)).rounded(dtype).rounded(x.compute)

    def _computed(self, name: str, kind: str, given: Term) -> Term:
        """A result of the scoring, once this kind of placeholder is known."""
        self._scoring = self._scoring.given(dict.fromkeys(self._scoring.placeholders(kind), given.value))
        result = self._scoring.results[name]
        parts = leading_to(self._scoring.nodes, [result])
        given.nodes.extend(parts)
        self._scoring = self._scoring.given({part.outputs[0]: part.outputs[0] for part in parts})
        return replace(given, value=result).broadcast(self._op.scores)

    def _by_keys(self, x: Term, keys: Term) -> Term:
        return _product(_grouped(x, keys), _transposed(keys)).reshaped(self._op.scores)

    def _by_queries(self, weights: Term, keys: Term) -> Term:
        return _product(_grouped(weights, keys), keys).reshaped((*self._op.scores[:3], keys.dims[3]))


def _row_amax(x: Term) -> Term:
    return x.map(Mode.ABS).reduce(Monoid.MAX, [3])


def _grouped(x: Term, keys: Term) -> Term:
    """Stacks the rows of the heads that share their keys."""
    batch, heads, rows, columns = x.dims
    return x.reshaped((batch, keys.dims[1], heads // keys.dims[1] * rows, columns))


def _transposed(x: Term) -> Term:
    return x.apply(Transpose((*x.dims[:2], x.dims[3], x.dims[2]), (0, 1, 3, 2)))[0]


def _product(a: Term, b: Term) -> Term:
    return a.apply(Matmul((*a.dims[:3], b.dims[3]), a.dims, b.dims), b)[0]

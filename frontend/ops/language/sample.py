"""Draws a token for each row of logits by the Gumbel-max trick: the greatest of logit / temperature + noise wins."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Annotated, Self

from pydantic import Field

from frontend.declaration.attributes import Finite, NodeAttributes, Positive
from frontend.declaration.backward import zero_gradient
from frontend.declaration.kinds import register
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import bad_shape
from frontend.ir import Operation
from frontend.ir.layout import Dims
from frontend.ops.composite import Composite, Term
from frontend.ops.monoid import Monoid
from frontend.ops.pointwise import Iota
from frontend.ops.rng import check_seed, random_numbers
from frontend.ops.scan import Scan
from frontend.ops.sort import Sort, index_of, ranked_axis

LEAST_UNIFORM = 2.0**-25  # stands for a uniform of 0, whose noise would be -inf
TINY = 1e-30  # settings are kept from this to its reciprocal, so that FLOAT holds none as 0 or as infinity


class Sample_attributes(NodeAttributes):
    """The temperature applies first, then top-k, then top-p. By default every token can be drawn."""

    temperature: Annotated[Finite, Field(ge=0)] = 1.0
    top_k: Positive | None = None
    top_p: Annotated[Finite, Field(gt=0, le=1)] = 1.0

    def set_temperature(self, temperature: float) -> Self:
        """Divides the logits. The default is 1; with 0, the likeliest token is taken."""
        return self._set(temperature=temperature)

    def set_top_k(self, k: int) -> Self:
        """Keeps only the k likeliest tokens. Of equal ones, the first are kept."""
        return self._set(top_k=k)

    def set_top_p(self, p: float) -> Self:
        """Keeps only the fewest likeliest tokens whose probabilities add up to p or more."""
        return self._set(top_p=p)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        logits, axis = inputs[0], ranked_axis(-1, inputs[0])
        if logits[axis] == 0:
            raise bad_shape(f"the logits {logits} have no token to draw")
        return replace(Composite.of("sample", self._formula, inputs), like=None, primitive=Iota(logits, axis))

    def _formula(self, logits: Term, seed: Term, offset: Term) -> list[Term]:
        check_seed(seed, offset)
        axis, count, tokens = len(logits.dims) - 1, logits.dims[-1], None
        if self.temperature == 0:
            return [index_of(Monoid.MAX, logits, axis)]
        if (k := min(count, self.top_k) if self.top_k else count) != count or self.top_p < 1:
            sort = Sort((*logits.dims[:-1], k), axis, is_descending=True)
            ranked = logits.computed_in(logits.value.dtype).apply(sort, outputs=2)
            logits, tokens = (term.computed_in(logits.compute) for term in ranked)
        # Without the shift, a low temperature could make several scores infinite.
        peak = logits.part(0, 1) if tokens else logits.reduce(Monoid.MAX, [axis])
        scores = (logits - peak) / min(max(self.temperature, TINY), 1 / TINY)
        if self.top_p < 1:
            odds = scores.map(Mode.EXP)
            (before,) = odds.apply(Scan(odds.dims, axis, is_exclusive=True))
            is_cut = before.map(Mode.CMP_GE, odds.sum([axis]) * max(self.top_p, TINY))
            scores = scores.lift(-inf).where(is_cut, scores)
        uniform = random_numbers(seed.reshaped((1,)), offset.reshaped((1,)), scores.dims).map(Mode.MAX, LEAST_UNIFORM)
        return [index_of(Monoid.MAX, scores - uniform.map(Mode.LOG).map(Mode.NEG).map(Mode.LOG), axis, tokens)]


register("sample", Sample_attributes, [3], "Index")
zero_gradient("sample")

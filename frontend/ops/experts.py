"""The grouped matmul of a mixture of experts: each group of consecutive rows has a weight of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import Literal, Self

import numpy as np

from frontend.declaration.attributes import NodeAttributes, Positive
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t, MoeGroupedMatmulMode_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import bad_shape, not_set
from frontend.ir import Operation, Typing, Value
from frontend.ir.dtypes import Array, cast
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_multiple

from .composite import Composite, Formula, Term
from .lookup import Lookup
from .scatter import scattered
from .selection import Selection, check_indices

OffsetKind = Literal["starts", "ends", "bounds"]
_ROUTING = {
    MoeGroupedMatmulMode_t.NONE: (),
    MoeGroupedMatmulMode_t.GATHER: ("token_index",),
    MoeGroupedMatmulMode_t.SCATTER: ("token_index", "token_ks"),
    MoeGroupedMatmulMode_t.COMBINE: ("token_index", "token_ks", "top_k_scores"),
}


class Moe_grouped_matmul_attributes(NodeAttributes):
    """The tokens are (rows, K) or (1, rows, K), and the weight is (experts, K, N)."""

    mode: MoeGroupedMatmulMode_t = MoeGroupedMatmulMode_t.NONE
    top_k: Positive | None = None
    offsets: OffsetKind = "starts"

    def set_mode(self, mode: MoeGroupedMatmulMode_t) -> Self:
        """Sets how rows are routed before or after the product. By default they are not."""
        return self._set(mode=mode)

    def set_top_k(self, top_k: int) -> Self:
        """Sets how many rows each token has, which SCATTER needs."""
        return self._set(top_k=top_k)

    def set_offsets(self, offsets: OffsetKind) -> Self:
        """Says whether the offsets are the groups' "starts", the default, their "ends", or all their "bounds"."""
        return self._set(offsets=offsets)

    @property
    def routing(self) -> tuple[str, ...]:
        """The tensors that the mode takes after the offsets."""
        return _ROUTING[self.mode]

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        token, weight, offsets, *routing = inputs
        if len(routing) != len(wanted := self.routing):
            raise not_set(f"mode {self.mode.name} takes {', '.join(wanted) or 'no tensor'} after the offsets")
        if len(weight) != 3 or weight[1] != _matrix("the tokens", token)[1]:
            raise bad_shape(f"the tokens are {token}, so the weight must be (experts, {token[-1]}, N), not {weight}")
        if not weight[0] or not is_multiple(groups := self._groups(offsets), int(weight[0])):
            raise bad_shape(f"the offsets {offsets} give no whole number of groups to each of {weight[0]} experts")
        if not groups:
            raise bad_shape(f"the offsets {offsets} give no group")
        return _composite("moe_grouped_matmul", self._forward_formula, inputs)

    def _backward(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        dy, token, _ = inputs
        if self.mode is not MoeGroupedMatmulMode_t.NONE:
            raise bad_shape(f"the gradient takes rows in the order of their groups, so not mode {self.mode.name}")
        if _matrix("the gradient", dy)[0] != _matrix("the tokens", token)[0]:
            raise bad_shape(f"the gradient is {dy} and the tokens are {token}, but they must have the same rows")
        return _composite("moe_grouped_matmul_bwd", self._backward_formula, inputs)

    def _groups(self, offsets: Dims) -> int:
        return max(0, int(prod(offsets)) - (self.offsets == "bounds"))

    def _forward_formula(self, token: Term, weight: Term, offsets: Term, *routing: Term) -> list[Term]:
        x, indices = token.reshaped(token.dims[-2:]), [_vector(each) for each in routing[:2]]
        if self.mode is MoeGroupedMatmulMode_t.GATHER:
            (x,) = x.apply(Lookup((*indices[0].dims, x.dims[1]), (0,)), indices[0])
        elif any(each.dims != x.dims[:1] for each in indices):
            raise bad_shape(f"token_index and token_ks must have an element for each of the {x.dims[0]} rows")
        rows, columns = x.dims[0], weight.dims[2]
        product = GroupedMatmul((rows, columns), self._groups(offsets.dims), self.offsets)
        (y,) = x.apply(product, weight, _vector(offsets))
        if self.mode is MoeGroupedMatmulMode_t.SCATTER:
            if not self.top_k or not is_multiple(rows, self.top_k):
                raise bad_shape(f"SCATTER needs a top_k that divides the {rows} rows, not {self.top_k}")
            places = _rows_by_slot(indices, rows // self.top_k, self.top_k).reshaped((rows,))
            (y,) = y.as_output(0).apply(Lookup(y.dims, (0,)), places)
        elif self.mode is MoeGroupedMatmulMode_t.COMBINE:
            scores = routing[2].reshaped(_matrix("top_k_scores", routing[2].dims))
            if self.top_k not in (None, scores.dims[1]):
                raise bad_shape(f"top_k is {self.top_k}, but top_k_scores has {scores.dims[1]} columns")
            places = _rows_by_slot(indices, *scores.dims)
            (y,) = y.apply(Lookup((scores.dims[0], columns), (0,), is_weighted=True), places, scores)
        return [y.as_output(0).reshaped((*token.dims[:-2], *y.dims))]

    def _backward_formula(self, dy: Term, token: Term, offsets: Term) -> list[Term]:
        groups, (x, dy) = self._groups(offsets.dims), (each.reshaped(each.dims[-2:]) for each in (token, dy))
        return x.apply(GroupedMatmul((groups, x.dims[1], dy.dims[1]), groups, self.offsets), dy, _vector(offsets))


@dataclass(frozen=True)
class GroupedMatmul(Operation):
    """Takes x (rows, K), then a weight (experts, K, N) or dy (rows, N), and then the offsets.

    With a weight, group g's rows are multiplied by expert g % experts, and rows in no group give zeros. With dy, it
    gives each group's x.T @ dy. An offset counts as no less than those before it, and as no more than the rows.
    """

    groups: int
    offsets: OffsetKind

    label = "grouped_matmul"

    @property
    def sums_rows(self) -> bool:
        return len(self.dims) == 3

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return cast(inputs[0], arithmetic), cast(inputs[1], arithmetic), inputs[2]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        x, other, offsets = inputs
        result = np.zeros(self.dims, x.dtype)
        for group, rows in enumerate(self._ranges(offsets.tolist(), len(x))):
            if self.sums_rows:
                result[group] = x[rows].T @ other[rows]
            else:
                result[rows] = x[rows] @ other[group % len(other)]
        return [result]

    def _ranges(self, offsets: list[int], rows: int) -> Iterator[slice]:
        bounds = [0] * (self.offsets == "ends") + offsets + [rows] * (self.offsets == "starts")
        return (slice(*pair) for pair in pairwise(np.maximum.accumulate(np.clip(bounds, 0, rows))))


def _composite(name: str, formula: Formula, inputs: Sequence[Dims]) -> Composite:
    rules = Typing(wants_io_type=True, io_inputs=2)
    return replace(Composite.of(name, formula, inputs), rules=rules, like=None)


def _matrix(name: str, dims: Dims) -> Dims:
    if dims[:-2] not in ((), (1,)) or len(dims) < 2:
        raise bad_shape(f"{name} must be (rows, columns) or (1, rows, columns), not {dims}")
    return dims[-2:]


def _vector(integers: Term) -> Term:
    check_indices([integers.value])
    return integers.reshaped((prod(integers.dims),))


def _rows_by_slot(indices: Sequence[Term], tokens: int, top_k: int) -> Term:
    """For each token and each of its choices, the row that has it. If none does, a position past the last row."""
    index, ks = (each.computed_in(DataType_t.INT64) for each in indices)
    (rows,) = index.dims
    missing = index.lift(rows).broadcast((tokens, top_k))
    # A router marks a dropped row with a negative number, which must not count from the end.
    choices = ks.where(index.map(Mode.MIN, ks).map(Mode.CMP_GE, 0), top_k)
    selection = Selection.by_axes(missing.dims, [(rows,)] * 2, None)
    return scattered(missing, selection, [index, choices], index.counting((rows,)), accumulates=False)


@gradient_of("moe_grouped_matmul")
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    token, weight, offsets, *routing = node.inputs
    if routing:
        yield from node.through([(_routed_apart(node), dy)])
        return
    yield token, node.add("moe_grouped_matmul", dy, weight.mT, offsets)
    by_group = node.add("moe_grouped_matmul_bwd", dy, token, offsets)
    sets = by_group.shape[0] // weight.shape[0]
    yield weight, by_group if sets == 1 else by_group.reshape(sets, *weight.shape)


@gradient_of("moe_grouped_matmul_bwd")
def _second_gradient(node: Backward, ddw: Tensor) -> Gradients:
    dy, token, offsets = node.inputs
    yield dy, node.add("moe_grouped_matmul", token, ddw, offsets).reshape(dy.shape)
    yield token, node.add("moe_grouped_matmul", dy, ddw.mT, offsets).reshape(token.shape)


def _routed_apart(node: Backward) -> Tensor:
    """The node's result again, with the routing as nodes of its own, which have their rules."""
    token, weight, offsets, *routing = node.inputs
    index, *ks = (each.reshape(prod(each.shape)) for each in routing[:2])
    x = token if ks else node.gather(token, index, token.ndim - 2)
    y = node.add("moe_grouped_matmul", x, weight, offsets, mode=MoeGroupedMatmulMode_t.NONE)
    if not ks:
        return y
    (rows, columns), scores = y.shape[-2:], routing[2:]
    tokens, top_k = scores[0].shape[-2:] if scores else (rows // node.attributes.top_k, node.attributes.top_k)
    choices = node.where(node.map(Mode.MIN, index, ks[0]) >= 0, ks[0], top_k).set_data_type(DataType_t.INT64)
    zeros = node.full((tokens, top_k, columns), 0.0, node.arithmetic)
    slots = node.add("index_put", zeros, index, choices, y.reshape(rows, columns))
    y = (slots * scores[0].reshape(tokens, top_k, 1)).sum(1) if scores else slots
    return y.reshape(node.outputs[0].shape)


register("moe_grouped_matmul", Moe_grouped_matmul_attributes, [3, 4, 5, 6], "Output")
register("moe_grouped_matmul_bwd", Moe_grouped_matmul_attributes, [3], "DWeight", "_backward")

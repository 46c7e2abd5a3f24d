"""The translations of the two operators that stand for attention that is written out, in a training step.

The model's work on the scores becomes a score_mod, and keeps every rounding.
"""

import json
from collections.abc import Callable, Sequence
from math import inf, nan, prod
from typing import Any, NamedTuple

import torch

from frontend.api.graph import Graph
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t, ReductionMode_t
from frontend.importing.model_tensor import ModelTensor
from frontend.importing.operators import call
from frontend.importing.repeats import Repeats
from frontend.ir.layout import Dims
from frontend.ops.attention.api import Same, SDPA_attributes, SDPA_backward_attributes
from frontend.ops.reduction import Reduction_attributes
from frontend.passes.find_attention import SWAMPING

from . import pointwise

MASKING = ("add", "masked_fill", "where")  # the steps that may lower a score by any amount
_FUNCTIONS = pointwise.ANY_TYPE | {"cast": pointwise.converted}
_FLOAT32 = pointwise.numpy_type(torch.float32)


class Program(NamedTuple):
    """What the operators take as text."""

    steps: Sequence[
        tuple[str, str, Sequence[Any]]
    ]  # a name, a type, and numbers, [a tensor's number] or None for scores
    outers: Sequence[
        Sequence[int]
    ]  # for each tensor, the scores' outer axes where it is read; none for batch and heads
    heads: int  # if neither Q, K nor V has an axis for them
    dropout_scale: float | None  # with one, the last tensor is dropout's mask
    learned: int | None  # the tensor that needs a gradient
    only_masks: bool  # whether just one step is MASKING, comes last but for casts, and leaves or swamps each score


class _Scoring:
    """The arguments that both passes share."""

    def __init__(
        self, matrices: Sequence[ModelTensor], text: str, tensors: Sequence[ModelTensor], repeats: Repeats | None
    ) -> None:
        self.program = program = Program(*json.loads(text))
        count = prod(matrices[0].shape[:-2])
        self.outer = next((x.shape[:2] for x in matrices if x.rank == 4), (count // program.heads, program.heads))
        self.q, k, self.v = map(self.by_head, matrices)
        self.k = k.transposed((0, 1, 3, 2))
        self._outers = [
            tuple(count // -prod(outer) if size < 0 else size for size in outer) or self.outer
            for outer in program.outers
        ]
        self._given = [repeats.unexpanded(x) if repeats and n != program.learned else x for n, x in enumerate(tensors)]
        self._tensors = [self._placed(x, outer) for x, outer in zip(self._given, self._outers, strict=True)]

        # What the masks and biases make of a product of 0, and the greatest of that in each row.
        self._base = self._peak = None
        if any(name in MASKING for name, _, _ in program.steps):
            self._base = self._scored(self.q.scope.filled((1, 1, 1, 1), 0, _FLOAT32), self._tensors)
            self._peak = _reduced(self._base, ReductionMode_t.MAX, [3])

    def by_head(self, x: ModelTensor) -> ModelTensor:
        return x.reshaped((*self.outer, *x.shape[-2:]))

    def applied(self, attributes: Same) -> Same:
        if self.program.dropout_scale is not None:
            attributes.set_dropout(self.q.scope.tensor(self._tensors[-1]), self.program.dropout_scale)
        return attributes.set_score_mod(self._modified)

    def tapped(self, number: int) -> ModelTensor:
        """Makes the scores read an exact copy of a tensor, whose gradient leaves out the tensor's other uses."""
        self._tensors[number] = self._tensors[number].map("max", -inf)
        return self._tensors[number]

    def gradient(self, number: int, of_placed: ModelTensor) -> ModelTensor:
        own, spread, _ = self._shapes(self._given[number], self._outers[number])
        axes = [axis for axis, size in enumerate(own) if size == 1]
        return _reduced(of_placed.retyped(_FLOAT32).reshaped(spread), ReductionMode_t.ADD, axes)

    def _shapes(self, x: ModelTensor, outer: Dims) -> tuple[Dims, Dims, Dims]:
        """An operand's shape in the scores' rank; that, repeated where its axes are merged; and the merged shape."""
        own = (1,) * (len(outer) + 2 - x.rank) + x.shape
        cut = 1 if outer == self.outer else next((n for n in range(len(outer)) if prod(outer[:n]) == self.outer[0]), -1)
        sides = [slice(0, len(outer))] * 2 if cut < 0 else [slice(0, cut), slice(cut, len(outer))]
        varies = [prod(own[side]) != 1 for side in sides]
        spread = (*(outer[n] if varies[n >= cut] else 1 for n in range(len(outer))), *own[-2:])
        return own, spread, (*(size if each else 1 for size, each in zip(self.outer, varies, strict=True)), *own[-2:])

    def _placed(self, x: ModelTensor, outer: Dims) -> ModelTensor:
        if not x.rank:
            return x  # A number that is passed by value has no views.
        own, spread, merged = self._shapes(x, outer)
        return x.reshaped(own).expanded(spread).reshaped(merged)

    def _scored(self, x: ModelTensor, tensors: Sequence[ModelTensor]) -> ModelTensor:
        for name, type_name, arguments in self.program.steps:
            dtype = getattr(torch, type_name)
            operands = [
                x if each is None else tensors[each[0]] if isinstance(each, list) else each for each in arguments
            ]
            x = call(_FUNCTIONS[name], operands, {}, dtype=dtype).retyped(pointwise.numpy_type(dtype)).stored()
        return x

    def _modified(self, graph: Graph, products: Tensor) -> Tensor:
        """Each row is lowered by its peak, which leaves its softmax as it is.

        Otherwise the log-sum-exp of a row that is all masked by the lowest float would round to that number, and the
        backward pass would give each key a weight of 1. A row that is all masked by -inf becomes NaN, as it must.
        """
        scope, base, peak = self.q.scope, self._base, self._peak
        dims = (*self.q.shape[:3], self.k.shape[2])
        x = ModelTensor(scope, dims, _FLOAT32, products.set_data_type(DataType_t.FLOAT), frozenset(["scores"]))
        if base is None or peak is None:
            return scope.tensor(self._scored(x, self._tensors).cast(_FLOAT32))
        only_masks = self.program.only_masks
        x = self._scored(x, self._visible_operands(peak) if only_masks else self._tensors) - peak
        if only_masks:
            x = (base < peak).select(x.lift(-inf), x)
        elif base.shape[1] == 1 and self.program.learned is None:  # Only -inf lets kernels skip tiles.
            x = (base - peak < -SWAMPING).select(x.lift(-inf), x)
        return scope.tensor(x)

    def _visible_operands(self, peak: ModelTensor) -> list[ModelTensor]:
        """A mask is the same at all the keys that a query sees, so kernels need only one value for each row."""
        ((name, _, arguments),) = (step for step in self.program.steps if step[0] in MASKING)
        (number,), tensors = next(each for each in arguments if isinstance(each, list)), list(self._tensors)
        keeps_if_true = name == "where" and arguments[1] is None
        tensors[number] = peak if name == "add" else peak.map("cmp_eq" if keeps_if_true else "cmp_neq", 0)
        return tensors


def _reduced(x: ModelTensor, mode: ReductionMode_t, axes: Sequence[int]) -> ModelTensor:
    if not (axes := [axis for axis in axes if x.shape[axis] != 1]):
        return x
    attributes = Reduction_attributes().set_mode(mode).set_axes(axes)
    return x.moved(lambda graph, tensor: graph.reduction(tensor, attributes))


def _stacked(x: ModelTensor) -> ModelTensor:
    """With one outer axis, as bmm has."""
    return x.reshaped((prod(x.shape[:2]), *x.shape[2:]))


def forward(
    q: ModelTensor,
    k: ModelTensor,
    v: ModelTensor,
    text: str,
    tensors: Sequence[ModelTensor],
    *,
    repeats: Repeats | None = None,
) -> list[ModelTensor]:
    """The output and the statistics. K is transposed. Where all scores are -inf, both are NaN, as a softmax is."""
    scoring = _Scoring((q, k, v), text, tensors, repeats)
    attributes = scoring.applied(SDPA_attributes()).set_generate_stats(True)
    o, stats = scoring.q.through_several(
        lambda graph, *matrices: graph.sdpa(*matrices, attributes), scoring.k, scoring.v, held=[q.held]
    )
    sees_nothing = stats.map("cmp_eq", -inf)
    return [_stacked(sees_nothing.select(x.lift(nan), x).held_in(x.held)) for x in (o, stats)]


def backward(
    q: ModelTensor,
    k: ModelTensor,
    v: ModelTensor,
    o: ModelTensor,
    do: ModelTensor,
    stats: ModelTensor,
    text: str,
    tensors: Sequence[ModelTensor],
    *,
    repeats: Repeats | None = None,
) -> list[ModelTensor]:
    """The gradients of Q, of the transposed K and of V, and that of the learned tensor if the program has one."""
    scoring = _Scoring((q, k, v), text, tensors, repeats)
    attributes, learned = scoring.applied(SDPA_backward_attributes()), scoring.program.learned
    biases = [] if learned is None else [scoring.tapped(learned)]

    def declare(graph: Graph, q: Tensor, k: Tensor, v: Tensor, o: Tensor, do: Tensor, stats: Tensor, *bias: Any) -> Any:
        dbias = [graph.tensor(Tensor(dim=each.get_dim())) for each in bias]
        if dbias:
            attributes.add_operand_gradient(*bias, *dbias)
        return [*graph.sdpa_backward(q, k, v, o, do, stats, attributes), *(x.set_output(False) for x in dbias)]

    operands = scoring.k, scoring.v, *map(scoring.by_head, (o, do, stats)), *biases
    dq, dk, dv, *dbias = scoring.q.through_several(declare, *operands, held=[q.held] * 3)
    gradients = [_stacked(x) for x in (dq, dk.transposed((0, 1, 3, 2)), dv)]
    return gradients + ([] if learned is None else [scoring.gradient(learned, *dbias)])


OPERATORS: dict[str, Callable[..., Any]] = {"written_attention": forward, "written_attention_backward": backward}

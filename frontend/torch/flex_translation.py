"""The translations of the two operators that stand for FlexAttention's passes. `flex.py` puts them into a graph."""

from collections.abc import Callable, Sequence
from itertools import count, takewhile
from math import inf, log
from typing import Any

import torch

from frontend.api.graph import Graph
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t, ReductionMode_t
from frontend.errors import GraphNotSupportedError
from frontend.importing.model_tensor import ModelTensor
from frontend.ops.attention.api import Same, SDPA_attributes, SDPA_backward_attributes
from frontend.ops.reduction import Reduction_attributes

from .flex_program import Interpreter, Program
from .pointwise import numpy_type

# A block of a BlockMask is hidden (0), subject to mask_mod or wholly seen. Each takes two bits of a word.
PARTIAL, FULL, BLOCKS_IN_WORD = 1, 2, 32
_FLOAT32, _INT64 = numpy_type(torch.float32), numpy_type(torch.int64)


class _Scoring:
    """The arguments that both passes share. `blocks` has the counts and the indices of partial, then full blocks."""

    def __init__(
        self,
        q: ModelTensor,
        k: ModelTensor,
        text: str,
        scale: float,
        tensors: Sequence[ModelTensor],
        sizes: Sequence[int],
        blocks: Sequence[ModelTensor],
        block_size: Sequence[int],
    ) -> None:
        self.program, self.dims, self._q, self._scale = Program.of(text), (*q.shape[:3], k.shape[2]), q, scale
        self.interpreter = Interpreter(self.program, q.scope, self.dims, tensors, sizes)
        self._blocks, self._block_size = blocks, block_size

    def applied(self, attributes: Same) -> Same:
        return attributes.set_attn_scale(self._scale).set_score_mod(self._modified)

    def _modified(self, graph: Graph, scores: Tensor) -> Tensor:
        scope, interpreter = self._q.scope, self.interpreter
        scores.set_data_type(DataType_t.FLOAT)
        interpreter.scores = ModelTensor(scope, self.dims, _FLOAT32, scores, frozenset(["scores"]))
        modified, seen = interpreter.result(self.program.score).cast(_FLOAT32), interpreter.result(self.program.mask)
        if self._blocks:
            seen = (self._states() + seen.held_in(DataType_t.INT32)).map("cmp_ge", FULL)
        return scope.tensor(modified if not seen.inputs and seen.known.all() else seen.select(modified, -inf))

    def _states(self) -> ModelTensor:
        """The state of each score's block.

        A score_mod cannot gather, so each query has words with the bits of its row of blocks. A table of every
        query and key would take memory that is quadratic in the length.
        """
        rows, columns = map(int, self._block_size)
        for size, full in zip(self._blocks[0].shape[:2], self.dims, strict=False):
            if size not in (1, full):
                raise GraphNotSupportedError(f"the block mask has {size} batch items or heads, not 1 or {full}")
        row = self._q.scope.arange(self.dims[2]).map("floor_div", rows)
        column = self.interpreter.position(3).map("floor_div", columns)
        first, *others = takewhile(lambda start: start * columns < self.dims[3], count(0, BLOCKS_IN_WORD))
        word = self._word(first).taken(row, 2)
        for start in others:
            word = (column < start).select(word, self._word(start).taken(row, 2))
        bits = word.map("shift_right", column.map("bitwise_and", BLOCKS_IN_WORD - 1) * 2)
        return bits.map("bitwise_and", PARTIAL | FULL).held_in(DataType_t.INT32)

    def _word(self, start: int) -> ModelTensor:
        """For each row of blocks, the states of those from this column on."""
        scope, words = self._q.scope, []
        total = Reduction_attributes().set_mode(ReductionMode_t.ADD).set_axes([3])
        for state, counts, indices in zip((PARTIAL, FULL), self._blocks[::2], self._blocks[1::2], strict=False):
            is_listed = scope.arange(indices.shape[3]) < counts.reshaped((*counts.shape, 1))
            bits = scope.integer(state).map("shift_left", (indices - start) * 2)  # which is 0 outside the word
            words.append(is_listed.select(bits, 0).moved(lambda graph, x: graph.reduction(x, total)))
        return sum(words[1:], words[0]).retyped(_INT64)


def forward(
    q: ModelTensor, k: ModelTensor, v: ModelTensor, layouts: Sequence[int], wants_peak: bool, *settings: Any
) -> list[ModelTensor]:
    """The output; and each query's log-sum-exp and greatest score, which PyTorch keeps in base 2."""
    scoring = _Scoring(q, k, *settings)
    attributes = scoring.applied(SDPA_attributes()).set_generate_stats(True)

    def declare(graph: Graph, q: Tensor, k: Tensor, v: Tensor) -> Any:
        peak = [graph.tensor(Tensor(dim=(*scoring.dims[:3], 1)))] if wants_peak else []
        return [
            *graph.sdpa(q, k, v, attributes.set_logit_max(*peak) if peak else attributes),
            *(x.set_output(False) for x in peak),
        ]

    k, v = (x.expanded((q.shape[0], *x.shape[1:])) for x in (k, v))
    o, *statistics = q.through_several(declare, k, v, held=[q.held])
    return [o, *((x.retyped(_FLOAT32) * (1 / log(2))).reshaped(q.shape[:3]) for x in statistics)]


def backward(
    q: ModelTensor,
    k: ModelTensor,
    v: ModelTensor,
    o: ModelTensor,
    do: ModelTensor,
    stats: ModelTensor,
    layouts: Sequence[int],
    learned: int,
    *settings: Any,
) -> list[ModelTensor]:
    """The gradients of q, k and v, and that of the captured tensor number `learned` if the program has a bias."""
    scoring = _Scoring(q, k, *settings)
    attributes, step = scoring.applied(SDPA_backward_attributes()), scoring.program.bias
    biases = [] if step is None else [scoring.interpreter.result(step)]

    def declare(graph: Graph, q: Tensor, k: Tensor, v: Tensor, o: Tensor, do: Tensor, stats: Tensor, *bias: Any) -> Any:
        dbias = [graph.tensor(Tensor(dim=each.get_dim())) for each in bias]
        if dbias:
            attributes.set_bias(*bias).set_dbias(*dbias)
        return [*graph.sdpa_backward(q, k, v, o, do, stats, attributes), *(x.set_output(False) for x in dbias)]

    stats = (stats * log(2)).reshaped((*stats.shape, 1))
    gradients = q.through_several(declare, k, v, o, do, stats, *biases, held=[q.held] * 3)
    if step is not None:
        gradients[3] = scoring.interpreter.gradient(step, gradients[3].retyped(_FLOAT32))
    return gradients


OPERATORS: dict[str, Callable[..., Any]] = {"flex_attention": forward, "flex_attention_backward": backward}

"""The translations of PyTorch's fused attention operators, and of the pair that replaces them in training."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from frontend.api.graph import Graph
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import GraphNotSupportedError
from frontend.importing.model_tensor import ModelTensor
from frontend.importing.repeats import Repeats
from frontend.ops.attention.api import Same, SDPA_attributes, SDPA_backward_attributes


class _Scoring(NamedTuple):
    """The arguments that both passes share."""

    bias: ModelTensor | None
    is_causal: bool
    scale: float | None
    dropout_p: float = 0
    seeds: ModelTensor | None = None
    entry: int = 0  # of the seeds

    def applied(self, attributes: Same, q: ModelTensor) -> Same:
        attributes.set_attn_scale(q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        if self.bias:
            attributes.set_bias(q.scope.tensor(self.bias.reshaped((1,) * (4 - self.bias.rank) + self.bias.shape)))
        if self.seeds:
            attributes.set_dropout(self.dropout_p, q.scope.tensor(self.seeds.sliced(0, self.entry, self.entry + 1)), 0)
        return attributes.set_causal_mask(self.is_causal)

    @property
    def tensors(self) -> list[ModelTensor]:
        return [x for x in (self.bias, self.seeds) if x]


def forward(
    q: ModelTensor,
    k: ModelTensor,
    v: ModelTensor,
    layouts: Any,
    bias: ModelTensor | None,
    *settings: Any,
    repeats: Repeats,
    has_stats: bool = True,
) -> list[ModelTensor]:
    scoring = _Scoring(bias and repeats.unexpanded(bias), *settings)
    attributes = scoring.applied(SDPA_attributes(), q).set_generate_stats(has_stats)
    return q.through_several(
        lambda graph, *tensors: graph.sdpa(*tensors[:3], attributes)[: 1 + has_stats],
        *(repeats.grouped(k), repeats.grouped(v), *scoring.tensors),
        held=[q.held],
    )


def backward(
    do: ModelTensor,
    q: ModelTensor,
    k: ModelTensor,
    v: ModelTensor,
    o: ModelTensor,
    stats: ModelTensor,
    layouts: Sequence[int],
    bias: ModelTensor | None,
    *settings: Any,
    repeats: Repeats,
) -> list[ModelTensor]:
    """It gives a gradient for every four entries of `layouts`. The fourth gradient is that of the bias."""
    wants_dbias = len(layouts) > 12
    scoring = _Scoring(bias if wants_dbias else bias and repeats.unexpanded(bias), *settings)
    attributes = scoring.applied(SDPA_backward_attributes(), q)

    def declare(graph: Graph, q: Tensor, k: Tensor, v: Tensor, o: Tensor, do: Tensor, stats: Tensor, *rest: Any) -> Any:
        dbias = [graph.tensor(Tensor(dim=rest[0].get_dim()))] if wants_dbias else []
        gradients = graph.sdpa_backward(q, k, v, o, do, stats, attributes.set_dbias(*dbias) if dbias else attributes)
        return [*gradients, *(each.set_output(False) for each in dbias)]

    return q.through_several(declare, k, v, o, do, stats, *scoring.tensors, held=[q.held] * 4)


def _inference(
    q: ModelTensor,
    k: ModelTensor,
    v: ModelTensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    attn_mask: ModelTensor | None = None,
    scale: float | None = None,
    repeats: Repeats,
) -> list[ModelTensor]:
    """It gives no statistics, as each of PyTorch's backward kernels wants them in a format of its own."""
    if is_causal and q.shape[2] != k.shape[2]:
        raise GraphNotSupportedError("PyTorch's kernels differ on where the diagonal of an oblong causal mask lies")
    if dropout_p:
        raise GraphNotSupportedError("its backward pass is PyTorch's, and would draw another dropout mask")
    return forward(q, k, v, None, attn_mask, is_causal, scale, repeats=repeats, has_stats=False)


def _biased(
    q: ModelTensor,
    k: ModelTensor,
    v: ModelTensor,
    bias: ModelTensor | None,
    has_stats: bool,
    *rest: Any,
    scale: float | None = None,
    repeats: Repeats,
) -> list[ModelTensor]:
    return _inference(q, k, v, *rest, attn_mask=bias, scale=scale, repeats=repeats)


PAIR: dict[str, Callable[..., Any]] = {"attention": forward, "attention_backward": backward}
OPERATORS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": _inference,
    "_scaled_dot_product_flash_attention_for_cpu": _inference,
    "_scaled_dot_product_efficient_attention": _biased,
    "_scaled_dot_product_cudnn_attention": _biased,
}

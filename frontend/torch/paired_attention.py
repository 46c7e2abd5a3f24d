"""Replaces both passes of PyTorch's fused attention by a pair of operators of our own, in the joint graph.

Each of PyTorch's kernels saves statistics in its own format, so its passes must not be mixed with ours. The pair has
one format whoever runs it: the plain formulas here serve if a graph fails to build. With dropout, only our own graphs
know the mask, so those run alone instead; and inference takes the same operator, to draw the same mask.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import attention
from .dropout import SEEDS
from .editing import ALIASES, picked
from .stand_in import run_alone

_aten = torch.ops.aten
_KINDS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_BACKWARDS = {
    getattr(_aten, f"_scaled_dot_product_{kind}").default: getattr(
        _aten, f"_scaled_dot_product_{kind}_backward"
    ).default
    for kind in _KINDS
}


def restore_boolean_masks(graph: fx.Graph) -> None:
    """For cuDNN, PyTorch turns False into -65504, not the -inf that it documents. Only -inf lets kernels skip tiles."""
    for node in graph.find_nodes(op="call_function", target=_aten.scalar_tensor.default):
        calls = [function for _, function in node.meta.get("source_fn_stack", ())]
        if node.args[0] == -65504 and calls[-1:] == [torch.nn.functional.scaled_dot_product_attention]:
            node.update_arg(0, -inf)


def pair_attention(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _BACKWARDS:
            _replace(node)


def _replace(forward: fx.Node) -> None:
    """Leaves the attention to PyTorch unless only its backward pass reads what it saves."""
    results, given = picked(forward), _arguments(forward)
    saved = [node for number, node in results.items() if number]
    readers = set().union(*map(_readers, saved))
    q, k, v, is_causal, p = (given[name] for name in ("query", "key", "value", "is_causal", "dropout_p"))
    is_paired = [node.target for node in readers] == [_BACKWARDS[forward.target]]
    is_square = statically_known_true(q.meta["val"].shape[2] == k.meta["val"].shape[2])
    if not (is_paired or (p and not readers)) or (is_causal and not is_square) or q.meta["val"].dim() != 4 or p >= 1:
        return
    bias, o = given.get("attn_bias", given.get("attn_mask")), forward.meta["val"][0]
    settings = bias, is_causal, given["scale"], p, _new_seed(forward) if p else None, 0
    stats = _empty_stats(o)
    _retarget(forward, torch.ops.frontend.attention.default, (q, k, v), settings, [o], stats)
    for backward in readers:
        results[1].meta["val"] = stats
        results[1].meta.pop("tensor_meta", None)
        wants_dbias = any(user.args[1] == 3 and user.users for user in backward.users)
        operands = backward.args[0], q, k, v, _arguments(backward)["out"], results[1]
        gradients = backward.meta["val"][: 3 + wants_dbias]
        _retarget(backward, torch.ops.frontend.attention_backward.default, operands, settings, gradients)
        saved += backward.users
    for node in saved:
        _erase_unread(node)


def _new_seed(forward: fx.Node) -> fx.Node:
    o = forward.meta["val"][0]
    with forward.graph.inserting_before(forward):
        seed = forward.graph.call_function(SEEDS, (1, o.device))
    seed.meta = {"val": o.new_empty(1, dtype=torch.int64), "partitioner_tag": forward.meta.get("partitioner_tag")}
    return seed


def _arguments(node: fx.Node) -> dict[str, Any]:
    parameters = node.target._schema.arguments
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _readers(node: fx.Node) -> set[fx.Node]:
    return set().union(*(_readers(user) if user.target in ALIASES else {user} for user in node.users))


def _erase_unread(node: fx.Node) -> None:
    for alias in [user for user in node.users if user.target in ALIASES]:
        _erase_unread(alias)
    if not node.users:
        node.graph.erase_node(node)


def _retarget(
    node: fx.Node, target: Any, operands: Sequence[Any], settings: Sequence[Any], results: Sequence[Tensor], *extra: Any
) -> None:
    """The results keep PyTorch's layouts, on which the views that follow rely."""
    node.target, node.args, node.kwargs = (
        target,
        (*operands, [n for x in results for n in x.dim_order()], *settings),
        {},
    )
    node.meta["val"] = (*results, *extra)


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = q @ k.mT * scale + (0 if bias is None else bias)
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -inf) if is_causal else scores


def _widened(heads: int, *tensors: Tensor) -> list[Tensor]:
    """In float32 at least, and with so many heads."""
    return [
        x.to(torch.promote_types(x.dtype, torch.float32)).repeat_interleave(heads // x.shape[1], 1) for x in tensors
    ]


def _weights(scores: Tensor, stats: Tensor) -> Tensor:
    """A query that sees no key has weights of 0."""
    return (scores - stats.masked_fill(stats == -inf, 0)).exp()


def _empty_like(tensors: Sequence[Any], layouts: Sequence[int]) -> list[Tensor]:
    """`layouts` has the order of each result's four axes in memory, and so tells how many results there are."""
    orders = [layouts[start : start + 4] for start in range(0, len(layouts), 4)]
    each = zip(tensors, orders, strict=False)
    return [torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device) for x, order in each]


def _empty_stats(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:3], 1), dtype=torch.promote_types(q.dtype, torch.float32))


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, layouts: Sequence[int], *settings: Any) -> tuple[Tensor, Tensor]:
    (o,) = _empty_like([q[..., :1].expand(-1, -1, -1, v.shape[3])], layouts)
    return o, _empty_stats(q)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layouts: Sequence[int],
    bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
    dropout_p: float,
    seeds: Tensor | None,
    index: int,
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp. Dropout's seed is `seeds[index]`."""
    if seeds is not None:
        o, stats = run_alone(attention.forward, q, k, v, None, bias, is_causal, scale, dropout_p, seeds[index, None])
    else:
        queries, keys, values = _widened(q.shape[1], q, k, v)
        scores = _scores(queries, keys, bias, is_causal, q.shape[3] ** -0.5 if scale is None else scale)
        stats = scores.logsumexp(3, keepdim=True).contiguous()
        o = _weights(scores, stats) @ values
    return _empty_outputs(q, k, v, layouts)[0].copy_(o), stats


def _attention_backward(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    stats: Tensor,
    layouts: Sequence[int],
    bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
    dropout_p: float,
    seeds: Tensor | None,
    index: int,
) -> list[Tensor]:
    """The gradients of q, k and v, and that of the bias if it has a layout."""
    if seeds is not None:
        settings = tuple(layouts), bias, is_causal, scale, dropout_p, seeds[index, None]
        gradients = run_alone(attention.backward, do, q, k, v, o, stats, *settings)
    else:
        scale = q.shape[3] ** -0.5 if scale is None else scale
        queries, keys, values, o, do = _widened(q.shape[1], q, k, v, o, do)
        weights = _weights(_scores(queries, keys, bias, is_causal, scale), stats)
        dscores = weights * (do @ values.mT - (o * do).sum(3, keepdim=True))
        by_head = [(q, dscores @ keys * scale), (k, dscores.mT @ queries * scale), (v, weights.mT @ do)]
        gradients = [dx.unflatten(1, (x.shape[1], -1)).sum(2) for x, dx in by_head]
        gradients += [] if bias is None else [dscores.sum_to_size(bias.shape)]
    return [dx.copy_(each) for dx, each in zip(_empty_like([q, k, v, bias], layouts), gradients, strict=False)]


torch.library.custom_op("frontend::attention", _attention, mutates_args=()).register_fake(_empty_outputs)
torch.library.custom_op("frontend::attention_backward", _attention_backward, mutates_args=()).register_fake(
    lambda do, q, k, v, o, stats, layouts, bias, *settings: _empty_like([q, k, v, bias], layouts)
)

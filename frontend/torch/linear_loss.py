"""Replaces a linear layer and its cross entropy by one operator of our own, if nothing else reads the logits.

In training it also gives the layer's gradients, for a loss's gradient of 1. The backward pass only scales them.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from .editing import CASTS, adding_after, is_plain, is_same_shape, picked, value_of

MIN_BYTES = 2**26  # of the logits; smaller ones cost less to save than the gradients do to scale
_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default)
_ALIASES = (_aten.detach.default, _aten.alias.default)
_ALONG_ROWS = (([1], True), ([-1], True))  # the further arguments of a sum
_REDUCTIONS = {1: "mean", 2: "sum"}
_DX, _DWEIGHT, _DBIAS = 1, 2, 3  # the operator's results after the loss


def fuse_linear_losses(graph: fx.Graph) -> None:
    if any([_fuse(node) for node in graph.find_nodes(op="call_function", target=_aten.nll_loss_forward.default)]):
        graph.eliminate_dead_code()


def _fuse(nll: fx.Node) -> bool:
    scores, labels, class_weights, reduction, ignored = nll.args
    if class_weights or reduction not in _REDUCTIONS or not isinstance(ignored, int):
        return False
    if (softmax := _source(scores)).target is not _aten._log_softmax.default or softmax.args[1] not in (1, -1):
        return False
    layer = _source(softmax.args[0])
    if not (_is_large_linear(layer) and _readers(layer) == {softmax} and value_of(labels).dtype == torch.int64):
        return False
    if not all(is_same_shape(value_of(each), value_of(layer)) for each in (softmax, scores)) or "recompute" in nll.meta:
        return False
    dtype = value_of(layer).dtype
    if (_types(softmax.args[0]) | _types(scores)) - {dtype, torch.promote_types(dtype, torch.float32)}:
        return False
    *bias, x, transposed = layer.args
    loss, count = picked(nll).get(0), picked(nll).get(1)
    backward = next((user for user in _readers(softmax) if user.target is _aten.nll_loss_backward.default), None)
    gradients = _gradients(layer, softmax, backward) if backward else {}
    exps = _readers(softmax) - {nll, backward}
    if not loss or gradients is None or len(exps) != bool(backward) or (count and _readers(count) - {backward}):
        return False

    with adding_after(nll) as add:
        operands = x, add(_aten.permute.default, transposed, [1, 0]), bias[0] if bias else None, labels
        fused = add(torch.ops.frontend.linear_loss.default, *operands, _REDUCTIONS[reduction], ignored, bool(gradients))
        results = [add(getitem, fused, number) for number in range(len(value_of(fused)))]
        loss.replace_all_uses_with(add(_aten._to_copy.default, results[0], dtype=value_of(loss).dtype))
    for old, (number, is_transposed) in gradients.items():
        with adding_after(old) as add:
            assert backward
            new = add(_aten._to_copy.default, results[number], dtype=value_of(results[0]).dtype)
            new = add(_aten.mul.Tensor, new, backward.args[0])
            new = add(_aten.permute.default, new, [1, 0]) if is_transposed else new
            new = add(_aten._to_copy.default, new, dtype=value_of(old).dtype, memory_format=torch.contiguous_format)
            old.replace_all_uses_with(add(_aten.unsqueeze.default, new, 0) if number == _DBIAS else new)
    return True


def _is_large_linear(node: fx.Node) -> bool:
    """One under activation checkpointing does not count, as the user's policy speaks of it."""
    if node.target not in (_aten.mm.default, _aten.addmm.default) or node.kwargs or "recompute" in node.meta:
        return False
    if not all(map(is_plain, (node, *node.args))) or not value_of(node).is_floating_point():
        return False
    *bias, x, _ = map(value_of, node.args)
    rows, classes = value_of(node).shape
    is_small = statically_known_true(rows * classes * x.itemsize < MIN_BYTES) or statically_known_true(
        rows <= x.shape[1]
    )
    has_vector = all(is_same_shape(each, value_of(node)[0]) for each in bias)
    return has_vector and statically_known_true(classes > x.shape[1]) and not is_small


def _gradients(layer: fx.Node, softmax: fx.Node, nll_backward: fx.Node) -> dict[fx.Node, tuple[int, bool]] | None:
    """The nodes that give the layer's gradients: for each, the operator's result, and whether that is transposed.

    It is None unless they follow from `dy - exp(softmax) * dy.sum(1)` alone, where dy is what `nll_backward` gives.
    """
    users = {user.target: user for user in _readers(nll_backward)}
    total, dlogits = users.get(_aten.sum.dim_IntList), users.get(_aten.sub.Tensor)
    if not (total and dlogits and _readers(nll_backward) == {total, dlogits}) or total.args[1:] not in _ALONG_ROWS:
        return None
    if not _applies(dlogits, _aten.sub.Tensor, nll_backward, product := _source(dlogits.args[1])):
        return None
    if product.target is not _aten.mul.Tensor or not _applies(
        product, _aten.mul.Tensor, exp := _source(product.args[0]), total
    ):
        return None
    if not _applies(exp, _aten.exp.default, softmax):
        return None
    if [*map(_readers, (exp, total, product))] != [{product}, {product}, {dlogits}]:
        return None

    def named(node: fx.Node) -> tuple[fx.Node, bool]:
        base, is_transposed = _untransposed(node)
        is_whole = _source(base) is dlogits and is_same_shape(value_of(base), value_of(layer))
        return dlogits if is_whole else base, is_transposed

    (x, is_x), (w, is_w) = map(_untransposed, layer.args[-2:])
    products = {
        ((dlogits, False), (w, not is_w)): (_DX, False),
        ((dlogits, True), (x, is_x)): (_DWEIGHT, False),
        ((x, not is_x), (dlogits, False)): (_DWEIGHT, True),
    }
    found = {}
    for user in (each for reader in _readers(dlogits) for each in _after_transposes(reader)):
        if user.target is _aten.mm.default and (operands := (named(user.args[0]), named(user.args[1]))) in products:
            found[user] = products[operands]
        elif (
            user.target is _aten.sum.dim_IntList
            and (named(user.args[0]), *user.args[1:]) == ((dlogits, False), [0], True)
            and len(layer.args) == 3
        ):
            found[user] = _DBIAS, False
        else:
            return None
    return found


def _applies(node: fx.Node, operator: Any, *operands: fx.Node) -> bool:
    return node.target is operator and not node.kwargs and tuple(map(_source, node.args)) == operands


def _is_transparent(node: Any) -> bool:
    """Whether it keeps its operand's elements in order, and at most rounds them to another floating type."""
    if getattr(node, "target", None) in CASTS:
        before, after = value_of(node.args[0]), value_of(node)
        return bool(before.is_floating_point() and after.is_floating_point() and before.device == after.device)
    return getattr(node, "target", None) in _RESHAPES + _ALIASES


def _source(node: fx.Node) -> fx.Node:
    return _source(node.args[0]) if _is_transparent(node) else node


def _types(node: fx.Node) -> set[torch.dtype]:
    """Those that a tensor has on the way from its source."""
    return {value_of(node).dtype, *(_types(node.args[0]) if _is_transparent(node) else ())}


def _readers(node: fx.Node) -> set[fx.Node]:
    return set().union(*(_readers(user) if _is_transparent(user) else {user} for user in node.users))


def _untransposed(node: fx.Node) -> tuple[fx.Node, bool]:
    """A matrix without its transposes, and whether they are odd in number."""
    if node.target is _aten.t.default or node.target in _ALIASES:
        base, is_transposed = _untransposed(node.args[0])
        return base, is_transposed ^ (node.target is _aten.t.default)
    return node, False


def _after_transposes(node: fx.Node) -> list[fx.Node]:
    return (
        [each for user in node.users for each in _after_transposes(user)] if node.target is _aten.t.default else [node]
    )


def _empty_results(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, reduction: str, ignored: int, has_gradients: bool
) -> list[Tensor]:
    """Only bfloat16 has the range for a gradient that is not scaled yet, and only the weight's is large."""
    wide = torch.promote_types(x.dtype, torch.float32)
    types = wide, x.dtype if x.dtype == torch.bfloat16 else wide, wide
    gradients = [x.new_empty(y.shape, dtype=t) for y, t in zip((x, weight, bias), types, strict=True) if y is not None]
    return [x.new_empty((), dtype=wide), *gradients[: 3 * has_gradients]]


def _linear_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, reduction: str, ignored: int, has_gradients: bool
) -> list[Tensor]:
    """The loss, then perhaps the gradients of x, the weight and the bias. This form serves if a build fails."""
    results = _empty_results(x, weight, bias, labels, reduction, ignored, has_gradients)
    scores = F.linear(x, weight, bias).log_softmax(1, dtype=(wide := results[0].dtype))
    values = [F.nll_loss(scores, labels, ignore_index=ignored, reduction=reduction)]
    if has_gradients:
        counts = (labels != ignored)[:, None]
        dlogits = scores.exp_().scatter_add_(1, labels[:, None] * counts, -counts.to(wide)).masked_fill_(~counts, 0)
        dlogits /= counts.sum().clamp(min=1) if reduction == "mean" else 1
        values += dlogits @ weight.to(wide), dlogits.T @ x.to(wide), dlogits.sum(0)
    return [result.copy_(value) for result, value in zip(results, values, strict=False)]


torch.library.custom_op("frontend::linear_loss", _linear_loss, mutates_args=()).register_fake(_empty_results)

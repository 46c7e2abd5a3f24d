"""Restates operators of the joint graph so that the min-cut partitioner need not save their results.

It recomputes only pointwise operators. So a norm's result becomes a pointwise function of its input and statistics,
which the backward pass has anyway.
"""

from collections.abc import Callable
from operator import getitem
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .editing import ALIASES, CASTS, Add, adding_after, is_backward, is_plain, is_same_shape, picked, replace, value_of
from .support import is_alias

_aten = torch.ops.aten
_Optional: TypeAlias = fx.Node | None
_MEAN = 1  # a value of a loss's argument `reduction`
# For each norm that computes statistics, the position of an argument that has its parameters' type.
_PARAMETERS = {
    _aten._native_batch_norm_legit_functional.default: 3,
    _aten.native_group_norm.default: 1,
    _aten.native_layer_norm.default: 2,
}


def restate(graph: fx.Graph) -> None:
    """An operator under activation checkpointing stays whole, as the user's policy speaks of it."""
    for node in list(graph.nodes):
        if node.target in _PARAMETERS and is_plain(node.args[0]):
            _correct_statistics(node, node.args[_PARAMETERS[node.target]])
        if node.target in _RULES and "recompute" not in node.meta and is_plain(node.args[0]):
            with adding_after(node) as add:
                _RULES[node.target](add, node, *node.args)


def _batch_norm(add: Add, norm: fx.Node, x: fx.Node, scale: _Optional, bias: _Optional, *settings: Any) -> None:
    mean, variance, *is_training, _, eps = settings
    results = picked(norm)
    if not any(is_training):
        factor = add(_aten.rsqrt.default, add(_aten.add.Tensor, _widened(add, variance), eps))
        for number, statistic in ((1, mean), (2, factor)):
            if old := results.get(number):  # the backward pass ignores it, but would keep the norm alive
                new = add(_aten._to_copy.default, statistic, dtype=value_of(old).dtype)
                old.replace_all_uses_with(new, lambda user: user.target is _aten.native_batch_norm_backward.default)
        _per_channel(add, norm, x, mean, factor, scale, bias)
    elif _has_wide_statistics(norm):
        _per_channel(add, norm, x, results[1], results[2], scale, bias)


def _batch_norm_backward(add: Add, node: fx.Node, *arguments: Any) -> None:
    """In training it ignores the running statistics. They are updated in place, so saving them would take copies."""
    dy, x, scale, _, _, mean, factor, is_training, *rest = arguments
    if is_training:
        node.args = (dy, x, scale, None, None, mean, factor, is_training, *rest)


def _group_norm(add: Add, norm: fx.Node, x: fx.Node, scale: _Optional, bias: _Optional, *settings: Any) -> None:
    """It rounds its statistics to the type of x, so it runs again on a widened x."""
    _, channels, _, groups, _ = settings

    def spread(statistic: fx.Node) -> fx.Node:
        each = add(_aten.expand.default, add(_aten.unsqueeze.default, statistic, 2), [-1, -1, channels // groups])
        return add(_aten.view.default, add(_aten.clone.default, each), [-1, channels])

    if isinstance(channels, int):
        norm.prepend(wide := _widened(add, x))
        exact = add(_aten.native_group_norm.default, wide, None, None, *settings)
        statistics = {number: add(getitem, exact, number) for number in (1, 2)}
        for number, old in picked(norm).items():
            if number:
                replace(old, add(_aten._to_copy.default, statistics[number], dtype=value_of(old).dtype))
        _per_channel(add, norm, wide, spread(statistics[1]), spread(statistics[2]), scale, bias)


def _per_channel(
    add: Add, norm: fx.Node, x: fx.Node, mean: fx.Node, factor: fx.Node, scale: _Optional, bias: _Optional
) -> None:
    def broadcast(vector: fx.Node) -> fx.Node:
        vector = add(_aten.unsqueeze.default, vector, 0) if value_of(vector).dim() == 1 else vector
        for _ in range(value_of(x).dim() - 2):
            vector = add(_aten.unsqueeze.default, vector, -1)
        return vector

    factor = add(_aten.mul.Tensor, broadcast(factor), broadcast(scale)) if scale else broadcast(factor)
    _normalize(add, norm, x, broadcast(mean), [factor], bias and broadcast(bias))


def _layer_norm(add: Add, norm: fx.Node, x: fx.Node, row: Any, scale: _Optional, bias: _Optional, eps: float) -> None:
    if _has_wide_statistics(norm):
        mean, factor = picked(norm)[1], picked(norm)[2]
        _normalize(add, norm, x, mean, [factor, scale] if scale else [factor], bias)


def _normalize(add: Add, norm: fx.Node, x: fx.Node, mean: fx.Node, factors: list[fx.Node], bias: _Optional) -> None:
    # The partitioner recomputes no reader of x that comes after the norm.
    norm.prepend(wide := _widened(add, x))
    y = add(_aten.sub.Tensor, wide, mean)
    for factor in factors:
        y = add(_aten.mul.Tensor, y, factor)
    y = add(_aten.add.Tensor, y, bias) if bias else y
    if old := picked(norm).get(0):
        replace(old, add(_aten._to_copy.default, y, dtype=value_of(old).dtype))


def _log_softmax(add: Add, node: fx.Node, x: fx.Node, axis: int, half_to_float: bool) -> None:
    """A loss reads few elements of the result, so that is recomputed, unless the model returns it anyway."""
    if any(user.op == "output" for user in node.users) or not value_of(x).dim():
        return
    wide = _widened(add, x)
    shifted = add(_aten.sub.Tensor, wide, add(_aten.amax.default, wide, [axis], True))
    total = add(_aten.sum.dim_IntList, add(_aten.exp.default, shifted), [axis], True)
    y = add(_aten.sub.Tensor, shifted, add(_aten.log.default, total))
    rounded = add(_aten._to_copy.default, y, dtype=value_of(node).dtype)
    _recompute([shifted, y, rounded])
    replace(node, rounded)


def _gate(add: Add, node: fx.Node, *factors: Any) -> None:
    """A gated MLP's product is not saved. The kernel that gives its factors' gradients stores it again."""
    if is_backward(node) or not all(_is_read_by_backward(factor, node) for factor in factors):
        return
    views = [node]
    for view in views:
        views += [user for user in view.users if is_alias(user)]
    readers = {user for view in views for user in view.users if user not in views}
    if all(reader.target in (_aten.mm.default, _aten.addmm.default) for reader in readers):
        _recompute([view for view in views if not is_backward(view)])


def _is_read_by_backward(factor: Any, product: fx.Node) -> bool:
    """Whether it is a computed tensor with the product's shape, which the backward pass needs in any case."""
    if not (isinstance(factor, fx.Node) and factor.op != "placeholder" and is_plain(factor)):
        return False
    return is_same_shape(value_of(factor), value_of(product)) and any(map(is_backward, factor.users))


def _recompute(nodes: list[fx.Node]) -> None:
    for node in nodes:
        node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": -1}


def _nll_loss_backward(
    add: Add,
    node: fx.Node,
    dy: fx.Node,
    x: fx.Node,
    target: fx.Node,
    weight: _Optional,
    reduction: int,
    ignored: int,
    total: fx.Node,
) -> None:
    """It no longer takes x for its shape alone. A row has one term, so the softmax's gradient need not sum it."""
    like = value_of(x)
    if like.dim() < 2:
        return
    target = add(_aten.unsqueeze.default, add(_aten._to_copy.default, target, dtype=torch.int64), 1)
    counts, zero = add(_aten.ne.Scalar, target, ignored), _zero(add, x)
    term = add(_aten.div.Tensor, dy, total) if reduction == _MEAN else dy
    term = add(_aten.neg.default, add(_aten.unsqueeze.default, term, 1) if value_of(term).dim() else term)
    if weight:
        term = add(_aten.mul.Tensor, term, add(_aten.index.Tensor, weight, [add(_aten.mul.Tensor, target, counts)]))
    term = add(_aten.where.self, counts, term, zero)
    size = like.shape[1] if isinstance(like.shape[1], int) else add(_aten.sym_size.int, x, 1)
    classes = add(_aten.arange.default, size, device=like.device)
    for _ in range(like.dim() - 2):
        classes = add(_aten.unsqueeze.default, classes, -1)
    _replace_sums(add, node, term)
    replace(node, add(_aten.where.self, add(_aten.eq.Tensor, classes, target), term, zero))


def _replace_sums(add: Add, rows: fx.Node, term: fx.Node) -> None:
    """Given the one term of each row that is not zero, replaces the sums along axis 1, also after casts."""
    for user in list(rows.users):
        if user.target in CASTS:
            _replace_sums(add, user, add(user.target, term, *user.args[1:], **user.kwargs))
        elif user.target is _aten.sum.dim_IntList and user.args[1:] in (
            ([1], True),
            ([1 - value_of(rows).dim()], True),
        ):
            replace(user, term)


def _hardswish(add: Add, node: fx.Node, x: fx.Node) -> None:
    wide = _widened(add, x)
    gate = add(_aten.clamp.default, add(_aten.add.Tensor, wide, 3), 0, 6)
    y = add(_aten.div.Tensor, add(_aten.mul.Tensor, wide, gate), 6)
    replace(node, add(_aten._to_copy.default, y, dtype=value_of(node).dtype))


def _hardtanh_backward(add: Add, node: fx.Node, dy: fx.Node, x: fx.Node, low: float, high: float) -> None:
    is_clamped = add(_aten.logical_or.default, add(_aten.le.Scalar, x, low), add(_aten.ge.Scalar, x, high))
    replace(node, add(_aten.where.self, is_clamped, _zero(add, node), dy))


def _detach(add: Add, node: fx.Node, x: fx.Node) -> None:
    """Autograd detaches each result that it saves, and the partitioner does not know that for a view."""
    node.replace_all_uses_with(x, lambda user: not _returns(user))


def _returns(user: fx.Node) -> bool:
    """Whether it hands its operand, or a view of it, to the caller. That must stay detached."""
    return user.op == "output" or (is_alias(user) and any(map(_returns, user.users)))


def _transpose(add: Add, node: fx.Node, x: fx.Node, first: int, second: int) -> None:
    if axes := list(range(value_of(x).dim())):
        axes[first], axes[second] = axes[second], axes[first]
        node.target, node.args = _aten.permute.default, (x, axes)


def _zero(add: Add, like: fx.Node) -> fx.Node:
    return add(_aten.scalar_tensor.default, 0, dtype=value_of(like).dtype, device=value_of(like).device)


def _widened(add: Add, x: fx.Node) -> fx.Node:
    return add(_aten._to_copy.default, x, dtype=torch.promote_types(value_of(x).dtype, torch.float32))


def _correct_statistics(norm: fx.Node, parameter: _Optional) -> None:
    """With float32 parameters, as under autocast, the CPU's kernels give float32 statistics. Tracing says 16 bits."""
    if parameter and value_of(parameter).dtype == torch.float32 and value_of(parameter).device.type == "cpu":
        y, mean, factor, *rest = value_of(norm)
        norm.meta["val"] = results = (y, mean.float(), factor.float(), *rest)
        for number, node in picked(norm).items():
            if number in (1, 2):
                _set_value(node, results[number])


def _set_value(node: fx.Node, value: torch.Tensor) -> None:
    node.meta["val"] = value
    node.meta.pop("tensor_meta", None)
    for user in node.users:
        if user.target in ALIASES:
            _set_value(user, value)


def _has_wide_statistics(norm: fx.Node) -> bool:
    """On the CPU, norms round their statistics to 16 bits, which would give a less exact result."""
    return all(number in picked(norm) and value_of(norm)[number].itemsize >= 4 for number in (1, 2))


_RULES: dict[Any, Callable[..., None]] = {
    _aten._native_batch_norm_legit_functional.default: _batch_norm,
    _aten._native_batch_norm_legit_no_training.default: _batch_norm,
    _aten.native_batch_norm_backward.default: _batch_norm_backward,
    _aten.native_group_norm.default: _group_norm,
    _aten.native_layer_norm.default: _layer_norm,
    _aten.mul.Tensor: _gate,
    _aten.hardswish.default: _hardswish,
    _aten.hardtanh_backward.default: _hardtanh_backward,
    _aten.detach.default: _detach,
    _aten.transpose.int: _transpose,
    _aten._log_softmax.default: _log_softmax,
    _aten.nll_loss_backward.default: _nll_loss_backward,
    _aten.nll_loss2d_backward.default: _nll_loss_backward,
}

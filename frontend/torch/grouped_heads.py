"""Gives both passes of attention the keys and values as they were before a model repeated their heads.

The copies are then neither made nor saved, and the backward kernel itself sums the gradients of each group.
"""

from typing import NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .editing import CASTS, adding_after, is_plain, value_of

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default)


class _Repeat(NamedTuple):
    source: fx.Node  # (batch, groups, 1, length, size)
    gradient: fx.Node | None  # the result of attention's backward pass, if it is used
    total: fx.Node | None  # its sum over each group, which has the source's shape


def group_heads(graph: fx.Graph) -> None:
    for backward in graph.find_nodes(op="call_function", target=torch.ops.frontend.attention_backward.default):
        gradients, forward = {user.args[1]: user for user in backward.users if user.users}, backward.args[5].args[0]
        k, v = (_repeat(forward.args[number], gradients.get(number)) for number in (1, 2))
        if k and v and statically_known_true(value_of(k.source).shape[1] == value_of(v.source).shape[1]):
            _bypass(forward, backward, 1, k)
            _bypass(forward, backward, 2, v)


def _repeat(x: fx.Node, gradient: fx.Node | None) -> _Repeat | None:
    """Matches `repeat_interleave` along the heads, perhaps with a cast after it, and the gradient of both."""
    merged = x.args[0] if x.target in CASTS else x
    if merged.target not in _RESHAPES or merged.args[0].target is not _aten.clone.default:
        return None
    expanded = merged.args[0].args[0]
    if expanded.target is not _aten.expand.default or value_of(expanded).dim() != 5 or not is_plain(expanded):
        return None
    source, (batch, groups, times, *rest) = expanded.args[0], value_of(expanded).shape
    if not (_has_shape(source, batch, groups, 1, *rest) and _has_shape(merged, batch, groups * times, *rest)):
        return None
    if value_of(x).device != value_of(source).device:
        return None
    if gradient is None:
        return _Repeat(source, None, None)
    split = _only_user(gradient)
    split = _only_user(split) if split and split.target in CASTS else split
    total = split and split.target in _RESHAPES and _has_shape(split, batch, groups, times, *rest) and _only_user(split)
    is_sum = total and total.target is _aten.sum.dim_IntList and total.args[1:] == ([2], True)
    return _Repeat(source, gradient, total) if is_sum and value_of(total).is_contiguous() else None


def _bypass(forward: fx.Node, backward: fx.Node, number: int, repeat: _Repeat) -> None:
    """`number` is 1 for the keys, and 2 for the values."""
    repeated = forward.args[number]
    with adding_after(repeated) as add:
        grouped = add(_aten.squeeze.dim, repeat.source, 2)
        if repeated.target in CASTS:
            grouped = add(_aten._to_copy.default, grouped, dtype=value_of(repeated).dtype)
    forward.update_arg(number, grouped)
    backward.update_arg(number + 1, grouped)
    layouts, results = list(backward.args[6]), list(value_of(backward))
    layouts[4 * number : 4 * number + 4] = range(4)
    results[number] = value_of(grouped).new_empty(value_of(grouped).shape)
    backward.update_arg(6, layouts)
    backward.meta["val"] = tuple(results)
    if repeat.gradient and repeat.total:
        repeat.gradient.meta["val"] = results[number]
        repeat.gradient.meta.pop("tensor_meta", None)
        with adding_after(repeat.total) as add:
            total = add(_aten._to_copy.default, repeat.gradient, dtype=value_of(repeat.total).dtype)
            repeat.total.replace_all_uses_with(add(_aten.unsqueeze.default, total, 2))


def _has_shape(node: fx.Node, *shape: int) -> bool:
    return bool(statically_known_true(sym_eq(tuple(value_of(node).shape), shape)))


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None

"""Reads the forward pass of attention that a model writes out, in the joint graph of a training step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .editing import CASTS, is_plain, is_same_shape, value_of

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default, _aten.unsqueeze.default, _aten.squeeze.dim)
_COPIES = (_aten.detach.default, _aten.alias.default, _aten.clone.default, _aten.expand.default)
# For each pointwise operator that may work on the scores, the positions at which it may take them.
_POSITIONS = {"add": (0, 1), "mul": (0, 1), "div": (0,), "masked_fill": (0,), "where": (1, 2), "tanh": (0,)}
MAX_STEPS = 16  # so that the search ends soon in a long chain of sums


class Step(NamedTuple):
    """A pointwise operator on the scores."""

    name: str
    node: fx.Node
    arguments: tuple[Any, ...]  # nodes and numbers, with None for the scores


class Forward(NamedTuple):
    first: fx.Node  # the bmm or baddbmm that gives the scores
    steps: list[Step]
    softmax: fx.Node
    kept: fx.Node | None  # dropout's mask
    scale: float  # of the weights that dropout keeps
    second: fx.Node  # the bmm that sums the values


def forward_ending_in(second: fx.Node) -> Forward | None:
    weights, kept, scale = undropped(second.args[0], value_of(second).dtype)
    if weights.target is not _aten._softmax.default or weights.args[1] not in (-1, value_of(weights).dim() - 1):
        return None
    if (kept is None and scale != 1) or not (found := next(_scorings(weights.args[0], MAX_STEPS), None)):
        return None
    first, steps = found
    scores, dtype = value_of(first), value_of(second).dtype
    values = [value_of(node) for node in (weights, second.args[0], *(step.node for step in steps))]
    has_rows = all(x.dim() > 1 and has_same_matrices(x, scores) for x in values)
    if not has_rows or scores.dtype != dtype or {x.dtype for x in values} - {dtype, torch.float32}:
        return None
    return Forward(first, steps, weights, kept, scale, second)


def undropped(node: fx.Node, dtype: torch.dtype) -> tuple[fx.Node, fx.Node | None, float]:
    """Reads a tensor as a product of another, at most one boolean mask of the same shape, and a number."""
    node, kept, scale = source(node, dtype), None, 1.0
    while node.target is _aten.mul.Tensor and _has_shape_of(node.args[0], node):
        if (number := number_of(node.args[1])) is None:
            mask, number = _scaled_mask(node.args[1])
            if kept or not (_has_shape_of(mask, node) and value_of(mask).dtype == torch.bool):
                break
            kept = mask
        node, scale = source(node.args[0], dtype), scale * number
    return node, kept, scale


def _scaled_mask(node: fx.Node) -> tuple[fx.Node, float]:
    """Dropout's gradient multiplies the mask by the scale first."""
    if node.target is _aten.mul.Tensor and (number := number_of(node.args[1])) is not None:
        cast = node.args[0]
        if cast.target in CASTS and value_of(cast).is_floating_point():
            return cast.args[0], number
    return node, 1


def _scorings(node: fx.Node, most: int) -> Iterator[tuple[fx.Node, list[Step]]]:
    """The ways to read a tensor as pointwise steps on a batched matmul's result."""
    node = source(node)
    if node.target is _aten.bmm.default:
        yield node, []
    elif node.target is _aten.baddbmm.default:
        if node.kwargs.get("beta", 1) in (0, 1) and number_of(node.kwargs.get("alpha", 1)):
            yield node, []
    elif most:
        for scores, step in _steps_of(node):
            yield from ((first, [*steps, step]) for first, steps in _scorings(scores, most - 1))


def _steps_of(node: fx.Node) -> Iterator[tuple[fx.Node, Step]]:
    if node.target in CASTS and value_of(node).device == value_of(node.args[0]).device:
        yield node.args[0], Step("cast", node, (None,))
    name = node.target.overloadpacket.__name__ if getattr(node.target, "namespace", "") == "aten" else ""
    arguments = [x if number_of(x) is None else number_of(x) for x in node.args]
    if not node.kwargs and all(is_plain(x) if isinstance(x, fx.Node) else isinstance(x, float) for x in arguments):
        for position in _POSITIONS.get(name, ()):
            step = Step(name, node, (*arguments[:position], None, *arguments[position + 1 :]))
            if _has_shape_of(arguments[position], node) and not _scales_by_key(step):
                yield arguments[position], step


def _scales_by_key(step: Step) -> bool:
    """An infinite factor may hide a key, which the translation would miss, as it finds masks at a product of 0."""
    sizes = [size for x in step.arguments if isinstance(x, fx.Node) for size in value_of(x).shape[-1:]]
    return step.name in ("mul", "div") and not all(statically_known_true(size == 1) for size in sizes)


def number_of(given: Any) -> float | None:
    """The value of an argument that is a real number, and the same in every call."""
    if isinstance(given, fx.Node) and isinstance(value := given.meta.get("val"), torch.SymInt | torch.SymFloat):
        return float(value.node.expr) if value.node.expr.is_number else None
    given = given.meta.get("val") if isinstance(given, fx.Node) else given
    return float(given) if isinstance(given, int | float) else None


def keeps_elements(node: fx.Node, dtype: torch.dtype | None = None) -> bool:
    """Whether it gives its operand's elements in their order. With a type, it may round them to that or to float32."""
    if node.target in CASTS:
        before, after = value_of(node.args[0]), value_of(node)
        return bool(dtype and {before.dtype, after.dtype} <= {dtype, torch.float32} and before.device == after.device)
    if node.target is _aten.permute.default:  # einsum moves axes of size 1
        shape = value_of(node.args[0]).shape
        moved = [axis % len(shape) for axis in node.args[1] if not statically_known_true(shape[axis] == 1)]
        return moved == sorted(moved)
    return node.target in _RESHAPES or (node.target in _COPIES and _has_shape_of(node.args[0], node))


def source(node: fx.Node, dtype: torch.dtype | None = None) -> fx.Node:
    while keeps_elements(node, dtype):
        node = node.args[0]
    return node


def has_same_matrices(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(statically_known_true(sym_eq(tuple(a.shape[-2:]), tuple(b.shape[-2:]))))


def _has_shape_of(given: Any, node: fx.Node) -> bool:
    return isinstance(given, fx.Node) and is_plain(given) and is_same_shape(value_of(given), value_of(node))

"""Finds the gradients of attention that is written out, and checks that each is the derivative of its forward pass.

A hook, a `detach` or a custom autograd function may have made it something else. So every operator between the
output's gradient and an operand's must be the one that autograd writes for the matching forward operator.
"""

from math import isclose
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .editing import is_backward, is_same_shape, value_of
from .written_forward import Forward, Step, keeps_elements, number_of, source, undropped

_aten = torch.ops.aten
DQ, DK, DV, DBIAS = range(4)


class Backward(NamedTuple):
    do: fx.Node
    gradients: dict[int, fx.Node]  # those that the step needs, by DQ, DK, DV and DBIAS
    dweights: fx.Node
    learned: Step | None  # the sum whose other operand has the gradient DBIAS


class _Mismatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def backward_of(forward: Forward) -> Backward | None:
    """Q and K may be in other matmuls too, so each candidate for their gradients is tried."""
    q, k = forward.first.args[-2:]
    products = {DQ: _products(k, 1), DK: _products(q, 0)}
    for dscores in dict.fromkeys(other for found in products.values() for other in found):
        try:
            own = {number: found[dscores] for number, found in products.items() if dscores in found}
            return _Walk(forward).from_products(dscores, own)
        except _Mismatch:
            continue
    return None


def _products(matrix: fx.Node, position: int) -> dict[fx.Node, fx.Node]:
    """The backward pass's matmuls that have the matrix's transpose at a position, by their other operand."""
    transposes = [user for user in matrix.users if user.target is _aten.transpose.int and user.args[1:] == (1, 2)]
    return {
        user.args[1 - position]: user
        for each in transposes
        for user in each.users
        if user.target is _aten.bmm.default and user.args[position] is each and is_backward(user)
    }


class _Walk:
    """Goes from the gradient of Q times K to that of the output, and so meets the steps in their forward order."""

    def __init__(self, forward: Forward) -> None:
        self._forward, self._dtype = forward, value_of(forward.second).dtype
        self._seen: set[fx.Node] = set()

    def from_products(self, dscores: fx.Node, gradients: dict[int, fx.Node]) -> Backward:
        forward, gradient = self._forward, source(dscores, self._dtype)
        self._seen.update(gradients.values())
        if (alpha := forward.first.kwargs.get("alpha", 1)) != 1:
            gradients = {number: _scaled(product, alpha) for number, product in gradients.items()}
        sums = [(step, gradient) for step in added_by_matmul(forward.first)]
        for step in forward.steps:
            sums += [(step, gradient)] if step.name == "add" else []
            gradient = self._before_step(step, gradient)

        dweights, kept, scale = undropped(self._before_softmax(gradient), self._dtype)
        _require(kept is forward.kept and isclose(scale, forward.scale))
        weights, v = forward.second.args
        do = next((other for other, product in _products(v, 1).items() if product is dweights), None)
        _require(do)
        if dv := _products(weights, 0).get(do):
            gradients[DV] = dv
        biases = [(step, dbias) for step, gradient in sums if (dbias := self._of_operand(step, gradient))]
        if not biases:
            return Backward(do, gradients, dweights, None)
        # Consecutive sums share one gradient, and a mask as large as the scores would fit it too.
        learned, dbias = min(biases, key=lambda each: each[1].target is not _aten.sum.dim_IntList)
        return Backward(do, gradients | {DBIAS: dbias}, dweights, learned)

    def _operands(self, node: Any, operator: Any, like: fx.Node | None = None) -> list[Any]:
        """Those of a node that must apply this operator, in the shape of a forward node."""
        _require(isinstance(node, fx.Node))
        node = source(node, self._dtype)
        _require(getattr(node.target, "overloadpacket", None) is operator and not node.kwargs)
        _require(like is None or is_same_shape(value_of(node), value_of(like)))
        self._seen.add(node)
        return [x if number_of(x) is None else number_of(x) for x in node.args]

    def _is(self, given: Any, node: fx.Node) -> bool:
        """Whether an operand is the node's result, in that shape."""
        is_from = isinstance(given, fx.Node) and source(given, self._dtype) is source(node, self._dtype)
        return is_from and is_same_shape(value_of(given), value_of(node))

    def _before_step(self, step: Step, gradient: fx.Node) -> fx.Node:
        """From the gradient of the step's scores, that of its result."""
        if step.name in ("add", "cast"):
            return gradient
        others = [x for x in step.arguments if x is not None]
        operator = _aten.mul if step.name == "tanh" else getattr(_aten, step.name)
        found, *rest = operands = self._operands(gradient, operator, step.node)
        if step.name == "where":
            position = step.arguments.index(None)
            _require(found is others[0] and _is_zero(operands[3 - position]))
            found = operands[position]
        elif step.name == "tanh":
            square, one = self._operands(rest[0], _aten.rsub, step.node)
            _require(one == 1 and all(self._is(x, step.node) for x in self._operands(square, _aten.mul, step.node)))
        else:
            _require(rest == ([others[0], 0] if step.name == "masked_fill" else others))
        _require(isinstance(found, fx.Node) and is_same_shape(value_of(found), value_of(step.node)))
        return source(found, self._dtype)

    def _before_softmax(self, gradient: fx.Node) -> fx.Node:
        """The gradient of a softmax y is dy * y - y * sum(dy * y). Returns dy."""
        y = self._forward.softmax
        terms, share = self._operands(gradient, _aten.sub, y)
        (dy, first), (second, total) = (self._operands(x, _aten.mul, y) for x in (terms, share))
        _require(isinstance(total, fx.Node) and total.target is _aten.sum.dim_IntList and total.args[0] is terms)
        _require(total.args[1:] == ([y.args[1]], True) and not total.kwargs)
        _require(self._is(first, y) and self._is(second, y))
        _require(all(isinstance(x, fx.Node) and is_same_shape(value_of(x), value_of(y)) for x in (dy, terms, share)))
        return dy

    def _of_operand(self, step: Step, gradient: fx.Node) -> fx.Node | None:
        """The node, if any, that gives the gradient of what a step adds. `gradient` is that of the step's result."""
        (operand,) = (x for x in step.arguments if x is not None)
        aliases = self._aliases(gradient)
        readers = [user for x in aliases for user in x.users if user not in aliases and user not in self._seen]
        if not (readers and isinstance(operand, fx.Node) and value_of(operand).is_floating_point()):
            return None
        scores, shape = value_of(step.node), tuple(value_of(operand).shape)
        shape = (1,) * (scores.dim() - len(shape)) + shape
        sums = [
            node
            for node in readers
            if node.target is _aten.sum.dim_IntList and is_same_shape(value_of(node.args[0]), scores)
        ]
        candidates = [*sums, *(x for x in aliases if is_same_shape(value_of(x), scores))]
        fitting = (x for x in candidates if statically_known_true(sym_eq(tuple(value_of(x).shape), shape)))
        return next((x for x in fitting if value_of(x).dtype in (self._dtype, torch.float32)), None)

    def _aliases(self, node: fx.Node) -> list[fx.Node]:
        """The node, and then its views, copies and casts."""
        return [node, *(x for user in node.users if keeps_elements(user, self._dtype) for x in self._aliases(user))]


def added_by_matmul(first: fx.Node) -> list[Step]:
    """The step of a baddbmm that adds its bias."""
    has_bias = first.target is _aten.baddbmm.default and first.kwargs.get("beta", 1)
    return [Step("add", first, (None, first.args[0]))] if has_bias else []


def _scaled(product: fx.Node, alpha: Any) -> fx.Node:
    """The gradient of a baddbmm's operand is a product, times alpha."""
    _require(len(product.users) == 1)
    (user,) = product.users
    _require(user.target in (_aten.mul.Scalar, _aten.mul.Tensor) and user.args == (product, alpha))
    return user


def _is_zero(given: Any) -> bool:
    return getattr(given, "target", None) is _aten.scalar_tensor.default and given.args[0] == 0

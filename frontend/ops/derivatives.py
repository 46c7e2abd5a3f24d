"""The derivatives of the pointwise functions, for a score_mod and for `graph.gradients`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from math import log, pi, sqrt

from frontend.declaration.attributes import broadcast_dims
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Node, Operation, Value
from frontend.ir.dtypes import FLOATING

from .composite import Term
from .functions import GELU_CUBIC, GELU_SLOPE
from .pointwise import Pointwise

# The chain rule for each input: from its differential d, the result y and the inputs, the differential of y.
_Partial = Callable[..., Term]
_PARTIALS: dict[Mode, Sequence[_Partial]] = {
    Mode.IDENTITY: [lambda d, y, a: d],
    Mode.ADD: [lambda d, y, a, b: d] * 2,
    Mode.ADD_SQUARE: [lambda d, y, a, b: d, lambda d, y, a, b: d * b * 2],
    Mode.SUB: [lambda d, y, a, b: d, lambda d, y, a, b: d * -1],
    Mode.MUL: [lambda d, y, a, b: d * b, lambda d, y, a, b: d * a],
    Mode.DIV: [lambda d, y, a, b: d / b, lambda d, y, a, b: d * y / b * -1],
    Mode.MOD: [lambda d, y, a, b: d, lambda d, y, a, b: d * (a / b).map(Mode.TRUNC) * -1],
    Mode.MAX: [lambda d, y, a, b: _if_greater(d, a, b), lambda d, y, a, b: _if_greater(d, b, a)],
    Mode.MIN: [lambda d, y, a, b: _if_greater(d, b, a), lambda d, y, a, b: _if_greater(d, a, b)],
    Mode.NEG: [lambda d, y, a: d * -1],
    Mode.ABS: [lambda d, y, a: d * (a.map(Mode.CMP_GT, 0) - a.map(Mode.CMP_LT, 0))],
    Mode.CEIL: [],
    Mode.FLOOR: [],
    Mode.ROUND: [],
    Mode.TRUNC: [],
    Mode.SIGN: [],
    Mode.FLOOR_DIV: [],
    Mode.REMAINDER: [lambda d, y, a, b: d, lambda d, y, a, b: d * a.map(Mode.FLOOR_DIV, b) * -1],
    Mode.BINARY_SELECT: [lambda d, y, a, b, m: d.where(m), lambda d, y, a, b, m: d.where(m.map(Mode.LOGICAL_NOT))],
    Mode.POW: [  # The selects avoid 0 times infinity.
        lambda d, y, a, b: (d * b * a.map(Mode.POW, b - 1)).where(b),
        lambda d, y, a, b: (d * y * a.map(Mode.LOG)).where(a.map(Mode.LOGICAL_OR, b.map(Mode.CMP_LT, 0))),
    ],
    Mode.RECIPROCAL: [lambda d, y, a: d * y * y * -1],
    Mode.SQRT: [lambda d, y, a: d / y * 0.5],
    Mode.RSQRT: [lambda d, y, a: d * y / a * -0.5],
    Mode.EXP: [lambda d, y, a: d * y],
    Mode.EXP2: [lambda d, y, a: d * y * log(2)],
    Mode.LOG: [lambda d, y, a: d / a],
    Mode.LOG2: [lambda d, y, a: d / (a * log(2))],
    Mode.LOG10: [lambda d, y, a: d / (a * log(10))],
    Mode.SIN: [lambda d, y, a: d * a.map(Mode.COS)],
    Mode.COS: [lambda d, y, a: d * a.map(Mode.SIN) * -1],
    Mode.TAN: [lambda d, y, a: d * (y * y + 1)],
    Mode.ASIN: [lambda d, y, a: d * _one_minus_square(a).map(Mode.RSQRT)],
    Mode.ACOS: [lambda d, y, a: d * _one_minus_square(a).map(Mode.RSQRT) * -1],
    Mode.ATAN: [lambda d, y, a: d / (a * a + 1)],
    Mode.ATAN2: [lambda d, y, a, b: d * _over_squares(b, a), lambda d, y, a, b: d * _over_squares(a, b) * -1],
    Mode.SINH: [lambda d, y, a: d * a.map(Mode.COSH)],
    Mode.COSH: [lambda d, y, a: d * a.map(Mode.SINH)],
    Mode.ASINH: [lambda d, y, a: d * (a * a + 1).map(Mode.RSQRT)],
    Mode.ACOSH: [lambda d, y, a: d * ((a - 1) * (a + 1)).map(Mode.RSQRT)],
    Mode.ATANH: [lambda d, y, a: d / _one_minus_square(a)],
    Mode.ERF: [lambda d, y, a: d * (a * a * -1).map(Mode.EXP) * (2 / sqrt(pi))],
}
# The second derivative of each activation, from its input and its parameters. That of ReLU is 0.
_CURVATURES: dict[Mode, Callable[..., Term]] = {
    Mode.TANH_BWD: lambda x: x.map(Mode.TANH_FWD).map(Mode.TANH_BWD, x) * -2,
    Mode.SIGMOID_BWD: lambda x: _tilt(x).map(Mode.SIGMOID_BWD, x),
    Mode.ELU_BWD: lambda x, alpha: (x.map(Mode.EXP) * alpha).where(x.map(Mode.CMP_LE, 0)),
    Mode.SOFTPLUS_BWD: lambda x, beta: x.lift(beta).map(Mode.SIGMOID_BWD, x * beta),
    Mode.GELU_BWD: lambda x: (x * x * -0.5).map(Mode.EXP) * (x * x - 2) / -sqrt(2 * pi),
    Mode.SWISH_BWD: lambda x, beta: _gated(x, x * beta, x.lift(beta), 0),
    Mode.GELU_APPROX_TANH_BWD: lambda x: _gated(
        x,
        x * (x * x * GELU_CUBIC + 1) * GELU_SLOPE,
        (x * x * (3 * GELU_CUBIC) + 1) * GELU_SLOPE,
        x * (6 * GELU_CUBIC * GELU_SLOPE),
    ),
}


def derivative(nodes: Sequence[Node], source: Value, change: Term, result: Value) -> Term:
    """The derivative of the result with respect to the source, times `change`."""
    changes = {source: change}
    for node in nodes:
        if node.outputs[0].dtype in FLOATING and any(value in changes for value in node.inputs):
            terms = [replace(change, value=value) for value in (*node.outputs, *node.inputs)]
            pairs = zip(_partials(node.op), node.inputs, strict=False)
            if summands := [partial(changes[value], *terms) for partial, value in pairs if value in changes]:
                changes[node.outputs[0]] = reduce(Term.__add__, summands)
    return changes.get(result) or change.lift(0)


@gradient_of("pointwise")
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    """Tries each partial on terms, and declares the nodes that it makes."""
    tensors = (dy, *node.outputs, *node.inputs)
    for partial, x in zip(_partials(node.op), node.inputs, strict=False):
        if x in node.wanted:
            parts = list[Node]()
            terms = [replace(Term.trial(each.shape), compute=DataType_t.DOUBLE, nodes=parts) for each in tensors]
            result, known = partial(*terms), {term.value: each for term, each in zip(terms, tensors, strict=True)}
            for part in parts:
                assert isinstance(op := part.op, Pointwise)
                operands = [known[each] if each.data is None else each.data.item() for each in part.inputs]
                settings = dict(zip(op.function.parameters, op.parameters, strict=True))
                known[part.outputs[0]] = node.map(op.mode, *operands, compute_data_type=node.arithmetic, **settings)
            yield x, known[result.value]


def _partials(op: Operation) -> Sequence[_Partial]:
    if not isinstance(op, Pointwise) or op.function.is_test or op.function.is_bitwise:
        return []

    def backward(d: Term, x: Term) -> Term:
        mode = Mode[op.mode.name.replace("_FWD", "_BWD")]
        return d.apply(Pointwise(broadcast_dims(d.dims, x.dims), mode, op.parameters), x)[0]

    if op.mode.name.endswith("_FWD"):
        return [lambda d, y, x: backward(d, x)]
    if op.mode.name.endswith("_BWD"):
        second = [lambda d, y, dy, x: d * dy * _CURVATURES[op.mode](x, *op.parameters)] * (op.mode in _CURVATURES)
        return [lambda d, y, dy, x: backward(d, x), *second]
    return _PARTIALS[op.mode]


def _if_greater(d: Term, a: Term, b: Term) -> Term:
    """d where a is the greater, and half of it on a tie, as in PyTorch."""
    return d.lift(0).where(a.map(Mode.CMP_LT, b), (d * 0.5).where(a.map(Mode.CMP_EQ, b), d))


def _one_minus_square(a: Term) -> Term:
    """As a product, which does not cancel near 1 and -1."""
    return (a.lift(1) - a) * (a + 1)


def _over_squares(a: Term, b: Term) -> Term:
    """a / (a * a + b * b), or 0 at the origin, as in PyTorch."""
    squares = a * a + b * b
    return (a / squares).where(squares)


def _tilt(u: Term) -> Term:
    """Sigmoid's second derivative over its first, which is 1 - 2 * sigmoid(u)."""
    return (u * -0.5).map(Mode.TANH_FWD)


def _gated(x: Term, u: Term, first: Term, second: Term | float) -> Term:
    """The second derivative of x * sigmoid(u), given the first and the second of u."""
    return (x * (_tilt(u) * first * first + second) + first * 2).map(Mode.SIGMOID_BWD, u)

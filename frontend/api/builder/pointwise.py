"""`pointwise`, and a short method for each of its modes. Any operand may be a Python number."""

from collections.abc import Sequence
from math import inf
from typing import Any, TypedDict, Unpack

from frontend.declaration.data_type import DataTypeLike
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError, expect
from frontend.ops.pointwise import Pointwise_attributes

from .core import Core

Operand = Tensor | float


class _Node(TypedDict, total=False):
    """The keywords that every short method takes."""

    name: str
    compute_data_type: DataTypeLike


class PointwiseMethods(Core):
    def pointwise(self, *arguments: Operand | Pointwise_attributes) -> Tensor:
        """Takes one to three operands, then the attributes."""
        given: list[Any] = list(arguments)
        attributes = given.pop() if given else None
        expect(attributes, Pointwise_attributes, "the last argument of pointwise")
        return self._node("pointwise", attributes, [*map(self.declaration.operand, given)], "OUT_0")

    def gen_index(self, x: Tensor, axis: int, name: str = "") -> Tensor:
        """Each element's index along an axis."""
        return self.pointwise(x, Pointwise_attributes(mode=Mode.GEN_INDEX, axis=axis, name=name))

    def identity(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """A copy of x. Give the result a type or strides to convert it."""
        return self._apply(Mode.IDENTITY, [x], node)

    def add(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a + b."""
        return self._apply(Mode.ADD, [a, b], node)

    def add_square(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a + b * b."""
        return self._apply(Mode.ADD_SQUARE, [a, b], node)

    def sub(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a - b."""
        return self._apply(Mode.SUB, [a, b], node)

    def mul(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a * b."""
        return self._apply(Mode.MUL, [a, b], node)

    def div(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a / b. Integers round towards zero."""
        return self._apply(Mode.DIV, [a, b], node)

    def mod(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """The remainder of a / b, with the sign of a."""
        return self._apply(Mode.MOD, [a, b], node)

    def floor_div(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a // b, which rounds down."""
        return self._apply(Mode.FLOOR_DIV, [a, b], node)

    def remainder(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a % b, which has the sign of b."""
        return self._apply(Mode.REMAINDER, [a, b], node)

    def pow(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a ** b."""
        return self._apply(Mode.POW, [a, b], node)

    def max(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """The greater of a and b, or NaN if either is."""
        return self._apply(Mode.MAX, [a, b], node)

    def min(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """The lesser of a and b, or NaN if either is."""
        return self._apply(Mode.MIN, [a, b], node)

    def neg(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """-x."""
        return self._apply(Mode.NEG, [x], node)

    def abs(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The magnitude of x."""
        return self._apply(Mode.ABS, [x], node)

    def ceil(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """x rounded up."""
        return self._apply(Mode.CEIL, [x], node)

    def floor(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """x rounded down."""
        return self._apply(Mode.FLOOR, [x], node)

    def round(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The nearest whole number; on a tie, the even one."""
        return self._apply(Mode.ROUND, [x], node)

    def trunc(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """x rounded towards zero."""
        return self._apply(Mode.TRUNC, [x], node)

    def sign(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """-1, 0 or 1, or NaN if x is."""
        return self._apply(Mode.SIGN, [x], node)

    def reciprocal(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """1 / x."""
        return self._apply(Mode.RECIPROCAL, [x], node)

    def sqrt(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The square root."""
        return self._apply(Mode.SQRT, [x], node)

    def rsqrt(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """1 / sqrt(x)."""
        return self._apply(Mode.RSQRT, [x], node)

    def exp(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """e ** x."""
        return self._apply(Mode.EXP, [x], node)

    def exp2(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """2 ** x."""
        return self._apply(Mode.EXP2, [x], node)

    def log(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The natural logarithm."""
        return self._apply(Mode.LOG, [x], node)

    def log2(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The logarithm to base 2."""
        return self._apply(Mode.LOG2, [x], node)

    def log10(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The logarithm to base 10."""
        return self._apply(Mode.LOG10, [x], node)

    def sin(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The sine of x radians."""
        return self._apply(Mode.SIN, [x], node)

    def cos(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The cosine of x radians."""
        return self._apply(Mode.COS, [x], node)

    def tan(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The tangent of x radians."""
        return self._apply(Mode.TAN, [x], node)

    def asin(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The angle whose sine is x, in radians."""
        return self._apply(Mode.ASIN, [x], node)

    def acos(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The angle whose cosine is x, in radians."""
        return self._apply(Mode.ACOS, [x], node)

    def atan(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The angle whose tangent is x, in radians."""
        return self._apply(Mode.ATAN, [x], node)

    def atan2(self, y: Operand, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The angle of the point (x, y), from -pi to pi."""
        return self._apply(Mode.ATAN2, [y, x], node)

    def sinh(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The hyperbolic sine."""
        return self._apply(Mode.SINH, [x], node)

    def cosh(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The hyperbolic cosine."""
        return self._apply(Mode.COSH, [x], node)

    def asinh(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The inverse of `sinh`."""
        return self._apply(Mode.ASINH, [x], node)

    def acosh(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The inverse of `cosh` that is not negative."""
        return self._apply(Mode.ACOSH, [x], node)

    def atanh(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The inverse of `tanh`."""
        return self._apply(Mode.ATANH, [x], node)

    def erf(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The error function."""
        return self._apply(Mode.ERF, [x], node)

    def relu(
        self,
        x: Operand,
        *,
        lower_clip: float = 0.0,
        upper_clip: float = inf,
        negative_slope: float = 0.0,
        **node: Unpack[_Node],
    ) -> Tensor:
        """x clipped to its bounds, by default 0 and infinity, with a slope below the lower one."""
        return self._apply(Mode.RELU_FWD, [x], node, **_relu(lower_clip, upper_clip, negative_slope))

    def relu_backward(
        self,
        dy: Operand,
        x: Operand,
        *,
        lower_clip: float = 0.0,
        upper_clip: float = inf,
        negative_slope: float = 0.0,
        **node: Unpack[_Node],
    ) -> Tensor:
        """dy times the derivative of `relu` at x."""
        return self._apply(Mode.RELU_BWD, [dy, x], node, **_relu(lower_clip, upper_clip, negative_slope))

    def tanh(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """The hyperbolic tangent."""
        return self._apply(Mode.TANH_FWD, [x], node)

    def tanh_backward(self, dy: Operand, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """dy times the derivative of `tanh` at x."""
        return self._apply(Mode.TANH_BWD, [dy, x], node)

    def sigmoid(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """1 / (1 + exp(-x))."""
        return self._apply(Mode.SIGMOID_FWD, [x], node)

    def sigmoid_backward(self, dy: Operand, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """dy times the derivative of `sigmoid` at x."""
        return self._apply(Mode.SIGMOID_BWD, [dy, x], node)

    def elu(self, x: Operand, *, elu_alpha: float = 1.0, **node: Unpack[_Node]) -> Tensor:
        """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
        return self._apply(Mode.ELU_FWD, [x], node, elu_alpha=elu_alpha)

    def elu_backward(self, dy: Operand, x: Operand, *, elu_alpha: float = 1.0, **node: Unpack[_Node]) -> Tensor:
        """dy times the derivative of `elu` at x."""
        return self._apply(Mode.ELU_BWD, [dy, x], node, elu_alpha=elu_alpha)

    def gelu(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """x times the probability that a standard normal number is less."""
        return self._apply(Mode.GELU_FWD, [x], node)

    def gelu_backward(self, dy: Operand, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """dy times the derivative of `gelu` at x."""
        return self._apply(Mode.GELU_BWD, [dy, x], node)

    def gelu_approx_tanh(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """GELU as approximated with tanh."""
        return self._apply(Mode.GELU_APPROX_TANH_FWD, [x], node)

    def gelu_approx_tanh_backward(self, dy: Operand, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """dy times the derivative of `gelu_approx_tanh` at x."""
        return self._apply(Mode.GELU_APPROX_TANH_BWD, [dy, x], node)

    def softplus(self, x: Operand, *, softplus_beta: float = 1.0, **node: Unpack[_Node]) -> Tensor:
        """log(1 + exp(beta * x)) / beta."""
        return self._apply(Mode.SOFTPLUS_FWD, [x], node, softplus_beta=softplus_beta)

    def softplus_backward(
        self, dy: Operand, x: Operand, *, softplus_beta: float = 1.0, **node: Unpack[_Node]
    ) -> Tensor:
        """dy times the derivative of `softplus` at x."""
        return self._apply(Mode.SOFTPLUS_BWD, [dy, x], node, softplus_beta=softplus_beta)

    def swish(self, x: Operand, *, swish_beta: float = 1.0, **node: Unpack[_Node]) -> Tensor:
        """x * sigmoid(beta * x), which by default is SiLU."""
        return self._apply(Mode.SWISH_FWD, [x], node, swish_beta=swish_beta)

    def swish_backward(self, dy: Operand, x: Operand, *, swish_beta: float = 1.0, **node: Unpack[_Node]) -> Tensor:
        """dy times the derivative of `swish` at x."""
        return self._apply(Mode.SWISH_BWD, [dy, x], node, swish_beta=swish_beta)

    def cmp_eq(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether a == b."""
        return self._apply(Mode.CMP_EQ, [a, b], node)

    def cmp_neq(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether a != b."""
        return self._apply(Mode.CMP_NEQ, [a, b], node)

    def cmp_gt(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether a > b."""
        return self._apply(Mode.CMP_GT, [a, b], node)

    def cmp_ge(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether a >= b."""
        return self._apply(Mode.CMP_GE, [a, b], node)

    def cmp_lt(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether a < b."""
        return self._apply(Mode.CMP_LT, [a, b], node)

    def cmp_le(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether a <= b."""
        return self._apply(Mode.CMP_LE, [a, b], node)

    def logical_and(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether neither is zero."""
        return self._apply(Mode.LOGICAL_AND, [a, b], node)

    def logical_or(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether either is not zero."""
        return self._apply(Mode.LOGICAL_OR, [a, b], node)

    def logical_not(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """Whether x is zero."""
        return self._apply(Mode.LOGICAL_NOT, [x], node)

    def bitwise_and(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a & b."""
        return self._apply(Mode.BITWISE_AND, [a, b], node)

    def bitwise_or(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """The bits that are set in a or in b."""
        return self._apply(Mode.BITWISE_OR, [a, b], node)

    def bitwise_xor(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a ^ b."""
        return self._apply(Mode.BITWISE_XOR, [a, b], node)

    def bitwise_not(self, x: Operand, **node: Unpack[_Node]) -> Tensor:
        """~x."""
        return self._apply(Mode.BITWISE_NOT, [x], node)

    def shift_left(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a << b, in INT32 or INT64."""
        return self._apply(Mode.SHIFT_LEFT, [a, b], node)

    def shift_right(self, a: Operand, b: Operand, **node: Unpack[_Node]) -> Tensor:
        """a >> b, in INT32 or INT64, which keeps the sign of a."""
        return self._apply(Mode.SHIFT_RIGHT, [a, b], node)

    def binary_select(self, a: Operand, b: Operand, mask: Operand, **node: Unpack[_Node]) -> Tensor:
        """a where the mask is not zero, and b elsewhere."""
        return self._apply(Mode.BINARY_SELECT, [a, b, mask], node)

    def _apply(self, mode: Mode, operands: Sequence[Operand], node: _Node, **parameters: float) -> Tensor:
        if unknown := node.keys() - _Node.__optional_keys__:
            raise FrontendError(f"{mode.name} has no setting {min(unknown)!r}")
        return self.pointwise(*operands, Pointwise_attributes()._set(mode=mode, **node, **parameters))


def _relu(lower_clip: float, upper_clip: float, slope: float) -> dict[str, float]:
    return {"relu_lower_clip": lower_clip, "relu_upper_clip": upper_clip, "relu_lower_clip_slope": slope}

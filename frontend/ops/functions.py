"""The pointwise functions: one row each, in NumPy and in CUDA.

A CUDA expression names its inputs, then its parameters, {0}, {1} and so on. All have the arithmetic type T.
Helpers come from functions.cuh.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from frontend.enums import PointwiseMode_t as Mode
from frontend.ir.dtypes import Array, cast, from_library

GELU_SLOPE, GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715  # of its approximation with tanh


class Function(NamedTuple):
    arity: int
    numpy: Callable[..., Any]
    cuda: str
    parameters: tuple[str, ...] = ()  # fields of Pointwise_attributes
    integers: bool = False  # whether the function is defined on integers
    is_test: bool = False
    is_bitwise: bool = False  # whether the function is defined only on integers
    instructions: int | None = None  # the function's cost, where the cost models' default would be far off


def _exact(arity: int, numpy: Callable[..., Any], cuda: str, parameters: tuple[str, ...] = ()) -> Function:
    return Function(arity, numpy, cuda, parameters, integers=True)


def _test(arity: int, numpy: Callable[..., Any], cuda: str) -> Function:
    return Function(arity, numpy, cuda, integers=True, is_test=True)


def _bitwise(arity: int, numpy: Callable[..., Any], cuda: str) -> Function:
    return Function(arity, numpy, cuda, integers=True, is_bitwise=True, instructions=1)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Any:
    """For integers, a negative exponent divides as DIV does: the result is 0 unless the base is 1 or -1."""
    if base.dtype.kind == "f":
        # NumPy takes a square root for a broadcast exponent of 0.5, which differs from C's pow at -inf and -0.
        is_special = (exponent == 0.5) & ((base == -np.inf) | (base == 0))
        return np.power(np.where(is_special, np.abs(base), base), exponent)
    is_negative = exponent < 0
    return np.where(is_negative & (np.abs(base) != 1), 0, np.power(base, np.where(is_negative, exponent & 1, exponent)))


def _rounding(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Before NumPy 2.1, ceil, floor and trunc convert integers to floats; rint still does."""
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))  # cannot overflow
    return np.where(x >= 0, 1, small) / (1 + small)


def _normal_cdf(x: Array) -> Any:
    return 0.5 * (1 + _erf(x * math.sqrt(0.5)))


def _relu(x: Array, lower: Any, upper: Any, slope: Any) -> Any:
    return np.minimum(np.where(x < lower, lower + slope * (x - lower), x) if slope else np.maximum(x, lower), upper)


def _relu_backward(dy: Array, x: Array, lower: Any, upper: Any, slope: Any) -> Any:
    is_clipped = (x >= upper) & (upper != cast(np.array(np.inf), from_library(x.dtype)))
    return np.where(x <= lower, dy * slope if slope else 0, np.where(is_clipped, 0, dy))


def _gelu_backward(dy: Array, x: Array) -> Any:
    return dy * (_normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def _gelu_gate(x: Array) -> Any:
    """(1 + tanh(u)) / 2, written as sigmoid(2u)."""
    return _sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x * x * x))


def _gelu_tanh_backward(dy: Array, x: Array) -> Any:
    gate = _gelu_gate(x)
    return dy * (gate + x * gate * (1 - gate) * GELU_SLOPE * (1 + 3 * GELU_CUBIC * x * x))


def _swish_backward(dy: Array, x: Array, beta: Any) -> Any:
    gate = _sigmoid(beta * x)
    return dy * gate * (1 + beta * x * (1 - gate))


_RELU = ("relu_lower_clip", "relu_upper_clip", "relu_lower_clip_slope")
_ELU, _SOFTPLUS, _SWISH = ("elu_alpha",), ("softplus_beta",), ("swish_beta",)

FUNCTIONS = {
    Mode.IDENTITY: _exact(1, lambda x: x, "{0}"),
    Mode.ADD: _exact(2, np.add, "add({0}, {1})"),
    Mode.ADD_SQUARE: _exact(2, lambda a, b: a + b * b, "add({0}, multiply({1}, {1}))"),
    Mode.SUB: _exact(2, np.subtract, "add({0}, negate({1}))"),
    Mode.MUL: _exact(2, np.multiply, "multiply({0}, {1})"),
    Mode.DIV: _exact(2, _divide, "divide({0}, {1})"),
    Mode.MOD: _exact(2, np.fmod, "modulo({0}, {1})"),
    Mode.MAX: _exact(2, np.maximum, "maximum({0}, {1})"),
    Mode.MIN: _exact(2, np.minimum, "minimum({0}, {1})"),
    Mode.NEG: _exact(1, np.negative, "negate({0})"),
    Mode.ABS: _exact(1, np.abs, "magnitude({0})"),
    Mode.CEIL: _exact(1, _rounding(np.ceil), "round_up({0})"),
    Mode.FLOOR: _exact(1, _rounding(np.floor), "round_down({0})"),
    Mode.ROUND: _exact(1, _rounding(np.rint), "round_to_even({0})"),
    Mode.TRUNC: _exact(1, _rounding(np.trunc), "round_to_zero({0})"),
    Mode.SIGN: _exact(1, np.sign, "sign({0})"),
    Mode.FLOOR_DIV: Function(2, np.floor_divide, "floor_divide({0}, {1})", integers=True, instructions=20),
    Mode.REMAINDER: Function(2, np.remainder, "floor_modulo({0}, {1})", integers=True, instructions=20),
    Mode.BITWISE_AND: _bitwise(2, np.bitwise_and, "{0} & {1}"),
    Mode.BITWISE_OR: _bitwise(2, np.bitwise_or, "{0} | {1}"),
    Mode.BITWISE_XOR: _bitwise(2, np.bitwise_xor, "{0} ^ {1}"),
    Mode.BITWISE_NOT: _bitwise(1, np.bitwise_xor, "{0} ^ {1}"),  # its parameter has all of the type's bits set
    Mode.SHIFT_LEFT: _bitwise(2, np.left_shift, "shift_left({0}, {1})"),
    Mode.SHIFT_RIGHT: _bitwise(2, np.right_shift, "shift_right({0}, {1})"),
    Mode.BINARY_SELECT: _exact(3, lambda a, b, mask: np.where(mask != 0, a, b), "{2} != 0 ? {0} : {1}"),
    Mode.POW: Function(2, _power, "power({0}, {1})", integers=True, instructions=14),
    Mode.RECIPROCAL: Function(1, np.reciprocal, "1 / {0}"),
    Mode.SQRT: Function(1, np.sqrt, "sqrt({0})"),
    Mode.RSQRT: Function(1, lambda x: 1 / np.sqrt(x), "rsqrt({0})"),
    Mode.EXP: Function(1, np.exp, "exp({0})"),
    Mode.EXP2: Function(1, np.exp2, "exp2({0})"),
    Mode.LOG: Function(1, np.log, "log({0})"),
    Mode.LOG2: Function(1, np.log2, "log2({0})"),
    Mode.LOG10: Function(1, np.log10, "log10({0})"),
    Mode.SIN: Function(1, np.sin, "sin({0})"),
    Mode.COS: Function(1, np.cos, "cos({0})"),
    Mode.TAN: Function(1, np.tan, "tan({0})"),
    Mode.ASIN: Function(1, np.arcsin, "asin({0})"),
    Mode.ACOS: Function(1, np.arccos, "acos({0})"),
    Mode.ATAN: Function(1, np.arctan, "atan({0})"),
    Mode.ATAN2: Function(2, np.arctan2, "atan2({0}, {1})"),
    Mode.SINH: Function(1, np.sinh, "sinh({0})"),
    Mode.COSH: Function(1, np.cosh, "cosh({0})"),
    Mode.ASINH: Function(1, np.arcsinh, "asinh({0})"),
    Mode.ACOSH: Function(1, np.arccosh, "acosh({0})"),
    Mode.ATANH: Function(1, np.arctanh, "atanh({0})"),
    Mode.ERF: Function(1, _erf, "erf({0})"),
    Mode.RELU_FWD: _exact(1, _relu, "relu({0}, {1}, {2}, {3})", _RELU),
    Mode.RELU_BWD: _exact(2, _relu_backward, "relu_backward({0}, {1}, {2}, {3}, {4})", _RELU),
    Mode.TANH_FWD: Function(1, np.tanh, "tanh({0})"),
    Mode.TANH_BWD: Function(2, lambda dy, x: dy * (1 - np.tanh(x) ** 2), "{0} * (1 - tanh({1}) * tanh({1}))"),
    Mode.SIGMOID_FWD: Function(1, _sigmoid, "sigmoid({0})"),
    Mode.SIGMOID_BWD: Function(2, lambda dy, x: dy * _sigmoid(x) * _sigmoid(-x), "{0} * sigmoid({1}) * sigmoid(-{1})"),
    Mode.ELU_FWD: Function(
        1, lambda x, a: np.where(x > 0, x, a * np.expm1(x)), "{0} > 0 ? {0} : {1} * expm1({0})", _ELU
    ),
    Mode.ELU_BWD: Function(
        2, lambda dy, x, a: np.where(x > 0, dy, dy * a * np.exp(x)), "{1} > 0 ? {0} : {0} * {2} * exp({1})", _ELU
    ),
    Mode.GELU_FWD: Function(1, lambda x: x * _normal_cdf(x), "{0} * normal_cdf({0})"),
    Mode.GELU_BWD: Function(2, _gelu_backward, "gelu_backward({0}, {1})"),
    Mode.GELU_APPROX_TANH_FWD: Function(1, lambda x: x * _gelu_gate(x), "{0} * gelu_gate({0})"),
    Mode.GELU_APPROX_TANH_BWD: Function(2, _gelu_tanh_backward, "gelu_tanh_backward({0}, {1})"),
    Mode.SOFTPLUS_FWD: Function(1, lambda x, b: np.logaddexp(0, b * x) / b, "softplus({1} * {0}) / {1}", _SOFTPLUS),
    Mode.SOFTPLUS_BWD: Function(2, lambda dy, x, b: dy * _sigmoid(b * x), "{0} * sigmoid({2} * {1})", _SOFTPLUS),
    Mode.SWISH_FWD: Function(1, lambda x, b: x * _sigmoid(b * x), "{0} * sigmoid({1} * {0})", _SWISH),
    Mode.SWISH_BWD: Function(2, _swish_backward, "swish_backward({0}, {1}, {2})", _SWISH),
    Mode.CMP_EQ: _test(2, np.equal, "{0} == {1}"),
    Mode.CMP_NEQ: _test(2, np.not_equal, "{0} != {1}"),
    Mode.CMP_GT: _test(2, np.greater, "{0} > {1}"),
    Mode.CMP_GE: _test(2, np.greater_equal, "{0} >= {1}"),
    Mode.CMP_LT: _test(2, np.less, "{0} < {1}"),
    Mode.CMP_LE: _test(2, np.less_equal, "{0} <= {1}"),
    Mode.LOGICAL_AND: _test(2, np.logical_and, "{0} != 0 && {1} != 0"),
    Mode.LOGICAL_OR: _test(2, np.logical_or, "{0} != 0 || {1} != 0"),
    Mode.LOGICAL_NOT: _test(1, np.logical_not, "{0} == 0"),
}

# A faster exponential for softmax. Rounding x - max has already lost as much accuracy as this does.
QUICK_EXP = Function(1, np.exp, "quick_exp({0})", instructions=3)

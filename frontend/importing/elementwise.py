"""Arithmetic, comparisons, activations and casts."""

from functools import partial, reduce

import numpy as np

from frontend.declaration.attributes import broadcast_dims
from frontend.enums import DataType_t
from frontend.errors import FrontendError, GraphNotSupportedError

from .dtypes import BOOL, FLOAT64, INT64, DType, integer_range
from .model_tensor import ModelTensor
from .operators import OPERATORS, choice, operator
from .repeats import Repeats
from .spans import Spans

_UNARY = {name: name.lower() for name in "Abs Neg Sqrt Reciprocal Exp Log Erf Floor Ceil Sin Cos Tan".split()}
_UNARY |= {name: name.lower() for name in "Round Asin Acos Atan Sinh Cosh Asinh Acosh Atanh".split()}
_UNARY |= {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh", "Softplus": "softplus", "Not": "logical_not"}
_BINARY = {name: name.lower() for name in "Add Sub Mul Div".split()} | {"And": "logical_and", "Or": "logical_or"}
_BINARY |= {"Equal": "cmp_eq", "Xor": "cmp_neq", "Greater": "cmp_gt", "Less": "cmp_lt"}
_BINARY |= {"LessOrEqual": "cmp_le"}
_VARIADIC = {"Sum": "add", "Max": "max", "Min": "min"}


def _unary(method: str, x: ModelTensor) -> ModelTensor:
    return x.map(method)


def _binary(method: str, a: ModelTensor, b: ModelTensor) -> ModelTensor:
    if not a.is_floating and not method.startswith(("cmp_", "logical_")):
        _check_integer_operand(a, b)
        if method in ("div", "mod") and a.size:
            a.scope.require(b.map("cmp_neq", 0), "an integer is divided by zero")
    return a.map(method, b)


def _check_integer_operand(x: ModelTensor, other: ModelTensor) -> None:
    if other.is_floating:
        raise FrontendError(f"its operands are {x.dtype.name} and {other.dtype.name}; Cast one to the other's type")


def _variadic(method: str, *inputs: ModelTensor) -> ModelTensor:
    return reduce(partial(_binary, method), inputs)


for _function, _methods in ((_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC)):
    OPERATORS.update({name: partial(_function, method) for name, method in _methods.items()})


@operator("GreaterOrEqual")
def at_least(a: ModelTensor, b: ModelTensor) -> ModelTensor:
    if a.scope.notes(Spans).proves_at_least(a, b):  # as in exported masks, which then vary along the keys alone
        return a.scope.notes(Repeats).expanded(a.scope.constant(True), broadcast_dims(a.shape, b.shape))
    return a.map("cmp_ge", b)


@operator("Mean")
def mean(*inputs: ModelTensor) -> ModelTensor:
    return _variadic("add", *inputs) / len(inputs)


@operator("Pow")
def power(x: ModelTensor, exponent: ModelTensor | float) -> ModelTensor:
    exponent = x.lift(exponent)
    if not exponent.inputs and exponent.size == 1 and exponent.rank <= x.rank and exponent.known.item() == 2:
        return x * x
    if x.is_floating:
        # In float32, a large integer would lose its parity, and with it the result's sign.
        is_exact = exponent.is_floating or (not exponent.inputs and np.abs(exponent.known).max(initial=0) <= 2**24)
        return x.map("pow", exponent if is_exact else exponent.held_in(DataType_t.DOUBLE))
    if not exponent.is_floating:
        return x.map("pow", exponent)
    # A GPU's pow may be 2 ulp too low, which truncation would turn into 9 ** 0.5 == 2.
    fractional = (x.cast(FLOAT64).map("pow", exponent) * (1 + 2**-51)).cast(x.dtype)
    return exponent.map("floor").map("cmp_eq", exponent).select(x.map("pow", exponent.cast(INT64)), fractional)


@operator("Mod")
def modulo(a: ModelTensor, b: ModelTensor, *, fmod: int = 0) -> ModelTensor:
    rest = _binary("mod", a, b)
    is_across = (rest < 0).map("cmp_neq", b < 0).map("logical_and", rest)
    return rest if fmod else is_across.select(rest + b, rest)


@operator("Sign")
def sign(x: ModelTensor) -> ModelTensor:
    return (x > 0).select(x.lift(1), (x < 0).select(x.lift(-1), x)).cast(x.dtype)


@operator("IsNaN")
def is_nan(x: ModelTensor) -> ModelTensor:
    return x.map("cmp_neq", x)


@operator("IsInf")
def is_infinite(x: ModelTensor, *, detect_negative: int = 1, detect_positive: int = 1) -> ModelTensor:
    if not (detect_negative or detect_positive):
        return x.scope.filled(x.shape, False, BOOL)
    signed = x.map("abs") if detect_negative and detect_positive else x
    return signed.map("cmp_eq", np.inf if detect_positive else -np.inf)


@operator("Where")
def where(condition: ModelTensor, a: ModelTensor, b: ModelTensor) -> ModelTensor:
    if not a.is_floating:
        _check_integer_operand(a, b)
    return condition.select(a, b)


@operator("Clip")
def clip(x: ModelTensor, min: ModelTensor | float | None = None, max: ModelTensor | float | None = None) -> ModelTensor:
    x = x if min is None else _binary("max", x, _bound(x, min))
    return x if max is None else _binary("min", x, _bound(x, max))


def _bound(x: ModelTensor, bound: ModelTensor | float) -> ModelTensor:
    """A number such as 6.0 or inf bounds integers as an integer."""
    if x.is_floating or isinstance(bound, ModelTensor):
        return x.lift(bound)
    limits = integer_range(INT64)
    return x.lift(int(min(max(bound, limits[0]), limits[-1])))


@operator("Identity")
def identity(x: ModelTensor) -> ModelTensor:
    return x


@operator("Dropout")
def dropout(
    x: ModelTensor,
    ratio: ModelTensor | float = 0.5,
    training_mode: ModelTensor | None = None,
    *,
    seed: int = 0,
    outputs: int,
) -> list[ModelTensor]:
    if training_mode and training_mode.known.item() and x.lift(ratio).known.item():
        raise GraphNotSupportedError("training_mode is not supported")
    return [x, *([x.scope.filled(x.shape, True, BOOL)] if outputs > 1 else [])]


@operator("Cast")
def cast(x: ModelTensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> ModelTensor:
    """`to` is a NumPy type."""
    if not saturate and np.dtype(to).name.startswith("float8"):
        raise GraphNotSupportedError("saturate=0 is not supported")
    return x.cast(np.dtype(to))


@operator("CastLike")
def cast_like(x: ModelTensor, like: ModelTensor, *, saturate: int = 1, round_mode: str = "up") -> ModelTensor:
    return cast(x, to=like.dtype, saturate=saturate)


@operator("LeakyRelu")
def leaky_relu(x: ModelTensor, *, alpha: float = 0.01) -> ModelTensor:
    return x.map("relu", negative_slope=alpha)


@operator("PRelu")
def prelu(x: ModelTensor, slope: ModelTensor) -> ModelTensor:
    return (x < 0).select(x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: ModelTensor, *, alpha: float = 1.0) -> ModelTensor:
    return (x > alpha).select(x, 0)


@operator("Elu")
def elu(x: ModelTensor, *, alpha: float = 1.0) -> ModelTensor:
    return x.map("elu", elu_alpha=alpha)


@operator("Selu")
def selu(x: ModelTensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> ModelTensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: ModelTensor, *, alpha: float = 1.0) -> ModelTensor:
    return x.map("relu") + ((x / alpha).map("exp") * alpha - alpha).map("min", 0)


@operator("HardSigmoid")
def hard_sigmoid(x: ModelTensor, *, alpha: float = 0.2, beta: float = 0.5) -> ModelTensor:
    return clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: ModelTensor) -> ModelTensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish")
def swish(x: ModelTensor, *, alpha: float = 1.0) -> ModelTensor:
    return x.map("swish", swish_beta=alpha)


@operator("Mish")
def mish(x: ModelTensor) -> ModelTensor:
    return x * x.map("softplus").map("tanh")


@operator("Softsign")
def softsign(x: ModelTensor) -> ModelTensor:
    return x / (x.map("abs") + 1)


@operator("Gelu")
def gelu(x: ModelTensor, *, approximate: str = "none") -> ModelTensor:
    return x.map("gelu" if choice("approximate", approximate, ["none", "tanh"]) == "none" else "gelu_approx_tanh")

"""`pointwise`, and a short method for each of its modes. Any operand may be a Python number."""

from typing import Any, Protocol

from ..declaration import expect
from ..enums import DataType_t
from ..enums import PointwiseMode_t as Mode
from ..errors import FrontendError
from ..ops.functions import FUNCTIONS
from ..ops.pointwise import Pointwise_attributes
from ..tensor import Tensor_attributes as Tensor
from .core import Core

Operand = Tensor | float
_SHORT_NAMES = {
    "relu_lower_clip": "lower_clip",
    "relu_upper_clip": "upper_clip",
    "relu_lower_clip_slope": "negative_slope",
}


class _Method(Protocol):
    def __call__(
        self, *inputs: Operand, name: str = "", compute_data_type: DataType_t = DataType_t.NOT_SET, **parameters: float
    ) -> Tensor: ...


def _method(mode: Mode) -> _Method:
    fields = {_SHORT_NAMES.get(field, field): field for field in FUNCTIONS[mode].parameters}

    def method(self: "PointwiseMethods", *inputs: Operand, **settings: Any) -> Tensor:
        if unknown := settings.keys() - {"name", "compute_data_type", *fields}:
            raise FrontendError(f"{mode.name} has no setting {min(unknown)!r}; it takes {', '.join(['name', *fields])}")
        attributes = Pointwise_attributes(mode=mode, **{fields.get(key, key): v for key, v in settings.items()})
        return self.pointwise(*inputs, attributes)

    keywords = ", ".join([*fields, "name", "compute_data_type"])
    method.__doc__ = f"Applies {mode.name} to {FUNCTIONS[mode].arity} operand(s). Keywords: {keywords}."
    return method  # type: ignore[return-value]  # the protocol describes it once it is bound


class PointwiseMethods(Core):
    def pointwise(self, *arguments: Operand | Pointwise_attributes) -> Tensor:
        """Takes one to three operands, then the attributes."""
        given: list[Any] = list(arguments)
        attributes = given.pop() if given else None
        expect(attributes, Pointwise_attributes, "the last argument of pointwise")
        return self._node("pointwise", attributes, [*map(self._declared.operand, given)], "OUT_0")

    def gen_index(self, x: Tensor, axis: int, name: str = "") -> Tensor:
        """Each element's index along an axis."""
        return self.pointwise(x, Pointwise_attributes(mode=Mode.GEN_INDEX, axis=axis, name=name))

    identity = _method(Mode.IDENTITY)
    add = _method(Mode.ADD)
    add_square = _method(Mode.ADD_SQUARE)
    sub = _method(Mode.SUB)
    mul = _method(Mode.MUL)
    div = _method(Mode.DIV)
    mod = _method(Mode.MOD)
    pow = _method(Mode.POW)
    max = _method(Mode.MAX)
    min = _method(Mode.MIN)
    neg = _method(Mode.NEG)
    abs = _method(Mode.ABS)
    ceil = _method(Mode.CEIL)
    floor = _method(Mode.FLOOR)
    reciprocal = _method(Mode.RECIPROCAL)
    sqrt = _method(Mode.SQRT)
    rsqrt = _method(Mode.RSQRT)
    exp = _method(Mode.EXP)
    log = _method(Mode.LOG)
    sin = _method(Mode.SIN)
    cos = _method(Mode.COS)
    tan = _method(Mode.TAN)
    erf = _method(Mode.ERF)
    relu = _method(Mode.RELU_FWD)
    relu_backward = _method(Mode.RELU_BWD)
    tanh = _method(Mode.TANH_FWD)
    tanh_backward = _method(Mode.TANH_BWD)
    sigmoid = _method(Mode.SIGMOID_FWD)
    sigmoid_backward = _method(Mode.SIGMOID_BWD)
    elu = _method(Mode.ELU_FWD)
    elu_backward = _method(Mode.ELU_BWD)
    gelu = _method(Mode.GELU_FWD)
    gelu_backward = _method(Mode.GELU_BWD)
    gelu_approx_tanh = _method(Mode.GELU_APPROX_TANH_FWD)
    gelu_approx_tanh_backward = _method(Mode.GELU_APPROX_TANH_BWD)
    softplus = _method(Mode.SOFTPLUS_FWD)
    softplus_backward = _method(Mode.SOFTPLUS_BWD)
    swish = _method(Mode.SWISH_FWD)
    swish_backward = _method(Mode.SWISH_BWD)
    cmp_eq = _method(Mode.CMP_EQ)
    cmp_neq = _method(Mode.CMP_NEQ)
    cmp_gt = _method(Mode.CMP_GT)
    cmp_ge = _method(Mode.CMP_GE)
    cmp_lt = _method(Mode.CMP_LT)
    cmp_le = _method(Mode.CMP_LE)
    logical_and = _method(Mode.LOGICAL_AND)
    logical_or = _method(Mode.LOGICAL_OR)
    logical_not = _method(Mode.LOGICAL_NOT)
    binary_select = _method(Mode.BINARY_SELECT)

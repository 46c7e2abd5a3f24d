"""A pygraph's pointwise methods."""

from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any

from frontend.enums import PointwiseMode_t as Mode
from frontend.ops.functions import FUNCTIONS
from frontend.ops.pointwise import Pointwise_attributes

from .datatypes import DataType
from .declaring import Declaring, configured
from .enums import NodeType, data_type
from .nodes import operation
from .tensors import tensor, unwrapped

_SETTINGS = {
    "negative_slope": "relu_lower_clip_slope",
    "lower_clip": "relu_lower_clip",
    "upper_clip": "relu_upper_clip",
    "swish_beta": "swish_beta",
    "axis": "axis",
}
_TYPES: dict[str, Any] = dict.fromkeys(_SETTINGS, float) | {"axis": int, "compute_data_type": DataType, "name": str}
_CLIPS = "negative_slope lower_clip upper_clip"


class _method:
    """Becomes a pygraph method. `rest` names the optional arguments that precede compute_data_type and name."""

    def __init__(self, mode: Mode, operands: str = "input", rest: str = "") -> None:
        self._mode, self._required = mode, operands.split()
        self._optional = list(dict.fromkeys([*rest.split(), "compute_data_type", "name"]))

    def __set_name__(self, owner: type, name: str) -> None:
        def method(graph: Declaring, /, **given: Any) -> tensor:
            return self._declare(graph, **given)

        parameters = [
            Parameter(each, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=_TYPES.get(each, tensor))
            for names, default in ((["self", *self._required], Parameter.empty), (self._optional, None))
            for each in names
        ]
        method.__name__, vars(method)["__signature__"] = name, Signature(parameters)
        settings = [each for each in self._optional if each in _SETTINGS]
        later_order = " ".join([*self._required, *settings, "name", "compute_data_type"])
        setattr(owner, name, operation(NodeType.POINTWISE, "OUT_0", later_order)(method))

    if TYPE_CHECKING:

        def __call__(self, *arguments: Any, **keywords: Any) -> tensor: ...

    def _declare(self, graph: Declaring, name: str, compute_data_type: DataType = None, **given: Any) -> tensor:
        if self._mode in FUNCTIONS and FUNCTIONS[self._mode].is_test and compute_data_type is data_type.BOOLEAN:
            compute_data_type = None  # for a comparison, cuDNN takes BOOLEAN as the result's type
        settings = {setting: given.pop(each) for each, setting in _SETTINGS.items() if each in given}
        attributes = configured(Pointwise_attributes(mode=self._mode), compute_data_type, name, **settings)
        inputs = (unwrapped(given[each]) for each in self._required if each in given)
        return graph._wrapped(graph._graph.pointwise(*inputs, attributes))


class Pointwise(Declaring):
    sqrt = _method(Mode.SQRT)
    erf = _method(Mode.ERF)
    identity = _method(Mode.IDENTITY)
    exp = _method(Mode.EXP)
    log = _method(Mode.LOG)
    neg = _method(Mode.NEG)
    abs = _method(Mode.ABS)
    ceil = _method(Mode.CEIL)
    floor = _method(Mode.FLOOR)
    rsqrt = _method(Mode.RSQRT)
    reciprocal = _method(Mode.RECIPROCAL)
    sin = _method(Mode.SIN)
    cos = _method(Mode.COS)
    tan = _method(Mode.TAN)
    logical_not = _method(Mode.LOGICAL_NOT)
    tanh = _method(Mode.TANH_FWD)
    tanh_backward = _method(Mode.TANH_BWD, "loss input")
    sigmoid = _method(Mode.SIGMOID_FWD)
    sigmoid_backward = _method(Mode.SIGMOID_BWD, "loss input")
    elu = _method(Mode.ELU_FWD)
    elu_backward = _method(Mode.ELU_BWD, "loss input")
    gelu = _method(Mode.GELU_FWD)
    gelu_backward = _method(Mode.GELU_BWD, "loss input")
    softplus = _method(Mode.SOFTPLUS_FWD)
    softplus_backward = _method(Mode.SOFTPLUS_BWD, "loss input")
    gelu_approx_tanh = _method(Mode.GELU_APPROX_TANH_FWD)
    gelu_approx_tanh_backward = _method(Mode.GELU_APPROX_TANH_BWD, "loss input")
    add = _method(Mode.ADD, "a b")
    sub = _method(Mode.SUB, "a b")
    mul = _method(Mode.MUL, "a b")
    div = _method(Mode.DIV, "a b")
    add_square = _method(Mode.ADD_SQUARE, "a b")
    logical_and = _method(Mode.LOGICAL_AND, "a b")
    logical_or = _method(Mode.LOGICAL_OR, "a b")
    max = _method(Mode.MAX, "input0 input1")
    min = _method(Mode.MIN, "input0 input1")
    mod = _method(Mode.MOD, "input0 input1")
    pow = _method(Mode.POW, "input0 input1")
    cmp_eq = _method(Mode.CMP_EQ, "input comparison")
    cmp_neq = _method(Mode.CMP_NEQ, "input comparison")
    cmp_gt = _method(Mode.CMP_GT, "input comparison")
    cmp_ge = _method(Mode.CMP_GE, "input comparison")
    cmp_lt = _method(Mode.CMP_LT, "input comparison")
    cmp_le = _method(Mode.CMP_LE, "input comparison")
    bias = _method(Mode.ADD, "input bias")
    scale = _method(Mode.MUL, "input scale")
    gen_index = _method(Mode.GEN_INDEX, "input axis")
    binary_select = _method(Mode.BINARY_SELECT, "input0 input1 mask")
    relu = _method(Mode.RELU_FWD, "input", _CLIPS)
    relu_backward = _method(Mode.RELU_BWD, "loss input", _CLIPS)
    leaky_relu = _method(Mode.RELU_FWD, "input negative_slope")
    leaky_relu_backward = _method(Mode.RELU_BWD, "loss input negative_slope")
    swish = _method(Mode.SWISH_FWD, "input", "swish_beta")
    swish_backward = _method(Mode.SWISH_BWD, "loss input", "compute_data_type swish_beta")

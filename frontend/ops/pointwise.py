"""Elementwise operations. `functions.py` lists them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, isinf
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from frontend.declaration.attributes import Finite, Integer, NodeAttributes, broadcast_dims, checked_axis
from frontend.declaration.kinds import register
from frontend.declaration.number import Number
from frontend.enums import DataType_t, PointwiseMode_t
from frontend.errors import FrontendError, not_set
from frontend.ir import Node, Operation, Value, memory
from frontend.ir.dtypes import FLOATING, TYPES, Array, cast, from_library, promote
from frontend.ir.layout import Dims

from .functions import FUNCTIONS, Function


class Pointwise_attributes(NodeAttributes):
    """Inputs broadcast as in NumPy. A backward mode takes the gradient, then the forward input."""

    mode: PointwiseMode_t = PointwiseMode_t.NOT_SET
    axis: Integer | None = None
    relu_lower_clip: Annotated[Number, Field(lt=inf)] = 0.0
    relu_upper_clip: Annotated[Number, Field(gt=-inf)] = inf
    relu_lower_clip_slope: Finite = 0.0
    swish_beta: Finite = 1.0
    elu_alpha: Finite = 1.0
    softplus_beta: Finite = 1.0

    def set_mode(self, mode: PointwiseMode_t) -> Self:
        """Sets the function, which also decides how many operands there are."""
        return self._set(mode=mode)

    def set_axis(self, axis: int) -> Self:
        """Sets the axis along which GEN_INDEX counts."""
        return self._set(axis=axis)

    def set_relu_lower_clip(self, clip: float) -> Self:
        """Sets ReLU's lower bound. The default is 0."""
        return self._set(relu_lower_clip=clip)

    def set_relu_upper_clip(self, clip: float) -> Self:
        """Sets ReLU's upper bound. By default there is none."""
        return self._set(relu_upper_clip=clip)

    def set_relu_lower_clip_slope(self, slope: float) -> Self:
        """Sets ReLU's slope below its lower bound. The default is 0."""
        return self._set(relu_lower_clip_slope=slope)

    def set_swish_beta(self, beta: float) -> Self:
        """Sets beta in x * sigmoid(beta * x). The default is 1."""
        return self._set(swish_beta=beta)

    def set_elu_alpha(self, alpha: float) -> Self:
        """Sets alpha in alpha * (exp(x) - 1), which ELU is below 0. The default is 1."""
        return self._set(elu_alpha=alpha)

    def set_softplus_beta(self, beta: float) -> Self:
        """Sets beta in log(1 + exp(beta * x)) / beta. The default is 1."""
        return self._set(softplus_beta=beta)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.mode is PointwiseMode_t.NOT_SET:
            raise not_set("there is no mode; call set_mode")
        arity = 1 if self.mode is PointwiseMode_t.GEN_INDEX else FUNCTIONS[self.mode].arity
        if len(inputs) != arity:
            raise FrontendError(f"{self.mode.name} takes {arity} input(s), not {len(inputs)}")
        dims = broadcast_dims(*inputs)
        if self.mode is not PointwiseMode_t.GEN_INDEX:
            function = FUNCTIONS[self.mode]
            parameters = tuple(getattr(self, name) for name in function.parameters)
            return (Bitwise if function.is_bitwise else Pointwise)(dims, self.mode, parameters)
        if self.axis is None:
            raise not_set("GEN_INDEX has no axis; call set_axis")
        return Iota(dims, checked_axis(self.axis, dims))


@dataclass(frozen=True)
class Pointwise(Operation):
    mode: PointwiseMode_t
    parameters: tuple[float, ...] = ()

    is_elementwise = True

    @property
    def function(self) -> Function:
        return FUNCTIONS[self.mode]

    @property
    def label(self) -> str:
        return "copy" if self.mode is PointwiseMode_t.IDENTITY else self.mode.name.lower().removesuffix("_fwd")

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        if self.function.integers and all(isinf(p) or float(p).is_integer() for p in self.parameters):
            return requested or promote(inputs)
        if requested not in (None, *FLOATING):
            raise FrontendError(f"{self.mode.name} needs a floating compute type here, not {requested.name}")
        return requested or promote([*inputs, DataType_t.FLOAT])

    def fixed_type(self, output: int) -> DataType_t | None:
        return DataType_t.BOOLEAN if self.function.is_test else None

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        # A broadcast input says nothing about the axes that it lacks.
        return next((value.order for value in inputs if value.dims == self.dims), None)

    def typed_parameters(self, arithmetic: DataType_t) -> Array:
        return np.array([cast(np.array(parameter), arithmetic) for parameter in self.parameters])

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return super().operands([memory.compact(array) for array in inputs], arithmetic)

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [self.function.numpy(*inputs, *self.typed_parameters(from_library(inputs[0].dtype)))]


@dataclass(frozen=True)
class Bitwise(Pointwise):
    """A function of bits. Its result has the compute type, and a graph's floating types do not apply to it."""

    dtype: DataType_t | None = None

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        if (own := promote(inputs)) in FLOATING:
            types = " and ".join(dtype.name for dtype in inputs)
            raise FrontendError(f"{self.mode.name} takes integers or BOOLEAN, not {types}")
        is_shift = self.mode in (PointwiseMode_t.SHIFT_LEFT, PointwiseMode_t.SHIFT_RIGHT)
        if requested and requested not in FLOATING and (is_shift or own is not DataType_t.BOOLEAN):
            own = requested
        return TYPES[own].arithmetic if is_shift else own

    def computed_in(self, compute: DataType_t) -> Operation:
        # Narrow types are widened for arithmetic, so NOT needs a mask of the narrow type's bits.
        all_bits = {DataType_t.BOOLEAN: 1, DataType_t.UINT8: 255}.get(compute, -1)
        return replace(self, dtype=compute, parameters=(all_bits,) if self.mode is PointwiseMode_t.BITWISE_NOT else ())

    def fixed_type(self, output: int) -> DataType_t | None:
        return self.dtype


@dataclass(frozen=True)
class Iota(Operation):
    """Each element's index along an axis. It reads only its input's shape: a constant, unless a size is named."""

    axis: int

    label = "gen_index"
    is_elementwise = True

    def fixed_type(self, output: int) -> DataType_t | None:
        return DataType_t.INT32

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return inputs[0].order if inputs else None

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [np.arange(self.dims[self.axis]).reshape(-1, *(1,) * (len(self.dims) - self.axis - 1))]


def copy_node(cause: Node, source: Value, target: Value) -> Node:
    op = Pointwise(target.dims, PointwiseMode_t.IDENTITY)
    return Node(cause.name, op, (source,), (target,), source.dtype, origin=cause.origin)


def mode_of(node: Node) -> PointwiseMode_t | None:
    return node.op.mode if isinstance(node.op, Pointwise) else None


def keeps_bits(node: Node) -> bool:
    """Whether a node is a copy that must skip its arithmetic type, as rounding from that would saturate infinities."""
    is_copy = mode_of(node) is PointwiseMode_t.IDENTITY
    return is_copy and node.inputs[0].dtype is node.outputs[0].dtype is node.compute is DataType_t.FP8_E5M2


register("pointwise", Pointwise_attributes, None, "OUT_0")

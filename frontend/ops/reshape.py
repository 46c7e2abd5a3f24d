"""Reshape."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

from ..attributes import NodeAttributes, Offsets, Sizes
from ..dtypes import Array
from ..enums import DataType_t
from ..errors import bad_shape, not_set
from ..ir import Operation, Value
from ..layout import Dims


class Reshape_attributes(NodeAttributes):
    """Elements keep their row-major order, whatever the strides on either side."""

    dim: Sizes | None = None
    stride: Offsets | None = None

    def set_dim(self, dim: Sequence[int]) -> Self:
        return self._set(dim=dim)

    def set_stride(self, stride: Sequence[int]) -> Self:
        return self._set(stride=stride)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        (x,), dims = inputs, self.dim or output
        if dims is None:
            raise not_set("there are no new dimensions; call set_dim on the attributes or on the output")
        if prod(dims) != prod(x):
            raise bad_shape(f"the input {x} has {prod(x)} elements but the output {dims} has {prod(dims)}")
        return Reshape(dims)


@dataclass(frozen=True)
class Reshape(Operation):
    label = "reshape"
    is_view = True

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [inputs[0].reshape(self.dims)]

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return inputs[0]

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

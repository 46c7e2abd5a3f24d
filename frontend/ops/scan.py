"""Cumulative sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from frontend.declaration.attributes import Flag, Integer, NodeAttributes, checked_axis
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.ir import Operation
from frontend.ir.dtypes import TYPES, Array, promote
from frontend.ir.layout import Dims


class Cumsum_attributes(NodeAttributes):
    """The axis defaults to the last."""

    axis: Integer = -1
    reverse: Flag = False
    exclusive: Flag = False

    def set_axis(self, axis: int) -> Self:
        """Sets the axis to sum along."""
        return self._set(axis=axis)

    def set_reverse(self, reverse: bool) -> Self:
        """Sums from the last element to the first."""
        return self._set(reverse=reverse)

    def set_exclusive(self, exclusive: bool) -> Self:
        """Leaves each element out of its own sum, so that the first sum is 0."""
        return self._set(exclusive=exclusive)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return Scan(inputs[0], checked_axis(self.axis, inputs[0]), self.reverse, self.exclusive)


@dataclass(frozen=True)
class Scan(Operation):
    """The prefix sums along an axis."""

    axis: int
    is_reverse: bool = False
    is_exclusive: bool = False

    label = "cumsum"

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return requested or TYPES[promote(inputs)].arithmetic

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        step = -1 if self.is_reverse else 1
        x = np.moveaxis(inputs[0], self.axis, 0)[::step]
        if self.is_exclusive:
            x = np.concatenate([np.zeros_like(x[:1]), x[:-1]])
        # NumPy adds one element at a time, so long sums of floats need a wider type.
        sums = np.cumsum(x, 0, np.float64 if x.dtype.kind == "f" else x.dtype).astype(x.dtype)
        return [np.moveaxis(sums[::step], 0, self.axis)]


@gradient_of("cumsum")
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    yield node.inputs[0], node.add("cumsum", dy, reverse=not node.attributes.reverse)


register("cumsum", Cumsum_attributes, [1], "Y")

"""The gathers; and the gradient of `gather`, which sorts the indices so that each row is summed in one fixed order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Self

import numpy as np

from frontend.declaration.attributes import MAX_RANK, Axes, Integer, NodeAttributes, checked_axis
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import bad_shape, not_set
from frontend.ir import Node, Operation, Typing, Value
from frontend.ir.dtypes import Array, cast
from frontend.ir.layout import Dims

from .composite import Composite, Term
from .lookup import Lookup
from .selection import Selection, check_indices
from .sort import sorted_along


class Gather_attributes(NodeAttributes):
    """The axis defaults to 0. A negative index counts from the end, and one out of range gives zeros."""

    axis: Integer = 0

    def set_axis(self, axis: int) -> Self:
        """Sets the axis of the data that the indices select along."""
        return self._set(axis=axis)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return replace(Composite.of("gather", self._gather, inputs), rules=Typing(repeats=1), like=None)

    def _by_elements(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        selection = Selection.by_elements(inputs[0], inputs[1], self.axis)
        return Select(selection.dims, selection, "gather_elements")

    def _backward(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if output is None:
            raise not_set("the shape of the gathered tensor is unknown; call set_dim on the result")
        op = Composite.of("gather_backward", partial(self._gradient, output), inputs)
        return replace(op, is_floating=False, like=None)

    def _lookup(self, data: Dims, indices: Term) -> Lookup:
        check_indices([indices.value])
        axis = checked_axis(self.axis, data)
        return Lookup((*data[:axis], *indices.dims, *data[axis + 1 :]), (axis,))

    def _gather(self, data: Term, indices: Term) -> list[Term]:
        return data.apply(self._lookup(data.dims, indices), indices)

    def _gradient(self, dims: Dims, dy: Term, indices: Term) -> list[Term]:
        forward = self._lookup(dims, indices)
        (axis,) = forward.axes
        if dy.dims != forward.dims:
            raise bad_shape(f"the gradient is {dy.dims}, but gathering {indices.dims} of {dims} gives {forward.dims}")
        rows = from_the_start(indices, dims[axis]).reshaped((prod(indices.dims),))
        return dy.apply(SumByRow(dims, axis), *sorted_along(rows, 0))


class Index_attributes(NodeAttributes):
    """The axes default to the leading ones. A negative index counts from the end, and one out of range gives zeros."""

    axes: Axes | None = None

    def set_axes(self, axes: Sequence[int]) -> Self:
        """Sets the axis of the data that each index tensor selects along, in increasing order."""
        return self._set(axes=axes)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        selection = Selection.by_axes(inputs[0], inputs[1:], self.axes)
        return Select(selection.dims, selection, "index")


@dataclass(frozen=True)
class Select(Operation):
    """Takes the data and the index tensors, and gives the selected elements."""

    selection: Selection
    name: str

    @property
    def label(self) -> str:
        return self.name

    @property
    def typing(self) -> Typing:
        return Typing(repeats=1)

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return inputs[0]

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def check(self, node: Node) -> None:
        check_indices(node.inputs[1:])

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return inputs

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        data, *indices = inputs
        positions, is_inside = self.selection.coordinates(data.shape, indices)
        return [np.where(is_inside, data[positions], np.zeros((), data.dtype))]


@dataclass(frozen=True)
class SumByRow(Operation):
    """A segmented sum. It takes a gradient, sorted row indices, and the gradient's position for each of those."""

    axis: int

    label = "sum_by_row"

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return cast(inputs[0], arithmetic), *inputs[1:]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        dy, rows, positions = inputs
        is_inside = (rows >= 0) & (rows < self.dims[self.axis])
        dy = dy.reshape(*self.dims[: self.axis], len(rows), *self.dims[self.axis + 1 :])
        dx = np.zeros(self.dims, dy.dtype)
        np.add.at(np.moveaxis(dx, self.axis, 0), rows[is_inside], np.moveaxis(dy, self.axis, 0)[positions[is_inside]])
        return [dx]


def from_the_start(indices: Term, size: int) -> Term:
    """Indices that count from the start of an axis, as INT64. Those out of range become -1 or `size`."""
    clamped = indices.computed_in(DataType_t.INT64).map(Mode.MAX, -size - 1).map(Mode.MIN, size)
    return (clamped + size).where(clamped.map(Mode.CMP_LT, 0), clamped)


@gradient_of("gather")
def _gather_gradient(node: Backward, dy: Tensor) -> Gradients:
    data, indices = node.inputs
    yield data, node.add("gather_backward", dy, indices).set_dim(data.shape)


@gradient_of("gather_backward")
def _second_gradient(node: Backward, ddx: Tensor) -> Gradients:
    dy, indices = node.inputs
    yield dy, node.add("gather", ddx, indices)


@gradient_of("gather_elements", "index")
def _selection_gradient(node: Backward, dy: Tensor) -> Gradients:
    data, *indices = node.inputs
    scatter = "index_put" if node.declared.kind == "index" else "scatter_elements"
    yield data, node.add(scatter, node.zeros_like(data), *indices, dy, accumulate=True)


register("gather", Gather_attributes, [2], "Y")
register("gather_elements", Gather_attributes, [2], "Y", "_by_elements")
register("gather_backward", Gather_attributes, [2], "DX", "_backward")
register("index", Index_attributes, range(2, MAX_RANK + 2), "Y")

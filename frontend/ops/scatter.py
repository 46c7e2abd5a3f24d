"""Scatters. Updates to one element are applied in their row-major order, so the result is deterministic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np

from frontend.declaration.attributes import MAX_RANK, Axes, Flag, Integer, NodeAttributes, broadcast_dims
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import bad_shape
from frontend.ir import Operation, Typing
from frontend.ir.dtypes import Array, cast
from frontend.ir.layout import Dims

from .composite import Composite, Term
from .gather import from_the_start
from .selection import Selection, check_indices
from .sort import sorted_along

MAX_UNSORTED = 16  # up to this many indices, a kernel finds repeats by comparing every pair
_GATHERS = {"scatter": "gather", "scatter_elements": "gather_elements", "index_put": "index"}


class Scatter_attributes(NodeAttributes):
    """The axis defaults to 0. A negative index counts from the end, and one out of range writes nothing."""

    axis: Integer = 0
    accumulate: Flag = False

    def set_axis(self, axis: int) -> Self:
        """Sets the axis of the data that the indices select along."""
        return self._set(axis=axis)

    def set_accumulate(self, accumulate: bool) -> Self:
        """Adds the updates to the data. By default they replace it, and the last wins where an index repeats."""
        return self._set(accumulate=accumulate)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return _scatter("scatter", Selection.by_axes(inputs[0], inputs[1:2], [self.axis]), self.accumulate, inputs)

    def _by_elements(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        selection = Selection.by_elements(inputs[0], inputs[1], self.axis)
        return _scatter("scatter_elements", selection, self.accumulate, inputs)


class Index_put_attributes(NodeAttributes):
    """The axes default to the leading ones. An index out of range writes nothing."""

    axes: Axes | None = None
    accumulate: Flag = False

    def set_axes(self, axes: Sequence[int]) -> Self:
        """Sets the axis of the data that each index tensor selects along, in increasing order."""
        return self._set(axes=axes)

    def set_accumulate(self, accumulate: bool) -> Self:
        """Adds the updates to the data. By default they replace it, and the last wins where an index repeats."""
        return self._set(accumulate=accumulate)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return _scatter("index_put", Selection.by_axes(inputs[0], inputs[1:-1], self.axes), self.accumulate, inputs)


@dataclass(frozen=True)
class Scatter(Operation):
    """Takes the data, the updates and the index tensors; then, if `is_sorted`, the slots in order of their targets.

    A slot is a row-major position along the selection's slot axes. The order only helps kernels to find repeats.
    """

    selection: Selection
    accumulates: bool
    is_sorted: bool

    label = "scatter"
    takes_epilogue = False

    @property
    def typing(self) -> Typing:
        return Typing(repeats=1)

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return [cast(inputs[0], arithmetic), cast(inputs[1], arithmetic), *inputs[2 : len(inputs) - self.is_sorted]]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        data, updates, *indices = inputs
        positions, is_inside = self.selection.coordinates(self.dims, indices)
        targets, updates, is_inside = np.broadcast_arrays(
            np.ravel_multi_index(positions, self.dims), updates, is_inside
        )
        targets, updates, result = targets[is_inside], updates[is_inside], data.flatten()
        if self.accumulates:
            np.add.at(result, targets, updates)
        else:  # NumPy does not promise which of several assignments to one element wins.
            distinct, last = np.unique(targets[::-1], return_index=True)
            result[distinct] = updates[::-1][last]
        return [result.reshape(self.dims)]


def scattered(data: Term, selection: Selection, indices: Sequence[Term], updates: Term, accumulates: bool) -> Term:
    check_indices(term.value for term in indices)
    if 0 in selection.dims:
        return data
    is_sorted = prod(selection.dims[axis] for axis in selection.slot_axes) > MAX_UNSORTED
    order = [_sorted_slots(selection, data.dims, indices)] if is_sorted else []
    return data.apply(Scatter(data.dims, selection, accumulates, is_sorted), updates, *indices, *order)[0]


def _scatter(name: str, selection: Selection, accumulates: bool, inputs: Sequence[Dims]) -> Operation:
    if broadcast_dims(inputs[-1], selection.dims) != selection.dims:
        raise bad_shape(f"the updates {inputs[-1]} do not broadcast to the selected elements, {selection.dims}")

    def formula(data: Term, *others: Term) -> list[Term]:
        return [scattered(data, selection, others[:-1], others[-1], accumulates)]

    return replace(Composite.of(name, formula, inputs), rules=Typing(repeats=1))


def _sorted_slots(selection: Selection, data: Dims, indices: Sequence[Term]) -> Term:
    """The slots, sorted so that those with one target are adjacent, in the shape that the indices broadcast to."""
    sizes = [data[axis] for axis in selection.indexed_axes]
    targets, *others = map(from_the_start, indices, sizes)
    for positions, size in zip(others, sizes[1:], strict=True):
        # A position out of range must not carry over into a valid target.
        is_inside = positions.map(Mode.CMP_GE, 0).map(Mode.LOGICAL_AND, positions.map(Mode.CMP_LT, size))
        targets = (targets * size + positions).where(is_inside, -1)
    dims = targets.dims
    first = selection.slot_axes[0] - (selection.end - len(dims))
    end = first + len(selection.slot_axes)
    _, order = sorted_along(targets.reshaped((*dims[:first], prod(dims[first:end]), *dims[end:])), first)
    return order.reshaped(dims)


@gradient_of(*_GATHERS)
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    """As in PyTorch, an update that a later one replaced gets a gradient too."""
    (data, *indices, updates), kind = node.inputs, node.declared.kind
    yield data, dy if node.attributes.accumulate else node.add(kind, dy, *indices, 0.0)
    yield updates, node.add(_GATHERS[kind], dy, *indices)


register("scatter", Scatter_attributes, [3], "Y")
register("scatter_elements", Scatter_attributes, [3], "Y", "_by_elements")
register("index_put", Index_put_attributes, range(3, MAX_RANK + 3), "Y")

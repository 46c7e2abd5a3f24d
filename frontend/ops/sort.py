"""Sort, top-k, argmax and argmin. In all of them the first of equal elements comes first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from frontend.declaration.attributes import Flag, Integer, NodeAttributes, NonNegative, OrNamed, checked_axis
from frontend.declaration.backward import Backward, Gradients, gradient_of, zero_gradient
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import bad_shape, not_set
from frontend.ir import Operation, Typing
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims, resized

from .composite import Composite, Term
from .monoid import Monoid
from .pointwise import Iota

MAX_LENGTH = 2**31 - 1  # the longest axis, as indices are computed in INT32


class Sort_attributes(NodeAttributes):
    """The axis defaults to the last, and the order to ascending. NaN is greater than every number."""

    axis: Integer = -1
    descending: Flag = False

    def set_axis(self, axis: int) -> Self:
        """Sets the axis to sort along."""
        return self._set(axis=axis)

    def set_descending(self, descending: bool) -> Self:
        """Puts the greatest element first. Equal elements still keep their order."""
        return self._set(descending=descending)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return Sort(inputs[0], ranked_axis(self.axis, inputs[0]), self.descending)


class Topk_attributes(NodeAttributes):
    """The axis defaults to the last. NaN is greater than every number."""

    k: OrNamed[NonNegative] | None = None
    axis: Integer = -1
    largest: Flag = True

    def set_k(self, k: int) -> Self:
        """Sets how many elements to keep."""
        return self._set(k=k)

    def set_axis(self, axis: int) -> Self:
        """Sets the axis to select along."""
        return self._set(axis=axis)

    def set_largest(self, largest: bool) -> Self:
        """With False, keeps the smallest elements, in ascending order."""
        return self._set(largest=largest)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        (x,), axis = inputs, ranked_axis(self.axis, inputs[0])
        if self.k is None:
            raise not_set("there is no k; call set_k")
        if self.k > x[axis]:
            raise bad_shape(f"k is {self.k}, but axis {axis} of {x} has only {x[axis]} elements")
        return Sort(resized(x, axis, self.k), axis, self.largest)


class Argmax_attributes(NodeAttributes):
    """The axis defaults to the last. Also named `Argmin_attributes`."""

    axis: Integer = -1

    def set_axis(self, axis: int) -> Self:
        """Sets the axis to search along, which stays with size 1."""
        return self._set(axis=axis)

    def _argmax(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return self._search("argmax", Monoid.MAX, inputs[0])

    def _argmin(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return self._search("argmin", Monoid.MIN, inputs[0])

    def _search(self, name: str, monoid: Monoid, dims: Dims) -> Operation:
        axis = ranked_axis(self.axis, dims)
        if dims[axis] == 0:
            raise bad_shape(f"axis {axis} of {dims} is empty, so it has no {name}")

        def formula(x: Term) -> list[Term]:
            return [index_of(monoid, x, axis)]

        return replace(Composite.of(name, formula, [dims]), rules=Typing(repeats=1), primitive=Iota(dims, axis))


@dataclass(frozen=True)
class Sort(Operation):
    """The first `dims[axis]` elements of a stable sort, and their indices."""

    axis: int
    is_descending: bool = False

    label = "sort"

    @property
    def typing(self) -> Typing:
        return Typing(repeats=1)

    @property
    def output_count(self) -> int:
        return 2

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return inputs[0]

    def fixed_type(self, output: int) -> DataType_t | None:
        return DataType_t.INT32 if output else None

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        (x,), axis = inputs, self.axis
        if self.is_descending:  # Flipping before and after keeps equal elements in order.
            order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
        else:
            order = np.argsort(x, axis, kind="stable")
        order = order.take(np.arange(self.dims[axis]), axis)
        return [np.take_along_axis(x, order, axis), order]


def index_of(monoid: Monoid, x: Term, axis: int, indices: Term | None = None) -> Term:
    """The least index at which x has its MAX or MIN, or a NaN. The indices default to the positions along the axis."""
    # A row with a NaN reduces to NaN, which equals nothing, so only its NaNs match.
    matches = x.map(Mode.CMP_EQ, x.reduce(monoid, [axis])).map(Mode.LOGICAL_OR, x.map(Mode.CMP_NEQ, x))
    indices = indices or x.computed_in(DataType_t.INT32).counting(resized((1,) * len(x.dims), axis, x.dims[axis]))
    return indices.computed_in(DataType_t.INT32).where(matches, MAX_LENGTH).reduce(Monoid.MIN, [axis])


def sorted_along(x: Term, axis: int) -> list[Term]:
    """The values in ascending order, and their indices."""
    return x.apply(Sort(x.dims, ranked_axis(axis, x.dims)), outputs=2)


def ranked_axis(axis: int, dims: Dims) -> int:
    axis = checked_axis(axis, dims)
    if dims[axis] > MAX_LENGTH:
        raise bad_shape(f"it would rank {dims[axis]:,} elements along one axis, but the limit is {MAX_LENGTH:,}")
    return axis


@gradient_of("sort", "topk")
def _gradient(node: Backward, dy: Tensor | None, _: Tensor | None) -> Gradients:
    (x,) = node.inputs
    if dy is not None:
        yield x, node.add("scatter_elements", node.zeros_like(x), node.outputs[1], dy)


register("sort", Sort_attributes, [1], "Y Index")
register("topk", Topk_attributes, [1], "Y Index")
register("argmax", Argmax_attributes, [1], "Index", "_argmax")
register("argmin", Argmax_attributes, [1], "Index", "_argmin")
zero_gradient("argmax", "argmin")

"""Reshape, slice, transpose and concatenate. They only place elements, so they seldom need a kernel."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from operator import mul
from types import EllipsisType
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field

from frontend.declaration.attributes import (
    MAX_RANK,
    Axes,
    Integer,
    NodeAttributes,
    Offsets,
    OrNamed,
    Positive,
    Sizes,
    checked_axis,
)
from frontend.declaration.backward import Backward, Gradients, Part, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import bad_shape, not_set
from frontend.ir import Operation, Typing, Value, layout
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_fixed, is_multiple, maximum, minimum, sizes_in


class Reshape_attributes(NodeAttributes):
    """Elements keep their row-major order, whatever the strides on either side."""

    dim: (
        Annotated[tuple[OrNamed[Annotated[Integer, Field(ge=-1)]], ...], Field(min_length=1, max_length=MAX_RANK)]
        | None
    ) = None
    stride: Offsets | None = None
    axes: Annotated[tuple[Integer | None, ...], Field(min_length=1, max_length=MAX_RANK)] | None = None

    def set_dim(self, dim: Sequence[int]) -> Self:
        """Sets the result's dimensions, which must hold as many elements as the input's. One may be -1."""
        return self._set(dim=dim)

    def set_stride(self, stride: Sequence[int]) -> Self:
        """Sets the result's strides, in elements."""
        return self._set(stride=stride)

    def set_axes(self, axes: Sequence[int | None]) -> Self:
        """In place of `set_dim`, only drops and adds axes of size 1: lists those that stay, with None for a new one."""
        return self._set(axes=axes)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.axes and not self.dim:
            return Reshape(_squeezed(inputs[0], self.axes))
        (x,), dims = inputs, self.dim or output
        if dims is None:
            raise not_set("there are no new dimensions; call set_dim on the attributes or on the output")
        if -1 in dims:
            known = -prod(dims)
            if dims.count(-1) > 1 or known == 0 or not is_multiple(prod(x), known):
                raise bad_shape(f"no one size in place of -1 gives {dims} the {prod(x)} elements of the input {x}")
            dims = layout.resized(dims, dims.index(-1), prod(x) // known)
        if prod(dims) != prod(x):
            raise bad_shape(f"the input {x} has {prod(x)} elements but the output {dims} has {prod(dims)}")
        return Reshape(dims)


def _squeezed(x: Dims, axes: Sequence[int | None]) -> Dims:
    kept = [checked_axis(axis, x) for axis in axes if axis is not None]
    if kept != sorted(set(kept)):
        raise bad_shape(f"the axes {axes} must be in increasing order; use transpose to reorder them")
    for axis, size in enumerate(x):
        if axis not in kept and not 1 <= size <= 1:  # unlike ==, this also settles a named size
            raise bad_shape(f"axis {axis} of {x} cannot be dropped, as its size is not 1; is an index out of range?")
    return tuple(1 if axis is None else x[axis] for axis in axes)


def _as_triple(given: object) -> object:
    if isinstance(given, slice):
        return given.start, given.stop, given.step
    return "..." if given is ... else (*given, None) if isinstance(given, tuple | list) and len(given) == 2 else given


_Bounds = Annotated[
    tuple[OrNamed[Integer] | None, OrNamed[Integer] | None, Positive | None] | Literal["..."],
    BeforeValidator(_as_triple),
]


class Slice_attributes(NodeAttributes):
    """Bounds follow Python's rules. Axes past the last slice are taken whole."""

    slices: tuple[_Bounds, ...] = ()
    strides: Sizes | None = None

    def set_slices(self, slices: Sequence[slice | tuple[int, int] | EllipsisType]) -> Self:
        """Takes a slice or a pair (start, stop) for each axis, and one `...` for any axes between them."""
        return self._set(slices=slices)

    def set_strides(self, strides: Sequence[int]) -> Self:
        """Sets the step along each axis, where its slice gives none."""
        return self._set(strides=strides)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        (x,), given = inputs, [bounds for bounds in self.slices if bounds != "..."]
        steps = self.strides or (1,) * len(x)
        if len(given) > len(x) or len(steps) != len(x) or len(self.slices) > len(given) + 1:
            raise bad_shape(f"the slices {self.slices} and steps {steps} do not fit the {len(x)} axes of {x}")
        gap = (*self.slices, "...").index("...")
        given[gap:gap] = [(None, None, None)] * (len(x) - len(given))
        kept = [kept_by_slice(dim, b[0], b[1], b[2] or step) for dim, b, step in zip(x, given, steps, strict=True)]
        return Slice(*zip(*kept, strict=True))


def kept_by_slice(dim: int, start: int | None, stop: int | None, step: int) -> tuple[int, int, int]:
    """The count, start and step of the elements that Python's slice keeps of `dim`. The step must be positive."""

    def clamped(bound: int) -> int:
        return most(bound + dim, 0) if bound < 0 else least(bound, dim)

    # While planning, a guard settles which is greater, so that the result equals other expressions of the same size.
    least, most = (min, max) if any(size.trace for size in sizes_in((dim, start, stop))) else (minimum, maximum)
    first, end = clamped(start or 0), dim if stop is None else clamped(stop)
    return most(0, layout.ceil_div(end - first, step)), first, step


class Transpose_attributes(NodeAttributes):
    """Reorders the axes."""

    permutation: Axes | None = None

    def set_permutation(self, permutation: Sequence[int]) -> Self:
        """Axis i of the result is axis permutation[i] of the input."""
        return self._set(permutation=permutation)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.permutation is None:
            raise not_set("there is no permutation; call set_permutation")
        (x,), axes = inputs, tuple(checked_axis(axis, inputs[0]) for axis in self.permutation)
        if sorted(axes) != list(range(len(x))):
            raise bad_shape(f"the permutation {self.permutation} must name each of the {len(x)} axes of {x} once")
        return Transpose(tuple(x[axis] for axis in axes), axes)


class Concatenate_attributes(NodeAttributes):
    """The inputs may differ in size only along the axis."""

    axis: Integer | None = None

    def set_axis(self, axis: int) -> Self:
        """Sets the axis along which the inputs are joined. A negative one counts from the last."""
        return self._set(axis=axis)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.axis is None:
            raise not_set("there is no axis; call set_axis")
        first, axis = inputs[0], checked_axis(self.axis, inputs[0])
        for dims in inputs:
            if len(dims) != len(first) or layout.resized(dims, axis, first[axis]) != first:
                raise bad_shape(f"{first} and {dims} may differ only along axis {axis}")
        sizes = tuple(dims[axis] for dims in inputs)
        return Concatenate(layout.resized(first, axis, sum(sizes)), axis, sizes)


@dataclass(frozen=True)
class Placement(Operation):
    """An operation that only places elements, so that its result can share memory with its inputs."""

    @property
    def typing(self) -> Typing:
        return Typing(repeats=1, passes_io_type=True)

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return super().compute_type(inputs, None)

    def places(self, result: Value, inputs: Sequence[Value]) -> Sequence[Value | None]:
        """Where each input lies within the result, if strides can say so."""
        return [None]


@dataclass(frozen=True)
class View(Placement):
    @abstractmethod
    def of(self, source: Value) -> Value | None:
        """The result as a view of the input, or None if strides cannot express it."""

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return inputs


@dataclass(frozen=True)
class Reshape(View):
    label = "reshape"

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [inputs[0].reshape(self.dims)]

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def of(self, source: Value) -> Value | None:
        strides = layout.reshaped_strides(source.dims, source.strides, self.dims)
        return source.viewed(self.dims, strides) if strides else None

    def places(self, result: Value, inputs: Sequence[Value]) -> Sequence[Value | None]:
        return [Reshape(inputs[0].dims).of(result)]


@dataclass(frozen=True)
class Slice(View):
    starts: Dims
    steps: Dims

    label = "slice"

    @staticmethod
    def along(dims: Dims, axis: int, start: int, size: int) -> Slice:
        return Slice(layout.resized(dims, axis, size), layout.resized((0,) * len(dims), axis, start), (1,) * len(dims))

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        axes = zip(self.starts, self.dims, self.steps, strict=True)
        return [inputs[0][tuple(slice(start, start + dim * step, step) for start, dim, step in axes)]]

    def of(self, source: Value) -> Value:
        axes = zip(source.strides, self.steps, self.dims, strict=True)
        strides = tuple(stride * step if dim > 1 else stride for stride, step, dim in axes)
        return source.viewed(self.dims, strides, sum(map(mul, self.starts, source.strides)))


@dataclass(frozen=True)
class Transpose(View):
    axes: Dims

    label = "transpose"

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [inputs[0].transpose(self.axes)]

    def of(self, source: Value) -> Value:
        return source.viewed(self.dims, tuple(source.strides[axis] for axis in self.axes))

    def places(self, result: Value, inputs: Sequence[Value]) -> Sequence[Value | None]:
        return [Transpose(inputs[0].dims, tuple(map(self.axes.index, range(len(self.axes))))).of(result)]


@dataclass(frozen=True)
class Concatenate(Placement):
    axis: int
    sizes: Dims

    label = "concatenate"

    @property
    def typing(self) -> Typing:
        return Typing(repeats=len(self.sizes), passes_io_type=True)

    @property
    def parts(self) -> list[Slice]:
        starts = accumulate(self.sizes, initial=0)
        return [Slice.along(self.dims, self.axis, *part) for part in zip(starts, self.sizes, strict=False)]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [np.concatenate(inputs, self.axis)]

    def places(self, result: Value, inputs: Sequence[Value]) -> Sequence[Value]:
        return [part.of(result) for part in self.parts]


@gradient_of("reshape")
def _reshape_gradient(node: Backward, dy: Tensor) -> Gradients:
    yield node.inputs[0], dy.reshape(node.inputs[0].shape)


@gradient_of("transpose")
def _transpose_gradient(node: Backward, dy: Tensor) -> Gradients:
    assert isinstance(op := node.op, Transpose)
    yield node.inputs[0], dy.permute(*map(op.axes.index, range(dy.ndim)))


@gradient_of("slice")
def _slice_gradient(node: Backward, dy: Tensor) -> Gradients:
    assert isinstance(op := node.op, Slice)
    (x,) = node.inputs
    cuts = [(axis, op.starts[axis], op.steps[axis]) for axis, size in enumerate(x.shape) if op.dims[axis] != size]
    for number, (axis, start, step) in enumerate(cuts, 1):
        if number == len(cuts) and step == 1 and is_fixed(start, op.dims[axis], x.shape[axis]):
            yield x, Part(dy, axis, start)
            return
        # An element that the slice skips gets an index out of range, which reads zero.
        offsets = node.positions(x.shape[axis]) - start
        dy = node.gather(dy, node.where((offsets >= 0) & (offsets % step == 0), offsets // step, x.shape[axis]), axis)
    yield x, dy


@gradient_of("concatenate")
def _concatenate_gradient(node: Backward, dy: Tensor) -> Gradients:
    assert isinstance(op := node.op, Concatenate)
    for x, start in zip(node.inputs, accumulate(op.sizes, initial=0), strict=False):
        yield x, node.part(dy, op.axis, start, x.shape[op.axis])


register("reshape", Reshape_attributes, [1], "Y")
register("slice", Slice_attributes, [1], "Y")
register("transpose", Transpose_attributes, [1], "Y")
register("concatenate", Concatenate_attributes, None, "Y")

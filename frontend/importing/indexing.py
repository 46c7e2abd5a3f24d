"""The operators that select or replace elements by their indices."""

import numpy as np

from frontend.errors import FrontendError, bad_shape
from frontend.ir.dtypes import TYPES
from frontend.ops.gather import Gather_attributes, Index_attributes
from frontend.ops.scatter import Index_put_attributes, Scatter_attributes

from .dtypes import BOOL, INT64
from .model_tensor import ModelTensor
from .operators import choice, operator
from .repeats import Repeats
from .size_arithmetic import Operand, as_data, elements_of
from .spans import Spans, Stacks


def positions(like: ModelTensor, axis: int) -> ModelTensor:
    """The indices along an axis, in a shape that broadcasts to the tensor's."""
    size = like.shape[axis := like.axis(axis)]
    return like.scope.arange(size).reshaped([size, *[1] * (like.rank - axis - 1)])


def indexed(x: ModelTensor, indices: list[ModelTensor], axes: list[int] | None = None) -> ModelTensor:
    """NumPy's `x[i, j]`, on the leading axes by default. An index out of range gives zeros."""
    attributes = Index_attributes().set_axes(axes or range(len(indices)))
    data = x.stored() if any(each.reads_inputs for each in indices) else x
    return data.moved(lambda graph, x, *each: graph.index(x, each, attributes), *indices)


@operator("Gather")
def gather(x: ModelTensor, indices: ModelTensor, *, axis: int = 0) -> ModelTensor:
    _require_indices(x, indices, axis)
    shape = (*x.shape[: x.axis(axis)], *indices.shape, *x.shape[x.axis(axis) + 1 :])
    repeats = x.scope.notes(Repeats)
    return repeats.expanded(x.taken(repeats.unexpanded(indices), x.axis(axis)), shape)


@operator("GatherElements")
def gather_elements(x: ModelTensor, indices: ModelTensor, *, axis: int = 0) -> ModelTensor:
    _require_indices(x, indices, axis)
    data, attributes = x.stored() if indices.reads_inputs else x, Gather_attributes().set_axis(x.axis(axis))
    return data.moved(lambda graph, *xs: graph.gather_elements(*xs, attributes), indices, shape=indices.shape)


@operator("GatherND")
def gather_nd(x: ModelTensor, indices: ModelTensor, *, batch_dims: int = 0) -> ModelTensor:
    if not 0 <= batch_dims < min(x.rank, indices.rank) or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise bad_shape(f"the data {x.shape} and the indices {indices.shape} do not share {batch_dims} batch axes")
    columns = _columns(x, indices, batch_dims)
    if 0 in (shape := (*indices.shape[:-1], *x.shape[batch_dims + len(columns) :])):
        return x.scope.filled(shape, 0, x.dtype)
    axes = [span.axis for span in map(x.scope.notes(Spans).get, columns) if span and span.axis is not None]
    is_corner = not batch_dims and indices.rank > 1 and len(axes) == len(columns) and axes == sorted(set(axes))
    if is_corner and all(shape[axis] <= size for axis, size in zip(axes, x.shape, strict=False)):
        for own, axis in enumerate(axes):
            x = x.sliced(own, 0, shape[axis])
        repeated = set(range(indices.rank - 1)) - set(axes)
        return x.reshaped(1 if axis in repeated else size for axis, size in enumerate(shape)).expanded(shape)
    return indexed(x, [*(positions(columns[0], axis) for axis in range(batch_dims)), *columns]).reshaped(shape)


@operator("ScatterElements")
def scatter_elements(
    x: ModelTensor, indices: ModelTensor, updates: ModelTensor, *, axis: int = 0, reduction: str = "none"
) -> ModelTensor:
    if updates.shape != indices.shape:
        raise bad_shape(f"the updates are {updates.shape}, but the indices {indices.shape}")
    _require_indices(x, indices, axis)
    data, updates, adds = _scattered(x, updates, reduction)
    if not updates.size:
        return x
    attributes = Scatter_attributes().set_axis(x.axis(axis)).set_accumulate(adds)
    return data.moved(lambda graph, *xs: graph.scatter_elements(*xs, attributes), indices, updates, shape=x.shape)


@operator("ScatterND")
def scatter_nd(x: ModelTensor, indices: ModelTensor, updates: ModelTensor, *, reduction: str = "none") -> ModelTensor:
    if indices.shape[-1:] == (0,):  # Each tuple stands for the whole tensor.
        zeros = x.scope.filled([*indices.shape[:-1], 1], 0, INT64)
        return scatter_nd(x.reshaped([1, *x.shape]), zeros, updates, reduction=reduction).reshaped(x.shape)
    columns = _columns(x, indices, 0)
    if updates.shape != (shape := (*indices.shape[:-1], *x.shape[len(columns) :])):
        raise bad_shape(f"the updates are {updates.shape}, but must be {shape}")
    data, updates, adds = _scattered(x, updates, reduction)
    if not updates.size:
        return x
    attributes = Index_put_attributes().set_accumulate(adds)
    return data.moved(
        lambda graph, x, updates, *each: graph.index_put(x, each, updates, attributes), updates, *columns, shape=x.shape
    )


@operator("OneHot")
def one_hot(indices: ModelTensor, depth: Operand, values: ModelTensor, *, axis: int = -1) -> ModelTensor:
    (count,), axis = elements_of(depth), indices.axis(axis, 1)
    if (count := count if depth.dtype.kind in "iu" else int(count)) < 1 or values.size != 2:
        raise bad_shape(f"it needs a depth of 1 or more and two values, not {count!r} and {values.shape}")
    chosen = indices.cast(INT64).reshaped([*indices.shape[:axis], 1, *indices.shape[axis:]])
    classes = indices.scope.arange(count).reshaped([count, *[1] * (indices.rank - axis)])
    off, on = (values.reshaped([2]).sliced(0, n, n + 1) for n in range(2))
    return (chosen < 0).select(chosen + count, chosen).map("cmp_eq", classes).select(on, off)


@operator("Trilu")
def triangle(x: ModelTensor, k: Operand | None = None, *, upper: int = 1) -> ModelTensor:
    diagonal = as_data(k).reshaped(()) if k else 0
    is_kept = (positions(x, -1) - positions(x, -2)).map("cmp_ge" if upper else "cmp_le", diagonal)
    return is_kept.select(x, x.scope.constant(np.zeros((), x.dtype)))


def _columns(x: ModelTensor, tuples: ModelTensor, first: int) -> list[ModelTensor]:
    """The checked indices for each axis of x from `first` on, given tuples of them along a last axis."""
    if not tuples.rank or not 1 <= (count := int(tuples.shape[-1])) <= x.rank - first:
        raise bad_shape(f"the indices {tuples.shape} must end in an axis of 1 to {x.rank - first} elements")
    parts = x.scope.notes(Stacks).get(tuples) or [tuples.sliced(tuples.rank - 1, n, n + 1) for n in range(count)]
    columns = [part.reshaped(tuples.shape[:-1] or [1]) for part in parts]
    for axis, (part, column) in enumerate(zip(parts, columns, strict=True), first):
        x.scope.notes(Spans).note("Reshape", part, column)
        _require_indices(x, column, axis)
    return columns


def _scattered(x: ModelTensor, updates: ModelTensor, reduction: str) -> tuple[ModelTensor, ModelTensor, bool]:
    """The data and the updates in one type, in which sums of integers wrap around; and whether they are added."""
    if updates.dtype != x.dtype:
        raise FrontendError(f"the data is {x.dtype.name}, but the updates are {updates.dtype.name}")
    adds, held = choice("reduction", reduction, ["none", "add"]) == "add", x.scope.stored_as(x.dtype)
    held = TYPES[held].arithmetic if adds and not x.is_floating and x.dtype != BOOL else held
    return x.held_in(held), updates.held_in(held), adds


def _require_indices(x: ModelTensor, indices: ModelTensor, axis: int) -> None:
    size, message = x.shape[x.axis(axis)], f"an index is out of range along axis {axis}"
    if indices.dtype.kind not in "iu":
        raise FrontendError(f"the indices are {indices.dtype.name}, but must be integers")
    if indices.size and not size:
        raise FrontendError(f"{message}, which is empty")
    if not indices.size or ((span := x.scope.notes(Spans).of(indices)) and -size <= span.low and span.high < size):
        return
    if indices.inputs:  # A network logs each distinct message, so this one leaves out the size, which may vary.
        x.scope.require_in_range(indices, -size, size, message)
    elif not -size <= int(indices.known.min()) <= int(indices.known.max()) < size:
        raise FrontendError(f"{message}, of size {size}")

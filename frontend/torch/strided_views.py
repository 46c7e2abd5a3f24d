"""`unfold` and `diagonal`, and the operators that write them back. A graph has no such views, so these copy."""

from collections.abc import Callable
from typing import Any

from frontend.importing.model_tensor import ModelTensor, Scope
from frontend.ir.layout import Dims
from frontend.ops.gather import Index_attributes
from frontend.ops.scatter import Scatter_attributes

from .indexing import require_countable


def _unfold(x: ModelTensor, axis: int, size: int, step: int, *, shape: Dims) -> ModelTensor:
    if not x.rank:
        return x.reshaped(shape)
    axis, count = x.axis(axis), shape[x.axis(axis)]
    if step == size:
        windows = x.sliced(axis, 0, count * size).reshaped((*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    else:
        require_countable(x.shape[axis])
        windows = x.taken(_window_positions(x.scope, count, size, step), axis)
    return windows.transposed(_to_the_end(windows.rank, axis + 1))


def _unfold_backward(dy: ModelTensor, sizes: Dims, axis: int, size: int, step: int, *, shape: Dims) -> ModelTensor:
    if not shape:
        return dy.reshaped(shape)
    axis %= len(shape)
    windows, count = dy.transposed([*range(axis + 1), -1, *range(axis + 1, len(shape))]), dy.shape[axis]
    if step == size and count * size == shape[axis]:
        return windows.reshaped(shape)
    require_countable(shape[axis])
    if step >= size:  # each element is in one window at most, so it can be gathered
        positions = dy.scope.arange(shape[axis])
        number, place = positions / step, positions.map("mod", step)
        is_covered = (number < count).map("logical_and", place < size)
        joined = windows.reshaped((*shape[:axis], count * size, *shape[axis + 1 :]))
        found = joined.taken(is_covered.select(number * size + place, 0), axis)
        return is_covered.reshaped([shape[axis], *[1] * (len(shape) - axis - 1)]).select(found, 0)
    attributes = Scatter_attributes().set_axis(axis).set_accumulate(True)
    operands = _window_positions(dy.scope, count, size, step), windows
    zeros = dy.scope.filled(shape, 0, dy.dtype)
    return zeros.moved(lambda graph, *xs: graph.scatter(*xs, attributes), *operands, shape=shape)


def _window_positions(scope: Scope, count: int, size: int, step: int) -> ModelTensor:
    return (scope.arange(count) * step).reshaped([count, 1]) + scope.arange(size)


def _diagonal(x: ModelTensor, offset: int = 0, first: int = 0, second: int = 1, *, shape: Dims) -> ModelTensor:
    matrices = x.transposed(_to_the_end(x.rank, x.axis(first), x.axis(second)))
    rows = x.scope.arange(shape[-1]) + max(-offset, 0)
    attributes = Index_attributes().set_axes([x.rank - 2, x.rank - 1])
    return matrices.moved(lambda graph, x, *each: graph.index(x, each, attributes), rows, rows + offset, shape=shape)


def _diagonal_scatter(
    x: ModelTensor, part: ModelTensor, offset: int = 0, first: int = 0, second: int = 1
) -> ModelTensor:
    """Each row selects its element of the part, which fuses, and needs no sort as a scatter would."""
    order = _to_the_end(x.rank, x.axis(first), x.axis(second))
    matrices, part = x.transposed(order), part if part.dtype == x.dtype else part.cast(x.dtype)
    height, width = matrices.shape[-2:]
    places = (x.scope.arange(height) + min(offset, 0)).map("max", 0).map("min", part.shape[-1] - 1)
    column = part.taken(places, part.rank - 1).reshaped((*matrices.shape[:-1], 1))
    is_on_it = (x.scope.arange(height) + offset).reshaped([height, 1]).map("cmp_eq", x.scope.arange(width))
    return is_on_it.select(column, matrices).transposed(map(order.index, range(x.rank)))


def _to_the_end(rank: int, *axes: int) -> list[int]:
    return [*(axis for axis in range(rank) if axis not in axes), *axes]


VIEWS: dict[str, Callable[..., Any]] = {"unfold": _unfold, "diagonal": _diagonal}
OPERATORS: dict[str, Callable[..., Any]] = {
    "unfold_copy": _unfold,
    "unfold_backward": _unfold_backward,
    "diagonal_copy": _diagonal,
    "diagonal_scatter": _diagonal_scatter,
}

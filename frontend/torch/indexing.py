"""PyTorch's gathers and scatters. As in eager PyTorch, only the `x[i]` forms take negative indices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from frontend.errors import GraphNotSupportedError
from frontend.importing.model_tensor import ModelTensor, concatenated
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_fixed
from frontend.ops.gather import Gather_attributes, Index_attributes
from frontend.ops.scatter import Index_put_attributes, Scatter_attributes
from frontend.ops.views import kept_by_slice

from .pointwise import converted, promoted

_Indices = Sequence[ModelTensor | None]  # by axis; None takes the whole axis


def require_inside(indices: ModelTensor, size: int, may_be_negative: bool = False) -> None:
    limit = size if is_fixed(size) else "the size of its axis"
    least = f"minus {limit}" if may_be_negative else 0
    message = f"index out of range: it must be at least {least} and less than {limit}"
    indices.scope.require_in_range(indices, -size if may_be_negative else 0, size, message)


def require_countable(size: int) -> None:
    """Positions along an axis are computed in int32."""
    if size >= 2**31:
        raise GraphNotSupportedError("it has too many elements to count in 32 bits")


def with_an_axis(x: ModelTensor) -> ModelTensor:
    """PyTorch lets a tensor of rank 0 stand for a vector of one element."""
    return x.reshaped(x.shape or (1,))


def _index_select(x: ModelTensor, axis: int, indices: ModelTensor, *, shape: Dims) -> ModelTensor:
    x = with_an_axis(x)
    require_inside(indices, x.shape[axis])
    return x.taken(indices, x.axis(axis)).reshaped(shape)


def _embedding_backward(
    dy: ModelTensor, indices: ModelTensor, rows: int, padding_row: int, scales_by_frequency: bool, *, shape: Dims
) -> ModelTensor:
    if scales_by_frequency:
        raise GraphNotSupportedError("scale_grad_by_freq is not supported")
    if padding_row >= 0:  # an index past the end adds to no row
        indices = indices.map("cmp_neq", padding_row).select(indices, rows)
    operands = dy.reshaped([indices.size, shape[1]]), indices.reshaped([indices.size])
    return operands[0].through(
        lambda graph, *xs: graph.gather_backward(*xs, Gather_attributes()).set_dim(shape), operands[1], shape=shape
    )


def gather(x: ModelTensor, axis: int, indices: ModelTensor, *, sparse_grad: bool = False) -> ModelTensor:
    require_inside(indices, with_an_axis(x).shape[axis])
    attributes = Gather_attributes().set_axis(axis)
    return x.moved(lambda graph, *xs: graph.gather_elements(*xs, attributes), indices, shape=indices.shape)


def _axes_and_indices(x: ModelTensor, indices: _Indices, checks: bool) -> tuple[list[int], list[ModelTensor]]:
    given = {axis: each for axis, each in enumerate(indices) if each}
    if any(each.dtype.kind != "i" for each in given.values()):
        raise GraphNotSupportedError("it selects by a mask")
    for axis, each in given.items() if checks else ():
        require_inside(each, x.shape[axis], may_be_negative=True)
    return list(given), [with_an_axis(each) for each in given.values()]


def _index(checks: bool, x: ModelTensor, indices: _Indices, *, shape: Dims) -> ModelTensor:
    axes, given = _axes_and_indices(x, indices, checks)
    attributes = Index_attributes().set_axes(axes)
    return x.moved(lambda graph, x, *each: graph.index(x, each, attributes), *given).reshaped(shape)


def _index_put(
    checks: bool, x: ModelTensor, indices: _Indices, updates: ModelTensor, accumulates: bool = False
) -> ModelTensor:
    mask, *others = indices
    if mask and mask.dtype.kind == "b" and not (others or accumulates) and updates.size == 1:
        return mask.reshaped(mask.shape + (1,) * (x.rank - mask.rank)).select(updates.reshaped(()), x)
    axes, given = _axes_and_indices(x, indices, checks)
    if not any(each.rank for each in indices if each):
        raise GraphNotSupportedError("its indices have no axes")
    attributes = Index_put_attributes().set_axes(axes).set_accumulate(accumulates)
    return x.moved(
        lambda graph, x, updates, *each: graph.index_put(x, each, updates, attributes),
        *(_addable(updates) if accumulates else updates, *given),
        shape=x.shape,
    )


def _addable(updates: ModelTensor) -> ModelTensor:
    if updates.dtype.itemsize == 1:
        raise GraphNotSupportedError("our sums of 8-bit integers saturate, and PyTorch's wrap around")
    return updates


def _scattered(
    method: str, accumulates: bool, x: ModelTensor, axis: int, indices: ModelTensor, updates: ModelTensor
) -> ModelTensor:
    require_inside(indices, with_an_axis(x).shape[axis])
    attributes = Scatter_attributes().set_axis(axis).set_accumulate(accumulates)
    operands = indices, _addable(updates) if accumulates else updates
    return x.moved(lambda graph, *xs: getattr(graph, method)(*xs, attributes), *operands, shape=x.shape)


def _scatter(
    accumulates: bool, x: ModelTensor, axis: int, indices: ModelTensor, source: Any, *, dtype: torch.dtype
) -> ModelTensor:
    updates = promoted(dtype, x, source)[1].held_in(x.held)
    for number, size in enumerate(indices.shape[: updates.rank]):
        updates = updates.sliced(number, 0, size)
    return _scattered("scatter_elements", accumulates, x, axis, indices, updates)


def _scatter_reduce(
    x: ModelTensor,
    axis: int,
    indices: ModelTensor,
    source: ModelTensor,
    reduction: str,
    *,
    include_self: bool = True,
    dtype: torch.dtype,
) -> ModelTensor:
    if reduction != "sum" and not (reduction == "mean" and x.is_floating):
        raise GraphNotSupportedError("it is neither a sum nor a mean of floats")
    wide = dtype if reduction == "sum" else torch.promote_types(dtype, torch.float32)
    start = converted(x if include_self else _scatter(False, x, axis, indices, 0, dtype=dtype), dtype=wide)
    sums = _scatter(True, start, axis, indices, source, dtype=wide)
    if reduction == "sum":
        return sums
    counts = _scatter(True, x.scope.filled(x.shape, include_self, sums.dtype), axis, indices, 1, dtype=wide)
    return sums / counts.map("max", 1)


def _index_add(x: ModelTensor, axis: int, indices: ModelTensor, source: ModelTensor, *, alpha: float = 1) -> Any:
    return _scattered("scatter", True, x, axis, indices, source if alpha == 1 else (source * alpha).stored())


def _index_fill(x: ModelTensor, axis: int, indices: ModelTensor, value: Any, *, dtype: torch.dtype) -> ModelTensor:
    each = [*[None] * x.axis(axis), with_an_axis(indices)]
    return _index_put(True, x, each, promoted(dtype, x, value)[1].held_in(x.held))


def _slice_scatter(
    x: ModelTensor, part: ModelTensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> ModelTensor:
    axis, part = x.axis(axis), part if part.dtype == x.dtype else part.cast(x.dtype)
    count, first, _ = kept_by_slice(x.shape[axis], start, end, step)
    if step == 1:  # an empty slice is a constant, which would pin the sizes of its other axes
        before = [x.sliced(axis, 0, first)] if first > 0 else []
        after = [x.sliced(axis, first + count)] if first + count < x.shape[axis] else []
        return concatenated([*before, part, *after], axis)
    positions, attributes = x.scope.arange(count) * step + first, Scatter_attributes().set_axis(axis)
    return x.moved(lambda graph, *xs: graph.scatter(*xs, attributes), positions, part, shape=x.shape)


def _select_scatter(x: ModelTensor, part: ModelTensor, axis: int, index: int) -> ModelTensor:
    axis = x.axis(axis)
    return _slice_scatter(x, part.reshaped((*x.shape[:axis], 1, *x.shape[axis + 1 :])), axis, index, index + 1 or None)


def _slice_backward(dy: ModelTensor, sizes: Dims, axis: int, start: int, end: int, step: int) -> ModelTensor:
    return _slice_scatter(dy.scope.filled(sizes, 0, dy.dtype), dy, axis, start, end, step)


def _flip(x: ModelTensor, axes: Sequence[int]) -> ModelTensor:
    for axis in map(x.axis, axes if x.rank else ()):
        x = x.taken(x.scope.arange(x.shape[axis]) * -1 - 1, axis)
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "embedding": lambda table, indices, *for_gradients, shape: _index_select(table, 0, indices, shape=shape),
    "embedding_dense_backward": _embedding_backward,
    "index_select": _index_select,
    "gather": gather,
    "index": partial(_index, True),
    "_unsafe_index": partial(_index, False),
    "index_put": partial(_index_put, True),
    "_unsafe_index_put": partial(_index_put, False),
    "index_copy": partial(_scattered, "scatter", False),
    "index_add": _index_add,
    "index_fill": _index_fill,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
    "scatter_reduce": _scatter_reduce,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "slice_backward": _slice_backward,
    "flip": _flip,
}

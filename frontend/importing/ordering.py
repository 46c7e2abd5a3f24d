"""The operators that depend on the order of elements along an axis."""

from functools import partial

from frontend.enums import DataType_t
from frontend.errors import bad_shape
from frontend.ir.layout import resized
from frontend.ops.scan import Cumsum_attributes
from frontend.ops.sort import Argmax_attributes, Topk_attributes

from .dtypes import INT64
from .model_tensor import ModelTensor
from .operators import OPERATORS, listed, operator
from .size_arithmetic import Operand


def position(
    method: str, x: ModelTensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> ModelTensor:
    size, attributes = x.shape[axis := x.axis(axis)], Argmax_attributes().set_axis(axis)
    if not size:
        raise bad_shape(f"axis {axis} of {x.shape} is empty")
    data = x.taken(x.scope.arange(size) * -1 - 1, axis) if select_last_index else x
    found = x.scope.apply(
        lambda graph, x: getattr(graph, method)(x, attributes),
        [data],
        INT64,
        DataType_t.INT64,
        resized(x.shape, axis, 1),
    )
    found = found.lift(size - 1) - found if select_last_index else found
    return found.retyped(INT64).reshaped(found.shape if keepdims else x.shape[:axis] + x.shape[axis + 1 :])


OPERATORS.update(ArgMax=partial(position, "argmax"), ArgMin=partial(position, "argmin"))


@operator("TopK")
def top_k(x: ModelTensor, k: Operand | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[ModelTensor]:
    """The results are sorted in any case."""
    (count,), axis = listed([k] if isinstance(k, int) else k) or [], x.axis(axis)
    if not 0 <= count <= x.shape[axis]:
        raise bad_shape(f"k is {count!r}, but axis {axis} of {x.shape} has {x.shape[axis]!r} elements")
    if 0 in (shape := resized(x.shape, axis, count)):
        return [x.scope.filled(shape, 0, dtype) for dtype in (x.dtype, INT64)]
    attributes = Topk_attributes().set_k(count).set_axis(axis).set_largest(bool(largest))
    values, indices = x.through_several(lambda graph, x: graph.topk(x, attributes), held=[x.held, DataType_t.INT64])
    return [values, indices.retyped(INT64)]


@operator("CumSum")
def cumulative_sum(x: ModelTensor, axis: ModelTensor, *, exclusive: int = 0, reverse: int = 0) -> ModelTensor:
    attributes = Cumsum_attributes().set_axis(x.axis(axis.known.item()))
    attributes.set_exclusive(bool(exclusive)).set_reverse(bool(reverse))
    return x.through(lambda graph, x: graph.cumsum(x, attributes), shape=x.shape)

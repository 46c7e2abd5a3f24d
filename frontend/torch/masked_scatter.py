"""`masked_scatter` and its gradient, with which vision-language models place an image's features among the tokens."""

from collections.abc import Callable
from math import prod
from typing import Any

from frontend.enums import DataType_t
from frontend.errors import GraphNotSupportedError
from frontend.importing.dtypes import INT64
from frontend.importing.model_tensor import ModelTensor
from frontend.importing.repeats import Repeats
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_multiple
from frontend.ops.scan import Cumsum_attributes
from frontend.ops.scatter import Scatter_attributes

from .indexing import require_countable


def _masked_scatter(
    x: ModelTensor, mask: ModelTensor, source: ModelTensor, *, shape: Dims, repeats: Repeats
) -> ModelTensor:
    flags, counts, width = _rows(repeats.unexpanded(mask), shape, source.size)
    rows = source.reshaped([source.size // width, width])
    message = "masked_scatter's source has fewer elements than its mask selects"
    x.scope.require(counts.sliced(0, counts.size - 1).map("cmp_le", rows.shape[0]), message)
    placed = rows.taken((counts - 1).map("max", 0).map("min", rows.shape[0] - 1), 0)
    return flags.select(placed.reshaped(shape), x)


def _masked_scatter_backward(
    dy: ModelTensor, mask: ModelTensor, sizes: Dims, *, shape: Dims, repeats: Repeats
) -> ModelTensor:
    flags, counts, width = _rows(repeats.unexpanded(mask), dy.shape, prod(shape))
    zeros = dy.scope.filled([prod(shape) // width, width], 0, dy.dtype)
    require_countable(counts.size + zeros.shape[0])
    # An index past the end writes nothing. Each is different, as a scatter is slow where one repeats.
    targets = flags.reshaped(counts.shape).select(counts - 1, dy.scope.arange(counts.size) + zeros.shape[0])
    operands = targets, dy.reshaped([counts.size, width])
    rows = zeros.moved(lambda graph, *xs: graph.scatter(*xs, Scatter_attributes()), *operands, shape=zeros.shape)
    return rows.reshaped(shape)


def _rows(mask: ModelTensor, shape: Dims, elements: int) -> tuple[ModelTensor, ModelTensor, int]:
    """A flag for each row, how many rows are selected up to each, and a row's width.

    A row is the last axes, along which the mask is broadcast, if the source's `elements` are whole rows.
    """
    if mask.dtype.kind != "b":
        raise GraphNotSupportedError("its mask is not boolean")
    sizes, first = (1,) * (len(shape) - mask.rank) + mask.shape, len(shape)
    while first and sizes[first - 1] == 1 and is_multiple(elements, prod(shape[first - 1 :])):
        first -= 1
    flags = mask.reshaped(sizes).expanded(shape[:first] + sizes[first:])
    ones = flags.reshaped([flags.size]).held_in(DataType_t.INT64).retyped(INT64)
    counts = ones.through(lambda graph, x: graph.cumsum(x, Cumsum_attributes().set_axis(0)), shape=ones.shape)
    return flags, counts, prod(shape[first:])


OPERATORS: dict[str, Callable[..., Any]] = {
    "masked_scatter": _masked_scatter,
    "masked_scatter_backward": _masked_scatter_backward,
}

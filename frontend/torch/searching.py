"""`searchsorted` and `bucketize`. The binary search takes eager PyTorch's steps, so it treats NaN alike."""

from collections.abc import Callable
from typing import Any

from frontend.errors import GraphNotSupportedError
from frontend.importing.dtypes import INT64
from frontend.importing.model_tensor import ModelTensor
from frontend.ir.layout import Dims
from frontend.ir.sizes import typical
from frontend.ops.gather import Gather_attributes

from .indexing import gather
from .pointwise import common_type, promoted

MAX_VALUES = 2**18  # each step is a kernel that passes over all values, where PyTorch's one kernel passes once


def _searchsorted(
    boundaries: ModelTensor,
    values: ModelTensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: ModelTensor | None = None,
    shape: Dims,
) -> ModelTensor:
    if right and side == "left":
        raise GraphNotSupportedError("`right` and `side` contradict each other")
    boundaries, x = promoted(common_type(boundaries, values), boundaries, values)
    if typical(x.size) > MAX_VALUES:
        raise GraphNotSupportedError("it searches for too many values")
    boundaries, count = gather(boundaries, -1, sorter) if sorter else boundaries, boundaries.shape[-1]
    x = x.reshaped([x.size]) if boundaries.rank == 1 else x
    start = x.scope.filled(x.shape, 0, INT64)
    end, attributes, reach = start + count, Gather_attributes().set_axis(-1), 1
    while reach <= count:
        middle = start + (end - start).map("shift_right", 1)
        found = boundaries.moved(lambda graph, *xs: graph.gather_elements(*xs, attributes), middle, shape=x.shape)
        # A search that has ended has its middle at its start and its end, and stays there.
        goes_left = found.map("cmp_gt" if right or side == "right" else "cmp_ge", x)
        goes_left = goes_left.map("logical_or", start.map("cmp_eq", end))
        start, end, reach = goes_left.select(start, middle + 1), goes_left.select(middle, end), reach * 2
    return start.reshaped(shape)


def _bucketize(
    values: ModelTensor | float, boundaries: ModelTensor, *, out_int32: bool = False, right: bool = False, shape: Dims
) -> ModelTensor:
    return _searchsorted(boundaries, values, right=right, shape=shape)


OPERATORS: dict[str, Callable[..., Any]] = {"searchsorted": _searchsorted, "bucketize": _bucketize}

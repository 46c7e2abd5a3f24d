"""The types of a model's tensors, which are NumPy's, and the graph types that hold them."""

from typing import Any

import numpy as np

from frontend.enums import DataType_t
from frontend.errors import GraphNotSupportedError
from frontend.ir.dtypes import TYPES, Array, from_library, to_numpy

DType = np.dtype[Any]
BOOL, INT64, UINT64, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.int64, np.uint64, np.float32, np.float64))
INT32, UINT8 = map(np.dtype, (np.int32, np.uint8))
UINT64_TOO_LARGE = "uint64 numbers of 2**63 or more are not supported"
_HELD_WIDER = {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


def held_as(dtype: DType) -> DataType_t:
    """The graph type that holds a NumPy type."""
    return _graph_type(_HELD_WIDER.get(dtype.name, dtype.name))


def type_named(name: str) -> DType:
    """Raises for a type that no graph type holds."""
    return np.dtype(name) if name in _HELD_WIDER else to_numpy(_graph_type(name))


def holdable(array: Array) -> Array:
    """The array, converted to the graph type that holds its own."""
    if array.dtype == UINT64 and array.max(initial=0) >= 2**63:
        raise GraphNotSupportedError(UINT64_TOO_LARGE)
    return array.astype(to_numpy(held_as(array.dtype)), copy=False)


def integer_range(dtype: DType) -> range:
    """The values of an integer type, or of bool."""
    return range(2) if dtype == BOOL else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def _graph_type(name: str) -> DataType_t:
    if name not in {info.name for dtype, info in TYPES.items() if dtype is not DataType_t.FP8_E8M0}:
        raise GraphNotSupportedError(f"the type {name} is not supported")
    return from_library(name)

"""What each data type is on the host, and the rules that promote and convert between types."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frontend.enums import DataType_t
from frontend.errors import FrontendError

Array = NDArray[Any]


class TypeInfo(NamedTuple):
    name: str  # the type's name in NumPy, CuPy and PyTorch alike
    size: int
    cuda: str
    arithmetic: DataType_t  # narrow types are widened to this before any arithmetic


# The types are listed in the order of promotion.
TYPES = {
    DataType_t.BOOLEAN: TypeInfo("bool", 1, "bool", DataType_t.INT32),
    DataType_t.UINT8: TypeInfo("uint8", 1, "u8", DataType_t.INT32),
    DataType_t.INT8: TypeInfo("int8", 1, "i8", DataType_t.INT32),
    DataType_t.INT32: TypeInfo("int32", 4, "int", DataType_t.INT32),
    DataType_t.INT64: TypeInfo("int64", 8, "i64", DataType_t.INT64),
    DataType_t.FP8_E8M0: TypeInfo("float8_e8m0fnu", 1, "e8m0", DataType_t.FLOAT),
    DataType_t.FP8_E4M3: TypeInfo("float8_e4m3fn", 1, "e4m3", DataType_t.FLOAT),
    DataType_t.FP8_E5M2: TypeInfo("float8_e5m2", 1, "e5m2", DataType_t.FLOAT),
    DataType_t.HALF: TypeInfo("float16", 2, "f16", DataType_t.FLOAT),
    DataType_t.BFLOAT16: TypeInfo("bfloat16", 2, "bf16", DataType_t.FLOAT),
    DataType_t.FLOAT: TypeInfo("float32", 4, "float", DataType_t.FLOAT),
    DataType_t.DOUBLE: TypeInfo("float64", 8, "double", DataType_t.DOUBLE),
}
SIXTEEN_BIT = (DataType_t.HALF, DataType_t.BFLOAT16)
FP8 = (DataType_t.FP8_E4M3, DataType_t.FP8_E5M2)
FLOATING = (DataType_t.FP8_E8M0, *FP8, *SIXTEEN_BIT, DataType_t.FLOAT, DataType_t.DOUBLE)
# No Value has a type of 4 bits; see nibbles.py. Each is listed with the type that holds its numbers.
FOUR_BIT = {
    DataType_t.INT4: DataType_t.INT8,
    DataType_t.UINT4: DataType_t.UINT8,
    DataType_t.FP4_E2M1: DataType_t.FP8_E4M3,
}
PACKED_FP4 = "torch.float4_e2m1fn_x2"  # whose elements are bytes
FOUR_BIT_NAMES = {
    "int4": DataType_t.INT4,
    "uint4": DataType_t.UINT4,
    "float4_e2m1fn": DataType_t.FP4_E2M1,
    PACKED_FP4: DataType_t.FP4_E2M1,
}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
NIBBLE_VALUES: dict[DataType_t, Array] = {
    DataType_t.INT4: np.roll(np.arange(-8, 8), 8),
    DataType_t.UINT4: np.arange(16),
    DataType_t.FP4_E2M1: np.concatenate([_E2M1, -_E2M1]),
}
# The least and the greatest number of each type that weights are quantized to.
CODE_RANGES = {
    DataType_t.INT4: (-8, 7),
    DataType_t.UINT4: (0, 15),
    DataType_t.FP4_E2M1: (-6, 6),
    DataType_t.INT8: (-128, 127),
    DataType_t.UINT8: (0, 255),
    DataType_t.FP8_E4M3: (-448, 448),
    DataType_t.FP8_E5M2: (-57344, 57344),
}
_BY_NAME = {info.name: dtype for dtype, info in TYPES.items()}


@cache
def to_numpy(dtype: DataType_t) -> np.dtype[Any]:
    if dtype in (*FP8, DataType_t.FP8_E8M0, DataType_t.BFLOAT16):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, TYPES[dtype].name)
        return np.dtype(scalar)
    return np.dtype(TYPES[dtype].name)


@cache
def from_library(dtype: object) -> DataType_t:
    """The data type for a NumPy, CuPy or PyTorch dtype."""
    name = str(dtype).removeprefix("torch.")
    if name in FOUR_BIT_NAMES or str(dtype) == PACKED_FP4:
        raise FrontendError(f"arrays of {name} are not supported; pass a tensor of 4 bits as uint8, two to a byte")
    if name not in _BY_NAME:
        raise FrontendError(f"arrays of {name} are not supported; convert to one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def promote(dtypes: Iterable[DataType_t]) -> DataType_t:
    """The default compute type for inputs of these types."""
    present = set(dtypes)
    widest = max(present, key=list(TYPES).index)
    mixed_signs = {DataType_t.INT8, DataType_t.UINT8} <= present
    return TYPES[widest].arithmetic if widest in FLOATING or mixed_signs else widest


def cast(array: Array, dtype: DataType_t) -> Array:
    """Rounds to nearest even. Integers and FP8 saturate, and integers take NaN as 0.

    So do the types of 4 bits, whose result has a byte for each number. FP8_E8M0 rounds a magnitude up.
    """
    if dtype is DataType_t.FP4_E2M1:
        return np.asarray(cast(NIBBLE_VALUES[dtype], FOUR_BIT[dtype])[nibbles_of(array, dtype)])
    if dtype in FOUR_BIT:
        return np.asarray(cast(array, FOUR_BIT[dtype]).clip(*CODE_RANGES[dtype]))
    target = to_numpy(dtype)
    if array.dtype == target:
        return array
    if dtype is DataType_t.FP8_E8M0:
        bits = cast(array, DataType_t.FLOAT).view(np.uint32) & 0x7FFFFFFF
        exponents = np.where(bits <= 0x400000, 0, np.minimum((bits + 0x7FFFFF) >> 23, 254))
        return np.where(bits > 0x7F800000, 255, exponents).astype(np.uint8).view(target)
    if dtype is DataType_t.BOOLEAN:
        return np.asarray(array != 0)
    if dtype in FLOATING:
        with np.errstate(over="ignore", invalid="ignore"):
            wide = array.astype(to_numpy(TYPES[dtype].arithmetic), copy=False)
            return np.asarray(wide.clip(*CODE_RANGES[dtype]) if dtype in FP8 else wide).astype(target)
    limits = np.iinfo(target)
    if array.dtype.kind in "biu":
        return np.asarray(np.clip(array.astype(np.int64), limits.min, limits.max), target)
    whole = np.rint(np.nan_to_num(array.astype(np.float64)))
    too_large = whole >= limits.max  # kept apart, as float64 cannot hold the largest INT64
    return np.where(too_large, target.type(limits.max), np.where(too_large, 0, whole.clip(limits.min)).astype(target))


def nibbles_of(array: Array, dtype: DataType_t) -> Array:
    """The 4 bits of each number, once it is rounded to a type of so many."""
    if dtype is not DataType_t.FP4_E2M1:
        return np.asarray(cast(array, dtype).view(np.uint8) & 15)
    import ml_dtypes

    numbers = np.nan_to_num(cast(array, DataType_t.FLOAT)).clip(*CODE_RANGES[dtype])
    return np.asarray(np.asarray(numbers).astype(ml_dtypes.float4_e2m1fn).view(np.uint8) & 15)


def pack_nibbles(array: Array, dtype: DataType_t, axis: int) -> Array:
    nibbles = np.moveaxis(nibbles_of(array, dtype), axis, -1)
    return np.asarray(np.moveaxis(nibbles[..., ::2] | nibbles[..., 1::2] << 4, -1, axis))

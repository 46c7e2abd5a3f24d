"""Encodes TMA descriptors."""

import ctypes
import struct

from cuda.bindings import driver

from frontend.backends.gpu.kernel import TENSOR_MAP_BYTES, TensorMap
from frontend.enums import DataType_t
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims

from .context import checked, direct, pointer
from .device import Encoder

_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "TFLOAT32"}  # by element size. TFLOAT32 rounds floats as it copies them
_MAP_ALIGNMENT = 64


def encoder(tensor_map: TensorMap) -> Encoder:
    dtype, box, steps = tensor_map.value.dtype, tensor_map.box, tensor_map.steps
    size, rank = TYPES[dtype].size, len(tensor_map.dims)
    assert size < 4 or dtype is DataType_t.FLOAT
    data_type = int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES[size]}"))
    options = (
        struct.pack(f"{rank}I", *((1, *steps, 1) if steps else (1,) * rank)),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0] * size}B")),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    # One buffer holds the geometry's arrays, and then the map.
    arrays, tile = struct.Struct(f"{2 * rank - 1}Q{2 * len(steps)}i"), struct.pack(f"{len(box)}I", *box)
    buffer = ctypes.create_string_buffer(arrays.size + _MAP_ALIGNMENT + TENSOR_MAP_BYTES)
    dims, tensor = ctypes.addressof(buffer), ctypes.c_void_p()
    lower, start = dims + 8 * (2 * rank - 1), arrays.size + -(dims + arrays.size) % _MAP_ALIGNMENT
    window = (pointer(lower), pointer(lower + 4 * len(steps)), *box) if steps else (tile,)
    arguments = (
        pointer(dims + start),
        data_type,
        rank,
        tensor,
        pointer(dims),
        pointer(dims + 8 * rank),
        *window,
        *options,
    )
    function = direct("cuTensorMapEncodeIm2col" if steps else "cuTensorMapEncodeTiled")
    result = memoryview(buffer)[start : start + TENSOR_MAP_BYTES]

    def encode(geometry: Dims, address: int) -> bytes:
        arrays.pack_into(buffer, 0, *geometry)
        tensor.value = address
        if error := function(*arguments):
            checked((driver.CUresult(error),))
        return result.tobytes()

    return encode

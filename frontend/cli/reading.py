"""Reads a command's input files, and says what a wrong one is."""

import io
import os
from collections.abc import Iterator
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from frontend.api.handle import Handle
from frontend.enums import DataType_t
from frontend.errors import MISFITS, FrontendError
from frontend.files.kinds import ARRAY, read
from frontend.ir.dtypes import Array
from frontend.network import Network

from .common import Precision


def load_model(path: Path, precision: Precision, handle: Handle) -> Network:
    try:
        from frontend.onnx import load
    except ImportError as error:
        raise FrontendError(f"this needs the package onnx ({error}); install opgraph-frontend[onnx]") from error
    return load(path, DataType_t[precision.name], handle)


def model_files(path: Path) -> Iterator[Path]:
    """An ONNX model's file, and those of its external weights."""
    import onnx

    def locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from (entry.value for entry in message.external_data if entry.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from locations(child)

    yield path
    if path.is_file():
        folder = Path(os.path.abspath(path)).parent  # where onnx looks
        yield from (folder / name for name in set(locations(onnx.load(path, load_external_data=False))))


def read_array(path: Path) -> Array:
    if not (content := read(path, ARRAY)).startswith(npy.MAGIC_PREFIX):
        raise FrontendError(f"{path} is not {ARRAY}; write one with numpy.save")
    stream = io.BytesIO(content)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_column_major, dtype = read_header(stream)
        if min(shape, default=0) < 0:
            raise ValueError(shape)
        if dtype.kind not in "biuf":
            held = "Python objects" if dtype.hasobject else f"elements of the type {dtype}"
            raise FrontendError(f"{path} holds {held}; save an array of real numbers or booleans")
        if (size := prod(shape) * dtype.itemsize) > (left := len(content) - stream.tell()):
            raise FrontendError(f"{path} is cut short: {dtype} {shape} takes {size:,} bytes, but it has {left:,}")
        array = np.ndarray(shape, dtype, content, stream.tell(), order="F" if is_column_major else "C")
    except (*MISFITS, SyntaxError, TokenError) as error:  # NumPy's own words advise loading the file unsafely
        raise FrontendError(f"{path} is damaged: its .npy header is cut short or malformed") from error
    return array.astype(dtype.newbyteorder("="))

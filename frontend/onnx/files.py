"""Reads a model's file, and says what it is instead if it is no ONNX model."""

import os
import re
from pathlib import Path

import onnx
from google.protobuf import json_format, message, text_format

from frontend.errors import MISFITS, FrontendError

MAX_FILE_BYTES = 2**31  # without its external weights
# onnx.load chooses protobuf, JSON or one of two text formats by the file's extension.
_PARSE_ERRORS = (message.Error, json_format.Error, text_format.Error, onnx.parser.ParseError)
# How other files that are mistaken for models begin.
_SIGNATURES = {
    rb"\Z": "it is empty",
    rb"PK\x03\x04": "it is a ZIP archive, such as a PyTorch checkpoint or an .npz file",
    rb"\x80[\x02-\x05]": "it is a Python object file, such as an old PyTorch checkpoint",
    rb"\x93NUMPY": "it is a NumPy array",
    rb"\x89HDF": "it is an HDF5 file",
    rb"\x1f\x8b": "it is compressed with gzip",
    rb"opgraph-frontend network": "it is a saved network, which Network.load reads",
    rb"GGUF": "it is a GGUF file",
    rb"....ORTM": "it is in ONNX Runtime's own format",
    rb"....TFL3": "it is a TensorFlow Lite model",
    rb"....\0{4}\{": "it is a safetensors file, which holds only weights",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"\s*<": "it is HTML or XML",
    rb"\s*[{[]": "it is JSON",
}


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    head = None
    try:
        if Path(path).is_file():  # Reading a pipe would use up its first bytes.
            with Path(path).open("rb") as file:
                head = file.read(64)
        if (size := os.path.getsize(path)) > MAX_FILE_BYTES:
            raise ValueError(f"it has {size:,} bytes, but the format's limit is {MAX_FILE_BYTES:,}")
        if not (model := onnx.load(path)).HasField("graph"):
            raise ValueError("it holds no graph")
    except (OSError, *MISFITS, *_PARSE_ERRORS, onnx.checker.ValidationError) as error:
        kinds = [kind for start, kind in _SIGNATURES.items() if head is not None and re.match(start, head, re.DOTALL)]
        cause = f"{kinds[0]} ({error})" if kinds else error
        raise FrontendError(f"{os.fspath(path)} cannot be read as an ONNX model: {cause}") from error
    return model

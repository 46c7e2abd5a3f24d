"""What the commands share."""

from enum import StrEnum
from typing import Annotated

import typer

from frontend.api.handle import Handle

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:1.", show_default="the GPU, else the CPU")]


class Precision(StrEnum):
    FLOAT = "float"
    HALF = "half"
    BFLOAT16 = "bfloat16"


Dtype = Annotated[
    Precision | None, typer.Option(help="What an ONNX model's float32 is stored in.", show_default="float")
]


def describe_device(handle: Handle) -> str:
    return handle.device if handle.device == "cpu" else f"{handle.device} ({handle.backend.model})"

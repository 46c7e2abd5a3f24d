"""The types of 4 bits. In the operation graph their memory is UINT8, and their numbers have a type of one byte."""

from dataclasses import dataclass
from enum import Enum

from frontend.enums import DataType_t

from .dtypes import Array
from .layout import Dims
from .nodes import Operation


class Direction(Enum):
    UNPACK = "unpack"  # from bytes to numbers
    ROUND = "round"  # from any numbers to those that 4 bits hold
    PACK = "pack"  # from those to bytes


@dataclass(frozen=True)
class Conversion(Operation):
    """Stands for a formula of ops/nibbles.py, which `decompose` puts in its place."""

    direction: Direction
    dtype: DataType_t
    order: Dims = ()  # of the axes in memory; the last is the packed one

    @property
    def label(self) -> str:
        return self.direction.value

    def evaluate(self, *inputs: Array) -> list[Array]:
        raise AssertionError("a conversion is decomposed before it is evaluated")

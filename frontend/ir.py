"""The operation graph: what a declared graph becomes once every shape, type and stride is known."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import ClassVar

from . import layout
from .dtypes import TYPES, Array, promote
from .enums import DataType_t
from .layout import Dims

ALIGNMENT = 256  # of the memory that a plan lays out itself


class Role(Enum):
    INPUT = auto()
    OUTPUT = auto()
    VIRTUAL = auto()
    CONSTANT = auto()


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. It compares by identity."""

    name: str
    dims: Dims
    strides: Dims
    dtype: DataType_t
    role: Role = Role.VIRTUAL
    alignment: int = 16
    free_layout: bool = False  # the planner may change the strides
    data: Array | None = field(default=None, repr=False)  # of a constant, unless a kernel derives it from others
    base: Value | None = None  # the owner of the memory, if this is a view

    @property
    def storage(self) -> Value:
        return self.base or self

    @property
    def nbytes(self) -> int:
        return layout.span(self.dims, self.strides) * TYPES[self.dtype].size

    @property
    def order(self) -> Dims:
        return layout.axis_order(self.dims, self.strides)

    def viewed(self, dims: Dims, strides: Dims) -> Value:
        return replace(self, dims=dims, strides=strides, data=None, free_layout=False, base=self.storage)


@dataclass(frozen=True)
class Operation(ABC):
    """What a node computes, with all of its attributes settled."""

    dims: Dims  # of every output

    is_view: ClassVar[bool] = False
    wants_io_type: ClassVar[bool] = False  # its inputs take the io type, so that they can stay 16 bits wide

    @property
    @abstractmethod
    def label(self) -> str:
        """A word for `explain`."""

    @abstractmethod
    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        """The meaning, in NumPy. The inputs come in the arithmetic type."""

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return requested or promote(inputs)

    def fixed_type(self, output: int) -> DataType_t | None:
        """The default type of an output that is no ordinary number: a truth value or an index."""
        return None

    @property
    def keeps_type(self) -> bool:
        """Whether the first output only repeats elements of the first input."""
        return self.is_view

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        """The default order of the outputs' axes in memory; None is row-major."""
        return inputs[0].order

    def check_outputs(self, outputs: Sequence[Value]) -> None:  # noqa: B027
        """Raises if the outputs cannot hold the results."""


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    compute: DataType_t
    allows_tf32: bool = False

    @property
    def arithmetic(self) -> DataType_t:
        return TYPES[self.compute].arithmetic

"""The operation graph: what a declared graph becomes once every shape, type and stride is known."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from frontend.enums import DataType_t

from . import layout
from .dtypes import TYPES, Array, cast, promote
from .layout import Dims
from .sizes import at, gcd, is_fixed

ALIGNMENT = 256  # in bytes, of the tensors that a plan lays out itself


T = TypeVar("T")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """An immutable dataclass that compares by identity. Only mypy enforces that: `frozen` triples the cost of one."""
    return dataclass(eq=False)(cls)


class Role(Enum):
    INPUT = auto()
    OUTPUT = auto()
    VIRTUAL = auto()
    CONSTANT = auto()


@record
class Value:
    """A tensor of the operation graph. Values compare by identity."""

    name: str
    dims: Dims
    strides: Dims
    dtype: DataType_t
    role: Role = Role.VIRTUAL
    alignment: int = 16
    free_layout: bool = False  # the planner may change the strides
    data: Array | None = field(default=None, repr=False)  # a constant's elements, unless a kernel computes them
    base: Value | None = None  # the owner of the memory, if this is a view
    offset: int = 0  # a view's start within its base, in bytes
    is_by_value: bool = False  # an input of one number, whose bits are passed in place of an address
    number: int | None = field(default=None, repr=False)  # the Size that a by-value constant stands for
    in_place_of: Value | None = None  # the input whose memory an output may be given
    ragged_offset: Value | None = None  # where each sequence starts; see ops/ragged.py
    ragged_multiplier: int = 1  # the elements in one unit of those offsets

    @staticmethod
    def free(name: str, dims: Dims, dtype: DataType_t) -> Value:
        """A virtual tensor that is packed until the planner chooses its strides."""
        return Value(name, dims, layout.packed(dims), dtype, free_layout=True)

    @property
    def storage(self) -> Value:
        return self.base or self

    @cached_property
    def nbytes(self) -> int:
        return layout.span(self.dims, self.strides) * TYPES[self.dtype].size

    @property
    def order(self) -> Dims:
        return layout.axis_order(self.dims, self.strides)

    @property
    def is_fixed(self) -> bool:
        """Whether the tensor is independent of the graph's named sizes."""
        return is_fixed(*self.dims, *self.strides, self.offset) and self.number is None

    @property
    def is_empty(self) -> bool:
        return 0 in self.dims

    @cached_property
    def is_scalar(self) -> bool:
        """Whether the tensor is one number that a kernel gets without reading memory."""
        return self.is_by_value or (self.data is not None and layout.span(self.dims, self.strides) == 1)

    @cached_property
    def counts_from(self) -> int | None:
        """The first element of a constant whose memory holds consecutive integers, which kernels need not load."""
        if self.base:
            first = self.base.counts_from if is_fixed(self.offset) else None
            return None if first is None else first + self.offset // TYPES[self.dtype].size
        if self.data is None or self.data.dtype.kind != "i" or not 1 < self.data.size == max(self.dims):
            return None
        first, size = int(self.data.flat[0]), self.data.size
        is_dense = self.nbytes == size * TYPES[self.dtype].size and 0 <= first < 2**31 - size
        return first if is_dense and np.array_equal(self.data.ravel(), np.arange(first, first + size)) else None

    def at(self, sizes: Mapping[str, int]) -> Value:
        """This input or output, with these values substituted for the named sizes."""
        dims, strides = (tuple(at(size, sizes) for size in each) for each in (self.dims, self.strides))
        return replace(self, dims=dims, strides=strides)

    def lies_like(self, other: Value) -> bool:
        """Whether each element has the same offset in its storage as the other's has."""
        is_alike = (self.dims, self.offset) == (other.dims, other.offset)
        return is_alike and layout.same_strides(self.dims, self.strides, other.strides)

    def is_at(self, other: Value) -> bool:
        return self.storage is other.storage and self.lies_like(other)

    def viewed(self, dims: Dims, strides: Dims, start: int = 0) -> Value:
        """A view of this tensor's memory. `start` is in elements."""
        shift = start * TYPES[self.dtype].size
        alignment = gcd(self.alignment, shift)
        return Value(
            self.name, dims, strides, self.dtype, self.role, alignment, base=self.storage, offset=self.offset + shift
        )


def size_as_value(name: str, size: int) -> Value:
    """A named size as an operand. Kernels get it by value."""
    return Value(name, (1,), (1,), DataType_t.INT64, Role.CONSTANT, is_by_value=True, number=size)


class Typing(NamedTuple):
    """How an operation bears on the default types of the tensors around it."""

    repeats: int = 0  # the result only copies elements of this many leading inputs, and keeps their type
    wants_io_type: bool = False  # the inputs take the io type, so that they can stay 16 bits wide
    passes_io_type: bool = False  # the inputs take the io type if the result does
    io_inputs: int | None = None  # how many leading inputs may take the io type; None for all
    is_unstored: bool = False  # the result, and pointwise work on it, never reach memory
    unrounded: tuple[int, ...] = ()  # the outputs that keep the compute type


_PLAIN = Typing()


@dataclass(frozen=True)
class Operation:
    """What a node computes, with all of its attributes settled. It is no ABC, as those slow `isinstance` down."""

    dims: Dims  # the dimensions of the first output

    takes_epilogue: ClassVar[bool] = True
    is_elementwise: ClassVar[bool] = False
    is_reduction: ClassVar[bool] = False

    @property
    def domain(self) -> Dims:
        """The dimensions that the operation's kernel iterates over."""
        return self.dims

    @cached_property
    def structure(self) -> str:
        """A key that is equal for operations that compute the same function."""
        return repr(self)

    @property
    def typing(self) -> Typing:
        return _PLAIN

    @property
    def output_count(self) -> int:
        return 1

    def output_dims(self, output: int) -> Dims:
        return self.dims

    def of_nothing(self, output: int) -> float:
        """The number that fills an output if an input is empty."""
        return 0

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        """Converts the inputs to the form that `evaluate` takes."""
        return [cast(array, arithmetic) for array in inputs]

    @property
    @abstractmethod
    def label(self) -> str:
        """The operation's name in `explain`."""

    @abstractmethod
    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        """Computes the outputs with NumPy. This defines what the operation means."""

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return requested or promote(inputs)

    def computed_in(self, compute: DataType_t) -> Operation:
        """This operation, with whatever depends on the compute type filled in."""
        return self

    def fixed_type(self, output: int) -> DataType_t | None:
        """The default type of an output that is no ordinary number: a truth value or an index."""
        return None

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        """The default order of the outputs' axes in memory; None is row-major."""
        return inputs[0].order

    def check(self, node: Node) -> None:  # noqa: B027
        """Raises if the types of the node's tensors do not suit it."""


@record
class Node:
    name: str
    op: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    compute: DataType_t
    allows_tf32: bool = False
    origin: Node | None = field(default=None, repr=False)  # the composite node that this is a part of

    @property
    def arithmetic(self) -> DataType_t:
        return TYPES[self.compute].arithmetic

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.inputs, *self.outputs)

    def given(self, values: Mapping[Value, Value]) -> Node:
        """A copy of the node, with its tensors replaced according to `values`."""
        inputs, outputs = map(values.get, self.inputs, self.inputs), map(values.get, self.outputs, self.outputs)
        return Node(self.name, self.op, (*inputs,), (*outputs,), self.compute, self.allows_tf32, self.origin)


def leading_to(nodes: Sequence[Node], targets: Iterable[Value], given: Collection[Value] = ()) -> tuple[Node, ...]:
    """The nodes that are needed to compute `targets` from the values in `given`."""
    needed, found = set(targets), []
    for node in reversed(nodes):
        if any(value in needed and value not in given for value in node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return tuple(found[::-1])

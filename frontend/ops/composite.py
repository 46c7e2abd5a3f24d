"""Operations that are a formula of simpler ones. A formula is a function of terms, and calling it makes nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from frontend.declaration.attributes import broadcast_dims
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError
from frontend.ir import Node, Operation, Role, Typing, Value, layout, size_as_value
from frontend.ir.dtypes import FLOATING, TYPES, Array, cast, promote
from frontend.ir.layout import Dims
from frontend.ir.nodes import record
from frontend.ir.sizes import Size, is_fixed

from .monoid import Monoid, Reduce
from .pointwise import Iota, Pointwise
from .views import Concatenate, Reshape, Slice, Transpose


@record
class Term:
    """A tensor inside a formula. What is computed from it has the type `compute`."""

    value: Value
    compute: DataType_t
    nodes: list[Node]  # all the nodes of the formula so far
    name: str = ""  # the name of the composite node
    is_trial: bool = False  # only shapes and types are wanted, so nothing large is computed
    output_types: tuple[DataType_t, ...] = ()  # those of the composite node; a trial has none

    @staticmethod
    def trial(dims: Dims) -> Term:
        """A term for trying a formula: an input whose type is not known."""
        return Term(Value("", dims, layout.packed(dims), DataType_t.NOT_SET), DataType_t.FLOAT, [], is_trial=True)

    @property
    def dims(self) -> Dims:
        return self.value.dims

    def apply(self, op: Operation, *others: Term | float, outputs: int = 1) -> list[Term]:
        inputs = (self.value, *(self.lift(other).value for other in others))
        dtype = self.value.dtype if op.typing.repeats else self.compute
        results = [Value.free(self.name, op.output_dims(n), op.fixed_type(n) or dtype) for n in range(outputs)]
        self.nodes.append(Node(self.name, op, inputs, tuple(results), self.compute))
        return list(map(self._of, results))

    def _of(self, value: Value) -> Term:
        return Term(value, self.compute, self.nodes, self.name, self.is_trial, self.output_types)

    def lift(self, other: Term | float) -> Term:
        if isinstance(other, Size):
            return self._of(size_as_value(self.name, other))
        return other if isinstance(other, Term) else self.constant(np.array([other]))

    def constant(self, array: Array, dtype: DataType_t | None = None) -> Term:
        dtype = dtype or self.compute
        strides = layout.packed(array.shape)
        return self._of(Value("constant", array.shape, strides, dtype, Role.CONSTANT, data=cast(array, dtype)))

    def counting(self, dims: Dims) -> Term:
        """A term of each element's row-major position. It is a constant, unless a size is named."""
        if self.is_trial:
            return self._of(Value("constant", dims, layout.packed(dims), self.compute))
        if not is_fixed(*dims):
            return self.apply(Iota((prod(dims),), 0))[0].reshaped(dims)
        return self.constant(np.arange(prod(dims)).reshape(dims))

    def computed_in(self, compute: DataType_t) -> Term:
        return replace(self, compute=compute)

    def map(self, mode: Mode, *others: Term | float) -> Term:
        dims = broadcast_dims(self.dims, *(other.dims for other in others if isinstance(other, Term)))
        return self.apply(Pointwise(dims, mode), *others)[0]

    def __add__(self, other: Term | float) -> Term:
        return self.map(Mode.ADD, other)

    def __sub__(self, other: Term | float) -> Term:
        return self.map(Mode.SUB, other)

    def __mul__(self, other: Term | float) -> Term:
        return self.map(Mode.MUL, other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.map(Mode.DIV, other)

    def where(self, condition: Term, otherwise: Term | float = 0) -> Term:
        return self.map(Mode.BINARY_SELECT, otherwise, condition)

    def reshaped(self, dims: Dims) -> Term:
        return self if dims == self.dims else self.apply(Reshape(dims))[0]

    def transposed(self) -> Term:
        """The term with its last two axes swapped."""
        rank = len(self.dims)
        axes = (*range(rank - 2), rank - 1, rank - 2)
        return self.apply(Transpose(tuple(self.dims[axis] for axis in axes), axes))[0]

    def part(self, start: int, size: int, axis: int = -1) -> Term:
        """A range along one axis."""
        cut = Slice.along(self.dims, axis % len(self.dims), start, size)
        return self if cut.dims == self.dims else self.apply(cut)[0]

    def rounded(self, dtype: DataType_t) -> Term:
        """The term in another type. What is computed from it still has the type `compute`."""
        if dtype is self.value.dtype:
            return self
        result = Value.free(self.name, self.dims, dtype)
        self.nodes.append(Node(self.name, Pointwise(self.dims, Mode.IDENTITY), (self.value,), (result,), self.compute))
        return self._of(result)

    def as_output(self, port: int) -> Term:
        """The term in an output's type, so that it can be written straight into a part or a view of that output."""
        return self.rounded(self.output_types[port]) if self.output_types else self

    def broadcast(self, dims: Dims) -> Term:
        return self if dims == self.dims else self.apply(Pointwise(dims, Mode.IDENTITY))[0]

    def without(self, axes: Iterable[int]) -> Dims:
        """The term's dimensions once these axes are reduced."""
        reduced = set(axes)
        return tuple(1 if axis in reduced else dim for axis, dim in enumerate(self.dims))

    def count(self, axes: Iterable[int]) -> int:
        return prod(self.dims[axis] for axis in axes)

    def reduce(self, monoid: Monoid, axes: Iterable[int]) -> Term:
        dims = self.without(axes)
        return self if dims == self.dims else self.apply(Reduce(dims, self.dims, monoid))[0]

    def sum(self, axes: Iterable[int]) -> Term:
        return self.reduce(Monoid.SUM, axes)


def concatenated(parts: Sequence[Term], axis: int = -1) -> Term:
    first, *others = parts
    axis, sizes = axis % len(first.dims), tuple(part.dims[axis] for part in parts)
    joined = Concatenate(layout.resized(first.dims, axis, sum(sizes)), axis, sizes)
    return first.apply(joined, *others)[0] if others else first


Formula = Callable[..., Sequence[Term]]


@dataclass(frozen=True)
class Composite(Operation):
    name: str
    formula: Formula
    shapes: tuple[Dims, ...]  # the dimensions of each output
    is_floating: bool = True  # whether it is defined only for floating types
    rules: Typing = Typing()
    like: int | None = 0  # the input whose order of axes the outputs take; with None they are row-major
    primitive: Operation | None = None  # the operation that decides the outputs' types, if any

    @staticmethod
    def of(name: str, formula: Formula, inputs: Sequence[Dims]) -> Composite:
        """Finds the shapes by trying the formula on inputs of no known type."""
        shapes = tuple(term.dims for term in formula(*map(Term.trial, inputs)))
        return Composite(shapes[0], name, formula, shapes)

    @property
    def label(self) -> str:
        return self.name

    @property
    def typing(self) -> Typing:
        return self.rules

    @property
    def output_count(self) -> int:
        return len(self.shapes)

    def output_dims(self, output: int) -> Dims:
        return self.shapes[output]

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None if self.like is None else inputs[self.like].order

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        if self.rules.repeats:
            return inputs[0]
        if not self.is_floating:
            return requested or TYPES[promote(inputs)].arithmetic
        if requested not in (None, *FLOATING):
            raise FrontendError(f"{self.name} needs a floating compute type, not {requested.name}")
        return requested or promote([*inputs, DataType_t.FLOAT])

    def fixed_type(self, output: int) -> DataType_t | None:
        return self.primitive.fixed_type(output) if self.primitive else None

    def check(self, node: Node) -> None:
        if self.primitive:
            self.primitive.check(node)
        self.formula(*(Term(value, node.arithmetic, [], is_trial=True) for value in node.inputs))

    def expand(self, node: Node) -> tuple[list[Node], list[Value]]:
        """Runs the formula. Returns its nodes, and the value that stands for each output."""
        nodes: list[Node] = []
        types = tuple(value.dtype for value in node.outputs)
        results = self.formula(*(Term(v, node.arithmetic, nodes, node.name, output_types=types) for v in node.inputs))
        return [replace(part, origin=node) for part in nodes], [term.value for term in results]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        raise AssertionError("a composite is decomposed before it is evaluated")

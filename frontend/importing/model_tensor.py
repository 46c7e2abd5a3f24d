"""Tensors with NumPy's shapes and types, for translating models. Operations on constants are folded at once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from math import inf, prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from frontend.api.graph import Graph
from frontend.api.handle import create_handle
from frontend.declaration.attributes import broadcast_dims
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t, ReductionMode_t
from frontend.errors import FrontendError, bad_shape
from frontend.ir.dtypes import FLOATING, TYPES, Array, from_library, promote, to_numpy
from frontend.ir.layout import Dims
from frontend.ir.sizes import Size, is_fixed
from frontend.ops.broadcast import Broadcast_attributes
from frontend.ops.gather import Gather_attributes
from frontend.ops.reduction import Reduction_attributes
from frontend.ops.views import (
    Concatenate_attributes,
    Reshape_attributes,
    Slice_attributes,
    Transpose_attributes,
    kept_by_slice,
)

from .dtypes import BOOL, FLOAT32, INT64, UINT64, UINT64_TOO_LARGE, DType, held_as, holdable, integer_range
from .weights import Weights

T = TypeVar("T")
SIZES = ""  # stands among a tensor's `inputs` for the named sizes, and marks any constant that is not folded
MAX_COMPUTED = 2**30  # elements of a constant that is computed from smaller ones


class Unknown(Exception):
    """Raised when translation needs a tensor's contents, but they depend on these inputs."""

    def __init__(self, inputs: frozenset[str]) -> None:
        self.inputs = inputs


def check_computed(*shape: float) -> None:
    """Limits a folded constant's size, as a small model could otherwise ask for any amount of memory."""
    if prod(max(1, size) for size in shape) > MAX_COMPUTED:
        raise bad_shape(f"it would compute a constant of shape {shape}, but the limit is {MAX_COMPUTED:,} elements")


class Check(NamedTuple):
    """A condition that only a run can decide. The importer makes the flag an output, and raises if it is false."""

    message: str
    tensor: ModelTensor  # one boolean, of any rank


class Scope:
    """The graph that a model is translated into. It stores the model's float32 tensors in `precision`.

    Kernels compute a constant of more than `max_folded` elements at each run, as they do one with named sizes.
    """

    def __init__(
        self,
        precision: DataType_t = DataType_t.FLOAT,
        weights: Weights | None = None,
        max_folded: float = inf,
    ) -> None:
        """An importer that translates a model many times gives its weights, which remember work done on them."""
        self.graph, self.precision, self._max_folded = Graph(), precision, max_folded
        self.weights, self._notes = weights or Weights(()), dict[type, Any]()
        self.checks: list[Check] = []
        self._constants: dict[int, tuple[Array, Tensor]] = {}  # by id; holding each array keeps its id unique

    def notes(self, kind: type[T]) -> T:
        """The scope's one object of a class in which operators note what their results were made from."""
        notes: T = self._notes.setdefault(kind, kind())
        return notes

    def once(
        self, label: Hashable, dtype: DType, compute: Callable[[], ModelTensor], *read: ModelTensor
    ) -> ModelTensor:
        """Calls a function of some tensors. If those are weights, later scopes reuse the result under this label."""
        if any(x.inputs for x in read):
            return compute().retyped(dtype)
        array = self.weights.derived((label, dtype), lambda: compute().known, *(x.known for x in read))
        return ModelTensor(self, array.shape, dtype, array)

    def constant(self, array: Any) -> ModelTensor:
        array = np.asarray(array)
        return ModelTensor(self, array.shape, array.dtype, holdable(array))

    def empty(self, shape: Dims, dtype: DType) -> ModelTensor:
        """A constant without elements, such as an empty KV cache. Its sizes stay named unless its array is needed."""
        return replace(self.constant(np.empty([size if is_fixed(size) else 0 for size in shape], dtype)), shape=shape)

    def filled(self, shape: Iterable[int], number: Any, dtype: DType) -> ModelTensor:
        if not self._folds(shape := tuple(shape)) and 0 not in shape:
            return self.constant(np.asarray(number).astype(dtype)).expanded(shape)
        check_computed(*shape)
        return self.constant(np.broadcast_to(np.asarray(number).astype(dtype), shape))

    def integer(self, size: int) -> ModelTensor:
        """An int64 of rank 0, from an int or a named size."""
        if is_fixed(size):
            return self.constant(np.array(size, INT64))
        return ModelTensor(self, (), INT64, self.graph.constant(size), frozenset([SIZES]))

    def arange(self, count: int) -> ModelTensor:
        """The integers from 0, held in int32."""
        if self._folds((count,)) or count == 0:
            check_computed(count)
            return self.constant(np.arange(count, dtype=np.int32)).retyped(INT64)
        zeros = self.filled([count], 0, INT64)
        return self.apply(lambda graph, x: graph.gen_index(x, 0), [zeros], INT64, DataType_t.INT32, (count,))

    def input(self, name: str, shape: Dims, dtype: DType, held: DataType_t, strides: Dims = ()) -> ModelTensor:
        if 0 in shape:
            return self.constant(np.empty(shape, dtype))
        tensor = self.graph.tensor(Tensor(name=name, dim=shape or (1,), stride=strides or None, data_type=held))
        return ModelTensor(self, shape, dtype, tensor, frozenset([name]))

    def require(self, condition: ModelTensor, message: str) -> None:
        """Requires every element to be true. A constant is checked now, and anything else joins `checks`."""
        if not condition.inputs:
            if not condition.known.all():
                raise FrontendError(message)
            return
        if condition.size > 1:
            every = Reduction_attributes().set_mode(ReductionMode_t.MIN).set_axes(list(range(condition.rank)))
            condition = condition.moved(lambda graph, x: graph.reduction(x, every))
        self.checks.append(Check(message, condition))

    def require_in_range(self, indices: ModelTensor, start: int, stop: int, message: str) -> None:
        """Requires start <= index < stop of every index."""
        self.require(indices.map("cmp_ge", start).map("logical_and", indices < stop), message)

    def stored_as(self, dtype: DType) -> DataType_t:
        return self.precision if dtype == FLOAT32 else held_as(dtype)

    def tensor(self, symbol: ModelTensor) -> Tensor:
        if isinstance(symbol.content, Tensor):
            return symbol.content
        if id(content := symbol.known) not in self._constants:
            self._constants[id(content)] = content, self.graph.constant(self.weights.converted(content, symbol.held))
        return self._constants[id(content)][1]

    def apply(
        self,
        declare: Callable[..., Tensor],
        operands: Sequence[ModelTensor],
        dtype: DType,
        held: DataType_t,
        shape: Dims | None,
    ) -> ModelTensor:
        """Adds `declare(graph, *tensors)`, or folds it if all operands are constant. A shape of None is inferred."""
        if shape is not None and 0 in shape:
            return self.constant(np.empty(shape, dtype))
        inputs = frozenset[str]().union(*(operand.inputs for operand in operands))
        inputs |= frozenset() if self._folds(shape or ()) else {SIZES}
        scope = self if inputs else Scope()
        tensor = declare(scope.graph, *map(scope.tensor, operands)).set_data_type(held)
        shape = tuple(tensor.get_dim()) if shape is None else shape
        if inputs:
            floats = [x for x in operands if x.reads_inputs and x.is_floating]
            is_wide = held is DataType_t.FLOAT and bool(floats) and all(x.is_wide for x in floats)
            return ModelTensor(self, shape, dtype, tensor, inputs, is_wide)
        if prod(shape) > sum(operand.size for operand in operands):
            check_computed(*shape)
        tensor.set_output(True)
        return ModelTensor(self, shape, dtype, scope.graph.run({}, create_handle("cpu"))[tensor].reshape(shape))

    def _folds(self, shape: Dims) -> bool:
        return is_fixed(*shape) and prod(shape) <= self._max_folded


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """A constant or a graph's tensor. Arithmetic does not round, so `held` may be wider than `dtype` until `stored`."""

    scope: Scope
    shape: Dims
    dtype: DType
    content: Tensor | Array
    inputs: frozenset[str] = frozenset()  # the names of the model inputs that it depends on; none for a constant
    is_wide: bool = False  # whether it follows from numbers that 16 bits cannot hold, and from no other floats

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def held(self) -> DataType_t:
        return self.content.data_type if isinstance(self.content, Tensor) else from_library(self.content.dtype)

    @property
    def is_floating(self) -> bool:
        return held_as(self.dtype) in FLOATING

    @property
    def reads_inputs(self) -> bool:
        """False for a constant, and for a tensor that depends on named sizes alone."""
        return not self.inputs <= {SIZES}

    @property
    def is_spared(self) -> bool:
        """Whether it is float32 that `rounded` keeps from the scope's 16 bits."""
        is_narrowed = self.dtype == FLOAT32 and self.scope.precision is not DataType_t.FLOAT
        return is_narrowed and (self.is_wide or not self.reads_inputs)

    @property
    def known(self) -> Array:
        if isinstance(self.content, Tensor):
            raise Unknown(self.inputs)
        return self.content if self.content.size else self.content.reshape(self.shape)

    def axis(self, axis: int, extra: int = 0) -> int:
        """Checks an axis of a tensor with `extra` more axes, and makes a negative one count from the end."""
        if not -self.rank - extra <= axis < self.rank + extra:
            raise bad_shape(f"the shape {self.shape} has no axis {axis}")
        return axis % (self.rank + extra)

    def lift(self, other: ModelTensor | float) -> ModelTensor:
        """Turns a number into a constant in the type of this tensor's arithmetic."""
        if isinstance(other, ModelTensor):
            return other
        if isinstance(other, Size):
            return self.scope.integer(other).held_in(
                TYPES[self.held].arithmetic if self.is_floating else DataType_t.INT64
            )
        wide = to_numpy(TYPES[self.held].arithmetic) if self.is_floating or isinstance(other, int) else FLOAT32
        is_too_narrow = isinstance(other, int) and wide.kind == "i" and other not in integer_range(wide)
        return self.scope.constant(np.array(other, INT64 if is_too_narrow else wide))

    # Types

    def retyped(self, dtype: DType) -> ModelTensor:
        """Changes only the model's type. `stored` then converts the numbers to it."""
        return replace(self, dtype=dtype)

    def held_in(self, held: DataType_t) -> ModelTensor:
        if held is self.held:
            return self
        if not isinstance(self.content, Tensor):
            return replace(self, content=self.scope.weights.converted(self.content, held))
        return self.scope.apply(lambda graph, x: graph.identity(x), [self], self.dtype, held, self.shape)

    def stored(self) -> ModelTensor:
        """Rounds the tensor to the type that it is stored in. Integers wrap around."""
        x, held = self, self.scope.stored_as(self.dtype)
        if self.dtype.kind in "iu" and self.dtype.itemsize < 8 and self.size and self._may_exceed_its_type:
            least, span = int(np.iinfo(self.dtype).min), 256**self.dtype.itemsize
            x = self.held_in(DataType_t.INT64)
            x = (x.map("mod", span) + (span - least)).map("mod", span) + least
        return x.held_in(held)

    def rounded(self) -> ModelTensor:
        """As `stored`, but spares float32 that is wide or reads no input. In 16 bits, a mask's lowest float is -inf."""
        return self.held_in(DataType_t.FLOAT) if self.is_spared else self.stored()

    def widened(self) -> ModelTensor:
        """As float32 that keeps its range and its digits, such as a position or a quantized product's scale."""
        return replace(self.held_in(DataType_t.FLOAT), dtype=FLOAT32, is_wide=True)

    @property
    def _may_exceed_its_type(self) -> bool:
        return not np.can_cast(to_numpy(self.held), self.dtype)

    def cast(self, dtype: DType) -> ModelTensor:
        """Floats become integers by rounding towards zero."""
        x = self
        if self.is_floating and dtype.kind in "iu":
            if dtype == UINT64:
                self.scope.require(self.map("cmp_ge", 2.0**63).map("logical_not"), UINT64_TOO_LARGE)
            x = (self < 0).select(self.map("ceil"), self.map("floor"))
            x = x.held_in(DataType_t.INT64 if dtype.itemsize >= 4 else DataType_t.INT32)
        elif dtype.kind in "iu" and dtype != self.dtype:
            x = self.held_in(DataType_t.INT64 if 8 in (dtype.itemsize, TYPES[self.held].size) else DataType_t.INT32)
        elif dtype == FLOAT32 and self.dtype.kind in "iu" and self.dtype.itemsize >= 4:
            return self.widened()
        return x.retyped(dtype).rounded()

    # Arithmetic

    def map(self, method: str, *others: ModelTensor | float, **settings: float) -> ModelTensor:
        """Applies one of a graph's pointwise methods."""
        operands = [self, *map(self.lift, others)]
        is_test = method.startswith(("cmp_", "logical_"))
        held = DataType_t.BOOLEAN if is_test else TYPES[promote(x.held for x in operands)].arithmetic
        shape = broadcast_dims(*(operand.shape for operand in operands))

        def declare(graph: Graph, *tensors: Tensor) -> Any:
            return getattr(graph, method)(*tensors, **settings)

        return self.scope.apply(declare, operands, BOOL if is_test else self.dtype, held, shape)

    def select(self, a: ModelTensor, b: ModelTensor | float) -> ModelTensor:
        """Takes a where this condition is true, and b elsewhere."""
        return a.map("binary_select", b, self)

    def __add__(self, other: ModelTensor | float) -> ModelTensor:
        return self.map("add", other)

    def __sub__(self, other: ModelTensor | float) -> ModelTensor:
        return self.map("sub", other)

    def __mul__(self, other: ModelTensor | float) -> ModelTensor:
        return self.map("mul", other)

    def __truediv__(self, other: ModelTensor | float) -> ModelTensor:
        return self.map("div", other)

    def __lt__(self, other: ModelTensor | float) -> ModelTensor:
        return self.map("cmp_lt", other)

    def __gt__(self, other: ModelTensor | float) -> ModelTensor:
        return self.map("cmp_gt", other)

    def through(self, declare: Callable[..., Tensor], *others: ModelTensor, shape: Dims | None = None) -> ModelTensor:
        """Applies an operation that computes, and leaves its result in the type of its arithmetic."""
        held = TYPES[promote([self.held])].arithmetic
        return self.scope.apply(declare, [self, *others], self.dtype, held, shape)

    def through_several(
        self, declare: Callable[..., Sequence[Tensor]], *others: ModelTensor, held: Sequence[DataType_t] = ()
    ) -> list[ModelTensor]:
        """As `through`, for several results, of which the first may be `held` otherwise. Constants are not folded."""
        scope, operands = self.scope, [self, *others]
        inputs = frozenset[str]().union(*(operand.inputs for operand in operands)) or frozenset([SIZES])
        types = chain(held, repeat(TYPES[promote([self.held])].arithmetic))
        results = map(Tensor.set_data_type, declare(scope.graph, *map(scope.tensor, operands)), types)
        return [ModelTensor(scope, tuple(tensor.get_dim()), self.dtype, tensor, inputs) for tensor in results]

    # Moving elements

    def moved(self, declare: Callable[..., Tensor], *others: ModelTensor, shape: Dims | None = None) -> ModelTensor:
        """Applies an operation that only moves or selects elements, and so keeps their type."""
        return self.scope.apply(declare, [self, *others], self.dtype, self.held, shape)

    def as_output(self, strides: Dims) -> ModelTensor:
        """Makes the tensor an output of the graph. One that is already an input or an output is copied first."""
        is_free = isinstance(self.content, Tensor) and self.content.is_virtual
        y = self if is_free else self.moved(lambda graph, x: graph.identity(x), shape=self.shape)
        self.scope.tensor(y).set_stride(strides or (1,)).set_output(True)
        return y

    def reshaped(self, shape: Iterable[int]) -> ModelTensor:
        if prod(shape := tuple(n if isinstance(n, Size) else int(n) for n in shape)) != self.size or any(
            n < 0 for n in shape
        ):
            raise bad_shape(f"the shape {self.shape} cannot become {shape}")
        if not isinstance(self.content, Tensor):
            return replace(self, shape=shape, content=self.content.reshape(shape))
        if (shape or (1,)) == (self.shape or (1,)):
            return replace(self, shape=shape)
        return self.moved(lambda graph, x: graph.reshape(x, Reshape_attributes().set_dim(shape or [1])), shape=shape)

    def transposed(self, axes: Iterable[int]) -> ModelTensor:
        if sorted(axes := [self.axis(axis) for axis in axes]) != list(range(self.rank)):
            raise bad_shape(f"the permutation {axes} must name each axis of {self.shape} once")
        if axes == list(range(self.rank)):
            return self
        shape = tuple(self.shape[axis] for axis in axes)
        if not isinstance(self.content, Tensor):
            return replace(self, shape=shape, content=self.content.transpose(axes))
        attributes = Transpose_attributes().set_permutation(axes)
        return self.moved(lambda graph, x: graph.transpose(x, attributes), shape=shape)

    def sliced(self, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> ModelTensor:
        """Bounds follow Python's rules."""
        if step < 0:
            return self.taken(self.scope.constant(np.arange(self.shape[axis])[start:stop:step]), axis)
        count, first, _ = kept_by_slice(self.shape[axis], start, stop, step)
        if count == self.shape[axis]:
            return self
        slices = [*[slice(None)] * axis, slice(first, first + (count - 1) * step + 1, step)]
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self.moved(lambda graph, x: graph.slice(x, Slice_attributes().set_slices(slices)), shape=shape)

    def taken(self, indices: ModelTensor, axis: int) -> ModelTensor:
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        if not indices.inputs and indices.size == 1 and -self.shape[axis] <= indices.known.item() < self.shape[axis]:
            start = indices.known.item()
            return self.sliced(axis, start, start + 1 or None).reshaped(shape)
        if not indices.rank:
            return self.taken(indices.reshaped([1]), axis).reshaped(shape)
        data = self.stored() if indices.reads_inputs else self
        return data.moved(
            lambda graph, *xs: graph.gather(*xs, Gather_attributes().set_axis(axis)), indices, shape=shape
        )

    def expanded(self, shape: Dims) -> ModelTensor:
        shape = broadcast_dims(self.shape, shape)
        if prod(shape) == self.size:
            return self.reshaped(shape)
        return self.moved(lambda graph, x: graph.broadcast(x, Broadcast_attributes().set_dim(shape)), shape=shape)


def concatenated(parts: Sequence[ModelTensor], axis: int) -> ModelTensor:
    first, size = parts[0], sum(part.shape[axis] for part in parts)
    is_data = any(part.reads_inputs and not part.is_wide for part in parts)
    head, *rest = [part.stored() if is_data else part.rounded() for part in parts if part.size] or [first]
    attributes, shape = Concatenate_attributes().set_axis(axis), (*first.shape[:axis], size, *first.shape[axis + 1 :])
    return head.moved(lambda graph, *xs: graph.concatenate(xs, attributes), *rest, shape=shape)

"""A network's graph and plan for one class of input shapes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_buffer
from frontend.importing.dtypes import FLOAT32, DType, held_as, integer_range
from frontend.importing.model_tensor import ModelTensor, Scope, concatenated
from frontend.importing.size_arithmetic import Operand, as_data
from frontend.importing.weights import Weights
from frontend.ir.dtypes import FLOATING, Array, to_numpy
from frontend.ir.layout import Dims, packed
from frontend.ir.sizes import is_fixed
from frontend.planner.backend import Backend
from frontend.planner.compilation import Compilation
from frontend.planner.dynamic import plan_traced
from frontend.runtime.capture import Captured

from .roundings import with_fewer_roundings
from .translation import Op, apply_op, check_types, in_order


class Declared(NamedTuple):
    """What a model says of an input. A size that is a name, or None, may be anything."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None

    @staticmethod
    def of(feed: "Feed") -> "Declared":
        return Declared(to_numpy(feed.held), tuple(size if is_fixed(size) else repr(size) for size in feed.shape))

    def check(self, name: str, feed: "Feed") -> None:
        shape = feed.shape if self.shape is None else self.shape
        if len(shape) != len(feed.shape) or any(
            isinstance(a, int) and a != b for a, b in zip(shape, feed.shape, strict=True)
        ):
            raise bad_buffer(f"input {name!r} has shape {feed.shape}, but the model takes {shape}")
        if (feed.held in FLOATING) != (held_as(self.dtype) in FLOATING):
            raise bad_buffer(f"input {name!r} is {feed.held.name}, but the model takes {self.dtype}")


class Feed(NamedTuple):
    """What a plan assumes of an input's array."""

    shape: Dims
    held: DataType_t
    content: bytes | None = None  # if it decides a shape


class Model(NamedTuple):
    """A frozen network. Each operation comes after those that make its inputs."""

    ops: Sequence[Op]
    inputs: Mapping[str, Declared | None]
    outputs: Sequence[str]
    opset: int
    masks: frozenset[str] = frozenset()

    @staticmethod
    def checked(
        ops: Sequence[Op], inputs: Mapping[str, Declared | None], outputs: Sequence[str], opset: int
    ) -> "Model":
        """Takes the operations in any order, and keeps those that the outputs need."""
        check_types(ops)
        made, used = {name for op in ops for name in op.outputs}, {name for op in ops for name in op.inputs if name}
        if missing := {*used, *outputs} - {*filter(None, made), *filter(None, inputs)}:
            raise FrontendError(f"the model uses the tensor {min(missing)!r}, but nothing makes it")
        ops, masks = with_fewer_roundings(in_order(ops, outputs))
        return Model(ops, inputs, outputs, opset, masks)

    def held_as(self, input: str) -> DataType_t:
        """The type in which an input is expected."""
        return held_as(declared.dtype) if (declared := self.inputs[input]) else DataType_t.FLOAT


class Source(NamedTuple):
    """What the plans for one set of input types and ranks are made from."""

    model: Model
    precision: DataType_t
    weights: Weights
    feeds: Mapping[str, Feed]  # whose sizes each plan replaces

    def scope(self) -> Scope:
        return Scope(self.precision, self.weights)

    def feeds_at(self, axes: Iterable[int]) -> dict[str, Feed]:
        """`axes` lists the sizes of all inputs, in order."""
        sizes = iter(axes)
        return {name: feed._replace(shape=tuple(islice(sizes, len(feed.shape)))) for name, feed in self.feeds.items()}

    def check(self, axes: Iterable[int]) -> None:
        for name, feed in self.feeds_at(axes).items():
            if declared := self.model.inputs[name]:
                declared.check(name, feed)

    def inputs(self, scope: Scope, axes: Iterable[int]) -> dict[str, Operand]:
        return {name: _input(scope, name, feed, self.model) for name, feed in self.feeds_at(axes).items()}


class Output(NamedTuple):
    shape: Dims
    dtype: DType  # the model's
    content: Tensor | Array  # an output of the graph, or a constant


@dataclass(frozen=True, eq=False)
class Plan:
    outputs: Mapping[str, Output]
    messages: tuple[str, ...]  # of the checks that a run makes
    flags: Tensor | None  # whether each of those passed
    inputs: frozenset[str]  # those that the graph reads
    compilation: Compilation | None  # None if all outputs are constants

    @staticmethod
    def of(source: Source, axes: Iterable[int], backend: Backend[Any], captured: Captured) -> "Plan":
        """Translates and plans, within a Tracer; its owner builds."""
        scope, model = source.scope(), source.model
        tensors = source.inputs(scope, axes)
        for op in model.ops:
            tensors |= apply_op(op, tensors, scope, model.opset)
        results = {name: _output(as_data(tensors[name])) for name in model.outputs}
        outputs = {name: Output(y.shape, y.dtype, y.content if y.inputs else y.known) for name, y in results.items()}
        passed = [check.tensor.reshaped([1]) for check in scope.checks]
        flags = _output(concatenated(passed, 0)) if passed else None
        inputs = frozenset[str]().union(*(y.inputs for y in (*results.values(), flags) if y))
        compilation = plan_traced(scope.graph.declaration, backend, captured) if inputs else None
        messages = tuple(check.message for check in scope.checks)
        return Plan(outputs, messages, scope.tensor(flags) if flags else None, inputs, compilation)


def _input(scope: Scope, name: str, feed: Feed, model: Model) -> ModelTensor:
    declared, given = model.inputs[name], to_numpy(feed.held)
    dtype = declared.dtype if declared else FLOAT32 if feed.held in FLOATING else given
    if 0 in feed.shape:
        return scope.empty(feed.shape, dtype)
    if feed.content is None:
        x = scope.input(name, feed.shape, given, feed.held)
    else:
        x = scope.constant(np.frombuffer(feed.content, given).reshape(feed.shape))
    if declared and dtype != given:
        _require_fit(x, dtype, f"input {name!r} holds a number that does not fit the model's type, {dtype.name}")
    if dtype == FLOAT32 and name in model.masks:
        return x.widened()
    return x.retyped(dtype).held_in(scope.stored_as(dtype) if x.inputs else held_as(dtype))


def _require_fit(x: ModelTensor, dtype: DType, message: str) -> None:
    """Floats may be rounded, but may not overflow."""
    if x.is_floating:
        import ml_dtypes

        largest, own = (float(ml_dtypes.finfo(each).max) for each in (dtype, x.dtype))
        if largest < own:
            magnitude = x.map("abs")
            x.scope.require((magnitude > largest).map("logical_and", magnitude < np.inf).map("logical_not"), message)
        return
    allowed, own_range = integer_range(dtype), integer_range(x.dtype)
    if own_range[0] < allowed[0] or own_range[-1] > allowed[-1]:
        last = min(allowed[-1], own_range[-1])
        x.scope.require(x.map("cmp_ge", allowed[0]).map("logical_and", x.map("cmp_le", last)), message)


def _output(y: ModelTensor) -> ModelTensor:
    y = y.held_in(y.scope.stored_as(y.dtype))
    return y.as_output(packed(y.shape or (1,))) if y.inputs else y

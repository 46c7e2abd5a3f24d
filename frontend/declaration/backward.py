"""What a gradient rule is, and what it can use. Each family in `ops/` registers the rules of its own kinds.

A rule declares ordinary nodes. It takes a `Backward`, then the gradient of each of the node's outputs, or None for one
that has none. It yields tensors with their gradients, in any shape that broadcasts to or from theirs, and in any type.
Nodes that turn out to be unused are dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Operation
from frontend.ir.dtypes import FP8, TYPES
from frontend.ir.layout import Dims

from .attributes import NodeAttributes, Ports
from .declaration import Declaration
from .declared_graph import DeclaredNode
from .kinds import KINDS
from .tensor import Tensor_attributes as Tensor


class Part(NamedTuple):
    """A gradient that is zero outside a range of one axis. Parts that do not overlap are concatenated, not added."""

    gradient: Tensor
    axis: int = 0
    start: int = 0


Gradients = Iterator[tuple[Tensor, Tensor | Part]]
Rule = TypeVar("Rule", bound=Callable[..., Gradients])
A = TypeVar("A", bound=NodeAttributes)

RULES: dict[str, Callable[..., Gradients]] = {}
WITHOUT_RULE: dict[str, str] = {}  # each kind that has no rule, with the reason
SECOND_ORDER = "it is a fused backward operation, which cannot be differentiated again"


def gradient_of(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def no_gradient(*kinds: str, reason: str) -> None:
    WITHOUT_RULE.update(dict.fromkeys(kinds, reason))


def zero_gradient(*kinds: str) -> None:
    """For kinds whose results do not follow a small change of their inputs."""
    gradient_of(*kinds)(lambda *_: iter(()))


@dataclass
class Declaring:
    """Short ways to declare nodes. Unless they state types, those are settled afterwards."""

    graph: Declaration
    types: dict[Tensor, DataType_t]  # of the forward tensors, and of the gradients so far
    computes: dict[int, DataType_t]  # the compute type of each node, by its index
    narrowed: dict[Tensor, DataType_t]  # the tensors whose gradients have 16 bits, so that tensor cores can take them
    kept: set[Tensor]  # the forward tensors whose types must stay as they are now, even if they become outputs

    def gradient_type(self, x: Tensor) -> DataType_t:
        """The type to which the backward pass rounds a tensor's gradient."""
        return self.narrowed.get(x) or self.result_type(x)

    def result_type(self, x: Tensor) -> DataType_t:
        """The type in which a gradient is returned. FP8 could not hold one without a scale."""
        return DataType_t.FLOAT if self.types[x] in (*FP8, DataType_t.FP8_E8M0) else self.types[x]

    def map(self, mode: Mode, *operands: Tensor | float, **settings: Any) -> Tensor:
        return self.graph.add_operator("pointwise", operands, mode=mode, **settings)

    def where(self, condition: Tensor, x: Tensor | float, otherwise: Tensor | float = 0.0) -> Tensor:
        return self.map(Mode.BINARY_SELECT, x, otherwise, condition)

    def cast(self, x: Tensor, dtype: DataType_t) -> Tensor:
        return x if self.types.get(x) is dtype else self.map(Mode.IDENTITY, x).set_data_type(dtype)

    def full(self, dims: Dims, number: Tensor | float, dtype: DataType_t) -> Tensor:
        """A number, or a smaller tensor, broadcast. It takes no memory."""
        return self.graph.add_operator("broadcast", [number], dim=dims).set_data_type(dtype)

    def zeros_like(self, x: Tensor) -> Tensor:
        return self.full(x.shape, 0.0, self.gradient_type(x))

    def positions(self, size: int) -> Tensor:
        """The integers from 0 to size - 1."""
        return self.map(Mode.GEN_INDEX, self.full((size,), 0, DataType_t.INT32), axis=0)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return self.graph.add_operator("gather", [x, indices], axis=axis)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.graph.add_operator("concatenate", parts, axis=axis)

    def part(self, x: Tensor, axis: int, start: int, size: int) -> Tensor:
        """A range along one axis. A slice clamps its bounds, which can turn a named size into another expression."""
        if size == x.shape[axis]:
            return x
        cut = x[(*[slice(None)] * (axis % x.ndim), slice(start, start + size))]
        return cut if cut.shape[axis] == size else self.gather(x, self.positions(size) + start, axis)


@dataclass
class Backward(Declaring):
    """A forward node, as its rule sees it."""

    index: int  # in the graph's nodes
    asked: Collection[Tensor]  # the tensors whose gradients are returned
    wanted: Collection[Tensor]  # those, and all that depend on them
    # Takes tensors that the rule has declared, with their gradients or None. It yields those of the node's inputs.
    through: Callable[[Iterable[tuple[Tensor, Tensor | None]]], Gradients]

    @property
    def declared(self) -> DeclaredNode:
        return self.graph.nodes[self.index]

    @property
    def attributes(self) -> Any:
        return self.declared.attributes

    @property
    def arithmetic(self) -> DataType_t:
        return TYPES[self.computes[self.index]].arithmetic

    @property
    def op(self) -> Operation:
        return self.graph.operations(self.index + 1)[self.index]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.declared.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.declared.outputs

    @property
    def named_inputs(self) -> dict[str, Tensor]:
        return dict(zip(self.declared.ports.inputs, self.inputs, strict=True))

    def settings(self, kind: type[A], **changes: Any) -> A:
        """Attributes of a kind, with the settings that the node's have too. Tensors are inputs, and so left out."""
        own = vars(self.attributes).items()
        shared = {key: x for key, x in own if key in kind.model_fields and not (isinstance(x, Tensor) or callable(x))}
        fields: dict[str, Any] = shared | {"name": ""} | changes
        return kind(**fields)

    def add(self, kind: str, *inputs: Tensor | float, **changes: Any) -> Tensor:
        """Adds a node of one output, with this node's settings."""
        return self.add_several(kind, inputs, KINDS[kind].outputs[:1], **changes)[0]

    def add_several(
        self, kind: str, inputs: Sequence[Tensor | float] | Mapping[str, Tensor], outputs: Sequence[str], **changes: Any
    ) -> tuple[Tensor, ...]:
        names: tuple[str, ...] = ()
        if isinstance(inputs, Mapping):
            names = tuple(filter(inputs.__contains__, KINDS[kind].inputs))
            inputs = [inputs[name] for name in names]
        attributes, operands = self.settings(KINDS[kind].attributes, **changes), map(self.graph.operand, inputs)
        return self.graph.add_node(kind, attributes, list(operands), Ports(names, tuple(outputs)))

    def saved(self, port: str, dtype: DataType_t, **changes: Any) -> Tensor:
        """An output that only the gradient may need. If the node lacks it, it is added, with these settings."""
        if port not in self.declared.ports.outputs:
            (added,) = self.graph.extend(self.index, {}, [port], **changes)
            self.types[added] = dtype
        self.kept.add(tensor := self.outputs[self.declared.ports.outputs.index(port)])
        return tensor

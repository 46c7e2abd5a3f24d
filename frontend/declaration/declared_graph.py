"""What a user has declared so far, and the shapes that follow from it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_shape, error_code_t, expect, not_set
from frontend.ir import Operation
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims
from frontend.ir.sizes import Size, sizes_in, using_examples
from frontend.ir.variables import Bounds

from .attributes import MAX_RANK, Attributes, Flag, NodeAttributes, Ports
from .data_type import DataType
from .kinds import KINDS
from .tensor import Tensor_attributes as Tensor


class Graph_attributes(Attributes):
    io_data_type: DataType = DataType_t.NOT_SET
    intermediate_data_type: DataType = DataType_t.NOT_SET
    compute_data_type: DataType = DataType_t.NOT_SET
    allow_tf32: Flag = False
    is_dynamic_shape_enabled: Flag = False


@dataclass(frozen=True)
class DeclaredNode:
    kind: str
    name: str
    attributes: NodeAttributes
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    ports: Ports
    is_operator: bool = False  # whether one of Python's operators declared it

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this node and its inputs in any error."""
        try:
            yield
        except FrontendError as error:
            inputs = ", ".join(repr(tensor.name) for tensor in self.inputs)
            error.args = (f"{self.kind} {self.name!r} of {inputs}: {error}",)
            raise


class DeclaredGraph:
    """Declared tensors and nodes. Nodes are in the order of declaration, so each follows its producers."""

    def __init__(self) -> None:
        self.attributes = Graph_attributes()
        self.tensors: dict[Tensor, int] = {}  # each with the index of the first node that can depend on it
        self.constants: dict[Tensor, Array] = {}
        self.numbers: set[Tensor] = set()  # the constants that were Python floats, which promote as FLOAT
        self.named_numbers: dict[Tensor, int] = {}  # the operands that are named sizes
        self.nodes: list[DeclaredNode] = []
        self._producers: dict[Tensor, tuple[int, int]] = {}  # the node, and which of its outputs
        self._operations: list[Operation] = []  # the operations of the leading nodes whose shapes are inferred

    def check_own(self, tensor: Tensor, where: str) -> None:
        expect(tensor, Tensor, where)
        if tensor not in self.tensors:
            origin = "belongs to another graph" if tensor._owner else "is in no graph"
            raise FrontendError(f"{where}: tensor {tensor.name!r} {origin}; use what graph.tensor returns")

    def is_produced(self, tensor: Tensor) -> bool:
        return tensor in self._producers

    def producer(self, tensor: Tensor) -> DeclaredNode | None:
        return self.nodes[self._producers[tensor][0]] if tensor in self._producers else None

    def named_sizes(self) -> dict[str, Bounds]:
        """The bounds of each named size that the graph uses, in the order of their first use."""
        return _bounds_in(self.sizes())

    def sizes(self) -> tuple[Size, ...]:
        """Each expression of named sizes that was declared."""
        records = (*self.tensors, *(node.attributes for node in self.nodes))
        fields = (*(field for record in records for field in vars(record).values()), *self.named_numbers.values())
        return tuple(sizes_in(fields))

    def operations(self, length: int | None = None) -> list[Operation]:
        """Applies the shape rules of the first `length` nodes, each only once."""
        for node in self.nodes[len(self._operations) : length]:
            self._operations.append(self._operation_of(node))
        return self._operations

    def _operation_of(self, node: DeclaredNode) -> Operation:
        with node.blamed(), using_examples():
            inputs = [self.known_dims(tensor) for tensor in node.inputs]
            _bounds_in(tuple(inputs))  # raises if one name has two sets of bounds, before a rule is confused by it
            op = KINDS[node.kind].rule(node.attributes, inputs, node.outputs[0].dim, node.ports)
            if len(node.outputs) != op.output_count:
                raise FrontendError(f"it gives {op.output_count} output(s), not {len(node.outputs)}")
            for port, tensor in enumerate(node.outputs):
                if tensor.dim not in (None, dims := op.output_dims(port)):
                    raise bad_shape(f"{tensor.name!r} is set to {tensor.dim}, but the result is {dims}")
                if len(dims) > MAX_RANK:
                    raise bad_shape(f"the result would be {dims}, but the limit is {MAX_RANK} dimensions")
        return op

    def known_dims(self, tensor: Tensor) -> Dims:
        if tensor in self._producers:
            node, port = self._producers[tensor]
            return self._operations[node].output_dims(port)
        if tensor.dim is None and tensor.is_pass_by_value:
            return (1,)
        if tensor.dim is None:
            raise not_set(f"tensor {tensor.name!r} has no dimensions; call set_dim")
        return tensor.dim

    def dims_of(self, tensor: Tensor) -> Dims | None:
        """A tensor's dimensions; None while something that they depend on is not set."""
        with unless_incomplete():
            return self.shape_of(tensor)
        return None

    def shape_of(self, tensor: Tensor) -> Dims:
        """As `dims_of`, but raises with what is not set."""
        self.operations(self._producers[tensor][0] + 1 if tensor in self._producers else 0)
        return self.known_dims(tensor)


def nodes_leading_to(
    nodes: Sequence[DeclaredNode], targets: Iterable[Tensor], given: Collection[Tensor] = ()
) -> list[DeclaredNode]:
    """The nodes that are needed to compute `targets` from the tensors in `given`."""
    needed, found = set(targets), []
    for node in reversed(nodes):
        if any(tensor in needed and tensor not in given for tensor in node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found[::-1]


@contextmanager
def unless_incomplete() -> Iterator[None]:
    try:
        yield
    except FrontendError as error:
        if error.code is not error_code_t.ATTRIBUTE_NOT_SET:
            raise


def _bounds_in(fields: tuple[object, ...]) -> dict[str, Bounds]:
    found: dict[str, Bounds] = {}
    for each in (each for size in sizes_in(fields) for each in sorted(size.variables, key=lambda each: each.text)):
        if (known := found.setdefault(each.text, each.bounds)) != each.bounds:
            raise FrontendError(f"two sizes are named {each.text!r}: one is {known}, and the other {each.bounds}")
    return found

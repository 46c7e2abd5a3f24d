"""Adds tensors and nodes to a declared graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from numbers import Integral, Real
from typing import Any

import numpy as np

from frontend.enums import DataType_t
from frontend.errors import FrontendError, expect
from frontend.ir import Value
from frontend.ir.constants import interned
from frontend.ir.dtypes import Array, from_library
from frontend.ir.sizes import Size

from .attributes import NodeAttributes, Ports
from .declared_graph import DeclaredGraph, DeclaredNode, unless_incomplete
from .kinds import KINDS
from .lowering import Lowered, check_complete, lower
from .operators import Comparison
from .tensor import Tensor_attributes as Tensor

MAX_NODES, MAX_TENSORS = 100_000, 1_000_000


class Declaration(DeclaredGraph):
    """A declared graph that can be added to. Its tensors ask it for the shapes and types that were not set."""

    def __init__(self) -> None:
        super().__init__()
        self.revision = 0
        self.is_frozen = False
        self.is_copy = False  # whether it was read from a file; the saved graph's tensors then match its own by uid
        self.originals: dict[Tensor, Tensor] = {}  # in a copy: the user's tensor behind each of its own
        self.has_gradients = False
        self.prefix = ""  # of the names that new nodes get by default
        self._read: set[Tensor] = set()
        self._lowered: Lowered | None = None

    @classmethod
    def of_values(cls, by_uid: Mapping[int, Value]) -> tuple[Declaration, dict[Tensor, Value]]:
        """Declares only the inputs and outputs of a saved plan. Also returns each tensor's value."""
        declared, values = cls(), {}
        for uid, value in by_uid.items():
            tensor = Tensor(name=value.name, dim=value.dims, stride=value.strides, data_type=value.dtype, uid=uid)
            tensor.set_alignment(value.alignment).set_is_pass_by_value(value.is_by_value)
            values[declared.add_tensor(tensor)] = value
        declared.is_copy, declared._lowered = True, Lowered([], values)
        return declared, values

    def will_change(self, tensor: Tensor | None = None) -> None:
        if self.is_frozen:
            raise FrontendError("the graph is built and can no longer change; declare a new Graph")
        self.revision += 1
        self._lowered = None
        if tensor in self.tensors:
            del self._operations[self.tensors[tensor] :]

    def add_tensor(self, attributes: Tensor) -> Tensor:
        expect(attributes, Tensor, "tensor")
        check_counts(len(self.tensors) + 1, len(self.nodes))
        self.will_change()
        tensor = attributes.model_copy()
        tensor._owner = None
        tensor.name = tensor.name or f"tensor_{len(self.tensors)}"
        tensor._owner = self
        self.tensors[tensor] = len(self.nodes)
        return tensor

    def add_constant(self, array: Array, name: str = "") -> Tensor:
        tensor = self.add_tensor(Tensor(name=name, dim=array.shape or (1,), data_type=from_library(array.dtype)))
        self.constants[tensor] = interned(array if array.shape else array.reshape(1), may_change=True)
        return tensor

    def operand(self, given: Tensor | float) -> Tensor:
        """Converts a number to a tensor. Anything else is left for `add_node` to check."""
        if isinstance(given, Comparison):
            given = given.tensor
        if isinstance(given, Size):
            tensor = self.add_tensor(Tensor(name=repr(given), dim=(1,), data_type=DataType_t.INT64))
            self.named_numbers[tensor] = given
            return tensor
        if isinstance(given, bool | np.bool_):
            return self.add_constant(np.array(given), str(given))
        if isinstance(given, Integral):
            if not -(2**63) <= (whole := int(given)) < 2**63:
                raise FrontendError(f"the number {whole} does not fit in INT64; write it as a float")
            return self.add_constant(np.array(whole, np.int32 if abs(whole) < 2**31 else np.int64), str(whole))
        if isinstance(given, Tensor) or not isinstance(given, Real):
            return given  # type: ignore[return-value]
        self.numbers.add(tensor := self.add_constant(np.array(float(given)), str(given)))
        return tensor

    def add_node(
        self,
        kind: str,
        attributes: NodeAttributes,
        inputs: Sequence[Tensor],
        ports: Ports,
        given: Mapping[str, Tensor] | None = None,
    ) -> tuple[Tensor, ...]:
        """Adds a node. Its outputs are new tensors, except on the ports for which `given` has a declared one."""
        expect(attributes, KINDS[kind].attributes, kind)
        inputs = [each.tensor if isinstance(each, Comparison) else each for each in inputs]
        name, given = attributes.name or f"{self.prefix}{kind}_{len(self.nodes)}", given or {}
        for tensor in (*inputs, *given.values()):
            self.check_own(tensor, f"{kind} {name!r}")
        for tensor in given.values():
            is_repeated = [*inputs, *given.values()].count(tensor) > 1
            if is_repeated or any(
                tensor in used for used in (self._read, self._producers, self.constants, self.named_numbers)
            ):
                raise FrontendError(
                    f"{kind} {name!r} cannot write to {tensor.name!r}, which is in use; declare another"
                )
        check_counts(len(self.tensors) + len(ports.outputs) - len(given), len(self.nodes) + 1)
        self.will_change()
        outputs = tuple(
            given[port] if port in given else self.add_tensor(Tensor(name=f"{name}::{port}", is_virtual=True))
            for port in ports.outputs
        )
        self._read.update(inputs)
        self.tensors |= dict.fromkeys(outputs, len(self.nodes))
        self._producers |= {tensor: (len(self.nodes), port) for port, tensor in enumerate(outputs)}
        self.nodes.append(DeclaredNode(kind, name, attributes.model_copy(), tuple(inputs), outputs, ports))
        return outputs

    def add_operator(self, kind: str, operands: Sequence[Tensor | float], **settings: Any) -> Tensor:
        """Adds the node for one of Python's operators."""
        attributes, ports = KINDS[kind].attributes(**settings), Ports((), KINDS[kind].outputs)
        (result,) = self.add_node(kind, attributes, list(map(self.operand, operands)), ports)
        self.nodes[-1] = replace(self.nodes[-1], is_operator=True)
        return result

    def extend(self, index: int, inputs: Mapping[str, Tensor], ports: Sequence[str], **settings: Any) -> list[Tensor]:
        """Gives a node more inputs, which no node may produce, and more outputs. Returns those outputs."""
        node = self.nodes[index]
        new = {port: self.add_tensor(Tensor(name=f"{node.name}::{port}", is_virtual=True)) for port in ports}
        outputs = dict(zip(node.ports.outputs, node.outputs, strict=True)) | new
        order = tuple(filter(outputs.__contains__, KINDS[node.kind].outputs))
        self.nodes[index] = node = replace(
            node,
            attributes=node.attributes.model_copy(update=settings),
            inputs=(*node.inputs, *inputs.values()),
            outputs=tuple(outputs[port] for port in order),
            ports=Ports((*node.ports.inputs, *inputs), order),
        )
        self._read.update(inputs.values())
        self._producers |= {output: (index, port) for port, output in enumerate(node.outputs)}
        if index < len(self._operations):  # the later nodes' shapes stay as they are
            self._operations[index] = self._operation_of(node)
        return list(new.values())

    def keep_only(self, nodes: Sequence[DeclaredNode], tensors: Collection[Tensor]) -> None:
        """Drops all other nodes and tensors."""
        self.will_change()
        self.nodes, self._operations = list(nodes), []
        self._read = {tensor for node in nodes for tensor in node.inputs}
        self._producers = {y: (index, port) for index, node in enumerate(nodes) for port, y in enumerate(node.outputs)}
        self.tensors = {x: self._producers[x][0] if x in self._producers else 0 for x in self.tensors if x in tensors}
        self.constants = {x: array for x, array in self.constants.items() if x in tensors}
        self.named_numbers = {x: size for x, size in self.named_numbers.items() if x in tensors}
        self.numbers = {x for x in self.numbers if x in tensors}

    def copy(self) -> tuple[Declaration, dict[Tensor, Tensor]]:
        """Returns a copy that can be changed, and a map from this declaration's tensors to the copy's."""
        copy, tensors = self.without_nodes()
        for node in self.nodes:
            copy.add_copy(node, tensors)
        return copy, tensors

    def without_nodes(self) -> tuple[Declaration, dict[Tensor, Tensor]]:
        """Returns a copy that has only the tensors, and a map from this declaration's tensors to the copy's."""
        copy = Declaration()
        copy.attributes, copy.is_copy = self.attributes.model_copy(), self.is_copy
        tensors = {tensor: copy.add_tensor(tensor) for tensor in self.tensors}
        for tensor in tensors.values():
            links = (None if link is None else tensors[link] for link in (tensor._in_place_of, tensor._ragged_offset))
            tensor._in_place_of, tensor._ragged_offset = links
        copy.constants = {tensors[tensor]: array for tensor, array in self.constants.items()}
        copy.numbers = {tensors[tensor] for tensor in self.numbers}
        copy.named_numbers = {tensors[tensor]: size for tensor, size in self.named_numbers.items()}
        copy.originals = {own: self.originals.get(tensor, tensor) for tensor, own in tensors.items()}
        return copy, tensors

    def add_copy(self, node: DeclaredNode, tensors: Mapping[Tensor, Tensor]) -> None:
        outputs = {port: tensors[tensor] for port, tensor in zip(node.ports.outputs, node.outputs, strict=True)}
        self.add_node(node.kind, node.attributes, [tensors[tensor] for tensor in node.inputs], node.ports, outputs)

    def assign_uids(self) -> None:
        taken = {tensor.uid for tensor in self.tensors}
        free = (uid for uid in count(1) if uid not in taken)
        for tensor in self.tensors:
            if tensor.uid is None:
                tensor.__dict__["uid"] = next(free)  # not a change by the user

    def value_of(self, tensor: Tensor) -> Value | None:
        """The lowered value of a tensor; None while something that it depends on is not set."""
        with unless_incomplete():
            return self.lowered().values.get(tensor)
        return None

    def lowered(self) -> Lowered:
        self._lowered = self._lowered or lower(self)
        return self._lowered

    def validated(self) -> Lowered:
        check_complete(lowered := self.lowered())
        return lowered


def check_counts(tensors: int, nodes: int) -> None:
    for number, limit, what in ((tensors, MAX_TENSORS, "tensors"), (nodes, MAX_NODES, "nodes")):
        if number > limit:
            raise FrontendError(f"the graph would have {number:,} {what}, but the limit is {limit:,}; split it")

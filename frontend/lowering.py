"""Turns a declaration into an operation graph: fills in every default, and checks what the setters could not."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from . import layout, memory
from .dtypes import TYPES, cast
from .enums import DataType_t
from .errors import FrontendError, bad_shape, not_set
from .ir import Node, Role, Value
from .layout import Dims
from .tensor import Tensor_attributes as Tensor

if TYPE_CHECKING:
    from .declaration import Declaration

MAX_BYTES = 2**40  # of one tensor; also the largest stride that Hopper's copy engine takes


@dataclass(frozen=True)
class Lowered:
    nodes: list[Node]
    values: dict[Tensor, Value]


def lower(graph: Declaration) -> Lowered:
    operations, defaults = graph.operations(), graph.attributes
    io_type, needs_io_type = _first(defaults.io_data_type), _tensors_that_need_the_io_type(graph)
    values = {tensor: _source(graph, tensor) for tensor in graph.tensors if not graph.is_produced(tensor)}
    nodes = []
    for declared, op in zip(graph.nodes, operations, strict=True):
        with declared.blamed():
            inputs = tuple(values[tensor] for tensor in declared.inputs)
            requested = _first(declared.attributes.compute_data_type, defaults.compute_data_type)
            compute = op.compute_type([value.dtype for value in inputs], requested)
            for port, tensor in enumerate(declared.outputs):
                dtype = _first(
                    tensor.data_type,
                    op.fixed_type(port),
                    None if tensor.is_virtual else io_type,
                    inputs[0].dtype if op.keeps_type else None,
                    io_type if tensor in needs_io_type else None,
                    defaults.intermediate_data_type,
                )
                role = Role.VIRTUAL if tensor.is_virtual else Role.OUTPUT
                values[tensor] = _value(tensor, op.dims, op.output_order(inputs), dtype or compute, role)
            outputs = tuple(values[tensor] for tensor in declared.outputs)
            op.check_outputs(outputs)
        nodes.append(Node(declared.name, op, inputs, outputs, compute, defaults.allow_tf32))
    return Lowered(nodes, values)


def check_complete(lowered: Lowered) -> None:
    """The checks that only make sense once the user has finished declaring."""
    if not any(value.role is Role.OUTPUT for value in lowered.values.values()):
        raise not_set("the graph has no output; call set_output(True) on the result of an operation")
    by_uid: dict[int, Tensor] = {}
    for tensor in lowered.values:
        if tensor.uid is not None and by_uid.setdefault(tensor.uid, tensor) is not tensor:
            raise FrontendError(f"tensors {by_uid[tensor.uid].name!r} and {tensor.name!r} both have uid {tensor.uid}")


def _first(*choices: DataType_t | None) -> DataType_t | None:
    return next((dtype for dtype in choices if dtype not in (None, DataType_t.NOT_SET)), None)


def _tensors_that_need_the_io_type(graph: Declaration) -> set[Tensor]:
    tensors: set[Tensor] = set()
    for node, op in zip(reversed(graph.nodes), reversed(graph.operations()), strict=True):
        if op.wants_io_type or (op.is_view and node.outputs[0] in tensors):
            tensors.update(node.inputs)
    return tensors


def _source(graph: Declaration, tensor: Tensor) -> Value:
    dims, dtype = graph.known_dims(tensor), _first(tensor.data_type, graph.attributes.io_data_type)
    if dtype is None:
        raise not_set(f"tensor {tensor.name!r} has no type; call set_data_type, or set_io_data_type on the graph")
    if tensor.is_virtual:
        raise FrontendError(f"tensor {tensor.name!r} is virtual, but no operation produces it")
    if tensor not in graph.constants:
        return _value(tensor, dims, None, dtype, Role.INPUT)
    data = graph.constants[tensor]
    if data.shape != dims:
        raise bad_shape(f"constant {tensor.name!r} is set to {dims}, but its array is {data.shape}")
    order = _value(tensor, dims, None, dtype, Role.CONSTANT).order
    return Value(tensor.name, dims, layout.packed(dims, order), dtype, Role.CONSTANT, data=cast(data, dtype))


def _value(tensor: Tensor, dims: Dims, order: Dims | None, dtype: DataType_t, role: Role) -> Value:
    name, size = tensor.name, TYPES[dtype].size
    strides = tensor.stride or layout.packed(dims, order)
    if len(strides) != len(dims):
        raise bad_shape(f"tensor {name!r} has {len(dims)} dimensions {dims} but {len(strides)} strides {strides}")
    if max(prod(dims), layout.span(dims, strides)) * size > MAX_BYTES:
        raise bad_shape(f"tensor {name!r}, of dimensions {dims} and strides {strides}, exceeds the limit of 1 TiB")
    if tensor.stride and role in (Role.OUTPUT, Role.VIRTUAL) and memory.overlaps_itself(dims, strides):
        raise FrontendError(
            f"output {name!r} overlaps itself: with dimensions {dims}, strides {strides} give two elements one address"
        )
    if tensor.alignment < size:
        raise FrontendError(f"tensor {name!r} has alignment {tensor.alignment}, but {dtype.name} needs {size} bytes")
    free_layout = role is Role.VIRTUAL and not tensor.stride
    return Value(name, dims, strides, dtype, role, tensor.alignment, free_layout)

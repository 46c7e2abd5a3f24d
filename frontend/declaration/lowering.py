"""Turns a declaration into an operation graph: fills in every default, and checks what the setters could not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_shape, not_set
from frontend.ir import Node, Role, Value, layout, memory, size_as_value
from frontend.ir.constants import interned
from frontend.ir.dtypes import FOUR_BIT, TYPES, cast, promote
from frontend.ir.layout import Dims
from frontend.ir.sizes import least, using_examples

from .attributes import Attributes
from .declared_graph import DeclaredGraph
from .four_bits import check_packable, in_bytes
from .operators import check_operator
from .tensor import Tensor_attributes as Tensor

MAX_BYTES = 2**40  # the largest tensor, and the largest stride that TMA takes
_UNSET = (None, DataType_t.NOT_SET)


@dataclass(frozen=True)
class Lowered:
    nodes: list[Node]
    values: dict[Tensor, Value]

    def in_bytes(self) -> Lowered:
        """The graph as it runs. Until then, a tensor of 4 bits has a byte for each element."""
        if not (types := self.four_bit):
            return self
        nodes, stored = in_bytes(self.nodes, types)
        return Lowered(nodes, {tensor: stored.get(value, value) for tensor, value in self.values.items()})

    @property
    def four_bit(self) -> dict[Value, DataType_t]:
        return {value: tensor.data_type for tensor, value in self.values.items() if tensor.data_type in FOUR_BIT}


@using_examples()
def lower(graph: DeclaredGraph) -> Lowered:
    operations, defaults = graph.operations(), graph.attributes
    io_type, needs_io_type = _first(defaults.io_data_type), _tensors_that_need_the_io_type(graph)
    for attributes in (defaults, *(node.attributes for node in graph.nodes)):
        _check_defaults(attributes)
    values = {tensor: _source(graph, tensor) for tensor in graph.tensors if not graph.is_produced(tensor)}
    values = {tensor: _ragged(graph, tensor, value, values) for tensor, value in values.items()}
    nodes, unstored = [], set[Tensor]()
    for declared, op in zip(graph.nodes, operations, strict=True):
        with declared.blamed():
            inputs = tuple(values[tensor] for tensor in declared.inputs)
            requested = _first(declared.attributes.compute_data_type, defaults.compute_data_type)
            types = [DataType_t.FLOAT if t in graph.numbers else values[t].dtype for t in declared.inputs]
            op = op.computed_in(compute := op.compute_type(types, requested))
            if op.typing.is_unstored or (op.is_elementwise and unstored.intersection(declared.inputs)):
                unstored.update(tensor for tensor in declared.outputs if tensor.is_virtual)
            for port, tensor in enumerate(declared.outputs):
                home = values[_home(graph, tensor)] if tensor._in_place_of is not None else None
                dtype = _first(
                    tensor.data_type,
                    home.dtype if home else None,
                    op.fixed_type(port),
                    TYPES[compute].arithmetic if port in op.typing.unrounded else None,
                    None if tensor.is_virtual else io_type,
                    _common(types[: op.typing.repeats]),
                    io_type if tensor in needs_io_type else None,
                    defaults.intermediate_data_type,
                )
                role = Role.VIRTUAL if tensor.is_virtual else Role.OUTPUT
                dims, order = op.output_dims(port), op.output_order(inputs)
                value = _value(tensor, dims, order, dtype or compute, role, is_stored=tensor not in unstored)
                values[tensor] = _ragged(graph, tensor, _in_place(tensor, value, home) if home else value, values)
            outputs = tuple(values[tensor] for tensor in declared.outputs)
            own_tf32 = declared.attributes.allow_tf32
            allows_tf32 = defaults.allow_tf32 if own_tf32 is None else own_tf32
            nodes.append(Node(declared.name, op, inputs, outputs, compute, allows_tf32))
            op.check(nodes[-1])
            if declared.is_operator:
                check_operator(getattr(declared.attributes, "mode", None), nodes[-1])
    return Lowered(nodes, values)


def check_complete(lowered: Lowered) -> None:
    """Runs the checks that only make sense once the user has finished declaring."""
    if not any(value.role is Role.OUTPUT for value in lowered.values.values()):
        raise not_set("the graph has no output; call set_output(True) on the result of an operation")
    for home, count in Counter(value.in_place_of for value in lowered.values.values()).items():
        if home and count > 1:
            raise FrontendError(f"{count} outputs are in place of {home.name!r}, which has room for one")
    for value, dtype in lowered.four_bit.items():
        check_packable(value, dtype)
    check_uids(lowered.values)


def check_uids(tensors: Iterable[Tensor]) -> None:
    by_uid: dict[int, Tensor] = {}
    for tensor in tensors:
        if tensor.uid is not None and by_uid.setdefault(tensor.uid, tensor) is not tensor:
            raise FrontendError(f"tensors {by_uid[tensor.uid].name!r} and {tensor.name!r} both have uid {tensor.uid}")


def _check_defaults(attributes: Attributes) -> None:
    for field in ("io_data_type", "intermediate_data_type", "compute_data_type"):
        if (dtype := getattr(attributes, field, None)) in FOUR_BIT:
            raise FrontendError(f"{field} cannot be {dtype.name}; a type of 4 bits is set on each tensor that has it")


def _first(*choices: DataType_t | None) -> DataType_t | None:
    return next((dtype for dtype in choices if dtype not in _UNSET), None)


def _common(dtypes: Sequence[DataType_t]) -> DataType_t | None:
    return promote(dtypes) if len(set(dtypes)) > 1 else _first(*dtypes)


def _home(graph: DeclaredGraph, tensor: Tensor) -> Tensor:
    home = tensor._in_place_of
    assert home is not None
    graph.check_own(home, f"set_in_place of {tensor.name!r}")
    if graph.is_produced(home) or home in graph.constants or home.is_pass_by_value or tensor.is_virtual:
        raise FrontendError(
            f"{tensor.name!r} is in place of {home.name!r}, which takes an output and an input in memory"
        )
    return home


def _in_place(tensor: Tensor, value: Value, home: Value) -> Value:
    if (value.dims, value.dtype) != (home.dims, home.dtype) or memory.overlaps_itself(home.dims, home.strides):
        raise bad_shape(
            f"{value.name!r}, {value.dtype.name} {value.dims}, cannot be in place of {home.name!r}, "
            f"{home.dtype.name} {home.dims} with strides {home.strides}"
        )
    if not layout.same_strides(home.dims, tensor.stride or home.strides, home.strides):
        raise bad_shape(f"{value.name!r} has strides {tensor.stride}, but {home.name!r} has {home.strides}")
    return replace(value, strides=home.strides, alignment=min(value.alignment, home.alignment), in_place_of=home)


def _ragged(graph: DeclaredGraph, tensor: Tensor, value: Value, values: Mapping[Tensor, Value]) -> Value:
    if (given := tensor._ragged_offset) is None:
        return value
    graph.check_own(given, f"set_ragged_offset of {tensor.name!r}")
    if value.role not in (Role.INPUT, Role.OUTPUT) or value.in_place_of or len(value.dims) != 4:
        raise FrontendError(f"ragged {value.name!r} must be an input or an output of 4 dimensions, and not in place")
    if graph.is_produced(given) or given.is_pass_by_value or given._ragged_offset is not None:
        raise FrontendError(f"the ragged offset {given.name!r} must be a plain input or a constant")
    offsets, (batch, _, rows, _) = values[given], value.dims
    is_integer = offsets.dtype in (DataType_t.INT32, DataType_t.INT64)
    if not is_integer or (prod(offsets.dims), max(offsets.dims)) != (batch + 1, batch + 1):
        raise bad_shape(
            f"the ragged offset {given.name!r} is {offsets.dtype.name} {offsets.dims}, "
            f"but must be {batch + 1} INT32 or INT64 numbers for the {batch} sequences of {value.name!r}"
        )
    if not tensor.stride or not value.strides[2]:
        raise not_set(f"ragged {value.name!r} has no stride between its rows; call set_stride")
    strides = (rows * value.strides[2], *value.strides[1:])
    return replace(value, strides=strides, ragged_offset=offsets, ragged_multiplier=tensor.ragged_offset_multiplier)


def _tensors_that_need_the_io_type(graph: DeclaredGraph) -> set[Tensor]:
    tensors: set[Tensor] = set()
    for node, op in zip(reversed(graph.nodes), reversed(graph.operations()), strict=True):
        if op.typing.wants_io_type or (op.typing.passes_io_type and node.outputs[0] in tensors):
            tensors.update(node.inputs[: op.typing.io_inputs])
    return tensors


def _source(graph: DeclaredGraph, tensor: Tensor) -> Value:
    dims, dtype = graph.known_dims(tensor), _first(tensor.data_type, graph.attributes.io_data_type)
    if dtype is None:
        raise not_set(f"tensor {tensor.name!r} has no type; call set_data_type, or set_io_data_type on the graph")
    if tensor.is_virtual:
        raise FrontendError(f"tensor {tensor.name!r} is virtual, but no operation produces it")
    if tensor._in_place_of is not None:
        raise FrontendError(f"input {tensor.name!r} cannot be in place of another; call set_in_place on a result")
    if tensor in graph.named_numbers:
        return size_as_value(tensor.name, graph.named_numbers[tensor])
    if tensor not in graph.constants:
        return _value(tensor, dims, None, dtype, Role.INPUT)
    data = graph.constants[tensor]
    if data.shape != dims:
        raise bad_shape(f"constant {tensor.name!r} is set to {dims}, but its array is {data.shape}")
    given = _value(tensor, dims, None, dtype, Role.CONSTANT)
    data = data if dtype in FOUR_BIT else interned(cast(data, dtype))  # Packing rounds the former.
    return Value(tensor.name, dims, layout.packed(dims, given.order), given.dtype, Role.CONSTANT, data=data)


def _value(
    tensor: Tensor, dims: Dims, order: Dims | None, dtype: DataType_t, role: Role, is_stored: bool = True
) -> Value:
    dtype = FOUR_BIT.get(dtype, dtype)
    name, size = tensor.name, TYPES[dtype].size
    if tensor.is_pass_by_value and (prod(dims) != 1 or role not in (Role.INPUT, Role.CONSTANT)):
        raise FrontendError(f"tensor {name!r} is passed by value, so it must be an input with one element")
    strides = tensor.stride or layout.packed(dims, order if len(order or ()) == len(dims) else None)
    if len(strides) != len(dims):
        raise bad_shape(f"tensor {name!r} has {len(dims)} dimensions {dims} but {len(strides)} strides {strides}")
    strides = tuple(0 if dim <= 1 and step > MAX_BYTES else step for dim, step in zip(dims, strides, strict=True))
    first = int(tensor._ragged_offset is not None)  # only its offsets tell how much memory a ragged batch takes
    full = tuple(dim or 1 for dim in dims[first:])
    # A named size counts as its least value here, and as what it is when its class is planned.
    counts = prod(full), layout.span(full, strides[first:])
    if is_stored and any(least(count) * size > MAX_BYTES for count in counts):
        raise bad_shape(f"tensor {name!r}, of dimensions {dims} and strides {strides}, exceeds the limit of 1 TiB")
    is_written = role in (Role.OUTPUT, Role.VIRTUAL)
    if tensor.stride and is_written and memory.overlaps_itself(dims[first:], strides[first:]):
        raise FrontendError(
            f"output {name!r} overlaps itself: with dimensions {dims}, strides {strides} give two elements one address"
        )
    if tensor.alignment < size:
        raise FrontendError(f"tensor {name!r} has alignment {tensor.alignment}, but {dtype.name} needs {size} bytes")
    free_layout = role is Role.VIRTUAL and not tensor.stride
    return Value(name, dims, strides, dtype, role, tensor.alignment, free_layout, is_by_value=tensor.is_pass_by_value)
